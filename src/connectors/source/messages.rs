//! Messages as the lines that a decoder reads, so that each gives one row or one bad row.

use std::sync::Arc;

use weir_decode::{Index, count_lines};

use super::chunk::CHUNK_BYTES;
use super::{Chunk, ReadOptions};

/// What the lines of some messages do not show.
#[derive(Default)]
pub struct Framing {
    /// The new name of the input, if it starts again as a partition of another topic.
    pub restarted_as: Option<Arc<str>>,
    /// Whether the lines are one message that has a line break or an open quote. It must give no more than one row.
    pub is_one_message: bool,
    pub empty: Vec<EmptyMessage>,
}

/// A tombstone or a blank message, which has no line.
pub struct EmptyMessage {
    /// How many lines come before it.
    pub line: u64,
    pub reason: String,
}

/// Gathers the messages of one partition into chunks.
#[derive(Default)]
pub struct MessageBuffer {
    lines: Vec<u8>,
    empty: Vec<EmptyMessage>,
    /// How many bytes of `lines` lie before the last of the `empty` messages.
    counted_bytes: usize,
    /// A message that comes after `lines`, and goes in a chunk of its own since it could run into its neighbours.
    isolated: Option<Vec<u8>>,
}

/// What a [`MessageBuffer`] held.
pub struct MessageChunks {
    pub lines: Chunk,
    /// The last message, if it is not among the `lines`.
    pub isolated: Option<Chunk>,
}

impl MessageBuffer {
    /// Adds a message that is not blank. The buffer must not be [full](Self::is_full). `index` is scratch space.
    pub fn push(&mut self, mut message: &[u8], read_options: &ReadOptions, index: &mut Index) {
        while let [rest @ .., b'\n' | b'\r'] = message {
            message = rest;
        }
        let start = self.lines.len();
        self.lines.extend_from_slice(message);
        self.lines.push(b'\n');
        let has_line_break = memchr::memchr2(b'\n', b'\r', message).is_some();
        if let Some(reframer) = read_options.coding.reframer {
            if has_line_break {
                reframer.flatten(&mut self.lines[start..start + message.len()]);
            }
        } else if has_line_break || may_run_on(&self.lines[start..], read_options, index) {
            self.isolated = Some(self.lines.split_off(start));
        }
    }

    /// Adds a message that holds no row. It becomes a bad row, for this `reason`.
    pub fn push_empty(&mut self, reason: String) {
        let line = self.empty.last().map_or(0, |it| it.line) + count_lines(&self.lines[self.counted_bytes..]) as u64;
        self.counted_bytes = self.lines.len();
        self.empty.push(EmptyMessage { line, reason });
    }

    /// Whether what it holds must be taken before it gets another message.
    pub fn is_full(&self) -> bool {
        self.isolated.is_some() || self.lines.len() >= CHUNK_BYTES
    }

    /// Empties it. See [`Framing::restarted_as`].
    pub fn take(&mut self, restarted_as: Option<Arc<str>>) -> MessageChunks {
        let Self { lines, empty, isolated, .. } = std::mem::take(self);
        let chunk = |lines: Vec<u8>, framing| Chunk::Messages(lines.into(), Arc::new(framing));
        MessageChunks {
            lines: chunk(lines, Framing { restarted_as, is_one_message: false, empty }),
            isolated: isolated.map(|line| chunk(line, Framing { is_one_message: true, ..Framing::default() })),
        }
    }
}

/// Whether an open quote or an escape may join the next message to this `line`.
fn may_run_on(line: &[u8], read_options: &ReadOptions, index: &mut Index) -> bool {
    let syntax = read_options.syntax;
    let has = |byte: u8| memchr::memchr(byte, line).is_some();
    let has_quote = syntax.quoted && has(syntax.quote);
    if !has_quote && !syntax.escape.is_some_and(has) {
        return false;
    }
    index.build(line, syntax);
    // Quotes are counted too, since the delimiter may turn out to be another.
    index.record_ends().last() != Some(line.len())
        || (has_quote && memchr::memchr_iter(syntax.quote, line).count() % 2 == 1)
}
