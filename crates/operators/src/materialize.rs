//! Keeps an updating result as it stands, for a sink that can only replace it whole.

use arrow::array::RecordBatch;
use arrow::datatypes::SchemaRef;
use weir_core::multiset::Multiset;
use weir_core::row_codec::{RowBytes, RowCodec};
use weir_core::state::{StateReader, StateWriter};
use weir_core::{Changes, Result};

use crate::state::ENTRY_OVERHEAD_BYTES;
use crate::{Context, Operator};

/// Passes changes on as they are, and keeps the rows that they add up to.
pub struct Materialize {
    codec: RowCodec,
    rows: Multiset<RowBytes>,
}

impl Materialize {
    /// For rows with this `schema`.
    pub fn new(schema: &SchemaRef) -> Result<Self> {
        Ok(Self { codec: RowCodec::new(schema)?, rows: Multiset::default() })
    }

    fn insert(&mut self, batch: &RecordBatch) -> Result<()> {
        for row in self.codec.encode(batch)?.iter() {
            self.rows.insert(row.into());
        }
        Ok(())
    }

    fn delete(&mut self, batch: &RecordBatch) -> Result<()> {
        for row in self.codec.encode(batch)?.iter() {
            self.rows.remove(row);
        }
        Ok(())
    }

    fn to_batch(&self) -> Result<RecordBatch> {
        self.codec.decode(self.rows.iter().map(AsRef::as_ref))
    }
}

impl Operator for Materialize {
    fn process(&mut self, inputs: Vec<Changes>, _: &mut Context) -> Result<Changes> {
        let changes = Changes::merged(inputs);
        for batch in &changes.deleted {
            self.delete(batch)?;
        }
        for batch in &changes.inserted {
            self.insert(batch)?;
        }
        Ok(changes)
    }

    fn state_size(&self) -> usize {
        self.rows.distinct().map(|row| row.len() + ENTRY_OVERHEAD_BYTES).sum()
    }

    fn save(&mut self, out: &mut StateWriter) -> Result<()> {
        out.batch(&self.to_batch()?);
        Ok(())
    }

    fn restore(&mut self, saved: &mut StateReader) -> Result<()> {
        self.insert(&saved.batch()?)
    }

    fn is_materialized(&self) -> bool {
        true
    }

    fn materialized_result(&self) -> Result<Vec<RecordBatch>> {
        Ok(vec![self.to_batch()?])
    }
}
