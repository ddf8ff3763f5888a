//! Apache Parquet.

mod calendar;
mod interval;
mod reader;
mod writer;

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::sync::Arc;

use datafusion::arrow::array::RecordBatch;
use datafusion::arrow::datatypes::SchemaRef;
use datafusion::parquet::arrow::arrow_reader::{ArrowReaderOptions, ParquetRecordBatchReaderBuilder};
use reader::ParquetFile;

use super::binary::{BinaryFormat, Piece, StoredFile};
use super::lines::signatures::Refusal;
use super::{Family, FileWriter, Format, WriteSpec};
use crate::disk::BackgroundSyncFile;

/// What a file starts and ends with.
const MAGIC: &[u8; 4] = b"PAR1";

pub struct Parquet;

impl Format for Parquet {
    fn name(&self) -> &'static str {
        "parquet"
    }

    fn extensions(&self) -> &'static [&'static str] {
        &["parquet", "pq"]
    }

    fn recognises(&self, start: &[u8]) -> bool {
        start.starts_with(MAGIC) && start.contains(&0)
    }

    fn names_columns(&self) -> bool {
        true
    }

    fn family(&self) -> Family {
        Family::Binary(&Parquet)
    }

    fn writer(&self, file: BackgroundSyncFile, spec: &WriteSpec) -> io::Result<Box<dyn FileWriter>> {
        writer::open(file, spec)
    }
}

impl BinaryFormat for Parquet {
    fn title(&self) -> &'static str {
        "Parquet"
    }

    fn signature(&self) -> (&'static [u8], Refusal) {
        (b"PAR1\x15", Refusal { cause: "it is Parquet", help: "set `format = 'parquet'`" })
    }

    fn is_format_of(&self, file: &dyn StoredFile) -> io::Result<bool> {
        let local = file.open_sparse()?;
        let size = local.metadata()?.len();
        let end = size.saturating_sub(MAGIC.len() as u64)..size;
        file.fetch(&local, std::slice::from_ref(&end))?;
        let mut magic = [0; MAGIC.len()];
        // A file with an encrypted footer ends in `PARE`.
        Ok(local.read_exact_at(&mut magic, end.start).is_ok() && magic.starts_with(b"PAR"))
    }

    fn schema(&self, file: &dyn StoredFile) -> io::Result<SchemaRef> {
        Ok(ParquetFile::open(file)?.schema().clone())
    }

    fn pieces(&self, file: &dyn StoredFile, wanted: &[String]) -> io::Result<Vec<Piece>> {
        let opened = Arc::new(ParquetFile::open(file)?);
        opened.fetch_columns(wanted, file)?;
        let wanted: Arc<[String]> = wanted.into();
        let mut pieces = Vec::new();
        for slice in opened.slices() {
            let opened = opened.clone();
            let wanted = wanted.clone();
            let read = move || opened.read(slice, &wanted).map_err(io::Error::other);
            pieces.push(Piece { read: Arc::new(read), stored_bytes: slice.stored_bytes.max(1) });
        }
        Ok(pieces)
    }

    fn read_back(&self, file: File, schema: &SchemaRef) -> io::Result<Vec<RecordBatch>> {
        let options = ArrowReaderOptions::new().with_schema(schema.clone());
        let batches = ParquetRecordBatchReaderBuilder::try_new_with_options(file, options)?.build()?;
        batches.collect::<Result<_, _>>().map_err(io::Error::other)
    }
}
