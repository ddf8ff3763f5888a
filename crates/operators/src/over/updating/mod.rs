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
//! The second table has the [`summaries`] of wide frames, and the third the [deferred input](deferred).

mod apply;
mod deferred;
mod evaluate;
mod frame;
mod reach;
mod stretches;
mod summaries;
mod update;

use arrow::array::RecordBatch;
use arrow::compute::{SortOptions, concat_batches};
use arrow::datatypes::{DataType, SchemaRef};
use datafusion_physical_expr::{PhysicalExprRef, PhysicalSortExpr};
use weir_core::row_codec::RowCodec;
use weir_core::state::StateReader;
use weir_core::{Changes, Error, Result};

use self::deferred::DeferredInput;
use self::frame::{Edge, Frame};
use self::reach::Reaches;
use self::summaries::{MIN_SUMMARIZED_ROWS, Summaries};
use super::call::{OverCall, OverFunction, TypedCall};
use crate::frontier::END_OF_TIME;
use crate::state::{Key, SortedMap, StateTable, TableSpec};
use crate::{Context, Operator, Ranking, TimeColumn};

/// The length of a row's number, which starts the header too.
const NUMBER_BYTES: usize = size_of::<u64>();
const IS_STALE: usize = NUMBER_BYTES;
const HEADER_BYTES: usize = IS_STALE + 1;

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
    WideFold,
}

impl Evaluation {
    fn is_running(self) -> bool {
        matches!(self, Self::Rank(_) | Self::RunningFold)
    }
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
        let is_wide = match frame.start {
            Edge::Rows(offset) => offset <= -(MIN_SUMMARIZED_ROWS as i64),
            Edge::Range(offset) => offset.is_backwards(),
            Edge::Unbounded | Edge::Peers => false,
        };
        let evaluation = match (&typed.call.function, typed.plain_folding()) {
            (&OverFunction::Rank(ranking), _) => Evaluation::Rank(ranking),
            (OverFunction::Aggregate(_), Some(_)) if is_growing => Evaluation::RunningFold,
            (OverFunction::Aggregate(_), Some(_)) if is_wide => Evaluation::WideFold,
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

/// A partition that is being changed.
struct Partition<'a> {
    key: Key<'a>,
    rows: SortedMap,
}

impl Partition<'_> {
    fn delete(self, table: &mut StateTable, summary_table: &mut StateTable) -> Result<()> {
        if let Some(summaries) = Summaries::find(self.key, summary_table)? {
            summaries.delete(summary_table)?;
        }
        self.rows.delete(table)
    }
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
}

impl Operator for UpdatingOver {
    fn tables(&self) -> Vec<TableSpec> {
        let frontier = self.spec.closing.as_ref().map(|closing| closing.frontier.clone());
        vec![TableSpec { frontier, tracks_changes: false }, TableSpec::default(), DeferredInput::table()]
    }

    fn partition_key(&self, _input: usize) -> Option<&RowCodec> {
        (!self.spec.partition.is_empty()).then_some(&self.input.partition_key)
    }

    fn process(&self, inputs: Vec<Changes>, state: &mut [StateTable], context: &mut Context) -> Result<Changes> {
        let [rows, summaries, deferred] = state else {
            return Err(Error::internal("a window function lacks its tables"));
        };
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
                changes = self.apply(&batch, delete_count, rows, summaries)?;
            }
        }
        if rows.frontier() != END_OF_TIME {
            let mut key = Vec::new();
            for due in rows.due()? {
                rows.key(due.entry).clone_into(&mut key);
                Partition { key: Key::new(&key), rows: SortedMap::new(due.entry, HEADER_BYTES) }
                    .delete(rows, summaries)?;
            }
        }
        Ok(changes)
    }

    fn migrate(&self, saved: &mut StateReader, state: &mut [StateTable], _context: &mut Context) -> Result<()> {
        self.read_format_1(saved, &mut state[0])
    }
}
