//! Stops a filter from sinking where that would make it large, or change its meaning.
//!
//! Below a projection, a condition holds a copy of a column's expression for each use of the column. After ten
//! subqueries that each compute `CASE WHEN v > 0 THEN v - 1 ELSE v END AS v`, that is 59,049 copies.
//!
//! A random condition must be tested on the rows for which it is written, and not on those that they are made of. And
//! an aggregate with no keys has a row even if a condition below it drops all of its input.

use std::sync::Arc;

use datafusion::common::tree_node::{Transformed, TreeNode, TreeNodeRecursion};
use datafusion::common::{DFSchema, Result};
use datafusion::logical_expr::utils::{conjunction, split_conjunction};
use datafusion::logical_expr::{Expr, Filter, LogicalPlan};
use datafusion::optimizer::{ApplyOrder, OptimizerConfig, OptimizerRule};

use super::Barrier;
use crate::sql::is_random;

/// A condition may grow to this many nodes.
const MAX_GROWN_SIZE: usize = 100;

/// DataFusion's rule that pushes filters down, held to those bounds.
#[derive(Debug)]
pub struct BoundedPushDown(pub Arc<dyn OptimizerRule + Send + Sync>);

impl OptimizerRule for BoundedPushDown {
    fn name(&self) -> &str {
        self.0.name()
    }

    fn apply_order(&self) -> Option<ApplyOrder> {
        self.0.apply_order()
    }

    fn rewrite(&self, plan: LogicalPlan, config: &dyn OptimizerConfig) -> Result<Transformed<LogicalPlan>> {
        // The rule merges filters that follow one another, and moves them on in the same call.
        let mut conditions = Vec::new();
        let mut below = &plan;
        while let LogicalPlan::Filter(filter) = below {
            conditions.splice(..0, split_conjunction(&filter.predicate));
            below = &filter.input;
        }
        let must_stay = |condition: &&Expr| match below {
            LogicalPlan::Projection(projection) => would_outgrow(condition, &projection.schema, &projection.expr),
            LogicalPlan::Aggregate(aggregate) => {
                aggregate.group_expr.is_empty()
                    || is_random(condition).unwrap_or(true)
                    || would_outgrow(condition, &aggregate.schema, &aggregate.group_expr)
            }
            LogicalPlan::Distinct(_) | LogicalPlan::Join(_) | LogicalPlan::Window(_) | LogicalPlan::Unnest(_) => {
                is_random(condition).unwrap_or(true)
            }
            // DataFusion itself holds back only the conditions that read a column of the barrier.
            _ if Barrier::of(below).is_some() => conditions.iter().any(|it| !it.any_column_refs()),
            _ => false,
        };
        let Some(first_held) = conditions.iter().position(must_stay) else {
            return self.0.rewrite(plan, config);
        };
        // Later conditions stay too, since an earlier one may be what keeps them from failing.
        let mut split = below.clone();
        for part in [&conditions[..first_held], &conditions[first_held..]] {
            if let Some(condition) = conjunction(part.iter().copied().cloned()) {
                split = LogicalPlan::Filter(Filter::try_new(condition, Arc::new(split))?);
            }
        }
        Ok(Transformed::yes(split))
    }
}

/// `definitions` compute the first columns of `schema`.
fn would_outgrow(condition: &Expr, schema: &DFSchema, definitions: &[Expr]) -> bool {
    let definition_size = |column: &Expr| {
        let index = column.try_as_col().and_then(|column| schema.maybe_index_of_column(column));
        index.and_then(|index| definitions.get(index)).map_or(1, |definition| size(definition, &|_| 1))
    };
    size(condition, &definition_size) > size(condition, &|_| 1).max(MAX_GROWN_SIZE)
}

/// The nodes of `expr`, where each column counts as `column_size` says.
fn size(expr: &Expr, column_size: &dyn Fn(&Expr) -> usize) -> usize {
    let mut size = 0;
    let _ = expr.apply(|part| {
        size += match part {
            Expr::Alias(_) => 0,
            Expr::Column(_) => column_size(part),
            _ => 1,
        };
        Ok(TreeNodeRecursion::Continue)
    });
    size
}
