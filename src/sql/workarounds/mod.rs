//! Where DataFusion 55 gives wrong rows, or takes too long to plan, and what weir does about it.
//!
//! | Fault | Remedy |
//! |---|---|
//! | A physical filter is moved below a join by its columns' names, which both sides may have | [`physical_rules`] |
//! | Moving a struct's field towards its table confuses the names of views and subqueries | [`logical_rules`] |
//! | No node keeps a filter from being moved below it | [`Barrier`] |
//! | A filter is moved down however much it grows, and even if it is random | [`filter_growth`] |
//! | A long chain of calls costs the cube of its length, and one of `AND` is as deep as it is long | [`chains`] |
//! | Many correlated subqueries become the wrong join | [`is_simple_subquery`] |
//! | As a join, a subquery for one value may have any number of rows | [`require_one_row`] |
//! | A subquery for one value is never taken to be NULL for want of a row | [`allow_no_row`] |
//! | Expressions that differ only in casts or brackets get the same column name | [`name_apart`] |
//! | Sorts are moved or dropped on wrong grounds | [`sorting`] |
//! | A filter such as `greatest(a, b) = a` confuses the order of rows | [`hide_circular_equalities`] |
//! | A window cannot find the order of a computed key | [`compute_partition_keys`] |
//! | A column is still taken for unique after `explode` | [`uniqueness`] |
//! | Join keys on `=` and on `<=>` are mixed up | [`null_safe_keys`] |
//! | An aggregate with `FILTER` gets the answer of the aggregate below it | [`statistics`] |
//! | A recursive query may never end | [`recursion`] |

mod barrier;
mod chains;
mod circular;
mod filter_growth;
mod no_row;
mod null_safe_keys;
mod one_row;
mod recursion;
mod sorting;
mod statistics;
mod subqueries;
mod uniqueness;
mod window_keys;

use std::collections::HashSet;
use std::sync::Arc;

pub use barrier::{Barrier, lower_barriers};
pub use chains::with_chains_folded;
pub use circular::hide_circular_equalities;
use datafusion::common::Result;
use datafusion::common::tree_node::{Transformed, TreeNode};
use datafusion::logical_expr::{Expr, LogicalPlan};
use datafusion::optimizer::{Optimizer, OptimizerConfig, OptimizerRule};
use datafusion::physical_optimizer::PhysicalOptimizerRule;
use datafusion::physical_optimizer::optimizer::PhysicalOptimizer;
pub use no_row::{allow_no_row, allow_no_row_in_condition};
pub use null_safe_keys::without_null_safe_keys;
pub use one_row::require_one_row;
pub use subqueries::{Use, is_simple_subquery};
pub use uniqueness::forget_uniqueness;
pub use window_keys::compute_partition_keys;

const FIELD_RULES: [&str; 2] = ["extract_leaf_expressions", "push_down_leaf_projections"];

/// DataFusion's logical rules, less those that move the fields of structs. weir's scans read whole structs anyway.
pub fn logical_rules() -> Vec<Arc<dyn OptimizerRule + Send + Sync>> {
    let mut rules = Optimizer::new().rules;
    rules.retain(|rule| !FIELD_RULES.contains(&rule.name()));
    for rule in rules.iter_mut().filter(|rule| rule.name() == "push_down_filter") {
        *rule = Arc::new(filter_growth::BoundedPushDown(rule.clone()));
    }
    for rule in rules.iter_mut().filter(|rule| rule.name() == "propagate_empty_relation") {
        *rule = Arc::new(barrier::PropagateEmpty(rule.clone()));
    }
    for index in (0..rules.len()).rev() {
        if uniqueness::RELYING_RULES.contains(&rules[index].name()) {
            rules.insert(index, Arc::new(uniqueness::ForgetUniqueness));
        } else if rules[index].name() == "common_sub_expression_eliminate" {
            rules.insert(index, Arc::new(chains::BalanceConditions));
        }
    }
    rules.into_iter().flat_map(null_safe_keys::around).collect()
}

/// Optimises with `rules`, and with those that move the fields of structs too, unless they fail on `plan`.
///
/// Streaming plans need this, so that joins and rankings store only the fields that are used, as checkpoints have them.
pub fn optimize_moving_fields(
    plan: LogicalPlan,
    rules: Vec<Arc<dyn OptimizerRule + Send + Sync>>,
    config: &dyn OptimizerConfig,
) -> Result<LogicalPlan> {
    let mut all = rules.clone();
    // The last two rules drop the columns that are no longer needed.
    let index = all.len().saturating_sub(2);
    all.splice(index..index, Optimizer::new().rules.into_iter().filter(|rule| FIELD_RULES.contains(&rule.name())));
    let optimize = |rules| Optimizer::with_rules(rules).optimize(plan.clone(), config, |_, _| {});
    optimize(all).or_else(|_| optimize(rules))
}

/// DataFusion's physical rules, less those that move filters. The logical rules have moved them already, and
/// weir's scans take none.
pub fn physical_rules() -> Vec<Arc<dyn PhysicalOptimizerRule + Send + Sync>> {
    let mut rules = PhysicalOptimizer::new().rules;
    rules.retain(|rule| !rule.name().starts_with("FilterPushdown"));
    for rule in rules.iter_mut().filter(|rule| rule.name() == "aggregate_statistics") {
        *rule = Arc::new(statistics::UnlessFiltered(rule.clone()));
    }
    rules.insert(0, Arc::new(sorting::ForgetBelowGroupingSets));
    rules.insert(0, Arc::new(sorting::ForgetUniqueKeys));
    // The last rule only checks the plan.
    rules.insert(rules.len() - 1, Arc::new(sorting::RestoreSorts));
    rules.push(Arc::new(recursion::LimitRecursion));
    rules
}

/// Makes the column names of `exprs` differ. A call stays a call, and gets its name from aliases on its operands.
pub fn name_apart(exprs: &mut [Expr]) -> Result<()> {
    let columns = exprs.iter().filter(|expr| expr.try_as_col().is_some());
    let mut taken: HashSet<_> = columns.map(|column| column.schema_name().to_string()).collect();
    for (position, expr) in exprs.iter_mut().enumerate() {
        if expr.try_as_col().is_some() || taken.insert(expr.schema_name().to_string()) {
            continue;
        }
        let numbered = |part: Expr| {
            let name = format!("{} #{position}", part.schema_name());
            part.alias(name)
        };
        *expr = match std::mem::take(expr) {
            call @ (Expr::AggregateFunction(_) | Expr::WindowFunction(_)) => {
                let rename = |operand: Expr| match operand {
                    Expr::Literal(..) => Ok(Transformed::no(operand)),
                    _ => Ok(Transformed::yes(numbered(operand))),
                };
                call.map_children(rename)?.data
            }
            other => numbered(other),
        };
    }
    Ok(())
}
