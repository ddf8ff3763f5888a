//! A table of a SQLite database. Any value may be in any column there, so each is passed on as text.

use std::io;
use std::ops::RangeInclusive;
use std::sync::Arc;

use async_trait::async_trait;
use chrono::{DateTime, SecondsFormat};
use datafusion::arrow::array::{ArrayRef, BinaryBuilder, RecordBatch, RecordBatchOptions};
use datafusion::arrow::compute::{CastOptions, cast_with_options};
use datafusion::arrow::datatypes::{DataType, Field, Schema};
use rusqlite::types::ValueRef;
use rusqlite::{Connection, OpenFlags};

use super::SqliteTable;
use crate::connectors::source::chunk::send_from_thread;
use crate::connectors::source::{Chunk, Ending, Event};
use crate::connectors::{ScanRequest, SourceContext, TableScan};
use crate::types::timestamp;
use crate::{Error, Result};

const BATCH_ROWS: usize = 8192;

/// A double holds every integer up to this.
const MAX_EXACT_DOUBLE: i64 = 1 << 53;

/// The numbers that stand for the years up to 9999, as SQLite's `auto` modifier has them.
const JULIAN_DAYS: RangeInclusive<f64> = 0.0..=5_373_484.5;
const UNIX_TIMES: RangeInclusive<f64> = -210_866_760_000.0..=253_402_300_799.0;
const JULIAN_DAY_OF_1970: f64 = 2_440_587.5;

/// `name` in SQLite's quotes. Backticks, since a double-quoted name that is no column is a string there.
pub fn sqlite_name(name: &str) -> String {
    format!("`{}`", name.replace('`', "``"))
}

/// The columns of `table`, with its times in `zone`.
pub fn sqlite_columns(path: &str, table: &str, zone: &Arc<str>) -> Result<Vec<Field>> {
    let list = || {
        let database = Connection::open_with_flags(path, OpenFlags::SQLITE_OPEN_READ_ONLY)?;
        let mut statement =
            database.prepare("SELECT name, upper(type) FROM pragma_table_xinfo(?) WHERE hidden != 1")?;
        let columns = statement.query_map([table], |row| Ok((row.get(0)?, row.get(1)?)))?;
        let mut fields = Vec::new();
        for (name, declared) in columns.collect::<rusqlite::Result<Vec<(String, String)>>>()? {
            let data_type = match declared_type(&declared, zone) {
                Some(data_type) => data_type,
                None => stored_type(&database, table, &name, &declared)?,
            };
            fields.push(Field::new(name, data_type, true));
        }
        Ok::<_, rusqlite::Error>(fields)
    };
    match list().map_err(|error| Error::io(format_args!("read {path}"), error))? {
        columns if columns.is_empty() => Err(Error::in_data(format!("{path} has no table `{table}`"))),
        columns => Ok(columns),
    }
}

/// `None` if the name of the type does not tell, as for an expression in a view.
fn declared_type(declared: &str, zone: &Arc<str>) -> Option<DataType> {
    let has = |parts: &[&str]| parts.iter().any(|part| declared.contains(part));
    let digits = || {
        let (precision, scale) = declared.strip_prefix("DECIMAL TEXT(")?.strip_suffix(')')?.split_once(", ")?;
        let (precision, scale): (u8, u8) = precision.parse().ok().zip(scale.parse().ok())?;
        ((1..=38).contains(&precision) && scale <= precision).then_some(DataType::Decimal128(precision, scale as i8))
    };
    if let Some(decimal) = digits() {
        Some(decimal)
    } else if has(&["INT"]) {
        Some(DataType::Int64)
    } else if has(&["REAL", "FLOA", "DOUB"]) {
        Some(DataType::Float64)
    } else if has(&["BOOL"]) {
        Some(DataType::Boolean)
    } else if has(&["TIMESTAMP", "DATETIME"]) {
        Some(timestamp(zone))
    } else if has(&["DATE"]) {
        Some(DataType::Date32)
    } else if has(&["CHAR", "CLOB", "TEXT"]) {
        Some(DataType::Utf8View)
    } else {
        None
    }
}

/// The type that holds every value that `column` has now.
fn stored_type(database: &Connection, table: &str, column: &str, declared: &str) -> rusqlite::Result<DataType> {
    let is_numeric = declared.contains("NUM") || declared.contains("DEC");
    let is_blob = declared.contains("BLOB");
    let survey = format!(
        "SELECT coalesce(group_concat(DISTINCT typeof(v)), ''),
             total(typeof(v) = 'integer' AND v NOT BETWEEN -{MAX_EXACT_DOUBLE} AND {MAX_EXACT_DOUBLE}) > 0
         FROM (SELECT {} AS v FROM {})",
        sqlite_name(column),
        sqlite_name(table)
    );
    let (kinds, has_large_integer): (String, bool) = database.query_row(&survey, [], |row| row.try_into())?;
    let has = |kind: &str| kinds.contains(kind);
    let has_only_numbers = (has("integer") || has("real")) && !has("text") && !has("blob");
    if !is_numeric && !has_only_numbers {
        return Ok(if is_blob || has("blob") { DataType::Binary } else { DataType::Utf8View });
    }
    if has_large_integer && has("real") {
        return Ok(DataType::Decimal128(38, 18));
    }
    let is_integer = has_large_integer || (!is_numeric && !has("real"));
    Ok(if is_integer { DataType::Int64 } else { DataType::Float64 })
}

/// A time as SQLite's date functions take it, spelled so that weir reads the same instant: text with no zone is in UTC,
/// and a number is a Julian day or else Unix time. `None` for what needs no other spelling.
fn respelled_time(value: ValueRef) -> Option<String> {
    let number = match value {
        ValueRef::Integer(number) => number as f64,
        ValueRef::Real(number) => number,
        ValueRef::Text(bytes) => {
            let text = str::from_utf8(bytes).ok()?.trim_end();
            let (date, clock) = text.split_at_checked("2025-05-01".len())?;
            let is_date = date.bytes().all(|byte| byte.is_ascii_digit() || byte == b'-') && date.as_bytes()[4] == b'-';
            if !is_date || !clock.bytes().all(|byte| byte.is_ascii_digit() || b" T:.".contains(&byte)) {
                return None;
            }
            return Some(match clock.len() {
                0 => format!("{text} 00:00:00Z"),
                6 => format!("{text}:00Z"),
                _ => format!("{text}Z"),
            });
        }
        ValueRef::Null | ValueRef::Blob(_) => return None,
    };
    let micros = match value {
        ValueRef::Real(_) if JULIAN_DAYS.contains(&number) => ((number - JULIAN_DAY_OF_1970) * 86_400e3).round() * 1e3,
        _ if UNIX_TIMES.contains(&number) => (number * 1e6).round(),
        _ => return None,
    };
    Some(DateTime::from_timestamp_micros(micros as i64)?.to_rfc3339_opts(SecondsFormat::AutoSi, true))
}

/// A read of some columns of a table.
#[derive(Clone)]
pub struct SqliteScan {
    table: SqliteTable,
    columns: Vec<String>,
    /// The columns that are read as SQLite's date functions would read them.
    times: Vec<String>,
}

impl SqliteScan {
    pub fn new(table: SqliteTable, request: &ScanRequest) -> Self {
        let mut times = Vec::new();
        for field in &request.fields {
            if matches!(field.data_type(), DataType::Timestamp(_, Some(_))) && !request.has_timestamp_format {
                times.push(field.name().clone());
            }
        }
        Self { table, columns: request.columns.clone(), times }
    }
}

#[async_trait]
impl TableScan for SqliteScan {
    async fn run(&self, context: SourceContext) -> Result<()> {
        let Self { table: SqliteTable { path, table }, columns, times } = self.clone();
        let output = context.output;
        let name = format!("{path}:{table}");
        let input = output.open(&name).await?;
        let work = move |send: &dyn Fn(Chunk) -> io::Result<()>| {
            scan(&path, &table, &columns, &times, send).map_err(io::Error::other)
        };
        send_from_thread(work, &name, input, &output).await?;
        output.send(Event::Ended(input, Ending::Complete)).await
    }
}

fn scan(
    path: &str,
    table: &str,
    columns: &[String],
    times: &[String],
    send: &dyn Fn(Chunk) -> io::Result<()>,
) -> Result<(), Box<dyn std::error::Error + Send + Sync>> {
    let is_time: Vec<bool> = columns.iter().map(|column| times.contains(column)).collect();
    let database = Connection::open_with_flags(path, OpenFlags::SQLITE_OPEN_READ_ONLY)?;
    let list: String = columns.iter().map(|column| sqlite_name(column) + ", ").collect();
    let mut statement = database.prepare(&format!("SELECT {list}0 FROM {}", sqlite_name(table)))?;
    let mut rows = statement.query([])?;
    loop {
        let mut builders: Vec<_> = columns.iter().map(|_| BinaryBuilder::new()).collect();
        let mut count = 0;
        while count < BATCH_ROWS
            && let Some(row) = rows.next()?
        {
            for (index, builder) in builders.iter_mut().enumerate() {
                match row.get_ref(index)? {
                    value
                        if is_time[index]
                            && let Some(text) = respelled_time(value) =>
                    {
                        builder.append_value(text)
                    }
                    ValueRef::Null => builder.append_null(),
                    ValueRef::Integer(value) => builder.append_value(itoa::Buffer::new().format(value)),
                    ValueRef::Real(value) => builder.append_value(zmij::Buffer::new().format(value)),
                    ValueRef::Text(bytes) | ValueRef::Blob(bytes) => builder.append_value(bytes),
                }
            }
            count += 1;
        }
        let finish = |builder: &mut BinaryBuilder| {
            let bytes: ArrayRef = Arc::new(builder.finish());
            cast_with_options(&bytes, &DataType::Utf8, &CastOptions { safe: false, ..CastOptions::default() })
                .unwrap_or(bytes)
        };
        let arrays: Vec<ArrayRef> = builders.iter_mut().map(finish).collect();
        let fields: Vec<_> = columns
            .iter()
            .zip(&arrays)
            .map(|(name, array)| Field::new(name, array.data_type().clone(), true))
            .collect();
        let batch = RecordBatch::try_new_with_options(
            Schema::new(fields).into(),
            arrays,
            &RecordBatchOptions::new().with_row_count(Some(count)),
        )?;
        send(Chunk::Rows(Arc::new(move || Ok(batch.clone())), 0))?;
        if count < BATCH_ROWS {
            return Ok(());
        }
    }
}
