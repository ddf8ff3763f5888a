//! Rows to one file, in a table's format. Pieces of it are encoded on every core, and written in order.

use std::collections::VecDeque;
use std::fs::File;
use std::io::{self, Write};
use std::sync::Arc;

use datafusion::arrow::array::RecordBatch;
use datafusion::arrow::datatypes::SchemaRef;
use datafusion::parquet::arrow::arrow_writer::ArrowColumnChunk;
use datafusion::parquet::file::writer::SerializedFileWriter;
use flate2::write::GzEncoder;
use tokio::runtime::Handle;
use tokio_util::task::AbortOnDropHandle;

use super::document::DocumentWriter;
use super::row_group::RowGroups;
use crate::catalog::TableOptions;
use crate::connectors::source::Compression;
use crate::disk::BackgroundSyncFile;
use crate::formats::{Kind, TextWriter};
use crate::operators::{own_bytes, without_slack};

/// Row groups are this small so that a reader can give one to each core.
const GROUP_ROWS: usize = 128 << 10;
const TEXT_ROWS: usize = 8 << 10;

/// A piece of long rows ends at about this size.
const PIECE_BYTES: usize = 48 << 20;

/// What turns rows into a piece, on any core.
enum Recipe {
    Text(TextWriter, Compression),
    Parquet(RowGroups),
}

enum Piece {
    Text(Vec<u8>),
    Parquet(Vec<ArrowColumnChunk>),
}

enum Target {
    Text(BackgroundSyncFile),
    Parquet(Box<SerializedFileWriter<BackgroundSyncFile>>),
    Document(DocumentWriter),
}

pub struct Encoder {
    target: Target,
    recipe: Arc<Recipe>,
    /// The rows of the next piece, how many they are, and about how much memory they take.
    waiting: (Vec<RecordBatch>, usize, usize),
    /// The pieces that are being encoded.
    begun: VecDeque<AbortOnDropHandle<io::Result<Piece>>>,
}

/// Pieces that are compressed apart make one valid file together.
pub fn compressed(text: Vec<u8>, compression: Compression) -> io::Result<Vec<u8>> {
    match compression {
        Compression::None => Ok(text),
        Compression::Zstd => zstd::bulk::compress(&text, 0),
        Compression::Gzip => {
            let mut encoder = GzEncoder::new(Vec::with_capacity(text.len() / 3), flate2::Compression::new(3));
            encoder.write_all(&text).and_then(|()| encoder.finish())
        }
        Compression::Bzip2 | Compression::Xz | Compression::Deflate => {
            Err(io::Error::other(format!("weir reads {} files, and writes only .gz and .zst", compression.extension())))
        }
    }
}

impl Recipe {
    fn encode(&self, batches: &[RecordBatch]) -> io::Result<Piece> {
        match self {
            Self::Text(writer, compression) => {
                let cells: usize = batches.iter().map(|batch| batch.num_rows() * batch.num_columns()).sum();
                let mut text = Vec::with_capacity(16 * cells);
                batches.iter().try_for_each(|batch| writer.rows(batch, &mut text)).map_err(io::Error::other)?;
                compressed(text, *compression).map(Piece::Text)
            }
            Self::Parquet(groups) => Ok(Piece::Parquet(groups.encode(batches)?)),
        }
    }
}

impl Encoder {
    /// Writes to `file`. Text starts with a header if the format has one, and the file `is_new`.
    pub fn new(
        mut file: BackgroundSyncFile,
        options: &TableOptions,
        schema: &SchemaRef,
        is_new: bool,
    ) -> io::Result<Self> {
        let (format, writer) = (&options.format, TextWriter::for_table(&options.format, schema.clone()));
        let (target, recipe) = match format.kind {
            _ if let Some(document) = options.document => {
                let document = DocumentWriter::new(document, file.finish()?, &options.location, schema)
                    .map_err(io::Error::other)?;
                (Target::Document(document), Recipe::Text(writer, Compression::None))
            }
            Kind::Parquet => {
                let groups = RowGroups::new(schema.clone(), options.compression);
                (Target::Parquet(groups.file(file)?.into()), Recipe::Parquet(groups))
            }
            _ => {
                if is_new {
                    file.write_all(&compressed(writer.start_of_file(), options.compression)?)?;
                }
                (Target::Text(file), Recipe::Text(writer, options.compression))
            }
        };
        Ok(Self { target, recipe: recipe.into(), waiting: Default::default(), begun: VecDeque::new() })
    }

    /// This blocks, on work that it gives to the runtime's own threads.
    pub fn write(&mut self, batch: &RecordBatch) -> io::Result<()> {
        let most_rows = match &mut self.target {
            Target::Document(document) => return document.write(batch).map_err(io::Error::other),
            Target::Parquet(_) => GROUP_ROWS,
            Target::Text(_) => TEXT_ROWS,
        };
        let (batch, mut start) = (&without_slack(batch).map_err(io::Error::other)?, 0);
        let row_bytes = own_bytes(batch) / batch.num_rows().max(1);
        while start < batch.num_rows() {
            let (batches, rows, bytes) = &mut self.waiting;
            let count = (batch.num_rows() - start).min(most_rows - *rows);
            batches.push(batch.slice(start, count));
            (start, *rows, *bytes) = (start + count, *rows + count, *bytes + count * row_bytes);
            if *rows == most_rows || *bytes >= PIECE_BYTES {
                self.begin_piece()?;
            }
        }
        Ok(())
    }

    fn begin_piece(&mut self) -> io::Result<()> {
        let Ok(runtime) = Handle::try_current() else { return self.flush() };
        let ((batches, ..), recipe) = (std::mem::take(&mut self.waiting), self.recipe.clone());
        self.begun.push_back(AbortOnDropHandle::new(runtime.spawn(async move { recipe.encode(&batches) })));
        self.settle(2 * runtime.metrics().num_workers())
    }

    /// Writes the pieces that are done, and waits until no more than `most` are not.
    fn settle(&mut self, most: usize) -> io::Result<()> {
        while let count = self.begun.len()
            && let Some(piece) = self.begun.pop_front_if(|piece| count > most || piece.is_finished())
        {
            self.put(futures::executor::block_on(piece)??)?;
        }
        Ok(())
    }

    fn put(&mut self, piece: Piece) -> io::Result<()> {
        match (&mut self.target, piece) {
            (Target::Text(file), Piece::Text(bytes)) => file.write_all(&bytes),
            (Target::Parquet(writer), Piece::Parquet(columns)) => {
                let mut group = writer.next_row_group()?;
                columns.into_iter().try_for_each(|column| column.append_to_row_group(&mut group))?;
                Ok(group.close().map(drop)?)
            }
            _ => Err(io::Error::other("internal error: a piece of another format")),
        }
    }

    /// How much it holds that is not in the file yet, and is not on its way there.
    pub fn held_bytes(&self) -> usize {
        self.waiting.2
    }

    /// Writes all that it holds.
    pub fn flush(&mut self) -> io::Result<()> {
        let (batches, rows, _) = std::mem::take(&mut self.waiting);
        let last = (rows > 0).then(|| self.recipe.encode(&batches)).transpose()?;
        self.settle(0)?;
        last.map_or(Ok(()), |piece| self.put(piece))
    }

    pub fn finish(mut self) -> io::Result<File> {
        self.flush()?;
        match self.target {
            Target::Text(file) => file.finish(),
            Target::Parquet(writer) => writer.into_inner()?.finish(),
            Target::Document(document) => document.finish(),
        }
    }
}
