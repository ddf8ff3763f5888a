//! A file as whole records, a block at a time.

use std::fs::File;
use std::io::{self, Read};
use std::path::Path;

use weir_decode::{Index, LIVE_LINE_LIMIT, RECORD_LIMIT, Syntax, count_lines, line_at};

const BLOCK_BYTES: u64 = 256 << 10;

pub struct Records {
    file: File,
    buffer: Vec<u8>,
    /// Where each record of the current block ends.
    ends: Vec<usize>,
    index: Index,
    at_end: bool,
    pub syntax: Syntax,
}

impl Records {
    pub fn open(path: &Path) -> io::Result<Self> {
        let (file, index) = (File::open(path)?, Index::default());
        let mut records =
            Self { file, buffer: Vec::new(), ends: Vec::new(), index, at_end: false, syntax: Syntax::LINES };
        records.fill()?;
        if let [0x1f, 0x8b, ..] | [0x28, 0xb5, 0x2f, 0xfd, ..] = records.buffer[..] {
            return Err(io::Error::other("it is compressed; unpack it first"));
        }
        records.syntax = syntax_of(&records.buffer);
        Ok(records)
    }

    fn fill(&mut self) -> io::Result<()> {
        self.at_end = (&self.file).take(BLOCK_BYTES).read_to_end(&mut self.buffer)? < BLOCK_BYTES as usize;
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
            if self.ends.is_empty() && (self.at_end || count_lines(&self.buffer) >= LIVE_LINE_LIMIT) {
                // A quote that nothing closes is part of its own line alone.
                self.ends.extend(line_at(&self.buffer, 0).map(|(_, next)| next));
            }
            match (self.ends.is_empty(), self.at_end) {
                (false, _) => return Ok(Some((&self.buffer, &self.ends))),
                (true, true) => return Ok(None),
                _ if self.buffer.len() > 4 * RECORD_LIMIT => {
                    return Err(io::Error::other("a line is longer than 64 MiB"));
                }
                _ => self.fill()?,
            }
        }
    }
}

/// JSON is plain lines. Otherwise the first line tells the delimiter.
fn syntax_of(start: &[u8]) -> Syntax {
    let first_line = start.trim_ascii_start().split(|&byte| byte == b'\n').next().unwrap_or_default();
    let uses = |delimiter: &u8| first_line.iter().filter(|byte| *byte == delimiter).count();
    let delimiter = b"|;\t,".iter().copied().max_by_key(uses).unwrap_or(b',');
    if without_mark(first_line).starts_with(b"{") { Syntax::LINES } else { Syntax { delimiter, quoted: true } }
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
