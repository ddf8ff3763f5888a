//! The files of a streaming job. A small file is replaced by a longer copy, so that no reader meets half a row.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{self, Seek};
use std::path::{Path, PathBuf};

use datafusion::arrow::array::RecordBatch;
use serde::{Deserialize, Serialize};

use super::columns::{FileSchema, conflict_with_file, conflict_with_files, refusal};
use super::commit::{Journal, not_own};
use super::mark::{self, is_mark};
use super::place::Place;
use super::split::Split;
use super::swap::{APPLYING, Swap, directories, lost};
use crate::Error;
use crate::catalog::Table;
use crate::connectors::sink::streamed::{CommitMarker, Destination, Output};
use crate::connectors::source::{FileEntry, REPLACEABLE};
use crate::disk::{BackgroundSyncFile, lock_directory, make_directory, parent, sync_directory, unless_absent};
use crate::types::{self, HOUR};

/// A file of a directory grows until it has this size, or is an hour old.
const PART_BYTES: u64 = 1 << 20;

/// What a job remembers of its files. Paths are from the table's directory.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Parts {
    /// How many files of final rows it has begun.
    count: u64,
    /// For each partition, the file that still grows, and since when.
    growing: BTreeMap<String, (PathBuf, i64)>,
    /// The files of rows that are to be replaced.
    open: Vec<PathBuf>,
    /// Of a table that is one file, the size of its final rows, and its whole size.
    sizes: (u64, u64),
    /// The size of each file that still grows, by partition.
    #[serde(default)]
    growing_sizes: BTreeMap<String, u64>,
    /// The file that got final rows last.
    #[serde(default)]
    newest: Option<PathBuf>,
    /// How many of the files that it has begun were [set aside](Journal::within_limits).
    #[serde(default)]
    set_aside: u64,
    /// The number of the last write that it staged, which the table's mark must come to have.
    #[serde(default)]
    writes: Option<u64>,
    #[serde(default)]
    schema: Option<FileSchema>,
}

pub fn mark(destination: &Destination) -> io::Result<Option<CommitMarker>> {
    let (root, own) = directories(destination);
    Ok(mark::find(Place::Disk(root), &own)?.map(|stored| stored.mark))
}

/// Whether the file at `path` has the size that a job left it with. `None` if that is not known.
pub fn is_as_written(path: &Path) -> Option<bool> {
    let own = directories(&Destination::File(path.into())).1;
    let stored = mark::find(Place::Disk(parent(path)), &own).ok()??;
    Some(stored.size? == path.metadata().ok().filter(|it| it.len() > 0)?.len())
}

pub fn take_back(destination: &Destination, job: &str) -> io::Result<()> {
    let (root, own) = directories(destination);
    let _lock = lock_directory(root)?;
    match destination {
        // While a write is staged or half applied, the size may be any.
        Destination::File(path) if is_as_written(path) == Some(false) && !root.join(&own).join(APPLYING).exists() => {
            return Err(io::Error::other(not_own(path)));
        }
        Destination::File(path) => drop(unless_absent(fs::remove_file(path))?),
        _ => Journal { renames: Vec::new(), removals: Place::Disk(root).files_of(job)? }.carry_out(root)?,
    }
    fs::remove_dir_all(root.join(own))?;
    sync_directory(root)
}

fn by_partition(split: &Split, batches: &[RecordBatch]) -> io::Result<BTreeMap<String, Vec<RecordBatch>>> {
    let mut partitions = BTreeMap::<_, Vec<_>>::new();
    for batch in batches.iter().filter(|batch| batch.num_rows() > 0) {
        for (partition, rows) in split.rows(batch).map_err(io::Error::other)? {
            partitions.entry(partition).or_default().push(rows);
        }
    }
    Ok(partitions)
}

/// Adds `batches` to `file`, after a header if it `is_new`, and gives its size.
fn encode(file: &mut File, split: &Split, batches: &[RecordBatch], is_new: bool) -> io::Result<u64> {
    let mut encoder = split.writer(BackgroundSyncFile::new(file.try_clone()?, true), is_new)?;
    batches.iter().try_for_each(|batch| encoder.write(batch))?;
    encoder.finish()?.stream_position()
}

/// Writes `path` with the rows of the `old` file and then `batches`, and gives its size.
fn write_part(path: &Path, old: Option<File>, split: &Split, mut batches: Vec<RecordBatch>) -> io::Result<u64> {
    let mut file = File::create(path)?;
    let is_new = old.is_none();
    match old {
        Some(old) if let Some(binary) = split.options.format.binary() => {
            batches.splice(..0, binary.read_back(old, &split.schema)?);
        }
        Some(mut old) => drop(io::copy(&mut old, &mut file)?),
        None => {}
    }
    let size = encode(&mut file, split, &batches, is_new)?;
    file.sync_all().map(|()| size)
}

impl Parts {
    pub fn stage(&mut self, destination: &Destination, split: &Split, job: &str, output: Output) -> io::Result<Swap> {
        let (root, own) = directories(destination);
        let place = Place::Disk(root);
        let file = if let Destination::File(path) = destination { Some(path.as_path()) } else { None };
        self.begin_write(place, &own, file, split, job)?;
        make_directory(&root.join(&own))?;
        place.remove(&own, place.names_in(&own)?.into_iter().filter(|name| !is_mark(name)))?;
        let swap = match file {
            Some(path) => self.stage_file(path, &root.join(&own), split, output)?,
            None => self.stage_parts(place, root, &own, split, job, output)?,
        };
        sync_directory(&root.join(own)).map(|()| swap)
    }

    /// Counts one more write. It fails, with nothing written, if the table is not as the last write left it, or if the
    /// rows of `split` do not go with those that it has. `file` is the table, if that is one file.
    pub fn begin_write(
        &mut self,
        place: Place,
        own: &Path,
        file: Option<&Path>,
        split: &Split,
        job: &str,
    ) -> io::Result<()> {
        let table = file.map_or(place.to_string(), |path| path.display().to_string());
        let found = mark::find(place, own)?.map(|stored| stored.mark);
        let writes = found.as_ref().map_or(0, |mark| mark.writes);
        let is_marked = found.is_none_or(|mark| mark.job == job) && self.writes.is_none_or(|own| own == writes);
        let is_whole = match file {
            Some(path) => path.exists() || self.sizes.1 == 0,
            None => self.has_files_in(place, job)?,
        };
        if !is_marked || !is_whole {
            return Err(lost(table));
        }
        self.writes = Some(writes + 1);

        let schema = match &self.schema {
            Some(old) if self.has_final_rows() => old.followed_by(split),
            _ => FileSchema::of(split),
        };
        if self.schema.as_ref() == Some(&schema) {
            return Ok(());
        }
        let has_final_rows = self.has_final_rows();
        let conflict = match (&self.schema, file) {
            (Some(old), _) if has_final_rows => old.conflict(split),
            (_, Some(path)) if has_final_rows => {
                conflict_with_file(split, &FileEntry::new(path.into(), &path.metadata()?), true)
            }
            (_, Some(_)) => None,
            (_, None) => {
                let files = place.files_to_add_to()?;
                conflict_with_files(split, &files.iter().filter(|it| !self.open.contains(&it.name)).collect::<Vec<_>>())
            }
        };
        if let Some(cause) = conflict {
            return Err(refusal(table, &cause));
        }
        // No file gets rows of two schemas.
        self.growing.values_mut().for_each(|(_, since)| *since = 0);
        self.schema = Some(schema);
        Ok(())
    }

    fn has_final_rows(&self) -> bool {
        self.count > 0 || self.sizes.0 > 0
    }

    /// Fails if `table` has been edited so that its rows do not go with those that the job wrote to `destination`.
    pub fn check_edit(&self, destination: &Destination, table: &Table) -> crate::Result<()> {
        if let Some(old) = &self.schema
            && self.has_final_rows()
            && let Some(cause) = old.conflict(&Split::new(table)?)
        {
            return Err(destination.failed()(refusal(destination, &cause)));
        }
        Ok(())
    }

    /// Whether any of the files that `job` wrote is still at `place`. Others may have been archived.
    pub fn has_files_in(&self, place: Place, job: &str) -> io::Result<bool> {
        let open = self.open.iter().find(|name| place.can_hold(name));
        if self.count <= self.set_aside + self.unplaced(place) && open.is_none() {
            return Ok(true);
        }
        match self.newest.as_ref().or(open) {
            Some(name) if place.size(name)?.is_some() => Ok(true),
            _ => Ok(!place.files_of(job)?.is_empty()),
        }
    }

    /// The same when a job resumes, which is also when it tells of the files that have gone.
    pub fn is_intact_in(&self, place: Place, job: &str) -> io::Result<bool> {
        if !self.has_files_in(place, job)? {
            return Ok(false);
        }
        let written = self.count.saturating_sub(self.set_aside + self.unplaced(place));
        let present = place.files_of(job)?.iter().filter(|name| !self.open.contains(name)).count() as u64;
        if present < written {
            tracing::warn!(
                "{place} lacks {} of the {written} files that the job wrote; unless they were archived, their rows are lost",
                written - present
            );
        }
        Ok(true)
    }

    /// How many of the files that still grow have names that `place` cannot hold.
    fn unplaced(&self, place: Place) -> u64 {
        self.growing.values().filter(|(name, _)| !place.can_hold(name)).count() as u64
    }

    /// Stages files for the table at `place`, in `own` under the local directory `root`.
    pub fn stage_parts(
        &mut self,
        place: Place,
        root: &Path,
        own: &Path,
        split: &Split,
        job: &str,
        output: Output,
    ) -> io::Result<Swap> {
        let mut swap = Swap::default();
        let now = types::now();
        let extension = split.options.format.written_extension();
        let put = |swap: &mut Swap, name: &Path, old, batches| {
            let staged = own.join(swap.renames.len().to_string());
            swap.renames.push((staged.clone(), name.to_owned()));
            let size = write_part(&root.join(&staged), old, split, batches)?;
            swap.sizes.insert(staged, size);
            io::Result::Ok(size)
        };
        if let Some(open) = output.open {
            swap.removals = std::mem::take(&mut self.open);
            for (partition, batches) in by_partition(split, &open.inserted)? {
                let name = Path::new(&partition).join(format!("{job}-rest{REPLACEABLE}.{extension}"));
                put(&mut swap, &name, None, batches)?;
                self.open.push(name);
            }
            swap.removals.retain(|name| !self.open.contains(name));
        }
        let is_old = |since: i64| now - since >= HOUR;
        let old: Vec<_> = self.growing.iter().filter(|(_, it)| is_old(it.1)).map(|(it, _)| it.clone()).collect();
        for partition in old {
            self.finish(place, &partition, &mut swap);
        }
        // A longer binary file does not start with the shorter one, so a stream could not go on in it.
        let unfinished = if split.options.format.is_binary() { REPLACEABLE } else { "" };
        for (partition, batches) in by_partition(split, &output.changes.inserted)? {
            let old = self.open_growing(place, &partition)?;
            if old.is_none() {
                self.finish(place, &partition, &mut swap);
                self.count += 1;
            }
            let first_name = || Path::new(&partition).join(format!("{job}-{:08}{unfinished}.{extension}", self.count));
            let name = self.growing.entry(partition.clone()).or_insert_with(|| (first_name(), now)).0.clone();
            let size = put(&mut swap, &name, old, batches)?;
            self.growing_sizes.insert(partition.clone(), size);
            self.newest = Some(name);
            if size >= PART_BYTES {
                self.finish(place, &partition, &mut swap);
            }
        }
        Ok(swap)
    }

    /// The file that still grows in `partition`, if there is one and it is as the job left it.
    fn open_growing(&self, place: Place, partition: &str) -> io::Result<Option<File>> {
        let Some((name, _)) = self.growing.get(partition) else { return Ok(None) };
        let file = place.open(name)?;
        let size = file.as_ref().map(File::metadata).transpose()?.map(|metadata| metadata.len());
        if size.is_some_and(|size| self.growing_sizes.get(partition).is_none_or(|&own| own == size)) {
            return Ok(file);
        }
        tracing::warn!(
            "{} in {place} was removed or changed before the job had finished it; later rows go to a new file",
            name.display()
        );
        Ok(None)
    }

    /// Lets the file of `partition` grow no more, and gives it its final name.
    fn finish(&mut self, place: Place, partition: &str, swap: &mut Swap) {
        let Some((name, _)) = self.growing.remove(partition) else { return };
        self.growing_sizes.remove(partition);
        self.set_aside += u64::from(!place.can_hold(&name));
        let finished =
            name.with_file_name(name.file_name().unwrap_or_default().to_string_lossy().replace(REPLACEABLE, ""));
        if finished != name {
            if self.newest.as_ref() == Some(&name) {
                self.newest = Some(finished.clone());
            }
            swap.renames.push((name, finished));
        }
    }

    fn stage_file(&mut self, path: &Path, staging: &Path, split: &Split, output: Output) -> io::Result<Swap> {
        let (settled, whole) = self.sizes;
        if path.metadata().map_or(0, |it| it.len()) != whole {
            let error = Error::in_data(format!("{} holds rows that this job did not write", path.display()));
            return Err(io::Error::other(error.with_help("move it away, or write to a directory")));
        }
        File::create(staging.join(APPLYING))?;
        let (mut file, is_small) = (File::create(staging.join("0"))?, settled < PART_BYTES);
        let copy = |range: std::ops::Range<u64>, to: &mut File| {
            let Some(mut old) = (!range.is_empty()).then(|| File::open(path)).transpose()? else { return Ok(0) };
            old.seek(io::SeekFrom::Start(range.start))?;
            io::copy(&mut io::Read::take(old, range.end - range.start), to)
        };
        let before = if is_small { copy(0..settled, &mut file).map(|_| 0)? } else { settled };
        let rows = |batches: &[RecordBatch]| {
            by_partition(split, batches).map(|all| all.into_values().flatten().collect::<Vec<_>>())
        };
        self.sizes.0 = before + encode(&mut file, split, &rows(&output.changes.inserted)?, settled == 0)?;
        match output.open.map(|open| rows(&open.inserted)).transpose()? {
            Some(open) if open.is_empty() => {}
            Some(open) => drop(encode(&mut file, split, &open, false)?),
            None => drop(copy(settled..whole, &mut file)?),
        }
        self.sizes.1 = before + file.stream_position()?;
        file.sync_all()?;
        Ok(Swap { append_at: (!is_small).then_some(settled), file_size: Some(self.sizes.1), ..Swap::default() })
    }

    pub fn is_intact(&self, destination: &Destination, job: &str) -> io::Result<bool> {
        let (root, _) = directories(destination);
        Ok(match destination {
            Destination::File(path) => path.metadata().map_or(0, |it| it.len()) == self.sizes.1,
            _ => self.is_intact_in(Place::Disk(root), job)?,
        })
    }
}
