//! What an intake gives: the rows of a chunk, and the comings and goings of inputs.

use std::sync::Arc;
use std::time::Instant;

use datafusion::arrow::array::RecordBatch;
use weir_decode::Span;

use super::block_reader::{BadRow, BadValue, BlockContext, Locator};
use crate::catalog::OnBadRow;
use crate::connectors::source::{Chunk, Content, InputId};
use crate::observe::{Observer, Reject, RejectKind};
use crate::{Error, Result};

pub enum IntakeItem<T> {
    Opened(InputId),
    Rows(Box<ChunkRows<T>>),
    Behind(InputId),
    Previewed(InputId, Box<HeadRows>),
    CaughtUp(InputId),
    Ended(InputId),
}

/// The first rows of a file that is yet to be read. They are given again in their turn.
pub struct HeadRows {
    /// `None` if they are not known.
    pub batch: Option<RecordBatch>,
    /// Whether the file has no others.
    pub is_whole: bool,
    /// See [`FileHead::written_at`](crate::connectors::source::FileHead::written_at).
    pub written_at: Option<i64>,
}

/// The next rows of an input.
pub struct ChunkRows<T> {
    pub input: InputId,
    pub name: Arc<str>,
    pub batch: RecordBatch,
    pub output: T,
    pub bad: Vec<BadRow>,
    pub bad_values: Vec<BadValue>,
    /// How many records were left out as no rows, and are yet to be counted.
    pub skipped: u64,
    /// What it has that inferred columns do not provide for.
    pub schema_drift: Option<String>,
    /// The size of the chunk.
    pub bytes: u64,
    /// The rows and bad records of the input so far, these included.
    pub count: u64,
    pub received: Instant,
    /// The bytes that the spans lie in, and how they were read.
    pub chunk: Chunk,
    pub context: BlockContext,
    pub spans: Vec<Span>,
    pub first_line: u64,
}

impl<T> ChunkRows<T> {
    /// Rejects for some rows of the batch, given in order with the reason for each.
    pub fn rejects(&self, rows: Vec<(usize, RejectKind, String)>) -> Result<Vec<Reject>> {
        if rows.is_empty() {
            return Ok(Vec::new());
        }
        let locate = |content: Content| {
            let mut locator = Locator::new(content, &self.name, self.first_line);
            rows.into_iter().map(|(row, kind, reason)| locator.reject(self.spans[row], kind, &reason)).collect()
        };
        self.chunk.with_content(locate).map_err(|error| Error::io(format_args!("read {}", self.name), error))?
    }

    /// The bad records as rejects, or the error for the first where they are to fail. Counts the skipped ones.
    pub fn take_bad(&mut self, policy: OnBadRow, observer: &Observer) -> Result<Vec<Reject>> {
        observer.skip(std::mem::take(&mut self.skipped));
        match self.bad.first() {
            Some(BadRow { reject, help, .. }) if policy == OnBadRow::Fail => Err(failure(reject, help, observer)),
            _ => Ok(self.bad.drain(..).map(|bad| bad.reject).collect()),
        }
    }
}

/// The error for a bad row that is not to be set aside.
pub fn failure(reject: &Reject, help: &str, observer: &Observer) -> Error {
    observer.fatal_row();
    Error::in_data(format!("bad row at {}:{}: {}", reject.source, reject.line.unwrap_or(0), reject.reason()))
        .with_help(format!("{help}; or set `on_bad_row = 'reject'` to set such rows aside and go on"))
}
