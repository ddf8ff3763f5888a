//! Queries to DataFusion's logical plans.

use std::cell::RefCell;
use std::collections::HashMap;
use std::sync::Arc;

use datafusion::arrow::datatypes::{DataType, SchemaRef};
use datafusion::common::config::ConfigOptions;
use datafusion::common::{DFSchema, TableReference};
use datafusion::datasource::cte_worktable::CteWorkTable;
use datafusion::datasource::provider_as_source;
use datafusion::execution::SessionState;
use datafusion::functions_nested::all_default_higher_order_functions;
use datafusion::logical_expr::planner::{ContextProvider, ExprPlanner, RelationPlanner, TypePlanner};
use datafusion::logical_expr::{AggregateUDF, Expr, HigherOrderUDF, LogicalPlan, ScalarUDF, TableSource, WindowUDF};
use datafusion::sql::planner::{PlannerContext, SqlToRel};
use datafusion::sql::sqlparser::ast;

use super::dialect;
use super::function::{Family, family};
use super::relation::{Relations, settle_types};
use super::rewrite::{REPEATED, Rewrite};
use super::typed::{LISTED, Placeholder, Typed};
use super::types::Types;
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
}

/// Plans one statement.
pub struct Planner<'a> {
    state: &'a SessionState,
    tables: &'a dyn Tables,
    zone: Arc<str>,
    expressions: Vec<Arc<dyn ExprPlanner>>,
    relations: Vec<Arc<dyn RelationPlanner>>,
    resolved: RefCell<HashMap<TableName, Resolved>>,
    /// Plans know names in lower case. Results show them as the query, or else the table, spells them.
    spellings: RefCell<HashMap<String, String>>,
}

impl<'a> Planner<'a> {
    pub fn new(state: &'a SessionState, tables: &'a dyn Tables) -> Self {
        let zone: Arc<str> = state.config_options().execution.time_zone.as_deref().unwrap_or(UTC).into();
        let expressions: Vec<Arc<dyn ExprPlanner>> = vec![Arc::new(Typed(zone.clone()))];
        let relations: Vec<Arc<dyn RelationPlanner>> = vec![Arc::new(Relations::new(zone.clone()))];
        Self {
            state,
            tables,
            zone,
            expressions,
            relations,
            resolved: RefCell::default(),
            spellings: RefCell::default(),
        }
    }

    pub fn zone(&self) -> &Arc<str> {
        &self.zone
    }

    /// The plan of `query`, and the names that its columns are shown under.
    pub fn query(&self, mut query: Box<ast::Query>) -> Result<(LogicalPlan, Vec<String>)> {
        Rewrite::apply(self, &mut query)?;
        let plan = SqlToRel::new(self).sql_statement_to_plan(ast::Statement::Query(query))?;
        let plan = settle_types(plan, &self.zone)?;
        let (typed, resolved) = (self.spellings.borrow(), self.resolved.borrow());
        let spell = |name: &str| {
            let name = name.split(REPEATED).next().unwrap_or(name);
            let declared =
                || resolved.values().flat_map(|table| &table.spellings).find(|own| own.to_lowercase() == name);
            typed.get(name).or_else(declared).map_or(name, String::as_str).to_owned()
        };
        let names = plan.schema().fields().iter().map(|field| spell(field.name())).collect();
        Ok((plan, names))
    }

    /// Has each cell of a plain `VALUES` query cast to its column's type, so that the rows need no type in common.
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

    pub fn expression(&self, mut expr: ast::Expr, schema: &DFSchema) -> Result<Expr> {
        Rewrite::apply(self, &mut expr)?;
        Ok(SqlToRel::new(self).sql_to_expr(expr, schema, &mut PlannerContext::new())?)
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

    pub(super) fn note_spelling(&self, name: &str) {
        self.spellings.borrow_mut().entry(name.to_lowercase()).or_insert_with(|| name.to_owned());
    }
}

impl ContextProvider for Planner<'_> {
    fn get_table_source(&self, name: TableReference) -> datafusion::common::Result<Arc<dyn TableSource>> {
        // By now a location has lost its quotes, but the rewrite has already resolved it.
        let location = TableName::Location(name.table().to_owned());
        let name = match self.resolved.borrow().contains_key(&location) {
            true => location,
            false => TableName::Named(name.schema().map(str::to_owned), name.table().to_owned()),
        };
        Ok(self.resolve(&name)?.source)
    }

    fn create_cte_work_table(&self, name: &str, schema: SchemaRef) -> datafusion::common::Result<Arc<dyn TableSource>> {
        Ok(provider_as_source(Arc::new(CteWorkTable::new(name, schema))))
    }

    fn get_expr_planners(&self) -> &[Arc<dyn ExprPlanner>] {
        &self.expressions
    }

    fn get_relation_planners(&self) -> &[Arc<dyn RelationPlanner>] {
        &self.relations
    }

    fn get_type_planner(&self) -> Option<Arc<dyn TypePlanner>> {
        Some(Arc::new(Types(self.zone.clone())))
    }

    fn get_function_meta(&self, name: &str) -> Option<Arc<ScalarUDF>> {
        (family(name.strip_prefix(LISTED)?) != Some(Family::Aggregate)).then(|| Arc::new(Placeholder::new(name).into()))
    }

    fn get_higher_order_meta(&self, name: &str) -> Option<Arc<HigherOrderUDF>> {
        all_default_higher_order_functions().into_iter().find(|function| function.name() == name)
    }

    fn get_aggregate_meta(&self, name: &str) -> Option<Arc<AggregateUDF>> {
        name.starts_with(LISTED).then(|| Arc::new(Placeholder::new(name).into()))
    }

    fn get_window_meta(&self, _: &str) -> Option<Arc<WindowUDF>> {
        None
    }

    fn get_variable_type(&self, _: &[String]) -> Option<DataType> {
        None
    }

    fn options(&self) -> &ConfigOptions {
        self.state.config_options()
    }

    fn udf_names(&self) -> Vec<String> {
        Vec::new()
    }

    fn higher_order_function_names(&self) -> Vec<String> {
        Vec::new()
    }

    fn udaf_names(&self) -> Vec<String> {
        Vec::new()
    }

    fn udwf_names(&self) -> Vec<String> {
        Vec::new()
    }
}
