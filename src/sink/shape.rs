//! The columns of a table in a database.

use datafusion::arrow::datatypes::DataType;
use serde::{Deserialize, Serialize};

use crate::catalog::Table;

/// The columns that are written, each with the database's type for it, and the places of the key's among them.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Shape {
    pub columns: Vec<(String, String)>,
    pub key: Vec<usize>,
}

impl Shape {
    pub fn of<T: Into<String>>(table: &Table, column_type: fn(&DataType) -> T) -> Self {
        let written = table.written_columns();
        let column =
            |&it: &usize| (table.columns[it].spelling.clone(), column_type(table.columns[it].field.data_type()).into());
        let key = table.primary_key.iter().filter_map(|key| written.iter().position(|column| column == key)).collect();
        Self { columns: written.iter().map(column).collect(), key }
    }
}
