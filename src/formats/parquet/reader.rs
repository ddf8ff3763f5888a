//! Reading a Parquet file, a slice of a row group at a time.

use std::fs::File;
use std::io::{self, Read};
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::sync::Arc;

use bytes::Bytes;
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

use super::MAGIC;
use super::calendar::LegacyCalendar;
use super::interval::check_no_months;
use crate::formats::binary::StoredFile;
use crate::types::UTC;

/// The most rows that are decoded at once. Checkpoints count in such slices, so this must not change.
const MAX_SLICE_ROWS: usize = 128 << 10;

/// How much of a file's end is fetched in the hope that it holds the metadata.
const TAIL_BYTES: u64 = 64 << 10;

/// Two columns with fewer bytes than this between them are fetched in one request.
const MAX_GAP_BYTES: u64 = 64 << 10;

/// A file ends in the length of its metadata and the magic bytes.
const FOOTER_BYTES: usize = 8;

/// An open Parquet file. Any number of cores may read its slices at once.
pub struct ParquetFile {
    file: FileCursor,
    metadata: ArrowReaderMetadata,
    legacy_calendar: Option<LegacyCalendar>,
}

/// Some rows of one row group.
#[derive(Clone, Copy)]
pub struct RowGroupSlice {
    group: usize,
    first_row: usize,
    /// Its share of the file's size.
    pub stored_bytes: usize,
}

impl ParquetFile {
    pub fn open(stored: &dyn StoredFile) -> io::Result<Self> {
        let file = FileCursor { file: Arc::new(stored.open_sparse()?), position: 0 };
        Ok(Self::load(file, stored)?)
    }

    fn load(file: FileCursor, stored: &dyn StoredFile) -> Result<Self, ParquetError> {
        fetch_metadata(&file, stored)?;
        let plain = ArrowReaderMetadata::load(&file, ArrowReaderOptions::new().with_skip_arrow_metadata(true))?;
        let mut physical_types = plain.parquet_schema().columns().iter().map(|leaf| leaf.physical_type());
        let fields: Vec<_> =
            plain.schema().fields().iter().map(|field| decoded_as(field, &mut physical_types)).collect();
        let options = ArrowReaderOptions::new().with_schema(Arc::new(Schema::new(fields)));
        let metadata = ArrowReaderMetadata::try_new(with_true_row_count(plain.metadata()), options)?;
        let legacy_calendar = LegacyCalendar::of(plain.metadata().file_metadata())?;
        Ok(Self { file, metadata, legacy_calendar })
    }

    pub fn schema(&self) -> &SchemaRef {
        self.metadata.schema()
    }

    /// Fetches the columns whose names, in lower case, are `wanted`.
    pub fn fetch_columns(&self, wanted: &[String], stored: &dyn StoredFile) -> io::Result<()> {
        let mut ranges: Vec<Range<u64>> = Vec::new();
        for column in self.metadata.metadata().row_groups().iter().flat_map(|group| group.columns()) {
            let root = column.column_path().parts().first();
            if !root.is_some_and(|root| wanted.contains(&root.to_lowercase())) {
                continue;
            }
            let start = column.dictionary_page_offset().unwrap_or(column.data_page_offset()).max(0) as u64;
            let end = start.saturating_add(column.compressed_size().max(0) as u64);
            match ranges.last_mut() {
                Some(last) if (last.start..last.end.saturating_add(MAX_GAP_BYTES)).contains(&start) => {
                    last.end = last.end.max(end);
                }
                _ => ranges.push(start..end),
            }
        }
        stored.fetch(&self.file.file, &ranges)
    }

    pub fn slices(&self) -> Vec<RowGroupSlice> {
        let mut slices = Vec::new();
        for (group, metadata) in self.metadata.metadata().row_groups().iter().enumerate() {
            let first_rows = (0..metadata.num_rows().max(0) as usize).step_by(MAX_SLICE_ROWS);
            let stored_bytes = metadata.compressed_size().max(0) as usize / first_rows.len().max(1);
            slices.extend(first_rows.map(|first_row| RowGroupSlice { group, first_row, stored_bytes }));
        }
        slices
    }

    /// The columns of `slice` whose names, in lower case, are `wanted`.
    pub fn read(&self, slice: RowGroupSlice, wanted: &[String]) -> Result<RecordBatch, ParquetError> {
        let fields = self.schema().fields().iter().enumerate();
        let roots = fields.filter(|(_, field)| wanted.contains(&field.name().to_lowercase())).map(|(root, _)| root);
        let leaves = self.metadata.parquet_schema();
        let projection = ProjectionMask::roots(leaves, roots);
        let mut reader = ParquetRecordBatchReaderBuilder::new_with_metadata(self.file.clone(), self.metadata.clone())
            .with_projection(projection.clone())
            .with_row_groups(vec![slice.group])
            .with_offset(slice.first_row)
            .with_limit(MAX_SLICE_ROWS)
            .with_batch_size(MAX_SLICE_ROWS)
            .build()?;
        if slice.first_row == 0 {
            check_no_months(&self.file, self.metadata.metadata().row_group(slice.group), &projection)?;
        }
        let batch =
            reader.next().ok_or_else(|| ParquetError::EOF("a row group has fewer rows than it says".into()))??;
        let Some(calendar) = &self.legacy_calendar else { return Ok(batch) };
        let included = (0..leaves.num_columns()).filter(|&leaf| projection.leaf_included(leaf));
        let mut physical_types = included.map(|leaf| leaves.column(leaf).physical_type());
        let columns = batch.columns().iter().map(|column| calendar.rebase(column, &mut physical_types));
        let options = RecordBatchOptions::new().with_row_count(Some(batch.num_rows()));
        Ok(RecordBatch::try_new_with_options(batch.schema(), columns.collect::<Result<_, _>>()?, &options)?)
    }
}

/// Fetches the end of the file, back to where its metadata starts.
fn fetch_metadata(file: &FileCursor, stored: &dyn StoredFile) -> io::Result<()> {
    let tail = file.len().saturating_sub(TAIL_BYTES)..file.len();
    stored.fetch(&file.file, std::slice::from_ref(&tail))?;
    let footer_start = tail.end.saturating_sub(FOOTER_BYTES as u64);
    // What is wrong with a file that has no footer, the library says.
    let Ok(footer) = file.get_bytes(footer_start, FOOTER_BYTES) else { return Ok(()) };
    if !footer.ends_with(MAGIC) {
        return Ok(());
    }
    let metadata_bytes = u32::from_le_bytes([footer[0], footer[1], footer[2], footer[3]]);
    let rest = footer_start.saturating_sub(metadata_bytes.into())..tail.start;
    stored.fetch(&file.file, std::slice::from_ref(&rest))
}

/// What `field` is best decoded as. `physical_types` gives the type of each of its leaves in turn.
fn decoded_as(field: &FieldRef, physical_types: &mut dyn Iterator<Item = Type>) -> FieldRef {
    let data_type = match field.data_type() {
        DataType::Struct(fields) => {
            DataType::Struct(fields.iter().map(|field| decoded_as(field, physical_types)).collect())
        }
        DataType::List(item) => DataType::List(decoded_as(item, physical_types)),
        DataType::Map(entry, is_sorted) => DataType::Map(decoded_as(entry, physical_types), *is_sorted),
        leaf => match (leaf, physical_types.next()) {
            (DataType::Utf8, _) => DataType::Utf8View,
            // Spark and Hive store instants as INT96. Nanoseconds would wrap outside the years 1677 to 2262.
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

/// A file with a position of its own. Clones of a `File` share one position, so cores would race.
#[derive(Clone)]
pub struct FileCursor {
    file: Arc<File>,
    position: u64,
}

impl Read for FileCursor {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.file.read_at(buffer, self.position)?;
        self.position += count as u64;
        Ok(count)
    }
}

impl Length for FileCursor {
    fn len(&self) -> u64 {
        self.file.len()
    }
}

impl ChunkReader for FileCursor {
    type T = io::BufReader<Self>;

    fn get_read(&self, start: u64) -> Result<Self::T, ParquetError> {
        Ok(io::BufReader::new(Self { file: self.file.clone(), position: start }))
    }

    fn get_bytes(&self, start: u64, length: usize) -> Result<Bytes, ParquetError> {
        if start.saturating_add(length as u64) > self.len() {
            return Err(ParquetError::EOF("it ends before its metadata says".into()));
        }
        let mut bytes = vec![0; length];
        self.file.read_exact_at(&mut bytes, start)?;
        Ok(bytes.into())
    }
}
