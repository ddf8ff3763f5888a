//! Marks the first row of each group with each value, so that `count(DISTINCT x)` is a plain count of the marked rows.
//!
//! An updating aggregate would read and store all the distinct values of a group at each change.
//!
//! There is a table for each [`DistinctColumn`]. An entry's key is the group's keys and then a value. Its value has a
//! bit for each filter that has let the pair pass, as a little-endian number. Its timer is the closing column.

use std::sync::Arc;

use arrow::array::{Array, AsArray, BooleanArray, RecordBatch};
use arrow::buffer::BooleanBuffer;
use arrow::datatypes::SchemaRef;
use weir_core::batch::{batch_of, times};
use weir_core::row_codec::{EncodedRows, RowCodec};
use weir_core::state::StateReader;
use weir_core::{ChangeKind, Changes, Result, short_bytes};

use super::format_1;
use crate::state::{Key, KeyGroup, StateTable, TableSpec};
use crate::{Context, Operator, TimeColumn};

/// A column whose distinct values some aggregates take.
#[derive(Clone, Debug)]
pub struct DistinctColumn {
    /// The index of the column.
    pub value: usize,
    /// The boolean column that is the `FILTER` of each of those aggregates. There are at most 64.
    pub filters: Vec<usize>,
}

/// Passes on the rows of an append-only input, with each filter set to false for a value that it has let pass before.
pub struct DistinctFilter {
    columns: Vec<DistinctColumn>,
    /// For each of `columns`, encodes the keys and the value.
    pair_codecs: Vec<RowCodec>,
    /// Encodes the keys, if rows are partitioned by those alone. If not, they are partitioned by their one pair.
    key_codec: Option<RowCodec>,
    /// For each of `columns`, encodes just the value.
    value_codecs: Vec<RowCodec>,
    closing: Option<TimeColumn>,
}

/// The keys of each row of a batch, and the key group that those put it in.
struct GroupKeys {
    encoded: EncodedRows,
    key_groups: Vec<KeyGroup>,
}

impl DistinctFilter {
    /// For batches of `input` that start with `key_count` group keys, of which `closing` is one.
    ///
    /// Unless it `keeps_order` among the rows of a group, it may spread even one group over all cores.
    pub fn new(
        input: &SchemaRef,
        key_count: usize,
        columns: Vec<DistinctColumn>,
        closing: Option<TimeColumn>,
        keeps_order: bool,
    ) -> Result<Self> {
        let pair_codec = |column: &DistinctColumn| RowCodec::for_keys(input, (0..key_count).chain([column.value]));
        let pair_codecs = columns.iter().map(pair_codec).collect::<Result<_>>()?;
        let is_by_keys = keeps_order || columns.len() != 1;
        let key_codec = is_by_keys.then(|| RowCodec::for_keys(input, 0..key_count)).transpose()?;
        let value_codec = |column: &DistinctColumn| RowCodec::for_keys(input, [column.value]);
        let value_codecs = columns.iter().map(value_codec).collect::<Result<_>>()?;
        Ok(Self { columns, pair_codecs, key_codec, value_codecs, closing })
    }

    /// The keys of the rows of `batch`, if rows are partitioned by their keys alone.
    fn group_keys(&self, batch: &RecordBatch) -> Result<Option<GroupKeys>> {
        let Some(codec) = &self.key_codec else { return Ok(None) };
        let encoded = codec.encode(batch)?;
        Ok(Some(GroupKeys { key_groups: encoded.iter().map(|key| Key::new(key).group()).collect(), encoded }))
    }

    /// Notes that the pair of each row of `batch` has passed the filters in its `bits`, and leaves there only
    /// those that it had not passed before. The `pairs` are those of the column with this `index`.
    fn note_pairs(
        &self,
        index: usize,
        pairs: &EncodedRows,
        batch: &RecordBatch,
        group_keys: Option<&GroupKeys>,
        bits: &mut [u64],
        table: &mut StateTable,
    ) -> Result<()> {
        let rows: Vec<usize> = (0..bits.len()).filter(|&row| bits[row] != 0).collect();
        let key_of = |&row: &usize| match group_keys {
            Some(keys) => Key::in_group(keys.key_groups[row], pairs.row(row)),
            None => Key::new(pairs.row(row)),
        };
        let keys: Vec<Key> = rows.iter().map(key_of).collect();
        let windows = self.closing.as_ref().map(|closing| times(batch, closing.column));
        let width = self.columns[index].filters.len().div_ceil(8);
        table.for_each_entry(&keys, &[0; 8][..width], |table, position, entry| {
            let row = rows[position];
            let passed = table.value(entry).iter().rfold(0, |passed, &byte| passed << 8 | u64::from(byte));
            bits[row] &= !passed;
            if bits[row] != 0 {
                short_bytes::copy(&(passed | bits[row]).to_le_bytes()[..width], table.value_mut(entry));
                if let Some(windows) = &windows {
                    table.set_timer(entry, windows[row]);
                }
            }
            Ok(())
        })
    }

    /// Sets the filters of `batch`.
    fn mark(&self, batch: &RecordBatch, state: &mut [StateTable]) -> Result<RecordBatch> {
        let group_keys = self.group_keys(batch)?;
        let mut marked = batch.columns().to_vec();
        for (index, (column, table)) in self.columns.iter().zip(state).enumerate() {
            let mut bits = vec![0_u64; batch.num_rows()];
            for (bit, &filter) in column.filters.iter().enumerate() {
                let filter = batch.column(filter).as_boolean();
                let passes =
                    filter.nulls().map_or_else(|| filter.values().clone(), |nulls| filter.values() & nulls.inner());
                for row in passes.set_indices() {
                    bits[row] |= 1 << bit;
                }
            }
            let pairs = match &group_keys {
                Some(keys) => keys.encoded.joined(&self.value_codecs[index].encode(batch)?),
                None => self.pair_codecs[index].encode(batch)?,
            };
            self.note_pairs(index, &pairs, batch, group_keys.as_ref(), &mut bits, table)?;
            for (bit, &filter) in column.filters.iter().enumerate() {
                let is_first_pass = BooleanBuffer::collect_bool(bits.len(), |row| bits[row] >> bit & 1 == 1);
                marked[filter] = Arc::new(BooleanArray::new(is_first_pass, None));
            }
        }
        batch_of(batch.schema_ref(), marked, batch.num_rows())
    }
}

impl Operator for DistinctFilter {
    fn tables(&self) -> Vec<TableSpec> {
        let frontier = self.closing.as_ref().map(|closing| closing.frontier.clone());
        vec![TableSpec { frontier, ..TableSpec::default() }; self.columns.len()]
    }

    fn partition_key(&self, _: usize) -> Option<&RowCodec> {
        self.key_codec.as_ref().or(self.pair_codecs.first())
    }

    fn process(&self, inputs: Vec<Changes>, state: &mut [StateTable], _: &mut Context) -> Result<Changes> {
        let mut changes = Changes::default();
        for batch in Changes::all_inserted(inputs) {
            changes.push(ChangeKind::Insert, self.mark(&batch, state)?);
        }
        for table in state {
            table.expire()?;
        }
        Ok(changes)
    }

    /// Format 1 has, for each window and then for each column, a batch of pairs and the bits of each.
    fn migrate(&self, saved: &mut StateReader, state: &mut [StateTable], _: &mut Context) -> Result<()> {
        for _ in 0..saved.count()? {
            saved.number()?;
            format_1::expect(saved.count()? == self.columns.len())?;
            for (index, table) in state.iter_mut().enumerate() {
                let schema = self.pair_codecs[index].schema();
                let pairs = format_1::checked(saved.batch()?, schema)?;
                let mut bits = saved.list(|saved| Ok(saved.number()? as u64))?;
                format_1::expect(bits.len() == pairs.num_rows())?;
                let encoded = RowCodec::for_keys(schema, 0..pairs.num_columns())?.encode(&pairs)?;
                self.note_pairs(index, &encoded, &pairs, self.group_keys(&pairs)?.as_ref(), &mut bits, table)?;
            }
        }
        Ok(())
    }
}
