//! The fallback for an updating result: a batch query runs again on each partition whose rows have changed.
//!
//! The first table has an entry for each partition, with its key. Its value is the number of rows that it has ever
//! been given, as a `u64`, and then a [`SortedMap`]. That has an item with an empty value for each row:
//!
//! ```text
//! side: u16 | the encoded row | its number in the partition: u64
//! ```
//!
//! The **side** is the index of an input, or the number of inputs for the result as it was last emitted. The numbers in
//! an item are big-endian. The second table has the [`DeferredKeys`].

use std::ops::Bound;

use arrow::array::RecordBatch;
use arrow::compute::concat_batches;
use arrow::datatypes::SchemaRef;
use weir_core::batch::times;
use weir_core::row_codec::{EncodedRows, RowCodec};
use weir_core::state::{StateReader, StateWriter};
use weir_core::{ChangeKind, Changes, Error, Result};

use crate::deferred::DeferredKeys;
use crate::frontier::END_OF_TIME;
use crate::state::{DistinctKeys, Key, SortedMap, StateTable, TableSpec};
use crate::{Context, Operator, TimeColumn};

/// A batch query: a function from the rows of each of its inputs to its result. Many threads may call it at once.
pub type BatchQuery = Box<dyn Fn(Vec<Vec<RecordBatch>>) -> Result<Vec<RecordBatch>> + Send + Sync>;

const SIDE_BYTES: usize = size_of::<u16>();
const NUMBER_BYTES: usize = size_of::<u64>();

/// The codecs of an input, or of the result.
struct Codecs {
    partition_key: RowCodec,
    row: RowCodec,
}

impl Codecs {
    fn new((schema, partition_columns): &(SchemaRef, Vec<usize>)) -> Result<Self> {
        let partition_key = RowCodec::for_keys(schema, partition_columns.iter().copied())?;
        Ok(Self { partition_key, row: RowCodec::new(schema)? })
    }
}

/// Keeps all rows by partition, reruns its query on the partitions that changed, and emits the difference.
pub struct Recompute {
    query: BatchQuery,
    /// A partition column. A partition is freed once the frontier has passed it.
    closing: Option<TimeColumn>,
    /// Those of each input, and then those of the result.
    sides: Vec<Codecs>,
}

impl Recompute {
    /// `schemas` are those of the inputs and then of the result, each with its partition columns.
    pub fn new(query: BatchQuery, closing: Option<TimeColumn>, schemas: &[(SchemaRef, Vec<usize>)]) -> Result<Self> {
        if schemas.len() < 2 {
            return Err(Error::internal("a query to rerun has no input"));
        }
        Ok(Self { query, closing, sides: schemas.iter().map(Codecs::new).collect::<Result<_>>()? })
    }

    fn result_side(&self) -> usize {
        self.sides.len() - 1
    }

    /// Applies `changes` to the rows of one `side`, and gives the partition keys of each batch.
    fn store(&self, side: usize, changes: &Changes, partitions: &mut StateTable) -> Result<Vec<EncodedRows>> {
        let deleted = changes.deleted.iter().map(|batch| (ChangeKind::Delete, batch));
        let inserted = changes.inserted.iter().map(|batch| (ChangeKind::Insert, batch));
        let closing = self.closing.as_ref().filter(|_| side != self.result_side());
        let mut all_keys = Vec::new();
        let mut item = Vec::new();
        for (kind, batch) in deleted.chain(inserted) {
            let keys = self.sides[side].partition_key.encode(batch)?;
            let rows = self.sides[side].row.encode(batch)?;
            let times = closing.map(|closing| times(batch, closing.column));
            partitions.for_each_entry(&Key::of_each(&keys), &[0; NUMBER_BYTES], |table, row, entry| {
                if let Some(times) = &times {
                    table.set_timer(entry, times[row]);
                }
                item.clear();
                item.extend_from_slice(&(side as u16).to_be_bytes());
                item.extend_from_slice(rows.row(row));
                let mut partition = SortedMap::new(entry, NUMBER_BYTES);
                match kind {
                    ChangeKind::Insert => insert_row(&mut partition, table, &mut item),
                    ChangeKind::Delete => delete_row(&mut partition, table, &mut item),
                }
            })?;
            all_keys.push(keys);
        }
        Ok(all_keys)
    }

    /// The rows of each side of the partitions with these `keys`. Those of one partition are in the order of arrival.
    fn load(&self, keys: &[Key], partitions: &mut StateTable) -> Result<Vec<Vec<RecordBatch>>> {
        let mut bytes = Vec::new();
        let mut rows = vec![Vec::new(); self.sides.len()];
        for (index, entry) in partitions.find_all(keys)?.into_iter().flatten().enumerate() {
            SortedMap::new(entry, NUMBER_BYTES).scan(partitions, Bound::Unbounded, |item, _| {
                if let Some((side, rest)) = item.split_first_chunk::<SIDE_BYTES>()
                    && let Some((row, number)) = rest.split_last_chunk::<NUMBER_BYTES>()
                {
                    let position = (index, u64::from_be_bytes(*number));
                    rows[usize::from(u16::from_be_bytes(*side))].push((position, bytes.len()..bytes.len() + row.len()));
                    bytes.extend_from_slice(row);
                }
                true
            })?;
        }
        let mut batches = Vec::new();
        for (codecs, mut rows) in self.sides.iter().zip(rows) {
            rows.sort_unstable_by_key(|(position, _)| *position);
            batches.push(vec![codecs.row.decode(rows.into_iter().map(|(_, range)| &bytes[range]))?]);
        }
        Ok(batches)
    }

    /// Runs the query once on all the partitions with these `keys`, and gives the difference from their old results.
    fn rerun(&self, keys: &[Key], partitions: &mut StateTable) -> Result<Changes> {
        let mut inputs = self.load(keys, partitions)?;
        let deleted = inputs.pop().unwrap_or_default();
        let changes = Changes { deleted, inserted: (self.query)(inputs)? }.consolidated()?;
        self.store(self.result_side(), &changes, partitions)?;
        if !self.has_one_partition() {
            for entry in partitions.find_all(keys)?.into_iter().flatten() {
                if SortedMap::new(entry, NUMBER_BYTES).is_empty(partitions) {
                    partitions.remove(entry)?;
                }
            }
        }
        Ok(changes)
    }

    /// With no partition columns, even no rows have a result. The one entry then tells that it has been emitted.
    fn has_one_partition(&self) -> bool {
        self.sides[0].partition_key.column_count() == 0
    }
}

/// Adds the row whose `item` is complete but for its number.
fn insert_row(partition: &mut SortedMap, table: &mut StateTable, item: &mut Vec<u8>) -> Result<()> {
    let header = partition.header_mut(table);
    let number = header.first_chunk().map_or(0, |number| u64::from_le_bytes(*number));
    header.copy_from_slice(&(number + 1).to_le_bytes());
    item.extend_from_slice(&number.to_be_bytes());
    partition.insert(table, item, &[])?;
    Ok(())
}

/// Removes the earliest row whose item starts with `item`.
fn delete_row(partition: &mut SortedMap, table: &mut StateTable, item: &mut Vec<u8>) -> Result<()> {
    let mut number: Option<[u8; NUMBER_BYTES]> = None;
    partition.scan(table, Bound::Included(item.as_slice()), |stored, _| {
        number = stored.strip_prefix(item.as_slice()).and_then(|rest| rest.try_into().ok());
        false
    })?;
    if let Some(number) = number {
        item.extend_from_slice(&number);
        partition.remove(table, item)?;
    }
    Ok(())
}

impl Operator for Recompute {
    fn tables(&self) -> Vec<TableSpec> {
        let frontier = self.closing.as_ref().map(|closing| closing.frontier.clone());
        vec![TableSpec { frontier, tracks_changes: false }, DeferredKeys::table()]
    }

    fn partition_key(&self, input: usize) -> Option<&RowCodec> {
        Some(&self.sides[input].partition_key)
    }

    fn process(&self, inputs: Vec<Changes>, state: &mut [StateTable], context: &mut Context) -> Result<Changes> {
        let [partitions, deferred] = state else { return Err(Error::internal("a rerun lacks its tables")) };
        let mut keys = Vec::new();
        let only_key = Key::new(&[]);
        if self.has_one_partition() && partitions.owns(only_key) && partitions.find(only_key)?.is_none() {
            partitions.entry(only_key, &[0; NUMBER_BYTES])?;
            keys.push(only_key);
        }
        let mut encoded_keys = Vec::new();
        for (input, changes) in inputs.iter().enumerate() {
            encoded_keys.extend(self.store(input, changes, partitions)?);
        }
        keys.extend(encoded_keys.iter().flat_map(EncodedRows::iter).map(Key::new));
        let keys = DistinctKeys::new(keys.into_iter()).keys;
        if context.may_defer && self.closing.is_none() {
            DeferredKeys::add(deferred, &keys)?;
            return Ok(Changes::default());
        }

        let deferred = DeferredKeys::take(deferred)?;
        let keys = deferred.with(keys);
        let changes = if keys.is_empty() { Changes::default() } else { self.rerun(&keys, partitions)? };
        if partitions.frontier() != END_OF_TIME {
            for due in partitions.due()? {
                SortedMap::new(due.entry, NUMBER_BYTES).delete(partitions)?;
            }
        }
        Ok(changes)
    }

    fn migrate(&self, saved: &mut StateReader, state: &mut [StateTable], _: &mut Context) -> Result<()> {
        let RowsAndResult { has_started, inputs, result } = RowsAndResult::read(saved, self.result_side())?;
        if has_started && self.has_one_partition() {
            state[0].entry(Key::new(&[]), &[0; NUMBER_BYTES])?;
        }
        for (side, rows) in inputs.into_iter().chain([result]).enumerate() {
            self.store(side, &Changes::inserts(vec![rows]), &mut state[0])?;
        }
        Ok(())
    }
}

/// Reads the format 1 state of a `query` with one input, and gives that which it had after the changes of its `log`.
///
/// This is for an operator that takes the query's place, and whose results may differ, as in the rounding of a sum. It
/// must retract what the query gave.
pub fn rerun_after_log(saved: &mut StateReader, log: Vec<Changes>, query: &BatchQuery) -> Result<StateReader> {
    let RowsAndResult { inputs, result, .. } = RowsAndResult::read(saved, 1)?;
    let schema = inputs[0].schema();
    let rows = Changes::merged([Changes::inserts(inputs)].into_iter().chain(log)).consolidated()?.inserted;
    let rows = concat_batches(&schema, &rows)?;
    let mut state = StateWriter::default();
    // It has started, and lists no partitions and none of their keys.
    state.count(1);
    state.count(0);
    state.batch(&rows.slice(0, 0));
    state.batch(&rows);
    state.batch(&concat_batches(result.schema_ref(), &query(vec![vec![rows]])?)?);
    StateReader::new(&state.into_bytes()?)
}

/// The state that format 1 calls "rows and result".
pub(crate) struct RowsAndResult {
    pub has_started: bool,
    pub inputs: Vec<RecordBatch>,
    /// The result as it was last emitted.
    pub result: RecordBatch,
}

impl RowsAndResult {
    /// The keys, timers and sizes of the partitions are passed over, since the rows tell the same.
    pub fn read(saved: &mut StateReader, input_count: usize) -> Result<Self> {
        let has_started = saved.count()? > 0;
        saved.list(|saved| (0..input_count + 2).try_for_each(|_| saved.number().map(drop)))?;
        saved.batch()?;
        let inputs = (0..input_count).map(|_| saved.batch()).collect::<Result<_>>()?;
        Ok(Self { has_started, inputs, result: saved.batch()? })
    }
}
