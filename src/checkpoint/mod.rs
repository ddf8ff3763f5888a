//! What a job keeps on a disk or in an object store, so that it can be killed at any moment. Nothing here knows SQL.
//!
//! A checkpoint is a two-phase commit. Each sink prepares its rows, one record is appended to the checkpoint file, and
//! then each sink commits. The record decides: before it nothing has happened, and after it recovery finishes the rest.

mod file;
mod inspect;
mod location;
mod record;
mod recovery;
mod refused;
mod rejects;
mod remote;
mod runs;
mod sinks;

use std::fmt::Display;
use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};

use self::file::CheckpointFile;
pub use self::inspect::LastCheckpoint;
pub use self::location::CheckpointLocation;
use self::record::{CheckpointCost, Manifest};
pub use self::record::{InputRecord, StatementRecord, StatementState, StreamRecord};
pub use self::recovery::{Recovered, RecoveredState};
pub use self::rejects::Rejects;
use self::runs::StoredRuns;
pub use self::sinks::{SinkHandle, Sinks};
use crate::connectors::file::partition::escape;
pub use crate::connectors::sink::START_OVER;
use crate::connectors::sink::{SinkWrite, unique_name};
use crate::connectors::source::commit::CommitListener;
use crate::connectors::source::{LoggedEvents, WriteAheadLog};
use crate::context::RuntimeContext;
use crate::disk::none_if_missing;
use crate::operators::state::{Run, RunDirectory};
use crate::{Error, Result};

/// The directory that has the checkpoints of jobs with no `--state`, and the caches of those in object stores.
pub const DEFAULT_STATE: &str = ".weir";

const FILE: &str = "checkpoint";
const LOGS: &str = "log";
const RUNS: &str = "state";
const REJECTS: &str = "rejects.jsonl";
const REJECT_OBJECTS: &str = "rejects";

/// What one checkpoint came to.
#[derive(Clone, Copy, Debug)]
pub struct CommitSummary {
    /// When it was complete, in microseconds since 1970.
    pub at: i64,
    /// From when it was gathered until its sinks had committed.
    pub duration: Duration,
    /// The size of its record, and of the runs that no checkpoint had before.
    pub written_bytes: u64,
    /// The size of the checkpoint file, and of all the runs that it needs.
    pub total_bytes: u64,
}

/// All that one checkpoint is to make durable.
pub struct PendingCheckpoint {
    pub started: Instant,
    /// Whether its record replaces the file, and so has all inputs and not only those that changed.
    pub is_snapshot: bool,
    pub statements: Vec<(StatementRecord, StatementState)>,
    /// All the runs that the statements' state is in.
    pub runs: Vec<Arc<Run>>,
    pub streams: Vec<StreamRecord>,
    /// For each sink, by its [index](SinkHandle::index), the write if there is anything new.
    pub writes: Vec<Option<SinkWrite>>,
    pub rejects: Rejects,
}

/// A job's checkpoint, which no other run of it can commit to.
pub struct Checkpoint {
    location: CheckpointLocation,
    file: CheckpointFile,
    runs: StoredRuns,
    /// The job's unique name.
    job: String,
    pub sinks: Sinks,
    context: Arc<RuntimeContext>,
    /// Who hears of commits, each with the name of its stream.
    listeners: Vec<(String, Arc<dyn CommitListener>)>,
    _lock: File,
}

/// The error for the checkpoint at `place`, if it cannot be read.
fn damaged(place: impl Display) -> Error {
    Error::in_data(format!("the checkpoint in {place} is damaged"))
        .with_help(format!("put back a copy of it and of its sinks; or {START_OVER}"))
}

/// Removes the logs and the rejects of the job at `location`. It can be repeated, if it is interrupted.
fn remove_logs_and_rejects(location: &CheckpointLocation) -> Result<()> {
    let remove_files = || -> io::Result<()> {
        none_if_missing(fs::remove_dir_all(location.directory.join(LOGS)))?;
        none_if_missing(fs::remove_file(location.directory.join(REJECTS))).map(drop)
    };
    remove_files().map_err(|error| location.unusable(error))?;
    let Some(store) = &location.store else { return Ok(()) };
    let objects = store.list(REJECT_OBJECTS).map_err(|error| location.unreachable(error))?;
    let keys = objects.iter().map(|object| store.key_of(object));
    let own_prefix = format!("{REJECT_OBJECTS}/weir-");
    store.remove(keys.filter(|key| key.starts_with(&own_prefix))).map_err(|error| location.unreachable(error))
}

impl Checkpoint {
    /// Takes the checkpoint at `location` for this run, and finishes its last commit; or with `--fresh`, rolls back all
    /// that its job wrote.
    pub fn open(location: CheckpointLocation, context: &Arc<RuntimeContext>) -> Result<(Self, Recovered)> {
        let is_fresh = context.options.fresh;
        let lock = location.lock()?;
        let (mut file, mut records) = CheckpointFile::open(&location, is_fresh)?;
        let job = match records.last() {
            Some(last) if !is_fresh => last.manifest.job.clone(),
            _ => unique_name(),
        };
        let mut sinks = Sinks::new(&job, &location, is_fresh);
        if let Some(last) = records.last() {
            sinks.recover(last, &context.options.connectors)?;
            if !is_fresh && let Some(rejects) = &last.manifest.rejects {
                rejects.recover()?;
            }
        }
        if is_fresh {
            remove_logs_and_rejects(&location)?;
            file.clear()?;
            records.clear();
        }
        let next_id = records.last().map_or(0, |last| last.manifest.next_id).max(file.first_id());
        let mut runs = StoredRuns::new(&location, next_id)?;
        let recovered = recovery::recover(records, &mut runs)?;
        if is_fresh {
            runs.remove_leftovers()?;
        }
        let checkpoint =
            Self { location, file, runs, job, sinks, context: context.clone(), listeners: Vec::new(), _lock: lock };
        Ok((checkpoint, recovered))
    }

    pub fn location(&self) -> &CheckpointLocation {
        &self.location
    }

    /// Its directory, or that of its cache. A small file that is put there is in the checkpoint from the next commit.
    pub fn directory(&self) -> &Path {
        &self.location.directory
    }

    pub fn default_rejects(&self) -> PathBuf {
        match &self.location.store {
            Some(store) => format!("{store}/{REJECT_OBJECTS}/").into(),
            None => self.directory().join(REJECTS),
        }
    }

    /// Removes the runs that no checkpoint needs. It is called once the job is sure to go on from this one: a checkpoint
    /// file that is refused as too old may be replaced by one that does need them.
    pub fn remove_leftovers(&mut self) -> Result<()> {
        self.runs.remove_leftovers()
    }

    /// Where the job's operators write their state.
    pub fn runs(&self) -> Arc<RunDirectory> {
        self.runs.directory.clone()
    }

    /// Whether the next checkpoint should be a [snapshot](PendingCheckpoint::is_snapshot).
    pub fn needs_snapshot(&self) -> bool {
        self.file.needs_snapshot()
    }

    /// The log of the stream `name`, and its events after the first `covered`.
    pub fn log(&mut self, name: &str, covered: u64) -> Result<(Arc<WriteAheadLog>, LoggedEvents)> {
        if self.file.has_moved() && covered > 0 {
            tracing::warn!(
                "the job last ran elsewhere: any rows that `{name}` gave it there after its last checkpoint are lost"
            );
        }
        let directory = self.directory().join(LOGS).join(escape(name));
        let failed = |error| Error::io(format_args!("open the log in {}", directory.display()), error);
        let (log, backlog) = WriteAheadLog::open(directory.clone(), covered).map_err(failed)?;
        self.listen(name, log.clone());
        Ok((log, backlog))
    }

    /// Has `listener` told of each commit of the stream `name`.
    pub fn listen(&mut self, name: &str, listener: Arc<dyn CommitListener>) {
        self.listeners.push((name.to_owned(), listener));
    }

    /// Makes `pending` durable. After an error the job must stop; its next run finds all of this checkpoint or none.
    pub fn commit(&mut self, pending: PendingCheckpoint) -> Result<CommitSummary> {
        let PendingCheckpoint { started, is_snapshot, statements, runs, streams, writes, mut rejects } = pending;
        let (statements, states): (Vec<_>, Vec<_>) = statements.into_iter().unzip();
        // Sinks stage their writes in places that they would share with a new owner.
        self.file.check_owner()?;
        let new_file_bytes = self.runs.make_durable(&runs, || self.sinks.prepare(writes))?;
        let inline_runs = self.runs.inline_to_write(&runs, is_snapshot);
        for refused in self.sinks.take_unreported() {
            refused.report(&self.context.observer, &mut rejects);
        }
        let manifest = Manifest {
            job: self.job.clone(),
            statements,
            states,
            inline_runs: inline_runs.iter().map(|(id, _)| *id).collect(),
            next_id: self.runs.directory.next_id() + 1,
            streams,
            sinks: self.sinks.records(),
            rejects: rejects.clone().prepare()?,
            cost: Some(CheckpointCost {
                at: crate::types::now(),
                micros: started.elapsed().as_micros() as u64,
                file_bytes: runs.iter().filter(|run| run.inline_bytes().is_none()).map(|run| run.size()).sum(),
            }),
        };
        let blobs: Vec<&[u8]> = inline_runs.iter().map(|(_, bytes)| *bytes).chain(self.sinks.prepared_data()).collect();
        let size_before = if is_snapshot { 0 } else { self.file.size() };
        if is_snapshot {
            self.file.replace(&manifest, &blobs)?;
        } else {
            self.file.append(&manifest, &blobs)?;
        }
        let written_bytes = new_file_bytes + self.file.size() - size_before;

        let refusals = self.sinks.commit()?;
        for refused in &refusals {
            refused.report(&self.context.observer, &mut rejects);
        }
        if !refusals.is_empty() {
            self.commit_rejects(rejects)?;
        } else if let Some(rejects) = &manifest.rejects {
            rejects.commit()?;
        }
        self.notify_sources(&manifest.streams)?;
        self.runs.replace(runs)?;
        if let Some(refused) = refusals.iter().rfind(|refused| refused.stops_job) {
            return Err(refused.failure());
        }
        let total_bytes = self.file.size() + self.runs.file_bytes();
        Ok(CommitSummary { at: crate::types::now(), duration: started.elapsed(), written_bytes, total_bytes })
    }

    /// Follows a checkpoint whose sinks have committed with a record that changes nothing but its `rejects`.
    fn commit_rejects(&mut self, rejects: Rejects) -> Result<()> {
        let manifest = Manifest {
            job: self.job.clone(),
            statements: Vec::new(),
            states: Vec::new(),
            inline_runs: Vec::new(),
            next_id: self.runs.directory.next_id() + 1,
            streams: Vec::new(),
            sinks: self.sinks.records(),
            rejects: rejects.prepare()?,
            cost: None,
        };
        self.file.append(&manifest, &Vec::from_iter(self.sinks.prepared_data()))?;
        match &manifest.rejects {
            Some(rejects) => rejects.commit(),
            None => Ok(()),
        }
    }

    fn notify_sources(&self, streams: &[StreamRecord]) -> Result<()> {
        for (name, listener) in &self.listeners {
            if let Some(stream) = streams.iter().find(|stream| stream.name == *name) {
                listener.on_commit(&stream.commit())?;
            }
        }
        Ok(())
    }
}
