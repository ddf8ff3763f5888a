//! Writes to an object store. Files are made in a temporary directory, as they would be in place, and then uploaded.
//!
//! One object appears in one step. Several are uploaded under hidden names and committed by a journal, as in a
//! directory. Until a journal is carried out, weir's readers go by what it says.

use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};

use datafusion::arrow::array::RecordBatch;
use object_store::PutMode;
use tempfile::TempDir;

use crate::Result;
use crate::catalog::Table;
use crate::connectors::Location;
use crate::connectors::file::sink::commit::{Journal, new_stem, not_own};
use crate::connectors::file::sink::files::FileSink;
use crate::connectors::file::sink::mark;
use crate::connectors::file::sink::mark::{StoredMark, is_mark};
use crate::connectors::file::sink::parts::Parts;
use crate::connectors::file::sink::place::{Place, key};
use crate::connectors::file::sink::split::Split;
use crate::connectors::file::sink::swap::{JOB_DIRECTORY, Swap};
use crate::connectors::remote::{Address, Download, Store};
use crate::connectors::sink::streamed::{CommitMarker, Output};
use crate::connectors::sink::{Replace, Sink, write_failure};
use crate::connectors::source::is_own_part;

/// The directory of the journals that are stored and not yet carried out.
pub const COMMITS: &str = "_weir-commits";
const STAGING: &str = "_weir-staging";

fn carry_out(store: &Store, journal: &Journal) -> io::Result<()> {
    journal.check()?;
    let journal = journal.within_limits(Place::Store(store));
    store.rename(&journal.renames.iter().map(|(from, to)| (key(from), key(to))).collect::<Vec<_>>())?;
    store.remove(journal.removals.iter().map(|path| key(path)))
}

/// Finishes the commits under `address` that a crash cut short, if it can. A reader need not be able to.
pub fn settle(address: &Address) -> Result<()> {
    if let Err(error) = recover(&address.store()?) {
        tracing::debug!("the commits to {address} are left as they are: {error}");
    }
    Ok(())
}

fn recover(store: &Store) -> io::Result<()> {
    for journal in store.list(COMMITS)? {
        if let Some((bytes, _)) = store.get(store.key_of(&journal))? {
            carry_out(store, &serde_json::from_slice(&bytes)?)?;
            store.remove([store.key_of(&journal)])?;
        }
    }
    Ok(())
}

pub fn remove_own_files(address: &Address) -> Result<()> {
    let store = address.store()?;
    let remove = || {
        recover(&store)?;
        let files = Place::Store(&store).files()?;
        store.remove(files.iter().filter(|file| is_own_part(&file.name)).map(|file| key(&file.name)))
    };
    remove().map_err(|error| write_failure(address, error))
}

/// A table that is one object.
struct SingleObject {
    /// The local file that is to replace it.
    path: PathBuf,
    is_own: bool,
    mode: PutMode,
}

impl SingleObject {
    /// Starts the file in `directory`, with the object's rows if they are to stay.
    fn begin(store: &Store, directory: &Path, replace: &Replace) -> io::Result<Self> {
        let path = directory.join(store.key.rsplit('/').next().unwrap_or_default());
        let is_own = store.may_replace("")?;
        if *replace != Replace::Nothing {
            if !is_own {
                return Err(io::Error::other(not_own(store.to_string().as_ref())));
            }
            return Ok(Self { path, is_own, mode: PutMode::Overwrite });
        }
        let mode = store.unless_changed("")?;
        let mut file = File::create(&path)?;
        if let Some(object) = store.find("")? {
            io::copy(&mut Download::start(object.into()), &mut file)?;
        }
        Ok(Self { path, is_own, mode })
    }

    fn publish(self, store: &Store) -> io::Result<()> {
        store.upload("", File::open(self.path)?, self.is_own, self.mode).map_err(|error| match error.kind() {
            io::ErrorKind::StaleNetworkFileHandle => {
                io::Error::other(crate::connectors::sink::changed_meanwhile(store))
            }
            _ => error,
        })
    }
}

pub struct ObjectSink {
    local: Box<FileSink>,
    directory: TempDir,
    store: Store,
    split: Split,
    replace: Replace,
    single: Option<SingleObject>,
}

impl ObjectSink {
    pub fn open(address: &Address, table: &Table, replace: Replace) -> Result<Self> {
        let store = address.store()?;
        let split = Split::new(table)?;
        let failed = |error| write_failure(address, error);
        let directory = TempDir::with_prefix("weir-").map_err(failed)?;
        let mut single = None;
        let mut local_replace = Replace::Nothing;
        if split.is_directory {
            recover(&store).map_err(failed)?;
            let place = Place::Store(&store);
            let files = place.files_to_add_to().map_err(failed)?;
            split.replaced(place, &files, &replace, &[]).map_err(failed)?;
            // A store has no empty directories, so a table with no rows needs a file with none.
            if replace != Replace::Nothing || files.is_empty() {
                local_replace = Replace::Under(String::new());
            }
        } else {
            single = Some(SingleObject::begin(&store, directory.path(), &replace).map_err(failed)?);
        }
        let path = key(&single.as_ref().map_or(directory.path().join(""), |it| it.path.clone()));
        let mut local = table.clone();
        local.options.location = Location::of_path(&path);
        let local = Box::new(FileSink::open(&path, &local, local_replace, false)?);
        Ok(Self { local, directory, store, split, replace, single })
    }
}

/// Commits the files in the local `directory` to the table in `store`.
fn publish(directory: &Path, store: &Store, split: &Split, replace: &Replace) -> io::Result<()> {
    let files = Place::Disk(directory).files()?;
    let mut journal = Journal::default();
    if *replace != Replace::Nothing {
        recover(store)?;
        let place = Place::Store(store);
        let written: Vec<_> = files.iter().filter_map(|file| file.name.parent()).collect();
        journal.removals = split.replaced(place, &place.files()?, replace, &written)?;
    }
    let stem = new_stem();
    for (number, file) in files.iter().enumerate() {
        journal.renames.push((Path::new(STAGING).join(format!("{stem}-{number}")), file.name.clone()));
    }
    let is_one_step = journal.simplify();
    let upload = || {
        files.iter().zip(&journal.renames).try_for_each(|(file, (staged, name))| {
            let target = if is_one_step { name } else { staged };
            store.upload(&key(target), File::open(&file.entry.path)?, false, PutMode::Overwrite)
        })
    };
    if is_one_step {
        upload()?;
        return store.remove(journal.removals.iter().map(|path| key(path)));
    }
    if let Err(error) = upload() {
        // They are hidden, so it does no harm if this fails too.
        let _ = store.remove(journal.renames.iter().map(|(staged, _)| key(staged)));
        return Err(error);
    }
    let stored = format!("{COMMITS}/{stem}.json");
    if let Err(error) = store.put(&stored, serde_json::to_vec(&journal)?, PutMode::Overwrite) {
        match store.find(&stored) {
            Ok(Some(_)) => {}
            Ok(None) => return Err(error),
            Err(_) => {
                return Err(io::Error::other(format!("it may be committed, so look before you try again: {error}")));
            }
        }
    }
    // The write has happened now. To call it a failure would have it repeated.
    if let Err(error) = carry_out(store, &journal).and_then(|()| store.remove([stored])) {
        tracing::warn!(
            "the write to {store}/ is committed, but other programs see all of it only after weir next uses the table: {error}"
        );
    }
    Ok(())
}

impl Sink for ObjectSink {
    fn write(&mut self, batch: &RecordBatch) -> Result<()> {
        // A key has less room than a local path.
        self.split.check_partitions(batch)?;
        self.local.write(batch)
    }

    fn commit(self: Box<Self>) -> Result<()> {
        let Self { local, directory, store, split, replace, single } = *self;
        local.commit()?;
        let published = match single {
            Some(single) => single.publish(&store),
            None => publish(directory.path(), &store, &split, &replace),
        };
        published.map_err(|error| write_failure(&store, error))
    }
}

pub fn mark(store: &Store) -> io::Result<Option<CommitMarker>> {
    Ok(mark::find(Place::Store(store), JOB_DIRECTORY.as_ref())?.map(|stored| stored.mark))
}

/// Staged files have names that are never used again, so that a request which a killed run left on its way is harmless.
pub fn stage(store: &Store, parts: &mut Parts, split: &Split, job: &str, output: Output) -> io::Result<Swap> {
    let place = Place::Store(store);
    parts.begin_write(place, JOB_DIRECTORY.as_ref(), None, split, job)?;
    let directory = TempDir::with_prefix("weir-")?;
    let own = Path::new(JOB_DIRECTORY).join(new_stem());
    fs::create_dir_all(directory.path().join(&own))?;
    let swap = parts.stage_parts(place, directory.path(), &own, split, job, output)?;
    for (staged, _) in swap.renames.iter().filter(|(from, _)| from.starts_with(&own)) {
        store.upload(&key(staged), File::open(directory.path().join(staged))?, false, PutMode::Overwrite)?;
    }
    Ok(swap)
}

pub fn apply(store: &Store, swap: &Swap, mark: &CommitMarker) -> io::Result<()> {
    let place = Place::Store(store);
    let present = swap.check_turn(place, JOB_DIRECTORY.as_ref(), mark)?;
    let (staged, finished): (Vec<_>, Vec<_>) =
        swap.renames.iter().cloned().partition(|(from, _)| from.starts_with(JOB_DIRECTORY));
    carry_out(store, &Journal { renames: Vec::new(), removals: swap.removals.clone() })?;
    for renames in [staged, finished] {
        carry_out(store, &Journal { renames, removals: Vec::new() })?;
    }
    mark::write(place, JOB_DIRECTORY.as_ref(), present, &StoredMark { mark: mark.clone(), size: None })
}

/// Removes the files of the job's own directory that are `unwanted`.
fn clear(store: &Store, unwanted: fn(&str) -> bool) -> io::Result<()> {
    let place = Place::Store(store);
    let names = place.names_in(JOB_DIRECTORY.as_ref())?;
    place.remove(JOB_DIRECTORY.as_ref(), names.into_iter().filter(|name| unwanted(name)))
}

/// Also clears away what a killed run had staged.
pub fn is_intact(store: &Store, job: &str, parts: &Parts) -> io::Result<bool> {
    clear(store, |name| !is_mark(name))?;
    parts.is_intact_in(Place::Store(store), job)
}

pub fn take_back(store: &Store, job: &str) -> io::Result<()> {
    store.remove(Place::Store(store).files_of(job)?.iter().map(|name| key(name)))?;
    clear(store, |name| !is_mark(name))?;
    clear(store, is_mark)
}
