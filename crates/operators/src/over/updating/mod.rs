//! Window functions whose results may change: those that look ahead, those in an order other than that of event time,
//! and any over an updating input.
//!
//! A change to a partition **affects** the rows whose frames it is in. Those are [loaded](stretches) with their
//! **context**, the further rows that their own frames have, and are evaluated again. A rank, or a fold whose frame has
//! no start, is **running**: it affects all later rows, but each goes on from a [state](evaluate) of the row before.
//!
//! The first table has an entry for each partition, under its encoded key. That is a [`SortedMap`] of its rows:
//!
//! ```text
//! header: how many rows it has ever been given: u64, little-endian | 1 if it is stale, or else 0: u8
//! key:    sort key | number: u64, big-endian | row     if the input is append-only
//!         sort key | row | number: u64, big-endian     if it is updating; the row is in the ordered encoding
//! value:  for each shift that ignores NULLs, a flag: 1 if the row has a value | the encoded results | the states
//! ```
//!
//! The results are those that were last emitted. A **stale** partition is from a checkpoint of format 1: it has no
//! states, and its peers may have been in another order. Its next change affects all of it.
//!
//! The second table has the [deferred input](deferred).

mod deferred;
mod evaluate;
mod frame;
mod reach;
mod stretches;
mod update;

use arrow::array::{Array, RecordBatch};
use arrow::compute::{SortOptions, concat_batches};
use arrow::datatypes::{DataType, SchemaRef};
use datafusion_physical_expr::{PhysicalExprRef, PhysicalSortExpr};
use weir_core::batch::{batch_of, times};
use weir_core::row_codec::{EncodedRows, RowCodec};
use weir_core::state::StateReader;
use weir_core::{Changes, Error, Result};

use self::deferred::DeferredInput;
use self::frame::{Edge, Frame};
use self::reach::Reaches;
use self::stretches::{Item, Items, Loader, NUMBER_BYTES, Stretches};
use super::call::{OverCall, OverFunction, TypedCall};
use crate::frontier::END_OF_TIME;
use crate::recompute::RowsAndResult;
use crate::sort::{compare, sort_rows};
use crate::state::{DistinctKeys, Key, SortedMap, StateTable, TableSpec};
use crate::value_reader::ValueReader;
use crate::{Context, Operator, Ranking, TimeColumn};

const HEADER_BYTES: usize = NUMBER_BYTES + 1;
const IS_STALE: usize = NUMBER_BYTES;

/// Partitions are evaluated together until they have this many rows, and no batch of changes has more.
const BATCH_ROWS: usize = 8192;

/// The settings of an [`UpdatingOver`].
#[derive(Clone, Debug)]
pub struct UpdatingOverSpec {
    /// The rows' columns, and then one for each of `computed_keys`.
    pub input: SchemaRef,
    /// The rows' columns, and then one for each call.
    pub output: SchemaRef,
    /// The keys of `PARTITION BY` that are not among the rows' columns.
    pub computed_keys: Vec<PhysicalExprRef>,
    /// The columns of `PARTITION BY`.
    pub partition: Vec<usize>,
    /// `ORDER BY`. Like the calls and the computed keys, it reads only the rows' columns, and must not fail.
    pub order: Vec<PhysicalSortExpr>,
    /// The functions.
    pub calls: Vec<OverCall>,
    /// Whether the input has deletes.
    pub is_input_updating: bool,
    /// One of the rows' columns that they are partitioned by. A partition is freed once the frontier has passed it.
    pub closing: Option<TimeColumn>,
}

impl UpdatingOverSpec {
    /// Whether the operator can evaluate the frames of all calls. It lacks a `RANGE` whose length depends on a calendar.
    pub fn is_supported(&self) -> bool {
        self.order_types().is_ok_and(|types| self.calls.iter().all(|call| Frame::of(call, &types).is_some()))
    }

    fn order_types(&self) -> Result<Vec<DataType>> {
        self.order.iter().map(|by| Ok(by.expr.data_type(&self.input)?)).collect()
    }

    /// How many columns the rows have.
    fn row_width(&self) -> usize {
        self.output.fields().len() - self.calls.len()
    }
}

#[derive(Clone, Copy, PartialEq)]
enum Evaluation {
    /// From the rows of its frame.
    Frames,
    Rank(Ranking),
    RunningFold,
}

struct Call {
    typed: TypedCall,
    frame: Frame,
    evaluation: Evaluation,
}

impl Call {
    fn new(typed: TypedCall, order_types: &[DataType]) -> Result<Self> {
        let Some(frame) = Frame::of(&typed.call, order_types) else {
            return Err(Error::internal(format!("{} cannot be updated", typed.call.frame)));
        };
        let is_growing = frame.start == Edge::Unbounded && frame.end != Edge::Unbounded;
        let evaluation = match typed.call.function {
            OverFunction::Rank(ranking) => Evaluation::Rank(ranking),
            OverFunction::Aggregate(_) if is_growing && typed.plain_folding().is_some() => Evaluation::RunningFold,
            _ => Evaluation::Frames,
        };
        Ok(Self { typed, frame, evaluation })
    }

    /// Whether it is a shift that ignores NULLs.
    fn counts_values(&self) -> bool {
        matches!(self.typed.call.function, OverFunction::Shift { ignores_nulls: true, .. })
    }
}

/// Adds a column for each of some window functions that share `PARTITION BY` and `ORDER BY`, and keeps it up to date.
///
/// Peers of an append-only input are in the order of their arrival. Those of an updating input are in the ascending
/// order of their columns.
pub struct UpdatingOver {
    spec: UpdatingOverSpec,
    calls: Vec<Call>,
    reaches: Reaches,
    flag_count: usize,
    order: RowCodec,
    rows: RowCodec,
    results: RowCodec,
    input: DeferredInput,
}

/// The parts of the items for the rows of one batch.
struct EncodedInput {
    partition_keys: EncodedRows,
    sort_keys: EncodedRows,
    rows: EncodedRows,
    /// Those of the first row, then those of the second, and so on.
    flags: Vec<u8>,
}

impl UpdatingOver {
    /// The operator that computes `spec`, which must be [supported](UpdatingOverSpec::is_supported).
    pub fn new(spec: UpdatingOverSpec) -> Result<Self> {
        let order_types = spec.order_types()?;
        let typed = TypedCall::all(spec.calls.clone(), &spec.input, &spec.output)?;
        let calls = typed.into_iter().map(|call| Call::new(call, &order_types)).collect::<Result<Vec<_>>>()?;
        let order: Vec<_> = spec.order.iter().map(|by| by.options).enumerate().collect();
        let width = spec.row_width();
        let rows = if spec.is_input_updating {
            let ascending: Vec<_> = (0..width).map(|column| (column, SortOptions::default())).collect();
            RowCodec::for_order(&spec.input, &ascending)?
        } else {
            RowCodec::for_columns(&spec.input, 0..width)?
        };
        let partition_key = RowCodec::for_keys(&spec.input, spec.partition.iter().copied())?;
        Ok(Self {
            reaches: Reaches::of(&calls),
            flag_count: calls.iter().filter(|call| call.counts_values()).count(),
            order: RowCodec::for_order(RowCodec::for_types(order_types)?.schema(), &order)?,
            rows,
            results: RowCodec::for_columns(&spec.output, width..spec.output.fields().len())?,
            input: DeferredInput { partition_key, row: RowCodec::new(&spec.input)? },
            calls,
            spec,
        })
    }

    fn encode(&self, batch: &RecordBatch) -> Result<EncodedInput> {
        let order = self.spec.order.iter().map(|by| super::call::evaluate(&by.expr, batch));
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
    fn row_of<'a>(&self, item: Item<'a>) -> &'a [u8] {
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
    fn apply(&self, batch: &RecordBatch, delete_count: usize, table: &mut StateTable) -> Result<Changes> {
        let input = self.encode(batch)?;
        let keys = DistinctKeys::of_rows(&input.partition_keys);
        let mut rows_by_key = keys.rows_by_key();
        let times = self.spec.closing.as_ref().map(|closing| times(batch, closing.column));
        let unbounded = Reaches::unbounded();
        let mut loader = Loader::new(&self.order, &self.reaches);
        let mut changes = Items::default();
        let mut stretches = Stretches::default();
        let mut maps = Vec::new();
        let mut results = Vec::new();
        table.for_each_entry(&keys.keys, &[0; HEADER_BYTES], |table, key, entry| {
            if let Some(times) = &times {
                table.set_timer(entry, times[keys.first_rows[key] as usize]);
            }
            let map = SortedMap::new(entry, HEADER_BYTES);
            let mut number = ValueReader::new(map.header(table)).number()? as u64;
            let rows = &mut rows_by_key.rows[rows_by_key.starts[key] as usize..rows_by_key.starts[key + 1] as usize];
            self.sort_changes(&input, rows, delete_count, &mut number, &mut changes);
            if changes.len() > 0 {
                let header = map.header_mut(table);
                header[..NUMBER_BYTES].copy_from_slice(&number.to_le_bytes());
                if std::mem::take(&mut header[IS_STALE]) == 0 {
                    loader.load(maps.len(), &changes, &map, table, &mut stretches)?;
                } else {
                    Loader::new(&self.order, &unbounded).load(maps.len(), &changes, &map, table, &mut stretches)?;
                }
            }
            maps.push(map);
            if stretches.rows.len() >= BATCH_ROWS || key + 1 == keys.keys.len() {
                results.push(self.update(&stretches, &mut maps, table)?);
                stretches.clear();
                for map in maps.drain(..) {
                    if map.is_empty(table) {
                        map.delete(table)?;
                    }
                }
            }
            Ok(())
        })?;
        Ok(Changes::merged(results))
    }
}

impl Operator for UpdatingOver {
    fn tables(&self) -> Vec<TableSpec> {
        let frontier = self.spec.closing.as_ref().map(|closing| closing.frontier.clone());
        vec![TableSpec { frontier, tracks_changes: false }, DeferredInput::table()]
    }

    fn partition_key(&self, _input: usize) -> Option<&RowCodec> {
        (!self.spec.partition.is_empty()).then_some(&self.input.partition_key)
    }

    fn process(&self, inputs: Vec<Changes>, state: &mut [StateTable], context: &mut Context) -> Result<Changes> {
        let [partitions, deferred] = state else { return Err(Error::internal("a window function lacks its tables")) };
        let is_deferred = context.may_defer && self.spec.closing.is_none();
        let earlier = if is_deferred { Changes::default() } else { self.input.take(deferred)? };
        let input = Changes::merged([earlier].into_iter().chain(inputs));
        let mut changes = Changes::default();
        if !input.is_empty() {
            let batch = concat_batches(&self.spec.input, input.batches())?;
            let delete_count = input.deleted.iter().map(RecordBatch::num_rows).sum();
            drop(input);
            if is_deferred {
                self.input.add(&batch, delete_count, context.first_sequence, deferred)?;
            } else {
                changes = self.apply(&batch, delete_count, partitions)?;
            }
        }
        if partitions.frontier() != END_OF_TIME {
            for due in partitions.due()? {
                SortedMap::new(due.entry, HEADER_BYTES).delete(partitions)?;
            }
        }
        Ok(changes)
    }

    /// Format 1 has the state of a [`Recompute`](crate::Recompute), whose result has all the rows too.
    fn migrate(&self, saved: &mut StateReader, state: &mut [StateTable], _context: &mut Context) -> Result<()> {
        let result = RowsAndResult::read(saved, 1)?.result;
        if result.num_columns() != self.spec.output.fields().len() {
            return Err(ValueReader::damaged());
        }
        let mut columns = result.columns()[..self.spec.row_width()].to_vec();
        for key in &self.spec.computed_keys {
            columns.push(super::call::evaluate(key, &result)?);
        }
        let batch = batch_of(&self.spec.input, columns, result.num_rows())?;
        let input = self.encode(&batch)?;
        let results = self.results.encode(&result)?;
        let times = self.spec.closing.as_ref().map(|closing| times(&batch, closing.column));
        let mut items = Items::default();
        let keys = Key::of_each(&input.partition_keys);
        state[0].for_each_entry(&keys, &[0; HEADER_BYTES], |table, row, entry| {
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
