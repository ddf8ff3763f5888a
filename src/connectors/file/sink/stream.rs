//! A streaming job's writes to a local directory.

use std::fs;
use std::io;
use std::path::{Path, PathBuf};

use super::directory::TableDirectory;
use super::journal::Journal;
use super::layout::FileLayout;
use super::marker::{self, StoredMarker};
use super::staged::{JOB_DIRECTORY, PREPARED_FILES, StagedFiles, clear_staging};
use super::state::FileSinkState;
use crate::connectors::sink::{
    CommitMarker, Prepared, RefusedRow, RowCheck, SinkId, SinkState, SinkTable, SinkWrite, TwoPhaseSink, UpdateMode,
    write_failure,
};
use crate::disk::{lock_directory, make_directory, sync_directory};
use crate::{Error, Result};

pub struct DirectorySink {
    root: PathBuf,
}

impl DirectorySink {
    pub const ID_KIND: &str = "directory";

    pub fn new(root: &Path) -> Self {
        Self { root: root.to_owned() }
    }

    fn directory(&self) -> TableDirectory<'_> {
        TableDirectory::Disk(&self.root)
    }

    fn layout(&self, table: &SinkTable) -> Result<FileLayout> {
        FileLayout::on_disk(&self.root.to_string_lossy(), table)
    }

    fn failed(&self) -> impl Fn(io::Error) -> Error {
        move |error| write_failure(self.root.display(), error)
    }

    fn stage(
        &self,
        layout: &FileLayout,
        write: SinkWrite,
        job: &str,
        state: &mut FileSinkState,
    ) -> io::Result<StagedFiles> {
        let job_directory = Path::new(JOB_DIRECTORY);
        state.begin_write(self.directory(), job_directory, None, layout, job)?;
        clear_staging(&self.root, job_directory)?;
        let staged = state.stage_parts(self.directory(), &self.root, job_directory, layout, job, write)?;
        sync_directory(&self.root.join(job_directory))?;
        Ok(staged)
    }

    fn publish(&self, staged: &StagedFiles, marker: &CommitMarker) -> io::Result<()> {
        let job_directory = Path::new(JOB_DIRECTORY);
        let present = staged.check_turn(self.directory(), job_directory, marker)?;
        make_directory(&self.root.join(job_directory))?;
        let _lock = lock_directory(&self.root)?;
        // The old open rows go before the rows that have become final come, so that none shows twice.
        Journal::of_removals(staged.removals.clone()).apply(&self.root)?;
        Journal::of_renames(staged.renames.clone()).apply(&self.root)?;
        marker::write(self.directory(), job_directory, present, &StoredMarker { marker: marker.clone(), size: None })
    }

    fn remove_files_of(&self, job: &str) -> io::Result<()> {
        let _lock = lock_directory(&self.root)?;
        Journal::of_removals(self.directory().files_of(job)?).apply(&self.root)?;
        fs::remove_dir_all(self.root.join(JOB_DIRECTORY))?;
        sync_directory(&self.root)
    }
}

impl TwoPhaseSink for DirectorySink {
    fn id(&self) -> SinkId {
        SinkId::of_path(Self::ID_KIND, &self.root)
    }

    fn update_mode(&self) -> UpdateMode {
        UpdateMode::WholeResult
    }

    fn row_check(&self, table: &SinkTable) -> Result<Option<RowCheck>> {
        self.layout(table)?.into_row_check()
    }

    fn last_committed(&self, _checkpoint: &Path) -> Result<Option<CommitMarker>> {
        let stored = marker::find(self.directory(), JOB_DIRECTORY.as_ref()).map_err(self.failed())?;
        Ok(stored.map(|stored| stored.marker))
    }

    fn is_intact(&self, job: &str, state: &SinkState) -> Result<bool> {
        state.get::<FileSinkState>()?.is_intact_in(self.directory(), job).map_err(self.failed())
    }

    fn check_destination(&self, table: &SinkTable, state: &SinkState) -> Result<()> {
        state.get::<FileSinkState>()?.check_edit(self.root.display(), &self.layout(table)?)
    }

    fn prepare(
        &self,
        table: &SinkTable,
        write: SinkWrite,
        marker: &CommitMarker,
        state: &mut SinkState,
    ) -> Result<Prepared> {
        let mut files: FileSinkState = state.get()?;
        let staged = self.stage(&self.layout(table)?, write, &marker.job, &mut files).map_err(self.failed())?;
        state.set(files)?;
        Prepared::new(PREPARED_FILES, staged, Vec::new())
    }

    fn commit(&self, prepared: &Prepared, marker: &CommitMarker) -> Result<Vec<RefusedRow>> {
        self.publish(&prepared.description(PREPARED_FILES)?, marker).map_err(self.failed())?;
        Ok(Vec::new())
    }

    fn roll_back(&self, job: &str, _checkpoint: &Path) -> Result<()> {
        self.remove_files_of(job).map_err(self.failed())
    }
}
