//! The files of a streaming job's final and open rows in a directory, and when a part is rolled over.
//!
//! A part grows by being replaced with a longer copy, so that no reader meets half a row.

use std::fs::File;
use std::io;
use std::path::Path;

use super::directory::TableDirectory;
use super::partitioned_rows::PartitionedRows;
use super::results::RESULT_STEM;
use super::staged::StagedFiles;
use super::stager::Stager;
use super::state::{FileSinkState, GrowingFile};
use crate::connectors::file::listing::REPLACEABLE;
use crate::connectors::sink::{ChangeBuffer, SinkWrite};
use crate::types::{self, HOUR};

/// A file is copied for a write only while it is smaller than this. A part is then finished.
pub const MAX_COPIED_BYTES: u64 = 1 << 20;

/// The partitions of one write share this many bytes of copying. A part is finished if it has more than its share.
const COPIED_BYTES_PER_WRITE: u64 = 4 << 20;

/// A part is also finished at this age, in microseconds.
const MAX_PART_AGE: i64 = HOUR;

/// What follows the job's name in a file of open rows, where updating results have [`RESULT_STEM`].
const OPEN_ROWS_STEM: &str = "tail";

impl FileSinkState {
    /// Stages the files of one write to a directory.
    pub fn stage_files(&mut self, stager: &Stager, write: SinkWrite) -> io::Result<StagedFiles> {
        let mut staged = StagedFiles::default();
        self.results.find_files(stager, &self.open)?;
        self.results.stage(stager, &write.results, write.ends_run, &mut staged)?;
        if let Some(open) = write.open {
            let stem = if self.results.is_empty() { RESULT_STEM } else { OPEN_ROWS_STEM };
            self.stage_open_rows(stager, open, stem, &mut staged)?;
        }
        staged.replace_in_place();
        self.stage_final_rows(stager, write.changes, &mut staged)?;
        Ok(staged)
    }

    fn stage_open_rows(
        &mut self,
        stager: &Stager,
        open: ChangeBuffer,
        stem: &str,
        staged: &mut StagedFiles,
    ) -> io::Result<()> {
        staged.removals.append(&mut self.open);
        let name = format!("{}-{stem}{REPLACEABLE}.{}", stager.job, stager.layout.format.written_extension());
        let rows = PartitionedRows::of_inserts(stager, open).map_err(io::Error::other)?;
        let files = stager.for_each(rows.partitions(), |partition| stager.write(None, rows.rows(partition)))?;
        for (partition, file) in rows.partitions().into_iter().zip(files) {
            let path = Path::new(partition).join(&name);
            staged.add(file, path.clone());
            self.open.push(path);
        }
        Ok(())
    }

    fn stage_final_rows(&mut self, stager: &Stager, changes: ChangeBuffer, staged: &mut StagedFiles) -> io::Result<()> {
        let Stager { table, layout, job, .. } = *stager;
        let now = types::now();
        let too_old = self.growing.iter().filter(|(_, file)| now - file.since >= MAX_PART_AGE);
        for partition in too_old.map(|(partition, _)| partition.clone()).collect::<Vec<_>>() {
            self.finish_part(table, &partition, staged);
        }

        let rows = PartitionedRows::of_inserts(stager, changes).map_err(io::Error::other)?;
        let share = (COPIED_BYTES_PER_WRITE / rows.partitions().len().max(1) as u64).max(table.file_cost_bytes() / 2);
        let files = stager.for_each(rows.partitions(), |partition| {
            let is_worth_copying = |&size: &u64| size <= share || size <= rows.bytes(partition);
            let may_grow = self.growing_sizes.get(partition).is_none_or(is_worth_copying);
            let old = if may_grow { self.open_growing(table, partition)? } else { None };
            let is_new = old.is_none();
            Ok((stager.write(old, rows.rows(partition))?, is_new))
        })?;

        // A longer binary file does not start with the shorter one, so a stream could not go on reading it.
        let unfinished = if layout.format.is_binary() { REPLACEABLE } else { "" };
        let extension = layout.format.written_extension();
        for (partition, (file, is_new)) in rows.partitions().into_iter().zip(files) {
            if is_new {
                self.finish_part(table, partition, staged);
                self.count += 1;
            }
            let new_file = || GrowingFile {
                name: Path::new(partition).join(format!("{job}-{:08}{unfinished}.{extension}", self.count)),
                since: now,
            };
            let name = self.growing.entry(partition.to_owned()).or_insert_with(new_file).name.clone();
            let size = file.size;
            staged.add(file, name.clone());
            self.growing_sizes.insert(partition.to_owned(), size);
            self.newest = Some(name);
            if size >= MAX_COPIED_BYTES {
                self.finish_part(table, partition, staged);
            }
        }
        Ok(())
    }

    /// The file that still grows in `partition`, if there is one and it is as the job left it.
    fn open_growing(&self, table: TableDirectory, partition: &str) -> io::Result<Option<File>> {
        let Some(GrowingFile { name, .. }) = self.growing.get(partition) else { return Ok(None) };
        if let Some(file) = table.open(name)? {
            let size = file.metadata()?.len();
            if self.growing_sizes.get(partition).is_none_or(|&written| written == size) {
                return Ok(Some(file));
            }
        }
        tracing::warn!(
            "{} in {table} was removed or changed before the job had finished it; later rows go to a new file",
            name.display()
        );
        Ok(None)
    }

    /// Lets the file of `partition` grow no more, and gives it its final name.
    fn finish_part(&mut self, table: TableDirectory, partition: &str, staged: &mut StagedFiles) {
        let Some(GrowingFile { name, .. }) = self.growing.remove(partition) else { return };
        self.growing_sizes.remove(partition);
        if !table.can_hold(&name) {
            self.set_aside += 1;
        }
        let final_name =
            name.with_file_name(name.file_name().unwrap_or_default().to_string_lossy().replace(REPLACEABLE, ""));
        if final_name != name {
            if self.newest.as_ref() == Some(&name) {
                self.newest = Some(final_name.clone());
            }
            staged.renames.push((name, final_name));
        }
    }
}
