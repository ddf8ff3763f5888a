//! A streaming job's writes to a local directory.

use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};

use super::directory::TableDirectory;
use super::journal::Journal;
use super::layout::FileLayout;
use super::marker::{self, StoredMarker};
use super::staged::{JOB_DIRECTORY, StagedFiles, clear_staging};
use super::stager::Stager;
use super::state::FileSinkState;
use super::two_phase::FileDestination;
use crate::Result;
use crate::connectors::sink::parallel::side_by_side;
use crate::connectors::sink::{CommitMarker, SinkId, SinkTable, SinkWrite};
use crate::disk::{lock_directory, make_directory, sync_directory};

pub struct LocalDirectory {
    root: PathBuf,
}

impl LocalDirectory {
    pub const ID_KIND: &str = "directory";

    pub fn new(root: &Path) -> Self {
        Self { root: root.to_owned() }
    }

    fn directory(&self) -> TableDirectory<'_> {
        TableDirectory::Disk(&self.root)
    }
}

impl FileDestination for LocalDirectory {
    fn id(&self) -> SinkId {
        SinkId::of_path(Self::ID_KIND, &self.root)
    }

    fn layout(&self, table: &SinkTable) -> Result<FileLayout> {
        FileLayout::on_disk(&self.root.to_string_lossy(), table)
    }

    fn find_marker(&self) -> io::Result<Option<StoredMarker>> {
        marker::find(self.directory(), JOB_DIRECTORY.as_ref())
    }

    fn is_intact(&self, job: &str, state: &FileSinkState) -> io::Result<bool> {
        state.is_intact_in(self.directory(), job)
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
        let stager = Stager::new(self.directory(), &self.root, job_directory, layout, job, &write);
        let staged = state.stage_files(&stager, write)?;
        // Syncs that wait together share the file system's commits.
        let paths = staged.sizes.keys().map(|path| self.root.join(path)).collect();
        side_by_side(paths, |path: PathBuf| File::open(path)?.sync_all())?;
        sync_directory(&self.root.join(job_directory))?;
        Ok(staged)
    }

    fn publish(&self, staged: &StagedFiles, marker: &CommitMarker) -> io::Result<()> {
        let job_directory = Path::new(JOB_DIRECTORY);
        let present = staged.check_turn(self.directory(), job_directory, marker)?;
        make_directory(&self.root.join(job_directory))?;
        let _lock = lock_directory(&self.root)?;
        Journal { renames: staged.renames.clone(), removals: staged.removals.clone() }
            .apply_removals_first(&self.root)?;
        marker::write(self.directory(), job_directory, present, &StoredMarker { marker: marker.clone(), size: None })
    }

    fn remove_files_of(&self, job: &str) -> io::Result<()> {
        let _lock = lock_directory(&self.root)?;
        Journal::of_removals(self.directory().files_of(job)?).apply(&self.root)?;
        fs::remove_dir_all(self.root.join(JOB_DIRECTORY))?;
        sync_directory(&self.root)
    }
}
