//! Rows that wait for time to pass them.

use std::collections::BTreeMap;

use arrow::array::RecordBatch;
use arrow::compute::concat_batches;

use super::StateReader;
use weir_core::Result;
use weir_core::batch::compact;
use weir_core::batch::{keep_rows, size_of_batches, take_rows, times};

/// Small batches are joined up to this many rows, so that a trickle does not cost a batch a row.
const JOINED_ROWS: usize = 256;

/// Batches in the order of their arrival, each with its earliest time.
#[derive(Default)]
pub struct Pending {
    batches: BTreeMap<u64, RecordBatch>,
    earliest: std::collections::BTreeSet<(i64, u64)>,
    /// The newest batch's entry in `earliest`.
    last: (i64, u64),
}

impl Pending {
    /// Holds `batch` by its times in `column`, or with none until the end.
    pub fn push(&mut self, mut batch: RecordBatch, column: Option<usize>) -> Result<()> {
        if self.batches.get(&self.last.1).is_some_and(|last| last.num_rows() + batch.num_rows() <= JOINED_ROWS)
            && self.earliest.remove(&self.last)
            && let Some(last) = self.batches.remove(&self.last.1)
        {
            batch = concat_batches(last.schema_ref(), [&last, &batch])?;
        }
        self.last = self.hold(self.last.1 + 1, batch, column);
        Ok(())
    }

    fn hold(&mut self, number: u64, batch: RecordBatch, column: Option<usize>) -> (i64, u64) {
        let earliest = column.and_then(|column| times(&batch, column).iter().copied().min()).unwrap_or(i64::MAX);
        if batch.num_rows() > 0 {
            self.batches.insert(number, batch);
            self.earliest.insert((earliest, number));
        }
        (earliest, number)
    }

    /// The rows whose time in `column` is before `frontier`, or all if that is `i64::MAX`.
    pub fn release(&mut self, frontier: i64, column: Option<usize>) -> Result<Vec<RecordBatch>> {
        let Some(column) = column.filter(|_| frontier < i64::MAX) else {
            return Ok(if frontier == i64::MAX {
                std::mem::take(self).batches.into_values().collect()
            } else {
                Vec::new()
            });
        };
        let later = self.earliest.split_off(&(frontier, 0));
        let mut due: Vec<u64> =
            std::mem::replace(&mut self.earliest, later).into_iter().map(|(_, number)| number).collect();
        due.sort_unstable();
        let mut released = Vec::new();
        for (number, batch) in
            due.into_iter().filter_map(|number| self.batches.remove_entry(&number)).collect::<Vec<_>>()
        {
            let times = times(&batch, column);
            released.push(keep_rows(&batch, times.iter().map(|&time| time < frontier))?);
            self.hold(number, keep_rows(&batch, times.iter().map(|&time| time >= frontier))?, Some(column));
        }
        Ok(released)
    }

    pub fn batches(&self) -> impl Iterator<Item = &RecordBatch> {
        self.batches.values()
    }

    /// Holds the batches that were saved, each with memory of its own, so that it can be freed alone.
    pub fn restore(&mut self, saved: &mut StateReader, column: Option<usize>) -> Result<()> {
        for batch in saved.batches()? {
            self.push(compact(&take_rows(&batch, Vec::from_iter(0..batch.num_rows() as u32))?)?, column)?;
        }
        Ok(())
    }

    pub fn size(&self) -> usize {
        size_of_batches(self.batches())
    }
}
