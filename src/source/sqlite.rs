//! A table of a SQLite database. Any value may be in any column there, so each is passed on as text.

use std::io;
use std::sync::Arc;

use datafusion::arrow::array::{ArrayRef, BinaryBuilder, RecordBatch, RecordBatchOptions};
use datafusion::arrow::compute::{CastOptions, cast_with_options};
use datafusion::arrow::datatypes::{DataType, Field, Schema};
use rusqlite::types::ValueRef;
use rusqlite::{Connection, OpenFlags};

use super::chunk::pump;
use super::{Chunk, Ending, Event, Outlet};
use crate::{Error, Result};

const BATCH_ROWS: usize = 8192;

/// `name` in SQLite's quotes. Backticks, since a double-quoted name that is no column is a string there.
pub fn sqlite_name(name: &str) -> String {
    format!("`{}`", name.replace('`', "``"))
}

/// The name and the declared type of each column of `table`.
pub fn sqlite_columns(path: &str, table: &str) -> Result<Vec<(String, String)>> {
    let list = || {
        let database = Connection::open_with_flags(path, OpenFlags::SQLITE_OPEN_READ_ONLY)?;
        let mut statement =
            database.prepare("SELECT name, upper(type) FROM pragma_table_xinfo(?) WHERE hidden != 1")?;
        statement.query_map([table], |row| Ok((row.get(0)?, row.get(1)?)))?.collect::<rusqlite::Result<Vec<_>>>()
    };
    match list().map_err(|error| Error::io(format_args!("read {path}"), error))? {
        columns if columns.is_empty() => Err(Error::in_data(format!("{path} has no table `{table}`"))),
        columns => Ok(columns),
    }
}

pub async fn read(path: String, table: String, outlet: Outlet) -> Result<()> {
    let name = format!("{path}:{table}");
    let (input, columns) = (outlet.open(&name).await?, outlet.reading.columns.clone());
    let work =
        move |send: &dyn Fn(Chunk) -> io::Result<()>| scan(&path, &table, &columns, send).map_err(io::Error::other);
    pump(work, &name, input, &outlet).await?;
    outlet.send(Event::Ended(input, Ending::Complete)).await
}

fn scan(
    path: &str,
    table: &str,
    columns: &[String],
    send: &dyn Fn(Chunk) -> io::Result<()>,
) -> Result<(), Box<dyn std::error::Error + Send + Sync>> {
    let database = Connection::open_with_flags(path, OpenFlags::SQLITE_OPEN_READ_ONLY)?;
    let list: String = columns.iter().map(|column| sqlite_name(column) + ", ").collect();
    let mut statement = database.prepare(&format!("SELECT {list}0 FROM {}", sqlite_name(table)))?;
    let mut rows = statement.query([])?;
    loop {
        let (mut builders, mut count): (Vec<_>, _) = (columns.iter().map(|_| BinaryBuilder::new()).collect(), 0);
        while count < BATCH_ROWS
            && let Some(row) = rows.next()?
        {
            for (place, builder) in builders.iter_mut().enumerate() {
                match row.get_ref(place)? {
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
