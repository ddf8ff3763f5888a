//! Binds one expression.
//!
//! A walk over its syntax binds each name and subquery, and leaves a numbered stand-in for it. DataFusion's planner
//! builds the rest. It hands every stand-in to [`BoundParts`], and every call and operator to [`Typed`].

use std::ops::ControlFlow;
use std::sync::Arc;

use datafusion::arrow::datatypes::DataType;
use datafusion::common::DFSchema;
use datafusion::common::tree_node::TreeNode;
use datafusion::logical_expr::expr::{Exists, InSubquery};
use datafusion::logical_expr::planner::{ExprPlanner, PlannerResult, RawBinaryExpr};
use datafusion::logical_expr::{Expr, FetchType, LogicalPlan};
use datafusion::sql::planner::{PlannerContext, SqlToRel};
use datafusion::sql::sqlparser::ast::{
    self, AccessExpr, BinaryOperator, FunctionArguments, Ident, NamedWindowExpr, Value, VisitMut, VisitorMut,
    WindowSpec, WindowType,
};

use super::correlated::is_correlated;
use super::names::{Names, Precedence};
use super::provider::Provider;
use super::scope::{columns_of, lower, project};
use super::subquery::subquery_of;
use super::{Binder, size};
use crate::sql::desugar;
use crate::sql::function::{Builder, Family, common_type, family};
use crate::sql::typed::Typed;
use crate::types::sql_name;
use crate::{Error, Result};

/// Starts the operator of a stand-in. The number of its [`BoundPart`] follows.
const STAND_IN: &str = "bound ";

impl Binder<'_> {
    pub(super) fn expression(self, mut expr: ast::Expr, names: Names) -> Result<Expr> {
        let mut walk = Walk { binder: self, names, parts: Vec::new(), frames: Vec::new(), visited: 0 };
        if let ControlFlow::Break(error) = expr.visit(&mut walk) {
            return Err(error);
        }
        let parts = BoundParts { parts: walk.parts, zone: self.zone().clone() };
        let provider = Provider {
            planner: self.planner,
            expressions: vec![Arc::new(parts), Arc::new(Typed(self.zone().clone()))],
        };
        Ok(SqlToRel::new(&provider).sql_to_expr(expr, names.schema, &mut PlannerContext::new())?)
    }

    /// Binds an expression in a `clause` where it is computed from one row alone.
    pub(super) fn row_expression(self, expr: ast::Expr, names: Names, clause: &str) -> Result<Expr> {
        let expr = self.expression(expr, names)?;
        refuse_aggregates(&expr, clause)?;
        refuse_windows(&expr, clause)?;
        Ok(expr)
    }

    /// Checks that `expr` is true, false or NULL.
    pub(super) fn condition(self, expr: Expr, schema: &DFSchema) -> Result<Expr> {
        match self.builder(schema).type_of(&expr)? {
            DataType::Boolean | DataType::Null => self.builder(schema).cast(expr, &DataType::Boolean),
            other => Err(Error::new(format!("a condition is needed where there is {}", sql_name(&other)))),
        }
    }
}

pub fn has_aggregate(expr: &Expr) -> bool {
    expr.exists(|part| Ok(matches!(part, Expr::AggregateFunction(_)))).unwrap_or(true)
}

pub fn refuse_aggregates(expr: &Expr, clause: &str) -> Result<()> {
    if has_aggregate(expr) {
        let help = "put it into the select list or HAVING, or into a subquery";
        return Err(Error::new(format!("an aggregate cannot stand in {clause}")).with_help(help));
    }
    Ok(())
}

pub fn refuse_windows(expr: &Expr, clause: &str) -> Result<()> {
    if expr.exists(|part| Ok(matches!(part, Expr::WindowFunction(_))))? {
        let help = "put it into the select list or QUALIFY, or into a subquery";
        return Err(Error::new(format!("a window function cannot stand in {clause}")).with_help(help).at_word("over"));
    }
    Ok(())
}

/// The bound name or subquery behind a stand-in.
#[derive(Debug)]
enum BoundPart {
    Whole(Expr),
    /// `IN (query)`, whose value is the stand-in's left operand.
    In {
        rows: LogicalPlan,
        negated: bool,
    },
}

/// How an expression changes the meaning of the names inside it.
#[derive(Default)]
struct Frame {
    /// Whether it is an aggregate or a key of `GROUP BY`, and so reads the input's columns.
    reads_input: bool,
    lambda_parameters: Vec<String>,
}

struct Walk<'a> {
    binder: Binder<'a>,
    names: Names<'a>,
    parts: Vec<BoundPart>,
    /// One for each expression that the walk is inside.
    frames: Vec<Frame>,
    visited: usize,
}

impl Walk<'_> {
    /// The names that are visible at this point of the walk.
    fn names(&self) -> Names<'_> {
        if self.frames.iter().any(|frame| frame.reads_input) {
            return Names { precedence: Precedence::Input, ..self.names };
        }
        self.names
    }

    fn is_parameter(&self, name: &Ident) -> bool {
        let name = lower(name);
        self.frames.iter().any(|frame| frame.lambda_parameters.contains(&name))
    }

    fn has_name(&self, name: &str) -> bool {
        !matches!(self.binder.local_name(&[name.to_lowercase()], self.names()), Ok(None))
    }

    fn stand_in(&mut self, part: BoundPart, operand: Option<ast::Expr>) -> ast::Expr {
        let null = || ast::Expr::value(Value::Null);
        let operator = BinaryOperator::Custom(format!("{STAND_IN}{}", self.parts.len()));
        self.parts.push(part);
        desugar::binary(operand.unwrap_or_else(null), operator, null())
    }

    fn column(&mut self, parts: &[Ident]) -> Result<ast::Expr> {
        let column = self.binder.name(parts, self.names())?;
        Ok(self.stand_in(BoundPart::Whole(column), None))
    }

    fn subquery(&self, query: ast::Query) -> Result<LogicalPlan> {
        if self.frames.iter().any(|frame| !frame.lambda_parameters.is_empty()) {
            return Err(Error::new("a subquery cannot stand in a lambda").with_help("compute it as a column first"));
        }
        Ok(self.binder.subquery(query, self.names.input)?.plan)
    }

    /// A subquery whose rows are values.
    fn values(&self, query: ast::Query) -> Result<LogicalPlan> {
        let plan = self.subquery(query)?;
        match plan.schema().fields().len() {
            1 => Ok(plan),
            count => Err(Error::new(format!("this subquery must give one column, and it gives {count}"))
                .with_help("to compare several columns, write EXISTS")),
        }
    }

    fn is_in(&mut self, value: ast::Expr, query: ast::Query, negated: bool) -> Result<ast::Expr> {
        let rows = self.values(query)?;
        Ok(self.stand_in(BoundPart::In { rows, negated }, Some(value)))
    }

    /// What `expr` becomes before its operands are visited.
    fn enter(&mut self, expr: ast::Expr) -> Result<ast::Expr> {
        Ok(match expr {
            ast::Expr::Identifier(ref name) if self.is_parameter(name) => expr,
            ast::Expr::Identifier(name) if lower(&name) == "grouping__id" && !self.has_name(&name.value) => {
                all_grouping()
            }
            ast::Expr::Identifier(name) => self.column(&[name])?,
            ast::Expr::CompoundIdentifier(parts) => self.column(&parts)?,
            ast::Expr::CompoundFieldAccess { root, mut access_chain } => {
                let mut root = *root;
                if let ast::Expr::Identifier(first) = &root {
                    let mut parts = vec![first.clone()];
                    while let Some(AccessExpr::Dot(ast::Expr::Identifier(next))) = access_chain.first() {
                        parts.push(next.clone());
                        access_chain.remove(0);
                    }
                    if parts.len() > 1 {
                        root = ast::Expr::CompoundIdentifier(parts);
                    }
                }
                desugar::plain(ast::Expr::CompoundFieldAccess { root: Box::new(root), access_chain })?
            }
            ast::Expr::Subquery(query) => {
                let value = Expr::ScalarSubquery(subquery_of(self.values(*query)?)?);
                self.stand_in(BoundPart::Whole(value), None)
            }
            ast::Expr::Exists { subquery, negated } => {
                let test =
                    Expr::Exists(Exists::new(subquery_of(without_order_or_limit(self.subquery(*subquery)?))?, negated));
                self.stand_in(BoundPart::Whole(test), None)
            }
            ast::Expr::InSubquery { expr, subquery, negated } => self.is_in(*expr, *subquery, negated)?,
            ast::Expr::Function(function) => self.call(function)?,
            other => desugar::plain(other)?,
        })
    }

    fn call(&mut self, mut function: ast::Function) -> Result<ast::Expr> {
        let name = function.name.to_string();
        match &function.args {
            // Without parentheses, `current_date` is the function only if nothing else has that name.
            FunctionArguments::None if self.has_name(&name) => return self.column(&[Ident::new(name)]),
            FunctionArguments::List(list) if list.args.is_empty() && name.eq_ignore_ascii_case("grouping_id") => {
                return Ok(all_grouping());
            }
            _ => {}
        }
        if let Some(window) = function.over.take() {
            function.over = Some(WindowType::WindowSpec(self.window(window)?));
        }
        desugar::plain(ast::Expr::Function(function))
    }

    /// `window`, with what it takes from the windows that the `WINDOW` clause names.
    fn window(&self, window: WindowType) -> Result<WindowSpec> {
        let mut whole = match window {
            WindowType::WindowSpec(own) => own,
            WindowType::NamedWindow(name) => same_as(name),
        };
        let mut followed = Vec::new();
        while let Some(name) = whole.window_name.take().as_ref().map(lower) {
            let mut definitions = self.names.windows.iter().filter(|definition| lower(&definition.0) == name);
            let Some(definition) = definitions.next() else {
                return Err(Error::unknown("window", &name, self.names.windows.iter().map(|it| lower(&it.0))));
            };
            if definitions.next().is_some() || followed.contains(&name) {
                return Err(Error::new(format!("the window `{name}` is defined twice, or by itself")).at_word(&name));
            }
            let mut base = match &definition.1 {
                NamedWindowExpr::WindowSpec(base) => base.clone(),
                NamedWindowExpr::NamedWindow(other) => same_as(other.clone()),
            };
            let sorts_twice = !whole.order_by.is_empty() && !base.order_by.is_empty();
            let frames_twice = whole.window_frame.is_some() && base.window_frame.is_some();
            if !whole.partition_by.is_empty() || sorts_twice || frames_twice {
                let cause = format!("a window can add only an ORDER BY or a frame that `{name}` lacks");
                return Err(Error::new(cause).with_help("write the window out in full").at_word(&name));
            }
            base.order_by.append(&mut whole.order_by);
            base.window_frame = base.window_frame.or(whole.window_frame);
            whole = base;
            followed.push(name);
        }
        Ok(whole)
    }

    /// Whether `expr` stands in `HAVING`, and repeats a computed key of `GROUP BY`.
    fn repeats_a_key(&self, expr: &ast::Expr) -> bool {
        let names = self.names();
        if names.precedence != Precedence::GroupedInput || names.keys.iter().all(|key| key.try_as_col().is_some()) {
            return false;
        }
        let is_plain = ast::visit_expressions(expr, |part| match part {
            ast::Expr::Subquery(_) | ast::Expr::Exists { .. } | ast::Expr::InSubquery { .. } => ControlFlow::Break(()),
            _ => ControlFlow::Continue(()),
        });
        let names = Names { precedence: Precedence::Input, ..names };
        is_plain.is_continue() && self.binder.expression(expr.clone(), names).is_ok_and(|it| names.keys.contains(&it))
    }

    fn frame(&self, expr: &ast::Expr) -> Frame {
        match expr {
            ast::Expr::Lambda(lambda) => {
                let lambda_parameters = lambda.params.iter().map(|parameter| lower(&parameter.name)).collect();
                Frame { lambda_parameters, ..Frame::default() }
            }
            ast::Expr::Function(function)
                if function.over.is_none()
                    && family(&function.name.to_string().to_lowercase()) == Some(Family::Aggregate) =>
            {
                Frame { reads_input: true, ..Frame::default() }
            }
            ast::Expr::Value(_) => Frame::default(),
            _ => Frame { reads_input: self.repeats_a_key(expr), ..Frame::default() },
        }
    }
}

/// `rows` without the last steps that make no difference to whether there are any.
fn without_order_or_limit(rows: LogicalPlan) -> LogicalPlan {
    match rows {
        LogicalPlan::Sort(sort) => Arc::unwrap_or_clone(sort.input),
        LogicalPlan::Limit(limit)
            if limit.skip.is_none() && matches!(limit.get_fetch_type(), Ok(FetchType::Literal(Some(1..)))) =>
        {
            if is_correlated(&limit.input).unwrap_or(false) {
                return without_order_or_limit(Arc::unwrap_or_clone(limit.input));
            }
            LogicalPlan::Limit(limit)
        }
        other => other,
    }
}

fn same_as(name: Ident) -> WindowSpec {
    WindowSpec { window_name: Some(name), partition_by: Vec::new(), order_by: Vec::new(), window_frame: None }
}

/// `grouping_id` of all the keys. They are not known yet, so a NULL stands in for them.
fn all_grouping() -> ast::Expr {
    desugar::call("grouping_id", [ast::Expr::value(Value::Null)])
}

fn replace(expr: &mut ast::Expr, change: impl FnOnce(ast::Expr) -> Result<ast::Expr>) -> ControlFlow<Error> {
    match change(std::mem::replace(expr, ast::Expr::value(Value::Null))) {
        Ok(changed) => {
            *expr = changed;
            ControlFlow::Continue(())
        }
        Err(error) => ControlFlow::Break(error),
    }
}

impl VisitorMut for Walk<'_> {
    type Break = Error;

    fn pre_visit_expr(&mut self, expr: &mut ast::Expr) -> ControlFlow<Error> {
        self.visited += usize::from(!matches!(expr, ast::Expr::Value(_)));
        if self.visited > size::MAX_EXPRESSION_SIZE {
            return ControlFlow::Break(size::expression_too_large());
        }
        let frame = self.frame(expr);
        self.frames.push(frame);
        replace(expr, |expr| self.enter(expr))
    }

    fn post_visit_expr(&mut self, expr: &mut ast::Expr) -> ControlFlow<Error> {
        self.frames.pop();
        replace(expr, desugar::marked)
    }
}

/// Gives DataFusion's planner the expression for each stand-in.
#[derive(Debug)]
struct BoundParts {
    parts: Vec<BoundPart>,
    zone: Arc<str>,
}

impl BoundParts {
    /// `value IN (rows)`, with both cast to the type that they have in common.
    fn is_in(&self, value: Expr, mut rows: LogicalPlan, negated: bool, schema: &DFSchema) -> Result<Expr> {
        let builder = Builder::new(schema, &self.zone);
        let item_type = rows.schema().field(0).data_type().clone();
        let common = common_type(&[builder.type_of(&value)?, item_type.clone()], &self.zone)?;
        if item_type != common {
            let item = Builder::new(rows.schema(), &self.zone).cast(columns_of(&rows).remove(0), &common)?;
            rows = match rows {
                // The item is cast where it is computed, which keeps a simple subquery simple.
                LogicalPlan::Projection(mut top) => {
                    let item =
                        Builder::new(top.input.schema(), &self.zone).cast(top.expr.remove(0).unalias(), &common)?;
                    project(Arc::unwrap_or_clone(top.input), [item.alias("item")])?
                }
                other => project(other, [item.alias("item")])?,
            };
        }
        Ok(Expr::InSubquery(InSubquery::new(Box::new(builder.cast(value, &common)?), subquery_of(rows)?, negated)))
    }
}

impl ExprPlanner for BoundParts {
    fn plan_binary_op(
        &self,
        raw: RawBinaryExpr,
        schema: &DFSchema,
    ) -> datafusion::common::Result<PlannerResult<RawBinaryExpr>> {
        let BinaryOperator::Custom(operator) = &raw.op else { return Ok(PlannerResult::Original(raw)) };
        let part = operator.strip_prefix(STAND_IN).and_then(|number| self.parts.get(number.parse::<usize>().ok()?));
        Ok(match part {
            Some(BoundPart::Whole(expr)) => PlannerResult::Planned(expr.clone()),
            Some(BoundPart::In { rows, negated }) => {
                PlannerResult::Planned(self.is_in(raw.left, rows.clone(), *negated, schema)?)
            }
            None => {
                // A call is about to be expanded, which may repeat its arguments.
                size::check_expression(&raw.left)?;
                PlannerResult::Original(raw)
            }
        })
    }
}
