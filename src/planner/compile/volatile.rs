//! Expressions that may give another value each time, such as `now()` and `rand()`, over updating rows.
//!
//! A row must be retracted as it was inserted. So a node with such an expression remembers what it gave, and is not
//! evaluated again for a retraction.

use std::sync::Arc;

use datafusion::common::DFSchema;
use datafusion::logical_expr::{EmptyRelation, Expr, Filter, LogicalPlan, Projection};

use super::{Compiler, Fragment};
use crate::Result;
use crate::planner::explain::expression_list;
use crate::planner::expression::column_index;
use crate::planner::operator_spec::PassedColumn;

/// Stands for an input with these columns. The rerun puts the kept rows in its place.
fn placeholder(schema: &DFSchema) -> Arc<LogicalPlan> {
    Arc::new(LogicalPlan::EmptyRelation(EmptyRelation { produce_one_row: false, schema: schema.clone().into() }))
}

impl Compiler<'_> {
    /// Whether a node that evaluates `exprs` over `input` must remember what it gave.
    pub(super) fn must_remember(&self, input: &Fragment, exprs: &[Expr]) -> bool {
        input.is_updating && exprs.iter().any(Expr::is_volatile) && self.options.rules.remembers_volatile_values()
    }

    pub(super) fn remembered_filter(
        &mut self,
        input: Fragment,
        predicate: &Expr,
        schema: &DFSchema,
    ) -> Result<Fragment> {
        let plan = LogicalPlan::Filter(Filter::try_new(predicate.clone(), placeholder(schema))?);
        let passed = (0..schema.fields().len()).map(|column| PassedColumn { input: column, output: column });
        self.remembered(&plan, input, passed.collect())
    }

    pub(super) fn remembered_projection(
        &mut self,
        input: Fragment,
        exprs: &[Expr],
        schema: &DFSchema,
    ) -> Result<Fragment> {
        let mut numbered = Vec::new();
        let mut passed = Vec::new();
        for (index, expr) in exprs.iter().enumerate() {
            numbered.push(expr.clone().unalias().alias(index.to_string()));
            if let Some(column) = column_index(expr, schema) {
                passed.push(PassedColumn { input: column, output: index });
            }
        }
        let plan = LogicalPlan::Projection(Projection::try_new(numbered, placeholder(schema))?);
        self.remembered(&plan, input, passed)
    }

    /// The columns that `plan` passes on partition its rows, so a change reruns it only on rows that share them.
    fn remembered(&mut self, plan: &LogicalPlan, input: Fragment, passed: Vec<PassedColumn>) -> Result<Fragment> {
        let order = input.order_after(|column| passed.iter().find(|it| it.input == column).map(|it| it.output));
        let volatile: Vec<Expr> = plan.expressions().into_iter().filter(Expr::is_volatile).map(Expr::unalias).collect();
        let description = format!("evaluate {}", expression_list(&volatile));
        let mut fragment = self.rerun(plan, vec![input], passed, description)?;
        // A placeholder has no lineage. The updating result, or the next operator, has these expressions in its own.
        fragment.node.defined_by.clear();
        Ok(Fragment { order, ..fragment })
    }
}
