//! `LIMIT` and `OFFSET`, with no order.

use weir_core::state::{StateReader, StateWriter};
use weir_core::{Changes, Result};

use crate::{Context, Operator};

/// Skips, and then passes on, a number of rows of an append-only input.
pub struct Limit {
    /// How many rows are still to be skipped.
    pub skip: usize,
    /// How many rows are still to be passed on.
    pub fetch: usize,
}

impl Operator for Limit {
    fn process(&mut self, inputs: Vec<Changes>, _: &mut Context) -> Result<Changes> {
        let mut passed = Vec::new();
        for batch in Changes::all_inserted(inputs) {
            let skipped = self.skip.min(batch.num_rows());
            let taken = self.fetch.min(batch.num_rows() - skipped);
            self.skip -= skipped;
            self.fetch -= taken;
            passed.push(batch.slice(skipped, taken));
        }
        Ok(Changes::inserts(passed))
    }

    fn is_done(&self) -> bool {
        self.fetch == 0
    }

    fn save(&mut self, out: &mut StateWriter) -> Result<()> {
        out.count(self.skip);
        out.count(self.fetch);
        Ok(())
    }

    fn restore(&mut self, saved: &mut StateReader) -> Result<()> {
        self.skip = saved.count()?;
        self.fetch = saved.count()?;
        Ok(())
    }
}
