//! Keeps an updating result as it stands, for a sink that can only replace it whole.
//!
//! An entry's key is a whole encoded row. Its value is the number of copies, as a little-endian `u64`.

use std::iter::repeat_n;

use arrow::array::RecordBatch;
use arrow::datatypes::SchemaRef;
use weir_core::row_codec::RowCodec;
use weir_core::state::StateReader;
use weir_core::{Changes, Result};

use crate::state::{Key, StateTable, TableSpec};
use crate::{Context, Operator};

/// Passes changes on as they are, and keeps the rows that they add up to.
pub struct Materialize {
    codec: RowCodec,
}

fn copies_in(value: &[u8]) -> u64 {
    value.first_chunk().map_or(0, |copies| u64::from_le_bytes(*copies))
}

impl Materialize {
    /// For rows with this `schema`.
    pub fn new(schema: &SchemaRef) -> Result<Self> {
        Ok(Self { codec: RowCodec::new(schema)? })
    }

    /// Changes the number of copies of each row of `batch` by `difference`.
    fn add(&self, batch: &RecordBatch, difference: i64, table: &mut StateTable) -> Result<()> {
        let rows = self.codec.encode(batch)?;
        table.for_each_entry(&Key::of_each(&rows), &0_u64.to_le_bytes(), |table, _, entry| {
            let copies = copies_in(table.value(entry)).saturating_add_signed(difference);
            if copies == 0 {
                return table.remove(entry);
            }
            table.value_mut(entry).copy_from_slice(&copies.to_le_bytes());
            Ok(())
        })
    }
}

impl Operator for Materialize {
    fn tables(&self) -> Vec<TableSpec> {
        vec![TableSpec::default()]
    }

    fn partition_key(&self, _input: usize) -> Option<&RowCodec> {
        Some(&self.codec)
    }

    fn process(&self, inputs: Vec<Changes>, state: &mut [StateTable], _context: &mut Context) -> Result<Changes> {
        let changes = Changes::merged(inputs);
        for batch in &changes.deleted {
            self.add(batch, -1, &mut state[0])?;
        }
        for batch in &changes.inserted {
            self.add(batch, 1, &mut state[0])?;
        }
        Ok(changes)
    }

    /// Format 1 has the rows as one batch.
    fn migrate(&self, saved: &mut StateReader, state: &mut [StateTable], _context: &mut Context) -> Result<()> {
        self.add(&saved.batch()?, 1, &mut state[0])
    }

    fn is_materialized(&self) -> bool {
        true
    }

    fn result_of(&self, entries: &[(&[u8], &[u8])]) -> Result<Vec<RecordBatch>> {
        let rows = entries.iter().flat_map(|&(row, value)| repeat_n(row, copies_in(value) as usize));
        Ok(vec![self.codec.decode(rows)?])
    }
}
