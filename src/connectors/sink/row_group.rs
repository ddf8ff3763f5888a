//! Rows to the columns of a Parquet row group.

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

use crate::connectors::source::Compression;

/// Text with more distinct values than fit in this gains little from a dictionary, and is slow to make one.
const DICTIONARY_BYTES: usize = 128 << 10;

const SAMPLE_VALUES: usize = 2048;

pub struct RowGroups {
    schema: SchemaRef,
    compression: basic::Compression,
}

impl RowGroups {
    pub fn new(schema: SchemaRef, compression: Compression) -> Self {
        let compression = match compression {
            Compression::None | Compression::Bzip2 | Compression::Xz | Compression::Deflate => {
                basic::Compression::SNAPPY
            }
            Compression::Gzip => basic::Compression::GZIP(Default::default()),
            Compression::Zstd => basic::Compression::ZSTD(Default::default()),
        };
        Self { schema, compression }
    }

    /// A file to which they can be added.
    pub fn file<W: Write + Send>(&self, file: W) -> Result<SerializedFileWriter<W>> {
        Ok(self.writer(file, WriterProperties::builder())?.0)
    }

    fn writer<W: Write + Send>(
        &self,
        file: W,
        properties: WriterPropertiesBuilder,
    ) -> Result<(SerializedFileWriter<W>, ArrowRowGroupWriterFactory)> {
        let properties = properties.set_compression(self.compression).build();
        let options = ArrowWriterOptions::new().with_properties(properties).with_skip_arrow_metadata(true);
        ArrowWriter::try_new_with_options(file, self.schema.clone(), options)?.into_serialized_writer()
    }

    pub fn encode(&self, batches: &[RecordBatch]) -> Result<Vec<ArrowColumnChunk>> {
        let mut properties =
            WriterProperties::builder().set_dictionary_page_size_limit(DICTIONARY_BYTES).set_write_batch_size(4096);
        for (column, field) in self.schema.fields().iter().enumerate() {
            if let Some(width @ (4 | 8)) = field.data_type().primitive_width() {
                // A dictionary pays where its indexes take a quarter of the bits that the values do.
                let (name, most) = (field.name().as_str(), 1 << (2 * width));
                let has_dictionary = seems_to_have_at_most(most, batches, column, width);
                // Snappy finds little in packed indexes.
                if has_dictionary && self.compression == basic::Compression::SNAPPY {
                    properties = properties.set_column_compression(name.into(), basic::Compression::UNCOMPRESSED);
                }
                properties = properties
                    .set_column_dictionary_enabled(name.into(), has_dictionary)
                    .set_column_dictionary_page_size_limit(name.into(), DICTIONARY_BYTES.max(most * width));
            }
        }
        // The library takes such choices only from a file, and they may differ from group to group.
        let mut writers = self.writer(io::sink(), properties)?.1.create_column_writers(0)?;
        for batch in batches {
            let leaves = self.schema.fields().iter().zip(batch.columns()).map(|(field, it)| compute_leaves(field, it));
            let leaves = leaves.collect::<Result<Vec<_>>>()?;
            writers.iter_mut().zip(leaves.iter().flatten()).try_for_each(|(writer, leaf)| writer.write(leaf))?;
        }
        writers.into_iter().map(|writer| writer.close()).collect()
    }
}

/// Whether a sample of a `column`, whose values are `width` bytes, repeats as often as one of `most` values would.
fn seems_to_have_at_most(most: usize, batches: &[RecordBatch], column: usize, width: usize) -> bool {
    let parts: Vec<_> = batches.iter().map(|batch| batch.column(column).to_data()).collect();
    let rows: usize = parts.iter().map(|part| part.len()).sum();
    let stride = width * ((rows / SAMPLE_VALUES) | 1);
    let mut sample = Vec::with_capacity(2 * SAMPLE_VALUES);
    for part in &parts {
        let values = &part.buffers()[0][part.offset() * width..][..part.len() * width];
        sample.extend(values.chunks(stride).map(|values| &values[..width]));
    }
    let expected = most as f64 * -(-(sample.len() as f64) / most as f64).exp_m1();
    foldhash::HashSet::from_iter(sample).len() as f64 <= expected
}
