//! Writes to a table of PostgreSQL, with `COPY`. Each write is one transaction.

mod batch;
mod connection;
mod refusals;
mod target;
mod text;

use std::time::Duration;

use datafusion::arrow::datatypes::DataType;

use self::batch::PostgresBatchSink;
use self::connection::PostgresConnection;
use super::client::{Database, PostgresError, TIMEOUT};
use crate::Result;
use crate::connectors::database::{DatabaseSink, DatabaseTable, Shape, Task};
use crate::connectors::sink::{BatchSink, Replace, SinkId, SinkTable, TwoPhaseSink};

/// How long a streaming job waits for its server, before it fails and leaves the rest to its next run.
const WRITE_TIMEOUT: Duration = Duration::from_secs(600);

/// How long a run waits for its server at first, which may be starting beside it.
const RECOVERY_TIMEOUT: Duration = TIMEOUT.saturating_mul(3);

type Done<T = ()> = Result<T, PostgresError>;

pub fn batch_sink(database: &Database, table: &SinkTable, replace: &Replace) -> Box<dyn BatchSink> {
    let shape = Shape::of(table, Database::column_type);
    Box::new(PostgresBatchSink::open(database.clone(), shape, replace))
}

pub fn stream_sink(database: &Database) -> Box<dyn TwoPhaseSink> {
    Box::new(DatabaseSink::new(database.clone()))
}

impl DatabaseTable for Database {
    type Connection = PostgresConnection;

    fn id(&self) -> SinkId {
        SinkId::of_url(self)
    }

    fn column_type(data_type: &DataType) -> String {
        let name = match data_type {
            DataType::Boolean => "boolean",
            DataType::Int8 | DataType::Int16 => "smallint",
            DataType::Int32 => "integer",
            DataType::Int64 => "bigint",
            DataType::Float32 => "real",
            DataType::Float64 => "double precision",
            DataType::Decimal128(precision, scale) => return format!("numeric({precision}, {scale})"),
            DataType::Date32 => "date",
            DataType::Timestamp(_, None) => "timestamp",
            DataType::Timestamp(..) => "timestamptz",
            DataType::Binary => "bytea",
            nested if nested.is_nested() => "jsonb",
            _ => "text",
        };
        name.to_owned()
    }

    /// Connecting creates nothing, and fails if there is no such database.
    fn exists(&self) -> bool {
        true
    }

    fn with_connection<T>(&self, task: Task, work: impl Fn(&PostgresConnection) -> Done<T>) -> Result<T> {
        let timeout = match task {
            Task::Recover => RECOVERY_TIMEOUT,
            Task::Check => TIMEOUT,
            Task::Write => WRITE_TIMEOUT,
        };
        self.run("write", timeout, |client| work(&PostgresConnection::new(self.clone(), client.clone())))
    }
}
