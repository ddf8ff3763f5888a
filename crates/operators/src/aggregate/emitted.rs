//! The row that was last emitted for each group, for the aggregates whose old results cannot be worked out again.
//!
//! | Table | Key | Value | Timer |
//! |---|---|---|---|
//! | Results | The group's keys | 1, and then the encoded results of the calls | The closing column |
//! | [`DeferredKeys`] | | | |

use std::iter::repeat_n;

use arrow::array::{ArrayRef, RecordBatch};
use arrow::datatypes::{Fields, SchemaRef};
use weir_core::batch::{batch_of, times};
use weir_core::row_codec::{EncodedRows, RowCodec};
use weir_core::{ChangeKind, Changes, Result};

use super::Aggregation;
use super::byte_list::ByteList;
use super::grouping::tables_of;
use crate::TimeColumn;
use crate::deferred::DeferredKeys;
use crate::state::{DistinctKeys, EntryId, Key, RowsByKey, StateTable, TableSpec};

/// So many groups are evaluated together.
const GROUPS_PER_BATCH: usize = 8192;

/// What a value starts with. It tells a row with no calls from an entry that has just been made.
const EMITTED: [u8; 1] = [1];

/// The groups that have rows in one batch.
pub struct TouchedGroups<'a> {
    pub keys: Vec<Key<'a>>,
    /// The rows of each.
    pub rows: RowsByKey,
    /// The value of the closing column for each, if there is one.
    times: Vec<i64>,
}

impl TouchedGroups<'_> {
    /// Has an `entry` of the `group` with this index expire with it.
    #[inline]
    pub fn set_timer(&self, table: &mut StateTable, group: usize, entry: EntryId) {
        if let Some(&time) = self.times.get(group) {
            table.set_timer(entry, time);
        }
    }
}

/// The results of some groups as they stand.
pub struct GroupResults {
    /// A group with no rows leaves the result, unless there are no keys.
    pub has_rows: Vec<bool>,
    /// One for each call, with a value for every group.
    pub columns: Vec<ArrayRef>,
}

/// Rows of the result, encoded.
#[derive(Default)]
struct StoredRows<'a> {
    keys: Vec<&'a [u8]>,
    values: ByteList,
}

/// Compares the results of groups with those that it has emitted.
pub struct EmittedRows {
    /// For any batch that starts with the keys.
    pub key_codec: RowCodec,
    value_codec: RowCodec,
    schema: SchemaRef,
    closing: Option<TimeColumn>,
}

impl EmittedRows {
    pub const TABLE_COUNT: usize = 2;

    /// `closing` is one of the keys.
    pub fn new(aggregation: &Aggregation, closing: Option<TimeColumn>) -> Result<Self> {
        let schema = aggregation.output.clone();
        let key_codec = RowCodec::for_keys(&schema, 0..aggregation.key_count())?;
        let value_codec = RowCodec::for_columns(&schema, aggregation.key_count()..schema.fields().len())?;
        Ok(Self { key_codec, value_codec, schema, closing })
    }

    /// Its tables, and then `count` more whose entries expire with their groups.
    pub fn tables_with(&self, count: usize) -> Vec<TableSpec> {
        let frontier = self.closing.as_ref().map(|closing| closing.frontier.clone());
        let by_group = TableSpec { frontier, tracks_changes: false };
        [by_group.clone(), DeferredKeys::table()].into_iter().chain(repeat_n(by_group, count)).collect()
    }

    /// The columns of the result that follow the keys.
    pub fn value_fields(&self) -> &Fields {
        self.value_codec.schema().fields()
    }

    /// Whether it holds the whole result. With a closing column, the groups of closed windows have been freed.
    pub fn is_whole(&self) -> bool {
        self.closing.is_none()
    }

    /// The groups of `batch`, whose encoded `keys` these are.
    pub fn touched<'a>(&self, batch: &RecordBatch, keys: &'a EncodedRows) -> TouchedGroups<'a> {
        let distinct = DistinctKeys::of_rows(keys);
        let mut first_times = Vec::new();
        if let Some(closing) = &self.closing {
            let times = times(batch, closing.column);
            first_times.extend(distinct.first_rows.iter().map(|&row| times[row as usize]));
        }
        TouchedGroups { rows: distinct.rows_by_key(), keys: distinct.keys, times: first_times }
    }

    /// The changes to the results of the `touched` groups and of deferred ones. Frees the groups that are final.
    pub fn update(
        &self,
        touched: &TouchedGroups,
        tables: &mut [StateTable],
        may_defer: bool,
        mut evaluate: impl FnMut(&[Key]) -> Result<GroupResults>,
    ) -> Result<Changes> {
        let [results, deferred] = tables_of(tables)?;
        let mut keys = touched.keys.clone();
        let has_no_keys = self.key_codec.column_count() == 0;
        let only_key = Key::new(&[]);
        if has_no_keys && keys.is_empty() && results.owns(only_key) && results.find(only_key)?.is_none() {
            keys.push(only_key);
        }
        let mut changes = Changes::default();
        if may_defer && self.closing.is_none() {
            DeferredKeys::add(deferred, &keys)?;
            return Ok(changes);
        }

        // With a closing column none were deferred, so the groups keep their indices.
        let deferred = DeferredKeys::take(deferred)?;
        for (chunk, keys) in deferred.with(keys).chunks(GROUPS_PER_BATCH).enumerate() {
            let GroupResults { has_rows, columns } = evaluate(keys)?;
            let values = self.value_codec.encode_columns(&columns, keys.len())?;
            let mut deleted = StoredRows::default();
            let mut inserted = StoredRows::default();
            results.for_each_entry(keys, &[], |results, index, mut entry| {
                let new = (has_rows[index] || has_no_keys).then(|| values.row(index));
                let old = results.value(entry).strip_prefix(&EMITTED);
                if old.is_some() && old != new {
                    deleted.keys.push(keys[index].bytes());
                    deleted.values.push(results.value(entry));
                }
                let Some(value) = new else { return results.remove(entry) };
                if old != new {
                    inserted.keys.push(keys[index].bytes());
                    inserted.values.push(&EMITTED);
                    inserted.values.extend_last(value);
                    results.set_value(&mut entry, inserted.values.last())?;
                    touched.set_timer(results, chunk * GROUPS_PER_BATCH + index, entry);
                }
                Ok(())
            })?;
            for (kind, rows) in [(ChangeKind::Delete, deleted), (ChangeKind::Insert, inserted)] {
                changes.push(kind, self.rows(rows.keys.iter().copied().zip(rows.values.iter()))?);
            }
        }
        results.expire()?;
        Ok(changes)
    }

    /// Notes that the rows of `result` have been emitted.
    pub fn restore(&self, result: &RecordBatch, tables: &mut [StateTable]) -> Result<()> {
        let keys = self.key_codec.encode(result)?;
        let values = self.value_codec.encode(result)?;
        let groups = self.touched(result, &keys);
        tables[0].for_each_entry(&groups.keys, &EMITTED, |results, group, mut entry| {
            let value = values.row(groups.rows.of(group)[0] as usize);
            results.splice(&mut entry, EMITTED.len()..EMITTED.len(), value.len())?.copy_from_slice(value);
            groups.set_timer(results, group, entry);
            Ok(())
        })
    }

    /// The rows that some `entries` of its first table make.
    pub fn rows<'a>(&self, entries: impl Iterator<Item = (&'a [u8], &'a [u8])> + Clone) -> Result<RecordBatch> {
        let keys = self.key_codec.decode(entries.clone().map(|(key, _)| key))?;
        let values = self.value_codec.decode_columns(entries.map(|(_, value)| &value[EMITTED.len()..]))?;
        batch_of(&self.schema, [keys.columns(), &values].concat(), keys.num_rows())
    }
}
