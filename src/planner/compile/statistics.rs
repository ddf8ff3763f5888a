//! Percentiles and modes, which an aggregate can keep up to date if it knows that nothing else is asked of its values.
//!
//! Such a function is bound to a call on the list that `array_agg` collects. Where the nodes above the aggregate use a
//! list only in that way, the aggregate gives a list of just those statistics, and each call picks its own from that.

use std::sync::Arc;

use datafusion::arrow::datatypes::DataType;
use datafusion::common::DFSchema;
use datafusion::common::tree_node::{Transformed, TreeNode, TreeNodeRecursion};
use datafusion::logical_expr::{Aggregate, Expr, LogicalPlan};

use super::aggregate::COLLECTING_AGGREGATE;
use super::{Compiler, Fragment, describe_filter};
use crate::Result;
use crate::operators::{Statistic, Statistics};
use crate::planner::expression::column_index;
use crate::planner::operator_spec::OperatorSpec;
use crate::sql::StatisticCall;
use crate::sql::workarounds::Barrier;

/// For each column of a node, the call of the aggregate whose list it holds, if any.
type Lists = Vec<Option<usize>>;

/// What is asked of one list.
#[derive(Clone, Default)]
struct Uses {
    statistics: Vec<Statistic>,
    /// The highest that is asked for.
    accuracy: Option<usize>,
    needs_exact: bool,
    needs_whole: bool,
}

/// An aggregate, with the filters and projections above it.
pub(super) struct StatisticsQuery<'a> {
    plan: &'a LogicalPlan,
    aggregate: &'a Aggregate,
    /// From the lowest up, each with the lists in its input.
    above: Vec<(&'a LogicalPlan, Lists)>,
    /// One for each call.
    statistics: Vec<Option<Arc<Statistics>>>,
}

impl<'a> StatisticsQuery<'a> {
    /// `None` unless `top` is the last of such nodes, and they ask only for statistics of some list.
    pub(super) fn of(top: &'a LogicalPlan) -> Result<Option<Self>> {
        let mut nodes = Vec::new();
        let mut plan = top;
        let aggregate = loop {
            match plan {
                LogicalPlan::Aggregate(aggregate) => break aggregate,
                // A volatile expression has the rows below it stored.
                LogicalPlan::Filter(filter) if !filter.predicate.is_volatile() => nodes.push(plan),
                LogicalPlan::Projection(it) if !it.expr.iter().any(Expr::is_volatile) => nodes.push(plan),
                LogicalPlan::SubqueryAlias(_) => {}
                _ if Barrier::of(plan).is_some() => {}
                _ => return Ok(None),
            }
            plan = plan.inputs()[0];
        };
        if let [Expr::GroupingSet(_)] = aggregate.group_expr[..] {
            return Ok(None);
        }

        let calls = aggregate.aggr_expr.iter().enumerate();
        let mut lists: Lists = vec![None; aggregate.group_expr.len()];
        lists.extend(calls.map(|(index, call)| collects_plainly(call).then_some(index)));
        let mut uses = vec![Uses::default(); aggregate.aggr_expr.len()];
        let mut above = Vec::new();
        for node in nodes.into_iter().rev() {
            let passed_on = note_uses(node, &lists, &mut uses)?;
            above.push((node, std::mem::replace(&mut lists, passed_on)));
        }
        for call in lists.into_iter().flatten() {
            uses[call].needs_whole = true;
        }

        let results = aggregate.schema.fields().iter().skip(aggregate.group_expr.len());
        let statistics = uses.into_iter().zip(results).map(|(uses, result)| uses.into_statistics(result.data_type()));
        let statistics: Vec<_> = statistics.collect::<Result<_>>()?;
        Ok(statistics.iter().any(Option::is_some).then_some(Self { plan, aggregate, above, statistics }))
    }
}

impl Uses {
    fn into_statistics(mut self, list: &DataType) -> Result<Option<Arc<Statistics>>> {
        let DataType::List(item) = list else { return Ok(None) };
        if self.needs_whole || self.statistics.is_empty() || item.data_type().is_nested() || item.data_type().is_null()
        {
            return Ok(None);
        }
        // State is stored in this order, so it must not depend on where the calls stand.
        self.statistics.sort_by(|a, b| a.partial_cmp(b).unwrap_or(std::cmp::Ordering::Equal));
        self.statistics.dedup();
        let accuracy = self.accuracy.filter(|_| !self.needs_exact);
        Ok(Some(Arc::new(Statistics::new(item.clone(), self.statistics, accuracy)?)))
    }
}

fn collects_plainly(call: &Expr) -> bool {
    let Expr::AggregateFunction(call) = call.clone().unalias() else { return false };
    call.func.name() == COLLECTING_AGGREGATE && !call.params.distinct && call.params.order_by.is_empty()
}

/// The call of the aggregate whose list `expr` is.
fn list_of(expr: &Expr, schema: &DFSchema, lists: &Lists) -> Option<usize> {
    lists[column_index(expr, schema)?]
}

/// Notes what `node` asks of the `lists` in its input, and gives those in its result.
fn note_uses(node: &LogicalPlan, lists: &Lists, uses: &mut [Uses]) -> Result<Lists> {
    let schema = node.inputs()[0].schema();
    let is_projection = matches!(node, LogicalPlan::Projection(_));
    let mut projected = Vec::new();
    for expr in node.expressions() {
        let passed_on = list_of(&expr, schema, lists);
        projected.push(passed_on);
        if passed_on.is_some() {
            continue;
        }
        expr.apply(|part| {
            if let Some(call) = StatisticCall::of(part)
                && let Some(list) = list_of(call.list(), schema, lists)
            {
                uses[list].statistics.extend(call.statistics);
                uses[list].accuracy = uses[list].accuracy.max(call.accuracy);
                uses[list].needs_exact |= call.accuracy.is_none();
                return Ok(TreeNodeRecursion::Jump);
            }
            if let Expr::Column(_) = part
                && let Some(list) = list_of(part, schema, lists)
            {
                uses[list].needs_whole = true;
            }
            Ok(TreeNodeRecursion::Continue)
        })?;
    }
    Ok(if is_projection { projected } else { lists.clone() })
}

/// `expr` for an input whose `lists` hold only the `statistics` of their calls, if they have any.
fn picking(expr: &Expr, schema: &DFSchema, lists: &Lists, statistics: &[Option<Arc<Statistics>>]) -> Result<Expr> {
    let pick = |part: Expr| {
        let picked = StatisticCall::of(&part).and_then(|call| {
            let listed = statistics.get(list_of(call.list(), schema, lists)?)?.as_ref()?;
            Some(call.picked_from(&listed.wanted))
        });
        Ok(picked.map_or(Transformed::no(part), Transformed::yes))
    };
    Ok(expr.clone().transform_up(pick)?.data)
}

impl Compiler<'_> {
    pub(super) fn statistics_query(&mut self, query: StatisticsQuery) -> Result<Fragment> {
        let mut fragment = self.aggregate(query.plan, query.aggregate, &query.statistics)?;
        // The operator may have no use for them, and give whole lists.
        let aggregation = fragment.node.operator_spec().and_then(OperatorSpec::aggregation);
        let statistics = aggregation.map(|aggregation| aggregation.statistics.clone()).unwrap_or_default();
        for (node, lists) in &query.above {
            let schema = node.inputs()[0].schema();
            let picking = |expr: &Expr| picking(expr, schema, lists, &statistics);
            let exprs = node.expressions().iter().map(picking).collect::<Result<Vec<_>>>()?;
            fragment = match node {
                LogicalPlan::Filter(written) => {
                    let filtered = self.filter(fragment, &exprs[0], schema)?;
                    Fragment { node: filtered.node.described(describe_filter(&written.predicate)), ..filtered }
                }
                _ => self.project(fragment, &exprs, schema, node.schema().as_arrow())?,
            };
        }
        Ok(fragment)
    }
}
