//! The columns of a table in a database.

use std::fmt::Display;

use datafusion::arrow::datatypes::DataType;
use serde::{Deserialize, Serialize};

use crate::Error;
use crate::catalog::Table;

/// The columns that are written, each with the database's type for it, and the places of the key's among them.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Shape {
    pub columns: Vec<(String, String)>,
    pub key: Vec<usize>,
    /// The places of those that the `INSERT` does not name. They are left to the database: to its defaults in a new row,
    /// and as they are in a row that is replaced.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub omitted: Vec<usize>,
}

impl Shape {
    pub fn of<T: Into<String>>(table: &Table, column_type: fn(&DataType) -> T) -> Self {
        let written = table.written_columns();
        let column =
            |&it: &usize| (table.columns[it].spelling.clone(), column_type(table.columns[it].field.data_type()).into());
        let places = |columns: &[usize]| {
            columns.iter().filter_map(|wanted| written.iter().position(|column| column == wanted)).collect()
        };
        Self {
            columns: written.iter().map(column).collect(),
            key: places(&table.primary_key),
            omitted: places(&table.omitted),
        }
    }

    /// The places of the columns that get values.
    pub fn given_places(&self) -> Vec<usize> {
        (0..self.columns.len()).filter(|place| !self.omitted.contains(place) || self.key.contains(place)).collect()
    }

    /// The places of the key's columns among those that get values.
    pub fn key_among_given(&self) -> Vec<usize> {
        let given = self.given_places();
        self.key.iter().filter_map(|key| given.iter().position(|place| place == key)).collect()
    }
}

pub fn lacks_column(place: impl Display, column: &str) -> Error {
    Error::new(format!("{place} has no column `{column}`, and weir adds columns only to tables that it made"))
        .with_help("add the column to the table, or take it out of the declaration")
}

pub fn lacks_key(place: impl Display) -> Error {
    Error::new(format!("{place} lacks the declared PRIMARY KEY")).with_help("give it a unique index on that key")
}
