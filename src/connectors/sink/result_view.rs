//! The current rows of an updating statement, as a sink that keeps the whole result reads them.

use std::ops::Range;

use datafusion::arrow::array::RecordBatch;
pub use weir_operators::state::SliceSet;

use crate::Result;

/// Every slice of a result.
pub const ALL_SLICES: Range<u32> = 0..weir_operators::state::KEY_SLICES;

/// [`ResultView::batches`] reads about this many bytes at a time.
const READ_BYTES: u64 = 2 << 20;

/// The result of one updating statement, as of one checkpoint. It never changes, and holds no rows in memory.
///
/// Each row is in one of [`ALL_SLICES`], by a hash that is the same in every run. A sink can therefore store ranges of
/// slices apart, and write only those that have changed. One that has no use for that calls [`batches`](#method.batches).
pub trait ResultView: Send + Sync {
    /// Tells the statement from the others that write to the sink. It is the same in each run.
    fn id(&self) -> u64;

    /// The slices that have changed since the sink's last write, or since the checkpoint that the job resumed from.
    fn changed(&self) -> &SliceSet;

    /// Those of the [changed](Self::changed) slices that the end of a `--drain` has changed. The next run's state lacks
    /// those changes, so its first write must replace these slices, whether or not they change again.
    fn provisional(&self) -> &SliceSet;

    /// About how many bytes the rows of `slices` take. It reads nothing, and is 0 only if they have no rows.
    fn estimated_bytes(&self, slices: Range<u32>) -> u64;

    /// The rows of `slices`, with the columns of the sink's table. Several threads may read at once.
    fn read(&self, slices: Range<u32>) -> Result<Vec<RecordBatch>>;
}

impl dyn ResultView {
    /// All rows, which are read a few megabytes at a time. No batch is empty.
    pub fn batches(&self) -> impl Iterator<Item = Result<RecordBatch>> {
        self.batches_in(ALL_SLICES)
    }

    /// The same for the rows of some `slices`.
    pub fn batches_in(&self, slices: Range<u32>) -> impl Iterator<Item = Result<RecordBatch>> {
        self.divide(slices, READ_BYTES).into_iter().flat_map(move |slices| match self.read(slices) {
            Ok(batches) => batches.into_iter().filter(|batch| batch.num_rows() > 0).map(Ok).collect(),
            Err(error) => vec![Err(error)],
        })
    }

    /// Halves `slices` until each range has at most `max_bytes`, or is one slice. The ranges are in order.
    pub(crate) fn divide(&self, slices: Range<u32>, max_bytes: u64) -> Vec<Range<u32>> {
        if slices.len() <= 1 || self.estimated_bytes(slices.clone()) <= max_bytes {
            return vec![slices];
        }
        let middle = slices.start.midpoint(slices.end);
        let mut ranges = self.divide(slices.start..middle, max_bytes);
        ranges.extend(self.divide(middle..slices.end, max_bytes));
        ranges
    }
}
