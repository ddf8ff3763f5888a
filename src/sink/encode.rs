//! Rows to one file, in a table's format.

use std::fs::File;
use std::io::{self, Write};
use std::path::Path;

use datafusion::arrow::array::RecordBatch;
use datafusion::arrow::datatypes::SchemaRef;
use datafusion::parquet::arrow::ArrowWriter;
use datafusion::parquet::arrow::arrow_writer::ArrowWriterOptions;
use datafusion::parquet::basic::{self, ZstdLevel};
use datafusion::parquet::file::properties::WriterProperties;
use flate2::write::GzEncoder;

use super::workbook::WorkbookWriter;
use crate::catalog::{Document, TableOptions};
use crate::format::{Kind, TextWriter};
use crate::page::{self, Sheet};
use crate::source::Compression;
use crate::{Error, ResultKind};

/// Row groups are this small so that a reader can give one to each core.
const GROUP_ROWS: usize = 128 << 10;

/// A browser is slow to open a table that is longer.
const PAGE_ROWS: usize = 20_000;

pub enum Encoder {
    Text(Box<TextWriter>, Bytes, Vec<u8>),
    Parquet(Box<ArrowWriter<File>>),
    Workbook(Box<WorkbookWriter>),
    /// With its title.
    Page(File, String, Sheet),
}

pub enum Bytes {
    Plain(File),
    Gzip(Box<GzEncoder<File>>),
    Zstd(zstd::Encoder<'static, File>),
}

impl Encoder {
    /// Writes to `file`. Text starts with a header if the format has one, and the file `is_new`.
    pub fn new(file: File, options: &TableOptions, schema: &SchemaRef, is_new: bool) -> io::Result<Self> {
        match options.document {
            Some(Document::Workbook) => {
                return Ok(Self::Workbook(WorkbookWriter::new(file, schema).map_err(io::Error::other)?.into()));
            }
            Some(Document::Page) => {
                let names: Vec<_> = schema.fields().iter().map(|field| field.name().clone()).collect();
                let title =
                    Path::new(&options.location.to_string()).file_stem().unwrap_or_default().display().to_string();
                return Ok(Self::Page(file, title, Sheet::new(schema, &names, ResultKind::Bounded)));
            }
            None => {}
        }
        let format = &options.format;
        if format.kind == Kind::Parquet {
            let compression = match options.compression {
                Compression::None => basic::Compression::SNAPPY,
                Compression::Gzip => basic::Compression::GZIP(Default::default()),
                Compression::Zstd => basic::Compression::ZSTD(ZstdLevel::default()),
            };
            let properties =
                WriterProperties::builder().set_compression(compression).set_max_row_group_row_count(Some(GROUP_ROWS));
            let settings = ArrowWriterOptions::new().with_properties(properties.build()).with_skip_arrow_metadata(true);
            return Ok(Self::Parquet(Box::new(ArrowWriter::try_new_with_options(file, schema.clone(), settings)?)));
        }
        let bytes = match options.compression {
            Compression::None => Bytes::Plain(file),
            Compression::Gzip => Bytes::Gzip(Box::new(GzEncoder::new(file, flate2::Compression::new(3)))),
            Compression::Zstd => Bytes::Zstd(zstd::Encoder::new(file, 0)?),
        };
        let (writer, mut buffer) = (TextWriter::for_table(format, schema.clone()), Vec::new());
        if is_new && format.header.unwrap_or(format.kind == Kind::Quoted) {
            writer.header(&mut buffer);
        }
        Ok(Self::Text(Box::new(writer), bytes, buffer))
    }

    pub fn write(&mut self, batch: &RecordBatch) -> io::Result<()> {
        match self {
            Self::Parquet(writer) => Ok(writer.write(batch)?),
            Self::Workbook(writer) => writer.write(batch).map_err(io::Error::other),
            Self::Page(.., sheet) => {
                sheet.rows.push(batch.clone());
                let refusal = || {
                    Error::new(format!("a page holds {PAGE_ROWS} rows, and the result has more"))
                        .with_help("filter or sum up the rows, or write .xlsx or CSV")
                };
                let fits = sheet.rows.iter().map(RecordBatch::num_rows).sum::<usize>() <= PAGE_ROWS;
                if fits { Ok(()) } else { Err(io::Error::other(refusal())) }
            }
            Self::Text(writer, bytes, buffer) => {
                writer.rows(batch, buffer).map_err(io::Error::other)?;
                if buffer.len() >= 64 << 10 { bytes.drain(buffer) } else { Ok(()) }
            }
        }
    }

    /// How much it holds that is not in the file yet.
    pub fn held_bytes(&self) -> usize {
        match self {
            Self::Parquet(writer) => writer.memory_size(),
            Self::Text(.., buffer) => buffer.capacity(),
            Self::Workbook(_) | Self::Page(..) => 0,
        }
    }

    pub fn finish(self) -> io::Result<File> {
        match self {
            Self::Parquet(writer) => Ok(writer.into_inner()?),
            Self::Workbook(writer) => writer.finish(),
            Self::Page(mut file, title, sheet) => {
                file.write_all(page::standalone(&title, &sheet).map_err(io::Error::other)?.as_bytes()).map(|()| file)
            }
            Self::Text(_, mut bytes, mut buffer) => {
                bytes.drain(&mut buffer)?;
                match bytes {
                    Bytes::Plain(file) => Ok(file),
                    Bytes::Gzip(encoder) => encoder.finish(),
                    Bytes::Zstd(encoder) => encoder.finish(),
                }
            }
        }
    }
}

impl Bytes {
    fn drain(&mut self, buffer: &mut Vec<u8>) -> io::Result<()> {
        let out: &mut dyn Write = match self {
            Self::Plain(file) => file,
            Self::Gzip(encoder) => encoder,
            Self::Zstd(encoder) => encoder,
        };
        out.write_all(buffer)?;
        buffer.clear();
        Ok(())
    }
}
