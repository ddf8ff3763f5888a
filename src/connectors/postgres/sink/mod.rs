//! Writes to a table of PostgreSQL, with `COPY`. Each is one transaction.

pub mod job;
mod judge;
mod target;

use std::pin::pin;
use std::sync::Arc;

use bytes::Bytes;
use datafusion::arrow::array::{ArrayRef, AsArray, RecordBatch, StringArray};
use datafusion::arrow::datatypes::DataType;
use futures::channel::mpsc;
use futures::future::RemoteHandle;
use futures::{SinkExt, StreamExt};

use self::target::{BEGIN, Target};
use super::client::{Database, Failure};
use crate::catalog::Table;
use crate::connectors::remote::spawn;
use crate::connectors::sink::shape::Shape;
use crate::connectors::sink::{Replace, Sink};
use crate::formats::{TextWriter, cell_text};
use crate::{Error, Result};

type Done<T = ()> = Result<T, Failure>;

pub fn column_type(data_type: &DataType) -> String {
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

/// A column with its bytes spelled as PostgreSQL reads them.
fn with_hex(values: &ArrayRef) -> ArrayRef {
    let hex = |bytes: &[u8]| bytes.iter().fold("\\x".to_owned(), |text, byte| text + &format!("{byte:02x}"));
    match values.as_binary_opt::<i32>() {
        Some(values) => Arc::new(values.iter().map(|it| it.map(hex)).collect::<StringArray>()),
        None => values.clone(),
    }
}

fn csv(batch: &RecordBatch) -> Result<Bytes> {
    let columns = batch.columns().iter().enumerate().map(|(place, values)| (place.to_string(), with_hex(values)));
    let batch = RecordBatch::try_from_iter(columns)?;
    let mut text = Vec::new();
    TextWriter::with_marked_nulls(batch.schema()).rows(&batch, &mut text)?;
    Ok(text.into())
}

/// The text of each cell, row after row.
fn cells(batch: &RecordBatch) -> Result<Vec<Option<String>>> {
    let texts = |values: &ArrayRef| cell_text(&with_hex(values));
    let mut columns = batch.columns().iter().map(texts).collect::<Result<Vec<_>>>()?;
    let mut cells = Vec::new();
    for row in 0..batch.num_rows() {
        cells.extend(columns.iter_mut().map(|column| column[row].take()));
    }
    Ok(cells)
}

pub struct PostgresSink {
    /// `None` ends the rows. Without it, the transaction is rolled back.
    text: mpsc::Sender<Option<Bytes>>,
    /// The places of the columns that get values.
    given: Vec<usize>,
    done: Option<RemoteHandle<Result<()>>>,
}

impl PostgresSink {
    pub fn open(database: &Database, table: &Table, replace: &Replace) -> Self {
        let database = database.clone();
        let shape = Shape::of(table, column_type);
        let given = shape.given_places();
        let replaces = *replace != Replace::Nothing;
        let (text, pieces) = mpsc::channel(4);
        let pieces = pieces.map(Ok).chain(futures::stream::iter([Err(Error::interrupted())]));
        let pieces = pieces
            .map(Result::transpose)
            .take_while(|it| std::future::ready(it.is_some()))
            .filter_map(std::future::ready);
        let done = spawn(async move {
            let client = database.connect("write").await?;
            let write = async {
                client.batch_execute(BEGIN).await?;
                let target = Target::open(&database, &client, &shape).await?;
                target.check_key().await?;
                if replaces {
                    target.empty().await?;
                }
                let mut pieces = pin!(pieces.peekable());
                if pieces.as_mut().peek().await.is_some() {
                    target.add(pieces).await?;
                }
                Done::Ok(client.batch_execute("COMMIT").await?)
            };
            write.await.map_err(|failure| failure.into_error("write", &database))
        });
        Self { text, given, done: Some(done) }
    }

    fn send(&mut self, piece: Option<Bytes>) -> Result<()> {
        let is_last = piece.is_none();
        match futures::executor::block_on(self.text.send(piece)) {
            Ok(()) if !is_last => Ok(()),
            _ => self.done.take().map_or(Err(Error::interrupted()), futures::executor::block_on),
        }
    }
}

impl Sink for PostgresSink {
    fn write(&mut self, batch: &RecordBatch) -> Result<()> {
        self.send(Some(csv(&batch.project(&self.given)?)?))
    }

    fn commit(mut self: Box<Self>) -> Result<()> {
        self.send(None)
    }
}
