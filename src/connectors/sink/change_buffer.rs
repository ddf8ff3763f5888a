//! The changes that wait for a sink's next write, in bounded memory.

use std::fs::File;
use std::io::{self, BufWriter, Seek};
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use datafusion::arrow::array::RecordBatch;
use datafusion::arrow::buffer::{Buffer, MutableBuffer};
use datafusion::arrow::ipc::reader::StreamDecoder;
use datafusion::arrow::ipc::writer::StreamWriter;
use weir_core::batch::{compact_sparse_text, own_bytes};
use weir_core::{ChangeKind, Changes};

use crate::{Error, Result};

/// The changes of any number of micro-batches. Those that do not fit in memory are in a temporary file.
#[derive(Default)]
pub struct ChangeBuffer {
    batches: Vec<BufferedBatch>,
    memory_bytes: usize,
    /// `None` keeps everything in memory.
    overflow: Option<Overflow>,
}

struct BufferedBatch {
    kind: ChangeKind,
    place: Place,
}

enum Place {
    Memory(RecordBatch),
    /// An Arrow IPC stream, at these offsets of the overflow file.
    File(Range<u64>),
}

struct Overflow {
    max_memory_bytes: usize,
    directory: PathBuf,
    /// It has no name, so a kill leaves nothing behind.
    file: Option<File>,
}

impl BufferedBatch {
    fn read(&self, overflow: Option<&Overflow>) -> Result<RecordBatch> {
        match (&self.place, overflow) {
            (Place::Memory(batch), _) => Ok(batch.clone()),
            (Place::File(offsets), Some(overflow)) => overflow.read(offsets).map_err(|error| overflow.failed(error)),
            (Place::File(_), None) => Err(Error::new("a sink's buffer has lost its temporary file")),
        }
    }
}

impl Overflow {
    fn failed(&self, error: io::Error) -> Error {
        Error::io(format_args!("keep results in a temporary file in {}", self.directory.display()), error)
    }

    fn write(&mut self, batch: &RecordBatch) -> io::Result<Range<u64>> {
        let file = match &mut self.file {
            Some(file) => file,
            none => none.insert(tempfile::tempfile_in(&self.directory)?),
        };
        let start = file.stream_position()?;
        let mut writer = StreamWriter::try_new(BufWriter::new(&*file), batch.schema_ref()).map_err(io::Error::other)?;
        writer.write(batch).map_err(io::Error::other)?;
        writer.into_inner().map_err(io::Error::other)?.into_inner()?;
        Ok(start..file.stream_position()?)
    }

    fn read(&self, offsets: &Range<u64>) -> io::Result<RecordBatch> {
        let file = self.file.as_ref().ok_or(io::ErrorKind::NotFound)?;
        let mut bytes = MutableBuffer::from_len_zeroed((offsets.end - offsets.start) as usize);
        file.read_exact_at(&mut bytes, offsets.start)?;
        let batch = StreamDecoder::new().decode(&mut Buffer::from(bytes)).map_err(io::Error::other)?;
        Ok(batch.ok_or(io::ErrorKind::UnexpectedEof)?)
    }
}

impl ChangeBuffer {
    /// A buffer that keeps up to `max_memory_bytes` in memory, and the rest in the local `directory`.
    pub(crate) fn new(max_memory_bytes: usize, directory: &Path) -> Self {
        let overflow = Overflow { max_memory_bytes, directory: directory.to_owned(), file: None };
        Self { overflow: Some(overflow), ..Self::default() }
    }

    /// Adds the changes of one micro-batch, or a piece of them.
    pub(crate) fn push(&mut self, changes: &Changes) -> Result<()> {
        for (kind, batches) in [(ChangeKind::Delete, &changes.deleted), (ChangeKind::Insert, &changes.inserted)] {
            for batch in batches.iter().filter(|batch| batch.num_rows() > 0) {
                self.push_batch(kind, batch)?;
            }
        }
        Ok(())
    }

    /// Adds a `batch` that has rows, and returns its index.
    pub(crate) fn push_batch(&mut self, kind: ChangeKind, batch: &RecordBatch) -> Result<usize> {
        let batch = compact_sparse_text(batch)?;
        let held_bytes = batch.get_array_memory_size();
        let place = match &mut self.overflow {
            Some(overflow) if self.memory_bytes + held_bytes > overflow.max_memory_bytes => {
                Place::File(overflow.write(&batch).map_err(|error| overflow.failed(error))?)
            }
            _ => {
                self.memory_bytes += held_bytes;
                Place::Memory(batch)
            }
        };
        self.batches.push(BufferedBatch { kind, place });
        Ok(self.batches.len() - 1)
    }

    /// An empty buffer that keeps up to `max_memory_bytes` in memory, and overflows to the same directory.
    pub(crate) fn another(&self, max_memory_bytes: usize) -> Self {
        match &self.overflow {
            Some(overflow) => Self::new(max_memory_bytes, &overflow.directory),
            None => Self::default(),
        }
    }

    /// Takes all changes out, and leaves an empty buffer with the same bound.
    pub(crate) fn take(&mut self) -> Self {
        let empty = self.another(self.max_memory_bytes());
        std::mem::replace(self, empty)
    }

    pub(crate) fn max_memory_bytes(&self) -> usize {
        self.overflow.as_ref().map_or(usize::MAX, |overflow| overflow.max_memory_bytes)
    }

    /// Whether no row is deleted or inserted.
    pub fn is_empty(&self) -> bool {
        self.batches.is_empty()
    }

    /// The memory that it holds.
    pub(crate) fn memory_bytes(&self) -> usize {
        self.memory_bytes
    }

    /// The index of each batch of inserts, in order.
    pub(crate) fn inserted_indices(&self) -> impl Iterator<Item = usize> {
        (0..self.batches.len()).filter(move |&index| self.batches[index].kind == ChangeKind::Insert)
    }

    /// The batch at `index`. Several threads may read at once.
    pub(crate) fn read(&self, index: usize) -> Result<RecordBatch> {
        self.batches[index].read(self.overflow.as_ref())
    }

    /// About how much memory the batch at `index` takes, when it is read.
    pub(crate) fn bytes_of(&self, index: usize) -> u64 {
        match &self.batches[index].place {
            Place::Memory(batch) => own_bytes(batch) as u64,
            Place::File(offsets) => offsets.end - offsets.start,
        }
    }

    /// The inserted rows, in order and a batch at a time. An append-only result has no other changes.
    pub fn inserted(&self) -> impl Iterator<Item = Result<RecordBatch>> {
        self.inserted_indices().map(move |index| self.read(index))
    }

    /// [`Self::inserted`], which frees each batch as it is given.
    pub(crate) fn into_inserted(self) -> impl Iterator<Item = Result<RecordBatch>> {
        let Self { batches, overflow, .. } = self;
        let inserts = batches.into_iter().filter(|batch| batch.kind == ChangeKind::Insert);
        inserts.map(move |batch| batch.read(overflow.as_ref()))
    }

    /// The net changes, all in memory. A row that was inserted and then deleted is in neither part.
    pub fn into_changes(self) -> Result<Changes> {
        let mut changes = Changes::default();
        for (index, batch) in self.batches.iter().enumerate() {
            changes.push(batch.kind, self.read(index)?);
        }
        changes.consolidated()
    }
}
