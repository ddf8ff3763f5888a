//! Subqueries in expressions and after `LATERAL`, which all become joins.
//!
//! DataFusion's optimiser makes the join for a *simple* subquery, which is tied to the outer row only in its `WHERE`.
//! It gives wrong rows for many others, so those are joined here, by way of [`Domain`].

use std::collections::HashMap;
use std::sync::Arc;

use datafusion::arrow::datatypes::DataType;
use datafusion::common::tree_node::{Transformed, TreeNode, TreeNodeRecursion};
use datafusion::common::{Column, DFSchema, JoinType};
use datafusion::functions_aggregate::expr_fn::{count, first_value};
use datafusion::logical_expr::expr::{Exists, InSubquery};
use datafusion::logical_expr::utils::{conjunction, split_conjunction_owned};
use datafusion::logical_expr::{
    Aggregate, BinaryExpr, Expr, Filter, LogicalPlan, LogicalPlanBuilder, Operator, Subquery, SubqueryAlias, ident, lit,
};
use datafusion::sql::sqlparser::ast::BinaryOperator;

use super::Binder;
use super::correlated::{Domain, outer_references};
use super::names::from_outside;
use super::scope::{columns_of, project};
use crate::sql::workarounds::{Use, allow_no_row, allow_no_row_in_condition, is_simple_subquery};
use crate::{Error, Result};

pub fn subquery_of(plan: LogicalPlan) -> Result<Subquery> {
    Ok(Subquery { outer_ref_columns: outer_references(&plan)?, subquery: Arc::new(plan), spans: Default::default() })
}

fn as_subquery(expr: &Expr) -> Option<&Subquery> {
    match expr {
        Expr::ScalarSubquery(subquery)
        | Expr::Exists(Exists { subquery, .. })
        | Expr::InSubquery(InSubquery { subquery, .. }) => Some(subquery),
        _ => None,
    }
}

pub fn is_subquery(expr: &Expr) -> bool {
    as_subquery(expr).is_some()
}

/// The columns of the query around it that `expr` uses, if it is a subquery.
pub fn used_columns(expr: &Expr) -> impl Iterator<Item = &Column> {
    as_subquery(expr).into_iter().flat_map(|subquery| &subquery.outer_ref_columns).filter_map(|outer| match outer {
        Expr::OuterReferenceColumn(_, column) => Some(column),
        _ => None,
    })
}

/// Whether `expr` is a subquery whose value depends on the row.
fn needs_join(expr: &Expr) -> bool {
    match expr {
        Expr::ScalarSubquery(subquery) => !subquery.outer_ref_columns.is_empty(),
        other => is_subquery(other),
    }
}

/// Whether `expr` reads no columns but those of `plan`, in its subqueries too.
fn reads_only(expr: &Expr, plan: &LogicalPlan) -> Result<bool> {
    let is_foreign = |part: &Expr| {
        Ok(part.try_as_col().into_iter().chain(used_columns(part)).any(|it| !plan.schema().has_column(it)))
    };
    Ok(!expr.exists(is_foreign)?)
}

/// The kind of step in which a subquery stands. DataFusion joins more kinds of subquery in some than in others.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Step {
    Filter,
    Projection,
    /// The condition of a join.
    On,
    Other,
}

impl Binder<'_> {
    pub(super) fn filter(self, input: LogicalPlan, condition: Expr) -> Result<LogicalPlan> {
        let mut joiner = Joiner::new(self, input, Step::Filter);
        let condition = joiner.expand_in_condition(condition, true)?;
        let condition = joiner.join_all(allow_no_row_in_condition(condition)?)?;
        Ok(LogicalPlan::Filter(Filter::try_new(condition, Arc::new(joiner.joined))?))
    }

    /// Joins the subqueries of `exprs` to `input`, and rewrites `exprs` to read the joined columns.
    pub(super) fn join_subqueries<'e>(
        self,
        input: LogicalPlan,
        exprs: impl IntoIterator<Item = &'e mut Expr>,
    ) -> Result<LogicalPlan> {
        Joiner::new(self, input, Step::Other).values(exprs)
    }

    pub(super) fn join_subqueries_of_projection<'e>(
        self,
        input: LogicalPlan,
        exprs: impl IntoIterator<Item = &'e mut Expr>,
    ) -> Result<LogicalPlan> {
        Joiner::new(self, input, Step::Projection).values(exprs)
    }

    /// A join whose condition may have subqueries.
    pub(super) fn join_on(
        self,
        mut left: LogicalPlan,
        mut right: LogicalPlan,
        kind: JoinType,
        on: Option<Expr>,
    ) -> Result<LogicalPlan> {
        let mut conditions = Vec::new();
        let mut after = Vec::new();
        for part in on.into_iter().flat_map(split_conjunction_owned) {
            if !part.exists(|it| Ok(needs_join(it)))? {
                conditions.push(allow_no_row_in_condition(part)?);
            } else if kind == JoinType::Inner {
                after.push(part);
            } else if kind == JoinType::Right && reads_only(&part, &left)? {
                left = self.filter(left, part)?;
            } else if !matches!(kind, JoinType::Right | JoinType::Full) && reads_only(&part, &right)? {
                right = self.filter(right, part)?;
            } else {
                let join_to_its_side = |mut it: Expr| {
                    if !needs_join(&it) {
                        return Ok(Transformed::no(it));
                    }
                    let side = if reads_only(&it, &left)? { &mut left } else { &mut right };
                    if !reads_only(&it, side)? {
                        let cause =
                            "a subquery in the ON of an outer, semi or anti join can use the columns of only one side";
                        return Err(Error::new(cause).at_word("on").into());
                    }
                    *side = Joiner::new(self, side.clone(), Step::On).values([&mut it])?;
                    Ok(Transformed::yes(it))
                };
                conditions.push(part.transform_up(join_to_its_side)?.data);
            }
        }
        if conditions.is_empty() && kind != JoinType::Inner {
            conditions.push(lit(true));
        }
        let joined = if conditions.is_empty() {
            LogicalPlanBuilder::from(left).cross_join(right)?.build()?
        } else {
            LogicalPlanBuilder::from(left).join_on(right, kind, conditions)?.build()?
        };
        match conjunction(after) {
            Some(condition) => self.filter(joined, condition),
            None => Ok(joined),
        }
    }

    /// A join whose `right` side uses the columns of `left`.
    pub(super) fn lateral_join(
        self,
        left: LogicalPlan,
        right: LogicalPlan,
        kind: JoinType,
        on: Option<Expr>,
    ) -> Result<LogicalPlan> {
        if matches!(kind, JoinType::Right | JoinType::Full) {
            return Err(Error::new("LATERAL cannot follow a right or full join").at_word("lateral"));
        }
        if let LogicalPlan::SubqueryAlias(SubqueryAlias { input, alias, .. }) = &right
            && !on.iter().any(|on| on.exists(|part| Ok(is_subquery(part))).unwrap_or(true))
            && match kind {
                JoinType::Inner if is_simple_subquery(input, left.schema(), Use::Value)? => true,
                JoinType::Inner | JoinType::Left => is_simple_subquery(input, left.schema(), Use::Rows)?,
                _ => false,
            }
        {
            let subquery = LogicalPlan::Subquery(subquery_of(input.as_ref().clone())?);
            let right = LogicalPlan::SubqueryAlias(SubqueryAlias::try_new(Arc::new(subquery), alias.clone())?);
            return self.join_on(left, right, kind, on);
        }
        let domain = Domain::of(self, &left, &right)?;
        let keyed = domain.evaluate(&right)?;
        let on = conjunction(domain.matches(&keyed)?.into_iter().chain(on));
        self.join_on(left, keyed.plan, kind, on)
    }
}

/// Joins the subqueries of one step to its input.
struct Joiner<'a> {
    binder: Binder<'a>,
    step: Step,
    input: LogicalPlan,
    /// The input, with what has been joined to it so far.
    joined: LogicalPlan,
    /// What stands for each subquery that has been joined.
    replacements: HashMap<Expr, Expr>,
}

impl<'a> Joiner<'a> {
    fn new(binder: Binder<'a>, input: LogicalPlan, step: Step) -> Self {
        Self { binder, step, joined: input.clone(), input, replacements: HashMap::new() }
    }

    fn schema(&self) -> &DFSchema {
        self.input.schema()
    }

    fn values<'e>(mut self, exprs: impl IntoIterator<Item = &'e mut Expr>) -> Result<LogicalPlan> {
        for expr in exprs {
            if expr.exists(|part| Ok(is_subquery(part)))? {
                let expanded = self.expand_in(std::mem::take(expr))?;
                *expr = self.join_all(allow_no_row(expanded)?)?;
            }
        }
        Ok(self.joined)
    }

    /// As [`Self::expand_in`], but for where NULL and false both drop the row. `is_required` says that only `AND`
    /// stands above `expr`.
    fn expand_in_condition(&self, expr: Expr, is_required: bool) -> Result<Expr> {
        match expr {
            Expr::BinaryExpr(BinaryExpr { left, op: op @ (Operator::And | Operator::Or), right }) => {
                let is_required = is_required && op == Operator::And;
                let left = self.expand_in_condition(*left, is_required)?;
                let right = self.expand_in_condition(*right, is_required)?;
                Ok(datafusion::logical_expr::binary_expr(left, op, right))
            }
            Expr::InSubquery(test) if !test.expr.exists(|part| Ok(is_subquery(part)))? => {
                if !test.negated {
                    Ok(Expr::InSubquery(test))
                } else if is_required {
                    self.required_not_in(test)
                } else {
                    self.three_valued_in(test)
                }
            }
            other => Ok(self.expand_in(other)?),
        }
    }

    /// Gives each `IN (query)` in `expr` its NULL result. A join says only whether the value was found.
    fn expand_in(&self, expr: Expr) -> datafusion::common::Result<Expr> {
        if !expr.exists(|part| Ok(matches!(part, Expr::InSubquery(_))))? {
            return Ok(expr);
        }
        match expr {
            Expr::Case(mut case) if case.expr.is_none() => {
                for (condition, result) in &mut case.when_then_expr {
                    **condition = self.expand_in_condition(std::mem::take(condition.as_mut()), false)?;
                    **result = self.expand_in(std::mem::take(result.as_mut()))?;
                }
                case.else_expr = case.else_expr.map(|result| self.expand_in(*result).map(Box::new)).transpose()?;
                Ok(Expr::Case(case))
            }
            Expr::IsTrue(condition) => Ok(self.expand_in_condition(*condition, false)?.is_true()),
            other => match other.map_children(|operand| self.expand_in(operand).map(Transformed::yes))?.data {
                Expr::InSubquery(test) if matches!(self.step, Step::Filter | Step::On) => {
                    Ok(self.three_valued_in(test)?)
                }
                Expr::InSubquery(test) => Ok(self.as_result(test)?),
                other => Ok(other),
            },
        }
    }

    /// `IN (query)` as a value. Where SQL says NULL, Spark gives false, so neither answer could be trusted.
    fn as_result(&self, test: InSubquery) -> Result<Expr> {
        let value = self.three_valued_in(test)?;
        let cause =
            "IN (query) has met a NULL outside WHERE, where SQL gives NULL and Spark false: add IS TRUE after it";
        let refusal = self.binder.builder(self.schema()).call("raise_error", vec![lit(cause)])?;
        self.binder.builder(self.schema()).case(vec![(value.clone().is_null(), refusal)], value)
    }

    /// A `NOT IN` that every row must pass, as one anti join where that is possible.
    fn required_not_in(&self, test: InSubquery) -> Result<Expr> {
        let value = match test.expr.as_ref() {
            Expr::Cast(cast) => &cast.expr,
            _ => &test.expr,
        };
        if test.subquery.outer_ref_columns.is_empty() && value.try_as_col().is_some() {
            return Ok(Expr::InSubquery(test));
        }
        if !test.subquery.outer_ref_columns.is_empty()
            && !test.expr.contains_outer()
            && let LogicalPlan::Projection(top) = test.subquery.subquery.as_ref()
            && let LogicalPlan::Filter(filter) = top.input.as_ref()
        {
            let value = from_outside(*test.expr, self.schema())?;
            let equality = self.binder.builder(filter.input.schema()).binary(
                &BinaryOperator::Eq,
                value,
                top.expr[0].clone().unalias(),
            )?;
            let possible_matches =
                Filter::try_new(filter.predicate.clone().and(equality.is_not_false()), filter.input.clone())?;
            let possible_matches =
                project(LogicalPlan::Filter(possible_matches), [lit(1).alias(self.binder.unique_name("row"))])?;
            return Ok(Expr::Exists(Exists::new(subquery_of(possible_matches)?, true)));
        }
        self.three_valued_in(test)
    }

    /// `IN` is NULL where the value is not found, and either the rows have a NULL, or it is NULL and there are rows.
    fn three_valued_in(&self, test: InSubquery) -> Result<Expr> {
        let (rows, item) = match test.subquery.subquery.as_ref() {
            LogicalPlan::Projection(top) if !top.expr[0].exists(|part| Ok(is_subquery(part)))? => {
                (top.input.clone(), top.expr[0].clone().unalias())
            }
            other => (test.subquery.subquery.clone(), columns_of(other).remove(0)),
        };
        // Whether there are more rows than `counted` has values, or any at all.
        let has_more_rows = |counted: Option<Expr>| -> Result<Expr> {
            let mut calls = vec![count(lit(1))];
            calls.extend(counted.map(|item| count(item).alias("values")));
            let counts = LogicalPlan::Aggregate(Aggregate::try_new(rows.clone(), Vec::new(), calls)?);
            let columns = columns_of(&counts);
            let is_more = columns[0].clone().gt(columns.get(1).cloned().unwrap_or(lit(0_i64)));
            Ok(Expr::ScalarSubquery(subquery_of(project(counts, [is_more.alias(self.binder.unique_name("more"))])?)?))
        };
        let is_unknown = has_more_rows(Some(item))?.or(test.expr.clone().is_null().and(has_more_rows(None)?));
        let null_or_false = self.binder.builder(self.schema()).call("nullif", vec![is_unknown, lit(true)])?;
        let is_tied = !test.subquery.outer_ref_columns.is_empty();
        let negated = test.negated;
        let found = Expr::InSubquery(InSubquery { negated: false, ..test });
        // `IS TRUE` keeps the optimiser from making a `NOT IN` of it, which is wrong if the subquery is correlated.
        let found = if is_tied { found.is_true() } else { found };
        let result = found.or(null_or_false);
        Ok(if negated { !result } else { result })
    }

    /// Joins each subquery of `expr` that is not left to DataFusion.
    fn join_all(&mut self, expr: Expr) -> Result<Expr> {
        let join = |part: Expr| {
            if !is_subquery(&part) {
                return Ok(Transformed::no(part));
            }
            if let Some(known) = self.replacements.get(&part) {
                return Ok(Transformed::yes(known.clone()));
            }
            let replacement = if self.is_left_to_datafusion(&part)? {
                self.with_plain_item(part.clone())?
            } else {
                self.join(&part)?
            };
            self.replacements.insert(part, replacement.clone());
            super::size::check_plan(&self.joined)?;
            Ok(Transformed::new(replacement, true, TreeNodeRecursion::Continue))
        };
        Ok(expr.transform_up(join)?.data)
    }

    fn is_left_to_datafusion(&self, expr: &Expr) -> Result<bool> {
        let is_simple =
            |subquery: &Subquery, how| Ok::<_, Error>(is_simple_subquery(&subquery.subquery, self.schema(), how)?);
        Ok(match expr {
            Expr::ScalarSubquery(subquery) if subquery.outer_ref_columns.is_empty() => true,
            Expr::ScalarSubquery(subquery) => {
                matches!(self.step, Step::Filter | Step::Projection) && is_simple(subquery, Use::Value)?
            }
            Expr::InSubquery(test) if test.expr.contains_outer() => false,
            Expr::Exists(Exists { subquery, .. }) | Expr::InSubquery(InSubquery { subquery, .. }) => {
                self.step == Step::Filter && (subquery.outer_ref_columns.is_empty() || is_simple(subquery, Use::Rows)?)
            }
            _ => true,
        })
    }

    /// Ends an uncorrelated subquery in a projection, under a name that DataFusion cannot confuse with the input's.
    fn with_plain_item(&self, mut expr: Expr) -> Result<Expr> {
        if let Expr::ScalarSubquery(subquery) | Expr::InSubquery(InSubquery { subquery, .. }) = &mut expr
            && subquery.outer_ref_columns.is_empty()
        {
            let rows = subquery.subquery.as_ref();
            let name = rows.schema().field(0).name();
            if !matches!(rows, LogicalPlan::Projection(_))
                || self.schema().iter().any(|(table, it)| table.is_none() && it.name() == name)
            {
                let item = columns_of(rows).remove(0).alias(self.binder.unique_name("item"));
                subquery.subquery = Arc::new(project(rows.clone(), [item])?);
            }
        }
        Ok(expr)
    }

    /// Counts the rows of a subquery for each outer row, joins those counts, and gives the subquery's value from them.
    fn join(&mut self, expr: &Expr) -> Result<Expr> {
        let Some(Subquery { subquery: rows, .. }) = as_subquery(expr) else { return Ok(expr.clone()) };
        let domain = Domain::of(self.binder, &self.input, rows)?;
        let mut keyed = domain.evaluate(rows)?;
        let item = columns_of(rows).remove(0);
        let item_name = self.binder.unique_name("item");
        let count_name = self.binder.unique_name("rows");

        let mut keys = keyed.key_columns()?;
        let mut calls = vec![count(lit(1)).alias(&count_name)];
        match expr {
            Expr::InSubquery(_) => keys.push(item.alias(&item_name)),
            Expr::ScalarSubquery(_) => calls.push(first_value(item, Vec::new()).alias(&item_name)),
            _ => {}
        }
        keyed.plan = LogicalPlan::Aggregate(Aggregate::try_new(Arc::new(keyed.plan), keys, calls)?);
        let schema = self.joined.schema().join(keyed.plan.schema())?;
        let builder = self.binder.builder(&schema);
        let mut on = domain.matches(&keyed)?;
        if let Expr::InSubquery(test) = expr {
            on.push(builder.binary(&BinaryOperator::Eq, *test.expr.clone(), ident(&item_name))?);
        }
        let on = conjunction(on).unwrap_or(lit(true));
        self.joined =
            LogicalPlanBuilder::from(self.joined.clone()).join_on(keyed.plan, JoinType::Left, [on])?.build()?;

        let has_rows = ident(&count_name).gt(lit(0_i64));
        Ok(match expr {
            Expr::ScalarSubquery(_) if rows.max_rows().is_some_and(|max_rows| max_rows <= 1) => ident(item_name),
            Expr::ScalarSubquery(_) => {
                let cause = builder
                    .cast(lit("a subquery that stands for one value gave more than one row"), &DataType::Utf8View)?;
                let refusal = (ident(count_name).gt(lit(1_i64)), builder.call("raise_error", vec![cause])?);
                builder.case(vec![refusal], ident(item_name))?
            }
            Expr::Exists(Exists { negated: true, .. }) => has_rows.is_not_true(),
            _ => has_rows.is_true(),
        })
    }
}
