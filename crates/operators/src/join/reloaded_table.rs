//! A table as the input of a join whose state outlasts a run. Its state is that of a [`Materialize`].

use std::sync::atomic::{AtomicBool, Ordering};

use arrow::datatypes::SchemaRef;
use weir_core::row_codec::RowCodec;
use weir_core::state::StateReader;
use weir_core::{Changes, Result};

use crate::state::{StateTable, TableSpec};
use crate::{Context, LoadedTable, Materialize, Operator};

/// A table that each run of a job reads again. It emits the difference from what the run before read, once.
pub struct ReloadedTable {
    table: LoadedTable,
    /// Whether this run has emitted its difference. It is no part of the state, since the next run must not know it.
    has_emitted: AtomicBool,
    emitted: Materialize,
}

impl ReloadedTable {
    /// For a `table` whose rows have this `schema`.
    pub fn new(table: LoadedTable, schema: &SchemaRef) -> Result<Self> {
        Ok(Self { table, has_emitted: AtomicBool::new(false), emitted: Materialize::new(schema)? })
    }
}

impl Operator for ReloadedTable {
    fn tables(&self) -> Vec<TableSpec> {
        self.emitted.tables()
    }

    fn partition_key(&self, _input: usize) -> Option<&RowCodec> {
        None
    }

    fn process(&self, _inputs: Vec<Changes>, state: &mut [StateTable], context: &mut Context) -> Result<Changes> {
        // While a log of format 1 is replayed, the table is yet to be read.
        let Some(rows) = self.table.get() else { return Ok(Changes::default()) };
        if self.has_emitted.swap(true, Ordering::Relaxed) {
            return Ok(Changes::default());
        }
        let table = &mut state[0];
        let entries = table.all()?;
        let entries: Vec<_> = entries.into_iter().map(|entry| (table.key(entry), table.value(entry))).collect();
        let replacement = Changes { deleted: self.emitted.result_of(&entries)?, inserted: vec![rows.clone()] };
        self.emitted.process(vec![replacement.consolidated()?], state, context)
    }

    fn migrate(&self, saved: &mut StateReader, state: &mut [StateTable], context: &mut Context) -> Result<()> {
        self.emitted.migrate(saved, state, context)
    }
}
