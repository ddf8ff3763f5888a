//! Makes DataFusion forget that a column is unique, once `explode` has repeated its rows.
//!
//! It takes the keys of a `GROUP BY` for unique even then, and so drops a `DISTINCT` or a sort key that is needed.

use std::sync::Arc;

use datafusion::common::tree_node::{Transformed, TreeNode};
use datafusion::common::{FunctionalDependencies, Result};
use datafusion::logical_expr::LogicalPlan;
use datafusion::optimizer::{OptimizerConfig, OptimizerRule};

/// The rules that rely on unique columns. Any rule may bring the knowledge back, so it is removed before each of these.
pub const RELYING_RULES: [&str; 4] =
    ["replace_distinct_aggregate", "eliminate_join", "eliminate_duplicated_expr", "optimize_projections"];

#[derive(Debug)]
pub struct ForgetUniqueness;

impl OptimizerRule for ForgetUniqueness {
    fn name(&self) -> &str {
        "forget_uniqueness"
    }

    fn rewrite(&self, plan: LogicalPlan, _: &dyn OptimizerConfig) -> Result<Transformed<LogicalPlan>> {
        let mut is_needed = false;
        plan.apply_with_subqueries(|node| {
            is_needed |= matches!(node, LogicalPlan::Unnest(it) if !it.schema.functional_dependencies().is_empty());
            Ok(datafusion::common::tree_node::TreeNodeRecursion::Continue)
        })?;
        if !is_needed {
            return Ok(Transformed::no(plan));
        }
        plan.transform_up_with_subqueries(|node| {
            let is_above_unnest = node.exists(|below| Ok(matches!(below, LogicalPlan::Unnest(_))))?;
            if !is_above_unnest {
                return Ok(Transformed::no(node));
            }
            Ok(Transformed::yes(forget_uniqueness(node.recompute_schema()?)?))
        })
    }
}

/// `step` with no unique columns, if it is one that repeats rows.
pub fn forget_uniqueness(mut step: LogicalPlan) -> Result<LogicalPlan> {
    if let LogicalPlan::Unnest(unnest) = &mut step {
        let schema = unnest.schema.as_ref().clone().with_functional_dependencies(FunctionalDependencies::empty())?;
        unnest.schema = Arc::new(schema);
    }
    Ok(step)
}
