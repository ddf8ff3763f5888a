//! Logical expressions to physical ones.

use datafusion::arrow::datatypes::{
    DataType, Field, FieldRef, Fields, IntervalMonthDayNano, Schema, SchemaRef, TimeUnit,
};
use datafusion::common::tree_node::{Transformed, TreeNode};
use datafusion::common::{DFSchema, ScalarValue};
use datafusion::execution::context::ExecutionProps;
use datafusion::logical_expr::physical_planning_context::PhysicalPlanningContext;
use datafusion::logical_expr::{BinaryExpr, Expr, ExprSchemable, Operator};
use datafusion::physical_expr::{PhysicalExprRef, create_physical_expr};

use super::plan::Transform;
use crate::Result;
use crate::sql::as_written;

/// Compiles an expression that has been coerced and simplified.
pub fn physical(expr: &Expr, input: &DFSchema, props: &ExecutionProps) -> Result<PhysicalExprRef> {
    let expr = expr.clone().transform_up(|expr| Ok(with_duration(expr, input)))?.data;
    Ok(create_physical_expr(&expr, input, props, &PhysicalPlanningContext::default())?)
}

/// Has a timestamp plus or minus an interval of no months or days take a duration, which needs no calendar.
fn with_duration(mut expr: Expr, input: &DFSchema) -> Transformed<Expr> {
    const NANOS_PER_MICRO: i64 = 1000;
    if let Expr::BinaryExpr(BinaryExpr { left, op: Operator::Plus | Operator::Minus, right }) = &mut expr
        && let Expr::Literal(value, _) = right.as_mut()
        && let ScalarValue::IntervalMonthDayNano(Some(IntervalMonthDayNano { months: 0, days: 0, nanoseconds })) =
            *value
        && nanoseconds % NANOS_PER_MICRO == 0
        && let Ok(DataType::Timestamp(TimeUnit::Microsecond, _)) = left.get_type(input)
    {
        *value = ScalarValue::DurationMicrosecond(Some(nanoseconds / NANOS_PER_MICRO));
        return Transformed::yes(expr);
    }
    Transformed::no(expr)
}

/// `schema` with every column nullable. Batches then pass whatever an operator made of NULLs.
pub fn nullable(schema: &Schema) -> SchemaRef {
    let relax = |field: &FieldRef| Field::new(field.name(), field.data_type().clone(), true);
    Schema::new(schema.fields().iter().map(relax).collect::<Fields>()).into()
}

pub fn projection(exprs: &[Expr], input: &DFSchema, output: &Schema, props: &ExecutionProps) -> Result<Transform> {
    let exprs = exprs.iter().map(|expr| physical(expr, input, props)).collect::<Result<_>>()?;
    Ok(Transform::Project(exprs, nullable(output)))
}

/// An expression for each column of `schema`.
pub fn all_columns(schema: &DFSchema) -> Vec<Expr> {
    schema.columns().into_iter().map(Expr::Column).collect()
}

/// The index of the column that `expr` is, if it is no more than a column of `schema`.
pub fn column_index(expr: &Expr, schema: &DFSchema) -> Option<usize> {
    schema.maybe_index_of_column(as_written(expr.clone().unalias()).try_as_col()?)
}

/// Like [`column_index`], but a normalised float does not count: it sorts and matches where its column does not.
pub fn bare_column_index(expr: &Expr, schema: &DFSchema) -> Option<usize> {
    schema.maybe_index_of_column(expr.clone().unalias().try_as_col()?)
}

/// The schema of the values of `exprs`, whose columns are named by their indexes.
pub fn schema_of(exprs: &[PhysicalExprRef], input: &DFSchema) -> Result<SchemaRef> {
    let mut fields = Vec::new();
    for (index, expr) in exprs.iter().enumerate() {
        fields.push(Field::new(index.to_string(), expr.data_type(input.as_arrow())?, true));
    }
    Ok(Schema::new(fields).into())
}
