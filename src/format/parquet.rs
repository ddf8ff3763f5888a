//! Parquet files, a row group at a time.

mod calendar;
mod interval;
mod types;

use std::fs::File;
use std::io::{self, Read};
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::sync::Arc;

use bytes::Bytes;
use calendar::LegacyCalendar;
use datafusion::arrow::array::{RecordBatch, RecordBatchOptions};
use datafusion::arrow::datatypes::{DataType, FieldRef, Schema, SchemaRef, TimeUnit};
use datafusion::parquet::arrow::ProjectionMask;
use datafusion::parquet::arrow::arrow_reader::{
    ArrowReaderMetadata, ArrowReaderOptions, ParquetRecordBatchReaderBuilder,
};
use datafusion::parquet::basic::Type;
use datafusion::parquet::errors::ParquetError;
use datafusion::parquet::file::metadata::{FileMetaData, ParquetMetaData};
use datafusion::parquet::file::reader::{ChunkReader, Length};
pub use types::{column_type, merge_fields};

use crate::types::UTC;

/// The most rows that are decoded at once.
const PIECE_ROWS: usize = 128 << 10;

/// How much of a file's end is fetched in the hope that it holds the metadata.
const TAIL_BYTES: u64 = 64 << 10;

/// An open Parquet file. Any number of cores may read its pieces at once.
#[derive(Clone)]
pub struct ParquetFile {
    file: Shared,
    metadata: ArrowReaderMetadata,
    legacy_calendar: Option<LegacyCalendar>,
}

/// Some rows of one row group.
#[derive(Clone, Copy)]
pub struct Piece {
    group: usize,
    first_row: usize,
    /// Its share of the file's size.
    pub bytes: usize,
}

/// Makes sure that some ranges of a file are there, where it is a sparse copy of a remote one.
pub trait Fetch: Fn(&File, &[Range<u64>]) -> io::Result<()> {}

impl<F: Fn(&File, &[Range<u64>]) -> io::Result<()>> Fetch for F {}

impl ParquetFile {
    pub fn open(file: File, fetch: &impl Fetch) -> Result<Self, ParquetError> {
        let file = Shared(Arc::new(file), 0);
        let tail = file.len().saturating_sub(TAIL_BYTES)..file.len();
        fetch(&file.0, std::slice::from_ref(&tail))?;
        if let Ok(footer) = file.get_bytes(tail.end.saturating_sub(8), 8) {
            let start =
                (tail.end - 8).saturating_sub(u32::from_le_bytes([footer[0], footer[1], footer[2], footer[3]]).into());
            fetch(
                &file.0,
                std::slice::from_ref(&(start..tail.start))
                    .get(..usize::from(footer.ends_with(b"PAR1")))
                    .unwrap_or_default(),
            )?;
        }
        let plain = ArrowReaderMetadata::load(&file, ArrowReaderOptions::new().with_skip_arrow_metadata(true))?;
        let mut stored = plain.parquet_schema().columns().iter().map(|leaf| leaf.physical_type());
        let fields: Vec<_> = plain.schema().fields().iter().map(|field| decoded_as(field, &mut stored)).collect();
        let options = ArrowReaderOptions::new().with_schema(Arc::new(Schema::new(fields)));
        let metadata = ArrowReaderMetadata::try_new(with_true_row_count(plain.metadata()), options)?;
        let legacy_calendar = LegacyCalendar::of(plain.metadata().file_metadata())?;
        Ok(Self { file, metadata, legacy_calendar })
    }

    pub fn schema(&self) -> &SchemaRef {
        self.metadata.schema()
    }

    /// Fetches the columns whose names, in lower case, are `wanted`.
    pub fn fetch_columns(&self, wanted: &[String], fetch: &impl Fetch) -> io::Result<()> {
        let columns = self.metadata.metadata().row_groups().iter().flat_map(|group| group.columns());
        let columns = columns
            .filter(|it| it.column_path().parts().first().is_some_and(|root| wanted.contains(&root.to_lowercase())));
        let mut ranges: Vec<Range<u64>> = Vec::new();
        for column in columns {
            let start = column.dictionary_page_offset().unwrap_or(column.data_page_offset()).max(0) as u64;
            let end = start.saturating_add(column.compressed_size().max(0) as u64);
            match ranges.last_mut().filter(|last| (last.start..last.end.saturating_add(TAIL_BYTES)).contains(&start)) {
                Some(last) => last.end = last.end.max(end),
                None => ranges.push(start..end),
            }
        }
        fetch(&self.file.0, &ranges)
    }

    pub fn pieces(&self) -> Vec<Piece> {
        let groups = self.metadata.metadata().row_groups().iter().enumerate();
        let pieces = groups.flat_map(|(group, metadata)| {
            let starts = (0..metadata.num_rows().max(0) as usize).step_by(PIECE_ROWS);
            let bytes = metadata.compressed_size().max(0) as usize / starts.len().max(1);
            starts.map(move |first_row| Piece { group, first_row, bytes })
        });
        pieces.collect()
    }

    /// The columns of `piece` whose names, in lower case, are `wanted`.
    pub fn read(&self, piece: Piece, wanted: &[String]) -> Result<RecordBatch, ParquetError> {
        let fields = self.schema().fields().iter().enumerate();
        let roots = fields.filter(|(_, field)| wanted.contains(&field.name().to_lowercase())).map(|(root, _)| root);
        let leaves = self.metadata.parquet_schema();
        let projection = ProjectionMask::roots(leaves, roots);
        let mut reader = ParquetRecordBatchReaderBuilder::new_with_metadata(self.file.clone(), self.metadata.clone())
            .with_projection(projection.clone())
            .with_row_groups(vec![piece.group])
            .with_offset(piece.first_row)
            .with_limit(PIECE_ROWS)
            .with_batch_size(PIECE_ROWS)
            .build()?;
        if piece.first_row == 0 {
            interval::check_no_months(&self.file, self.metadata.metadata().row_group(piece.group), &projection)?;
        }
        let batch =
            reader.next().ok_or_else(|| ParquetError::EOF("a row group has fewer rows than it says".into()))??;
        let Some(calendar) = &self.legacy_calendar else { return Ok(batch) };
        let included = (0..leaves.num_columns()).filter(|&leaf| projection.leaf_included(leaf));
        let mut stored = included.map(|leaf| leaves.column(leaf).physical_type());
        let columns = batch.columns().iter().map(|column| calendar.rebase(column, &mut stored));
        let options = RecordBatchOptions::new().with_row_count(Some(batch.num_rows()));
        Ok(RecordBatch::try_new_with_options(batch.schema(), columns.collect::<Result<_, _>>()?, &options)?)
    }
}

/// What `field` is best decoded as. `stored` gives the physical type of each of its leaves in turn.
fn decoded_as(field: &FieldRef, stored: &mut dyn Iterator<Item = Type>) -> FieldRef {
    let data_type = match field.data_type() {
        DataType::Struct(fields) => DataType::Struct(fields.iter().map(|field| decoded_as(field, stored)).collect()),
        DataType::List(item) => DataType::List(decoded_as(item, stored)),
        DataType::Map(entry, is_sorted) => DataType::Map(decoded_as(entry, stored), *is_sorted),
        leaf => match (leaf, stored.next()) {
            (DataType::Utf8, _) => DataType::Utf8View,
            // Spark and Hive store instants so. Nanoseconds would wrap outside the years 1677 to 2262.
            (DataType::Timestamp(..), Some(Type::INT96)) => {
                DataType::Timestamp(TimeUnit::Microsecond, Some(UTC.into()))
            }
            _ => leaf.clone(),
        },
    };
    Arc::new(field.as_ref().clone().with_data_type(data_type))
}

/// Some writers leave the file's count of rows short of its row groups', and the library reads no more than that.
fn with_true_row_count(metadata: &Arc<ParquetMetaData>) -> Arc<ParquetMetaData> {
    let file = metadata.file_metadata();
    let rows = metadata.row_groups().iter().map(|group| group.num_rows()).fold(0, i64::saturating_add);
    if rows == file.num_rows() {
        return metadata.clone();
    }
    let file = FileMetaData::new(file.version(), rows, None, None, file.schema_descr_ptr(), None);
    Arc::new(ParquetMetaData::new(file, metadata.row_groups().to_vec()))
}

/// A file and a position of its own. Clones of a `File` share one position, so cores would race.
#[derive(Clone)]
struct Shared(Arc<File>, u64);

impl Read for Shared {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.0.read_at(buffer, self.1).inspect(|&count| self.1 += count as u64)
    }
}

impl Length for Shared {
    fn len(&self) -> u64 {
        self.0.len()
    }
}

impl ChunkReader for Shared {
    type T = io::BufReader<Self>;

    fn get_read(&self, start: u64) -> Result<Self::T, ParquetError> {
        Ok(io::BufReader::new(Self(self.0.clone(), start)))
    }

    fn get_bytes(&self, start: u64, length: usize) -> Result<Bytes, ParquetError> {
        if start.saturating_add(length as u64) > self.len() {
            return Err(ParquetError::EOF("it ends before its metadata says".into()));
        }
        let mut bytes = vec![0; length];
        self.0.read_exact_at(&mut bytes, start)?;
        Ok(bytes.into())
    }
}
