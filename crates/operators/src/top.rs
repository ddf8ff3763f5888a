//! The first rows of each partition, in some order: top-N, and the first or latest row per key.

use std::sync::Arc;

use arrow::array::{RecordBatch, UInt64Array};
use arrow::compute::SortOptions;
use arrow::datatypes::SchemaRef;

use super::keyed::{Bytes, Keyed, OVERHEAD};
use super::sorted::Sorted;
use super::{Changes, Context, Operator, Ranking, StateReader, StateWriter, TimeColumn, batch_of, times};
use weir_core::Result;
use weir_core::row_codec::RowCodec;

#[derive(Clone, Debug)]
pub struct TopNSpec {
    /// The rows' columns, and then any that are only partitioned or sorted on.
    pub input: SchemaRef,
    /// The rows' columns, and then their rank if that is shown.
    pub output: SchemaRef,
    pub shows_rank: bool,
    pub partition: Vec<usize>,
    pub order: Vec<(usize, SortOptions)>,
    pub ranking: Ranking,
    /// The ranks that are wanted.
    pub ranks: std::ops::RangeInclusive<u64>,
    /// Whether rows may be deleted, so that all must be kept.
    pub input_changes: bool,
    /// Whether each row is given once, when it is final.
    pub is_final: bool,
    /// A partition column by which whole partitions end, or else the time by which rows ascend.
    pub closing: Option<TimeColumn>,
}

#[derive(Clone)]
struct Row {
    bytes: Arc<[u8]>,
    /// How much of its key is the sort key.
    sort_length: u32,
    copies: u32,
    time: i64,
}

#[derive(Default)]
struct Partition {
    /// By sort key, and then by what breaks ties.
    rows: Sorted<Row>,
    /// How many of its rows were given as final.
    given: usize,
    /// Whether the current micro-batch has noted how it stood before.
    touched: bool,
    /// Finding the last wanted rank takes a pass, so that waits until there are more rows than this.
    trim_above: usize,
}

type Ranked = Vec<(u64, Arc<[u8]>)>;

pub struct TopN {
    shape: TopNSpec,
    keys: RowCodec,
    order: RowCodec,
    rows: RowCodec,
    partitions: Keyed<Partition>,
    arrivals: u64,
}

impl Partition {
    /// Each row with its rank, as far as the last wanted one.
    fn ranked<'a>(&'a self, shape: &'a TopNSpec) -> impl Iterator<Item = (u64, &'a Row)> {
        let (mut number, mut rank, mut last) = (0, 0, None);
        let copies = self.rows.iter().flat_map(|entry| std::iter::repeat_n(entry, entry.1.copies as usize));
        copies.map_while(move |(key, row)| {
            let sort_key = Some(&key[..row.sort_length as usize]);
            number += 1;
            rank = shape.ranking.next(rank, number, sort_key == last);
            last = sort_key;
            (rank <= *shape.ranks.end()).then_some((rank, row))
        })
    }

    fn wanted<'a>(&'a self, shape: &'a TopNSpec) -> impl Iterator<Item = (u64, &'a Row)> {
        self.ranked(shape).filter(|(rank, _)| shape.ranks.contains(rank))
    }
}

impl TopN {
    pub fn new(shape: TopNSpec) -> Result<Self> {
        Ok(Self {
            keys: RowCodec::of_keys(&shape.input, shape.partition.iter().copied())?,
            order: RowCodec::sorted(&shape.input, &shape.order)?,
            rows: RowCodec::of(&shape.input, 0..shape.output.fields().len() - usize::from(shape.shows_rank))?,
            shape,
            partitions: Keyed::default(),
            arrivals: 0,
        })
    }

    /// Adds or removes the rows of `batch`, and notes in `before` how each partition that it changes stood.
    fn apply(&mut self, batch: &RecordBatch, is_insert: bool, before: &mut Vec<(Bytes, Ranked)>) -> Result<()> {
        let (keys, order, rows) = (self.keys.encode(batch)?, self.order.encode(batch)?, self.rows.encode(batch)?);
        let (shape, due) = (&self.shape, self.shape.closing.as_ref().map(|closing| times(batch, closing.column)));
        // Of rows that tie, the first to come leads an ascending order, and the last a descending one.
        let flip = if shape.order.first().is_some_and(|(_, options)| options.descending) { u64::MAX } else { 0 };
        let mut place = Vec::new();
        for row in 0..batch.num_rows() {
            let (sort_key, time) = (order.row(row), due.as_ref().map_or(i64::MAX, |due| due[row]));
            let partition = self.partitions.entry(keys.row(row), time);
            self.arrivals += 1;
            place.clear();
            place.extend_from_slice(sort_key);
            place.extend_from_slice(if shape.input_changes { rows.row(row) } else { &[] });
            place.extend((self.arrivals ^ flip).to_be_bytes().iter().filter(|_| !shape.input_changes));
            let is_full = !shape.input_changes
                && shape.ranking != Ranking::DenseRank
                && partition.rows.len() as u64 >= *shape.ranks.end();
            let trails = |(last, _): (&Bytes, _)| {
                **last < *place && (shape.ranking == Ranking::RowNumber || !last.starts_with(sort_key))
            };
            if is_full && partition.rows.iter().next_back().is_some_and(trails) {
                continue;
            }
            if !shape.is_final && !std::mem::replace(&mut partition.touched, true) {
                before.push((
                    keys.row(row).into(),
                    partition.wanted(shape).map(|(rank, row)| (rank, row.bytes.clone())).collect(),
                ));
            }
            match partition.rows.get_mut(&place[..]).filter(|_| shape.input_changes) {
                Some(known) if is_insert => known.copies += 1,
                Some(known) if known.copies > 1 => known.copies -= 1,
                _ if !is_insert => partition.rows.remove(&place),
                _ => {
                    let new = Row { bytes: rows.row(row).into(), sort_length: sort_key.len() as u32, copies: 1, time };
                    partition.rows.insert(place[..].into(), new);
                }
            }
            if !shape.input_changes && partition.rows.len() > partition.trim_above.max(*shape.ranks.end() as usize) {
                let kept = if shape.ranking == Ranking::RowNumber {
                    *shape.ranks.end() as usize
                } else {
                    let kept = partition.ranked(shape).count();
                    partition.trim_above = kept + kept / 4;
                    kept
                };
                partition.rows.truncate(kept);
            }
        }
        Ok(())
    }

    fn differences(&mut self, before: Vec<(Bytes, Ranked)>) -> Result<Changes> {
        let (mut deleted, mut inserted) = (Ranked::new(), Ranked::new());
        for (key, old) in before {
            let Some(partition) = self.partitions.get_mut(&key) else { continue };
            partition.touched = false;
            let mut old = old.into_iter();
            for (rank, row) in partition.wanted(&self.shape) {
                match old.next() {
                    Some((was, bytes)) if was == rank && bytes == row.bytes => continue,
                    other => deleted.extend(other),
                }
                inserted.push((rank, row.bytes.clone()));
            }
            deleted.extend(old);
            if partition.rows.len() == 0 {
                self.partitions.remove(&key);
            }
        }
        Ok(Changes { deleted: vec![self.decode(&deleted)?], inserted: vec![self.decode(&inserted)?] })
    }

    fn decode(&self, rows: &Ranked) -> Result<RecordBatch> {
        let mut columns = self.rows.decode(rows.iter().map(|(_, bytes)| bytes.as_ref()))?.columns().to_vec();
        if self.shape.shows_rank {
            columns.push(Arc::new(UInt64Array::from_iter_values(rows.iter().map(|(rank, _)| *rank))));
        }
        batch_of(&self.shape.output, columns, rows.len())
    }
}

impl Operator for TopN {
    fn step(&mut self, inputs: Vec<Changes>, context: &mut Context) -> Result<Changes> {
        let (input, mut before) = (Changes::merged(inputs), Vec::new());
        input.deleted.iter().try_for_each(|batch| self.apply(batch, false, &mut before))?;
        input.inserted.iter().try_for_each(|batch| self.apply(batch, true, &mut before))?;
        let mut changes = self.differences(before)?;

        let (shape, frontier, mut settled) =
            (&self.shape, TimeColumn::frontier(&self.shape.closing, context.time), Ranked::new());
        let ends_partitions = shape.closing.as_ref().is_none_or(|closing| shape.partition.contains(&closing.column));
        if shape.is_final || !context.time.ended {
            self.partitions.expire(frontier, |partition| {
                let due = partition
                    .wanted(shape)
                    .skip(partition.given)
                    .take_while(|(_, row)| row.time < frontier || frontier == i64::MAX);
                let count = settled.len();
                settled.extend(due.filter(|_| shape.is_final).map(|(rank, row)| (rank, row.bytes.clone())));
                partition.given += settled.len() - count;
                (!ends_partitions)
                    .then(|| partition.wanted(shape).nth(partition.given).map_or(i64::MAX, |(_, row)| row.time))
            });
        }
        changes.push(true, self.decode(&settled)?);
        Ok(changes)
    }

    fn size(&self) -> usize {
        let rows = |partition: &Partition| {
            partition.rows.iter().map(|(key, row)| key.len() + row.bytes.len() + 3 * OVERHEAD).sum::<usize>()
        };
        self.partitions.size(rows)
    }

    fn open_rows(&mut self, _: Vec<RecordBatch>) -> Result<Vec<RecordBatch>> {
        let open = self.partitions.values().flat_map(|partition| partition.wanted(&self.shape).skip(partition.given));
        Ok(vec![self.decode(&open.map(|(rank, row)| (rank, row.bytes.clone())).collect())?])
    }

    fn state_name(&self) -> Option<&'static str> {
        Some("top rows")
    }

    fn save(&mut self, out: &mut StateWriter) -> Result<()> {
        out.number(self.arrivals as i64);
        self.partitions.save(&self.keys, out, |partition, out| {
            out.count(partition.given);
            out.count(partition.rows.len());
            for (place, row) in partition.rows.iter() {
                // Where rows only come, a place ends in the order of arrival.
                let arrival = place.last_chunk().map_or(0, |&bytes| i64::from_be_bytes(bytes));
                [if self.shape.input_changes { 0 } else { arrival }, row.copies.into(), row.time]
                    .into_iter()
                    .for_each(|it| out.number(it));
            }
        })?;
        let all = || self.partitions.values().flat_map(|partition| partition.rows.iter());
        out.rows(&self.order, all().map(|(place, row)| &place[..row.sort_length as usize]))?;
        out.rows(&self.rows, all().map(|(_, row)| row.bytes.as_ref()))
    }

    fn restore(&mut self, saved: &mut StateReader) -> Result<()> {
        self.arrivals = saved.number()? as u64;
        let (keys, mut order, mut rows) = (saved.rows(&self.keys)?, saved.rows(&self.order)?, saved.rows(&self.rows)?);
        let mut row = |saved: &mut StateReader| {
            let (sort_key, bytes, arrival) = (order.next()?, rows.next()?, saved.number()?.to_be_bytes());
            let place: Bytes = [sort_key, if self.shape.input_changes { bytes } else { &arrival }].concat().into();
            let (copies, time) = (saved.number()? as u32, saved.number()?);
            Ok((place, Row { bytes: bytes.into(), sort_length: sort_key.len() as u32, copies, time }))
        };
        self.partitions.restore(keys, saved, |saved| {
            let mut partition = Partition { given: saved.count()?, ..Partition::default() };
            saved.list(&mut row)?.into_iter().for_each(|(place, row)| partition.rows.insert(place, row));
            Ok(partition)
        })
    }
}
