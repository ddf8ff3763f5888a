//! What a micro-batch does to a result.

use arrow::array::RecordBatch;
use hashbrown::HashMap;

use crate::Result;
use crate::batch::keep_rows;
use crate::row_codec::RowCodec;

/// Rows that go and rows that come. The deletes apply first.
#[derive(Clone, Debug, Default)]
pub struct Changes {
    pub deleted: Vec<RecordBatch>,
    pub inserted: Vec<RecordBatch>,
}

impl Changes {
    pub fn inserts(inserted: Vec<RecordBatch>) -> Self {
        Self { deleted: Vec::new(), inserted }
    }

    /// The rows that come in `inputs`, in batches that are not empty.
    pub fn all_inserted(inputs: Vec<Self>) -> impl Iterator<Item = RecordBatch> {
        inputs.into_iter().flat_map(|input| input.inserted).filter(|batch| batch.num_rows() > 0)
    }

    pub fn merged(all: impl IntoIterator<Item = Self>) -> Self {
        all.into_iter().fold(Self::default(), |mut merged, changes| {
            merged.deleted.extend(changes.deleted);
            merged.inserted.extend(changes.inserted);
            merged
        })
    }

    pub fn batches(&self) -> impl Iterator<Item = &RecordBatch> {
        self.deleted.iter().chain(&self.inserted)
    }

    pub fn is_empty(&self) -> bool {
        self.batches().all(|batch| batch.num_rows() == 0)
    }

    pub fn push(&mut self, is_insert: bool, batch: RecordBatch) {
        if batch.num_rows() > 0 {
            if is_insert { &mut self.inserted } else { &mut self.deleted }.push(batch);
        }
    }

    /// The same changes, less each row that both goes and comes.
    pub fn consolidated(self) -> Result<Self> {
        let has_rows = |batch: &&RecordBatch| batch.num_rows() > 0;
        let Some((first, _)) = self.deleted.iter().find(has_rows).zip(self.inserted.iter().find(has_rows)) else {
            return Ok(self);
        };
        let codec = RowCodec::new(first.schema_ref())?;
        let encode =
            |batches: &[RecordBatch]| batches.iter().map(|batch| codec.encode(batch)).collect::<Result<Vec<_>>>();
        let (deleted, inserted) = (encode(&self.deleted)?, encode(&self.inserted)?);
        let mut going: HashMap<&[u8], usize> = HashMap::new();
        deleted.iter().flat_map(|rows| rows.iter()).for_each(|row| *going.entry(row).or_default() += 1);
        let mut take_one = |row| going.get_mut(row).filter(|count| **count > 0).map(|count| *count -= 1).is_some();
        let mut changes = Self::default();
        for (batch, rows) in self.inserted.iter().zip(&inserted) {
            changes.push(true, keep_rows(batch, rows.iter().map(|row| !take_one(row)))?);
        }
        for (batch, rows) in self.deleted.iter().zip(&deleted) {
            changes.push(false, keep_rows(batch, rows.iter().map(&mut take_one))?);
        }
        Ok(changes)
    }
}
