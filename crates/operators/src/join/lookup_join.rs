//! A join of a stream's rows with a table that was read when the job started. It keeps no state, so it is a step.

use std::sync::{Arc, OnceLock};

use arrow::array::RecordBatch;
use arrow::compute::concat_batches;
use weir_core::batch::take_rows;
use weir_core::row_codec::RowCodec;
use weir_core::{Error, Result};

use super::spec::{PairSource, Pairs};
use super::table_index::TableIndex;
use super::{JoinSpec, PAIRS_PER_BLOCK};
use crate::steps::TracedRows;

/// The cell that holds the rows of a table, once the job has read them.
pub type LoadedTable = Arc<OnceLock<RecordBatch>>;

#[derive(Debug)]
struct HashIndex {
    /// The table's own columns.
    rows: RecordBatch,
    rows_by_key: TableIndex,
    has_null_key: bool,
}

/// A hash join whose build side is a table.
#[derive(Debug)]
pub struct LookupJoin {
    spec: JoinSpec,
    stream_side: usize,
    is_null_aware: bool,
    key_codec: RowCodec,
    table: LoadedTable,
    /// It is built when the first batch comes.
    index: OnceLock<Result<HashIndex>>,
}

impl LookupJoin {
    /// The join `is_null_aware` if it is a `NOT IN`, for which a NULL on either side leaves the answer unknown.
    ///
    /// `table` must be filled before the first batch.
    pub fn new(spec: JoinSpec, stream_side: usize, is_null_aware: bool, table: LoadedTable) -> Result<Self> {
        let key_codec = spec.key_codec(stream_side)?;
        Ok(Self { spec, stream_side, is_null_aware, key_codec, table, index: OnceLock::new() })
    }

    fn build_index(&self) -> Result<HashIndex> {
        let table_side = 1 - self.stream_side;
        let table = self.table.get().ok_or_else(|| Error::internal("a table was not read"))?;
        let null_keys = self.spec.null_keys(table_side, table);
        let rows_by_key = TableIndex::new(self.spec.key_codec(table_side)?.encode(table)?, null_keys.as_ref());
        let has_null_key = null_keys.is_some_and(|nulls| nulls.null_count() > 0);
        Ok(HashIndex { rows: self.spec.own_columns(table_side, table)?, rows_by_key, has_null_key })
    }

    /// Joins a `batch` of the stream. The result keeps the order of its rows.
    pub(crate) fn apply(&self, batch: &RecordBatch) -> Result<TracedRows> {
        let spec = &self.spec;
        let table = self.index.get_or_init(|| self.build_index()).as_ref().map_err(Error::clone)?;
        let emits_pairs = spec.emits_pairs();
        let keys = self.key_codec.encode(batch)?;
        let own_rows = spec.own_columns(self.stream_side, batch)?;
        let mut parts = Vec::new();
        let mut origins = Vec::new();
        let mut is_matched = vec![false; batch.num_rows()];

        // For each row of the stream, its next candidate.
        let mut candidates = table.rows_by_key.first_rows(&keys);
        let mut row = 0;
        while row < candidates.len() {
            let mut pairs = Pairs::default();
            while row < candidates.len() && pairs.len() < PAIRS_PER_BLOCK {
                match candidates[row] {
                    // With no pairs to give and no condition to fail, one match is enough.
                    Some(_) if !emits_pairs && spec.condition.is_none() => is_matched[row] = true,
                    Some(candidate) => {
                        pairs.push(row as u32, candidate);
                        candidates[row] = table.rows_by_key.next_row(candidate);
                        continue;
                    }
                    None => {}
                }
                row += 1;
            }
            let source = PairSource { side: self.stream_side, own: &own_rows, other: &table.rows };
            // The steps around this one find the stream's row that is to blame.
            if let Some(failed) = spec.retain_matches(source, &mut pairs)?.first() {
                return Err(Error::in_data(&failed.cause));
            }
            for &row in &pairs.own {
                is_matched[row as usize] = true;
            }
            if emits_pairs && pairs.len() > 0 {
                parts.push(spec.pair_rows(&spec.output, source, &pairs)?);
                origins.extend(pairs.own);
            }
        }
        if self.is_null_aware && table.rows.num_rows() > 0 {
            // `NOT IN` drops a row whose answer is unknown, just as it drops one that has a match.
            let null_keys = spec.null_keys(self.stream_side, batch);
            for (row, is_matched) in is_matched.iter_mut().enumerate() {
                *is_matched |= table.has_null_key || null_keys.as_ref().is_some_and(|nulls| nulls.is_null(row));
            }
        }
        for has_match in [true, false] {
            if !spec.emits_single_row(self.stream_side, has_match) {
                continue;
            }
            let all_rows = 0..batch.num_rows() as u32;
            let rows: Vec<u32> = all_rows.filter(|&row| is_matched[row as usize] == has_match).collect();
            if !rows.is_empty() {
                origins.extend(&rows);
                parts.push(spec.single_rows(self.stream_side, &take_rows(&own_rows, rows)?, has_match)?);
            }
        }
        sorted_by_origin(concat_batches(&spec.output, &parts)?, origins)
    }
}

fn sorted_by_origin(rows: RecordBatch, mut origins: Vec<u32>) -> Result<TracedRows> {
    if origins.is_sorted() {
        return Ok(TracedRows { rows, origins });
    }
    let mut order: Vec<u32> = (0..origins.len() as u32).collect();
    order.sort_by_key(|&row| origins[row as usize]);
    origins.sort_unstable();
    Ok(TracedRows { rows: take_rows(&rows, order)?, origins })
}
