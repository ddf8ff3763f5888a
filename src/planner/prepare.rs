//! Passes over a logical plan that come before it is compiled or executed.

use std::sync::Arc;

use datafusion::common::Column;
use datafusion::common::tree_node::{Transformed, TreeNode, TreeNodeRecursion};
use datafusion::execution::SessionState;
use datafusion::logical_expr::{Expr, LogicalPlan, Sort};
use datafusion::optimizer::OptimizerContext;

use super::format_1::Rules;
use crate::Result;
use crate::catalog::Relation;
use crate::sql::workarounds::{self, with_chains_folded};
use crate::sql::{Windowing, safeguard_plan};
use crate::types::UTC;

/// The aggregates whose result depends on the order of their rows.
const ORDER_SENSITIVE_AGGREGATES: [&str; 3] = ["array_agg", "first_value", "last_value"];

/// Every table and stream that `plan` reads.
pub fn relations(plan: &LogicalPlan) -> Result<Vec<Relation>> {
    let mut found = Vec::new();
    plan.apply_with_subqueries(|node| {
        if let LogicalPlan::TableScan(scan) = node {
            found.extend(Relation::of(scan).cloned());
        }
        Ok(TreeNodeRecursion::Continue)
    })?;
    Ok(found)
}

pub fn streams(plan: &LogicalPlan) -> Result<Vec<Relation>> {
    Ok(relations(plan)?.into_iter().filter(|relation| relation.table.options.is_stream).collect())
}

pub fn reads_a_stream(plan: &LogicalPlan) -> Result<bool> {
    Ok(!streams(plan)?.is_empty())
}

/// Marks the stream columns that windows are put on as event times, so that a row with NULL there is bad.
pub fn mark_event_times(plan: LogicalPlan) -> Result<LogicalPlan> {
    let mark_windowed =
        |node: LogicalPlan| match Windowing::of(&node).and_then(|windowing| windowing.time.try_as_col().cloned()) {
            Some(column) => node.map_children(|input| mark_event_time(input, &column)),
            None => Ok(Transformed::no(node)),
        };
    Ok(plan.transform_down_with_subqueries(mark_windowed)?.data)
}

/// Follows `column` of `plan` down to each stream that it comes from unchanged, and marks it there.
fn mark_event_time(plan: LogicalPlan, column: &Column) -> datafusion::common::Result<Transformed<LogicalPlan>> {
    let Some(index) = plan.schema().maybe_index_of_column(column) else { return Ok(Transformed::no(plan)) };
    match plan {
        LogicalPlan::TableScan(mut scan) => {
            let Some(mut relation) = Relation::of(&scan).filter(|it| it.table.options.is_stream).cloned() else {
                return Ok(Transformed::no(LogicalPlan::TableScan(scan)));
            };
            relation.event_times.extend(relation.table.position(&column.name));
            scan.source = Arc::new(relation);
            Ok(Transformed::yes(LogicalPlan::TableScan(scan)))
        }
        LogicalPlan::Projection(ref projection) => match projection.expr[index].clone().unalias() {
            Expr::Column(inner) => plan.map_children(|input| mark_event_time(input, &inner)),
            _ => Ok(Transformed::no(plan)),
        },
        LogicalPlan::SubqueryAlias(_) | LogicalPlan::Union(_) => plan.map_children(|input| {
            let inner = input.schema().qualified_field(index).into();
            mark_event_time(input, &inner)
        }),
        _ if Windowing::of(&plan).is_some_and(|it| index < it.passed_columns().len()) => {
            plan.map_children(|input| mark_event_time(input, column))
        }
        // Below a filter, a row with no time may be one that the query drops on purpose.
        _ => Ok(Transformed::no(plan)),
    }
}

/// Keeps a subquery's `ORDER BY` where `collect_list`, `first` or `last` above it would see the order.
pub fn keep_sorts_under_aggregates(plan: LogicalPlan) -> Result<Transformed<LogicalPlan>> {
    let keep_sort = |node: LogicalPlan| match &node {
        LogicalPlan::Aggregate(aggregate) if aggregate.aggr_expr.iter().any(sees_input_order) => {
            let kept = node.map_children(|input| input.transform_down(|below| Ok(limit_first_sort(below))))?;
            // The inner walk has stopped, and the outer one must go on.
            Ok(Transformed::new_transformed(kept.data, kept.transformed))
        }
        _ => Ok(Transformed::no(node)),
    };
    Ok(plan.transform_up_with_subqueries(keep_sort)?)
}

fn sees_input_order(call: &Expr) -> bool {
    let Expr::AggregateFunction(call) = call else { return false };
    call.params.order_by.is_empty() && ORDER_SENSITIVE_AGGREGATES.contains(&call.func.name())
}

/// One step of a walk down through nodes that keep their input's order, to the sort that gave it.
///
/// DataFusion drops a sort that has no limit, so that sort is given one.
fn limit_first_sort(node: LogicalPlan) -> Transformed<LogicalPlan> {
    match node {
        LogicalPlan::Sort(sort) => {
            let limited = Sort { fetch: sort.fetch.or(Some(u32::MAX as usize)), ..sort };
            Transformed::new(LogicalPlan::Sort(limited), true, TreeNodeRecursion::Stop)
        }
        LogicalPlan::Projection(_) | LogicalPlan::SubqueryAlias(_) | LogicalPlan::Filter(_) => Transformed::no(node),
        _ => Transformed::new(node, false, TreeNodeRecursion::Stop),
    }
}

/// Optimises a streaming plan, leaving out what would add state to it or freeze its clock.
pub fn optimize_streaming(plan: LogicalPlan, release: Rules, state: &SessionState) -> Result<LogicalPlan> {
    let mut rules = state.optimizers().to_vec();
    rules.retain(|rule| rule.name() != "single_distinct_aggregation_to_group_by");
    if !release.keeps_null_safe_keys_apart() {
        rules = workarounds::without_null_safe_keys(rules);
    }
    let mut settings = state.config_options().as_ref().clone();
    // As a join, a subquery can change as its stream does.
    settings.optimizer.enable_physical_uncorrelated_scalar_subquery = false;
    let context = OptimizerContext::new_with_config_options(settings.into());
    let context = context.without_query_execution_start_time();
    let zone = state.config_options().execution.time_zone.as_deref().unwrap_or(UTC).into();
    let plan = workarounds::require_one_row(plan, &zone)?;
    let optimize = |plan| {
        let plan = state.analyzer().execute_and_check(plan, state.config_options(), |_, _| {})?;
        workarounds::optimize_moving_fields(plan, rules, &context)
    };
    safeguard_plan(with_chains_folded(plan, optimize)?)
}
