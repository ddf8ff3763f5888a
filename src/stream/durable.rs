//! When a job commits, and what it gathers for that. The disk's work is done beside the micro-batch loop.

use std::time::Duration;

use tokio::task::JoinHandle;
use tokio::time::Instant;

use super::Query;
use super::feed::Feed;
use super::job::RunningQuery;
use super::statement;
use super::tree::{BatchLogEntry, whole_result};
use crate::checkpoint::{Checkpoint, PendingCheckpoint, Recovered, Rejects, START_OVER, StatementRecord, StreamRecord};
use crate::connectors::sink::{Destination, Output};
use crate::context::RuntimeContext;
use crate::operators::{Changes, size_of_batches};
use crate::{Error, Result};

/// A commit is due at once when this much is held for it.
const HELD_BYTES: usize = 64 << 20;

/// The rows for a database or a topic go through the checkpoint, and are copied about this often on the way.
const LOGGED_COPIES: usize = 4;

/// A commit copies the rejects about this often.
const REJECT_COPIES: usize = 8;

/// The room that is assumed while a commit is under way: enough that what is held decides first.
const ROOM_DURING_COMMIT: u64 = HELD_BYTES as u64;

/// The file may grow this much, however small its snapshot, before another replaces it.
const MIN_GROWTH: u64 = 256 << 10;

/// Gathering for commits takes at most one part in this many of the loop's time, if that keeps them this close.
const TIME_SHARE: u32 = 20;
const SLOWEST_CADENCE: Duration = Duration::from_secs(10);

struct Statement {
    record: StatementRecord,
    sink: Option<usize>,
    /// Whether its sink gets its whole result each time, and not its changes.
    is_replaced_whole: bool,
    laps: Vec<BatchLogEntry>,
}

#[derive(Default)]
struct Sink {
    changes: Changes,
    is_due: bool,
    /// Whether its open rows are known to be as they should.
    has_right_open_rows: bool,
}

pub struct CheckpointCoordinator {
    /// `None` while a commit has it.
    checkpoint: Option<Checkpoint>,
    commit: Option<JoinHandle<Result<Checkpoint>>>,
    /// Those that no statement reads now. One may again, and must not get their old rows twice.
    streams: Vec<StreamRecord>,
    statements: Vec<Statement>,
    sinks: Vec<Sink>,
    /// About how much may be added to the file before a snapshot is the cheaper. `None` once it is.
    room: Option<u64>,
    held_bytes: usize,
    has_news: bool,
    not_before: Instant,
    /// When the last commit was done, on the wall clock.
    pub(super) committed_at: Option<i64>,
}

impl CheckpointCoordinator {
    /// Gives each of the `queries` the state that it had. Each writes to the claimed sink that it names, if any.
    pub fn resume(checkpoint: Checkpoint, recovered: Recovered, queries: &mut [Query]) -> Result<Self> {
        let ((stored_order, states), streams): ((Vec<_>, Vec<_>), _) =
            (recovered.statements.into_iter().unzip(), recovered.streams);
        let (here, records) =
            (checkpoint.directory().display(), queries.iter().map(statement::record).collect::<Vec<_>>());
        let pairs = statement::pair(&records, &stored_order, queries)?;
        let unpaired = (0..stored_order.len()).filter(|&old| !pairs.contains(&Some(old)));
        let stored: Vec<_> = unpaired.map(|old| &stored_order[old]).collect();
        let (mut statements, mut sinks, mut added) = (Vec::new(), Vec::<Sink>::new(), Vec::new());
        for (place, (query, record)) in queries.iter_mut().zip(records).enumerate() {
            let is_replaced_whole =
                query.pipeline.plan.is_updating && record.destination.as_ref().is_some_and(|it| !it.takes_changes());
            match pairs[place] {
                Some(old) => statement::restore(&mut query.pipeline.root, &states[old]).map_err(|error| {
                    Error::in_data(format!("the statement at {} cannot go on from {here}: {error}", query.label))
                        .with_help(START_OVER)
                })?,
                None => added.push(place),
            }
            let sink = query.sink.as_ref().map(|(sink, _)| *sink);
            sinks.resize_with(sinks.len().max(sink.map_or(0, |sink| sink + 1)), Sink::default);
            statements.push(Statement { record, sink, is_replaced_whole, laps: Vec::new() });
        }
        for &place in &added {
            let (new, query) = (&statements[place], &queries[place]);
            if let Some(old) = stored.iter().find(|old| old.destination == new.record.destination) {
                return Err(statement::refuse_edit(old, &new.record, query));
            }
            new.sink.iter().for_each(|&sink| sinks[sink].is_due = true);
        }
        if !stored.is_empty() && stored.len() == stored_order.len() {
            return Err(Error::in_data(format!("the checkpoint in {here} is of other statements than these"))
                .with_help(format!("give this job its own --state; or {START_OVER}")));
        }
        for &place in added.iter().filter(|_| !stored_order.is_empty()) {
            tracing::warn!(
                "the statement at {} is new: it gets the rows that the job has not read yet",
                queries[place].label
            );
        }
        for old in &stored {
            let sink = old.destination.as_ref().map_or("standard output".to_owned(), Destination::to_string);
            tracing::warn!("a statement that wrote to {sink} is gone from the job, and its state with it");
        }
        let is_as_stored = statements.iter().map(|statement| &statement.record).eq(&stored_order);
        Ok(Self {
            room: room(&checkpoint).filter(|_| is_as_stored),
            checkpoint: Some(checkpoint),
            commit: None,
            streams,
            statements,
            sinks,
            held_bytes: 0,
            has_news: !is_as_stored,
            not_before: Instant::now(),
            committed_at: None,
        })
    }

    /// Where the stream `name` was, and the checkpoint that has its log.
    pub(super) fn stream(&mut self, name: &str) -> Option<(StreamRecord, &mut Checkpoint)> {
        let stored = self.streams.extract_if(.., |stream| stream.name == name).next();
        let stream = stored.unwrap_or_else(|| StreamRecord { name: name.to_owned(), ..StreamRecord::default() });
        Some((stream, self.checkpoint.as_mut()?))
    }

    pub(super) fn note_input(&mut self) {
        self.has_news = true;
    }

    /// Takes one micro-batch of the statement at `place`.
    pub(super) fn note(&mut self, place: usize, lap: BatchLogEntry, changes: &Changes) {
        let statement = &mut self.statements[place];
        let size = |changes: &Changes| size_of_batches(changes.batches());
        if let Some(sink) = statement.sink.map(|sink| &mut self.sinks[sink]).filter(|_| !changes.is_empty()) {
            (sink.is_due, self.has_news) = (true, true);
            sink.has_right_open_rows &= !statement.is_replaced_whole;
            if !statement.is_replaced_whole {
                let is_logged = statement.record.destination.as_ref().is_some_and(Destination::takes_changes);
                self.held_bytes += size(changes) * if is_logged { LOGGED_COPIES } else { 1 };
                sink.changes = Changes::merged([std::mem::take(&mut sink.changes), changes.clone()]);
            }
        }
        if lap.is_eventful {
            let inputs = || lap.inputs.iter().flatten();
            let cells = inputs().flat_map(Changes::batches).map(|batch| 2 + batch.num_rows() * batch.num_columns());
            (self.room, self.has_news) = (
                self.room
                    .filter(|_| lap.is_repeatable)
                    .and_then(|room| room.checked_sub(12 * cells.sum::<usize>() as u64)),
                true,
            );
            match self.room {
                Some(_) => {
                    self.held_bytes += inputs().map(size).sum::<usize>();
                    statement.laps.push(lap);
                }
                None => statement.laps.clear(),
            }
        }
    }

    /// When a micro-batch is due for the sake of a commit.
    pub(super) fn deadline(&self) -> Option<Instant> {
        (self.has_news && self.commit.is_none()).then_some(self.not_before)
    }

    /// Waits for the commit under way, if any.
    pub(super) async fn settle(&mut self) -> Result<()> {
        if let Some(commit) = &mut self.commit {
            let done = commit.await;
            (self.commit, self.committed_at) = (None, Some(crate::types::now()));
            let checkpoint = self.checkpoint.insert(done??);
            // What has been noted since it began was counted against no room.
            self.room =
                self.room.zip(room(checkpoint)).and_then(|(left, room)| room.checked_sub(ROOM_DURING_COMMIT - left));
        }
        Ok(())
    }

    pub(super) fn is_committing(&self) -> bool {
        self.commit.is_some()
    }

    pub(super) fn is_due(&self, shared: &RuntimeContext) -> bool {
        self.held_bytes + REJECT_COPIES * shared.observer.held_reject_bytes() >= HELD_BYTES
            || self.deadline().is_some_and(|at| at <= Instant::now())
    }

    /// Gathers a commit. No micro-batch may be half done, and no commit under way.
    pub(super) fn draft(
        &mut self,
        queries: &mut [RunningQuery],
        feeds: &mut [Feed],
        shared: &RuntimeContext,
    ) -> Result<PendingCheckpoint> {
        let (started, is_snapshot) = (Instant::now(), self.room.is_none());
        let mut statements = Vec::new();
        for (statement, running) in self.statements.iter_mut().zip(&mut *queries) {
            let laps = std::mem::take(&mut statement.laps);
            let state = if is_snapshot {
                statement::snapshot(&mut running.query.pipeline.root)?
            } else {
                statement::save_laps(&laps)
            };
            statements.push((statement.record.clone(), state));
        }
        let mut outputs = Vec::new();
        for place in 0..self.sinks.len() {
            let open = (self.sinks[place].is_due && !self.sinks[place].has_right_open_rows)
                .then(|| self.whole_results(place, queries))
                .transpose()?;
            let sink = &mut self.sinks[place];
            sink.has_right_open_rows |= sink.is_due;
            outputs.push(
                std::mem::take(&mut sink.is_due).then(|| Output { changes: std::mem::take(&mut sink.changes), open }),
            );
        }
        let idle = self.streams.iter().filter(|_| is_snapshot).cloned();
        let streams = feeds.iter_mut().map(|feed| feed.record(is_snapshot)).chain(idle).collect();
        let (path, lines) = shared.observer.take_held_rejects();
        (self.held_bytes, self.has_news, self.room) = (0, false, Some(ROOM_DURING_COMMIT));
        let rest = (TIME_SHARE * started.elapsed()).min(SLOWEST_CADENCE);
        self.not_before = started + shared.options.checkpoint_interval.max(rest);
        Ok(PendingCheckpoint {
            is_snapshot,
            statements,
            streams,
            outputs,
            rejects: Rejects { path, lines, open: Vec::new() },
        })
    }

    /// The results that replace the open rows of `sink`.
    fn whole_results(&self, sink: usize, queries: &mut [RunningQuery]) -> Result<Changes> {
        let mut rows = Vec::new();
        for (_, running) in
            self.statements.iter().zip(queries).filter(|(it, _)| it.sink == Some(sink) && it.is_replaced_whole)
        {
            rows.extend(whole_result(&mut running.query.pipeline.root, true)?.unwrap_or_default());
        }
        Ok(Changes::inserts(rows))
    }

    /// Adds to `draft` what the end of the input has given since, as rows that the next run replaces.
    pub(super) fn add_open_rows(
        &mut self,
        draft: &mut PendingCheckpoint,
        queries: &mut [RunningQuery],
        shared: &RuntimeContext,
    ) -> Result<()> {
        for (place, output) in draft.outputs.iter_mut().enumerate() {
            let open = [std::mem::take(&mut self.sinks[place].changes), self.whole_results(place, queries)?];
            output.get_or_insert_default().open = Some(Changes::merged(open).consolidated()?);
        }
        draft.rejects.open = shared.observer.take_held_rejects().1;
        Ok(())
    }

    pub(super) fn begin(&mut self, draft: PendingCheckpoint) {
        let commit = |mut checkpoint: Checkpoint| {
            tokio::task::spawn_blocking(move || checkpoint.commit(draft).map(|()| checkpoint))
        };
        self.commit = self.checkpoint.take().map(commit);
    }
}

/// How much may be added to the file before it is twice its snapshot.
fn room(checkpoint: &Checkpoint) -> Option<u64> {
    let (snapshot, added) = checkpoint.sizes();
    snapshot.max(MIN_GROWTH).checked_sub(added).filter(|_| snapshot > 0)
}
