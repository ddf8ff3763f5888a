//! Passes over a logical plan that streamed and bounded runs share.

use std::sync::Arc;

use datafusion::common::tree_node::{Transformed, TreeNode, TreeNodeRecursion};
use datafusion::logical_expr::{Expr, LogicalPlan, Sort};

use crate::Result;
use crate::catalog::Relation;
use crate::sql::WindowFunction;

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

/// Marks the stream columns that windows are put on, so that a row with no time there is bad.
pub fn mark_event_times(plan: LogicalPlan) -> Result<LogicalPlan> {
    let mark_windowed = |node: LogicalPlan| {
        let LogicalPlan::Projection(projection) = &node else { return Ok(Transformed::no(node)) };
        let time = |expr: &Expr| Some(WindowFunction::of(expr)?.1.try_as_col()?.clone());
        match projection.expr.iter().find_map(time) {
            Some(column) => node.map_children(|input| mark(input, &column)),
            None => Ok(Transformed::no(node)),
        }
    };
    Ok(plan.transform_down_with_subqueries(mark_windowed)?.data)
}

/// Follows `column` of `plan` down to the stream that it comes from unchanged.
fn mark(
    plan: LogicalPlan,
    column: &datafusion::common::Column,
) -> datafusion::common::Result<Transformed<LogicalPlan>> {
    let Some(place) = plan.schema().maybe_index_of_column(column) else { return Ok(Transformed::no(plan)) };
    match plan {
        LogicalPlan::TableScan(mut scan) => {
            let Some(mut relation) = Relation::of(&scan).filter(|it| it.table.options.is_stream).cloned() else {
                return Ok(Transformed::no(LogicalPlan::TableScan(scan)));
            };
            relation.event_times.extend(relation.table.position(&column.name));
            scan.source = Arc::new(relation);
            Ok(Transformed::yes(LogicalPlan::TableScan(scan)))
        }
        LogicalPlan::Projection(ref projection) => match projection.expr[place].clone().unalias() {
            Expr::Column(inner) => plan.map_children(|input| mark(input, &inner)),
            _ => Ok(Transformed::no(plan)),
        },
        LogicalPlan::SubqueryAlias(_) | LogicalPlan::Union(_) => plan.map_children(|input| {
            let inner = input.schema().qualified_field(place).into();
            mark(input, &inner)
        }),
        // Below a filter, a row with no time may be one that the query drops on purpose.
        _ => Ok(Transformed::no(plan)),
    }
}

/// Keeps a subquery's `ORDER BY` where `collect_list`, `first` or `last` above it would see the order.
/// DataFusion drops a sort that has no limit, so it is given one.
pub fn keep_sorts_under_aggregates(plan: LogicalPlan) -> Result<Transformed<LogicalPlan>> {
    let sees_order = |call: &Expr| matches!(call, Expr::AggregateFunction(it) if it.params.order_by.is_empty() && ["array_agg", "first_value", "last_value"].contains(&it.func.name()));
    let limit_sort = |node: LogicalPlan| {
        Ok(match node {
            LogicalPlan::Sort(sort) => Transformed::new(
                LogicalPlan::Sort(Sort { fetch: sort.fetch.or(Some(u32::MAX as usize)), ..sort }),
                true,
                TreeNodeRecursion::Stop,
            ),
            LogicalPlan::Projection(_) | LogicalPlan::SubqueryAlias(_) | LogicalPlan::Filter(_) => {
                Transformed::no(node)
            }
            _ => Transformed::new(node, false, TreeNodeRecursion::Stop),
        })
    };
    Ok(plan.transform_up_with_subqueries(|node| match &node {
        LogicalPlan::Aggregate(aggregate) if aggregate.aggr_expr.iter().any(sees_order) => node
            .map_children(|input| input.transform_down(limit_sort))
            .map(|it| Transformed::new_transformed(it.data, it.transformed)),
        _ => Ok(Transformed::no(node)),
    })?)
}
