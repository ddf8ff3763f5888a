//! Bounded queries, on DataFusion's own planner and operators.

use std::sync::Arc;

use datafusion::common::tree_node::{Transformed, TreeNode};
use datafusion::datasource::provider_as_source;
use datafusion::execution::{SendableRecordBatchStream, SessionState};
use datafusion::logical_expr::LogicalPlan;
use datafusion::physical_plan::execute_stream;

use super::Shared;
use super::scan::Provider;
use crate::Result;
use crate::catalog::Relation;

/// Starts `plan`, reading every table and stream in it to its end.
pub async fn execute(
    plan: LogicalPlan,
    state: &SessionState,
    shared: &Arc<Shared>,
) -> Result<SendableRecordBatchStream> {
    let mut state = state.clone();
    state.mark_start_execution();
    if keeps_input_order(&plan)? {
        // The scan still decodes on every core.
        state.config_mut().options_mut().execution.target_partitions = 1;
    }
    let physical = state.create_physical_plan(&bind(plan, shared)?).await?;
    shared.observer.batch(None);
    Ok(execute_stream(physical, state.task_ctx())?)
}

/// Whether the rows come one by one from a table, so that people expect them in its order.
fn keeps_input_order(plan: &LogicalPlan) -> Result<bool> {
    use LogicalPlan::*;
    let row_by_row = |node: &LogicalPlan| {
        matches!(node, TableScan(_) | Filter(_) | Projection(_) | SubqueryAlias(_) | Limit(_) | Unnest(_) | Values(_))
    };
    Ok(!plan.exists(|node| Ok(!row_by_row(node)))?)
}

/// Gives each table in `plan` the means to be read.
fn bind(plan: LogicalPlan, shared: &Arc<Shared>) -> Result<LogicalPlan> {
    let bind = |mut node: LogicalPlan| {
        if let LogicalPlan::TableScan(scan) = &mut node
            && let Some(relation) = Relation::of(scan).cloned()
        {
            scan.source = provider_as_source(Arc::new(Provider { relation, shared: shared.clone() }));
        }
        Ok(Transformed::yes(node))
    };
    Ok(plan.transform_up_with_subqueries(bind)?.data)
}
