//! Names in a statement to tables. It may wait for input, so it runs off the async threads.

use std::sync::Arc;

use datafusion::arrow::datatypes::{DataType, Field};
use datafusion::execution::SessionState;
use tokio::runtime::Handle;
use weir_decode::Width;

use super::Session;
use crate::catalog::{Relation, Table, TableOptions};
use crate::source::Location;
use crate::sql::{CreateTable, Mentions, Planner, Resolved, TableName, Tables};
use crate::{Error, Mode, Result};

/// How many columns of an undeclared socket can be named.
const UNDECLARED_COLUMNS: usize = 512;

pub struct Resolver<'a> {
    pub session: &'a Session,
    pub state: &'a SessionState,
    pub mentions: Mentions,
}

impl Tables for Resolver<'_> {
    fn resolve(&self, name: &TableName) -> Result<Resolved> {
        let table = match name {
            TableName::Named(_, name) => {
                let definition = self.session.catalog.lock().get(name)?.clone();
                self.table(&definition)?
            }
            TableName::Location(location) => self.undeclared(location)?,
        };
        let is_open_ended = table.options.format.width == Width::AtLeast;
        let seen = |&column: &usize| {
            let column = &table.columns[column];
            !(column.is_hidden() || is_open_ended) || self.mentions.contains(column.field.name())
        };
        let columns = (0..table.columns.len()).filter(seen).collect();
        Ok(Relation::new(Arc::new(table), columns).resolved())
    }
}

impl Resolver<'_> {
    pub fn table(&self, definition: &CreateTable) -> Result<Table> {
        let mut written = definition.options.clone();
        let mut options = TableOptions::parse(&written, definition.is_stream)?;
        if let Some(location) = self.session.shared.options.stream_location.as_ref().filter(|_| definition.is_stream) {
            written.push(("location".into(), location.clone()));
            options.location = Location::parse(location)?;
        }
        let planner = Planner::new(self.state, self);
        let mut stored = Table::declared_columns(definition, planner.zone())?;
        if stored.is_empty() {
            stored = self.discover(&mut options)?;
        }
        let name = definition.name.to_string().to_lowercase();
        Table::new(&name, definition.is_stream, options, &stored, planner.zone())?.complete(definition, &planner)
    }

    fn undeclared(&self, location: &str) -> Result<Table> {
        let is_stream = Location::parse(location)?.is_socket();
        let mut options = TableOptions::parse(&[("location".into(), location.into())], is_stream)?;
        let stored = self.discover(&mut options)?;
        Table::new(location, is_stream, options, &stored, Planner::new(self.state, self).zone())
    }

    /// The columns of an input that declares none.
    fn discover(&self, options: &mut TableOptions) -> Result<Vec<Field>> {
        if !options.location.is_socket() {
            return Err(Error::new("the columns of a file must be declared"));
        }
        options.format.header.get_or_insert(false);
        let shared = &self.session.shared;
        let width = if self.mentions.contains("*") {
            Handle::current().block_on(shared.inputs.first_row_width(options, shared.options.mode == Mode::Follow))?
        } else {
            options.format.width = Width::AtLeast;
            UNDECLARED_COLUMNS
        };
        Ok((0..width).map(|column| Field::new(format!("_c{column}"), DataType::Utf8View, true)).collect())
    }
}
