//! What the formats with a schema in each file share, such as Parquet.
//!
//! Such a file is read as *pieces*, each of which any core can decode to a batch in the file's own types.
//! [`Decoder::adapt`](super::Decoder::adapt) then converts the batch to the table's types.

mod schema;

use std::fs::File;
use std::io;
use std::ops::Range;
use std::sync::Arc;

use datafusion::arrow::array::RecordBatch;
use datafusion::arrow::datatypes::SchemaRef;
pub use schema::{column_type, merge_fields};

use super::lines::signatures::Refusal;

/// Reads the files of one binary format. Its methods block.
pub trait BinaryFormat: Sync {
    /// Its name in messages.
    fn title(&self) -> &'static str;

    /// The bytes that its files start with, and what is said when a table of lines meets such a file.
    fn signature(&self) -> (&'static [u8], Refusal);

    /// Whether `file` is in this format, by a quick look. It may still be damaged.
    fn is_format_of(&self, file: &dyn StoredFile) -> io::Result<bool>;

    /// The columns of `file`, in the types that its pieces have.
    fn schema(&self, file: &dyn StoredFile) -> io::Result<SchemaRef>;

    /// Cuts `file` into pieces with the columns whose names, in lower case, are `wanted`. It may lack some of those.
    ///
    /// This must fail if the file is not complete: a stream then waits for the rest. The pieces are in the order of
    /// their rows. A checkpoint counts their sizes, so the same file must always give the same pieces of the same
    /// sizes, whichever columns are wanted. It also keeps a checksum of the ranges that were fetched of an object.
    fn pieces(&self, file: &dyn StoredFile, wanted: &[String]) -> io::Result<Vec<Piece>>;

    /// All rows of a `file` that this format's writer made with `schema`, so that they can be written again with more.
    fn read_back(&self, file: File, schema: &SchemaRef) -> io::Result<Vec<RecordBatch>>;
}

/// Some rows of a file, not yet decoded.
pub struct Piece {
    /// Decodes them. It may be called on any core, and more than once.
    pub read: Arc<dyn Fn() -> io::Result<RecordBatch> + Send + Sync>,
    /// Its share of the file's size, which is at least 1.
    pub stored_bytes: usize,
}

/// A file as a connector offers it, which may be far away.
pub trait StoredFile {
    /// A local file of the right size. Only the ranges that have been fetched are sure to have their content.
    fn open_sparse(&self) -> io::Result<File>;

    /// Makes sure that `local`, which [`Self::open_sparse`] gave, has these `ranges`.
    fn fetch(&self, local: &File, ranges: &[Range<u64>]) -> io::Result<()>;
}

impl StoredFile for File {
    fn open_sparse(&self) -> io::Result<File> {
        self.try_clone()
    }

    fn fetch(&self, _: &File, _: &[Range<u64>]) -> io::Result<()> {
        Ok(())
    }
}
