//! What the sources of all connectors share.
//!
//! A source is a task that sends [`Event`]s through a short channel, so a slow reader slows it.

pub mod chunk;
pub mod commit;
pub mod context;
mod event;
pub mod messages;
pub mod position;
mod read_options;
pub mod spool;
pub mod write_ahead_log;

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::task::{Context, Poll};
use std::time::Instant;

pub use crate::connectors::file::entry::FileEntry;
pub use crate::connectors::file::source::fingerprint::{Checksum, FileFingerprint};
pub use chunk::{Chunk, Content, FindRecordEnd};
pub use event::{Ending, Event, FileHead, InputFailure, InputId};
pub use messages::Framing;
pub use position::{FilePosition, Position, RestoredInput, StreamStart};
pub use read_options::ReadOptions;
pub use spool::Spool;
use tokio::sync::mpsc;
use tokio_util::task::AbortOnDropHandle;
pub use write_ahead_log::{LogEnd, LoggedEvents, WriteAheadLog};

use crate::connectors::{SourceContext, TableScan};
use crate::{Error, Result};

/// A running source. Dropping it stops it.
pub struct Source {
    peeked: VecDeque<Event>,
    events: mpsc::Receiver<Result<Event>>,
    _task: AbortOnDropHandle<()>,
}

impl Source {
    /// Reads these files to their ends.
    pub fn files(files: Vec<FileEntry>, read_options: ReadOptions) -> Self {
        Self::spawn(read_options, |output| crate::connectors::file::source::read::read_all(files, output))
    }

    /// Reads `range` of one file, and gives it that `ending` or leaves it open.
    pub fn piece(
        entry: FileEntry,
        range: std::ops::Range<u64>,
        ending: Option<Ending>,
        read_options: ReadOptions,
    ) -> Self {
        Self::spawn(read_options, async move |output| {
            let input = output.open(&entry.name).await?;
            output.send(Event::Behind(input, Box::new(entry.clone()))).await?;
            crate::connectors::file::source::read::send_piece(
                &entry,
                range,
                crate::connectors::object_store::source::begin(&entry, &output.read_options),
                input,
                &output,
            )
            .await?;
            output.send(ending.map_or(Event::CaughtUp(input), |ending| Event::Ended(input, ending))).await
        })
    }

    /// Runs a connector's `scan`.
    pub fn scan(scan: Arc<dyn TableScan>, read_options: ReadOptions) -> Self {
        Self::spawn(read_options, async move |output| {
            scan.run(SourceContext::new(output, StreamStart::default())).await
        })
    }

    /// The same events, each written to `log` first. See [`WriteAheadLog::record`].
    pub fn logged(self, log: Arc<WriteAheadLog>, end: LogEnd, read_options: ReadOptions) -> Self {
        Self::spawn(read_options, |output| log.record(self, end, output))
    }

    pub fn spawn<F>(read_options: ReadOptions, run: impl FnOnce(SourceOutput) -> F) -> Self
    where
        F: Future<Output = Result<()>> + Send + 'static,
    {
        let (sender, events) = mpsc::channel(8);
        let work = run(SourceOutput { sender: sender.clone(), inputs: Arc::default(), read_options });
        let task = tokio::spawn(async move {
            if let Err(error) = work.await {
                let _ = sender.send(Err(error)).await;
            }
        });
        Self { peeked: VecDeque::new(), events, _task: AbortOnDropHandle::new(task) }
    }

    pub fn poll_next(&mut self, cx: &mut Context) -> Poll<Option<Result<Event>>> {
        match self.peeked.pop_front() {
            Some(event) => Poll::Ready(Some(Ok(event))),
            None => self.events.poll_recv(cx),
        }
    }

    /// Waits for more bytes and shows them. They are still delivered in their turn. It may be cancelled.
    pub async fn peek(&mut self) -> Result<Option<(InputId, Chunk)>> {
        while let Some(event) = self.events.recv().await {
            self.peeked.push_back(event?);
            if let Some(Event::Data(input, chunk, ..)) = self.peeked.back() {
                return Ok(Some((*input, chunk.clone())));
            }
        }
        Ok(None)
    }
}

/// The sending half of a source.
#[derive(Clone)]
pub struct SourceOutput {
    pub sender: mpsc::Sender<Result<Event>>,
    /// The number for the next new input.
    pub inputs: Arc<AtomicU64>,
    pub read_options: ReadOptions,
}

impl SourceOutput {
    pub async fn send(&self, event: Event) -> Result<()> {
        self.sender.send(Ok(event)).await.map_err(|_| Error::interrupted())
    }

    pub async fn open(&self, name: &str) -> Result<InputId> {
        let input = InputId(self.inputs.fetch_add(1, Ordering::Relaxed));
        self.send(Event::Opened(input, name.into())).await?;
        Ok(input)
    }

    pub async fn data(&self, input: InputId, chunk: Chunk) -> Result<()> {
        self.send(Event::Data(input, chunk, None, Instant::now())).await
    }
}
