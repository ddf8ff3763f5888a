//! Writes to a table of a SQLite database. Each write is one transaction.

mod checksum;
mod connection;
mod foreign_keys;
mod rows;
mod target;
mod time;
mod undo;
mod writer;

use std::fmt;
use std::path::Path;

use datafusion::arrow::array::RecordBatch;
use datafusion::arrow::datatypes::DataType;

use self::connection::{SqliteConnection, SqliteError};
use self::rows::RowWriter;
use self::target::SqliteTarget;
use crate::Result;
use crate::connectors::database::{DatabaseSink, DatabaseTable, Shape, Task, not_own_table};
use crate::connectors::sink::{BatchSink, Replace, SinkId, SinkTable, TwoPhaseSink};

const ID_KIND: &str = "sqlite";

/// A decimal with up to this many digits is exact as a double.
const MAX_REAL_DIGITS: u8 = 15;

pub fn batch_sink(path: &str, name: &str, table: &SinkTable, replace: &Replace) -> Result<Box<dyn BatchSink>> {
    let shape = Shape::of(table, SqliteDestination::column_type);
    let target = SqliteTarget::open(path, name)?;
    target.begin()?;
    target.create_if_absent(&shape)?;
    if *replace != Replace::Nothing {
        if !target.is_own()? {
            return Err(not_own_table(&target.label));
        }
        target.run(&format!("DELETE FROM {}", target.name))?;
    }
    target.check_key(&shape)?;
    Ok(Box::new(SqliteBatchSink { target, shape }))
}

pub fn stream_sink(path: &str, name: &str) -> Box<dyn TwoPhaseSink> {
    Box::new(DatabaseSink::new(SqliteDestination { path: path.to_owned(), name: name.to_lowercase() }))
}

pub fn reopen(id: &SinkId) -> Option<Box<dyn TwoPhaseSink>> {
    Some(stream_sink(id.field(ID_KIND, "path")?, id.field(ID_KIND, "table")?))
}

struct SqliteDestination {
    path: String,
    name: String,
}

impl fmt::Display for SqliteDestination {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{}:{}", self.path, self.name)
    }
}

impl DatabaseTable for SqliteDestination {
    type Connection = SqliteConnection;

    fn id(&self) -> SinkId {
        SinkId::of_fields(ID_KIND, &[("path", &self.path), ("table", &self.name)])
    }

    fn column_type(data_type: &DataType) -> String {
        let name = match data_type {
            DataType::Boolean => "BOOLEAN",
            DataType::Date32 => "DATE",
            DataType::Timestamp(..) => "TIMESTAMP",
            DataType::Binary => "BLOB",
            DataType::Decimal128(..=MAX_REAL_DIGITS, _) | DataType::Float32 | DataType::Float64 => "REAL",
            // Longer decimals are kept as text, which the word TEXT in a type's name ensures.
            DataType::Decimal128(precision, scale) => return format!("DECIMAL TEXT({precision}, {scale})"),
            _ if data_type.is_integer() => "INTEGER",
            _ => "TEXT",
        };
        name.to_owned()
    }

    fn exists(&self) -> bool {
        Path::new(&self.path).exists()
    }

    fn with_connection<T>(&self, _: Task, work: impl Fn(&SqliteConnection) -> Result<T, SqliteError>) -> Result<T> {
        let connection = SqliteConnection::new(SqliteTarget::open(&self.path, &self.name)?);
        work(&connection).map_err(|failure| failure.into_error(self))
    }
}

struct SqliteBatchSink {
    target: SqliteTarget,
    shape: Shape,
}

impl BatchSink for SqliteBatchSink {
    fn write(&mut self, batch: &RecordBatch) -> Result<()> {
        let mut writer = RowWriter::new(&self.target, &self.shape).map_err(self.target.failed())?;
        let cells = writer.cells(&batch.project(&self.shape.given())?)?;
        let keys = writer.key_cells(&batch.project(&self.shape.key)?)?;
        for row in 0..batch.num_rows() {
            writer.upsert(&cells, &keys, row).map_err(self.target.failed())?;
        }
        Ok(())
    }

    fn commit(self: Box<Self>) -> Result<()> {
        self.target.run("COMMIT")?;
        Ok(())
    }
}
