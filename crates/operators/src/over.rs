//! Window functions that look back, in the order of event time: `lag`, moving frames and running totals.
//!
//! A row waits until time has passed it. It is then evaluated after the few earlier rows of its
//! partition that the functions can reach.

use std::ops::Range;
use std::sync::Arc;

use arrow::array::{ArrayRef, RecordBatch};
use arrow::compute::{SortOptions, concat, concat_batches};
use arrow::datatypes::SchemaRef;
use datafusion_physical_plan::WindowExpr;

use super::keyed::{Bytes, Keyed, OVERHEAD};
use super::pending::Pending;
use super::running::{Running, RunningState};
use super::{Changes, Context, Operator, StateReader, StateWriter, TimeColumn, batch_of, take_rows, times};
use weir_core::Result;
use weir_core::row_codec::RowCodec;

#[derive(Clone, Debug)]
pub enum OverCall {
    /// DataFusion's own function, over the rows within reach.
    Framed(Arc<dyn WindowExpr>),
    Running(Running),
}

fn running(calls: &[OverCall]) -> impl Iterator<Item = &Running> {
    calls.iter().filter_map(|call| if let OverCall::Running(running) = call { Some(running) } else { None })
}

/// How far back the functions look.
#[derive(Clone, Copy, Debug, Default)]
pub struct Reach {
    pub rows: usize,
    pub micros: Option<i64>,
}

#[derive(Default)]
struct Partition {
    /// The rows within reach, oldest first, each with its time.
    recent: Vec<(i64, Bytes)>,
    running: Vec<RunningState>,
}

pub struct Over {
    /// The columns that pass through, and then those that the calls are made from.
    input: SchemaRef,
    output: SchemaRef,
    calls: Vec<OverCall>,
    reach: Reach,
    time: TimeColumn,
    keys: RowCodec,
    order: RowCodec,
    rows: RowCodec,
    pending: Pending,
    partitions: Keyed<Partition>,
}

impl Over {
    pub fn new(
        [input, output]: [SchemaRef; 2],
        partition: &[usize],
        order: &[(usize, SortOptions)],
        calls: Vec<OverCall>,
        reach: Reach,
        time: TimeColumn,
    ) -> Result<Self> {
        let (keys, order, rows) = (
            RowCodec::of_keys(&input, partition.iter().copied())?,
            RowCodec::sorted(&input, order)?,
            RowCodec::new(&input)?,
        );
        Ok(Self {
            input,
            output,
            calls,
            reach,
            time,
            keys,
            order,
            rows,
            pending: Pending::default(),
            partitions: Keyed::default(),
        })
    }

    /// Whether a partition is of no use once its rows are out of reach in time.
    fn is_freed_by_time(&self) -> bool {
        self.reach.rows == 0 && self.calls.iter().all(|call| matches!(call, OverCall::Framed(_)))
    }

    fn evaluate(&mut self, ready: &RecordBatch) -> Result<RecordBatch> {
        let (keys, order) = (self.keys.encode(ready)?, self.order.encode(ready)?);
        let mut in_time: Vec<u32> = (0..ready.num_rows() as u32).collect();
        in_time.sort_by_key(|&row| order.row(row as usize));
        let mut members: hashbrown::HashMap<&[u8], Vec<u32>> = hashbrown::HashMap::new();
        in_time.iter().for_each(|&row| members.entry(keys.row(row as usize)).or_default().push(row));
        let members: Vec<_> = members.into_iter().collect();

        // One batch holds each partition in turn: its earlier rows, and then its new ones.
        let earlier =
            members.iter().filter_map(|(key, _)| self.partitions.get(key)).flat_map(|partition| &partition.recent);
        let both = concat_batches(&self.input, [ready, &self.rows.decode(earlier.map(|(_, row)| row.as_ref()))?])?;
        let (mut layout, mut next_earlier, mut spans) = (Vec::new(), ready.num_rows() as u32, Vec::new());
        for (key, rows) in &members {
            let (start, count) = (layout.len(), self.partitions.get(key).map_or(0, |partition| partition.recent.len()));
            layout.extend((next_earlier..).take(count).chain(rows.iter().copied()));
            next_earlier += count as u32;
            spans.push((start, start + count..layout.len()));
        }
        let laid_out = take_rows(&both, layout)?;

        let (mut pieces, mut places) = (vec![Vec::<ArrayRef>::new(); self.calls.len()], vec![0; ready.num_rows()]);
        members
            .iter()
            .flat_map(|(_, rows)| rows)
            .enumerate()
            .for_each(|(place, &row)| places[row as usize] = place as u32);
        let (encoded, times, expires) =
            (self.rows.encode(ready)?, times(ready, self.time.column), self.is_freed_by_time());
        for ((key, rows), (start, new)) in members.iter().zip(spans) {
            let newest = rows.last().map_or(0, |&row| times[row as usize]);
            let due = if expires { newest.saturating_add(self.reach.micros.unwrap_or(0)) } else { i64::MAX };
            let (partition, mut states) = (self.partitions.entry(key, due), 0..);
            let mut at = new.start;
            let runs = rows.chunk_by(|&a, &b| order.row(a as usize) == order.row(b as usize));
            let peers: Vec<Range<usize>> = runs
                .map(|run| {
                    at..{
                        at += run.len();
                        at
                    }
                })
                .collect();
            for (call, pieces) in self.calls.iter().zip(&mut pieces) {
                pieces.push(match call {
                    OverCall::Framed(function) => {
                        function.evaluate(&laid_out.slice(start, new.end - start))?.slice(new.start - start, new.len())
                    }
                    OverCall::Running(running) => {
                        let state = states.next().unwrap_or(0);
                        if state == partition.running.len() {
                            partition.running.push(running.start()?);
                        }
                        running.advance(&mut partition.running[state], &laid_out, &peers)?
                    }
                });
            }
            let is_near = |time: i64| self.reach.micros.is_some_and(|micros| time >= newest.saturating_sub(micros));
            let near = rows.iter().rev().take_while(|&&row| is_near(times[row as usize])).count().max(self.reach.rows);
            partition.recent.extend(
                rows[rows.len().saturating_sub(near)..]
                    .iter()
                    .map(|&row| (times[row as usize], encoded.row(row as usize).into())),
            );
            let far = partition
                .recent
                .partition_point(|(time, _)| !is_near(*time))
                .min(partition.recent.len().saturating_sub(self.reach.rows));
            partition.recent.drain(..far);
        }

        let passed = self.output.fields().len() - self.calls.len();
        let mut columns = take_rows(ready, in_time.clone())?.columns()[..passed].to_vec();
        let places = arrow::array::UInt32Array::from_iter_values(in_time.iter().map(|&row| places[row as usize]));
        for pieces in pieces {
            columns.push(arrow::compute::take(
                &concat(&pieces.iter().map(AsRef::as_ref).collect::<Vec<_>>())?,
                &places,
                None,
            )?);
        }
        batch_of(&self.output, columns, ready.num_rows())
    }
}

impl Operator for Over {
    fn step(&mut self, inputs: Vec<Changes>, context: &mut Context) -> Result<Changes> {
        let (column, frontier) = (Some(self.time.column), self.time.bound.at(context.time));
        Changes::all_inserted(inputs).try_for_each(|batch| self.pending.push(batch, column))?;
        let ready = concat_batches(&self.input, &self.pending.release(frontier, column)?)?;
        let results = (ready.num_rows() > 0).then(|| self.evaluate(&ready)).transpose()?;
        let reach = self.reach.micros.unwrap_or(0);
        self.partitions.expire(frontier, |partition| {
            partition.recent.last().map(|(time, _)| time.saturating_add(reach)).filter(|&due| due >= frontier)
        });
        Ok(Changes::inserts(results.into_iter().collect()))
    }

    fn size(&self) -> usize {
        let state = |state: &RunningState| if let RunningState::Aggregate(it) = state { it.size() } else { 0 };
        let partition = |it: &Partition| {
            it.recent.iter().map(|(_, row)| row.len() + OVERHEAD).chain(it.running.iter().map(state)).sum()
        };
        self.pending.size() + self.partitions.size(partition)
    }

    fn state_name(&self) -> Option<&'static str> {
        Some("window functions")
    }

    fn save(&mut self, out: &mut StateWriter) -> Result<()> {
        out.batches(self.pending.batches());
        self.partitions.save(&self.keys, out, |partition, out| {
            out.count(partition.recent.len());
            partition.recent.iter().for_each(|(time, _)| out.number(*time));
        })?;
        out.rows(&self.rows, self.partitions.values().flat_map(|it| &it.recent).map(|(_, row)| row.as_ref()))?;
        for partition in self.partitions.values_mut() {
            running(&self.calls).zip(&mut partition.running).try_for_each(|(call, state)| call.save(state, out))?;
        }
        Ok(())
    }

    fn restore(&mut self, saved: &mut StateReader) -> Result<()> {
        self.pending.restore(saved, Some(self.time.column))?;
        let (keys, mut rows) = (saved.rows(&self.keys)?, saved.rows(&self.rows)?);
        self.partitions.restore(keys, saved, |saved| {
            let recent = saved.list(|saved| Ok((saved.number()?, rows.next()?.into())))?;
            Ok(Partition {
                recent,
                running: running(&self.calls).map(|call| call.restore(saved)).collect::<Result<_>>()?,
            })
        })
    }
}
