//! Writes to an object store. Files are made in a temporary directory, as the file sink makes them, and then uploaded.
//!
//! One object appears in one step. Several are uploaded under hidden names and committed by a journal, as in a
//! directory. Until a journal is applied, weir's readers go by what it says.

mod batch;
mod stream;

use std::io;

use self::batch::ObjectBatchSink;
use self::stream::StorePrefix;
use crate::Result;
use crate::connectors::file::sink::check_writable;
use crate::connectors::file::sink::directory::{TableDirectory, key, max_key_bytes_below};
use crate::connectors::file::sink::journal::Journal;
use crate::connectors::file::sink::layout::FileLayout;
use crate::connectors::file::sink::two_phase::FileStreamSink;
use crate::connectors::remote::{Address, Store};
use crate::connectors::sink::{BatchSink, Replace, SinkTable, TwoPhaseSink, write_failure};
use crate::formats::is_own_part;

/// The directory of the journals that are stored and not yet applied.
pub const COMMITS: &str = "_weir-commits";

pub fn batch_sink(address: &Address, table: &SinkTable, replace: Replace) -> Result<Box<dyn BatchSink>> {
    check_writable(&address.to_string(), table)?;
    Ok(Box::new(ObjectBatchSink::open(address, table, replace)?))
}

pub fn stream_sink(address: &Address, table: &SinkTable) -> Result<Box<dyn TwoPhaseSink>> {
    check_writable(&address.to_string(), table)?;
    Ok(FileStreamSink::boxed(StorePrefix::new(address)))
}

fn layout(address: &Address, table: &SinkTable) -> Result<FileLayout> {
    let url = address.to_string();
    // What follows `scheme://bucket/`.
    let prefix = url.splitn(4, '/').nth(3).unwrap_or_default();
    FileLayout::new(&url, url.ends_with('/'), max_key_bytes_below(prefix), table)
}

fn apply(store: &Store, journal: &Journal) -> io::Result<()> {
    journal.check()?;
    let journal = journal.within_limits(TableDirectory::Store(store));
    store.rename(&journal.renames.iter().map(|(from, to)| (key(from), key(to))).collect::<Vec<_>>())?;
    store.remove(journal.removals.iter().map(|path| key(path)))
}

/// Applies the journals that a crash has left in `store`.
fn recover(store: &Store) -> io::Result<()> {
    for journal in store.list(COMMITS)? {
        if let Some((bytes, _)) = store.get(store.key_of(&journal))? {
            apply(store, &serde_json::from_slice(&bytes)?)?;
            store.remove([store.key_of(&journal)])?;
        }
    }
    Ok(())
}

/// Finishes the commits under `address` that a crash cut short, if it can. A reader need not be allowed to.
pub fn try_to_recover(address: &Address) -> Result<()> {
    if let Err(error) = recover(&address.store()?) {
        tracing::debug!("the commits to {address} are left as they are: {error}");
    }
    Ok(())
}

/// Removes weir's files under `address`.
pub fn remove_own_files(address: &Address) -> Result<()> {
    let store = address.store()?;
    let remove = || {
        recover(&store)?;
        let files = TableDirectory::Store(&store).files()?;
        store.remove(files.iter().filter(|file| is_own_part(&file.name)).map(|file| key(&file.name)))
    };
    remove().map_err(|error| write_failure(address, error))
}
