//! What the sources of all connectors share.
//!
//! A source is a task that sends [`Event`]s through a short channel, so a slow reader slows it.

pub mod chunk;
pub mod commit;
pub mod context;
pub mod log;
pub mod messages;
pub mod position;
pub mod spool;

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::task::{Context, Poll};
use std::time::Instant;

pub use crate::connectors::file::entry::FileEntry;
#[cfg(feature = "cluster")]
pub use crate::connectors::file::listing::is_replaceable_part;
pub use crate::connectors::file::listing::{REPLACEABLE, is_left_out, is_own_part};
pub use crate::connectors::file::replayed::open_for_replay;
#[cfg(feature = "cluster")]
pub use crate::connectors::file::source::files::record_end_before;
pub use crate::connectors::file::source::rotation::{Checksum, FileFingerprint};
pub use crate::connectors::sqlite::source::sqlite_name;
pub use crate::formats::{Coding, Compression, START_BYTES};
pub use chunk::{Chunk, Content, Cut};
pub use log::{Backlog, Log, LogEnd};
pub use messages::Framing;
pub use position::{FilePosition, Position, RestoredInput, StreamStart};
use serde::{Deserialize, Serialize};
pub use spool::Spool;
use tokio::sync::mpsc;
use tokio_util::task::AbortOnDropHandle;

use crate::connectors::{SourceContext, TableScan};
use crate::{Error, Result};

/// One file, partition or connection of a source.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub struct InputId(pub u64);

impl InputId {
    /// Stands for all the files or partitions that a source had at its start. It has caught up once they are all known.
    pub const ALL: Self = Self(u64::MAX);
}

/// How an input came to its end.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Ending {
    /// All of it was read, so a last line with no line end is whole.
    Complete,
    /// It was cut off, so such a line may be half a row.
    Cut,
    /// Its last line counts as whole, but its position is kept, and it may get more.
    ForNow,
}

/// What has kept one file from being read.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Trouble {
    /// It cannot be opened now, and is tried again.
    Unavailable,
    /// The rest of it cannot be read, unless it changes.
    Damaged,
    /// It went before the rest of it was read.
    Lost,
}

/// What happens at a source, in order.
pub enum Event {
    /// An input exists, under this name. Its bytes may come much later.
    Opened(InputId, Arc<str>),
    /// The input's next chunk, the position after it if the input is a partition, and when it was received.
    Data(InputId, Chunk, Option<Position>, Instant),
    /// The file's rows so far are skipped. It has their first bytes, where a header may be, and their fingerprint.
    Skipped(InputId, Chunk, FileFingerprint),
    /// The input is a file, which has changed to this and may have more to read.
    Behind(InputId, Box<FileEntry>),
    /// The input is not text, and its file is known by this checksum.
    Checksummed(InputId, Checksum),
    /// The input cannot be read on. Others can, so it is for the reader to say whether that ends the work.
    Failed(InputId, Trouble, Error),
    /// The input is a partition, and may have more that has not been sent yet.
    Lagging(InputId),
    /// The input has nothing more for now.
    CaughtUp(InputId),
    Ended(InputId, Ending),
}

impl Event {
    pub fn input_mut(&mut self) -> &mut InputId {
        let (Self::Opened(input, _)
        | Self::Data(input, ..)
        | Self::Skipped(input, ..)
        | Self::Behind(input, _)
        | Self::Checksummed(input, _)
        | Self::Failed(input, ..)
        | Self::Lagging(input)
        | Self::CaughtUp(input)
        | Self::Ended(input, _)) = self;
        input
    }
}

/// Cuts a whole file of a binary format into chunks of rows.
pub type Pieces = Arc<dyn Fn(&FileEntry) -> std::io::Result<Vec<Chunk>> + Send + Sync>;

/// How a source is read.
#[derive(Clone)]
pub struct Reading {
    /// Whether to wait for more at the end of what is there now.
    pub follow: bool,
    /// Whether the files are looked at only once, even if they are then left open as followed ones are.
    pub is_once: bool,
    /// Whether to skip what the inputs hold at the start.
    pub from_end: bool,
    pub cut: Cut,
    pub syntax: weir_decode::Syntax,
    pub coding: Coding,
    /// `None` for a format of text.
    pub pieces: Option<Pieces>,
}

/// A running source. Dropping it stops it.
pub struct Source {
    peeked: VecDeque<Event>,
    events: mpsc::Receiver<Result<Event>>,
    _task: AbortOnDropHandle<()>,
}

impl Source {
    /// Reads these files to their ends.
    pub fn files(files: Vec<FileEntry>, reading: Reading) -> Self {
        Self::spawn(reading, |outlet| crate::connectors::file::source::files::read_all(files, outlet))
    }

    /// Reads `range` of one file, and gives it that `ending` or leaves it open.
    pub fn piece(entry: FileEntry, range: std::ops::Range<u64>, ending: Option<Ending>, reading: Reading) -> Self {
        Self::spawn(reading, async move |outlet| {
            let input = outlet.open(&entry.name).await?;
            outlet.send(Event::Behind(input, Box::new(entry.clone()))).await?;
            crate::connectors::file::source::files::send_piece(
                &entry,
                range,
                crate::connectors::object_store::source::begin(&entry, &outlet.reading),
                input,
                &outlet,
            )
            .await?;
            outlet.send(ending.map_or(Event::CaughtUp(input), |ending| Event::Ended(input, ending))).await
        })
    }

    /// Runs a connector's `scan`.
    pub fn scan(scan: Arc<dyn TableScan>, reading: Reading) -> Self {
        Self::spawn(reading, async move |outlet| scan.run(SourceContext::new(outlet, StreamStart::default())).await)
    }

    /// The same events, each written to `log` first. See [`Log::record`].
    pub fn logged(self, log: Arc<Log>, end: LogEnd, reading: Reading) -> Self {
        Self::spawn(reading, |outlet| log.record(self, end, outlet))
    }

    pub fn spawn<F>(reading: Reading, run: impl FnOnce(Outlet) -> F) -> Self
    where
        F: Future<Output = Result<()>> + Send + 'static,
    {
        let (sender, events) = mpsc::channel(8);
        let work = run(Outlet { sender: sender.clone(), inputs: Arc::default(), reading });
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
pub struct Outlet {
    pub sender: mpsc::Sender<Result<Event>>,
    /// The number for the next new input.
    pub inputs: Arc<AtomicU64>,
    pub reading: Reading,
}

impl Outlet {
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
