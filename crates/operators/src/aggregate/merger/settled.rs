//! States that carry their results.
//!
//! An updating result must retract exactly what it emitted, and DataFusion's accumulators may not give that again: the
//! order of a set, and so a sum of it, differs from run to run. So a state is **settled** when its result is emitted.
//! It then has no references, and its first piece has the results of the calls that are not kept in place.

use arrow::array::{ArrayRef, RecordBatch};
use weir_core::{Error, Result};

use super::Merger;
use crate::aggregate::aggregation::Emit;
use crate::aggregate::byte_list::ByteList;
use crate::aggregate::pieces::{Piece, PiecewiseCalls, RESULTS, STATES, append_piece};

impl Merger {
    /// Settles the loaded `states`.
    pub fn settle(&self, states: ByteList) -> Result<ByteList> {
        let Some(piecewise) = &self.piecewise else { return Ok(states) };
        let merged = piecewise.merge(states.iter().map(|state| self.pieces(state)), Emit::Partial)?;
        let results = piecewise.aggregation.evaluate(&merged)?;
        let bodies = piecewise.state_codec.encode(&merged)?;
        self.with_results(piecewise, &states, bodies.iter(), results.columns())
    }

    /// Settled states for the rows of a partial whose `results` are known. Both are given without their keys.
    pub fn encode_settled(&self, columns: &[ArrayRef], results: &[ArrayRef], row_count: usize) -> Result<ByteList> {
        let states = self.encode(columns, row_count)?;
        let Some(piecewise) = &self.piecewise else { return Ok(states) };
        let other_calls = results.iter().zip(&self.is_in_place).filter(|(_, is_in_place)| !**is_in_place);
        let results: Vec<ArrayRef> = other_calls.map(|(column, _)| column.clone()).collect();
        self.with_results(piecewise, &states, piecewise.encode(columns, row_count)?.iter(), &results)
    }

    /// For each of `states`, its cells, its row of `results`, and the one of `bodies` that stands for its pieces.
    fn with_results<'a>(
        &self,
        piecewise: &PiecewiseCalls,
        states: &ByteList,
        bodies: impl Iterator<Item = &'a [u8]>,
        results: &[ArrayRef],
    ) -> Result<ByteList> {
        let results = piecewise.result_codec.encode_columns(results, states.len())?;
        let mut settled = ByteList::default();
        for ((state, body), result) in states.iter().zip(bodies).zip(results.iter()) {
            settled.push(self.cells(state));
            settled.extend_last(&(body.len() as i64).to_le_bytes());
            append_piece(&mut settled, RESULTS, result)?;
            append_piece(&mut settled, STATES, body)?;
        }
        Ok(settled)
    }

    /// The settled state of no rows.
    pub fn settled_initial(&self) -> Result<Vec<u8>> {
        let mut state = ByteList::default();
        state.push(&self.initial);
        if let Some(piecewise) = &self.piecewise {
            let result: RecordBatch = piecewise.aggregation.result_of_no_rows()?;
            append_piece(&mut state, RESULTS, piecewise.result_codec.encode(&result)?.row(0))?;
        }
        Ok(state.last().to_vec())
    }

    /// A column for each call, with the results of settled `states`.
    pub fn settled_results<'a>(&self, states: impl Iterator<Item = &'a [u8]> + Clone) -> Result<Vec<ArrayRef>> {
        let mut others = Vec::new();
        if let Some(piecewise) = &self.piecewise {
            let result_of = |state: &'a [u8]| match Piece::first_in(self.pieces(state)) {
                Some(Piece { kind: RESULTS, body, .. }) => Ok(body),
                _ => Err(Error::internal("a group's state lacks its result")),
            };
            let results = states.clone().map(result_of).collect::<Result<Vec<_>>>()?;
            others = piecewise.result_codec.decode_columns(results)?;
        }
        Ok(self.in_order_of_calls(self.in_place.evaluate(states)?, others))
    }
}
