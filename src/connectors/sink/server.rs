//! A streaming job's table on a server. A checkpoint has only its name: how to reach it comes from the job, each run.

use std::fs;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use super::shape::Shape;
use super::streamed::pending::Refusals;
use super::streamed::progress::Progress;
use super::streamed::{CommitMarker, Output, Staged};
use super::write_failure;
use crate::catalog::Table;
use crate::connectors::file::sink::parts::Parts;
use crate::connectors::file::sink::split::Split;
use crate::connectors::object_store::ObjectTable;
use crate::connectors::object_store::sink as objects;
use crate::connectors::postgres::client::Database;
use crate::connectors::postgres::sink as postgres;
use crate::connectors::remote::Store;
use crate::disk::{replace_file, unless_absent};
use crate::operators::StateWriter;
use crate::{Error, Result};

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Server {
    pub name: String,
    #[serde(skip)]
    table: Option<Box<Table>>,
}

impl PartialEq for Server {
    fn eq(&self, other: &Self) -> bool {
        self.name == other.name
    }
}

impl Eq for Server {}

enum Kind<'a> {
    Objects(Store),
    Postgres(&'a Database),
    Kafka,
}

impl Server {
    pub fn of(table: &Table) -> Self {
        Self {
            name: table.options.location.to_string().trim_end_matches('/').to_owned(),
            table: Some(Box::new(table.clone())),
        }
    }

    pub fn takes_changes(&self) -> bool {
        self.table.as_ref().is_some_and(|table| !table.options.location.has_files())
    }

    fn table(&self) -> Result<&Table> {
        self.table.as_deref().ok_or_else(|| Error::in_data(format!("the job does not say how to reach {}", self.name)))
    }

    fn kind(&self) -> Result<Kind<'_>> {
        let location = &self.table()?.options.location;
        Ok(match (location.downcast(), location.downcast()) {
            (Some(ObjectTable { address }), _) => Kind::Objects(address.store()?),
            (None, Some(database)) => Kind::Postgres(database),
            (None, None) => Kind::Kafka,
        })
    }

    fn failed(&self) -> impl Fn(std::io::Error) -> Error {
        move |error| write_failure(&self.name, error)
    }

    /// A topic cannot bear a mark, so that is kept beside the checkpoint in `state`.
    fn mark_file(&self, state: &Path) -> PathBuf {
        state.join(format!("topic-{:08x}", crc32fast::hash(self.name.as_bytes())))
    }

    pub fn mark(&self, state: &Path) -> Result<Option<CommitMarker>> {
        match self.kind()? {
            Kind::Objects(store) => objects::mark(&store).map_err(self.failed()),
            Kind::Postgres(database) => postgres::job::mark(database),
            Kind::Kafka => Ok(self.topic_progress(state)?.map(|progress| progress.mark)),
        }
    }

    fn topic_progress(&self, state: &Path) -> Result<Option<Progress>> {
        let bytes = unless_absent(fs::read(self.mark_file(state))).map_err(self.failed())?;
        bytes.map(|bytes| Progress::parse(&bytes, &self.name)).transpose()
    }

    pub fn stage(&self, job: &str, parts: &mut Parts, mut output: Output, rows: &mut StateWriter) -> Result<Staged> {
        let table = self.table()?;
        match self.kind()? {
            Kind::Objects(store) => {
                return objects::stage(&store, parts, &Split::new(table)?, job, output)
                    .map(Staged::Files)
                    .map_err(self.failed());
            }
            Kind::Kafka if output.open.take().is_some_and(|open| !open.is_empty()) => {
                tracing::info!("{} takes no rows back, so those that are not final wait for the next run", self.name);
            }
            _ => {}
        }
        output.save(rows).map(|()| Staged::Rows(Shape::of(table, postgres::column_type)))
    }

    pub fn rehearse(&self, rows: &[u8]) -> Result<Refusals> {
        let table = self.table()?;
        if let Some(database) = table.options.location.downcast::<Database>() {
            return postgres::job::rehearse(database, &Shape::of(table, postgres::column_type), rows);
        }
        #[cfg(feature = "kafka")]
        if let Some(crate::connectors::kafka::table::Topic { address }) = table.options.location.downcast() {
            return crate::connectors::kafka::sink::rehearse(address, table, rows);
        }
        Ok(Refusals::new())
    }

    pub fn apply(&self, staged: &Staged, rows: &[u8], mark: &CommitMarker) -> Result<Refusals> {
        match (self.kind()?, staged) {
            (Kind::Objects(store), Staged::Files(swap)) => {
                objects::apply(&store, swap, mark).map(|()| Refusals::new()).map_err(self.failed())
            }
            (Kind::Postgres(database), Staged::Rows(shape)) => postgres::job::apply(database, shape, rows, mark),
            (Kind::Kafka, _) => {
                if let Some(applied) = self.topic_progress(&mark.state)?.filter(|progress| progress.is_at(mark)) {
                    return Ok(applied.refusals);
                }
                let progress = Progress { refusals: self.produce(rows, mark)?, ..Progress::new(mark) };
                replace_file(&self.mark_file(&mark.state), progress.to_json()?.as_bytes()).map_err(self.failed())?;
                Ok(progress.refusals)
            }
            _ => Err(Error::in_data(format!("the checkpoint has rows of another kind for {}", self.name))),
        }
    }

    #[cfg(feature = "kafka")]
    fn produce(&self, rows: &[u8], mark: &CommitMarker) -> Result<Refusals> {
        let table = self.table()?;
        let Some(crate::connectors::kafka::table::Topic { address }) = table.options.location.downcast() else {
            return Err(Error::new(format!("{} cannot be written to", self.name)));
        };
        crate::connectors::kafka::sink::apply(address, table, &format!("{}/{}", mark.job, mark.writes), rows)
    }

    #[cfg(not(feature = "kafka"))]
    fn produce(&self, _: &[u8], _: &CommitMarker) -> Result<Refusals> {
        Err(crate::connectors::remote::missing_feature("kafka"))
    }

    pub fn is_intact(&self, job: &str, parts: &Parts) -> Result<bool> {
        match self.kind()? {
            Kind::Objects(store) => objects::is_intact(&store, job, parts).map_err(self.failed()),
            Kind::Postgres(database) => postgres::job::is_intact(database),
            Kind::Kafka => Ok(true),
        }
    }

    pub fn take_back(&self, job: &str, state: &Path) -> Result<()> {
        match self.kind()? {
            Kind::Objects(store) => objects::take_back(&store, job).map_err(self.failed()),
            Kind::Postgres(database) => postgres::job::take_back(database),
            Kind::Kafka => {
                tracing::warn!("{} keeps the records that the job wrote, and will get them again", self.name);
                fs::remove_file(self.mark_file(state)).map_err(self.failed())
            }
        }
    }
}
