//! The first rows of each partition in some order: top-N, and deduplication to the first or latest row of each key.

use std::iter::repeat_n;
use std::ops::RangeInclusive;
use std::sync::Arc;

use arrow::array::{RecordBatch, UInt64Array};
use arrow::compute::SortOptions;
use arrow::datatypes::SchemaRef;
use weir_core::batch::{batch_of, times};
use weir_core::row_codec::{RowBytes, RowCodec};
use weir_core::state::{StateReader, StateWriter};
use weir_core::{ChangeKind, Changes, Result};

use crate::frontier::END_OF_TIME;
use crate::state::{ENTRY_OVERHEAD_BYTES, KeyedState, SmallSortedMap};
use crate::{Context, Operator, Ranking, TimeColumn};

/// What a [`TopN`] computes.
#[derive(Clone, Debug)]
pub struct TopNSpec {
    /// The rows' columns, and then any that are only partitioned or sorted on.
    pub input: SchemaRef,
    /// The rows' columns, and then their rank if that is shown.
    pub output: SchemaRef,
    /// Whether the last column of the output is the rank.
    pub shows_rank: bool,
    /// The columns of `PARTITION BY`.
    pub partition: Vec<usize>,
    /// The columns of `ORDER BY`.
    pub order: Vec<(usize, SortOptions)>,
    /// How rows are numbered.
    pub ranking: Ranking,
    /// The ranks that are wanted.
    pub ranks: RangeInclusive<u64>,
    /// Whether the input has deletes. All its rows must then be kept, since any may move up into the result.
    pub is_input_updating: bool,
    /// Whether each row is emitted once, when it is final. If not, the result is updating.
    pub is_final: bool,
    /// A partition column, by which whole partitions close, or else the first column of an ascending order.
    pub closing: Option<TimeColumn>,
}

impl TopNSpec {
    fn last_rank(&self) -> u64 {
        *self.ranks.end()
    }
}

struct StoredRow {
    bytes: Arc<[u8]>,
    /// How many bytes of the row's position are its sort key.
    sort_key_length: u32,
    copies: u32,
    /// Its time in the closing column.
    time: i64,
}

/// A row of the result.
struct RankedRow {
    rank: u64,
    bytes: Arc<[u8]>,
}

impl RankedRow {
    fn new((rank, row): (u64, &StoredRow)) -> Self {
        Self { rank, bytes: row.bytes.clone() }
    }
}

#[derive(Default)]
struct Partition {
    /// The rows by *position*: the sort key, and then what breaks ties. If the input is updating, that is the row
    /// itself, so that a delete can find it. If not, it is the order of arrival.
    rows: SmallSortedMap<StoredRow>,
    /// How many of its rows have been emitted as final.
    emitted_count: usize,
    /// Whether the current micro-batch has noted its [`OldResult`].
    is_changed: bool,
    /// To find the last wanted rank among ties takes a pass, so that waits until there are more rows than this.
    trim_threshold: usize,
}

/// A partition's result as it was before the current micro-batch.
struct OldResult {
    key: RowBytes,
    rows: Vec<RankedRow>,
}

impl Partition {
    /// Each row with its rank, as far as the last wanted rank.
    fn ranked<'a>(&'a self, spec: &'a TopNSpec) -> impl Iterator<Item = (u64, &'a StoredRow)> {
        let mut row_number = 0;
        let mut rank = 0;
        let mut previous_sort_key = None;
        let copies = self.rows.iter().flat_map(|(position, row)| repeat_n((position, row), row.copies as usize));
        copies.map_while(move |(position, row)| {
            let sort_key = Some(&position[..row.sort_key_length as usize]);
            row_number += 1;
            rank = spec.ranking.next(rank, row_number, sort_key == previous_sort_key);
            previous_sort_key = sort_key;
            (rank <= spec.last_rank()).then_some((rank, row))
        })
    }

    /// The rows that have a wanted rank.
    fn result<'a>(&'a self, spec: &'a TopNSpec) -> impl Iterator<Item = (u64, &'a StoredRow)> {
        self.ranked(spec).filter(|(rank, _)| spec.ranks.contains(rank))
    }

    /// The rows of the result that have not been emitted as final.
    fn open_rows<'a>(&'a self, spec: &'a TopNSpec) -> impl Iterator<Item = (u64, &'a StoredRow)> {
        self.result(spec).skip(self.emitted_count)
    }

    /// A quick test for a new row of an append-only input, which most rows fail: whether it may get a wanted rank.
    #[inline]
    fn may_admit(&self, spec: &TopNSpec, position: &[u8], sort_key: &[u8]) -> bool {
        if spec.ranking == Ranking::DenseRank || (self.rows.len() as u64) < spec.last_rank() {
            return true;
        }
        let Some((last, _)) = self.rows.iter().next_back() else { return true };
        *position <= **last || (spec.ranking == Ranking::Rank && last.starts_with(sort_key))
    }

    #[inline]
    fn delete(&mut self, position: &[u8]) {
        match self.rows.get_mut(position) {
            Some(row) if row.copies > 1 => row.copies -= 1,
            _ => self.rows.remove(position),
        }
    }

    /// Drops the rows after the last wanted rank. With an append-only input, they can never move up.
    #[inline]
    fn trim(&mut self, spec: &TopNSpec) {
        let mut kept = spec.last_rank() as usize;
        if self.rows.len() <= self.trim_threshold.max(kept) {
            return;
        }
        if spec.ranking != Ranking::RowNumber {
            kept = self.ranked(spec).count();
            self.trim_threshold = kept + kept / 4;
        }
        self.rows.truncate(kept);
    }
}

/// Keeps the rows of each partition that have, or may yet get, a wanted rank.
///
/// Of the rows of an append-only input that tie, the first to arrive leads an ascending order, and the last to arrive
/// leads a descending one.
pub struct TopN {
    spec: TopNSpec,
    key_codec: RowCodec,
    order_codec: RowCodec,
    row_codec: RowCodec,
    partitions: KeyedState<Partition>,
    /// How many rows have arrived.
    arrivals: u64,
}

impl TopN {
    /// An operator with no rows yet.
    pub fn new(spec: TopNSpec) -> Result<Self> {
        let row_width = spec.output.fields().len() - usize::from(spec.shows_rank);
        Ok(Self {
            key_codec: RowCodec::for_keys(&spec.input, spec.partition.iter().copied())?,
            order_codec: RowCodec::for_order(&spec.input, &spec.order)?,
            row_codec: RowCodec::for_columns(&spec.input, 0..row_width)?,
            spec,
            partitions: KeyedState::default(),
            arrivals: 0,
        })
    }

    /// Inserts or deletes the rows of `batch`. If the result is updating, notes how each partition stood before.
    fn apply(&mut self, batch: &RecordBatch, kind: ChangeKind, old_results: &mut Vec<OldResult>) -> Result<()> {
        let spec = &self.spec;
        let keys = self.key_codec.encode(batch)?;
        let sort_keys = self.order_codec.encode(batch)?;
        let rows = self.row_codec.encode(batch)?;
        let times = spec.closing.as_ref().map(|closing| times(batch, closing.column));
        let is_descending = spec.order.first().is_some_and(|(_, options)| options.descending);
        let mut position = Vec::new();
        for index in 0..batch.num_rows() {
            let sort_key = sort_keys.row(index);
            let time = times.as_ref().map_or(END_OF_TIME, |times| times[index]);
            let partition = self.partitions.entry(keys.row(index), time);
            self.arrivals += 1;
            position.clear();
            position.extend_from_slice(sort_key);
            if spec.is_input_updating {
                position.extend_from_slice(rows.row(index));
            } else {
                let arrival = if is_descending { !self.arrivals } else { self.arrivals };
                position.extend_from_slice(&arrival.to_be_bytes());
                if !partition.may_admit(spec, &position, sort_key) {
                    continue;
                }
            }
            if !spec.is_final && !partition.is_changed {
                partition.is_changed = true;
                let rows = partition.result(spec).map(RankedRow::new).collect();
                old_results.push(OldResult { key: keys.row(index).into(), rows });
            }
            if kind == ChangeKind::Delete {
                partition.delete(&position);
            } else if spec.is_input_updating
                && let Some(equal) = partition.rows.get_mut(&position)
            {
                equal.copies += 1;
            } else {
                let sort_key_length = sort_key.len() as u32;
                let row = StoredRow { bytes: rows.row(index).into(), sort_key_length, copies: 1, time };
                partition.rows.insert(position.as_slice().into(), row);
            }
            if !spec.is_input_updating {
                partition.trim(spec);
            }
        }
        Ok(())
    }

    /// The changes from the `old_results` of some partitions to their results now.
    fn changes_since(&mut self, old_results: Vec<OldResult>) -> Result<Changes> {
        let mut deleted = Vec::new();
        let mut inserted = Vec::new();
        for OldResult { key, rows } in old_results {
            let Some(partition) = self.partitions.get_mut(&key) else { continue };
            partition.is_changed = false;
            let mut old_rows = rows.into_iter();
            for (rank, row) in partition.result(&self.spec) {
                let old = old_rows.next();
                if old.as_ref().is_some_and(|old| old.rank == rank && old.bytes == row.bytes) {
                    continue;
                }
                deleted.extend(old);
                inserted.push(RankedRow::new((rank, row)));
            }
            deleted.extend(old_rows);
            if partition.rows.is_empty() {
                self.partitions.remove(&key);
            }
        }
        Ok(Changes { deleted: vec![self.decode(&deleted)?], inserted: vec![self.decode(&inserted)?] })
    }

    /// Frees the partitions that `frontier` has closed. If the result is append-only, gives the rows that are now
    /// final.
    fn advance_to(&mut self, frontier: i64) -> Vec<RankedRow> {
        let spec = &self.spec;
        let closes_partitions = spec.closing.as_ref().is_none_or(|closing| spec.partition.contains(&closing.column));
        let mut final_rows = Vec::new();
        self.partitions.fire_timers(frontier, |partition| {
            if spec.is_final {
                let count_before = final_rows.len();
                let is_final = |(_, row): &(u64, &StoredRow)| row.time < frontier || frontier == END_OF_TIME;
                final_rows.extend(partition.open_rows(spec).take_while(is_final).map(RankedRow::new));
                partition.emitted_count += final_rows.len() - count_before;
            }
            if closes_partitions {
                return None;
            }
            // The partition stays even with no open row, so that later rows are ranked after those that were emitted.
            Some(partition.open_rows(spec).next().map_or(END_OF_TIME, |(_, row)| row.time))
        });
        final_rows
    }

    fn decode(&self, rows: &[RankedRow]) -> Result<RecordBatch> {
        let mut columns = self.row_codec.decode(rows.iter().map(|row| row.bytes.as_ref()))?.columns().to_vec();
        if self.spec.shows_rank {
            columns.push(Arc::new(UInt64Array::from_iter_values(rows.iter().map(|row| row.rank))));
        }
        batch_of(&self.spec.output, columns, rows.len())
    }
}

impl Operator for TopN {
    fn process(&mut self, inputs: Vec<Changes>, context: &mut Context) -> Result<Changes> {
        let input = Changes::merged(inputs);
        let mut old_results = Vec::new();
        for batch in &input.deleted {
            self.apply(batch, ChangeKind::Delete, &mut old_results)?;
        }
        for batch in &input.inserted {
            self.apply(batch, ChangeKind::Insert, &mut old_results)?;
        }
        let mut changes = self.changes_since(old_results)?;
        // At the end, an updating result has nothing left to emit.
        if self.spec.is_final || !context.time.ended {
            let final_rows = self.advance_to(context.time.frontier_of(self.spec.closing.as_ref()));
            changes.push(ChangeKind::Insert, self.decode(&final_rows)?);
        }
        Ok(changes)
    }

    fn state_size(&self) -> usize {
        self.partitions.size(|partition| {
            let rows = partition.rows.iter();
            rows.map(|(position, row)| position.len() + row.bytes.len() + 3 * ENTRY_OVERHEAD_BYTES).sum()
        })
    }

    fn save(&mut self, out: &mut StateWriter) -> Result<()> {
        out.number(self.arrivals as i64);
        self.partitions.save(&self.key_codec, out, |partition, out| {
            out.count(partition.emitted_count);
            out.count(partition.rows.len());
            for (position, row) in partition.rows.iter() {
                let arrival = match position.last_chunk() {
                    Some(&bytes) if !self.spec.is_input_updating => i64::from_be_bytes(bytes),
                    _ => 0,
                };
                out.number(arrival);
                out.number(row.copies.into());
                out.number(row.time);
            }
        })?;
        let all_rows = || self.partitions.values().flat_map(|partition| partition.rows.iter());
        out.rows(&self.order_codec, all_rows().map(|(position, row)| &position[..row.sort_key_length as usize]))?;
        out.rows(&self.row_codec, all_rows().map(|(_, row)| row.bytes.as_ref()))
    }

    fn restore(&mut self, saved: &mut StateReader) -> Result<()> {
        self.arrivals = saved.number()? as u64;
        let keys = saved.rows(&self.key_codec)?;
        let mut sort_keys = saved.rows(&self.order_codec)?;
        let mut rows = saved.rows(&self.row_codec)?;
        self.partitions.restore(keys, saved, |saved| {
            let mut partition = Partition { emitted_count: saved.count()?, ..Partition::default() };
            for _ in 0..saved.count()? {
                let sort_key = sort_keys.next_row()?;
                let bytes = rows.next_row()?;
                let arrival = saved.number()?.to_be_bytes();
                let copies = saved.number()? as u32;
                let time = saved.number()?;
                let tie_breaker = if self.spec.is_input_updating { bytes } else { &arrival };
                let row = StoredRow { bytes: bytes.into(), sort_key_length: sort_key.len() as u32, copies, time };
                partition.rows.insert([sort_key, tie_breaker].concat().into(), row);
            }
            Ok(partition)
        })
    }
}
