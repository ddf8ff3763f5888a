//! Window functions that look back, in the order of event time: `lag`, moving frames, ranks and running totals.
//!
//! A row waits in the first table, that of [`WaitingRows`], until the frontier has passed it. Each call then evaluates
//! it from what that call keeps of the row's partition, in the second table. The keys there are:
//!
//! ```text
//! role: u8 | the index of the call: u16, little-endian | the encoded partition key | with role 2, an encoded value
//! ```
//!
//! | Role | Value |
//! |---|---|
//! | 0, the **root** | See [`running`], [`sliding`] or [`history`], whichever evaluates the call |
//! | 1, the **history** | A [`SortedMap`] of what would make the root long |
//! | 2, a value that a `DISTINCT` aggregate has seen | Nothing |
//!
//! The root of a `RANGE` frame has a timer, which frees the partition once all its rows are out of reach.

mod history;
mod lookback;
mod migrate;
mod partitions;
mod queue;
mod running;
mod sliding;

use std::borrow::Cow;

use arrow::array::{ArrayRef, RecordBatch};
use arrow::compute::{SortOptions, concat_batches};
use arrow::datatypes::SchemaRef;
use weir_core::batch::{batch_of, take_rows, times};
use weir_core::row_codec::RowCodec;
use weir_core::state::StateReader;
use weir_core::{Changes, Error, Result};

use self::lookback::{Extent, Lookback};
use self::partitions::{CallState, Partitions, history_key};
use self::sliding::{Lag, Sliding};
use super::call::{OverCall, OverFunction, TypedCall, with_type};
use crate::frontier::END_OF_TIME;
use crate::state::{Key, SortedMap, StateTable, TableSpec};
use crate::value_reader::ValueReader;
use crate::waiting_rows::WaitingRows;
use crate::{Context, Operator, TimeColumn};

const WAITING: usize = 0;
const PARTITIONS: usize = 1;

/// The settings of an [`OverAggregate`].
#[derive(Clone, Debug)]
pub struct OverSpec {
    /// The columns that pass through, and then any others.
    pub input: SchemaRef,
    /// The columns that pass through, and then one for each call.
    pub output: SchemaRef,
    /// The columns of `PARTITION BY`.
    pub partition: Vec<usize>,
    /// The columns of `ORDER BY`. The first is that of `time`, ascending.
    pub order: Vec<(usize, SortOptions)>,
    /// None may look ahead. A frame with no start must end at the current row.
    pub calls: Vec<OverCall>,
    /// The column by which rows become final.
    pub time: TimeColumn,
    /// The column of the output that has the same times, if there is one.
    pub output_time: Option<usize>,
}

/// Adds a column for each of some window functions that share `PARTITION BY` and `ORDER BY`. The input is append-only.
pub struct OverAggregate {
    input: SchemaRef,
    output: SchemaRef,
    calls: Vec<(TypedCall, Extent)>,
    time: TimeColumn,
    output_time: Option<usize>,
    key_codec: RowCodec,
    /// For the sort keys after the time, if there are any.
    tie_codec: Option<RowCodec>,
    waiting: WaitingRows,
}

impl OverAggregate {
    /// Fails if a call looks ahead.
    pub fn new(spec: OverSpec) -> Result<Self> {
        let OverSpec { input, output, partition, order, calls, time, output_time } = spec;
        if calls.len() > usize::from(u16::MAX) {
            return Err(Error::new("a stream takes at most 65,535 functions over one window"));
        }
        let time_type = input.field(time.column).data_type();
        let mut typed = Vec::new();
        for call in TypedCall::all(calls, &input, &output)? {
            let extent = Extent::of(&call.call, time_type)?;
            typed.push((call, extent));
        }
        let later_keys = order.get(1..).filter(|keys| !keys.is_empty());
        // Without times in the output, the results of several calls could not be merged in order.
        let split_by = if output_time.is_some() { &partition[..] } else { &[] };
        Ok(Self {
            key_codec: RowCodec::for_keys(&input, partition.iter().copied())?,
            tie_codec: later_keys.map(|keys| RowCodec::for_order(&input, keys)).transpose()?,
            waiting: WaitingRows::new(std::slice::from_ref(&input), split_by, Some(time.clone()))?,
            calls: typed,
            input,
            output,
            time,
            output_time,
        })
    }

    /// `batch` in the order of the window. Peers keep their order.
    fn sorted(&self, batch: RecordBatch) -> Result<RecordBatch> {
        let times = times(&batch, self.time.column);
        if self.tie_codec.is_none() && times.is_sorted() {
            return Ok(batch);
        }
        let mut rows: Vec<(i64, u32)> = times.iter().copied().zip(0..).collect();
        rows.sort_by_key(|&(time, _)| time);
        if let Some(codec) = &self.tie_codec {
            let ties = codec.encode(&batch)?;
            for rows in rows.chunk_by_mut(|a, b| a.0 == b.0) {
                rows.sort_by_key(|&(_, row)| ties.row(row as usize));
            }
        }
        take_rows(&batch, rows.iter().map(|&(_, row)| row).collect::<Vec<_>>())
    }

    /// For each row of a sorted `batch`, a number that only its peers share.
    fn peer_ids<'a>(&self, batch: &RecordBatch, times: &'a [i64]) -> Result<Cow<'a, [i64]>> {
        let Some(codec) = &self.tie_codec else { return Ok(Cow::Borrowed(times)) };
        let ties = codec.encode(batch)?;
        let mut ids = vec![0; times.len()];
        for row in 1..times.len() {
            let is_peer = times[row] == times[row - 1] && ties.row(row) == ties.row(row - 1);
            ids[row] = ids[row - 1] + i64::from(!is_peer);
        }
        Ok(Cow::Owned(ids))
    }

    /// The values of each call that `is_wanted`, for a sorted `batch` of the next rows of their partitions.
    fn evaluate(
        &self,
        batch: &RecordBatch,
        table: &mut StateTable,
        is_wanted: impl Fn(&Extent) -> bool,
    ) -> Result<Vec<ArrayRef>> {
        let keys = self.key_codec.encode(batch)?;
        let times = times(batch, self.time.column);
        let peer_ids = self.peer_ids(batch, &times)?;
        let partitions = Partitions::new(&keys, &times, &peer_ids);
        let mut columns = Vec::new();
        for (index, (call, extent)) in self.calls.iter().enumerate().filter(|(_, (_, extent))| is_wanted(extent)) {
            let state = CallState { partitions: &partitions, table, call: index as u16 };
            columns.push(with_type(&evaluate_call(call, extent, batch, state)?, &call.result_type)?);
        }
        Ok(columns)
    }

    /// Frees the partitions whose rows no frame can reach any more.
    fn expire(&self, table: &mut StateTable) -> Result<()> {
        let frontier = table.frontier();
        if frontier == END_OF_TIME {
            return Ok(());
        }
        let mut history_keys = Vec::new();
        let mut spans = Vec::new();
        for due in table.due()? {
            let call = partitions::call_of(table.key(due.entry))?;
            let Some((_, Extent::Moving(lookback))) = self.calls.get(call) else { return Err(ValueReader::damaged()) };
            let expiry = lookback.expiry(ValueReader::new(table.value(due.entry)).number()?);
            if expiry >= frontier {
                table.set_timer(due.entry, expiry);
                continue;
            }
            let start = history_keys.len();
            history_key(table.key(due.entry), &mut history_keys);
            spans.push((due.entry.group(), start..history_keys.len()));
            table.remove(due.entry)?;
        }
        let keys: Vec<Key> = spans.into_iter().map(|(group, span)| Key::in_group(group, &history_keys[span])).collect();
        for entry in table.find_all(&keys)?.into_iter().flatten() {
            SortedMap::new(entry, 0).delete(table)?;
        }
        Ok(())
    }
}

fn evaluate_call(call: &TypedCall, extent: &Extent, batch: &RecordBatch, state: CallState) -> Result<ArrayRef> {
    let input = call.input(batch)?;
    match (extent, &call.call.function, call.plain_folding()) {
        (&Extent::AllRows { includes_peers }, ..) => running::evaluate(call, input, includes_peers, state),
        (Extent::CurrentRow, ..) => Ok(input.arguments[0].clone()),
        (&Extent::Peers { includes_peers }, ..) => {
            history::evaluate_peers(call, &input, includes_peers, state.partitions)
        }
        (&Extent::Lag(rows), _, Some(folding)) => input.fold(folding, Lag { rows, state }),
        (Extent::Moving(lookback), OverFunction::Aggregate(_), Some(folding)) => {
            input.fold(folding, Sliding { lookback, nth: None, state })
        }
        (Extent::Moving(lookback), &OverFunction::Nth { n: n @ 1.., .. }, Some(folding)) => {
            input.fold(folding, Sliding { lookback, nth: Some(n as u64), state })
        }
        (Extent::Moving(lookback), ..) => history::evaluate(call, &input, lookback, state),
        (Extent::Lag(_), _, None) => Err(Error::internal("lag has more than one value")),
    }
}

impl Operator for OverAggregate {
    fn tables(&self) -> Vec<TableSpec> {
        let has_timers = self.calls.iter().any(|(_, extent)| matches!(extent, Extent::Moving(Lookback::Range { .. })));
        let frontier = has_timers.then(|| self.time.frontier.clone());
        vec![self.waiting.table(), TableSpec { frontier, tracks_changes: false }]
    }

    fn partition_key(&self, _input: usize) -> Option<&RowCodec> {
        self.waiting.key_codec()
    }

    fn process(&self, inputs: Vec<Changes>, state: &mut [StateTable], context: &mut Context) -> Result<Changes> {
        let inputs = inputs.into_iter().map(|input| input.inserted);
        let final_rows = self.waiting.advance(inputs, &mut state[WAITING], context.first_sequence)?.concat();
        let mut changes = Changes::default();
        if !final_rows.is_empty() {
            let batch = self.sorted(concat_batches(&self.input, &final_rows)?)?;
            let mut columns = batch.columns()[..self.output.fields().len() - self.calls.len()].to_vec();
            columns.extend(self.evaluate(&batch, &mut state[PARTITIONS], |_| true)?);
            changes.inserted.push(batch_of(&self.output, columns, batch.num_rows())?);
        }
        self.expire(&mut state[PARTITIONS])?;
        Ok(changes)
    }

    fn order_column(&self) -> Option<usize> {
        self.output_time
    }

    fn migrate(&self, saved: &mut StateReader, state: &mut [StateTable], context: &mut Context) -> Result<()> {
        self.waiting.migrate(saved, &mut state[WAITING], context)?;
        self.migrate_partitions(saved, &mut state[PARTITIONS])
    }
}
