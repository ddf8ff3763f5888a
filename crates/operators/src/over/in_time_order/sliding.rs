//! `lag`, and folds over moving frames. One more row costs the same however many the frame holds.
//!
//! ```text
//! root of a lag:   the queue of the last rows
//! root of a frame: clock: i64 | the queue of the frame's rows | the queue of the rows that are yet to enter it
//! ```

use arrow::array::ArrayRef;
use weir_core::Result;

use super::lookback::Lookback;
use super::partitions::CallState;
use super::queue::{Item, Queue, Storage};
use crate::over::fold::{Fold, FoldJob};
use crate::value_reader::ValueReader;

/// Gives each row the state that is `rows` before it.
pub(super) struct Lag<'a, 't> {
    pub rows: u64,
    pub state: CallState<'a, 't>,
}

impl FoldJob for Lag<'_, '_> {
    type Output = ArrayRef;

    fn run<F: Fold>(mut self, mut fold: F, states: Vec<Option<F::State>>) -> Result<ArrayRef> {
        let partitions = self.state.partitions;
        let mut lagged = vec![None; states.len()];
        let mut recent = Queue::new();
        let mut buffer = Vec::new();
        self.state.for_each_root(&[], |table, partition, mut root| {
            recent.read(&mut fold, &mut ValueReader::new(table.value(root)))?;
            let storage = &mut Storage { fold: &mut fold, table, root, buffer: &mut buffer };
            for &row in partitions.rows.of(partition) {
                let state = states[row as usize];
                if recent.length() == self.rows {
                    lagged[row as usize] = recent.oldest(storage)?.map(|item| item.state);
                    recent.pop_if(storage, |_| state.is_some())?;
                }
                if let Some(state) = state {
                    recent.push(Item { position: 0, state }, storage)?;
                }
            }
            buffer.clear();
            recent.write(&fold, &mut buffer);
            table.set_value(&mut root, &buffer)
        })?;
        fold.finish(&lagged)
    }
}

/// Folds each row's frame.
pub(super) struct Sliding<'a, 't> {
    pub lookback: &'a Lookback,
    /// If this is set, only the first so many rows of a frame are folded, and a frame with fewer counts as empty.
    pub nth: Option<u64>,
    pub state: CallState<'a, 't>,
}

impl FoldJob for Sliding<'_, '_> {
    type Output = ArrayRef;

    fn run<F: Fold>(self, mut fold: F, states: Vec<Option<F::State>>) -> Result<ArrayRef> {
        let Self { lookback, nth, mut state } = self;
        let partitions = state.partitions;
        let enters_at_once = lookback.ends_at_current_row() && nth.is_none();
        let mut totals = vec![None; states.len()];
        let mut frame = Queue::new();
        let mut ahead = Queue::new();
        let mut buffer = Vec::new();
        state.for_each_root(&0_i64.to_le_bytes(), |table, partition, mut root| {
            let mut reader = ValueReader::new(table.value(root));
            let mut clock = reader.number()?;
            frame.read(&mut fold, &mut reader)?;
            ahead.read(&mut fold, &mut reader)?;

            let storage = &mut Storage { fold: &mut fold, table, root, buffer: &mut buffer };
            for rows in partitions.steps(partition, lookback.includes_peers()) {
                let (first, last) = lookback.advance(&mut clock, partitions.times[rows[0] as usize]);
                while frame.pop_if(storage, |position| position < first)?.is_some() {}
                let entered = if enters_at_once { &mut frame } else { &mut ahead };
                for state in rows.iter().filter_map(|&row| states[row as usize]) {
                    entered.push(Item { position: clock, state }, storage)?;
                }
                while nth != Some(frame.length())
                    && let Some(item) = ahead.pop_if(storage, |position| position <= last)?
                {
                    if item.position >= first {
                        frame.push(item, storage)?;
                    }
                }
                if nth.is_none_or(|nth| frame.length() == nth) {
                    let total = frame.total(storage.fold);
                    for &row in rows {
                        totals[row as usize] = total;
                    }
                }
            }

            buffer.clear();
            buffer.extend_from_slice(&clock.to_le_bytes());
            frame.write(&fold, &mut buffer);
            ahead.write(&fold, &mut buffer);
            table.set_value(&mut root, &buffer)?;
            table.set_timer(root, lookback.expiry(clock));
            Ok(())
        })?;
        fold.finish(&totals)
    }
}
