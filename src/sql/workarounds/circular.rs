//! Hides a condition such as `greatest(a, b) = a`, which equates a value with an expression of itself.
//!
//! DataFusion would put one side in place of the other in sort keys, again and again, and then reject its own plan.

use datafusion::common::Result;
use datafusion::common::tree_node::{Transformed, TreeNode, TreeNodeRecursion};
use datafusion::logical_expr::{BinaryExpr, Expr, LogicalPlan, Operator};

/// Puts `IS TRUE` after each such condition of a filter. Apply it to an optimised plan.
pub fn hide_circular_equalities(plan: LogicalPlan) -> Result<LogicalPlan> {
    Ok(plan.transform_up_with_subqueries(hide_in_step)?.data)
}

fn hide_in_step(step: LogicalPlan) -> Result<Transformed<LogicalPlan>> {
    if !matches!(step, LogicalPlan::Filter(_)) {
        return Ok(Transformed::no(step));
    }
    step.map_expressions(|condition| condition.transform_down(hide_in_conjunct))
}

fn hide_in_conjunct(part: Expr) -> Result<Transformed<Expr>> {
    let is_circular = match &part {
        Expr::BinaryExpr(BinaryExpr { op: Operator::And, .. }) => return Ok(Transformed::no(part)),
        Expr::BinaryExpr(BinaryExpr { left, op: Operator::Eq, right }) => holds(left, right)? || holds(right, left)?,
        _ => false,
    };
    let part = if is_circular { part.is_true() } else { part };
    Ok(Transformed::new(part, is_circular, TreeNodeRecursion::Jump))
}

/// Whether `value` reads a column, and is a part of `whole`.
fn holds(whole: &Expr, value: &Expr) -> Result<bool> {
    Ok(value.any_column_refs() && whole.exists(|part| Ok(part == value))?)
}
