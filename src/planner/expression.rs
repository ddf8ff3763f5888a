//! Logical expressions to physical ones.

use datafusion::arrow::datatypes::{Field, FieldRef, Fields, Schema, SchemaRef};
use datafusion::common::DFSchema;
use datafusion::execution::context::ExecutionProps;
use datafusion::logical_expr::Expr;
use datafusion::logical_expr::physical_planning_context::PhysicalPlanningContext;
use datafusion::physical_expr::{PhysicalExprRef, create_physical_expr};

use super::plan::Transform;
use crate::Result;
use crate::sql::as_written;

/// Compiles an expression that has been coerced and simplified.
pub fn physical(expr: &Expr, input: &DFSchema, props: &ExecutionProps) -> Result<PhysicalExprRef> {
    Ok(create_physical_expr(expr, input, props, &PhysicalPlanningContext::default())?)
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
