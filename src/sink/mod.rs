//! Output that is first staged, and then committed in one step. Sinks know nothing of operators.

mod commit;
mod encode;
mod files;
mod parts;
mod split;
mod sqlite;
mod streamed;
mod upserts;

pub use commit::{new_stem, remove_own_files, settle};
use datafusion::arrow::array::RecordBatch;
pub use parts::Parts;
pub use streamed::{Destination, Mark, Output, Staged};

use crate::catalog::Table;
use crate::source::Location;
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
fn write_failure(place: impl std::fmt::Display, error: std::io::Error) -> Error {
    error.downcast::<Error>().unwrap_or_else(|error| Error::io(format_args!("write {place}"), error))
}

fn check_writable(table: &Table) -> Result<()> {
    match &table.options.location {
        Location::Files(_) if !table.primary_key.is_empty() => {
            Err(Error::new("rows in files cannot be replaced by their PRIMARY KEY")
                .with_help("drop the key, or write to a sqlite:// location"))
        }
        Location::Files(path) if !path.contains(['*', '?']) => Ok(()),
        Location::Sqlite { .. } => Ok(()),
        _ => Err(Error::new(format!("`{}` cannot be written to", table.name))
            .with_help("write to a file, a directory or sqlite://")),
    }
}

pub fn open(table: &Table, replace: Replace) -> Result<Box<dyn Sink>> {
    check_writable(table)?;
    Ok(match &table.options.location {
        Location::Sqlite { path, table: name } => Box::new(sqlite::SqliteSink::open(path, name, table, &replace)?),
        location => Box::new(files::FileSink::open(&location.to_string(), table, replace)?),
    })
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
