//! The entries of one table and one key group that are in memory, and which of them a run lacks.

use std::ops::Range;

use weir_core::{Error, Result, short_bytes};

use super::arena::{Address, Arena, slot_size};
use super::change_log::ChangeLog;
use super::index::HashIndex;
use super::record::{
    DIRTY, FREE, HAS_TIMER, IN_RUN, LOGGED, MAX_KEY_BYTES, MAX_VALUE_BYTES, NO_TIMER, PAGE, Record, RecordMut,
    STORED_FLAGS, TIMER_LOWERED, TOMBSTONE, header_length,
};
use super::timers::{Timer, TimerQueue};
use crate::frontier::START_OF_TIME;

/// Free memory below this is not worth a compaction.
const MIN_COMPACTED_BYTES: usize = 64 << 10;

/// Lists of dirty entries and of timers may be this much longer than twice the number of entries.
const LIST_SLACK: usize = 256;

pub struct Segment {
    pub arena: Arena,
    index: HashIndex,
    pub timers: TimerQueue,
    pub changes: ChangeLog,
    /// The addresses of the dirty entries, among some that no longer are. `None` if a scan is to find them.
    dirty: Option<Vec<Address>>,
    dirty_count: usize,
    /// Every timer before this has fired.
    pub fired: i64,
    /// `None` if every entry of the key group is in memory.
    pub spilled: Option<Spilled>,
}

/// What is known of the entries that only runs have.
pub struct Spilled {
    /// None of them has an earlier timer.
    pub earliest_timer: i64,
    /// How many have been looked up one by one.
    pub lookups: usize,
    /// Whether they are all pages.
    pub are_only_pages: bool,
}

impl Segment {
    pub fn new() -> Self {
        Self {
            arena: Arena::default(),
            index: HashIndex::default(),
            timers: TimerQueue::default(),
            changes: ChangeLog::default(),
            dirty: None,
            dirty_count: 0,
            fired: START_OF_TIME,
            spilled: None,
        }
    }

    /// A segment all of whose entries are in runs.
    pub fn spilled(fired: i64) -> Self {
        let spilled = Spilled { earliest_timer: START_OF_TIME, lookups: 0, are_only_pages: false };
        Self { fired, spilled: Some(spilled), dirty: Some(Vec::new()), ..Self::new() }
    }

    /// How many entries and tombstones it has.
    pub fn count(&self) -> usize {
        self.index.count()
    }

    pub fn memory_bytes(&self) -> usize {
        let dirty_bytes = self.dirty.as_ref().map_or(0, |dirty| dirty.capacity() * size_of::<Address>());
        self.arena.capacity() + self.index.bytes() + self.timers.bytes() + self.changes.memory_bytes() + dirty_bytes
    }

    /// About how many bytes a flush would give.
    pub fn dirty_bytes(&self) -> usize {
        if self.dirty_count == 0 {
            return 0;
        }
        self.arena.used_bytes() / self.count() * self.dirty_count
    }

    /// Whether it can be flushed and emptied now. It cannot while its operator is yet to take its changes, or to fire
    /// a timer which a run would take for fired.
    pub fn can_spill(&self) -> bool {
        self.changes.entries.is_empty() && self.has_fired_all()
    }

    /// Whether no timer has been set before the frontier since timers were last fired.
    pub fn has_fired_all(&self) -> bool {
        self.timers.earliest() >= self.fired
    }

    /// Asks the processor for the index slot of `hash`.
    #[inline(always)]
    pub fn prefetch_slot(&self, hash: u32) {
        self.index.prefetch(hash);
    }

    /// Asks the processor for the record that most likely has `hash`. This reads its index slot.
    #[inline(always)]
    pub fn prefetch_record(&self, hash: u32) {
        self.arena.prefetch(self.index.guess(hash));
    }

    /// The entry or the tombstone with this key.
    #[inline(always)]
    pub fn find(&self, hash: u32, key: &[u8]) -> Option<Address> {
        self.index.find(
            hash,
            #[inline(always)]
            |address| short_bytes::equal(self.arena.get(address).key(), key),
        )
    }

    /// Adds a record that is not dirty yet. No other may have its key.
    #[inline]
    pub fn insert(&mut self, hash: u32, flags: u8, key: &[u8], value: &[u8]) -> Result<Address> {
        if key.len() > MAX_KEY_BYTES || value.len() > MAX_VALUE_BYTES {
            return Err(too_large(key.len()));
        }
        let address = self.arena.allocate(header_length(flags) + key.len() + value.len())?;
        self.arena.get_mut(address).fill(hash, flags, key, value);
        self.index.insert(hash, address);
        Ok(address)
    }

    /// Turns a tombstone into an entry with this `value`.
    pub fn revive(&mut self, tombstone: Address, value: &[u8]) -> Result<Address> {
        let address = self.splice(tombstone, 0..0, value.len())?;
        let range = self.arena.get(address).value_range();
        let mut record = self.arena.get_mut(address);
        record.clear(TOMBSTONE);
        record.0[range].copy_from_slice(value);
        Ok(address)
    }

    /// Takes in a `record` of a run, unless there is a newer one in memory.
    pub fn adopt(&mut self, record: Record) -> Result<()> {
        let hash = record.hash();
        if self.find(hash, record.key()).is_some() {
            return Ok(());
        }
        if record.is_deleted(self.fired) {
            self.insert(hash, record.flags() | TOMBSTONE, record.key(), &[])?;
            return Ok(());
        }
        let address = self.insert(hash, record.flags() | IN_RUN, record.key(), record.value())?;
        self.arena.get_mut(address).set_timer(record.timer());
        self.timers.push(Timer { time: record.timer(), sequence: 0, hash });
        Ok(())
    }

    #[inline(always)]
    pub fn mark_dirty(&mut self, address: Address) {
        if !self.arena.get(address).has(DIRTY) {
            self.arena.get_mut(address).set(DIRTY);
            self.dirty_count += 1;
            self.list_as_dirty(address);
        }
    }

    #[inline]
    fn list_as_dirty(&mut self, address: Address) {
        if let Some(dirty) = &mut self.dirty {
            dirty.push(address);
        }
    }

    /// Notes the value of an entry that is about to change, or that `is_new`, unless the log has it already.
    #[inline(always)]
    pub fn log_change(&mut self, address: Address, is_new: bool, sequence: u32) {
        let record = self.arena.get(address);
        if !record.has(LOGGED | PAGE) {
            self.changes.push(record, is_new, sequence);
            self.arena.get_mut(address).set(LOGGED);
        }
    }

    /// Replaces the bytes `range` of a value by `length` others, which the caller is to write. The record may move.
    #[inline]
    pub fn splice(&mut self, address: Address, range: Range<usize>, length: usize) -> Result<Address> {
        if range.len() == length {
            return Ok(address);
        }
        let record = self.arena.get(address);
        let value = record.value_range();
        let value_length = value.len() - range.len() + length;
        if value_length > MAX_VALUE_BYTES {
            return Err(too_large(0));
        }
        let tail = value.start + range.end..value.end;
        let new_tail_start = value.start + range.start + length;
        let new_end = value.start + value_length;

        let mut new_address = address;
        if slot_size(new_end) == slot_size(value.end) {
            self.arena.get_mut(address).0.copy_within(tail, new_tail_start);
        } else {
            let hash = record.hash();
            new_address = self.arena.allocate(new_end)?;
            self.arena.copy(address, 0..value.start + range.start, new_address, 0);
            self.arena.copy(address, tail, new_address, new_tail_start);
            self.arena.free(address);
            self.index.redirect(hash, address, new_address);
            if self.arena.get(new_address).has(DIRTY) {
                self.list_as_dirty(new_address);
            }
        }
        self.arena.get_mut(new_address).set_value_length(value_length);
        Ok(new_address)
    }

    /// Brings the timer of an entry forward to `time`.
    #[inline]
    pub fn set_timer(&mut self, address: Address, time: i64, sequence: u32) {
        let record = self.arena.get(address);
        if !record.has(HAS_TIMER) {
            return;
        }
        self.timers.push(Timer { time, sequence, hash: record.hash() });
        let mut record = self.arena.get_mut(address);
        record.set_timer(time);
        record.set(TIMER_LOWERED);
        self.mark_dirty(address);
    }

    /// Clears the timer of an entry that `timer` is for, and gives that entry.
    #[inline]
    pub fn fire(&mut self, timer: Timer) -> Option<Address> {
        let address = self.index.find(timer.hash, |address| self.arena.get(address).timer() == timer.time)?;
        let has_later_stored_timer = self.arena.get(address).has(TIMER_LOWERED);
        let mut record = self.arena.get_mut(address);
        record.set_timer(NO_TIMER);
        if !has_later_stored_timer {
            // The version in a run has this timer or an earlier one, so it now counts as deleted.
            record.clear(IN_RUN);
        }
        self.mark_dirty(address);
        Some(address)
    }

    /// Deletes an entry. A tombstone takes its place if a run has it, if the log has it, or if `must_hide` says so.
    #[inline]
    pub fn remove(&mut self, address: Address, must_hide: bool) -> Result<()> {
        let record = self.arena.get(address);
        if !must_hide && !record.has(IN_RUN | LOGGED) {
            self.free(address);
            return Ok(());
        }
        let address = self.splice(address, 0..record.value().len(), 0)?;
        let mut record = self.arena.get_mut(address);
        record.set(TOMBSTONE);
        record.set_timer(NO_TIMER);
        self.mark_dirty(address);
        Ok(())
    }

    #[inline]
    fn free(&mut self, address: Address) {
        let record = self.arena.get(address);
        self.dirty_count -= usize::from(record.has(DIRTY));
        self.index.remove(record.hash(), address);
        self.arena.free(address);
    }

    /// The dirty records, back to back as a run has them. They count as stored from now on.
    pub fn flush(&mut self) -> Vec<u8> {
        let mut records = Vec::with_capacity(self.dirty_bytes());
        let addresses = match self.dirty.replace(Vec::new()) {
            Some(addresses) => addresses,
            None => self.arena.records().filter(|(_, record)| record.has(DIRTY)).map(|(address, _)| address).collect(),
        };
        for address in addresses {
            let record = self.arena.get(address);
            if record.flags() & (DIRTY | FREE) != DIRTY {
                continue;
            }
            let is_tombstone = record.has(TOMBSTONE);
            if !is_tombstone || record.has(IN_RUN) {
                let start = records.len();
                short_bytes::append(record.bytes(), &mut records);
                RecordMut(&mut records[start..]).clear(!STORED_FLAGS);
            }
            let mut record = self.arena.get_mut(address);
            record.clear(DIRTY | IN_RUN | TIMER_LOWERED);
            if !is_tombstone {
                record.set(IN_RUN);
            } else if self.spilled.is_none() {
                self.free(address);
            }
        }
        self.dirty_count = 0;
        records
    }

    /// Notes that all of its key group is in memory now. Tombstones then need not hide what runs have.
    pub fn mark_complete(&mut self) {
        self.spilled = None;
        let is_needless = |record: Record| record.has(TOMBSTONE) && !record.has(IN_RUN | LOGGED);
        let needless: Vec<Address> =
            self.arena.records().filter(|&(_, record)| is_needless(record)).map(|(address, _)| address).collect();
        for address in needless {
            self.free(address);
        }
    }

    /// Gives back the memory of what has been removed, if there is much. Records may move.
    #[inline]
    pub fn compact_if_sparse(&mut self) -> Result<()> {
        let max_list_length = 2 * self.count() + LIST_SLACK;
        if self.dirty.as_ref().is_some_and(|dirty| dirty.len() > max_list_length) {
            self.dirty = None;
        }
        let is_sparse = self.arena.capacity() > 4 * self.arena.used_bytes() + MIN_COMPACTED_BYTES;
        if is_sparse || self.timers.count() > max_list_length {
            self.compact()?;
        }
        Ok(())
    }

    fn compact(&mut self) -> Result<()> {
        let old = std::mem::take(&mut self.arena);
        self.index = HashIndex::with_capacity(self.count());
        self.timers = TimerQueue::default();
        self.dirty = None;
        for (_, record) in old.records() {
            let address = self.insert(record.hash(), record.flags(), record.key(), record.value())?;
            self.arena.get_mut(address).set_timer(record.timer());
            self.timers.push(Timer { time: record.timer(), sequence: 0, hash: record.hash() });
        }
        Ok(())
    }
}

#[cold]
fn too_large(key_length: usize) -> Error {
    if key_length > MAX_KEY_BYTES {
        return Error::in_data("a key or a row that the query must look up is longer than 16 MiB")
            .with_help("group, join or partition by a digest of it, such as sha2(x, 256); or use --batch");
    }
    Error::in_data("one value in the query's state is larger than 1 GiB")
        .with_help("collect fewer values for each key, as with a window or more keys")
}
