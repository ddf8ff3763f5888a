//! The streaming sink for SQL databases, which SQLite and PostgreSQL share.
//!
//! The rows of a write go through the checkpoint. The commit is one transaction, which changes the table and moves
//! its marker on. Beside the table, the database gets:
//!
//! - `_weir_jobs`, with a [`JobRecord`] for each table that a job writes;
//! - `_weir_open_TABLE`, the undo table, while the table has open rows. It holds how the rows that those have touched
//!   stood before, and the next write starts by restoring them.
//!
//! [`DatabaseSink`] is the protocol. A database supplies its SQL through [`DatabaseTable`], [`DatabaseConnection`] and
//! [`TableWriter`].

mod jobs;
mod shape;
mod sink;

use std::fmt::Display;

use datafusion::arrow::datatypes::DataType;

pub use self::jobs::{CommitRecord, JobRecord, RowDigest, Tally};
pub use self::shape::Shape;
pub use self::sink::DatabaseSink;
use super::sink::SinkId;
use super::sink::logged_rows::{LoggedRows, NumberedRows, Refusals};
use crate::{Error, Result};

pub const JOBS_TABLE: &str = "_weir_jobs";
pub const UNDO_TABLE_PREFIX: &str = "_weir_open_";

/// One table of a database. Its `Display` is for messages.
pub trait DatabaseTable: Display + Send + Sync {
    type Connection: DatabaseConnection;

    fn id(&self) -> SinkId;

    /// The type of a column that weir creates for values of `data_type`.
    fn column_type(data_type: &DataType) -> String;

    /// Whether the database exists. If it does not, connecting creates it, so only a commit may connect.
    fn exists(&self) -> bool;

    /// Runs `work` on a connection that is in no transaction. If `work` fails, its transaction is rolled back.
    ///
    /// While a server is away, `work` is run again from its start, for as long as its `task` allows.
    fn with_connection<T>(
        &self,
        task: Task,
        work: impl Fn(&Self::Connection) -> Result<T, <Self::Connection as DatabaseConnection>::Failure>,
    ) -> Result<T>;
}

/// What a connection is for, which decides how long to wait for a server that is away.
#[derive(Clone, Copy)]
pub enum Task {
    /// Reading the marker, which is a run's first contact with the server.
    Recover,
    /// A check or a roll-back, before the job runs.
    Check,
    /// A write of a running job.
    Write,
}

/// A connection for writing one table.
pub trait DatabaseConnection {
    type Failure: From<Error>;
    type Writer<'a>: TableWriter<Failure = Self::Failure>
    where
        Self: 'a;

    /// The names in SQL of the table, of `_weir_jobs` and of the undo table.
    fn names(&self) -> &TableNames;

    /// Begins a transaction, after any other that weir has for the table has ended.
    fn begin(&self) -> Result<(), Self::Failure>;

    fn commit(&self) -> Result<(), Self::Failure>;

    /// Rolls the transaction back, unless a failure has done that already.
    fn roll_back(&self) -> Result<(), Self::Failure>;

    /// Runs a statement, with `texts` for `$1`, `$2` and so on.
    fn execute(&self, sql: &str, texts: &[&str]) -> Result<(), Self::Failure>;

    /// Runs a query that gives one boolean.
    fn query_flag(&self, sql: &str) -> Result<bool, Self::Failure>;

    fn has_table(&self, which: Which) -> Result<bool, Self::Failure>;

    /// Runs a query for `mark`, `own_rows` and `had_rows`, with `target` for `$1`.
    fn query_job(&self, sql: &str, target: &str) -> Result<Option<(String, i64, bool)>, Self::Failure>;

    fn create_jobs_table(&self) -> Result<(), Self::Failure>;

    /// Whether the table still has rows of a `job` that has added some. Others may delete or change a few of them.
    fn has_rows_of(&self, job: &JobRecord) -> Result<bool, Self::Failure>;

    /// Deletes every row of the table, and fails unless `check` approves of exactly those rows.
    fn delete_all(&self, job: &JobRecord, check: impl Fn(TableChecksum) -> Result<()>) -> Result<(), Self::Failure>;

    /// Creates the table if it is absent, or adds the columns of `shape` that it lacks.
    fn writer<'a>(&'a self, shape: &'a Shape) -> Result<Self::Writer<'a>, Self::Failure>;

    /// Checks the constraints that would otherwise wait for the commit, where the database can do that.
    fn check_deferred_constraints(&self) -> Result<(), Self::Failure>;

    /// Whether leaving out some rows may mend `failure`.
    fn may_be_of_a_row(failure: &Self::Failure) -> bool;

    /// Finds some of the `rows` that are to blame for `failure`. The caller then rolls back, and tries again without
    /// them. It may find none, as when another writer has added the same key meanwhile.
    fn find_refusals(
        &self,
        failure: &Self::Failure,
        shape: &Shape,
        rows: &LoggedRows,
    ) -> Result<Refusals, Self::Failure>;
}

/// Changes the rows of a table, in the open transaction of its [`DatabaseConnection`].
pub trait TableWriter {
    type Failure;

    /// Fails if the declared key could match several rows.
    fn check_key(&self) -> Result<(), Self::Failure>;

    /// Fails if the role may not write to the table.
    fn check_privileges(&self) -> Result<(), Self::Failure>;

    /// Applies deletes, which have the key's columns, and then upserts, which have the given columns.
    fn change(&mut self, rows: &[NumberedRows]) -> Result<Tally, Self::Failure>;

    /// Creates the undo table for the `open` rows, which are written next.
    fn save_undo(&self, open: &[NumberedRows]) -> Result<(), Self::Failure>;

    /// Applies the undo table and drops it, if there is one. Returns how many rows that adds to the table.
    fn undo(&self) -> Result<i64, Self::Failure>;

    /// The columns that the [`Tally::sum`] is over.
    fn summed_columns(&self) -> Vec<String>;

    /// Brings up to date what only this database keeps in `progress`, after `rows` were written and `undone` rows
    /// were added by [`Self::undo`]. It ends the checksum if that can no longer be compared.
    fn update_progress(&self, progress: &mut CommitRecord, rows: &LoggedRows, undone: i64)
    -> Result<(), Self::Failure>;
}

/// A table that the protocol asks about.
#[derive(Clone, Copy)]
pub enum Which {
    Target,
    Jobs,
}

#[derive(Clone)]
pub struct TableNames {
    /// The table's name as it was declared, which is its key in `_weir_jobs`.
    pub declared: String,
    /// Quoted, as are the next two.
    pub target: String,
    pub jobs: String,
    pub undo: String,
}

/// The rows that a table has.
pub struct TableChecksum {
    pub rows: i64,
    /// Their checksum, if the job has one that they can be held against.
    pub sum: Option<i64>,
}

pub fn not_own_table(table: impl Display) -> Error {
    Error::new(format!("the rows of {table} would be replaced, and weir did not make that table"))
        .with_help("empty it yourself, or write INSERT INTO with a PRIMARY KEY")
}

pub fn lacks_column(table: impl Display, column: &str) -> Error {
    Error::new(format!("{table} has no column `{column}`, and weir adds columns only to tables that it made"))
        .with_help("add the column to the table, or take it out of the declaration")
}

pub fn lacks_key(table: impl Display) -> Error {
    Error::new(format!("{table} lacks the declared PRIMARY KEY")).with_help("give it a unique index on that key")
}
