//! Turns rows of input into changes to the items of their partitions, and applies those.

use arrow::array::{Array, RecordBatch};
use weir_core::batch::{batch_of, times};
use weir_core::row_codec::EncodedRows;
use weir_core::state::StateReader;
use weir_core::{Changes, Result};

use super::reach::Reaches;
use super::stretches::{Item, Items, Loader, Stretches};
use super::summaries::{MIN_SUMMARIZED_ROWS, Summaries};
use super::{BATCH_ROWS, Evaluation, HEADER_BYTES, IS_STALE, NUMBER_BYTES, Partition, UpdatingOver};
use crate::over::call::evaluate;
use crate::recompute::RowsAndResult;
use crate::sort::{compare, sort_rows};
use crate::state::{DistinctKeys, Key, SortedMap, StateTable};
use crate::value_reader::ValueReader;

/// The parts of the items for the rows of one batch.
struct EncodedInput {
    partition_keys: EncodedRows,
    sort_keys: EncodedRows,
    rows: EncodedRows,
    /// Those of the first row, then those of the second, and so on.
    flags: Vec<u8>,
}

/// Some partitions that are evaluated together.
struct Loaded<'a> {
    loader: Loader<'a>,
    partitions: Vec<Partition<'a>>,
    stretches: Stretches,
}

impl UpdatingOver {
    fn encode(&self, batch: &RecordBatch) -> Result<EncodedInput> {
        let order = self.spec.order.iter().map(|by| evaluate(&by.expr, batch));
        let mut flags = vec![1; self.flag_count * batch.num_rows()];
        for (index, call) in self.calls.iter().filter(|call| call.counts_values()).enumerate() {
            if let Some(nulls) = call.typed.input(batch)?.arguments[0].logical_nulls() {
                for (flags, has_value) in flags.chunks_mut(self.flag_count).zip(&nulls) {
                    flags[index] = has_value.into();
                }
            }
        }
        Ok(EncodedInput {
            partition_keys: self.input.partition_key.encode(batch)?,
            sort_keys: self.order.encode_columns(&order.collect::<Result<Vec<_>>>()?, batch.num_rows())?,
            rows: self.rows.encode(batch)?,
            flags,
        })
    }

    /// Adds to `items` one for a `row` of the input. With the number 0, it is a delete.
    #[inline]
    fn push_item(&self, input: &EncodedInput, row: usize, number: u64, items: &mut Items) {
        let number_bytes = number.to_be_bytes();
        let mut rest = [&number_bytes[..], input.rows.row(row)];
        if self.spec.is_input_updating {
            rest.reverse();
        }
        let flags = &input.flags[row * self.flag_count..][..self.flag_count];
        items.push_parts(input.sort_keys.row(row), rest, flags, number == 0);
    }

    /// The part of an item's key that starts with its row.
    #[inline]
    pub(super) fn row_of<'a>(&self, item: Item<'a>) -> &'a [u8] {
        &item.key[item.sort_key.len() + if self.spec.is_input_updating { 0 } else { NUMBER_BYTES }..]
    }

    /// Sets `changes` to what some `rows` of one partition do to it, in order. Those before `delete_count` are deletes.
    /// Inserts get the numbers after `number`, which becomes the last of them.
    fn sort_changes(
        &self,
        input: &EncodedInput,
        rows: &mut [u32],
        delete_count: usize,
        number: &mut u64,
        changes: &mut Items,
    ) {
        let order_by = |parts: &EncodedRows, a: u32, b: u32| compare(parts.row(a as usize), parts.row(b as usize));
        let is_updating = self.spec.is_input_updating;
        sort_rows(rows, &input.sort_keys, |a, b| {
            order_by(&input.sort_keys, a, b)
                .then_with(|| if is_updating { order_by(&input.rows, a, b) } else { a.cmp(&b) })
        });
        changes.clear();
        for copies in rows.chunk_by(|&a, &b| is_updating && order_by(&input.rows, a, b).is_eq()) {
            let deletes = copies.iter().filter(|&&row| (row as usize) < delete_count).count();
            let inserts = copies.len() - deletes;
            for _ in inserts..deletes {
                self.push_item(input, copies[0] as usize, 0, changes);
            }
            for _ in deletes..inserts {
                *number += 1;
                self.push_item(input, copies[0] as usize, *number, changes);
            }
        }
    }

    /// Applies the rows of `batch`, of which the first `delete_count` are deletes.
    pub(super) fn apply(
        &self,
        batch: &RecordBatch,
        delete_count: usize,
        table: &mut StateTable,
        summary_table: &mut StateTable,
    ) -> Result<Changes> {
        let input = self.encode(batch)?;
        let keys = DistinctKeys::of_rows(&input.partition_keys);
        let mut rows_by_key = keys.rows_by_key();
        let times = self.spec.closing.as_ref().map(|closing| times(batch, closing.column));
        let loader = Loader::new(&self.order, &self.reaches);
        let mut loaded = Loaded { loader, partitions: Vec::new(), stretches: Stretches::default() };
        let mut changes = Items::default();
        let mut results = Vec::new();
        table.for_each_entry(&keys.keys, &[0; HEADER_BYTES], |table, key, entry| {
            if let Some(times) = &times {
                table.set_timer(entry, times[keys.first_rows[key] as usize]);
            }
            let partition = Partition { key: keys.keys[key], rows: SortedMap::new(entry, HEADER_BYTES) };
            let mut number = ValueReader::new(partition.rows.header(table)).number()? as u64;
            let rows = &mut rows_by_key.rows[rows_by_key.starts[key] as usize..rows_by_key.starts[key + 1] as usize];
            self.sort_changes(&input, rows, delete_count, &mut number, &mut changes);
            if changes.len() > 0 {
                partition.rows.header_mut(table)[..NUMBER_BYTES].copy_from_slice(&number.to_le_bytes());
                self.load(&partition, &changes, table, summary_table, &mut loaded)?;
            }
            loaded.partitions.push(partition);
            if loaded.stretches.rows.len() >= BATCH_ROWS || key + 1 == keys.keys.len() {
                results.push(self.update(&loaded.stretches, &mut loaded.partitions, table, summary_table)?);
                loaded.stretches.clear();
                for partition in loaded.partitions.drain(..) {
                    if partition.rows.is_empty(table) {
                        partition.delete(table, summary_table)?;
                    }
                }
            }
            Ok(())
        })?;
        Ok(Changes::merged(results))
    }

    /// Adds to `loaded` the stretches of its next `partition`, which has some `changes`.
    fn load(
        &self,
        partition: &Partition,
        changes: &Items,
        table: &mut StateTable,
        summary_table: &mut StateTable,
        loaded: &mut Loaded,
    ) -> Result<()> {
        let Loaded { loader, partitions, stretches } = loaded;
        let index = partitions.len();
        let map = &partition.rows;
        if std::mem::take(&mut map.header_mut(table)[IS_STALE]) != 0 {
            return Loader::new(&self.order, &Reaches::unbounded()).load(index, changes, map, table, stretches);
        }
        if !self.calls.iter().any(|call| call.evaluation == Evaluation::WideFold) {
            return loader.load(index, changes, map, table, stretches);
        }
        let mut summaries = Summaries::find(partition.key, summary_table)?;
        if let Some(summaries) = &mut summaries {
            summaries.invalidate(changes, summary_table)?;
        }
        if map.len(table) < MIN_SUMMARIZED_ROWS {
            return loader.load(index, changes, map, table, stretches);
        }
        let first_stretch = stretches.all.len();
        Loader::without_far_context(&self.order, &self.reaches).load(index, changes, map, table, stretches)?;
        let summaries = (summaries.as_ref(), summary_table);
        self.load_far_context(first_stretch, changes.get(0).key, (map, table), summaries, stretches)
    }

    /// Format 1 has the state of a [`Recompute`](crate::Recompute), whose result has all the rows too.
    pub(super) fn read_format_1(&self, saved: &mut StateReader, table: &mut StateTable) -> Result<()> {
        let result = RowsAndResult::read(saved, 1)?.result;
        if result.num_columns() != self.spec.output.fields().len() {
            return Err(ValueReader::damaged());
        }
        let mut columns = result.columns()[..self.spec.row_width()].to_vec();
        for key in &self.spec.computed_keys {
            columns.push(evaluate(key, &result)?);
        }
        let batch = batch_of(&self.spec.input, columns, result.num_rows())?;
        let input = self.encode(&batch)?;
        let results = self.results.encode(&result)?;
        let times = self.spec.closing.as_ref().map(|closing| times(&batch, closing.column));
        let mut items = Items::default();
        let keys = Key::of_each(&input.partition_keys);
        table.for_each_entry(&keys, &[0; HEADER_BYTES], |table, row, entry| {
            if let Some(times) = &times {
                table.set_timer(entry, times[row]);
            }
            let mut map = SortedMap::new(entry, HEADER_BYTES);
            let number = map.len(table) as u64 + 1;
            let header = map.header_mut(table);
            header[..NUMBER_BYTES].copy_from_slice(&number.to_le_bytes());
            header[IS_STALE] = 1;
            items.clear();
            self.push_item(&input, row, number, &mut items);
            let item = items.get(0);
            map.insert(table, item.key, &[item.value, results.row(row)].concat()).map(drop)
        })
    }
}
