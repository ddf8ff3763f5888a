//! Plays files as a feed: to TCP clients, to one receiver, or to a file.

mod feed;
mod pace;
mod pattern;
mod player;
mod records;
mod server;
mod stamp;
mod stray;

use std::fs::File;
use std::io;
use std::path::{Path, PathBuf};
use std::str::FromStr;

use feed::{Feed, is_pipe};
use player::Program;
pub use server::{Server, full_address};

/// How fast rows are sent.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Rate {
    /// This many rows a second, with no drift.
    PerSecond(f64),
    /// As fast as the receiver takes them.
    Max,
}

impl FromStr for Rate {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        match text {
            "max" => Ok(Self::Max),
            _ => positive(text).map(Self::PerSecond).map_err(|error| format!("{error}, or `max`")),
        }
    }
}

fn positive(text: &str) -> Result<f64, String> {
    let number = text.replace('_', "").parse().ok();
    number.filter(|number| (1e-6..1e15).contains(number)).ok_or_else(|| "give a number above zero".to_owned())
}

/// A file as lines of text.
pub struct Text {
    /// Its lines.
    pub lines: Box<dyn io::Read>,
    /// Whether the first is known to be a header.
    pub has_header: bool,
}

/// What to play, and how.
#[derive(Clone, Debug, Default)]
#[cfg_attr(feature = "cli", derive(clap::Args), group(skip))]
pub struct Replay {
    /// CSV, TSV, JSON or Parquet files, played one after another
    #[cfg_attr(feature = "cli", arg(required = true, value_name = "FILE"))]
    pub files: Vec<PathBuf>,
    /// Rows a second, or `max` [default: 2]
    #[cfg_attr(feature = "cli", arg(long, value_name = "N|max", conflicts_with = "speed"))]
    pub rate: Option<Rate>,
    /// Follow the rows' own timestamps, this many times as fast
    #[cfg_attr(feature = "cli", arg(long, value_name = "X", value_parser = positive, requires = "time_column"))]
    pub speed: Option<f64>,
    /// The column of timestamps: its position from 0, or its name in the header or JSON
    #[cfg_attr(feature = "cli", arg(long, value_name = "N|NAME"))]
    pub time_column: Option<String>,
    /// Move each row's timestamp to the moment that it is due
    #[cfg_attr(feature = "cli", arg(long, requires = "time_column"))]
    pub restamp: bool,
    /// Start again at the end; with a time column, each lap's times follow on
    #[cfg_attr(feature = "cli", arg(long = "loop"))]
    pub repeat: bool,
    /// Stop after this many rows
    #[cfg_attr(feature = "cli", arg(long, value_name = "N"))]
    pub limit: Option<u64>,
    /// Each file starts with a header; send one per connection, and match the files' columns by name
    #[cfg_attr(feature = "cli", arg(long))]
    pub header: bool,
    /// Makes text of a file that may be none. Without it, files are played as they are stored.
    #[cfg_attr(feature = "cli", arg(skip))]
    pub open: Option<fn(&Path) -> io::Result<Text>>,
}

impl Replay {
    /// Listens on `address`. Nothing is sent until the server is [run](Server::run).
    pub fn listen(self, address: &str) -> io::Result<Server> {
        Server::bind(self.program()?, address)
    }

    /// Plays to `tcp://host:port`, to `-` for standard output, or to the end of a file.
    pub fn send_to(&self, target: &str) -> io::Result<()> {
        let program = &self.program()?;
        let played = match target.split_once("://") {
            None if target == "-" => match player::play(program, &mut io::stdout().lock()) {
                Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Ok(()),
                played => played,
            },
            None if self.reads(target) => Err(io::Error::other("it is one of the files being played")),
            None => File::options()
                .append(true)
                .create(true)
                .open(target)
                .and_then(|mut out| player::play(program, &mut out)),
            Some(("tcp", address)) => server::dial(address).and_then(|stream| server::serve(program, stream)),
            Some(_) => Err(io::Error::other("the target must be tcp://host:port, a file or -")),
        };
        played.map_err(|error| context(format_args!("cannot play to {target}"), error))
    }

    /// Plays to `send`, a record at a time, with no line end.
    pub fn send_each(&self, send: impl FnMut(&[u8]) -> io::Result<()>) -> io::Result<()> {
        let program = &self.program()?;
        player::play(program, &mut records::EachRecord { send, index: Default::default() })
    }

    fn reads(&self, path: &str) -> bool {
        std::fs::canonicalize(path)
            .is_ok_and(|path| self.files.iter().any(|file| file.canonicalize().is_ok_and(|it| it == path)))
    }

    /// Fails now on what would fail for every receiver: a missing file, files that do not go together, or a wrong
    /// time column.
    fn program(&self) -> io::Result<Program> {
        let feed = Feed::survey(self)?;
        for path in self.files.iter().filter(|path| !is_pipe(path)) {
            let replay =
                Self { files: vec![path.clone()], rate: Some(Rate::Max), speed: None, limit: Some(2), ..self.clone() };
            player::play(&Program { replay, feed: feed.clone(), is_trial: true }, &mut io::sink())?;
        }
        Ok(Program { replay: self.clone(), feed, is_trial: false })
    }
}

fn unreadable(path: &Path, error: io::Error) -> io::Error {
    context(format_args!("cannot read {}", path.display()), error)
}

fn context(what: impl std::fmt::Display, error: io::Error) -> io::Error {
    io::Error::new(error.kind(), format!("{what}: {error}"))
}
