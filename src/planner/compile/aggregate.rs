//! `GROUP BY` and `DISTINCT` on a stream.
//!
//! Over append-only rows, an aggregate is three nodes: a projection that evaluates its keys and arguments, a partial
//! aggregate of each batch, and the operator that merges the partials.

use std::sync::Arc;

use datafusion::common::{DFSchema, ScalarValue};
use datafusion::execution::context::ExecutionProps;
use datafusion::logical_expr::physical_planning_context::PhysicalPlanningContext;
use datafusion::logical_expr::utils::{enumerate_grouping_sets, grouping_set_to_exprlist};
use datafusion::logical_expr::{
    Aggregate, Expr, GroupingSet, LogicalPlan, LogicalPlanBuilder, Union, grouping_set, ident, lit,
};
use datafusion::physical_expr::PhysicalExprRef;
use datafusion::physical_expr::aggregate::LoweredAggregateBuilder;
use weir_core::window::{Edge, Window};

use super::time_attribute::{TimeAttribute, window_column};
use super::{Compiler, Fragment};
use crate::operators::{
    AggregateCall, Aggregation, DistinctColumn, Frontier, RetractingSpec, SessionSpec, Statistics, TimeColumn,
};
use crate::planner::explain::{duration_text, expression_list};
use crate::planner::expression::{all_columns, nullable, physical, schema_of};
use crate::planner::operator_spec::{OperatorSpec, PassedColumn, WindowGrouping};
use crate::planner::plan::{Cleanup, NodeKind, PlanNode, Transform};
use crate::sql::Grouped;
use crate::{Error, Result};

/// The aggregate whose state holds every value that it has seen.
pub(super) const COLLECTING_AGGREGATE: &str = "array_agg";

/// The aggregates whose `DISTINCT` a `DistinctFilter` can take over.
const FILTERABLE_AGGREGATES: [&str; 3] = ["count", "sum", "avg"];

/// The aggregates that take a group's rows in any order. This decides in which key groups a `DistinctFilter` stores its
/// pairs, so it must not change.
const COMMUTATIVE_AGGREGATES: [&str; 11] =
    ["approx_distinct", "avg", "bit_and", "bit_or", "bit_xor", "bool_and", "bool_or", "count", "max", "min", "sum"];

/// How many aggregates can share one [`DistinctColumn`], which has a bit for each.
const MAX_FILTERS_PER_DISTINCT: usize = 64;

/// Compiles one aggregate call. Its arguments are added to `inputs`, which a projection is to evaluate first.
///
/// That way, a row on which an expression fails never touches the state.
pub fn lower_call(
    call: &Expr,
    schema: &DFSchema,
    inputs: &mut Vec<PhysicalExprRef>,
    props: &ExecutionProps,
) -> Result<AggregateCall> {
    let context = PhysicalPlanningContext::default();
    let physical_schema = nullable(schema.as_arrow());
    let lowered = LoweredAggregateBuilder::new(call, schema, &physical_schema, props, &context).build()?;
    let start = inputs.len();
    inputs.extend(lowered.aggregate.expressions());
    inputs.extend(lowered.aggregate.order_bys().iter().map(|by| by.expr.clone()));
    let arguments = start..inputs.len();
    let filter = lowered.filter.is_some().then_some(inputs.len());
    inputs.extend(lowered.filter);
    Ok(AggregateCall { function: lowered.aggregate, arguments, filter })
}

/// For a count, sum or mean of distinct values, the plain one with a filter, which a `DistinctFilter` is to narrow.
fn without_distinct(call: &Expr) -> Option<Expr> {
    let Expr::AggregateFunction(mut call) = call.clone().unalias() else { return None };
    if !call.params.distinct || call.params.args.len() != 1 || !FILTERABLE_AGGREGATES.contains(&call.func.name()) {
        return None;
    }
    call.params.distinct = false;
    call.params.filter.get_or_insert_with(|| Box::new(lit(true)));
    Some(Expr::AggregateFunction(call))
}

/// Has the column `filter` narrowed to the first row with each `value`. Calls on the same values share their state.
fn add_distinct(distincts: &mut Vec<DistinctColumn>, inputs: &[PhysicalExprRef], value: usize, filter: usize) {
    let can_share = |distinct: &&mut DistinctColumn| {
        *inputs[distinct.value] == *inputs[value] && distinct.filters.len() < MAX_FILTERS_PER_DISTINCT
    };
    match distincts.iter_mut().find(can_share) {
        Some(shared) => shared.filters.push(filter),
        None => distincts.push(DistinctColumn { value, filters: vec![filter] }),
    }
}

fn describe(aggregate: &Aggregate) -> String {
    match (&aggregate.group_expr[..], &aggregate.aggr_expr[..]) {
        (keys, []) => format!("distinct {}", expression_list(keys)),
        ([], _) => "aggregate all rows".to_owned(),
        (keys, _) => format!("aggregate by {}", expression_list(keys)),
    }
}

/// An aggregate up to its partials, for which only the operator that merges them is still to be chosen.
struct Partials {
    node: PlanNode,
    aggregation: Arc<Aggregation>,
    description: String,
}

impl Compiler<'_> {
    /// `statistics` says, for each call or for none, what would do in place of its list.
    pub(super) fn aggregate(
        &mut self,
        plan: &LogicalPlan,
        aggregate: &Aggregate,
        statistics: &[Option<Arc<Statistics>>],
    ) -> Result<Fragment> {
        if let [Expr::GroupingSet(_)] = aggregate.group_expr[..] {
            return self.grouping_sets(plan, aggregate);
        }
        let input = self.compile(&aggregate.input)?;
        if input.is_updating {
            return self.aggregate_updates(aggregate, input, statistics);
        }
        let schema = aggregate.input.schema();
        let keys: Vec<_> =
            aggregate.group_expr.iter().map(|key| TimeAttribute::of(key, schema, &input.times)).collect();
        let closing = window_column(&keys, 0..keys.len());
        let pending = keys.iter().find(|key| key.is_pending_edge());
        let updates_groups = pending.is_none() && !self.gives_final_rows(closing.is_some());
        let partials = self.partial_aggregate(aggregate, input.node, updates_groups, &closing, statistics)?;
        let mut fragment = match pending {
            Some(TimeAttribute::PendingEdge { windows, frontier, .. }) => {
                let grouping = WindowGrouping {
                    aggregation: partials.aggregation.clone(),
                    edges: pending_edges(&keys),
                    frontier: frontier.clone(),
                };
                match windows {
                    Grouped::Hop(window) => self.hop_aggregate(partials, grouping, window),
                    Grouped::Session(gap) => self.session_aggregate(partials, grouping, *gap),
                }
            }
            _ => self.keyed_aggregate(partials, &keys, closing),
        };
        fragment.node = fragment.node.defined_by(plan);
        Ok(fragment)
    }

    /// An operator that `updates_groups` would read and store all the values of a group at each change. So a
    /// `DistinctFilter` then takes over each `DISTINCT` that it can, and all `statistics` are used. Otherwise only
    /// those are for which a sketch will do.
    fn partial_aggregate(
        &self,
        aggregate: &Aggregate,
        input: PlanNode,
        updates_groups: bool,
        closing: &Option<TimeColumn>,
        statistics: &[Option<Arc<Statistics>>],
    ) -> Result<Partials> {
        let schema = aggregate.input.schema();
        let key_count = aggregate.group_expr.len();
        let mut inputs =
            aggregate.group_expr.iter().map(|key| physical(key, schema, self.props)).collect::<Result<Vec<_>>>()?;
        let mut calls = Vec::new();
        let mut distincts = Vec::new();
        for written in &aggregate.aggr_expr {
            let plain = if updates_groups { without_distinct(written) } else { None };
            let call = lower_call(plain.as_ref().unwrap_or(written), schema, &mut inputs, self.props)?;
            if plain.is_some()
                && let Some(filter) = call.filter
            {
                add_distinct(&mut distincts, &inputs, call.arguments.start, filter);
            }
            calls.push(call);
        }
        let mut aggregation = Aggregation::new(key_count, calls, nullable(aggregate.schema.as_arrow()))?;
        for (used, offered) in aggregation.statistics.iter_mut().zip(statistics) {
            *used = match offered {
                Some(sketched) if sketched.accuracy.is_some() && self.options.rules.keeps_sketches() => offered.clone(),
                Some(offered) if updates_groups => Some(Arc::new(offered.exact())),
                _ => None,
            };
        }
        let aggregation = Arc::new(aggregation);

        let evaluated = schema_of(&inputs, schema)?;
        let mut node = input.then(Transform::Project(inputs, evaluated.clone()));
        if !distincts.is_empty() {
            let takes_any_order = |call: &AggregateCall| COMMUTATIVE_AGGREGATES.contains(&call.function.fun().name());
            let keeps_order = !aggregation.calls.iter().all(takes_any_order);
            let closing = closing.clone();
            let cleanup = Cleanup::WindowClose.given(&closing);
            let spec = OperatorSpec::DistinctFilter { input: evaluated, key_count, distincts, closing, keeps_order };
            node = PlanNode::operator(spec, "distinct values", vec![node]).keeping("each value of each key", cleanup);
        }
        let node = node.then(Transform::PreAggregate(aggregation.clone()));
        Ok(Partials { node, aggregation, description: describe(aggregate) })
    }

    /// An aggregate in which each row is in one group, which its `keys` give. Those may be edges of tumbling windows.
    fn keyed_aggregate(&mut self, partials: Partials, keys: &[TimeAttribute], closing: Option<TimeColumn>) -> Fragment {
        let Partials { node, aggregation, description } = partials;
        if let Some(closing) = &closing {
            self.rely_on(&closing.frontier);
        }
        let mut times: Vec<_> = keys.iter().map(TimeAttribute::after_whole_windows).collect();
        times.resize(aggregation.output.fields().len(), TimeAttribute::None);

        let holds_values = |(call, statistics): (&AggregateCall, &Option<Arc<Statistics>>)| match statistics {
            Some(statistics) => statistics.accuracy.is_none(),
            None => call.function.is_distinct() || call.function.fun().name() == COLLECTING_AGGREGATE,
        };
        let has_statistics = aggregation.statistics.iter().any(Option::is_some);
        let (keeps, cleanup) = if closing.is_some() {
            ("one row for each key of each open window", Cleanup::WindowClose)
        } else if aggregation.calls.iter().zip(&aggregation.statistics).any(holds_values) {
            ("the values of each key", Cleanup::Never)
        } else if has_statistics && keys.is_empty() {
            ("a sketch of its values", Cleanup::FixedSize)
        } else if has_statistics {
            ("a sketch of the values of each key", Cleanup::Never)
        } else if keys.is_empty() {
            ("one row", Cleanup::FixedSize)
        } else {
            ("one row for each key", Cleanup::Never)
        };

        // A row of `SELECT DISTINCT` is final as soon as it is first seen, so it neither waits nor is retracted.
        let is_distinct = aggregation.calls.is_empty() && !keys.is_empty();
        let waits = !is_distinct && self.gives_final_rows(closing.is_some());
        self.holds_rows_back |= waits;
        let spec = if waits {
            OperatorSpec::FinalAggregate { aggregation, closing }
        } else if has_statistics {
            OperatorSpec::QuantileAggregate { aggregation, closing }
        } else {
            OperatorSpec::UpdatingAggregate { aggregation, closing }
        };
        let node = PlanNode::operator(spec, description, vec![node]).keeping(keeps, cleanup);
        Fragment::new(node, !waits && !is_distinct, times)
    }

    fn hop_aggregate(&mut self, partials: Partials, grouping: WindowGrouping, window: &Window) -> Fragment {
        let edge_frontier = |rows: &Frontier, edge| Frontier::Window(Box::new(rows.clone()), window.clone(), edge);
        if let Some(frontier) = &grouping.frontier {
            self.rely_on(&edge_frontier(frontier, Edge::End));
        }
        self.holds_rows_back = true;
        let times = edge_times(&grouping, edge_frontier);
        let size = duration_text(window.size);
        let slide = duration_text(window.slide);
        let description = format!("{}, in windows of {size} every {slide}", partials.description);
        let cleanup = Cleanup::LastWindowClose.given(&grouping.frontier);
        let spec = OperatorSpec::HopAggregate { grouping, window: window.clone() };
        let node = PlanNode::operator(spec, description, vec![partials.node])
            .keeping("one row for each key of each pane", cleanup);
        Fragment::append_only(node, times)
    }

    fn session_aggregate(&mut self, partials: Partials, grouping: WindowGrouping, gap: i64) -> Fragment {
        if let Some(frontier) = &grouping.frontier {
            self.rely_on(frontier);
        }
        let is_updating = !self.gives_final_rows(grouping.frontier.is_some());
        self.holds_rows_back |= !is_updating;
        let id = self.session_count;
        self.session_count += 1;
        let times = edge_times(&grouping, |_, edge| Frontier::Session { id, edge, gap });
        let description = format!("{}, in sessions with a gap of {}", partials.description, duration_text(gap));
        let cleanup = Cleanup::SessionEnd.given(&grouping.frontier);
        let sessions = SessionSpec { id, gap, is_updating, tracks_starts: false };
        let spec = OperatorSpec::SessionAggregate { grouping, sessions };
        let node = PlanNode::operator(spec, description, vec![partials.node])
            .keeping("one row for each open session", cleanup);
        Fragment::new(node, is_updating, times)
    }

    /// An aggregate of rows that may be retracted, which is recomputed for each group that changes only if some call
    /// cannot take retractions. Format 1 recomputed all, so both operators have the same input and fingerprint.
    fn aggregate_updates(
        &mut self,
        aggregate: &Aggregate,
        input: Fragment,
        statistics: &[Option<Arc<Statistics>>],
    ) -> Result<Fragment> {
        if input.times.iter().any(TimeAttribute::is_pending_edge) {
            return Err(Error::new("HOP and SESSION cannot be put on rows that change")
                .with_help("put them on the stream itself, or on windows that close; or use TUMBLE, or --drain"));
        }
        // The keys become columns after the input's own, so that the kept rows can be partitioned by them.
        let schema = aggregate.input.schema();
        let mut columns = all_columns(schema);
        let mut key_columns = Vec::new();
        let mut keys = Vec::new();
        for (index, key) in aggregate.group_expr.iter().enumerate() {
            let name = format!("key {index}");
            keys.push(PassedColumn { input: columns.len(), output: index });
            columns.push(key.clone().unalias().alias(&name));
            key_columns.push(ident(name));
        }
        let keyed = LogicalPlanBuilder::from(aggregate.input.clone()).project(columns)?.build()?;
        let keyed = Aggregate::try_new(keyed.into(), key_columns, aggregate.aggr_expr.clone())?;
        let (input, _) = self.append_columns(input, &aggregate.group_expr, schema)?;
        let retracting = self.retracting_spec(&keyed, statistics)?;
        let stored = nullable(keyed.input.schema().as_arrow());
        let plan = LogicalPlan::Aggregate(keyed);
        let Some(mut spec) = retracting else {
            return self.rerun(&plan, vec![input], keys, format!("{}, rerun at each change", describe(aggregate)));
        };

        let input = self.without_failing_rows(&plan, input)?;
        let (closing, times) = self.close_by_window(&plan, &input, &keys);
        spec.closing = closing.map(|closing| TimeColumn { column: closing.column - schema.fields().len(), ..closing });
        let (keeps, cleanup) = match (spec.keeps_values()?, &spec.closing) {
            (true, None) => ("each value of each key, with its count", Cleanup::Never),
            (true, Some(_)) => ("each value of each key of each open window, with its count", Cleanup::WindowClose),
            (false, Some(_)) => ("one row for each key of each open window", Cleanup::WindowClose),
            (false, None) if keys.is_empty() => ("one row", Cleanup::FixedSize),
            (false, None) => ("one row for each key", Cleanup::Never),
        };
        let spec = OperatorSpec::RetractingAggregate { input: stored, spec };
        let node = PlanNode::operator(spec, describe(aggregate), vec![input.node]).keeping(keeps, cleanup);
        Ok(Fragment::updating(node.defined_by(&plan), times))
    }

    /// `None` if some call cannot take retractions. The spec has no closing column yet.
    fn retracting_spec(
        &self,
        aggregate: &Aggregate,
        statistics: &[Option<Arc<Statistics>>],
    ) -> Result<Option<RetractingSpec>> {
        if aggregate.aggr_expr.iter().any(Expr::is_volatile) {
            return Ok(None);
        }
        let schema = aggregate.input.schema();
        let mut columns =
            aggregate.group_expr.iter().map(|key| physical(key, schema, self.props)).collect::<Result<Vec<_>>>()?;
        let calls = aggregate.aggr_expr.iter().map(|call| lower_call(call, schema, &mut columns, self.props));
        let calls = calls.collect::<Result<_>>()?;
        let mut aggregation =
            Aggregation::new(aggregate.group_expr.len(), calls, nullable(aggregate.schema.as_arrow()))?;
        for (used, offered) in aggregation.statistics.iter_mut().zip(statistics) {
            // A sketch cannot give a value back.
            *used = offered.as_ref().map(|offered| Arc::new(offered.exact()));
        }
        let schema = schema_of(&columns, schema)?;
        let spec = RetractingSpec { columns, schema, aggregation: Arc::new(aggregation), closing: None };
        Ok(spec.is_supported()?.then_some(spec))
    }

    /// `ROLLUP`, `CUBE` and `GROUPING SETS`, as the union of an aggregate for each set.
    fn grouping_sets(&mut self, plan: &LogicalPlan, aggregate: &Aggregate) -> Result<Fragment> {
        // DataFusion spells out the sets only of a product, so they are multiplied by the empty set.
        let product = [aggregate.group_expr.clone(), vec![grouping_set(vec![Vec::new()])]].concat();
        let Some(Expr::GroupingSet(GroupingSet::GroupingSets(sets))) = enumerate_grouping_sets(product)?.pop() else {
            return self.rerun_whole(plan);
        };
        let mut inputs = Vec::new();
        for (index, set) in sets.iter().enumerate() {
            let repeats = sets[..index].iter().filter(|earlier| *earlier == set).count();
            inputs.push(Arc::new(one_grouping_set(aggregate, set, repeats)?));
        }
        self.compile(&LogicalPlan::Union(Union { inputs, schema: aggregate.schema.clone() }))
    }
}

/// Has the session operators at and below `node` that have one of these `ids` keep track of their sessions' starts.
pub(super) fn track_session_starts(node: &mut PlanNode, ids: &[usize]) {
    if let NodeKind::Operator(spec) = &mut node.kind
        && let OperatorSpec::SessionAggregate { sessions, .. } = &mut **spec
    {
        sessions.tracks_starts = ids.contains(&sessions.id);
    }
    for input in &mut node.inputs {
        track_session_starts(input, ids);
    }
}

/// The `keys` that are edges of hopping windows or sessions.
fn pending_edges(keys: &[TimeAttribute]) -> Vec<(usize, Edge)> {
    let edge = |(index, key): (usize, &TimeAttribute)| match key {
        TimeAttribute::PendingEdge { edge, .. } => Some((index, *edge)),
        _ => None,
    };
    keys.iter().enumerate().filter_map(edge).collect()
}

/// The time attributes of the result of `grouping`. `edge_frontier` makes an edge's frontier of that of the rows.
fn edge_times(grouping: &WindowGrouping, edge_frontier: impl Fn(&Frontier, Edge) -> Frontier) -> Vec<TimeAttribute> {
    let mut times = vec![TimeAttribute::None; grouping.aggregation.output.fields().len()];
    if let Some(rows) = &grouping.frontier {
        for &(column, edge) in &grouping.edges {
            times[column] = TimeAttribute::Bounded(edge_frontier(rows, edge));
        }
    }
    times
}

/// The rows of `aggregate` for one of its sets, which `repeats` earlier sets are equal to.
fn one_grouping_set(aggregate: &Aggregate, set: &[Expr], repeats: usize) -> Result<LogicalPlan> {
    let all_keys = grouping_set_to_exprlist(&aggregate.group_expr)?;
    let keys = all_keys.iter().filter(|key| set.contains(key)).map(|&key| key.clone()).collect();
    let grouped =
        LogicalPlan::Aggregate(Aggregate::try_new(aggregate.input.clone(), keys, aggregate.aggr_expr.clone())?);
    let constant =
        |value: ScalarValue, column: usize| value.cast_to(aggregate.schema.field(column).data_type()).map(lit);

    let mut results = all_columns(grouped.schema()).into_iter();
    let mut columns = Vec::new();
    // DataFusion's grouping id has a bit for each key that is left out, under the count of repeats.
    let mut grouping_id = repeats as u64;
    for (index, key) in all_keys.iter().enumerate() {
        let is_left_out = !set.contains(key);
        grouping_id = grouping_id << 1 | u64::from(is_left_out);
        columns.push(if is_left_out {
            constant(ScalarValue::Null, index)?
        } else {
            results.next().unwrap_or_default()
        });
    }
    columns.push(constant(grouping_id.into(), all_keys.len())?);
    columns.extend(results);
    let named = columns.into_iter().enumerate().map(|(index, column)| column.alias(index.to_string()));
    Ok(LogicalPlanBuilder::from(grouped).project(named)?.build()?)
}
