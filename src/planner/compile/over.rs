//! Window functions (`OVER`) on a stream.
//!
//! Functions that only look back, in the order of a time attribute, give final rows as time passes. Others give
//! changes, or are run once on each window or at the end. Few are rerun on each partition that changes.

use datafusion::arrow::datatypes::{DataType, Schema, SchemaRef};
use datafusion::common::{DFSchema, ScalarValue};
use datafusion::logical_expr::expr::{NullTreatment, WindowFunction};
use datafusion::logical_expr::{
    Expr, LogicalPlan, SortExpr, Window, WindowFrameBound, WindowFrameUnits, WindowFunctionDefinition, lit,
};
use datafusion::physical_expr::{PhysicalExprRef, PhysicalSortExpr};

use super::over_call::{lower_over_call, move_to_columns};
use super::time_attribute::{TimeAttribute, window_column};
use super::top_n::{sort_columns, sort_options};
use super::{Compiler, Fragment};
use crate::operators::{Frontier, OverSpec, Ranking, TimeColumn, UpdatingOverSpec};
use crate::planner::explain::expression_list;
use crate::planner::expression::{all_columns, bare_column_index, column_index, nullable, physical, schema_of};
use crate::planner::operator_spec::{OperatorSpec, PassedColumn};
use crate::planner::plan::{Cleanup, PlanNode, Transform};
use crate::sql::{interval_micros, kernel_may_fail};
use crate::{Error, Result};

/// Which of the rows before the current one a call depends on.
#[derive(Clone, Copy, PartialEq)]
enum Lookback {
    /// Those within some time, which may be none.
    Time,
    /// A number of rows, however old they are.
    Rows,
    AllRows,
}

impl Lookback {
    fn of_rows(count: &ScalarValue) -> Option<Self> {
        let count = i64::try_from(count.cast_to(&DataType::Int64).ok()?).ok()?;
        Some(if usize::try_from(count).ok()? == 0 { Self::Time } else { Self::Rows })
    }
}

/// A call that depends on no later row.
struct BackwardCall<'a> {
    call: &'a WindowFunction,
    lookback: Lookback,
}

/// `None` for a call that looks ahead, or whose reach is not known.
///
/// This decides which operator holds a query's state, so to accept more calls would refuse checkpoints.
fn lookback(call: &WindowFunction) -> Option<Lookback> {
    let name = call.fun.name();
    if Ranking::named(name).is_some() {
        return Some(Lookback::AllRows);
    }
    if name == "lag" && call.params.null_treatment != Some(NullTreatment::IgnoreNulls) {
        return Lookback::of_rows(call.params.args.get(1)?.as_literal()?);
    }
    let has_frame = matches!(call.fun, WindowFunctionDefinition::AggregateUDF(_)) || name.ends_with("_value");
    if !has_frame {
        return None;
    }
    let frame = &call.params.window_frame;
    match (&frame.start_bound, &frame.end_bound) {
        (_, WindowFrameBound::Following(_)) | (WindowFrameBound::Following(_), _) => None,
        // NULL stands for `UNBOUNDED`.
        (WindowFrameBound::Preceding(start), WindowFrameBound::CurrentRow) if start.is_null() => {
            (name != "nth_value").then_some(Lookback::AllRows)
        }
        (WindowFrameBound::CurrentRow, _) => Some(Lookback::Time),
        (WindowFrameBound::Preceding(start), _) => match frame.units {
            WindowFrameUnits::Rows => Lookback::of_rows(start),
            WindowFrameUnits::Range => interval_micros(&lit(start.clone())).is_ok().then_some(Lookback::Time),
            WindowFrameUnits::Groups => None,
        },
    }
}

fn window_call(expr: &Expr) -> Option<WindowFunction> {
    match expr.clone().unalias_nested().data {
        Expr::WindowFunction(call) => Some(*call),
        _ => None,
    }
}

/// Whether all `calls` have the same `PARTITION BY` and `ORDER BY`.
fn share_a_window(calls: &[WindowFunction]) -> bool {
    let first = &calls[0].params;
    calls.iter().all(|call| call.params.partition_by == first.partition_by && call.params.order_by == first.order_by)
}

/// The schema of `inputs`, which start with the columns of `schema`.
fn extended_schema(inputs: &[PhysicalExprRef], schema: &DFSchema) -> Result<SchemaRef> {
    let numbered = schema_of(inputs, schema)?;
    let fields = schema.fields().iter().chain(&numbered.fields()[schema.fields().len()..]);
    Ok(nullable(&Schema::new(fields.cloned().collect::<Vec<_>>())))
}

fn describe(calls: &[WindowFunction], keys: &[&Expr]) -> String {
    let names: Vec<_> = calls.iter().map(|call| call.fun.name()).collect();
    if keys.is_empty() {
        format!("{} over all rows", names.join(", "))
    } else {
        format!("{} over each {}", names.join(", "), expression_list(keys.iter().copied()))
    }
}

impl Compiler<'_> {
    pub(super) fn over(&mut self, plan: &LogicalPlan, window: &Window) -> Result<Fragment> {
        let input = self.compile(&window.input)?;
        let schema = window.input.schema();
        let calls: Vec<WindowFunction> = window.window_expr.iter().filter_map(window_call).collect();
        let is_shared = |key: &&Expr| calls.iter().all(|call| call.params.partition_by.contains(key));
        let keys: Vec<&Expr> = calls[0].params.partition_by.iter().filter(is_shared).collect();
        let description = describe(&calls, &keys);

        // A partition that is a window is rerun once, when it closes, and then freed.
        let is_by_window =
            keys.iter().any(|key| TimeAttribute::of(key, schema, &input.times).window_frontier().is_some());
        let backward = calls.iter().map(|call| Some(BackwardCall { call, lookback: lookback(call)? }));
        if !is_by_window
            && let Some(frontier) = self.order_frontier(&calls, &input, schema)
            && let Some(backward) = backward.collect::<Option<Vec<_>>>()
        {
            let mut fragment = self.over_in_time_order(window, input, frontier, &backward, &description)?;
            fragment.node = fragment.node.defined_by(plan);
            return Ok(fragment);
        }
        let columns = keys.iter().filter_map(|key| column_index(key, schema));
        let keys: Vec<_> = columns.map(|column| PassedColumn { input: column, output: column }).collect();
        let closes = window_column(&input.times, keys.iter().map(|key| key.input)).is_some();
        if !input.is_updating && self.gives_final_rows(closes) {
            return self.rerun(plan, vec![input], keys, description);
        }
        let Some((mut spec, inputs)) = self.updating_over(window, &calls, input.is_updating)? else {
            return self.rerun(plan, vec![input], keys, format!("{description}, rerun at each change"));
        };
        let input = self.without_failing_rows(plan, input)?;
        let (closing, times) = self.close_by_window(plan, &input, &keys);
        let cleanup = Cleanup::WindowClose.given(&closing);
        spec.closing = closing;
        let mut node = input.node;
        if !spec.computed_keys.is_empty() {
            node = node.then(Transform::Project(inputs, spec.input.clone()));
        }
        let node = PlanNode::operator(OperatorSpec::UpdatingOver(spec), description, vec![node])
            .keeping("each row with its results", cleanup)
            .defined_by(plan);
        Ok(Fragment::updating(node, times))
    }

    /// The operator that updates `calls`, with no closing column, and the columns of its input.
    ///
    /// `None` if they must be rerun. This decides which operator holds a query's state, like [`lookback`].
    fn updating_over(
        &self,
        window: &Window,
        calls: &[WindowFunction],
        is_input_updating: bool,
    ) -> Result<Option<(UpdatingOverSpec, Vec<PhysicalExprRef>)>> {
        if !share_a_window(calls) || window.window_expr.iter().any(Expr::is_volatile) {
            return Ok(None);
        }
        let schema = window.input.schema();
        let lowered = calls.iter().map(|call| lower_over_call(call, schema, self.props));
        let Some(lowered) = lowered.collect::<Result<Option<Vec<_>>>>()? else { return Ok(None) };

        let compile = |expr: &Expr| physical(expr, schema, self.props);
        let mut inputs = all_columns(schema).iter().map(compile).collect::<Result<Vec<_>>>()?;
        let mut partition = Vec::new();
        for key in &calls[0].params.partition_by {
            let column = bare_column_index(key, schema);
            partition.push(column.unwrap_or(inputs.len()));
            if column.is_none() {
                inputs.push(compile(key)?);
            }
        }
        let sort_key = |by: &SortExpr| Ok(PhysicalSortExpr::new(compile(&by.expr)?, sort_options(by)));
        let spec = UpdatingOverSpec {
            input: extended_schema(&inputs, schema)?,
            output: nullable(window.schema.as_arrow()),
            computed_keys: inputs[schema.fields().len()..].to_vec(),
            partition,
            order: calls[0].params.order_by.iter().map(sort_key).collect::<Result<_>>()?,
            calls: lowered,
            is_input_updating,
            closing: None,
        };
        Ok(spec.is_supported().then_some((spec, inputs)))
    }

    /// The frontier by which rows become final in the order of `calls`, if they all have one partitioning and order.
    fn order_frontier(&self, calls: &[WindowFunction], input: &Fragment, schema: &DFSchema) -> Option<Frontier> {
        if input.is_updating || !share_a_window(calls) {
            return None;
        }
        let by = calls[0].params.order_by.first()?;
        TimeAttribute::of(&by.expr, schema, &input.times).sorted_frontier(sort_options(by), self.options.rules).cloned()
    }

    /// The operator's input has the rows' own columns, the partition keys, the sort keys, and then arguments.
    fn over_in_time_order(
        &mut self,
        window: &Window,
        input: Fragment,
        frontier: Frontier,
        calls: &[BackwardCall],
        description: &str,
    ) -> Result<Fragment> {
        let schema = window.input.schema();
        let width = schema.fields().len();
        let partition_by = &calls[0].call.params.partition_by;
        let order_by = &calls[0].call.params.order_by;
        let first_sort_key = width + partition_by.len();

        let mut exprs = all_columns(schema);
        exprs.extend(partition_by.iter().cloned());
        exprs.extend(order_by.iter().map(|by| by.expr.clone()));
        // A framed call evaluates its arguments itself. Doing so here first sets aside the rows on which that fails.
        for framed in calls.iter().filter(|it| it.lookback != Lookback::AllRows) {
            exprs.extend(framed.call.params.args.iter().filter(|argument| kernel_may_fail(argument)).cloned());
        }
        let mut inputs = exprs.iter().map(|expr| physical(expr, schema, self.props)).collect::<Result<Vec<_>>>()?;

        let mut lowered = Vec::new();
        for BackwardCall { call, lookback } in calls {
            let Some(mut call) = lower_over_call(call, schema, self.props)? else {
                return Err(Error::bad_call(call.fun.name(), "takes only constants after its first argument"));
            };
            if *lookback == Lookback::AllRows {
                move_to_columns(&mut call, &mut inputs);
            }
            lowered.push(call);
        }
        let evaluated = extended_schema(&inputs, schema)?;

        self.rely_on(&frontier);
        self.holds_rows_back = true;
        let mut times = TimeAttribute::none_in(&window.schema);
        let output_time = column_index(&order_by[0].expr, schema);
        if let Some(column) = output_time {
            times[column] = input.times[column].clone();
        }
        let outlives_rows = calls.iter().any(|it| it.lookback != Lookback::Time);
        let (keeps, cleanup) = if outlives_rows && !partition_by.is_empty() {
            ("rows until time has passed them, and the last few of each key", Cleanup::Never)
        } else {
            ("the rows within reach", Cleanup::Watermark)
        };
        let node = input.node.then(Transform::Project(inputs, evaluated.clone()));
        let spec = OperatorSpec::Over(OverSpec {
            input: evaluated,
            output: nullable(window.schema.as_arrow()),
            partition: (width..first_sort_key).collect(),
            order: sort_columns(order_by, first_sort_key),
            calls: lowered,
            time: TimeColumn { column: first_sort_key, frontier },
            output_time,
        });
        let node =
            PlanNode::operator(spec, format!("{description}, in time order"), vec![node]).keeping(keeps, cleanup);
        Ok(Fragment::append_only(node, times))
    }
}
