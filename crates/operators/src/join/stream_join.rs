//! A symmetric hash join. Each side keeps its rows for as long as the other side may match them.

use arrow::array::RecordBatch;
use arrow::buffer::NullBuffer;
use hashbrown::HashMap;
use weir_core::batch::{NULL_TIME, batch_of, keep_rows, take_rows, times};
use weir_core::row_codec::{EncodedRows, RowBytes, RowCodec};
use weir_core::state::{StateReader, StateWriter};
use weir_core::{ChangeKind, Changes, Result};

use super::{JoinSpec, PAIRS_PER_BLOCK};
use crate::frontier::{END_OF_TIME, START_OF_TIME};
use crate::state::{ENTRY_OVERHEAD_BYTES, KeyedState, remove_one_of_each};
use crate::{Context, FailedRow, Operator};

struct StoredRow {
    bytes: RowBytes,
    /// The row is freed once the other side's frontier has passed this.
    expires_at: i64,
    /// How many rows of the other side it matches. It is kept up only if the side's rows are emitted by themselves.
    match_count: u32,
}

struct SideState {
    key_codec: RowCodec,
    row_codec: RowCodec,
    rows: KeyedState<Vec<StoredRow>>,
}

impl SideState {
    fn new(spec: &JoinSpec, side: usize) -> Result<Self> {
        Ok(Self {
            key_codec: spec.key_codec(side)?,
            row_codec: RowCodec::for_columns(&spec.sides[side].input, 0..spec.sides[side].width)?,
            rows: KeyedState::default(),
        })
    }
}

/// A batch of rows that one side inserts or deletes.
struct Probe<'a> {
    side: usize,
    kind: ChangeKind,
    batch: &'a RecordBatch,
    keys: EncodedRows,
    null_keys: Option<NullBuffer>,
}

impl Probe<'_> {
    #[inline]
    fn has_null_key(&self, row: usize) -> bool {
        self.null_keys.as_ref().is_some_and(|nulls| nulls.is_null(row))
    }
}

/// A block of pairs with equal keys, each of a row of a [`Probe`] and a stored row of the other side.
struct Candidates {
    /// For each pair, the index of its row in the probe.
    probe_rows: Vec<u32>,
    /// For each pair, the index of its stored row among those with its key.
    stored_indices: Vec<usize>,
    /// For each pair, its stored row.
    stored_rows: RecordBatch,
    /// The first row of the probe that is left for the next block.
    next_row: usize,
}

/// A join of two inputs that both change.
pub struct Join {
    spec: JoinSpec,
    defers_unmatched: bool,
    is_updating: bool,
    sides: [SideState; 2],
}

impl Join {
    /// If it `defers_unmatched`, a row with no match is emitted only when it expires, and so is never retracted.
    ///
    /// Unless the result `is_updating`, no deletes are emitted: a row that is deleted from a table only stops matching.
    pub fn new(spec: JoinSpec, defers_unmatched: bool, is_updating: bool) -> Result<Self> {
        let sides = [SideState::new(&spec, 0)?, SideState::new(&spec, 1)?];
        Ok(Self { spec, defers_unmatched, is_updating, sides })
    }

    /// Whether the rows of a `side` that have no match are emitted when they expire.
    fn emits_on_expiry(&self, side: usize) -> bool {
        self.defers_unmatched && self.spec.emits_unmatched_rows(side)
    }

    /// Inserts or deletes the rows of `batch` on one `side`, and adds to `out` what that does to the result.
    fn apply(
        &mut self,
        side: usize,
        kind: ChangeKind,
        batch: &RecordBatch,
        out: &mut Changes,
        context: &mut Context,
    ) -> Result<()> {
        let keys = self.sides[side].key_codec.encode(batch)?;
        let probe = Probe { side, kind, batch, keys, null_keys: self.spec.null_keys(side, batch) };
        let match_counts = self.find_matches(&probe, out, context)?;
        match kind {
            ChangeKind::Insert => self.store(&probe, match_counts),
            ChangeKind::Delete => self.remove(&probe),
        }
    }

    /// Matches the rows of `probe` against the other side, and gives how many matches each has.
    fn find_matches(&mut self, probe: &Probe, out: &mut Changes, context: &mut Context) -> Result<Vec<u32>> {
        let own_rows = self.spec.own_columns(probe.side, probe.batch)?;
        let mut match_counts = vec![0; own_rows.num_rows()];
        let mut next_row = 0;
        while next_row < own_rows.num_rows() {
            let candidates = self.candidates(probe, next_row)?;
            next_row = candidates.next_row;
            let probe_rows = take_rows(&own_rows, candidates.probe_rows.clone())?;
            let pairs = self.spec.pairs(probe.side, &probe_rows, &candidates.stored_rows)?;
            let matches = self.spec.condition.select(&pairs)?;
            // A pair that fails when it is deleted was reported when it was inserted.
            if probe.kind == ChangeKind::Insert {
                for failure in matches.failures {
                    context.failed.push(FailedRow { row: pairs.slice(failure.row, 1), cause: failure.cause });
                }
            }
            if self.spec.emits_pairs() {
                let columns = matches.rows.columns().to_vec();
                out.push(probe.kind, batch_of(&self.spec.output, columns, matches.origins.len())?);
            }
            for &pair in &matches.origins {
                match_counts[candidates.probe_rows[pair as usize] as usize] += 1;
            }
            if self.spec.emits_single_rows(1 - probe.side) {
                self.update_match_counts(probe, &candidates, &matches.origins, out)?;
            }
        }
        if self.spec.emits_single_rows(probe.side) {
            for is_matched in [true, false] {
                let rows = keep_rows(&own_rows, match_counts.iter().map(|&count| (count > 0) == is_matched))?;
                self.emit_single_rows(probe.side, &rows, is_matched, probe.kind, out)?;
            }
        }
        Ok(match_counts)
    }

    /// The next block of pairs with equal keys, from the row `first_row` of `probe` on.
    fn candidates(&self, probe: &Probe, first_row: usize) -> Result<Candidates> {
        let other = &self.sides[1 - probe.side];
        let mut probe_rows = Vec::new();
        let mut stored_indices = Vec::new();
        let mut stored_rows = Vec::new();
        let mut row = first_row;
        while row < probe.batch.num_rows() && probe_rows.len() < PAIRS_PER_BLOCK {
            if !probe.has_null_key(row)
                && let Some(with_key) = other.rows.get(probe.keys.row(row))
            {
                for (index, stored) in with_key.iter().enumerate() {
                    probe_rows.push(row as u32);
                    stored_indices.push(index);
                    stored_rows.push(stored.bytes.as_ref());
                }
            }
            row += 1;
        }
        Ok(Candidates { probe_rows, stored_indices, stored_rows: other.row_codec.decode(stored_rows)?, next_row: row })
    }

    /// Counts the `matched_pairs` for or against their stored rows. For a row that gains its first match or loses its
    /// last, replaces what it adds to the result by itself.
    fn update_match_counts(
        &mut self,
        probe: &Probe,
        candidates: &Candidates,
        matched_pairs: &[u32],
        out: &mut Changes,
    ) -> Result<()> {
        let other_side = 1 - probe.side;
        let is_insert = probe.kind == ChangeKind::Insert;
        let mut flipped_pairs = Vec::new();
        for &pair in matched_pairs {
            let key = probe.keys.row(candidates.probe_rows[pair as usize] as usize);
            let Some(with_key) = self.sides[other_side].rows.get_mut(key) else { continue };
            let stored = &mut with_key[candidates.stored_indices[pair as usize]];
            let has_flipped = if is_insert {
                stored.match_count = stored.match_count.saturating_add(1);
                stored.match_count == 1
            } else {
                stored.match_count = stored.match_count.saturating_sub(1);
                stored.match_count == 0
            };
            if has_flipped {
                flipped_pairs.push(pair);
            }
        }
        let flipped = take_rows(&candidates.stored_rows, flipped_pairs)?;
        let is_matched_now = is_insert;
        self.emit_single_rows(other_side, &flipped, !is_matched_now, ChangeKind::Delete, out)?;
        self.emit_single_rows(other_side, &flipped, is_matched_now, ChangeKind::Insert, out)
    }

    /// Inserts or retracts what `rows` of a `side` add to the result by themselves, unless that waits for their expiry.
    fn emit_single_rows(
        &self,
        side: usize,
        rows: &RecordBatch,
        is_matched: bool,
        kind: ChangeKind,
        out: &mut Changes,
    ) -> Result<()> {
        if is_matched || !self.defers_unmatched {
            out.push(kind, self.spec.single_rows(side, rows, is_matched)?);
        }
        Ok(())
    }

    fn store(&mut self, probe: &Probe, match_counts: Vec<u32>) -> Result<()> {
        // A row with a NULL key can never match. It is kept only if it is yet to be emitted as unmatched.
        let keeps_null_keys = self.emits_on_expiry(probe.side);
        let expiry = self.spec.sides[probe.side].expiry.as_ref();
        let expiry_times = expiry.map(|expiry| times(probe.batch, expiry.column));
        let state = &mut self.sides[probe.side];
        let rows = state.row_codec.encode(probe.batch)?;
        for (row, match_count) in match_counts.into_iter().enumerate() {
            if !keeps_null_keys && probe.has_null_key(row) {
                continue;
            }
            let expires_at = match &expiry_times {
                None => END_OF_TIME,
                // A row whose time is NULL fails the condition on time, so it need not wait.
                Some(times) if times[row] == NULL_TIME => START_OF_TIME,
                Some(times) => times[row],
            };
            let stored = StoredRow { bytes: rows.row(row).into(), expires_at, match_count };
            state.rows.entry(probe.keys.row(row), expires_at).push(stored);
        }
        Ok(())
    }

    fn remove(&mut self, probe: &Probe) -> Result<()> {
        let state = &mut self.sides[probe.side];
        let rows = state.row_codec.encode(probe.batch)?;
        let mut rows_by_key: HashMap<&[u8], Vec<&[u8]>> = HashMap::new();
        for (key, row) in probe.keys.iter().zip(rows.iter()) {
            rows_by_key.entry(key).or_default().push(row);
        }
        for (key, deleted) in rows_by_key {
            let Some(with_key) = state.rows.get_mut(key) else { continue };
            remove_one_of_each(with_key, &deleted, |stored| &stored.bytes);
            if with_key.is_empty() {
                state.rows.remove(key);
            }
        }
        Ok(())
    }

    /// Frees the rows of a `side` that can match no more, and gives the deferred result of those that never did.
    fn expire(&mut self, side: usize, frontier: i64) -> Result<RecordBatch> {
        let emits_unmatched = self.emits_on_expiry(side);
        let has_ended = frontier == END_OF_TIME;
        let state = &mut self.sides[side];
        let mut unmatched = Vec::new();
        if emits_unmatched || !has_ended || self.spec.sides[side].expiry.is_some() {
            state.rows.fire_timers(frontier, |with_key| {
                for expired in with_key.extract_if(.., |stored| has_ended || stored.expires_at < frontier) {
                    if emits_unmatched && expired.match_count == 0 {
                        unmatched.push(expired.bytes);
                    }
                }
                with_key.iter().map(|stored| stored.expires_at).min()
            });
        }
        let rows = state.row_codec.decode(unmatched.iter().map(AsRef::as_ref))?;
        self.spec.single_rows(side, &rows, false)
    }
}

impl Operator for Join {
    fn process(&mut self, inputs: Vec<Changes>, context: &mut Context) -> Result<Changes> {
        let mut out = Changes::default();
        for (side, input) in inputs.iter().enumerate() {
            for batch in &input.deleted {
                self.apply(side, ChangeKind::Delete, batch, &mut out, context)?;
            }
        }
        for (side, input) in inputs.iter().enumerate() {
            for batch in &input.inserted {
                self.apply(side, ChangeKind::Insert, batch, &mut out, context)?;
            }
        }
        for side in 0..2 {
            let frontier = context.time.frontier_of(self.spec.sides[side].expiry.as_ref());
            out.push(ChangeKind::Insert, self.expire(side, frontier)?);
        }
        // A row may have been inserted and retracted within this micro-batch.
        let mut out = out.consolidated()?;
        if !self.is_updating {
            out.deleted.clear();
        }
        Ok(out)
    }

    fn state_size(&self) -> usize {
        let size_of_rows = |rows: &Vec<StoredRow>| rows.iter().map(|row| row.bytes.len() + ENTRY_OVERHEAD_BYTES).sum();
        self.sides.iter().map(|side| side.rows.size(size_of_rows)).sum()
    }

    fn save(&mut self, out: &mut StateWriter) -> Result<()> {
        for side in &self.sides {
            side.rows.save(&side.key_codec, out, |with_key, out| {
                out.count(with_key.len());
                for stored in with_key {
                    out.number(stored.expires_at);
                    out.number(stored.match_count.into());
                }
            })?;
            out.rows(&side.row_codec, side.rows.values().flatten().map(|stored| stored.bytes.as_ref()))?;
        }
        Ok(())
    }

    fn restore(&mut self, saved: &mut StateReader) -> Result<()> {
        for side in &mut self.sides {
            let keys = saved.rows(&side.key_codec)?;
            let mut rows = saved.rows(&side.row_codec)?;
            let mut read_row = |saved: &mut StateReader| {
                let expires_at = saved.number()?;
                let match_count = saved.number()? as u32;
                Ok(StoredRow { bytes: rows.next_row()?.into(), expires_at, match_count })
            };
            side.rows.restore(keys, saved, |saved| saved.list(&mut read_row))?;
        }
        Ok(())
    }
}
