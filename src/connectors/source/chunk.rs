//! Pieces of an input that are small enough to stay in one core's cache.

use std::cell::RefCell;
use std::fs::File;
use std::io::{self, Read};
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::sync::Arc;

use bytes::{Bytes, BytesMut};
use datafusion::arrow::array::RecordBatch;
use tokio::sync::mpsc;

use super::{FileFingerprint, Framing, InputId, SourceOutput};
use crate::formats::FormatOptions;
use crate::{Error, Result};

/// The size that chunks aim for.
pub const CHUNK_BYTES: usize = 384 << 10;

/// The least room that a read is given, and the longest half line that an idle connection keeps to itself.
const MIN_READ_BYTES: usize = 16 << 10;

/// A read of less than this has found all that there is for now.
const SHORT_READ_BYTES: usize = 4 << 10;

/// Guesses the last place in some bytes where a record ends. A wrong guess only costs time.
pub type FindRecordEnd = Arc<dyn Fn(&[u8]) -> Option<usize> + Send + Sync>;

/// Bytes of an input. Those of a file are read by whichever core decodes them.
#[derive(Clone)]
pub enum Chunk {
    Bytes(Bytes),
    File(Arc<File>, Range<u64>),
    /// Messages of one partition, and where each lies.
    Messages(Bytes, Arc<Framing>),
    /// Rows with types of their own, how to get them, and their size as stored.
    Rows(Arc<dyn Fn() -> io::Result<RecordBatch> + Send + Sync>, usize),
    /// Rows with types of their own, and how many of the first are deletes. The others are inserts.
    Changes(RecordBatch, usize),
}

#[derive(Clone, Copy)]
pub enum Content<'a> {
    Bytes(&'a [u8]),
    Messages(&'a [u8], &'a Framing),
    Rows(&'a RecordBatch),
}

thread_local!(static BUFFER: RefCell<Vec<u8>> = RefCell::default());

impl Chunk {
    pub fn len(&self) -> usize {
        match self {
            Self::Bytes(bytes) | Self::Messages(bytes, _) => bytes.len(),
            Self::Rows(_, size) => *size,
            Self::Changes(rows, _) => rows.get_array_memory_size(),
            Self::File(_, range) => (range.end - range.start) as usize,
        }
    }

    /// Whether its rows have to be decoded from text.
    pub fn is_text(&self) -> bool {
        match self {
            Self::Bytes(_) | Self::File(..) | Self::Messages(..) => true,
            Self::Rows(..) | Self::Changes(..) => false,
        }
    }

    /// How many of its first rows are deletes.
    pub fn delete_count(&self) -> usize {
        match self {
            Self::Changes(_, count) => *count,
            Self::Bytes(_) | Self::File(..) | Self::Messages(..) | Self::Rows(..) => 0,
        }
    }

    pub fn fingerprint(&self) -> io::Result<FileFingerprint> {
        match self {
            Self::Bytes(bytes) | Self::Messages(bytes, _) => Ok(FileFingerprint::of_bytes(bytes)),
            Self::File(file, range) => FileFingerprint::of_range(file, range.clone()),
            Self::Rows(..) | Self::Changes(..) => Ok(FileFingerprint::of_ends(&[], self.len())),
        }
    }

    pub fn with_bytes<T>(&self, using: impl FnOnce(&[u8]) -> T) -> io::Result<T> {
        self.with_content(|content| match content {
            Content::Bytes(bytes) | Content::Messages(bytes, _) => Ok(using(bytes)),
            Content::Rows(_) => Err(io::Error::other("it is not text")),
        })?
    }

    /// Shows `using` its text, in which each message is one line as far as this `format` allows.
    pub fn with_lines<T>(&self, format: &FormatOptions, using: impl FnOnce(&[u8]) -> T) -> io::Result<T> {
        if let Self::Messages(bytes, framing) = self {
            return Ok(using(&framing.flattened(bytes, format)));
        }
        self.with_bytes(using)
    }

    pub fn with_content<T>(&self, using: impl FnOnce(Content) -> T) -> io::Result<T> {
        match self {
            Self::Bytes(bytes) => Ok(using(Content::Bytes(bytes))),
            Self::Messages(bytes, framing) => Ok(using(Content::Messages(bytes, framing))),
            Self::Changes(rows, _) => Ok(using(Content::Rows(rows))),
            Self::Rows(load, _) => Ok(using(Content::Rows(&load()?))),
            Self::File(file, range) => BUFFER.with_borrow_mut(|buffer| {
                buffer.resize(buffer.len().max(self.len()), 0);
                let bytes = &mut buffer[..self.len()];
                file.read_exact_at(bytes, range.start).map_err(|error| match error.kind() {
                    io::ErrorKind::UnexpectedEof => io::Error::other("it was cut short while it was being read"),
                    _ => error,
                })?;
                Ok(using(Content::Bytes(bytes)))
            }),
        }
    }
}

/// Gathers what a socket or pipe gives, and holds half a line back for its other half.
pub struct LineBuffer {
    buffer: BytesMut,
    find_record_end: FindRecordEnd,
}

impl LineBuffer {
    pub fn new(find_record_end: FindRecordEnd) -> Self {
        Self { buffer: BytesMut::new(), find_record_end }
    }

    /// The buffer, with room to read into.
    pub fn buffer_to_fill(&mut self, last_read: usize) -> &mut BytesMut {
        self.buffer.reserve((2 * last_read).clamp(MIN_READ_BYTES, CHUNK_BYTES));
        &mut self.buffer
    }

    /// The whole records so far. A line longer than a chunk is passed on in pieces.
    pub fn take_records(&mut self, last_read: usize) -> Option<Chunk> {
        let start = self.buffer.len() - last_read;
        let fresh = &self.buffer[start..];
        // If the input has paused, no whole line waits here, even one that seems to be inside quotes.
        let has_paused = last_read < SHORT_READ_BYTES || fresh.ends_with(b"\n");
        let end = match memchr::memrchr2(b'\n', b'\r', fresh) {
            Some(line_end) if has_paused => start + line_end + 1,
            Some(line_end) => start + (self.find_record_end)(fresh).unwrap_or(line_end + 1),
            None if self.buffer.len() >= CHUNK_BYTES => self.buffer.len(),
            None => return None,
        };
        let rest = BytesMut::from(&self.buffer[end..]);
        self.buffer.truncate(end);
        Some(Chunk::Bytes(std::mem::replace(&mut self.buffer, rest).freeze()))
    }

    /// Frees the buffer of an input that has paused. What is too long to keep, or holds a whole line, is passed on.
    pub fn shrink(&mut self) -> Option<Chunk> {
        let is_passed_on = self.buffer.len() > MIN_READ_BYTES || memchr::memchr2(b'\n', b'\r', &self.buffer).is_some();
        let chunk = if is_passed_on { self.take_rest() } else { None };
        self.buffer = BytesMut::from(&self.buffer[..]);
        chunk
    }

    pub fn take_rest(&mut self) -> Option<Chunk> {
        (!self.buffer.is_empty()).then(|| Chunk::Bytes(self.buffer.split().freeze()))
    }
}

/// Sends the chunks that blocking `work` gives, and gives their size. A read cannot be cancelled, so it gets a thread.
pub async fn send_from_thread(
    work: impl FnOnce(&dyn Fn(Chunk) -> io::Result<()>) -> io::Result<()> + Send + 'static,
    name: &str,
    input: InputId,
    output: &SourceOutput,
) -> Result<u64> {
    let (sender, mut chunks) = mpsc::channel(2);
    let thread = std::thread::spawn(move || {
        work(&|chunk| sender.blocking_send(chunk).map_err(|_| io::ErrorKind::BrokenPipe.into()))
    });
    let mut size = 0;
    while let Some(chunk) = chunks.recv().await {
        size += chunk.len() as u64;
        output.data(input, chunk).await?;
    }
    let done = thread.join().unwrap_or_else(|_| Err(io::Error::other("internal error")));
    done.map(|()| size).map_err(|error| Error::io(format_args!("read {name}"), error))
}

/// Sends the whole lines that `reader` gives, and gives what is left after the last.
pub fn send_lines(
    mut reader: impl Read,
    find_record_end: FindRecordEnd,
    send: &dyn Fn(Chunk) -> io::Result<()>,
) -> io::Result<Option<Chunk>> {
    let mut buffer = LineBuffer::new(find_record_end);
    let mut block = vec![0; CHUNK_BYTES];
    loop {
        let count = match reader.read(&mut block) {
            Ok(0) => return Ok(buffer.take_rest()),
            Err(error) if error.kind() == io::ErrorKind::Interrupted => continue,
            count => count?,
        };
        buffer.buffer_to_fill(count).extend_from_slice(&block[..count]);
        if let Some(chunk) = buffer.take_records(count) {
            send(chunk)?;
        }
    }
}
