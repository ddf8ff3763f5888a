//! What a connector implements to be written to.
//!
//! - A [`SinkTable`] describes the table that is written: its columns, key and format.
//! - A [`BatchSink`] takes the result of one bounded statement, and commits all of it or none.
//! - A [`TwoPhaseSink`] takes the results of a streaming job, one write for each checkpoint.
//!
//! All of their methods may block. The engine calls those that write on threads that are meant for that.

mod change_buffer;
mod id;
pub mod logged_rows;
pub mod parallel;
mod result_view;
mod table;
mod two_phase;

use std::fmt::Display;

use datafusion::arrow::array::RecordBatch;

pub use self::change_buffer::ChangeBuffer;
pub use self::id::SinkId;
pub use self::result_view::{ALL_SLICES, ResultView, SliceSet};
pub use self::table::SinkTable;
pub use self::two_phase::{
    CommitMarker, Prepared, RefusedRow, RowCheck, SinkState, SinkWrite, TwoPhaseSink, UpdateMode,
};
use crate::{Error, Result};

/// The way out of an error after which a job cannot resume.
pub const START_OVER: &str = "run with --fresh to roll back what the job wrote and start over";

/// The rows that a bounded write replaces.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Replace {
    /// None: the write appends, or upserts by the table's key.
    Nothing,
    /// All rows under this partition directory, which is empty for the whole table.
    Under(String),
    /// The rows of the partitions that the write has rows for.
    Written,
}

/// One bounded write to a table.
///
/// Where the destination has transactions, readers see none of the rows before the commit, and dropping the sink
/// before then leaves the table as it was.
pub trait BatchSink: Send {
    /// Stages rows, which have the columns of [`SinkTable::schema`]. A row that the table cannot hold is an error.
    fn write(&mut self, batch: &RecordBatch) -> Result<()>;

    /// Makes the write visible and durable.
    fn commit(self: Box<Self>) -> Result<()>;

    /// Commits a write with no rows, so that a stream can fill the table afterwards.
    fn commit_empty(self: Box<Self>) -> Result<()> {
        self.commit()
    }
}

/// A name for a job, or for the files of one write. It sorts after the names that were made earlier.
pub fn unique_name() -> String {
    format!("weir-{:014x}{:08x}", crate::types::now(), fastrand::u32(..))
}

/// The error for a location that no sink writes to.
pub fn not_writable(table: &SinkTable) -> Error {
    Error::new(format!("`{}` cannot be written to", table.name))
        .with_help("write to a file, a directory, a database or a topic")
}

/// The error for a failed write to `destination`. If `error` only wraps one of weir's own, that is the one.
pub fn write_failure(destination: impl Display, error: std::io::Error) -> Error {
    error.downcast::<Error>().unwrap_or_else(|error| Error::io(format_args!("write {destination}"), error))
}

/// The error for a `destination` that was deleted, replaced or restored from a backup under its job.
pub fn lost_writes(destination: impl Display) -> Error {
    Error::in_data(format!("{destination} no longer holds what this job wrote"))
        .with_help(format!("put back what was lost; or {START_OVER}"))
}
