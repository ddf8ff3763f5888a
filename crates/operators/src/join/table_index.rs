//! A hash index of the rows of a table, which is probed a batch at a time.

use std::hash::BuildHasher;

use arrow::buffer::NullBuffer;
use foldhash::fast::RandomState;
use weir_core::row_codec::EncodedRows;

/// Stands for no row.
const NONE: u32 = u32::MAX;

#[derive(Clone, Copy)]
struct Slot {
    /// The high half of the key's hash.
    tag: u32,
    /// The first row with the key.
    row: u32,
}

/// Finds the rows that have a key. It is a table with open addressing, at most half full.
pub(super) struct TableIndex {
    hasher: RandomState,
    keys: EncodedRows,
    slots: Vec<Slot>,
    /// For each row, the next one with its key. This is empty if no two rows have the same key.
    next_rows: Vec<u32>,
}

impl std::fmt::Debug for TableIndex {
    fn fmt(&self, formatter: &mut std::fmt::Formatter) -> std::fmt::Result {
        write!(formatter, "an index of {} rows", self.keys.row_count())
    }
}

impl TableIndex {
    /// Indexes the rows with these `keys`, but for those that `null_keys` marks.
    pub fn new(keys: EncodedRows, null_keys: Option<&NullBuffer>) -> Self {
        let row_count = keys.row_count();
        let slots = vec![Slot { tag: 0, row: NONE }; (2 * row_count).next_power_of_two()];
        let mut index = Self { hasher: RandomState::default(), keys, slots, next_rows: Vec::new() };
        let hashes = index.hashes(&index.keys);
        // Each row goes before those of its key that are there already, so the last comes first.
        for row in (0..row_count).rev().filter(|&row| null_keys.is_none_or(|nulls| nulls.is_valid(row))) {
            let position = index.position(hashes[row], |known| index.keys.row(known) == index.keys.row(row));
            let next = index.slots[position].row;
            if next != NONE {
                index.next_rows.resize(row_count, NONE);
                index.next_rows[row] = next;
            }
            index.slots[position] = Slot { tag: (hashes[row] >> 32) as u32, row: row as u32 };
        }
        index
    }

    fn hashes(&self, keys: &EncodedRows) -> Vec<u64> {
        keys.iter().map(|key| self.hasher.hash_one(key)).collect()
    }

    /// The first slot for `hash` that is free, or that has its tag and a row that `has_key`.
    #[inline]
    fn position(&self, hash: u64, has_key: impl Fn(usize) -> bool) -> usize {
        let mask = self.slots.len() - 1;
        let mut position = hash as usize & mask;
        loop {
            let slot = self.slots[position];
            if slot.row == NONE || (slot.tag == (hash >> 32) as u32 && has_key(slot.row as usize)) {
                return position;
            }
            position = (position + 1) & mask;
        }
    }

    /// For each of `keys`, the first row that has it.
    ///
    /// It goes over the keys several times, so that no read of memory waits for that of another key.
    pub fn first_rows(&self, keys: &EncodedRows) -> Vec<Option<u32>> {
        let mask = self.slots.len() - 1;
        let hashes = self.hashes(keys);
        let first_slots: Vec<Slot> = hashes.iter().map(|&hash| self.slots[hash as usize & mask]).collect();
        let guess = |(&hash, slot): (&u64, Slot)| match slot {
            Slot { tag, row } if row == NONE || tag == (hash >> 32) as u32 => row,
            _ => self.slots[self.position(hash, |_| true)].row,
        };
        let guesses: Vec<u32> = hashes.iter().zip(first_slots).map(guess).collect();
        let confirm = |(index, guess): (usize, u32)| {
            let has_key = |row: usize| self.keys.row(row) == keys.row(index);
            let is_right = guess == NONE || has_key(guess as usize);
            let row = if is_right { guess } else { self.slots[self.position(hashes[index], has_key)].row };
            (row != NONE).then_some(row)
        };
        guesses.into_iter().enumerate().map(confirm).collect()
    }

    /// The next row that has the key of `row`.
    #[inline]
    pub fn next_row(&self, row: u32) -> Option<u32> {
        self.next_rows.get(row as usize).copied().filter(|&next| next != NONE)
    }
}
