//! Refuses a query in which a constant would fail on every row.

use datafusion::common::DFSchema;
use datafusion::common::tree_node::TreeNodeRecursion;
use datafusion::execution::SessionState;
use datafusion::logical_expr::LogicalPlan;
use datafusion::logical_expr::utils::merge_schema;

use crate::Result;
use crate::catalog::{ColumnKind, Table};
use crate::planner::relations;
use crate::sql::check_constants;

/// Checks the expressions of `plan`, and the computed columns of the tables that it reads.
pub fn check(plan: &LogicalPlan, state: &SessionState) -> Result<()> {
    for relation in relations(plan)? {
        check_computed_columns(&relation.table, state)?;
    }
    let mut checked = Ok(());
    plan.apply_with_subqueries(|node| {
        // Rows that are written out can be many, and fail as soon as the query starts.
        if !matches!(node, LogicalPlan::Values(_)) {
            let schema = merge_schema(&node.inputs());
            checked = node.expressions().iter().try_for_each(|expr| check_constants(expr, &schema, state));
        }
        Ok(if checked.is_ok() { TreeNodeRecursion::Continue } else { TreeNodeRecursion::Stop })
    })?;
    checked
}

fn check_computed_columns(table: &Table, state: &SessionState) -> Result<()> {
    for column in &table.columns {
        if let ColumnKind::Computed(expr) = &column.kind {
            let schema = DFSchema::try_from(table.schema(&Vec::from_iter(0..table.columns.len())))?;
            check_constants(expr, &schema, state)?;
        }
    }
    Ok(())
}
