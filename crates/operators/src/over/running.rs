//! Window functions over all the rows so far. They need a running state, and not the rows.

use std::iter::repeat_n;
use std::ops::Range;
use std::sync::Arc;

use arrow::array::{ArrayRef, AsArray, RecordBatch, UInt64Array};
use arrow::compute::filter;
use datafusion_common::ScalarValue;
use datafusion_common::cast::as_uint64_array;
use datafusion_expr::Accumulator;
use weir_core::state::{StateReader, StateWriter};
use weir_core::{Error, Result};

use crate::{AggregateCall, Ranking};

/// A window function whose frame starts at the first row of the partition.
#[derive(Clone, Debug)]
pub enum RunningCall {
    /// A ranking function.
    Rank(Ranking),
    /// An aggregate, such as a running total.
    Aggregate {
        /// The function and its arguments.
        call: AggregateCall,
        /// Whether a row's frame has all the rows that tie with it in the order, as with `RANGE`.
        includes_peers: bool,
    },
}

/// What a [`RunningCall`] keeps of one partition.
pub(super) enum RunningState {
    Rank(RankCounts),
    Aggregate(Box<dyn Accumulator>),
}

#[derive(Default)]
pub(super) struct RankCounts {
    rows: u64,
    /// How many different sort keys those rows have.
    peer_groups: u64,
}

impl RunningState {
    pub fn size(&self) -> usize {
        match self {
            Self::Rank(_) => 0,
            Self::Aggregate(accumulator) => accumulator.size(),
        }
    }
}

impl RunningCall {
    pub(super) fn new_state(&self) -> Result<RunningState> {
        Ok(match self {
            Self::Rank(_) => RunningState::Rank(RankCounts::default()),
            Self::Aggregate { call, .. } => RunningState::Aggregate(call.function.create_accumulator()?),
        })
    }

    /// Writes `state` as a batch of one row.
    pub(super) fn save(&self, state: &mut RunningState, out: &mut StateWriter) -> Result<()> {
        let values = match state {
            RunningState::Rank(counts) => vec![counts.rows.into(), counts.peer_groups.into()],
            RunningState::Aggregate(accumulator) => accumulator.state()?,
        };
        let columns = values.iter().map(ScalarValue::to_array).collect::<Result<Vec<_>, _>>()?;
        let row = RecordBatch::try_from_iter_with_nullable(columns.into_iter().map(|column| ("", column, true)))?;
        // Reading an accumulator may empty it.
        *state = self.state_from(&row)?;
        out.batch(&row);
        Ok(())
    }

    pub(super) fn restore(&self, saved: &mut StateReader) -> Result<RunningState> {
        self.state_from(&saved.batch()?)
    }

    fn state_from(&self, row: &RecordBatch) -> Result<RunningState> {
        let mut state = self.new_state()?;
        match &mut state {
            RunningState::Rank(counts) => {
                counts.rows = as_uint64_array(row.column(0))?.value(0);
                counts.peer_groups = as_uint64_array(row.column(1))?.value(0);
            }
            RunningState::Aggregate(accumulator) => accumulator.merge_batch(row.columns())?,
        }
        Ok(state)
    }

    /// The values for the next rows of a partition. Those are the `peer_groups`: ranges of rows of `batch` that tie.
    pub(super) fn advance(
        &self,
        state: &mut RunningState,
        batch: &RecordBatch,
        peer_groups: &[Range<usize>],
    ) -> Result<ArrayRef> {
        match (self, state) {
            (Self::Rank(ranking), RunningState::Rank(counts)) => Ok(next_ranks(*ranking, counts, peer_groups)),
            (Self::Aggregate { call, includes_peers }, RunningState::Aggregate(accumulator)) => {
                let mut values = Vec::new();
                for peers in peer_groups {
                    let rows_per_value = if *includes_peers { peers.len() } else { 1 };
                    for start in peers.clone().step_by(rows_per_value) {
                        accumulator.update_batch(&arguments(call, batch, start, rows_per_value)?)?;
                        values.extend(repeat_n(accumulator.evaluate()?, rows_per_value));
                    }
                }
                Ok(ScalarValue::iter_to_array(values)?)
            }
            _ => Err(Error::internal("a window function has the state of another")),
        }
    }
}

fn next_ranks(ranking: Ranking, counts: &mut RankCounts, peer_groups: &[Range<usize>]) -> ArrayRef {
    let mut ranks = Vec::new();
    for peers in peer_groups {
        // Only a dense rank depends on the rank before a new peer group, and that is the count of the groups so far.
        let mut rank = counts.peer_groups;
        for row in peers.clone() {
            counts.rows += 1;
            rank = ranking.next(rank, counts.rows, row > peers.start);
            ranks.push(rank);
        }
        counts.peer_groups += 1;
    }
    Arc::new(UInt64Array::from(ranks))
}

/// The arguments of `call` in `length` rows of `batch` from `start` on, without the rows that its `FILTER` drops.
fn arguments(call: &AggregateCall, batch: &RecordBatch, start: usize, length: usize) -> Result<Vec<ArrayRef>> {
    let mask = call.filter.map(|column| batch.column(column).slice(start, length));
    let argument = |column: &ArrayRef| {
        let values = column.slice(start, length);
        match &mask {
            Some(mask) => Ok(filter(&values, mask.as_boolean())?),
            None => Ok(values),
        }
    };
    batch.columns()[call.arguments.clone()].iter().map(argument).collect()
}
