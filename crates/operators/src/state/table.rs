//! The interface through which every operator reads and writes its state.

use std::ops::Range;

use weir_core::{Error, Result};

use super::arena::Address;
use super::change_log::{ChangeSpan, EntryChanges};
use super::fetch::{Fetcher, Lookup};
use super::key::{Key, KeyGroup};
use super::record::{HAS_TIMER, LOGGED, PAGE, Record, TOMBSTONE};
use super::segment::Segment;
use crate::Frontier;
use crate::frontier::END_OF_TIME;

/// So many lookups ahead of its own, a key's index slot is prefetched, and then the record that this points at.
const SLOT_LOOKAHEAD: usize = 24;
const RECORD_LOOKAHEAD: usize = 12;

/// Up to this many due or changed entries are given in the order of their rows. More are given by key group.
const MAX_ORDERED_ENTRIES: usize = 4096;

/// How an operator uses one of its tables.
#[derive(Clone, Debug, Default)]
pub struct TableSpec {
    /// The frontier that fires its timers. With none, it has no timers.
    pub frontier: Option<Frontier>,
    /// Whether it keeps the old values of entries, for [`StateTable::take_changes`].
    pub tracks_changes: bool,
}

/// Where an entry is. It holds until the operator's call returns, the entry is removed, or its value changes length.
///
/// The methods that change the length update the id that they are given, and no copy of it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct EntryId {
    address: Address,
    group: KeyGroup,
}

impl EntryId {
    /// The key group that the entry is in.
    #[inline]
    pub fn group(self) -> KeyGroup {
        self.group
    }
}

/// An entry whose timer has fired.
#[derive(Clone, Copy, Debug)]
pub struct DueEntry {
    /// The entry.
    pub entry: EntryId,
    /// The time that its timer had. At the end of the input that may be `i64::MAX`, for no timer.
    pub time: i64,
}

/// Some key groups of one table: those of the rows that the operator has been given.
///
/// The methods that take many keys are the fast ones. They overlap cache misses, and read spilled entries together.
pub struct StateTable<'a> {
    pub(super) spec: &'a TableSpec,
    pub(super) first_group: usize,
    pub(super) segments: &'a mut [Segment],
    /// `None` if all the entries of these key groups are in memory.
    pub(super) fetcher: Option<Fetcher<'a>>,
    /// Whether a run is being written, which lookups do not read yet.
    pub(super) has_pending_runs: bool,
    pub(super) frontier: i64,
    /// Counts the timers that are set and the changes that are logged.
    pub(super) sequence: u32,
}

impl StateTable<'_> {
    /// The key groups that it has.
    pub fn key_groups(&self) -> impl Iterator<Item = KeyGroup> + use<> {
        (self.first_group..self.first_group + self.segments.len()).map(|group| group as KeyGroup)
    }

    /// Whether it has the key group of `key`. Of the calls of one micro-batch, that holds for just one.
    pub fn owns(&self, key: Key) -> bool {
        (self.first_group..self.first_group + self.segments.len()).contains(&usize::from(key.group))
    }

    /// The value of its spec's frontier, which never moves back. It is `i64::MAX` once the input has ended.
    pub fn frontier(&self) -> i64 {
        self.frontier
    }

    #[inline(always)]
    fn segment(&self, group: KeyGroup) -> &Segment {
        &self.segments[usize::from(group) - self.first_group]
    }

    #[inline(always)]
    fn segment_mut(&mut self, group: KeyGroup) -> &mut Segment {
        &mut self.segments[usize::from(group) - self.first_group]
    }

    #[inline(always)]
    fn record(&self, entry: EntryId) -> Record<'_> {
        self.segment(entry.group).arena.get(entry.address)
    }

    #[inline]
    fn next_sequence(&mut self) -> u32 {
        self.sequence = self.sequence.wrapping_add(1);
        self.sequence
    }

    /// Brings into memory the spilled entries that have these `keys`.
    #[inline]
    fn fetch(&mut self, keys: &[Key]) -> Result<()> {
        let Some(fetcher) = &self.fetcher else { return Ok(()) };
        let is_missing = |key: &&Key| {
            let segment = self.segment(key.group);
            segment.spilled.is_some() && segment.find(key.hash, key.bytes).is_none()
        };
        let mut missing: Vec<&Key> = keys.iter().filter(is_missing).collect();
        missing.sort_unstable_by_key(|key| (key.group, key.hash));
        for keys in missing.chunk_by(|a, b| a.group == b.group) {
            let group = keys[0].group;
            let lookups = keys.iter().map(|key| Lookup { hash: key.hash, key: Some(key.bytes) }).collect();
            fetcher.fetch(&mut self.segments[usize::from(group) - self.first_group], group, lookups)?;
        }
        Ok(())
    }

    /// Prefetches for the lookups that soon follow that of the first of `items`, so that their cache misses overlap.
    #[inline(always)]
    fn read_ahead<T>(&self, items: &[T], place_of: impl Fn(&T) -> (KeyGroup, u32)) {
        if let Some((group, hash)) = items.get(SLOT_LOOKAHEAD).map(&place_of) {
            self.segment(group).prefetch_slot(hash);
        }
        if let Some((group, hash)) = items.get(RECORD_LOOKAHEAD).map(&place_of) {
            self.segment(group).prefetch_record(hash);
        }
    }

    #[inline(always)]
    fn find_in_memory(&self, key: Key) -> Option<EntryId> {
        let segment = self.segment(key.group);
        let address = segment.find(key.hash, key.bytes)?;
        (!segment.arena.get(address).has(TOMBSTONE)).then_some(EntryId { address, group: key.group })
    }

    #[inline(always)]
    fn entry_in_memory(&mut self, key: Key, flags: u8, initial: &[u8]) -> Result<EntryId> {
        let flags = if self.spec.frontier.is_some() { flags | HAS_TIMER } else { flags };
        let segment = self.segment_mut(key.group);
        let address = match segment.find(key.hash, key.bytes) {
            Some(address) if !segment.arena.get(address).has(TOMBSTONE) => {
                return Ok(EntryId { address, group: key.group });
            }
            Some(tombstone) => segment.revive(tombstone, initial)?,
            None => segment.insert(key.hash, flags, key.bytes, initial)?,
        };
        segment.mark_dirty(address);
        if self.spec.tracks_changes {
            let sequence = self.next_sequence();
            self.segment_mut(key.group).log_change(address, true, sequence);
        }
        Ok(EntryId { address, group: key.group })
    }

    /// The entry with this `key`, if there is one.
    #[inline]
    pub fn find(&mut self, key: Key) -> Result<Option<EntryId>> {
        self.fetch(&[key])?;
        Ok(self.find_in_memory(key))
    }

    /// [`Self::find`] for each of `keys`.
    pub fn find_all(&mut self, keys: &[Key]) -> Result<Vec<Option<EntryId>>> {
        self.fetch(keys)?;
        let mut entries = Vec::with_capacity(keys.len());
        for (index, &key) in keys.iter().enumerate() {
            self.read_ahead(&keys[index..], |key| (key.group, key.hash));
            entries.push(self.find_in_memory(key));
        }
        Ok(entries)
    }

    /// The entry with this `key`. If there is none, it is made with the value `initial` and no timer.
    #[inline]
    pub fn entry(&mut self, key: Key, initial: &[u8]) -> Result<EntryId> {
        self.fetch(&[key])?;
        self.entry_in_memory(key, 0, initial)
    }

    /// [`Self::entry`] for each of `keys`. A key may stand twice only if its value keeps its length.
    pub fn entries(&mut self, keys: &[Key], initial: &[u8]) -> Result<Vec<EntryId>> {
        let mut entries = Vec::with_capacity(keys.len());
        self.for_each_entry(keys, initial, |_, _, entry| {
            entries.push(entry);
            Ok(())
        })?;
        Ok(entries)
    }

    /// Calls `visit` with the index and the [entry](Self::entry) of each of `keys` in turn, while that is in the cache.
    ///
    /// Keys may repeat, whatever `visit` does.
    #[inline]
    pub fn for_each_entry(
        &mut self,
        keys: &[Key],
        initial: &[u8],
        mut visit: impl FnMut(&mut Self, usize, EntryId) -> Result<()>,
    ) -> Result<()> {
        self.fetch(keys)?;
        for (index, &key) in keys.iter().enumerate() {
            self.read_ahead(&keys[index..], |key| (key.group, key.hash));
            let entry = self.entry_in_memory(key, 0, initial)?;
            visit(self, index, entry)?;
        }
        Ok(())
    }

    /// Like [`Self::entry`], for a page of another entry. [`Self::due`], [`Self::all`], change tracking and snapshots'
    /// scans leave pages out. No entry that is not a page may ever have this key.
    pub(super) fn page(&mut self, key: Key, initial: &[u8]) -> Result<EntryId> {
        self.fetch(&[key])?;
        self.entry_in_memory(key, PAGE, initial)
    }

    /// The encoded key of `entry`.
    #[inline(always)]
    pub fn key(&self, entry: EntryId) -> &[u8] {
        self.record(entry).key()
    }

    /// The value of `entry`.
    #[inline(always)]
    pub fn value(&self, entry: EntryId) -> &[u8] {
        self.record(entry).value()
    }

    #[inline(always)]
    fn note_change(&mut self, entry: EntryId) {
        if self.spec.tracks_changes {
            let sequence = self.next_sequence();
            self.segment_mut(entry.group).log_change(entry.address, false, sequence);
        }
        self.segment_mut(entry.group).mark_dirty(entry.address);
    }

    /// The value of `entry`, to be changed in place. The next checkpoint writes the entry.
    #[inline(always)]
    pub fn value_mut(&mut self, entry: EntryId) -> &mut [u8] {
        self.note_change(entry);
        let record = self.segment_mut(entry.group).arena.get_mut(entry.address);
        let range = Record(record.0).value_range();
        &mut record.0[range]
    }

    /// Replaces the bytes `range` of a value by `length` others, and gives those to be written.
    #[inline]
    pub fn splice(&mut self, entry: &mut EntryId, range: Range<usize>, length: usize) -> Result<&mut [u8]> {
        self.note_change(*entry);
        let segment = self.segment_mut(entry.group);
        entry.address = segment.splice(entry.address, range.clone(), length)?;
        let record = segment.arena.get_mut(entry.address);
        let start = Record(record.0).value_range().start + range.start;
        Ok(&mut record.0[start..start + length])
    }

    /// Replaces the value of `entry`.
    #[inline]
    pub fn set_value(&mut self, entry: &mut EntryId, value: &[u8]) -> Result<()> {
        let old_length = self.value(*entry).len();
        self.splice(entry, 0..old_length, value.len())?.copy_from_slice(value);
        Ok(())
    }

    /// Deletes `entry`.
    #[inline]
    pub fn remove(&mut self, entry: EntryId) -> Result<()> {
        if self.spec.tracks_changes {
            self.note_change(entry);
        }
        self.remove_untracked(entry)
    }

    #[inline]
    fn remove_untracked(&mut self, entry: EntryId) -> Result<()> {
        let has_pending_runs = self.has_pending_runs;
        let segment = self.segment_mut(entry.group);
        // A lookup would pass over the run that is being written, and might find an older version.
        let must_hide = has_pending_runs && segment.spilled.is_some();
        segment.remove(entry.address, must_hide)
    }

    /// The time of the timer of `entry`, or `i64::MAX` if it has none.
    #[inline]
    pub fn timer(&self, entry: EntryId) -> i64 {
        self.record(entry).timer()
    }

    /// Has the timer of `entry` fire once the frontier is past `time`, unless it is to fire earlier.
    ///
    /// A timer is never put off: when it fires too early, set it again. In a table with no frontier this does nothing.
    #[inline]
    pub fn set_timer(&mut self, entry: EntryId, time: i64) {
        if time < self.timer(entry) {
            let sequence = self.next_sequence();
            self.segment_mut(entry.group).set_timer(entry.address, time, sequence);
        }
    }

    /// The entries whose timers are before the frontier, which have none from now on.
    ///
    /// An operator must call this or [`Self::expire`] in each call that leaves no input for later, and after that set no
    /// timer before the frontier. Once the input has ended it gives every entry, and none need be removed.
    pub fn due(&mut self) -> Result<Vec<DueEntry>> {
        if self.frontier == END_OF_TIME {
            let entries = self.all()?.into_iter();
            return Ok(entries.map(|entry| DueEntry { entry, time: self.timer(entry) }).collect());
        }
        let mut due = Vec::new();
        if self.spec.frontier.is_none() {
            return Ok(due);
        }
        let mut timers = Vec::new();
        let mut sequences = Vec::new();
        for group in self.key_groups() {
            let segment = &mut self.segments[usize::from(group) - self.first_group];
            if let Some(fetcher) = &self.fetcher {
                fetcher.fetch_due(segment, group, self.frontier)?;
            }
            segment.fired = self.frontier;
            segment.timers.take_due(self.frontier, &mut timers);
            for (index, &timer) in timers.iter().enumerate() {
                self.read_ahead(&timers[index..], |timer| (group, timer.hash));
                if let Some(address) = self.segment_mut(group).fire(timer) {
                    due.push(DueEntry { entry: EntryId { address, group }, time: timer.time });
                    sequences.push(timer.sequence);
                }
            }
            timers.clear();
        }
        if due.len() > 1 && due.len() <= MAX_ORDERED_ENTRIES {
            let mut ordered: Vec<_> = sequences.into_iter().zip(due).collect();
            ordered.sort_by_key(|(sequence, due)| (due.time, *sequence));
            due = ordered.into_iter().map(|(_, due)| due).collect();
        }
        Ok(due)
    }

    /// Removes the entries that are [due](Self::due), and does not count that as a change. Take the changes first. Once
    /// the input has ended, this leaves all entries as they are.
    pub fn expire(&mut self) -> Result<()> {
        if self.frontier != END_OF_TIME {
            for due in self.due()? {
                self.remove_untracked(due.entry)?;
            }
        }
        Ok(())
    }

    /// Every entry, all of which it brings into memory.
    pub fn all(&mut self) -> Result<Vec<EntryId>> {
        self.sample(usize::MAX)
    }

    /// Every entry, if there are at most `limit`, and else that many.
    pub fn sample(&mut self, limit: usize) -> Result<Vec<EntryId>> {
        let mut entries = Vec::new();
        for (group, segment) in self.key_groups().zip(self.segments.iter_mut()) {
            if entries.len() == limit {
                break;
            }
            if let Some(fetcher) = &self.fetcher {
                fetcher.fetch_entries(segment, group)?;
            }
            let live = segment.arena.records().filter(|(_, record)| !record.has(TOMBSTONE | PAGE));
            entries.extend(live.take(limit - entries.len()).map(|(address, _)| EntryId { address, group }));
        }
        Ok(entries)
    }

    /// The entries that have been made, changed or removed since this was last called, in a table that tracks changes.
    pub fn take_changes(&mut self) -> Result<EntryChanges> {
        let mut changes = EntryChanges::default();
        for group in self.key_groups() {
            if !self.segment(group).changes.entries.is_empty() {
                self.take_changes_of(group, &mut changes)?;
            }
        }
        if changes.spans.len() <= MAX_ORDERED_ENTRIES {
            changes.spans.sort_by_key(|span| span.sequence);
        }
        Ok(changes)
    }

    fn take_changes_of(&mut self, group: KeyGroup, changes: &mut EntryChanges) -> Result<()> {
        let log = std::mem::take(&mut self.segment_mut(group).changes);
        let mut start = changes.bytes.len();
        changes.bytes.extend_from_slice(&log.bytes);
        changes.spans.reserve(log.entries.len());
        for (index, logged) in log.entries.iter().enumerate() {
            self.read_ahead(&log.entries[index..], |logged| (group, logged.hash));
            let key = start..start + logged.key_length as usize;
            start = key.end + logged.old_length.unwrap_or(0) as usize;
            let segment = self.segment_mut(group);
            let Some(address) = segment.find(logged.hash, &changes.bytes[key.clone()]) else { continue };
            segment.arena.get_mut(address).clear(LOGGED);
            let record = segment.arena.get(address);
            let is_removed = record.has(TOMBSTONE);
            let old_value = logged.old_length.map(|_| &changes.bytes[key.end..start]);
            let is_changed = old_value != (!is_removed).then(|| record.value());

            let mut entry = Some(EntryId { address, group });
            if let Some(tombstone) = entry.take_if(|_| is_removed) {
                self.remove_untracked(tombstone)?;
            }
            if is_changed {
                changes.spans.push(ChangeSpan { key, old_length: logged.old_length, entry, sequence: logged.sequence });
            }
        }
        Ok(())
    }

    /// Ends a call of the operator. If that `was_last` for its input, it must have fired its timers.
    pub(crate) fn finish(&mut self, was_last: bool) -> Result<()> {
        let has_timers_to_fire = |segment: &Segment| segment.fired < self.frontier || !segment.has_fired_all();
        let is_checked = was_last && self.spec.frontier.is_some() && self.frontier != END_OF_TIME;
        if is_checked && self.segments.iter().any(has_timers_to_fire) && !self.due()?.is_empty() {
            return Err(Error::internal("an operator has left a timer that is due"));
        }
        self.segments.iter_mut().try_for_each(Segment::compact_if_sparse)
    }

    pub(crate) fn memory_bytes(&self) -> usize {
        self.segments.iter().map(Segment::memory_bytes).sum()
    }
}
