//! Keeps a role's conditions out of a view. Pushed under the view's own, one that fails would tell of hidden rows.
//!
//! The barrier is an offset of unknown size, which the optimiser can move nothing past.

use datafusion::common::tree_node::{Transformed, TreeNode};
use datafusion::logical_expr::{Expr, Limit, LogicalPlan, placeholder};

use crate::Result;

pub fn behind_barrier(view: LogicalPlan) -> LogicalPlan {
    let unknown =
        datafusion::logical_expr::cast(placeholder("$barrier"), datafusion::arrow::datatypes::DataType::Int64);
    LogicalPlan::Limit(Limit { skip: Some(Box::new(unknown)), fetch: None, input: view.into() })
}

/// Gives each barrier of an optimised plan its size, which is nothing.
pub fn settle_barriers(plan: LogicalPlan) -> Result<LogicalPlan> {
    let is_unknown = |skip: &Expr| skip.exists(|part| Ok(matches!(part, Expr::Placeholder(it) if it.id == "$barrier")));
    let settle = |node| match node {
        LogicalPlan::Limit(limit) if limit.skip.as_deref().is_some_and(|skip| is_unknown(skip).unwrap_or(false)) => {
            Ok(Transformed::yes(LogicalPlan::Limit(Limit { skip: None, ..limit })))
        }
        other => Ok(Transformed::no(other)),
    };
    Ok(plan.transform_up_with_subqueries(settle)?.data)
}
