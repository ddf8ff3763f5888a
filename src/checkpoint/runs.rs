//! The runs that the last checkpoint needs. Their files stay until a later checkpoint has done without them.

use std::collections::BTreeMap;
use std::io;
use std::sync::Arc;

use crate::disk::{parent, sync_directory};
use crate::operators::state::{Run, RunDirectory};
use crate::{Error, Result};

pub struct StoredRuns {
    pub directory: Arc<RunDirectory>,
    /// By their ids.
    runs: BTreeMap<u64, Arc<Run>>,
}

impl StoredRuns {
    /// Removes every file but those of `runs`. Others were spilled or merged by a run of the job that was killed.
    pub fn new(directory: Arc<RunDirectory>, runs: &BTreeMap<u64, Arc<Run>>) -> io::Result<Self> {
        directory.remove_if(|id| !runs.contains_key(&id))?;
        Ok(Self { directory, runs: runs.clone() })
    }

    /// Syncs the files of those of `runs` that are new, while this thread does other `work`. Gives their size.
    pub fn make_durable(&self, runs: &[Arc<Run>], work: impl FnOnce() -> Result<()>) -> Result<u64> {
        let new: Vec<_> =
            runs.iter().filter(|run| run.path().is_some() && !self.runs.contains_key(&run.id())).collect();
        let Some(directory) = new.first().and_then(|run| run.path()).map(parent) else {
            return work().map(|()| 0);
        };
        let sync = || {
            new.iter().try_for_each(|run| run.pin())?;
            sync_directory(directory).map_err(|error| Error::io(format_args!("write {}", directory.display()), error))
        };
        std::thread::scope(|scope| {
            let thread = std::thread::Builder::new().spawn_scoped(scope, sync);
            let thread = thread.map_err(|error| Error::io("start a thread", error))?;
            let worked = work();
            thread.join().map_err(|_| Error::internal("a sync of state has panicked"))?.and(worked)
        })?;
        Ok(new.iter().map(|run| run.size()).sum())
    }

    /// The id and the bytes of those of `runs` that the next record must hold. A snapshot holds all that have no file.
    pub fn inline_to_write<'a>(&self, runs: &'a [Arc<Run>], is_snapshot: bool) -> Vec<(u64, &'a [u8])> {
        let missing = runs.iter().filter(|run| is_snapshot || !self.runs.contains_key(&run.id()));
        missing.filter_map(|run| Some((run.id(), run.inline_bytes()?))).collect()
    }

    /// Notes that a checkpoint with these `runs` is durable. The file of any other goes once nothing reads it.
    pub fn replace(&mut self, runs: Vec<Arc<Run>>) {
        let old = std::mem::replace(&mut self.runs, runs.into_iter().map(|run| (run.id(), run)).collect());
        for (id, run) in old {
            if !self.runs.contains_key(&id) {
                run.unpin();
            }
        }
    }

    pub fn file_bytes(&self) -> u64 {
        self.runs.values().filter(|run| run.path().is_some()).map(|run| run.size()).sum()
    }
}
