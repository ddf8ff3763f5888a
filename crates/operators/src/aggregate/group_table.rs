//! A hash table of live accumulators.

use std::sync::Arc;

use arrow::array::RecordBatch;
use datafusion_expr::{EmitTo, GroupsAccumulator};
use datafusion_physical_plan::aggregates::group_values::{GroupValues, new_group_values};
use datafusion_physical_plan::aggregates::order::GroupOrdering;
use weir_core::Result;
use weir_core::batch::batch_of;

use super::aggregation::{AggregateCall, Aggregation, Emit};

/// Groups that partials are merged into. To read DataFusion's accumulators empties them, so reading consumes the table.
pub struct GroupTable {
    aggregation: Arc<Aggregation>,
    /// `None` where there are no key columns.
    keys: Option<Box<dyn GroupValues>>,
    accumulators: Vec<Box<dyn GroupsAccumulator>>,
    group_count: usize,
}

impl GroupTable {
    pub fn new(aggregation: &Arc<Aggregation>) -> Result<Self> {
        let keys = match aggregation.key_count() {
            0 => None,
            _ => Some(new_group_values(aggregation.keys.clone(), &GroupOrdering::None)?),
        };
        let accumulators = aggregation.calls.iter().map(AggregateCall::accumulator).collect::<Result<_>>()?;
        Ok(Self { aggregation: aggregation.clone(), keys, accumulators, group_count: 0 })
    }

    pub fn merge(&mut self, partial: &RecordBatch) -> Result<()> {
        if partial.num_rows() == 0 {
            return Ok(());
        }
        let mut group_ids = vec![0; partial.num_rows()];
        if let Some(keys) = &mut self.keys {
            keys.intern(&partial.columns()[..self.aggregation.key_count()], &mut group_ids)?;
            self.group_count = keys.len();
        } else {
            self.group_count = 1;
        }
        for (accumulator, state) in self.accumulators.iter_mut().zip(&self.aggregation.state_columns) {
            accumulator.merge_batch(&partial.columns()[state.clone()], &group_ids, self.group_count)?;
        }
        Ok(())
    }

    pub fn size(&self) -> usize {
        let keys_size = self.keys.as_ref().map_or(0, |keys| keys.size());
        let accumulators_size: usize = self.accumulators.iter().map(|accumulator| accumulator.size()).sum();
        keys_size + accumulators_size
    }

    /// The groups as a partial. The table is built again from that, so that it can go on.
    pub fn snapshot(&mut self) -> Result<RecordBatch> {
        let empty = Self::new(&self.aggregation)?;
        let partial = std::mem::replace(self, empty).into_partial()?;
        self.merge(&partial)?;
        Ok(partial)
    }

    pub fn into_partial(self) -> Result<RecordBatch> {
        self.emit(Emit::Partial)
    }

    pub fn into_results(self) -> Result<RecordBatch> {
        self.emit(Emit::Results)
    }

    fn emit(mut self, emit: Emit) -> Result<RecordBatch> {
        let schema = emit.schema(&self.aggregation);
        if self.group_count == 0 {
            return Ok(RecordBatch::new_empty(schema.clone()));
        }
        let mut columns = match &mut self.keys {
            Some(keys) => keys.emit(EmitTo::All)?,
            None => Vec::new(),
        };
        for accumulator in &mut self.accumulators {
            columns.extend(emit.columns(accumulator.as_mut())?);
        }
        batch_of(schema, columns, self.group_count)
    }
}
