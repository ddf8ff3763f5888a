//! A streaming job's writes under a prefix of an object store.

use std::fs::{self, File};
use std::io;
use std::path::Path;

use object_store::PutMode;
use tempfile::TempDir;

use super::{apply, layout};
use crate::connectors::file::sink::directory::{TableDirectory, key};
use crate::connectors::file::sink::journal::Journal;
use crate::connectors::file::sink::layout::FileLayout;
use crate::connectors::file::sink::marker::{self, StoredMarker, is_marker};
use crate::connectors::file::sink::staged::{JOB_DIRECTORY, PREPARED_FILES, StagedFiles};
use crate::connectors::file::sink::state::FileSinkState;
use crate::connectors::remote::{Address, Store};
use crate::connectors::sink::{
    CommitMarker, Prepared, RefusedRow, RowCheck, SinkId, SinkState, SinkTable, SinkWrite, TwoPhaseSink, UpdateMode,
    unique_name, write_failure,
};
use crate::{Error, Result};

pub struct ObjectStreamSink {
    address: Address,
}

impl ObjectStreamSink {
    pub fn new(address: &Address) -> Self {
        Self { address: address.clone() }
    }

    fn with_store<T>(&self, work: impl FnOnce(&Store) -> io::Result<T>) -> Result<T> {
        work(&self.address.store()?).map_err(|error| write_failure(self.id(), error))
    }
}

/// Staged files have names that are never used again, so that a request which a killed run left on its way is harmless.
fn stage(
    store: &Store,
    layout: &FileLayout,
    write: SinkWrite,
    job: &str,
    state: &mut FileSinkState,
) -> io::Result<StagedFiles> {
    let table = TableDirectory::Store(store);
    state.begin_write(table, JOB_DIRECTORY.as_ref(), None, layout, job)?;
    let local = TempDir::with_prefix("weir-")?;
    let staging = Path::new(JOB_DIRECTORY).join(unique_name());
    fs::create_dir_all(local.path().join(&staging))?;
    let staged = state.stage_parts(table, local.path(), &staging, layout, job, write)?;
    for (path, _) in staged.renames.iter().filter(|(from, _)| from.starts_with(&staging)) {
        store.upload(&key(path), File::open(local.path().join(path))?, false, PutMode::Overwrite)?;
    }
    Ok(staged)
}

fn publish(store: &Store, staged: &StagedFiles, marker: &CommitMarker) -> io::Result<()> {
    let table = TableDirectory::Store(store);
    let present = staged.check_turn(table, JOB_DIRECTORY.as_ref(), marker)?;
    // The renames of a journal run together, and a file must have come before it gets its final name.
    let (arrivals, final_names) = staged.renames.iter().cloned().partition(|(from, _)| from.starts_with(JOB_DIRECTORY));
    apply(store, &Journal::of_removals(staged.removals.clone()))?;
    apply(store, &Journal::of_renames(arrivals))?;
    apply(store, &Journal::of_renames(final_names))?;
    marker::write(table, JOB_DIRECTORY.as_ref(), present, &StoredMarker { marker: marker.clone(), size: None })
}

/// Removes the files of the job directory whose names are `unwanted`.
fn clear(store: &Store, unwanted: fn(&str) -> bool) -> io::Result<()> {
    let table = TableDirectory::Store(store);
    let names = table.names_in(JOB_DIRECTORY.as_ref())?;
    table.remove(JOB_DIRECTORY.as_ref(), names.into_iter().filter(|name| unwanted(name)))
}

impl TwoPhaseSink for ObjectStreamSink {
    fn id(&self) -> SinkId {
        SinkId::of_url(&self.address)
    }

    fn update_mode(&self) -> UpdateMode {
        UpdateMode::WholeResult
    }

    fn check_table(&self, table: &SinkTable) -> Result<()> {
        if !layout(&self.address, table)?.is_directory {
            return Err(Error::new("an object cannot grow with a stream")
                .with_help("end the location with /, or run with --batch"));
        }
        Ok(())
    }

    fn row_check(&self, table: &SinkTable) -> Result<Option<RowCheck>> {
        layout(&self.address, table)?.into_row_check()
    }

    fn last_committed(&self, _checkpoint: &Path) -> Result<Option<CommitMarker>> {
        let stored = self.with_store(|store| marker::find(TableDirectory::Store(store), JOB_DIRECTORY.as_ref()))?;
        Ok(stored.map(|stored| stored.marker))
    }

    /// It also clears away what a killed run had staged.
    fn is_intact(&self, job: &str, state: &SinkState) -> Result<bool> {
        let files: FileSinkState = state.get()?;
        self.with_store(|store| {
            clear(store, |name| !is_marker(name))?;
            files.is_intact_in(TableDirectory::Store(store), job)
        })
    }

    fn check_destination(&self, table: &SinkTable, state: &SinkState) -> Result<()> {
        state.get::<FileSinkState>()?.check_edit(self.id(), &layout(&self.address, table)?)
    }

    fn prepare(
        &self,
        table: &SinkTable,
        write: SinkWrite,
        marker: &CommitMarker,
        state: &mut SinkState,
    ) -> Result<Prepared> {
        let layout = layout(&self.address, table)?;
        let mut files: FileSinkState = state.get()?;
        let staged = self.with_store(|store| stage(store, &layout, write, &marker.job, &mut files))?;
        state.set(files)?;
        Prepared::new(PREPARED_FILES, staged, Vec::new())
    }

    fn commit(&self, prepared: &Prepared, marker: &CommitMarker) -> Result<Vec<RefusedRow>> {
        let staged: StagedFiles = prepared.description(PREPARED_FILES)?;
        self.with_store(|store| publish(store, &staged, marker))?;
        Ok(Vec::new())
    }

    fn roll_back(&self, job: &str, _checkpoint: &Path) -> Result<()> {
        self.with_store(|store| {
            store.remove(TableDirectory::Store(store).files_of(job)?.iter().map(|name| key(name)))?;
            clear(store, |name| !is_marker(name))?;
            clear(store, is_marker)
        })
    }
}
