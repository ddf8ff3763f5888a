//! The changes that one call of a join has made so far.

use arrow::array::RecordBatch;
use weir_core::batch::{own_bytes, take_rows};
use weir_core::{ChangeKind, Changes, Result};

use super::JoinSpec;
use crate::FailedRow;

pub(super) struct Output<'a> {
    spec: &'a JoinSpec,
    defers_unmatched: bool,
    /// All pairs are deleted before any is inserted, so none need cancel.
    pairs: Changes,
    /// The rows of either side by themselves. A later batch of the call may retract what an earlier one inserted.
    single_rows: Changes,
    /// The deferred rows that had expired by the time they came.
    expired_on_arrival: Vec<RecordBatch>,
    pub failed: Vec<FailedRow>,
    bytes: usize,
    pub max_bytes: usize,
}

impl<'a> Output<'a> {
    pub fn new(spec: &'a JoinSpec, defers_unmatched: bool, max_bytes: usize) -> Self {
        Self {
            spec,
            defers_unmatched,
            pairs: Changes::default(),
            single_rows: Changes::default(),
            expired_on_arrival: Vec::new(),
            failed: Vec::new(),
            bytes: 0,
            max_bytes,
        }
    }

    /// Whether the call should take no more rows. That is never so before it has emitted something.
    #[inline]
    pub fn is_full(&self) -> bool {
        self.bytes > self.max_bytes
    }

    pub fn push_pairs(&mut self, kind: ChangeKind, rows: RecordBatch) {
        self.bytes += own_bytes(&rows);
        self.pairs.push(kind, rows);
    }

    /// Inserts or retracts what the `chosen` rows of a `side` add to the result by themselves, unless that waits for
    /// their expiry.
    pub fn push_single_rows(
        &mut self,
        side: usize,
        kind: ChangeKind,
        is_matched: bool,
        batch: &RecordBatch,
        chosen: impl Iterator<Item = u32>,
    ) -> Result<()> {
        if !self.spec.emits_single_row(side, is_matched) || (self.defers_unmatched && !is_matched) {
            return Ok(());
        }
        if let Some(rows) = self.single_rows_of(side, is_matched, batch, chosen.collect())? {
            self.single_rows.push(kind, rows);
        }
        Ok(())
    }

    /// Inserts the `chosen` rows of a `side`, which have no match and can get none.
    pub fn push_expired(&mut self, side: usize, batch: &RecordBatch, chosen: Vec<u32>) -> Result<()> {
        let rows = self.single_rows_of(side, false, batch, chosen)?;
        self.expired_on_arrival.extend(rows);
        Ok(())
    }

    fn single_rows_of(
        &mut self,
        side: usize,
        is_matched: bool,
        batch: &RecordBatch,
        chosen: Vec<u32>,
    ) -> Result<Option<RecordBatch>> {
        if chosen.is_empty() {
            return Ok(None);
        }
        let mut rows = self.spec.own_columns(side, batch)?;
        if chosen.len() < rows.num_rows() {
            rows = take_rows(&rows, chosen)?;
        }
        let rows = self.spec.single_rows(side, &rows, is_matched)?;
        self.bytes += own_bytes(&rows);
        Ok(Some(rows))
    }

    /// All the changes, given the deferred rows that have `expired` in the state.
    pub fn into_changes(self, may_cancel: bool, expired: Vec<RecordBatch>) -> Result<Changes> {
        let single_rows = if may_cancel { self.single_rows.consolidated()? } else { self.single_rows };
        let deferred = [expired, self.expired_on_arrival].map(Changes::inserts);
        Ok(Changes::merged([self.pairs, single_rows].into_iter().chain(deferred)))
    }
}
