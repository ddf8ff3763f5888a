//! A bounded write to PostgreSQL. Its transaction runs on the network's threads, and gets the rows through a channel.

use std::pin::pin;

use bytes::Bytes;
use datafusion::arrow::array::RecordBatch;
use futures::channel::mpsc;
use futures::executor::block_on;
use futures::future::RemoteHandle;
use futures::{SinkExt, Stream, StreamExt};
use tokio_postgres::Client;

use super::Done;
use super::target::{BEGIN, PostgresTarget};
use super::text::csv;
use crate::connectors::database::Shape;
use crate::connectors::postgres::client::Database;
use crate::connectors::remote::spawn;
use crate::connectors::sink::{BatchSink, Replace};
use crate::{Error, Result};

/// How many batches may wait for the server.
const CHANNEL_BATCHES: usize = 4;

enum Message {
    Rows(Bytes),
    Commit,
}

pub struct PostgresBatchSink {
    /// If it closes before [`Message::Commit`], the transaction is rolled back.
    messages: mpsc::Sender<Message>,
    /// The indices of the columns that get values.
    given: Vec<usize>,
    transaction: Option<RemoteHandle<Result<()>>>,
}

impl PostgresBatchSink {
    pub fn open(database: Database, shape: Shape, replace: &Replace) -> Self {
        let given = shape.given();
        let replaces_rows = *replace != Replace::Nothing;
        let (messages, receiver) = mpsc::channel(CHANNEL_BATCHES);
        let transaction = spawn(async move {
            let client = database.connect("write").await?;
            let written = write(&database, &client, &shape, replaces_rows, rows_until_commit(receiver)).await;
            written.map_err(|failure| failure.into_error("write", &database))
        });
        Self { messages, given, transaction: Some(transaction) }
    }

    /// Waits for the transaction to end, and returns how it has.
    fn outcome(&mut self) -> Result<()> {
        match self.transaction.take() {
            Some(transaction) => block_on(transaction),
            None => Err(Error::interrupted()),
        }
    }
}

/// The rows among `messages`. They end in an error unless they end in a commit.
fn rows_until_commit(messages: mpsc::Receiver<Message>) -> impl Stream<Item = Result<Bytes>> {
    let rows = futures::stream::unfold(messages, |mut messages| async move {
        match messages.next().await {
            Some(Message::Rows(text)) => Some((Ok(text), messages)),
            Some(Message::Commit) => None,
            None => Some((Err(Error::interrupted()), messages)),
        }
    });
    rows.fuse()
}

async fn write(
    database: &Database,
    client: &Client,
    shape: &Shape,
    replaces_rows: bool,
    rows: impl Stream<Item = Result<Bytes>>,
) -> Done {
    client.batch_execute(BEGIN).await?;
    let target = PostgresTarget::open(database, client, shape).await?;
    target.check_key().await?;
    if replaces_rows {
        target.empty().await?;
    }
    let mut rows = pin!(rows.peekable());
    if rows.as_mut().peek().await.is_some() {
        target.add(rows).await?;
    }
    Ok(client.batch_execute("COMMIT").await?)
}

impl BatchSink for PostgresBatchSink {
    fn write(&mut self, batch: &RecordBatch) -> Result<()> {
        let text = csv(&batch.project(&self.given)?)?;
        if block_on(self.messages.send(Message::Rows(text))).is_err() {
            return self.outcome();
        }
        Ok(())
    }

    fn commit(mut self: Box<Self>) -> Result<()> {
        // If the channel is closed, the transaction has failed, and the outcome says why.
        let _ = block_on(self.messages.send(Message::Commit));
        self.outcome()
    }
}
