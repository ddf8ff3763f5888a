//! A bounded copy of a result, for people to look at.

use std::collections::VecDeque;

use datafusion::arrow::array::RecordBatch;
use datafusion::arrow::compute::{SortOptions, concat_batches};
use weir_core::Changes;
use weir_core::batch::compact_sparse_text;
use weir_core::multiset::SortedMultiset;
use weir_core::row_codec::{RowBytes, RowCodec};

use crate::Result;

/// How many rows are kept.
pub const RECENT_ROWS: usize = 20_000;

/// Batches keep their whole chunk of input in memory, so no more than this many wait to be copied.
const LOOSE_BATCHES: usize = 64;

#[derive(Default)]
pub struct Recent {
    /// Of a result that only grows, the newest rows, and how many they are.
    batches: VecDeque<RecordBatch>,
    count: usize,
    /// Of one that changes, the copies of each row. The rows that sort first are the first to be dropped.
    folded: Option<(RowCodec, SortedMultiset<RowBytes>)>,
    /// Whether rows have been dropped.
    pub is_partial: bool,
}

impl Recent {
    pub fn append(&mut self, batches: &[RecordBatch]) -> Result<()> {
        self.batches.extend(batches.iter().filter(|batch| batch.num_rows() > 0).cloned());
        self.count += batches.iter().map(RecordBatch::num_rows).sum::<usize>();
        while self.count > RECENT_ROWS
            && let Some(oldest) = self.batches.pop_front()
        {
            let dropped = oldest.num_rows().min(self.count - RECENT_ROWS);
            if dropped < oldest.num_rows() {
                self.batches.push_front(oldest.slice(dropped, oldest.num_rows() - dropped));
            }
            self.count -= dropped;
            self.is_partial = true;
        }
        if self.batches.len() > LOOSE_BATCHES { self.compact() } else { Ok(()) }
    }

    pub fn fold(&mut self, changes: &Changes) -> Result<()> {
        let Some(first) = changes.batches().next() else { return Ok(()) };
        let (codec, copies) = match &mut self.folded {
            Some(folded) => folded,
            None => {
                let order: Vec<_> = (0..first.num_columns()).map(|column| (column, SortOptions::default())).collect();
                self.folded.insert((RowCodec::for_order(first.schema_ref(), &order)?, SortedMultiset::default()))
            }
        };
        for batch in &changes.deleted {
            for row in codec.encode(batch)?.iter() {
                copies.remove(row);
            }
        }
        for batch in &changes.inserted {
            for row in codec.encode(batch)?.iter() {
                copies.insert(row.into());
            }
        }
        while copies.distinct_count() > RECENT_ROWS {
            copies.remove_first();
            self.is_partial = true;
        }
        Ok(())
    }

    fn compact(&mut self) -> Result<()> {
        let Some(schema) = self.batches.front().map(RecordBatch::schema) else { return Ok(()) };
        self.batches = [compact_sparse_text(&concat_batches(&schema, &self.batches)?)?].into();
        Ok(())
    }

    pub fn rows(&mut self) -> Result<Vec<RecordBatch>> {
        let Some((codec, copies)) = &self.folded else { return self.compact().map(|()| self.batches.clone().into()) };
        Ok(vec![codec.decode(copies.iter().map(AsRef::as_ref))?])
    }
}
