//! The keys of rows that are sorted in memory. The rows themselves stay where they are.

use std::cmp::Ordering;

use datafusion::arrow::array::RecordBatch;
use datafusion::arrow::datatypes::Schema;
use datafusion::arrow::row::{RowConverter, Rows, SortField};
use datafusion::common::Result;
use datafusion::physical_expr::PhysicalSortExpr;

const PREFIX_BYTES: usize = 16;

/// What is sorted in place of a row: the first bytes of its key, which mostly decide the order, and where the row is.
#[derive(Clone, Copy)]
#[repr(C, packed(8))]
pub struct SortEntry {
    prefix: u128,
    pub batch: u32,
    pub row: u32,
}

pub struct KeyEncoder {
    order: Vec<PhysicalSortExpr>,
    converter: RowConverter,
}

/// The whole keys of each batch, which break ties between prefixes. `None` for a batch whose keys all fit their prefixes.
#[derive(Default)]
pub struct LongKeys(pub Vec<Option<Rows>>);

impl KeyEncoder {
    pub fn new(order: &[PhysicalSortExpr], schema: &Schema) -> Result<Self> {
        let fields = order.iter().map(|by| Ok(SortField::new_with_options(by.expr.data_type(schema)?, by.options)));
        Ok(Self { order: order.to_vec(), converter: RowConverter::new(fields.collect::<Result<_>>()?)? })
    }

    pub fn keys(&self, batch: &RecordBatch) -> Result<Rows> {
        let columns = self.order.iter().map(|by| by.expr.evaluate(batch)?.into_array(batch.num_rows()));
        Ok(self.converter.convert_columns(&columns.collect::<Result<Vec<_>>>()?)?)
    }
}

/// The entries of the rows with these `keys`, in the batch with this number.
pub fn entries(keys: &Rows, batch: usize) -> impl Iterator<Item = SortEntry> {
    keys.iter().zip(0..).map(move |(key, row)| {
        let key = key.data();
        let prefix = key.first_chunk().copied().unwrap_or_else(|| {
            let mut padded = [0; PREFIX_BYTES];
            padded[..key.len()].copy_from_slice(key);
            padded
        });
        SortEntry { prefix: u128::from_be_bytes(prefix), batch: batch as u32, row }
    })
}

impl LongKeys {
    pub fn push(&mut self, keys: Rows) {
        self.0.push(keys.iter().any(|key| key.data().len() > PREFIX_BYTES).then_some(keys));
    }

    fn rest(&self, entry: &SortEntry) -> &[u8] {
        let keys = self.0[entry.batch as usize].as_ref();
        keys.and_then(|keys| keys.row(entry.row as usize).data().get(PREFIX_BYTES..)).unwrap_or_default()
    }

    #[inline]
    pub fn compare(&self, a: &SortEntry, b: &SortEntry) -> Ordering {
        { a.prefix }.cmp(&{ b.prefix }).then_with(|| self.rest(a).cmp(self.rest(b)))
    }

    pub fn sort(&self, entries: &mut [SortEntry]) {
        entries.sort_unstable_by_key(|entry| entry.prefix);
        if self.0.iter().any(Option::is_some) {
            for ties in entries.chunk_by_mut(|a, b| a.prefix == b.prefix).filter(|ties| ties.len() > 1) {
                ties.sort_unstable_by(|a, b| self.rest(a).cmp(self.rest(b)));
            }
        }
    }
}
