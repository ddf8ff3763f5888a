//! Batches to a file of lines.

use std::fs::File;
use std::io::{self, Write};

use datafusion::arrow::array::RecordBatch;

use crate::disk::BackgroundSyncFile;
use crate::formats::piece_writer::{PieceEncoder, PieceWriter};
use crate::formats::{Compression, FileWriter, TextWriter, WriteSpec};

/// The writer of any format of lines. A new file starts with its header, if it is to have one.
pub fn open(mut file: BackgroundSyncFile, spec: &WriteSpec) -> io::Result<Box<dyn FileWriter>> {
    let writer = TextWriter::for_table(spec.options, spec.schema.clone());
    if spec.is_new {
        file.write_all(&spec.options.compression.compress(writer.start_of_file())?)?;
    }
    let encoder = LineEncoder { writer, compression: spec.options.compression };
    Ok(Box::new(PieceWriter::new(encoder, file)))
}

struct LineEncoder {
    writer: TextWriter,
    compression: Compression,
}

impl PieceEncoder for LineEncoder {
    type Piece = Vec<u8>;
    type Output = BackgroundSyncFile;

    const MAX_ROWS: usize = 8 << 10;

    fn encode(&self, batches: &[RecordBatch]) -> io::Result<Vec<u8>> {
        let mut text = Vec::new();
        for batch in batches {
            self.writer.rows(batch, &mut text).map_err(io::Error::other)?;
        }
        self.compression.compress(text)
    }

    fn append(file: &mut BackgroundSyncFile, piece: Vec<u8>) -> io::Result<()> {
        file.write_all(&piece)
    }

    fn finish(file: BackgroundSyncFile) -> io::Result<File> {
        file.finish()
    }
}
