//! An aggregate over hopping windows. Rows are aggregated once, into *panes*: stretches of time that the windows share.
//!
//! The panes of a window are a queue, which is kept as two stacks. The older one holds, for each pane, the merge of it
//! and all after it. The newer one is merged as it grows. So a window costs a few merges, however many panes it has.

use std::collections::BTreeMap;
use std::iter::repeat_n;
use std::ops::Range;
use std::sync::Arc;

use arrow::array::RecordBatch;
use arrow::compute::concat_batches;
use weir_core::batch::{NULL_TIME, own_bytes, size_of_batches, take_rows, times};
use weir_core::state::{StateReader, StateWriter};
use weir_core::window::{Edge, Window};
use weir_core::{ChangeKind, Changes, Result};

use super::Aggregation;
use super::group_table::GroupTable;
use super::window_keys::WindowKeys;
use crate::frontier::START_OF_TIME;
use crate::{Context, Frontier, Operator};

/// Closed windows are evaluated together, until their partials have this many rows.
const ROWS_PER_OUTPUT_BATCH: usize = 8192;

/// A partial by the keys other than the window's, with the start of the pane or window that it is for.
struct TimedPartial {
    start: i64,
    partial: RecordBatch,
}

/// Emits the groups of each hopping window once, when it closes. It takes append-only partials.
///
/// Rows whose time is NULL are in a window of their own, which closes when the input ends.
pub struct HopAggregate {
    /// By all the keys.
    aggregation: Arc<Aggregation>,
    window_keys: WindowKeys,
    /// By the other keys.
    pane_aggregation: Arc<Aggregation>,
    window: Window,
    frontier: Option<Frontier>,
    /// The partials of the panes that are in no closed window yet, by their starts.
    open_panes: BTreeMap<i64, Vec<RecordBatch>>,
    /// The older panes of the queue, newest first. Each is merged with all the later panes of this stack.
    older: Vec<TimedPartial>,
    /// The newer panes of the queue, oldest first.
    newer: Vec<TimedPartial>,
    /// The merge of all of `newer`.
    newer_merged: Option<RecordBatch>,
    /// No window that starts before this is still to be emitted.
    next_start: i64,
}

impl HopAggregate {
    /// The keys that `edges` names hold a row's pane in the input, and the edges of its window in the result.
    ///
    /// `frontier` is that of the rows' own time. With none, windows close only when the input ends.
    pub fn new(
        aggregation: Arc<Aggregation>,
        edges: Vec<(usize, Edge)>,
        window: Window,
        frontier: Option<Frontier>,
    ) -> Result<Self> {
        let window_keys = WindowKeys(edges);
        Ok(Self {
            pane_aggregation: Arc::new(window_keys.aggregation_without(&aggregation)?),
            aggregation,
            window_keys,
            window,
            frontier,
            open_panes: BTreeMap::new(),
            older: Vec::new(),
            newer: Vec::new(),
            newer_merged: None,
            next_start: START_OF_TIME,
        })
    }

    fn add_partial(&mut self, partial: &RecordBatch) -> Result<()> {
        let panes = times(partial, self.window_keys.time_column());
        let mut order: Vec<u32> = (0..panes.len() as u32).collect();
        order.sort_by_key(|&row| panes[row as usize]);
        let sorted = take_rows(&self.window_keys.drop_from(partial, &self.pane_aggregation)?, order.clone())?;
        let mut offset = 0;
        for same_pane in order.chunk_by(|&a, &b| panes[a as usize] == panes[b as usize]) {
            let partials = self.open_panes.entry(panes[same_pane[0] as usize]).or_default();
            partials.push(sorted.slice(offset, same_pane.len()));
            offset += same_pane.len();
            self.pane_aggregation.merge_if_due(partials)?;
        }
        Ok(())
    }

    fn window_from(&self, start: i64) -> Range<i64> {
        start..start.saturating_add(self.window.size)
    }

    /// The next window that has rows.
    fn next_window(&self) -> Option<Range<i64>> {
        let queued = self.older.iter().rev().chain(&self.newer).map(|pane| pane.start);
        let mut panes = queued.filter(|&start| start >= self.next_start).chain(self.open_panes.keys().copied());
        let start = match panes.next()? {
            NULL_TIME => NULL_TIME,
            pane => self.window.around(pane).0.max(self.next_start),
        };
        Some(self.window_from(start))
    }

    /// Moves the queue on, so that it has just the panes of `window`.
    fn slide_to(&mut self, window: &Range<i64>) -> Result<()> {
        while self.older.last().is_some_and(|pane| pane.start < window.start) {
            self.older.pop();
        }
        if self.older.is_empty() {
            self.move_newer_to_older(window.start)?;
        }
        while let Some(pane) = self.open_panes.first_entry()
            && (*pane.key() < window.end || window.start == NULL_TIME)
        {
            let (start, mut partials) = pane.remove_entry();
            let partial =
                if partials.len() == 1 { partials.remove(0) } else { self.pane_aggregation.merge(&partials)? };
            self.newer_merged = Some(self.pane_aggregation.merge(self.newer_merged.iter().chain([&partial]))?);
            if start != NULL_TIME {
                self.newer.push(TimedPartial { start, partial });
            }
        }
        self.next_start = window.start.saturating_add(self.window.slide);
        Ok(())
    }

    /// Empties the newer stack into the older one, without the panes before `window_start`.
    fn move_newer_to_older(&mut self, window_start: i64) -> Result<()> {
        self.newer_merged = None;
        while let Some(pane) = self.newer.pop() {
            if pane.start >= window_start {
                let later_panes = self.older.last().map(|later| &later.partial);
                let partial = self.pane_aggregation.merge([&pane.partial].into_iter().chain(later_panes))?;
                self.older.push(TimedPartial { start: pane.start, partial });
            }
        }
        Ok(())
    }

    /// At most two partials, which together cover all the panes of the queue.
    fn queue_partials(&self) -> impl Iterator<Item = &RecordBatch> {
        self.older.last().map(|oldest| &oldest.partial).into_iter().chain(&self.newer_merged)
    }

    /// The results of some windows, from `parts` that each have the start of their window.
    fn evaluate(&self, parts: &[TimedPartial]) -> Result<RecordBatch> {
        let partial = concat_batches(&self.pane_aggregation.partial, parts.iter().map(|part| &part.partial))?;
        let windows: Vec<_> =
            parts.iter().flat_map(|part| repeat_n(self.window_from(part.start), part.partial.num_rows())).collect();
        let mut groups = GroupTable::new(&self.aggregation)?;
        groups.merge(&self.window_keys.add_to(&partial, &windows, &self.aggregation)?)?;
        groups.into_results()
    }

    fn restore_stack(&self, saved: &mut StateReader) -> Result<Vec<TimedPartial>> {
        saved.list(|saved| {
            let start = saved.number()?;
            // Saved batches share their memory, and merging makes a copy.
            let partial = self.pane_aggregation.merge([&saved.batch()?])?;
            Ok(TimedPartial { start, partial })
        })
    }
}

impl Operator for HopAggregate {
    fn process(&mut self, inputs: Vec<Changes>, context: &mut Context) -> Result<Changes> {
        for partial in Changes::all_inserted(inputs) {
            self.add_partial(&partial)?;
        }
        let frontier = context.time.frontier(self.frontier.as_ref());
        let mut changes = Changes::default();
        let mut parts = Vec::new();
        let mut row_count = 0;
        while let Some(window) = self.next_window()
            && window.end <= frontier
        {
            self.slide_to(&window)?;
            for partial in self.queue_partials() {
                row_count += partial.num_rows();
                parts.push(TimedPartial { start: window.start, partial: partial.clone() });
            }
            if row_count >= ROWS_PER_OUTPUT_BATCH {
                changes.push(ChangeKind::Insert, self.evaluate(&parts)?);
                parts.clear();
                row_count = 0;
            }
        }
        changes.push(ChangeKind::Insert, self.evaluate(&parts)?);
        Ok(changes)
    }

    fn state_size(&self) -> usize {
        // A pane that was never merged is a slice of its chunk's partial.
        let slices = self.open_panes.values().flatten().chain(self.newer.iter().map(|pane| &pane.partial));
        let merged = self.older.iter().map(|pane| &pane.partial).chain(&self.newer_merged);
        slices.map(own_bytes).sum::<usize>() + size_of_batches(merged)
    }

    fn save(&mut self, out: &mut StateWriter) -> Result<()> {
        out.number(self.next_start);
        out.count(self.open_panes.len());
        for (&start, partials) in &self.open_panes {
            out.number(start);
            out.batches(partials);
        }
        for stack in [&self.older, &self.newer] {
            out.count(stack.len());
            for pane in stack {
                out.number(pane.start);
                out.batch(&pane.partial);
            }
        }
        out.batches(&self.newer_merged);
        Ok(())
    }

    fn restore(&mut self, saved: &mut StateReader) -> Result<()> {
        self.next_start = saved.number()?;
        for _ in 0..saved.count()? {
            let start = saved.number()?;
            self.open_panes.insert(start, saved.batches()?);
        }
        self.older = self.restore_stack(saved)?;
        self.newer = self.restore_stack(saved)?;
        self.newer_merged = saved.batches()?.pop();
        Ok(())
    }

    /// Gives only the window that closes next.
    fn open_rows(&mut self, _: Vec<RecordBatch>) -> Result<Vec<RecordBatch>> {
        let Some(window) = self.next_window() else { return Ok(Vec::new()) };
        let older = self.older.iter().rfind(|pane| pane.start >= window.start);
        let newer = self.newer.iter().filter(|pane| pane.start >= window.start);
        let queued = older.into_iter().chain(newer).map(|pane| &pane.partial);
        let open = self.open_panes.range(..window.end).flat_map(|(_, partials)| partials);
        let parts: Vec<_> =
            queued.chain(open).map(|partial| TimedPartial { start: window.start, partial: partial.clone() }).collect();
        Ok(vec![self.evaluate(&parts)?])
    }
}
