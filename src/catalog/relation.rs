//! A table as it stands in a logical plan.

use std::sync::Arc;

use datafusion::arrow::datatypes::SchemaRef;
use datafusion::logical_expr::{TableScan, TableSource};

use super::Table;
use crate::sql::Resolved;

/// The columns of a table that one statement can see.
#[derive(Clone, Debug)]
pub struct Relation {
    pub table: Arc<Table>,
    /// Columns of the table in which NULL means that a row has no event time.
    pub event_times: Vec<usize>,
    columns: Vec<usize>,
    schema: SchemaRef,
}

impl Relation {
    pub fn new(table: Arc<Table>, columns: Vec<usize>) -> Self {
        Self { schema: table.schema(&columns).into(), table, columns, event_times: Vec::new() }
    }

    pub fn of(scan: &TableScan) -> Option<&Self> {
        scan.source.downcast_ref()
    }

    /// The columns of the table that a scan's `projection` stands for.
    pub fn project(&self, projection: Option<&Vec<usize>>) -> Vec<usize> {
        projection
            .map_or_else(|| self.columns.clone(), |seen| seen.iter().map(|&column| self.columns[column]).collect())
    }

    pub fn resolved(self) -> Resolved {
        let columns = self.columns.iter().map(|&column| &self.table.columns[column]);
        Resolved {
            hidden: columns.clone().filter(|column| column.is_hidden()).map(|column| column.spelling.clone()).collect(),
            spellings: columns.map(|column| column.spelling.clone()).collect(),
            source: Arc::new(self),
        }
    }
}

impl TableSource for Relation {
    fn schema(&self) -> SchemaRef {
        self.schema.clone()
    }
}
