//! Gives expressions their meaning once the types of their operands are known.
//!
//! DataFusion shows a planner the schema only for binary operators. So the rewrite wraps each
//! call in an operator of its own, and [`Typed`] unwraps it.

use datafusion::arrow::datatypes::DataType;
use datafusion::common::{DFSchema, Result};
use datafusion::logical_expr::planner::{ExprPlanner, PlannerResult, RawBinaryExpr};
use datafusion::logical_expr::{Expr, ExprSchemable, cast};
use datafusion::sql::sqlparser::ast::{self, BinaryOperator};

const MARK: &str = "typed";

/// Wraps `expr` so that [`Typed`] gets to see it.
pub fn mark(expr: &mut ast::Expr) {
    let null = || ast::Expr::value(ast::Value::Null);
    let left = Box::new(std::mem::replace(expr, null()));
    *expr = ast::Expr::BinaryOp { left, op: BinaryOperator::Custom(MARK.into()), right: Box::new(null()) };
}

#[derive(Debug)]
pub struct Typed;

impl ExprPlanner for Typed {
    fn plan_binary_op(&self, raw: RawBinaryExpr, schema: &DFSchema) -> Result<PlannerResult<RawBinaryExpr>> {
        if !matches!(&raw.op, BinaryOperator::Custom(name) if name == MARK) {
            return Ok(PlannerResult::Original(raw));
        }
        let mut expr = raw.left;
        if let Expr::AggregateFunction(call) = &mut expr
            && matches!(call.func.name(), "sum" | "avg")
            && let [value] = &mut call.params.args[..]
            && value.get_type(schema)?.is_string()
        {
            *value = cast(value.clone(), DataType::Float64);
        }
        Ok(PlannerResult::Planned(expr))
    }
}
