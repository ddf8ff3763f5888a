//! A join of a stream's rows with a table, which was read when the job started.

use std::sync::{Arc, OnceLock};

use arrow::array::RecordBatch;
use arrow::compute::concat_batches;
use hashbrown::HashMap;

use super::join_shape::{JoinSpec, PAIR_BLOCK, UnmatchedRows};
use super::keyed::Bytes;
use weir_core::batch::{batch_of, take_rows};
use weir_core::row_codec::RowCodec;
use weir_core::{Error, Result};

/// The rows of a bounded query, once they have been read.
pub type Loaded = Arc<OnceLock<RecordBatch>>;

#[derive(Debug)]
struct Indexed {
    rows: RecordBatch,
    by_key: HashMap<Bytes, Vec<u32>>,
    has_null_key: bool,
}

#[derive(Debug)]
pub struct Lookup {
    shape: JoinSpec,
    /// Which side the stream is.
    side: usize,
    /// Whether it is `NOT IN`, for which a NULL on either side leaves the answer unknown.
    null_aware: bool,
    keys: RowCodec,
    table: Loaded,
    indexed: OnceLock<Result<Indexed>>,
}

impl Lookup {
    pub fn new(shape: JoinSpec, side: usize, null_aware: bool, table: Loaded) -> Result<Self> {
        Ok(Self { keys: shape.key_codec(side)?, shape, side, null_aware, table, indexed: OnceLock::new() })
    }

    fn index(&self) -> Result<Indexed> {
        let (side, table) =
            (1 - self.side, self.table.get().ok_or_else(|| Error::in_data("internal error: a table was not read"))?);
        let (nulls, mut by_key) = (self.shape.null_keys(side, table), HashMap::<Bytes, Vec<u32>>::new());
        for (row, key) in self.shape.key_codec(side)?.encode(table)?.iter().enumerate() {
            if nulls.as_ref().is_none_or(|nulls| nulls.is_valid(row)) {
                by_key.entry(key.into()).or_default().push(row as u32);
            }
        }
        let has_null_key = nulls.is_some_and(|nulls| nulls.null_count() > 0);
        Ok(Indexed { rows: self.shape.own_columns(side, table)?, by_key, has_null_key })
    }

    /// The joined rows in the stream's order, and the row of `batch` that each came from.
    pub fn apply(&self, batch: &RecordBatch) -> Result<(RecordBatch, Vec<u32>)> {
        let table = self.indexed.get_or_init(|| self.index()).as_ref().map_err(Error::clone)?;
        let (shape, keys, own) = (&self.shape, self.keys.encode(batch)?, self.shape.own_columns(self.side, batch)?);
        let (mut parts, mut origins, mut matched) = (Vec::new(), Vec::new(), vec![false; batch.num_rows()]);
        let found = keys.iter().enumerate().filter_map(|(row, key)| Some((row as u32, table.by_key.get(key)?)));
        let mut candidates = found.flat_map(|(row, others)| others.iter().map(move |&other| (row, other))).peekable();
        while candidates.peek().is_some() {
            let (mine, theirs): (Vec<u32>, Vec<u32>) = candidates.by_ref().take(PAIR_BLOCK).unzip();
            let pairs = shape.pairs(self.side, &take_rows(&own, mine.clone())?, &take_rows(&table.rows, theirs)?)?;
            let (pairs, kept, failures) = shape.condition.select(&pairs)?;
            failures.into_iter().next().map_or(Ok(()), |failure| Err(Error::in_data(failure.cause)))?;
            kept.iter().for_each(|&pair| matched[mine[pair as usize] as usize] = true);
            if shape.gives_pairs() {
                parts.push(batch_of(&shape.output, pairs.columns().to_vec(), kept.len())?);
                origins.extend(kept.iter().map(|&pair| mine[pair as usize]));
            }
        }
        if self.null_aware && table.rows.num_rows() > 0 {
            let nulls = shape.null_keys(self.side, batch);
            let is_unknown = |row| table.has_null_key || nulls.as_ref().is_some_and(|nulls| nulls.is_null(row));
            matched.iter_mut().enumerate().for_each(|(row, matched)| *matched |= is_unknown(row));
        }
        for is_matched in [true, false].into_iter().filter(|_| shape.sides[self.side].alone != UnmatchedRows::Nothing) {
            let rows: Vec<u32> = (0..matched.len() as u32).filter(|&row| matched[row as usize] == is_matched).collect();
            let part = shape.alone(self.side, &take_rows(&own, rows.clone())?, is_matched)?;
            origins.extend(&rows[..part.num_rows()]);
            parts.push(part);
        }
        let joined = concat_batches(&shape.output, &parts)?;
        if origins.is_sorted() {
            return Ok((joined, origins));
        }
        let mut order: Vec<u32> = (0..origins.len() as u32).collect();
        order.sort_by_key(|&row| origins[row as usize]);
        origins.sort_unstable();
        Ok((take_rows(&joined, order)?, origins))
    }
}
