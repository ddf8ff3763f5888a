//! A file as whole records, a block at a time.

use std::fs::File;
use std::io::{self, Read};
use std::path::Path;

use weir_decode::{Index, MAX_LIVE_RECORD_LINES, MAX_RECORD_BYTES, Syntax, count_lines, line_at};

use crate::{Replay, Text};

const BLOCK_BYTES: u64 = 256 << 10;

/// How files that are not text start, and what they are.
const NOT_TEXT: [(&[u8], &str); 12] = [
    (b"\x1f\x8b", "compressed with gzip"),
    (b"\x28\xb5\x2f\xfd", "compressed with zstd"),
    (b"\xfd7zXZ\0", "compressed with xz"),
    (b"BZh", "compressed with bzip2"),
    (b"\x04\x22\x4d\x18", "compressed with LZ4"),
    (b"\xff\x06\0\0sNaPpY", "compressed with Snappy"),
    (b"PK\x03\x04", "a zip archive or a workbook"),
    (b"PAR1", "Parquet"),
    (b"ORC", "ORC"),
    (b"Obj\x01", "Avro"),
    (b"ARROW1", "Arrow"),
    (b"SQLite format 3\0", "a SQLite database"),
];

pub struct Records {
    lines: Box<dyn Read>,
    buffer: Vec<u8>,
    /// Where each record of the current block ends.
    ends: Vec<usize>,
    index: Index,
    at_end: bool,
    pub syntax: Syntax,
    /// Whether its format gives it a header.
    pub has_header: bool,
}

impl Records {
    pub fn open(replay: &Replay, path: &Path) -> io::Result<Self> {
        let Text { lines, has_header } = match replay.open {
            Some(open) => open(path)?,
            None => Text { lines: Box::new(File::open(path)?), has_header: false },
        };
        let mut records = Self {
            lines,
            buffer: Vec::new(),
            ends: Vec::new(),
            index: Index::default(),
            at_end: false,
            syntax: Syntax::LINES,
            has_header,
        };
        records.fill()?;
        if let Some(kind) = binary_kind(&records.buffer) {
            return Err(io::Error::other(format!("it is {kind}; unpack it, or convert it to CSV first")));
        }
        // A format that has a header of its own is given as plain CSV.
        records.syntax = if has_header { Syntax::CSV } else { syntax_of(&records.buffer) };
        while !records.at_end
            && records.buffer.len() <= MAX_RECORD_BYTES
            && !records.buffer.trim_ascii().contains(&b'\n')
        {
            records.fill()?;
        }
        Ok(records)
    }

    /// The first two records that are not blank, before any block is taken. The second may be empty.
    pub fn first_two(&self) -> Option<(&[u8], &[u8])> {
        let mut index = Index::default();
        index.build(&self.buffer, self.syntax);
        let mut start = 0;
        let ends = index.record_ends().chain([self.buffer.len()]);
        let records = ends.map(|end| &self.buffer[std::mem::replace(&mut start, end)..end]);
        let mut records = records.filter(|record| !record.trim_ascii().is_empty());
        Some((records.next()?, records.next().unwrap_or_default()))
    }

    fn fill(&mut self) -> io::Result<()> {
        self.at_end = self.lines.by_ref().take(BLOCK_BYTES).read_to_end(&mut self.buffer)? < BLOCK_BYTES as usize;
        if self.at_end && self.buffer.last().is_some_and(|&last| last != b'\n') {
            self.buffer.push(b'\n');
        }
        Ok(())
    }

    /// The next block, and where each of its records ends. `None` at the end of the file.
    pub fn next_block(&mut self) -> io::Result<Option<(&[u8], &[usize])>> {
        self.buffer.drain(..self.ends.last().copied().unwrap_or(0));
        loop {
            self.index.build(&self.buffer, self.syntax);
            self.ends.clear();
            self.ends.extend(self.index.record_ends());
            if self.ends.is_empty() && (self.at_end || count_lines(&self.buffer) >= MAX_LIVE_RECORD_LINES) {
                // A quote that nothing closes is part of its own line alone.
                self.ends.extend(line_at(&self.buffer, 0).map(|(_, next)| next));
            }
            match (self.ends.is_empty(), self.at_end) {
                (false, _) => return Ok(Some((&self.buffer, &self.ends))),
                (true, true) => return Ok(None),
                _ if self.buffer.len() > 4 * MAX_RECORD_BYTES => {
                    return Err(io::Error::other("a line is longer than 64 MiB"));
                }
                _ => self.fill()?,
            }
        }
    }
}

/// What a file that has this `start` is, if not text. Text may begin with `ORC` too, but has no control characters.
fn binary_kind(start: &[u8]) -> Option<&'static str> {
    let (_, kind) = NOT_TEXT.iter().find(|(magic, _)| start.starts_with(magic))?;
    let is_text = |byte: &u8| *byte >= b' ' || byte.is_ascii_whitespace();
    (!start.iter().take(1024).all(is_text)).then_some(*kind)
}

/// JSON is plain lines. Otherwise the first line tells the delimiter, by what it has outside quotes.
fn syntax_of(start: &[u8]) -> Syntax {
    let first_line = start.trim_ascii_start().split(|&byte| byte == b'\n').next().unwrap_or_default();
    let unquoted = || first_line.split(|&byte| byte == b'"').step_by(2).flatten();
    let uses = |delimiter: &u8| unquoted().filter(|byte| *byte == delimiter).count();
    let delimiter = b"|;\t,".iter().copied().max_by_key(uses).unwrap_or(b',');
    if without_mark(first_line).starts_with(b"{") { Syntax::LINES } else { Syntax { delimiter, ..Syntax::CSV } }
}

/// Cuts what the player writes, which is always whole records, into those again.
pub struct EachRecord<F> {
    pub send: F,
    pub index: Index,
}

impl<F: FnMut(&[u8]) -> io::Result<()>> io::Write for EachRecord<F> {
    fn write(&mut self, block: &[u8]) -> io::Result<usize> {
        self.index.build(block, syntax_of(block));
        let mut start = 0;
        for end in self.index.record_ends().chain([block.len()]) {
            let record = without_mark(&block[std::mem::replace(&mut start, end)..end]);
            let record = record.strip_suffix(b"\n").unwrap_or(record);
            if !record.trim_ascii().is_empty() {
                (self.send)(record.strip_suffix(b"\r").unwrap_or(record))?;
            }
        }
        Ok(block.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// `record` less a byte-order mark, which belongs only at the very start of a feed.
pub fn without_mark(record: &[u8]) -> &[u8] {
    record.strip_prefix(b"\xEF\xBB\xBF").unwrap_or(record)
}
