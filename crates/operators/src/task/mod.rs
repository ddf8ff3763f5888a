//! Runs an operator: on one thread for a small micro-batch, and on all of them, by key group, for a large one.
//!
//! A micro-batch is cut into **parts**, each with a range of key groups and their rows. It is then worked off in
//! **rounds**. A round ends early when its changes fill a buffer, or when state has outgrown the memory budget. The
//! caller passes the changes on, spills, and starts the next round. So neither a join's pairs nor a window of many keys
//! need fit in memory.

mod exchange;
mod snapshot;
mod spill;
mod time_steps;
mod workers;

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use arrow::array::RecordBatch;
use weir_core::batch::own_bytes;
use weir_core::memory::{MemoryBudget, Reservation};
use weir_core::state::StateReader;
use weir_core::{Changes, Result};

pub use self::exchange::consolidate;
use self::exchange::{coalesce, merge_in_order, part_count, split};
pub use self::snapshot::{FrozenState, OperatorSnapshot, StoredOperator, StoredTable};
pub use self::spill::{spill_if_over_budget, spill_past_fair_share};
use self::time_steps::plan_steps;
pub use self::workers::Workers;
use crate::frontier::SessionFrontiers;
use crate::state::{KEY_GROUPS, RunDirectory, StateTable, TableStore};
use crate::{Context, FailedRow, Operator, Time};

/// The most changes that one round and one call should give, however much memory there is.
const MAX_ROUND_BYTES: usize = 256 << 20;
const MAX_CALL_BYTES: usize = 16 << 20;

/// A [step in time](time_steps) frees this many times less than a round may give, so that it mostly takes one round.
const STEPS_PER_ROUND: usize = 4;

/// What the operators of a job share.
#[derive(Clone, Debug)]
pub struct Resources {
    /// The threads that they run on.
    pub workers: Arc<Workers>,
    /// The memory that their state takes a part of.
    pub memory: Arc<MemoryBudget>,
    /// Where their state is written.
    pub runs: Arc<RunDirectory>,
}

/// What the tasks of one query share in one round.
pub struct Round<'a> {
    /// Those of the job.
    pub resources: &'a Resources,
    /// The time of the micro-batch. A session operator adds its frontiers, once it has had all its input.
    pub time: &'a mut Time,
    /// Whether operators [may defer](Context::may_defer) their changes, as far as the query's readers care.
    pub may_defer: bool,
    /// The rows on which an expression failed.
    pub failed: Vec<FailedRow>,
}

/// Rows of a result.
#[derive(Debug, Default)]
pub struct ResultSample {
    /// In any order.
    pub rows: Vec<RecordBatch>,
    /// Whether the result may have more.
    pub is_partial: bool,
}

/// A range of key groups, and the changes to each input that fall in it.
struct Part {
    groups: Range<usize>,
    inputs: Vec<Changes>,
    first_sequence: u64,
}

/// What one call of an operator gave.
#[derive(Default)]
struct CallResult {
    changes: Changes,
    failed: Vec<FailedRow>,
    /// What is left of the part.
    rest: Option<Part>,
    next_sequence: u64,
    is_done: bool,
    sessions: Option<(usize, SessionFrontiers)>,
}

/// An operator with its state.
pub struct Task {
    operator: Arc<dyn Operator>,
    tables: Vec<TableStore>,
    /// Whether its rows should leave in the order of their [time](Operator::order_column).
    pub keeps_order: bool,
    next_sequence: u64,
    is_done: bool,
    reservation: Option<Reservation>,

    /// What is left of the input that it was last given, in the order of the key groups.
    parts: Vec<Part>,
    /// Whether no more input follows that in the same micro-batch.
    has_all_input: bool,
    /// The caps of the [steps](time_steps) that are left before the micro-batch's own time, the last first.
    time_caps: Vec<i64>,
    /// How many parts and inputs each of those steps has.
    part_count: usize,
    input_count: usize,
    sessions: Option<(usize, SessionFrontiers)>,
}

impl Task {
    /// With no state yet.
    pub fn new(operator: Arc<dyn Operator>) -> Self {
        Self {
            tables: operator.tables().into_iter().map(TableStore::new).collect(),
            operator,
            keeps_order: true,
            next_sequence: 0,
            is_done: false,
            reservation: None,
            parts: Vec::new(),
            has_all_input: true,
            time_caps: Vec::new(),
            part_count: 1,
            input_count: 0,
            sessions: None,
        }
    }

    /// Whether its operator will emit nothing more, whatever its input.
    pub fn is_done(&self) -> bool {
        self.is_done
    }

    /// Whether its state holds its whole result.
    pub fn is_materialized(&self) -> bool {
        self.operator.is_materialized()
    }

    /// How much memory its state took after its last round.
    pub fn memory_bytes(&self) -> usize {
        self.reservation.as_ref().map_or(0, Reservation::bytes)
    }

    /// The size of its runs.
    pub fn stored_bytes(&self) -> u64 {
        self.tables.iter().map(TableStore::stored_bytes).sum()
    }

    /// About how much of its state has changed since the last checkpoint, in memory or on disk.
    pub fn dirty_bytes(&self) -> usize {
        self.tables.iter().map(|table| table.dirty_bytes() + table.spilled_bytes).sum()
    }

    /// Whether some of the input that it was given is left for another round.
    pub fn has_work(&self) -> bool {
        !self.parts.is_empty()
    }

    /// Gives it changes to its inputs, once it has no work left. Time moves on only if it `has_all_input` with these.
    pub fn accept(&mut self, inputs: Vec<Changes>, has_all_input: bool, round: &Round) -> Result<()> {
        self.has_all_input = has_all_input;
        let workers = &round.resources.workers;
        let mut work: usize = inputs.iter().map(Changes::row_count).sum();
        let pre_aggregate = |input| self.operator.pre_aggregate(input, workers.for_rows(work));
        let inputs = inputs.into_iter().map(pre_aggregate).collect::<Result<Vec<_>>>()?;
        let takes_changes = !self.may_defer(round);
        for table in &mut self.tables {
            table.maintain(round.resources)?;
            if has_all_input {
                work += table.estimate_work(round.time, takes_changes);
            }
        }
        let count = part_count(work, workers);
        let keys: Option<Vec<_>> = (0..inputs.len()).map(|input| self.operator.partition_key(input)).collect();
        let has_keys = keys.as_ref().is_some_and(|keys| !keys.is_empty() && keys.iter().all(has_columns));
        self.input_count = inputs.len();
        self.part_count = if has_keys { count } else { 1 };
        self.parts = self.empty_parts();
        for (index, input) in inputs.into_iter().enumerate() {
            let pieces = match &keys {
                Some(keys) if self.part_count > 1 => split(input, keys[index], count, workers)?,
                _ => vec![input],
            };
            for (part, changes) in self.parts.iter_mut().zip(pieces) {
                part.inputs[index] = changes;
            }
        }

        let round_bytes = round_bytes(&round.resources.memory);
        let is_ordered = self.keeps_order && self.operator.order_column().is_some();
        let has_hot_key = || self.tables.iter().any(|table| table.largest_group_bytes() > round_bytes as u64);
        if has_all_input && (is_ordered || !has_keys || has_hot_key()) {
            self.time_caps = plan_steps(&mut self.tables, round.time, (round_bytes / STEPS_PER_ROUND) as u64)?;
        }
        Ok(())
    }

    fn empty_parts(&self) -> Vec<Part> {
        let width = KEY_GROUPS / self.part_count;
        let empty_part = |part| Part {
            groups: part * width..(part + 1) * width,
            inputs: vec![Changes::default(); self.input_count],
            first_sequence: self.next_sequence,
        };
        (0..self.part_count).map(empty_part).collect()
    }

    /// Deferred changes cannot be spilled, so none are deferred once memory runs short.
    fn may_defer(&self, round: &Round) -> bool {
        let memory = &round.resources.memory;
        let is_seen = self.has_all_input && (round.time.ended || !round.may_defer);
        !is_seen && memory.reserved() < memory.reservable() / 2
    }

    /// Runs one round, and gives its changes.
    pub fn advance(&mut self, round: &mut Round) -> Result<Changes> {
        let is_split = self.parts.first().is_some_and(|part| part.groups.len() < KEY_GROUPS);
        let mut changes = Changes::default();
        for result in self.call_parts(round)? {
            changes.deleted.extend(result.changes.deleted);
            changes.inserted.extend(result.changes.inserted);
            round.failed.extend(result.failed);
            self.parts.extend(result.rest);
            self.next_sequence = self.next_sequence.max(result.next_sequence);
            self.is_done |= result.is_done;
            if let Some((id, frontiers)) = result.sessions {
                self.sessions = Some((id, self.sessions.map_or(frontiers, |(_, others)| frontiers.least(others))));
            }
        }
        if !self.has_work() && self.time_caps.pop().is_some() {
            self.parts = self.empty_parts();
            self.sessions = None;
        }
        if !self.has_work()
            && let Some((id, frontiers)) = self.sessions.take()
            && self.has_all_input
        {
            round.time.sessions.insert(id, frontiers);
        }
        self.measure(round.resources);
        if let Some(column) = self.operator.order_column()
            && is_split
            && self.keeps_order
        {
            let workers = round.resources.workers.for_rows(changes.row_count());
            changes.inserted = merge_in_order(changes.inserted, column, workers)?;
        }
        Ok(changes)
    }

    /// Calls the operator for as many of the parts as one round has room for. The others come back as they are.
    fn call_parts(&mut self, round: &Round) -> Result<Vec<CallResult>> {
        let resources = round.resources;
        let may_defer = self.may_defer(round);
        let earlier_time = match self.time_caps.last() {
            Some(&cap) => Some(round.time.capped(cap)),
            None => (!self.has_all_input).then(|| round.time.held_back()),
        };
        let time = earlier_time.as_ref().unwrap_or(round.time);
        let parts = std::mem::take(&mut self.parts);
        let ranges: Vec<_> = parts.iter().map(|part| part.groups.clone()).collect();
        let states = split_state(&mut self.tables, &ranges, time, resources);

        let round_bytes = round_bytes(&resources.memory);
        let max_output_bytes = (round_bytes / resources.workers.threads()).min(MAX_CALL_BYTES);
        let max_growth_bytes = resources.memory.available().max(resources.memory.buffer_bytes());
        let output_bytes = AtomicUsize::new(0);
        let growth_bytes = AtomicUsize::new(0);
        let is_measured = parts.len() > 1;
        let operator = self.operator.as_ref();
        resources.workers.try_map(parts.into_iter().zip(states).collect(), |(part, mut state)| {
            let is_full = output_bytes.load(Ordering::Relaxed) > round_bytes
                || growth_bytes.load(Ordering::Relaxed) > max_growth_bytes;
            if is_full {
                return Ok(CallResult { rest: Some(part), ..CallResult::default() });
            }
            let context = Context { may_defer, max_output_bytes, ..Context::new(time, part.first_sequence) };
            if !is_measured {
                return call(operator, part, &mut state, context);
            }
            let memory_of = |state: &[StateTable]| state.iter().map(StateTable::memory_bytes).sum::<usize>();
            let memory_before = memory_of(&state);
            let result = call(operator, part, &mut state, context)?;
            growth_bytes.fetch_add(memory_of(&state).saturating_sub(memory_before), Ordering::Relaxed);
            output_bytes.fetch_add(result.changes.batches().map(own_bytes).sum(), Ordering::Relaxed);
            Ok(result)
        })
    }

    /// Runs a whole micro-batch, and spills its own state between the rounds.
    pub fn process(&mut self, inputs: Vec<Changes>, round: &mut Round) -> Result<Vec<Changes>> {
        self.accept(inputs, true, round)?;
        let mut rounds = Vec::new();
        while self.has_work() {
            rounds.push(self.advance(round)?);
            spill_if_over_budget(&mut [self], round.resources)?;
        }
        Ok(rounds)
    }

    fn measure(&mut self, resources: &Resources) {
        let bytes = self.tables.iter().map(TableStore::memory_bytes).sum();
        self.reservation.get_or_insert_with(|| resources.memory.reservation()).resize(bytes);
    }

    /// Calls `work` with its tables for some key `groups`, at a time at which no timer is due.
    fn with_state<T>(
        &mut self,
        groups: Range<usize>,
        time: &Time,
        resources: &Resources,
        work: impl FnOnce(&dyn Operator, &mut [StateTable]) -> Result<T>,
    ) -> Result<T> {
        let mut state = split_state(&mut self.tables, &[groups], &time.held_back(), resources).remove(0);
        let result = work(self.operator.as_ref(), &mut state);
        self.measure(resources);
        result
    }

    /// Reads its state in a checkpoint of format 1.
    pub fn migrate(&mut self, saved: &mut StateReader, time: &Time, resources: &Resources) -> Result<()> {
        let held_back = time.held_back();
        let mut context = Context::new(&held_back, 0);
        self.with_state(0..KEY_GROUPS, time, resources, |operator, state| {
            operator.migrate(saved, state, &mut context)?;
            // The rows of that state were emitted before the checkpoint.
            state.iter_mut().try_for_each(|table| table.take_changes().map(drop))
        })?;
        self.next_sequence = context.first_sequence;
        self.is_done = context.is_done;
        Ok(())
    }

    /// See [`Operator::open_rows`].
    pub fn open_rows(
        &mut self,
        input: Vec<RecordBatch>,
        time: &Time,
        resources: &Resources,
    ) -> Result<Vec<RecordBatch>> {
        self.with_state(0..KEY_GROUPS, time, resources, |operator, state| operator.open_rows(input, state))
    }

    /// The rows that it has emitted and not retracted, if it [is materialized](Self::is_materialized). It reads no more
    /// than `max_entries` of its state.
    pub fn result(&mut self, max_entries: usize, time: &Time, resources: &Resources) -> Result<ResultSample> {
        self.with_state(0..KEY_GROUPS, time, resources, |operator, state| {
            let Some(table) = state.first_mut() else { return Ok(ResultSample::default()) };
            let entries = table.sample(max_entries)?;
            let entries: Vec<_> = entries.into_iter().map(|entry| (table.key(entry), table.value(entry))).collect();
            Ok(ResultSample { rows: operator.result_of(&entries)?, is_partial: entries.len() == max_entries })
        })
    }

    /// Writes to disk, and frees, about `wanted_bytes` of its state, or as much as it can.
    pub fn spill(&mut self, wanted_bytes: usize, resources: &Resources) -> Result<()> {
        let total_bytes = self.memory_bytes().max(1);
        for table in &mut self.tables {
            let share = table.memory_bytes() as f64 / total_bytes as f64;
            table.spill((wanted_bytes as f64 * share) as usize, resources)?;
        }
        self.measure(resources);
        Ok(())
    }
}

/// About how many bytes of changes one round may give.
fn round_bytes(memory: &MemoryBudget) -> usize {
    memory.buffer_bytes().min(MAX_ROUND_BYTES)
}

fn has_columns(key: &&weir_core::row_codec::RowCodec) -> bool {
    key.column_count() > 0
}

/// For each of some `ranges` of key groups, its part of each of the `tables`.
fn split_state<'a>(
    tables: &'a mut [TableStore],
    ranges: &[Range<usize>],
    time: &Time,
    resources: &Resources,
) -> Vec<Vec<StateTable<'a>>> {
    let mut states: Vec<Vec<StateTable>> = ranges.iter().map(|_| Vec::new()).collect();
    for table in tables {
        for (state, part) in states.iter_mut().zip(table.split(ranges, time, resources)) {
            state.push(part);
        }
    }
    states
}

fn call(operator: &dyn Operator, part: Part, state: &mut [StateTable], mut context: Context) -> Result<CallResult> {
    let next_sequence = part.first_sequence + part.inputs.iter().map(Changes::row_count).sum::<usize>() as u64;
    let inputs = part.inputs.into_iter().map(coalesce).collect::<Result<_>>()?;
    let changes = operator.process(inputs, state, &mut context)?;
    for table in state {
        table.finish(context.unprocessed.is_none())?;
    }
    let rest = context.unprocessed.map(|inputs| Part { groups: part.groups, inputs, first_sequence: next_sequence });
    let Context { failed, is_done, sessions, .. } = context;
    Ok(CallResult { changes, failed, rest, next_sequence, is_done, sessions })
}
