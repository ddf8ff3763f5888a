//! A file as the text that `weir replay` plays: a binary format as CSV, and the rest unpacked and in UTF-8.

use std::fs::File;
use std::io::{self, Cursor, Read};
use std::path::Path;

use datafusion::arrow::array::RecordBatch;
use weir_replay::Text;

use crate::formats::binary::{BinaryFormat, Piece};
use crate::formats::{Coding, Compression, START_BYTES, TextFormat, TextWriter, registry};

/// Opens a file for a [`Replay`](weir_replay::Replay). Its content tells what it is.
pub fn open_for_replay(path: &Path) -> io::Result<Text> {
    let file = File::open(path)?;
    let (start, bytes) = peek(Box::new(file.try_clone()?))?;
    if let Some(binary) = registry::by_content(&start).and_then(|format| format.family().binary()) {
        return Ok(Text { lines: Box::new(BinaryAsCsv::open(binary, &file)?), has_header: true });
    }
    let compression = match start[..] {
        [0x1f, 0x8b, ..] => Compression::Gzip,
        [0x28, 0xb5, 0x2f, 0xfd, ..] => Compression::Zstd,
        [0xfd, b'7', b'z', b'X', b'Z', 0, ..] => Compression::Xz,
        [b'B', b'Z', b'h', _, b'1', b'A', b'Y', b'&', b'S', b'Y', ..] => Compression::Bzip2,
        // Text can start as zlib's streams do.
        [0x78, ..] if Compression::of(&path.to_string_lossy()) == Compression::Deflate => Compression::Deflate,
        _ => Compression::None,
    };
    let (start, bytes) = match compression {
        Compression::None => (start, bytes),
        packed => peek(Coding::default().open(bytes, packed.extension())?)?,
    };
    let coding = Coding::by_content(&start);
    let lines = if coding.is_plain(&start) { bytes } else { coding.open(bytes, "")? };
    Ok(Text { lines, has_header: false })
}

/// The start of `bytes`, and all of them.
fn peek(mut bytes: Box<dyn Read>) -> io::Result<(Vec<u8>, Box<dyn Read>)> {
    let mut start = Vec::new();
    bytes.by_ref().take(START_BYTES as u64).read_to_end(&mut start)?;
    Ok((start.clone(), Box::new(Cursor::new(start).chain(bytes))))
}

/// The header and the rows of a binary file, made as they are read.
struct BinaryAsCsv {
    pieces: std::vec::IntoIter<Piece>,
    /// The rows of the current piece that are not text yet.
    rows: RecordBatch,
    writer: TextWriter,
    text: Cursor<Vec<u8>>,
}

impl BinaryAsCsv {
    const ROWS_AT_ONCE: usize = 4096;

    fn open(format: &dyn BinaryFormat, file: &File) -> io::Result<Self> {
        let schema = format.schema(file)?;
        let columns: Vec<_> = schema.fields().iter().map(|field| field.name().to_lowercase()).collect();
        let writer = TextWriter::new(TextFormat::Delimited(b','), schema.clone());
        let mut header = Vec::new();
        writer.header(&mut header);
        Ok(Self {
            pieces: format.pieces(file, &columns)?.into_iter(),
            rows: RecordBatch::new_empty(schema),
            text: Cursor::new(header),
            writer,
        })
    }
}

impl Read for BinaryAsCsv {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        while self.text.position() == self.text.get_ref().len() as u64 {
            if self.rows.num_rows() == 0 {
                let Some(piece) = self.pieces.next() else { return Ok(0) };
                self.rows = (piece.read)()?;
            }
            let count = self.rows.num_rows().min(Self::ROWS_AT_ONCE);
            let mut text = Vec::new();
            self.writer.rows(&self.rows.slice(0, count), &mut text).map_err(io::Error::other)?;
            self.rows = self.rows.slice(count, self.rows.num_rows() - count);
            self.text = Cursor::new(text);
        }
        self.text.read(buffer)
    }
}
