//! An aggregate of rows that may be retracted. It keeps none of the rows, and a change costs the same in any group.
//!
//! Counts, sums, means and variances subtract what is retracted. The other calls count the copies of each value, in
//! order. Each batch is first reduced to a **summary**, on any core, so that a few hot groups are not the work of one.
//! A summary has the keys, a column with the state of the [`sums`], and one of counted values for each set of them.
//!
//! | Tables | Value |
//! |---|---|
//! | Those of [`EmittedRows`] | |
//! | Sums | The state of the [`sums`] |
//! | For each set of values, those of [`CountedValues`] | |
//! | After each of those, the sums of its distinct values, if any | The state of those sums |
//!
//! All have the group's keys as their key, and the closing column as their timer.

mod calls;
mod exact_sum;
mod formula;
mod selection;
mod sums;

use std::ops::Range;
use std::sync::Arc;

use arrow::array::{ArrayRef, AsArray, LargeBinaryArray, RecordBatch, UInt32Array};
use arrow::compute::{concat_batches, take_arrays};
use arrow::datatypes::{DataType, Field, Schema, SchemaRef};
use datafusion_physical_expr::PhysicalExprRef;
use weir_core::batch::batch_of;
use weir_core::row_codec::RowCodec;
use weir_core::state::StateReader;
use weir_core::{Changes, Error, Result};

use self::calls::{Calls, Reading, Source, ValueSet};
use self::selection::Selection;
use self::sums::Sums;
use super::Aggregation;
use super::byte_list::ByteList;
use super::counted::{self, Counted, End};
use super::emitted::{EmittedRows, GroupResults, TouchedGroups};
use super::group_ids::group_rows;
use crate::recompute::RowsAndResult;
use crate::state::{Key, RowsByKey, StateTable, TableSpec};
use crate::{Context, Operator, TimeColumn, Workers};

/// A larger batch has several summaries.
const MAX_ROWS_PER_SUMMARY: usize = 32 << 10;

/// What a [`RetractingAggregate`] computes.
#[derive(Clone, Debug)]
pub struct RetractingSpec {
    /// The columns that the aggregation reads, as expressions over the input. They must not fail or be volatile.
    pub columns: Vec<PhysicalExprRef>,
    /// The schema of those columns.
    pub schema: SchemaRef,
    /// The keys and the calls.
    pub aggregation: Arc<Aggregation>,
    /// One of the keys. A group is freed once the frontier has passed it.
    pub closing: Option<TimeColumn>,
}

impl RetractingSpec {
    /// Whether every call can be kept up to date. One that depends on the order of the rows cannot, for example.
    pub fn is_supported(&self) -> Result<bool> {
        Ok(Calls::of(self)?.is_some())
    }

    /// Whether some call needs each value of a group, so that its state grows with the rows.
    pub fn keeps_values(&self) -> Result<bool> {
        Ok(Calls::of(self)?.is_some_and(|calls| !calls.sets.is_empty()))
    }

    fn first_equal_column(&self, column: usize) -> usize {
        self.columns.iter().position(|other| **other == *self.columns[column]).unwrap_or(column)
    }
}

/// Whenever a group's result changes, retracts the old row and emits the new one. It takes inserts and deletes.
pub struct RetractingAggregate {
    spec: RetractingSpec,
    calls: Calls,
    emitted: EmittedRows,
    summary_schema: SchemaRef,
    /// For each set, where its tables are among those that follow the sums.
    set_tables: Vec<Range<usize>>,
}

impl RetractingAggregate {
    /// `spec` must be [supported](RetractingSpec::is_supported).
    pub fn new(spec: RetractingSpec) -> Result<Self> {
        let calls = Calls::of(&spec)?.ok_or_else(|| Error::internal("an aggregate cannot take retractions"))?;
        let mut fields = spec.aggregation.keys.fields().to_vec();
        fields.resize(fields.len() + 1 + calls.sets.len(), Field::new("", DataType::LargeBinary, false).into());
        let mut set_tables: Vec<Range<usize>> = Vec::new();
        for set in &calls.sets {
            let start = set_tables.last().map_or(0, |tables| tables.end);
            set_tables.push(start..start + set.values.table_count() + usize::from(set.distinct_sums.is_some()));
        }
        let emitted = EmittedRows::new(&spec.aggregation, spec.closing.clone())?;
        Ok(Self { spec, calls, emitted, summary_schema: Schema::new(fields).into(), set_tables })
    }

    fn summarize(&self, batch: &RecordBatch) -> Result<RecordBatch> {
        let row_count = batch.num_rows();
        let mut columns: Vec<ArrayRef> = Vec::new();
        for (index, expression) in self.spec.columns.iter().enumerate() {
            let evaluated = columns.get(self.spec.first_equal_column(index)).cloned();
            columns.push(evaluated.map_or_else(|| expression.evaluate(batch)?.into_array(row_count), Ok)?);
        }
        let keys = &columns[..self.spec.aggregation.key_count()];
        let ids = group_rows(keys, row_count)?;
        let group_count = ids.first_rows.len();
        let groups = RowsByKey::new(&Vec::from_iter(ids.ids.iter().map(|&id| id as u32)), group_count);

        let mut summary = take_arrays(keys, &UInt32Array::from(ids.first_rows), None)?;
        summary.push(Arc::new(LargeBinaryArray::from_iter_values(self.calls.sums.states_of(&columns, &groups).iter())));
        for set in &self.calls.sets {
            let selected: Vec<ArrayRef> = set.selection.columns.iter().map(|&column| columns[column].clone()).collect();
            let values = set.values.encode(&selected)?;
            let passing = set.selection.passing(&columns);
            let mut rows = Vec::new();
            summary.push(counted::column_of(group_count, |group, items| {
                let rows = Selection::among(groups.of(group), passing.as_ref(), &mut rows);
                items.extend(rows.iter().map(|&row| Counted::new(values.row(row as usize), 1)));
                counted::consolidate(items);
                Ok(())
            })?);
        }
        batch_of(&self.summary_schema, summary, group_count)
    }

    fn summarize_all(&self, batches: Vec<RecordBatch>, workers: &Workers) -> Result<Vec<RecordBatch>> {
        let mut pieces = Vec::new();
        for batch in batches {
            for start in (0..batch.num_rows()).step_by(MAX_ROWS_PER_SUMMARY) {
                pieces.push(batch.slice(start, MAX_ROWS_PER_SUMMARY.min(batch.num_rows() - start)));
            }
        }
        workers.try_map(pieces, |batch| self.summarize(&batch))
    }

    /// Applies a `summary`, whose first `deleted_count` rows stand for deletes, to the tables from the sums on.
    fn apply(
        &self,
        summary: &RecordBatch,
        deleted_count: usize,
        groups: &TouchedGroups,
        tables: &mut [StateTable],
    ) -> Result<()> {
        let (sums, set_tables) = tables.split_at_mut(1);
        let changes_in = |column: usize, group: usize| {
            let bytes = self.spec.aggregation.after_keys(summary)[column].as_binary::<i64>();
            let sign = move |row: usize| if row < deleted_count { -1 } else { 1 };
            groups.rows.of(group).iter().map(move |&row| (bytes.value(row as usize), sign(row as usize)))
        };
        self.calls.sums.add(groups, &mut sums[0], |group| changes_in(0, group))?;

        for (index, set) in self.calls.sets.iter().enumerate() {
            let tables = &mut set_tables[self.set_tables[index].clone()];
            let mut distinct = DistinctChanges::default();
            set.values.add(
                groups,
                tables,
                |group, items| changes_in(1 + index, group).try_for_each(|(it, sign)| counted::read(it, sign, items)),
                |group, value, is_new| {
                    if set.distinct_sums.is_some() {
                        distinct.values.push(value);
                        distinct.places.push(2 * group as u32 + u32::from(is_new));
                    }
                },
            )?;
            if let Some(sums) = &set.distinct_sums {
                distinct.apply(set, sums, groups, &mut tables[set.values.table_count()])?;
            }
        }
        Ok(())
    }

    /// The results of the groups with these `keys`, from the tables from the sums on.
    fn evaluate(&self, keys: &[Key], tables: &mut [StateTable]) -> Result<GroupResults> {
        let (sums, set_tables) = tables.split_at_mut(1);
        let GroupResults { has_rows, columns: sums } = evaluate_sums(&self.calls.sums, keys, &mut sums[0])?;
        let mut columns = Vec::new();
        for (source, field) in self.calls.sources.iter().zip(self.emitted.value_fields()) {
            columns.push(match *source {
                Source::Sums(index) => sums[index].clone(),
                Source::Set(index, reading) => {
                    let tables = &mut set_tables[self.set_tables[index].clone()];
                    read_set(&self.calls.sets[index], reading, keys, tables, field.data_type())?
                }
            });
        }
        Ok(GroupResults { has_rows, columns })
    }

    fn expire(&self, tables: &mut [StateTable]) -> Result<()> {
        let (sums, set_tables) = tables.split_at_mut(1);
        for (set, range) in self.calls.sets.iter().zip(&self.set_tables) {
            let (values, distinct_sums) = set_tables[range.clone()].split_at_mut(set.values.table_count());
            set.values.expire(values)?;
            distinct_sums.iter_mut().try_for_each(StateTable::expire)?;
        }
        sums[0].expire()
    }
}

/// The values that have entered or left a set.
#[derive(Default)]
struct DistinctChanges {
    values: ByteList,
    /// For each, twice the index of its group, and one more if it has entered.
    places: Vec<u32>,
}

impl DistinctChanges {
    fn apply(&self, set: &ValueSet, sums: &Sums, groups: &TouchedGroups, table: &mut StateTable) -> Result<()> {
        let values = set.values.decode(self.values.iter())?;
        let states = sums.states_of(&[values], &RowsByKey::new(&self.places, 2 * groups.keys.len()));
        sums.add(groups, table, |group| [(states.get(2 * group + 1), 1), (states.get(2 * group), -1)].into_iter())
    }
}

fn evaluate_sums(sums: &Sums, keys: &[Key], table: &mut StateTable) -> Result<GroupResults> {
    let entries = table.find_all(keys)?;
    let states: Vec<Option<&[u8]>> = entries.into_iter().map(|entry| entry.map(|entry| table.value(entry))).collect();
    Ok(GroupResults { has_rows: states.iter().map(Option::is_some).collect(), columns: sums.evaluate(&states)? })
}

fn read_set(
    set: &ValueSet,
    reading: Reading,
    keys: &[Key],
    tables: &mut [StateTable],
    result_type: &DataType,
) -> Result<ArrayRef> {
    match (reading, &set.distinct_sums) {
        (Reading::Least, _) => set.values.value_at(End::Least, keys, &mut tables[0]),
        (Reading::Greatest, _) => set.values.value_at(End::Greatest, keys, &mut tables[0]),
        (Reading::DistinctCount, _) => set.values.distinct_count(keys, &mut tables[0]),
        (Reading::DistinctList, _) => set.values.distinct_list(keys, &mut tables[0], result_type),
        (Reading::Statistics, _) => set.values.statistics(keys, tables),
        (Reading::DistinctSum(index), Some(sums)) => {
            Ok(evaluate_sums(sums, keys, &mut tables[set.values.table_count()])?.columns.swap_remove(index))
        }
        (Reading::DistinctSum(_), None) => Err(Error::internal("a set of values lacks its sums")),
    }
}

impl Operator for RetractingAggregate {
    fn tables(&self) -> Vec<TableSpec> {
        self.emitted.tables_with(1 + self.set_tables.last().map_or(0, |tables| tables.end))
    }

    fn pre_aggregate(&self, input: Changes, workers: &Workers) -> Result<Changes> {
        let deleted = self.summarize_all(input.deleted, workers)?;
        Ok(Changes { deleted, inserted: self.summarize_all(input.inserted, workers)? })
    }

    fn partition_key(&self, _: usize) -> Option<&RowCodec> {
        Some(&self.emitted.key_codec)
    }

    fn process(&self, inputs: Vec<Changes>, state: &mut [StateTable], context: &mut Context) -> Result<Changes> {
        let (emitted, tables) = state.split_at_mut(EmittedRows::TABLE_COUNT);
        let input = Changes::merged(inputs);
        let summary = concat_batches(&self.summary_schema, input.batches())?;
        let keys = self.emitted.key_codec.encode(&summary)?;
        let groups = self.emitted.touched(&summary, &keys);
        self.apply(&summary, input.deleted.iter().map(RecordBatch::num_rows).sum(), &groups, tables)?;
        let changes = self.emitted.update(&groups, emitted, context.may_defer, |keys| self.evaluate(keys, tables))?;
        self.expire(tables)?;
        Ok(changes)
    }

    /// Format 1 has the rows themselves, and the result that a batch query gave for them.
    fn migrate(&self, saved: &mut StateReader, state: &mut [StateTable], _: &mut Context) -> Result<()> {
        let (emitted, tables) = state.split_at_mut(EmittedRows::TABLE_COUNT);
        let RowsAndResult { inputs, result, .. } = RowsAndResult::read(saved, 1)?;
        for summary in self.summarize_all(inputs, &Workers::new(1, 0))? {
            let keys = self.emitted.key_codec.encode(&summary)?;
            self.apply(&summary, 0, &self.emitted.touched(&summary, &keys), tables)?;
        }
        self.emitted.restore(&self.spec.aggregation.with_statistics(result)?, emitted)
    }

    fn is_materialized(&self) -> bool {
        self.emitted.is_whole()
    }

    fn result_of(&self, entries: &[(&[u8], &[u8])]) -> Result<Vec<RecordBatch>> {
        Ok(vec![self.emitted.rows(entries.iter().copied())?])
    }
}
