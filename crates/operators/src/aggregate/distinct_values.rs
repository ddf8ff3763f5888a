//! The state of a `DISTINCT` aggregate, which is a list of its values. DataFusion's accumulators have the same state,
//! but most of them make a hash set for each group.

use std::iter::repeat_n;
use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, BooleanArray, Int64Array, ListArray, UInt32Array};
use arrow::buffer::{NullBuffer, OffsetBuffer};
use arrow::compute::{cast, take};
use arrow::datatypes::{DataType, FieldRef};
use weir_core::Result;

use super::AggregateCall;
use super::group_ids::group_rows;
use crate::state::RowsByKey;

/// Makes and merges the lists of one call.
pub struct DistinctValues<'a> {
    name: &'a str,
    item: &'a FieldRef,
    keeps_null: bool,
}

impl<'a> DistinctValues<'a> {
    /// `None` unless `call` takes the distinct values of one argument in any order. `state` has its fields of state.
    pub fn of(call: &'a AggregateCall, state: &'a [FieldRef]) -> Option<Self> {
        let function = &call.function;
        let name = function.fun().name();
        let [field] = state else { return None };
        let DataType::List(item) = field.data_type() else { return None };
        let is_plain = function.is_distinct() && call.arguments.len() == 1 && function.order_bys().is_empty();
        let keeps_null = name == "array_agg" && !function.ignore_nulls();
        (is_plain && ["count", "sum", "avg", "array_agg"].contains(&name)).then_some(Self { name, item, keeps_null })
    }

    /// The list of each group, from the `values` that pass `filter`.
    pub fn collect(
        &self,
        values: &ArrayRef,
        filter: Option<&BooleanArray>,
        group_ids: &[usize],
        group_count: usize,
    ) -> Result<ListArray> {
        let values = cast(values, self.item.data_type())?;
        let mut passing = if self.keeps_null { None } else { values.logical_nulls() };
        if let Some(filter) = filter {
            passing = NullBuffer::union(passing.as_ref(), filter.nulls());
            passing = NullBuffer::union(passing.as_ref(), Some(&NullBuffer::new(filter.values().clone())));
        }
        let Some(passing) = passing.filter(|passing| passing.null_count() > 0) else {
            return self.lists(values, group_ids.iter().map(|&group| group as u32).collect(), group_count);
        };
        let rows: Vec<u32> = passing.valid_indices().map(|row| row as u32).collect();
        let groups = rows.iter().map(|&row| group_ids[row as usize] as u32).collect();
        self.lists(take(&values, &UInt32Array::from(rows), None)?, groups, group_count)
    }

    /// The list of each group, from some `lists` of its values.
    pub fn merge(&self, lists: &ListArray, group_ids: &[usize], group_count: usize) -> Result<ListArray> {
        let offsets = lists.offsets();
        let start = offsets[0] as usize;
        let values = lists.values().slice(start, offsets[lists.len()] as usize - start);
        let mut groups = Vec::with_capacity(values.len());
        for (length, &group) in offsets.lengths().zip(group_ids) {
            groups.extend(repeat_n(group as u32, length));
        }
        self.lists(values, groups, group_count)
    }

    /// Each group's `values`, once each and as first seen. `groups` has the group of each value.
    fn lists(&self, values: ArrayRef, groups: Vec<u32>, group_count: usize) -> Result<ListArray> {
        let groups = UInt32Array::from(groups);
        let first_rows = group_rows(&[Arc::new(groups.clone()), values.clone()], values.len())?.first_rows;
        let first_groups: Vec<u32> = first_rows.iter().map(|&row| groups.value(row as usize)).collect();
        let by_group = RowsByKey::new(&first_groups, group_count);
        let rows = UInt32Array::from_iter_values(by_group.rows.iter().map(|&index| first_rows[index as usize]));
        let offsets = OffsetBuffer::new(by_group.starts.iter().map(|&start| start as i32).collect());
        Ok(ListArray::try_new(self.item.clone(), offsets, take(&values, &rows, None)?, None)?)
    }

    /// The results of merged `lists`. `None` for a function that takes an accumulator to work them out.
    pub fn evaluate(&self, lists: &ListArray) -> Result<Option<ArrayRef>> {
        let lengths = lists.offsets().lengths();
        Ok(match self.name {
            "count" => Some(Arc::new(Int64Array::from_iter_values(lengths.map(|length| length as i64)))),
            "array_agg" => {
                let has_values: NullBuffer = lengths.map(|length| length > 0).collect();
                let (item, offsets, values, _) = lists.clone().into_parts();
                Some(Arc::new(ListArray::try_new(item, offsets, values, Some(has_values))?))
            }
            _ => None,
        })
    }
}

/// `column` with a copy of its own text, if it has text or lists of it. A string view keeps other rows' text alive.
pub fn with_own_text(column: &ArrayRef) -> Result<ArrayRef> {
    if let Some(text) = column.as_string_view_opt() {
        return Ok(Arc::new(text.gc()));
    }
    let Some(lists) = column.as_list_opt::<i32>() else { return Ok(column.clone()) };
    let (item, offsets, values, nulls) = lists.clone().into_parts();
    Ok(Arc::new(ListArray::try_new(item, offsets, with_own_text(&values)?, nulls)?))
}
