//! An aggregate with an append-only result, as over tumbling windows.
//!
//! | Table | Key | Value | Timer |
//! |---|---|---|---|
//! | Groups | All the keys | Rank: `u32`, and the [state](super::merger) | The closing column |
//! | [Overflow](super::overflow) | | | |

use std::sync::Arc;

use arrow::array::RecordBatch;
use weir_core::batch::times;
use weir_core::row_codec::RowCodec;
use weir_core::state::StateReader;
use weir_core::{Changes, Result};

use super::byte_list::{ByteList, read_u32};
use super::grouping::{FinalRows, Grouping, NO_RANK, rank_if_new, tables_of};
use super::overflow::Access;
use super::{Aggregation, format_1};
use crate::frontier::END_OF_TIME;
use crate::state::{DistinctKeys, Key, StateTable, TableSpec};
use crate::{Context, MAX_OPEN_ENTRIES, Operator, TimeColumn};

/// Emits each group once, when it is final. It takes append-only partials.
pub struct FinalAggregate {
    grouping: Grouping,
    closing: Option<TimeColumn>,
}

impl FinalAggregate {
    /// `closing` is one of the keys. With none, groups are final only when the input ends.
    pub fn new(aggregation: Arc<Aggregation>, closing: Option<TimeColumn>) -> Result<Self> {
        Ok(Self { grouping: Grouping::new(aggregation, Vec::new())?, closing })
    }

    /// The first row of `partial` has this `sequence` number.
    fn add_partial(&self, partial: &RecordBatch, sequence: u64, state: &mut [StateTable]) -> Result<()> {
        let [groups, overflow] = tables_of(state)?;
        let keys = self.grouping.key_codec.encode(partial)?;
        let states = self.grouping.states_of(partial)?;
        let windows = self.closing.as_ref().map(|closing| times(partial, closing.column));
        let merger = &self.grouping.merger;
        merger.merge_into_entries(&Key::of_each(&keys), &states, &NO_RANK, groups, overflow, |groups, row, entry| {
            if rank_if_new(groups, entry, sequence + row as u64)
                && let Some(windows) = &windows
            {
                groups.set_timer(entry, windows[row]);
            }
        })
    }

    /// Takes out the results of the groups that have become final.
    fn close_groups(&self, state: &mut [StateTable]) -> Result<Vec<RecordBatch>> {
        let [groups, overflow] = tables_of(state)?;
        let has_ended = groups.frontier() == END_OF_TIME;
        let mut due = groups.due()?;
        if due.is_empty() && has_ended && self.grouping.aggregation.key_count() == 0 && groups.owns(Key::new(&[])) {
            return Ok(vec![self.grouping.aggregation.result_of_no_rows()?]);
        }
        // Entries are cheaper to sort than rows.
        due.sort_by_key(|due| due.time);
        let access = if has_ended { Access::Keep } else { Access::Take };
        let mut rows = FinalRows::new(&self.grouping);
        for due in due {
            let (rank, state) = groups.value(due.entry).split_at(NO_RANK.len());
            self.grouping.merger.load(&mut rows.states, state, overflow, due.entry.group(), access)?;
            rows.add(groups.key(due.entry), due.time..due.time, read_u32(rank))?;
            if !has_ended {
                groups.remove(due.entry)?;
            }
        }
        rows.finish()
    }
}

impl Operator for FinalAggregate {
    fn tables(&self) -> Vec<TableSpec> {
        let frontier = self.closing.as_ref().map(|closing| closing.frontier.clone());
        vec![TableSpec { frontier, ..TableSpec::default() }, TableSpec::default()]
    }

    fn partition_key(&self, _: usize) -> Option<&RowCodec> {
        Some(&self.grouping.key_codec)
    }

    fn process(&self, inputs: Vec<Changes>, state: &mut [StateTable], context: &mut Context) -> Result<Changes> {
        let mut sequence = context.first_sequence;
        for partial in Changes::all_inserted(inputs) {
            self.add_partial(&partial, sequence, state)?;
            sequence += partial.num_rows() as u64;
        }
        Ok(Changes::inserts(self.close_groups(state)?))
    }

    fn order_column(&self) -> Option<usize> {
        self.closing.as_ref().map(|closing| closing.column)
    }

    fn migrate(&self, saved: &mut StateReader, state: &mut [StateTable], context: &mut Context) -> Result<()> {
        for partial in saved.batches()? {
            let partial = format_1::checked(partial, &self.grouping.aggregation.partial)?;
            self.add_partial(&partial, context.first_sequence, state)?;
            context.first_sequence += partial.num_rows() as u64;
        }
        Ok(())
    }

    fn open_rows(&self, open_input: Vec<RecordBatch>, state: &mut [StateTable]) -> Result<Vec<RecordBatch>> {
        let [groups, overflow] = tables_of(state)?;
        let Grouping { aggregation, key_codec, merger, .. } = &self.grouping;
        let early = aggregation.merge(&open_input)?;
        let early_keys = key_codec.encode(&early)?;
        let early_states = self.grouping.states_of(&early)?;

        // The groups with early rows come first, so that the index of each is that of its row.
        let mut keys = ByteList::default();
        for key in early_keys.iter() {
            keys.push(key);
        }
        for entry in groups.sample(MAX_OPEN_ENTRIES)? {
            keys.push(groups.key(entry));
        }
        let keys = DistinctKeys::new(keys.iter().map(Key::new)).keys;

        let mut rows = FinalRows::new(&self.grouping);
        for (index, &key) in keys.iter().enumerate() {
            if !groups.owns(key) {
                continue;
            }
            let mut time = END_OF_TIME;
            let mut rank = u32::MAX;
            if let Some(entry) = groups.find(key)? {
                let value = groups.value(entry);
                time = groups.timer(entry);
                rank = read_u32(value);
                merger.load(&mut rows.states, &value[NO_RANK.len()..], overflow, key.group(), Access::Keep)?;
            } else {
                rows.states.push(merger.initial());
            }
            if index < early_states.len() {
                merger.merge_into_last(&mut rows.states, early_states.get(index));
            }
            rows.add(key.bytes(), time..time, rank)?;
        }
        rows.finish()
    }
}
