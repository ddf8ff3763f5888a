//! The checkpoint's side of the [two-phase commit](TwoPhaseSink): recovering sinks, claiming them, and writing them.

use super::record::{Record, SinkRecord};
use super::refused::Refused;
use super::{CheckpointLocation, START_OVER};
use crate::connectors::Connectors;
use crate::connectors::sink::parallel::side_by_side;
use crate::connectors::sink::{
    CommitMarker, Prepared, SinkId, SinkState, SinkTable, SinkWrite, TwoPhaseSink, UpdateMode,
};
use crate::{Error, Result};

/// How a statement refers to the sink that has been claimed for it.
#[derive(Clone)]
pub struct SinkHandle {
    /// Its index among the job's sinks.
    pub index: usize,
    pub id: SinkId,
    pub update_mode: UpdateMode,
}

/// The sinks of one job.
pub struct Sinks {
    job: String,
    location: CheckpointLocation,
    is_fresh: bool,
    /// The sinks of the checkpoint that the job resumes from.
    stored: Vec<SinkRecord>,
    /// With `--fresh`, the sinks of the job that is rolled back.
    rolled_back: Vec<SinkId>,
    /// The last writes to sinks that cannot be reached by their id alone, until the job declares them.
    unrecovered: Vec<LastWrite>,
    /// What sinks refused of an earlier run's last writes, for the next checkpoint to report.
    unreported: Vec<Refused>,
    claimed: Vec<ClaimedSink>,
}

/// What the last checkpoint of an earlier run had for one sink.
struct LastWrite {
    job: String,
    id: SinkId,
    writes: u64,
    prepared: Option<Prepared>,
}

struct ClaimedSink {
    sink: Box<dyn TwoPhaseSink>,
    id: SinkId,
    table: SinkTable,
    state: SinkState,
    /// How many writes it has had, counting the one that is prepared.
    writes: u64,
    prepared: Option<Prepared>,
    /// Whether a row that it refuses stops the job.
    is_strict: bool,
}

fn marker(job: &str, location: &CheckpointLocation, writes: u64) -> CommitMarker {
    CommitMarker { job: job.to_owned(), checkpoint: location.real_directory(), writes }
}

impl Sinks {
    pub(super) fn new(job: &str, location: &CheckpointLocation, is_fresh: bool) -> Self {
        Self {
            job: job.to_owned(),
            location: location.clone(),
            is_fresh,
            stored: Vec::new(),
            rolled_back: Vec::new(),
            unrecovered: Vec::new(),
            unreported: Vec::new(),
            claimed: Vec::new(),
        }
    }

    /// Recovers those sinks of the checkpoint's `last` record that `connectors` can reach by their ids.
    pub(super) fn recover(&mut self, last: &Record, connectors: &Connectors) -> Result<()> {
        for (sink, data) in last.manifest.sinks.iter().zip(last.sink_data()) {
            let prepared = sink.prepared.clone().map(|description| Prepared { description, data: data.clone() });
            let write =
                LastWrite { job: last.manifest.job.clone(), id: sink.id.clone(), writes: sink.writes, prepared };
            match connectors.reopen_sink(&sink.id) {
                Some(reopened) => self.recover_write(&write, reopened.as_ref())?,
                None => self.unrecovered.push(write),
            }
            if self.is_fresh {
                self.rolled_back.push(sink.id.clone());
            } else {
                self.stored.push(sink.clone());
            }
        }
        Ok(())
    }

    /// Recovers `sink` if that had to wait for the job to say how to reach it.
    pub fn recover_declared(&mut self, sink: &dyn TwoPhaseSink) -> Result<()> {
        let id = sink.id();
        let Some(index) = self.unrecovered.iter().position(|write| write.id == id) else { return Ok(()) };
        let write = self.unrecovered.remove(index);
        self.recover_write(&write, sink)
    }

    /// Commits `write`, where a crash kept that from happening; or with `--fresh`, rolls back all that its job wrote.
    ///
    /// A sink with any other marker is left alone, and is refused if the job claims it.
    fn recover_write(&mut self, write: &LastWrite, sink: &dyn TwoPhaseSink) -> Result<()> {
        let found = sink.last_committed(&self.location.directory)?;
        if found.as_ref().is_some_and(|found| found.job != write.job) {
            return Ok(());
        }
        if self.is_fresh {
            if found.is_some() {
                sink.roll_back(&write.job, &self.location.directory)?;
            }
            return Ok(());
        }
        let Some(prepared) = &write.prepared else { return Ok(()) };
        let committed = found.map_or(0, |found| found.writes);
        let marker = marker(&write.job, &self.location, write.writes);
        let mut refused = if committed + 1 == write.writes {
            sink.commit(prepared, &marker)?
        } else if committed == write.writes {
            sink.last_refused(prepared, &marker)?
        } else {
            Vec::new()
        };
        // This run writes the open rows again.
        refused.retain(|row| !row.is_open);
        self.unreported.extend(Refused::new(&write.id, refused, false));
        Ok(())
    }

    /// What earlier runs of the job have written to.
    pub fn stored_ids(&self) -> Vec<SinkId> {
        self.stored.iter().map(|sink| sink.id.clone()).collect()
    }

    pub fn is_stored(&self, id: &SinkId) -> bool {
        self.stored.iter().any(|sink| sink.id == *id)
    }

    /// Whether `--fresh` has rolled back an earlier job's rows at `id`, which has not been filled since.
    pub fn is_rolled_back(&self, id: &SinkId) -> bool {
        self.rolled_back.contains(id)
    }

    /// Notes that a bounded statement writes to `id`.
    pub fn note_filled(&mut self, id: &SinkId) {
        self.rolled_back.retain(|rolled_back| rolled_back != id);
    }

    /// Takes `sink` for the job, if it is as the checkpoint left it and can take `table`. Each is claimed once.
    pub fn claim(&mut self, sink: Box<dyn TwoPhaseSink>, table: SinkTable) -> Result<SinkHandle> {
        self.recover_declared(sink.as_ref())?;
        let id = sink.id();
        let found = sink.last_committed(&self.location.directory)?;
        let mut state = SinkState::default();
        let mut writes = 0;
        if let Some(stored) = self.stored.iter().find(|stored| stored.id == id) {
            self.check_resumable(sink.as_ref(), stored, found)?;
            state = stored.state.clone();
            writes = stored.writes;
        } else if let Some(found) = found {
            self.take_over(sink.as_ref(), &found)?;
        }
        sink.check_destination(&table, &state)?;
        let handle = SinkHandle { index: self.claimed.len(), id: id.clone(), update_mode: sink.update_mode() };
        self.claimed.push(ClaimedSink { sink, id, table, state, writes, prepared: None, is_strict: false });
        Ok(handle)
    }

    /// Fails unless `sink`, which has the marker `found`, holds just the writes that are `stored`.
    fn check_resumable(&self, sink: &dyn TwoPhaseSink, stored: &SinkRecord, found: Option<CommitMarker>) -> Result<()> {
        let id = &stored.id;
        let here = &self.location;
        if let Some(found) = found
            && found.job == self.job
        {
            if found.writes > stored.writes {
                return Err(mismatch(format!("{id} has later rows than the checkpoint in {here} knows of")));
            }
            if found.writes == stored.writes && sink.is_intact(&self.job, &stored.state)? {
                return Ok(());
            }
        }
        Err(mismatch(format!("{id} no longer holds what the job with the checkpoint in {here} wrote")))
    }

    /// Rolls back the unknown job whose marker was `found` at `sink`. That needs `--fresh`, and that job to be gone.
    fn take_over(&self, sink: &dyn TwoPhaseSink, found: &CommitMarker) -> Result<()> {
        let id = sink.id();
        let there = CheckpointLocation::with_directory(&found.checkpoint)?;
        if !there.is_same_as(&self.location) && there.has_checkpoint()? {
            return Err(Error::new(format!("{id} is written by the job whose checkpoint is in {there}"))
                .with_help("write somewhere else, or name that with --state"));
        }
        if !self.is_fresh {
            let here = &self.location;
            return Err(mismatch(format!(
                "{id} has rows of a streaming job, which the checkpoint in {here} knows nothing of"
            )));
        }
        sink.roll_back(&found.job, &self.location.directory)
    }

    /// Has a row that `sink` refuses stop the job, if possible before the row is in a checkpoint.
    pub fn fail_on_refusal(&mut self, sink: &SinkHandle) {
        self.claimed[sink.index].is_strict = true;
    }

    /// Phase one, for each sink that has one of the `writes`.
    pub(super) fn prepare(&mut self, writes: Vec<Option<SinkWrite>>) -> Result<()> {
        let due = self.claimed.iter_mut().zip(writes).filter_map(|(claimed, write)| Some((claimed, write?)));
        for_each_sink(due, |claimed, write| {
            let marker = marker(&self.job, &self.location, claimed.writes + 1);
            claimed.prepared = Some(claimed.sink.prepare(&claimed.table, write, &marker, &mut claimed.state)?);
            claimed.writes = marker.writes;
            Ok(())
        })?;
        for claimed in self.claimed.iter().filter(|claimed| claimed.is_strict) {
            if let Some(prepared) = &claimed.prepared
                && let Some(refused) = Refused::new(&claimed.id, claimed.sink.dry_run(prepared)?, true)
            {
                return Err(refused.failure());
            }
        }
        Ok(())
    }

    /// Phase two, for each write that is prepared. Returns the rows that were refused.
    pub(super) fn commit(&mut self) -> Result<Vec<Refused>> {
        let due = self.claimed.iter_mut().filter_map(|claimed| claimed.prepared.take().map(|it| (claimed, it)));
        let refusals = for_each_sink(due, |claimed, prepared| {
            let rows = claimed.sink.commit(&prepared, &marker(&self.job, &self.location, claimed.writes))?;
            Ok(Refused::new(&claimed.id, rows, claimed.is_strict))
        })?;
        Ok(refusals.into_iter().flatten().collect())
    }

    pub(super) fn take_unreported(&mut self) -> Vec<Refused> {
        std::mem::take(&mut self.unreported)
    }

    /// What a record's manifest says of each sink.
    pub(super) fn records(&self) -> Vec<SinkRecord> {
        let record = |claimed: &ClaimedSink| SinkRecord {
            id: claimed.id.clone(),
            writes: claimed.writes,
            state: claimed.state.clone(),
            prepared: claimed.prepared.as_ref().map(|prepared| prepared.description.clone()),
        };
        self.claimed.iter().map(record).collect()
    }

    /// A record's blob for each sink.
    pub(super) fn prepared_data(&self) -> impl Iterator<Item = &[u8]> {
        self.claimed.iter().map(|claimed| claimed.prepared.as_ref().map_or(&[][..], |prepared| &prepared.data[..]))
    }
}

/// Runs `work` for several sinks side by side.
///
/// Those that take changes go one after another, in the order of their statements. Their tables may share a database's
/// lock, or refer to each other.
fn for_each_sink<'a, T: Send, R: Send>(
    sinks: impl Iterator<Item = (&'a mut ClaimedSink, T)>,
    work: impl Fn(&mut ClaimedSink, T) -> Result<R> + Sync,
) -> Result<Vec<R>> {
    let (independent, ordered): (Vec<_>, Vec<_>) =
        sinks.partition(|(claimed, _)| claimed.sink.update_mode() == UpdateMode::WholeResult);
    let mut lanes: Vec<_> = independent.into_iter().map(|sink| vec![sink]).collect();
    if !ordered.is_empty() {
        lanes.push(ordered);
    }
    let outcomes = side_by_side(lanes, |lane| {
        lane.into_iter().map(|(claimed, input)| work(claimed, input)).collect::<Result<Vec<R>>>()
    })?;
    Ok(outcomes.into_iter().flatten().collect())
}

/// The error for a sink and a checkpoint that do not go together.
fn mismatch(message: String) -> Error {
    Error::new(message).with_help(format!("put back what was lost; or {START_OVER}"))
}
