//! The part of a checkpoint that runs beside the loop before its commit: it writes the state that has changed, and
//! gives sinks their views of updating results.

use std::ops::Range;
use std::sync::Arc;

use datafusion::arrow::array::RecordBatch;
use tokio::time::Instant;

use crate::Result;
use crate::checkpoint::{PendingCheckpoint, Rejects, StatementRecord, StreamRecord};
use crate::connectors::sink::{ResultView, SinkWrite, SliceSet};
use crate::operators::{FrozenState, OperatorSnapshot, Resources, Steps};
use crate::stream::statement::FrozenStatement;

/// A checkpoint as it was gathered between two micro-batches.
pub struct GatheredCheckpoint {
    pub(super) started: Instant,
    pub(super) is_snapshot: bool,
    pub(super) statements: Vec<GatheredStatement>,
    pub(super) streams: Vec<StreamRecord>,
    pub(super) writes: Vec<Option<SinkWrite>>,
    pub(super) rejects: Rejects,
}

pub(super) struct GatheredStatement {
    pub record: StatementRecord,
    pub state: FrozenStatement,
    /// `None` unless its sink reads its whole result, which its last operator then holds.
    pub result: Option<GatheredResult>,
}

pub(super) struct GatheredResult {
    pub id: u64,
    pub sink: usize,
    /// What makes the table's rows of the last operator's.
    pub steps: Steps,
    /// The state of the last operator after the end of the input. The checkpoint has its state before that.
    pub at_end: Option<FrozenState>,
}

impl GatheredCheckpoint {
    pub(super) fn write_state(self, resources: &Resources) -> Result<PendingCheckpoint> {
        let Self { started, is_snapshot, statements: gathered, streams, mut writes, rejects } = self;
        let mut statements = Vec::new();
        let mut runs = Vec::new();
        for GatheredStatement { record, state, result } in gathered {
            let (stored, mut snapshots) = state.write(resources)?;
            runs.extend(snapshots.iter().flat_map(OperatorSnapshot::runs).cloned());
            statements.push((record, stored));
            if let Some(result) = result
                && let Some(write) = &mut writes[result.sink]
                && let Some(last) = snapshots.pop()
            {
                write.results.push(Arc::new(StoredResult::new(result, last, resources)?));
            }
        }
        Ok(PendingCheckpoint { started: started.into_std(), is_snapshot, statements, runs, streams, writes, rejects })
    }
}

/// An updating result, read from the runs of the operator that holds it.
struct StoredResult {
    id: u64,
    snapshot: OperatorSnapshot,
    steps: Steps,
    changed: SliceSet,
    provisional: SliceSet,
}

impl StoredResult {
    fn new(result: GatheredResult, mut snapshot: OperatorSnapshot, resources: &Resources) -> Result<Self> {
        let mut changed = snapshot.changed_slices();
        let mut provisional = SliceSet::default();
        if let Some(at_end) = result.at_end {
            snapshot = at_end.write(resources)?;
            provisional = snapshot.changed_slices();
            changed.union_with(&provisional);
        }
        Ok(Self { id: result.id, snapshot, steps: result.steps, changed, provisional })
    }
}

impl ResultView for StoredResult {
    fn id(&self) -> u64 {
        self.id
    }

    fn changed(&self) -> &SliceSet {
        &self.changed
    }

    fn provisional(&self) -> &SliceSet {
        &self.provisional
    }

    fn estimated_bytes(&self, slices: Range<u32>) -> u64 {
        self.snapshot.estimated_result_bytes(slices)
    }

    fn read(&self, slices: Range<u32>) -> Result<Vec<RecordBatch>> {
        self.steps.apply_again(&self.snapshot.result(slices)?)
    }
}
