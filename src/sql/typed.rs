//! Gives expressions their meaning once the types of their operands are known.
//!
//! DataFusion shows a planner the schema only for binary operators. So the binder wraps calls,
//! casts and literals in operators of its own, and [`Typed`] unwraps them. Inside such a wrapper a
//! call is of a [`Placeholder`], which only carries the name and the arguments.

use std::sync::Arc;

use datafusion::arrow::datatypes::DataType;
use datafusion::common::tree_node::TreeNode;
use datafusion::common::{DFSchema, ScalarValue};
use datafusion::functions::core::expr_fn::get_field;
use datafusion::logical_expr::expr::InList;
use datafusion::logical_expr::function::AccumulatorArgs;
use datafusion::logical_expr::planner::{ExprPlanner, PlannerResult, RawBinaryExpr, RawFieldAccessExpr};
use datafusion::logical_expr::{
    Accumulator, AggregateUDFImpl, ColumnarValue, Expr, GetFieldAccess, ScalarFunctionArgs, ScalarUDFImpl, Signature,
    Volatility, lit,
};
use datafusion::sql::sqlparser::ast::{self, BinaryOperator};

use super::function::{Builder, Clauses, number};
use crate::types::sql_name;
use crate::{Error, Result};

/// Starts the name of a call that the function list is to resolve.
pub const LISTED: &str = "listed:";

/// What a wrapper holds.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Mark {
    Expression,
    /// A number, as text.
    Number,
    DoubleQuoted,
}

const MARKS: [(Mark, &str); 3] =
    [(Mark::Expression, "expression"), (Mark::Number, "number"), (Mark::DoubleQuoted, "quoted")];

/// Wraps `expr` so that [`Typed`] gets to see it.
pub fn mark(expr: ast::Expr, mark: Mark) -> ast::Expr {
    ast::Expr::BinaryOp {
        left: Box::new(expr),
        op: BinaryOperator::Custom(MARKS[mark as usize].1.into()),
        right: Box::new(ast::Expr::value(ast::Value::Null)),
    }
}

/// Unwraps a number, where the grammar needs to see it bare: as a frame's bound.
pub fn unmark_number(expr: &mut ast::Expr) {
    if let ast::Expr::BinaryOp { left, op: BinaryOperator::Custom(name), .. } = expr
        && name == MARKS[Mark::Number as usize].1
        && let ast::Expr::Value(value) = left.as_ref()
    {
        *expr = ast::Expr::value(ast::Value::Number(value.value.clone().into_string().unwrap_or_default(), false));
    }
}

/// Plans in this time zone.
#[derive(Debug)]
pub struct Typed(pub Arc<str>);

impl ExprPlanner for Typed {
    fn plan_binary_op(
        &self,
        raw: RawBinaryExpr,
        schema: &DFSchema,
    ) -> datafusion::common::Result<PlannerResult<RawBinaryExpr>> {
        let builder = Builder::new(schema, &self.0);
        let mark = MARKS.iter().find(|(_, name)| matches!(&raw.op, BinaryOperator::Custom(own) if own == name));
        let text = raw.left.as_literal().and_then(ScalarValue::try_as_str).flatten().unwrap_or_default();
        Ok(PlannerResult::Planned(match mark {
            None => builder.binary(&raw.op, raw.left, raw.right)?,
            Some((Mark::Number, _)) => number(text)?,
            Some((Mark::DoubleQuoted, _)) if schema.has_column_with_unqualified_name(&text.to_lowercase()) => {
                let error = Error::new(format!("\"{text}\" is a string, but there is also a column of that name"));
                return Err(error
                    .with_help(format!("write `{text}` for the column, or '{text}' for the string"))
                    .at_word(text)
                    .into());
            }
            Some((Mark::DoubleQuoted, _)) => raw.left,
            Some((Mark::Expression, _)) => resolve(raw.left, builder)?,
        }))
    }

    fn plan_field_access(
        &self,
        raw: RawFieldAccessExpr,
        schema: &DFSchema,
    ) -> datafusion::common::Result<PlannerResult<RawFieldAccessExpr>> {
        let key = match raw.field_access {
            GetFieldAccess::NamedStructField { name } => lit(name),
            GetFieldAccess::ListIndex { key } => *key,
            GetFieldAccess::ListRange { .. } => {
                return Err(Error::new("a subscript takes no range").with_help("use slice()").into());
            }
        };
        Ok(PlannerResult::Planned(subscript(raw.expr, key, Builder::new(schema, &self.0))?))
    }
}

/// A field of a struct, or an item of an array or a map.
pub fn subscript(value: Expr, key: Expr, builder: Builder) -> Result<Expr> {
    match (builder.type_of(&value)?, key.as_literal().and_then(ScalarValue::try_as_str).flatten()) {
        (DataType::Struct(fields), Some(name)) => {
            match fields.iter().find(|field| field.name().to_lowercase() == name.to_lowercase()) {
                Some(field) => Ok(get_field(value, field.name().as_str())),
                None => Err(Error::unknown("field", name, fields.iter().map(|field| field.name()))),
            }
        }
        (DataType::Map(..), _) => builder.call("element_at", vec![value, key]),
        (DataType::List(_), Some(_)) => builder.expand("rule.field_of_each(a, b)", &[value, key.clone()], &[]),
        (DataType::List(_), None) => builder.expand("element_at(a, if(b < 0, size(a) + 1, b + 1))", &[value, key], &[]),
        (other, _) => Err(Error::new(format!("{} has no part {key}", sql_name(&other)))),
    }
}

fn resolve(expr: Expr, builder: Builder) -> Result<Expr> {
    let listed = |name: &str| name.trim_start_matches(LISTED).to_owned();
    match expr {
        Expr::ScalarFunction(call) => builder.call(&listed(call.name()), call.args),
        Expr::AggregateFunction(call) => {
            let it = call.params;
            if it
                .args
                .iter()
                .any(|it| it.exists(|part| Ok(matches!(part, Expr::AggregateFunction(_)))).unwrap_or(false))
            {
                let error =
                    Error::new("an aggregate cannot hold another").with_help("put the inner one into a subquery");
                return Err(error.at_word(&listed(call.func.name())));
            }
            let clauses = Clauses {
                distinct: it.distinct,
                filter: it.filter.map(|it| *it),
                order_by: it.order_by,
                null_treatment: it.null_treatment,
                over: None,
            };
            builder.with_clauses(&clauses).call(&listed(call.func.name()), it.args)
        }
        Expr::WindowFunction(call) => {
            let it = call.params;
            let over = Some((it.partition_by, it.order_by, it.window_frame));
            let clauses = Clauses {
                distinct: it.distinct,
                filter: it.filter.map(|it| *it),
                order_by: vec![],
                null_treatment: it.null_treatment,
                over,
            };
            builder.with_clauses(&clauses).call(&listed(call.fun.name()), it.args)
        }
        Expr::Cast(cast) => builder.written_cast(*cast.expr, cast.field.data_type()),
        Expr::TryCast(cast) => builder.lenient().written_cast(*cast.expr, cast.field.data_type()),
        Expr::Between(it) => {
            let is_between = builder.expand("a >= b AND a <= c", &[*it.expr, *it.low, *it.high], &[])?;
            Ok(if it.negated { !is_between } else { is_between })
        }
        Expr::Case(case) => {
            let otherwise = case.else_expr.map_or(lit(ScalarValue::Null), |it| *it);
            let Some(value) = case.expr else {
                let branches = case.when_then_expr.into_iter().map(|(when, then)| (*when, *then));
                return builder.case(branches.collect(), otherwise);
            };
            let mut operands = vec![*value, otherwise];
            operands.extend(case.when_then_expr.into_iter().flat_map(|(when, then)| [*when, *then]));
            builder.sharing(&operands, |operands| {
                let branch = |[when, then]: &[Expr; 2]| {
                    Ok((builder.binary(&BinaryOperator::Eq, operands[0].clone(), when.clone())?, then.clone()))
                };
                let branches = operands[2..].as_chunks().0.iter().map(branch).collect::<Result<_>>()?;
                builder.case(branches, operands[1].clone())
            })
        }
        Expr::InList(InList { expr, mut list, negated }) => {
            list.push(*expr);
            let mut list =
                builder.unify(list)?.into_iter().map(|it| builder.comparable(it)).collect::<Result<Vec<_>>>()?;
            let found = list.pop().unwrap_or_default().in_list(list, negated);
            // Hidden from DataFusion's simplifier, which forgets NULLs when it merges two lists.
            builder.expand("kernel.listed(a)", &[found], &[])
        }
        Expr::Like(mut like) => {
            *like.expr = builder.cast(*like.expr, &DataType::Utf8View)?;
            if !builder.type_of(&like.pattern)?.is_string() {
                *like.pattern = builder.cast(*like.pattern, &DataType::Utf8View)?;
            }
            Ok(Expr::Like(like))
        }
        other => Ok(other),
    }
}

/// A function of the list, until [`Typed`] replaces its call.
#[derive(Debug, PartialEq, Eq, Hash)]
pub struct Placeholder(String, Signature);

impl Placeholder {
    pub fn new(name: &str) -> Self {
        Self(name.to_owned(), Signature::user_defined(Volatility::Immutable))
    }

    fn unresolved<T>(&self) -> datafusion::common::Result<T> {
        Err(Error::new(format!("`{}` cannot be called here", self.0.trim_start_matches(LISTED))).into())
    }
}

impl ScalarUDFImpl for Placeholder {
    fn name(&self) -> &str {
        &self.0
    }

    fn signature(&self) -> &Signature {
        &self.1
    }

    fn return_type(&self, _: &[DataType]) -> datafusion::common::Result<DataType> {
        self.unresolved()
    }

    fn invoke_with_args(&self, _: ScalarFunctionArgs) -> datafusion::common::Result<ColumnarValue> {
        self.unresolved()
    }
}

impl AggregateUDFImpl for Placeholder {
    fn name(&self) -> &str {
        &self.0
    }

    fn signature(&self) -> &Signature {
        &self.1
    }

    fn return_type(&self, _: &[DataType]) -> datafusion::common::Result<DataType> {
        self.unresolved()
    }

    fn accumulator(&self, _: AccumulatorArgs) -> datafusion::common::Result<Box<dyn Accumulator>> {
        self.unresolved()
    }

    fn supports_null_handling_clause(&self) -> bool {
        true
    }
}
