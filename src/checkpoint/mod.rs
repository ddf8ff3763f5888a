//! What a job keeps on disk, so that it can be killed at any moment. Nothing here knows SQL.
//!
//! A commit stages each sink's rows, appends one record to the checkpoint file, and then applies what it staged.
//! The record is the moment of truth: before it nothing has happened, and after it recovery finishes the rest.

mod record;
mod refused;
mod rejects;
mod store;

use std::fs::{self, File, TryLockError};
use std::path::{Path, PathBuf};
use std::sync::Arc;

pub use record::{InputRecord, SinkRecord, StatementRecord, StreamRecord};
pub use rejects::Rejects;

use self::record::{Manifest, Record};
use self::refused::Refused;
use self::store::Store;
use crate::catalog::Table;
use crate::connectors::sink;
use crate::connectors::sink::{CommitMarker, Destination, Output, Staged};
use crate::connectors::source::commit::CommitListener;
use crate::connectors::source::{Backlog, Log};
use crate::context::RuntimeContext;
use crate::disk::{make_directory, unless_absent};
use crate::operators::StateWriter;
use crate::{Error, Result};

pub const START_OVER: &str = "run with --fresh to take back what the job wrote and start over";

const FILE: &str = "checkpoint";
const LOGS: &str = "log";
const REJECTS: &str = "rejects.jsonl";

/// The state of a job as of its last commit.
#[derive(Default)]
pub struct Recovered {
    /// Each with a snapshot of its operators, and then their inputs since.
    pub statements: Vec<(StatementRecord, Vec<Vec<u8>>)>,
    pub streams: Vec<StreamRecord>,
}

/// All that one commit is to make durable.
pub struct PendingCheckpoint {
    /// Whether it holds all state, and not only what changed.
    pub is_snapshot: bool,
    pub statements: Vec<(StatementRecord, StateWriter)>,
    pub streams: Vec<StreamRecord>,
    /// For each sink that was claimed, anything new.
    pub outputs: Vec<Option<Output>>,
    pub rejects: Rejects,
}

/// What the last commit had for one sink.
struct LastWrite {
    job: String,
    sink: SinkRecord,
    rows: Vec<u8>,
}

fn mark(job: &str, directory: &Path, writes: u64) -> CommitMarker {
    CommitMarker { job: job.to_owned(), state: fs::canonicalize(directory).unwrap_or_default(), writes }
}

impl LastWrite {
    /// Applies it, where a crash kept that from happening; or with `is_fresh`, takes back all that its job wrote.
    /// Gives the rows of it that the sink has refused.
    fn settle(&self, destination: &Destination, directory: &Path, is_fresh: bool) -> Result<Option<Refused>> {
        let Self { job, sink, rows } = self;
        let found = destination.mark(directory)?;
        if found.as_ref().is_some_and(|found| found.job != *job) {
            return Ok(None);
        }
        if is_fresh {
            return found.map_or(Ok(()), |_| destination.take_back(job, directory)).map(|()| None);
        }
        let Some(staged) = &sink.staged else { return Ok(None) };
        let applied = found.map_or(0, |found| found.writes);
        let may_have_refusals = applied == sink.writes && matches!(staged, Staged::Rows(_));
        if applied + 1 != sink.writes && !may_have_refusals {
            return Ok(None);
        }
        let mut refused = destination.apply(staged, rows, &mark(job, directory, sink.writes))?;
        // This run writes the open rows again.
        refused.retain(|row| !row.is_open);
        Ok(Refused::new(destination, refused))
    }
}

/// A job's directory, locked.
pub struct Checkpoint {
    directory: PathBuf,
    store: Store,
    job: String,
    is_fresh: bool,
    /// The sinks of the last commit, until they are claimed.
    stored_sinks: Vec<SinkRecord>,
    unreached: Vec<LastWrite>,
    /// With `is_fresh`, what the job wrote to before.
    pub former: Vec<Destination>,
    sinks: Vec<(SinkRecord, Table)>,
    /// The numbers of the sinks at which a refused row stops the job.
    strict_sinks: Vec<usize>,
    /// What sinks refused of the last commit of an earlier run, for the next commit to report.
    unreported: Vec<Refused>,
    shared: Arc<RuntimeContext>,
    /// Who hears of commits, each with the name of its stream.
    listeners: Vec<(String, Arc<dyn CommitListener>)>,
    _lock: File,
}

impl Checkpoint {
    pub fn exists(directory: &Path) -> bool {
        directory.join(FILE).exists()
    }

    /// Locks `directory` and finishes its last commit; or with `--fresh`, takes back all that it wrote.
    pub fn open(directory: PathBuf, shared: &Arc<RuntimeContext>) -> Result<(Self, Recovered)> {
        let is_fresh = shared.options.fresh;
        let failed = |error| {
            Error::io(format_args!("keep a checkpoint in {}", directory.display()), error)
                .with_help("name a directory that can be written with --state")
        };
        let lock = make_directory(&directory).and_then(|()| File::open(&directory)).map_err(failed)?;
        lock.try_lock().map_err(|error| match error {
            TryLockError::Error(error) => failed(error),
            TryLockError::WouldBlock => {
                Error::in_data(format!("another run is using the checkpoint in {}", directory.display()))
                    .with_help("wait for it to end, or give this one its own --state")
            }
        })?;
        let (mut store, mut records) = match Store::open(directory.join(FILE)) {
            Err(_) if is_fresh => (Store::new(directory.join(FILE)), Vec::new()),
            opened => opened?,
        };
        let mut unreached = Vec::new();
        let mut unreported = Vec::new();
        if let Some(last @ Record { manifest, .. }) = records.last() {
            let write = |(sink, rows): (&SinkRecord, &Vec<u8>)| LastWrite {
                job: manifest.job.clone(),
                sink: sink.clone(),
                rows: rows.clone(),
            };
            for write in manifest.sinks.iter().zip(last.sink_rows()).map(write) {
                match &write.sink.destination {
                    Destination::Server(_) => unreached.push(write),
                    destination => unreported.extend(write.settle(destination, &directory, is_fresh)?),
                }
            }
            manifest.rejects.as_ref().filter(|_| !is_fresh).map(rejects::Addition::recover).transpose()?;
        }
        let sinks = records.last().filter(|_| is_fresh).into_iter().flat_map(|last| &last.manifest.sinks);
        let former = sinks.map(|sink| sink.destination.clone()).collect();
        if is_fresh {
            records.clear();
            unless_absent(fs::remove_dir_all(directory.join(LOGS))).map_err(failed)?;
            for name in [REJECTS, FILE] {
                unless_absent(fs::remove_file(directory.join(name))).map_err(failed)?;
            }
            store = Store::new(directory.join(FILE));
        }
        let last = records.last();
        let checkpoint = Self {
            job: last.map_or_else(sink::new_stem, |last| last.manifest.job.clone()),
            stored_sinks: last.map(|last| last.manifest.sinks.clone()).unwrap_or_default(),
            directory,
            store,
            is_fresh,
            unreached,
            former,
            sinks: Vec::new(),
            strict_sinks: Vec::new(),
            unreported,
            shared: shared.clone(),
            listeners: Vec::new(),
            _lock: lock,
        };
        Ok((checkpoint, record::recover(records)))
    }

    pub fn directory(&self) -> &Path {
        &self.directory
    }

    pub fn default_rejects(&self) -> PathBuf {
        self.directory.join(REJECTS)
    }

    /// What earlier runs have written to.
    pub fn destinations(&self) -> Vec<Destination> {
        self.stored_sinks.iter().map(|sink| sink.destination.clone()).collect()
    }

    /// How large the last snapshot is, and all that has been added since.
    pub fn sizes(&self) -> (u64, u64) {
        self.store.sizes()
    }

    fn mark(&self, writes: u64) -> CommitMarker {
        mark(&self.job, &self.directory, writes)
    }

    /// Does for a table on a server what [`Self::open`] does for others, now that the job has said how to reach it.
    pub fn reach(&mut self, destination: &Destination) -> Result<()> {
        for write in self.unreached.extract_if(.., |write| write.sink.destination == *destination) {
            self.unreported.extend(write.settle(destination, &self.directory, self.is_fresh)?);
        }
        Ok(())
    }

    /// Has a row that the claimed `sink` refuses stop the job, if possible before it is committed.
    pub fn fail_on_refusal(&mut self, sink: usize) {
        self.strict_sinks.push(sink);
    }

    /// Takes `table` as a sink if it is as this checkpoint left it. Gives its number, and whether it is new to the job.
    pub fn claim(&mut self, table: &Table) -> Result<(usize, bool)> {
        let destination = Destination::of(table)?;
        self.reach(&destination)?;
        if let Some(place) = self.sinks.iter().position(|(sink, _)| sink.destination == destination) {
            return match self.sinks[place].1 == *table {
                true => Ok((place, false)),
                false if self.sinks[place].1.omitted != table.omitted => {
                    Err(Error::new(format!("two statements give values to different columns of {destination}"))
                        .with_help("name the same columns in both, with NULL for those that one has no value for"))
                }
                false => {
                    Err(Error::new(format!("two tables are written to {destination}")).with_help("insert into one"))
                }
            };
        }
        let (stored, here) =
            (self.stored_sinks.iter().find(|sink| sink.destination == destination), self.directory.display());
        let refusal = match (stored, destination.mark(&self.directory)?) {
            (None, None) => None,
            (None, Some(mark)) if mark.state != self.mark(0).state && Self::exists(&mark.state) => {
                let error = Error::new(format!(
                    "{destination} is written by the job whose checkpoint is in {}",
                    mark.state.display()
                ));
                return Err(error.with_help("write somewhere else, or name that directory with --state"));
            }
            (None, Some(mark)) if self.is_fresh => destination.take_back(&mark.job, &self.directory).map(|()| None)?,
            (None, Some(_)) => Some(format!(
                "{destination} has rows of a streaming job, which the checkpoint in {here} knows nothing of"
            )),
            (Some(sink), Some(mark)) if mark.job == self.job && mark.writes > sink.writes => {
                Some(format!("{destination} has later rows than the checkpoint in {here} knows of"))
            }
            (Some(sink), Some(mark))
                if mark.job == self.job
                    && mark.writes == sink.writes
                    && destination.is_intact(&self.job, &sink.parts)? =>
            {
                None
            }
            (Some(_), _) => {
                Some(format!("{destination} no longer holds what the job with the checkpoint in {here} wrote"))
            }
        };
        refusal.map_or(Ok(()), |refusal| {
            Err(Error::new(refusal).with_help(format!("put back what was lost; or {START_OVER}")))
        })?;
        destination.rehearse(table, &[])?;
        let (writes, parts) = stored.map(|sink| (sink.writes, sink.parts.clone())).unwrap_or_default();
        parts.check_edit(&destination, table)?;
        let sink = SinkRecord { destination, writes, parts, staged: None };
        self.sinks.push((sink, table.clone()));
        Ok((self.sinks.len() - 1, stored.is_none()))
    }

    /// The log of the stream `name`, and its events after the first `covered`.
    pub fn log(&mut self, name: &str, covered: u64) -> Result<(Arc<Log>, Backlog)> {
        let directory = self.directory.join(LOGS).join(crate::connectors::file::partition::escape(name));
        let failed = |error| Error::io(format_args!("open the log in {}", directory.display()), error);
        let (log, backlog) = Log::open(directory.clone(), covered).map_err(failed)?;
        self.listen(name, log.clone());
        Ok((log, backlog))
    }

    /// Has `listener` told of each commit of the stream `name`.
    pub fn listen(&mut self, name: &str, listener: Arc<dyn CommitListener>) {
        self.listeners.push((name.to_owned(), listener));
    }

    /// Makes `draft` durable. After an error the job must stop; its next run finds this commit whole, or not at all.
    pub fn commit(&mut self, draft: PendingCheckpoint) -> Result<()> {
        let (statements, states): (Vec<_>, Vec<_>) = draft.statements.into_iter().unzip();
        let mut blobs = states.into_iter().map(StateWriter::into_bytes).collect::<Result<Vec<_>>>()?;
        for ((sink, table), output) in self.sinks.iter_mut().zip(draft.outputs) {
            let mut rows = StateWriter::default();
            let stage = |output| sink.destination.stage(table, &self.job, &mut sink.parts, output, &mut rows);
            sink.staged = output.map(stage).transpose()?;
            sink.writes += u64::from(sink.staged.is_some());
            blobs.push(if sink.staged.is_some() { rows.into_bytes()? } else { Vec::new() });
        }
        for &number in &self.strict_sinks {
            let (sink, table) = &self.sinks[number];
            let rows = &blobs[statements.len() + number];
            if !rows.is_empty()
                && let Some(refused) = Refused::new(&sink.destination, sink.destination.rehearse(table, rows)?)
            {
                return Err(refused.failure());
            }
        }
        let mut rejects = draft.rejects;
        for refused in std::mem::take(&mut self.unreported) {
            refused.report(&self.shared.observer, &mut rejects);
        }
        let sinks = self.sinks.iter().map(|(sink, _)| sink.clone()).collect();
        let manifest = Manifest {
            job: self.job.clone(),
            statements,
            streams: draft.streams,
            sinks,
            rejects: rejects.clone().stage()?,
        };
        let record = Record { manifest, blobs };
        self.store.write(&record, draft.is_snapshot)?;

        let mut has_refusals = false;
        let mut failure = None;
        for (number, (sink, rows)) in record.manifest.sinks.iter().zip(record.sink_rows()).enumerate() {
            let Some(staged) = &sink.staged else { continue };
            let refused = sink.destination.apply(staged, rows, &self.mark(sink.writes))?;
            if let Some(refused) = Refused::new(&sink.destination, refused) {
                refused.report(&self.shared.observer, &mut rejects);
                has_refusals = true;
                if self.strict_sinks.contains(&number) {
                    failure = Some(refused.failure());
                }
            }
        }
        if has_refusals {
            self.commit_rejects(rejects)?;
        } else {
            record.manifest.rejects.as_ref().map(rejects::Addition::apply).transpose()?;
        }
        for (name, listener) in &self.listeners {
            if let Some(stream) = record.manifest.streams.iter().find(|stream| stream.name == *name) {
                listener.on_commit(&stream.commit())?;
            }
        }
        failure.map_or(Ok(()), Err)
    }

    /// Follows a commit whose writes are applied with a record that changes nothing but its `rejects`.
    fn commit_rejects(&mut self, rejects: Rejects) -> Result<()> {
        let sinks: Vec<_> = self.sinks.iter().map(|(sink, _)| SinkRecord { staged: None, ..sink.clone() }).collect();
        let blobs = vec![Vec::new(); sinks.len()];
        let manifest = Manifest {
            job: self.job.clone(),
            statements: Vec::new(),
            streams: Vec::new(),
            sinks,
            rejects: rejects.stage()?,
        };
        let record = Record { manifest, blobs };
        self.store.write(&record, false)?;
        record.manifest.rejects.as_ref().map_or(Ok(()), rejects::Addition::apply)
    }
}
