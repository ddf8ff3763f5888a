//! What a connector's source sends its data through.
//!
//! A source has one or more inputs, each with its own order and its own share in the watermark. An input is a
//! [`Partition`] if it can be read again from a position, and else a [`Connection`].

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Instant;

use datafusion::arrow::array::RecordBatch;
use datafusion::arrow::compute::concat_batches;
use serde::Serialize;
use serde::de::DeserializeOwned;
use weir_core::Changes;

use super::messages::MessageBuffer;
use super::position::{Position, StreamStart};
use super::{Chunk, Ending, Event, InputId, SourceOutput};
use crate::{Error, Result};

/// What weir gives a running source. Each send waits while the job is behind, which is the backpressure, and fails
/// once the job has stopped.
pub struct SourceContext {
    pub(crate) output: SourceOutput,
    pub(crate) start: StreamStart,
}

impl SourceContext {
    pub(crate) fn new(output: SourceOutput, start: StreamStart) -> Self {
        output.inputs.store(start.next_input, Ordering::Relaxed);
        Self { output, start }
    }

    /// Whether to wait for more at the end of what exists now. It is false for `--drain`, `--batch` and scans.
    pub fn follows(&self) -> bool {
        self.output.read_options.follow
    }

    /// Whether to skip what the partitions hold now, since this is the first run of a stream with `start = 'latest'`.
    /// [Skip](Partition::skip_to) each to its end, so that a later run goes on from there.
    pub fn starts_at_end(&self) -> bool {
        self.output.read_options.from_end
    }

    /// Opens the partitions with these `names`. A checkpoint knows each by its name, and bad rows are reported under it.
    ///
    /// The first call must name all that exist, so that none is overtaken by the watermark. Later calls add new ones.
    pub async fn open_partitions(&mut self, names: &[impl AsRef<str> + Sync]) -> Result<Vec<Partition>> {
        let mut partitions = Vec::new();
        for name in names {
            let name = name.as_ref();
            let restored = self.start.inputs.extract_if(.., |_, input| input.name == name).next();
            let (input, position) = match restored {
                Some((input, restored)) => (input, restored.position),
                None => (self.output.open(name).await?, Position::default()),
            };
            self.output.send(Event::Lagging(input)).await?;
            partitions.push(Partition { output: self.output.clone(), input, position, is_caught_up: false });
        }
        // One that is gone keeps its position in case it comes back, and holds no other back.
        let missing: Vec<InputId> = self.start.inputs.keys().copied().collect();
        for input in missing {
            self.output.send(Event::CaughtUp(input)).await?;
        }
        self.output.send(Event::CaughtUp(InputId::ALL)).await?;
        Ok(partitions)
    }

    /// Opens an input that cannot be read again. Bad rows are reported under its `name`.
    pub async fn open_connection(&self, name: &str) -> Result<Connection> {
        let input = self.output.open(name).await?;
        // It has nothing until its peer sends it.
        self.output.send(Event::CaughtUp(input)).await?;
        Ok(Connection { output: self.output.clone(), input })
    }
}

/// An input that can be read again from a position. A checkpoint covers the data and the position of a send together.
///
/// It holds the watermark back from its opening, and from each send, until it has [caught up](Self::caught_up).
pub struct Partition {
    output: SourceOutput,
    input: InputId,
    position: Position,
    is_caught_up: bool,
}

impl Partition {
    /// The position to go on from, as the checkpoint had it. `None` if there is none, as in a first run.
    pub fn start_position<P: DeserializeOwned>(&self) -> Result<Option<P>> {
        if self.position.is_empty() {
            return Ok(None);
        }
        self.position.get().map(Some)
    }

    /// Sends messages, each with the position to go on from after it. Many at a time are faster than one.
    pub async fn send_messages<M, P>(&mut self, messages: &[(M, P)]) -> Result<()>
    where
        M: AsRef<[u8]> + Sync,
        P: Serialize + Sync,
    {
        let mut buffer = MessageBuffer::default();
        for (index, (message, position)) in messages.iter().enumerate() {
            let message = message.as_ref();
            if message.trim_ascii().is_empty() {
                buffer.push_empty("the message is blank".to_owned());
            } else {
                buffer.push(message);
            }
            if buffer.is_full() || index + 1 == messages.len() {
                self.send(buffer.take(None), Position::new(position)?).await?;
            }
        }
        Ok(())
    }

    /// Sends rows, with the position to go on from after them.
    pub async fn send_rows(&mut self, rows: RecordBatch, position: &(impl Serialize + Sync)) -> Result<()> {
        let size = rows.get_array_memory_size();
        self.send(Chunk::Rows(Arc::new(move || Ok(rows.clone())), size), Position::new(position)?).await
    }

    /// Sends deletes and inserts, with the position to go on from after them. They take effect together, so no result
    /// shows half of an update.
    ///
    /// - The table's payload must be [changes](crate::connectors::Payload::Changes), and all batches have one schema.
    /// - A delete has every column of a row that this partition has inserted, earlier or in the same `changes`, and has
    ///   not deleted since. It removes one copy of that row.
    pub async fn send_changes(&mut self, changes: Changes, position: &(impl Serialize + Sync)) -> Result<()> {
        let Some(schema) = changes.batches().next().map(RecordBatch::schema) else {
            return self.skip_to(position).await;
        };
        if changes.batches().any(|batch| batch.schema_ref().fields() != schema.fields()) {
            return Err(Error::new("a source has sent changes whose batches have different columns"));
        }
        let delete_count = changes.deleted.iter().map(RecordBatch::num_rows).sum();
        let rows = concat_batches(&schema, changes.batches())?;
        self.send(Chunk::Changes(rows, delete_count), Position::new(position)?).await
    }

    /// Moves on to `position` without data, such as over what is not to be read.
    pub async fn skip_to(&mut self, position: &(impl Serialize + Sync)) -> Result<()> {
        self.send(MessageBuffer::default().take(None), Position::new(position)?).await
    }

    /// Says that all that it has now has been sent, so that it may become idle.
    pub async fn caught_up(&mut self) -> Result<()> {
        if !self.is_caught_up {
            self.is_caught_up = true;
            self.output.send(Event::CaughtUp(self.input)).await?;
        }
        Ok(())
    }

    async fn send(&mut self, chunk: Chunk, position: Position) -> Result<()> {
        if self.is_caught_up {
            self.is_caught_up = false;
            self.output.send(Event::Lagging(self.input)).await?;
        }
        self.output.send(Event::Data(self.input, chunk, Some(position), Instant::now())).await
    }
}

/// An input of bytes that cannot be read again.
pub struct Connection {
    output: SourceOutput,
    pub(crate) input: InputId,
}

impl Connection {
    /// Sends its next bytes, which need not end at a line end.
    pub async fn send(&self, bytes: Vec<u8>) -> Result<()> {
        self.output.data(self.input, Chunk::Bytes(bytes.into())).await
    }

    /// Ends it in good order, so that a last line with no line end is a row.
    pub async fn close(self) -> Result<()> {
        self.output.send(Event::Ended(self.input, Ending::Complete)).await
    }
}
