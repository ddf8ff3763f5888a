//! A changing result as it stands, for a sink that can only replace it whole.

use arrow::array::RecordBatch;
use arrow::datatypes::SchemaRef;
use hashbrown::HashMap;

use super::keyed::{Bytes, OVERHEAD};
use super::{Changes, Context, Operator, StateReader, StateWriter};
use weir_core::Result;
use weir_core::row_codec::RowCodec;

pub struct Materialize {
    codec: RowCodec,
    copies: HashMap<Bytes, usize>,
}

impl Materialize {
    pub fn new(schema: &SchemaRef) -> Result<Self> {
        Ok(Self { codec: RowCodec::new(schema)?, copies: HashMap::new() })
    }

    fn insert(&mut self, batch: &RecordBatch) -> Result<()> {
        self.codec.encode(batch)?.iter().for_each(|row| *self.copies.entry(row.into()).or_default() += 1);
        Ok(())
    }

    fn rows(&self) -> Result<RecordBatch> {
        self.codec.decode(self.copies.iter().flat_map(|(row, &copies)| std::iter::repeat_n(row.as_ref(), copies)))
    }
}

impl Operator for Materialize {
    fn step(&mut self, inputs: Vec<Changes>, _: &mut Context) -> Result<Changes> {
        let changes = Changes::merged(inputs);
        for batch in &changes.deleted {
            for row in self.codec.encode(batch)?.iter() {
                match self.copies.get_mut(row) {
                    Some(copies @ 2..) => *copies -= 1,
                    _ => drop(self.copies.remove(row)),
                }
            }
        }
        changes.inserted.iter().try_for_each(|batch| self.insert(batch))?;
        Ok(changes)
    }

    fn size(&self) -> usize {
        self.copies.keys().map(|row| row.len() + OVERHEAD).sum()
    }

    fn whole_result(&self, wanted: bool) -> Result<Option<Vec<RecordBatch>>> {
        Ok(Some(wanted.then(|| self.rows()).transpose()?.into_iter().collect()))
    }

    fn state_name(&self) -> Option<&'static str> {
        Some("held result")
    }

    fn save(&mut self, out: &mut StateWriter) -> Result<()> {
        out.batch(&self.rows()?);
        Ok(())
    }

    fn restore(&mut self, saved: &mut StateReader) -> Result<()> {
        self.insert(&saved.batch()?)
    }
}
