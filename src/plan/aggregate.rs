//! `GROUP BY` on a stream.

use std::sync::Arc;

use datafusion::arrow::datatypes::{Field, Fields, Schema};
use datafusion::execution::context::ExecutionProps;
use datafusion::logical_expr::Aggregate;
use datafusion::logical_expr::physical_planning_context::PhysicalPlanningContext;
use datafusion::physical_expr::aggregate::LoweredAggregateBuilder;

use super::expression::{nullable, physical};
use crate::Result;
use crate::operator::{AggregateCall, Aggregation, Step};

/// The step that evaluates an aggregate's keys and arguments, and the aggregation of those.
///
/// Evaluating first means that a row on which an expression fails never touches the state.
pub fn lower(aggregate: &Aggregate, props: &ExecutionProps) -> Result<(Step, Arc<Aggregation>)> {
    let input = aggregate.input.schema();
    let (context, schema) = (PhysicalPlanningContext::default(), nullable(input.as_arrow()));
    let mut inputs = aggregate.group_expr.iter().map(|key| physical(key, input, props)).collect::<Result<Vec<_>>>()?;
    let mut calls = Vec::new();
    for expr in &aggregate.aggr_expr {
        let lowered = LoweredAggregateBuilder::new(expr, input, &schema, props, &context).build()?;
        let start = inputs.len();
        inputs.extend(lowered.aggregate.expressions());
        inputs.extend(lowered.aggregate.order_bys().iter().map(|by| by.expr.clone()));
        let arguments = start..inputs.len();
        let filter = lowered.filter.is_some().then_some(inputs.len());
        inputs.extend(lowered.filter);
        calls.push(AggregateCall { function: lowered.aggregate, arguments, filter });
    }
    let field = |(place, input): (usize, &datafusion::physical_expr::PhysicalExprRef)| {
        Ok(Field::new(place.to_string(), input.data_type(&schema)?, true))
    };
    let fields = inputs.iter().enumerate().map(field).collect::<Result<Fields>>()?;
    let aggregation = Aggregation::new(aggregate.group_expr.len(), calls, nullable(aggregate.schema.as_arrow()))?;
    Ok((Step::Project(inputs, Schema::new(fields).into()), Arc::new(aggregation)))
}
