//! How a join stores the rows of one side.
//!
//! A side's table has an entry for each join key. Its timer is the earliest expiry of the key's rows. Its value is a
//! [`SortedMap`] with no header, and with an item for each row:
//!
//! ```text
//!                    key                        value
//! append-only side:  time | sequence            match count | row
//! updating side:     time | row | sequence      match count
//! ```
//!
//! So a band is a run of items, expiry drains a prefix, and a delete seeks its row.
//!
//! - The time is the row's expiry, or else the column of the side's band. A side with neither has no time. It is an
//!   `i64`, big-endian and with its sign bit flipped.
//! - The sequence is a big-endian `u64`, which tells equal rows apart and keeps the order of arrival.
//! - The match count is a little-endian `u32`. Only [`Storage::CountedRows`] has it.
//!
//! With [`Storage::KeyCounts`], an entry's value is just the number of the key's rows, as a little-endian `u64`.

use std::ops::Bound;

use arrow::array::RecordBatch;
use weir_core::row_codec::RowCodec;
use weir_core::{ChangeKind, Result};

use super::JoinSpec;
use super::band::{NO_TIME, TimeRange, times_in};
use super::items::Items;
use crate::frontier::END_OF_TIME;
use crate::state::{EntryId, Key, RowsByKey, SortedMap, StateTable};

const TIME_BYTES: usize = size_of::<i64>();
const SEQUENCE_BYTES: usize = size_of::<u64>();
const MATCH_COUNT_BYTES: usize = size_of::<u32>();

/// What a side keeps of its rows.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Storage {
    Rows,
    /// Each row with the number of its matches, since it is in the result by itself depending on that. If the other side
    /// is append-only, the number tells only whether there are any.
    CountedRows,
    /// Only the rows that have no match yet. One that has can neither lose it nor be in a pair.
    UnmatchedRows,
    /// How many rows each key has, since the other side asks only whether there are any.
    KeyCounts,
}

/// A batch of rows that one side inserts or deletes.
pub(super) struct Rows<'a> {
    pub side: usize,
    pub kind: ChangeKind,
    /// It starts with the side's own columns.
    pub batch: &'a RecordBatch,
    /// The different join keys of these rows, among others.
    pub keys: &'a [Key<'a>],
    /// For each row, the index of its key.
    pub key_of_row: &'a [u32],
    pub times: Vec<i64>,
    /// For each row, how many matches have been found.
    pub match_counts: Vec<u32>,
    pub first_sequence: u64,
}

/// How much one [`Side::read`] may add. It adds at least one item, if there is one.
#[derive(Clone, Copy)]
pub(super) struct ReadLimit {
    pub items: usize,
    pub bytes: usize,
}

/// The stored rows of one key that are in a band.
#[derive(Clone, Copy)]
pub(super) struct Search<'a> {
    pub join_key: u32,
    pub entry: EntryId,
    pub band: TimeRange,
    /// The key of the last item that has been read already.
    pub after: Option<&'a [u8]>,
}

pub(super) struct Side {
    pub key_codec: RowCodec,
    pub row_codec: RowCodec,
    pub storage: Storage,
    pub expires: bool,
    pub is_updating: bool,
    time_column: Option<usize>,
    null_time: i64,
}

impl Side {
    pub fn new(spec: &JoinSpec, side: usize) -> Result<Self> {
        let own = &spec.sides[side];
        let storage = match (spec.emits_pairs(), spec.emits_single_rows(side)) {
            (false, false) if spec.condition.is_none() => Storage::KeyCounts,
            (false, true) if !spec.sides[1 - side].is_updating => Storage::UnmatchedRows,
            (_, true) => Storage::CountedRows,
            (_, false) => Storage::Rows,
        };
        let expiry_column = own.expiry.as_ref().map(|expiry| expiry.column);
        // With no condition, the expiry is one of the keys. Where NULL keys match, they may do so at any time.
        let null_times_match = spec.nulls_match && spec.condition.is_none();
        Ok(Self {
            key_codec: spec.key_codec(side)?,
            row_codec: RowCodec::for_columns(&own.input, 0..own.width)?,
            storage,
            expires: expiry_column.is_some(),
            is_updating: own.is_updating,
            time_column: expiry_column.or(own.band.as_ref().map(|band| band.column)),
            null_time: if null_times_match { END_OF_TIME } else { NO_TIME },
        })
    }

    /// The time of each row of `batch`. If the side has no times, they are all 0.
    pub fn times(&self, batch: &RecordBatch) -> Result<Vec<i64>> {
        match self.time_column {
            Some(column) => times_in(batch, column, self.null_time),
            None => Ok(vec![0; batch.num_rows()]),
        }
    }

    #[inline]
    fn time_length(&self) -> usize {
        if self.time_column.is_some() { TIME_BYTES } else { 0 }
    }

    #[inline]
    fn match_count_length(&self) -> usize {
        if self.storage == Storage::CountedRows { MATCH_COUNT_BYTES } else { 0 }
    }

    /// The time in the `key` of an item.
    #[inline]
    pub fn time_of(&self, key: &[u8]) -> i64 {
        match key.first_chunk() {
            Some(bytes) if self.time_column.is_some() => i64::from_be_bytes(*bytes) ^ i64::MIN,
            _ => 0,
        }
    }

    /// The match count in the `value` of an item, or 0 if it has none.
    #[inline]
    pub fn match_count_of(&self, value: &[u8]) -> u32 {
        match value.first_chunk() {
            Some(bytes) if self.storage == Storage::CountedRows => u32::from_le_bytes(*bytes),
            _ => 0,
        }
    }

    /// The own columns of the rows of `items`.
    pub fn decode(&self, items: &Items) -> Result<RecordBatch> {
        let indices = 0..items.len();
        if self.is_updating {
            return self.row_codec.decode(indices.map(|index| &items.key(index)[self.time_length()..]));
        }
        self.row_codec.decode(indices.map(|index| &items.value(index)[self.match_count_length()..]))
    }

    /// Copies to `items` what `search` finds, and tells whether that was all.
    #[inline]
    pub fn read(&self, table: &mut StateTable, search: Search, limit: ReadLimit, items: &mut Items) -> Result<bool> {
        let first_time = time_bytes(search.band.first);
        let from = match search.after {
            Some(key) => Bound::Excluded(key),
            None if search.band == TimeRange::ALL => Bound::Unbounded,
            None => Bound::Included(&first_time[..self.time_length()]),
        };
        let max_length = items.len().saturating_add(limit.items.max(1));
        let max_bytes = items.byte_count().saturating_add(limit.bytes.max(1));
        let mut is_complete = true;
        SortedMap::new(search.entry, 0).scan(table, from, |key, value| {
            if self.time_of(key) > search.band.last {
                return false;
            }
            is_complete = items.len() < max_length && items.byte_count() < max_bytes;
            if is_complete {
                items.push(search.join_key, &[key], &[value]);
            }
            is_complete
        })?;
        Ok(is_complete)
    }

    /// Copies to `items` the rows of `entry` that have no match.
    pub fn read_unmatched(&self, table: &mut StateTable, entry: EntryId, items: &mut Items) -> Result<()> {
        SortedMap::new(entry, 0).scan(table, Bound::Unbounded, |key, value| {
            if self.match_count_of(value) == 0 {
                items.push(0, &[key], &[value]);
            }
            true
        })
    }

    /// Stores the `chosen` ones of `rows`.
    pub fn insert(&self, table: &mut StateTable, rows: &Rows, chosen: &[u32]) -> Result<()> {
        if chosen.is_empty() {
            return Ok(());
        }
        let mut groups = KeyedRows::new(rows, chosen);
        if self.storage == Storage::KeyCounts {
            return table.for_each_entry(&groups.keys, &0_u64.to_le_bytes(), |table, group, entry| {
                let added = groups.range(group);
                if self.expires {
                    table.set_timer(entry, rows.times[groups.rows[added.start] as usize]);
                }
                let count = key_count(table, entry) + added.len() as u64;
                table.value_mut(entry).copy_from_slice(&count.to_le_bytes());
                Ok(())
            });
        }
        if self.time_column.is_some() {
            groups.sort_by_time(&rows.times);
        }
        // To encode a few rows in vain costs less than to gather the others first.
        let encodes_all = 4 * chosen.len() > 3 * rows.batch.num_rows();
        let encoded = if encodes_all {
            self.row_codec.encode(rows.batch)?
        } else {
            self.row_codec.encode_rows(rows.batch, &groups.rows)?
        };
        let row_bytes = |index: usize| encoded.row(if encodes_all { groups.rows[index] as usize } else { index });
        let is_row_the_value = !self.is_updating && self.storage != Storage::CountedRows;
        let mut items = Items::default();
        for (index, &row) in groups.rows.iter().enumerate() {
            let bytes = row_bytes(index);
            let time = &time_bytes(rows.times[row as usize])[..self.time_length()];
            let sequence = &(rows.first_sequence + u64::from(row)).to_be_bytes();
            let match_count = &rows.match_counts[row as usize].to_le_bytes()[..self.match_count_length()];
            if self.is_updating {
                items.push(0, &[time, bytes, sequence], &[match_count]);
            } else if is_row_the_value {
                items.push(0, &[time, sequence], &[]);
            } else {
                items.push(0, &[time, sequence], &[match_count, bytes]);
            }
        }
        let value = |index: usize| if is_row_the_value { row_bytes(index) } else { items.value(index) };
        table.for_each_entry(&groups.keys, &[], |table, group, entry| {
            let added = groups.range(group);
            if self.expires {
                table.set_timer(entry, rows.times[groups.rows[added.start] as usize]);
            }
            SortedMap::new(entry, 0).extend(table, added.map(|index| (items.key(index), value(index))))
        })
    }

    /// Removes a stored copy of each of the `chosen` ones of `rows`, if there is one.
    pub fn remove(&self, table: &mut StateTable, rows: &Rows, chosen: &[u32]) -> Result<()> {
        let groups = KeyedRows::new(rows, chosen);
        let entries = table.find_all(&groups.keys)?;
        let found = entries.into_iter().enumerate().filter_map(|(group, entry)| Some((groups.range(group), entry?)));
        if self.storage == Storage::KeyCounts {
            for (removed, entry) in found {
                match key_count(table, entry).saturating_sub(removed.len() as u64) {
                    0 => table.remove(entry)?,
                    count => table.value_mut(entry).copy_from_slice(&count.to_le_bytes()),
                }
            }
            return Ok(());
        }
        let encoded = self.row_codec.encode_rows(rows.batch, &groups.rows)?;
        let mut prefix = Vec::new();
        let mut item_key = Vec::new();
        for (removed, entry) in found {
            let mut map = SortedMap::new(entry, 0);
            for index in removed {
                prefix.clear();
                prefix.extend_from_slice(&time_bytes(rows.times[groups.rows[index] as usize])[..self.time_length()]);
                prefix.extend_from_slice(encoded.row(index));
                item_key.clear();
                map.scan(table, Bound::Included(&prefix), |key, _| {
                    if key.len() == prefix.len() + SEQUENCE_BYTES && key.starts_with(&prefix) {
                        item_key.extend_from_slice(key);
                    }
                    false
                })?;
                if !item_key.is_empty() {
                    map.remove(table, &item_key)?;
                }
            }
            delete_if_empty(table, map)?;
        }
        Ok(())
    }

    /// Gives the stored row with this `key` so many `matches` more, or fewer if they are deleted. Tells whether it has
    /// gained its first or lost its last. The row may go, and its `entry` with it.
    pub fn add_matches(
        &self,
        table: &mut StateTable,
        entry: &mut Option<EntryId>,
        key: &[u8],
        kind: ChangeKind,
        matches: u32,
    ) -> Result<bool> {
        let Some(mut map) = entry.map(|entry| SortedMap::new(entry, 0)) else { return Ok(false) };
        if self.storage == Storage::UnmatchedRows {
            let was_stored = map.remove(table, key)?;
            *entry = delete_if_empty(table, map)?;
            return Ok(was_stored);
        }
        let Some(bytes) = map.get_mut(table, key)?.and_then(|value| value.first_chunk_mut()) else { return Ok(false) };
        let old_count = u32::from_le_bytes(*bytes);
        let new_count = match kind {
            ChangeKind::Insert => old_count.saturating_add(matches),
            ChangeKind::Delete => old_count.saturating_sub(matches),
        };
        *bytes = new_count.to_le_bytes();
        Ok((old_count == 0) != (new_count == 0))
    }

    /// Removes the rows of a due `entry` that the frontier has passed, and copies those with no match to any
    /// `unmatched`. Tells whether it has rows left. If not, the caller is to remove it.
    ///
    /// It stops early once `unmatched` has `max_bytes`.
    #[inline]
    pub fn drain_expired(
        &self,
        table: &mut StateTable,
        entry: &mut EntryId,
        mut unmatched: Option<&mut Items>,
        max_bytes: usize,
    ) -> Result<bool> {
        let frontier = table.frontier();
        let mut map = SortedMap::new(*entry, 0);
        let mut next_time = None;
        map.drain_while(table, |key, value| {
            let time = self.time_of(key);
            let is_full = unmatched.as_ref().is_some_and(|unmatched| unmatched.byte_count() >= max_bytes);
            if is_full || (time >= frontier && frontier != END_OF_TIME) {
                next_time = Some(time);
                return false;
            }
            if let Some(unmatched) = &mut unmatched
                && self.match_count_of(value) == 0
            {
                unmatched.push(0, &[key], &[value]);
            }
            true
        })?;
        *entry = map.entry();
        if let Some(time) = next_time {
            table.set_timer(*entry, time);
        }
        Ok(next_time.is_some())
    }
}

/// How many rows the key of `entry` has, with [`Storage::KeyCounts`].
#[inline]
pub(super) fn key_count(table: &StateTable, entry: EntryId) -> u64 {
    table.value(entry).first_chunk().map_or(0, |bytes| u64::from_le_bytes(*bytes))
}

#[inline]
fn time_bytes(time: i64) -> [u8; TIME_BYTES] {
    (time ^ i64::MIN).to_be_bytes()
}

/// Gives the entry of `map`, unless that was empty and is deleted.
fn delete_if_empty(table: &mut StateTable, map: SortedMap) -> Result<Option<EntryId>> {
    if !map.is_empty(table) {
        return Ok(Some(map.entry()));
    }
    map.delete(table)?;
    Ok(None)
}

/// Some rows of a batch, in a group for each key that they have.
struct KeyedRows<'a> {
    keys: Vec<Key<'a>>,
    rows: Vec<u32>,
    /// Where each group starts in `rows`, and then where the last one ends.
    starts: Vec<u32>,
}

impl<'a> KeyedRows<'a> {
    fn new(rows: &Rows<'a>, chosen: &[u32]) -> Self {
        const NO_GROUP: u32 = u32::MAX;
        let mut group_of_key = vec![NO_GROUP; rows.keys.len()];
        let mut keys = Vec::with_capacity(chosen.len().min(rows.keys.len()));
        let mut group_of_row = Vec::with_capacity(chosen.len());
        for &row in chosen {
            let key = rows.key_of_row[row as usize] as usize;
            if group_of_key[key] == NO_GROUP {
                group_of_key[key] = keys.len() as u32;
                keys.push(rows.keys[key]);
            }
            group_of_row.push(group_of_key[key]);
        }
        let RowsByKey { rows: positions, starts } = RowsByKey::new(&group_of_row, keys.len());
        Self { keys, rows: positions.into_iter().map(|position| chosen[position as usize]).collect(), starts }
    }

    #[inline]
    fn range(&self, group: usize) -> std::ops::Range<usize> {
        self.starts[group] as usize..self.starts[group + 1] as usize
    }

    fn sort_by_time(&mut self, times: &[i64]) {
        sort_groups_by_time(&mut self.rows, &self.starts, times);
    }
}

/// Sorts each of the groups of `rows` that lie between two `starts`. Rows with equal `times` keep their order.
pub(super) fn sort_groups_by_time(rows: &mut [u32], starts: &[u32], times: &[i64]) {
    for bounds in starts.windows(2).filter(|bounds| bounds[1] - bounds[0] > 1) {
        rows[bounds[0] as usize..bounds[1] as usize].sort_by_key(|&row| times[row as usize]);
    }
}
