//! A streaming job's writes under a prefix of an object store.

use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};

use object_store::PutMode;
use tempfile::TempDir;

use super::{apply, layout};
use crate::connectors::file::sink::directory::{TableDirectory, key};
use crate::connectors::file::sink::journal::Journal;
use crate::connectors::file::sink::layout::FileLayout;
use crate::connectors::file::sink::marker::{self, StoredMarker, is_marker};
use crate::connectors::file::sink::staged::{JOB_DIRECTORY, StagedFiles};
use crate::connectors::file::sink::stager::Stager;
use crate::connectors::file::sink::state::FileSinkState;
use crate::connectors::file::sink::two_phase::FileDestination;
use crate::connectors::remote::{Address, Store};
use crate::connectors::sink::parallel::side_by_side;
use crate::connectors::sink::{CommitMarker, SinkId, SinkTable, SinkWrite, unique_name};
use crate::{Error, Result};

/// An upload is held in memory, so only files up to this size are sent side by side.
const MAX_SMALL_UPLOAD_BYTES: u64 = 4 << 20;

pub struct StorePrefix {
    address: Address,
}

impl StorePrefix {
    pub fn new(address: &Address) -> Self {
        Self { address: address.clone() }
    }

    fn store(&self) -> io::Result<Store> {
        self.address.store().map_err(io::Error::other)
    }
}

/// Uploads the `staged` files from the `local` directory.
fn upload(store: &Store, local: &Path, staged: &StagedFiles) -> io::Result<()> {
    let upload_file = |(path, _): (&PathBuf, &u64)| {
        let file = File::open(local.join(path))?;
        store.upload(&key(path), file, false, PutMode::Overwrite)
    };
    let (small, large): (Vec<_>, Vec<_>) = staged.sizes.iter().partition(|(_, size)| **size <= MAX_SMALL_UPLOAD_BYTES);
    side_by_side(small, upload_file)?;
    large.into_iter().try_for_each(upload_file)
}

/// Removes the files of the job directory whose names are `unwanted`.
fn clear(store: &Store, unwanted: fn(&str) -> bool) -> io::Result<()> {
    let table = TableDirectory::Store(store);
    let names = table.names_in(JOB_DIRECTORY.as_ref())?;
    table.remove(JOB_DIRECTORY.as_ref(), names.into_iter().filter(|name| unwanted(name)))
}

impl FileDestination for StorePrefix {
    fn id(&self) -> SinkId {
        SinkId::of_url(&self.address)
    }

    fn layout(&self, table: &SinkTable) -> Result<FileLayout> {
        layout(&self.address, table)
    }

    fn check_table(&self, table: &SinkTable) -> Result<()> {
        if !self.layout(table)?.is_directory {
            return Err(Error::new("an object cannot grow with a stream")
                .with_help("end the location with /, or run with --batch"));
        }
        Ok(())
    }

    fn find_marker(&self) -> io::Result<Option<StoredMarker>> {
        marker::find(TableDirectory::Store(&self.store()?), JOB_DIRECTORY.as_ref())
    }

    /// It also clears away what a killed run had staged.
    fn is_intact(&self, job: &str, state: &FileSinkState) -> io::Result<bool> {
        let store = self.store()?;
        clear(&store, |name| !is_marker(name))?;
        state.is_intact_in(TableDirectory::Store(&store), job)
    }

    /// Staged files have names that are never used again, so that a request which a killed run left on its way is
    /// harmless.
    fn stage(
        &self,
        layout: &FileLayout,
        write: SinkWrite,
        job: &str,
        state: &mut FileSinkState,
    ) -> io::Result<StagedFiles> {
        let store = self.store()?;
        let table = TableDirectory::Store(&store);
        state.begin_write(table, JOB_DIRECTORY.as_ref(), None, layout, job)?;
        let local = TempDir::with_prefix("weir-")?;
        let staging = Path::new(JOB_DIRECTORY).join(unique_name());
        fs::create_dir_all(local.path().join(&staging))?;
        let stager = Stager::new(table, local.path(), &staging, layout, job, &write);
        let staged = state.stage_files(&stager, write)?;
        upload(&store, local.path(), &staged)?;
        Ok(staged)
    }

    fn publish(&self, staged: &StagedFiles, marker: &CommitMarker) -> io::Result<()> {
        let store = self.store()?;
        let table = TableDirectory::Store(&store);
        let present = staged.check_turn(table, JOB_DIRECTORY.as_ref(), marker)?;
        apply(&store, &Journal::of_removals(staged.removals.clone()))?;
        // The renames of one journal run together.
        for renames in staged.rename_steps() {
            apply(&store, &Journal::of_renames(renames))?;
        }
        marker::write(table, JOB_DIRECTORY.as_ref(), present, &StoredMarker { marker: marker.clone(), size: None })
    }

    fn remove_files_of(&self, job: &str) -> io::Result<()> {
        let store = self.store()?;
        store.remove(TableDirectory::Store(&store).files_of(job)?.iter().map(|name| key(name)))?;
        clear(&store, |name| !is_marker(name))?;
        clear(&store, is_marker)
    }
}
