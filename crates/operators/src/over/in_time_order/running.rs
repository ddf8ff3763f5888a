//! Window functions over all the rows so far. They need a running state, and not the rows.
//!
//! ```text
//! root of a rank:             the number of rows: u64 | the number of different sort keys: u64
//! root of a fold:             its state, or nothing if it has none
//! root of another aggregate:  the encoded state of DataFusion's accumulator
//! ```

use std::iter::repeat_n;
use std::sync::Arc;

use arrow::array::{ArrayRef, BooleanBufferBuilder, UInt32Array, UInt64Array};
use arrow::compute::take;
use datafusion_common::ScalarValue;
use datafusion_physical_expr::aggregate::AggregateFunctionExpr;
use weir_core::row_codec::{EncodedRows, RowCodec};
use weir_core::{Error, Result};

use super::history::by_partition;
use super::partitions::CallState;
use crate::Ranking;
use crate::over::call::{CallInput, OverFunction, TypedCall, with_type};
use crate::over::fold::{Fold, FoldJob};
use crate::value_reader::ValueReader;

pub(super) fn evaluate(
    call: &TypedCall,
    mut input: CallInput,
    includes_peers: bool,
    mut state: CallState,
) -> Result<ArrayRef> {
    match (&call.call.function, &call.folding) {
        (&OverFunction::Rank(ranking), _) => ranks(ranking, state),
        (OverFunction::Aggregate(_), Some(folding)) => {
            if folding.is_distinct {
                keep_unseen(call, &mut input, &mut state)?;
            }
            input.fold(folding, RunningFold { includes_peers, state })
        }
        (OverFunction::Aggregate(function), None) => accumulate(function, &input, includes_peers, state),
        _ => Err(Error::internal("a window function has no running form")),
    }
}

#[derive(Default)]
pub(super) struct RankCounts {
    pub rows: u64,
    pub peer_groups: u64,
}

impl RankCounts {
    pub fn to_bytes(&self) -> [u8; 16] {
        (u128::from(self.rows) | u128::from(self.peer_groups) << u64::BITS).to_le_bytes()
    }

    fn read(bytes: &[u8]) -> Result<Self> {
        let mut reader = ValueReader::new(bytes);
        Ok(Self { rows: reader.number()? as u64, peer_groups: reader.number()? as u64 })
    }
}

fn ranks(ranking: Ranking, mut state: CallState) -> Result<ArrayRef> {
    let partitions = state.partitions;
    let mut ranks = vec![0; partitions.row_count()];
    state.for_each_root(&RankCounts::default().to_bytes(), |table, partition, mut root| {
        let mut counts = RankCounts::read(table.value(root))?;
        for peers in partitions.steps(partition, true) {
            // Only a dense rank depends on the rank before new peers, and that is the count of the groups so far.
            let mut rank = counts.peer_groups;
            for (index, &row) in peers.iter().enumerate() {
                counts.rows += 1;
                rank = ranking.next(rank, counts.rows, index > 0);
                ranks[row as usize] = rank;
            }
            counts.peer_groups += 1;
        }
        table.set_value(&mut root, &counts.to_bytes())
    })?;
    Ok(Arc::new(UInt64Array::from(ranks)))
}

/// Narrows the filter of `input` to the first row of each partition with each value.
fn keep_unseen(call: &TypedCall, input: &mut CallInput, state: &mut CallState) -> Result<()> {
    let row_count = state.partitions.row_count();
    let values =
        RowCodec::for_types(call.argument_types.iter().cloned())?.encode_columns(&input.arguments, row_count)?;
    let rows: Vec<usize> = match input.counted_rows(true) {
        Some(counted) => counted.valid_indices().collect(),
        None => (0..row_count).collect(),
    };
    let mut unseen = BooleanBufferBuilder::new(row_count);
    unseen.append_n(row_count, false);
    state.for_each_unseen(&rows, &values, |row| unseen.set_bit(row, true))?;
    input.filter = Some(unseen.finish());
    Ok(())
}

struct RunningFold<'a, 't> {
    includes_peers: bool,
    state: CallState<'a, 't>,
}

impl FoldJob for RunningFold<'_, '_> {
    type Output = ArrayRef;

    fn run<F: Fold>(mut self, mut fold: F, mut states: Vec<Option<F::State>>) -> Result<ArrayRef> {
        let partitions = self.state.partitions;
        let mut buffer = Vec::new();
        self.state.for_each_root(&[], |table, partition, mut root| {
            let stored = table.value(root);
            let mut total = if stored.is_empty() { None } else { Some(fold.read(&mut ValueReader::new(stored))?) };
            for rows in partitions.steps(partition, self.includes_peers) {
                for &row in rows {
                    total = fold.merge_any(total, states[row as usize]);
                }
                for &row in rows {
                    states[row as usize] = total;
                }
            }
            buffer.clear();
            if let Some(total) = total {
                fold.write(total, &mut buffer);
            }
            table.set_value(&mut root, &buffer)
        })?;
        fold.finish(&states)
    }
}

/// Converts the states of one of DataFusion's accumulators.
pub(super) struct AccumulatorCodec(RowCodec);

impl AccumulatorCodec {
    pub fn new(function: &AggregateFunctionExpr) -> Result<Self> {
        RowCodec::for_types(function.state_fields()?.iter().map(|field| field.data_type().clone())).map(Self)
    }

    /// Encodes one `state`, each of whose columns has one row.
    pub fn encode(&self, state: &[ArrayRef]) -> Result<EncodedRows> {
        let fields = self.0.schema().fields();
        let columns = state.iter().zip(fields).map(|(column, field)| with_type(column, field.data_type()));
        self.0.encode_columns(&columns.collect::<Result<Vec<_>>>()?, 1)
    }
}

fn accumulate(
    function: &AggregateFunctionExpr,
    input: &CallInput,
    includes_peers: bool,
    mut state: CallState,
) -> Result<ArrayRef> {
    let partitions = state.partitions;
    let input = by_partition(input, partitions)?;
    let codec = AccumulatorCodec::new(function)?;
    let mut values = Vec::with_capacity(partitions.row_count());
    state.for_each_root(&[], |table, partition, mut root| {
        let mut accumulator = function.create_accumulator()?;
        if !table.value(root).is_empty() {
            accumulator.merge_batch(&codec.0.decode_columns([table.value(root)])?)?;
        }
        for rows in partitions.steps(partition, includes_peers) {
            accumulator.update_batch(&input.slice(values.len()..values.len() + rows.len())?)?;
            values.extend(repeat_n(accumulator.evaluate()?, rows.len()));
        }
        let columns = accumulator.state()?.iter().map(ScalarValue::to_array).collect::<Result<Vec<_>, _>>()?;
        table.set_value(&mut root, codec.encode(&columns)?.row(0))
    })?;
    Ok(take(&ScalarValue::iter_to_array(values)?, &UInt32Array::from(partitions.places()), None)?)
}
