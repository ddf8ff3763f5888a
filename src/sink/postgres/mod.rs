//! Writes to a table of PostgreSQL, with `COPY`. Each is one transaction.

pub mod job;

use std::pin::pin;
use std::sync::Arc;

use bytes::Bytes;
use datafusion::arrow::array::{ArrayRef, AsArray, RecordBatch, StringArray};
use datafusion::arrow::datatypes::DataType;
use futures::channel::mpsc;
use futures::future::RemoteHandle;
use futures::{SinkExt, Stream, StreamExt};
use tokio_postgres::Client;

use super::shape::Shape;
use super::{Replace, Sink};
use crate::catalog::Table;
use crate::format::TextWriter;
use crate::operator::Changes;
use crate::remote::postgres::{Database, Failure, quoted};
use crate::remote::spawn;
use crate::{Error, Result};

/// The comment on the tables that weir made.
const OWN_MARK: &str = "made by weir";

const PIECE_ROWS: usize = 8192;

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
        DataType::Timestamp(..) => "timestamptz",
        DataType::Binary => "bytea",
        nested if nested.is_nested() => "jsonb",
        _ => "text",
    };
    name.to_owned()
}

fn csv(batch: &RecordBatch) -> Result<Bytes> {
    let hex = |bytes: &[u8]| bytes.iter().fold("\\x".to_owned(), |text, byte| text + &format!("{byte:02x}"));
    let column = |(place, values): (usize, &ArrayRef)| match values.as_binary_opt::<i32>() {
        Some(values) => {
            (place.to_string(), Arc::new(values.iter().map(|it| it.map(hex)).collect::<StringArray>()) as ArrayRef)
        }
        None => (place.to_string(), values.clone()),
    };
    let (batch, mut text) = (RecordBatch::try_from_iter(batch.columns().iter().enumerate().map(column))?, Vec::new());
    TextWriter::with_marked_nulls(batch.schema()).rows(&batch, &mut text).map(|()| text.into())
}

fn pieces<'a>(batches: impl IntoIterator<Item = &'a RecordBatch>) -> impl Stream<Item = Result<Bytes>> {
    let cut = |batch: &RecordBatch| {
        (0..batch.num_rows())
            .step_by(PIECE_ROWS)
            .map(|at| batch.slice(at, PIECE_ROWS.min(batch.num_rows() - at)))
            .collect::<Vec<_>>()
    };
    futures::stream::iter(batches.into_iter().flat_map(cut).collect::<Vec<_>>()).map(|piece| csv(&piece))
}

/// A table in an open transaction.
struct Target<'a> {
    client: &'a Client,
    database: &'a Database,
    name: String,
    /// The written columns as the table spells them, and those of the key.
    columns: Vec<String>,
    key: Vec<String>,
    is_new: bool,
}

impl<'a> Target<'a> {
    /// Begins the transaction, and makes the table if it is absent.
    async fn begin(database: &'a Database, client: &'a Client, shape: &Shape) -> Done<Self> {
        let (name, actual) = (database.name(""), database.columns(client).await?);
        let spell = |(own, _): &(String, String)| {
            let found = actual
                .iter()
                .find(|it| it.0 == *own)
                .or_else(|| actual.iter().find(|it| it.0.to_lowercase() == own.to_lowercase()));
            quoted(&found.map_or(own.to_lowercase(), |it| it.0.clone()))
        };
        let columns: Vec<_> = shape.columns.iter().map(spell).collect();
        let key: Vec<_> = shape.key.iter().map(|&place| columns[place].clone()).collect();
        client.batch_execute("BEGIN").await?;
        if actual.is_empty() {
            let typed = columns.iter().zip(&shape.columns).map(|(name, (_, kind))| format!("{name} {kind}"));
            let elements: Vec<_> =
                typed.chain((!key.is_empty()).then(|| format!("PRIMARY KEY ({})", key.join(", ")))).collect();
            client
                .batch_execute(&format!(
                    "CREATE TABLE {name} ({}); COMMENT ON TABLE {name} IS '{OWN_MARK}'",
                    elements.join(", ")
                ))
                .await?;
        }
        Ok(Self { client, database, name, columns, key, is_new: actual.is_empty() })
    }

    async fn run(&self, sql: String) -> Done<i64> {
        Ok(self.client.execute(&sql, &[]).await? as i64)
    }

    async fn copy(&self, table: &str, text: impl Stream<Item = Result<Bytes>>) -> Done<i64> {
        let copy = format!("COPY {table} ({}) FROM STDIN (FORMAT csv, NULL '\\N')", self.columns.join(", "));
        let (mut sink, mut text) = (pin!(self.client.copy_in(&copy).await?), pin!(text));
        while let Some(piece) = text.next().await {
            sink.send(piece?).await?;
        }
        Ok(sink.finish().await? as i64)
    }

    /// Puts rows into a table that lasts for the transaction, in which `_weir_order` numbers them.
    async fn stage(&self, table: &str, text: impl Stream<Item = Result<Bytes>>) -> Done {
        let (columns, name) = (self.columns.join(", "), &self.name);
        let create = format!(
            "DROP TABLE IF EXISTS pg_temp.{table};
             CREATE TEMP TABLE {table} ON COMMIT DROP AS SELECT {columns} FROM {name} LIMIT 0;
             ALTER TABLE {table} ADD _weir_order bigserial"
        );
        self.client.batch_execute(&create).await?;
        self.copy(table, text).await?;
        self.run(format!("ANALYZE {table} ({})", self.key.join(", "))).await.map(drop)
    }

    fn same_key(&self, one: &str, other: &str) -> String {
        self.key.iter().map(|column| format!("{one}.{column} = {other}.{column}")).collect::<Vec<_>>().join(" AND ")
    }

    /// Puts the `rows` of a query in the place of those with their keys, and gives how many that adds.
    async fn upsert(&self, rows: &str) -> Done<i64> {
        let (name, columns) = (&self.name, self.columns.join(", "));
        let updates: Vec<_> = self.columns.iter().map(|column| format!("{column} = new.{column}")).collect();
        self.run(format!(
            "UPDATE {name} own SET {} FROM ({rows}) new WHERE {}",
            updates.join(", "),
            self.same_key("own", "new")
        ))
        .await?;
        let absent = format!("NOT EXISTS (SELECT FROM {name} own WHERE {})", self.same_key("own", "new"));
        self.run(format!("INSERT INTO {name} ({columns}) SELECT {columns} FROM ({rows}) new WHERE {absent}")).await
    }

    /// Appends or upserts, and gives how many rows that adds. Of rows with one key, the last stays.
    async fn add(&self, text: impl Stream<Item = Result<Bytes>>) -> Done<i64> {
        if self.key.is_empty() {
            return self.copy(&self.name, text).await;
        }
        self.stage("_weir_new", text).await?;
        let key = self.key.join(", ");
        self.upsert(&format!("SELECT DISTINCT ON ({key}) * FROM _weir_new ORDER BY {key}, _weir_order DESC")).await
    }

    async fn change(&self, changes: &Changes) -> Done<i64> {
        if changes.is_empty() {
            return Ok(0);
        }
        let added = self.add(pieces(&changes.inserted)).await?;
        if changes.deleted.is_empty() {
            return Ok(added);
        }
        // A row that is replaced keeps its other columns, so only keys that go for good are deleted.
        self.stage("_weir_gone", pieces(&changes.deleted)).await?;
        let is_gone = format!(
            "{} AND NOT EXISTS (SELECT FROM _weir_new new WHERE {})",
            self.same_key("own", "gone"),
            self.same_key("new", "gone")
        );
        Ok(added - self.run(format!("DELETE FROM {} own USING _weir_gone gone WHERE {is_gone}", self.name)).await?)
    }

    /// Notes how the rows that `open` is about to touch stand.
    async fn note_undo(&self, open: &Changes) -> Done {
        let (undo, name, columns) = (self.database.name("_weir_open_"), &self.name, self.columns.join(", "));
        self.run(format!("CREATE TABLE {undo} AS SELECT NULL::boolean AS _weir_stood, {columns} FROM {name} LIMIT 0"))
            .await?;
        self.copy(&undo, pieces(open.batches())).await?;
        if !self.key.is_empty() {
            let is_touched = format!("EXISTS (SELECT FROM {undo} came WHERE {})", self.same_key("own", "came"));
            self.run(format!("INSERT INTO {undo} SELECT true, {columns} FROM {name} own WHERE {is_touched}")).await?;
        }
        Ok(())
    }

    /// Takes the open rows of the last write back, and gives how many rows that adds.
    async fn undo(&self) -> Done<i64> {
        let (undo, name, columns) = (self.database.name("_weir_open_"), &self.name, self.columns.join(", "));
        let added = if self.key.is_empty() {
            let numbered = format!(
                "SELECT tableoid, ctid, ROW({columns})::text AS row, row_number() OVER (PARTITION BY ROW({columns})::text) FROM {name} WHERE ROW({columns})::text IN (SELECT ROW({columns})::text FROM {undo})"
            );
            let counted = format!("SELECT ROW({columns})::text AS row, count(*) FROM {undo} GROUP BY 1");
            -self.run(format!("DELETE FROM {name} WHERE (tableoid, ctid) IN (SELECT tableoid, ctid FROM ({numbered}) own JOIN ({counted}) came USING (row) WHERE row_number <= count)")).await?
        } else {
            let came = format!(
                "{} AND NOT EXISTS (SELECT FROM {undo} old WHERE old._weir_stood AND {})",
                self.same_key("own", "came"),
                self.same_key("old", "came")
            );
            let removed = self.run(format!("DELETE FROM {name} own USING {undo} came WHERE {came}")).await?;
            self.upsert(&format!("SELECT * FROM {undo} WHERE _weir_stood")).await? - removed
        };
        self.run(format!("DROP TABLE {undo}")).await.map(|_| added)
    }
}

pub struct PostgresSink {
    /// `None` ends the rows. Without it, the transaction is rolled back.
    text: mpsc::Sender<Option<Bytes>>,
    done: Option<RemoteHandle<Result<()>>>,
}

impl PostgresSink {
    pub fn open(database: &Database, table: &Table, replace: &Replace) -> Self {
        let (database, shape, replaces) =
            (database.clone(), Shape::of(table, column_type), *replace != Replace::Nothing);
        let (text, pieces) = mpsc::channel(4);
        let pieces = pieces.map(Ok).chain(futures::stream::iter([Err(Error::interrupted())]));
        let pieces = pieces
            .map(Result::transpose)
            .take_while(|it| std::future::ready(it.is_some()))
            .filter_map(std::future::ready);
        let done = spawn(async move {
            let client = database.connect("write").await?;
            let write = async {
                let target = Target::begin(&database, &client, &shape).await?;
                if replaces && !target.is_new {
                    let comment = client
                        .query_one("SELECT obj_description(to_regclass($1), 'pg_class')", &[&target.name])
                        .await?;
                    if comment.get::<_, Option<&str>>(0) != Some(OWN_MARK) {
                        return Err(super::not_own_table(&database).into());
                    }
                    target.run(format!("DELETE FROM {}", target.name)).await?;
                }
                target.add(pieces).await?;
                Done::Ok(client.batch_execute("COMMIT").await?)
            };
            write.await.map_err(|failure| failure.into_error("write", &database))
        });
        Self { text, done: Some(done) }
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
        self.send(Some(csv(batch)?))
    }

    fn commit(mut self: Box<Self>) -> Result<()> {
        self.send(None)
    }
}
