//! `_weir_jobs`: what a streaming job keeps in a database beside its rows.

use std::fmt::Display;
use std::ops::AddAssign;

use serde::{Deserialize, Serialize};

use super::{DatabaseConnection, TableChecksum, Which};
use crate::connectors::sink::logged_rows::Refusals;
use crate::connectors::sink::{CommitMarker, START_OVER, lost_writes};
use crate::{Error, Result};

/// A table's row of `_weir_jobs`.
pub struct JobRecord {
    /// Stored as JSON in the column `mark`.
    pub progress: CommitRecord,
    /// How many rows the job has added to the table.
    pub own_rows: i64,
    /// Whether the table had rows before the job's first write.
    pub had_rows: bool,
}

/// The table's marker, and what else is stored with each write. The first release stored the marker alone.
#[derive(Serialize, Deserialize)]
pub struct CommitRecord {
    #[serde(flatten)]
    pub marker: CommitMarker,
    /// The rows of the last write that were refused, so that a crash cannot keep them from the rejects file.
    #[serde(default, skip_serializing_if = "Refusals::is_empty")]
    pub refusals: Refusals,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub checksum: Option<Checksum>,
    /// The table's OID, in PostgreSQL.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub table_id: Option<u32>,
    /// The row that was written last, in PostgreSQL.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub last_row: Option<RowDigest>,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct RowDigest {
    pub columns: Vec<String>,
    pub digest: String,
}

/// A sum over the job's rows in the table, by which `--fresh` tells them from as many rows of others.
#[derive(Clone, Serialize, Deserialize)]
pub struct Checksum {
    /// The columns that are summed.
    pub columns: Vec<String>,
    /// The sum of the final rows.
    pub closed: i64,
    /// What the open rows of the last write add to that.
    pub open: i64,
}

/// What some changes add to a table's number of rows, and to its checksum.
#[derive(Clone, Copy, Default)]
pub struct Tally {
    pub rows: i64,
    pub sum: i64,
}

/// What each step of one write has added to the table.
pub struct WriteTally {
    /// How many rows were added by undoing the open rows of the write before.
    pub undone: i64,
    pub closed: Tally,
    pub open: Tally,
}

impl AddAssign for Tally {
    fn add_assign(&mut self, other: Self) {
        self.rows += other.rows;
        self.sum = self.sum.wrapping_add(other.sum);
    }
}

impl Tally {
    pub fn negated(self) -> Self {
        Self { rows: -self.rows, sum: self.sum.wrapping_neg() }
    }
}

impl JobRecord {
    /// The record of the connection's table, which is called `table` in messages. A table that was dropped has none.
    pub(super) fn read<C: DatabaseConnection>(connection: &C, table: impl Display) -> Result<Option<Self>, C::Failure> {
        if !connection.has_table(Which::Target)? || !connection.has_table(Which::Jobs)? {
            return Ok(None);
        }
        let names = connection.names();
        let select = format!("SELECT mark, own_rows, had_rows FROM {} WHERE target = $1", names.jobs);
        let Some((progress, own_rows, had_rows)) = connection.query_job(&select, &names.declared)? else {
            return Ok(None);
        };
        let progress = serde_json::from_str(&progress)
            .map_err(|error| Error::io(format_args!("read the mark of {table}"), error))?;
        Ok(Some(Self { progress, own_rows, had_rows }))
    }

    /// The record before a job's first write. It also clears away the undo table of an earlier job.
    pub(super) fn start<C: DatabaseConnection>(
        connection: &C,
        marker: &CommitMarker,
        summed_columns: Vec<String>,
    ) -> Result<Self, C::Failure> {
        let names = connection.names();
        connection.create_jobs_table()?;
        connection.execute(&format!("DROP TABLE IF EXISTS {}", names.undo), &[])?;
        let had_rows = connection.query_flag(&format!("SELECT EXISTS (SELECT 1 FROM {})", names.target))?;
        let progress = CommitRecord {
            marker: marker.clone(),
            refusals: Refusals::new(),
            checksum: Some(Checksum { columns: summed_columns, closed: 0, open: 0 }),
            table_id: None,
            last_row: None,
        };
        Ok(Self { progress, own_rows: 0, had_rows })
    }

    pub(super) fn store<C: DatabaseConnection>(&self, connection: &C) -> Result<(), C::Failure> {
        let names = connection.names();
        let progress = serde_json::to_string(&self.progress).map_err(|error| Error::io("mark the table", error))?;
        let upsert = format!(
            "INSERT INTO {} VALUES ($1, $2, {}, {}) ON CONFLICT (target)
             DO UPDATE SET mark = excluded.mark, own_rows = excluded.own_rows, had_rows = excluded.had_rows",
            names.jobs, self.own_rows, self.had_rows
        );
        connection.execute(&upsert, &[&names.declared, &progress])
    }

    /// Deletes the record of the connection's table, and the undo table.
    pub(super) fn delete<C: DatabaseConnection>(connection: &C) -> Result<(), C::Failure> {
        let names = connection.names();
        connection.execute(&format!("DROP TABLE IF EXISTS {}", names.undo), &[])?;
        connection.execute(&format!("DELETE FROM {} WHERE target = $1", names.jobs), &[&names.declared])
    }

    /// Moves the record on by one write.
    pub(super) fn advance(&mut self, marker: &CommitMarker, tally: &WriteTally, refusals: &Refusals) {
        self.own_rows += tally.undone + tally.closed.rows + tally.open.rows;
        self.progress.marker = marker.clone();
        self.progress.refusals = refusals.clone();
        if let Some(checksum) = &mut self.progress.checksum {
            checksum.closed = checksum.closed.wrapping_add(tally.closed.sum);
            checksum.open = tally.open.sum;
        }
    }

    /// Fails unless the `contents` of `table` are all the job's.
    pub(super) fn check_owns(&self, contents: TableChecksum, table: impl Display) -> Result<()> {
        let expected_sum = self.progress.checksum.as_ref().map(|checksum| checksum.closed.wrapping_add(checksum.open));
        let has_same_sum = contents.sum.zip(expected_sum).is_none_or(|(sum, expected)| sum == expected);
        if contents.rows == 0 || (contents.rows == self.own_rows && has_same_sum && !self.had_rows) {
            return Ok(());
        }
        let message = if self.had_rows || contents.rows > self.own_rows {
            format!("{table} holds rows that this job did not write, among its own")
        } else {
            format!("{table} has been changed by others, so it may hold rows that this job did not write")
        };
        Err(Error::in_data(message).with_help(
            "delete the job's rows yourself, then the table's row in _weir_jobs, and run with --fresh again",
        ))
    }
}

/// The error for a table that has its marker, and was emptied or filled anew.
pub(super) fn lost_rows(table: impl Display) -> Error {
    lost_writes(table).with_help(format!(
        "put back what was lost; or set the table's `own_rows` in _weir_jobs to 0, to go on without it; or {START_OVER}"
    ))
}
