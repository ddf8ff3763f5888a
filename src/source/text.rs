//! Stored bytes to lines of UTF-8: decompressed, decoded, and taken out of a JSON array.

use std::io::{self, BufRead, BufReader, Read};

use encoding_rs::Encoding;
use encoding_rs_io::DecodeReaderBytesBuilder;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Compression {
    None,
    Gzip,
    Zstd,
}

impl Compression {
    pub fn of(path: &str) -> Self {
        let ends_in = |ending: &str| {
            path.as_bytes()[path.len().saturating_sub(ending.len())..].eq_ignore_ascii_case(ending.as_bytes())
        };
        [Self::Gzip, Self::Zstd].into_iter().find(|it| ends_in(it.extension())).unwrap_or(Self::None)
    }

    pub fn extension(self) -> &'static str {
        match self {
            Self::None => "",
            Self::Gzip => ".gz",
            Self::Zstd => ".zst",
        }
    }
}

/// What is known of text beside its name.
#[derive(Clone, Copy, Debug, Default)]
pub struct Coding {
    /// What it is in, where that is not UTF-8 and no byte-order mark says so.
    pub encoding: Option<&'static Encoding>,
    /// Whether it is JSON, which may be one array, or objects of several lines each.
    pub is_json: bool,
}

impl Coding {
    /// Whether text that has this `start` is lines of UTF-8 as it is.
    pub fn is_plain(self, start: &[u8]) -> bool {
        let is_utf16 = matches!(start, [0xff, 0xfe, ..] | [0xfe, 0xff, ..]);
        !is_utf16 && self.encoding.is_none() && !(self.is_json && is_document(start) == Some(true))
    }

    /// The text of `bytes`, which are called `name`.
    pub fn open(self, bytes: impl Read + 'static, name: &str) -> io::Result<Box<dyn Read>> {
        let bytes: Box<dyn Read> = match Compression::of(name) {
            Compression::None => Box::new(bytes),
            Compression::Gzip => {
                Box::new(flate2::bufread::MultiGzDecoder::new(BufReader::with_capacity(256 << 10, bytes)))
            }
            Compression::Zstd => Box::new(zstd::Decoder::new(bytes)?),
        };
        let mut text =
            DecodeReaderBytesBuilder::new().encoding(self.encoding).utf8_passthru(true).bom_override(true).build(bytes);
        let (mut start, mut byte) = (Vec::new(), [0]);
        while self.is_json && is_document(&start).is_none() && start.len() < START_BYTES && text.read(&mut byte)? > 0 {
            start.push(byte[0]);
        }
        let is_document = is_document(&start) == Some(true);
        let text = io::Cursor::new(start).chain(text);
        Ok(if is_document { Box::new(Lines::new(BufReader::with_capacity(64 << 10, text))) } else { Box::new(text) })
    }
}

/// How much of a file's start is looked at to tell what it is.
pub const START_BYTES: usize = 256;

/// Whether JSON is anything but an object to a line. `None` until its `start` shows that.
fn is_document(start: &[u8]) -> Option<bool> {
    let (&first, rest) =
        start[start.iter().take_while(|byte| !byte.is_ascii()).count()..].trim_ascii_start().split_first()?;
    let second = rest.iter().position(|byte| !byte.is_ascii_whitespace())?;
    Some(match (first, rest[second]) {
        (b'[', b'{' | b']') => true,
        (b'{', b'"') => rest[..second].contains(&b'\n'),
        _ => false,
    })
}

/// Puts each object of a JSON document on a line, which is the line it started on where that is free.
struct Lines<R> {
    document: R,
    ready: io::Cursor<Vec<u8>>,
    depth: usize,
    is_in_array: bool,
    is_in_string: bool,
    is_escaped: bool,
    /// Whether a line has been begun, and how many line ends the document is ahead by.
    is_begun: bool,
    owed_lines: i64,
}

impl<R: BufRead> Lines<R> {
    fn new(document: R) -> Self {
        Self {
            document,
            ready: io::Cursor::default(),
            depth: 0,
            is_in_array: false,
            is_in_string: false,
            is_escaped: false,
            is_begun: false,
            owed_lines: 0,
        }
    }

    fn take(&mut self, byte: u8, out: &mut Vec<u8>) {
        let is_line_end = byte == b'\n' || byte == b'\r';
        self.owed_lines += i64::from(byte == b'\n');
        match byte {
            // No string holds a line end, so one that has lost its closing quote ends there.
            _ if self.is_in_string => {
                self.is_in_string = !is_line_end && (self.is_escaped || byte != b'"');
                self.is_escaped = !self.is_escaped && byte == b'\\';
            }
            b'[' if self.depth == 0 && !self.is_in_array => return self.is_in_array = true,
            b']' | b',' if self.depth == 0 => {
                self.is_in_array &= byte == b',';
                return self.end_line(out);
            }
            _ if !self.is_begun && (byte.is_ascii_whitespace() || !byte.is_ascii()) => return,
            b'"' => self.is_in_string = true,
            b'[' | b'{' => {
                if self.depth == 0 {
                    self.end_line(out);
                }
                self.depth += 1;
            }
            b']' | b'}' => self.depth = self.depth.saturating_sub(1),
            _ => {}
        }
        if !std::mem::replace(&mut self.is_begun, true) && self.owed_lines > 0 {
            out.resize(out.len() + std::mem::take(&mut self.owed_lines) as usize, b'\n');
        }
        out.push(if is_line_end { b' ' } else { byte });
        if byte == b'}' && self.depth == 0 && !self.is_in_string {
            self.end_line(out);
        }
    }

    fn end_line(&mut self, out: &mut Vec<u8>) {
        if std::mem::take(&mut self.is_begun) {
            out.push(b'\n');
            self.owed_lines -= 1;
        }
    }
}

impl<R: BufRead> Read for Lines<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        while self.ready.fill_buf()?.is_empty() {
            let (bytes, mut out) = (self.document.fill_buf()?.to_vec(), Vec::with_capacity(64 << 10));
            if bytes.is_empty() {
                return if self.is_in_array { Err(io::ErrorKind::UnexpectedEof.into()) } else { Ok(0) };
            }
            bytes.iter().for_each(|&byte| self.take(byte, &mut out));
            self.document.consume(bytes.len());
            self.ready = io::Cursor::new(out);
        }
        self.ready.read(buffer)
    }
}
