//! The entry point for turning queries into DataFusion's logical plans.

use std::cell::{Cell, RefCell};
use std::collections::HashMap;
use std::sync::Arc;

use datafusion::arrow::datatypes::DataType;
use datafusion::common::DFSchema;
use datafusion::common::config::ConfigOptions;
use datafusion::execution::SessionState;
use datafusion::logical_expr::{Expr, LogicalPlan, TableSource};
use datafusion::sql::sqlparser::ast;

use super::admit::admit;
use super::bind::Binder;
use super::dialect;
use super::window::interval_micros;
use crate::types::{UTC, sql_name};
use crate::{Error, Result};

/// What stands after `FROM`.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum TableName {
    /// A name in the catalog, in lower case, with its schema if one was given.
    Named(Option<String>, String),
    /// A location in quotes.
    Location(String),
}

impl TableName {
    pub fn of(name: &ast::ObjectName) -> Result<Self> {
        let parts: Vec<_> = name.0.iter().filter_map(|part| part.as_ident()).collect();
        match parts[..] {
            [location] if location.quote_style.is_some() => Ok(Self::Location(location.value.clone())),
            [table] => Ok(Self::Named(None, table.value.to_lowercase())),
            [.., schema, table] => Ok(Self::Named(Some(schema.value.to_lowercase()), table.value.to_lowercase())),
            [] => Err(Error::new(format!("`{name}` is not a name"))),
        }
    }
}

/// A table, as one statement sees it.
#[derive(Clone)]
pub struct Resolved {
    pub source: Arc<dyn TableSource>,
    /// The columns that `*` leaves out.
    pub hidden: Vec<String>,
    /// The names of its columns as they were declared.
    pub spellings: Vec<String>,
}

/// Finds the tables of one statement.
pub trait Tables {
    fn resolve(&self, name: &TableName) -> Result<Resolved>;

    /// The schema that a table's name is looked up in, if it comes with none.
    fn current_schema(&self) -> &str;
}

/// Plans one statement.
pub struct Planner<'a> {
    state: &'a SessionState,
    tables: &'a dyn Tables,
    zone: Arc<str>,
    resolved: RefCell<HashMap<TableName, Resolved>>,
    numbers_given: Cell<usize>,
}

impl<'a> Planner<'a> {
    pub fn new(state: &'a SessionState, tables: &'a dyn Tables) -> Self {
        let zone = state.config_options().execution.time_zone.as_deref().unwrap_or(UTC).into();
        Self { state, tables, zone, resolved: RefCell::default(), numbers_given: Cell::new(0) }
    }

    pub fn zone(&self) -> &Arc<str> {
        &self.zone
    }

    /// The plan of `query`, and the names that its columns are shown under.
    pub fn query(&self, query: Box<ast::Query>) -> Result<(LogicalPlan, Vec<String>)> {
        admit(&query)?;
        Ok(Binder::new(self).query(*query)?.into_result())
    }

    /// Casts each cell of a plain `VALUES` query to its column's type, so that the rows need no type in common.
    pub fn cast_values(&self, query: &mut ast::Query, types: &[&DataType]) -> Result<()> {
        let ast::SetExpr::Values(values) = query.body.as_mut() else { return Ok(()) };
        for (column, data_type) in types.iter().enumerate() {
            let data_type = dialect::parser_of(&sql_name(data_type)).parse_data_type()?;
            for cell in values.rows.iter_mut().filter_map(|row| row.content.get_mut(column)) {
                *cell = ast::Expr::Cast {
                    kind: ast::CastKind::Cast,
                    expr: Box::new(cell.clone()),
                    data_type: data_type.clone(),
                    array: false,
                    format: None,
                };
            }
        }
        Ok(())
    }

    pub fn expression(&self, expr: ast::Expr, schema: &DFSchema) -> Result<Expr> {
        admit(&expr)?;
        Binder::new(self).lone_expression(expr, schema)
    }

    /// The length of an interval, in microseconds.
    pub fn interval(&self, expr: ast::Expr) -> Result<i64> {
        interval_micros(&self.expression(expr, &DFSchema::empty())?)
    }

    pub(super) fn resolve(&self, name: &TableName) -> Result<Resolved> {
        if let Some(known) = self.resolved.borrow().get(name) {
            return Ok(known.clone());
        }
        let table = self.tables.resolve(name)?;
        self.resolved.borrow_mut().insert(name.clone(), table.clone());
        Ok(table)
    }

    pub(super) fn schema(&self) -> &str {
        self.tables.current_schema()
    }

    pub(super) fn options(&self) -> &ConfigOptions {
        self.state.config_options()
    }

    /// A number that is unique within the statement.
    pub(super) fn next_number(&self) -> usize {
        self.numbers_given.set(self.numbers_given.get() + 1);
        self.numbers_given.get()
    }
}
