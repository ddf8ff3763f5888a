//! The checkpoint coordinator: what a job gathers for a checkpoint.
//!
//! Between checkpoints it holds each sink's changes. A checkpoint is gathered between two micro-batches, which copies
//! the state that has changed. It is written beside the loop, and at most one is written at a time.

mod pace;
mod restore;
mod write;

use tokio::task::JoinHandle;
use tokio::time::Instant;
use weir_core::Changes;

use self::pace::Pace;
pub(super) use self::write::GatheredCheckpoint;
use self::write::{GatheredResult, GatheredStatement};
use super::feed::Feed;
use super::job::RunningQuery;
use super::tree::{operators, steps_after_materialized};
use super::{Query, statement};
use crate::Result;
use crate::checkpoint::{Checkpoint, CommitSummary, Recovered, Rejects, SinkHandle, StatementRecord, StreamRecord};
use crate::connectors::sink::{ChangeBuffer, SinkWrite, UpdateMode};
use crate::context::RuntimeContext;
use crate::operators::Resources;

/// A checkpoint is due at once when this much memory is held for it, or two of the budget's buffers.
const MAX_HELD_BYTES: usize = 64 << 20;

/// About how often a checkpoint copies the changes for a database or a topic, which go through its file.
const LOGGED_ROW_COPIES: usize = 4;

/// About how often a checkpoint copies the rejects.
const REJECT_COPIES: usize = 8;

struct Statement {
    record: StatementRecord,
    sink: Option<SinkHandle>,
    /// If its sink reads its whole result, and takes no changes: what the sink knows it by.
    result_id: Option<u64>,
}

/// What a sink is to get at the next checkpoint.
struct SinkBuffer {
    changes: ChangeBuffer,
    /// How many times its changes count towards what is held.
    copies: usize,
    needs_write: bool,
    /// Whether this run has written to it. Until then its open rows may be an earlier run's.
    was_written: bool,
}

pub struct CheckpointCoordinator {
    /// `None` while the task in `commit` has it.
    checkpoint: Option<Checkpoint>,
    commit: Option<JoinHandle<Result<(Checkpoint, CommitSummary)>>>,
    resources: Resources,
    /// The stored streams that no statement reads now. One may again, and must not get their old rows twice.
    idle_streams: Vec<StreamRecord>,
    statements: Vec<Statement>,
    sinks: Vec<SinkBuffer>,
    /// Whether anything has happened that the last checkpoint lacks.
    is_dirty: bool,
    pace: Pace,
    /// The last checkpoint that this run has completed.
    pub(super) last_commit: Option<CommitSummary>,
}

impl CheckpointCoordinator {
    /// Gives each of the `queries` the state that it had. Their sinks have been claimed in `checkpoint`.
    pub fn resume(
        mut checkpoint: Checkpoint,
        recovered: Recovered,
        queries: &mut [Query],
        context: &RuntimeContext,
    ) -> Result<Self> {
        let resources = context.resources(checkpoint.runs());
        let restored = restore::restore(queries, &recovered, checkpoint.location(), &resources)?;
        checkpoint.remove_leftovers()?;
        let mut statements = Vec::new();
        let mut sinks = Vec::new();
        for (index, (query, record)) in queries.iter().zip(restored.records).enumerate() {
            let mut result_id = None;
            if let Some(sink) = &query.sink {
                let takes_whole_result = sink.update_mode == UpdateMode::WholeResult;
                if takes_whole_result && query.pipeline.plan.is_updating {
                    result_id = Some(record.id);
                }
                if sinks.len() == sink.index {
                    sinks.push(SinkBuffer {
                        changes: ChangeBuffer::new(2 * max_held_bytes(&resources), checkpoint.directory()),
                        copies: if takes_whole_result { 1 } else { LOGGED_ROW_COPIES },
                        needs_write: false,
                        was_written: false,
                    });
                }
                // A new statement's table is written at once, so that it exists and has the job's marker.
                sinks[sink.index].needs_write |= restored.added.contains(&index);
            }
            statements.push(Statement { record, sink: query.sink.clone(), result_id });
        }
        Ok(Self {
            is_dirty: !restored.is_as_stored,
            checkpoint: Some(checkpoint),
            commit: None,
            resources,
            idle_streams: recovered.streams,
            statements,
            sinks,
            pace: Pace::new(context.options.checkpoint_interval),
            last_commit: None,
        })
    }

    /// What the job's operators run with. They write their state in the checkpoint's directory.
    pub(super) fn resources(&self) -> Resources {
        self.resources.clone()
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

    /// Notes some `changes` to the result of the statement at `index`.
    pub(super) fn note_changes(&mut self, index: usize, changes: &Changes) -> Result<()> {
        if changes.is_empty() {
            return Ok(());
        }
        self.is_dirty = true;
        let statement = &self.statements[index];
        let Some(sink) = &statement.sink else { return Ok(()) };
        let buffer = &mut self.sinks[sink.index];
        buffer.needs_write = true;
        if statement.result_id.is_none() {
            buffer.changes.push(changes)?;
        }
        Ok(())
    }

    /// Notes, after a micro-batch, whether more input was waiting at its start.
    pub(super) fn note_load(&mut self, is_backlog: bool, queries: &mut [RunningQuery]) {
        let mut dirty_bytes = 0;
        if is_backlog || !self.is_dirty {
            let all = queries.iter_mut().flat_map(|running| operators(&mut running.query.pipeline.root));
            dirty_bytes = all.map(|operator| operator.task.dirty_bytes()).sum();
        }
        self.is_dirty |= dirty_bytes > 0;
        self.pace.note_load(is_backlog.then_some(dirty_bytes));
    }

    /// When a micro-batch is due for the sake of a checkpoint.
    pub(super) fn deadline(&self) -> Option<Instant> {
        (self.is_dirty && !self.is_committing()).then(|| self.pace.next())
    }

    pub(super) fn is_due(&self, context: &RuntimeContext) -> bool {
        self.is_full(context) || self.deadline().is_some_and(|deadline| deadline <= Instant::now())
    }

    /// Whether the rows and rejects that wait for a checkpoint take all the memory that they may.
    pub(super) fn is_full(&self, context: &RuntimeContext) -> bool {
        let for_sinks: usize = self.sinks.iter().map(|sink| sink.copies * sink.changes.memory_bytes()).sum();
        for_sinks + REJECT_COPIES * context.observer.held_reject_bytes() >= max_held_bytes(&self.resources)
    }

    pub(super) fn is_committing(&self) -> bool {
        self.commit.is_some()
    }

    /// Waits for the checkpoint that is being written, if there is one. The wait can be cancelled.
    pub(super) async fn wait_for_commit(&mut self) -> Result<()> {
        let Some(commit) = &mut self.commit else { return Ok(()) };
        let outcome = commit.await;
        self.commit = None;
        let (checkpoint, summary) = outcome??;
        self.checkpoint = Some(checkpoint);
        self.pace.note_commit(summary.duration);
        self.last_commit = Some(summary);
        Ok(())
    }

    /// Gathers a checkpoint. No change may be deferred, and no other checkpoint being written.
    pub(super) fn gather(
        &mut self,
        queries: &mut [RunningQuery],
        feeds: &mut [Feed],
        context: &RuntimeContext,
    ) -> Result<GatheredCheckpoint> {
        let started = Instant::now();
        let is_snapshot = self.checkpoint.as_ref().is_none_or(Checkpoint::needs_snapshot);
        let mut statements = Vec::new();
        for (statement, running) in self.statements.iter().zip(queries) {
            let root = &mut running.query.pipeline.root;
            let mut result = None;
            if let (Some(id), Some(sink)) = (statement.result_id, &statement.sink) {
                let steps = steps_after_materialized(root).unwrap_or_default();
                result = Some(GatheredResult { id, sink: sink.index, steps, at_end: None });
            }
            let state = statement::freeze(root, &self.resources)?;
            statements.push(GatheredStatement { record: statement.record.clone(), state, result });
        }
        let writes = self.sinks.iter_mut().map(SinkBuffer::take_write).collect();
        let mut streams: Vec<_> = feeds.iter_mut().map(|feed| feed.record(is_snapshot)).collect();
        if is_snapshot {
            streams.extend_from_slice(&self.idle_streams);
        }
        let (path, lines) = context.observer.take_held_rejects();
        let rejects = Rejects { path, lines, open: Vec::new() };

        self.is_dirty = false;
        self.pace.note_gathering(started);
        Ok(GatheredCheckpoint { started, is_snapshot, statements, streams, writes, rejects })
    }

    /// Adds to `gathered` what the end of the input has given since, as rows that the next run replaces.
    pub(super) fn add_open_rows(
        &mut self,
        gathered: &mut GatheredCheckpoint,
        queries: &mut [RunningQuery],
        context: &RuntimeContext,
    ) -> Result<()> {
        for (buffer, write) in self.sinks.iter_mut().zip(&mut gathered.writes) {
            let write = write.get_or_insert_default();
            write.open = Some(buffer.changes.take());
            write.ends_run = true;
        }
        for (statement, running) in gathered.statements.iter_mut().zip(queries) {
            if let Some(result) = &mut statement.result
                && let Some(last) = operators(&mut running.query.pipeline.root).pop()
            {
                result.at_end = Some(last.task.freeze(&self.resources)?);
            }
        }
        let (_, lines) = context.observer.take_held_rejects();
        gathered.rejects.open = lines;
        Ok(())
    }

    /// Starts to write `gathered`, beside the loop.
    pub(super) fn start_commit(&mut self, gathered: GatheredCheckpoint) {
        let Some(mut checkpoint) = self.checkpoint.take() else { return };
        let resources = self.resources.clone();
        self.commit = Some(tokio::task::spawn_blocking(move || {
            let summary = checkpoint.commit(gathered.write_state(&resources)?)?;
            Ok((checkpoint, summary))
        }));
    }
}

fn max_held_bytes(resources: &Resources) -> usize {
    (2 * resources.memory.buffer_bytes()).clamp(1, MAX_HELD_BYTES)
}

impl SinkBuffer {
    /// Empties it into a write, if it needs one.
    fn take_write(&mut self) -> Option<SinkWrite> {
        if !std::mem::take(&mut self.needs_write) {
            return None;
        }
        let open = (!self.was_written).then(ChangeBuffer::default);
        self.was_written = true;
        Some(SinkWrite { changes: self.changes.take(), open, ..SinkWrite::default() })
    }
}
