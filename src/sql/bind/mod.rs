//! The binder: it turns a query's syntax tree into a logical plan, and resolves its names by Spark's rules.
//!
//! Each part of a query becomes [`NamedPlan`]: a plan, and the [`Scope`] of names by which later parts can use its columns.
//! DataFusion's own SQL planner is asked only for single expressions, whose names and subqueries are already bound.

mod correlated;
mod expression;
mod from;
mod grouping;
mod names;
mod provider;
mod scope;
mod select;
mod set;
mod size;
mod subquery;

use std::sync::Arc;

use datafusion::arrow::datatypes::DataType;
use datafusion::common::DFSchema;
use datafusion::logical_expr::{Expr, LogicalPlan, LogicalPlanBuilder};
use datafusion::sql::sqlparser::ast::{self, LimitClause, OrderByKind, SetExpr, TableAlias};

use self::names::Names;
pub use self::names::is_random;
pub use self::scope::NamedPlan;
use self::scope::{Scope, lower};
pub use self::size::written_size;
pub use self::subquery::is_subquery;
use super::function::Builder;
use super::planner::Planner;
use crate::types::sql_name;
use crate::{Error, Result};

/// The stack that binding one level of a query may need, and how much is added when less is left.
const STACK_PER_QUERY: usize = 4 << 20;
const STACK_GROWTH: usize = 16 << 20;

/// A table that `WITH` has named.
#[derive(Clone)]
struct CommonTable {
    name: String,
    rows: NamedPlan,
    /// The subquery depth at which the table was defined.
    level: usize,
}

/// Binds queries, with the common tables and outer columns that are visible at one point in a statement.
#[derive(Clone, Copy)]
pub struct Binder<'a> {
    planner: &'a Planner<'a>,
    /// A later table hides an earlier one of the same name.
    common_tables: &'a [CommonTable],
    /// In a subquery, the rows of the query around it. As in Spark, those further out cannot be used.
    outer: Option<&'a NamedPlan>,
    /// The subquery depth of this point.
    level: usize,
}

impl<'a> Binder<'a> {
    pub fn new(planner: &'a Planner<'a>) -> Self {
        Self { planner, common_tables: &[], outer: None, level: 0 }
    }

    pub fn query(self, query: ast::Query) -> Result<NamedPlan> {
        self.query_named(query, None)
    }

    /// An expression that stands outside any query, over the columns of `schema`.
    pub fn lone_expression(self, expr: ast::Expr, schema: &DFSchema) -> Result<Expr> {
        let input = NamedPlan::without_plan(schema);
        stacker::maybe_grow(STACK_PER_QUERY, STACK_GROWTH, || self.row_expression(expr, Names::of(&input), "a column"))
    }

    /// Binds a query that may use the columns of `outer`.
    fn subquery(self, query: ast::Query, outer: &NamedPlan) -> Result<NamedPlan> {
        Binder { outer: Some(outer), level: self.level + 1, ..self }.query(query)
    }

    /// Binds a query. After `WITH RECURSIVE` it can read its own rows, as `own_name`.
    fn query_named(self, query: ast::Query, own_name: Option<&TableAlias>) -> Result<NamedPlan> {
        stacker::maybe_grow(STACK_PER_QUERY, STACK_GROWTH, || {
            let with = query.with.map(|with| self.with(with)).transpose()?;
            let binder = Binder { common_tables: with.as_deref().unwrap_or(self.common_tables), ..self };
            let order = match query.order_by.map(|order| order.kind) {
                Some(OrderByKind::Expressions(order)) => order,
                _ => Vec::new(),
            };
            let rows = match *query.body {
                SetExpr::Select(select) => binder.select(*select, order, query.limit_clause)?,
                body => {
                    let rows = binder.body(body, own_name)?;
                    binder.sort_whole(rows, order, query.limit_clause)?
                }
            };
            size::check_plan(&rows.plan)?;
            Ok(rows)
        })
    }

    /// The common tables that are visible after `with`.
    fn with(self, with: ast::With) -> Result<Vec<CommonTable>> {
        let mut tables = self.common_tables.to_vec();
        for table in with.cte_tables {
            let name = lower(&table.alias.name);
            if tables[self.common_tables.len()..].iter().any(|known| known.name == name) {
                return Err(Error::new(format!("WITH names `{name}` twice")).at_word(&name));
            }
            let own_name = with.recursive.then_some(&table.alias);
            let rows = Binder { common_tables: &tables, ..self }.query_named(*table.query, own_name)?;
            tables.push(CommonTable { name, rows: rows.aliased(&table.alias)?, level: self.level });
        }
        Ok(tables)
    }

    fn limit(self, plan: LogicalPlan, clause: Option<LimitClause>) -> Result<LogicalPlan> {
        let Some(LimitClause::LimitOffset { limit, offset, .. }) = clause else { return Ok(plan) };
        let nothing = NamedPlan::single();
        let count = |expr: ast::Expr| {
            let count = Binder { outer: None, ..self }.row_expression(expr, Names::of(&nothing), "LIMIT")?;
            let builder = self.builder(nothing.plan.schema());
            let data_type = builder.type_of(&count)?;
            if !data_type.is_integer() && !data_type.is_null() {
                return Err(Error::new(format!("LIMIT and OFFSET take an integer, and not {}", sql_name(&data_type))));
            }
            builder.cast(count, &DataType::Int64)
        };
        let skip = offset.map(|offset| count(offset.value)).transpose()?;
        let fetch = limit.map(count).transpose()?;
        if skip.is_none() && fetch.is_none() {
            return Ok(plan);
        }
        Ok(LogicalPlanBuilder::from(plan).limit_by_expr(skip, fetch)?.build()?)
    }

    fn zone(self) -> &'a Arc<str> {
        self.planner.zone()
    }

    fn builder<'b>(self, schema: &'b DFSchema) -> Builder<'b>
    where
        'a: 'b,
    {
        Builder::new(schema, self.zone())
    }

    /// A name for a column or table that the query does not name, and that nothing else in the plan has.
    fn unique_name(self, stem: &str) -> String {
        format!("{stem} #{}", self.planner.next_number())
    }
}

impl NamedPlan {
    /// The plan, and the names that its columns are shown under.
    pub fn into_result(self) -> (LogicalPlan, Vec<String>) {
        let Scope(columns) = self.scope;
        (self.plan, columns.into_iter().map(|column| column.spelling).collect())
    }
}
