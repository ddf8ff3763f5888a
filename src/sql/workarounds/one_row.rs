//! Makes a subquery that stands for one value fail if it has several rows.
//!
//! In a streaming plan such a subquery becomes a plain join, which would repeat each outer row for each of them.

use std::sync::Arc;

use datafusion::common::Result;
use datafusion::common::tree_node::{Transformed, TreeNode};
use datafusion::functions_aggregate::count::count_all_window;
use datafusion::logical_expr::{Expr, LogicalPlan, LogicalPlanBuilder, ident};

use crate::sql::Builder;

pub fn require_one_row(plan: LogicalPlan, zone: &Arc<str>) -> Result<LogicalPlan> {
    let guard = |expr| match expr {
        Expr::ScalarSubquery(mut value)
            if value.outer_ref_columns.is_empty() && value.subquery.max_rows().is_none_or(|max_rows| max_rows > 1) =>
        {
            value.subquery = Arc::new(guarded(Arc::unwrap_or_clone(value.subquery), zone)?);
            Ok(Transformed::yes(Expr::ScalarSubquery(value)))
        }
        other => Ok(Transformed::no(other)),
    };
    Ok(plan.transform_up_with_subqueries(|node| node.map_expressions(|expr| expr.transform_up(guard)))?.data)
}

fn guarded(rows: LogicalPlan, zone: &Arc<str>) -> Result<LogicalPlan> {
    const COUNT: &str = "rows of the subquery";
    let value = rows.schema().columns().into_iter().map(Expr::Column).collect::<Vec<_>>();
    let counted = LogicalPlanBuilder::from(rows).window([count_all_window().unalias().alias(COUNT)])?;
    let check = "if(a > 1, raise_error('a subquery that stands for one value gave more than one row'), true)";
    let check = Builder::new(counted.schema(), zone).expand(check, &[ident(COUNT)], &[])?;
    counted.filter(check)?.project(value)?.build()
}
