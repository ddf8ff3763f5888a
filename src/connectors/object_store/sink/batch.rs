//! A bounded write to one object, or to the objects under a prefix.

use std::fs::File;
use std::io;
use std::path::{Path, PathBuf};

use datafusion::arrow::array::RecordBatch;
use object_store::PutMode;
use tempfile::TempDir;

use super::{COMMITS, apply, recover};
use crate::Result;
use crate::connectors::file::sink::batch::{Durability, FileSink};
use crate::connectors::file::sink::changed_meanwhile;
use crate::connectors::file::sink::directory::{TableDirectory, key};
use crate::connectors::file::sink::journal::Journal;
use crate::connectors::file::sink::layout::FileLayout;
use crate::connectors::file::sink::ownership::not_own;
use crate::connectors::remote::{Address, Download, Store};
use crate::connectors::sink::{BatchSink, Replace, SinkTable, unique_name, write_failure};

/// The directory of the objects that are uploaded and not yet committed.
const STAGING: &str = "_weir-staging";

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
            io::ErrorKind::StaleNetworkFileHandle => io::Error::other(changed_meanwhile(store)),
            _ => error,
        })
    }
}

pub struct ObjectBatchSink {
    /// Writes the files into `directory`.
    local: Box<FileSink>,
    directory: TempDir,
    store: Store,
    layout: FileLayout,
    replace: Replace,
    single: Option<SingleObject>,
}

impl ObjectBatchSink {
    pub fn open(address: &Address, table: &SinkTable, replace: Replace) -> Result<Self> {
        let store = address.store()?;
        let layout = super::layout(address, table)?;
        let failed = |error| write_failure(address, error);
        let directory = TempDir::with_prefix("weir-").map_err(failed)?;
        let mut single = None;
        let mut local_replace = Replace::Nothing;
        if layout.is_directory {
            recover(&store).map_err(failed)?;
            let prefix = TableDirectory::Store(&store);
            let files = prefix.files_to_add_to().map_err(failed)?;
            layout.replaced_files(prefix, &files, &replace, &[]).map_err(failed)?;
            // A store has no empty directories, so a table with no rows needs a file with none.
            if replace != Replace::Nothing || files.is_empty() {
                local_replace = Replace::Under(String::new());
            }
        } else {
            single = Some(SingleObject::begin(&store, directory.path(), &replace).map_err(failed)?);
        }
        let path = single.as_ref().map_or(directory.path().join(""), |single| single.path.clone());
        let local = Box::new(FileSink::open(&key(&path), table, local_replace, Durability::Temporary)?);
        Ok(Self { local, directory, store, layout, replace, single })
    }
}

/// Commits the files in the local `directory` to the table in `store`.
fn publish(directory: &Path, store: &Store, layout: &FileLayout, replace: &Replace) -> io::Result<()> {
    let files = TableDirectory::Disk(directory).files()?;
    let mut journal = Journal::default();
    if *replace != Replace::Nothing {
        recover(store)?;
        let prefix = TableDirectory::Store(store);
        let written: Vec<_> = files.iter().filter_map(|file| file.name.parent()).collect();
        journal.removals = layout.replaced_files(prefix, &prefix.files()?, replace, &written)?;
    }
    let stem = unique_name();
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
    if let Err(error) = apply(store, &journal).and_then(|()| store.remove([stored])) {
        tracing::warn!(
            "the write to {store}/ is committed, but other programs see all of it only after weir next uses the table: {error}"
        );
    }
    Ok(())
}

impl BatchSink for ObjectBatchSink {
    fn write(&mut self, batch: &RecordBatch) -> Result<()> {
        // A key has less room than a local path.
        self.layout.check_partitions(batch)?;
        self.local.write(batch)
    }

    fn commit(self: Box<Self>) -> Result<()> {
        let Self { local, directory, store, layout, replace, single } = *self;
        local.commit()?;
        let published = match single {
            Some(single) => single.publish(&store),
            None => publish(directory.path(), &store, &layout, &replace),
        };
        published.map_err(|error| write_failure(&store, error))
    }
}
