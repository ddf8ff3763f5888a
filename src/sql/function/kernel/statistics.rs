//! Statistics that need all of a group's values, which come as a list.

use std::sync::Arc;

use datafusion::arrow::array::{Array, ArrayRef, AsArray, ListArray, UInt32Array, make_comparator, new_null_array};
use datafusion::arrow::buffer::{NullBuffer, OffsetBuffer};
use datafusion::arrow::compute::{SortOptions, concat, partition, sort, take};
use datafusion::arrow::datatypes::{DataType, Float64Type};

use super::{Args, Entry, Returns};
use crate::Result;
use crate::sql::normalize_floats;

pub const KERNELS: &[Entry] = &[
    ("kurtosis", Returns::Double, |args| moments(args, |count, [m2, _, m4]| count * m4 / (m2 * m2) - 3.0)),
    ("mode", Returns::Item, |args| {
        // Among values that are as frequent, the lowest.
        each_sorted(args, 1, |_, sorted| {
            let runs = partition(std::slice::from_ref(sorted))?.ranges();
            Ok(sorted.slice(runs.iter().rev().max_by_key(|run| run.len()).map_or(0, |run| run.start), 1))
        })
    }),
    ("skewness", Returns::Double, |args| moments(args, |count, [m2, m3, _]| count.sqrt() * m3 / (m2 * m2 * m2).sqrt())),
];

/// Gives `finish` the count and the second to fourth central moments.
fn moments(args: &Args, finish: fn(f64, [f64; 3]) -> f64) -> Result<ArrayRef> {
    args.map(|row| {
        let list = args.list(0)(row);
        let values = list.as_primitive::<Float64Type>().values();
        let count = values.len() as f64;
        let mean = values.iter().sum::<f64>() / count;
        let moments = [2, 3, 4].map(|power| values.iter().map(|value| (value - mean).powi(power)).sum());
        Ok((moments[0] != 0.0).then(|| finish(count, moments)))
    })
}

/// Has `pick` turn each group's sorted values into `count` results. An empty group gives NULL.
pub(super) fn each_sorted(
    args: &Args,
    count: usize,
    pick: impl Fn(usize, &ArrayRef) -> Result<ArrayRef>,
) -> Result<ArrayRef> {
    let lists = args.array(0).0.as_list::<i32>();
    let item = match args.returns {
        DataType::List(item) if args.len() > 1 => item.data_type(),
        other => other,
    };
    let mut picked = vec![new_null_array(item, 0)];
    let mut present = Vec::new();
    for (row, list) in lists.iter().enumerate() {
        let list = list.filter(|list| !list.is_empty());
        present.push(list.is_some());
        picked.push(list.map_or_else(
            || Ok(new_null_array(item, count)),
            |list| pick(row, &sort(&normalize_floats(&list)?, None)?),
        )?);
    }
    let values = concat(&picked.iter().map(AsRef::as_ref).collect::<Vec<_>>())?;
    Ok(match args.returns {
        DataType::List(field) if args.len() > 1 => {
            let offsets = OffsetBuffer::from_repeated_length(count, lists.len());
            Arc::new(ListArray::try_new(field.clone(), offsets, values, Some(NullBuffer::from(present)))?)
        }
        _ => values,
    })
}

/// Sorts arrays of arrays or structs. NULL items come last, but NULLs within an item are the smallest values.
pub fn sort_nested(args: &Args) -> Result<ArrayRef> {
    let (field, offsets, items, nulls) = args.array(0).0.as_list::<i32>().clone().into_parts();
    let compare = make_comparator(&items, &items, SortOptions::default())?;
    let mut order: Vec<usize> = (0..items.len()).collect();
    for ends in offsets.windows(2) {
        order[ends[0] as usize..ends[1] as usize]
            .sort_by(|&a, &b| items.is_null(a).cmp(&items.is_null(b)).then_with(|| compare(a, b)));
    }
    let order = UInt32Array::from_iter_values(order.into_iter().map(|index| index as u32));
    Ok(Arc::new(ListArray::try_new(field, offsets, take(&items, &order, None)?, nulls)?))
}
