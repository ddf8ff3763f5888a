//! Gives `HOP` and `SESSION` their meaning, which depends on the aggregate above them.
//!
//! In a streaming query that groups by their edges they stay as they are, for an operator of their
//! own. Otherwise a hop becomes a row for each window, and a session two window functions.

use datafusion::common::tree_node::{Transformed, TreeNode};
use datafusion::common::{Column, ScalarValue, UnnestOptions};
use datafusion::functions_aggregate::min_max::{max_udaf, min_udaf};
use datafusion::functions_aggregate::sum::sum_udaf;
use datafusion::functions_window::expr_fn::lag;
use datafusion::logical_expr::{
    self, Aggregate, Expr, ExprFunctionExt, LogicalPlan, LogicalPlanBuilder, Projection, ident, lit, when,
};

use super::prepare::reads_a_stream;
use crate::operators::{Edge, Window};
use crate::sql::{Grouped, WindowFunction};
use crate::{Error, Result};

/// A limit of this many rows stands only to keep the optimiser from moving filters below it.
pub const BARRIER: usize = i64::MAX as usize / 2;

/// How the plan is to run.
#[derive(Clone, Copy)]
pub struct Running {
    pub is_streaming: bool,
    /// Whether hops may share panes, which give only final rows.
    pub shares_panes: bool,
}

pub fn expand_windows(plan: LogicalPlan, running: Running) -> Result<LogicalPlan> {
    let expand = |inner| Ok(Transformed::yes(expand_windows(inner, running)?));
    if let LogicalPlan::Aggregate(aggregate) = &plan
        && let Some(Found { grouped, edges }) = find(aggregate)
    {
        let has_operator = running.is_streaming && reads_a_stream(&aggregate.input)?;
        let rewrite = match grouped {
            Grouped::Hop(window) => (has_operator && running.shares_panes && window.panes().is_some()).then_some(None),
            Grouped::Session(gap) => Some((!has_operator).then_some(gap)),
        };
        if let Some(bounded_gap) = rewrite {
            let input = expand_around(aggregate.input.as_ref().clone(), running)?.into();
            let aggregate = Aggregate::try_new(input, aggregate.group_expr.clone(), aggregate.aggr_expr.clone())?;
            return match bounded_gap {
                Some(gap) => sessions(aggregate, &edges, gap),
                None => {
                    Ok(LogicalPlanBuilder::from(LogicalPlan::Aggregate(aggregate)).limit(0, Some(BARRIER))?.build()?)
                }
            };
        }
    }
    let plan = plan.map_subqueries(expand)?.data.map_children(expand)?.data;
    match (pending_in(&plan), &plan) {
        (Some((Grouped::Hop(window), time)), LogicalPlan::Projection(projection)) => {
            row_per_window(projection, window, time)
        }
        (Some(_), _) => Err(Error::new("a SESSION is known only once its rows are grouped")
            .with_help(
                "GROUP BY window_start or window_end as they are, and use them only after that, such as in HAVING",
            )
            .at_word("session")),
        (None, _) => Ok(plan),
    }
}

/// Expands every window in `plan` but the one that [`trace`] leads to.
fn expand_around(plan: LogicalPlan, running: Running) -> Result<LogicalPlan> {
    let mut is_on_the_way = pending_in(&plan).is_none();
    let plan = plan.map_subqueries(|inner| Ok(Transformed::yes(expand_windows(inner, running)?)))?.data;
    let expand = |input| {
        let expand = if std::mem::take(&mut is_on_the_way) { expand_around } else { expand_windows };
        Ok(Transformed::yes(expand(input, running)?))
    };
    Ok(plan.map_children(expand)?.data)
}

fn pending_edge(expr: &Expr) -> Option<(&Grouped, Edge, &Expr)> {
    let (WindowFunction::Pending(grouped, edge), time) = WindowFunction::of(expr)? else { return None };
    Some((grouped, *edge, time))
}

/// The hop or session that `plan` itself adds the edges of, and its time.
fn pending_in(plan: &LogicalPlan) -> Option<(&Grouped, &Expr)> {
    let LogicalPlan::Projection(projection) = plan else { return None };
    projection.expr.iter().find_map(pending_edge).map(|(grouped, _, time)| (grouped, time))
}

struct Found {
    grouped: Grouped,
    /// The keys of the aggregate that are edges.
    edges: Vec<(usize, Edge)>,
}

/// For each column of `plan`, the edge that it is. `None` unless a window lies below, whose edges are only passed on.
fn trace(plan: &LogicalPlan) -> Option<(&LogicalPlan, Vec<Option<Edge>>)> {
    if pending_in(plan).is_some() {
        return Some((plan, plan.expressions().iter().map(|expr| Some(pending_edge(expr)?.1)).collect()));
    }
    let (exprs, input) = match plan {
        LogicalPlan::SubqueryAlias(alias) => return trace(&alias.input),
        LogicalPlan::Filter(filter) => (std::slice::from_ref(&filter.predicate), &filter.input),
        LogicalPlan::Projection(projection) => (&projection.expr[..], &projection.input),
        // Behind a join with a table, each row still has its own time.
        LogicalPlan::Join(join)
            if matches!(join.join_type, logical_expr::JoinType::Inner | logical_expr::JoinType::Left)
                && !reads_a_stream(&join.right).ok()? =>
        {
            let (origin, mut edges) = trace(&join.left)?;
            passed_edges(&plan.expressions(), &join.left, &edges)
                .filter(|passed| passed.iter().all(Option::is_none))?;
            edges.resize(plan.schema().fields().len(), None);
            return Some((origin, edges));
        }
        _ => return None,
    };
    let (origin, edges) = trace(input)?;
    let passed = passed_edges(exprs, input, &edges)?;
    Some((origin, if matches!(plan, LogicalPlan::Filter(_)) { edges } else { passed }))
}

/// The edge that each of `exprs` is. `None` if one does more with an edge than pass it on.
fn passed_edges(exprs: &[Expr], input: &LogicalPlan, edges: &[Option<Edge>]) -> Option<Vec<Option<Edge>>> {
    let edge = |column: &Column| input.schema().maybe_index_of_column(column).and_then(|place| edges[place]);
    let uses_edge = |part: &Expr| {
        let query = match part {
            Expr::Column(column) => return Ok(edge(column).is_some()),
            Expr::ScalarSubquery(query) => query,
            Expr::Exists(test) => &test.subquery,
            Expr::InSubquery(test) => &test.subquery,
            Expr::SetComparison(test) => &test.subquery,
            _ => return Ok(false),
        };
        Ok(query
            .outer_ref_columns
            .iter()
            .any(|it| matches!(it, Expr::OuterReferenceColumn(_, column) if edge(column).is_some())))
    };
    let passed = |expr: &Expr| match expr.clone().unalias() {
        Expr::Column(column) => Some(edge(&column)),
        other => other.exists(uses_edge).is_ok_and(|uses| !uses).then_some(None),
    };
    exprs.iter().map(passed).collect()
}

fn find(aggregate: &Aggregate) -> Option<Found> {
    let (origin, edges) = trace(&aggregate.input)?;
    passed_edges(&aggregate.aggr_expr, &aggregate.input, &edges)?;
    let keys = passed_edges(&aggregate.group_expr, &aggregate.input, &edges)?;
    let edges: Vec<_> = keys.into_iter().enumerate().filter_map(|(key, edge)| Some((key, edge?))).collect();
    Some(Found { grouped: pending_in(origin).filter(|_| !edges.is_empty())?.0.clone(), edges })
}

fn row_per_window(projection: &Projection, window: &Window, time: &Expr) -> Result<LogicalPlan> {
    const START: &str = "window starts";
    let own = projection.input.schema().columns().into_iter().map(Expr::Column);
    let column = |expr: &Expr| match (pending_edge(expr), expr.qualified_name().1) {
        (Some((_, Edge::Start, _)), name) => ident(START).alias(name),
        (Some((_, Edge::End, _)), name) => WindowFunction::EndOf(window.clone()).call(ident(START)).alias(name),
        _ => expr.clone(),
    };
    let plan = LogicalPlanBuilder::from(projection.input.clone())
        .project(own.chain([WindowFunction::Starts(window.clone()).call(time.clone()).alias(START)]))?
        .unnest_column_with_options(Column::from_name(START), UnnestOptions::new())?
        .project(projection.expr.iter().map(column))?;
    Ok(plan.build()?)
}

/// Numbers each key's sessions by counting the gaps so far, and groups by that number.
fn sessions(aggregate: Aggregate, edges: &[(usize, Edge)], gap: i64) -> Result<LogicalPlan> {
    let is_edge = |key: &usize| edges.iter().any(|(edge, _)| edge == key);
    let keys: Vec<Expr> =
        aggregate.group_expr.iter().enumerate().filter(|(key, _)| !is_edge(key)).map(|(_, key)| key.clone()).collect();
    let time = aggregate.group_expr[edges[0].0].clone().unalias();
    let gap = lit(ScalarValue::new_interval_mdn(0, 0, gap.saturating_mul(1000)));
    let over = |call: Expr| {
        call.partition_by(keys.iter().cloned().map(Expr::unalias).collect())
            .order_by(vec![time.clone().sort(true, false)])
    };
    let previous = over(lag(time.clone(), Some(1), None)).build()?.alias("previous time");
    let goes_on = time
        .clone()
        .lt(ident("previous time") + gap.clone())
        .or(time.clone().is_null().and(ident("previous time").is_null()));
    let gaps = Expr::from(logical_expr::expr::WindowFunction::new(
        sum_udaf(),
        vec![when(goes_on, lit(0_i64)).otherwise(lit(1_i64))?],
    ));
    let number = over(gaps).window_frame(logical_expr::WindowFrame::new(Some(true))).build()?.alias("session number");
    let spans = [
        min_udaf().call(vec![time.clone()]).alias("first time"),
        max_udaf().call(vec![time.clone()]).alias("last time"),
    ];

    let numbered = LogicalPlanBuilder::from(aggregate.input).window([previous])?.window([number])?.build()?;
    let (group_by, calls) =
        (keys.iter().cloned().chain([ident("session number")]), aggregate.aggr_expr.into_iter().chain(spans));
    let grouped = LogicalPlan::Aggregate(Aggregate::try_new(numbered.into(), group_by.collect(), calls.collect())?);
    let column = |(place, column): (usize, Column)| match edges.iter().find(|(key, _)| *key == place) {
        Some((_, Edge::Start)) => ident("first time").alias_qualified(column.relation, column.name),
        Some((_, Edge::End)) => (ident("last time") + gap.clone()).alias_qualified(column.relation, column.name),
        None => Expr::Column(column),
    };
    Ok(LogicalPlanBuilder::from(grouped)
        .project(aggregate.schema.columns().into_iter().enumerate().map(column))?
        .build()?)
}
