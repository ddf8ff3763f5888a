//! Rows that wait for a frontier to pass them.

use std::collections::{BTreeMap, BTreeSet};

use arrow::array::RecordBatch;
use arrow::compute::concat_batches;
use weir_core::Result;
use weir_core::batch::{compact, keep_rows, size_of_batches, take_rows, times};
use weir_core::state::{StateReader, StateWriter};

use crate::frontier::END_OF_TIME;

/// Small batches are concatenated up to this many rows, so that a trickle does not cost a batch for each row.
const MAX_COALESCED_ROWS: usize = 256;

/// Holds batches, and releases their rows in the order of arrival as they become final.
pub struct RowBuffer {
    /// The column whose times say when a row is final. With none, no row is until the input ends.
    time_column: Option<usize>,
    /// The batches, by their sequence numbers. None is empty.
    batches: BTreeMap<u64, RecordBatch>,
    /// An entry for each batch, so that those with final rows are found without a scan.
    by_time: BTreeSet<IndexEntry>,
    /// The entry that the batch last pushed was given.
    newest: IndexEntry,
}

#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
struct IndexEntry {
    earliest_time: i64,
    sequence: u64,
}

impl RowBuffer {
    pub fn new(time_column: Option<usize>) -> Self {
        Self { time_column, batches: BTreeMap::new(), by_time: BTreeSet::new(), newest: IndexEntry::default() }
    }

    pub fn push(&mut self, mut batch: RecordBatch) -> Result<()> {
        if let Some(newest) = self.batches.get(&self.newest.sequence)
            && newest.num_rows() + batch.num_rows() <= MAX_COALESCED_ROWS
            && self.by_time.remove(&self.newest)
        {
            batch = concat_batches(newest.schema_ref(), [newest, &batch])?;
            self.batches.remove(&self.newest.sequence);
        }
        self.newest = self.insert(self.newest.sequence + 1, batch);
        Ok(())
    }

    fn insert(&mut self, sequence: u64, batch: RecordBatch) -> IndexEntry {
        let earliest_time = self.time_column.and_then(|column| times(&batch, column).iter().copied().min());
        let entry = IndexEntry { earliest_time: earliest_time.unwrap_or(END_OF_TIME), sequence };
        if batch.num_rows() > 0 {
            self.batches.insert(sequence, batch);
            self.by_time.insert(entry);
        }
        entry
    }

    /// Takes out the rows whose time is before `frontier`, or all rows at the end of time.
    pub fn release(&mut self, frontier: i64) -> Result<Vec<RecordBatch>> {
        if frontier == END_OF_TIME {
            self.by_time.clear();
            return Ok(std::mem::take(&mut self.batches).into_values().collect());
        }
        let Some(column) = self.time_column else { return Ok(Vec::new()) };
        let later = self.by_time.split_off(&IndexEntry { earliest_time: frontier, sequence: 0 });
        let due = std::mem::replace(&mut self.by_time, later);
        let mut sequences: Vec<u64> = due.into_iter().map(|entry| entry.sequence).collect();
        sequences.sort_unstable();

        let mut released = Vec::new();
        for sequence in sequences {
            let Some(batch) = self.batches.remove(&sequence) else { continue };
            let times = times(&batch, column);
            released.push(keep_rows(&batch, times.iter().map(|&time| time < frontier))?);
            self.insert(sequence, keep_rows(&batch, times.iter().map(|&time| time >= frontier))?);
        }
        Ok(released)
    }

    pub fn batches(&self) -> impl Iterator<Item = &RecordBatch> {
        self.batches.values()
    }

    pub fn size(&self) -> usize {
        size_of_batches(self.batches())
    }

    pub fn save(&self, out: &mut StateWriter) {
        out.batches(self.batches());
    }

    pub fn restore(&mut self, saved: &mut StateReader) -> Result<()> {
        for batch in saved.batches()? {
            // Saved batches share their memory. A copy of each can be freed alone.
            let all_rows = Vec::from_iter(0..batch.num_rows() as u32);
            self.push(compact(&take_rows(&batch, all_rows)?)?)?;
        }
        Ok(())
    }
}
