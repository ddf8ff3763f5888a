//! A table as the input of a join whose state outlasts a run.

use arrow::datatypes::SchemaRef;
use weir_core::state::{StateReader, StateWriter};
use weir_core::{Changes, Result};

use crate::{Context, LoadedTable, Materialize, Operator};

/// A table that each run of a job reads again. It emits the difference from what the run before read, once.
pub struct ReloadedTable {
    /// `None` once the difference has been emitted.
    table: Option<LoadedTable>,
    emitted: Materialize,
}

impl ReloadedTable {
    /// For a `table` whose rows have this `schema`.
    pub fn new(table: LoadedTable, schema: &SchemaRef) -> Result<Self> {
        Ok(Self { table: Some(table), emitted: Materialize::new(schema)? })
    }
}

impl Operator for ReloadedTable {
    fn process(&mut self, _: Vec<Changes>, context: &mut Context) -> Result<Changes> {
        // While the write-ahead log is replayed, the table is yet to be read.
        let Some(rows) = self.table.as_ref().and_then(|table| table.get()).cloned() else {
            return Ok(Changes::default());
        };
        self.table = None;
        let replacement = Changes { deleted: self.emitted.materialized_result()?, inserted: vec![rows] };
        self.emitted.process(vec![replacement.consolidated()?], context)
    }

    fn state_size(&self) -> usize {
        self.emitted.state_size()
    }

    fn save(&mut self, out: &mut StateWriter) -> Result<()> {
        self.emitted.save(out)
    }

    fn restore(&mut self, saved: &mut StateReader) -> Result<()> {
        self.emitted.restore(saved)
    }
}
