//! Writes to a file, or to a directory of files and partitions.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{self, Read, Seek, Write};
use std::path::{Path, PathBuf};

use datafusion::arrow::array::RecordBatch;
use weir_decode::{ColumnLocale, Layout, Locale};

use super::columns::{self, conflict_with_file};
use super::commit::{self, Journal, Staging};
use super::place::Place;
use super::split::Split;
use crate::catalog::Table;
use crate::connectors::sink::{Replace, Sink, write_failure};
use crate::connectors::source::{Coding, Compression, FileEntry};
use crate::disk::{BackgroundSyncFile, lock_directory, parent, through_link};
use crate::formats::{Decoder, FileWriter};
use crate::{Error, Result};

/// The rows of any more partitions than this wait in memory, so that each does not cost a file.
const OPEN_FILES: usize = 200;

/// Past this, the rows that wait in memory are written, however few each file gets.
const HELD_BYTES: usize = 96 << 20;

pub struct FileSink {
    path: PathBuf,
    split: Split,
    replace: Replace,
    /// By partition directory.
    open: BTreeMap<String, Box<dyn FileWriter>>,
    /// By partition directory, and about how much memory they take.
    waiting: (BTreeMap<String, Vec<RecordBatch>>, usize),
    /// Each staged file, and its partition directory.
    staged: Vec<(PathBuf, String)>,
    staging: Option<Staging>,
    /// For one file that is added to, its size when it was copied.
    copied: Option<u64>,
    made_directory: bool,
    /// Whether the files are the table's own, and not copies to upload.
    is_lasting: bool,
}

impl FileSink {
    pub fn open(path: &str, table: &Table, replace: Replace, is_lasting: bool) -> Result<Self> {
        let split = Split::new(table)?;
        let is_directory = split.is_directory;
        let mut sink = Self {
            path: through_link(path.as_ref()),
            split,
            replace,
            open: BTreeMap::new(),
            waiting: Default::default(),
            staged: Vec::new(),
            staging: None,
            copied: None,
            is_lasting,
            made_directory: is_directory && !Path::new(path).exists(),
        };
        sink.staging =
            Some(fs::create_dir_all(sink.root()).and_then(|()| Staging::new(sink.root())).map_err(sink.failed())?);
        if is_directory {
            sink.replaced()?;
        } else {
            sink.begin_file(table)?;
        }
        Ok(sink)
    }

    fn root(&self) -> &Path {
        if self.split.is_directory { &self.path } else { parent(&self.path) }
    }

    fn failed(&self) -> impl Fn(io::Error) -> Error + use<> {
        let path = self.path.clone();
        move |error| write_failure(path.display(), error)
    }

    /// The files of a directory that the commit would remove. It fails if the write does not go with what is there.
    fn replaced(&self) -> Result<Vec<PathBuf>> {
        let place = Place::Disk(&self.path);
        let files = place.files_to_add_to().map_err(self.failed())?;
        let written: Vec<&Path> = self.staged.iter().map(|(_, partition)| partition.as_ref()).collect();
        self.split.replaced(place, &files, &self.replace, &written).map_err(self.failed())
    }

    fn stage(&mut self, partition: &str) -> io::Result<File> {
        let directory = self.staging.as_ref().map(|staging| staging.directory.path()).ok_or(io::ErrorKind::NotFound)?;
        let path = directory.join(self.staged.len().to_string());
        let file = File::create(&path)?;
        self.staged.push((path, partition.to_owned()));
        Ok(file)
    }

    /// Starts the one file, with the rows that it has if they are to stay.
    fn begin_file(&mut self, table: &Table) -> Result<()> {
        let failed = self.failed();
        let appends = self.replace == Replace::Nothing && self.path.metadata().is_ok_and(|it| it.len() > 0);
        if !appends && !commit::may_replace(&self.path) {
            return Err(commit::not_own(&self.path));
        }
        let mut file = self.stage("").map_err(&failed)?;
        if appends {
            let end = self.end_of_text().map_err(&failed)?;
            self.check_appendable(table, &end)?;
            self.copied =
                Some(File::open(&self.path).and_then(|mut old| io::copy(&mut old, &mut file)).map_err(&failed)?);
            if end.last().is_some_and(|&last| last != b'\n') {
                let line_end = self.split.options.format.compression.compress(b"\n".to_vec());
                line_end.and_then(|bytes| file.write_all(&bytes)).map_err(&failed)?;
            }
        }
        self.open.insert(String::new(), self.encoder(file, !appends).map_err(failed)?);
        Ok(())
    }

    fn check_appendable(&self, table: &Table, end: &[u8]) -> Result<()> {
        let (name, mut start) = (self.path.to_string_lossy(), Vec::new());
        let refusal = |cause: &str| {
            Err(Error::new(format!("rows cannot be added to {name}: {cause}"))
                .with_help("make the location a directory"))
        };
        if let Some(binary) = self.split.options.format.binary() {
            return refusal(&format!("a {} file cannot grow", binary.title()));
        }
        if self.split.options.format.is_document() {
            return Err(Error::new(format!("rows cannot be added to {name}")).with_help("write INSERT OVERWRITE"));
        }
        let text = File::open(&self.path).and_then(|file| Coding::default().open(file, &name));
        text.and_then(|text| text.take(1 << 20).read_to_end(&mut start)).map_err(self.failed())?;
        let columns: Vec<_> = (0..table.stored.len()).collect();
        let decoder = Decoder::new(&self.split.options.format, &table.stored, &columns, false, None);
        let usual = decoder.usual_layout();
        let has_commas = |layout: &Layout| layout.column_locales.contains(&ColumnLocale::Known(Locale::European));
        let (coding, mut stored) = (self.split.options.format.coding(), [0; 2]);
        File::open(&self.path).and_then(|mut file| file.read(&mut stored)).map_err(self.failed())?;
        let last_line = end.trim_ascii_end().rsplit(|&byte| byte == b'\n').next().unwrap_or_default();
        match decoder.layout_of(&start, &name)? {
            _ if !Coding::default().is_plain(&stored) => refusal("it is not UTF-8"),
            _ if !Coding { encoding: None, ..coding }.is_plain(&start) => refusal("it is not an object to a line"),
            _ if decoder.is_totals_line(last_line) && !crate::connectors::sink::has_written(&self.path) => {
                refusal("it ends in totals, which would then be taken for a row")
            }
            Some(layout) if layout.syntax != usual.syntax || has_commas(&layout) != has_commas(&usual) => {
                refusal("it has another `delimiter` or `decimal` than the table")
            }
            Some(layout) if (layout.width, &layout.cells) != (usual.width, &usual.cells) => {
                refusal("its header has other columns, or another order")
            }
            _ => {
                let entry = FileEntry::new(self.path.clone(), &self.path.metadata().map_err(self.failed())?);
                let conflict = conflict_with_file(&self.split, &entry, false);
                conflict.map_or(Ok(()), |cause| Err(self.failed()(columns::refusal(&name, &cause))))
            }
        }
    }

    /// The last lines of the one file.
    fn end_of_text(&self) -> io::Result<Vec<u8>> {
        const BYTES: u64 = 64 << 10;
        let (mut file, mut end) = (File::open(&self.path)?, Vec::new());
        if self.split.options.format.compression == Compression::None || self.split.options.format.is_binary() {
            file.seek(io::SeekFrom::Start(file.metadata()?.len().saturating_sub(BYTES)))?;
            return file.read_to_end(&mut end).map(|_| end);
        }
        let mut text = Coding::default().open(file, &self.path.to_string_lossy())?;
        while text.by_ref().take(BYTES).read_to_end(&mut end)? > 0 {
            end.drain(..end.len().saturating_sub(BYTES as usize));
        }
        Ok(end)
    }

    fn encoder(&self, file: File, is_new: bool) -> io::Result<Box<dyn FileWriter>> {
        self.split.writer(BackgroundSyncFile::new(file, self.is_lasting), is_new)
    }

    fn finish(&self, encoder: Box<dyn FileWriter>) -> io::Result<()> {
        encoder.finish().and_then(|file| if self.is_lasting { file.sync_all() } else { Ok(()) })
    }

    fn write_to(&mut self, partition: &str, batch: &RecordBatch) -> io::Result<()> {
        if !self.open.contains_key(partition) {
            if self.open.len() >= OPEN_FILES {
                self.waiting.0.entry(partition.to_owned()).or_default().push(batch.clone());
                self.waiting.1 += 200 * batch.num_columns();
                return Ok(());
            }
            let encoder = self.stage(partition).and_then(|file| self.encoder(file, true))?;
            self.open.insert(partition.to_owned(), encoder);
        }
        self.open.get_mut(partition).map_or(Ok(()), |encoder| encoder.write(batch))
    }

    fn write_waiting(&mut self) -> io::Result<()> {
        for (partition, batches) in std::mem::take(&mut self.waiting).0 {
            let mut encoder = self.stage(&partition).and_then(|file| self.encoder(file, true))?;
            batches.iter().try_for_each(|batch| encoder.write(batch))?;
            self.finish(encoder)?;
        }
        Ok(())
    }

    fn finish_files(&mut self) -> io::Result<()> {
        self.write_waiting()?;
        std::mem::take(&mut self.open).into_values().try_for_each(|encoder| self.finish(encoder))
    }

    fn commit_directory(&mut self) -> Result<()> {
        let stem = commit::new_stem();
        let extension = self.split.options.format.written_extension();
        let removals = self.replaced()?;
        let rename = |(number, (staged, partition)): (usize, &(PathBuf, String))| {
            let from = staged.iter().rev().take(2).collect::<Vec<_>>().into_iter().rev().collect();
            (from, Path::new(partition).join(format!("{stem}-{number:05}.{extension}")))
        };
        let journal = Journal { renames: self.staged.iter().enumerate().map(rename).collect(), removals };
        // The journal may be on disk, and then whoever finishes it needs the staged files.
        journal
            .commit(&self.path)
            .map_err(self.failed())
            .inspect_err(|_| drop(self.staging.take().map(|it| it.directory.keep())))
    }
}

impl Sink for FileSink {
    fn write(&mut self, batch: &RecordBatch) -> Result<()> {
        let failed = self.failed();
        for (partition, rows) in self.split.rows(batch)? {
            self.write_to(&partition, &rows).map_err(&failed)?;
        }
        self.waiting.1 += if self.waiting.0.is_empty() { 0 } else { batch.get_array_memory_size() };
        if self.waiting.1 > HELD_BYTES {
            self.write_waiting().map_err(&failed)?;
        }
        match self.open.values().map(|writer| writer.buffered_bytes()).sum::<usize>() > HELD_BYTES {
            true => self.open.values_mut().try_for_each(|writer| writer.flush()).map_err(failed),
            false => Ok(()),
        }
    }

    fn commit(mut self: Box<Self>) -> Result<()> {
        let failed = self.failed();
        if self.staged.is_empty() && self.split.partitions.is_empty() && self.replace != Replace::Nothing {
            // Other readers learn the columns of an empty table from this.
            self.write_to("", &RecordBatch::new_empty(self.split.schema.clone())).map_err(&failed)?;
        }
        self.finish_files().map_err(&failed)?;
        let _lock = lock_directory(self.root()).map_err(&failed)?;
        Journal::recover(self.root()).map_err(&failed)?;
        let is_own = !self.split.is_directory && commit::may_replace(&self.path);
        match self.copied {
            _ if self.split.is_directory => self.commit_directory()?,
            None if !is_own => return Err(commit::not_own(&self.path)),
            copied
                if self.replace == Replace::Nothing
                    && self.path.metadata().map_or(0, |it| it.len()) != copied.unwrap_or(0) =>
            {
                return Err(crate::connectors::sink::changed_meanwhile(self.path.display()));
            }
            _ => commit::commit_file(&self.staged[0].0, &self.path, is_own).map_err(failed)?,
        }
        self.made_directory = false;
        Ok(())
    }
}

impl Drop for FileSink {
    fn drop(&mut self) {
        self.staging = None;
        if self.made_directory {
            let _ = fs::remove_dir(&self.path);
        }
    }
}
