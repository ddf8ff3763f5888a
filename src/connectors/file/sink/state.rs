//! What a streaming job remembers of its files, and the checks of a table against that.

use std::collections::BTreeMap;
use std::fmt::Display;
use std::io;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use super::directory::TableDirectory;
use super::layout::FileLayout;
use super::marker;
use super::results::{ResultFiles, is_result_file};
use super::schema::{FileSchema, conflict_with_file, conflict_with_files, refusal};
use super::staged::lost;
use crate::connectors::sink::CommitMarker;
use crate::connectors::source::FileEntry;

/// The checkpoint stores this. Paths are from the table's directory.
#[derive(Debug, Default, Serialize, Deserialize)]
pub struct FileSinkState {
    /// How many files of final rows the job has begun.
    pub(super) count: u64,
    /// The file that still grows, by partition.
    pub(super) growing: BTreeMap<String, GrowingFile>,
    /// The files of open rows, which a later write replaces.
    pub(super) open: Vec<PathBuf>,
    /// Only for a table that is a directory.
    #[serde(default)]
    pub(super) results: ResultFiles,
    /// Only for a table that is one file.
    pub(super) sizes: FileSizes,
    /// How many bytes at the end of that file are of updating results. Its open rows come before them.
    #[serde(default)]
    pub(super) result_bytes: u64,
    /// The size of each file that still grows, by partition.
    #[serde(default)]
    pub(super) growing_sizes: BTreeMap<String, u64>,
    /// The file that got final rows last.
    #[serde(default)]
    pub(super) newest: Option<PathBuf>,
    /// How many of the job's files were [set aside](super::journal::Journal::within_limits).
    #[serde(default)]
    pub(super) set_aside: u64,
    /// The number of the last write that was prepared, which the table's marker must come to have.
    #[serde(default)]
    writes: Option<u64>,
    #[serde(default)]
    schema: Option<FileSchema>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(from = "(PathBuf, i64)", into = "(PathBuf, i64)")]
pub struct GrowingFile {
    pub name: PathBuf,
    /// When it was begun, in microseconds.
    pub since: i64,
}

#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
#[serde(from = "(u64, u64)", into = "(u64, u64)")]
pub struct FileSizes {
    /// The bytes of final rows, which come first.
    pub closed: u64,
    pub whole: u64,
}

impl From<(PathBuf, i64)> for GrowingFile {
    fn from((name, since): (PathBuf, i64)) -> Self {
        Self { name, since }
    }
}

impl From<GrowingFile> for (PathBuf, i64) {
    fn from(file: GrowingFile) -> Self {
        (file.name, file.since)
    }
}

impl From<(u64, u64)> for FileSizes {
    fn from((closed, whole): (u64, u64)) -> Self {
        Self { closed, whole }
    }
}

impl From<FileSizes> for (u64, u64) {
    fn from(sizes: FileSizes) -> Self {
        (sizes.closed, sizes.whole)
    }
}

impl FileSinkState {
    /// Whether this is the state that the write with this `marker` starts from.
    pub fn is_just_before(&self, marker: &CommitMarker) -> bool {
        self.writes.is_some_and(|writes| writes + 1 == marker.writes)
    }

    /// Whether `name` is a file of `job` whose rows are not final.
    fn is_replaceable(&self, name: &Path, job: &str) -> bool {
        is_result_file(name, job) || self.open.iter().any(|open| open == name)
    }

    /// Counts one more write. It fails, with nothing written, if the table is not as the last write left it, or if rows
    /// of this `layout` do not go with those that it has. `single_file` is the table, if that is one file.
    pub fn begin_write(
        &mut self,
        directory: TableDirectory,
        job_directory: &Path,
        single_file: Option<&Path>,
        layout: &FileLayout,
        job: &str,
    ) -> io::Result<()> {
        let table = single_file.map_or(directory.to_string(), |path| path.display().to_string());
        let found = marker::find(directory, job_directory)?.map(|stored| stored.marker);
        let writes = found.as_ref().map_or(0, |marker| marker.writes);
        let has_marker = found.is_none_or(|marker| marker.job == job) && self.writes.is_none_or(|own| own == writes);
        let has_files = match single_file {
            Some(path) => path.exists() || self.sizes.whole == 0,
            None => self.has_files_in(directory, job)?,
        };
        if !has_marker || !has_files {
            return Err(lost(table));
        }
        self.writes = Some(writes + 1);

        let schema = match self.written_schema() {
            Some(old) => old.followed_by(layout),
            None => FileSchema::of(layout),
        };
        if self.schema.as_ref() == Some(&schema) {
            return Ok(());
        }
        if let Some(cause) = self.conflict(directory, single_file, layout, job)? {
            return Err(refusal(table, &cause));
        }
        // No file gets rows of two schemas, so those that still grow are made too old for that.
        for file in self.growing.values_mut() {
            file.since = 0;
        }
        self.results.are_outdated = true;
        self.schema = Some(schema);
        Ok(())
    }

    /// Why rows of this `layout` cannot join those that the table has, if they cannot.
    fn conflict(
        &self,
        directory: TableDirectory,
        single_file: Option<&Path>,
        layout: &FileLayout,
        job: &str,
    ) -> io::Result<Option<String>> {
        if let Some(old) = self.written_schema() {
            return Ok(old.conflict(layout));
        }
        match single_file {
            Some(path) if self.has_final_rows() => {
                Ok(conflict_with_file(layout, &FileEntry::new(path.into(), &path.metadata()?), true))
            }
            Some(_) => Ok(None),
            None => {
                let files = directory.files_to_add_to()?;
                let staying: Vec<_> = files.iter().filter(|file| !self.is_replaceable(&file.name, job)).collect();
                Ok(conflict_with_files(layout, &staying))
            }
        }
    }

    fn has_final_rows(&self) -> bool {
        self.count > 0 || self.sizes.closed > 0
    }

    /// The schema of the job's final rows, if it has some. The first release stored none.
    fn written_schema(&self) -> Option<&FileSchema> {
        if self.has_final_rows() { self.schema.as_ref() } else { None }
    }

    /// Fails if `table` has been edited to a `layout` whose rows do not go with those that the job has written.
    pub fn check_edit(&self, table: impl Display, layout: &FileLayout) -> crate::Result<()> {
        match self.written_schema().and_then(|old| old.conflict(layout)) {
            Some(cause) => Err(crate::connectors::sink::write_failure(&table, refusal(&table, &cause))),
            None => Ok(()),
        }
    }

    /// Whether any of the files that `job` wrote is still in `directory`. Others may have been archived.
    fn has_files_in(&self, directory: TableDirectory, job: &str) -> io::Result<bool> {
        let open = self.open.iter().chain(&self.results.witness).find(|name| directory.can_hold(name));
        if self.files_written(directory) == 0 && open.is_none() {
            return Ok(true);
        }
        if let Some(name) = self.newest.as_ref().or(open)
            && directory.size(name)?.is_some()
        {
            return Ok(true);
        }
        Ok(!directory.files_of(job)?.is_empty())
    }

    /// Whether `job` may resume in `directory`: if any of its files is there. It warns of those that have gone.
    pub fn is_intact_in(&self, directory: TableDirectory, job: &str) -> io::Result<bool> {
        if !self.has_files_in(directory, job)? {
            return Ok(false);
        }
        let written = self.files_written(directory);
        let present = directory.files_of(job)?.iter().filter(|name| !self.is_replaceable(name, job)).count() as u64;
        if present < written {
            tracing::warn!(
                "{directory} lacks {} of the {written} files that the job wrote; unless they were archived, their rows are lost",
                written - present
            );
        }
        Ok(true)
    }

    /// How many files of final rows `directory` has got. That leaves out those whose names are too long for it.
    fn files_written(&self, directory: TableDirectory) -> u64 {
        let too_long = self.growing.values().filter(|file| !directory.can_hold(&file.name)).count() as u64;
        self.count.saturating_sub(self.set_aside + too_long)
    }
}
