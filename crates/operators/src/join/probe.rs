//! Finds the matches of a batch of one side among the rows of the other.
//!
//! The batch's rows are the **probes**. The other side has stored rows, and may have **fresh** ones: those of the same
//! call, which are not stored yet. For most keys, the stored rows that any probe may match are few. These are decoded
//! once, and **loaded** into one batch with the fresh rows. A key with more is **large**. Its rows are read for each
//! probe in turn, a block at a time, and a probe may pause between two blocks.

use arrow::array::RecordBatch;
use arrow::compute::concat_batches;
use weir_core::{ChangeKind, Result};

use super::band::TimeRange;
use super::items::Items;
use super::output::Output;
use super::side::{ReadLimit, Rows, Search, Side, Storage, sort_groups_by_time};
use super::spec::{PairSource, Pairs};
use super::{JoinSpec, PAIRS_PER_BLOCK};
use crate::state::{EntryId, Key, RowsByKey, StateTable};

/// A key is large if more stored rows than this are to be loaded for it, and more than [`LOADED_PER_PROBE`] allows.
const LOADED_PER_KEY: usize = 64;
const LOADED_PER_PROBE: usize = 4;

/// The most bytes of stored rows that are loaded, or read into a block, however much output is allowed.
const MAX_READ_BYTES: usize = 32 << 20;

/// A block has at most one pair for so many bytes of the output that is allowed.
const OUTPUT_BYTES_PER_PAIR: usize = 64;

/// How far a probe has come among the stored rows of a large key.
pub(super) struct Cursor {
    pub match_count: u32,
    /// The key of the last item that it has read.
    pub after: Vec<u8>,
}

/// What a [`Probe`] has done.
pub(super) struct Progress {
    /// So many of the first rows have all their matches.
    pub finished_rows: usize,
    /// Where the next row has paused, if it has begun.
    pub cursor: Option<Cursor>,
    /// For each fresh row, how many matches it has got.
    pub fresh_match_counts: Vec<u32>,
}

/// Rows of the other side in Arrow's form: stored ones, and then the fresh ones.
struct Loaded {
    stored: Items,
    batch: RecordBatch,
    times: Vec<i64>,
    /// Each key's rows are in the order of their times.
    by_key: RowsByKey,
    is_large: Vec<bool>,
}

impl Loaded {
    #[inline]
    fn in_band(&self, key: usize, band: TimeRange) -> &[u32] {
        let rows = self.by_key.of(key);
        let rows = &rows[rows.partition_point(|&row| self.times[row as usize] < band.first)..];
        &rows[..rows.partition_point(|&row| self.times[row as usize] <= band.last)]
    }
}

/// The matching of one batch.
pub(super) struct Probe<'a, 'rows, 'table, 'spec> {
    spec: &'a JoinSpec,
    rows: &'a mut Rows<'rows>,
    /// For each probe, the times of the rows that it may match.
    bands: &'a [TimeRange],
    other: &'a Side,
    table: &'a mut StateTable<'table>,
    output: &'a mut Output<'spec>,
    block_limit: ReadLimit,
    /// For each key that is probed, its entry in the other side's table.
    entries: Vec<Option<EntryId>>,
    /// Candidates among the loaded rows.
    pairs: Pairs,
    /// For each loaded row, how many probes have matched it.
    loaded_match_counts: Vec<u32>,
    /// Candidates among the rows of large keys, and the probe of each.
    block: Items,
    block_probes: Vec<u32>,
}

impl<'a, 'rows, 'table, 'spec> Probe<'a, 'rows, 'table, 'spec> {
    /// `table` is that of the `other` side.
    pub fn new(
        spec: &'a JoinSpec,
        rows: &'a mut Rows<'rows>,
        bands: &'a [TimeRange],
        other: &'a Side,
        table: &'a mut StateTable<'table>,
        output: &'a mut Output<'spec>,
    ) -> Self {
        let block_limit = ReadLimit {
            items: (output.max_bytes / OUTPUT_BYTES_PER_PAIR).clamp(1, PAIRS_PER_BLOCK),
            bytes: output.max_bytes.min(MAX_READ_BYTES),
        };
        Self {
            entries: vec![None; rows.keys.len()],
            spec,
            rows,
            bands,
            other,
            table,
            output,
            block_limit,
            pairs: Pairs::default(),
            loaded_match_counts: Vec::new(),
            block: Items::default(),
            block_probes: Vec::new(),
        }
    }

    /// Finds all matches of the probes in turn, and emits what they change, until the output is full.
    ///
    /// The first probe goes on from any `cursor`. It then must have no `fresh` rows to match.
    pub fn match_all(mut self, fresh: Option<&Rows>, mut cursor: Option<Cursor>) -> Result<Progress> {
        let resumed_key = cursor.as_ref().map(|_| self.rows.key_of_row[0] as usize);
        let loaded = self.load(fresh, resumed_key)?;
        let mut finished_rows = 0;
        for (row, &band) in self.bands.iter().enumerate() {
            if self.output.is_full() {
                break;
            }
            if !band.is_empty() {
                let key = self.rows.key_of_row[row] as usize;
                let candidates = loaded.in_band(key, band);
                if loaded.is_large[key] && !self.match_large(row, candidates.is_empty(), &mut cursor)? {
                    break;
                }
                self.add_loaded(&loaded, row, candidates)?;
            }
            cursor = None;
            finished_rows = row + 1;
        }
        self.flush_block()?;
        self.flush_pairs(&loaded)?;

        let mut match_counts = std::mem::take(&mut self.loaded_match_counts);
        let fresh_match_counts = match_counts.split_off(loaded.stored.len());
        self.update_stored_rows(&loaded.stored, &loaded.batch, &match_counts)?;
        Ok(Progress { finished_rows, cursor, fresh_match_counts })
    }

    /// Finds out whether each probe has a match. Those that have none yet try more candidates in each round.
    pub fn match_any(mut self, fresh: Option<&Rows>) -> Result<()> {
        struct Open {
            row: usize,
            /// Its cursor, among those of the round before. `None` if it has no more stored rows to read.
            cursor: Option<usize>,
        }
        let loaded = self.load(fresh, None)?;
        let probes = (0..self.bands.len()).filter(|&row| !self.bands[row].is_empty());
        let mut open: Vec<Open> = probes.map(|row| Open { row, cursor: None }).collect();
        let mut cursors = Items::default();
        let mut tried = 0;
        while !open.is_empty() {
            let limit = ReadLimit { items: (3 * tried).clamp(1, self.block_limit.items), ..self.block_limit };
            let mut still_open = Vec::new();
            let mut next_cursors = Items::default();
            for Open { row, cursor } in open {
                let key = self.rows.key_of_row[row] as usize;
                let untried = loaded.in_band(key, self.bands[row]).get(tried..).unwrap_or_default();
                self.add_loaded(&loaded, row, &untried[..untried.len().min(limit.items)])?;
                let mut next_cursor = None;
                if loaded.is_large[key] && (tried == 0 || cursor.is_some()) {
                    if !self.read_block(row, cursor.map(|cursor| cursors.key(cursor)), limit)? {
                        next_cursor = Some(next_cursors.len());
                        next_cursors.push(0, &[self.block.key(self.block.len() - 1)], &[]);
                    }
                    self.flush_full_block()?;
                }
                if untried.len() > limit.items || next_cursor.is_some() {
                    still_open.push(Open { row, cursor: next_cursor });
                }
            }
            self.flush_block()?;
            self.flush_pairs(&loaded)?;
            still_open.retain(|open| self.rows.match_counts[open.row] == 0);
            open = still_open;
            cursors = next_cursors;
            tried += limit.items;
        }
        Ok(())
    }

    /// Looks up the keys of the probes, and loads the rows of those that are not large. A `resumed_key` counts as large.
    fn load(&mut self, fresh: Option<&Rows>, resumed_key: Option<usize>) -> Result<Loaded> {
        let key_count = self.rows.keys.len();
        let mut hulls = vec![(TimeRange::EMPTY, 0); key_count];
        let mut probed: Vec<u32> = Vec::with_capacity(self.bands.len().min(key_count));
        for (&key, &band) in self.rows.key_of_row.iter().zip(self.bands).filter(|(_, band)| !band.is_empty()) {
            let (hull, probe_count) = &mut hulls[key as usize];
            if *probe_count == 0 {
                probed.push(key);
            }
            *hull = hull.hull(band);
            *probe_count += 1;
        }
        let keys: Vec<Key> = probed.iter().map(|&key| self.rows.keys[key as usize]).collect();

        let mut stored = Items::default();
        let mut is_large = vec![false; key_count];
        for (&join_key, entry) in probed.iter().zip(self.table.find_all(&keys)?) {
            let Some(entry) = entry else { continue };
            let key = join_key as usize;
            self.entries[key] = Some(entry);
            let (band, probe_count) = hulls[key];
            let bytes = self.block_limit.bytes.saturating_sub(stored.byte_count());
            // A row that goes with its first match is read block by block, so that later probes do not meet it again.
            if bytes == 0 || resumed_key == Some(key) || self.other.storage == Storage::UnmatchedRows {
                is_large[key] = true;
                continue;
            }
            let start = stored.len();
            let limit = ReadLimit { items: LOADED_PER_KEY.max(LOADED_PER_PROBE * probe_count), bytes };
            if !self.other.read(self.table, Search { join_key, entry, band, after: None }, limit, &mut stored)? {
                stored.truncate(start);
                is_large[key] = true;
            }
        }
        self.with_fresh_rows(stored, fresh, is_large)
    }

    fn with_fresh_rows(&mut self, stored: Items, fresh: Option<&Rows>, is_large: Vec<bool>) -> Result<Loaded> {
        let mut key_of_row: Vec<u32> = (0..stored.len()).map(|index| stored.join_key(index)).collect();
        let mut times: Vec<i64> = (0..stored.len()).map(|index| self.other.time_of(stored.key(index))).collect();
        let batch = match fresh {
            None => self.other.decode(&stored)?,
            Some(fresh) if stored.len() == 0 => fresh.batch.clone(),
            Some(fresh) => {
                let parts = [self.other.decode(&stored)?, self.spec.own_columns(fresh.side, fresh.batch)?];
                concat_batches(self.other.row_codec.schema(), &parts)?
            }
        };
        if let Some(fresh) = fresh {
            key_of_row.extend(fresh.key_of_row);
            times.extend(&fresh.times);
        }
        let mut by_key = RowsByKey::new(&key_of_row, is_large.len());
        if fresh.is_some() {
            sort_groups_by_time(&mut by_key.rows, &by_key.starts, &times);
        }
        self.loaded_match_counts = vec![0; times.len()];
        Ok(Loaded { stored, batch, times, by_key, is_large })
    }

    /// Matches a probe with the stored rows of its large key, and tells whether it got through them.
    ///
    /// If not, it leaves a `cursor`, unless it has not begun. It `may_pause` only if it has no fresh rows to match, as
    /// those will be stored on both sides of the cursor by the time that it goes on.
    fn match_large(&mut self, row: usize, may_pause: bool, cursor: &mut Option<Cursor>) -> Result<bool> {
        let mut after = None;
        if let Some(cursor) = cursor.take() {
            self.rows.match_counts[row] = cursor.match_count;
            after = Some(cursor.after);
        }
        loop {
            let start = self.block.len();
            if self.read_block(row, after.as_deref(), self.block_limit)? {
                self.flush_full_block()?;
                return Ok(true);
            }
            if !may_pause {
                self.block.truncate(start);
                self.block_probes.truncate(start);
                return Ok(false);
            }
            let last_key = self.block.key(self.block.len() - 1).to_vec();
            self.flush_block()?;
            if self.output.is_full() {
                *cursor = Some(Cursor { match_count: self.rows.match_counts[row], after: last_key });
                return Ok(false);
            }
            after = Some(last_key);
        }
    }

    /// Adds a probe's next stored candidates to the block, and tells whether they were its last.
    #[inline]
    fn read_block(&mut self, row: usize, after: Option<&[u8]>, limit: ReadLimit) -> Result<bool> {
        let join_key = self.rows.key_of_row[row];
        let Some(entry) = self.entries[join_key as usize] else { return Ok(true) };
        let search = Search { join_key, entry, band: self.bands[row], after };
        let is_complete = self.other.read(self.table, search, limit, &mut self.block)?;
        self.block_probes.resize(self.block.len(), row as u32);
        Ok(is_complete)
    }

    #[inline]
    fn add_loaded(&mut self, loaded: &Loaded, row: usize, candidates: &[u32]) -> Result<()> {
        for &candidate in candidates {
            self.pairs.push(row as u32, candidate);
            if self.pairs.len() == self.block_limit.items {
                self.flush_pairs(loaded)?;
            }
        }
        Ok(())
    }

    fn flush_pairs(&mut self, loaded: &Loaded) -> Result<()> {
        let pairs = std::mem::take(&mut self.pairs);
        for row in self.evaluate(pairs, &loaded.batch)? {
            self.loaded_match_counts[row as usize] += 1;
        }
        Ok(())
    }

    #[inline]
    fn flush_full_block(&mut self) -> Result<()> {
        if self.block.len() >= self.block_limit.items || self.block.byte_count() >= self.block_limit.bytes {
            self.flush_block()?;
        }
        Ok(())
    }

    fn flush_block(&mut self) -> Result<()> {
        if self.block.len() == 0 {
            return Ok(());
        }
        let mut block = std::mem::take(&mut self.block);
        let batch = self.other.decode(&block)?;
        let pairs = Pairs { own: std::mem::take(&mut self.block_probes), other: (0..block.len() as u32).collect() };
        let mut match_counts = vec![0; block.len()];
        for row in self.evaluate(pairs, &batch)? {
            match_counts[row as usize] = 1;
        }
        self.update_stored_rows(&block, &batch, &match_counts)?;
        block.truncate(0);
        self.block = block;
        Ok(())
    }

    /// Emits the `pairs` that match, and counts them for their probes. Gives the row of `other` that each has.
    fn evaluate(&mut self, mut pairs: Pairs, other: &RecordBatch) -> Result<Vec<u32>> {
        let side = self.rows.side;
        let source = PairSource { side, own: self.rows.batch, other };
        let is_exact = self.spec.sides[1 - side].band.as_ref().is_some_and(|band| band.is_exact);
        if pairs.len() > 0 && !is_exact {
            let failed = self.spec.retain_matches(source, &mut pairs)?;
            // A pair that fails when it is deleted was reported when it was inserted.
            if self.rows.kind == ChangeKind::Insert {
                self.output.failed.extend(failed);
            }
        }
        if pairs.len() > 0 && self.spec.emits_pairs() {
            self.output.push_pairs(self.rows.kind, self.spec.pair_rows(&self.spec.output, source, &pairs)?);
        }
        for &row in &pairs.own {
            let count = &mut self.rows.match_counts[row as usize];
            *count = count.saturating_add(1);
        }
        Ok(pairs.other)
    }

    /// Counts matches for or against stored `items`, whose rows are the first of `batch`. For a row that gains its first
    /// match or loses its last, replaces what it adds to the result by itself.
    fn update_stored_rows(&mut self, items: &Items, batch: &RecordBatch, match_counts: &[u32]) -> Result<()> {
        let other_side = 1 - self.rows.side;
        if !self.spec.emits_single_rows(other_side) {
            return Ok(());
        }
        let kind = self.rows.kind;
        let may_lose_matches = self.spec.sides[self.rows.side].is_updating;
        let mut flipped = Vec::new();
        for (index, &matches) in match_counts.iter().enumerate() {
            if matches == 0 || (!may_lose_matches && self.other.match_count_of(items.value(index)) > 0) {
                continue;
            }
            let entry = &mut self.entries[items.join_key(index) as usize];
            if self.other.add_matches(self.table, entry, items.key(index), kind, matches)? {
                flipped.push(index as u32);
            }
        }
        let is_matched = kind == ChangeKind::Insert;
        self.output.push_single_rows(other_side, ChangeKind::Delete, !is_matched, batch, flipped.iter().copied())?;
        self.output.push_single_rows(other_side, ChangeKind::Insert, is_matched, batch, flipped.into_iter())
    }
}
