//! Stored bytes to lines of UTF-8: decompressed, decoded, and taken out of a JSON array.

use std::io::{self, BufRead, BufReader, Read};

use encoding_rs::Encoding;
use encoding_rs_io::DecodeReaderBytesBuilder;
use flate2::bufread::ZlibDecoder;

use super::document::{Lines, is_document};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Compression {
    None,
    Gzip,
    Zstd,
    Bzip2,
    Xz,
    /// zlib's, which Hadoop writes by default.
    Deflate,
}

impl Compression {
    pub fn of(path: &str) -> Self {
        let ends_in = |ending: &str| {
            path.as_bytes()[path.len().saturating_sub(ending.len())..].eq_ignore_ascii_case(ending.as_bytes())
        };
        [Self::Gzip, Self::Zstd, Self::Bzip2, Self::Xz, Self::Deflate]
            .into_iter()
            .find(|it| ends_in(it.extension()))
            .unwrap_or(Self::None)
    }

    pub fn extension(self) -> &'static str {
        match self {
            Self::None => "",
            Self::Gzip => ".gz",
            Self::Zstd => ".zst",
            Self::Bzip2 => ".bz2",
            Self::Xz => ".xz",
            Self::Deflate => ".deflate",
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
    /// What ends its records, where that is no line end.
    pub record_delimiter: Option<u8>,
}

impl Coding {
    /// Whether text that has this `start` is lines of UTF-8 as it is.
    pub fn is_plain(self, start: &[u8]) -> bool {
        let is_utf16 = matches!(start, [0xff, 0xfe, ..] | [0xfe, 0xff, ..]);
        !is_utf16
            && self.encoding.is_none()
            && self.record_delimiter.is_none()
            && !(self.is_json && is_document(start) == Some(true))
    }

    /// The text of `bytes`, which are called `name`.
    pub fn open(self, bytes: impl Read + 'static, name: &str) -> io::Result<Box<dyn Read>> {
        let compression = Compression::of(name);
        let mut bytes =
            BufReader::with_capacity(if compression == Compression::None { 8 << 10 } else { 256 << 10 }, bytes);
        // The decoder waits for three bytes to look for a byte-order mark, and a pipe may have fewer for a long time.
        let is_utf8 = compression == Compression::None
            && self.encoding.is_none()
            && !matches!(bytes.fill_buf()?, [0xef | 0xfe | 0xff, ..]);
        let mut text: Box<dyn Read> = match compression {
            Compression::None => Box::new(bytes),
            Compression::Gzip => Box::new(flate2::bufread::MultiGzDecoder::new(bytes)),
            Compression::Zstd => Box::new(zstd::Decoder::with_buffer(bytes)?),
            Compression::Bzip2 => Box::new(bzip2::bufread::MultiBzDecoder::new(bytes)),
            Compression::Xz => Box::new(liblzma::bufread::XzDecoder::new_multi_decoder(bytes)),
            Compression::Deflate => Box::new(MultiZlibDecoder(ZlibDecoder::new(Box::new(bytes)))),
        };
        if !is_utf8 {
            let mut decoder = DecodeReaderBytesBuilder::new();
            text = Box::new(decoder.encoding(self.encoding).utf8_passthru(true).bom_override(true).build(text));
        }
        if let Some(delimiter) = self.record_delimiter {
            text = Box::new(RecordsAsLines { text, delimiter });
        }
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

/// Reads zlib streams one after another, as Hadoop does with files that were joined.
struct MultiZlibDecoder(ZlibDecoder<Box<dyn BufRead>>);

impl Read for MultiZlibDecoder {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        loop {
            let count = self.0.read(buffer)?;
            if count > 0 || buffer.is_empty() || self.0.get_mut().fill_buf()?.is_empty() {
                return Ok(count);
            }
            let rest = std::mem::replace(self.0.get_mut(), Box::new(io::empty()));
            self.0.reset(rest);
        }
    }
}

/// Text in which line feeds and the `delimiter` of its records have changed places.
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
