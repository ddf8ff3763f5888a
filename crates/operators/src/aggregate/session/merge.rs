//! Adds rows to sessions in any order of time. A row may bridge two sessions, which then become one.

use std::ops::{Bound, Range};

use weir_core::{ChangeKind, Changes, Result};

use super::{SessionAggregate, Sessions, encode_start, holds, timer_for, window_of};
use crate::aggregate::byte_list::ByteList;
use crate::aggregate::grouping::tables_of;
use crate::state::{DistinctKeys, EntryId, Key, SortedMap, StateTable};

/// The rows of a partial.
pub struct NewRows<'a> {
    pub keys: Vec<Key<'a>>,
    pub times: &'a [i64],
    pub states: ByteList,
}

/// A session that has new rows. It takes in the open sessions that those overlap.
struct NewSession {
    /// The index of its key.
    key: usize,
    window: Range<i64>,
    /// Where its rows are in [`Assignment::rows`].
    rows: Range<usize>,
    /// Where the sessions that it takes in are in [`Assignment::replaced`].
    replaced: Range<usize>,
}

/// The sessions that some rows make, by key and then in order.
#[derive(Default)]
struct Assignment {
    sessions: Vec<NewSession>,
    /// The indices of the rows.
    rows: Vec<u32>,
    replaced: Sessions,
}

impl SessionAggregate {
    /// Adds those of `rows` that have these `indices`. If the result is updating, gives the changes to it.
    pub(super) fn merge_rows(&self, rows: &NewRows, indices: &[u32], state: &mut [StateTable]) -> Result<Changes> {
        if indices.is_empty() {
            return Ok(Changes::default());
        }
        let [sessions, overflow, starts] = tables_of(state)?;
        let distinct = DistinctKeys::new(indices.iter().map(|&row| rows.keys[row as usize]));
        let by_key = distinct.rows_by_key();
        let sorted_rows = by_key.rows.iter().map(|&position| indices[position as usize]).collect();
        let mut new = Assignment { rows: sorted_rows, ..Assignment::default() };
        let mut entries = Vec::with_capacity(distinct.keys.len());
        sessions.for_each_entry(&distinct.keys, &[], |sessions, key, entry| {
            entries.push(entry);
            let positions = by_key.starts[key] as usize..by_key.starts[key + 1] as usize;
            self.assign(key, entry, positions, rows.times, sessions, &mut new)
        })?;

        let merger = &self.grouping.merger;
        let mut states = self.merge_states(&mut new, &rows.states);
        let mut changes = Changes::default();
        if self.spec.is_updating {
            states = merger.settle(states)?;
            changes = self.changes(&new, &states, &distinct.keys)?;
        } else {
            states = merger.tidy(states, |index| entries[new.sessions[index].key].group(), overflow)?;
        }

        let mut value = Vec::new();
        for (session, state) in new.sessions.iter().zip(states.iter()) {
            let Range { start, end } = session.window;
            let group = entries[session.key].group();
            let mut map = SortedMap::new(entries[session.key], 0);
            for old in new.replaced.windows[session.replaced.clone()].iter().filter(|old| old.start != start) {
                map.remove(sessions, &encode_start(old.start))?;
                self.count_start(starts, group, old.start, -1)?;
            }
            value.clear();
            value.extend(end.to_le_bytes());
            value.extend_from_slice(state);
            if map.insert(sessions, &encode_start(start), &value)? {
                self.count_start(starts, group, start, 1)?;
            }
            sessions.set_timer(map.entry(), timer_for(end));
            entries[session.key] = map.entry();
        }
        Ok(changes)
    }

    /// Works out the sessions of the rows of one `key`, which are at these `positions` of [`Assignment::rows`].
    fn assign(
        &self,
        key: usize,
        entry: EntryId,
        positions: Range<usize>,
        times: &[i64],
        sessions: &mut StateTable,
        new: &mut Assignment,
    ) -> Result<()> {
        let map = SortedMap::new(entry, 0);
        let last_open = map.last(sessions)?.map(|(start, value)| window_of(start, value));
        new.rows[positions.clone()].sort_by_key(|&row| times[row as usize]);
        let mut current: Option<NewSession> = None;
        for position in positions {
            let time = times[new.rows[position] as usize];
            let end = time.saturating_add(self.spec.gap);
            new.sessions.extend(current.take_if(|session| !holds(&session.window, time)));
            let replaced_count = new.replaced.windows.len();
            let is_first_row = current.is_none();
            let session = current.get_or_insert(NewSession {
                key,
                window: time..time,
                rows: position..position,
                replaced: replaced_count..replaced_count,
            });
            session.rows.end += 1;

            // The open sessions that start before the end that it had are taken in already.
            let unsearched = session.window.end;
            session.window.end = session.window.end.max(end);
            let Some(last) = &last_open else { continue };
            let mut take_in = |start: &[u8], value: &[u8], session: &mut NewSession| {
                let old = window_of(start, value);
                session.window.start = session.window.start.min(old.start);
                session.window.end = session.window.end.max(old.end);
                session.replaced.end += 1;
                new.replaced.push(start, value);
            };
            if is_first_row && (time < last.start || holds(last, time)) {
                map.scan_back(sessions, Bound::Included(&encode_start(time)), |start, value| {
                    if holds(&window_of(start, value), time) {
                        take_in(start, value, session);
                    }
                    false
                })?;
            }
            // Sessions last at least a gap, so just one more can start within this row's gap.
            let from = if is_first_row { time.saturating_add(1) } else { unsearched };
            if from < end && from <= last.start {
                map.scan(sessions, Bound::Included(&encode_start(from)), |start, value| {
                    if window_of(start, value).start < end {
                        take_in(start, value, session);
                    }
                    false
                })?;
            }
        }
        new.sessions.extend(current);
        Ok(())
    }

    /// The state of each of the `new` sessions: the sessions that it takes in, and then its rows as they came.
    fn merge_states(&self, new: &mut Assignment, row_states: &ByteList) -> ByteList {
        let merger = &self.grouping.merger;
        let mut states = ByteList::default();
        for session in &new.sessions {
            states.push(merger.initial());
            for index in session.replaced.clone() {
                merger.merge_into_last(&mut states, new.replaced.states.get(index));
            }
            let rows = &mut new.rows[session.rows.clone()];
            rows.sort_unstable();
            for &row in &*rows {
                merger.merge_into_last(&mut states, row_states.get(row as usize));
            }
        }
        states
    }

    /// Retracts the replaced sessions, and inserts the `new` ones, which have these settled `states`.
    fn changes(&self, new: &Assignment, states: &ByteList, keys: &[Key]) -> Result<Changes> {
        let grouping = &self.grouping;
        let key_of = |session: &NewSession| keys[session.key].bytes();
        let mut changes = Changes::default();
        if !new.replaced.windows.is_empty() {
            let old_keys = new.sessions.iter().flat_map(|session| session.replaced.clone().map(|_| key_of(session)));
            let values = grouping.merger.settled_results(new.replaced.states.iter())?;
            changes.push(ChangeKind::Delete, grouping.rows(old_keys, &new.replaced.windows, values)?);
        }
        let windows: Vec<Range<i64>> = new.sessions.iter().map(|session| session.window.clone()).collect();
        let values = grouping.merger.settled_results(states.iter())?;
        changes.push(ChangeKind::Insert, grouping.rows(new.sessions.iter().map(key_of), &windows, values)?);
        Ok(changes)
    }
}
