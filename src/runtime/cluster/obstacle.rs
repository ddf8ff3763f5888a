//! The steps that Ballista would get wrong, or never finish.

use std::sync::Arc;

use datafusion::common::JoinType;
use datafusion::physical_plan::joins::{HashJoinExec, NestedLoopJoinExec};
use datafusion::physical_plan::sorts::sort::SortExec;
use datafusion::physical_plan::windows::{BoundedWindowAggExec, WindowAggExec};
use datafusion::physical_plan::{ExecutionPlan, ExecutionPlanProperties};

/// Whether `step` may give rows before one of its scans has ended.
fn passes_rows_as_read(step: &Arc<dyn ExecutionPlan>) -> bool {
    let waits = step.name().starts_with("Sort") || (step.name() == "AggregateExec" && step.fetch().is_none());
    step.name() == "Shards" || (!waits && step.children().into_iter().any(passes_rows_as_read))
}

/// Why a plan with this `step` must run on the client.
pub fn obstacle(step: &Arc<dyn ExecutionPlan>) -> Option<&'static str> {
    let needs_all_rows = step.downcast_ref::<HashJoinExec>().is_some_and(|join| join.null_aware)
        || step
            .downcast_ref::<NestedLoopJoinExec>()
            .is_some_and(|join| !matches!(join.join_type(), JoinType::Inner | JoinType::Right));
    let windows = step.downcast_ref::<WindowAggExec>().map(WindowAggExec::window_expr);
    let windows = windows.or(step.downcast_ref::<BoundedWindowAggExec>().map(BoundedWindowAggExec::window_expr));
    // These are not sent, and only a dump shows them.
    let has_clause = windows.is_some_and(|all| {
        let dump = format!("{all:?}");
        ["ignore_nulls: true", "is_distinct: true", "filter: Some"].iter().any(|clause| dump.contains(clause))
    });
    // An exchange forgets that a column is constant, and the order that followed from that.
    let has_constants = step.children().iter().any(|input| !input.equivalence_properties().constants().is_empty());
    // It also forgets that two columns are equal, so that a sort by one no longer serves for the other.
    let sort = step.children().first().copied().and_then(|input| input.downcast_ref::<SortExec>());
    let is_sorted_by_an_equal = windows.zip(sort).is_some_and(|(windows, sort)| {
        let mut keys = windows.iter().flat_map(|window| window.partition_by());
        keys.any(|key| sort.expr().iter().all(|by| !by.expr.eq(key)))
    });
    match step.name() {
        _ if needs_all_rows => Some("one of its joins has no key to divide the rows by"),
        _ if has_clause => Some("one of its window functions has IGNORE NULLS, DISTINCT or FILTER"),
        _ if windows.is_some() && has_constants => Some("one of its window functions is over a constant"),
        _ if is_sorted_by_an_equal => Some("one of its window functions has a key that equals another column"),
        name if step.fetch().is_some() && !name.starts_with("Sort") && passes_rows_as_read(step) => {
            Some("its LIMIT would stop the executors before they had accounted for their rows")
        }
        "ScalarSubqueryExec" => Some("one of its subqueries may give several rows"),
        "PlaceholderRowExec" | "EmptyExec" => Some("a part of it reads no table"),
        _ => None,
    }
}
