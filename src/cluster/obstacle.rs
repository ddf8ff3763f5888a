//! The nodes of a physical plan that Ballista would get wrong, or never finish.

use std::sync::Arc;

use datafusion::common::JoinType;
use datafusion::physical_plan::joins::{HashJoinExec, NestedLoopJoinExec};
use datafusion::physical_plan::sorts::sort::SortExec;
use datafusion::physical_plan::windows::{BoundedWindowAggExec, WindowAggExec};
use datafusion::physical_plan::{ExecutionPlan, ExecutionPlanProperties, WindowExpr};

/// Whether `node` may give rows before one of its scans has ended.
fn passes_rows_as_read(node: &Arc<dyn ExecutionPlan>) -> bool {
    let waits = node.name().starts_with("Sort") || (node.name() == "AggregateExec" && node.fetch().is_none());
    node.name() == "Shards" || (!waits && node.children().into_iter().any(passes_rows_as_read))
}

/// Why a plan with this `node` must run on the client.
pub fn obstacle(node: &Arc<dyn ExecutionPlan>) -> Option<&'static str> {
    if is_join_of_all_rows(node) {
        return Some("one of its joins has no key to divide the rows by");
    }
    if let Some(calls) = window_calls(node) {
        // Ballista does not send these clauses, and only a dump shows them.
        let dump = format!("{calls:?}");
        if ["ignore_nulls: true", "is_distinct: true", "filter: Some"].iter().any(|clause| dump.contains(clause)) {
            return Some("one of its window functions has IGNORE NULLS, DISTINCT or FILTER");
        }
        // An exchange forgets that a column is constant, and the order that followed from that.
        if node.children().iter().any(|input| !input.equivalence_properties().constants().is_empty()) {
            return Some("one of its window functions is over a constant");
        }
        // An exchange also forgets that two columns are equal, so that a sort by one no longer serves for the other.
        if let Some(sort) = node.children().first().and_then(|input| input.downcast_ref::<SortExec>()) {
            let mut keys = calls.iter().flat_map(|call| call.partition_by());
            if keys.any(|key| sort.expr().iter().all(|by| !by.expr.eq(key))) {
                return Some("one of its window functions has a key that equals another column");
            }
        }
    }
    if cuts_input_short(node) && passes_rows_as_read(node) {
        return Some("its LIMIT would stop the executors before they had accounted for their rows");
    }
    match node.name() {
        "ScalarSubqueryExec" => Some("one of its subqueries may give several rows"),
        "PlaceholderRowExec" | "EmptyExec" => Some("a part of it reads no table"),
        _ => None,
    }
}

/// Whether `node` has a limit that can end it before its input has ended.
pub fn cuts_input_short(node: &Arc<dyn ExecutionPlan>) -> bool {
    node.fetch().is_some() && !node.name().starts_with("Sort")
}

/// Whether `node` is a join that must see all the rows of both sides in one place.
fn is_join_of_all_rows(node: &Arc<dyn ExecutionPlan>) -> bool {
    if let Some(join) = node.downcast_ref::<NestedLoopJoinExec>() {
        return !matches!(join.join_type(), JoinType::Inner | JoinType::Right);
    }
    node.downcast_ref::<HashJoinExec>().is_some_and(|join| join.null_aware)
}

fn window_calls(node: &Arc<dyn ExecutionPlan>) -> Option<&[Arc<dyn WindowExpr>]> {
    let unbounded = node.downcast_ref::<WindowAggExec>().map(WindowAggExec::window_expr);
    unbounded.or(node.downcast_ref::<BoundedWindowAggExec>().map(BoundedWindowAggExec::window_expr))
}
