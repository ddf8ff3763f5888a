//! What a core does with one chunk: decode it, and apply the job's stateless work to its rows.

use std::sync::Arc;

use datafusion::arrow::array::RecordBatch;
use weir_decode::{Span, line_at};

use super::block_reader::{BadRow, BlockContext, BlockReader, BlockRows, Locator};
use super::intake::Work;
use super::messages::empty_rows;
use super::output::HeadRows;
use crate::connectors::source::{Chunk, Content, FileHead};
use crate::observe::{RejectKind, RejectMaker};
use crate::{Error, Result};

/// A chunk with more bad rows than this is left for its turn, so that only one flood of them is in memory at a time.
const MAX_GUESSED_BAD_ROWS: usize = 8192;

const UNREADABLE_HELP: &str = "mend or remove that input";

/// A chunk's rows, and what the work made of them.
pub struct Decoded<T> {
    pub read: BlockRows,
    pub output: T,
}

pub struct ChunkDecoder<W> {
    pub reader: Arc<BlockReader>,
    pub work: Arc<W>,
}

impl<W: Work> ChunkDecoder<W> {
    /// Decodes a chunk ahead of its turn. `None` leaves it for its turn, which also reports any error.
    pub fn guess(&self, chunk: &Chunk, context: &BlockContext) -> Option<Decoded<W::Output>> {
        let read = chunk.with_content(|content| match content {
            Content::Bytes([0, ..]) if context.layout.is_none() => None,
            _ => self.reader.read_within(content, context, MAX_GUESSED_BAD_ROWS).ok(),
        });
        self.apply(read.ok()??).ok()
    }

    /// Decodes the head of a file, up to its first bad value. A query that reads fewer columns might take that row.
    pub fn preview(&self, head: &FileHead, context: &BlockContext) -> HeadRows {
        let mut rows = HeadRows { batch: None, is_whole: false, written_at: head.written_at };
        let read = |content: Content| self.reader.read_within(content, context, MAX_GUESSED_BAD_ROWS);
        if let Some(Ok(Ok(read))) = head.start.as_ref().map(|start| start.with_content(read)) {
            let first_bad = read.bad_values.iter().map(|bad| bad.span.start).min().unwrap_or(u32::MAX);
            rows.batch = Some(read.batch.slice(0, read.spans.partition_point(|span| span.start < first_bad)));
            rows.is_whole = head.is_whole && read.rest.is_empty() && read.bad_values.is_empty();
        }
        rows
    }

    /// Decodes a chunk. The inner error is the fault of what the input holds, as a wrong header is.
    pub fn decode(&self, chunk: &Chunk, context: &BlockContext) -> Result<Result<Decoded<W::Output>>> {
        match chunk.with_content(|content| self.reader.read(content, context)) {
            Ok(Ok(read)) => self.apply(read).map(Ok),
            Ok(Err(error)) => Ok(Err(error)),
            Err(error) if !chunk.is_text() => Ok(Err(unreadable(&context.input, error))),
            Err(error) => Err(unreadable(&context.input, error)),
        }
    }

    /// No rows, and the layout as it was.
    pub fn nothing(&self, context: &BlockContext) -> Result<Decoded<W::Output>> {
        self.apply(BlockRows {
            batch: RecordBatch::new_empty(self.reader.plan.schema.clone()),
            spans: Vec::new(),
            bad: Vec::new(),
            bad_values: Vec::new(),
            lines: 0,
            skipped: 0,
            rest: Vec::new(),
            layout: context.layout.clone(),
            start: None,
            notices: Vec::new(),
            schema_drift: None,
        })
    }

    /// Makes a bad row of each whole line, message or row of a chunk, for this `reason`.
    pub fn refuse(&self, chunk: &Chunk, context: &BlockContext, reason: &str) -> Result<Decoded<W::Output>> {
        let mut decoded = self.nothing(context)?;
        let read = &mut decoded.read;
        let refused = chunk.with_content(|content| {
            let mut spans = Vec::new();
            match content {
                Content::Bytes(bytes) => {
                    let mut start = 0;
                    while let Some((end, next)) = line_at(bytes, start) {
                        if !bytes[start..end].trim_ascii().is_empty() {
                            spans.push(Span::new(start, end));
                        }
                        read.lines += 1;
                        start = next;
                    }
                    read.rest = bytes[start..].to_vec();
                }
                Content::Messages(_, framing) => {
                    let messages = framing.ranges().filter(|range| !range.is_empty());
                    spans.extend(messages.map(|range| Span::new(range.start, range.end - 1)));
                    read.bad = empty_rows(framing, &context.input);
                    read.lines = framing.count() as u64;
                }
                Content::Rows(batch) => {
                    spans.extend((0..batch.num_rows()).map(|row| Span::new(row, row + 1)));
                    read.lines = spans.len() as u64;
                }
            }
            let mut locator = Locator::new(content, &context.input, 0);
            for span in spans {
                let reject = locator.reject(span, RejectKind::Bad, reason)?;
                read.bad.push(BadRow { reject, help: UNREADABLE_HELP, is_misfit: false });
            }
            Ok::<_, Error>(())
        });
        match refused {
            Ok(done) => done?,
            Err(_) if !chunk.is_text() => read.bad.push(unreadable_part(&context.input, reason)),
            Err(error) => return Err(unreadable(&context.input, error)),
        }
        Ok(decoded)
    }

    fn apply(&self, read: BlockRows) -> Result<Decoded<W::Output>> {
        let output = self.work.apply(&read.batch)?;
        Ok(Decoded { read, output })
    }
}

/// One bad row that stands for a part of `input` whose rows cannot be counted.
pub fn unreadable_part(input: &str, reason: &str) -> BadRow {
    bad_row(input, 0, reason, b"", UNREADABLE_HELP)
}

/// A bad row at this `line` of its chunk.
pub fn bad_row(input: &str, line: u64, reason: &str, raw: &[u8], help: &'static str) -> BadRow {
    BadRow { reject: RejectMaker::new(input).make(RejectKind::Bad, Some(line), reason, raw), help, is_misfit: false }
}

pub fn unreadable(input: &str, cause: std::io::Error) -> Error {
    Error::io(format_args!("read {input}"), cause)
}
