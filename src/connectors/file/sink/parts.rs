//! The part files of a streaming job in a directory, and when one is rolled over.
//!
//! A part grows by being replaced with a longer copy, so that no reader meets half a row.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, Seek};
use std::path::Path;

use datafusion::arrow::array::RecordBatch;

use super::directory::TableDirectory;
use super::layout::FileLayout;
use super::staged::StagedFiles;
use super::state::{FileSinkState, GrowingFile};
use crate::connectors::file::listing::REPLACEABLE;
use crate::connectors::sink::SinkWrite;
use crate::disk::BackgroundSyncFile;
use crate::types::{self, HOUR};

/// A file is copied for a write only while it is smaller than this. A part is then finished.
pub const MAX_COPIED_BYTES: u64 = 1 << 20;

/// A part is also finished at this age, in microseconds.
const MAX_PART_AGE: i64 = HOUR;

pub fn by_partition(layout: &FileLayout, batches: &[RecordBatch]) -> io::Result<BTreeMap<String, Vec<RecordBatch>>> {
    let mut partitions = BTreeMap::<_, Vec<_>>::new();
    for batch in batches.iter().filter(|batch| batch.num_rows() > 0) {
        for (partition, rows) in layout.partition(batch).map_err(io::Error::other)? {
            partitions.entry(partition).or_default().push(rows);
        }
    }
    Ok(partitions)
}

/// Adds `batches` to `file`, after a header if it `is_new`, and returns its size.
pub fn append_rows(file: &mut File, layout: &FileLayout, batches: &[RecordBatch], is_new: bool) -> io::Result<u64> {
    let mut writer = layout.writer(BackgroundSyncFile::new(file.try_clone()?, true), is_new)?;
    for batch in batches {
        writer.write(batch)?;
    }
    writer.finish()?.stream_position()
}

/// Writes `path` with the rows of the `old` file and then `batches`, and returns its size.
fn write_part(path: &Path, old: Option<File>, layout: &FileLayout, mut batches: Vec<RecordBatch>) -> io::Result<u64> {
    let mut file = File::create(path)?;
    let is_new = old.is_none();
    match old {
        Some(old) if let Some(binary) = layout.format.binary() => {
            batches.splice(..0, binary.read_back(old, &layout.schema)?);
        }
        Some(mut old) => _ = io::copy(&mut old, &mut file)?,
        None => {}
    }
    let size = append_rows(&mut file, layout, &batches, is_new)?;
    file.sync_all()?;
    Ok(size)
}

impl FileSinkState {
    /// Stages the files of one write to `table`. They go into `staging`, under the local directory `root`.
    pub fn stage_parts(
        &mut self,
        table: TableDirectory,
        root: &Path,
        staging: &Path,
        layout: &FileLayout,
        job: &str,
        write: SinkWrite,
    ) -> io::Result<StagedFiles> {
        let mut staged = StagedFiles::default();
        let now = types::now();
        let extension = layout.format.written_extension();
        let stage_file = |staged: &mut StagedFiles, name: &Path, old, batches| {
            let path = staging.join(staged.renames.len().to_string());
            staged.renames.push((path.clone(), name.to_owned()));
            let size = write_part(&root.join(&path), old, layout, batches)?;
            staged.sizes.insert(path, size);
            io::Result::Ok(size)
        };

        if let Some(open) = write.open {
            staged.removals = std::mem::take(&mut self.open);
            for (partition, batches) in by_partition(layout, &open.inserted)? {
                let name = Path::new(&partition).join(format!("{job}-rest{REPLACEABLE}.{extension}"));
                stage_file(&mut staged, &name, None, batches)?;
                self.open.push(name);
            }
            staged.removals.retain(|name| !self.open.contains(name));
        }

        let too_old = self.growing.iter().filter(|(_, file)| now - file.since >= MAX_PART_AGE);
        for partition in too_old.map(|(partition, _)| partition.clone()).collect::<Vec<_>>() {
            self.finish_part(table, &partition, &mut staged);
        }

        // A longer binary file does not start with the shorter one, so a stream could not go on reading it.
        let unfinished = if layout.format.is_binary() { REPLACEABLE } else { "" };
        for (partition, batches) in by_partition(layout, &write.changes.inserted)? {
            let old = self.open_growing(table, &partition)?;
            if old.is_none() {
                self.finish_part(table, &partition, &mut staged);
                self.count += 1;
            }
            let new_file = || GrowingFile {
                name: Path::new(&partition).join(format!("{job}-{:08}{unfinished}.{extension}", self.count)),
                since: now,
            };
            let name = self.growing.entry(partition.clone()).or_insert_with(new_file).name.clone();
            let size = stage_file(&mut staged, &name, old, batches)?;
            self.growing_sizes.insert(partition.clone(), size);
            self.newest = Some(name);
            if size >= MAX_COPIED_BYTES {
                self.finish_part(table, &partition, &mut staged);
            }
        }
        Ok(staged)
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
