//! Any number of rows for each partition, in a [`SortedMap`].
//!
//! The first table has the rows. The header of a map is how many ranks have gone to rows that were final and have been
//! dropped, as a little-endian `u64`. The key of an item is its **position**, and its value is a [tally](super::ranks)
//! and then a **payload**:
//!
//! | Input | Position | Payload |
//! |---|---|---|
//! | Append-only | Sort key, and a big-endian sequence number that is inverted if the latest row leads | The rest |
//! | Updating | Sort key, and the rest | Nothing |
//!
//! The second table has the same keys. What it holds depends on the [`Tracking`].

mod peers;

use std::ops::{Bound, Range};

use arrow::array::RecordBatch;
use weir_core::Result;
use weir_core::batch::times;
use weir_core::row_codec::EncodedRows;

use super::cuts::{Crossings, Cut};
use super::ranks::{COUNT_BYTES, Reranker, Standing, TALLY_BYTES, UNRANKED, add_rows};
use super::rows::{ArrivalOrder, Codecs, Output, RowList};
use super::{Closing, TopNSpec};
use crate::Ranking;
use crate::frontier::END_OF_TIME;
use crate::sort::{compare, sort_rows};
use crate::state::{DistinctKeys, EntryId, Key, SortedMap, StateTable};

const HEADER_BYTES: usize = size_of::<u64>();
const SEQUENCE_BYTES: usize = size_of::<u64>();

/// How the changes to the result are found.
#[derive(Clone, Copy, PartialEq)]
enum Tracking {
    /// `row_number` with a final result: there are none.
    None,
    /// `row_number`, shown: each row's tally has its rank.
    Ranks,
    /// `row_number`, not shown: the second table has the partition's two [cuts](super::cuts).
    Cuts,
    /// `rank` and `dense_rank`: the second table has a map of its [groups of peers](peers).
    Peers,
}

pub(super) struct Sorted {
    spec: TopNSpec,
    codecs: Codecs,
    tracking: Tracking,
}

/// What one call does to the row at one position.
#[derive(Clone, Copy)]
pub(super) struct RowChange<'a> {
    pub position: &'a [u8],
    pub payload: &'a [u8],
    sort_key: &'a [u8],
    /// How many copies are added. It is never zero.
    pub difference: i64,
    /// How many copies there are once it is applied.
    pub copies: u32,
}

/// The rows of one call that change some partition.
#[derive(Default)]
struct Chosen {
    /// Their indices, by partition and then by position.
    rows: Vec<u32>,
    /// For each partition: the index of its key, its entry, and which of `rows` it has.
    partitions: Vec<(usize, EntryId, Range<usize>)>,
}

/// One partition, while it is changed.
struct Partition<'a, 't> {
    key: Key<'a>,
    rows: SortedMap,
    table: &'a mut StateTable<'t>,
    second_table: &'a mut StateTable<'t>,
}

impl<'a, 't> Partition<'a, 't> {
    fn new(key: Key<'a>, entry: EntryId, state: &'a mut [StateTable<'t>]) -> Self {
        let (first, second) = state.split_at_mut(1);
        Self { key, rows: SortedMap::new(entry, HEADER_BYTES), table: &mut first[0], second_table: &mut second[0] }
    }

    /// How many ranks have gone to rows that were dropped.
    fn dropped_ranks(&self) -> u64 {
        self.rows.header(self.table).first_chunk().map_or(0, |count| u64::from_le_bytes(*count))
    }
}

impl Sorted {
    pub fn new(spec: &TopNSpec, codecs: &Codecs) -> Self {
        let tracking = match spec.ranking {
            Ranking::Rank | Ranking::DenseRank => Tracking::Peers,
            Ranking::RowNumber if spec.is_final => Tracking::None,
            Ranking::RowNumber if spec.shows_rank => Tracking::Ranks,
            Ranking::RowNumber => Tracking::Cuts,
        };
        Self { spec: spec.clone(), codecs: codecs.clone(), tracking }
    }

    /// The sort key and the rest of an item, in two parts.
    #[inline]
    fn parts<'a>(&self, position: &'a [u8], payload: &'a [u8]) -> [&'a [u8]; 2] {
        let sequence_bytes = if self.spec.is_input_updating { 0 } else { SEQUENCE_BYTES };
        [&position[..position.len().saturating_sub(sequence_bytes)], payload]
    }

    /// Applies the rows of `batch`, of which the first `delete_count` are deletes.
    pub fn apply(
        &self,
        batch: &RecordBatch,
        delete_count: usize,
        first_sequence: u64,
        state: &mut [StateTable],
    ) -> Result<Output> {
        let keys = self.codecs.key.encode(batch)?;
        let keys = DistinctKeys::of_rows(&keys);
        let sort_keys = self.codecs.order.encode(batch)?;
        let times = self.spec.closing.as_ref().map(|closing| times(batch, closing.column));
        let is_updating = self.spec.is_input_updating;

        let all_rests = if is_updating { Some(self.codecs.rest.encode(batch)?) } else { None };
        let chosen = self.choose(&keys, &sort_keys, all_rests.as_ref(), state)?;
        let rests = all_rests.map_or_else(|| self.codecs.rest.encode_rows(batch, &chosen.rows), Ok)?;
        let mut positions = Vec::new();
        let mut starts = vec![0];
        for &row in &chosen.rows {
            positions.extend_from_slice(sort_keys.row(row as usize));
            if is_updating {
                positions.extend_from_slice(rests.row(row as usize));
            } else {
                let sequence = first_sequence + u64::from(row);
                positions.extend(if self.spec.latest_leads() { !sequence } else { sequence }.to_be_bytes());
            }
            starts.push(positions.len());
        }

        let mut output = Output::default();
        let mut changes: Vec<RowChange> = Vec::new();
        let mut scratch = Scratch::default();
        for (key, entry, own_rows) in chosen.partitions {
            if let Some(times) = &times {
                state[0].set_timer(entry, times[chosen.rows[own_rows.start] as usize]);
            }
            changes.clear();
            for index in own_rows {
                let row = chosen.rows[index] as usize;
                let position = &positions[starts[index]..starts[index + 1]];
                let difference = if row < delete_count { -1 } else { 1 };
                match changes.last_mut() {
                    Some(last) if last.position == position => last.difference += difference,
                    _ => {
                        let payload = if is_updating { &[] } else { rests.row(index) };
                        let sort_key = sort_keys.row(row);
                        changes.push(RowChange { position, payload, sort_key, difference, copies: 0 });
                    }
                }
            }
            changes.retain(|change| change.difference != 0);
            self.change(Partition::new(keys.keys[key], entry, state), &mut changes, &mut scratch, &mut output)?;
        }
        Ok(output)
    }

    /// Sorts the rows of each partition. An updating input has `rests`. Of any other, only the rows that may get a
    /// rank are chosen.
    fn choose(
        &self,
        keys: &DistinctKeys,
        sort_keys: &EncodedRows,
        rests: Option<&EncodedRows>,
        state: &mut [StateTable],
    ) -> Result<Chosen> {
        let entries = state[0].entries(&keys.keys, &[0; HEADER_BYTES])?;
        if matches!(self.tracking, Tracking::Cuts | Tracking::Peers) {
            state[1].entries(&keys.keys, &[])?;
        }
        let rows_by_key = keys.rows_by_key();
        let mut chosen = Chosen::default();
        for (key, entry) in entries.into_iter().enumerate() {
            let start = chosen.rows.len();
            if let Some(rests) = rests {
                chosen.rows.extend_from_slice(rows_by_key.of(key));
                sort_rows(&mut chosen.rows[start..], sort_keys, |a, b| {
                    let order_by = |parts: &EncodedRows| compare(parts.row(a as usize), parts.row(b as usize));
                    order_by(sort_keys).then_with(|| order_by(rests))
                });
            } else {
                let partition = Partition::new(keys.keys[key], entry, state);
                self.admit(partition, rows_by_key.of(key), sort_keys, &mut chosen.rows)?;
            }
            if chosen.rows.len() > start {
                chosen.partitions.push((key, entry, start..chosen.rows.len()));
            }
        }
        Ok(chosen)
    }

    /// Adds those of the new `rows` of an append-only input that may get a rank to `admitted`, in order.
    fn admit(
        &self,
        mut partition: Partition,
        rows: &[u32],
        sort_keys: &EncodedRows,
        admitted: &mut Vec<u32>,
    ) -> Result<()> {
        let start = admitted.len();
        let sort_key = |row: u32| sort_keys.row(row as usize);
        let room = self.room(&partition);
        let has_peers = self.tracking == Tracking::Peers;
        let latest_leads = self.spec.latest_leads();
        if self.ranks_in_use(&mut partition)? < room {
            admitted.extend_from_slice(rows);
        } else if let Some((position, _)) = partition.rows.last(partition.table)? {
            let [last, _] = self.parts(position, &[]);
            admitted.extend(rows.iter().filter(|&&row| {
                let order = compare(sort_key(row), last);
                order.is_lt() || (order.is_eq() && (has_peers || latest_leads))
            }));
        }
        let order = ArrivalOrder { sort_keys, latest_leads };
        order.keep_first(admitted, start, if has_peers { usize::MAX } else { room });
        if has_peers {
            let mut kept = 0;
            for (group, peers) in admitted[start..].chunk_by(|&a, &b| sort_key(a) == sort_key(b)).enumerate() {
                let ranks_before = if self.spec.ranking == Ranking::DenseRank { group } else { kept };
                if ranks_before >= room {
                    break;
                }
                kept += peers.len();
            }
            admitted.truncate(start + kept);
        }
        Ok(())
    }

    /// How many ranks there are for the stored rows of an append-only input.
    fn room(&self, partition: &Partition) -> usize {
        self.spec.last_rank().saturating_sub(partition.dropped_ranks()) as usize
    }

    /// How many ranks the stored rows of an append-only input take up.
    fn ranks_in_use(&self, partition: &mut Partition) -> Result<usize> {
        if self.spec.ranking == Ranking::DenseRank {
            return Ok(partition.groups()?.len(partition.second_table));
        }
        Ok(partition.rows.len(partition.table))
    }

    fn change(
        &self,
        mut partition: Partition,
        changes: &mut [RowChange],
        scratch: &mut Scratch,
        output: &mut Output,
    ) -> Result<()> {
        if self.tracking == Tracking::Peers {
            self.change_peers(&mut partition, changes, scratch, output)?;
        } else {
            for change in changes.iter_mut() {
                change.copies = self.store(&mut partition, change, &mut scratch.value)?;
            }
            match self.tracking {
                Tracking::Ranks => self.renumber(&mut partition, changes, output)?,
                Tracking::Cuts => self.move_cuts(&mut partition, changes, scratch, output)?,
                Tracking::None | Tracking::Peers => {}
            }
            if !self.spec.is_input_updating {
                let room = self.room(&partition);
                partition.rows.truncate(partition.table, room)?;
            }
        }
        if partition.rows.is_empty(partition.table) && partition.dropped_ranks() == 0 {
            self.delete(partition)?;
        }
        Ok(())
    }

    /// Applies `change` to the map of rows, and gives how many copies the row now has.
    #[inline]
    fn store(&self, partition: &mut Partition, change: &RowChange, value: &mut Vec<u8>) -> Result<u32> {
        let has_ranks = self.tracking == Tracking::Ranks;
        value.clear();
        value.resize(if has_ranks { TALLY_BYTES } else { COUNT_BYTES }, 0);
        value.extend_from_slice(change.payload);
        let is_ranked = |value: &[u8]| has_ranks && Standing::read(value).rank != UNRANKED;
        add_rows(&mut partition.rows, partition.table, (change.position, value), change.difference, is_ranked)
    }

    /// Emits the rows whose `row_number` has changed.
    fn renumber(&self, partition: &mut Partition, changes: &[RowChange], output: &mut Output) -> Result<()> {
        let wanted_ranks = |standing: Standing| match standing.rank {
            UNRANKED => 0..0,
            rank => {
                let end = (rank + u64::from(standing.count)).min(self.spec.last_rank().saturating_add(1));
                rank.max(*self.spec.ranks.start())..end
            }
        };
        let key = partition.key.bytes();
        let reranker = Reranker { ranking: Ranking::RowNumber, last_rank: self.spec.last_rank() };
        reranker.run(
            &mut partition.rows,
            partition.table,
            changes,
            |change| change.position,
            |moved| {
                let parts = self.parts(moved.key, moved.payload);
                let old = wanted_ranks(moved.old);
                let new = wanted_ranks(moved.new);
                for rank in without(&old, &new) {
                    output.add(key, parts, rank, -1);
                }
                for rank in without(&new, &old) {
                    output.add(key, parts, rank, 1);
                }
                Ok(())
            },
        )
    }

    /// Emits the rows that have entered or left the wanted ranks.
    fn move_cuts(
        &self,
        partition: &mut Partition,
        changes: &[RowChange],
        Scratch { value, crossings, .. }: &mut Scratch,
        output: &mut Output,
    ) -> Result<()> {
        let mut entry = partition.second_table.entry(partition.key, &[])?;
        let mut stored = partition.second_table.value(entry);
        value.clear();
        for (row_count, sign) in [(self.spec.ranks.start().saturating_sub(1), -1), (self.spec.last_rank(), 1)] {
            let mut cut = Cut::read(&mut stored);
            cut.follow(row_count, changes, &partition.rows, partition.table, |position, payload, difference| {
                crossings.push(position, payload, sign * difference);
            })?;
            cut.write(value);
        }
        if partition.second_table.value(entry) != value.as_slice() {
            partition.second_table.set_value(&mut entry, value)?;
        }
        crossings.drain(|position, payload, difference| {
            output.add(partition.key.bytes(), self.parts(position, payload), UNRANKED, difference);
        });
        Ok(())
    }

    fn delete(&self, mut partition: Partition) -> Result<()> {
        if self.tracking == Tracking::Peers {
            partition.groups()?.delete(partition.second_table)?;
        } else if self.tracking == Tracking::Cuts
            && let Some(cuts) = partition.second_table.find(partition.key)?
        {
            partition.second_table.remove(cuts)?;
        }
        partition.rows.delete(partition.table)
    }

    /// Frees the partitions of an updating result that have closed.
    pub fn expire(&self, state: &mut [StateTable]) -> Result<()> {
        if state[0].frontier() == END_OF_TIME {
            return Ok(());
        }
        let mut key = Vec::new();
        for due in state[0].due()? {
            state[0].key(due.entry).clone_into(&mut key);
            self.delete(Partition::new(Key::new(&key), due.entry, state))?;
        }
        Ok(())
    }

    /// Drops the final rows of a partition, and adds those that have a wanted rank to `out`.
    pub fn close(&self, entry: EntryId, closing: Closing, state: &mut [StateTable], out: &mut RowList) -> Result<()> {
        let key = state[0].key(entry).to_vec();
        let mut partition = Partition::new(Key::new(&key), entry, state);
        let mut row_number = partition.dropped_ranks();
        let mut rank = row_number;
        let mut previous: Option<Vec<u8>> = None;
        let mut next_time = None;
        let mut final_count = 0;
        partition.rows.scan(partition.table, Bound::Unbounded, |position, value| {
            let parts @ [sort_key, _] = self.parts(position, &value[COUNT_BYTES..]);
            let time = closing.time_of(sort_key);
            if !closing.is_final(time) {
                next_time = Some(time);
                return false;
            }
            final_count += 1;
            row_number += 1;
            rank = self.spec.ranking.next(rank, row_number, previous.as_deref() == Some(sort_key));
            sort_key.clone_into(previous.get_or_insert_default());
            if self.spec.ranks.contains(&rank) {
                out.push(&key, parts, rank, time);
            }
            true
        })?;
        if closing.is_end() {
            return Ok(());
        }
        if closing.partition_time.is_some() {
            return self.delete(partition);
        }

        // The partition stays even with no open row, so that later rows are ranked after those that were emitted.
        let mut final_rows = 0..final_count;
        partition.rows.drain_while(partition.table, |_, _| final_rows.next().is_some())?;
        if self.tracking == Tracking::Peers {
            let is_final = |sort_key: &[u8], _: &[u8]| closing.is_final(closing.time_of(sort_key));
            partition.groups()?.drain_while(partition.second_table, is_final)?;
        }
        let dropped_ranks = if self.spec.ranking == Ranking::DenseRank { rank } else { row_number };
        partition.rows.header_mut(partition.table).copy_from_slice(&dropped_ranks.to_le_bytes());
        if let Some(time) = next_time {
            partition.table.set_timer(partition.rows.entry(), time);
        }
        Ok(())
    }
}

/// Memory that the partitions of one call use in turn.
#[derive(Default)]
struct Scratch {
    value: Vec<u8>,
    crossings: Crossings,
}

/// The numbers of `range` that are not in `other`.
fn without(range: &Range<u64>, other: &Range<u64>) -> impl Iterator<Item = u64> {
    let other = if other.is_empty() { 0..0 } else { other.clone() };
    (range.start..range.end.min(other.start)).chain(range.start.max(other.end)..range.end)
}
