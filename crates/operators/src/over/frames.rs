//! Evaluates a call on frames whose rows are all at hand.

use std::ops::Range;

use arrow::array::{ArrayRef, new_empty_array};
use datafusion_common::ScalarValue;
use datafusion_physical_expr::aggregate::AggregateFunctionExpr;
use weir_core::{Error, Result};

use super::call::{CallInput, OverFunction, TypedCall};
use super::fold::{Fold, FoldJob};

/// A frame of up to this many rows is folded from its first row to its last. The rounding of a sum of floats then does
/// not depend on which other frames are evaluated with it.
const MAX_SHORT_FRAME: usize = 16;

/// The value of `call` for each of `frames`, which are ranges of the rows of `input`. Neither end may move back.
///
/// The frame of a shift is all the rows on the side to which it looks, or the row itself if its offset is zero.
pub(super) fn evaluate_frames(call: &TypedCall, input: &CallInput, frames: &[Range<usize>]) -> Result<ArrayRef> {
    if frames.is_empty() {
        return Ok(new_empty_array(&call.result_type));
    }
    match (&call.call.function, call.plain_folding()) {
        (OverFunction::Shift { offset: 0, .. }, Some(folding)) => {
            folding.run(&input.arguments[0], None, NthOfFrames { n: 1, frames })
        }
        (OverFunction::Shift { offset, .. }, Some(folding)) => {
            input.fold(folding, NthOfFrames { n: offset.saturating_neg(), frames })
        }
        (&OverFunction::Nth { n, .. }, Some(folding)) => input.fold(folding, NthOfFrames { n, frames }),
        (OverFunction::Aggregate(_), Some(folding)) => input.fold(folding, FoldFrames(frames)),
        (OverFunction::Aggregate(function), None) => accumulate_frames(function, input, frames),
        _ => Err(Error::internal("a window function that takes no frame was given one")),
    }
}

/// Takes the state of one row of each frame: the `n`th of those that have one, counting from the end if `n` is negative.
struct NthOfFrames<'a> {
    n: i64,
    frames: &'a [Range<usize>],
}

impl FoldJob for NthOfFrames<'_> {
    type Output = ArrayRef;

    fn run<F: Fold>(self, fold: F, states: Vec<Option<F::State>>) -> Result<ArrayRef> {
        let mut counted = Vec::with_capacity(states.len());
        let mut counted_before = Vec::with_capacity(states.len() + 1);
        for state in states {
            counted_before.push(counted.len());
            counted.extend(state);
        }
        counted_before.push(counted.len());

        let distance = usize::try_from(self.n.unsigned_abs()).unwrap_or(usize::MAX);
        let nth = |frame: &Range<usize>| {
            let rows = &counted[counted_before[frame.start]..counted_before[frame.end]];
            let index = if self.n > 0 { distance - 1 } else { rows.len().checked_sub(distance)? };
            rows.get(index).copied()
        };
        fold.finish(&self.frames.iter().map(nth).collect::<Vec<_>>())
    }
}

/// Folds long frames by the method of two stacks, which merges each row's state about three times in all.
pub(super) struct FoldFrames<'a>(pub &'a [Range<usize>]);

impl FoldJob for FoldFrames<'_> {
    type Output = ArrayRef;

    fn run<F: Fold>(self, fold: F, states: Vec<Option<F::State>>) -> Result<ArrayRef> {
        // Each of `suffixes` stands for its row and all after it up to `split`. `back` has those up to `end`.
        let mut suffixes = Vec::new();
        let mut split = 0;
        let mut end = 0;
        let mut back = None;
        let mut totals = Vec::with_capacity(self.0.len());
        for frame in self.0 {
            if frame.len() <= MAX_SHORT_FRAME {
                totals.push(states[frame.clone()].iter().fold(None, |total, &state| fold.merge_any(total, state)));
                continue;
            }
            if frame.start >= split {
                suffixes.clear();
                suffixes.extend(states[frame.clone()].iter().rev().scan(None, |suffix, &state| {
                    *suffix = fold.merge_any(state, *suffix);
                    Some(*suffix)
                }));
                split = frame.end;
                end = frame.end;
                back = None;
            }
            while end < frame.end {
                back = fold.merge_any(back, states[end]);
                end += 1;
            }
            totals.push(fold.merge_any(suffixes[split - 1 - frame.start], back));
        }
        fold.finish(&totals)
    }
}

/// Runs DataFusion's accumulator on each frame. One that only extends the frame before it goes on from that.
fn accumulate_frames(function: &AggregateFunctionExpr, input: &CallInput, frames: &[Range<usize>]) -> Result<ArrayRef> {
    let mut accumulator = function.create_accumulator()?;
    let mut accumulated = 0..0;
    let mut value = accumulator.evaluate()?;
    let mut values = Vec::with_capacity(frames.len());
    for frame in frames {
        if *frame != accumulated {
            if frame.start != accumulated.start {
                accumulator = function.create_accumulator()?;
                accumulated = frame.start..frame.start;
            }
            if frame.end > accumulated.end {
                accumulator.update_batch(&input.slice(accumulated.end..frame.end)?)?;
            }
            accumulated.end = frame.end;
            value = accumulator.evaluate()?;
        }
        values.push(value.clone());
    }
    Ok(ScalarValue::iter_to_array(values)?)
}
