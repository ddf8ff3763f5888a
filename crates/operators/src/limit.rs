//! `LIMIT` and `OFFSET`, with no order.
//!
//! The state is one entry with an empty key. Its value is how many rows have been skipped or passed on, as a
//! little-endian `u64`.

use weir_core::row_codec::RowCodec;
use weir_core::state::StateReader;
use weir_core::{Changes, Result};

use crate::state::{Key, StateTable, TableSpec};
use crate::{Context, Operator};

/// Skips, and then passes on, a number of rows of an append-only input.
pub struct Limit {
    /// How many rows are skipped.
    pub skip: usize,
    /// How many rows are passed on.
    pub fetch: usize,
}

impl Limit {
    /// How many rows it takes in all.
    fn end(&self) -> usize {
        if self.fetch == 0 { 0 } else { self.skip.saturating_add(self.fetch) }
    }
}

fn read_count(table: &mut StateTable) -> Result<usize> {
    let value = table.find(Key::new(&[]))?.and_then(|entry| table.value(entry).first_chunk());
    Ok(value.map_or(0, |count| u64::from_le_bytes(*count) as usize))
}

fn write_count(table: &mut StateTable, count: usize) -> Result<()> {
    let value = (count as u64).to_le_bytes();
    let mut entry = table.entry(Key::new(&[]), &value)?;
    table.set_value(&mut entry, &value)
}

impl Operator for Limit {
    fn tables(&self) -> Vec<TableSpec> {
        vec![TableSpec::default()]
    }

    fn partition_key(&self, _input: usize) -> Option<&RowCodec> {
        None
    }

    fn process(&self, inputs: Vec<Changes>, state: &mut [StateTable], context: &mut Context) -> Result<Changes> {
        let end = self.end();
        let count_before = read_count(&mut state[0])?;
        let mut count = count_before;
        let mut passed = Vec::new();
        for batch in Changes::all_inserted(inputs) {
            let used = end.saturating_sub(count).min(batch.num_rows());
            let skipped = self.skip.saturating_sub(count).min(used);
            count += used;
            if skipped < used {
                passed.push(batch.slice(skipped, used - skipped));
            }
        }
        if count != count_before {
            write_count(&mut state[0], count)?;
        }
        context.is_done = count >= end;
        Ok(Changes::inserts(passed))
    }

    /// Format 1 has how many rows are still to be skipped, and how many are still to be passed on.
    fn migrate(&self, saved: &mut StateReader, state: &mut [StateTable], context: &mut Context) -> Result<()> {
        let skipped = self.skip.saturating_sub(saved.count()?);
        let passed = self.fetch.saturating_sub(saved.count()?);
        let count = skipped.saturating_add(passed);
        context.is_done = count >= self.end();
        write_count(&mut state[0], count)
    }
}
