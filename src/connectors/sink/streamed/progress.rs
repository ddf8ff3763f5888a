//! What a streaming job keeps beside its rows in a database, in `_weir_jobs`, and for a topic beside its checkpoint.

use std::fmt::Display;
use std::ops::AddAssign;

use serde::{Deserialize, Serialize};

use super::CommitMarker;
use super::pending::Refusals;
use crate::checkpoint::START_OVER;
use crate::{Error, Result};

/// The table's mark, and what else is stored with each write. The first release stored the mark alone.
#[derive(Serialize, Deserialize)]
pub struct Progress {
    #[serde(flatten)]
    pub mark: CommitMarker,
    /// Those of the last write, so that a kill cannot keep them from the rejects file.
    #[serde(default, skip_serializing_if = "Refusals::is_empty")]
    pub refusals: Refusals,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub checksum: Option<Checksum>,
    /// In PostgreSQL, the table's OID, and the row that was written last.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub table_id: Option<u32>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub last_row: Option<RowDigest>,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct RowDigest {
    pub columns: Vec<String>,
    pub digest: String,
}

/// A sum over the rows that the job has in the table, by which `--fresh` tells them from as many others.
#[derive(Clone, Serialize, Deserialize)]
pub struct Checksum {
    /// The columns that are summed.
    pub columns: Vec<String>,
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

/// A table's row of `_weir_jobs`.
pub struct JobRecord {
    pub progress: Progress,
    /// How many rows the job has added, and whether the table had others before.
    pub own_rows: i64,
    pub had_rows: bool,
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

impl Progress {
    pub fn new(mark: &CommitMarker) -> Self {
        Self { mark: mark.clone(), refusals: Refusals::new(), checksum: None, table_id: None, last_row: None }
    }

    pub fn parse(json: &[u8], place: impl Display) -> Result<Self> {
        serde_json::from_slice(json).map_err(|error| Error::io(format_args!("read the mark of {place}"), error))
    }

    pub fn to_json(&self) -> Result<String> {
        serde_json::to_string(self).map_err(|error| Error::io("mark the table", error))
    }

    /// Whether the write with this `mark` is the last that was applied.
    pub fn is_at(&self, mark: &CommitMarker) -> bool {
        self.mark.job == mark.job && self.mark.writes == mark.writes
    }

    pub fn is_just_before(&self, mark: &CommitMarker) -> bool {
        self.mark.job == mark.job && self.mark.writes + 1 == mark.writes
    }
}

impl JobRecord {
    /// Before the job's first write. `columns` are to be summed.
    pub fn first(mark: &CommitMarker, columns: Vec<String>, had_rows: bool) -> Self {
        let checksum = Some(Checksum { columns, closed: 0, open: 0 });
        Self { progress: Progress { checksum, ..Progress::new(mark) }, own_rows: 0, had_rows }
    }

    /// Notes a write, which took back open rows that added `undone` to the table's.
    pub fn advance(&mut self, mark: &CommitMarker, undone: i64, closed: Tally, open: Tally, refusals: &Refusals) {
        self.own_rows += undone + closed.rows + open.rows;
        self.progress.mark = mark.clone();
        self.progress.refusals = refusals.clone();
        if let Some(checksum) = &mut self.progress.checksum {
            checksum.closed = checksum.closed.wrapping_add(closed.sum);
            checksum.open = open.sum;
        }
    }

    /// Fails unless a table with these `rows`, and this `sum` where one can be had, holds nothing but the job's.
    pub fn check_owns(&self, rows: i64, sum: Option<i64>, place: impl Display) -> Result<()> {
        let expected = self.progress.checksum.as_ref().map(|it| it.closed.wrapping_add(it.open));
        let is_as_written = rows == self.own_rows && sum.zip(expected).is_none_or(|(sum, expected)| sum == expected);
        if rows == 0 || (is_as_written && !self.had_rows) {
            return Ok(());
        }
        let error = crate::connectors::sink::has_others_rows(&place);
        if self.had_rows || rows > self.own_rows {
            return Err(error);
        }
        let message = format!("{place} has been changed by others, so it may hold rows that this job did not write");
        Err(Error::in_data(message).with_help(error.help().unwrap_or_default()))
    }
}

/// For a table that has lost its mark, or has an earlier one.
pub fn lost_mark(place: impl Display) -> Error {
    Error::in_data(format!("{place} no longer holds what this job wrote"))
        .with_help(format!("put back what was lost; or {START_OVER}"))
}

/// For a table that has its mark, and was emptied or filled anew.
pub fn lost_rows(place: impl Display) -> Error {
    lost_mark(place).with_help(format!(
        "put back what was lost; or set the table's `own_rows` in _weir_jobs to 0, to go on without it; or {START_OVER}"
    ))
}
