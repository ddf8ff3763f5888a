//! Window functions on a stream.

use std::sync::Arc;

use datafusion::common::{DFSchema, ScalarValue};
use datafusion::logical_expr::expr::{AggregateFunction, NullTreatment, WindowFunction};
use datafusion::logical_expr::physical_planning_context::PhysicalPlanningContext;
use datafusion::logical_expr::{
    Expr, ExprSchemable, LogicalPlan, Window, WindowFrameBound, WindowFrameUnits, WindowFunctionDefinition, lit,
};
use datafusion::physical_expr::PhysicalExprRef;
use datafusion::physical_planner::create_window_expr;

use super::aggregate::{evaluation_of, lower_call};
use super::columns::{Timing, clock_change_slack, column_of};
use super::compile::{Compiler, Flow};
use super::expression::{nullable, physical};
use super::outline::{ExplainNode, listed};
use super::rerun::Partitioning;
use super::top::sort_options;
use crate::Result;
use crate::operators::{Over, OverCall, Ranking, Reach, Running, Step, TimeColumn};
use crate::sql::{interval_micros, kernel_may_fail};

/// What a call needs of the rows before the current one.
enum Need {
    Within(Reach),
    Everything,
}

/// `None` for a call that looks ahead, or whose reach is not known.
fn need(call: &WindowFunction) -> Option<Need> {
    let (frame, name) = (&call.params.window_frame, call.fun.name());
    let count = |value: &ScalarValue| {
        usize::try_from(i64::try_from(value.cast_to(&datafusion::arrow::datatypes::DataType::Int64).ok()?).ok()?).ok()
    };
    let is_aggregate = matches!(call.fun, WindowFunctionDefinition::AggregateUDF(_));
    match (name, &frame.start_bound, &frame.end_bound) {
        _ if Ranking::named(name).is_some() => Some(Need::Everything),
        ("lag", ..) if call.params.null_treatment != Some(NullTreatment::IgnoreNulls) => {
            Some(Need::Within(Reach { rows: count(call.params.args.get(1)?.as_literal()?)?, micros: None }))
        }
        _ if !is_aggregate && !name.ends_with("_value") => None,
        (_, _, WindowFrameBound::Following(_)) => None,
        (_, WindowFrameBound::Preceding(start), WindowFrameBound::CurrentRow) if start.is_null() => {
            (name != "nth_value").then_some(Need::Everything)
        }
        (_, WindowFrameBound::CurrentRow, _) => Some(Need::Within(Reach::default())),
        (_, WindowFrameBound::Preceding(start), _) => match frame.units {
            WindowFrameUnits::Rows => Some(Need::Within(Reach { rows: count(start)?, micros: None })),
            WindowFrameUnits::Range => {
                Some(Need::Within(Reach { rows: 0, micros: Some(interval_micros(&lit(start.clone())).ok()?) }))
            }
            WindowFrameUnits::Groups => None,
        },
        _ => None,
    }
}

impl Compiler<'_> {
    pub fn over(&mut self, plan: &LogicalPlan, window: &Window) -> Result<Flow> {
        let (input, schema) = (self.flow(&window.input)?, window.input.schema());
        let call = |expr: &Expr| {
            if let Expr::WindowFunction(call) = expr.clone().unalias_nested().data { Some(*call) } else { None }
        };
        let calls: Vec<WindowFunction> = window.window_expr.iter().filter_map(call).collect();
        let names: Vec<_> = calls.iter().map(|call| call.fun.name()).collect();
        let shared: Vec<&Expr> = calls[0]
            .params
            .partition_by
            .iter()
            .filter(|key| calls.iter().all(|it| it.params.partition_by.contains(key)))
            .collect();
        let what = format!(
            "{} over {}",
            names.join(", "),
            if shared.is_empty() { "all rows".to_owned() } else { format!("each {}", listed(shared.clone())) }
        );

        let (partition, order) = (&calls[0].params.partition_by, &calls[0].params.order_by);
        let is_alike =
            calls.iter().all(|call| call.params.partition_by == *partition && call.params.order_by == *order);
        let in_time = order.first().filter(|_| is_alike && !input.is_changing).and_then(|by| {
            Timing::of(&by.expr, schema, &input.timings).ordered_bound(sort_options(by), self.settings).cloned()
        });
        let by_window =
            shared.iter().any(|key| Timing::of(key, schema, &input.timings).if_windowed().bound().is_some());
        match (in_time, calls.iter().map(need).collect::<Option<Vec<_>>>()) {
            (Some(bound), Some(needs)) if !by_window => {
                self.over_in_time(window, input, bound, calls.iter().zip(needs), what)
            }
            _ => {
                let columns =
                    shared.iter().filter_map(|key| column_of(key, schema)).map(|column| (column, column)).collect();
                self.rerun(plan, vec![input], Partitioning { columns, what })
            }
        }
    }

    fn over_in_time<'a>(
        &mut self,
        window: &Window,
        input: Flow,
        bound: crate::operators::Frontier,
        calls: impl Iterator<Item = (&'a WindowFunction, Need)>,
        what: String,
    ) -> Result<Flow> {
        let (schema, props, calls) = (window.input.schema(), self.settings.props, calls.collect::<Vec<_>>());
        let (first, width) = (&calls[0].0.params, schema.fields().len());
        let own = schema.columns().into_iter().map(Expr::Column);
        // The framed calls evaluate their arguments themselves. Doing so here first sets aside the rows on which that fails.
        let arguments =
            calls.iter().filter(|(_, need)| matches!(need, Need::Within(_))).flat_map(|(call, _)| &call.params.args);
        let added = first
            .partition_by
            .iter()
            .chain(first.order_by.iter().map(|by| &by.expr))
            .chain(arguments.filter(|it| kernel_may_fail(it)));
        let mut inputs =
            own.chain(added.cloned()).map(|expr| physical(&expr, schema, props)).collect::<Result<Vec<_>>>()?;
        let (mut reach, mut lowered) = (Reach::default(), Vec::new());
        for (call, need) in &calls {
            lowered.push(match need {
                Need::Everything => OverCall::Running(self.running(call, schema, &mut inputs)?),
                Need::Within(own) => {
                    reach = Reach { rows: reach.rows.max(own.rows), micros: reach.micros.max(own.micros) };
                    OverCall::Framed(create_window_expr(
                        &(*call).clone().into(),
                        schema,
                        props,
                        &PhysicalPlanningContext::default(),
                    )?)
                }
            });
        }
        let numbered = evaluation_of(&inputs, schema)?;
        let named = schema.fields().iter().chain(&numbered.fields()[width..]).cloned().collect::<Vec<_>>();
        let evaluated = nullable(&datafusion::arrow::datatypes::Schema::new(named));
        let time_type = first.order_by[0].expr.get_type(schema)?;
        reach.micros = reach.micros.map(|micros| micros + clock_change_slack(micros, &time_type).unwrap_or(0));

        self.rely_on(&bound);
        self.holds_rows_back = true;
        self.note_stored_rows(&evaluated);
        let keys = first.partition_by.len();
        let mut timings = vec![Timing::Unknown; window.schema.fields().len()];
        column_of(&first.order_by[0].expr, schema)
            .into_iter()
            .for_each(|column| timings[column] = input.timings[column].clone());
        let order: Vec<_> =
            first.order_by.iter().enumerate().map(|(place, by)| (width + keys + place, sort_options(by))).collect();
        let is_per_key = reach.rows > 0 || lowered.iter().any(|call| matches!(call, OverCall::Running(_)));
        let (state, freed) = match is_per_key && keys > 0 {
            true => ("rows until time has passed them, and the last few of each key", None),
            false => ("the rows within reach", Some("freed as time passes")),
        };
        let input = self.then(input, &Step::Project(inputs, evaluated.clone()));
        let (partition, time): (Vec<_>, _) =
            ((width..width + keys).collect(), TimeColumn { column: width + keys, bound });
        let operator =
            Over::new([evaluated, nullable(window.schema.as_arrow())], &partition, &order, lowered, reach, time)?;
        Ok(Flow::of(operator, vec![input], false, timings, |inputs| {
            ExplainNode::new(what + ", in time order", inputs).keeping(state, freed)
        }))
    }

    fn running(&self, call: &WindowFunction, schema: &DFSchema, inputs: &mut Vec<PhysicalExprRef>) -> Result<Running> {
        use datafusion::functions_aggregate::first_last::{first_value_udaf, last_value_udaf};
        let function = match (&call.fun, call.fun.name()) {
            (_, name) if let Some(ranking) = Ranking::named(name) => return Ok(Running::Rank(ranking)),
            (WindowFunctionDefinition::AggregateUDF(function), _) => Arc::clone(function),
            (_, "first_value") => first_value_udaf(),
            _ => last_value_udaf(),
        };
        let it = call.params.clone();
        let aggregate = Expr::AggregateFunction(AggregateFunction::new_udf(
            function,
            it.args,
            it.distinct,
            it.filter,
            vec![],
            it.null_treatment,
        ));
        Ok(Running::Aggregate(
            lower_call(&aggregate, schema, inputs, self.settings.props)?,
            it.window_frame.units != WindowFrameUnits::Rows,
        ))
    }
}
