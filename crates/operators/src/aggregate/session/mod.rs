//! An aggregate over session windows: runs of a key's rows with less than a gap between each and the next.
//!
//! Here a key is the keys other than the window's, and it decides the key group in every table.
//!
//! | Table | Key | Value | Timer |
//! |---|---|---|---|
//! | Sessions | The key | A [`SortedMap`] of its open sessions | The last instant of the first, or earlier |
//! | [Overflow](super::overflow) | | | |
//! | Starts, if their frontier is used | Empty, in each key group | A [`SortedMap`] from starts to counts: `i64` | |
//!
//! A session is an item from its start to its end, as an `i64`, and its [state](super::merger), which is settled if the
//! result is updating. A start is big-endian with its sign bit flipped, and other numbers are little-endian.
//!
//! A session ends a gap after its last row. Rows whose time is NULL make a session that starts and ends at
//! [`NULL_TIME`](weir_core::batch::NULL_TIME).

mod format_1;
mod merge;

use std::ops::{Bound, Range};
use std::sync::Arc;

use arrow::array::RecordBatch;
use arrow::compute::concat_batches;
use weir_core::batch::times;
use weir_core::row_codec::RowCodec;
use weir_core::state::StateReader;
use weir_core::window::Edge;
use weir_core::{Changes, Result};

use self::merge::NewRows;
use super::Aggregation;
use super::byte_list::{ByteList, first_bytes, read_i64};
use super::grouping::{FinalRows, Grouping, tables_of};
use super::overflow::Access;
use crate::frontier::{END_OF_TIME, SessionFrontiers};
use crate::state::{Key, KeyGroup, SortedMap, StateTable, TableSpec};
use crate::{Context, Frontier, MAX_OPEN_ENTRIES, Operator};

const END_BYTES: usize = size_of::<i64>();

/// The settings of a [`SessionAggregate`].
#[derive(Clone, Debug)]
pub struct SessionSpec {
    /// The number by which a [`Frontier::Session`] refers to the operator.
    pub id: usize,
    /// The gap, in microseconds.
    pub gap: i64,
    /// Whether a session is emitted whenever it changes. If not, it is emitted once, when it closes.
    pub is_updating: bool,
    /// Whether the plan uses the frontier of the sessions' starts. If not, that frontier never moves.
    pub tracks_starts: bool,
}

/// Aggregates each key's rows by session. It takes append-only partials.
pub struct SessionAggregate {
    grouping: Grouping,
    spec: SessionSpec,
    frontier: Option<Frontier>,
}

#[inline]
fn encode_start(start: i64) -> [u8; 8] {
    (start ^ i64::MIN).to_be_bytes()
}

#[inline]
fn decode_start(bytes: &[u8]) -> i64 {
    i64::from_be_bytes(first_bytes(bytes)) ^ i64::MIN
}

/// The window of the session that is this item of a map.
#[inline]
fn window_of(start: &[u8], value: &[u8]) -> Range<i64> {
    decode_start(start)..read_i64(value)
}

/// A session closes when the frontier reaches its end, and a timer fires when the frontier passes it.
#[inline]
fn timer_for(end: i64) -> i64 {
    end.saturating_sub(1)
}

/// Whether a row at `time` falls into the session that has this `window`.
#[inline]
fn holds(window: &Range<i64>, time: i64) -> bool {
    window.contains(&time) || window.start == time
}

impl SessionAggregate {
    /// The keys that `edges` names hold a row's time in the input, and the edges of its session in the result.
    /// `frontier` is that of the rows' own time.
    pub fn new(
        aggregation: Arc<Aggregation>,
        edges: Vec<(usize, Edge)>,
        frontier: Option<Frontier>,
        spec: SessionSpec,
    ) -> Result<Self> {
        Ok(Self { grouping: Grouping::new(aggregation, edges)?, spec, frontier })
    }

    /// Adds `change` to the number of open sessions in a key `group` that have this `start`.
    #[inline]
    fn count_start(&self, starts: &mut StateTable, group: KeyGroup, start: i64, change: i64) -> Result<()> {
        if !self.spec.tracks_starts {
            return Ok(());
        }
        let mut counts = SortedMap::new(starts.entry(Key::in_group(group, &[]), &[])?, 0);
        counts.update(starts, &encode_start(start), &[0; 8], |count| {
            let new_count = read_i64(count) + change;
            count.copy_from_slice(&new_count.to_le_bytes());
            new_count > 0
        })
    }

    /// No session of these key groups that is still to be emitted starts before this.
    fn start_frontier(&self, starts: &mut StateTable, frontier: i64) -> Result<i64> {
        if frontier == END_OF_TIME {
            return Ok(END_OF_TIME);
        }
        if !self.spec.tracks_starts {
            return Ok(i64::MIN);
        }
        let keys: Vec<Key> = starts.key_groups().map(|group| Key::in_group(group, &[])).collect();
        let mut least = frontier;
        for entry in starts.find_all(&keys)?.into_iter().flatten() {
            if let Some((start, _)) = SortedMap::new(entry, 0).first(starts)? {
                least = least.min(decode_start(start));
            }
        }
        Ok(least)
    }

    /// Adds the rows of `partial` to their sessions. If the result is updating, gives the changes to it.
    fn add_partial(&self, partial: &RecordBatch, state: &mut [StateTable]) -> Result<Changes> {
        let keys = self.grouping.key_codec.encode(partial)?;
        let rows = NewRows {
            keys: Key::of_each(&keys),
            times: &times(partial, self.grouping.time_column()),
            states: self.grouping.states_of(partial)?,
        };
        let left_over = if self.grouping.merger.is_fixed_width() && !self.spec.is_updating {
            self.add_in_order(&rows, state)?
        } else {
            (0..partial.num_rows() as u32).collect()
        };
        self.merge_rows(&rows, &left_over, state)
    }

    /// Adds, one by one and in place, the `rows` that are in the last session of their key or after it, as most are.
    /// Gives the indices of the others.
    fn add_in_order(&self, rows: &NewRows, state: &mut [StateTable]) -> Result<Vec<u32>> {
        let [sessions, _, starts] = tables_of(state)?;
        let merger = &self.grouping.merger;
        let mut left_over = Vec::new();
        let mut value = [&[0; END_BYTES], merger.initial()].concat();
        sessions.for_each_entry(&rows.keys, &[], |sessions, row, entry| {
            let time = rows.times[row];
            let end = time.saturating_add(self.spec.gap);
            let mut map = SortedMap::new(entry, 0);
            let mut starts_session = true;
            map.scan_back_mut(sessions, Bound::Unbounded, |start, value| {
                let last = window_of(start, value);
                if holds(&last, time) {
                    value[..END_BYTES].copy_from_slice(&last.end.max(end).to_le_bytes());
                    merger.merge_head(&mut value[END_BYTES..], rows.states.get(row));
                    starts_session = false;
                } else if time < last.start {
                    left_over.push(row as u32);
                    starts_session = false;
                }
                false
            })?;
            if starts_session {
                value[..END_BYTES].copy_from_slice(&end.to_le_bytes());
                value[END_BYTES..].copy_from_slice(merger.initial());
                merger.merge_head(&mut value[END_BYTES..], rows.states.get(row));
                map.insert(sessions, &encode_start(time), &value)?;
                sessions.set_timer(map.entry(), timer_for(end));
                self.count_start(starts, entry.group(), time, 1)?;
            }
            Ok(())
        })?;
        Ok(left_over)
    }

    /// Takes out the sessions that have ended. If the result is not updating, gives their rows.
    fn close_sessions(&self, state: &mut [StateTable]) -> Result<Vec<RecordBatch>> {
        let [sessions, overflow, starts] = tables_of(state)?;
        let frontier = sessions.frontier();
        if frontier == END_OF_TIME && self.spec.is_updating {
            return Ok(Vec::new());
        }
        let mut rows = FinalRows::new(&self.grouping);
        let mut closed = Sessions::default();
        for due in sessions.due()? {
            let group = due.entry.group();
            let mut map = SortedMap::new(due.entry, 0);
            let mut next_end = None;
            closed.clear();
            map.drain_while(sessions, |start, value| {
                let end = read_i64(value);
                if end <= frontier {
                    closed.push(start, value);
                } else {
                    next_end = Some(end);
                }
                next_end.is_none()
            })?;
            for (window, state) in closed.windows.iter().zip(closed.states.iter()) {
                self.count_start(starts, group, window.start, -1)?;
                if !self.spec.is_updating {
                    self.grouping.merger.load(&mut rows.states, state, overflow, group, Access::Take)?;
                    rows.add(sessions.key(map.entry()), window.clone(), 0)?;
                }
            }
            match next_end {
                Some(end) => sessions.set_timer(map.entry(), timer_for(end)),
                None => map.delete(sessions)?,
            }
        }
        rows.finish()
    }
}

/// Copies of some sessions.
#[derive(Default)]
struct Sessions {
    windows: Vec<Range<i64>>,
    states: ByteList,
}

impl Sessions {
    /// Adds the session that is this item of a map.
    #[inline]
    fn push(&mut self, start: &[u8], value: &[u8]) {
        self.windows.push(window_of(start, value));
        self.states.push(&value[END_BYTES..]);
    }

    fn clear(&mut self) {
        self.windows.clear();
        self.states.clear();
    }
}

impl Operator for SessionAggregate {
    fn tables(&self) -> Vec<TableSpec> {
        let sessions = TableSpec { frontier: self.frontier.clone(), ..TableSpec::default() };
        vec![sessions, TableSpec::default(), TableSpec::default()]
    }

    fn partition_key(&self, _: usize) -> Option<&RowCodec> {
        Some(&self.grouping.key_codec)
    }

    fn process(&self, inputs: Vec<Changes>, state: &mut [StateTable], context: &mut Context) -> Result<Changes> {
        let mut partials: Vec<RecordBatch> = Changes::all_inserted(inputs).collect();
        // A call must not retract a row that it has emitted itself.
        if self.spec.is_updating && partials.len() > 1 {
            partials = vec![concat_batches(&self.grouping.aggregation.partial, &partials)?];
        }
        let mut changes = Changes::default();
        for partial in &partials {
            changes = self.add_partial(partial, state)?;
        }
        changes.inserted.extend(self.close_sessions(state)?);

        let [sessions, _, starts] = tables_of(state)?;
        let end = sessions.frontier();
        context.sessions = Some((self.spec.id, SessionFrontiers { start: self.start_frontier(starts, end)?, end }));
        Ok(changes)
    }

    fn order_column(&self) -> Option<usize> {
        let end = self.grouping.edges.iter().find(|(_, edge)| *edge == Edge::End);
        end.filter(|_| !self.spec.is_updating).map(|&(column, _)| column)
    }

    fn migrate(&self, saved: &mut StateReader, state: &mut [StateTable], _: &mut Context) -> Result<()> {
        self.read_format_1(saved, state)
    }

    fn open_rows(&self, _: Vec<RecordBatch>, state: &mut [StateTable]) -> Result<Vec<RecordBatch>> {
        let [sessions, overflow, _] = tables_of(state)?;
        let mut rows = FinalRows::new(&self.grouping);
        let mut open = Sessions::default();
        let mut room = MAX_OPEN_ENTRIES;
        for entry in sessions.sample(MAX_OPEN_ENTRIES)? {
            open.clear();
            SortedMap::new(entry, 0).scan(sessions, Bound::Unbounded, |start, value| {
                open.push(start, value);
                open.windows.len() < room
            })?;
            for (window, state) in open.windows.iter().zip(open.states.iter()) {
                self.grouping.merger.load(&mut rows.states, state, overflow, entry.group(), Access::Keep)?;
                rows.add(sessions.key(entry), window.clone(), 0)?;
            }
            room -= open.windows.len();
            if room == 0 {
                break;
            }
        }
        rows.finish()
    }
}
