//! What a running script gives: the rows of each of its queries.

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use datafusion::arrow::array::{ArrayRef, RecordBatch};
use datafusion::arrow::compute::SortOptions;
use datafusion::arrow::datatypes::{DataType, Field, Schema, SchemaRef};
use datafusion::common::ScalarValue;
use futures::Stream;
use tokio::sync::mpsc;
use tokio_util::task::AbortOnDropHandle;
use weir_core::Changes;
pub use weir_core::ResultKind;
use weir_core::batch::batch_of;

use crate::Result;

/// A running script: a stream of its queries, each as it starts. Dropping it stops the script.
///
/// The stream ends when the script does, after an error if it failed. Streaming queries run
/// together, so read their [`Rows`] at the same time.
#[derive(Debug)]
pub struct Run {
    pub(crate) queries: mpsc::Receiver<Result<Rows>>,
    pub(crate) _task: AbortOnDropHandle<()>,
}

impl Stream for Run {
    type Item = Result<Rows>;

    fn poll_next(mut self: Pin<&mut Self>, cx: &mut Context) -> Poll<Option<Self::Item>> {
        self.queries.poll_recv(cx)
    }
}

/// What one micro-batch did to a result.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Update {
    /// The new rows or changes. There may be none.
    pub batches: Vec<RecordBatch>,
    /// With [`Options::show_open_rows`](crate::Options), the rows that are not final yet, if they changed.
    pub open: Option<Vec<RecordBatch>>,
    /// How many input rows the session had read.
    pub rows_read: u64,
}

/// The result of one query, as a stream of Arrow batches. Dropping it ends that query alone.
///
/// The query waits while its rows are not read, and so do its sources.
#[derive(Debug)]
pub struct Rows {
    schema: SchemaRef,
    kind: ResultKind,
    pub(crate) order: Vec<(usize, SortOptions)>,
    updates: mpsc::Receiver<Result<Update>>,
    current: std::vec::IntoIter<RecordBatch>,
    /// The script, where nothing else keeps it running.
    pub(crate) run: Option<Box<Run>>,
}

impl Rows {
    /// The columns of every batch.
    pub fn schema(&self) -> &SchemaRef {
        &self.schema
    }

    /// Whether the query is bounded, and whether it may retract rows.
    pub fn kind(&self) -> ResultKind {
        self.kind
    }

    /// For changing rows, the columns that the query orders them by. They count from the one after `_op`.
    pub fn order(&self) -> &[(usize, SortOptions)] {
        &self.order
    }

    /// The next micro-batch as a whole, for readers that must not show half of one.
    pub async fn next_update(&mut self) -> Option<Result<Update>> {
        self.updates.recv().await
    }
}

impl Stream for Rows {
    type Item = Result<RecordBatch>;

    fn poll_next(mut self: Pin<&mut Self>, cx: &mut Context) -> Poll<Option<Self::Item>> {
        loop {
            if let Some(batch) = self.current.next() {
                return Poll::Ready(Some(Ok(batch)));
            }
            let Some(update) = ready!(self.updates.poll_recv(cx)) else { return Poll::Ready(None) };
            self.current = update?.batches.into_iter();
        }
    }
}

/// The column that says whether a row of an updating result is an `insert` or a `delete`.
pub(crate) const OPERATION_COLUMN: &str = "_op";

/// The sending half of [`Rows`].
#[derive(Debug)]
pub(crate) struct ResultSender {
    schema: SchemaRef,
    kind: ResultKind,
    updates: mpsc::Sender<Result<Update>>,
}

impl ResultSender {
    /// A result with the columns of `schema` under these `names`.
    pub fn new(schema: &Schema, names: &[String], kind: ResultKind) -> (Self, Rows) {
        let operation = (kind == ResultKind::Changing).then(|| Field::new(OPERATION_COLUMN, DataType::Utf8View, false));
        let columns =
            schema.fields().iter().zip(names).map(|(field, name)| Field::new(name, field.data_type().clone(), true));
        let schema = Arc::new(Schema::new(operation.into_iter().chain(columns).collect::<Vec<_>>()));
        let (sender, updates) = mpsc::channel(2);
        let rows = Rows {
            schema: schema.clone(),
            kind,
            order: Vec::new(),
            updates,
            current: Vec::new().into_iter(),
            run: None,
        };
        (Self { schema, kind, updates: sender }, rows)
    }

    /// Hands over a micro-batch, and says whether anyone still reads.
    pub async fn send(&self, changes: Changes, open: Option<Vec<RecordBatch>>, rows_read: u64) -> Result<bool> {
        let mut batches = self.label(changes.deleted, "delete")?;
        batches.extend(self.label(changes.inserted, "insert")?);
        let open = open.map(|open| self.label(open, "insert")).transpose()?;
        Ok(self.updates.send(Ok(Update { batches, open, rows_read })).await.is_ok())
    }

    fn label(&self, batches: Vec<RecordBatch>, operation: &str) -> Result<Vec<RecordBatch>> {
        let label = |batch: RecordBatch| {
            let mut columns: Vec<ArrayRef> = batch.columns().to_vec();
            if self.kind == ResultKind::Changing {
                columns.insert(0, ScalarValue::Utf8View(Some(operation.into())).to_array_of_size(batch.num_rows())?);
            }
            batch_of(&self.schema, columns, batch.num_rows())
        };
        batches.into_iter().filter(|batch| batch.num_rows() > 0).map(label).collect()
    }

    /// Completes when nobody reads any more.
    pub fn closed(&self) -> impl Future<Output = ()> + use<> {
        let updates = self.updates.clone();
        async move { updates.closed().await }
    }

    /// Ends the result, so that a reader cannot take a failed one for whole.
    pub async fn finish(self, result: Result<()>) {
        if let Err(error) = result {
            let _ = self.updates.send(Err(error)).await;
        }
    }
}
