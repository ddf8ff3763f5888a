//! What a micro-batch does to a result.

use arrow::array::RecordBatch;

use crate::Result;
use crate::batch::keep_rows;
use crate::multiset::Multiset;
use crate::row_codec::{EncodedRows, RowCodec};

/// Whether a row enters a result or leaves it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ChangeKind {
    /// The row enters the result.
    Insert,
    /// The row is retracted: it leaves the result.
    Delete,
}

/// The rows that one micro-batch deletes from a result and inserts into it. The deletes apply first.
///
/// An update is a delete of the old row and an insert of the new one. Any batch may be empty.
#[derive(Clone, Debug, Default)]
pub struct Changes {
    /// Retractions. Each row removes one copy of an equal row that was inserted earlier.
    pub deleted: Vec<RecordBatch>,
    /// New rows.
    pub inserted: Vec<RecordBatch>,
}

impl Changes {
    /// Changes that delete nothing.
    pub fn inserts(inserted: Vec<RecordBatch>) -> Self {
        Self { deleted: Vec::new(), inserted }
    }

    /// The inserted batches of all `inputs`, without the empty ones.
    pub fn all_inserted(inputs: Vec<Self>) -> impl Iterator<Item = RecordBatch> {
        inputs.into_iter().flat_map(|input| input.inserted).filter(|batch| batch.num_rows() > 0)
    }

    /// The changes to the union of several results, given the changes to each.
    pub fn merged(all: impl IntoIterator<Item = Self>) -> Self {
        let mut merged = Self::default();
        for changes in all {
            merged.deleted.extend(changes.deleted);
            merged.inserted.extend(changes.inserted);
        }
        merged
    }

    /// The deleted batches, and then the inserted ones.
    pub fn batches(&self) -> impl Iterator<Item = &RecordBatch> {
        self.deleted.iter().chain(&self.inserted)
    }

    /// How many rows are deleted or inserted.
    pub fn row_count(&self) -> usize {
        self.batches().map(RecordBatch::num_rows).sum()
    }

    /// Whether no row is deleted or inserted.
    pub fn is_empty(&self) -> bool {
        self.batches().all(|batch| batch.num_rows() == 0)
    }

    /// Adds `batch`, unless it is empty.
    pub fn push(&mut self, kind: ChangeKind, batch: RecordBatch) {
        if batch.num_rows() == 0 {
            return;
        }
        match kind {
            ChangeKind::Insert => self.inserted.push(batch),
            ChangeKind::Delete => self.deleted.push(batch),
        }
    }

    /// The same changes, in which each insert has cancelled a delete of an equal row, if there was one.
    pub fn consolidated(self) -> Result<Self> {
        let has_inserts = self.inserted.iter().any(|batch| batch.num_rows() > 0);
        let first_deleted = self.deleted.iter().find(|batch| batch.num_rows() > 0);
        let codec = match first_deleted {
            Some(batch) if has_inserts => RowCodec::new(batch.schema_ref())?,
            _ => return Ok(self),
        };
        let deleted = self.deleted.iter().map(|batch| codec.encode(batch)).collect::<Result<Vec<_>>>()?;
        let mut uncancelled: Multiset<&[u8]> = deleted.iter().flat_map(EncodedRows::iter).collect();

        let mut changes = Self::default();
        for batch in &self.inserted {
            let rows = codec.encode(batch)?;
            let is_kept = rows.iter().map(|row| !uncancelled.remove::<[u8]>(row));
            changes.push(ChangeKind::Insert, keep_rows(batch, is_kept)?);
        }
        for (batch, rows) in self.deleted.iter().zip(&deleted) {
            let is_kept = rows.iter().map(|row| uncancelled.remove::<[u8]>(row));
            changes.push(ChangeKind::Delete, keep_rows(batch, is_kept)?);
        }
        Ok(changes)
    }
}
