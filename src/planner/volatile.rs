//! Expressions that may give another value each time, such as `now()` and `rand()`, over rows that change.
//!
//! A row must be retracted as it was inserted. So a step with such an expression keeps what it gave, and is not
//! evaluated again for a retraction.

use std::sync::Arc;

use datafusion::common::DFSchema;
use datafusion::logical_expr::{EmptyRelation, Expr, Filter, LogicalPlan, Projection};

use super::columns::column_of;
use super::compile::{Compiler, Flow};
use super::outline::listed;
use super::rerun::Partitioning;
use crate::Result;

/// Stands for an input with these columns. The rerun puts the rows in its place.
fn placeholder(schema: &DFSchema) -> Arc<LogicalPlan> {
    Arc::new(LogicalPlan::EmptyRelation(EmptyRelation { produce_one_row: false, schema: schema.clone().into() }))
}

impl Compiler<'_> {
    /// Whether a step that evaluates `exprs` over `input` must keep what it gave.
    pub fn must_remember(&self, input: &Flow, exprs: &[Expr]) -> bool {
        input.is_changing && exprs.iter().any(Expr::is_volatile) && !self.settings.as_first_release
    }

    pub fn remembered_filter(&mut self, input: Flow, predicate: &Expr, schema: &DFSchema) -> Result<Flow> {
        let plan = LogicalPlan::Filter(Filter::try_new(predicate.clone(), placeholder(schema))?);
        let columns = (0..schema.fields().len()).map(|column| (column, column)).collect();
        self.remembered(&plan, input, columns)
    }

    pub fn remembered_projection(&mut self, input: Flow, exprs: &[Expr], schema: &DFSchema) -> Result<Flow> {
        let numbered = exprs.iter().enumerate().map(|(place, expr)| expr.clone().unalias().alias(place.to_string()));
        let plan = LogicalPlan::Projection(Projection::try_new(numbered.collect(), placeholder(schema))?);
        let passed = |(place, expr)| Some((column_of(expr, schema)?, place));
        self.remembered(&plan, input, exprs.iter().enumerate().filter_map(passed).collect())
    }

    /// `columns` are those that `plan` passes on, each with its place in the result.
    fn remembered(&mut self, plan: &LogicalPlan, input: Flow, columns: Vec<(usize, usize)>) -> Result<Flow> {
        let place = |column: usize| columns.iter().find(|(from, _)| *from == column).map(|(_, to)| *to);
        let order = input.order.iter().map_while(|&(column, options)| Some((place(column)?, options))).collect();
        let volatile: Vec<Expr> = plan.expressions().into_iter().filter(Expr::is_volatile).map(Expr::unalias).collect();
        let what = format!("evaluate {}", listed(&volatile));
        Ok(Flow { order, ..self.rerun(plan, vec![input], Partitioning { columns, what })? })
    }
}
