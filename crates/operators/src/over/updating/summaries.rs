//! Keeps a wide frame from being read whole for each row that is added at its end.
//!
//! A call is **wide** if it is a fold over a frame that may start many rows back. The context that only wide calls need
//! is **far**. A **summary** stands for a run of far rows, as long as no frame starts or ends among them. It is made
//! when the rows are read, and is dropped when one of them changes. A run has about the root of the frame's rows.
//!
//! A partition's summaries are a [`SortedMap`] in a table of their own, under the partition's key:
//!
//! ```text
//! key:   the key of the run's last row
//! value: how many rows it has: varint | the length of its first row's key: varint | that key | a state for each wide call
//! ```

use std::ops::{Bound, Range};

use weir_core::Result;

use super::frame::Edge;
use super::stretches::{Items, Stretches, stored_item};
use super::{Evaluation, UpdatingOver};
use crate::state::{Key, SortedMap, StateTable};
use crate::value_reader::{ValueReader, write_varint};

/// The fewest rows that are worth a summary.
const MIN_RUN_ROWS: usize = 64;

/// A frame or a partition of fewer rows is read whole.
pub(super) const MIN_SUMMARIZED_ROWS: usize = 2 * MIN_RUN_ROWS;

/// The far context with which a stretch starts. Of a summarized run, it has only the last row.
#[derive(Default)]
pub(super) struct FarContext {
    /// How far each of its rows is from the first evaluated one. These are negative, and ascend.
    pub offsets: Vec<i64>,
    /// Those of its rows that stand for a run, each with the run's states.
    pub summaries: Vec<(usize, Vec<u8>)>,
    /// The runs of its rows that are to be summarized.
    pub new_runs: Vec<Range<usize>>,
}

struct Summary {
    first_key: Vec<u8>,
    last_key: Vec<u8>,
    row_count: i64,
    states: Vec<u8>,
}

/// The summaries of one partition.
pub(super) struct Summaries(SortedMap);

impl Summaries {
    pub fn find(partition: Key, table: &mut StateTable) -> Result<Option<Self>> {
        Ok(table.find(partition)?.map(|entry| Self(SortedMap::new(entry, 0))))
    }

    pub fn find_or_make(partition: Key, table: &mut StateTable) -> Result<Self> {
        Ok(Self(SortedMap::new(table.entry(partition, &[])?, 0)))
    }

    pub fn delete(self, table: &mut StateTable) -> Result<()> {
        self.0.delete(table)
    }

    /// The first summary that ends at `key` or after it, or with `is_before`, the last that ends before it.
    fn nearest(&self, key: &[u8], is_before: bool, table: &mut StateTable) -> Result<Option<Summary>> {
        let mut found = None;
        let read = |last_key: &[u8], value: &[u8]| {
            found = Some(Summary::read(last_key, value));
            false
        };
        if is_before {
            self.0.scan_back(table, Bound::Excluded(key), read)?;
        } else {
            self.0.scan(table, Bound::Included(key), read)?;
        }
        found.transpose()
    }

    /// Drops those that some `changes`, which are in order, may fall in.
    pub fn invalidate(&mut self, changes: &Items, table: &mut StateTable) -> Result<()> {
        for change in changes.iter() {
            let Some(summary) = self.nearest(change.key, false, table)? else { break };
            if summary.first_key.as_slice() <= change.key || summary.first_key.starts_with(change.sort_key) {
                self.0.remove(table, &summary.last_key)?;
            }
        }
        Ok(())
    }

    /// Adds one for a `run` of `rows`, in place of any that it overlaps.
    pub fn insert(&mut self, run: Range<usize>, rows: &Items, states: &[u8], table: &mut StateTable) -> Result<()> {
        let first_key = rows.get(run.start).key;
        let last_key = rows.get(run.end - 1).key;
        while let Some(other) = self.nearest(first_key, false, table)?
            && other.first_key.as_slice() <= last_key
        {
            self.0.remove(table, &other.last_key)?;
        }
        let mut value = Vec::new();
        write_varint(run.len() as u64, &mut value);
        write_varint(first_key.len() as u64, &mut value);
        value.extend_from_slice(first_key);
        value.extend_from_slice(states);
        self.0.insert(table, last_key, &value).map(drop)
    }
}

impl Summary {
    fn read(last_key: &[u8], value: &[u8]) -> Result<Self> {
        let mut reader = ValueReader::new(value);
        let row_count = reader.varint()? as i64;
        let key_length = reader.varint()? as usize;
        let (first_key, states) = reader.rest().split_at_checked(key_length).ok_or_else(ValueReader::damaged)?;
        Ok(Self { first_key: first_key.to_vec(), last_key: last_key.to_vec(), row_count, states: states.to_vec() })
    }
}

/// The evaluated rows of a stretch.
struct Span {
    first_sort_key: Vec<u8>,
    last_sort_key: Vec<u8>,
    row_count: i64,
}

impl UpdatingOver {
    /// Puts the far context before the stretch with this `index`, which is the first of the last partition in `out`.
    /// That is also before the key of its `first_change`, which may delete a row.
    pub(super) fn load_far_context(
        &self,
        index: usize,
        first_change: &[u8],
        (map, table): (&SortedMap, &mut StateTable),
        (summaries, summary_table): (Option<&Summaries>, &mut StateTable),
        out: &mut Stretches,
    ) -> Result<()> {
        let Range { start: first, end } = out.all[index].evaluated;
        if first == end {
            return Ok(());
        }
        let span = Span {
            first_sort_key: out.sort_key(first).to_vec(),
            last_sort_key: out.sort_key(end - 1).to_vec(),
            row_count: (end - first) as i64,
        };
        let start = out.all[index].rows.start;
        let mut far = FarContext::default();
        // That of the earliest row so far.
        let mut offset = start as i64 - first as i64;
        let mut resumed_key = Some(out.rows.get(start).key.min(first_change).to_vec());
        while let Some(key) = resumed_key.take() {
            let mut summary = summaries.map_or(Ok(None), |it| it.nearest(&key, true, summary_table))?;
            map.scan_back(table, Bound::Excluded(&key), |key, value| {
                let item = stored_item(&self.order, key, value);
                if !self.reaches.looks_back(&span.first_sort_key, item.sort_key, offset.unsigned_abs()) {
                    return false;
                }
                offset -= 1;
                far.offsets.push(offset);
                out.rows.push(item);
                let Some(summary) = summary.take_if(|summary| summary.last_key == key) else { return true };
                if self.has_edge_in(&summary, offset, &span) {
                    resumed_key = Some(summary.last_key);
                } else {
                    offset -= summary.row_count - 1;
                    far.summaries.push((far.offsets.len() - 1, summary.states));
                    resumed_key = Some(summary.first_key);
                }
                false
            })?;
        }
        far.reverse();
        far.choose_runs(offset.unsigned_abs() as usize);
        out.prepend(index, far);
        Ok(())
    }

    /// Whether a frame of `span` may start or end among the rows of a `summary`, the last of which is at `offset`.
    fn has_edge_in(&self, summary: &Summary, offset: i64, span: &Span) -> bool {
        let [first, last] =
            [&summary.first_key, &summary.last_key].map(|key| stored_item(&self.order, key, &[]).sort_key);
        let wide_calls = self.calls.iter().filter(|call| call.evaluation == Evaluation::WideFold);
        wide_calls.flat_map(|call| [call.frame.start, call.frame.end]).any(|edge| match edge {
            Edge::Rows(edge) => edge <= offset && offset - summary.row_count < edge.saturating_add(span.row_count),
            Edge::Range(edge) => edge.sweeps([&span.first_sort_key, &span.last_sort_key], [first, last]),
            // Peers are never far.
            Edge::Peers | Edge::Unbounded => false,
        })
    }
}

impl FarContext {
    /// Puts rows that were added from the last to the first in order.
    fn reverse(&mut self) {
        self.offsets.reverse();
        self.summaries.reverse();
        for (row, _) in &mut self.summaries {
            *row = self.offsets.len() - 1 - *row;
        }
    }

    /// Divides the rows between its summaries into runs, given how many rows the context stands for.
    fn choose_runs(&mut self, context_rows: usize) {
        let run_rows = context_rows.isqrt().max(MIN_RUN_ROWS);
        let mut start = 0;
        for end in self.summaries.iter().map(|&(row, _)| row).chain([self.offsets.len()]) {
            let run_count = (end - start) / run_rows;
            let cut = |run: usize| start + (end - start) * run / run_count;
            self.new_runs.extend((0..run_count).map(|run| cut(run)..cut(run + 1)));
            start = end + 1;
        }
    }
}
