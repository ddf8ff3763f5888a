//! An aggregate over session windows: runs of a key's rows with less than a gap between each and the next.

use std::ops::Range;
use std::sync::Arc;

use arrow::array::RecordBatch;
use arrow::compute::concat_batches;
use hashbrown::HashMap;
use weir_core::batch::{take_rows, times};
use weir_core::multiset::SortedMultiset;
use weir_core::row_codec::{EncodedRows, RowBytes, RowCodec};
use weir_core::state::{StateReader, StateWriter};
use weir_core::window::Edge;
use weir_core::{ChangeKind, Changes, Result};

use super::aggregation::{Aggregation, Emit};
use super::window_keys::WindowKeys;
use crate::frontier::SessionFrontiers;
use crate::state::{ENTRY_OVERHEAD_BYTES, KeyedState};
use crate::{Context, Frontier, Operator};

struct SessionWindow {
    start: i64,
    /// The time of its last row, plus the gap.
    end: i64,
    /// Its row of a partial, with its edges among the keys.
    partial: RowBytes,
    /// The result row that was last emitted for it. It is empty unless the result is updating.
    result: RowBytes,
}

/// The sessions that the rows of a micro-batch make. Each takes in the open sessions that it overlaps.
#[derive(Default)]
struct NewSessions {
    /// The start and the end of each.
    windows: Vec<Range<i64>>,
    /// For each, one of its new rows, which has its keys.
    first_rows: Vec<u32>,
    /// For each new row, the index of its session.
    session_of_row: Vec<usize>,
    /// The open sessions that were taken in.
    replaced: Vec<SessionWindow>,
    /// For each of `replaced`, the index of the session that took it in.
    session_of_replaced: Vec<usize>,
}

/// Aggregates each key's rows by session. It takes append-only partials.
pub struct SessionAggregate {
    id: usize,
    aggregation: Arc<Aggregation>,
    window_keys: WindowKeys,
    gap: i64,
    frontier: Option<Frontier>,
    is_updating: bool,
    /// For the keys other than the window's.
    key_codec: RowCodec,
    partial_codec: RowCodec,
    result_codec: RowCodec,
    /// The open sessions of each key, in order.
    sessions: KeyedState<Vec<SessionWindow>>,
    /// The starts of all open sessions.
    starts: SortedMultiset<i64>,
}

impl SessionAggregate {
    /// A [`Frontier::Session`] refers to the operator by its `id`. The keys that `edges` names hold a row's time in the
    /// input, and the edges of its session in the result. `frontier` is that of the rows' own time.
    ///
    /// If the result `is_updating`, a session is emitted whenever it changes. If not, it is emitted once, when it
    /// closes.
    pub fn new(
        id: usize,
        aggregation: Arc<Aggregation>,
        edges: Vec<(usize, Edge)>,
        gap: i64,
        frontier: Option<Frontier>,
        is_updating: bool,
    ) -> Result<Self> {
        let window_keys = WindowKeys(edges);
        let key_codec = RowCodec::for_keys(&aggregation.partial, window_keys.other_columns(aggregation.key_count()))?;
        Ok(Self {
            id,
            key_codec,
            partial_codec: RowCodec::new(&aggregation.partial)?,
            result_codec: RowCodec::new(&aggregation.output)?,
            aggregation,
            window_keys,
            gap,
            frontier,
            is_updating,
            sessions: KeyedState::default(),
            starts: SortedMultiset::default(),
        })
    }

    /// Works out the session of each new row, and takes the open sessions that those overlap out of the state.
    fn assign_sessions(&mut self, keys: &EncodedRows, times: &[i64]) -> NewSessions {
        let mut rows_by_key: HashMap<&[u8], Vec<u32>> = HashMap::new();
        for (row, key) in keys.iter().enumerate() {
            rows_by_key.entry(key).or_default().push(row as u32);
        }
        let mut new = NewSessions { session_of_row: vec![0; times.len()], ..NewSessions::default() };
        for (key, mut rows) in rows_by_key {
            rows.sort_by_key(|&row| times[row as usize]);
            self.assign_sessions_of_key(key, &rows, times, &mut new);
        }
        new
    }

    /// `rows` are those of one `key`, in the order of their `times`.
    ///
    /// Rows whose time is NULL make a session that starts where it ends, so equal starts count as an overlap too.
    fn assign_sessions_of_key(&mut self, key: &[u8], rows: &[u32], times: &[i64], new: &mut NewSessions) {
        let first_of_key = new.windows.len();
        let mut open_sessions = self.sessions.get_mut(key);
        for &row in rows {
            let time = times[row as usize];
            let extends_last =
                new.windows[first_of_key..].last().is_some_and(|last| time < last.end || time == last.start);
            if !extends_last {
                new.windows.push(time..time);
                new.first_rows.push(row);
            }
            let index = new.windows.len() - 1;
            let window = &mut new.windows[index];
            window.end = window.end.max(time.saturating_add(self.gap));
            new.session_of_row[row as usize] = index;

            let Some(open) = &mut open_sessions else { continue };
            let first = open.partition_point(|old| old.end <= window.start && old.start != window.start);
            let overlapped = open[first..].iter().take_while(|old| old.start < window.end || old.start == window.start);
            let end = first + overlapped.count();
            for old in open.drain(first..end) {
                window.start = window.start.min(old.start);
                window.end = window.end.max(old.end);
                new.replaced.push(old);
                new.session_of_replaced.push(index);
            }
        }
    }

    /// A partial with a row for each of the `new` sessions, from the new rows in `partial` and the replaced sessions.
    fn merge_sessions(&self, partial: &RecordBatch, new: &NewSessions) -> Result<RecordBatch> {
        let replaced = self.partial_codec.decode(new.replaced.iter().map(|old| old.partial.as_ref()))?;
        let all_rows = concat_batches(&self.aggregation.partial, [&replaced, partial])?;
        let group_ids = [new.session_of_replaced.as_slice(), new.session_of_row.as_slice()].concat();
        let groups = take_rows(partial, new.first_rows.clone())?;
        let merged = self.aggregation.merge_into_groups(&groups, &all_rows, &group_ids, Emit::Partial)?;
        self.window_keys.set_in(&merged, &new.windows, &self.aggregation)
    }

    /// Adds the rows of `partial` to their sessions. If the result is updating, gives the changes to it.
    fn add_partial(&mut self, partial: &RecordBatch) -> Result<Changes> {
        let keys = self.key_codec.encode(partial)?;
        let new = self.assign_sessions(&keys, &times(partial, self.window_keys.time_column()));
        let merged = self.merge_sessions(partial, &new)?;

        let mut changes = Changes::default();
        let mut result_rows = None;
        if self.is_updating {
            let results = self.aggregation.evaluate(&merged)?;
            result_rows = Some(self.result_codec.encode(&results)?);
            changes.deleted.push(self.result_codec.decode(new.replaced.iter().map(|old| old.result.as_ref()))?);
            changes.inserted.push(results);
        }
        for old in &new.replaced {
            self.starts.remove(&old.start);
        }
        let partial_rows = self.partial_codec.encode(&merged)?;
        for (index, (window, &row)) in new.windows.iter().zip(&new.first_rows).enumerate() {
            let session = SessionWindow {
                start: window.start,
                end: window.end,
                partial: partial_rows.row(index).into(),
                result: result_rows.as_ref().map(|rows| rows.row(index).into()).unwrap_or_default(),
            };
            // A session closes when the frontier reaches its end, and a timer fires when the frontier passes it.
            let open = self.sessions.entry(keys.row(row as usize), window.end.saturating_sub(1));
            open.insert(open.partition_point(|other| other.start < window.start), session);
            self.starts.insert(window.start);
        }
        Ok(changes)
    }

    /// Takes out the sessions that end at or before `frontier`.
    fn close_sessions(&mut self, frontier: i64) -> Vec<SessionWindow> {
        let mut closed = Vec::new();
        self.sessions.fire_timers(frontier, |open| {
            let closed_count = open.partition_point(|session| session.end <= frontier);
            closed.extend(open.drain(..closed_count));
            open.first().map(|session| session.end - 1)
        });
        for session in &closed {
            self.starts.remove(&session.start);
        }
        closed
    }

    fn evaluate<'a>(&self, sessions: impl Iterator<Item = &'a SessionWindow>) -> Result<RecordBatch> {
        let partial = self.partial_codec.decode(sessions.map(|session| session.partial.as_ref()))?;
        self.aggregation.evaluate(&partial)
    }

    fn open_sessions(&self) -> impl Iterator<Item = &SessionWindow> {
        self.sessions.values().flatten()
    }
}

impl Operator for SessionAggregate {
    fn process(&mut self, inputs: Vec<Changes>, context: &mut Context) -> Result<Changes> {
        let partials: Vec<_> = Changes::all_inserted(inputs).collect();
        let mut changes = Changes::default();
        if !partials.is_empty() {
            changes = self.add_partial(&concat_batches(&self.aggregation.partial, &partials)?)?;
        }
        let frontier = context.time.frontier(self.frontier.as_ref());
        let mut closed = self.close_sessions(frontier);
        let start = self.starts.first().map_or(frontier, |&start| start.min(frontier));
        context.time.sessions.insert(self.id, SessionFrontiers { start, end: frontier });
        if !self.is_updating {
            closed.sort_by_key(|session| session.end);
            changes.push(ChangeKind::Insert, self.evaluate(closed.iter())?);
        }
        Ok(changes)
    }

    fn state_size(&self) -> usize {
        self.sessions.size(|open| {
            open.iter().map(|session| session.partial.len() + session.result.len() + 3 * ENTRY_OVERHEAD_BYTES).sum()
        })
    }

    fn save(&mut self, out: &mut StateWriter) -> Result<()> {
        self.sessions.save(&self.key_codec, out, |open, out| {
            out.count(open.len());
            for session in open {
                out.number(session.start);
                out.number(session.end);
            }
        })?;
        out.rows(&self.partial_codec, self.open_sessions().map(|session| session.partial.as_ref()))?;
        if self.is_updating {
            out.rows(&self.result_codec, self.open_sessions().map(|session| session.result.as_ref()))
        } else {
            out.rows(&self.result_codec, [])
        }
    }

    fn restore(&mut self, saved: &mut StateReader) -> Result<()> {
        let keys = saved.rows(&self.key_codec)?;
        let mut partials = saved.rows(&self.partial_codec)?;
        let mut results = saved.rows(&self.result_codec)?;
        let mut read_session = |saved: &mut StateReader| {
            let start = saved.number()?;
            let end = saved.number()?;
            self.starts.insert(start);
            let result = if self.is_updating { results.next_row()?.into() } else { RowBytes::default() };
            Ok(SessionWindow { start, end, partial: partials.next_row()?.into(), result })
        };
        self.sessions.restore(keys, saved, |saved| saved.list(&mut read_session))
    }

    fn open_rows(&mut self, _: Vec<RecordBatch>) -> Result<Vec<RecordBatch>> {
        Ok(vec![self.evaluate(self.open_sessions())?])
    }
}
