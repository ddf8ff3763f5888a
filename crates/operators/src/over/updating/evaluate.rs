//! Evaluates the calls on some stretches.
//!
//! Each running call stores a **state** with each row, from which the next row goes on:
//!
//! ```text
//! rank: the rank: varint | for `rank`, the row's number: varint
//! fold: 0 if no row so far counts | or 1, and the fold's state of all rows up to this one
//! ```
//!
//! The state of a wide call in a [summary](super::summaries) is that of a fold.

use std::ops::Range;
use std::sync::Arc;

use arrow::array::{ArrayRef, RecordBatch, UInt64Array};
use weir_core::row_codec::RowCodec;
use weir_core::{Error, Result};

use super::stretches::Stretches;
use super::{Call, Evaluation};
use crate::Ranking;
use crate::over::call::with_type;
use crate::over::fold::{Fold, FoldJob};
use crate::over::frames::{FoldFrames, evaluate_frames};
use crate::value_reader::{ValueReader, write_varint};

/// What the calls give for the evaluated rows, in their order.
pub(super) struct Evaluated {
    pub results: Vec<ArrayRef>,
    /// Those of each running call.
    pub states: Vec<States>,
    /// Those of each wide call, for the new runs of the far contexts.
    pub summaries: Vec<States>,
}

/// The encoded states of one call.
pub(super) struct States {
    bytes: Vec<u8>,
    /// Where each starts, and where the last one ends.
    offsets: Vec<usize>,
}

impl States {
    #[inline]
    pub fn get(&self, index: usize) -> &[u8] {
        &self.bytes[self.offsets[index]..self.offsets[index + 1]]
    }

    #[inline]
    fn push(&mut self, write: impl FnOnce(&mut Vec<u8>)) {
        write(&mut self.bytes);
        self.offsets.push(self.bytes.len());
    }
}

/// `rows` has all the rows of `stretches`. A stored value has `flag_count` flags, its `results`, and its states.
pub(super) fn evaluate(
    calls: &[Call],
    stretches: &Stretches,
    rows: &RecordBatch,
    flag_count: usize,
    results: &RowCodec,
) -> Result<Evaluated> {
    let mut stored_states = Vec::new();
    if calls.iter().any(|call| call.evaluation.is_running()) {
        for row in stretches.all.iter().flat_map(|stretch| stretch.rows.start..stretch.evaluated.start) {
            let (_, states) = results.split_row(&stretches.rows.get(row).value[flag_count..])?;
            stored_states.push(ValueReader::new(states));
        }
    }
    let summaries = stretches.far_contexts().flat_map(|(_, far)| &far.summaries);
    let mut stored_summaries: Vec<_> = summaries.map(|(_, states)| ValueReader::new(states)).collect();
    let mut evaluated = Evaluated { results: Vec::new(), states: Vec::new(), summaries: Vec::new() };
    for Call { typed, frame, evaluation } in calls {
        let mut states = States { bytes: Vec::new(), offsets: vec![0] };
        let stored = if evaluation.is_running() { &mut stored_states } else { &mut stored_summaries };
        let call = StatefulCall { stretches, stored, states: &mut states };
        let values = match (*evaluation, typed.plain_folding()) {
            (Evaluation::Frames, _) => evaluate_frames(typed, &typed.input(rows)?, &frame.of_each(stretches))?,
            (Evaluation::Rank(ranking), _) => call.ranks(ranking)?,
            (Evaluation::RunningFold, Some(folding)) => {
                typed.input(rows)?.fold(folding, RunningFold { call, frames: &frame.of_each(stretches) })?
            }
            (Evaluation::WideFold, Some(folding)) => {
                typed.input(rows)?.fold(folding, WideFold { call, frames: &frame.of_each(stretches) })?
            }
            (_, None) => return Err(Error::internal("a window function has no fold")),
        };
        evaluated.results.push(with_type(&values, &typed.result_type)?);
        match evaluation {
            Evaluation::Frames => {}
            Evaluation::Rank(_) | Evaluation::RunningFold => evaluated.states.push(states),
            Evaluation::WideFold => evaluated.summaries.push(states),
        }
    }
    Ok(evaluated)
}

/// A call that is running or wide. With a running call, stretches have context only before the evaluated rows.
struct StatefulCall<'a, 'b> {
    stretches: &'a Stretches,
    /// For each row of context, or for each summary, its stored states from that of this call on.
    stored: &'a mut [ValueReader<'b>],
    states: &'a mut States,
}

impl StatefulCall<'_, '_> {
    fn ranks(self, ranking: Ranking) -> Result<ArrayRef> {
        let mut stored = self.stored.iter_mut();
        let mut ranks = Vec::with_capacity(self.stretches.rows.len());
        for stretch in &self.stretches.all {
            let mut rank = 0;
            let mut row_number = 0;
            for reader in stored.by_ref().take(stretch.evaluated.start - stretch.rows.start) {
                rank = reader.varint()?;
                row_number = if ranking == Ranking::Rank { reader.varint()? } else { rank };
            }
            for row in stretch.evaluated.clone() {
                let is_peer = ranking != Ranking::RowNumber
                    && row > stretch.rows.start
                    && self.stretches.sort_key(row) == self.stretches.sort_key(row - 1);
                row_number += 1;
                rank = ranking.next(rank, row_number, is_peer);
                ranks.push(rank);
                self.states.push(|out| {
                    write_varint(rank, out);
                    if ranking == Ranking::Rank {
                        write_varint(row_number, out);
                    }
                });
            }
        }
        Ok(Arc::new(UInt64Array::from(ranks)))
    }
}

/// Gives each evaluated row the running state of the last row of its frame.
struct RunningFold<'a, 'b> {
    call: StatefulCall<'a, 'b>,
    frames: &'a [Range<usize>],
}

impl FoldJob for RunningFold<'_, '_> {
    type Output = ArrayRef;

    fn run<F: Fold>(self, mut fold: F, mut totals: Vec<Option<F::State>>) -> Result<ArrayRef> {
        let StatefulCall { stretches, stored, states } = self.call;
        let mut stored = stored.iter_mut();
        for stretch in &stretches.all {
            let mut total = None;
            for (row, reader) in (stretch.rows.start..stretch.evaluated.start).zip(&mut stored) {
                total = read_total(&mut fold, reader)?;
                totals[row] = total;
            }
            for row in stretch.evaluated.clone() {
                total = fold.merge_any(total, totals[row]);
                totals[row] = total;
                states.push(|out| write_total(&fold, total, out));
            }
        }
        let of_frame = |frame: &Range<usize>| totals[frame.clone()].last().copied().flatten();
        fold.finish(&self.frames.iter().map(of_frame).collect::<Vec<_>>())
    }
}

/// Folds frames in which some rows stand for whole runs, and the runs that are to be summarized.
struct WideFold<'a, 'b> {
    call: StatefulCall<'a, 'b>,
    frames: &'a [Range<usize>],
}

impl FoldJob for WideFold<'_, '_> {
    type Output = ArrayRef;

    fn run<F: Fold>(self, mut fold: F, mut totals: Vec<Option<F::State>>) -> Result<ArrayRef> {
        let StatefulCall { stretches, stored, states } = self.call;
        let mut stored = stored.iter_mut();
        for (stretch, far) in stretches.far_contexts() {
            let totals = &mut totals[stretch.rows.start..];
            for (&(row, _), reader) in far.summaries.iter().zip(&mut stored) {
                totals[row] = read_total(&mut fold, reader)?;
            }
            for run in &far.new_runs {
                let total = totals[run.clone()].iter().fold(None, |total, &state| fold.merge_any(total, state));
                states.push(|out| write_total(&fold, total, out));
            }
        }
        FoldFrames(self.frames).run(fold, totals)
    }
}

#[inline]
fn read_total<F: Fold>(fold: &mut F, reader: &mut ValueReader) -> Result<Option<F::State>> {
    if reader.array()? == [0] { Ok(None) } else { fold.read(reader).map(Some) }
}

#[inline]
fn write_total<F: Fold>(fold: &F, total: Option<F::State>, out: &mut Vec<u8>) {
    out.push(u8::from(total.is_some()));
    if let Some(total) = total {
        fold.write(total, out);
    }
}
