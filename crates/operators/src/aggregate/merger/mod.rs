//! The state of one group as bytes, and how such states are merged and evaluated. All the aggregates store these.
//!
//! ```text
//! state: the cells of the calls that are kept in place | credit: i64, little-endian | pieces
//! ```
//!
//! If all calls are [kept in place](super::in_place), a state has neither credit nor [pieces](super::pieces). All that
//! comes before the pieces is the **head**. To merge two states is to merge their heads and join their pieces.
//!
//! The **credit** is how many more bytes of pieces may come before they are **compacted** into one. A compaction grants
//! at least as much as it leaves, so its cost is spread over the rows that came since the one before.

mod settled;

use arrow::array::ArrayRef;
use weir_core::Result;

use super::aggregation::{Aggregation, Emit};
use super::byte_list::{ByteList, read_i64};
use super::in_place::{InPlace, is_in_place};
use super::overflow::{self, Access};
use super::pieces::{PIECE_HEADER_BYTES, PiecewiseCalls, REFERENCE, STATES, append_loaded, append_piece};
use crate::state::{DistinctKeys, EntryId, Key, KeyGroup, StateTable};

/// How far a state's credit may fall below zero until it is compacted with others.
const MAX_DEBT: i64 = 160;

/// The same for a state that is compacted alone, which costs more.
const MAX_DEBT_ALONE: i64 = 512;

/// More bytes of pieces than this go to the overflow table.
const MAX_INLINE_BYTES: usize = 2 << 10;

/// About how many bytes of states are loaded for one compaction.
const MAX_LOADED_BYTES: usize = 1 << 20;

/// The credit for each byte that a compaction leaves, if it saved little. Distinct values then hardly repeat.
const GENEROUS_CREDIT: usize = 7;

/// Encodes, merges and evaluates the states of one aggregation's groups.
pub struct Merger {
    in_place: InPlace,
    /// `None` if all calls are kept in place.
    piecewise: Option<PiecewiseCalls>,
    /// For each call, whether it is kept in place.
    is_in_place: Vec<bool>,
    /// The head of a state of no rows.
    initial: Vec<u8>,
}

impl Merger {
    pub fn new(aggregation: &Aggregation) -> Result<Self> {
        let all_calls = 0..aggregation.calls.len();
        let is_in_place: Vec<bool> = all_calls.clone().map(|call| is_in_place(aggregation, call)).collect();
        let other_calls: Vec<usize> = all_calls.filter(|&call| !is_in_place[call]).collect();
        let in_place = InPlace::new(aggregation)?;
        let mut initial = in_place.initial().to_vec();
        let mut piecewise = None;
        if !other_calls.is_empty() {
            initial.extend(0_i64.to_le_bytes());
            piecewise = Some(PiecewiseCalls::new(aggregation, &other_calls)?);
        }
        Ok(Self { in_place, piecewise, is_in_place, initial })
    }

    /// Whether a state is only a head.
    #[inline]
    pub fn is_fixed_width(&self) -> bool {
        self.piecewise.is_none()
    }

    /// Whether different states always have different results.
    pub fn results_are_states(&self) -> bool {
        self.is_fixed_width() && self.in_place.results_are_states()
    }

    /// The state into which a group's first is merged.
    #[inline]
    pub fn initial(&self) -> &[u8] {
        &self.initial
    }

    #[inline]
    fn cells<'a>(&self, state: &'a [u8]) -> &'a [u8] {
        &state[..self.in_place.initial().len()]
    }

    #[inline]
    fn credit(&self, state: &[u8]) -> i64 {
        read_i64(&state[self.in_place.initial().len()..])
    }

    #[inline]
    fn set_credit(&self, state: &mut [u8], credit: i64) {
        state[self.in_place.initial().len()..self.initial.len()].copy_from_slice(&credit.to_le_bytes());
    }

    #[inline]
    fn pieces<'a>(&self, state: &'a [u8]) -> &'a [u8] {
        &state[self.initial.len()..]
    }

    /// A state for each row of a partial, given its `columns` after the keys.
    pub fn encode(&self, columns: &[ArrayRef], row_count: usize) -> Result<ByteList> {
        let cells = self.in_place.encode(columns, row_count)?;
        let Some(piecewise) = &self.piecewise else {
            let mut states = ByteList::with_capacity(row_count, cells.bytes().len());
            for row in cells.iter() {
                states.push(row);
            }
            return Ok(states);
        };
        let bodies = piecewise.encode(columns, row_count)?;
        let byte_count = row_count * (self.initial.len() + PIECE_HEADER_BYTES) + bodies.bytes().len();
        let mut states = ByteList::with_capacity(row_count, byte_count);
        for (cells, body) in cells.iter().zip(bodies.iter()) {
            states.push(cells);
            states.extend_last(&(-((PIECE_HEADER_BYTES + body.len()) as i64)).to_le_bytes());
            append_piece(&mut states, STATES, body)?;
        }
        Ok(states)
    }

    /// Merges the head of `source` into that of `target`.
    #[inline]
    pub fn merge_head(&self, target: &mut [u8], source: &[u8]) {
        self.in_place.merge(target, source);
        if !self.is_fixed_width() {
            self.set_credit(target, self.credit(target).saturating_add(self.credit(source)));
        }
    }

    /// Merges `source` into the last of `states`, as the later rows.
    #[inline]
    pub fn merge_into_last(&self, states: &mut ByteList, source: &[u8]) {
        self.merge_head(states.last_mut(), source);
        states.extend_last(self.pieces(source));
    }

    /// Merges each of `states` into the entry of `table` that has its key. An entry's value is a header of the
    /// operator's, which is `header` at first, and then its state. `visit` is called with each index and its entry.
    #[inline]
    pub fn merge_into_entries(
        &self,
        keys: &[Key],
        states: &ByteList,
        header: &[u8],
        table: &mut StateTable,
        overflow: &mut StateTable,
        mut visit: impl FnMut(&mut StateTable, usize, EntryId),
    ) -> Result<()> {
        let start = header.len();
        let mut untidy = Vec::new();
        table.for_each_entry(keys, &[header, &self.initial].concat(), |table, index, mut entry| {
            visit(table, index, entry);
            let source = states.get(index);
            if self.is_fixed_width() {
                self.in_place.merge(&mut table.value_mut(entry)[start..], source);
                return Ok(());
            }
            let value = table.value_mut(entry);
            let end = value.len();
            self.merge_head(&mut value[start..], source);
            let pieces = self.pieces(source);
            table.splice(&mut entry, end..end, pieces.len())?.copy_from_slice(pieces);
            if self.is_untidy(&table.value(entry)[start..]) {
                untidy.push(keys[index]);
            }
            Ok(())
        })?;
        self.tidy_entries(untidy, start, table, overflow)
    }

    fn tidy_entries(
        &self,
        keys: Vec<Key>,
        start: usize,
        table: &mut StateTable,
        overflow: &mut StateTable,
    ) -> Result<()> {
        if keys.is_empty() {
            return Ok(());
        }
        let keys = DistinctKeys::new(keys.into_iter()).keys;
        let entries = table.entries(&keys, &[])?;
        let mut states = ByteList::default();
        for &entry in &entries {
            states.push(&table.value(entry)[start..]);
        }
        let states = self.tidy(states, |index| keys[index].group(), overflow)?;
        for (mut entry, state) in entries.into_iter().zip(states.iter()) {
            let end = table.value(entry).len();
            table.splice(&mut entry, start..end, state.len())?.copy_from_slice(state);
        }
        Ok(())
    }

    #[inline]
    fn is_untidy(&self, state: &[u8]) -> bool {
        self.credit(state) < -MAX_DEBT || self.pieces(state).len() > MAX_INLINE_BYTES
    }

    /// Compacts those of `states` that have used up their credit, and moves the pieces of large ones to the `overflow`
    /// table. `group_of` gives the key group for an index.
    pub fn tidy(
        &self,
        states: ByteList,
        group_of: impl Fn(usize) -> KeyGroup,
        overflow: &mut StateTable,
    ) -> Result<ByteList> {
        if self.is_fixed_width() || !states.iter().any(|state| self.is_untidy(state)) {
            return Ok(states);
        }
        let is_in_debt = |state: &[u8]| self.credit(state) < -MAX_DEBT;
        let mut loaded = ByteList::default();
        let mut compacted = ByteList::default();
        let mut tidied = ByteList::default();
        let mut first = 0;
        while first < states.len() {
            // Only so many are loaded at a time, since many groups may run out of credit together.
            let mut end = first;
            while end < states.len() && loaded.byte_count() < MAX_LOADED_BYTES {
                if is_in_debt(states.get(end)) {
                    self.load(&mut loaded, states.get(end), overflow, group_of(end), Access::Take)?;
                }
                end += 1;
            }
            self.compact(&loaded, &mut compacted)?;
            let mut next_compacted = compacted.iter();
            for index in first..end {
                let old = states.get(index);
                let state = if is_in_debt(old) { next_compacted.next().unwrap_or(old) } else { old };
                if self.pieces(state).len() <= MAX_INLINE_BYTES {
                    tidied.push(state);
                } else {
                    tidied.push(&state[..self.initial.len()]);
                    let reference = overflow::store(overflow, group_of(index), self.pieces(state))?;
                    append_piece(&mut tidied, REFERENCE, &reference)?;
                }
            }
            drop(next_compacted);
            loaded.clear();
            compacted.clear();
            first = end;
        }
        Ok(tidied)
    }

    /// Adds to `out` a copy of `state` that has all its pieces in it, and no references.
    #[inline]
    pub fn load(
        &self,
        out: &mut ByteList,
        state: &[u8],
        overflow: &mut StateTable,
        group: KeyGroup,
        access: Access,
    ) -> Result<()> {
        out.push(&state[..self.initial.len()]);
        if self.is_fixed_width() {
            return Ok(());
        }
        append_loaded(out, self.pieces(state), overflow, group, access)
    }

    /// Adds to `out` each of the loaded `states`, with one piece.
    fn compact(&self, states: &ByteList, out: &mut ByteList) -> Result<()> {
        let Some(piecewise) = self.piecewise.as_ref().filter(|_| !states.is_empty()) else { return Ok(()) };
        let merged = piecewise.merge(states.iter().map(|state| self.pieces(state)), Emit::Partial)?;
        let bodies = piecewise.state_codec.encode(&merged)?;
        for (state, body) in states.iter().zip(bodies.iter()) {
            let saved_little = 2 * body.len() > self.pieces(state).len();
            let credit = body.len() * if saved_little { GENEROUS_CREDIT } else { 1 };
            out.push(self.cells(state));
            out.extend_last(&(credit as i64).to_le_bytes());
            append_piece(out, STATES, body)?;
        }
        Ok(())
    }

    /// Takes away the credit of the last of the loaded `states`, as if all its pieces were new.
    ///
    /// A state that is merged into many others must not bring them credit, or they would never be compacted.
    #[inline]
    pub fn withdraw_credit(&self, states: &mut ByteList) {
        if !self.is_fixed_width() {
            let debt = self.pieces(states.last()).len() as i64;
            self.set_credit(states.last_mut(), -debt);
        }
    }

    /// Compacts the last of the loaded `states` if it has used up its credit. It gets only as much as it then holds.
    #[inline]
    pub fn compact_last_if_due(&self, states: &mut ByteList) -> Result<()> {
        if self.is_fixed_width() || self.credit(states.last()) >= -MAX_DEBT_ALONE {
            return Ok(());
        }
        let mut last = ByteList::default();
        last.push(states.last());
        states.pop();
        self.compact(&last, states)?;
        let credit = self.pieces(states.last()).len() as i64;
        self.set_credit(states.last_mut(), credit);
        Ok(())
    }

    /// A column for each call, with the results of the loaded `states`.
    pub fn evaluate(&self, states: &ByteList) -> Result<Vec<ArrayRef>> {
        let mut others = Vec::new();
        if let Some(piecewise) = &self.piecewise {
            others = piecewise.merge(states.iter().map(|state| self.pieces(state)), Emit::Results)?.columns().to_vec();
        }
        Ok(self.in_order_of_calls(self.in_place.evaluate(states.iter())?, others))
    }

    fn in_order_of_calls(&self, in_place: Vec<ArrayRef>, others: Vec<ArrayRef>) -> Vec<ArrayRef> {
        let mut in_place = in_place.into_iter();
        let mut others = others.into_iter();
        let next = |&is_in_place: &bool| if is_in_place { in_place.next() } else { others.next() };
        self.is_in_place.iter().filter_map(next).collect()
    }
}
