//! Messages in one buffer, with the place where each ends.
//!
//! A line end follows each, so that a run of them can be decoded as lines with no copy. It is the [`Framing`], and not
//! those line ends, that says where a message is.

use std::borrow::Cow;
use std::ops::Range;
use std::sync::Arc;

use super::Chunk;
use super::chunk::CHUNK_BYTES;
use crate::formats::FormatOptions;

/// Where the messages of a chunk lie in its bytes.
#[derive(Debug, Default)]
pub struct Framing {
    /// The new name of the input, if it starts again as a partition of another topic.
    pub restarted_as: Option<Arc<str>>,
    /// For each message, the offset after its line end.
    ends: Vec<usize>,
    pub empty: Vec<EmptyMessage>,
}

/// A tombstone or a blank message. It has no bytes, not even a line end.
#[derive(Debug)]
pub struct EmptyMessage {
    /// Its index among the messages of its chunk.
    pub index: usize,
    pub reason: String,
}

impl Framing {
    /// How many messages there are, the empty ones included.
    pub fn count(&self) -> usize {
        self.ends.len()
    }

    /// The bytes of each message, with its line end.
    pub fn ranges(&self) -> impl Iterator<Item = Range<usize>> {
        let starts = std::iter::once(0).chain(self.ends.iter().copied());
        starts.zip(&self.ends).map(|(start, &end)| start..end)
    }

    /// The index of the message that has the byte at `offset`.
    pub fn index_at(&self, offset: usize) -> usize {
        self.ends.partition_point(|&end| end <= offset)
    }

    /// Whether any message in `bytes` has a line break within it.
    pub fn has_line_breaks(&self, bytes: &[u8]) -> bool {
        let line_ends = memchr::memchr_iter(b'\n', bytes).count();
        line_ends > self.count() - self.empty.len() || memchr::memchr(b'\r', bytes).is_some()
    }

    /// `bytes`, with a space for each line break that is mere whitespace in this `format`. No byte moves.
    pub fn flattened<'a>(&self, bytes: &'a [u8], format: &FormatOptions) -> Cow<'a, [u8]> {
        if !self.has_line_breaks(bytes) {
            return Cow::Borrowed(bytes);
        }
        let mut text = bytes.to_vec();
        for range in self.ranges().filter(|range| !range.is_empty()) {
            let message = &mut text[range.start..range.end - 1];
            if has_line_break(message) {
                format.flatten_record(message);
            }
        }
        Cow::Owned(text)
    }
}

pub fn has_line_break(message: &[u8]) -> bool {
    memchr::memchr2(b'\n', b'\r', message).is_some()
}

/// Gathers the messages of one partition into a chunk.
#[derive(Default)]
pub struct MessageBuffer {
    bytes: Vec<u8>,
    framing: Framing,
}

impl MessageBuffer {
    /// Adds a message that is not blank. Line ends at its end are no part of it.
    pub fn push(&mut self, mut message: &[u8]) {
        while let [rest @ .., b'\n' | b'\r'] = message {
            message = rest;
        }
        self.bytes.extend_from_slice(message);
        self.bytes.push(b'\n');
        self.framing.ends.push(self.bytes.len());
    }

    /// Adds a message that holds no row. It becomes a bad row, for this `reason`.
    pub fn push_empty(&mut self, reason: String) {
        self.framing.empty.push(EmptyMessage { index: self.framing.count(), reason });
        self.framing.ends.push(self.bytes.len());
    }

    /// Whether it holds enough for a chunk.
    pub fn is_full(&self) -> bool {
        self.bytes.len() + size_of_val(self.framing.empty.as_slice()) >= CHUNK_BYTES
    }

    /// Empties it. See [`Framing::restarted_as`].
    pub fn take(&mut self, restarted_as: Option<Arc<str>>) -> Chunk {
        let Self { bytes, framing } = std::mem::take(self);
        Chunk::Messages(bytes.into(), Arc::new(Framing { restarted_as, ..framing }))
    }
}
