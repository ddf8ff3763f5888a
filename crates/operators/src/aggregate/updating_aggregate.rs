//! An aggregate with an updating result. A micro-batch costs only as much as the groups that it touches.
//!
//! | Table | Key | Value | Timer |
//! |---|---|---|---|
//! | Groups, with change tracking | All the keys | The [state](super::merger), settled once emitted | The closing column |
//! | [Overflow](super::overflow), for the rows of deferred changes | | | |
//!
//! An aggregate with no keys has its one entry from the start, with the state of no rows.

use std::sync::Arc;

use arrow::array::RecordBatch;
use weir_core::batch::{keep_rows, times};
use weir_core::row_codec::RowCodec;
use weir_core::state::StateReader;
use weir_core::{ChangeKind, Changes, Result};

use super::byte_list::ByteList;
use super::grouping::{Grouping, tables_of};
use super::overflow::Access;
use super::{Aggregation, format_1};
use crate::state::{EntryId, Key, StateTable, TableSpec};
use crate::{Context, Operator, TimeColumn};

/// Whenever a group's result changes, retracts the old row and emits the new one. It takes append-only partials.
pub struct UpdatingAggregate {
    grouping: Grouping,
    closing: Option<TimeColumn>,
    /// For the columns of the result that follow the keys.
    value_codec: RowCodec,
    /// The state of no rows, if there are no keys.
    state_of_no_rows: Option<Vec<u8>>,
}

/// The entry of a group whose state has changed.
struct ChangedGroup<'a> {
    key: &'a [u8],
    old_state: Option<&'a [u8]>,
    entry: EntryId,
}

impl UpdatingAggregate {
    /// `closing` is one of the keys. A group is freed once the frontier has passed it.
    pub fn new(aggregation: Arc<Aggregation>, closing: Option<TimeColumn>) -> Result<Self> {
        let key_count = aggregation.key_count();
        let value_codec = RowCodec::for_columns(&aggregation.output, key_count..aggregation.output.fields().len())?;
        let grouping = Grouping::new(aggregation, Vec::new())?;
        let state_of_no_rows = (key_count == 0).then(|| grouping.merger.settled_initial()).transpose()?;
        Ok(Self { grouping, closing, value_codec, state_of_no_rows })
    }

    /// Makes the entry of an aggregate with no keys, unless it is there.
    fn start(&self, groups: &mut StateTable) -> Result<()> {
        let key = Key::new(&[]);
        if let Some(state) = &self.state_of_no_rows
            && groups.owns(key)
        {
            groups.entry(key, state)?;
        }
        Ok(())
    }

    fn add_partial(&self, partial: &RecordBatch, groups: &mut StateTable, overflow: &mut StateTable) -> Result<()> {
        let keys = self.grouping.key_codec.encode(partial)?;
        let states = self.grouping.states_of(partial)?;
        let windows = self.closing.as_ref().map(|closing| times(partial, closing.column));
        let merger = &self.grouping.merger;
        merger.merge_into_entries(&Key::of_each(&keys), &states, &[], groups, overflow, |groups, row, entry| {
            if let Some(windows) = &windows {
                groups.set_timer(entry, windows[row]);
            }
        })
    }

    /// Has the states of the `changed` groups carry their new results.
    fn settle(&self, changed: &mut [ChangedGroup], groups: &mut StateTable, overflow: &mut StateTable) -> Result<()> {
        let merger = &self.grouping.merger;
        if merger.is_fixed_width() || self.state_of_no_rows.as_deref() == Some(groups.value(changed[0].entry)) {
            return Ok(());
        }
        let mut states = ByteList::default();
        for group in &*changed {
            merger.load(&mut states, groups.value(group.entry), overflow, group.entry.group(), Access::Take)?;
        }
        for (group, state) in changed.iter_mut().zip(merger.settle(states)?.iter()) {
            groups.set_value(&mut group.entry, state)?;
        }
        // These changes are a part of those that are being emitted.
        groups.take_changes()?;
        Ok(())
    }

    /// The changes to the result since they were last taken.
    fn take_changes(&self, groups: &mut StateTable, overflow: &mut StateTable) -> Result<Changes> {
        let entry_changes = groups.take_changes()?;
        let mut changed = Vec::with_capacity(entry_changes.iter().len());
        for change in entry_changes.iter() {
            changed.extend(change.entry.map(|entry| ChangedGroup {
                key: change.key,
                old_state: change.old_value,
                entry,
            }));
        }
        let mut changes = Changes::default();
        if changed.is_empty() {
            return Ok(changes);
        }
        self.settle(&mut changed, groups, overflow)?;

        let mut inserted = self.rows(changed.iter().map(|group| (group.key, groups.value(group.entry))))?;
        if changed.iter().any(|group| group.old_state.is_some()) {
            let mut deleted = self.rows(changed.iter().filter_map(|group| Some((group.key, group.old_state?))))?;
            if !self.grouping.merger.results_are_states() {
                (deleted, inserted) = self.without_equal_rows(&changed, deleted, inserted)?;
            }
            changes.push(ChangeKind::Delete, deleted);
        }
        changes.push(ChangeKind::Insert, inserted);
        Ok(changes)
    }

    /// Leaves out the groups whose result is what it was. `new` has a row for each of the `changed` groups, and `old`
    /// for each that had a state before.
    fn without_equal_rows(
        &self,
        changed: &[ChangedGroup],
        old: RecordBatch,
        new: RecordBatch,
    ) -> Result<(RecordBatch, RecordBatch)> {
        let old_values = self.value_codec.encode(&old)?;
        let new_values = self.value_codec.encode(&new)?;
        let mut keeps_old = Vec::with_capacity(old.num_rows());
        let mut keeps_new = vec![true; new.num_rows()];
        for (row, _) in changed.iter().enumerate().filter(|(_, group)| group.old_state.is_some()) {
            keeps_new[row] = new_values.row(row) != old_values.row(keeps_old.len());
            keeps_old.push(keeps_new[row]);
        }
        Ok((keep_rows(&old, keeps_old)?, keep_rows(&new, keeps_new)?))
    }

    /// The result rows of some keys with their settled states.
    fn rows<'a>(&self, groups: impl Iterator<Item = (&'a [u8], &'a [u8])> + Clone) -> Result<RecordBatch> {
        let values = self.grouping.merger.settled_results(groups.clone().map(|(_, state)| state))?;
        self.grouping.rows(groups.map(|(key, _)| key), &[], values)
    }
}

impl Operator for UpdatingAggregate {
    fn tables(&self) -> Vec<TableSpec> {
        let frontier = self.closing.as_ref().map(|closing| closing.frontier.clone());
        vec![TableSpec { frontier, tracks_changes: true }, TableSpec::default()]
    }

    fn partition_key(&self, _: usize) -> Option<&RowCodec> {
        Some(&self.grouping.key_codec)
    }

    fn process(&self, inputs: Vec<Changes>, state: &mut [StateTable], context: &mut Context) -> Result<Changes> {
        let [groups, overflow] = tables_of(state)?;
        self.start(groups)?;
        for partial in Changes::all_inserted(inputs) {
            self.add_partial(&partial, groups, overflow)?;
        }
        // The rows of `SELECT DISTINCT` never change, so to defer them would save nothing.
        if context.may_defer && self.closing.is_none() && !self.grouping.aggregation.calls.is_empty() {
            return Ok(Changes::default());
        }
        let changes = self.take_changes(groups, overflow)?;
        groups.expire()?;
        Ok(changes)
    }

    fn migrate(&self, saved: &mut StateReader, state: &mut [StateTable], _: &mut Context) -> Result<()> {
        let [groups, _] = tables_of(state)?;
        let Grouping { aggregation, key_codec, merger, .. } = &self.grouping;
        let format_1::UpdatingState { has_started, partial, results } = format_1::read_updating(saved, aggregation)?;
        let keys = key_codec.encode(&partial)?;
        let columns = aggregation.after_keys(&partial);
        let states = merger.encode_settled(columns, aggregation.after_keys(&results), partial.num_rows())?;
        let windows = self.closing.as_ref().map(|closing| times(&partial, closing.column));
        for (row, (key, state)) in keys.iter().zip(states.iter()).enumerate() {
            let entry = groups.entry(Key::new(key), state)?;
            if let Some(windows) = &windows {
                groups.set_timer(entry, windows[row]);
            }
        }
        if has_started {
            self.start(groups)?;
        }
        Ok(())
    }

    /// With a closing column, the groups of closed windows have been freed.
    fn is_materialized(&self) -> bool {
        self.closing.is_none()
    }

    fn result_of(&self, entries: &[(&[u8], &[u8])]) -> Result<Vec<RecordBatch>> {
        Ok(vec![self.rows(entries.iter().copied())?])
    }
}
