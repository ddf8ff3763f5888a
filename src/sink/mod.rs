//! Output that is first staged, and then committed in one step. Sinks know nothing of operators.

mod commit;
mod encode;
mod files;
mod sqlite;

pub use commit::{remove_own_files, settle};
use datafusion::arrow::array::RecordBatch;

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

pub fn open(table: &Table, replace: Replace) -> Result<Box<dyn Sink>> {
    match &table.options.location {
        Location::Sqlite { path, table: name } => Ok(Box::new(sqlite::SqliteSink::open(path, name, table, &replace)?)),
        Location::Files(_) if !table.primary_key.is_empty() => {
            Err(Error::new("rows in files cannot be replaced by their PRIMARY KEY")
                .with_help("drop the key, or write to a sqlite:// location"))
        }
        Location::Files(path) if !path.contains(['*', '?']) => {
            Ok(Box::new(files::FileSink::open(path, table, replace)?))
        }
        _ => Err(Error::new(format!("`{}` cannot be written to", table.name))
            .with_help("write to a file, a directory or sqlite://")),
    }
}
