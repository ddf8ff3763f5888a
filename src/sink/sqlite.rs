//! Writes to a table of a SQLite database, in one transaction.

use std::time::Duration;

use datafusion::arrow::array::{Array, ArrayRef, AsArray, RecordBatch};
use datafusion::arrow::compute::cast;
use datafusion::arrow::datatypes::{DataType, Float64Type, Int64Type};
use rusqlite::types::Value;
use rusqlite::{Connection, OptionalExtension, params_from_iter};

use super::{Replace, Sink};
use crate::catalog::Table;
use crate::format::cell_text;
use crate::source::sqlite_name;
use crate::{Error, Result};

/// SQLite keeps the text of a `CREATE TABLE`, so this marks the tables that weir made.
const OWN_MARK: &str = "/* made by weir */";

/// How long to wait for another writer.
const BUSY_TIMEOUT: Duration = Duration::from_secs(30);

pub struct SqliteSink {
    database: Connection,
    insert: String,
    name: String,
}

impl SqliteSink {
    pub fn open(path: &str, name: &str, table: &Table, replace: &Replace) -> Result<Self> {
        let place = format!("{path}:{name}");
        let failed = |error| Error::io(format_args!("write {place}"), error);
        let quoted =
            |columns: &[usize]| columns.iter().map(|&it| sqlite_name(&table.columns[it].spelling)).collect::<Vec<_>>();
        let written = table.written_columns();
        let (target, columns, key) = (sqlite_name(name), quoted(&written), quoted(&table.primary_key).join(", "));
        let typed = columns
            .iter()
            .zip(&written)
            .map(|(name, &it)| format!("{name} {}", column_type(table.columns[it].field.data_type())));
        let elements: Vec<_> = typed.chain((!key.is_empty()).then(|| format!("PRIMARY KEY ({key})"))).collect();

        if let Some(folder) = std::path::Path::new(path).parent() {
            std::fs::create_dir_all(folder).map_err(|error| Error::io(format_args!("write {place}"), error))?;
        }
        let database = Connection::open(path).map_err(failed)?;
        database.busy_timeout(BUSY_TIMEOUT).map_err(failed)?;
        // The query may be reading this database, which a spill to the file would have to wait for.
        database.execute_batch("PRAGMA cache_spill = off; BEGIN IMMEDIATE").map_err(failed)?;
        let create = format!("CREATE TABLE IF NOT EXISTS {target} ({OWN_MARK} {})", elements.join(", "));
        database.execute(&create, []).map_err(failed)?;
        if *replace != Replace::Nothing {
            let find = "SELECT 1 FROM sqlite_schema WHERE name = ? COLLATE NOCASE AND instr(sql, ?)";
            if database.query_row(find, [name, OWN_MARK], |_| Ok(())).optional().map_err(failed)?.is_none() {
                return Err(Error::new(format!(
                    "the rows of {place} would be replaced, and weir did not make that table"
                ))
                .with_help("empty it yourself, or write INSERT INTO with a PRIMARY KEY"));
            }
            database.execute(&format!("DELETE FROM {target}"), []).map_err(failed)?;
        }
        let mut insert =
            format!("INSERT INTO {target} ({}) VALUES ({})", columns.join(", "), vec!["?"; columns.len()].join(", "));
        if !key.is_empty() {
            let updates: Vec<_> = columns.iter().map(|column| format!("{column} = excluded.{column}")).collect();
            insert += &format!(" ON CONFLICT ({key}) DO UPDATE SET {}", updates.join(", "));
        }
        database.prepare_cached(&insert).map_err(failed)?;
        Ok(Self { database, insert, name: place })
    }
}

fn column_type(data_type: &DataType) -> &'static str {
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
        let columns = batch.columns().iter().map(values).collect::<Result<Vec<_>>>()?;
        let mut insert = self.database.prepare_cached(&self.insert).map_err(failed)?;
        (0..batch.num_rows()).try_for_each(|row| {
            insert.execute(params_from_iter(columns.iter().map(|it| &it[row]))).map(drop).map_err(failed)
        })
    }

    fn commit(self: Box<Self>) -> Result<()> {
        self.database.execute_batch("COMMIT").map_err(|error| Error::io(format_args!("write {}", self.name), error))
    }
}
