//! An updating aggregate of append-only rows, some of whose calls are percentiles or modes.
//!
//! [`UpdatingAggregate`](super::UpdatingAggregate) would read all the values of a group at each change. Here they are
//! counted in order, and one more costs a search.
//!
//! | Tables | Value |
//! |---|---|
//! | Those of [`EmittedRows`] | |
//! | Groups | The [state](super::merger) of the other calls |
//! | [Overflow](super::overflow) | |
//! | For each call with statistics, those of [`CountedValues`] | |

use std::sync::Arc;

use arrow::array::{ArrayRef, AsArray, RecordBatch};
use arrow::compute::concat_batches;
use weir_core::row_codec::RowCodec;
use weir_core::state::StateReader;
use weir_core::{Changes, Result};

use super::byte_list::ByteList;
use super::counted::{Counted, CountedValues, list_items};
use super::emitted::{EmittedRows, GroupResults, TouchedGroups};
use super::grouping::tables_of;
use super::merger::Merger;
use super::overflow::Access;
use super::{Aggregation, format_1};
use crate::frontier::END_OF_TIME;
use crate::state::{Key, StateTable, TableSpec};
use crate::{Context, Operator, TimeColumn};

/// The groups and the overflow.
const MERGER_TABLE_COUNT: usize = 2;

/// Whenever a group's result changes, retracts the old row and emits the new one. It takes append-only partials.
pub struct QuantileAggregate {
    aggregation: Arc<Aggregation>,
    emitted: EmittedRows,
    /// The calls that have statistics, by their indices, in order.
    counted: Vec<(usize, CountedValues)>,
    /// The indices of the other calls.
    others: Vec<usize>,
    merger: Merger,
    results_of_no_rows: Vec<ArrayRef>,
}

impl QuantileAggregate {
    /// `closing` is one of the keys. A group is freed once the frontier has passed it.
    pub fn new(aggregation: Arc<Aggregation>, closing: Option<TimeColumn>) -> Result<Self> {
        let mut counted = Vec::new();
        let mut others = Vec::new();
        for (call, statistics) in aggregation.statistics.iter().enumerate() {
            match statistics {
                Some(statistics) => counted.push((call, CountedValues::for_statistics(statistics.clone()))),
                None => others.push(call),
            }
        }
        let merged = aggregation.of_calls(&others)?;
        Ok(Self {
            emitted: EmittedRows::new(&aggregation, closing)?,
            merger: Merger::new(&merged)?,
            results_of_no_rows: merged.result_of_no_rows()?.columns().to_vec(),
            aggregation,
            counted,
            others,
        })
    }

    /// Calls `work` with each call that has statistics, and its tables among those that follow the emitted rows.
    fn for_each_counted(
        &self,
        tables: &mut [StateTable],
        mut work: impl FnMut(usize, &CountedValues, &mut [StateTable]) -> Result<()>,
    ) -> Result<()> {
        let mut start = MERGER_TABLE_COUNT;
        for (call, values) in &self.counted {
            work(*call, values, &mut tables[start..start + values.table_count()])?;
            start += values.table_count();
        }
        Ok(())
    }

    fn add(&self, partial: &RecordBatch, touched: &TouchedGroups, tables: &mut [StateTable]) -> Result<()> {
        let state_of = |call: &usize| &partial.columns()[self.aggregation.state_columns[*call].clone()];
        let columns: Vec<ArrayRef> = self.others.iter().flat_map(state_of).cloned().collect();
        let states = self.merger.encode(&columns, partial.num_rows())?;
        let mut merged = ByteList::default();
        for group in 0..touched.keys.len() {
            merged.push(self.merger.initial());
            for &row in touched.rows.of(group) {
                self.merger.merge_into_last(&mut merged, states.get(row as usize));
            }
        }
        let [groups, overflow] = tables_of(&mut tables[..MERGER_TABLE_COUNT])?;
        self.merger.merge_into_entries(&touched.keys, &merged, &[], groups, overflow, |groups, group, entry| {
            touched.set_timer(groups, group, entry);
        })?;

        self.for_each_counted(tables, |call, counted, tables| {
            let lists = state_of(&call)[0].as_list::<i32>();
            let values = counted.encode(&[list_items(lists)])?;
            let gather = |group: usize, items: &mut Vec<_>| {
                for &row in touched.rows.of(group) {
                    items.extend(Counted::in_list(lists, row as usize, &values));
                }
                Ok(())
            };
            counted.add(touched, tables, gather, |_, _, _| {})
        })
    }

    fn evaluate(&self, keys: &[Key], tables: &mut [StateTable]) -> Result<GroupResults> {
        let [groups, overflow] = tables_of(&mut tables[..MERGER_TABLE_COUNT])?;
        let mut states = ByteList::default();
        for entry in groups.find_all(keys)?.into_iter().flatten() {
            self.merger.load(&mut states, groups.value(entry), overflow, entry.group(), Access::Keep)?;
        }
        // Only the one group of an aggregate with no keys can lack a state.
        let mut columns =
            if states.is_empty() { self.results_of_no_rows.clone() } else { self.merger.evaluate(&states)? };
        self.for_each_counted(tables, |call, counted, tables| {
            columns.insert(call, counted.statistics(keys, tables)?);
            Ok(())
        })?;
        Ok(GroupResults { has_rows: vec![true; keys.len()], columns })
    }

    fn expire(&self, tables: &mut [StateTable]) -> Result<()> {
        let [groups, overflow] = tables_of(&mut tables[..MERGER_TABLE_COUNT])?;
        if groups.frontier() != END_OF_TIME {
            for due in groups.due()? {
                let state = groups.value(due.entry);
                self.merger.load(&mut ByteList::default(), state, overflow, due.entry.group(), Access::Take)?;
                groups.remove(due.entry)?;
            }
        }
        self.for_each_counted(tables, |_, counted, tables| counted.expire(tables))
    }
}

impl Operator for QuantileAggregate {
    fn tables(&self) -> Vec<TableSpec> {
        let counted: usize = self.counted.iter().map(|(_, values)| values.table_count()).sum();
        let mut tables = self.emitted.tables_with(1 + counted);
        tables.insert(EmittedRows::TABLE_COUNT + 1, TableSpec::default());
        tables
    }

    fn partition_key(&self, _: usize) -> Option<&RowCodec> {
        Some(&self.emitted.key_codec)
    }

    fn process(&self, inputs: Vec<Changes>, state: &mut [StateTable], context: &mut Context) -> Result<Changes> {
        let (emitted, tables) = state.split_at_mut(EmittedRows::TABLE_COUNT);
        let partial = concat_batches(&self.aggregation.partial, &Changes::merged(inputs).inserted)?;
        let keys = self.emitted.key_codec.encode(&partial)?;
        let groups = self.emitted.touched(&partial, &keys);
        self.add(&partial, &groups, tables)?;
        let changes = self.emitted.update(&groups, emitted, context.may_defer, |keys| self.evaluate(keys, tables))?;
        self.expire(tables)?;
        Ok(changes)
    }

    /// Format 1 has the state of an [`UpdatingAggregate`](super::UpdatingAggregate), with whole lists of values.
    fn migrate(&self, saved: &mut StateReader, state: &mut [StateTable], _: &mut Context) -> Result<()> {
        let (emitted, tables) = state.split_at_mut(EmittedRows::TABLE_COUNT);
        let aggregation = &self.aggregation;
        let format_1::UpdatingState { has_started, partial, mut results } =
            format_1::read_updating(saved, aggregation)?;
        let keys = self.emitted.key_codec.encode(&partial)?;
        self.add(&partial, &self.emitted.touched(&partial, &keys), tables)?;
        if has_started && aggregation.key_count() == 0 && results.num_rows() == 0 {
            results = aggregation.result_of_no_rows()?;
        }
        self.emitted.restore(&aggregation.with_statistics(results)?, emitted)
    }

    fn is_materialized(&self) -> bool {
        self.emitted.is_whole()
    }

    fn result_of(&self, entries: &[(&[u8], &[u8])]) -> Result<Vec<RecordBatch>> {
        Ok(vec![self.emitted.rows(entries.iter().copied())?])
    }
}
