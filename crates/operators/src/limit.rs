//! `LIMIT` and `OFFSET`, with no order.

use arrow::array::RecordBatch;

use super::{Changes, Context, Operator, StateReader, StateWriter};
use weir_core::Result;

/// Skips, then passes, a number of rows of an input that only grows.
pub struct Limit {
    pub skip: usize,
    pub fetch: usize,
}

impl Operator for Limit {
    fn step(&mut self, inputs: Vec<Changes>, _: &mut Context) -> Result<Changes> {
        let cut = |batch: RecordBatch| {
            let skipped = self.skip.min(batch.num_rows());
            let taken = self.fetch.min(batch.num_rows() - skipped);
            (self.skip, self.fetch) = (self.skip - skipped, self.fetch - taken);
            batch.slice(skipped, taken)
        };
        Ok(Changes::inserts(Changes::all_inserted(inputs).map(cut).collect()))
    }

    fn is_done(&self) -> bool {
        self.fetch == 0
    }

    fn state_name(&self) -> Option<&'static str> {
        Some("limit")
    }

    fn save(&mut self, out: &mut StateWriter) -> Result<()> {
        out.count(self.skip);
        out.count(self.fetch);
        Ok(())
    }

    fn restore(&mut self, saved: &mut StateReader) -> Result<()> {
        (self.skip, self.fetch) = (saved.count()?, saved.count()?);
        Ok(())
    }
}
