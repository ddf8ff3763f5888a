//! The checkpoint coordinator: when a job takes a checkpoint, and what it gathers for one.
//!
//! Between checkpoints it holds each statement's log entries and each sink's changes. A checkpoint is gathered between
//! two micro-batches, and written beside the loop. At most one is written at a time.

mod log_budget;
mod restore;

use std::time::Duration;

use tokio::task::JoinHandle;
use tokio::time::Instant;
use weir_core::Changes;
use weir_core::batch::size_of_batches;

use self::log_budget::LogBudget;
use super::feed::Feed;
use super::job::RunningQuery;
use super::tree::{BatchLogEntry, materialized_result};
use super::{Query, statement};
use crate::Result;
use crate::checkpoint::{Checkpoint, PendingCheckpoint, Recovered, Rejects, SinkHandle, StatementRecord, StreamRecord};
use crate::connectors::sink::{SinkWrite, UpdateMode};
use crate::context::RuntimeContext;

/// A checkpoint is due at once when this much memory is held for it.
const MAX_HELD_BYTES: usize = 64 << 20;

/// About how often a checkpoint copies the changes for a database or a topic, which go through its file.
const LOGGED_ROW_COPIES: usize = 4;

/// About how often a checkpoint copies the rejects.
const REJECT_COPIES: usize = 8;

/// The pause after a checkpoint is this many times as long as gathering it took, so that it costs the loop little.
const PAUSE_FACTOR: u32 = 20;
const MAX_PAUSE: Duration = Duration::from_secs(10);

/// A statement, and what has gone into its operators since the last checkpoint.
struct StatementBuffer {
    record: StatementRecord,
    sink: Option<SinkHandle>,
    /// Whether its sink gets its whole result each time, and not its changes.
    writes_whole_result: bool,
    log: Vec<BatchLogEntry>,
}

/// What a sink is to get at the next checkpoint.
#[derive(Default)]
struct SinkBuffer {
    changes: Changes,
    needs_write: bool,
    /// Whether the open rows at the destination are the current ones. At first they may be an earlier run's.
    has_current_open_rows: bool,
}

pub struct CheckpointCoordinator {
    /// `None` while the task in `commit` has it.
    checkpoint: Option<Checkpoint>,
    commit: Option<JoinHandle<Result<Checkpoint>>>,
    /// The stored streams that no statement reads now. One may again, and must not get their old rows twice.
    idle_streams: Vec<StreamRecord>,
    statements: Vec<StatementBuffer>,
    sinks: Vec<SinkBuffer>,
    log_budget: LogBudget,
    held_bytes: usize,
    /// Whether anything has happened that the last checkpoint lacks.
    is_dirty: bool,
    /// The earliest time for the next checkpoint, unless too much is held.
    not_before: Instant,
    /// When the last checkpoint was complete, on the wall clock.
    pub(super) committed_at: Option<i64>,
}

impl CheckpointCoordinator {
    /// Gives each of the `queries` the state that it had. Their sinks have been claimed in `checkpoint`.
    pub fn resume(checkpoint: Checkpoint, recovered: Recovered, queries: &mut [Query]) -> Result<Self> {
        let restored = restore::restore(queries, recovered.statements, checkpoint.directory())?;
        let mut statements = Vec::new();
        let mut sinks = Vec::new();
        for (index, (query, record)) in queries.iter().zip(restored.records).enumerate() {
            let mut writes_whole_result = false;
            if let Some(sink) = &query.sink {
                writes_whole_result = query.pipeline.plan.is_updating && sink.update_mode == UpdateMode::WholeResult;
                sinks.resize_with(sinks.len().max(sink.index + 1), SinkBuffer::default);
                // A new statement's table is written at once, so that it exists and has the job's marker.
                sinks[sink.index].needs_write |= restored.added.contains(&index);
            }
            statements.push(StatementBuffer { record, sink: query.sink.clone(), writes_whole_result, log: Vec::new() });
        }
        // A log record must have the same statements as the snapshot before it.
        let log_budget = if restored.is_as_stored { LogBudget::of(checkpoint.sizes()) } else { LogBudget::EXHAUSTED };
        Ok(Self {
            checkpoint: Some(checkpoint),
            commit: None,
            idle_streams: recovered.streams,
            statements,
            sinks,
            log_budget,
            held_bytes: 0,
            is_dirty: !restored.is_as_stored,
            not_before: Instant::now(),
            committed_at: None,
        })
    }

    /// Where the stream `name` was, and the checkpoint that has its log.
    pub(super) fn stream(&mut self, name: &str) -> Option<(StreamRecord, &mut Checkpoint)> {
        let stored = self.idle_streams.extract_if(.., |stream| stream.name == name).next();
        let stream = stored.unwrap_or_else(|| StreamRecord { name: name.to_owned(), ..StreamRecord::default() });
        Some((stream, self.checkpoint.as_mut()?))
    }

    /// Notes that a source has moved on.
    pub(super) fn note_input(&mut self) {
        self.is_dirty = true;
    }

    /// Notes one micro-batch of the statement at `index`: what went into its operators, and the `changes` that came out.
    pub(super) fn note_micro_batch(&mut self, index: usize, entry: BatchLogEntry, changes: &Changes) {
        if !changes.is_empty() {
            self.buffer_changes(index, changes);
        }
        if !entry.is_eventful {
            return;
        }
        self.is_dirty = true;
        self.log_budget.charge(&entry);
        let log = &mut self.statements[index].log;
        if self.log_budget.is_exhausted() {
            log.clear();
        } else {
            self.held_bytes +=
                entry.inputs.iter().flatten().map(|input| size_of_batches(input.batches())).sum::<usize>();
            log.push(entry);
        }
    }

    fn buffer_changes(&mut self, index: usize, changes: &Changes) {
        let statement = &self.statements[index];
        let Some(sink) = &statement.sink else { return };
        let buffer = &mut self.sinks[sink.index];
        buffer.needs_write = true;
        self.is_dirty = true;
        if statement.writes_whole_result {
            buffer.has_current_open_rows = false;
            return;
        }
        let copies = if sink.update_mode == UpdateMode::WholeResult { 1 } else { LOGGED_ROW_COPIES };
        self.held_bytes += copies * size_of_batches(changes.batches());
        buffer.changes.deleted.extend_from_slice(&changes.deleted);
        buffer.changes.inserted.extend_from_slice(&changes.inserted);
    }

    /// When a micro-batch is due for the sake of a checkpoint.
    pub(super) fn deadline(&self) -> Option<Instant> {
        (self.is_dirty && !self.is_committing()).then_some(self.not_before)
    }

    pub(super) fn is_due(&self, context: &RuntimeContext) -> bool {
        self.held_bytes + REJECT_COPIES * context.observer.held_reject_bytes() >= MAX_HELD_BYTES
            || self.deadline().is_some_and(|deadline| deadline <= Instant::now())
    }

    pub(super) fn is_committing(&self) -> bool {
        self.commit.is_some()
    }

    /// Waits for the checkpoint that is being written, if there is one. The wait can be cancelled.
    pub(super) async fn wait_for_commit(&mut self) -> Result<()> {
        let Some(commit) = &mut self.commit else { return Ok(()) };
        let outcome = commit.await;
        self.commit = None;
        self.committed_at = Some(crate::types::now());
        let checkpoint = self.checkpoint.insert(outcome??);
        self.log_budget.rebase(checkpoint.sizes());
        Ok(())
    }

    /// Gathers a checkpoint. No micro-batch may be half done, and no other checkpoint being written.
    pub(super) fn gather(
        &mut self,
        queries: &mut [RunningQuery],
        feeds: &mut [Feed],
        context: &RuntimeContext,
    ) -> Result<PendingCheckpoint> {
        let started = Instant::now();
        let is_snapshot = self.log_budget.is_exhausted();
        let mut statements = Vec::new();
        for (statement, running) in self.statements.iter_mut().zip(&mut *queries) {
            let log = std::mem::take(&mut statement.log);
            let state = if is_snapshot {
                statement::snapshot(&mut running.query.pipeline.root)?
            } else {
                statement::save_log(&log)
            };
            statements.push((statement.record.clone(), state));
        }
        let writes = (0..self.sinks.len()).map(|sink| self.take_write(sink, queries)).collect::<Result<_>>()?;
        let mut streams: Vec<_> = feeds.iter_mut().map(|feed| feed.record(is_snapshot)).collect();
        if is_snapshot {
            streams.extend_from_slice(&self.idle_streams);
        }
        let (path, lines) = context.observer.take_held_rejects();
        let rejects = Rejects { path, lines, open: Vec::new() };

        self.held_bytes = 0;
        self.is_dirty = false;
        self.log_budget = LogBudget::PROVISIONAL;
        let pause = (PAUSE_FACTOR * started.elapsed()).min(MAX_PAUSE);
        self.not_before = started + context.options.checkpoint_interval.max(pause);
        Ok(PendingCheckpoint { is_snapshot, statements, streams, writes, rejects })
    }

    /// Empties the buffer of `sink` into a write, if it needs one.
    fn take_write(&mut self, sink: usize, queries: &mut [RunningQuery]) -> Result<Option<SinkWrite>> {
        if !self.sinks[sink].needs_write {
            return Ok(None);
        }
        let written = SinkBuffer { has_current_open_rows: true, ..SinkBuffer::default() };
        let buffer = std::mem::replace(&mut self.sinks[sink], written);
        let open = if buffer.has_current_open_rows { None } else { Some(self.whole_results(sink, queries)?) };
        Ok(Some(SinkWrite { changes: buffer.changes, open }))
    }

    /// The results that replace the open rows of `sink`.
    fn whole_results(&self, sink: usize, queries: &mut [RunningQuery]) -> Result<Changes> {
        let mut rows = Vec::new();
        for (statement, running) in self.statements.iter().zip(queries) {
            if statement.writes_whole_result && statement.sink.as_ref().is_some_and(|handle| handle.index == sink) {
                rows.extend(materialized_result(&running.query.pipeline.root)?);
            }
        }
        Ok(Changes::inserts(rows))
    }

    /// Adds to `pending` what the end of the input has given since it was gathered, as rows that the next run replaces.
    pub(super) fn add_open_rows(
        &mut self,
        pending: &mut PendingCheckpoint,
        queries: &mut [RunningQuery],
        context: &RuntimeContext,
    ) -> Result<()> {
        for (sink, write) in pending.writes.iter_mut().enumerate() {
            let open = [std::mem::take(&mut self.sinks[sink].changes), self.whole_results(sink, queries)?];
            write.get_or_insert_default().open = Some(Changes::merged(open).consolidated()?);
        }
        let (_, lines) = context.observer.take_held_rejects();
        pending.rejects.open = lines;
        Ok(())
    }

    /// Starts to write `pending`, beside the loop.
    pub(super) fn start_commit(&mut self, pending: PendingCheckpoint) {
        let Some(mut checkpoint) = self.checkpoint.take() else { return };
        self.commit = Some(tokio::task::spawn_blocking(move || {
            checkpoint.commit(pending)?;
            Ok(checkpoint)
        }));
    }
}
