//! SQLite's side of the [database protocol](crate::connectors::database).

use std::cell::Cell;
use std::fmt::Display;

use rusqlite::{ErrorCode, OptionalExtension, params_from_iter};

use super::target::SqliteTarget;
use super::writer::SqliteWriter;
use super::{checksum, undo};
use crate::connectors::database::{DatabaseConnection, JOBS_TABLE, JobRecord, Shape, TableChecksum, TableNames, Which};
use crate::connectors::sink::logged_rows::{LoggedRows, Refusals};
use crate::connectors::sqlite::source::sqlite_name;
use crate::{Error, Result};

pub enum SqliteError {
    /// The table has refused these rows.
    Refused(Refusals),
    /// The `COMMIT` has failed for some row, as it does for a deferred foreign key.
    Deferred(rusqlite::Error),
    Other(Error),
}

impl From<Error> for SqliteError {
    fn from(error: Error) -> Self {
        Self::Other(error)
    }
}

impl SqliteError {
    pub fn into_error(self, table: impl Display) -> Error {
        match self {
            Self::Refused(_) => Error::io(format_args!("write {table}"), "it refuses rows"),
            Self::Deferred(error) => Error::io(format_args!("write {table}"), error),
            Self::Other(error) => error,
        }
    }
}

/// Whether a statement that was prepared has failed for the values that it was given.
pub fn is_of_a_row(error: &rusqlite::Error) -> bool {
    // `Unknown` is SQLITE_ERROR, as from a function in a trigger or a generated column.
    use ErrorCode::{ConstraintViolation, TooBig, TypeMismatch, Unknown};
    matches!(error.sqlite_error_code(), Some(ConstraintViolation | TooBig | TypeMismatch | Unknown))
}

pub struct SqliteConnection {
    target: SqliteTarget,
    names: TableNames,
    /// Whether writers check foreign keys for each row, since a commit has failed.
    checks_foreign_keys: Cell<bool>,
}

impl SqliteConnection {
    pub fn new(target: SqliteTarget) -> Self {
        let names = TableNames {
            declared: target.table.clone(),
            target: target.name.clone(),
            jobs: JOBS_TABLE.to_owned(),
            undo: sqlite_name(&undo::table_name(&target)),
        };
        Self { target, names, checks_foreign_keys: Cell::new(false) }
    }
}

impl DatabaseConnection for SqliteConnection {
    type Failure = SqliteError;
    type Writer<'a> = SqliteWriter<'a>;

    fn names(&self) -> &TableNames {
        &self.names
    }

    fn begin(&self) -> Result<(), SqliteError> {
        Ok(self.target.begin()?)
    }

    fn commit(&self) -> Result<(), SqliteError> {
        match self.target.database.execute_batch("COMMIT") {
            Err(error) if is_of_a_row(&error) && !self.checks_foreign_keys.get() => Err(SqliteError::Deferred(error)),
            committed => Ok(committed.map_err(self.target.failed())?),
        }
    }

    fn roll_back(&self) -> Result<(), SqliteError> {
        if self.target.is_in_transaction() {
            self.target.run("ROLLBACK")?;
        }
        Ok(())
    }

    fn execute(&self, sql: &str, texts: &[&str]) -> Result<(), SqliteError> {
        self.target.database.execute(sql, params_from_iter(texts)).map_err(self.target.failed())?;
        Ok(())
    }

    fn query_flag(&self, sql: &str) -> Result<bool, SqliteError> {
        Ok(self.target.number(sql)? > 0)
    }

    fn has_table(&self, which: Which) -> Result<bool, SqliteError> {
        let table = match which {
            Which::Target => self.target.table.as_str(),
            Which::Jobs => JOBS_TABLE,
        };
        Ok(!self.target.columns_of(table)?.is_empty())
    }

    fn query_job(&self, sql: &str, target: &str) -> Result<Option<(String, i64, bool)>, SqliteError> {
        let row = self.target.database.query_row(sql, [target], |row| row.try_into());
        Ok(row.optional().map_err(self.target.failed())?)
    }

    fn create_jobs_table(&self) -> Result<(), SqliteError> {
        let columns = "target TEXT PRIMARY KEY COLLATE NOCASE, mark TEXT, own_rows INTEGER, had_rows INTEGER";
        self.execute(&format!("CREATE TABLE IF NOT EXISTS {JOBS_TABLE} ({columns})"), &[])
    }

    fn has_rows_of(&self, _: &JobRecord) -> Result<bool, SqliteError> {
        self.query_flag(&format!("SELECT EXISTS (SELECT 1 FROM {})", self.target.name))
    }

    fn delete_all(&self, job: &JobRecord, check: impl Fn(TableChecksum) -> Result<()>) -> Result<(), SqliteError> {
        let rows = self.target.number(&format!("SELECT count(*) FROM {}", self.target.name))?;
        let sum = match &job.progress.checksum {
            Some(checksum) => checksum::of_table(&self.target, &checksum.columns)?,
            None => None,
        };
        check(TableChecksum { rows, sum })?;
        self.execute(&format!("DELETE FROM {}", self.target.name), &[])
    }

    fn writer<'a>(&'a self, shape: &'a Shape) -> Result<SqliteWriter<'a>, SqliteError> {
        Ok(SqliteWriter::new(&self.target, shape, self.checks_foreign_keys.get())?)
    }

    /// SQLite checks those only at the commit.
    fn check_deferred_constraints(&self) -> Result<(), SqliteError> {
        Ok(())
    }

    fn may_be_of_a_row(failure: &SqliteError) -> bool {
        matches!(failure, SqliteError::Refused(_) | SqliteError::Deferred(_))
    }

    fn find_refusals(&self, failure: &SqliteError, _: &Shape, _: &LoggedRows) -> Result<Refusals, SqliteError> {
        if let SqliteError::Refused(refusals) = failure {
            return Ok(refusals.clone());
        }
        // The next attempt finds the rows.
        self.checks_foreign_keys.set(true);
        Ok(Refusals::new())
    }
}
