//! The bytes of one entry, which are the same in memory and in a run.
//!
//! ```text
//! hash: u32 | flags: u8 | key length: u24 | value length: u32 | timer: i64, if the table has timers | key | value
//! ```
//!
//! Numbers are little-endian. Checkpoints hold these bytes, so the layout must not change.

use std::ops::Range;

use weir_core::short_bytes;

/// The timer of an entry that has none.
pub const NO_TIMER: i64 = i64::MAX;

pub const MAX_KEY_BYTES: usize = (1 << 24) - 1;
pub const MAX_VALUE_BYTES: usize = 1 << 30;

const FLAGS: usize = 4;
const VALUE_LENGTH: usize = 8;
const TIMER: usize = 12;

/// The header has a timer.
pub const HAS_TIMER: u8 = 1;
/// The entry is deleted. It has no value.
pub const TOMBSTONE: u8 = 2;
/// The entry is a part of another one, so scans and timers leave it out.
pub const PAGE: u8 = 4;
/// The flags that runs store. The others are of use only in memory.
pub const STORED_FLAGS: u8 = HAS_TIMER | TOMBSTONE | PAGE;

/// It has changed since it was last flushed.
pub const DIRTY: u8 = 8;
/// A run has a version of it that counts, so to delete it takes a tombstone.
pub const IN_RUN: u8 = 16;
/// Its timer has been brought forward since it was flushed, so the version in a run may have a later one.
pub const TIMER_LOWERED: u8 = 32;
/// The change log has its old value.
pub const LOGGED: u8 = 64;
/// The slot holds no entry. The hash's place has the address of the next free slot of that size.
pub const FREE: u8 = 128;

#[inline(always)]
fn array_at<const N: usize>(bytes: &[u8], offset: usize) -> [u8; N] {
    let mut array = [0; N];
    array.copy_from_slice(&bytes[offset..offset + N]);
    array
}

#[inline(always)]
pub fn header_length(flags: u8) -> usize {
    TIMER + usize::from(flags & HAS_TIMER) * size_of::<i64>()
}

/// Bytes that start with a record.
#[derive(Clone, Copy)]
pub struct Record<'a>(pub &'a [u8]);

impl<'a> Record<'a> {
    /// The records that stand back to back in `bytes`.
    pub fn all_in(mut bytes: &'a [u8]) -> impl Iterator<Item = Self> {
        std::iter::from_fn(move || {
            if bytes.is_empty() {
                return None;
            }
            let length = Self(bytes).length();
            bytes.split_off(..length).map(Self)
        })
    }

    #[inline(always)]
    pub fn hash(self) -> u32 {
        u32::from_le_bytes(array_at(self.0, 0))
    }

    #[inline(always)]
    pub fn flags(self) -> u8 {
        self.0[FLAGS]
    }

    /// Whether it has any of `flags`.
    #[inline(always)]
    pub fn has(self, flags: u8) -> bool {
        self.flags() & flags != 0
    }

    #[inline(always)]
    pub fn timer(self) -> i64 {
        if self.has(HAS_TIMER) { i64::from_le_bytes(array_at(self.0, TIMER)) } else { NO_TIMER }
    }

    /// Whether a stored record counts as deleted, in a table whose timers before `fired` have fired.
    #[inline(always)]
    pub fn is_deleted(self, fired: i64) -> bool {
        self.has(TOMBSTONE) || self.timer() < fired
    }

    #[inline(always)]
    fn key_range(self) -> Range<usize> {
        let word = u32::from_le_bytes(array_at(self.0, FLAGS));
        let start = header_length(word as u8);
        start..start + (word >> 8) as usize
    }

    #[inline(always)]
    pub fn value_range(self) -> Range<usize> {
        let start = self.key_range().end;
        start..start + u32::from_le_bytes(array_at(self.0, VALUE_LENGTH)) as usize
    }

    #[inline(always)]
    pub fn key(self) -> &'a [u8] {
        &self.0[self.key_range()]
    }

    #[inline(always)]
    pub fn value(self) -> &'a [u8] {
        &self.0[self.value_range()]
    }

    #[inline(always)]
    pub fn length(self) -> usize {
        self.value_range().end
    }

    /// The record, without whatever follows it.
    #[inline(always)]
    pub fn bytes(self) -> &'a [u8] {
        &self.0[..self.length()]
    }
}

/// Bytes that start with a record, which is to be changed.
pub struct RecordMut<'a>(pub &'a mut [u8]);

impl RecordMut<'_> {
    /// Writes a whole record, with no timer set.
    #[inline(always)]
    pub fn fill(&mut self, hash: u32, flags: u8, key: &[u8], value: &[u8]) {
        self.set_hash(hash);
        self.0[FLAGS..VALUE_LENGTH].copy_from_slice(&((key.len() as u32) << 8 | u32::from(flags)).to_le_bytes());
        self.set_value_length(value.len());
        self.set_timer(NO_TIMER);
        let (key_bytes, rest) = self.0[header_length(flags)..].split_at_mut(key.len());
        short_bytes::copy(key, key_bytes);
        short_bytes::copy(value, rest);
    }

    #[inline(always)]
    pub fn set_hash(&mut self, hash: u32) {
        self.0[..FLAGS].copy_from_slice(&hash.to_le_bytes());
    }

    #[inline(always)]
    pub fn set(&mut self, flags: u8) {
        self.0[FLAGS] |= flags;
    }

    #[inline(always)]
    pub fn clear(&mut self, flags: u8) {
        self.0[FLAGS] &= !flags;
    }

    #[inline(always)]
    pub fn set_value_length(&mut self, length: usize) {
        self.0[VALUE_LENGTH..TIMER].copy_from_slice(&(length as u32).to_le_bytes());
    }

    /// This does nothing in a table that has no timers.
    #[inline(always)]
    pub fn set_timer(&mut self, time: i64) {
        if self.0[FLAGS] & HAS_TIMER != 0 {
            self.0[TIMER..TIMER + size_of::<i64>()].copy_from_slice(&time.to_le_bytes());
        }
    }
}
