//! Values with their counts, outside a state table, and how a sketch of them is kept small.
//!
//! A **sketch** is Greenwald and Khanna's. It drops a value by adding its count to that of the next greater one. The
//! **slack** of a value is a bound on how many lesser values are counted with it or beyond it, and so on the error in
//! its rank. A new value has the slack of the next greater one. So each holds only its **step**, which is its slack
//! less that of the next: a new value has none, and to merge two sketches is to add their counts and their steps.
//!
//! As bytes, each item is this, where the step has its sign in its lowest bit:
//!
//! ```text
//! length: varint | value | count: varint | step: varint
//! ```

use std::sync::Arc;

use arrow::array::{Array, ArrayRef, LargeBinaryBuilder, ListArray};
use weir_core::Result;
use weir_core::row_codec::EncodedRows;

use crate::value_reader::{ValueReader, write_varint};

/// A value in the ordered encoding, and how many copies of it there are, or are added.
#[derive(Clone, Copy)]
pub struct Counted<'a> {
    /// The first bytes of the value, by which most values are told apart.
    prefix: (u64, u64),
    pub value: &'a [u8],
    pub count: i64,
    pub step: i64,
}

impl<'a> Counted<'a> {
    #[inline]
    pub fn new(value: &'a [u8], count: i64) -> Self {
        let word = |bytes: &[u8]| match bytes.first_chunk() {
            Some(word) => u64::from_be_bytes(*word),
            None => bytes.iter().rfold(0, |word, &byte| word >> 8 | u64::from(byte) << 56),
        };
        Self { prefix: (word(value), word(value.get(8..).unwrap_or_default())), value, count, step: 0 }
    }

    /// Each item of the list in one `row` of `lists`, given its [`list_items`] as encoded `values`.
    #[inline]
    pub fn in_list(lists: &ListArray, row: usize, values: &'a EncodedRows) -> impl Iterator<Item = Self> + use<'a> {
        let offsets = lists.value_offsets();
        let indices = if lists.is_valid(row) { offsets[row]..offsets[row + 1] } else { 0..0 };
        let first = offsets[0];
        indices.map(move |index| Self::new(values.row((index - first) as usize), 1))
    }
}

impl AsRef<[u8]> for Counted<'_> {
    #[inline]
    fn as_ref(&self) -> &[u8] {
        self.value
    }
}

/// The items of all the `lists`, which may be a slice of more.
pub fn list_items(lists: &ListArray) -> ArrayRef {
    let offsets = lists.value_offsets();
    lists.values().slice(offsets[0] as usize, (offsets[lists.len()] - offsets[0]) as usize)
}

/// Sorts `items`, adds up those with one value, and drops those that come to nothing.
pub fn consolidate(items: &mut Vec<Counted>) {
    if items.len() <= 1 {
        return;
    }
    // A stable sort merges the runs that are in order already.
    items.sort_by(|a, b| a.prefix.cmp(&b.prefix).then_with(|| a.value.cmp(b.value)));
    items.dedup_by(|later, first| {
        let is_same = later.prefix == first.prefix && later.value == first.value;
        if is_same {
            first.count += later.count;
            first.step += later.step;
        }
        is_same
    });
    items.retain(|item| item.count != 0);
}

/// Drops as many of the consolidated `items` as it can, while no rank is off by more than one part in `accuracy`. The
/// least and the greatest value stay.
pub fn compress(items: &mut Vec<Counted>, accuracy: usize) {
    let max_slack = items.iter().map(|item| item.count).sum::<i64>() / accuracy as i64;
    let mut first_kept = items.len();
    let mut old_slack = 0;
    let mut kept_slack = 0;
    for index in (0..items.len()).rev() {
        let item = items[index];
        old_slack += item.step;
        match items.get_mut(first_kept) {
            Some(kept) if index > 0 && kept_slack + item.count <= max_slack => {
                kept.count += item.count;
                kept.step += item.count;
                kept_slack += item.count;
            }
            _ => {
                first_kept -= 1;
                items[first_kept] = Counted { step: old_slack - kept_slack, ..item };
                kept_slack = old_slack;
            }
        }
    }
    items.drain(..first_kept);
}

/// A column of `row_count` byte strings. `gather` is called with each index, and gives the items for that.
pub fn column_of<'a>(
    row_count: usize,
    mut gather: impl FnMut(usize, &mut Vec<Counted<'a>>) -> Result<()>,
) -> Result<ArrayRef> {
    let mut column = LargeBinaryBuilder::with_capacity(row_count, 0);
    let mut items = Vec::new();
    let mut bytes = Vec::new();
    for row in 0..row_count {
        gather(row, &mut items)?;
        for item in items.drain(..) {
            write_varint(item.value.len() as u64, &mut bytes);
            bytes.extend_from_slice(item.value);
            write_varint(item.count as u64, &mut bytes);
            write_varint(item.step.unsigned_abs() << 1 | u64::from(item.step < 0), &mut bytes);
        }
        column.append_value(&bytes);
        bytes.clear();
    }
    Ok(Arc::new(column.finish()))
}

/// Adds to `items` those in the `bytes` that [`column_of`] made, with their counts multiplied by `sign`.
pub fn read<'a>(bytes: &'a [u8], sign: i64, items: &mut Vec<Counted<'a>>) -> Result<()> {
    let mut reader = ValueReader::new(bytes);
    while !reader.rest().is_empty() {
        let length = reader.varint()? as usize;
        let item = Counted::new(reader.bytes(length)?, sign * reader.varint()? as i64);
        let step = reader.varint()?;
        let magnitude = (step >> 1) as i64;
        items.push(Counted { step: if step & 1 == 1 { -magnitude } else { magnitude }, ..item });
    }
    Ok(())
}
