//! The state of a task, to a checkpoint and back.

use std::ops::Range;
use std::sync::Arc;

use arrow::array::RecordBatch;
use serde::{Deserialize, Serialize};
use weir_core::{Error, Result};

use super::{Resources, Task};
use crate::Operator;
use crate::state::{FrozenTable, Run, SliceSet, TableSnapshot};

/// What a checkpoint's record has of one operator.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct StoredOperator {
    /// The number of the next row of its input.
    pub next_sequence: u64,
    /// Whether it will emit nothing more.
    pub is_done: bool,
    /// One for each of its tables.
    pub tables: Vec<StoredTable>,
}

/// What a checkpoint's record has of one table.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct StoredTable {
    /// Its timers before this have fired.
    pub fired: i64,
    /// The ids of its runs, oldest first.
    pub runs: Vec<u64>,
}

/// The state of a task as it stood between two micro-batches. What had changed is not written yet.
pub struct FrozenState {
    operator: Arc<dyn Operator>,
    next_sequence: u64,
    is_done: bool,
    tables: Vec<FrozenTable>,
}

/// The state of a task as it stood between two micro-batches, in runs.
#[derive(Clone)]
pub struct OperatorSnapshot {
    operator: Arc<dyn Operator>,
    next_sequence: u64,
    is_done: bool,
    tables: Vec<TableSnapshot>,
}

impl Task {
    /// Writes `min_step_bytes` or more of each table in which much more has changed. Tells whether it did.
    ///
    /// Called between micro-batches until it does not, this leaves little for [`Self::freeze`], and makes no long pause.
    pub fn write_ahead(&mut self, min_step_bytes: usize, resources: &Resources) -> Result<bool> {
        let mut has_written = false;
        for table in &mut self.tables {
            has_written |= table.write_ahead(min_step_bytes, resources)?;
        }
        Ok(has_written)
    }

    /// Writes what has changed, so that [`Self::freeze`] has nothing to copy. That is less work, and a longer pause.
    pub fn write_dirty(&mut self, resources: &Resources) -> Result<()> {
        self.tables.iter_mut().try_for_each(|table| table.write_dirty(resources))
    }

    /// Copies what has changed since the last call. Its last micro-batch must not have deferred changes.
    pub fn freeze(&mut self, resources: &Resources) -> Result<FrozenState> {
        let tables = self.tables.iter_mut().map(|table| table.freeze(resources)).collect::<Result<_>>()?;
        Ok(FrozenState {
            operator: self.operator.clone(),
            next_sequence: self.next_sequence,
            is_done: self.is_done,
            tables,
        })
    }

    /// Gives a new task the `stored` state, whose runs `open` finds by their ids. No entry is read.
    pub fn restore(
        &mut self,
        stored: &StoredOperator,
        mut open: impl FnMut(u64) -> Result<Arc<Run>>,
        resources: &Resources,
    ) -> Result<()> {
        if stored.tables.len() != self.tables.len() {
            return Err(Error::in_data("its state does not have the shape that the query needs"));
        }
        for (table, stored) in self.tables.iter_mut().zip(&stored.tables) {
            let runs = stored.runs.iter().map(|&id| open(id)).collect::<Result<_>>()?;
            table.restore(runs, stored.fired, resources)?;
        }
        self.next_sequence = stored.next_sequence;
        self.is_done = stored.is_done;
        self.measure(resources);
        Ok(())
    }
}

impl FrozenState {
    /// Writes what had changed. Any thread but the workers may do this, while the task goes on.
    pub fn write(self, resources: &Resources) -> Result<OperatorSnapshot> {
        let Self { operator, next_sequence, is_done, tables } = self;
        let tables = tables.into_iter().map(|table| table.write(resources)).collect::<Result<_>>()?;
        Ok(OperatorSnapshot { operator, next_sequence, is_done, tables })
    }
}

impl OperatorSnapshot {
    /// What a checkpoint's record must have, beside the [runs](Self::runs).
    pub fn stored(&self) -> StoredOperator {
        let stored = |table: &TableSnapshot| StoredTable {
            fired: table.fired,
            runs: table.runs.iter().map(|run| run.id()).collect(),
        };
        let tables = self.tables.iter().map(stored).collect();
        StoredOperator { next_sequence: self.next_sequence, is_done: self.is_done, tables }
    }

    /// The runs of all its tables.
    pub fn runs(&self) -> impl Iterator<Item = &Arc<Run>> {
        self.tables.iter().flat_map(|table| &table.runs)
    }

    /// For an operator that [is materialized](Operator::is_materialized), the slices in which its result may have
    /// changed since the snapshot before.
    pub fn changed_slices(&self) -> SliceSet {
        self.tables.first().map(|table| table.changed.clone()).unwrap_or_default()
    }

    /// About how large the rows of its result in some `slices` are.
    pub fn estimated_result_bytes(&self, slices: Range<u32>) -> u64 {
        self.tables.first().map_or(0, |table| table.estimated_bytes(slices))
    }

    /// The rows of its result in some `slices`.
    pub fn result(&self, slices: Range<u32>) -> Result<Vec<RecordBatch>> {
        let mut rows = Vec::new();
        if let Some(table) = self.tables.first() {
            table.scan(slices, |entries| {
                rows.extend(self.operator.result_of(entries)?);
                Ok(())
            })?;
        }
        super::exchange::coalesce_batches(rows)
    }
}
