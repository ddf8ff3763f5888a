//! The runs that the last checkpoint needs. Their files stay until a later checkpoint has done without them.

use std::collections::BTreeMap;
use std::fs;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::remote::RemoteRuns;
use super::{CheckpointLocation, RUNS, damaged};
use crate::connectors::sink::parallel::side_by_side;
use crate::disk::{none_if_missing, sync_directory};
use crate::operators::state::{Run, RunDirectory};
use crate::{Error, Result};

pub struct StoredRuns {
    pub directory: Arc<RunDirectory>,
    location: CheckpointLocation,
    /// The path of `directory`.
    path: PathBuf,
    /// For a checkpoint in an object store.
    remote: Option<RemoteRuns>,
    /// By their ids.
    runs: BTreeMap<u64, Arc<Run>>,
    /// The files that were in `directory` when the job started, each with the id of its run.
    found: Vec<(u64, PathBuf)>,
    /// No run that was there when the job started has this id, or a higher one.
    first_id: u64,
}

/// The files of runs in `directory`, drafts included, each with the id of its run.
fn list(directory: &Path) -> io::Result<Vec<(u64, PathBuf)>> {
    let mut found = Vec::new();
    for entry in none_if_missing(fs::read_dir(directory))?.into_iter().flatten() {
        let entry = entry?;
        let id = RunDirectory::id_of(entry.file_name().to_string_lossy().trim_end_matches(".tmp"));
        found.extend(id.map(|id| (id, entry.path())));
    }
    Ok(found)
}

fn has_file(run: &Run) -> bool {
    run.inline_bytes().is_none()
}

impl StoredRuns {
    /// With no run open yet. No checkpoint has used `next_id`, or a higher id.
    pub fn new(location: &CheckpointLocation, next_id: u64) -> Result<Self> {
        let path = location.directory.join(RUNS);
        let found = list(&path).map_err(|error| location.unusable(error))?;
        let remote = location.store.as_ref().map(RemoteRuns::list).transpose();
        let remote = remote.map_err(|error| location.unreachable(error))?;
        let mut first_id = next_id;
        if remote.is_none() {
            first_id = found.iter().map(|(id, _)| id.saturating_add(1)).fold(next_id, u64::max);
        }
        let directory = Arc::new(RunDirectory::new(path.clone(), first_id));
        Ok(Self { directory, location: location.clone(), path, remote, runs: BTreeMap::new(), found, first_id })
    }

    /// Opens the run `id` of the last checkpoint. `inline` has its bytes, if a record did.
    pub fn open(&mut self, id: u64, inline: Option<Vec<u8>>) -> Result<Arc<Run>> {
        let path = self.path.join(RunDirectory::file_name(id));
        let run = match (inline, &self.remote) {
            (Some(bytes), _) => Some(RunDirectory::inline(id, bytes)?),
            (None, Some(remote)) => remote.open(id, &path, &self.directory)?,
            (None, None) if path.exists() => Some(self.directory.open(id)?),
            (None, None) => None,
        };
        let Some(run) = run else {
            let name = RunDirectory::file_name(id);
            return Err(damaged(format_args!("{}, which lacks {RUNS}/{name},", self.location)));
        };
        self.runs.insert(id, run.clone());
        Ok(run)
    }

    /// Removes the runs that were there when the job started, and that its checkpoint does not list. They were spilled,
    /// merged or replaced by a run of the job that was killed.
    pub fn remove_leftovers(&mut self) -> Result<()> {
        for (id, path) in std::mem::take(&mut self.found) {
            if !self.runs.contains_key(&id) {
                none_if_missing(fs::remove_file(path)).map_err(|error| self.location.unusable(error))?;
            }
        }
        let Some(remote) = &self.remote else { return Ok(()) };
        // Higher ids are those of a run of the job that has taken over since.
        let is_left_over = |id: &u64| *id < self.first_id && !self.runs.contains_key(id);
        remote.remove(&Vec::from_iter(remote.found_ids().filter(is_left_over)))
    }

    /// Makes those of `runs` durable that are new, while this thread does other `work`. Gives the size of their files.
    pub fn make_durable(&self, runs: &[Arc<Run>], work: impl FnOnce() -> Result<()>) -> Result<u64> {
        let new: Vec<&Run> =
            runs.iter().map(Arc::as_ref).filter(|run| has_file(run) && !self.runs.contains_key(&run.id())).collect();
        if new.is_empty() {
            return work().map(|()| 0);
        }
        std::thread::scope(|scope| {
            let thread = std::thread::Builder::new().spawn_scoped(scope, || self.save(&new));
            let thread = thread.map_err(|error| Error::io("start a thread", error))?;
            let worked = work();
            thread.join().map_err(|_| Error::internal("a sync of state has panicked"))?.and(worked)
        })?;
        Ok(new.iter().map(|run| run.size()).sum())
    }

    /// A cache's files are synced too, since the next run on this machine trusts them.
    fn save(&self, runs: &[&Run]) -> Result<()> {
        // Syncs that wait together share the file system's commits.
        side_by_side(runs.to_vec(), Run::pin)?;
        sync_directory(&self.path).map_err(|error| Error::io(format_args!("write {}", self.path.display()), error))?;
        let Some(remote) = &self.remote else { return Ok(()) };
        // An upload holds its parts in memory, so they go one after another.
        runs.iter().try_for_each(|run| remote.upload(run.id(), &self.path.join(RunDirectory::file_name(run.id()))))
    }

    /// The id and the bytes of those of `runs` that the next record must hold. A snapshot holds all that have no file.
    pub fn inline_to_write<'a>(&self, runs: &'a [Arc<Run>], is_snapshot: bool) -> Vec<(u64, &'a [u8])> {
        let missing = runs.iter().filter(|run| is_snapshot || !self.runs.contains_key(&run.id()));
        missing.filter_map(|run| Some((run.id(), run.inline_bytes()?))).collect()
    }

    /// Notes that a checkpoint with these `runs` is durable, and removes the others that the one before it had.
    pub fn replace(&mut self, runs: Vec<Arc<Run>>) -> Result<()> {
        let old = std::mem::replace(&mut self.runs, runs.into_iter().map(|run| (run.id(), run)).collect());
        let mut dropped = Vec::new();
        for (id, run) in old {
            if has_file(&run) && !self.runs.contains_key(&id) {
                // A file that stays is removed when the job next starts.
                let _ = fs::remove_file(self.path.join(RunDirectory::file_name(id)));
                dropped.push(id);
            }
        }
        match &self.remote {
            Some(remote) => remote.remove(&dropped),
            None => Ok(()),
        }
    }

    pub fn file_bytes(&self) -> u64 {
        self.runs.values().filter(|run| has_file(run)).map(|run| run.size()).sum()
    }
}
