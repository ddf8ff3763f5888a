//! The values of each group in order, each with the number of its copies.
//!
//! A group's entry is a [`SortedMap`] from a value, in the ordered encoding, to its count as an `i64`. In a
//! [sketch](items) the value's step follows, as another. If there are [`Statistics`], the map has this header:
//!
//! ```text
//! copies of all values: i64 | values that the last compression left: i64 | a cursor for each percentile
//! ```
//!
//! If a mode is wanted, a second table has another map for each group. Its keys are the complement of a count, as a
//! big-endian `u64`, and then the value that has that count. All other numbers are little-endian.

mod cursor;
mod items;
mod statistics;

use std::ops::Bound;
use std::sync::Arc;

use arrow::array::{ArrayRef, Int64Array, ListArray, UInt32Array};
use arrow::buffer::{NullBuffer, OffsetBuffer};
use arrow::compute::{cast, take};
use arrow::datatypes::DataType;
use weir_core::row_codec::{EncodedRows, RowCodec};
use weir_core::{Error, Result};

use self::cursor::{COUNT_BYTES, add_to};
pub use self::items::{Counted, column_of, consolidate, list_items, read};
use self::statistics::PickedValues;
pub use self::statistics::{Statistic, Statistics};
use super::byte_list::{ByteList, read_i64};
use super::emitted::TouchedGroups;
use crate::frontier::END_OF_TIME;
use crate::state::{Key, SortedMap, StateTable};

/// Where the parts of a header start, after the number of all copies.
const KEPT_OFFSET: usize = COUNT_BYTES;
const CURSORS_OFFSET: usize = 2 * COUNT_BYTES;

#[derive(Clone, Copy)]
pub enum End {
    Least,
    Greatest,
}

/// A value whose count has changed.
struct Recount<'a> {
    value: &'a [u8],
    old: i64,
    new: i64,
}

/// Keeps and reads the counted values of all groups.
pub struct CountedValues {
    /// A value may have several columns. All but the last only give it its place in the order.
    codec: RowCodec,
    statistics: Option<Arc<Statistics>>,
    empty_header: Vec<u8>,
    cursor_bytes: usize,
    /// What a map has for a value with no copies.
    empty_item: Vec<u8>,
    has_mode: bool,
}

impl CountedValues {
    pub fn new(codec: RowCodec) -> Self {
        let cursor_bytes = COUNT_BYTES + codec.fixed_width().unwrap_or(0);
        let empty_item = vec![0; COUNT_BYTES];
        Self { codec, statistics: None, empty_header: Vec::new(), cursor_bytes, empty_item, has_mode: false }
    }

    /// If `statistics` have an accuracy, no value may ever be retracted.
    pub fn for_statistics(statistics: Arc<Statistics>) -> Self {
        let plain = Self::new(statistics.codec.clone());
        let cursor_count = statistics.wanted.iter().filter(|&&statistic| statistic != Statistic::Mode).count();
        Self {
            empty_header: vec![0; CURSORS_OFFSET + cursor_count * plain.cursor_bytes],
            empty_item: vec![0; if statistics.accuracy.is_some() { 2 * COUNT_BYTES } else { COUNT_BYTES }],
            has_mode: statistics.wanted.contains(&Statistic::Mode),
            statistics: Some(statistics),
            ..plain
        }
    }

    pub fn has_statistics(&self) -> bool {
        self.statistics.is_some()
    }

    pub fn table_count(&self) -> usize {
        1 + usize::from(self.has_mode)
    }

    /// Encodes the values that `columns` make.
    pub fn encode(&self, columns: &[ArrayRef]) -> Result<EncodedRows> {
        match &self.statistics {
            Some(statistics) => statistics.encode(&columns[0]),
            None => self.codec.encode_columns(columns, columns[0].len()),
        }
    }

    /// The last column of some encoded `values`.
    pub fn decode<'a>(&self, values: impl Iterator<Item = &'a [u8]>) -> Result<ArrayRef> {
        Ok(self.codec.decode_columns(values)?.swap_remove(self.codec.column_count() - 1))
    }

    /// Adds to each of the `groups` the items that `gather` gives for its index, whose counts may be negative.
    ///
    /// `report` is told of each value that enters or leaves: its group's index, the value, and whether it enters.
    pub fn add<'a>(
        &self,
        groups: &TouchedGroups,
        tables: &mut [StateTable],
        mut gather: impl FnMut(usize, &mut Vec<Counted<'a>>) -> Result<()>,
        mut report: impl FnMut(usize, &[u8], bool),
    ) -> Result<()> {
        let (values, others) = tables.split_at_mut(1);
        let mut items = Vec::new();
        let mut recounts = Vec::new();
        values[0].for_each_entry(&groups.keys, &self.empty_header, |table, group, entry| {
            items.clear();
            gather(group, &mut items)?;
            consolidate(&mut items);
            let mut map = SortedMap::new(entry, self.empty_header.len());
            recounts.clear();
            map.update_sorted(table, &items, &self.empty_item, |item, stored| {
                let old = read_i64(stored);
                let new = (old + item.count).max(0);
                add_to(stored, new - old);
                if (old > 0) != (new > 0) {
                    report(group, item.value, new > 0);
                }
                recounts.push(Recount { value: item.value, old, new });
                new > 0
            })?;
            if let Some(statistics) = self.statistics.as_ref().filter(|_| !recounts.is_empty()) {
                self.update_header(map.header_mut(table), &recounts);
                self.compress_if_due(statistics, &mut map, table)?;
                if self.has_mode {
                    update_frequencies(&recounts, groups, group, &mut others[0])?;
                }
            }
            finish_entry(map, groups, group, table)
        })
    }

    fn update_header(&self, header: &mut [u8], recounts: &[Recount]) {
        let added = |recounts: &[Recount]| recounts.iter().map(|recount| recount.new - recount.old).sum();
        add_to(header, added(recounts));
        for cursor in header[CURSORS_OFFSET..].chunks_exact_mut(self.cursor_bytes) {
            let lesser = recounts.partition_point(|recount| recount.value < cursor::value_of(cursor));
            add_to(cursor, added(&recounts[..lesser]));
        }
    }

    /// Compresses a sketch once it has twice the values that it was last left with, so that each new one pays a share.
    fn compress_if_due(&self, statistics: &Statistics, map: &mut SortedMap, table: &mut StateTable) -> Result<()> {
        let length = map.len(table);
        let has_doubled = length as i64 > 2 * read_i64(&map.header(table)[KEPT_OFFSET..]);
        let Some(accuracy) = statistics.accuracy_for(length).filter(|_| has_doubled) else { return Ok(()) };
        let mut stored = ByteList::default();
        map.scan(table, Bound::Unbounded, |value, item| {
            stored.push(item);
            stored.extend_last(value);
            true
        })?;
        let mut items = Vec::with_capacity(length);
        for bytes in stored.iter() {
            let mut item = Counted::new(&bytes[self.empty_item.len()..], read_i64(bytes));
            item.step = read_i64(&bytes[COUNT_BYTES..]);
            items.push(item);
        }
        items::compress(&mut items, accuracy);

        map.clear(table)?;
        map.update_sorted(table, &items, &self.empty_item, |item, stored| {
            add_to(stored, item.count);
            add_to(&mut stored[COUNT_BYTES..], item.step);
            true
        })?;
        let header = map.header_mut(table);
        header[KEPT_OFFSET..].fill(0);
        add_to(&mut header[KEPT_OFFSET..], items.len() as i64);
        Ok(())
    }

    /// The map of each of `keys`, if it has values.
    fn maps(&self, keys: &[Key], table: &mut StateTable) -> Result<Vec<Option<SortedMap>>> {
        let map_in = |entry| SortedMap::new(entry, self.empty_header.len());
        Ok(table.find_all(keys)?.into_iter().map(|entry| entry.map(map_in)).collect())
    }

    /// For each of `keys`, the value at one `end`, or NULL.
    pub fn value_at(&self, end: End, keys: &[Key], table: &mut StateTable) -> Result<ArrayRef> {
        let mut values = ByteList::default();
        let mut indices = Vec::with_capacity(keys.len());
        for map in self.maps(keys, table)? {
            let item = match (map, end) {
                (Some(map), End::Least) => map.first(table)?,
                (Some(map), End::Greatest) => map.last(table)?,
                (None, _) => None,
            };
            indices.push(item.is_some().then_some(values.len() as u32));
            if let Some((value, _)) = item {
                values.push(value);
            }
        }
        Ok(take(&self.decode(values.iter())?, &UInt32Array::from(indices), None)?)
    }

    /// For each of `keys`, how many different values it has.
    pub fn distinct_count(&self, keys: &[Key], table: &mut StateTable) -> Result<ArrayRef> {
        let counts = self.maps(keys, table)?.into_iter().map(|map| map.map_or(0, |map| map.len(table) as i64));
        Ok(Arc::new(Int64Array::from_iter_values(counts)))
    }

    /// For each of `keys`, a list of its different values, or NULL.
    pub fn distinct_list(&self, keys: &[Key], table: &mut StateTable, list_type: &DataType) -> Result<ArrayRef> {
        let DataType::List(item) = list_type else { return Err(Error::internal("collected values are not a list")) };
        let mut values = ByteList::default();
        let mut lengths = Vec::with_capacity(keys.len());
        for map in self.maps(keys, table)? {
            lengths.push(map.as_ref().map_or(0, |map| map.len(table)));
            let Some(map) = map else { continue };
            map.scan(table, Bound::Unbounded, |value, _| {
                values.push(value);
                true
            })?;
        }
        let has_values: NullBuffer = lengths.iter().map(|&length| length > 0).collect();
        let values = cast(&self.decode(values.iter())?, item.data_type())?;
        Ok(Arc::new(ListArray::try_new(item.clone(), OffsetBuffer::from_lengths(lengths), values, Some(has_values))?))
    }

    /// For each of `keys`, the list of its statistics, or NULL. This moves the cursors.
    pub fn statistics(&self, keys: &[Key], tables: &mut [StateTable]) -> Result<ArrayRef> {
        let statistics = self.statistics.as_ref().ok_or_else(|| Error::internal("values have no statistics"))?;
        let (values, others) = tables.split_at_mut(1);
        let table = &mut values[0];
        let mut picked = PickedValues::default();
        let mut header = self.empty_header.clone();
        let mut next = vec![0; self.cursor_bytes];
        let mut scratch = Vec::new();
        for (key, map) in keys.iter().zip(self.maps(keys, table)?) {
            picked.has_values.push(map.is_some());
            let Some(map) = map else { continue };
            header.copy_from_slice(map.header(table));
            let total = read_i64(&header) as usize;
            let mut cursors = header[CURSORS_OFFSET..].chunks_exact_mut(self.cursor_bytes);
            for &statistic in &statistics.wanted {
                let position = statistic.position(total);
                if statistic == Statistic::Mode {
                    let mode = most_frequent(*key, &mut others[0])?;
                    picked.push(position, mode, mode);
                } else if let Some(cursor) = cursors.next() {
                    cursor::seek(cursor, position.floor() as i64, &map, table, &mut scratch)?;
                    next.copy_from_slice(cursor);
                    if position.fract() > 0.0 {
                        cursor::seek(&mut next, position.ceil() as i64, &map, table, &mut scratch)?;
                    }
                    picked.push(position, cursor::value_of(cursor), cursor::value_of(&next));
                }
            }
            if header != map.header(table) {
                map.header_mut(table).copy_from_slice(&header);
            }
        }
        statistics.lists_of(picked)
    }

    /// Frees the groups that the frontier has passed.
    pub fn expire(&self, tables: &mut [StateTable]) -> Result<()> {
        for (table, header_length) in tables.iter_mut().zip([self.empty_header.len(), 0]) {
            if table.frontier() != END_OF_TIME {
                for due in table.due()? {
                    SortedMap::new(due.entry, header_length).delete(table)?;
                }
            }
        }
        Ok(())
    }
}

/// Removes the entry of a `map` that is empty, and has any other expire with its `group`.
fn finish_entry(map: SortedMap, groups: &TouchedGroups, group: usize, table: &mut StateTable) -> Result<()> {
    if map.is_empty(table) {
        return map.delete(table);
    }
    groups.set_timer(table, group, map.entry());
    Ok(())
}

fn update_frequencies(
    recounts: &[Recount],
    groups: &TouchedGroups,
    group: usize,
    table: &mut StateTable,
) -> Result<()> {
    let mut map = SortedMap::new(table.entry(groups.keys[group], &[])?, 0);
    let mut key = Vec::new();
    for recount in recounts {
        key.resize(COUNT_BYTES, 0);
        key.extend_from_slice(recount.value);
        if recount.old > 0 {
            key[..COUNT_BYTES].copy_from_slice(&(!recount.old).to_be_bytes());
            map.remove(table, &key)?;
        }
        if recount.new > 0 {
            key[..COUNT_BYTES].copy_from_slice(&(!recount.new).to_be_bytes());
            map.insert(table, &key, &[])?;
        }
    }
    finish_entry(map, groups, group, table)
}

fn most_frequent<'t>(key: Key, table: &'t mut StateTable) -> Result<&'t [u8]> {
    let missing = || Error::internal("a group's values lack their frequencies");
    let map = SortedMap::new(table.find(key)?.ok_or_else(missing)?, 0);
    Ok(&map.first(table)?.ok_or_else(missing)?.0[COUNT_BYTES..])
}
