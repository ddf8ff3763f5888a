//! Writes a file, or a directory of files and partitions. The object-store sink shares most of this.
//!
//! | Write | Sink | It commits by |
//! |---|---|---|
//! | Bounded | [`batch::FileSink`] | renaming one file, or a [`journal`] of renames |
//! | A stream into a directory | [`LocalDirectory`] | renaming [`staged`] files, and then moving the [`marker`] on |
//! | A stream into one file | [`SingleFile`] | replacing the file or appending to it, and then the marker |
//!
//! In a directory, final rows go into [`parts`] that grow, and updating [`results`] into [`shards`] that are replaced.

mod append;
pub mod batch;
pub mod directory;
pub mod journal;
pub mod lake;
pub mod layout;
pub mod marker;
pub mod ownership;
mod partitioned_rows;
mod parts;
mod results;
mod row_check;
mod schema;
mod shard_files;
mod shards;
mod single_file;
pub mod staged;
pub mod stager;
pub mod state;
mod stream;
pub mod two_phase;

use std::fmt::Display;
use std::path::Path;

use self::batch::{Durability, FileSink};
use self::layout::FileLayout;
use self::single_file::SingleFile;
use self::stream::LocalDirectory;
use self::two_phase::FileStreamSink;
use crate::connectors::sink::{BatchSink, Replace, SinkId, SinkTable, TwoPhaseSink, not_writable};
use crate::disk::resolve_link;
use crate::{Error, Result};

pub fn batch_sink(location: &str, table: &SinkTable, replace: Replace) -> Result<Box<dyn BatchSink>> {
    check_writable(location, table)?;
    Ok(Box::new(FileSink::open(location, table, replace, Durability::Synced)?))
}

pub fn stream_sink(location: &str, table: &SinkTable) -> Result<Box<dyn TwoPhaseSink>> {
    check_writable(location, table)?;
    if FileLayout::on_disk(location, table)?.is_directory {
        return Ok(FileStreamSink::boxed(LocalDirectory::new(location.as_ref())));
    }
    Ok(FileStreamSink::boxed(SingleFile::new(location, &resolve_link(location.as_ref()))))
}

pub fn reopen(id: &SinkId) -> Option<Box<dyn TwoPhaseSink>> {
    if let Some(path) = id.path(LocalDirectory::ID_KIND) {
        return Some(FileStreamSink::boxed(LocalDirectory::new(path)));
    }
    let path = id.path(SingleFile::ID_KIND)?;
    Some(FileStreamSink::boxed(SingleFile::new(&path.to_string_lossy(), path)))
}

/// Fails unless files at `location` can hold the rows of `table`.
pub fn check_writable(location: &str, table: &SinkTable) -> Result<()> {
    if !table.key.is_empty() {
        return Err(Error::new("rows in files cannot be replaced by their PRIMARY KEY")
            .with_help("drop the key, or write to a database"));
    }
    if location.contains(['*', '?']) {
        return Err(not_writable(table));
    }
    Ok(())
}

/// Whether the file at `path` is as a statement or a streaming job left it.
pub fn has_written(path: &Path) -> bool {
    (path.exists() && ownership::may_replace(path)) || single_file::is_as_written(path) == Some(true)
}

pub fn changed_meanwhile(file: impl Display) -> Error {
    Error::in_data(format!("{file} changed while rows were being added to it"))
        .with_help("run the statement again; several writers need a directory")
}
