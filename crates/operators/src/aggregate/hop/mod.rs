//! An aggregate over hopping windows. Rows are aggregated once, into *panes*: stretches of time that the windows share.
//!
//! A pane is *open* until its first window closes. It then joins the [queue] of its key. Here a key is the keys other
//! than the window's, and it decides the key group in every table.
//!
//! | Table | Key | Value | Timer |
//! |---|---|---|---|
//! | Open panes | The key, and the pane's start: `i64` | Rank: `u32`, and the [state](super::merger) | Its first window |
//! | Queues | The key | The queue | Its next window |
//! | [Overflow](super::overflow) | | | |
//!
//! The timer of a window is its last instant. Numbers are little-endian.

mod format_1;
mod queue;

use std::ops::Range;
use std::sync::Arc;

use arrow::array::RecordBatch;
use weir_core::batch::{NULL_TIME, times};
use weir_core::row_codec::{EncodedRows, RowCodec};
use weir_core::state::StateReader;
use weir_core::window::{Edge, Window};
use weir_core::{Changes, Result};

use self::queue::{Pane, Queue, Storage};
use super::Aggregation;
use super::byte_list::{ByteList, read_i64, read_u32};
use super::grouping::{FinalRows, Grouping, NO_RANK, rank_if_new, tables_of};
use super::overflow::Access;
use crate::state::{DistinctKeys, EntryId, Key, StateTable, TableSpec};
use crate::{Context, Frontier, MAX_OPEN_ENTRIES, Operator};

/// Emits the groups of each hopping window once, when it closes. It takes append-only partials, of which none is in a
/// window that has closed.
///
/// Rows whose time is NULL are in a window of their own, which closes when the input ends.
pub struct HopAggregate {
    grouping: Grouping,
    window: Window,
    frontier: Option<Frontier>,
}

/// The key and the start of the open pane in `entry`.
fn key_and_start<'a>(panes: &'a StateTable, entry: EntryId) -> (&'a [u8], i64) {
    let bytes = panes.key(entry);
    let (key, start) = bytes.split_at(bytes.len() - size_of::<i64>());
    (key, read_i64(start))
}

/// A copy of the keys of some `queued` entries, and then of those of some `open` panes.
fn keys_of(queues: &StateTable, queued: &[EntryId], panes: &StateTable, open: &[EntryId]) -> ByteList {
    let mut keys = ByteList::default();
    for &entry in queued {
        keys.push(queues.key(entry));
    }
    for &entry in open {
        keys.push(key_and_start(panes, entry).0);
    }
    keys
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
        Ok(Self { grouping: Grouping::new(aggregation, edges)?, window, frontier })
    }

    fn window_from(&self, start: i64) -> Range<i64> {
        start..start.saturating_add(self.window.size)
    }

    /// The first window that has the pane which starts at `pane_start`.
    fn first_window(&self, pane_start: i64) -> Range<i64> {
        self.window_from(if pane_start == NULL_TIME { NULL_TIME } else { self.window.around(pane_start).0 })
    }

    /// Adds `states` to the open panes that have these `keys` and `starts`. The first has this `sequence` number.
    fn add_states(
        &self,
        keys: &EncodedRows,
        starts: &[i64],
        states: &ByteList,
        sequence: u64,
        state: &mut [StateTable],
    ) -> Result<()> {
        let [panes, _, overflow] = tables_of(state)?;
        let mut pane_keys = ByteList::with_capacity(starts.len(), keys.bytes().len() + size_of_val(starts));
        for (key, start) in keys.iter().zip(starts) {
            pane_keys.push(key);
            pane_keys.extend_last(&start.to_le_bytes());
        }
        let in_group = |(key, pane_key)| Key::in_group(Key::new(key).group(), pane_key);
        let pane_keys: Vec<Key> = keys.iter().zip(pane_keys.iter()).map(in_group).collect();
        self.grouping.merger.merge_into_entries(&pane_keys, states, &NO_RANK, panes, overflow, |panes, row, entry| {
            if rank_if_new(panes, entry, sequence + row as u64) {
                panes.set_timer(entry, self.first_window(starts[row]).end - 1);
            }
        })
    }

    /// Takes out the results of the windows that have closed.
    fn close_windows(&self, state: &mut [StateTable]) -> Result<Vec<RecordBatch>> {
        let [panes, queues, overflow] = tables_of(state)?;
        let queued: Vec<EntryId> = queues.due()?.into_iter().map(|due| due.entry).collect();
        let mut due: Vec<(i64, EntryId)> =
            panes.due()?.into_iter().map(|due| (key_and_start(panes, due.entry).1, due.entry)).collect();
        if queued.is_empty() && due.is_empty() {
            return Ok(Vec::new());
        }
        due.sort_by_key(|&(start, _)| start);
        let due_entries: Vec<EntryId> = due.iter().map(|&(_, entry)| entry).collect();
        let all_keys = keys_of(queues, &queued, panes, &due_entries);
        let distinct = DistinctKeys::new(all_keys.iter().map(Key::new));
        let by_key = distinct.rows_by_key();

        let merger = &self.grouping.merger;
        let mut rows = FinalRows::new(&self.grouping);
        let mut queue = Queue::new(merger);
        let mut closed = ClosedPanes::default();
        let mut value = Vec::new();
        queues.for_each_entry(&distinct.keys, &[], |queues, index, mut entry| {
            let key = distinct.keys[index];
            closed.panes.clear();
            closed.states.clear();
            for position in by_key.of(index).iter().filter_map(|&row| (row as usize).checked_sub(queued.len())) {
                let (start, pane) = due[position];
                let (rank, state) = panes.value(pane).split_at(NO_RANK.len());
                closed.panes.push(Pane { start, rank: read_u32(rank) });
                merger.load(&mut closed.states, state, overflow, key.group(), Access::Take)?;
                merger.withdraw_credit(&mut closed.states);
                panes.remove(pane)?;
            }
            queue.read(queues.value(entry));
            let mut storage = Storage { overflow, group: key.group() };
            self.slide(key.bytes(), &mut queue, &closed, queues.frontier(), &mut storage, &mut rows)?;
            if queue.oldest().is_none() {
                return queues.remove(entry);
            }
            queue.write(&mut value);
            queues.set_value(&mut entry, &value)?;
            queues.set_timer(entry, self.window_from(queue.next_start).end - 1);
            Ok(())
        })?;
        rows.finish()
    }

    /// Moves the `queue` of one `key` through its windows that end by `frontier`, and adds those to `rows`. Each of its
    /// `closed` panes joins it on the way.
    fn slide(
        &self,
        key: &[u8],
        queue: &mut Queue,
        closed: &ClosedPanes,
        frontier: i64,
        storage: &mut Storage,
        rows: &mut FinalRows,
    ) -> Result<()> {
        let mut closed = closed.panes.iter().copied().zip(closed.states.iter()).peekable();
        loop {
            let (window, rank) = match (queue.oldest(), closed.peek()) {
                (Some(oldest), _) => (self.window_from(queue.next_start), oldest.rank),
                (None, Some((pane, _))) => (self.first_window(pane.start), pane.rank),
                (None, None) => return Ok(()),
            };
            if window.end > frontier {
                return Ok(());
            }
            if window.start == NULL_TIME
                && let Some((_, state)) = closed.next()
            {
                rows.states.push(state);
                return rows.add(key, window, rank);
            }
            while let Some((pane, state)) = closed.next_if(|(pane, _)| pane.start < window.end) {
                queue.push(pane, state, storage)?;
            }
            queue.merge_all(&mut rows.states);
            queue.move_on(window.start.saturating_add(self.window.slide), storage)?;
            rows.add(key, window, rank)?;
        }
    }
}

/// The panes of one key whose first windows have closed, in order.
#[derive(Default)]
struct ClosedPanes {
    panes: Vec<Pane>,
    states: ByteList,
}

impl Operator for HopAggregate {
    fn tables(&self) -> Vec<TableSpec> {
        let with_timers = TableSpec { frontier: self.frontier.clone(), ..TableSpec::default() };
        vec![with_timers.clone(), with_timers, TableSpec::default()]
    }

    fn partition_key(&self, _: usize) -> Option<&RowCodec> {
        Some(&self.grouping.key_codec)
    }

    fn process(&self, inputs: Vec<Changes>, state: &mut [StateTable], context: &mut Context) -> Result<Changes> {
        let mut sequence = context.first_sequence;
        for partial in Changes::all_inserted(inputs) {
            let keys = self.grouping.key_codec.encode(&partial)?;
            let starts = times(&partial, self.grouping.time_column());
            self.add_states(&keys, &starts, &self.grouping.states_of(&partial)?, sequence, state)?;
            sequence += partial.num_rows() as u64;
        }
        Ok(Changes::inserts(self.close_windows(state)?))
    }

    fn order_column(&self) -> Option<usize> {
        Some(self.grouping.time_column())
    }

    fn migrate(&self, saved: &mut StateReader, state: &mut [StateTable], context: &mut Context) -> Result<()> {
        self.read_format_1(saved, state, &mut context.first_sequence)
    }

    /// Gives only the window that closes next.
    fn open_rows(&self, _: Vec<RecordBatch>, state: &mut [StateTable]) -> Result<Vec<RecordBatch>> {
        let [panes, queues, overflow] = tables_of(state)?;
        let mut queued = queues.sample(MAX_OPEN_ENTRIES / 2)?;
        let mut open = panes.sample(MAX_OPEN_ENTRIES / 2)?;
        let start_of_queue = |entry: &EntryId| read_i64(queues.value(*entry));
        let start_of_pane = |entry: &EntryId| self.first_window(key_and_start(panes, *entry).1).start;
        let Some(start) = queued.iter().map(start_of_queue).chain(open.iter().map(start_of_pane)).min() else {
            return Ok(Vec::new());
        };
        queued.retain(|entry| start_of_queue(entry) == start);
        open.retain(|entry| start_of_pane(entry) == start);
        open.sort_by_key(|&entry| key_and_start(panes, entry).1);
        let all_keys = keys_of(queues, &queued, panes, &open);
        let distinct = DistinctKeys::new(all_keys.iter().map(Key::new));
        let by_key = distinct.rows_by_key();

        let merger = &self.grouping.merger;
        let mut rows = FinalRows::new(&self.grouping);
        let mut queue = Queue::new(merger);
        let mut part = ByteList::default();
        for (index, key) in distinct.keys.iter().enumerate() {
            let mut rank = u32::MAX;
            rows.states.push(merger.initial());
            for &row in by_key.of(index) {
                part.clear();
                if let Some(&entry) = queued.get(row as usize) {
                    queue.read(queues.value(entry));
                    queue.merge_all(&mut part);
                    rank = queue.oldest().map_or(rank, |pane| pane.rank);
                } else {
                    let value = panes.value(open[row as usize - queued.len()]);
                    merger.load(&mut part, &value[NO_RANK.len()..], overflow, key.group(), Access::Keep)?;
                    rank = rank.min(read_u32(value));
                }
                merger.merge_into_last(&mut rows.states, part.last());
            }
            rows.add(key.bytes(), self.window_from(start), rank)?;
        }
        rows.finish()
    }
}
