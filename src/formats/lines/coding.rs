//! Stored bytes to lines of UTF-8: decompressed, transcoded, and reframed if a record is not a line.

use std::fmt::Debug;
use std::io::{self, BufRead, BufReader, Read};

use encoding_rs::Encoding;
use encoding_rs_io::DecodeReaderBytesBuilder;

use crate::formats::{Compression, Family, registry};

/// How much of a file's start is looked at to tell what it is.
pub const START_BYTES: usize = 256;

const PLAIN_BUFFER_BYTES: usize = 8 << 10;
const COMPRESSED_BUFFER_BYTES: usize = 256 << 10;

/// Puts each record on a line, for a format in which line breaks may also be mere whitespace.
pub trait Reframer: Debug + Sync {
    /// Whether text with this `start` has to be reframed. `None` until more of it shows that.
    fn is_needed(&self, start: &[u8]) -> Option<bool>;

    /// `text` with a record to a line. As far as can be, a record stays on the line that it started on.
    fn reframe(&self, text: Box<dyn Read>) -> Box<dyn Read>;

    /// Puts a space in place of each line break in `record` that is mere whitespace.
    fn flatten(&self, record: &mut [u8]);
}

/// What must be known of stored text, beside its name, to read it as lines.
#[derive(Clone, Copy, Debug, Default)]
pub struct Coding {
    /// Its encoding, where that is not UTF-8 and no byte-order mark says so.
    pub encoding: Option<&'static Encoding>,
    /// Its format's reframer, if the format has one.
    pub reframer: Option<&'static dyn Reframer>,
    /// The byte that ends its records, where that is no line end.
    pub record_delimiter: Option<u8>,
}

impl Coding {
    /// The coding of text that has this `start`, and about which nothing else is known.
    pub fn by_content(start: &[u8]) -> Self {
        let reframer = registry::by_content(start).and_then(|format| match format.family() {
            Family::Lines(lines) => lines.reframer,
            Family::Binary(_) | Family::Document { .. } => None,
        });
        Self { reframer, ..Self::default() }
    }

    /// Whether text that has this `start` is lines of UTF-8 as it is.
    pub fn is_plain(self, start: &[u8]) -> bool {
        let is_utf16 = matches!(start, [0xff, 0xfe, ..] | [0xfe, 0xff, ..]);
        let needs_reframing = self.reframer.is_some_and(|reframer| reframer.is_needed(start) == Some(true));
        !is_utf16 && self.encoding.is_none() && self.record_delimiter.is_none() && !needs_reframing
    }

    /// The lines of `bytes`, which are the content of the file `name`.
    pub fn open(self, bytes: impl Read + 'static, name: &str) -> io::Result<Box<dyn Read>> {
        let compression = Compression::of(name);
        let is_compressed = compression != Compression::None;
        let capacity = if is_compressed { COMPRESSED_BUFFER_BYTES } else { PLAIN_BUFFER_BYTES };
        let mut bytes = BufReader::with_capacity(capacity, bytes);
        // The transcoder waits for three bytes to look for a byte-order mark, and a pipe may have fewer for a long time.
        let is_utf8 =
            !is_compressed && self.encoding.is_none() && !matches!(bytes.fill_buf()?, [0xef | 0xfe | 0xff, ..]);
        let mut text = compression.decompress(bytes)?;
        if !is_utf8 {
            let mut transcoder = DecodeReaderBytesBuilder::new();
            text = Box::new(transcoder.encoding(self.encoding).utf8_passthru(true).bom_override(true).build(text));
        }
        if let Some(delimiter) = self.record_delimiter {
            text = Box::new(RecordsAsLines { text, delimiter });
        }
        match self.reframer {
            Some(reframer) => reframe_if_needed(reframer, text),
            None => Ok(text),
        }
    }
}

/// Decides on as few bytes as it can, since a pipe may not have more yet.
fn reframe_if_needed(reframer: &dyn Reframer, mut text: Box<dyn Read>) -> io::Result<Box<dyn Read>> {
    let mut start = Vec::new();
    let mut byte = [0];
    while reframer.is_needed(&start).is_none() && start.len() < START_BYTES && text.read(&mut byte)? > 0 {
        start.push(byte[0]);
    }
    let is_needed = reframer.is_needed(&start) == Some(true);
    let text: Box<dyn Read> = Box::new(io::Cursor::new(start).chain(text));
    Ok(if is_needed { reframer.reframe(text) } else { text })
}

/// Text in which line feeds and the `delimiter` of its records are swapped.
struct RecordsAsLines {
    text: Box<dyn Read>,
    delimiter: u8,
}

impl Read for RecordsAsLines {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.text.read(buffer)?;
        for byte in &mut buffer[..count] {
            match *byte {
                b'\r' => return Err(io::Error::other("with a `record_delimiter`, it may hold no carriage return")),
                b'\n' => *byte = self.delimiter,
                other if other == self.delimiter => *byte = b'\n',
                _ => {}
            }
        }
        Ok(count)
    }
}
