//! The compression of a whole file, which its extension names.

use std::io::{self, BufRead, Read, Write};

use flate2::bufread::ZlibDecoder;
use flate2::write::GzEncoder;

const GZIP_LEVEL: u32 = 3;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Compression {
    None,
    Gzip,
    Zstd,
    Bzip2,
    Xz,
    /// zlib's format, which Hadoop writes by default.
    Deflate,
}

impl Compression {
    /// The compression that the extension of `path` names.
    pub fn of(path: &str) -> Self {
        let ends_in = |ending: &str| {
            let start = path.len().saturating_sub(ending.len());
            path.as_bytes()[start..].eq_ignore_ascii_case(ending.as_bytes())
        };
        [Self::Gzip, Self::Zstd, Self::Bzip2, Self::Xz, Self::Deflate]
            .into_iter()
            .find(|compression| ends_in(compression.extension()))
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

    /// Compresses one piece of a file. Pieces that are compressed apart make a valid file when they are joined.
    pub fn compress(self, text: Vec<u8>) -> io::Result<Vec<u8>> {
        match self {
            Self::None => Ok(text),
            Self::Zstd => zstd::bulk::compress(&text, 0),
            Self::Gzip => {
                let compressed = Vec::with_capacity(text.len() / 3);
                let mut encoder = GzEncoder::new(compressed, flate2::Compression::new(GZIP_LEVEL));
                encoder.write_all(&text)?;
                encoder.finish()
            }
            Self::Bzip2 | Self::Xz | Self::Deflate => {
                Err(io::Error::other(format!("weir reads {} files, and writes only .gz and .zst", self.extension())))
            }
        }
    }

    /// The content of `bytes`, which may be several compressed pieces in a row.
    pub(super) fn decompress(self, bytes: impl BufRead + 'static) -> io::Result<Box<dyn Read>> {
        Ok(match self {
            Self::None => Box::new(bytes),
            Self::Gzip => Box::new(flate2::bufread::MultiGzDecoder::new(bytes)),
            Self::Zstd => Box::new(zstd::Decoder::with_buffer(bytes)?),
            Self::Bzip2 => Box::new(bzip2::bufread::MultiBzDecoder::new(bytes)),
            Self::Xz => Box::new(liblzma::bufread::XzDecoder::new_multi_decoder(bytes)),
            Self::Deflate => Box::new(MultiZlibDecoder(ZlibDecoder::new(Box::new(bytes)))),
        })
    }
}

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
