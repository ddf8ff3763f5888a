//! The tables and streams that a session knows. Nothing here runs a query.

mod options;
mod relation;
mod table;

use std::collections::BTreeMap;

pub use options::{OnBadRow, TableOptions};
pub use relation::Relation;
pub use table::{ColumnKind, Table};

use crate::sql::{CreateTable, TableName};
use crate::{Error, Result};

#[derive(Debug, Default)]
pub struct Catalog {
    tables: BTreeMap<String, CreateTable>,
}

impl Catalog {
    pub fn create(&mut self, definition: CreateTable) -> Result<()> {
        let TableName::Named(None, name) = TableName::of(&definition.name)? else {
            return Err(Error::new(format!("`{}` is not a plain name", definition.name)));
        };
        match self.tables.contains_key(&name) {
            true if definition.if_not_exists => {}
            true if !definition.or_replace => {
                return Err(Error::new(format!("`{name}` exists already"))
                    .with_help("write CREATE OR REPLACE, or IF NOT EXISTS")
                    .at_word(&name));
            }
            _ => drop(self.tables.insert(name, definition)),
        }
        Ok(())
    }

    pub fn get(&self, name: &str) -> Result<&CreateTable> {
        self.tables.get(name).ok_or_else(|| Error::unknown("table or stream", name, self.tables.keys()))
    }
}
