//! An aggregate over hopping windows. Rows are summed up once, into panes that the windows share.
//!
//! The panes of a window are a queue kept as two stacks. The older one holds, for each pane, the
//! merge of it and all after it; the newer one is merged as it grows. So a window costs a few
//! merges, however many panes it has.

use std::collections::BTreeMap;
use std::sync::Arc;

use arrow::array::RecordBatch;

use super::groups::Groups;
use super::{Aggregation, Changes, Context, Edge, Frontier, Operator, StateReader, StateWriter, Window};
use weir_core::Result;
use weir_core::batch::{own_bytes, size_of_batches, take_rows, times};

/// A pane that has this many partials merges them.
const LOOSE_PARTIALS: usize = 16;

pub struct HopAggregate {
    /// By all the keys, of which `edges` hold a row's pane at first, and its window's edges in the end.
    whole: Arc<Aggregation>,
    edges: Vec<(usize, Edge)>,
    /// By the other keys.
    inner: Arc<Aggregation>,
    window: Window,
    /// On the rows' own time.
    bound: Option<Frontier>,
    /// The panes that no closed window has had.
    open: BTreeMap<i64, Vec<RecordBatch>>,
    /// Newest first.
    older: Vec<(i64, RecordBatch)>,
    /// Oldest first, and the merge of them all.
    newer: (Vec<(i64, RecordBatch)>, Option<RecordBatch>),
    /// No window that starts before this is still to come.
    next_start: i64,
}

impl HopAggregate {
    pub fn new(
        whole: Arc<Aggregation>,
        edges: Vec<(usize, Edge)>,
        window: Window,
        bound: Option<Frontier>,
    ) -> Result<Self> {
        let inner = Arc::new(whole.without_keys(&edges)?);
        Ok(Self {
            whole,
            edges,
            inner,
            window,
            bound,
            open: BTreeMap::new(),
            older: vec![],
            newer: (vec![], None),
            next_start: i64::MIN,
        })
    }

    fn absorb(&mut self, partial: &RecordBatch) -> Result<()> {
        let panes = times(partial, self.edges[0].0);
        let mut order: Vec<u32> = (0..panes.len() as u32).collect();
        order.sort_by_key(|&row| panes[row as usize]);
        let (sorted, mut start) = (take_rows(&self.inner.drop_edges(partial, &self.edges)?, order.clone())?, 0);
        for run in order.chunk_by(|&a, &b| panes[a as usize] == panes[b as usize]) {
            let partials = self.open.entry(panes[run[0] as usize]).or_default();
            partials.push(sorted.slice(start, run.len()));
            start += run.len();
            // Merging only once they outweigh the first keeps a pane with many keys from costing quadratic time.
            if partials.len() >= LOOSE_PARTIALS
                && partials[1..].iter().map(RecordBatch::num_rows).sum::<usize>() >= partials[0].num_rows()
            {
                *partials = vec![Groups::combine(&self.inner, partials.iter())?];
            }
        }
        Ok(())
    }

    /// The next window that has rows.
    fn next_window(&self) -> Option<(i64, i64)> {
        let queued =
            self.older.iter().rev().chain(&self.newer.0).map(|(pane, _)| *pane).find(|&pane| pane >= self.next_start);
        let pane = queued.or(self.open.first_key_value().map(|(&pane, _)| pane))?;
        let start = if pane == i64::MAX { pane } else { self.window.around(pane).0.max(self.next_start) };
        Some((start, start.saturating_add(self.window.size)))
    }

    /// Moves the queue on to the window `start..end`, and gives the partials that make it up.
    fn advance(&mut self, start: i64, end: i64) -> Result<impl Iterator<Item = &RecordBatch>> {
        while self.older.pop_if(|(pane, _)| *pane < start).is_some() {}
        if self.older.is_empty() {
            let (panes, _) = std::mem::take(&mut self.newer);
            for (pane, partial) in panes.into_iter().rev().filter(|(pane, _)| *pane >= start) {
                let merged = Groups::combine(
                    &self.inner,
                    [&partial].into_iter().chain(self.older.last().map(|(_, later)| later)),
                )?;
                self.older.push((pane, merged));
            }
        }
        while let Some(pane) = self.open.first_entry().filter(|pane| *pane.key() < end || start == i64::MAX) {
            let (pane, mut partials) = pane.remove_entry();
            let partial =
                if partials.len() == 1 { partials.remove(0) } else { Groups::combine(&self.inner, &partials)? };
            self.newer.1 = Some(Groups::combine(&self.inner, self.newer.1.iter().chain([&partial]))?);
            self.newer.0.extend((pane < i64::MAX).then_some((pane, partial)));
        }
        self.next_start = start.saturating_add(self.window.slide);
        Ok(self.older.last().map(|(_, partial)| partial).into_iter().chain(&self.newer.1))
    }

    /// The results of partials of the inner keys, each with the start of its window.
    fn results(&self, parts: &[(i64, RecordBatch)]) -> Result<RecordBatch> {
        let partial = arrow::compute::concat_batches(&self.inner.partial, parts.iter().map(|(_, part)| part))?;
        let windows = parts.iter().flat_map(|(start, part)| {
            std::iter::repeat_n((*start, start.saturating_add(self.window.size)), part.num_rows())
        });
        let mut groups = Groups::new(&self.whole)?;
        groups.merge(&self.whole.add_edges(&partial, &self.edges, &windows.collect::<Vec<_>>())?)?;
        groups.into_results()
    }
}

impl Operator for HopAggregate {
    fn step(&mut self, inputs: Vec<Changes>, context: &mut Context) -> Result<Changes> {
        Changes::all_inserted(inputs).try_for_each(|partial| self.absorb(&partial))?;
        let frontier = Frontier::frontier(self.bound.as_ref(), context.time);
        let (mut changes, mut parts, mut rows) = (Changes::default(), Vec::new(), 0);
        while let Some((start, end)) = self.next_window().filter(|&(_, end)| end <= frontier) {
            for part in self.advance(start, end)? {
                rows += part.num_rows();
                parts.push((start, part.clone()));
            }
            if rows >= 8192 {
                changes.push(true, self.results(&std::mem::take(&mut parts))?);
                rows = 0;
            }
        }
        changes.push(true, self.results(&parts)?);
        Ok(changes)
    }

    fn size(&self) -> usize {
        // A pane is a slice of its chunk's partial.
        let panes = self.open.values().flatten().chain(self.newer.0.iter().map(|(_, partial)| partial));
        panes.map(own_bytes).sum::<usize>()
            + size_of_batches(self.older.iter().map(|(_, partial)| partial).chain(&self.newer.1))
    }

    /// The window that closes next.
    fn open_rows(&mut self, _: Vec<RecordBatch>) -> Result<Vec<RecordBatch>> {
        let Some((start, end)) = self.next_window() else { return Ok(Vec::new()) };
        let older = self.older.iter().rfind(|(pane, _)| *pane >= start);
        let queued =
            older.into_iter().chain(self.newer.0.iter().filter(|(pane, _)| *pane >= start)).map(|(_, partial)| partial);
        let parts = queued
            .chain(self.open.range(..end).flat_map(|(_, partials)| partials))
            .map(|partial| (start, partial.clone()));
        Ok(vec![self.results(&parts.collect::<Vec<_>>())?])
    }

    fn state_name(&self) -> Option<&'static str> {
        Some("hop")
    }

    fn save(&mut self, out: &mut StateWriter) -> Result<()> {
        out.number(self.next_start);
        out.count(self.open.len());
        for (&pane, partials) in &self.open {
            out.number(pane);
            out.batches(partials);
        }
        for stack in [&self.older, &self.newer.0] {
            out.count(stack.len());
            for (pane, partial) in stack {
                out.number(*pane);
                out.batch(partial);
            }
        }
        out.batches(&self.newer.1);
        Ok(())
    }

    fn restore(&mut self, saved: &mut StateReader) -> Result<()> {
        self.next_start = saved.number()?;
        self.open = saved.list(|saved| Ok((saved.number()?, saved.batches()?)))?.into_iter().collect();
        let pane = |saved: &mut StateReader| Ok((saved.number()?, Groups::combine(&self.inner, [&saved.batch()?])?));
        (self.older, self.newer) = (saved.list(pane)?, (saved.list(pane)?, saved.batches()?.pop()));
        Ok(())
    }
}
