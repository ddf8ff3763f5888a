//! The choice between a snapshot and a log record.
//!
//! Between snapshots, a checkpoint appends the operators' inputs to a write-ahead log, which recovery replays. Once the
//! log would be larger than the snapshot before it, a new snapshot is the cheaper.

use weir_core::Changes;

use super::MAX_HELD_BYTES;
use crate::checkpoint::CheckpointSizes;
use crate::stream::tree::BatchLogEntry;

/// The log may grow to this size, however small its snapshot is.
const MIN_LOG_BYTES: u64 = 256 << 10;

/// The budget while a checkpoint is written, and its size is not known. It is so large that the limit on what is held
/// in memory is reached first.
const PROVISIONAL_BYTES: u64 = MAX_HELD_BYTES as u64;

/// About how much of the log a cell takes, and how many cells a batch costs beside its own.
const BYTES_PER_CELL: u64 = 12;
const CELLS_PER_BATCH: usize = 2;

/// About how many more bytes the log may take.
pub struct LogBudget {
    /// `None` once the next checkpoint is to be a snapshot.
    bytes_left: Option<u64>,
}

impl LogBudget {
    pub const EXHAUSTED: Self = Self { bytes_left: None };
    pub const PROVISIONAL: Self = Self { bytes_left: Some(PROVISIONAL_BYTES) };

    /// The budget of a checkpoint file that has these `sizes`.
    pub fn of(sizes: CheckpointSizes) -> Self {
        if sizes.snapshot == 0 {
            return Self::EXHAUSTED;
        }
        Self { bytes_left: sizes.snapshot.max(MIN_LOG_BYTES).checked_sub(sizes.log) }
    }

    pub fn is_exhausted(&self) -> bool {
        self.bytes_left.is_none()
    }

    /// Charges for `entry`. One that would not give the same state when replayed cannot be logged at all.
    pub fn charge(&mut self, entry: &BatchLogEntry) {
        if !entry.is_repeatable {
            *self = Self::EXHAUSTED;
            return;
        }
        let batches = entry.inputs.iter().flatten().flat_map(Changes::batches);
        let cells: usize = batches.map(|batch| CELLS_PER_BATCH + batch.num_rows() * batch.num_columns()).sum();
        self.spend(BYTES_PER_CELL * cells as u64);
    }

    /// Turns a [provisional](Self::PROVISIONAL) budget into that of a file with these `sizes`, less what was spent.
    pub fn rebase(&mut self, sizes: CheckpointSizes) {
        if let Some(left) = self.bytes_left {
            *self = Self::of(sizes);
            self.spend(PROVISIONAL_BYTES - left);
        }
    }

    fn spend(&mut self, bytes: u64) {
        self.bytes_left = self.bytes_left.and_then(|left| left.checked_sub(bytes));
    }
}
