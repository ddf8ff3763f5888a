//! Window functions over all the rows so far, which need a running state and not the rows.

use std::ops::Range;
use std::sync::Arc;

use arrow::array::{ArrayRef, AsArray, RecordBatch, UInt64Array};
use arrow::compute::filter;
use datafusion_common::ScalarValue;
use datafusion_common::cast::as_uint64_array;
use datafusion_expr::Accumulator;

use super::{AggregateCall, Ranking, StateReader, StateWriter};
use weir_core::Result;

#[derive(Clone, Debug)]
pub enum Running {
    Rank(Ranking),
    /// An aggregate, and whether rows that tie in the order share one value.
    Aggregate(AggregateCall, bool),
}

/// What one partition has seen.
pub enum RunningState {
    /// The rows so far, and their distinct places in the order.
    Rank(u64, u64),
    Aggregate(Box<dyn Accumulator>),
}

impl Running {
    pub fn start(&self) -> Result<RunningState> {
        Ok(match self {
            Self::Rank(_) => RunningState::Rank(0, 0),
            Self::Aggregate(call, _) => RunningState::Aggregate(call.function.create_accumulator()?),
        })
    }

    /// Puts `state` out as one row.
    pub fn save(&self, state: &mut RunningState, out: &mut StateWriter) -> Result<()> {
        let values = match state {
            RunningState::Rank(rows, places) => vec![(*rows).into(), (*places).into()],
            RunningState::Aggregate(accumulator) => accumulator.state()?,
        };
        let columns = values.iter().map(ScalarValue::to_array).collect::<Result<Vec<_>, _>>()?;
        let row = RecordBatch::try_from_iter_with_nullable(columns.into_iter().map(|column| ("", column, true)))?;
        // Reading an accumulator may empty it.
        *state = self.state_of(&row)?;
        out.batch(&row);
        Ok(())
    }

    pub fn restore(&self, saved: &mut StateReader) -> Result<RunningState> {
        self.state_of(&saved.batch()?)
    }

    fn state_of(&self, row: &RecordBatch) -> Result<RunningState> {
        let mut state = self.start()?;
        match &mut state {
            RunningState::Rank(rows, places) => {
                let number = |column| as_uint64_array(row.column(column)).map(|it| it.value(0));
                (*rows, *places) = (number(0)?, number(1)?);
            }
            RunningState::Aggregate(accumulator) => accumulator.merge_batch(row.columns())?,
        }
        Ok(state)
    }

    /// The values for the next rows of a partition, which are `peers`: runs of rows of `batch` that tie.
    pub fn advance(&self, state: &mut RunningState, batch: &RecordBatch, peers: &[Range<usize>]) -> Result<ArrayRef> {
        match (self, state) {
            (Self::Rank(ranking), RunningState::Rank(rows, places)) => {
                let ranks = peers.iter().flat_map(|run| {
                    let (first, place) = (*rows + 1, *places + 1);
                    (*rows, *places) = (*rows + run.len() as u64, place);
                    (first..=*rows).map(move |number| match ranking {
                        Ranking::RowNumber => number,
                        Ranking::Rank => first,
                        Ranking::DenseRank => place,
                    })
                });
                Ok(Arc::new(UInt64Array::from_iter_values(ranks)))
            }
            (Self::Aggregate(call, shares), RunningState::Aggregate(accumulator)) => {
                let mut values = Vec::new();
                let steps = |run: &Range<usize>| {
                    let length = if *shares { run.len() } else { 1 };
                    run.clone().step_by(length).map(move |start| (start, length))
                };
                for (start, length) in peers.iter().flat_map(steps) {
                    let keep = call.filter.map(|column| batch.column(column).slice(start, length));
                    let argument = |column: &ArrayRef| match &keep {
                        Some(keep) => filter(&column.slice(start, length), keep.as_boolean()),
                        None => Ok(column.slice(start, length)),
                    };
                    accumulator.update_batch(
                        &batch.columns()[call.arguments.clone()].iter().map(argument).collect::<Result<Vec<_>, _>>()?,
                    )?;
                    values.extend(std::iter::repeat_n(accumulator.evaluate()?, length));
                }
                Ok(ScalarValue::iter_to_array(values)?)
            }
            _ => Err(weir_core::Error::in_data("internal error: a window function has the state of another")),
        }
    }
}
