//! Finds the value with a given rank among counted values, starting from where it was last found.
//!
//! A **cursor** is the number of values that are less than some value, as a little-endian `i64`, and then that value,
//! which need not be in the map. All zeros stand before the least. One row moves a percentile by at most one value,
//! so to follow it costs a search and a step.

use std::ops::Bound;

use weir_core::Result;

use crate::aggregate::byte_list::read_i64;
use crate::state::{SortedMap, StateTable};

pub const COUNT_BYTES: usize = size_of::<i64>();

#[inline]
pub fn value_of(cursor: &[u8]) -> &[u8] {
    &cursor[COUNT_BYTES..]
}

/// Adds `count` to the number that `bytes` start with.
#[inline]
pub fn add_to(bytes: &mut [u8], count: i64) {
    let sum = read_i64(bytes) + count;
    bytes[..COUNT_BYTES].copy_from_slice(&sum.to_le_bytes());
}

/// Moves `cursor` to the value that has this `index` among all the copies in `map`.
pub fn seek(cursor: &mut [u8], index: i64, map: &SortedMap, table: &mut StateTable, start: &mut Vec<u8>) -> Result<()> {
    start.clear();
    start.extend_from_slice(value_of(cursor));
    if index < read_i64(cursor) {
        return map.scan_back(table, Bound::Excluded(start), |value, count| {
            cursor[COUNT_BYTES..].copy_from_slice(value);
            add_to(cursor, -read_i64(count));
            index < read_i64(cursor)
        });
    }
    map.scan(table, Bound::Included(start), |value, count| {
        cursor[COUNT_BYTES..].copy_from_slice(value);
        let is_further = index >= read_i64(cursor) + read_i64(count);
        if is_further {
            add_to(cursor, read_i64(count));
        }
        is_further
    })
}
