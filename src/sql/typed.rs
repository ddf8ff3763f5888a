//! Gives expressions their meaning once the types of their operands are known.
//!
//! DataFusion shows a planner the schema only for binary operators. So the rewrite wraps calls,
//! casts and literals in operators of its own, and [`Typed`] unwraps them. Inside such a wrapper a
//! call is of a [`Placeholder`], which only carries the name and the arguments.

use std::sync::Arc;

use datafusion::arrow::datatypes::{DataType, Field};
use datafusion::common::tree_node::TreeNode;
use datafusion::common::{Column, DFSchema, ScalarValue, TableReference};
use datafusion::functions::core::expr_fn::get_field;
use datafusion::logical_expr::expr::{InList, Unnest};
use datafusion::logical_expr::function::AccumulatorArgs;
use datafusion::logical_expr::planner::{ExprPlanner, PlannerResult, RawBinaryExpr, RawFieldAccessExpr};
use datafusion::logical_expr::{
    Accumulator, AggregateUDFImpl, ColumnarValue, Expr, GetFieldAccess, LogicalPlan, LogicalPlanBuilder,
    ScalarFunctionArgs, ScalarUDFImpl, Signature, Volatility, lit,
};
use datafusion::sql::sqlparser::ast::{self, BinaryOperator};

use super::function::{Builder, Clauses, common_type, number};
use super::relation::settle_types;
use crate::types::sql_name;
use crate::{Error, Result};

/// Starts the name of a call that the function list is to resolve.
pub const LISTED: &str = "listed:";

/// Starts the alias of a `USING` key that `*` is to show first. Its place follows.
pub const LEADING: &str = "leading key ";

/// What a wrapper holds.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Mark {
    Expression,
    /// A number, as text.
    Number,
    DoubleQuoted,
    /// A name, and what it means if no column has it.
    ElseAlias,
    /// A `USING` key that the leftmost table always has, and any place for it in `*`.
    LeftKey,
    /// One that a row may have from either side.
    EitherKey,
}

const MARKS: [(Mark, &str); 6] = [
    (Mark::Expression, "expression"),
    (Mark::Number, "number"),
    (Mark::DoubleQuoted, "quoted"),
    (Mark::ElseAlias, "alias"),
    (Mark::LeftKey, "left"),
    (Mark::EitherKey, "either"),
];

/// Wraps `expr` so that [`Typed`] gets to see it.
pub fn mark(expr: ast::Expr, mark: Mark) -> ast::Expr {
    mark_with(expr, mark, ast::Expr::value(ast::Value::Null))
}

pub fn mark_with(expr: ast::Expr, mark: Mark, other: ast::Expr) -> ast::Expr {
    ast::Expr::BinaryOp {
        left: Box::new(expr),
        op: BinaryOperator::Custom(MARKS[mark as usize].1.into()),
        right: Box::new(other),
    }
}

/// Unwraps a number, where the grammar needs to see it bare: as a position, or a frame's bound.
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
            Some((Mark::ElseAlias, _)) => match raw.left.try_as_col() {
                Some(column) if !schema.has_column_with_unqualified_name(&column.name) => raw.right,
                _ => raw.left,
            },
            Some((mark @ (Mark::LeftKey | Mark::EitherKey), _)) => {
                let name = raw.left.qualified_name().1;
                let mut sides: Vec<_> =
                    schema.columns_with_unqualified_name(&name).into_iter().map(Expr::Column).collect();
                sides.truncate(if *mark == Mark::LeftKey { 1 } else { usize::MAX });
                let key =
                    if sides.len() > 1 { builder.call("coalesce", sides)? } else { sides.pop().unwrap_or(raw.left) };
                match raw.right.as_literal().and_then(ScalarValue::try_as_str).flatten() {
                    Some(place) => key.alias(format!("{LEADING}{place}")),
                    None => key,
                }
            }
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

    fn plan_compound_identifier(
        &self,
        field: &Field,
        qualifier: Option<&TableReference>,
        path: &[String],
    ) -> datafusion::common::Result<PlannerResult<Vec<Expr>>> {
        let schema =
            DFSchema::new_with_metadata(vec![(qualifier.cloned(), Arc::new(field.clone()))], Default::default())?;
        let column = Expr::Column(Column::new(qualifier.cloned(), field.name()));
        let builder = Builder::new(&schema, &self.0);
        Ok(PlannerResult::Planned(path.iter().try_fold(column, |value, name| subscript(value, lit(name), builder))?))
    }
}

fn subscript(value: Expr, key: Expr, builder: Builder) -> Result<Expr> {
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
        Expr::ScalarFunction(call) => match listed(call.name()).as_str() {
            "explode" => Ok(Expr::Unnest(Unnest::new(call.args.into_iter().next().unwrap_or_default()))),
            name => builder.call(name, call.args),
        },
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
        Expr::Case(case) => {
            let condition = |when: Expr| match &case.expr {
                Some(value) => builder.binary(&BinaryOperator::Eq, *value.clone(), when),
                None => Ok(when),
            };
            let branches = case.when_then_expr.into_iter().map(|(when, then)| Ok((condition(*when)?, *then)));
            builder.case(branches.collect::<Result<_>>()?, case.else_expr.map_or(lit(ScalarValue::Null), |it| *it))
        }
        Expr::InList(InList { expr, mut list, negated }) => {
            list.push(*expr);
            let mut list =
                builder.unify(list)?.into_iter().map(|it| builder.comparable(it)).collect::<Result<Vec<_>>>()?;
            let found = list.pop().unwrap_or_default().in_list(list, negated);
            // Hidden from DataFusion's simplifier, which forgets NULLs when it merges two lists.
            builder.expand("kernel.listed(a)", &[found], &[])
        }
        Expr::ScalarSubquery(mut query) => {
            query.subquery = settle_types(Arc::unwrap_or_clone(query.subquery), builder.zone)?.into();
            Ok(Expr::ScalarSubquery(query))
        }
        Expr::InSubquery(mut test) => {
            let inner = Arc::new(settle_types(test.subquery.subquery.as_ref().clone(), builder.zone)?);
            test.subquery.subquery = inner.clone();
            if let [column] = &inner.schema().columns()[..] {
                let common = common_type(
                    &[builder.type_of(&test.expr)?, inner.schema().field(0).data_type().clone()],
                    builder.zone,
                )?;
                *test.expr = builder.cast(*test.expr, &common)?;
                if let item @ (Expr::Cast(_) | Expr::ScalarFunction(_)) =
                    Builder::new(inner.schema(), builder.zone).cast(column.clone().into(), &common)?
                {
                    test.subquery.subquery =
                        LogicalPlanBuilder::from(inner.clone()).project([item.alias("item")])?.build()?.into();
                }
            }
            Ok(Expr::InSubquery(test))
        }
        // An aggregate with no keys has a row even for no input, which DataFusion's join for EXISTS would miss.
        Expr::Exists(test) => Ok(match test.subquery.subquery.as_ref() {
            LogicalPlan::Projection(top) if matches!(top.input.as_ref(), LogicalPlan::Aggregate(it) if it.group_expr.is_empty()) => {
                lit(!test.negated)
            }
            _ => Expr::Exists(test),
        }),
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
