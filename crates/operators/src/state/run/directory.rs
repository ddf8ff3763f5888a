//! Where the files of a job's runs are.

use std::fs::File;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};

use weir_core::disk::make_directory;
use weir_core::{Error, Result};

use super::{Run, RunData, RunFile, RunReader};

const EXTENSION: &str = "run";

/// Names and makes the files of runs. The default makes temporary files, for a job that has no checkpoint.
#[derive(Debug, Default)]
pub struct RunDirectory {
    path: Option<PathBuf>,
    next_id: AtomicU64,
}

impl RunDirectory {
    /// The directory `path`, which is made when it is first needed. New runs are numbered from `next_id`.
    pub fn new(path: PathBuf, next_id: u64) -> Self {
        Self { path: Some(path), next_id: AtomicU64::new(next_id) }
    }

    /// A number that no run has had.
    pub fn next_id(&self) -> u64 {
        self.next_id.fetch_add(1, Ordering::Relaxed)
    }

    /// The name of the file of the run `id`.
    pub fn file_name(id: u64) -> String {
        format!("{id:08}.{EXTENSION}")
    }

    /// The id of the run whose file has this `name`.
    pub fn id_of(name: &str) -> Option<u64> {
        name.strip_suffix(EXTENSION)?.strip_suffix('.')?.parse().ok()
    }

    pub(super) fn create(&self, id: u64) -> Result<RunFile> {
        let path = self.path.as_ref().map(|directory| directory.join(Self::file_name(id)));
        let create = |path: &Path| {
            make_directory(weir_core::disk::parent(path))?;
            File::options().read(true).write(true).create_new(true).open(path)
        };
        let file = match &path {
            Some(path) => create(path).map_err(|error| Error::io(format_args!("write {}", path.display()), error))?,
            None => tempfile::tempfile().map_err(|error| {
                Error::io(format_args!("spill state to {}", std::env::temp_dir().display()), error)
                    .with_help("set TMPDIR to a directory that can be written, or raise --memory-limit")
            })?,
        };
        Ok(RunFile { file, path, is_pinned: AtomicBool::new(false) })
    }

    /// The run `id` of a checkpoint, which is pinned. Only its directory is read.
    pub fn open(&self, id: u64) -> Result<Arc<Run>> {
        let directory = self.path.as_ref().ok_or_else(|| Error::internal("a temporary run has no name"))?;
        let path = directory.join(Self::file_name(id));
        let failed = |error| Error::io(format_args!("read {}", path.display()), error);
        let file = File::open(&path).map_err(failed)?;
        let size = file.metadata().map_err(failed)?.len();
        let file = RunFile { file, path: Some(path), is_pinned: AtomicBool::new(true) };
        Ok(Arc::new(Run::open(id, RunData::File(file), size)?))
    }

    /// The run `id`, whose [bytes](Run::inline_bytes) a checkpoint had.
    pub fn inline(id: u64, bytes: Vec<u8>) -> Result<Arc<Run>> {
        let size = bytes.len() as u64;
        Ok(Arc::new(Run::open(id, RunData::Inline(bytes), size)?))
    }

    /// The run `id` of a checkpoint, which has this `size` and is not on this machine. Only its directory is read.
    pub fn remote(id: u64, size: u64, reader: Box<dyn RunReader>) -> Result<Arc<Run>> {
        Ok(Arc::new(Run::open(id, RunData::Remote(reader), size)?))
    }
}
