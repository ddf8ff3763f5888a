//! Tells DataFusion that a subquery for one value is NULL if it has no row.
//!
//! It takes the subquery to be as nullable as its column. So it would simplify `(SELECT 1 FROM …) IS NULL` to false.

use datafusion::common::Result;
use datafusion::common::tree_node::{Transformed, TreeNode, TreeNodeRecursion};
use datafusion::logical_expr::{BinaryExpr, Expr, LogicalPlan, Operator};

use crate::sql::function::{Safeguard, is_kernel};

/// Marks as nullable each uncorrelated subquery in `expr` that may have no row. A correlated one becomes an outer join.
pub fn allow_no_row(expr: Expr) -> Result<Expr> {
    let mark = |part: Expr| match &part {
        Expr::ScalarSubquery(value) if value.outer_ref_columns.is_empty() && !always_has_row(&value.subquery) => {
            Ok(Transformed::yes(Safeguard::Nullable.call(part)))
        }
        _ => Ok(Transformed::no(part)),
    };
    Ok(expr.transform_up(mark)?.data)
}

/// As [`allow_no_row`], but leaves plain comparisons alone: a NULL just drops the row, and they may become join keys.
pub fn allow_no_row_in_condition(condition: Expr) -> Result<Expr> {
    let mark = |part: Expr| {
        if matches!(part, Expr::BinaryExpr(BinaryExpr { op: Operator::And, .. })) {
            return Ok(Transformed::no(part));
        }
        let may_test_for_null = part.exists(|node| Ok(!is_plain(node)))?;
        let marked = if may_test_for_null { allow_no_row(part)? } else { part };
        Ok(Transformed::new(marked, true, TreeNodeRecursion::Jump))
    };
    Ok(condition.transform_down(mark)?.data)
}

/// Whether the optimiser treats `expr` alike, whether or not its operands are nullable.
fn is_plain(expr: &Expr) -> bool {
    match expr {
        Expr::BinaryExpr(binary) => !matches!(binary.op, Operator::IsDistinctFrom | Operator::IsNotDistinctFrom),
        Expr::Column(_) | Expr::Literal(..) | Expr::Cast(_) | Expr::ScalarSubquery(_) => true,
        other => is_kernel(other),
    }
}

fn always_has_row(plan: &LogicalPlan) -> bool {
    match plan {
        LogicalPlan::Projection(projection) => always_has_row(&projection.input),
        LogicalPlan::Aggregate(aggregate) => aggregate.group_expr.is_empty(),
        LogicalPlan::EmptyRelation(empty) => empty.produce_one_row,
        _ => false,
    }
}
