//! The columns of a table in a database, and rows cut to fit them.

use std::collections::HashSet;

use datafusion::arrow::datatypes::DataType;
use datafusion::arrow::row::{RowConverter, SortField};
use serde::{Deserialize, Serialize};

use crate::Result;
use crate::connectors::sink::SinkTable;
use crate::connectors::sink::logged_rows::{LoggedRows, NumberedRows, Operation, Refusals};

/// A table as a write knows it. The checkpoint stores this with the write's rows.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Shape {
    /// The name of each column, and the database's type for it.
    pub columns: Vec<(String, String)>,
    /// The indices of the key's columns.
    pub key: Vec<usize>,
    /// The indices of the columns that the `INSERT` does not name. They are left to the database: to its defaults in a
    /// new row, and as they are in a row that is replaced.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub omitted: Vec<usize>,
}

impl Shape {
    pub fn of(table: &SinkTable, column_type: fn(&DataType) -> String) -> Self {
        let columns = table.schema.fields().iter().map(|field| (field.name().clone(), column_type(field.data_type())));
        Self { columns: columns.collect(), key: table.key.clone(), omitted: table.omitted.clone() }
    }

    pub fn name(&self, column: usize) -> &str {
        &self.columns[column].0
    }

    pub fn type_name(&self, column: usize) -> &str {
        &self.columns[column].1
    }

    /// The indices of the given columns: those that get values.
    pub fn given(&self) -> Vec<usize> {
        (0..self.columns.len()).filter(|column| !self.omitted.contains(column) || self.key.contains(column)).collect()
    }

    /// The indices of the key's columns among the given ones.
    pub fn key_among_given(&self) -> Vec<usize> {
        let given = self.given();
        self.key.iter().filter_map(|key| given.iter().position(|column| column == key)).collect()
    }

    /// What the table is to get of `rows`, less the `refusals`. Inserts have the given columns, and deletes the key's.
    pub fn project(&self, rows: &LoggedRows, refusals: &Refusals) -> Result<LoggedRows> {
        let closed = self.project_part(&rows.closed, refusals)?;
        let open = self.project_part(&rows.open, refusals)?;
        Ok(LoggedRows { closed, open })
    }

    fn project_part(&self, part: &[NumberedRows], refusals: &Refusals) -> Result<Vec<NumberedRows>> {
        let mut deletes = Vec::new();
        let mut inserts = Vec::new();
        for rows in part {
            let accepted = rows.without(refusals)?;
            match accepted.operation {
                Operation::Delete => {
                    deletes.push(NumberedRows { batch: accepted.batch.project(&self.key)?, ..accepted })
                }
                Operation::Insert => inserts.push(accepted),
            }
        }
        self.spare_replaced_keys(&mut deletes, &inserts)?;
        for rows in &mut inserts {
            rows.batch = rows.batch.project(&self.given())?;
        }
        Ok(deletes.into_iter().chain(inserts).filter(|rows| rows.len() > 0).collect())
    }

    /// Drops the `deletes` of keys that are inserted again, so that a row that is replaced keeps its other columns.
    fn spare_replaced_keys(&self, deletes: &mut [NumberedRows], inserts: &[NumberedRows]) -> Result<()> {
        if deletes.is_empty() || self.key.is_empty() {
            return Ok(());
        }
        let fields = deletes[0].batch.columns().iter().map(|column| SortField::new(column.data_type().clone()));
        let converter = RowConverter::new(fields.collect())?;
        let keys_of = |rows: &NumberedRows| converter.convert_columns(rows.batch.project(&self.key)?.columns());
        let inserted_keys = inserts.iter().map(keys_of).collect::<Result<Vec<_>, _>>()?;
        let staying: HashSet<_> = inserted_keys.iter().flat_map(|keys| keys.iter()).collect();
        for rows in deletes {
            let keys = converter.convert_columns(rows.batch.columns())?;
            *rows = rows.filter(keys.iter().map(|key| !staying.contains(&key)).collect())?;
        }
        Ok(())
    }
}
