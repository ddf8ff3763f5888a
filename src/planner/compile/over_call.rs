//! From the logical call of a window function to the form that the operators evaluate.

use std::sync::Arc;

use datafusion::arrow::datatypes::DataType;
use datafusion::common::{DFSchema, ScalarValue};
use datafusion::execution::context::ExecutionProps;
use datafusion::functions_aggregate::first_last::{first_value_udaf, last_value_udaf};
use datafusion::logical_expr::expr::{AggregateFunction, NullTreatment, WindowFunction};
use datafusion::logical_expr::physical_planning_context::PhysicalPlanningContext;
use datafusion::logical_expr::{Expr, WindowFunctionDefinition};
use datafusion::physical_expr::PhysicalExprRef;
use datafusion::physical_expr::expressions::Column;
use datafusion::physical_planner::create_window_expr;

use super::aggregate::lower_call;
use crate::Result;
use crate::operators::{OverCall, OverFunction, Ranking};
use crate::planner::expression::physical;

/// `call` over the columns of `schema`. `None` for a function that only DataFusion evaluates, such as `ntile`.
pub fn lower_over_call(call: &WindowFunction, schema: &DFSchema, props: &ExecutionProps) -> Result<Option<OverCall>> {
    // This refuses what batch mode would, such as a frame that ends before it starts.
    create_window_expr(&call.clone().into(), schema, props, &PhysicalPlanningContext::default())?;

    let params = &call.params;
    let frame = params.window_frame.clone();
    let aggregate = match (&call.fun, call.fun.name()) {
        (WindowFunctionDefinition::AggregateUDF(function), _) => Arc::clone(function),
        (_, "first_value") => first_value_udaf(),
        (_, "last_value") => last_value_udaf(),
        _ => {
            let Some(function) = positional_function(call) else { return Ok(None) };
            let values = params.args.iter().take(1);
            let arguments = values.map(|value| physical(value, schema, props)).collect::<Result<_>>()?;
            return Ok(Some(OverCall { function, arguments, filter: None, frame }));
        }
    };
    let aggregate = AggregateFunction::new_udf(
        aggregate,
        params.args.clone(),
        params.distinct,
        params.filter.clone(),
        Vec::new(),
        params.null_treatment,
    );
    let mut inputs = Vec::new();
    let lowered = lower_call(&Expr::AggregateFunction(aggregate), schema, &mut inputs, props)?;
    Ok(Some(OverCall {
        function: OverFunction::Aggregate(lowered.function),
        arguments: inputs[lowered.arguments].to_vec(),
        filter: lowered.filter.map(|column| inputs[column].clone()),
        frame,
    }))
}

/// A rank, or a function that takes the value of one row.
fn positional_function(call: &WindowFunction) -> Option<OverFunction> {
    let args = &call.params.args;
    let ignores_nulls = call.params.null_treatment == Some(NullTreatment::IgnoreNulls);
    // DataFusion takes NULL for zero.
    let count = || match args.get(1)?.as_literal()?.cast_to(&DataType::Int64).ok()? {
        ScalarValue::Int64(count) => Some(count.unwrap_or(0)),
        _ => None,
    };
    match call.fun.name() {
        name @ ("lag" | "lead") => {
            let offset = if name == "lag" { count()? } else { count()?.saturating_neg() };
            let default = args.get(2).map_or(Some(&ScalarValue::Null), Expr::as_literal)?.clone();
            Some(OverFunction::Shift { offset, default, ignores_nulls })
        }
        "nth_value" => Some(OverFunction::Nth { n: count()?, ignores_nulls }),
        name => Ranking::named(name).map(OverFunction::Rank),
    }
}

/// Appends the arguments and the filter of `call` to `inputs`, and has it read them from those columns.
pub fn move_to_columns(call: &mut OverCall, inputs: &mut Vec<PhysicalExprRef>) {
    for expr in call.arguments.iter_mut().chain(&mut call.filter) {
        let column = Arc::new(Column::new(&inputs.len().to_string(), inputs.len()));
        inputs.push(std::mem::replace(expr, column));
    }
}
