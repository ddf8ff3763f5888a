//! Logical expressions to steps.

use datafusion::arrow::datatypes::{Field, Fields, Schema, SchemaRef};
use datafusion::common::DFSchema;
use datafusion::execution::context::ExecutionProps;
use datafusion::logical_expr::Expr;
use datafusion::logical_expr::physical_planning_context::PhysicalPlanningContext;
use datafusion::physical_expr::{PhysicalExprRef, create_physical_expr};

use crate::Result;
use crate::operators::Step;

/// Compiles an expression that has been coerced and simplified.
pub fn physical(expr: &Expr, input: &DFSchema, props: &ExecutionProps) -> Result<PhysicalExprRef> {
    Ok(create_physical_expr(expr, input, props, &PhysicalPlanningContext::default())?)
}

/// `schema` with every column nullable. Batches then pass whatever an operator made of NULLs.
pub fn nullable(schema: &Schema) -> SchemaRef {
    let relax = |field: &std::sync::Arc<Field>| Field::new(field.name(), field.data_type().clone(), true);
    Schema::new(schema.fields().iter().map(relax).collect::<Fields>()).into()
}

pub fn project(exprs: &[Expr], input: &DFSchema, output: &Schema, props: &ExecutionProps) -> Result<Step> {
    let exprs = exprs.iter().map(|expr| physical(expr, input, props)).collect::<Result<_>>()?;
    Ok(Step::Project(exprs, nullable(output)))
}
