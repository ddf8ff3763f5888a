//! The two-phase commit on a database. A write is one transaction, which also moves the table's marker on.

use std::path::Path;

use super::jobs::{JobRecord, Tally, WriteTally, lost_rows};
use super::{DatabaseConnection, DatabaseTable, Shape, TableWriter, Task};
use crate::Result;
use crate::connectors::sink::logged_rows::{LoggedRows, PREPARED_ROWS, Refusals};
use crate::connectors::sink::{
    CommitMarker, Prepared, RefusedRow, SinkId, SinkState, SinkTable, SinkWrite, TwoPhaseSink, UpdateMode, lost_writes,
};

/// How often a write may fail though none of its rows is found at fault, as when another writer adds the same key.
const MAX_UNEXPLAINED_FAILURES: usize = 2;

type ConnectionFailure<D> = <<D as DatabaseTable>::Connection as DatabaseConnection>::Failure;

pub struct DatabaseSink<D> {
    database: D,
}

impl<D: DatabaseTable> DatabaseSink<D> {
    pub fn new(database: D) -> Self {
        Self { database }
    }

    /// Runs `work` in a transaction that is then rolled back.
    fn without_effect<T>(
        &self,
        task: Task,
        work: impl Fn(&D::Connection) -> Result<T, ConnectionFailure<D>>,
    ) -> Result<T> {
        self.database.with_connection(task, |connection| {
            connection.begin()?;
            let answer = work(connection)?;
            connection.roll_back()?;
            Ok(answer)
        })
    }

    /// Fails if the table has been emptied, or filled anew without the rows of `job`.
    fn check_rows(&self, connection: &D::Connection, job: &JobRecord) -> Result<(), ConnectionFailure<D>> {
        if job.own_rows > 0 && !connection.has_rows_of(job)? {
            return Err(lost_rows(&self.database).into());
        }
        Ok(())
    }

    /// Commits the `rows` that the table takes, unless it has them already, and returns the others.
    ///
    /// An attempt that fails for some rows is rolled back, and the next is made without them.
    fn commit_accepted(
        &self,
        connection: &D::Connection,
        shape: &Shape,
        rows: &LoggedRows,
        marker: &CommitMarker,
    ) -> Result<Refusals, ConnectionFailure<D>> {
        let mut refusals = Refusals::new();
        let mut unexplained_failures = 0;
        loop {
            connection.begin()?;
            let previous = match JobRecord::read(connection, &self.database)? {
                Some(job) if job.progress.marker.is_same_write(marker) => {
                    connection.roll_back()?;
                    return Ok(job.progress.refusals);
                }
                Some(job) if job.progress.marker.is_followed_by(marker) => {
                    self.check_rows(connection, &job)?;
                    Some(job)
                }
                None if marker.writes == 1 => None,
                Some(_) | None => return Err(lost_writes(&self.database).into()),
            };
            let accepted = shape.project(rows, &refusals)?;
            let failure = match write_and_commit(connection, shape, &accepted, previous, marker, &refusals) {
                Ok(()) => return Ok(refusals),
                Err(failure) if D::Connection::may_be_of_a_row(&failure) => failure,
                Err(failure) => return Err(failure),
            };
            let found = connection.find_refusals(&failure, shape, &accepted)?;
            connection.roll_back()?;
            if found.is_empty() {
                unexplained_failures += 1;
            }
            if unexplained_failures > MAX_UNEXPLAINED_FAILURES {
                return Err(failure);
            }
            refusals.extend(found);
        }
    }
}

/// Undoes the open rows of the write before, and writes `rows`.
fn write_rows<W: TableWriter>(writer: &mut W, rows: &LoggedRows) -> Result<WriteTally, W::Failure> {
    let undone = writer.undo()?;
    let closed = writer.change(&rows.closed)?;
    let mut open = Tally::default();
    if !rows.open.is_empty() {
        writer.save_undo(&rows.open)?;
        open = writer.change(&rows.open)?;
    }
    Ok(WriteTally { undone, closed, open })
}

/// One attempt at a commit, in the open transaction. `refusals` are the rows that earlier attempts have left out.
fn write_and_commit<C: DatabaseConnection>(
    connection: &C,
    shape: &Shape,
    rows: &LoggedRows,
    previous: Option<JobRecord>,
    marker: &CommitMarker,
    refusals: &Refusals,
) -> Result<(), C::Failure> {
    let mut writer = connection.writer(shape)?;
    let mut job = match previous {
        Some(job) => job,
        None => JobRecord::start(connection, marker, writer.summed_columns())?,
    };
    let tally = write_rows(&mut writer, rows)?;
    job.advance(marker, &tally, refusals);
    writer.update_progress(&mut job.progress, rows, tally.undone)?;
    job.store(connection)?;
    connection.commit()
}

impl<D: DatabaseTable> TwoPhaseSink for DatabaseSink<D> {
    fn id(&self) -> SinkId {
        self.database.id()
    }

    fn update_mode(&self) -> UpdateMode {
        UpdateMode::Upsert
    }

    fn last_committed(&self, _checkpoint: &Path) -> Result<Option<CommitMarker>> {
        if !self.database.exists() {
            return Ok(None);
        }
        let job = self.without_effect(Task::Recover, |connection| JobRecord::read(connection, &self.database))?;
        Ok(job.map(|job| job.progress.marker))
    }

    fn is_intact(&self, _job: &str, _state: &SinkState) -> Result<bool> {
        self.without_effect(Task::Check, |connection| {
            let Some(job) = JobRecord::read(connection, &self.database)? else { return Ok(false) };
            self.check_rows(connection, &job)?;
            Ok(true)
        })
    }

    fn check_destination(&self, table: &SinkTable, _state: &SinkState) -> Result<()> {
        if !self.database.exists() {
            return Ok(());
        }
        let shape = Shape::of(table, D::column_type);
        self.without_effect(Task::Check, |connection| {
            let writer = connection.writer(&shape)?;
            writer.check_key()?;
            writer.check_privileges()
        })
    }

    fn prepare(&self, table: &SinkTable, write: SinkWrite, _: &CommitMarker, _: &mut SinkState) -> Result<Prepared> {
        Prepared::new(PREPARED_ROWS, Shape::of(table, D::column_type), LoggedRows::encode(write)?)
    }

    fn dry_run(&self, prepared: &Prepared) -> Result<Vec<RefusedRow>> {
        if !self.database.exists() {
            return Ok(Vec::new());
        }
        let shape: Shape = prepared.description(PREPARED_ROWS)?;
        let rows = LoggedRows::decode(&prepared.data)?;
        let projected = shape.project(&rows, &Refusals::new())?;
        let refusals = self.without_effect(Task::Write, |connection| {
            let mut writer = connection.writer(&shape)?;
            writer.check_key()?;
            match write_rows(&mut writer, &projected).and_then(|_| connection.check_deferred_constraints()) {
                Ok(()) => Ok(Refusals::new()),
                Err(failure) if D::Connection::may_be_of_a_row(&failure) => {
                    connection.find_refusals(&failure, &shape, &projected)
                }
                Err(failure) => Err(failure),
            }
        })?;
        rows.refused_rows(&refusals)
    }

    fn commit(&self, prepared: &Prepared, marker: &CommitMarker) -> Result<Vec<RefusedRow>> {
        if marker.writes > 1 && !self.database.exists() {
            return Err(lost_writes(&self.database));
        }
        let shape: Shape = prepared.description(PREPARED_ROWS)?;
        let rows = LoggedRows::decode(&prepared.data)?;
        let commit = |connection: &D::Connection| self.commit_accepted(connection, &shape, &rows, marker);
        rows.refused_rows(&self.database.with_connection(Task::Write, commit)?)
    }

    /// A commit that finds its own marker returns just those.
    fn last_refused(&self, prepared: &Prepared, marker: &CommitMarker) -> Result<Vec<RefusedRow>> {
        self.commit(prepared, marker)
    }

    fn roll_back(&self, _job: &str, _checkpoint: &Path) -> Result<()> {
        self.database.with_connection(Task::Check, |connection| {
            connection.begin()?;
            if let Some(job) = JobRecord::read(connection, &self.database)? {
                connection.delete_all(&job, |contents| job.check_owns(contents, &self.database))?;
                JobRecord::delete(connection)?;
            }
            connection.commit()
        })
    }
}
