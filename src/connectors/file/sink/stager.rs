//! Writing the files of one write under hidden names, on several threads and in bounded memory.

use std::fs::File;
use std::io::{self, Seek};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicUsize, Ordering};

use datafusion::arrow::array::RecordBatch;

use super::directory::TableDirectory;
use super::layout::FileLayout;
use crate::Result;
use crate::connectors::sink::parallel::on_all_cores;
use crate::connectors::sink::{ChangeBuffer, SinkWrite};
use crate::disk::BackgroundSyncFile;

/// About how much memory a thread needs for the rows that it is writing.
pub const THREAD_MEMORY_BYTES: usize = 8 << 20;

/// However low the memory limit is, this many threads may write.
const MIN_THREADS: usize = 2;

pub struct Stager<'a> {
    pub table: TableDirectory<'a>,
    pub layout: &'a FileLayout,
    pub job: &'a str,
    /// The local directory that stands for the table's.
    root: &'a Path,
    /// The directory of the staged files, from `root`.
    staging: &'a Path,
    /// An empty buffer that overflows to the same directory as the write's own.
    buffer: ChangeBuffer,
    file_count: AtomicUsize,
}

/// A file that is written, and not yet synced or uploaded.
pub struct StagedFile {
    /// Its path from the table's directory.
    pub path: PathBuf,
    pub size: u64,
}

/// Adds `rows` to `file`, after a header if it `is_new`, and returns its size.
pub fn append_rows(
    file: BackgroundSyncFile,
    layout: &FileLayout,
    rows: impl Iterator<Item = Result<RecordBatch>>,
    is_new: bool,
) -> io::Result<u64> {
    let mut writer = layout.writer(file, is_new)?;
    for batch in rows {
        writer.write(&batch.map_err(io::Error::other)?)?;
    }
    writer.finish()?.stream_position()
}

impl<'a> Stager<'a> {
    /// A stager for `write` to `table`. Its files go into `staging`, under the local directory `root`.
    pub fn new(
        table: TableDirectory<'a>,
        root: &'a Path,
        staging: &'a Path,
        layout: &'a FileLayout,
        job: &'a str,
        write: &SinkWrite,
    ) -> Self {
        let buffer = write.changes.another(write.changes.max_memory_bytes());
        Self { table, layout, job, root, staging, buffer, file_count: AtomicUsize::new(0) }
    }

    /// A buffer for the rows of one thread.
    pub fn new_buffer(&self) -> ChangeBuffer {
        self.buffer.another(THREAD_MEMORY_BYTES)
    }

    /// A buffer for the rows of a whole write.
    pub fn new_large_buffer(&self) -> ChangeBuffer {
        self.buffer.another(self.buffer.max_memory_bytes())
    }

    /// Runs `work` for each of `items`, on as many cores as the memory limit has room for.
    pub fn for_each<T: Send, R: Send>(
        &self,
        items: Vec<T>,
        work: impl Fn(T) -> io::Result<R> + Sync,
    ) -> io::Result<Vec<R>> {
        let max_threads = self.buffer.max_memory_bytes() / THREAD_MEMORY_BYTES;
        on_all_cores(max_threads.max(MIN_THREADS), items, work)
    }

    /// Stages a file with the rows of the `old` file, and then `rows`. Those have only the stored columns.
    pub fn write(&self, old: Option<File>, rows: impl Iterator<Item = Result<RecordBatch>>) -> io::Result<StagedFile> {
        let path = self.staging.join(self.file_count.fetch_add(1, Ordering::Relaxed).to_string());
        let mut file = File::create(self.root.join(&path))?;
        let is_new = old.is_none();
        let mut old_rows = Vec::new();
        match old {
            Some(old) if let Some(binary) = self.layout.format.binary() => {
                old_rows = binary.read_back(old, &self.layout.schema)?;
            }
            Some(mut old) => _ = io::copy(&mut old, &mut file)?,
            None => {}
        }
        let file = BackgroundSyncFile::new(file, matches!(self.table, TableDirectory::Disk(_)));
        let size = append_rows(file, self.layout, old_rows.into_iter().map(Ok).chain(rows), is_new)?;
        Ok(StagedFile { path, size })
    }
}
