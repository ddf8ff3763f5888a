//! Window functions that look back, in the order of event time: `lag`, moving frames and running totals.
//!
//! A row waits until the frontier has passed it. It is then evaluated after its partition's *history*: the few earlier
//! rows that the functions can still reach.

mod running;

use std::ops::Range;
use std::sync::Arc;

use arrow::array::{ArrayRef, RecordBatch, UInt32Array};
use arrow::compute::{SortOptions, concat, concat_batches, take};
use arrow::datatypes::SchemaRef;
use datafusion_physical_plan::WindowExpr;
use hashbrown::HashMap;
use weir_core::batch::{batch_of, take_rows, times};
use weir_core::row_codec::{EncodedRows, RowBytes, RowCodec};
use weir_core::state::{StateReader, StateWriter};
use weir_core::{Changes, Result};

pub use self::running::RunningCall;
use self::running::RunningState;
use crate::frontier::END_OF_TIME;
use crate::state::{ENTRY_OVERHEAD_BYTES, KeyedState, RowBuffer};
use crate::{Context, Operator, TimeColumn};

/// One window function.
#[derive(Clone, Debug)]
pub enum OverCall {
    /// DataFusion's own function, which is run on the history and the new rows.
    Framed(Arc<dyn WindowExpr>),
    /// A function that keeps a state of its own.
    Running(RunningCall),
}

fn running_calls(calls: &[OverCall]) -> impl Iterator<Item = &RunningCall> {
    calls.iter().filter_map(|call| match call {
        OverCall::Running(running) => Some(running),
        OverCall::Framed(_) => None,
    })
}

/// How far back the framed functions look. A row stays in the history while it is within either limit.
#[derive(Clone, Copy, Debug, Default)]
pub struct HistoryLimit {
    /// The most rows that any `ROWS` frame or `lag` goes back.
    pub rows: usize,
    /// The most time that any `RANGE` frame goes back.
    pub micros: Option<i64>,
}

struct HistoryRow {
    time: i64,
    bytes: RowBytes,
}

#[derive(Default)]
struct Partition {
    /// Oldest first.
    history: Vec<HistoryRow>,
    /// One for each running call.
    running: Vec<RunningState>,
}

impl Partition {
    /// Adds `new_rows`, which are indices into `rows` and `times`, and drops the rows that no function can reach now.
    fn extend_history(&mut self, new_rows: &[u32], rows: &EncodedRows, times: &[i64], history_limit: HistoryLimit) {
        let Some(&newest) = new_rows.last() else { return };
        let earliest_time = history_limit.micros.map(|micros| times[newest as usize].saturating_sub(micros));
        let is_in_range = |time: i64| earliest_time.is_some_and(|earliest| time >= earliest);

        let in_range_count = new_rows.iter().rev().take_while(|&&row| is_in_range(times[row as usize])).count();
        let first_kept = new_rows.len().saturating_sub(in_range_count.max(history_limit.rows));
        let to_history = |&row: &u32| HistoryRow { time: times[row as usize], bytes: rows.row(row as usize).into() };
        self.history.extend(new_rows[first_kept..].iter().map(to_history));

        let out_of_range_count = self.history.partition_point(|row| !is_in_range(row.time));
        let surplus_count = self.history.len().saturating_sub(history_limit.rows);
        self.history.drain(..out_of_range_count.min(surplus_count));
    }
}

/// The rows of one partition that have become final.
struct NewRows<'a> {
    key: &'a [u8],
    /// Their indices in the batch of final rows, in the order of the window.
    rows: Vec<u32>,
}

/// One batch that has each partition in turn: its history, and then its new rows.
struct Layout {
    batch: RecordBatch,
    spans: Vec<Span>,
}

/// Where one partition is in a [`Layout`].
struct Span {
    start: usize,
    history_length: usize,
}

/// Adds a column for each of some window functions that share `PARTITION BY` and `ORDER BY`. The input is append-only.
pub struct OverAggregate {
    input: SchemaRef,
    output: SchemaRef,
    calls: Vec<OverCall>,
    history_limit: HistoryLimit,
    time: TimeColumn,
    key_codec: RowCodec,
    order_codec: RowCodec,
    row_codec: RowCodec,
    buffer: RowBuffer,
    partitions: KeyedState<Partition>,
}

impl OverAggregate {
    /// `input` has the columns that pass through, and then those that the calls read. `output` has the former, and then
    /// one for each call. `order` must start with the column of `time`, ascending.
    pub fn new(
        [input, output]: [SchemaRef; 2],
        partition: &[usize],
        order: &[(usize, SortOptions)],
        calls: Vec<OverCall>,
        history_limit: HistoryLimit,
        time: TimeColumn,
    ) -> Result<Self> {
        Ok(Self {
            key_codec: RowCodec::for_keys(&input, partition.iter().copied())?,
            order_codec: RowCodec::for_order(&input, order)?,
            row_codec: RowCodec::new(&input)?,
            buffer: RowBuffer::new(Some(time.column)),
            partitions: KeyedState::default(),
            input,
            output,
            calls,
            history_limit,
            time,
        })
    }

    /// Whether a partition is of no more use once all its rows are further back in time than the functions look.
    fn partitions_expire(&self) -> bool {
        self.history_limit.rows == 0 && running_calls(&self.calls).next().is_none()
    }

    fn lay_out(&self, batch: &RecordBatch, partitions: &[NewRows]) -> Result<Layout> {
        let mut history_rows = Vec::new();
        // These index the rows of `batch`, with `history_rows` after them.
        let mut indices = Vec::new();
        let mut spans = Vec::new();
        for new in partitions {
            let history = self.partitions.get(new.key).map_or(&[][..], |partition| &partition.history);
            spans.push(Span { start: indices.len(), history_length: history.len() });
            for row in history {
                indices.push((batch.num_rows() + history_rows.len()) as u32);
                history_rows.push(row.bytes.as_ref());
            }
            indices.extend_from_slice(&new.rows);
        }
        let all_rows = concat_batches(&self.input, [batch, &self.row_codec.decode(history_rows)?])?;
        Ok(Layout { batch: take_rows(&all_rows, indices)?, spans })
    }

    /// The result for a `batch` of rows that have become final, in the order of the window.
    fn evaluate(&mut self, batch: &RecordBatch) -> Result<RecordBatch> {
        let keys = self.key_codec.encode(batch)?;
        let sort_keys = self.order_codec.encode(batch)?;
        let mut sorted_rows: Vec<u32> = (0..batch.num_rows() as u32).collect();
        sorted_rows.sort_by_key(|&row| sort_keys.row(row as usize));
        let partitions = split_by_key(&sorted_rows, &keys);
        let layout = self.lay_out(batch, &partitions)?;

        let rows = self.row_codec.encode(batch)?;
        let times = times(batch, self.time.column);
        let partitions_expire = self.partitions_expire();
        // For each call, its values for each partition.
        let mut values: Vec<Vec<ArrayRef>> = vec![Vec::new(); self.calls.len()];
        for (new, span) in partitions.iter().zip(&layout.spans) {
            let timer = match new.rows.last() {
                Some(&newest) if partitions_expire => {
                    times[newest as usize].saturating_add(self.history_limit.micros.unwrap_or(0))
                }
                _ => END_OF_TIME,
            };
            let partition = self.partitions.entry(new.key, timer);
            let peer_groups = peer_groups(&new.rows, &sort_keys, span.start + span.history_length);
            let mut running_index = 0;
            for (call, values) in self.calls.iter().zip(&mut values) {
                match call {
                    OverCall::Framed(function) => {
                        let frame_rows = layout.batch.slice(span.start, span.history_length + new.rows.len());
                        values.push(function.evaluate(&frame_rows)?.slice(span.history_length, new.rows.len()));
                    }
                    OverCall::Running(call) => {
                        if running_index == partition.running.len() {
                            partition.running.push(call.new_state()?);
                        }
                        values.push(call.advance(
                            &mut partition.running[running_index],
                            &layout.batch,
                            &peer_groups,
                        )?);
                        running_index += 1;
                    }
                }
            }
            partition.extend_history(&new.rows, &rows, &times, self.history_limit);
        }
        self.assemble(batch, sorted_rows, &partitions, &values)
    }

    /// Puts the `sorted_rows` of `batch` beside the `values` of each call, which are in the order of the `partitions`.
    fn assemble(
        &self,
        batch: &RecordBatch,
        sorted_rows: Vec<u32>,
        partitions: &[NewRows],
        values: &[Vec<ArrayRef>],
    ) -> Result<RecordBatch> {
        let mut value_index_of_row = vec![0; batch.num_rows()];
        for (index, &row) in partitions.iter().flat_map(|new| &new.rows).enumerate() {
            value_index_of_row[row as usize] = index as u32;
        }
        let value_indices = sorted_rows.iter().map(|&row| value_index_of_row[row as usize]);
        let value_indices = UInt32Array::from_iter_values(value_indices);

        let passed_count = self.output.fields().len() - self.calls.len();
        let mut columns = take_rows(batch, sorted_rows)?.columns()[..passed_count].to_vec();
        for of_call in values {
            let parts: Vec<_> = of_call.iter().map(AsRef::as_ref).collect();
            columns.push(take(&concat(&parts)?, &value_indices, None)?);
        }
        batch_of(&self.output, columns, batch.num_rows())
    }
}

/// Splits `rows` into partitions, each of which keeps their order.
fn split_by_key<'a>(rows: &[u32], keys: &'a EncodedRows) -> Vec<NewRows<'a>> {
    let mut rows_by_key: HashMap<&[u8], Vec<u32>> = HashMap::new();
    for &row in rows {
        rows_by_key.entry(keys.row(row as usize)).or_default().push(row);
    }
    rows_by_key.into_iter().map(|(key, rows)| NewRows { key, rows }).collect()
}

/// The runs of sorted `rows` that have equal sort keys, as ranges in a batch that has those rows from `start` on.
fn peer_groups(rows: &[u32], sort_keys: &EncodedRows, mut start: usize) -> Vec<Range<usize>> {
    let mut groups = Vec::new();
    for peers in rows.chunk_by(|&a, &b| sort_keys.row(a as usize) == sort_keys.row(b as usize)) {
        groups.push(start..start + peers.len());
        start += peers.len();
    }
    groups
}

impl Operator for OverAggregate {
    fn process(&mut self, inputs: Vec<Changes>, context: &mut Context) -> Result<Changes> {
        for batch in Changes::all_inserted(inputs) {
            self.buffer.push(batch)?;
        }
        let frontier = self.time.frontier.at(context.time);
        let final_rows = concat_batches(&self.input, &self.buffer.release(frontier)?)?;
        let mut changes = Changes::default();
        if final_rows.num_rows() > 0 {
            changes.inserted.push(self.evaluate(&final_rows)?);
        }
        let range_micros = self.history_limit.micros.unwrap_or(0);
        self.partitions.fire_timers(frontier, |partition| {
            let expires_at = partition.history.last()?.time.saturating_add(range_micros);
            (expires_at >= frontier).then_some(expires_at)
        });
        Ok(changes)
    }

    fn state_size(&self) -> usize {
        let partitions_size = self.partitions.size(|partition| {
            let history = partition.history.iter().map(|row| row.bytes.len() + ENTRY_OVERHEAD_BYTES);
            history.chain(partition.running.iter().map(RunningState::size)).sum()
        });
        self.buffer.size() + partitions_size
    }

    fn save(&mut self, out: &mut StateWriter) -> Result<()> {
        self.buffer.save(out);
        self.partitions.save(&self.key_codec, out, |partition, out| {
            out.count(partition.history.len());
            for row in &partition.history {
                out.number(row.time);
            }
        })?;
        let history = self.partitions.values().flat_map(|partition| &partition.history);
        out.rows(&self.row_codec, history.map(|row| row.bytes.as_ref()))?;
        for partition in self.partitions.values_mut() {
            for (call, state) in running_calls(&self.calls).zip(&mut partition.running) {
                call.save(state, out)?;
            }
        }
        Ok(())
    }

    fn restore(&mut self, saved: &mut StateReader) -> Result<()> {
        self.buffer.restore(saved)?;
        let keys = saved.rows(&self.key_codec)?;
        let mut rows = saved.rows(&self.row_codec)?;
        self.partitions.restore(keys, saved, |saved| {
            let history =
                saved.list(|saved| Ok(HistoryRow { time: saved.number()?, bytes: rows.next_row()?.into() }))?;
            let running = running_calls(&self.calls).map(|call| call.restore(saved)).collect::<Result<_>>()?;
            Ok(Partition { history, running })
        })
    }
}
