//! Tables that a streaming job writes, exactly once.
//!
//! A write is staged, then described in a checkpoint, and only then applied, which is safe to do again. The
//! table bears a mark that says whose it is and which write it had last.

pub mod pending;
pub mod progress;

use std::fmt;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use self::pending::{PendingWrite, Refusals, RefusedRow};
use super::server::Server;
use super::shape::Shape;
use super::{check_writable, write_failure};
use crate::catalog::Table;
use crate::connectors::file::sink::parts;
use crate::connectors::file::sink::parts::Parts;
use crate::connectors::file::sink::split::Split;
use crate::connectors::file::sink::swap::Swap;
use crate::connectors::sqlite::SqliteTable;
use crate::connectors::sqlite::sink as sqlite;
use crate::operators::{Changes, StateWriter};
use crate::{Error, Result};

/// Where such a table is, as its location was written.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Destination {
    Directory(PathBuf),
    File(PathBuf),
    Sqlite { path: String, table: String },
    Server(Server),
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct CommitMarker {
    /// The checkpoint's name for itself, and where it was kept.
    pub job: String,
    pub state: PathBuf,
    pub writes: u64,
}

/// What a job has for a table since its last write.
#[derive(Default)]
pub struct Output {
    pub changes: Changes,
    /// What stands on top of those until it is next given. For files, rows to replace the last such.
    pub open: Option<Changes>,
}

impl Output {
    pub fn save(self, rows: &mut StateWriter) -> Result<()> {
        rows.changes(&self.changes.consolidated()?);
        rows.changes(&self.open.unwrap_or_default());
        Ok(())
    }
}

/// A staged write.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Staged {
    Files(Swap),
    /// The rows themselves go into the checkpoint.
    Rows(Shape),
}

impl fmt::Display for Destination {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Directory(path) | Self::File(path) => write!(f, "{}", path.display()),
            Self::Sqlite { path, table } => write!(f, "{path}:{table}"),
            Self::Server(server) => write!(f, "{}", server.name),
        }
    }
}

impl Destination {
    pub fn of(table: &Table) -> Result<Self> {
        check_writable(table)?;
        let location = &table.options.location;
        Ok(match location.downcast() {
            Some(SqliteTable { path, table }) => Self::Sqlite { path: path.clone(), table: table.to_lowercase() },
            None if !location.is_local() => Self::Server(Server::of(table)),
            None if Split::new(table)?.is_directory => Self::Directory(location.to_string().into()),
            None => Self::File(crate::disk::through_link(location.to_string().as_ref())),
        })
    }

    /// Refuses a query that the table cannot hold the result of.
    pub fn check(&self, table: &Table, is_changing: bool) -> Result<()> {
        match self {
            _ if table.options.format.is_document() => {
                Err(Error::new("a workbook or a page cannot grow with a stream")
                    .with_help("run with --batch, or watch the stream with --ui"))
            }
            Self::Server(_) if table.options.location.has_files() && !Split::new(table)?.is_directory => {
                Err(Error::new("an object cannot grow with a stream")
                    .with_help("end the location with /, or run with --batch"))
            }
            _ if table.options.location.capabilities().payload.is_rows()
                && is_changing
                && table.primary_key.is_empty() =>
            {
                Err(Error::new(format!(
                    "the rows of this query change, and `{}` has no key to replace them by",
                    table.name
                ))
                .with_help("declare its PRIMARY KEY, or group by a window that closes"))
            }
            Self::File(_) if let Some(binary) = table.options.format.binary() => {
                Err(Error::new(format!("a {} file cannot grow with a stream", binary.title()))
                    .with_help("make the location a directory, or run with --batch"))
            }
            _ => Ok(()),
        }
    }

    /// Whether it gets the changes of a result, and not the whole of it each time.
    pub fn takes_changes(&self) -> bool {
        matches!(self, Self::Sqlite { .. }) || matches!(self, Self::Server(server) if server.takes_changes())
    }

    pub fn failed(&self) -> impl Fn(std::io::Error) -> Error {
        move |error| write_failure(self, error)
    }

    /// `state` is the directory of the checkpoint that asks.
    pub fn mark(&self, state: &Path) -> Result<Option<CommitMarker>> {
        match self {
            Self::Server(server) => server.mark(state),
            Self::Sqlite { path, table } => sqlite::job::mark(path, table),
            _ => parts::mark(self).map_err(self.failed()),
        }
    }

    /// Stages `output` where no reader sees it. Rows that must go into the checkpoint are put into `rows`.
    pub fn stage(
        &self,
        table: &Table,
        job: &str,
        parts: &mut Parts,
        output: Output,
        rows: &mut StateWriter,
    ) -> Result<Staged> {
        match self {
            Self::Server(server) => server.stage(job, parts, output, rows),
            Self::Sqlite { .. } => output.save(rows).map(|()| Staged::Rows(Shape::of(table, sqlite::column_type))),
            _ => parts.stage(self, &Split::new(table)?, job, output).map(Staged::Files).map_err(self.failed()),
        }
    }

    /// Fails if a database or a topic cannot take the columns of `table`. Gives some of the `rows` of a staged write that
    /// it would refuse, if there are any. Nothing is changed.
    pub fn rehearse(&self, table: &Table, rows: &[u8]) -> Result<Vec<RefusedRow>> {
        let refusals = match self {
            Self::Server(server) => server.rehearse(rows)?,
            Self::Sqlite { path, table: name } => {
                sqlite::job::rehearse(path, name, &Shape::of(table, sqlite::column_type), rows)?
            }
            _ => Refusals::new(),
        };
        PendingWrite::refused_rows(rows, &refusals)
    }

    /// Gives the rows that were refused. A database or a topic that has had this write already only gives those.
    pub fn apply(&self, staged: &Staged, rows: &[u8], mark: &CommitMarker) -> Result<Vec<RefusedRow>> {
        let refusals = match (self, staged) {
            (Self::Server(server), _) => server.apply(staged, rows, mark)?,
            (Self::Sqlite { path, table }, Staged::Rows(shape)) => sqlite::job::apply(path, table, shape, rows, mark)?,
            (_, Staged::Files(swap)) => swap.apply(self, mark).map(|()| Refusals::new()).map_err(self.failed())?,
            _ => return Err(Error::in_data(format!("the checkpoint has rows of another kind for {self}"))),
        };
        PendingWrite::refused_rows(rows, &refusals)
    }

    /// Whether it still holds what `job` wrote, as far as can be told cheaply.
    pub fn is_intact(&self, job: &str, parts: &Parts) -> Result<bool> {
        match self {
            Self::Server(server) => server.is_intact(job, parts),
            Self::Sqlite { path, table } => sqlite::job::is_intact(path, table),
            _ => parts.is_intact(self, job).map_err(self.failed()),
        }
    }

    /// Removes the rows that `job` wrote, and its mark.
    pub fn take_back(&self, job: &str, state: &Path) -> Result<()> {
        match self {
            Self::Server(server) => server.take_back(job, state),
            Self::Sqlite { path, table } => sqlite::job::take_back(path, table),
            _ => parts::take_back(self, job).map_err(self.failed()),
        }
    }
}
