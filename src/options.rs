//! How a session runs its statements.

use std::collections::HashMap;
use std::num::NonZeroUsize;
use std::path::PathBuf;
use std::time::Duration;

use crate::connectors::Connectors;

/// The stack that a runtime's threads need for the deepest statements, since planning recurses as they are nested.
pub const THREAD_STACK_BYTES: usize = 16 << 20;

/// How streams are read.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Mode {
    /// Files are tailed and sockets reconnected, until the session is stopped.
    #[default]
    Follow,
    /// Streams end where their input ends now; a socket, when its peer closes.
    Drain,
    /// Streams are read to their ends as tables, by the batch planner. No row is late.
    Batch,
}

/// The settings of a [`Session`](crate::Session).
#[derive(Clone, Debug)]
pub struct Options {
    /// How streams are read.
    pub mode: Mode,
    /// How many cores work is split for. The tokio runtime should have as many workers.
    pub threads: NonZeroUsize,
    /// A fixed time between micro-batches. By default one starts as soon as there are rows.
    pub trigger: Option<Duration>,
    /// The values of `${NAME}` in SQL.
    pub variables: HashMap<String, String>,
    /// Where late and bad rows are added. By default, a new file under `.weir/`.
    pub rejects: Option<PathBuf>,
    /// The directory that keeps the catalog and the managed tables. By default they last for the session.
    pub warehouse: Option<PathBuf>,
    /// The directory of the checkpoint, or the URL of a prefix in an object store. By default a script that inserts
    /// from a stream has one under `.weir/`, beside its file if its name is a file's, and one that only gives rows has
    /// none.
    pub state: Option<PathBuf>,
    /// Whether to delete what the job wrote, and start over.
    pub fresh: bool,
    /// The least time between checkpoints. Tables get their rows at each.
    pub checkpoint_interval: Duration,
    /// The bytes that all its work shares. State and sorts past that go to disk. By default, most of the machine's.
    pub memory_limit: Option<u64>,
    /// The `host:port` of a scheduler, on whose executors files are read. It needs the feature `cluster`.
    pub cluster: Option<String>,
    /// Whether statements are only planned. Each that would read or write gives a description of itself.
    pub check_only: bool,
    /// Whether updates also carry the rows that are not final yet.
    pub show_open_rows: bool,
    /// Whether a query with no `EMIT` gives every change, even where its rows become final.
    pub prefer_changes: bool,
    /// A location that every declared stream is read from in place of its own. A statement that inserts
    /// from a stream then gives its rows, and leaves its table alone.
    pub stream_location: Option<String>,
    /// The connectors that locations can name. A program may register its own.
    pub connectors: Connectors,
    /// Where queries show their latest results and metrics.
    pub board: Option<crate::Board>,
}

impl Default for Options {
    fn default() -> Self {
        Self {
            mode: Mode::default(),
            threads: std::thread::available_parallelism().unwrap_or(NonZeroUsize::MIN),
            trigger: None,
            variables: HashMap::new(),
            rejects: None,
            cluster: None,
            check_only: false,
            warehouse: None,
            state: None,
            fresh: false,
            checkpoint_interval: Duration::from_secs(1),
            memory_limit: None,
            show_open_rows: false,
            prefer_changes: false,
            stream_location: None,
            connectors: Connectors::default(),
            board: None,
        }
    }
}

impl Options {
    /// The [memory limit](Self::memory_limit), or else most of what the machine or the process's cgroup has.
    pub fn memory_bytes(&self) -> u64 {
        self.memory_limit.unwrap_or_else(|| total_memory().unwrap_or(4 << 30) / 5 * 4)
    }
}

fn total_memory() -> Option<u64> {
    let mut system = sysinfo::System::new().ok()?;
    system.refresh_memory();
    Some(system.cgroup_limits().map_or(system.total_memory(), |limits| limits.total_memory)).filter(|&it| it > 0)
}
