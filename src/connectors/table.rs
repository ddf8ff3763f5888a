//! The trait of a table outside weir, and what such a table can do.

use std::any::Any;
use std::fmt::Display;
use std::sync::Arc;

use async_trait::async_trait;
use datafusion::arrow::datatypes::{Field, Fields};
use datafusion::logical_expr::Expr;

use super::file::FileSet;
use super::sink::not_writable;
use super::{BatchSink, Position, Replace, SinkTable, SourceContext, TwoPhaseSink};
use crate::{Error, Result};

/// A key in the metadata of a column that is read as text, though its values have another order, as an enum's have.
/// The value is the name of the column's type at the source.
pub const OWN_ORDER_KEY: &str = "weir.own_order";

/// One table, topic or feed outside weir. Whatever it does not implement is refused with a clear error.
///
/// Its [`Display`] names it in messages, plans and checkpoints. So that must hold no secret, must differ between two
/// resources, and must not change when only a password does.
#[async_trait]
pub trait ExternalTable: Any + Display + Send + Sync {
    /// What it can do, and so how weir must treat it.
    fn capabilities(&self) -> Capabilities;

    /// The columns that it has now, with timestamps in the time `zone`. It may block.
    ///
    /// Called only if the declaration has no columns and the [`Payload`] is rows. Other columns are inferred.
    fn columns(&self, zone: &Arc<str>) -> Result<Vec<Field>> {
        let _ = zone;
        Err(Error::new(format!("the columns of {self} must be declared")).with_help("write them after its name"))
    }

    /// Prepares to read all the rows that it has, for a query that has an end. It may block.
    ///
    /// Called only if the [`Payload`] is rows. Bytes and messages are read by a [stream](Self::stream) that does
    /// not [follow](SourceContext::follows), and are kept in temporary files.
    fn scan(&self, request: &ScanRequest) -> Result<Box<dyn TableScan>> {
        let _ = request;
        Err(Error::new(format!("{self} cannot be read as a table")).with_help("write CREATE STREAM, without --batch"))
    }

    /// About how many bytes a scan gives, if that is cheap to tell. A join keeps its smaller side in memory.
    fn size(&self) -> Option<u64> {
        None
    }

    /// Runs its source, which sends data through `context` until there is no more.
    ///
    /// - Unless the context [follows](SourceContext::follows), it returns once it has sent what exists now.
    /// - If it [can replay](Capabilities::can_replay), it sends exactly what comes after each position that the context
    ///   has. It fails if a position is not one of this resource, or if what follows it is gone.
    /// - An error stops the job. A source that follows waits out a server that is away.
    /// - It must not block its thread. It is dropped at any `await` when the job stops.
    async fn stream(&self, context: SourceContext) -> Result<()> {
        let _ = context;
        Err(Error::new(format!("{self} cannot be read as a stream")).with_help("write CREATE TABLE"))
    }

    /// Hears that a checkpoint is durable, with the name and the position of each partition that it may have moved.
    /// No later run asks for anything before those, so that may be acknowledged or deleted. It may block.
    ///
    /// A position may be told twice. After a crash it may not be told at all, and the next run starts from it.
    /// An error stops the job.
    fn committed(&self, positions: &[(String, Position)]) -> Result<()> {
        let _ = positions;
        Ok(())
    }

    /// Begins a bounded write of `table`, whose rows are to `replace` some of those that it has. It may block.
    fn batch_sink(&self, table: &SinkTable, replace: Replace) -> Result<Box<dyn BatchSink>> {
        let _ = replace;
        Err(not_writable(table))
    }

    /// The sink through which a streaming job writes `table`. It must not connect to anything.
    fn stream_sink(&self, table: &SinkTable) -> Result<Box<dyn TwoPhaseSink>> {
        Err(not_writable(table))
    }

    /// Its files, if it consists of files. weir then reads them itself, on every core.
    #[doc(hidden)]
    fn file_set(&self) -> Option<&dyn FileSet> {
        None
    }
}

/// What a source sends.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Payload {
    /// Bytes in the table's format, which may be cut anywhere.
    #[default]
    Bytes,
    /// Messages in the table's format. Each is one row or one bad row, whatever line breaks it has.
    Messages,
    /// Arrow rows, whose columns are matched by name and cast to the declared types.
    Rows,
    /// Arrow rows as in [`Self::Rows`], which its stream may also [delete](super::Partition::send_changes). Queries
    /// treat such a stream as updating. Its scan gives the rows that it has now.
    Changes,
    /// Rows as the bytes of CSV: all stored columns in their order, no header, and `\N` for NULL.
    CsvRows,
}

impl Payload {
    /// Whether the table has columns of its own, so that no `format` applies and nothing is inferred.
    pub(crate) fn is_rows(self) -> bool {
        match self {
            Self::Rows | Self::Changes | Self::CsvRows => true,
            Self::Bytes | Self::Messages => false,
        }
    }
}

/// What an [`ExternalTable`] can do. By default it gives bytes once, as a pipe does.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Capabilities {
    /// What its source sends.
    pub payload: Payload,
    /// Whether it has no end of its own, and so can be read only as a stream.
    pub is_unbounded: bool,
    /// Whether its source can go on from the positions of its [partitions](super::Partition).
    ///
    /// If not, it sends bytes through [connections](super::Connection), and a job that has a checkpoint keeps them in
    /// a write-ahead log.
    pub can_replay: bool,
    /// Whether two sources that read it at once would each get only some of its rows.
    pub is_exclusive: bool,
    /// Whether a process can start its source only once, as it can that of a piped standard input.
    pub is_single_use: bool,
    /// Whether it takes the option `start`. See [`SourceContext::starts_at_end`].
    pub takes_start: bool,
    /// Whether its scan makes use of [`ScanRequest::filters`].
    pub takes_filters: bool,
}

impl Capabilities {
    /// The capabilities of a topic: messages with no end, in partitions that can be read again.
    pub const TOPIC: Self = Self {
        payload: Payload::Messages,
        is_unbounded: true,
        can_replay: true,
        is_exclusive: false,
        is_single_use: false,
        takes_start: false,
        takes_filters: false,
    };

    /// Whether its stream may delete rows that it gave.
    pub(crate) fn is_updating(self) -> bool {
        self.payload == Payload::Changes
    }

    /// Whether its rows come at their senders' pace, and not as fast as they are read.
    pub(crate) fn is_live(self) -> bool {
        self.is_unbounded || !self.can_replay
    }
}

/// What a query needs of a table.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct ScanRequest {
    /// The stored columns, as they are declared. Their names are in lower case.
    pub fields: Fields,
    /// The names of those that the query reads.
    pub columns: Vec<String>,
    /// Conditions that the query applies to each row. A scan may leave out the rows that fail one, and need not.
    pub filters: Vec<Expr>,
    /// Whether the table has a `timestamp_format`, so that times in text must be passed on as they are.
    pub has_timestamp_format: bool,
}

/// A prepared read of a whole table. A query may run it more than once.
#[async_trait]
pub trait TableScan: Send + Sync {
    /// Sends the rows through [partitions](super::Partition) of `context`, whose positions are ignored. It must not block its thread.
    async fn run(&self, context: SourceContext) -> Result<()>;

    /// What `EXPLAIN` shows of it, such as the query that a database gets.
    fn description(&self) -> Option<String> {
        None
    }
}
