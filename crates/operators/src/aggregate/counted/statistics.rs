//! Percentiles and modes: what a query asks of all the values that a call of `array_agg` collects.

use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, Float64Array, ListArray};
use arrow::buffer::{NullBuffer, OffsetBuffer};
use arrow::compute::SortOptions;
use arrow::datatypes::{DataType, FieldRef, Float32Type, Float64Type, Schema};
use weir_core::row_codec::{EncodedRows, RowCodec};
use weir_core::{Error, Result};

use super::items::{self, Counted};
use crate::aggregate::byte_list::ByteList;
use crate::state::RowsByKey;

/// A value that is picked from a group's values in their order. A percentile has its share, from 0 to 1.
#[derive(Clone, Copy, Debug, PartialEq, PartialOrd)]
pub enum Statistic {
    /// A percentile of doubles, which may lie between two of them.
    Interpolated(f64),
    /// The least value that at least this share of the values are no greater than.
    Discrete(f64),
    /// The least of the most frequent values.
    Mode,
}

impl Statistic {
    /// The index of a percentile among `count` sorted values, of which there must be some. It may have a fraction.
    pub fn position(self, count: usize) -> f64 {
        match self {
            Self::Interpolated(share) => (count - 1) as f64 * share,
            Self::Discrete(share) => (count as f64 * share).ceil().max(1.0) - 1.0,
            Self::Mode => 0.0,
        }
    }

    /// The value at a `position`, given those at the whole positions below and above it.
    pub fn interpolate(position: f64, low: f64, high: f64) -> f64 {
        if low == high { low } else { (position.ceil() - position) * low + (position - position.floor()) * high }
    }
}

/// Has a call of `array_agg` give a list of some statistics of its values, in place of the list of them all.
///
/// The call must take no NULLs. Its result is NULL for no values, as before.
#[derive(Clone, Debug)]
pub struct Statistics {
    /// In the order of the list.
    pub wanted: Vec<Statistic>,
    /// If this is set, a sketch may stand for the values. A rank is then off by at most one part in this many.
    pub accuracy: Option<usize>,
    item: FieldRef,
    pub(super) codec: RowCodec,
}

impl Statistics {
    /// For lists of this `item`, which must not be nested, and must have a fixed width if a percentile is `wanted`.
    pub fn new(item: FieldRef, wanted: Vec<Statistic>, accuracy: Option<usize>) -> Result<Self> {
        let codec = RowCodec::for_order(&Schema::new([item.clone()]).into(), &[(0, SortOptions::default())])?;
        if codec.fixed_width().is_none() && wanted.iter().any(|statistic| *statistic != Statistic::Mode) {
            return Err(Error::internal("the values of a percentile have no fixed width"));
        }
        Ok(Self { wanted, accuracy, item, codec })
    }

    /// The same statistics, for which no sketch will do.
    pub fn exact(&self) -> Self {
        Self { accuracy: None, ..self.clone() }
    }

    /// Encodes `values`, with one zero and one NaN.
    pub(super) fn encode(&self, values: &ArrayRef) -> Result<EncodedRows> {
        let normal: ArrayRef = match values.data_type() {
            DataType::Float32 => {
                let normalize = |value: f32| if value.is_nan() { f32::NAN } else { value + 0.0 };
                Arc::new(values.as_primitive::<Float32Type>().unary::<_, Float32Type>(normalize))
            }
            DataType::Float64 => {
                let normalize = |value: f64| if value.is_nan() { f64::NAN } else { value + 0.0 };
                Arc::new(values.as_primitive::<Float64Type>().unary::<_, Float64Type>(normalize))
            }
            _ => values.clone(),
        };
        self.codec.encode_columns(&[normal], values.len())
    }

    /// The accuracy to which a sketch of this many distinct values is to be compressed, if it is.
    pub(super) fn accuracy_for(&self, distinct_count: usize) -> Option<usize> {
        self.accuracy.filter(|accuracy| distinct_count > accuracy.saturating_mul(2))
    }

    /// A sketch for each of `lists`, as bytes. It has all their values.
    pub(in crate::aggregate) fn sketches_of(&self, lists: &ArrayRef) -> Result<ArrayRef> {
        let lists = lists.as_list::<i32>();
        let values = self.encode(&items::list_items(lists))?;
        items::column_of(lists.len(), |row, items| {
            items.extend(Counted::in_list(lists, row, &values));
            items::consolidate(items);
            Ok(())
        })
    }

    /// Merges each of `sketches` into the group that `group_ids` says.
    pub(in crate::aggregate) fn merge(
        &self,
        sketches: &ArrayRef,
        group_ids: &[usize],
        count: usize,
    ) -> Result<ArrayRef> {
        let sketches = sketches.as_binary::<i64>();
        let groups = RowsByKey::new(&Vec::from_iter(group_ids.iter().map(|&id| id as u32)), count);
        items::column_of(count, |group, items| {
            groups.of(group).iter().try_for_each(|&row| items::read(sketches.value(row as usize), 1, items))?;
            items::consolidate(items);
            if let Some(accuracy) = self.accuracy_for(items.len()) {
                items::compress(items, accuracy);
            }
            Ok(())
        })
    }

    /// The list of statistics for each of `sketches`.
    pub(in crate::aggregate) fn evaluate(&self, sketches: &ArrayRef) -> Result<ArrayRef> {
        let mut picked = PickedValues::default();
        let mut items = Vec::new();
        let mut ends = Vec::new();
        for sketch in sketches.as_binary::<i64>() {
            items.clear();
            items::read(sketch.unwrap_or_default(), 1, &mut items)?;
            picked.has_values.push(!items.is_empty());
            let Some(mode) = items.iter().rev().max_by_key(|item| item.count) else { continue };
            let mut total = 0;
            ends.clear();
            for item in &items {
                total += item.count;
                ends.push(total);
            }
            let value_at = |position: f64| items[ends.partition_point(|&end| end <= position as i64)].value;
            for &statistic in &self.wanted {
                let position = statistic.position(total as usize);
                match statistic {
                    Statistic::Mode => picked.push(position, mode.value, mode.value),
                    _ => picked.push(position, value_at(position.floor()), value_at(position.ceil())),
                }
            }
        }
        self.lists_of(picked)
    }

    pub(super) fn lists_of(&self, picked: PickedValues) -> Result<ArrayRef> {
        let mut values = self.codec.decode_columns(picked.lows.iter())?.remove(0);
        if let Some(lows) = values.as_primitive_opt::<Float64Type>() {
            let highs = self.codec.decode_columns(picked.highs.iter())?.remove(0);
            let ends = lows.values().iter().zip(highs.as_primitive::<Float64Type>().values());
            let between = ends.zip(&picked.positions).map(|((&low, &high), &at)| Statistic::interpolate(at, low, high));
            values = Arc::new(Float64Array::from_iter_values(between));
        }
        let lengths = picked.has_values.iter().map(|&has_values| if has_values { self.wanted.len() } else { 0 });
        let offsets = OffsetBuffer::from_lengths(lengths);
        Ok(Arc::new(ListArray::try_new(self.item.clone(), offsets, values, Some(NullBuffer::from(picked.has_values)))?))
    }
}

/// For each statistic of each group that has values, its position and the encoded values on either side of that.
#[derive(Default)]
pub(super) struct PickedValues {
    /// One for each group.
    pub has_values: Vec<bool>,
    positions: Vec<f64>,
    lows: ByteList,
    highs: ByteList,
}

impl PickedValues {
    pub fn push(&mut self, position: f64, low: &[u8], high: &[u8]) {
        self.positions.push(position);
        self.lows.push(low);
        self.highs.push(high);
    }
}
