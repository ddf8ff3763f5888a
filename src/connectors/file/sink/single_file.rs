//! A streaming job's writes to one local file, which has its final rows, its open rows, and its updating results.
//!
//! A small file is replaced by a longer copy, so that no reader meets half a row. A large one is changed in place.

use std::fs::{self, File};
use std::io::{self, Read, Seek};
use std::ops::Range;
use std::path::{Path, PathBuf};

use datafusion::arrow::array::RecordBatch;

use super::directory::TableDirectory;
use super::layout::FileLayout;
use super::marker::{self, StoredMarker};
use super::ownership::not_own;
use super::parts::MAX_COPIED_BYTES;
use super::staged::{JOB_DIRECTORY, StagedFiles, clear_staging, lost};
use super::stager::append_rows;
use super::state::{FileSinkState, FileSizes};
use super::two_phase::FileDestination;
use crate::connectors::sink::{CommitMarker, SinkId, SinkTable, SinkWrite};
use crate::disk::{
    BackgroundSyncFile, append_at, lock_directory, make_directory, none_if_missing, parent, rename_keeping_permissions,
    sync_directory,
};
use crate::{Error, Result};

/// The name of the staged file.
const STAGED: &str = "0";

/// The name of an empty file that is there while a write is prepared or half committed.
const APPLYING: &str = "applying";

pub struct SingleFile {
    /// The location as it was written, whose extension says how the file is compressed.
    location: String,
    /// The file itself, if the location is a link.
    path: PathBuf,
    /// The directory of the marker and the staged file, from the one that has the file.
    job_directory: PathBuf,
}

fn job_directory(path: &Path) -> PathBuf {
    format!("{JOB_DIRECTORY}-{}", path.file_name().unwrap_or_default().display()).into()
}

/// Whether the file at `path` has the size that a job left it with. `None` if that is not known.
pub fn is_as_written(path: &Path) -> Option<bool> {
    let stored = marker::find(TableDirectory::Disk(parent(path)), &job_directory(path)).ok()??;
    let metadata = path.metadata().ok().filter(|metadata| metadata.len() > 0)?;
    Some(stored.size? == metadata.len())
}

/// Adds `rows` to `file`, after a header if it `is_new`, and returns its size.
fn append(
    file: &File,
    layout: &FileLayout,
    rows: impl Iterator<Item = Result<RecordBatch>>,
    is_new: bool,
) -> io::Result<u64> {
    let rows = rows.map(|batch| layout.stored_columns(&batch?));
    append_rows(BackgroundSyncFile::new(file.try_clone()?, true), layout, rows, is_new)
}

impl SingleFile {
    pub const ID_KIND: &str = "file";

    pub fn new(location: &str, path: &Path) -> Self {
        Self { location: location.to_owned(), path: path.to_owned(), job_directory: job_directory(path) }
    }

    fn root(&self) -> &Path {
        parent(&self.path)
    }

    fn directory(&self) -> TableDirectory<'_> {
        TableDirectory::Disk(self.root())
    }

    fn staging(&self) -> PathBuf {
        self.root().join(&self.job_directory)
    }

    fn size(&self) -> u64 {
        self.path.metadata().map_or(0, |metadata| metadata.len())
    }

    fn copy_range(&self, range: Range<u64>, to: &mut File) -> io::Result<()> {
        if range.is_empty() {
            return Ok(());
        }
        let mut file = File::open(&self.path)?;
        file.seek(io::SeekFrom::Start(range.start))?;
        io::copy(&mut file.take(range.end - range.start), to)?;
        Ok(())
    }
}

impl FileDestination for SingleFile {
    fn id(&self) -> SinkId {
        SinkId::of_path(Self::ID_KIND, &self.path)
    }

    fn layout(&self, table: &SinkTable) -> Result<FileLayout> {
        FileLayout::on_disk(&self.location, table)
    }

    fn check_table(&self, table: &SinkTable) -> Result<()> {
        if let Some(binary) = table.format.binary() {
            return Err(Error::new(format!("a {} file cannot grow with a stream", binary.title()))
                .with_help("make the location a directory, or run with --batch"));
        }
        Ok(())
    }

    fn find_marker(&self) -> io::Result<Option<StoredMarker>> {
        marker::find(self.directory(), &self.job_directory)
    }

    fn is_intact(&self, _job: &str, state: &FileSinkState) -> io::Result<bool> {
        Ok(self.size() == state.sizes.whole)
    }

    fn stage(
        &self,
        layout: &FileLayout,
        write: SinkWrite,
        job: &str,
        state: &mut FileSinkState,
    ) -> io::Result<StagedFiles> {
        state.begin_write(self.directory(), &self.job_directory, Some(&self.path), layout, job)?;
        clear_staging(self.root(), &self.job_directory)?;
        let old = state.sizes;
        if self.size() != old.whole {
            let error = Error::in_data(format!("{} holds rows that this job did not write", self.path.display()));
            return Err(io::Error::other(error.with_help("move it away, or write to a directory")));
        }
        File::create(self.staging().join(APPLYING))?;
        let mut file = File::create(self.staging().join(STAGED))?;
        let is_replaced = old.closed < MAX_COPIED_BYTES;
        // Where the staged bytes are to start in the table's file.
        let start = if is_replaced { 0 } else { old.closed };
        self.copy_range(start..old.closed, &mut file)?;

        let closed = start + append(&file, layout, write.changes.inserted(), old.closed == 0)?;
        match &write.open {
            Some(open) => _ = append(&file, layout, open.inserted(), false)?,
            None => self.copy_range(old.closed..old.whole.saturating_sub(state.result_bytes), &mut file)?,
        }
        let open_end = start + file.stream_position()?;
        let results = write.results.iter().flat_map(|view| view.batches());
        let whole = start + append(&file, layout, results, false)?;
        state.sizes = FileSizes { closed, whole };
        state.result_bytes = whole - open_end;
        file.sync_all()?;
        sync_directory(&self.staging())?;
        Ok(StagedFiles { append_at: (!is_replaced).then_some(start), file_size: Some(whole), ..StagedFiles::default() })
    }

    fn publish(&self, staged: &StagedFiles, marker: &CommitMarker) -> io::Result<()> {
        let present = staged.check_turn(self.directory(), &self.job_directory, marker)?;
        make_directory(&self.staging())?;
        let _lock = lock_directory(self.root())?;
        let staged_path = self.staging().join(STAGED);
        match (staged.append_at, none_if_missing(File::open(&staged_path))?) {
            (Some(start), Some(mut bytes)) if self.path.metadata().is_ok_and(|metadata| metadata.len() >= start) => {
                append_at(&self.path, start, &mut bytes)?;
            }
            (Some(_), _) => return Err(lost(self.path.display())),
            (None, _) => {
                // It is absent if a crash came after the rename.
                none_if_missing(rename_keeping_permissions(&staged_path, &self.path))?;
                sync_directory(self.root())?;
            }
        }
        let size = none_if_missing(self.path.metadata())?.map(|metadata| metadata.len());
        if size.is_none() || staged.file_size.is_some_and(|wanted| size != Some(wanted)) {
            return Err(lost(self.path.display()));
        }
        marker::write(self.directory(), &self.job_directory, present, &StoredMarker { marker: marker.clone(), size })?;
        self.directory().remove(&self.job_directory, [STAGED.to_owned(), APPLYING.to_owned()])
    }

    fn remove_files_of(&self, _job: &str) -> io::Result<()> {
        let _lock = lock_directory(self.root())?;
        // While a write is prepared or half committed, the size may be any.
        if is_as_written(&self.path) == Some(false) && !self.staging().join(APPLYING).exists() {
            return Err(io::Error::other(not_own(&self.path)));
        }
        none_if_missing(fs::remove_file(&self.path))?;
        fs::remove_dir_all(self.staging())?;
        sync_directory(self.root())
    }
}
