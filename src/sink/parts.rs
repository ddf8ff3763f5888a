//! The files of a streaming job. A small file is replaced by a longer copy, so that no reader meets half a row.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{self, Seek};
use std::path::{Path, PathBuf};

use datafusion::arrow::array::RecordBatch;
use datafusion::parquet::arrow::arrow_reader::{ArrowReaderOptions, ParquetRecordBatchReaderBuilder};
use serde::{Deserialize, Serialize};

use super::commit::{Journal, not_own, own_files};
use super::encode::Encoder;
use super::split::Split;
use super::streamed::{Destination, Mark, Output};
use crate::Error;
use crate::disk::{
    Settling, append_at, lock_directory, make_directory, parent, replace_file, sync_directory, take_place,
    unless_absent,
};
use crate::format::Kind;
use crate::source::REPLACEABLE;
use crate::types::{self, HOUR};

/// A file of a directory grows until it has this size, or is an hour old.
const PART_BYTES: u64 = 1 << 20;

const MARK: &str = "mark";
const APPLYING: &str = "applying";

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
}

/// How staged files take their places.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Swap {
    pub(super) removals: Vec<PathBuf>,
    pub(super) renames: Vec<(PathBuf, PathBuf)>,
    /// For one large file, where the staged bytes replace the rest of it.
    append_at: Option<u64>,
}

/// The directory that `destination` is in or is, and from there the one for the mark and the staged files.
fn directories(destination: &Destination) -> (&Path, PathBuf) {
    match destination {
        Destination::File(path) => {
            (parent(path), format!("_weir-job-{}", path.file_name().unwrap_or_default().display()).into())
        }
        Destination::Directory(path) => (path, "_weir-job".into()),
        Destination::Sqlite { .. } | Destination::Server(_) => (Path::new(""), PathBuf::new()),
    }
}

pub fn mark(destination: &Destination) -> io::Result<Option<Mark>> {
    let (root, own) = directories(destination);
    Ok(unless_absent(fs::read(root.join(own).join(MARK)))?.map(|bytes| serde_json::from_slice(&bytes)).transpose()?)
}

/// A mark as it is stored, with the size of a table that is one file.
#[derive(Serialize, Deserialize)]
struct SizedMark {
    #[serde(flatten)]
    mark: Mark,
    size: Option<u64>,
}

/// Whether the file at `path` has the size that a job left it with. `None` if that is not known.
pub fn is_as_written(path: &Path) -> Option<bool> {
    let own = directories(&Destination::File(path.into())).1;
    let stored: SizedMark = serde_json::from_slice(&fs::read(parent(path).join(own).join(MARK)).ok()?).ok()?;
    Some(stored.size? == path.metadata().ok().filter(|it| it.len() > 0)?.len())
}

fn files_of(root: &Path, job: &str) -> io::Result<Vec<PathBuf>> {
    let is_its = |path: &Path| path.file_name().is_some_and(|name| name.to_string_lossy().starts_with(job));
    own_files(root, is_its).map_err(io::Error::other)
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
        _ => Journal { renames: Vec::new(), removals: files_of(root, job)? }.carry_out(root)?,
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
    let mut encoder = Encoder::new(Settling::new(file.try_clone()?, true), &split.options, &split.schema, is_new)?;
    batches.iter().try_for_each(|batch| encoder.write(batch))?;
    encoder.finish()?.stream_position()
}

/// Writes `path` with the rows of the `old` file and then `batches`, and gives its size.
fn write_part(path: &Path, old: Option<File>, split: &Split, mut batches: Vec<RecordBatch>) -> io::Result<u64> {
    let (mut file, is_parquet) = (File::create(path)?, split.options.format.kind == Kind::Parquet);
    let is_new = old.is_none();
    match old {
        Some(old) if is_parquet => {
            let options = ArrowReaderOptions::new().with_schema(split.schema.clone());
            let rows = ParquetRecordBatchReaderBuilder::try_new_with_options(old, options)?.build()?;
            batches.splice(..0, rows.collect::<Result<Vec<_>, _>>().map_err(io::Error::other)?);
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
        make_directory(&root.join(&own))?;
        for left in root.join(&own).read_dir()?.flatten().filter(|entry| entry.file_name() != MARK) {
            fs::remove_file(left.path())?;
        }
        let swap = match destination {
            Destination::File(path) => self.stage_file(path, &root.join(&own), split, output)?,
            _ => {
                self.stage_parts(root, &own, (split, job), output, &|name| unless_absent(File::open(root.join(name))))?
            }
        };
        sync_directory(&root.join(own)).map(|()| swap)
    }

    /// Stages files in `own` under `root`. `old` opens one that the table has.
    pub(super) fn stage_parts(
        &mut self,
        root: &Path,
        own: &Path,
        (split, job): (&Split, &str),
        output: Output,
        old: &dyn Fn(&Path) -> io::Result<Option<File>>,
    ) -> io::Result<Swap> {
        let (mut swap, now, extension) = (Swap::default(), types::now(), split.options.extension());
        let mut put = |name: &PathBuf, old, batches| {
            let staged = own.join(swap.renames.len().to_string());
            swap.renames.push((staged.clone(), name.clone()));
            write_part(&root.join(staged), old, split, batches)
        };
        if let Some(open) = output.open {
            swap.removals = std::mem::take(&mut self.open);
            for (partition, batches) in by_partition(split, &open.inserted)? {
                let name = Path::new(&partition).join(format!("{job}-rest{REPLACEABLE}.{extension}"));
                put(&name, None, batches)?;
                self.open.push(name);
            }
            swap.removals.retain(|name| !self.open.contains(name));
        }
        // A longer Parquet file does not start with the shorter one, so a stream could not go on in it.
        let unfinished = if split.options.format.kind == Kind::Parquet { REPLACEABLE } else { "" };
        for (partition, batches) in by_partition(split, &output.changes.inserted)? {
            let old = self.growing.get(&partition).map(|(name, _)| old(name)).transpose()?.flatten();
            if old.is_none() {
                self.count += 1;
                let name = Path::new(&partition).join(format!("{job}-{:08}{unfinished}.{extension}", self.count));
                self.growing.insert(partition.clone(), (name, now));
            }
            if let Some((name, since)) = self.growing.get_mut(&partition)
                && put(name, old, batches)? >= PART_BYTES
            {
                *since = 0;
            }
        }
        for (_, (name, _)) in self.growing.extract_if(.., |_, (_, since)| now - *since >= HOUR) {
            let finished = name.file_name().unwrap_or_default().to_string_lossy().replace(REPLACEABLE, "");
            swap.renames.extend((!unfinished.is_empty()).then(|| (name.clone(), name.with_file_name(finished))));
        }
        Ok(swap)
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
        Ok(Swap { append_at: (!is_small).then_some(settled), ..Swap::default() })
    }

    pub(super) fn is_empty(&self) -> bool {
        self.count == 0 && self.open.is_empty()
    }

    pub fn is_intact(&self, destination: &Destination, job: &str) -> io::Result<bool> {
        let (root, _) = directories(destination);
        Ok(match destination {
            Destination::File(path) => path.metadata().map_or(0, |it| it.len()) == self.sizes.1,
            // Old files may have been archived, which takes nothing from the job.
            _ => self.is_empty() || !files_of(root, job)?.is_empty(),
        })
    }
}

impl Swap {
    pub fn apply(&self, destination: &Destination, mark: &Mark) -> io::Result<()> {
        let (root, own) = directories(destination);
        make_directory(&root.join(&own))?;
        let (_lock, staged) = (lock_directory(root)?, root.join(&own).join("0"));
        match (destination, self.append_at) {
            (Destination::File(path), Some(at)) => append_at(path, at, &mut File::open(&staged)?)?,
            (Destination::File(path), None) => {
                unless_absent(take_place(&staged, path))?;
                sync_directory(root)?;
            }
            _ => {
                // Rows that have become final go from among the open ones first, so that none shows twice.
                Journal { renames: Vec::new(), removals: self.removals.clone() }.carry_out(root)?;
                Journal { renames: self.renames.clone(), removals: Vec::new() }.carry_out(root)?;
            }
        }
        let size = if let Destination::File(path) = destination { Some(path.metadata()?.len()) } else { None };
        replace_file(&root.join(&own).join(MARK), &serde_json::to_vec(&SizedMark { mark: mark.clone(), size })?)?;
        unless_absent(fs::remove_file(root.join(own).join(APPLYING))).map(drop)
    }
}
