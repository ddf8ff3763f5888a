//! Keeps track of which rows of a sorted map are between an offset and a limit, without numbering them.
//!
//! A **cut** marks the end of the first so many rows. A partition has two: after the skipped rows, and after the last
//! wanted one. They are stored one after the other, with little-endian numbers:
//!
//! ```text
//! the rows before it: u64 | how many of those are copies of the last: u32 | the length of its position: u32 | position
//! ```

use std::cmp::Ordering;
use std::ops::{Bound, Range};

use weir_core::Result;

use super::ranks::{COUNT_BYTES, count_in};
use super::sorted::RowChange;
use crate::state::{SortedMap, StateTable};

#[derive(Default)]
pub(super) struct Cut {
    rows_before: u64,
    /// How many copies of the row at `position` are before the cut. All copies of earlier rows are.
    copies_before: u32,
    position: Vec<u8>,
}

impl Cut {
    /// Takes a cut from the front of `bytes`. If they are empty, it is before all rows.
    pub fn read(bytes: &mut &[u8]) -> Self {
        let mut read = || {
            let rows_before = u64::from_le_bytes(*bytes.split_off(..size_of::<u64>())?.first_chunk()?);
            let copies_before = count_in(bytes.split_off(..COUNT_BYTES)?);
            let length = count_in(bytes.split_off(..COUNT_BYTES)?);
            Some(Self { rows_before, copies_before, position: bytes.split_off(..length as usize)?.to_vec() })
        };
        read().unwrap_or_default()
    }

    pub fn write(&self, out: &mut Vec<u8>) {
        out.extend(self.rows_before.to_le_bytes());
        out.extend(self.copies_before.to_le_bytes());
        out.extend((self.position.len() as u32).to_le_bytes());
        out.extend_from_slice(&self.position);
    }

    /// Moves to after the first `row_count` rows of `map`, which has just had these `changes`.
    ///
    /// It calls `on_crossing` with the position and the payload of each row, and how many more copies are before it.
    pub fn follow(
        &mut self,
        row_count: u64,
        changes: &[RowChange],
        map: &SortedMap,
        table: &mut StateTable,
        mut on_crossing: impl FnMut(&[u8], &[u8], i64),
    ) -> Result<()> {
        for change in changes {
            let difference = match change.position.cmp(&self.position) {
                Ordering::Less => change.difference,
                Ordering::Equal => {
                    let lost = self.copies_before.saturating_sub(change.copies);
                    self.copies_before -= lost;
                    -i64::from(lost)
                }
                Ordering::Greater => break,
            };
            self.rows_before = self.rows_before.saturating_add_signed(difference);
            on_crossing(change.position, change.payload, difference);
        }
        if self.rows_before == row_count {
            return Ok(());
        }

        let start = self.position.clone();
        let copies_at_start = self.copies_before;
        let moves_back = self.rows_before > row_count;
        let cross = |position: &[u8], value: &[u8]| {
            let copies = count_in(value);
            let distance = u32::try_from(self.rows_before.abs_diff(row_count)).unwrap_or(u32::MAX);
            let old = match moves_back {
                _ if position == start => copies_at_start,
                true => copies,
                false => 0,
            };
            let new = if moves_back { old.saturating_sub(distance) } else { copies.min(old.saturating_add(distance)) };
            let difference = i64::from(new) - i64::from(old);
            on_crossing(position, &value[COUNT_BYTES..], difference);
            self.rows_before = self.rows_before.saturating_add_signed(difference);
            self.copies_before = new;
            position.clone_into(&mut self.position);
            self.rows_before != row_count
        };
        if moves_back {
            map.scan_back(table, Bound::Included(&start), cross)
        } else {
            map.scan(table, Bound::Included(&start), cross)
        }
    }
}

/// Rows that enter or leave the result. One may do both, as when it is inserted and at once pushed out.
#[derive(Default)]
pub(super) struct Crossings {
    bytes: Vec<u8>,
    rows: Vec<Crossing>,
}

struct Crossing {
    position: Range<usize>,
    /// The payload follows the position.
    end: usize,
    difference: i64,
}

impl Crossings {
    pub fn push(&mut self, position: &[u8], payload: &[u8], difference: i64) {
        let start = self.bytes.len();
        self.bytes.extend_from_slice(position);
        self.bytes.extend_from_slice(payload);
        self.rows.push(Crossing { position: start..start + position.len(), end: self.bytes.len(), difference });
    }

    /// Calls `visit` with the position, the payload and the net difference of each row in order, and forgets them.
    pub fn drain(&mut self, mut visit: impl FnMut(&[u8], &[u8], i64)) {
        let position_of = |row: &Crossing| &self.bytes[row.position.clone()];
        self.rows.sort_by_key(position_of);
        for equal in self.rows.chunk_by(|a, b| position_of(a) == position_of(b)) {
            let row = &equal[0];
            visit(position_of(row), &self.bytes[row.position.end..row.end], equal.iter().map(|it| it.difference).sum());
        }
        self.bytes.clear();
        self.rows.clear();
    }
}
