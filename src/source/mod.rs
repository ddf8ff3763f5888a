//! Bytes from sockets, files and standard input. Sources know nothing of formats.
//!
//! A source is a task that sends [`Event`]s through a short channel, so a slow reader slows it.

mod chunk;
mod files;
mod followed;
mod listing;
mod log;
mod rotation;
mod socket;
mod spool;
mod sqlite;
mod stdin;
mod tail;
mod tailed;
mod text;

use std::collections::VecDeque;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::task::{Context, Poll};
use std::time::Instant;

pub use chunk::{Chunk, Content, Cut};
pub use files::FileEntry;
pub use listing::{REPLACEABLE, is_own_part, list, list_present};
pub use log::{Backlog, Log};
pub use rotation::Marks;
use serde::{Deserialize, Serialize};
pub use spool::Spool;
pub use sqlite::{sqlite_columns, sqlite_name};
pub use text::{Coding, Compression, START_BYTES};
use tokio::sync::mpsc;
use tokio_util::task::AbortOnDropHandle;

use crate::{Error, Result};

/// Where a table or stream is.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Location {
    /// A file, a directory or a glob.
    Files(String),
    Stdin,
    /// `host:port` to connect to.
    Connect(String),
    /// `host:port` to accept senders on.
    Listen(String),
    Sqlite {
        path: String,
        table: String,
    },
}

impl std::fmt::Display for Location {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        match self {
            Self::Files(path) => write!(f, "{path}"),
            Self::Stdin => write!(f, "standard input"),
            Self::Connect(address) => write!(f, "tcp://{address}"),
            Self::Listen(address) => write!(f, "tcp-listen://{address}"),
            Self::Sqlite { path, table } => write!(f, "sqlite://{path}, table {table}"),
        }
    }
}

impl Location {
    pub fn parse(text: &str) -> Result<Self> {
        let address = |address: &str| match address.trim_end_matches('/').rsplit_once(':') {
            Some(("", port)) if port.parse::<u16>().is_ok() => Ok(format!("127.0.0.1:{port}")),
            Some((host, port)) if port.parse::<u16>().is_ok() => Ok(format!("{host}:{port}")),
            _ => Err(Error::new(format!("`{text}` has no port")).with_help("write it like tcp://localhost:7777")),
        };
        let location = match text.split_once("://") {
            None if text == "-" => Ok(Self::Stdin),
            None if text.is_empty() => Err(Error::new("the location is empty")),
            None => Ok(Self::Files(text.to_owned())),
            Some(("file", path)) => Ok(Self::Files(path.to_owned())),
            Some(("sqlite", path)) => Ok(Self::Sqlite { path: path.to_owned(), table: String::new() }),
            Some(("tcp", rest)) => address(rest).map(Self::Connect),
            Some(("tcp-listen", rest)) => address(rest).map(Self::Listen),
            Some((scheme, _)) => Err(Error::new(format!("weir cannot reach `{scheme}://` locations"))
                .with_help("use a path, `-`, tcp://, tcp-listen:// or sqlite://")),
        };
        location.map_err(|error| error.at_word(text))
    }

    /// Whether it is a directory, or is to be one.
    pub fn is_directory(&self) -> bool {
        matches!(self, Self::Files(path) if path.ends_with('/') || Path::new(path).is_dir())
    }

    /// Whether it may stand for more files than one.
    pub fn is_several(&self) -> bool {
        self.is_directory() || matches!(self, Self::Files(path) if listing::is_glob(path))
    }

    pub fn is_socket(&self) -> bool {
        matches!(self, Self::Connect(_) | Self::Listen(_))
    }
}

/// One file or connection of a source.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub struct InputId(pub u64);

impl InputId {
    /// Stands for all the files that a location had when it was first looked at.
    pub const ALL: Self = Self(u64::MAX);
}

/// How far a file has been read.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Position {
    /// The file as it was last seen, and whether all of that was read.
    pub entry: FileEntry,
    pub is_read: bool,
    /// Of the text that it has given.
    pub marks: Marks,
}

/// How an input came to its end.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Ending {
    /// All of it was read, so a last line with no line end is whole.
    Complete,
    /// It was cut off, so such a line may be half a row.
    Cut,
    /// As if it were complete, but it is remembered, and may yet go on.
    ForNow,
}

/// What happens at a source, in order.
pub enum Event {
    /// An input exists, under this name. Its bytes may come much later.
    Opened(InputId, Arc<str>),
    /// The input's next bytes, and when they were received.
    Data(InputId, Chunk, Instant),
    /// The start of an input whose rows so far are passed over, and the marks of those.
    Skipped(InputId, Chunk, Marks),
    /// The input is this file now, and may have more.
    Behind(InputId, Box<FileEntry>),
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
        | Self::CaughtUp(input)
        | Self::Ended(input, _)) = self;
        input
    }
}

pub type Pieces = Arc<dyn Fn(std::fs::File) -> std::io::Result<Vec<Chunk>> + Send + Sync>;

/// How a source is read.
#[derive(Clone)]
pub struct Reading {
    /// Whether to wait for more at the end of what is there now.
    pub follow: bool,
    /// Whether to skip what the files hold at the start.
    pub from_end: bool,
    pub cut: Cut,
    pub coding: Coding,
    /// For a format that is not text, cuts a whole file into chunks of rows.
    pub pieces: Option<Pieces>,
    /// The columns to ask a database for.
    pub columns: Vec<String>,
}

/// A running source. Dropping it stops it.
pub struct Source {
    peeked: VecDeque<Event>,
    events: mpsc::Receiver<Result<Event>>,
    _task: AbortOnDropHandle<()>,
}

impl Source {
    pub fn open(location: &Location, reading: Reading) -> Result<Self> {
        Ok(match location.clone() {
            Location::Files(pattern) if reading.follow && !is_pipe(&pattern) => {
                Self::spawn(reading, |outlet| tail::follow(pattern, Vec::new(), false, outlet))
            }
            Location::Files(pattern) => Self::files(list(&pattern)?, reading),
            Location::Sqlite { path, table } => Self::spawn(reading, |outlet| sqlite::read(path, table, outlet)),
            Location::Stdin => Self::spawn(reading, stdin::read),
            Location::Connect(address) => Self::spawn(reading, |outlet| socket::connect(address, outlet)),
            Location::Listen(address) => Self::spawn(reading, |outlet| socket::listen(address, outlet)),
        })
    }

    /// Reads these files to their ends.
    pub fn files(files: Vec<FileEntry>, reading: Reading) -> Self {
        Self::spawn(reading, |outlet| files::read_all(files, outlet))
    }

    /// Goes on with the files of `pattern` from where they are `known` to be, and leaves them open. New ones are
    /// numbered from `first_input`. Unless it is to `follow` them, it stops where they end now.
    pub fn resume(pattern: String, known: Vec<(InputId, Position)>, first_input: u64, reading: Reading) -> Self {
        let once = !reading.follow;
        Self::spawn(Reading { follow: true, ..reading }, |outlet| {
            outlet.inputs.store(first_input, Ordering::Relaxed);
            tail::follow(pattern, known, once, outlet)
        })
    }

    /// The same events, each written to `log` first. See [`Log::record`].
    pub fn logged(self, log: Arc<Log>, next: u64, inputs: (Vec<InputId>, u64), reading: Reading) -> Self {
        Self::spawn(reading, |outlet| log.record(self, next, inputs, outlet))
    }

    fn spawn<F>(reading: Reading, run: impl FnOnce(Outlet) -> F) -> Self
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

    /// Waits for more bytes and shows them. They are still delivered in their turn.
    pub async fn peek(&mut self) -> Result<Option<Chunk>> {
        while let Some(event) = self.events.recv().await {
            self.peeked.push_back(event?);
            if let Some(Event::Data(_, chunk, _)) = self.peeked.back() {
                return Ok(Some(chunk.clone()));
            }
        }
        Ok(None)
    }
}

/// Whether `path` is a named pipe or a device, which can be read only once.
pub fn is_pipe(path: impl AsRef<Path>) -> bool {
    path.as_ref().metadata().is_ok_and(|metadata| !metadata.is_file() && !metadata.is_dir())
}

/// The sending half of a source.
#[derive(Clone)]
struct Outlet {
    sender: mpsc::Sender<Result<Event>>,
    inputs: Arc<AtomicU64>,
    reading: Reading,
}

impl Outlet {
    async fn send(&self, event: Event) -> Result<()> {
        self.sender.send(Ok(event)).await.map_err(|_| Error::interrupted())
    }

    async fn open(&self, name: &str) -> Result<InputId> {
        let input = InputId(self.inputs.fetch_add(1, Ordering::Relaxed));
        self.send(Event::Opened(input, name.into())).await?;
        Ok(input)
    }

    async fn data(&self, input: InputId, chunk: Chunk) -> Result<()> {
        self.send(Event::Data(input, chunk, Instant::now())).await
    }
}
