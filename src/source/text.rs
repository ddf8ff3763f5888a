//! Stored bytes to lines of UTF-8: decompressed, decoded, and taken out of a JSON array.

use std::io::{self, BufReader, Read};

use encoding_rs::Encoding;
use encoding_rs_io::DecodeReaderBytesBuilder;

use super::document::{Lines, is_document};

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
