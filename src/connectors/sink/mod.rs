//! Output that is first staged, and then committed in one step. Sinks know nothing of operators.

pub mod server;
pub mod shape;
pub mod streamed;

pub use crate::connectors::file::sink::commit::{Journal, new_stem};
pub use crate::connectors::file::sink::parts::Parts;
pub use crate::connectors::file::sink::row_check::row_check;
pub use crate::connectors::object_store::sink::COMMITS;
use datafusion::arrow::array::RecordBatch;
pub use streamed::pending::RefusedRow;
pub use streamed::{CommitMarker, Destination, Output, Staged};

use crate::catalog::Table;
use crate::connectors::Payload;
use crate::connectors::object_store::{ObjectTable, address_of};
use crate::{Error, Result};

/// What a write replaces.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Replace {
    Nothing,
    /// All that is under this partition directory. It is empty for the whole table.
    Under(String),
    /// The partitions that get rows.
    Written,
}

/// One write to a table. Dropping it before the commit leaves the table as it was.
pub trait Sink: Send {
    /// Stages rows, which have the table's [written columns](Table::written_columns).
    fn write(&mut self, batch: &RecordBatch) -> Result<()>;

    fn commit(self: Box<Self>) -> Result<()>;
}

/// The error for a failed write to `place`, unless it only carries one of weir's own.
pub fn write_failure(place: impl std::fmt::Display, error: std::io::Error) -> Error {
    error.downcast::<Error>().unwrap_or_else(|error| Error::io(format_args!("write {place}"), error))
}

pub fn changed_meanwhile(place: impl std::fmt::Display) -> Error {
    Error::in_data(format!("{place} changed while rows were being added to it"))
        .with_help("run the statement again; several writers need a directory")
}

pub fn not_own_table(place: impl std::fmt::Display) -> Error {
    Error::new(format!("the rows of {place} would be replaced, and weir did not make that table"))
        .with_help("empty it yourself, or write INSERT INTO with a PRIMARY KEY")
}

pub fn has_others_rows(place: impl std::fmt::Display) -> Error {
    Error::in_data(format!("{place} holds rows that this job did not write, among its own"))
        .with_help("delete the job's rows yourself, then the table's row in _weir_jobs, and run with --fresh again")
}

pub fn check_writable(table: &Table) -> Result<()> {
    let (location, is_partitioned) = (&table.options.location, table.written_columns().len() > table.stored.len());
    let is_plain = !location.to_string().contains(['*', '?']);
    let is_file = location.is_local() || location.downcast::<ObjectTable>().is_some();
    let refusal = match location.capabilities().payload {
        _ if table.options.format.is_document()
            && (!location.has_files() || location.is_directory() || is_partitioned) =>
        {
            Error::new("a workbook or a page is one file").with_help("give the name of a file, and no partitions")
        }
        Payload::Rows | Payload::CsvRows => return Ok(()),
        Payload::Messages if is_partitioned => {
            Error::new("a topic has no partition columns").with_help("declare a PRIMARY KEY to say where records go")
        }
        Payload::Messages => return Ok(()),
        Payload::Bytes if location.file_set().is_some() && !table.primary_key.is_empty() => {
            Error::new("rows in files cannot be replaced by their PRIMARY KEY")
                .with_help("drop the key, or write to a database")
        }
        Payload::Bytes if is_file && is_plain => return Ok(()),
        Payload::Bytes => unwritable(table),
    };
    Err(refusal)
}

fn unwritable(table: &Table) -> Error {
    Error::new(format!("`{}` cannot be written to", table.name))
        .with_help("write to a file, a directory, a database or a topic")
}

pub fn open(table: &Table, replace: Replace) -> Result<Box<dyn Sink>> {
    use crate::connectors::{file, object_store, postgres, sqlite};
    check_writable(table)?;
    let location = &table.options.location;
    if let Some(sqlite::SqliteTable { path, table: name }) = location.downcast() {
        return Ok(Box::new(sqlite::sink::SqliteSink::open(path, name, table, &replace)?));
    }
    if let Some(database) = location.downcast::<postgres::client::Database>() {
        return Ok(Box::new(postgres::sink::PostgresSink::open(database, table, &replace)));
    }
    if let Some(ObjectTable { address }) = location.downcast() {
        return Ok(Box::new(object_store::sink::ObjectSink::open(address, table, replace)?));
    }
    #[cfg(feature = "kafka")]
    if let Some(crate::connectors::kafka::table::Topic { address }) = location.downcast() {
        return Ok(Box::new(crate::connectors::kafka::sink::KafkaSink::open(address, table)?));
    }
    if let Some(file::FileTable { path }) = location.downcast() {
        return Ok(Box::new(file::sink::files::FileSink::open(path, table, replace, true)?));
    }
    Err(unwritable(table))
}

/// Removes the rows that `replace` stands for, before a stream fills the table.
pub fn empty(table: &Table, replace: Replace) -> Result<()> {
    let sink = open(table, replace)?;
    match Destination::of(table)? {
        Destination::File(path) => crate::disk::unless_absent(std::fs::remove_file(&path))
            .map(drop)
            .map_err(|error| Error::io(format_args!("replace {}", path.display()), error)),
        _ => sink.commit(),
    }
}

/// Whether the file at `path` is as a statement or a streaming job left it.
pub fn has_written(path: &std::path::Path) -> bool {
    (path.exists() && crate::connectors::file::sink::commit::may_replace(path))
        || crate::connectors::file::sink::parts::is_as_written(path) == Some(true)
}

/// Removes weir's files from the `directory` of a managed table.
pub fn remove_table(directory: &std::path::Path) -> Result<()> {
    match address_of(directory)? {
        Some(address) => crate::connectors::object_store::sink::remove_own_files(&address),
        None => crate::connectors::file::sink::commit::remove_own_files(directory),
    }
}
