//! Writing a Parquet file, whose row groups are encoded on every core.

use std::fs::File;
use std::io::{self, Write};

use datafusion::arrow::array::{Array, RecordBatch};
use datafusion::arrow::datatypes::SchemaRef;
use datafusion::parquet::arrow::ArrowWriter;
use datafusion::parquet::arrow::arrow_writer::{
    ArrowColumnChunk, ArrowRowGroupWriterFactory, ArrowWriterOptions, compute_leaves,
};
use datafusion::parquet::basic;
use datafusion::parquet::errors::Result;
use datafusion::parquet::file::properties::{WriterProperties, WriterPropertiesBuilder};
use datafusion::parquet::file::writer::SerializedFileWriter;

use crate::disk::BackgroundSyncFile;
use crate::formats::piece_writer::{PieceEncoder, PieceWriter};
use crate::formats::{Compression, FileWriter, WriteSpec};

/// Text with more distinct values than fit in this gains little from a dictionary, and is slow to make one.
const MAX_DICTIONARY_BYTES: usize = 128 << 10;

/// How many values of a column are looked at to tell whether it should have a dictionary.
const SAMPLE_VALUES: usize = 2048;

/// How many values the library encodes between its checks of a page's size.
const WRITE_BATCH_VALUES: usize = 4096;

pub fn open(file: BackgroundSyncFile, spec: &WriteSpec) -> io::Result<Box<dyn FileWriter>> {
    let compression = match spec.options.compression {
        Compression::None | Compression::Bzip2 | Compression::Xz | Compression::Deflate => basic::Compression::SNAPPY,
        Compression::Gzip => basic::Compression::GZIP(Default::default()),
        Compression::Zstd => basic::Compression::ZSTD(Default::default()),
    };
    let encoder = RowGroupEncoder { schema: spec.schema.clone(), compression };
    let (output, _) = encoder.library_writer(file, WriterProperties::builder())?;
    Ok(Box::new(PieceWriter::new(encoder, output)))
}

struct RowGroupEncoder {
    schema: SchemaRef,
    compression: basic::Compression,
}

impl PieceEncoder for RowGroupEncoder {
    type Piece = Vec<ArrowColumnChunk>;
    type Output = SerializedFileWriter<BackgroundSyncFile>;

    /// Row groups are this small so that a reader can give one to each core.
    const MAX_ROWS: usize = 128 << 10;

    fn encode(&self, batches: &[RecordBatch]) -> io::Result<Self::Piece> {
        // The library takes properties only from a file, and they may differ from group to group.
        let (_, factory) = self.library_writer(io::sink(), self.properties_for(batches))?;
        let mut writers = factory.create_column_writers(0)?;
        for batch in batches {
            let mut leaves = Vec::new();
            for (field, column) in self.schema.fields().iter().zip(batch.columns()) {
                leaves.extend(compute_leaves(field, column)?);
            }
            for (writer, leaf) in writers.iter_mut().zip(&leaves) {
                writer.write(leaf)?;
            }
        }
        Ok(writers.into_iter().map(|writer| writer.close()).collect::<Result<_>>()?)
    }

    fn append(output: &mut Self::Output, columns: Self::Piece) -> io::Result<()> {
        let mut group = output.next_row_group()?;
        for column in columns {
            column.append_to_row_group(&mut group)?;
        }
        group.close()?;
        Ok(())
    }

    fn finish(output: Self::Output) -> io::Result<File> {
        output.into_inner()?.finish()
    }
}

impl RowGroupEncoder {
    fn library_writer<W: Write + Send>(
        &self,
        file: W,
        properties: WriterPropertiesBuilder,
    ) -> Result<(SerializedFileWriter<W>, ArrowRowGroupWriterFactory)> {
        let properties = properties.set_compression(self.compression).build();
        let options = ArrowWriterOptions::new().with_properties(properties).with_skip_arrow_metadata(true);
        ArrowWriter::try_new_with_options(file, self.schema.clone(), options)?.into_serialized_writer()
    }

    /// Chooses, for each column of numbers in the row group of `batches`, whether it gets a dictionary.
    fn properties_for(&self, batches: &[RecordBatch]) -> WriterPropertiesBuilder {
        let mut properties = WriterProperties::builder()
            .set_dictionary_page_size_limit(MAX_DICTIONARY_BYTES)
            .set_write_batch_size(WRITE_BATCH_VALUES);
        for (column, field) in self.schema.fields().iter().enumerate() {
            let Some(width @ (4 | 8)) = field.data_type().primitive_width() else { continue };
            let name = field.name().as_str();
            // A dictionary pays where its indexes take a quarter of the bits that the values do.
            let max_distinct = 1 << (2 * width);
            let has_dictionary = seems_to_have_at_most(max_distinct, batches, column, width);
            // Snappy finds little in packed indexes.
            if has_dictionary && self.compression == basic::Compression::SNAPPY {
                properties = properties.set_column_compression(name.into(), basic::Compression::UNCOMPRESSED);
            }
            properties = properties
                .set_column_dictionary_enabled(name.into(), has_dictionary)
                .set_column_dictionary_page_size_limit(name.into(), MAX_DICTIONARY_BYTES.max(max_distinct * width));
        }
        properties
    }
}

/// Whether a sample of a `column`, whose values are `width` bytes, repeats as often as it would with `max_distinct`
/// equally likely values.
fn seems_to_have_at_most(max_distinct: usize, batches: &[RecordBatch], column: usize, width: usize) -> bool {
    let parts: Vec<_> = batches.iter().map(|batch| batch.column(column).to_data()).collect();
    let rows: usize = parts.iter().map(|part| part.len()).sum();
    let stride = width * ((rows / SAMPLE_VALUES) | 1);
    let mut sample = Vec::with_capacity(2 * SAMPLE_VALUES);
    for part in &parts {
        let values = &part.buffers()[0][part.offset() * width..][..part.len() * width];
        sample.extend(values.chunks(stride).map(|values| &values[..width]));
    }
    let expected_distinct = max_distinct as f64 * -(-(sample.len() as f64) / max_distinct as f64).exp_m1();
    foldhash::HashSet::from_iter(sample).len() as f64 <= expected_distinct
}
