//! Writes to an object store. Files are made in a temporary directory, as they would be in place, and then uploaded.
//!
//! One object appears in one step. Several are uploaded under hidden names and committed by a journal, as in a
//! directory.

use std::fs::{self, File};
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use datafusion::arrow::array::RecordBatch;
use object_store::PutMode;
use tempfile::TempDir;

use super::commit::{Journal, new_stem, not_own};
use super::files::FileSink;
use super::parts::{Parts, Swap};
use super::split::Split;
use super::streamed::{Mark, Output};
use super::{Replace, Sink, write_failure};
use crate::Result;
use crate::catalog::Table;
use crate::remote::{Address, Download, Store};
use crate::source::{Location, is_left_out, is_own_part, list_present};

const COMMITS: &str = "_weir-commits";
const STAGING: &str = "_weir-staging";
const JOB: &str = "_weir-job";
const MARK: &str = "_weir-job/mark";

fn key(path: &Path) -> String {
    path.to_string_lossy().into_owned()
}

/// The keys of the files of a table.
fn visible(store: &Store) -> io::Result<Vec<PathBuf>> {
    let listed = store.list("")?;
    Ok(listed
        .iter()
        .map(|it| store.key_of(it))
        .filter(|key| !key.split('/').any(is_left_out))
        .map(PathBuf::from)
        .collect())
}

fn rename(store: &Store, renames: &[(PathBuf, PathBuf)]) -> io::Result<()> {
    store.rename(&renames.iter().map(|(from, to)| (key(from), key(to))).collect::<Vec<_>>())
}

fn carry_out(store: &Store, journal: &Journal) -> io::Result<()> {
    journal.check()?;
    rename(store, &journal.renames)?;
    store.remove(journal.removals.iter().map(|path| key(path)))
}

/// Finishes the commits under `address` that a crash cut short.
pub fn settle(address: &Address) -> Result<()> {
    let store = address.store()?;
    recover(&store).map_err(|error| write_failure(format_args!("the rest of the last commit to {address}"), error))
}

fn recover(store: &Store) -> io::Result<()> {
    // Whoever may not list them may not finish them either.
    for journal in store.list(COMMITS).unwrap_or_default() {
        if let Some((bytes, _)) = store.get(store.key_of(&journal))? {
            carry_out(store, &serde_json::from_slice(&bytes)?)?;
            store.remove([store.key_of(&journal)])?;
        }
    }
    Ok(())
}

pub fn remove_own_files(address: &Address) -> Result<()> {
    let store = address.store()?;
    let own = recover(&store).and_then(|()| visible(&store)).map(|all| all.into_iter().filter(|it| is_own_part(it)));
    own.and_then(|own| store.remove(own.map(|path| key(&path)))).map_err(|error| write_failure(address, error))
}

/// Copies an object to `file`, and says whether there was one.
fn fetch(store: &Store, key: &str, file: &mut impl Write) -> io::Result<bool> {
    store
        .find(key)?
        .map(|object| io::copy(&mut Download::start(object.into()), file))
        .transpose()
        .map(|it| it.is_some())
}

pub struct ObjectSink {
    local: Box<FileSink>,
    directory: TempDir,
    address: Address,
    store: Store,
    replace: Replace,
    /// For one object, the path of its file, whether it will be weir's own, and on what condition it is written.
    single: Option<(PathBuf, bool, PutMode)>,
}

impl ObjectSink {
    pub fn open(address: &Address, table: &Table, replace: Replace) -> Result<Self> {
        let (store, failed) = (address.store()?, |error| write_failure(address, error));
        let directory = TempDir::with_prefix("weir-").map_err(failed)?;
        let (mut path, mut single) = (directory.path().join(""), None);
        if !Split::new(table)?.is_directory {
            path.push(store.key.rsplit('/').next().unwrap_or_default());
            let is_own = store.may_replace("").map_err(failed)?;
            let mut mode = PutMode::Overwrite;
            match replace {
                Replace::Nothing => {
                    mode = store.unless_changed("").map_err(failed)?;
                    _ = File::create(&path).and_then(|mut file| fetch(&store, "", &mut file)).map_err(failed)?
                }
                _ if !is_own => return Err(not_own(address.to_string().as_ref())),
                _ => {}
            }
            single = Some((path.clone(), is_own, mode));
        }
        let mut local = table.clone();
        local.options.location = Location::Files(key(&path));
        // A store has no empty directories, so a table with no rows needs a file with none.
        let needs_file =
            single.is_none() && (replace != Replace::Nothing || visible(&store).map_err(failed)?.is_empty());
        let local = Box::new(FileSink::open(
            &key(&path),
            &local,
            if needs_file { Replace::Under(String::new()) } else { Replace::Nothing },
            false,
        )?);
        let sink = Self { local, directory, address: address.clone(), store, replace, single };
        replaced(
            &sink.address,
            &sink.store,
            if sink.single.is_some() { &Replace::Nothing } else { &sink.replace },
            &[],
        )
        .map_err(failed)?;
        Ok(sink)
    }
}

/// The objects that a commit of the `written` files removes. Any that is not weir's is an error.
fn replaced(address: &Address, store: &Store, replace: &Replace, written: &[PathBuf]) -> io::Result<Vec<PathBuf>> {
    let mut found =
        if *replace == Replace::Nothing { Vec::new() } else { recover(store).and_then(|()| visible(store))? };
    found.retain(|file| match replace {
        Replace::Under(directory) => file.starts_with(directory),
        _ => written.iter().filter_map(|it| it.parent()).any(|partition| file.starts_with(partition)),
    });
    match found.iter().find(|file| !is_own_part(file)) {
        Some(file) => Err(io::Error::other(not_own(&Path::new(&address.to_string()).join(file)))),
        None => Ok(found),
    }
}

impl Sink for ObjectSink {
    fn write(&mut self, batch: &RecordBatch) -> Result<()> {
        self.local.write(batch)
    }

    fn commit(self: Box<Self>) -> Result<()> {
        let Self { local, directory, address, store, replace, single } = *self;
        local.commit()?;
        let files = list_present(&key(directory.path()))?;
        let publish = || {
            if let Some((path, is_own, mode)) = single {
                return store.upload("", File::open(path)?, is_own, mode).map_err(|error| match error.kind() {
                    io::ErrorKind::StaleNetworkFileHandle => io::Error::other(super::changed_meanwhile(&address)),
                    _ => error,
                });
            }
            let written: Vec<_> =
                files.iter().filter_map(|it| it.path.strip_prefix(directory.path()).ok()).map(Path::to_owned).collect();
            let (stem, removals) = (new_stem(), replaced(&address, &store, &replace, &written)?);
            let staged = |(number, path)| (Path::new(STAGING).join(format!("{stem}-{number}")), path);
            let mut journal = Journal { renames: written.into_iter().enumerate().map(staged).collect(), removals };
            let is_one_step = journal.simplify();
            for (file, (staged, to)) in files.iter().zip(&journal.renames) {
                store.upload(
                    &key(if is_one_step { to } else { staged }),
                    File::open(&file.path)?,
                    false,
                    PutMode::Overwrite,
                )?;
            }
            if is_one_step {
                return store.remove(journal.removals.iter().map(|path| key(path)));
            }
            let stored = format!("{COMMITS}/{stem}.json");
            store.put(&stored, serde_json::to_vec(&journal)?, PutMode::Overwrite)?;
            carry_out(&store, &journal).and_then(|()| store.remove([stored]))
        };
        publish().map_err(|error| write_failure(&address, error))
    }
}

pub fn mark(store: &Store) -> io::Result<Option<Mark>> {
    Ok(store.get(MARK)?.map(|(bytes, _)| serde_json::from_slice(&bytes)).transpose()?)
}

fn files_of(store: &Store, job: &str) -> io::Result<Vec<String>> {
    let is_its = |path: &&PathBuf| path.file_name().is_some_and(|name| name.to_string_lossy().starts_with(job));
    Ok(visible(store)?.iter().filter(is_its).map(|path| key(path)).collect())
}

/// Staged files have names that are never used again, so that a request which a killed run left on its way is harmless.
pub fn stage(store: &Store, parts: &mut Parts, split: &Split, job: &str, output: Output) -> io::Result<Swap> {
    let (directory, own) = (TempDir::with_prefix("weir-")?, Path::new(JOB).join(new_stem()));
    fs::create_dir_all(directory.path().join(&own))?;
    let old = |name: &Path| {
        let mut file = tempfile::tempfile()?;
        fetch(store, &key(name), &mut file)?.then(|| io::Seek::rewind(&mut file).map(|()| file)).transpose()
    };
    let swap = parts.stage_parts(directory.path(), &own, (split, job), output, &old)?;
    for (staged, _) in swap.renames.iter().filter(|(from, _)| from.starts_with(&own)) {
        store.upload(&key(staged), File::open(directory.path().join(staged))?, false, PutMode::Overwrite)?;
    }
    Ok(swap)
}

pub fn apply(store: &Store, swap: &Swap, mark: &Mark) -> io::Result<()> {
    let (staged, finished): (Vec<_>, Vec<_>) =
        swap.renames.iter().cloned().partition(|(from, _)| from.starts_with(JOB));
    carry_out(store, &Journal { renames: Vec::new(), removals: swap.removals.clone() })?;
    [staged, finished]
        .into_iter()
        .try_for_each(|renames| carry_out(store, &Journal { renames, removals: Vec::new() }))?;
    store.put(MARK, serde_json::to_vec(mark)?, PutMode::Overwrite)
}

fn remove_staged(store: &Store) -> io::Result<()> {
    store.remove(store.list(JOB)?.iter().map(|it| store.key_of(it)).filter(|key| *key != MARK))
}

/// Also clears away what a killed run had staged.
pub fn is_intact(store: &Store, job: &str, parts: &Parts) -> io::Result<bool> {
    remove_staged(store)?;
    Ok(parts.is_empty() || !files_of(store, job)?.is_empty())
}

pub fn take_back(store: &Store, job: &str) -> io::Result<()> {
    store.remove(files_of(store, job)?)?;
    remove_staged(store)?;
    store.remove([MARK])
}
