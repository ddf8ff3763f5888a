//! Lowers each [`Windowing`] node to nodes that DataFusion knows, so that its optimiser can move filters and prune
//! columns through them.
//!
//! | Windows | Under a streaming aggregate that groups by their edges | Otherwise |
//! |---|---|---|
//! | `TUMBLE` | A projection that computes the edges | The same |
//! | `HOP` | The row's pane stands for the edges, and the aggregate's operator gives them | A row for each window |
//! | `SESSION` | The row's time stands for the edges, and the operator gives them | Window functions number them |

use datafusion::common::tree_node::{Transformed, TreeNode, TreeNodeRecursion};
use datafusion::common::{Column, ScalarValue, UnnestOptions};
use datafusion::functions_aggregate::min_max::{max_udaf, min_udaf};
use datafusion::functions_aggregate::sum::sum_udaf;
use datafusion::functions_window::expr_fn::lag;
use datafusion::logical_expr::{
    self, Aggregate, Expr, ExprFunctionExt, JoinType, LogicalPlan, LogicalPlanBuilder, WindowFrame, ident, lit, when,
};
use weir_core::window::{Edge, Window};

use super::expression::all_columns;
use super::prepare::{reads_a_stream, streams};
use crate::catalog::Relation;
use crate::sql::workarounds::Barrier;
use crate::sql::{EDGE_COLUMNS, Grouped, WindowFunction, WindowKind, Windowing};
use crate::{Error, Result};

// The names of the columns that lowering adds for its own use.
const WINDOW_STARTS: &str = "window starts";
const PREVIOUS_TIME: &str = "previous time";
const SESSION_NUMBER: &str = "session number";
const FIRST_TIME: &str = "first time";
const LAST_TIME: &str = "last time";

/// How the lowered plan is to run.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Execution {
    Batch,
    Streaming {
        /// Whether hopping windows may share panes, which give only final rows.
        shares_panes: bool,
    },
}

pub fn lower_windows(plan: LogicalPlan, execution: Execution) -> Result<LogicalPlan> {
    let lower_tumble = |node: LogicalPlan| match Windowing::of(&node) {
        Some(windowing) if matches!(windowing.kind, WindowKind::Tumble(_)) => {
            Ok(Transformed::yes(windowing.to_projection()?))
        }
        _ => Ok(Transformed::no(node)),
    };
    lower_grouped(plan.transform_up_with_subqueries(lower_tumble)?.data, execution)
}

/// Lowers each `HOP` and `SESSION`, from the top down, since the aggregate above one decides how.
fn lower_grouped(plan: LogicalPlan, execution: Execution) -> Result<LogicalPlan> {
    if let LogicalPlan::Aggregate(aggregate) = &plan
        && let Some(GroupedBy { windows, edges }) = grouped_by(aggregate)
    {
        // A subquery on a stream becomes a join of streams, which does not keep the times that the operators need.
        let is_streamed =
            execution != Execution::Batch && reads_a_stream(&aggregate.input)? && !has_subquery_on_stream(&plan)?;
        let is_updating = |stream: &Relation| stream.table.is_updating();
        let updating_stream = streams(&aggregate.input)?.into_iter().find(is_updating);
        let has_operator = match &windows {
            // A delete cannot be taken out of a pane, so each row goes into each of its windows.
            Grouped::Hop(_) if updating_stream.is_some() => false,
            Grouped::Session(_) if is_streamed && let Some(stream) = &updating_stream => {
                return Err(Error::new(format!(
                    "SESSION cannot be put on `{}`, which deletes rows",
                    stream.table.name
                ))
                .with_help("use TUMBLE or HOP, or run with --batch")
                .at_word("session"));
            }
            Grouped::Hop(window) => {
                is_streamed && execution == (Execution::Streaming { shares_panes: true }) && window.panes().is_some()
            }
            Grouped::Session(_) => is_streamed,
        };
        if has_operator {
            // Below the aggregate, a condition on an edge would be tested on what only stands for it.
            return Ok(Barrier::over(LogicalPlan::Aggregate(with_pending_edges(aggregate, execution)?)));
        }
        if let Grouped::Session(gap) = windows {
            return number_sessions(with_pending_edges(aggregate, execution)?, &edges, gap);
        }
    }
    let plan = lower_below(plan, execution)?;
    let Some(windowing) = Windowing::of(&plan) else { return Ok(plan) };
    match &windowing.kind {
        WindowKind::Tumble(_) => windowing.to_projection(),
        WindowKind::Grouped(Grouped::Hop(window)) => row_per_window(windowing, window),
        WindowKind::Grouped(Grouped::Session(_)) => {
            Err(Error::new("a SESSION is known only once its rows are grouped")
                .with_help(
                    "GROUP BY window_start or window_end as they are, and use them only after that, such as in HAVING",
                )
                .at_word("session"))
        }
    }
}

/// Whether a subquery reads a stream, in the nodes from the top of `plan` down to its first windowing.
fn has_subquery_on_stream(plan: &LogicalPlan) -> Result<bool> {
    if Windowing::of(plan).is_some() {
        return Ok(false);
    }
    let mut is_found = false;
    plan.apply_subqueries(|subquery| {
        is_found |= reads_a_stream(subquery)?;
        Ok(TreeNodeRecursion::Continue)
    })?;
    match plan.inputs().first() {
        Some(input) if !is_found => has_subquery_on_stream(input),
        _ => Ok(is_found),
    }
}

/// Lowers the windows in the inputs and the subqueries of the top node of `plan`.
fn lower_below(plan: LogicalPlan, execution: Execution) -> Result<LogicalPlan> {
    let lower = |below| Ok(Transformed::yes(lower_grouped(below, execution)?));
    Ok(plan.map_subqueries(lower)?.data.map_children(lower)?.data)
}

/// `aggregate` over rows in which something stands for the edges that it groups by. Other windows are lowered in full.
fn with_pending_edges(aggregate: &Aggregate, execution: Execution) -> Result<Aggregate> {
    let pending = project_first_windowing(LogicalPlan::Aggregate(aggregate.clone()))?;
    let LogicalPlan::Aggregate(lowered) = lower_below(pending, execution)? else {
        return Err(Error::internal("an aggregate by windows was lost"));
    };
    Ok(Aggregate::try_new(lowered.input, lowered.group_expr, lowered.aggr_expr)?)
}

/// Makes a projection of the windowing that [`trace_edges`] finds, which is reached through first inputs.
fn project_first_windowing(plan: LogicalPlan) -> Result<LogicalPlan> {
    if let Some(windowing) = Windowing::of(&plan) {
        return windowing.to_projection();
    }
    let mut is_first = true;
    let project_if_first = |input| {
        if !std::mem::take(&mut is_first) {
            return Ok(Transformed::no(input));
        }
        Ok(Transformed::yes(project_first_windowing(input)?))
    };
    Ok(plan.map_children(project_if_first)?.data)
}

/// The hopping windows or sessions that an aggregate groups by.
struct GroupedBy {
    windows: Grouped,
    /// The keys of the aggregate that are edges of them.
    edges: Vec<(usize, Edge)>,
}

/// `None` unless `aggregate` has an edge as a key, and nothing up to it does more with an edge than pass it on.
fn grouped_by(aggregate: &Aggregate) -> Option<GroupedBy> {
    let (windows, input_edges) = trace_edges(&aggregate.input)?;
    passed_edges(&aggregate.aggr_expr, &aggregate.input, &input_edges)?;
    let keys = passed_edges(&aggregate.group_expr, &aggregate.input, &input_edges)?;
    let edges: Vec<_> = keys.into_iter().enumerate().filter_map(|(key, edge)| Some((key, edge?))).collect();
    if edges.is_empty() {
        return None;
    }
    Some(GroupedBy { windows: windows.clone(), edges })
}

/// The hopping windows or sessions below `plan`, and for each of its columns the edge that it is.
///
/// `None` if there are none, or if a node between does more with an edge than pass it on.
fn trace_edges(plan: &LogicalPlan) -> Option<(&Grouped, Vec<Option<Edge>>)> {
    if let Some(Windowing { kind: WindowKind::Grouped(windows), .. }) = Windowing::of(plan) {
        let mut edges = vec![None; plan.schema().fields().len() - EDGE_COLUMNS.len()];
        edges.extend(EDGE_COLUMNS.map(|(_, edge)| Some(edge)));
        return Some((windows, edges));
    }
    match plan {
        LogicalPlan::SubqueryAlias(alias) => trace_edges(&alias.input),
        LogicalPlan::Filter(filter) => {
            let (windows, edges) = trace_edges(&filter.input)?;
            passed_edges(std::slice::from_ref(&filter.predicate), &filter.input, &edges)?;
            Some((windows, edges))
        }
        LogicalPlan::Projection(projection) => {
            let (windows, edges) = trace_edges(&projection.input)?;
            Some((windows, passed_edges(&projection.expr, &projection.input, &edges)?))
        }
        // Behind a join with a table, each row still has its own time.
        LogicalPlan::Join(join)
            if matches!(join.join_type, JoinType::Inner | JoinType::Left) && !reads_a_stream(&join.right).ok()? =>
        {
            let (windows, mut edges) = trace_edges(&join.left)?;
            if passed_edges(&plan.expressions(), &join.left, &edges)?.iter().any(Option::is_some) {
                return None;
            }
            edges.resize(plan.schema().fields().len(), None);
            Some((windows, edges))
        }
        _ => None,
    }
}

/// The edge that each of `exprs` is. `None` if one does more with an edge than pass it on.
fn passed_edges(exprs: &[Expr], input: &LogicalPlan, edges: &[Option<Edge>]) -> Option<Vec<Option<Edge>>> {
    let edge_of = |column: &Column| input.schema().maybe_index_of_column(column).and_then(|index| edges[index]);
    let is_outer_edge =
        |expr: &Expr| matches!(expr, Expr::OuterReferenceColumn(_, column) if edge_of(column).is_some());
    let uses_edge = |part: &Expr| {
        let subquery = match part {
            Expr::Column(column) => return Ok(edge_of(column).is_some()),
            Expr::ScalarSubquery(subquery) => subquery,
            Expr::Exists(test) => &test.subquery,
            Expr::InSubquery(test) => &test.subquery,
            Expr::SetComparison(test) => &test.subquery,
            _ => return Ok(false),
        };
        Ok(subquery.outer_ref_columns.iter().any(is_outer_edge))
    };
    let mut passed = Vec::new();
    for expr in exprs {
        match expr.clone().unalias() {
            Expr::Column(column) => passed.push(edge_of(&column)),
            other if other.exists(uses_edge).ok()? => return None,
            _ => passed.push(None),
        }
    }
    Some(passed)
}

fn row_per_window(windowing: &Windowing, window: &Window) -> Result<LogicalPlan> {
    let mut with_starts = all_columns(windowing.input.schema());
    with_starts.push(WindowFunction::Starts(window.clone()).call(windowing.time.clone()).alias(WINDOW_STARTS));
    let edges = EDGE_COLUMNS.map(|(name, edge)| match edge {
        Edge::Start => ident(WINDOW_STARTS).alias(name),
        Edge::End => WindowFunction::EndOf(window.clone()).call(ident(WINDOW_STARTS)).alias(name),
    });
    let plan = LogicalPlanBuilder::from(windowing.input.clone())
        .project(with_starts)?
        .unnest_column_with_options(Column::from_name(WINDOW_STARTS), UnnestOptions::new())?
        .project(windowing.passed_columns().into_iter().chain(edges))?;
    Ok(plan.build()?)
}

/// Numbers each key's sessions by counting the gaps so far, and groups by that number in place of the `edges`.
fn number_sessions(aggregate: Aggregate, edges: &[(usize, Edge)], gap_micros: i64) -> Result<LogicalPlan> {
    let edge_at = |index: usize| edges.iter().find(|(key, _)| *key == index).map(|(_, edge)| *edge);
    let other_keys = aggregate.group_expr.iter().enumerate().filter(|(index, _)| edge_at(*index).is_none());
    let mut keys: Vec<Expr> = other_keys.map(|(_, key)| key.clone()).collect();
    let time = aggregate.group_expr[edges[0].0].clone().unalias();
    let gap = lit(ScalarValue::new_interval_mdn(0, 0, gap_micros.saturating_mul(1000)));

    let over_each_key = |call: Expr| {
        call.partition_by(keys.iter().cloned().map(Expr::unalias).collect())
            .order_by(vec![time.clone().sort(true, false)])
    };
    let previous = over_each_key(lag(time.clone(), Some(1), None)).build()?.alias(PREVIOUS_TIME);
    let is_within_gap = time.clone().lt(ident(PREVIOUS_TIME) + gap.clone());
    let are_both_null = time.clone().is_null().and(ident(PREVIOUS_TIME).is_null());
    let starts_session = when(is_within_gap.or(are_both_null), lit(0_i64)).otherwise(lit(1_i64))?;
    let gaps_so_far = Expr::from(logical_expr::expr::WindowFunction::new(sum_udaf(), vec![starts_session]));
    let number = over_each_key(gaps_so_far).window_frame(WindowFrame::new(Some(true))).build()?.alias(SESSION_NUMBER);
    let numbered = LogicalPlanBuilder::from(aggregate.input).window([previous])?.window([number])?.build()?;

    keys.push(ident(SESSION_NUMBER));
    let mut calls = aggregate.aggr_expr;
    calls.push(min_udaf().call(vec![time.clone()]).alias(FIRST_TIME));
    calls.push(max_udaf().call(vec![time]).alias(LAST_TIME));
    let grouped = LogicalPlan::Aggregate(Aggregate::try_new(numbered.into(), keys, calls)?);

    let result = |(index, column): (usize, Column)| match edge_at(index) {
        Some(Edge::Start) => ident(FIRST_TIME).alias_qualified(column.relation, column.name),
        Some(Edge::End) => (ident(LAST_TIME) + gap.clone()).alias_qualified(column.relation, column.name),
        None => Expr::Column(column),
    };
    let results = aggregate.schema.columns().into_iter().enumerate().map(result);
    Ok(LogicalPlanBuilder::from(grouped).project(results)?.build()?)
}
