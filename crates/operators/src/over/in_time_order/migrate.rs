//! Reads the partitions of an [`OverAggregate`] in a checkpoint of format 1.
//!
//! That has the partitions' keys, the last rows of each, and for each partition and each call over all the rows so far,
//! one row with the state of DataFusion's accumulator.

use arrow::array::{Array, ArrayRef, RecordBatch};
use arrow::compute::{concat, concat_batches};
use datafusion_common::cast::{as_float64_array, as_int64_array, as_list_array, as_uint64_array};
use weir_core::Result;
use weir_core::batch::take_rows;
use weir_core::state::StateReader;

use super::OverAggregate;
use super::lookback::Extent;
use super::partitions::{CallState, Partitions};
use super::running::{self, AccumulatorCodec, RankCounts};
use crate::over::call::{CallInput, OverFunction, TypedCall, true_rows, with_type};
use crate::over::fold::{Average, Count, Fold, FoldKind, Moments};
use crate::state::StateTable;
use crate::value_reader::ValueReader;

fn is_running(extent: &Extent) -> bool {
    matches!(extent, Extent::AllRows { .. })
}

impl OverAggregate {
    pub(super) fn migrate_partitions(&self, saved: &mut StateReader, table: &mut StateTable) -> Result<()> {
        // The timers, and the times of the rows, follow from the rows.
        saved.list(|saved| {
            saved.number()?;
            saved.list(StateReader::number).map(drop)
        })?;
        let keys = saved.batch()?;
        let last_rows = concat_batches(&self.input, [&saved.batch()?])?;
        if last_rows.num_rows() > 0 {
            self.evaluate(&self.sorted(last_rows)?, table, |extent| !is_running(extent))?;
        }

        let calls = self.calls.iter().enumerate().filter(|(_, (_, extent))| is_running(extent));
        let mut states = vec![Vec::new(); self.calls.len()];
        for _ in 0..keys.num_rows() {
            for (index, _) in calls.clone() {
                states[index].push(saved.batch()?);
            }
        }
        for (index, (call, _)) in calls.filter(|_| keys.num_rows() > 0) {
            self.migrate_running(call, index as u16, &keys, &states[index], table)?;
        }
        Ok(())
    }

    /// `states` has a row for each of `keys`.
    fn migrate_running(
        &self,
        call: &TypedCall,
        index: u16,
        keys: &RecordBatch,
        states: &[RecordBatch],
        table: &mut StateTable,
    ) -> Result<()> {
        let replayed = as_rows(call, states)?;
        let keys = match &replayed {
            Some((partition_of_row, _)) => take_rows(keys, partition_of_row.clone())?,
            None => keys.clone(),
        };
        let times = vec![0; keys.num_rows()];
        let keys = self.key_codec.encode_columns(keys.columns(), keys.num_rows())?;
        let partitions = Partitions::new(&keys, &times, &times);
        let mut state = CallState { partitions: &partitions, table, call: index };
        if let Some((_, input)) = replayed {
            return running::evaluate(call, input, true, state).map(drop);
        }
        state.for_each_root(&[], |table, partition, mut root| {
            let row = partitions.rows.of(partition)[0];
            table.set_value(&mut root, &root_value(call, &states[row as usize])?)
        })
    }
}

fn column(state: &RecordBatch, index: usize) -> Result<&ArrayRef> {
    state.columns().get(index).filter(|column| column.len() == 1).ok_or_else(ValueReader::damaged)
}

/// Rows of input that lead to the same `states`, and the partition of each, if the states consist of such values.
fn as_rows(call: &TypedCall, states: &[RecordBatch]) -> Result<Option<(Vec<u32>, CallInput)>> {
    let Some(folding) = &call.folding else { return Ok(None) };
    if !folding.is_distinct && !matches!(folding.kind, FoldKind::Sum | FoldKind::Pick(_)) {
        return Ok(None);
    }
    let mut partition_of_row = Vec::new();
    let mut values = Vec::new();
    for (partition, state) in states.iter().enumerate() {
        let first = column(state, 0)?;
        let of_partition = if folding.is_distinct {
            with_type(&as_list_array(first)?.value(0), &call.argument_types[0])?
        } else if state.num_columns() > 1 && !true_rows(column(state, 1)?)?.value(0) {
            // `first_value` and `last_value` say whether they have had a row.
            with_type(&first.slice(0, 0), &call.result_type)?
        } else {
            with_type(first, &call.result_type)?
        };
        partition_of_row.resize(partition_of_row.len() + of_partition.len(), partition as u32);
        values.push(of_partition);
    }
    let values = concat(&values.iter().map(AsRef::as_ref).collect::<Vec<_>>())?;
    Ok(Some((partition_of_row, CallInput { arguments: vec![values], filter: None })))
}

/// The value of the root that stands for one `state`.
fn root_value(call: &TypedCall, state: &RecordBatch) -> Result<Vec<u8>> {
    let count = |index| -> Result<u64> { Ok(as_uint64_array(column(state, index)?)?.value(0)) };
    let double = |index| -> Result<f64> { Ok(as_float64_array(column(state, index)?)?.value(0)) };
    let mut value = Vec::new();
    match (&call.call.function, call.folding.as_ref().map(|folding| &folding.kind)) {
        (OverFunction::Rank(_), _) => value.extend(RankCounts { rows: count(0)?, peer_groups: count(1)? }.to_bytes()),
        (OverFunction::Aggregate(function), None) => {
            value.extend_from_slice(AccumulatorCodec::new(function)?.encode(state.columns())?.row(0));
        }
        (_, Some(FoldKind::Count)) => Count.write(as_int64_array(column(state, 0)?)?.value(0) as u64, &mut value),
        (_, Some(FoldKind::Average)) if count(0)? > 0 => Average.write((count(0)?, double(1)?), &mut value),
        (_, Some(FoldKind::Variance(variance))) if count(0)? > 0 => {
            variance.write(Moments { count: count(0)?, mean: double(1)?, squares: double(2)? }, &mut value);
        }
        _ => {}
    }
    Ok(value)
}
