//! Writes to a table of a SQLite database, in one transaction.

pub mod job;

use std::time::Duration;

use datafusion::arrow::array::{Array, ArrayRef, AsArray, RecordBatch};
use datafusion::arrow::compute::cast;
use datafusion::arrow::datatypes::{DataType, Float64Type, Int64Type};
use rusqlite::types::Value;
use rusqlite::{Connection, OptionalExtension, params_from_iter};

use super::shape::Shape;
use super::{Replace, Sink};
use crate::catalog::Table;
use crate::disk::{make_directory, parent};
use crate::format::cell_text;
use crate::source::sqlite_name;
use crate::{Error, Result};

/// SQLite keeps the text of a `CREATE TABLE`, so this marks the tables that weir made.
const OWN_MARK: &str = "/* made by weir */";

/// How long to wait for another writer.
const BUSY_TIMEOUT: Duration = Duration::from_secs(30);

/// The statements for a table of this shape.
impl Shape {
    pub fn names(&self) -> Vec<String> {
        self.columns.iter().map(|(name, _)| sqlite_name(name)).collect()
    }

    pub fn key_names(&self) -> Vec<String> {
        self.key.iter().map(|&column| sqlite_name(&self.columns[column].0)).collect()
    }

    /// The condition that a row has the key in the parameters.
    pub fn has_key(&self) -> String {
        self.key_names().iter().map(|name| format!("{name} = ?")).collect::<Vec<_>>().join(" AND ")
    }

    pub fn elements(&self) -> String {
        let typed = self.columns.iter().map(|(name, kind)| format!("{} {kind}", sqlite_name(name)));
        let key = (!self.key.is_empty()).then(|| format!("PRIMARY KEY ({})", self.key_names().join(", ")));
        typed.chain(key).collect::<Vec<_>>().join(", ")
    }

    pub fn create(&self, target: &str) -> String {
        format!("CREATE TABLE IF NOT EXISTS {target} ({OWN_MARK} {})", self.elements())
    }

    /// Inserts the rows of a query, or for `VALUES` the parameters. With a key that is taken, it does `instead`.
    pub fn insert(&self, target: &str, rows: &str, instead: &str) -> String {
        let values =
            if rows == "VALUES" { format!(" ({})", vec!["?"; self.columns.len()].join(", ")) } else { String::new() };
        let conflict =
            (!self.key.is_empty()).then(|| format!(" ON CONFLICT ({}) DO {instead}", self.key_names().join(", ")));
        format!("INSERT INTO {target} ({}) {rows}{values}{}", self.names().join(", "), conflict.unwrap_or_default())
    }

    pub fn upsert(&self, target: &str, rows: &str) -> String {
        let updates: Vec<_> = self.names().iter().map(|name| format!("{name} = excluded.{name}")).collect();
        self.insert(target, rows, &format!("UPDATE SET {}", updates.join(", ")))
    }
}

/// Opens the database at `path`, made if need be, and begins a transaction that is to write `table`.
pub fn begin(path: &str, table: &str) -> Result<Connection> {
    make_directory(parent(path.as_ref())).map_err(|error| Error::io(format_args!("write {path}:{table}"), error))?;
    let open = || {
        let database = Connection::open(path)?;
        database.busy_timeout(BUSY_TIMEOUT)?;
        // The query may be reading this database, which a spill to the file would have to wait for.
        database
            .execute_batch("PRAGMA cache_spill = off; PRAGMA synchronous = extra; BEGIN IMMEDIATE")
            .map(|()| database)
    };
    open().map_err(|error| Error::io(format_args!("write {path}:{table}"), error))
}

pub fn for_each_row(batch: &RecordBatch, mut visit: impl FnMut(&[&Value]) -> Result<()>) -> Result<()> {
    let (columns, mut cells) = (batch.columns().iter().map(values).collect::<Result<Vec<_>>>()?, Vec::new());
    for row in 0..batch.num_rows() {
        cells.splice(.., columns.iter().map(|column| &column[row]));
        visit(&cells)?;
    }
    Ok(())
}

pub struct SqliteSink {
    database: Connection,
    insert: String,
    name: String,
}

impl SqliteSink {
    pub fn open(path: &str, name: &str, table: &Table, replace: &Replace) -> Result<Self> {
        let (place, target, shape) = (format!("{path}:{name}"), sqlite_name(name), Shape::of(table, column_type));
        let (database, failed) = (begin(path, name)?, |error| Error::io(format_args!("write {place}"), error));
        database.execute(&shape.create(&target), []).map_err(failed)?;
        if *replace != Replace::Nothing {
            let find = "SELECT 1 FROM sqlite_schema WHERE name = ? COLLATE NOCASE AND instr(sql, ?)";
            if database.query_row(find, [name, OWN_MARK], |_| Ok(())).optional().map_err(failed)?.is_none() {
                return Err(super::not_own_table(place));
            }
            database.execute(&format!("DELETE FROM {target}"), []).map_err(failed)?;
        }
        let insert = shape.upsert(&target, "VALUES");
        database.prepare_cached(&insert).map_err(|error| match error.to_string().contains("ON CONFLICT") {
            true => Error::new(format!("{place} lacks the declared PRIMARY KEY"))
                .with_help("give it a unique index on that key"),
            false => failed(error),
        })?;
        Ok(Self { database, insert, name: place })
    }
}

pub fn column_type(data_type: &DataType) -> &'static str {
    match data_type {
        DataType::Boolean => "BOOLEAN",
        DataType::Date32 => "DATE",
        DataType::Timestamp(..) => "TIMESTAMP",
        DataType::Binary => "BLOB",
        // A double holds 15 digits exactly. More are kept as text.
        DataType::Decimal128(..=15, _) | DataType::Float32 | DataType::Float64 => "REAL",
        _ if data_type.is_integer() => "INTEGER",
        _ => "TEXT",
    }
}

fn values(column: &ArrayRef) -> Result<Vec<Value>> {
    Ok(match column.data_type() {
        DataType::Binary => column.as_binary::<i32>().iter().map(|value| value.map(<[u8]>::to_vec).into()).collect(),
        // SQLite would store NaN as NULL.
        float if float.is_floating() => {
            let number = |value: Option<f64>| {
                if value.is_some_and(f64::is_nan) { Value::Text("NaN".into()) } else { value.into() }
            };
            cast(column, &DataType::Float64)?.as_primitive::<Float64Type>().iter().map(number).collect()
        }
        whole if whole.is_integer() || *whole == DataType::Boolean => {
            cast(column, &DataType::Int64)?.as_primitive::<Int64Type>().iter().map(Value::from).collect()
        }
        _ => cell_text(column)?.into_iter().map(Value::from).collect(),
    })
}

impl Sink for SqliteSink {
    fn write(&mut self, batch: &RecordBatch) -> Result<()> {
        let failed = |error| Error::io(format_args!("write {}", self.name), error);
        let mut insert = self.database.prepare_cached(&self.insert).map_err(failed)?;
        for_each_row(batch, |row| insert.execute(params_from_iter(row)).map(drop).map_err(failed))
    }

    fn commit(self: Box<Self>) -> Result<()> {
        self.database.execute_batch("COMMIT").map_err(|error| Error::io(format_args!("write {}", self.name), error))
    }
}
