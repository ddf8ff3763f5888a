//! A bounded write to a file, or to a directory of files and partitions.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};

use datafusion::arrow::array::RecordBatch;

use super::append::copy_for_appending;
use super::directory::TableDirectory;
use super::journal::{Journal, Staging};
use super::layout::FileLayout;
use super::{changed_meanwhile, ownership};
use crate::connectors::sink::{BatchSink, Replace, SinkTable, unique_name, write_failure};
use crate::disk::{BackgroundSyncFile, lock_directory, none_if_missing, parent, resolve_link};
use crate::formats::FileWriter;
use crate::{Error, Result};

/// The rows of any more partitions than this are buffered, so that each does not cost an open file.
const MAX_OPEN_FILES: usize = 200;

/// Past one part in so many of the memory limit, the rows that are held are written, however few each file gets.
const HELD_SHARE: u64 = 8;
const MIN_HELD_BYTES: u64 = 8 << 20;
const MAX_HELD_BYTES: u64 = 96 << 20;

/// About how much memory a column of a buffered batch takes beside its values.
const ARRAY_OVERHEAD_BYTES: usize = 200;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Durability {
    /// The files are the table's own, and must outlast a power cut.
    Synced,
    /// The files are only copies to upload.
    Temporary,
}

struct StagedFile {
    path: PathBuf,
    partition: String,
}

pub struct FileSink {
    path: PathBuf,
    layout: FileLayout,
    replace: Replace,
    durability: Durability,
    /// The open files, by partition directory.
    writers: BTreeMap<String, Box<dyn FileWriter>>,
    /// The rows of partitions that have no open file, and about how much memory they take.
    buffered: BTreeMap<String, Vec<RecordBatch>>,
    buffered_bytes: usize,
    max_held_bytes: usize,
    staged: Vec<StagedFile>,
    staging: Option<Staging>,
    /// For one file that is added to, its size when it was copied.
    copied_bytes: Option<u64>,
    /// Whether the table's directory is new, and so is to be removed unless the write is committed.
    has_made_directory: bool,
}

impl FileSink {
    pub fn open(location: &str, table: &SinkTable, replace: Replace, durability: Durability) -> Result<Self> {
        let layout = FileLayout::on_disk(location, table)?;
        let mut sink = Self {
            path: resolve_link(location.as_ref()),
            has_made_directory: layout.is_directory && !Path::new(location).exists(),
            layout,
            replace,
            durability,
            writers: BTreeMap::new(),
            buffered: BTreeMap::new(),
            buffered_bytes: 0,
            max_held_bytes: (table.memory_limit / HELD_SHARE).clamp(MIN_HELD_BYTES, MAX_HELD_BYTES) as usize,
            staged: Vec::new(),
            staging: None,
            copied_bytes: None,
        };
        fs::create_dir_all(sink.root()).map_err(sink.failed())?;
        sink.staging = Some(Staging::new(sink.root()).map_err(sink.failed())?);
        if sink.layout.is_directory {
            // A write that cannot be committed fails before its query runs.
            sink.replaced_files()?;
        } else {
            sink.begin_single_file()?;
        }
        Ok(sink)
    }

    fn root(&self) -> &Path {
        if self.layout.is_directory { &self.path } else { parent(&self.path) }
    }

    fn size(&self) -> u64 {
        self.path.metadata().map_or(0, |metadata| metadata.len())
    }

    fn failed(&self) -> impl Fn(io::Error) -> Error + use<> {
        let path = self.path.clone();
        move |error| write_failure(path.display(), error)
    }

    /// The files of a directory that the commit would remove. It fails if the write does not go with what is there.
    fn replaced_files(&self) -> Result<Vec<PathBuf>> {
        let directory = TableDirectory::Disk(&self.path);
        let files = directory.files_to_add_to().map_err(self.failed())?;
        let written: Vec<&Path> = self.staged.iter().map(|file| file.partition.as_ref()).collect();
        self.layout.replaced_files(directory, &files, &self.replace, &written).map_err(self.failed())
    }

    fn stage_file(&mut self, partition: &str) -> io::Result<File> {
        let staging = self.staging.as_ref().ok_or(io::ErrorKind::NotFound)?;
        let path = staging.directory.path().join(self.staged.len().to_string());
        let file = File::create(&path)?;
        self.staged.push(StagedFile { path, partition: partition.to_owned() });
        Ok(file)
    }

    /// Starts the one file, with the rows that it has if they are to stay.
    fn begin_single_file(&mut self) -> Result<()> {
        let appends = self.replace == Replace::Nothing && self.size() > 0;
        if !appends && !ownership::may_replace(&self.path) {
            return Err(ownership::not_own(&self.path));
        }
        let mut file = self.stage_file("").map_err(self.failed())?;
        if appends {
            self.copied_bytes = Some(copy_for_appending(&self.path, &self.layout, &mut file)?);
        }
        let writer = self.writer(file, !appends).map_err(self.failed())?;
        self.writers.insert(String::new(), writer);
        Ok(())
    }

    fn writer(&self, file: File, is_new: bool) -> io::Result<Box<dyn FileWriter>> {
        self.layout.writer(BackgroundSyncFile::new(file, self.durability == Durability::Synced), is_new)
    }

    fn new_writer(&mut self, partition: &str) -> io::Result<Box<dyn FileWriter>> {
        let file = self.stage_file(partition)?;
        self.writer(file, true)
    }

    fn finish(&self, writer: Box<dyn FileWriter>) -> io::Result<()> {
        let file = writer.finish()?;
        if self.durability == Durability::Synced {
            file.sync_all()?;
        }
        Ok(())
    }

    fn write_to(&mut self, partition: &str, batch: &RecordBatch) -> io::Result<()> {
        if let Some(writer) = self.writers.get_mut(partition) {
            return writer.write(batch);
        }
        if self.writers.len() >= MAX_OPEN_FILES {
            self.buffered.entry(partition.to_owned()).or_default().push(batch.clone());
            self.buffered_bytes += ARRAY_OVERHEAD_BYTES * batch.num_columns();
            return Ok(());
        }
        let writer = self.new_writer(partition)?;
        self.writers.entry(partition.to_owned()).or_insert(writer).write(batch)
    }

    /// Writes the buffered rows, into a file for each partition.
    fn write_buffered(&mut self) -> io::Result<()> {
        self.buffered_bytes = 0;
        for (partition, batches) in std::mem::take(&mut self.buffered) {
            let mut writer = self.new_writer(&partition)?;
            for batch in &batches {
                writer.write(batch)?;
            }
            self.finish(writer)?;
        }
        Ok(())
    }

    fn limit_memory(&mut self) -> io::Result<()> {
        if self.buffered_bytes > self.max_held_bytes {
            self.write_buffered()?;
        }
        if self.writers.values().map(|writer| writer.buffered_bytes()).sum::<usize>() > self.max_held_bytes {
            for writer in self.writers.values_mut() {
                writer.flush()?;
            }
        }
        Ok(())
    }

    fn finish_files(&mut self) -> io::Result<()> {
        if self.staged.is_empty() && self.layout.partitions.is_empty() && self.replace != Replace::Nothing {
            // Other readers learn the columns of an empty table from this file.
            self.write_to("", &RecordBatch::new_empty(self.layout.schema.clone()))?;
        }
        self.write_buffered()?;
        for writer in std::mem::take(&mut self.writers).into_values() {
            self.finish(writer)?;
        }
        Ok(())
    }

    fn commit_directory(&mut self) -> Result<()> {
        let stem = unique_name();
        let extension = self.layout.format.written_extension();
        let mut journal = Journal::of_removals(self.replaced_files()?);
        for (number, file) in self.staged.iter().enumerate() {
            let staging = Path::new(parent(&file.path).file_name().unwrap_or_default());
            let name = Path::new(&file.partition).join(format!("{stem}-{number:05}.{extension}"));
            journal.renames.push((staging.join(number.to_string()), name));
        }
        let committed = journal.commit(&self.path).map_err(self.failed());
        if committed.is_err()
            && let Some(staging) = self.staging.take()
        {
            // The journal may be on disk, and then whoever recovers it needs the staged files.
            let _ = staging.directory.keep();
        }
        committed
    }

    fn commit_single_file(&self) -> Result<()> {
        let is_own = ownership::may_replace(&self.path);
        if self.copied_bytes.is_none() && !is_own {
            return Err(ownership::not_own(&self.path));
        }
        if self.replace == Replace::Nothing && self.size() != self.copied_bytes.unwrap_or(0) {
            return Err(changed_meanwhile(self.path.display()));
        }
        ownership::commit_file(&self.staged[0].path, &self.path, is_own).map_err(self.failed())
    }
}

impl BatchSink for FileSink {
    fn write(&mut self, batch: &RecordBatch) -> Result<()> {
        let failed = self.failed();
        for (partition, rows) in self.layout.partition(batch)? {
            self.write_to(&partition, &rows).map_err(&failed)?;
        }
        if !self.buffered.is_empty() {
            self.buffered_bytes += batch.get_array_memory_size();
        }
        self.limit_memory().map_err(failed)
    }

    fn commit(mut self: Box<Self>) -> Result<()> {
        let failed = self.failed();
        self.finish_files().map_err(&failed)?;
        let _lock = lock_directory(self.root()).map_err(&failed)?;
        Journal::recover(self.root()).map_err(&failed)?;
        if self.layout.is_directory {
            self.commit_directory()?;
        } else {
            self.commit_single_file()?;
        }
        self.has_made_directory = false;
        Ok(())
    }

    /// A single file is removed, since a stream starts its file itself.
    fn commit_empty(self: Box<Self>) -> Result<()> {
        if self.layout.is_directory {
            return self.commit();
        }
        let failed = |error| Error::io(format_args!("replace {}", self.path.display()), error);
        none_if_missing(fs::remove_file(&self.path)).map_err(failed)?;
        Ok(())
    }
}

impl Drop for FileSink {
    fn drop(&mut self) {
        self.staging = None;
        if self.has_made_directory {
            let _ = fs::remove_dir(&self.path);
        }
    }
}
