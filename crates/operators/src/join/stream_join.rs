//! A symmetric hash join. Each side keeps its rows for as long as the other side may match them.
//!
//! The first two tables are those of the [sides](super::side). The third has an entry only between two calls of one
//! micro-batch, for a row whose matches did not fit into the first. Its key is the row's join key. Its value is the
//! number of matches so far, as a little-endian `u32`, and then the key of the last item that the row has read.

use std::collections::VecDeque;

use arrow::array::RecordBatch;
use arrow::compute::concat_batches;
use weir_core::row_codec::RowCodec;
use weir_core::state::StateReader;
use weir_core::{ChangeKind, Changes, Error, Result};

use super::band::{NO_TIME, TimeRange};
use super::items::Items;
use super::output::Output;
use super::probe::{Cursor, Probe, Progress};
use super::side::{Rows, Side, Storage, key_count};
use super::{JoinSpec, PAIRS_PER_BLOCK};
use crate::frontier::{END_OF_TIME, START_OF_TIME};
use crate::state::{DistinctKeys, Key, StateTable, TableSpec};
use crate::{Context, Operator};

const CURSORS: usize = 2;

/// With up to this many new left rows, pairs come in the order of their right rows.
const MAX_ORDERED_ROWS: usize = 1024;

/// Rows that one side inserts or deletes, and that a call has not taken yet.
struct Pending {
    side: usize,
    kind: ChangeKind,
    batch: RecordBatch,
    first_sequence: u64,
}

impl Pending {
    /// All but its first `row_count` rows, if there are more.
    fn after(self, row_count: usize) -> Option<Self> {
        let rest = self.batch.num_rows().checked_sub(row_count).filter(|&rest| rest > 0)?;
        let first_sequence = self.first_sequence + row_count as u64;
        Some(Self { batch: self.batch.slice(row_count, rest), first_sequence, ..self })
    }
}

/// A join of two inputs that both change.
pub struct Join {
    pub(super) spec: JoinSpec,
    pub(super) sides: [Side; 2],
    defers_unmatched: bool,
    is_updating: bool,
}

impl Join {
    /// If it `defers_unmatched`, a row with no match is emitted only when it expires, and so is never retracted.
    ///
    /// Unless the result `is_updating`, no deletes are emitted: a row that is deleted from a table only stops matching.
    pub fn new(spec: JoinSpec, defers_unmatched: bool, is_updating: bool) -> Result<Self> {
        for side in &spec.sides {
            if let (Some(expiry), Some(band)) = (&side.expiry, &side.band)
                && expiry.column != band.column
            {
                return Err(Error::internal("a join's band is not on the column of its expiry"));
            }
        }
        let sides = [Side::new(&spec, 0)?, Side::new(&spec, 1)?];
        Ok(Self { spec, sides, defers_unmatched, is_updating })
    }

    /// Whether the rows of a `side` that have no match are emitted when they expire.
    fn emits_on_expiry(&self, side: usize) -> bool {
        self.defers_unmatched && self.spec.emits_unmatched_rows(side)
    }

    /// The side of which only the number of rows with each key matters, if there is one.
    pub(super) fn counted_side(&self) -> Option<usize> {
        self.sides.iter().position(|side| side.storage == Storage::KeyCounts)
    }

    /// The batches of `inputs`, in the order in which they are to be taken.
    ///
    /// A table's deletes come before any rows of a stream, so those never match what the table no longer has. What is
    /// left of the batches after a pause gets the same order again.
    fn schedule(&self, inputs: Vec<Changes>, first_sequence: u64) -> Result<VecDeque<Pending>> {
        use ChangeKind::{Delete, Insert};
        let counted_side = self.counted_side();
        let mut changes = [Changes::default(), Changes::default()];
        for (side, input) in inputs.into_iter().enumerate().take(2) {
            // An update of columns that the join does not read would otherwise cost all the row's matches, twice.
            changes[side] = if counted_side == Some(side) { input } else { input.consolidated()? };
        }
        let [left_rows, right_rows] =
            changes.each_ref().map(|changes| changes.inserted.iter().map(RecordBatch::num_rows).sum::<usize>());
        let first = if self.spec.emits_pairs() {
            usize::from(left_rows > right_rows.max(MAX_ORDERED_ROWS))
        } else {
            usize::from(self.spec.emits_single_rows(0))
        };
        let order = match counted_side {
            // With its inserts first, a key's count does not touch zero on its way.
            Some(side) => [(1 - side, Delete), (side, Insert), (side, Delete), (1 - side, Insert)],
            None => [(0, Delete), (1, Delete), (first, Insert), (1 - first, Insert)],
        };

        let mut queue = VecDeque::new();
        for (side, kind) in order {
            let batches = if kind == Insert { &changes[side].inserted } else { &changes[side].deleted };
            let batch = match &batches[..] {
                [] => continue,
                [batch] => batch.clone(),
                [first, ..] => concat_batches(first.schema_ref(), batches)?,
            };
            queue.extend(Pending { side, kind, batch, first_sequence }.after(0));
        }
        Ok(queue)
    }

    /// Takes rows from the front of `queue`: from one batch, or from the inserts of both sides together.
    fn take_next(&self, queue: &mut VecDeque<Pending>, state: &mut [StateTable], output: &mut Output) -> Result<()> {
        let are_inserts = queue.len() == 2 && queue.iter().all(|pending| pending.kind == ChangeKind::Insert);
        let batch_count = if are_inserts && self.counted_side().is_none() { 2 } else { 1 };
        let batches: Vec<Pending> = queue.drain(..batch_count).collect();

        let first = &batches[0];
        let first_count = first.batch.num_rows();
        let encode = |pending: &Pending| self.sides[pending.side].key_codec.encode(&pending.batch);
        let encoded = batches.iter().map(encode).collect::<Result<Vec<_>>>()?;
        let row_count: usize = batches.iter().map(|pending| pending.batch.num_rows()).sum();
        let distinct = DistinctKeys::new((0..row_count).map(|row| {
            Key::new(if row < first_count { encoded[0].row(row) } else { encoded[1].row(row - first_count) })
        }));
        let (first_keys, second_keys) = distinct.key_of_row.split_at(first_count);

        let mut first_rows = self.rows(first, &distinct.keys, first_keys)?;
        let mut finished = [self.probe(&mut first_rows, None, state, output)?, 0];
        let mut second_rows = None;
        if let Some(second) = batches.get(1)
            && finished[0] == first_count
        {
            let rows = second_rows.insert(self.rows(second, &distinct.keys, second_keys)?);
            finished[1] = self.probe(rows, Some(&mut first_rows), state, output)?;
        }

        let have_met_all = queue.is_empty() && finished[1] == second_keys.len();
        self.finish(&first_rows, finished[0], have_met_all, state, output)?;
        if let Some(rows) = &second_rows {
            self.finish(rows, finished[1], true, state, output)?;
        }
        for (pending, finished) in batches.into_iter().zip(finished).rev() {
            if let Some(rest) = pending.after(finished) {
                queue.push_front(rest);
            }
        }
        Ok(())
    }

    fn rows<'a>(&self, pending: &'a Pending, keys: &'a [Key<'a>], key_of_row: &'a [u32]) -> Result<Rows<'a>> {
        Ok(Rows {
            side: pending.side,
            kind: pending.kind,
            batch: &pending.batch,
            keys,
            key_of_row,
            times: self.sides[pending.side].times(&pending.batch)?,
            match_counts: vec![0; key_of_row.len()],
            first_sequence: pending.first_sequence,
        })
    }

    /// Matches `rows` with the other side's stored and `fresh` rows, and gives how many of the first are finished.
    fn probe(
        &self,
        rows: &mut Rows,
        fresh: Option<&mut Rows>,
        state: &mut [StateTable],
        output: &mut Output,
    ) -> Result<usize> {
        let other_side = 1 - rows.side;
        let other = &self.sides[other_side];
        let row_count = rows.key_of_row.len();
        let mut bands = match &self.spec.sides[other_side].band {
            Some(band) => band.ranges(rows.batch)?,
            None => vec![TimeRange::ALL; row_count],
        };
        if let Some(null_keys) = self.spec.null_keys(rows.side, rows.batch) {
            for (band, _) in bands.iter_mut().zip(&null_keys).filter(|(_, is_valid)| !is_valid) {
                *band = TimeRange::EMPTY;
            }
        }
        if other.storage == Storage::KeyCounts {
            let entries = state[other_side].find_all(rows.keys)?;
            for ((count, &key), band) in rows.match_counts.iter_mut().zip(rows.key_of_row).zip(bands) {
                *count = u32::from(!band.is_empty() && entries[key as usize].is_some());
            }
            return Ok(row_count);
        }
        if self.sides[rows.side].storage == Storage::UnmatchedRows {
            Probe::new(&self.spec, rows, &bands, other, &mut state[other_side], output).match_any(fresh.as_deref())?;
            return Ok(row_count);
        }
        if self.sides[rows.side].storage == Storage::KeyCounts {
            probe_only_with_deciding_rows(rows, &mut state[rows.side], &mut bands)?;
        }

        let cursor = take_cursor(&mut state[CURSORS], rows.keys[rows.key_of_row[0] as usize])?;
        let probe = Probe::new(&self.spec, rows, &bands, other, &mut state[other_side], output);
        let Progress { finished_rows, cursor, fresh_match_counts } = probe.match_all(fresh.as_deref(), cursor)?;
        if let Some(cursor) = cursor {
            let value = [&cursor.match_count.to_le_bytes()[..], &cursor.after].concat();
            state[CURSORS].entry(rows.keys[rows.key_of_row[finished_rows] as usize], &value)?;
        }
        if let Some(fresh) = fresh {
            for (count, added) in fresh.match_counts.iter_mut().zip(fresh_match_counts) {
                *count = count.saturating_add(added);
            }
        }
        Ok(finished_rows)
    }

    /// Emits what the first `row_count` of `rows` add to the result by themselves, and stores or removes them.
    ///
    /// If they `have_met_all` the other side's rows of this call, the frontier tells which can match no more.
    fn finish(
        &self,
        rows: &Rows,
        row_count: usize,
        have_met_all: bool,
        state: &mut [StateTable],
        output: &mut Output,
    ) -> Result<()> {
        let all_rows = 0..row_count as u32;
        let is_matched = |row: u32| rows.match_counts[row as usize] > 0;
        for has_match in [true, false] {
            let chosen = all_rows.clone().filter(|&row| is_matched(row) == has_match);
            output.push_single_rows(rows.side, rows.kind, has_match, rows.batch, chosen)?;
        }

        let side = &self.sides[rows.side];
        let table = &mut state[rows.side];
        // A count that deletes may lower is of use for as long as the other side has rows with its key.
        let outlasts_expiry = side.storage == Storage::KeyCounts && side.is_updating;
        let may_discard = rows.kind == ChangeKind::Insert && have_met_all && !outlasts_expiry;
        let frontier = if may_discard { table.frontier() } else { START_OF_TIME };
        let emits_on_expiry = self.emits_on_expiry(rows.side);
        let null_keys = self.spec.null_keys(rows.side, rows.batch);
        let needs_time = self.spec.sides[rows.side].band.is_some();

        let mut kept = Vec::new();
        let mut expired = Vec::new();
        for row in all_rows {
            let time = rows.times[row as usize];
            let has_null_key = null_keys.as_ref().is_some_and(|nulls| nulls.is_null(row as usize));
            let can_match = !has_null_key && (!needs_time || time != NO_TIME);
            let is_owed = emits_on_expiry && !is_matched(row);
            let is_settled = side.storage == Storage::UnmatchedRows && is_matched(row);
            if frontier == END_OF_TIME || (side.expires && time < frontier) {
                expired.extend(is_owed.then_some(row));
            } else if is_owed || (can_match && !is_settled) {
                kept.push(row);
            }
        }
        output.push_expired(rows.side, rows.batch, expired)?;
        match rows.kind {
            ChangeKind::Insert => side.insert(table, rows, &kept),
            ChangeKind::Delete => side.remove(table, rows, &kept),
        }
    }

    /// Frees the rows of a `side` that can match no more, and adds to `out` the deferred result of those that never did.
    ///
    /// At the end of the input, it stops after about `max_bytes` of rows. It tells whether it has finished.
    fn expire(
        &self,
        side: usize,
        state: &mut [StateTable],
        max_bytes: usize,
        out: &mut Vec<RecordBatch>,
    ) -> Result<bool> {
        let [left, right, ..] = state else { return Err(Error::internal("a join lacks its tables")) };
        let (table, other_table) = if side == 0 { (left, right) } else { (right, left) };
        let own = &self.sides[side];
        let emits_unmatched = self.emits_on_expiry(side);
        if table.frontier() == END_OF_TIME && !emits_unmatched {
            return Ok(true);
        }
        let mut bytes_left = if table.frontier() == END_OF_TIME { max_bytes.max(1) } else { usize::MAX };
        // A count that deletes may lower is freed by whichever side's timer for its key fires last.
        let shares_timers =
            self.counted_side().is_some_and(|side| self.sides[side].is_updating && self.sides[side].expires);

        let mut unmatched = Items::default();
        let mut emit = |unmatched: &mut Items| {
            out.push(self.spec.single_rows(side, &own.decode(unmatched)?, false)?);
            unmatched.truncate(0);
            Ok::<_, Error>(())
        };
        for due in table.due()? {
            let mut entry = due.entry;
            if own.storage == Storage::KeyCounts {
                if !shares_timers || other_table.find(Key::new(table.key(entry)))?.is_none() {
                    table.remove(entry)?;
                }
            } else if !own.drain_expired(table, &mut entry, emits_unmatched.then_some(&mut unmatched), bytes_left)? {
                if shares_timers
                    && let Some(count) = other_table.find(Key::new(table.key(entry)))?
                    && other_table.timer(count) == END_OF_TIME
                {
                    other_table.remove(count)?;
                }
                table.remove(entry)?;
            }
            if unmatched.byte_count() >= bytes_left {
                return emit(&mut unmatched).map(|()| false);
            }
            if unmatched.len() >= PAIRS_PER_BLOCK {
                bytes_left -= unmatched.byte_count();
                emit(&mut unmatched)?;
            }
        }
        if unmatched.len() > 0 {
            emit(&mut unmatched)?;
        }
        Ok(true)
    }
}

/// Empties the `bands` of all `rows` but those that take the count of their key, in `table`, from zero or to zero.
fn probe_only_with_deciding_rows(rows: &Rows, table: &mut StateTable, bands: &mut [TimeRange]) -> Result<()> {
    let entries = table.find_all(rows.keys)?.into_iter();
    let mut counts: Vec<u64> = entries.map(|entry| entry.map_or(0, |entry| key_count(table, entry))).collect();
    for (band, &key) in bands.iter_mut().zip(rows.key_of_row) {
        let count = &mut counts[key as usize];
        let was_zero = *count == 0;
        *count = if rows.kind == ChangeKind::Insert { *count + 1 } else { count.saturating_sub(1) };
        if was_zero == (*count == 0) {
            *band = TimeRange::EMPTY;
        }
    }
    Ok(())
}

/// Where the first row with this `key` paused in the call before, if it did.
fn take_cursor(table: &mut StateTable, key: Key) -> Result<Option<Cursor>> {
    let Some(entry) = table.find(key)? else { return Ok(None) };
    let parts = table.value(entry).split_first_chunk();
    let cursor = parts.map(|(count, after)| Cursor { match_count: u32::from_le_bytes(*count), after: after.to_vec() });
    table.remove(entry)?;
    Ok(cursor)
}

impl Operator for Join {
    fn tables(&self) -> Vec<TableSpec> {
        let frontiers = self.spec.sides.iter().map(|side| side.expiry.as_ref().map(|expiry| expiry.frontier.clone()));
        frontiers.chain([None]).map(|frontier| TableSpec { frontier, ..TableSpec::default() }).collect()
    }

    fn partition_key(&self, input: usize) -> Option<&RowCodec> {
        (self.spec.key_count > 0).then(|| &self.sides[input].key_codec)
    }

    fn process(&self, inputs: Vec<Changes>, state: &mut [StateTable], context: &mut Context) -> Result<Changes> {
        let mut queue = self.schedule(inputs, context.first_sequence)?;
        let mut output = Output::new(&self.spec, self.defers_unmatched, context.max_output_bytes);
        let mut step_count = 0;
        while !queue.is_empty() && !output.is_full() {
            self.take_next(&mut queue, state, &mut output)?;
            step_count += 1;
        }
        context.failed.append(&mut output.failed);

        let mut expired = Vec::new();
        if queue.is_empty() {
            for side in 0..2 {
                if !self.expire(side, state, context.max_output_bytes, &mut expired)? {
                    context.unprocessed = Some(vec![Changes::default(); 2]);
                    break;
                }
            }
        } else {
            let unprocessed = context.unprocessed.insert(vec![Changes::default(); 2]);
            for pending in queue {
                unprocessed[pending.side].push(pending.kind, pending.batch);
            }
        }
        let mut changes = output.into_changes(step_count > 1, expired)?;
        if !self.is_updating {
            changes.deleted.clear();
        }
        Ok(changes)
    }

    fn migrate(&self, saved: &mut StateReader, state: &mut [StateTable], context: &mut Context) -> Result<()> {
        self.migrate_format_1(saved, state, context)
    }
}
