//! A table that each run reads again, as the changes since the run before.

use arrow::datatypes::SchemaRef;

use super::{Changes, Context, Loaded, Materialize, Operator, StateReader, StateWriter};
use weir_core::Result;

pub struct Reloaded {
    /// `None` once its changes have been given.
    table: Option<Loaded>,
    given: Materialize,
}

impl Reloaded {
    pub fn new(table: Loaded, schema: &SchemaRef) -> Result<Self> {
        Ok(Self { table: Some(table), given: Materialize::new(schema)? })
    }
}

impl Operator for Reloaded {
    /// While a checkpoint is restored, the table is yet to be read, and this does nothing.
    fn step(&mut self, _: Vec<Changes>, context: &mut Context) -> Result<Changes> {
        let Some(table) = self.table.take_if(|table| table.get().is_some()) else { return Ok(Changes::default()) };
        let (deleted, inserted) =
            (self.given.whole_result(true)?.unwrap_or_default(), table.get().cloned().into_iter().collect());
        self.given.step(vec![Changes { deleted, inserted }.consolidated()?], context)
    }

    fn size(&self) -> usize {
        self.given.size()
    }

    fn state_name(&self) -> Option<&'static str> {
        Some("table")
    }

    fn save(&mut self, out: &mut StateWriter) -> Result<()> {
        self.given.save(out)
    }

    fn restore(&mut self, saved: &mut StateReader) -> Result<()> {
        self.given.restore(saved)
    }
}
