//! `GROUP BY` and `DISTINCT` on a stream.

use std::sync::Arc;

use datafusion::arrow::datatypes::{Field, Fields, Schema, SchemaRef};
use datafusion::common::{DFSchema, ScalarValue};
use datafusion::execution::context::ExecutionProps;
use datafusion::logical_expr::physical_planning_context::PhysicalPlanningContext;
use datafusion::logical_expr::utils::{enumerate_grouping_sets, grouping_set_to_exprlist};
use datafusion::logical_expr::{
    Aggregate, Expr, GroupingSet, LogicalPlan, LogicalPlanBuilder, Union, grouping_set, ident, lit,
};
use datafusion::physical_expr::PhysicalExprRef;
use datafusion::physical_expr::aggregate::LoweredAggregateBuilder;

use super::columns::{Timing, closing_among};
use super::compile::{Compiler, Flow};
use super::expression::{nullable, physical};
use super::outline::{ExplainNode, duration, listed};
use super::rerun::Partitioning;
use crate::Result;
use crate::operators::*;
use crate::sql::Grouped;

/// Aggregates whose state holds the values that they have seen.
const HOLDING: [&str; 1] = ["array_agg"];

/// One aggregate call, whose arguments are added to the `inputs` that a step is to evaluate.
///
/// Evaluating first means that a row on which an expression fails never touches the state.
pub fn lower_call(
    call: &Expr,
    schema: &DFSchema,
    inputs: &mut Vec<PhysicalExprRef>,
    props: &ExecutionProps,
) -> Result<AggregateCall> {
    let (context, physical_schema) = (PhysicalPlanningContext::default(), nullable(schema.as_arrow()));
    let lowered = LoweredAggregateBuilder::new(call, schema, &physical_schema, props, &context).build()?;
    let start = inputs.len();
    inputs.extend(lowered.aggregate.expressions());
    inputs.extend(lowered.aggregate.order_bys().iter().map(|by| by.expr.clone()));
    let (arguments, filter) = (start..inputs.len(), lowered.filter.is_some().then_some(inputs.len()));
    inputs.extend(lowered.filter);
    Ok(AggregateCall { function: lowered.aggregate, arguments, filter })
}

/// For a count, sum or mean of distinct values, the plain one with a filter, which [`DistinctFilter`] is to narrow.
fn over_first_seen(call: &Expr) -> Option<Expr> {
    let Expr::AggregateFunction(mut call) = call.clone().unalias() else { return None };
    let fits = std::mem::take(&mut call.params.distinct)
        && call.params.args.len() == 1
        && ["count", "sum", "avg"].contains(&call.func.name());
    call.params.filter.get_or_insert_with(|| Box::new(lit(true)));
    fits.then_some(Expr::AggregateFunction(call))
}

pub fn evaluation_of(inputs: &[PhysicalExprRef], schema: &DFSchema) -> Result<SchemaRef> {
    let field = |(place, input): (usize, &PhysicalExprRef)| {
        Ok(Field::new(place.to_string(), input.data_type(schema.as_arrow())?, true))
    };
    let fields = inputs.iter().enumerate().map(field).collect::<Result<Fields>>()?;
    Ok(Schema::new(fields).into())
}

impl Compiler<'_> {
    pub fn aggregate(&mut self, plan: &LogicalPlan, aggregate: &Aggregate) -> Result<Flow> {
        if let [Expr::GroupingSet(_)] = aggregate.group_expr[..] {
            return self.grouping_sets(plan, aggregate);
        }
        let (input, schema, props) = (self.flow(&aggregate.input)?, aggregate.input.schema(), self.settings.props);
        let what = match (&aggregate.group_expr[..], &aggregate.aggr_expr[..]) {
            (keys, []) => format!("distinct {}", listed(keys)),
            ([], _) => "aggregate all rows".to_owned(),
            (keys, _) => format!("aggregate by {}", listed(keys)),
        };
        let is_pending = |timing: &Timing| matches!(timing, Timing::Pending(..));
        if input.is_changing && input.timings.iter().any(is_pending) {
            return Err(crate::Error::new("HOP and SESSION cannot be put on rows that change")
                .with_help("put them on the stream itself, or on windows that close; or use TUMBLE, or --drain"));
        }
        if input.is_changing {
            return self.aggregate_changes(aggregate, input, what);
        }
        let keys: Vec<Timing> =
            aggregate.group_expr.iter().map(|key| Timing::of(key, schema, &input.timings)).collect();
        let closing = closing_among(&keys, 0..keys.len());
        let is_final = self.is_final(false, closing.is_some());
        let mut inputs =
            aggregate.group_expr.iter().map(|key| physical(key, schema, props)).collect::<Result<Vec<_>>>()?;
        let (mut calls, mut distincts) = (Vec::new(), Vec::<Distinct>::new());
        for call in &aggregate.aggr_expr {
            let plain = over_first_seen(call).filter(|_| !is_final && !keys.iter().any(is_pending));
            let call = lower_call(plain.as_ref().unwrap_or(call), schema, &mut inputs, props)?;
            if let Some(filter) = call.filter.filter(|_| plain.is_some()) {
                let value = call.arguments.start;
                match distincts.iter_mut().find(|it| inputs[it.value] == inputs[value].clone() && it.filters.len() < 64)
                {
                    Some(shared) => shared.filters.push(filter),
                    None => distincts.push(Distinct { value, filters: vec![filter] }),
                }
            }
            calls.push(call);
        }
        let holds_values =
            calls.iter().any(|call| call.function.is_distinct() || HOLDING.contains(&call.function.fun().name()));
        let aggregation = Arc::new(Aggregation::new(keys.len(), calls, nullable(aggregate.schema.as_arrow()))?);
        let evaluated = evaluation_of(&inputs, schema)?;
        let mut input = self.then(input, &Step::Project(inputs, evaluated.clone()));
        if !distincts.is_empty() {
            self.note_stored_rows(&evaluated.project(&distincts.iter().map(|it| it.value).collect::<Vec<_>>())?);
            let (operator, freed) = (
                DistinctFilter::new(keys.len(), distincts, closing.clone()),
                closing.as_ref().map(|_| "freed as each window closes"),
            );
            let outline = |inputs| ExplainNode::new("distinct values", inputs).keeping("each value of each key", freed);
            input = Flow::of(operator, vec![input], false, Vec::new(), outline);
        }
        let input = self.then(input, &Step::PreAggregate(aggregation.clone()));
        self.note_stored_rows(&aggregation.partial);
        if keys.iter().any(is_pending) {
            return self.aggregate_pending(aggregation, &keys, input, what);
        }

        closing.iter().for_each(|closing| self.rely_on(&closing.bound));
        let mut timings: Vec<Timing> = keys.iter().map(Timing::if_windowed).collect();
        timings.resize(aggregate.schema.fields().len(), Timing::Unknown);
        let (state, freed) = match (&closing, keys.len(), holds_values) {
            (Some(_), ..) => ("one row for each key of each open window", Some("freed as each window closes")),
            (None, 0, false) => ("one row", Some("it does not grow")),
            (None, _, false) => ("one row for each key", None),
            (None, _, true) => ("the values of each key", None),
        };
        let outline = |inputs| ExplainNode::new(what, inputs).keeping(state, freed);
        // A distinct row is final as soon as it is first seen.
        let is_distinct = aggregate.aggr_expr.is_empty() && !keys.is_empty();
        self.holds_rows_back |= is_final && !is_distinct;
        Ok(match is_final && !is_distinct {
            true => Flow::of(FinalAggregate::new(aggregation, closing), vec![input], false, timings, outline),
            false => {
                Flow::of(UpdatingAggregate::new(aggregation, closing)?, vec![input], !is_distinct, timings, outline)
            }
        })
    }

    /// An aggregate by hopping windows or sessions, whose edges it gives itself.
    fn aggregate_pending(
        &mut self,
        aggregation: Arc<Aggregation>,
        keys: &[Timing],
        input: Flow,
        what: String,
    ) -> Result<Flow> {
        let pending = keys.iter().enumerate().filter_map(|(column, key)| match key {
            Timing::Pending(function, edge, bound) => Some(((column, *edge), (function, bound))),
            _ => None,
        });
        let (edges, sources): (Vec<_>, Vec<_>) = pending.unzip();
        let (function, bound) = (sources[0].0, sources[0].1.clone());
        let timings = |of: &dyn Fn(&Frontier, Edge) -> Frontier| {
            let mut timings = vec![Timing::Unknown; aggregation.output.fields().len()];
            edges
                .iter()
                .for_each(|&(column, edge)| timings[column] = bound.as_ref().map(|bound| of(bound, edge)).into());
            timings
        };
        match function {
            Grouped::Hop(window) => {
                let of = |bound: &Frontier, edge| Frontier::Window(Box::new(bound.clone()), window.clone(), edge);
                bound.iter().for_each(|bound| self.rely_on(&of(bound, Edge::End)));
                let (timings, freed) =
                    (timings(&of), bound.as_ref().map(|_| "freed as the last window of each closes"));
                let what = format!("{what}, in windows of {} every {}", duration(window.size), duration(window.slide));
                self.holds_rows_back = true;
                self.has_endless_panes |= bound.is_none() && !self.settings.ends;
                let operator = HopAggregate::new(aggregation, edges, window.clone(), bound)?;
                Ok(Flow::of(operator, vec![input], false, timings, |inputs| {
                    ExplainNode::new(what, inputs).keeping("one row for each key of each pane", freed)
                }))
            }
            &Grouped::Session(gap) => {
                bound.iter().for_each(|bound| self.rely_on(bound));
                let (is_changing, freed) =
                    (!self.is_final(false, bound.is_some()), bound.as_ref().map(|_| "freed as each session ends"));
                self.holds_rows_back |= !is_changing;
                let operator =
                    SessionAggregate::new(aggregation.clone(), edges.clone(), gap, bound.clone(), is_changing)?;
                let timings = timings(&|_, edge| Frontier::Session(operator.bound_on(edge), gap));
                let what = format!("{what}, in sessions with a gap of {}", duration(gap));
                Ok(Flow::of(operator, vec![input], is_changing, timings, |inputs| {
                    ExplainNode::new(what, inputs).keeping("one row for each open session", freed)
                }))
            }
        }
    }

    /// An aggregate of rows that may be taken back, which is recomputed for each group that changes.
    fn aggregate_changes(&mut self, aggregate: &Aggregate, input: Flow, what: String) -> Result<Flow> {
        let (schema, key_name) = (aggregate.input.schema(), |place: usize| format!("key {place}"));
        let keys =
            aggregate.group_expr.iter().enumerate().map(|(place, key)| key.clone().unalias().alias(key_name(place)));
        let widened = LogicalPlanBuilder::from(aggregate.input.clone())
            .project(schema.columns().into_iter().map(Expr::Column).chain(keys))?;
        let keys = (0..aggregate.group_expr.len()).map(|place| ident(key_name(place))).collect();
        let plan =
            LogicalPlan::Aggregate(Aggregate::try_new(widened.build()?.into(), keys, aggregate.aggr_expr.clone())?);
        let (input, _) = self.append(input, &aggregate.group_expr, schema)?;
        let columns = (0..aggregate.group_expr.len()).map(|key| (schema.fields().len() + key, key)).collect();
        self.rerun(&plan, vec![input], Partitioning { columns, what })
    }

    /// `ROLLUP`, `CUBE` and `GROUPING SETS`, as the union of an aggregate for each set.
    fn grouping_sets(&mut self, plan: &LogicalPlan, aggregate: &Aggregate) -> Result<Flow> {
        // DataFusion spells out the sets only of a product, so they are multiplied by the empty set.
        let product = [aggregate.group_expr.clone(), vec![grouping_set(vec![Vec::new()])]].concat();
        let sets = match enumerate_grouping_sets(product)?.pop() {
            Some(Expr::GroupingSet(GroupingSet::GroupingSets(sets))) => sets,
            _ => return self.rerun_whole(plan),
        };
        let all = grouping_set_to_exprlist(&aggregate.group_expr)?;
        let constant =
            |value: ScalarValue, place: usize| Ok(lit(value.cast_to(aggregate.schema.field(place).data_type())?));
        let one_set = |(number, set): (usize, &Vec<Expr>)| {
            let keys: Vec<Expr> = all.iter().filter(|key| set.contains(key)).map(|&key| key.clone()).collect();
            let grouped =
                LogicalPlan::Aggregate(Aggregate::try_new(aggregate.input.clone(), keys, aggregate.aggr_expr.clone())?);
            let mut own = grouped.schema().columns().into_iter().map(Expr::Column);
            let key = |(place, key): (usize, &&Expr)| {
                if set.contains(key) { Ok(own.next().unwrap_or_default()) } else { constant(ScalarValue::Null, place) }
            };
            let mut columns = all.iter().enumerate().map(key).collect::<Result<Vec<_>>>()?;
            // DataFusion's id has a bit for each key that is left out, under a count of equal sets before.
            let repeats = sets[..number].iter().filter(|other| *other == set).count() as u64;
            columns.push(constant(
                all.iter().fold(repeats, |id, key| id << 1 | u64::from(!set.contains(key))).into(),
                all.len(),
            )?);
            let named =
                columns.into_iter().chain(own).enumerate().map(|(place, column)| column.alias(place.to_string()));
            Ok(Arc::new(LogicalPlanBuilder::from(grouped).project(named)?.build()?))
        };
        let inputs = sets.iter().enumerate().map(one_set).collect::<Result<Vec<_>>>()?;
        self.flow(&LogicalPlan::Union(Union { inputs, schema: aggregate.schema.clone() }))
    }
}
