//! A few rows for each partition of an append-only input, all in the value of its entry.
//!
//! ```text
//! value: how many rows: u8 | how many more were final, and have been dropped: u8 | the rows, from the last to the first
//! row:   the length of the sort key: u32 | the length of the rest: u32 | sort key | rest
//! ```
//!
//! Lengths are little-endian, and are left out where the columns have a fixed width. The last row comes first since a
//! new row is compared with that one, and most get no further.

use std::cmp::Ordering;

use arrow::array::RecordBatch;
use weir_core::batch::times;
use weir_core::row_codec::EncodedRows;
use weir_core::{Changes, Result};

use super::rows::{ArrivalOrder, Batches, Codecs, RankedRow, RowList};
use super::{Closing, TopNSpec};
use crate::sort::compare;
use crate::state::{DistinctKeys, EntryId, Key, StateTable};

const COUNT: usize = 0;
const DROPPED: usize = 1;
const HEADER_BYTES: usize = 2;
const LENGTH_BYTES: usize = size_of::<u32>();

/// Of up to this many rows, it costs less to encode all than to choose those that are needed.
const MAX_UNFILTERED_ROWS: usize = 64;

pub(super) struct Inline {
    spec: TopNSpec,
    codecs: Codecs,
    /// How many rows a partition has at most.
    capacity: usize,
    latest_leads: bool,
    sort_key_width: Option<usize>,
    rest_width: Option<usize>,
    /// How many bytes of a row are its lengths.
    lengths_bytes: usize,
}

/// A row in a value.
#[derive(Clone, Copy)]
struct StoredRow<'a> {
    /// All of it, with its lengths.
    whole: &'a [u8],
    sort_key: &'a [u8],
}

/// A row that has just come.
#[derive(Clone, Copy)]
struct NewRow<'a> {
    sort_key: &'a [u8],
    rest: &'a [u8],
}

/// Takes the length of a part of a row from the front of `bytes`, unless it has a fixed `width`.
#[inline]
fn read_length(width: Option<usize>, bytes: &mut &[u8]) -> Option<usize> {
    width.or_else(|| {
        let (length, after) = bytes.split_first_chunk()?;
        *bytes = after;
        Some(u32::from_le_bytes(*length) as usize)
    })
}

impl Inline {
    pub fn new(spec: &TopNSpec, codecs: &Codecs) -> Self {
        let sort_key_width = codecs.order.fixed_width();
        let rest_width = codecs.rest.fixed_width();
        Self {
            spec: spec.clone(),
            codecs: codecs.clone(),
            capacity: spec.last_rank() as usize,
            latest_leads: spec.latest_leads(),
            sort_key_width,
            rest_width,
            lengths_bytes: LENGTH_BYTES * (usize::from(sort_key_width.is_none()) + usize::from(rest_width.is_none())),
        }
    }

    /// The rows of `value`, from the last to the first.
    #[inline]
    fn rows<'a>(&self, value: &'a [u8]) -> impl Iterator<Item = StoredRow<'a>> {
        let mut bytes = &value[HEADER_BYTES..];
        (0..value[COUNT]).map_while(move |_| {
            let mut parts = bytes;
            let sort_key_length = read_length(self.sort_key_width, &mut parts)?;
            let rest_length = read_length(self.rest_width, &mut parts)?;
            let whole = bytes.split_off(..self.lengths_bytes + sort_key_length + rest_length)?;
            Some(StoredRow { whole, sort_key: &parts[..sort_key_length] })
        })
    }

    #[inline]
    fn length_of(&self, row: NewRow) -> usize {
        self.lengths_bytes + row.sort_key.len() + row.rest.len()
    }

    /// Fills `out`, which is as long as [`Self::length_of`] says.
    #[inline]
    fn write(&self, row: NewRow, out: &mut [u8]) {
        let (lengths, parts) = out.split_at_mut(self.lengths_bytes);
        if self.sort_key_width.is_none() {
            lengths[..LENGTH_BYTES].copy_from_slice(&(row.sort_key.len() as u32).to_le_bytes());
        }
        if self.rest_width.is_none() {
            lengths[self.lengths_bytes - LENGTH_BYTES..].copy_from_slice(&(row.rest.len() as u32).to_le_bytes());
        }
        let (sort_key, rest) = parts.split_at_mut(row.sort_key.len());
        sort_key.copy_from_slice(row.sort_key);
        rest.copy_from_slice(row.rest);
    }

    /// Whether a new row with this `sort_key` comes before a `stored` one.
    #[inline]
    fn leads(&self, sort_key: &[u8], stored: StoredRow) -> bool {
        let order = compare(sort_key, stored.sort_key);
        order.is_lt() || (order.is_eq() && self.latest_leads)
    }

    /// How many rows `value` may have.
    #[inline]
    fn room(&self, value: &[u8]) -> usize {
        self.capacity.saturating_sub(value[DROPPED].into())
    }

    #[inline]
    fn admits(&self, value: &[u8], sort_key: &[u8]) -> bool {
        usize::from(value[COUNT]) < self.room(value)
            || self.rows(value).next().is_some_and(|last| self.leads(sort_key, last))
    }

    /// The value of a new entry: no rows, and `spare` bytes that its first row replaces. So it seldom has to move.
    fn empty_value(spare: usize) -> Vec<u8> {
        vec![0; HEADER_BYTES + spare]
    }

    /// Inserts each row of `batch` that gets a rank.
    pub fn insert_all(&self, batch: &RecordBatch, table: &mut StateTable) -> Result<()> {
        let keys = self.codecs.key.encode(batch)?;
        let times = self.spec.closing.as_ref().map(|closing| times(batch, closing.column));
        let is_cheap_to_encode = self.lengths_bytes == 0 || batch.num_rows() <= MAX_UNFILTERED_ROWS;
        if !is_cheap_to_encode {
            return self.insert_candidates(batch, &keys, times.as_deref(), table);
        }
        let sort_keys = self.codecs.order.encode(batch)?;
        let rests = self.codecs.rest.encode(batch)?;
        let new_row = |row: usize| NewRow { sort_key: sort_keys.row(row), rest: rests.row(row) };
        let offer = |table: &mut StateTable, row: usize, entry: &mut EntryId| -> Result<()> {
            if self.admits(table.value(*entry), sort_keys.row(row)) {
                if let Some(times) = &times {
                    table.set_timer(*entry, times[row]);
                }
                self.insert(new_row(row), entry, table)?;
            }
            Ok(())
        };
        let empty = Self::empty_value(self.length_of(new_row(0)));
        if self.spec.partition.is_empty() {
            let mut entry = table.entry(Key::new(&[]), &empty)?;
            return (0..batch.num_rows()).try_for_each(|row| offer(table, row, &mut entry));
        }
        table.for_each_entry(&Key::of_each(&keys), &empty, |table, row, mut entry| offer(table, row, &mut entry))
    }

    /// Adds to `candidates` those of a partition's new `rows` that may get a rank beside the rows in its `value`, as far
    /// as the `prefixes` of their sort keys tell. They keep their order.
    #[inline]
    fn choose_candidates(&self, value: &[u8], rows: &[u32], prefixes: &EncodedRows, candidates: &mut Vec<u32>) {
        let prefix_of = |row: &u32| prefixes.row(*row as usize);
        let start = candidates.len();
        let room = self.room(value);
        if usize::from(value[COUNT]) < room {
            candidates.extend_from_slice(rows);
        } else if let Some(last) = self.rows(value).next() {
            let may_lead = |prefix: &[u8]| compare(prefix, last.sort_key).is_le();
            candidates.extend(rows.iter().filter(|row| may_lead(prefix_of(row))));
        }
        if candidates.len() - start > room {
            let order = |a: &u32, b: &u32| compare(prefix_of(a), prefix_of(b));
            let (_, &mut last, _) = candidates[start..].select_nth_unstable_by(room - 1, order);
            let ties = start + room..candidates.len();
            candidates.extract_if(ties, |row| order(row, &last).is_gt()).for_each(drop);
            candidates[start..].sort_unstable();
        }
    }

    /// Chooses the rows that may get a rank by the first columns of the order, and encodes only those.
    fn insert_candidates(
        &self,
        batch: &RecordBatch,
        keys: &EncodedRows,
        times: Option<&[i64]>,
        table: &mut StateTable,
    ) -> Result<()> {
        const NO_ROWS: &[u8] = &[0; HEADER_BYTES];
        let distinct = DistinctKeys::of_rows(keys);
        let rows_by_key = distinct.rows_by_key();
        let prefixes = self.codecs.order_prefix.encode(batch)?;
        let mut candidates = Vec::new();
        let mut offered = Vec::new();
        for (key, entry) in table.find_all(&distinct.keys)?.into_iter().enumerate() {
            let value = entry.map_or(NO_ROWS, |entry| table.value(entry));
            let start = candidates.len();
            self.choose_candidates(value, rows_by_key.of(key), &prefixes, &mut candidates);
            if candidates.len() > start {
                offered.push((distinct.keys[key], entry, start as u32..candidates.len() as u32));
            }
        }

        let sort_keys = self.codecs.order.encode_rows(batch, &candidates)?;
        let rests = self.codecs.rest.encode_rows(batch, &candidates)?;
        let new_row =
            |&index: &u32| NewRow { sort_key: sort_keys.row(index as usize), rest: rests.row(index as usize) };
        let order = ArrivalOrder { sort_keys: &sort_keys, latest_leads: self.latest_leads };
        let mut winners = Vec::new();
        let mut merged = Vec::new();
        for (key, entry, indices) in offered {
            let value = entry.map_or(NO_ROWS, |entry| table.value(entry));
            winners.clear();
            winners.extend(indices.filter(|index| self.admits(value, new_row(index).sort_key)));
            order.keep_first(&mut winners, 0, self.room(value));
            let Some(&first) = winners.first() else { continue };
            self.merge(value, winners.iter().rev().map(new_row), &mut merged);
            let entry = match entry {
                Some(mut entry) => table.set_value(&mut entry, &merged).map(|()| entry)?,
                None => table.entry(key, &merged)?,
            };
            if let Some(times) = times {
                table.set_timer(entry, times[candidates[first as usize] as usize]);
            }
        }
        Ok(())
    }

    /// Inserts a `row` that the partition [admits](Self::admits). If that is full, its last row goes.
    #[inline]
    fn insert(&self, row: NewRow, entry: &mut EntryId, table: &mut StateTable) -> Result<()> {
        let value = table.value(*entry);
        let count = value[COUNT];
        let length = self.length_of(row);
        let is_full = usize::from(count) >= self.room(value);
        let mut rows = self.rows(value);
        let replaced_bytes = match count {
            0 => value.len() - HEADER_BYTES,
            _ if is_full => rows.next().map_or(0, |last| last.whole.len()),
            _ => 0,
        };
        let passed_bytes: usize = rows.take_while(|&it| self.leads(row.sort_key, it)).map(|it| it.whole.len()).sum();

        // Room is made at the front, and the rows that the new one passes move into it.
        if replaced_bytes != length {
            table.splice(entry, HEADER_BYTES..HEADER_BYTES + replaced_bytes, length)?;
        }
        let value = table.value_mut(*entry);
        value[COUNT] = count + u8::from(!is_full);
        let rows = &mut value[HEADER_BYTES..];
        if passed_bytes > 0 {
            rows.copy_within(length..length + passed_bytes, 0);
        }
        self.write(row, &mut rows[passed_bytes..passed_bytes + length]);
        Ok(())
    }

    /// Sets `merged` to `value` with the `new_rows`, which come from the last to the first, less the rows that go.
    fn merge<'a>(&self, value: &[u8], new_rows: impl ExactSizeIterator<Item = NewRow<'a>>, merged: &mut Vec<u8>) {
        let total = usize::from(value[COUNT]) + new_rows.len();
        let count = total.min(self.room(value));
        merged.clear();
        merged.extend([count as u8, value[DROPPED]]);
        let mut stored_rows = self.rows(value).peekable();
        let mut new_rows = new_rows.peekable();
        for index in 0..total {
            let is_kept = index >= total - count;
            let next_new = new_rows.peek();
            if let Some(stored) = stored_rows.next_if(|&it| next_new.is_none_or(|new| self.leads(new.sort_key, it))) {
                if is_kept {
                    merged.extend_from_slice(stored.whole);
                }
            } else if let Some(new) = new_rows.next()
                && is_kept
            {
                let start = merged.len();
                merged.resize(start + self.length_of(new), 0);
                self.write(new, &mut merged[start..]);
            }
        }
    }

    /// Sets `rows` to those of `value` that have a wanted rank, from the first to the last.
    #[inline]
    fn read_result<'a>(&self, value: Option<&'a [u8]>, rows: &mut Vec<StoredRow<'a>>) {
        rows.clear();
        if let Some(value) = value {
            let wanted_count = (u64::from(value[COUNT]) + 1).saturating_sub(*self.spec.ranks.start());
            rows.extend(self.rows(value).take(wanted_count as usize));
            rows.reverse();
        }
    }

    /// The row of the result that a `stored` one is, given its `index` among those with a wanted rank.
    #[inline]
    fn ranked<'a>(&self, key: &'a [u8], stored: StoredRow<'a>, index: usize) -> RankedRow<'a> {
        RankedRow { key, bytes: &stored.whole[self.lengths_bytes..], rank: self.spec.ranks.start() + index as u64 }
    }

    /// The changes to the result since this was last called.
    pub fn take_changes(&self, table: &mut StateTable) -> Result<Changes> {
        let changes = table.take_changes()?;
        let mut deleted = Batches::new(&self.codecs);
        let mut inserted = Batches::new(&self.codecs);
        let mut old_rows = Vec::new();
        let mut new_rows = Vec::new();
        for change in changes.iter() {
            self.read_result(change.old_value, &mut old_rows);
            self.read_result(change.entry.map(|entry| table.value(entry)), &mut new_rows);
            let mut old_index = 0;
            let mut new_index = 0;
            while old_index < old_rows.len() || new_index < new_rows.len() {
                let (is_deleted, is_inserted) = match (old_rows.get(old_index), new_rows.get(new_index)) {
                    (Some(old), Some(new)) if old.whole == new.whole => {
                        old_index += 1;
                        new_index += 1;
                        continue;
                    }
                    (Some(_), Some(_)) if self.spec.shows_rank => (true, true),
                    (Some(old), Some(new)) => match compare(new.sort_key, old.sort_key) {
                        Ordering::Equal => (!self.latest_leads, self.latest_leads),
                        order => (order.is_gt(), order.is_lt()),
                    },
                    (old, new) => (old.is_some(), new.is_some()),
                };
                if is_deleted {
                    deleted.push(self.ranked(change.key, old_rows[old_index], old_index))?;
                    old_index += 1;
                }
                if is_inserted {
                    inserted.push(self.ranked(change.key, new_rows[new_index], new_index))?;
                    new_index += 1;
                }
            }
        }
        Ok(Changes { deleted: deleted.finish()?, inserted: inserted.finish()? })
    }

    /// The rows of the result in some `entries`.
    pub fn result_of(&self, entries: &[(&[u8], &[u8])]) -> Result<Vec<RecordBatch>> {
        let mut result = Batches::new(&self.codecs);
        let mut rows = Vec::new();
        for &(key, value) in entries {
            self.read_result(Some(value), &mut rows);
            for (index, &row) in rows.iter().enumerate() {
                result.push(self.ranked(key, row, index))?;
            }
        }
        result.finish()
    }

    /// Drops the final rows of a partition, and adds those that have a wanted rank to `out`.
    pub fn close(&self, mut entry: EntryId, closing: Closing, table: &mut StateTable, out: &mut RowList) -> Result<()> {
        let value = table.value(entry);
        let mut open_count = 0;
        let mut open_bytes = HEADER_BYTES;
        let mut next_time = None;
        let mut final_count = 0;
        let mut rank = u64::from(value[DROPPED]) + u64::from(value[COUNT]);
        let first_new = out.len();
        for row in self.rows(value) {
            let time = closing.time_of(row.sort_key);
            if closing.is_final(time) {
                final_count += 1;
                if self.spec.ranks.contains(&rank) {
                    out.push(table.key(entry), [&row.whole[self.lengths_bytes..], &[]], rank, time);
                }
            } else {
                open_count += 1;
                open_bytes += row.whole.len();
                next_time = Some(time);
            }
            rank -= 1;
        }
        out.reverse_from(first_new);
        if closing.is_end() {
            return Ok(());
        }
        if closing.partition_time.is_some() {
            return table.remove(entry);
        }
        // The partition stays even with no open row, so that later rows are ranked after those that were emitted.
        let length = value.len();
        table.splice(&mut entry, open_bytes..length, 0)?;
        let value = table.value_mut(entry);
        value[COUNT] = open_count;
        value[DROPPED] += final_count;
        if let Some(time) = next_time {
            table.set_timer(entry, time);
        }
        Ok(())
    }
}
