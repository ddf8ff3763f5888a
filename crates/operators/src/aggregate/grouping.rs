//! What all the aggregates share: the coding of their groups, and the making of their final rows.

use std::ops::Range;
use std::sync::Arc;

use arrow::array::{ArrayRef, RecordBatch};
use arrow::compute::interleave_record_batch;
use weir_core::batch::{batch_of, take_rows, time_column};
use weir_core::row_codec::RowCodec;
use weir_core::window::Edge;
use weir_core::{Error, Result};

use super::Aggregation;
use super::byte_list::{ByteList, read_u32};
use super::merger::Merger;
use crate::state::{EntryId, StateTable};

/// Final groups are evaluated together, until there are this many or their states have this many bytes.
const ROWS_PER_BATCH: usize = 8192;
const STATE_BYTES_PER_BATCH: usize = 4 << 20;

/// Up to this many final rows come in the order in which their groups were first seen. More are ordered only by time.
const MAX_RANKED_ROWS: usize = 4096;

/// The rank of a group that has none yet. A **rank** is the low half of the sequence number of a group's first row.
pub const NO_RANK: [u8; 4] = u32::MAX.to_le_bytes();

/// Gives its `rank` to an entry whose value starts with one, if it has none. Tells whether it did, and so is new.
#[inline]
pub fn rank_if_new(table: &mut StateTable, entry: EntryId, rank: u64) -> bool {
    let is_new = read_u32(table.value(entry)) == u32::MAX;
    if is_new {
        table.value_mut(entry)[..NO_RANK.len()].copy_from_slice(&(rank as u32).to_le_bytes());
    }
    is_new
}

/// The tables of an operator that has `N`.
pub fn tables_of<'s, 't, const N: usize>(state: &'s mut [StateTable<'t>]) -> Result<&'s mut [StateTable<'t>; N]> {
    state.try_into().map_err(|_| Error::internal("an aggregate was given the wrong number of tables"))
}

/// An aggregation whose groups are kept as bytes. Some of its keys may be edges of windows that the operator works out.
pub struct Grouping {
    pub aggregation: Arc<Aggregation>,
    /// The index of each such key column, with the edge that it holds. They ascend.
    pub edges: Vec<(usize, Edge)>,
    /// For the other keys of a partial.
    pub key_codec: RowCodec,
    pub merger: Merger,
}

impl Grouping {
    pub fn new(aggregation: Arc<Aggregation>, edges: Vec<(usize, Edge)>) -> Result<Self> {
        let others = (0..aggregation.key_count()).filter(|column| edges.iter().all(|(edge, _)| edge != column));
        let key_codec = RowCodec::for_keys(&aggregation.partial, others)?;
        Ok(Self { merger: Merger::new(&aggregation)?, key_codec, aggregation, edges })
    }

    /// A column that, in the input, holds the time by which each row is assigned to windows. There must be an edge.
    pub fn time_column(&self) -> usize {
        self.edges[0].0
    }

    /// The state of each row of `partial`.
    pub fn states_of(&self, partial: &RecordBatch) -> Result<ByteList> {
        self.merger.encode(self.aggregation.after_keys(partial), partial.num_rows())
    }

    /// Rows of the result, from their encoded `keys` and the columns of their `values`. If there are edges, `windows`
    /// has the window of each row.
    pub fn rows<'a>(
        &self,
        keys: impl IntoIterator<Item = &'a [u8]>,
        windows: &[Range<i64>],
        values: Vec<ArrayRef>,
    ) -> Result<RecordBatch> {
        let keys = self.key_codec.decode(keys)?;
        let mut columns = keys.columns().to_vec();
        for &(column, edge) in &self.edges {
            let times = windows.iter().map(|window| match edge {
                Edge::Start => window.start,
                Edge::End => window.end,
            });
            columns.insert(column, time_column(times, self.aggregation.keys.field(column).data_type()));
        }
        columns.extend(values);
        batch_of(&self.aggregation.output, columns, keys.num_rows())
    }
}

/// Where a final row belongs, and where it is.
#[derive(Clone, Copy)]
struct Place {
    time: i64,
    batch: u32,
    row: u32,
}

/// Gathers groups in any order, and gives their results in the order of their windows' ends.
pub struct FinalRows<'a> {
    grouping: &'a Grouping,
    /// The loaded states of the groups that are not evaluated yet. Add one, and then call [`Self::add`].
    pub states: ByteList,
    keys: ByteList,
    windows: Vec<Range<i64>>,
    batches: Vec<RecordBatch>,
    places: Vec<Place>,
    /// The rank of each group, as long as there are few.
    ranks: Vec<u32>,
}

impl<'a> FinalRows<'a> {
    pub fn new(grouping: &'a Grouping) -> Self {
        Self {
            grouping,
            states: ByteList::default(),
            keys: ByteList::default(),
            windows: Vec::new(),
            batches: Vec::new(),
            places: Vec::new(),
            ranks: Vec::new(),
        }
    }

    /// Adds the group whose state is the last of [`Self::states`].
    #[inline]
    pub fn add(&mut self, key: &[u8], window: Range<i64>, rank: u32) -> Result<()> {
        if self.ranks.len() < MAX_RANKED_ROWS {
            self.ranks.push(rank);
        }
        self.places.push(Place { time: window.end, batch: self.batches.len() as u32, row: self.keys.len() as u32 });
        self.keys.push(key);
        self.windows.push(window);
        if self.keys.len() == ROWS_PER_BATCH || self.states.byte_count() >= STATE_BYTES_PER_BATCH {
            self.evaluate()?;
        }
        Ok(())
    }

    fn evaluate(&mut self) -> Result<()> {
        let values = self.grouping.merger.evaluate(&self.states)?;
        self.batches.push(self.grouping.rows(self.keys.iter(), &self.windows, values)?);
        self.states.clear();
        self.keys.clear();
        self.windows.clear();
        Ok(())
    }

    pub fn finish(mut self) -> Result<Vec<RecordBatch>> {
        if !self.keys.is_empty() {
            self.evaluate()?;
        }
        let mut places = self.places;
        if places.len() == self.ranks.len() {
            let mut ranked: Vec<(Place, u32)> = places.into_iter().zip(self.ranks).collect();
            ranked.sort_by_key(|(place, rank)| (place.time, *rank));
            places = ranked.into_iter().map(|(place, _)| place).collect();
        } else {
            places.sort_by_key(|place| place.time);
        }
        if places.is_sorted_by_key(|place| (place.batch, place.row)) {
            return Ok(self.batches);
        }
        if let [batch] = &self.batches[..] {
            return Ok(vec![take_rows(batch, places.iter().map(|place| place.row).collect::<Vec<_>>())?]);
        }
        let batches: Vec<&RecordBatch> = self.batches.iter().collect();
        let mut sorted = Vec::new();
        for places in places.chunks(places.len().div_ceil(batches.len())) {
            let rows: Vec<_> = places.iter().map(|place| (place.batch as usize, place.row as usize)).collect();
            sorted.push(interleave_record_batch(&batches, &rows)?);
        }
        Ok(sorted)
    }
}
