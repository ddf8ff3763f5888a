//! Evaluates a correlated subquery for all outer rows at once.
//!
//! The *domain* is the distinct values of the outer columns that the subquery uses. Each step that uses them is given
//! the domain as further columns, its *keys*, and keeps the rows of different keys apart: an aggregate also groups by
//! them, and a window or a `LIMIT` is partitioned by them. The result is joined to the outer rows on the keys.

use std::sync::Arc;

use datafusion::common::tree_node::{Transformed, TreeNode, TreeNodeRecursion};
use datafusion::common::{Column, JoinType, NullEquality};
use datafusion::functions_window::row_number::row_number;
use datafusion::logical_expr::utils::split_conjunction;
use datafusion::logical_expr::{
    Aggregate, Distinct, Expr, ExprFunctionExt, FetchType, Filter, Join, Limit, LogicalPlan, LogicalPlanBuilder,
    Operator, SkipType, Sort, SubqueryAlias, Union, Window, WindowFrame, binary_expr, ident, lit, when,
};

use super::Binder;
use super::names::is_random;
use super::scope::{columns_of, project};
use crate::sql::Windowing;
use crate::{Error, Result};

/// Each column of an outer query that `plan` uses, once.
pub fn outer_references(plan: &LogicalPlan) -> Result<Vec<Expr>> {
    let mut found = Vec::new();
    plan.apply(|node| {
        // A `LATERAL` subquery uses the columns beside it, and none from further out.
        if matches!(node, LogicalPlan::Subquery(_)) {
            return Ok(TreeNodeRecursion::Jump);
        }
        node.apply_expressions(|expr| {
            expr.apply(|part| {
                if matches!(part, Expr::OuterReferenceColumn(..)) && !found.contains(part) {
                    found.push(part.clone());
                }
                Ok(TreeNodeRecursion::Continue)
            })
        })
    })?;
    Ok(found)
}

pub fn is_correlated(plan: &LogicalPlan) -> Result<bool> {
    Ok(!outer_references(plan)?.is_empty())
}

pub struct Domain<'a> {
    binder: Binder<'a>,
    outer_rows: LogicalPlan,
    outer_columns: Vec<Column>,
}

/// A part of the subquery, with the keys that each row is for.
pub struct Keyed {
    pub plan: LogicalPlan,
    key_names: Vec<String>,
}

impl Keyed {
    pub fn key_columns(&self) -> Result<Vec<Expr>> {
        let column = |name: &String| Ok(Expr::from(self.plan.schema().qualified_field_with_unqualified_name(name)?));
        self.key_names.iter().map(column).collect()
    }

    fn then(self, step: impl FnOnce(LogicalPlan) -> Result<LogicalPlan>) -> Result<Self> {
        Ok(Self { plan: step(self.plan)?, key_names: self.key_names })
    }
}

fn are_same(left: Vec<Expr>, right: Vec<Expr>) -> Vec<Expr> {
    left.into_iter().zip(right).map(|(left, right)| binary_expr(left, Operator::IsNotDistinctFrom, right)).collect()
}

fn refusal(step: &str) -> Error {
    Error::new(format!("{step} cannot be applied to rows that depend on a column of the outer query"))
        .with_help("write a join")
}

impl<'a> Domain<'a> {
    pub fn of(binder: Binder<'a>, outer: &LogicalPlan, subquery: &LogicalPlan) -> Result<Self> {
        let column =
            |reference| if let Expr::OuterReferenceColumn(_, column) = reference { Some(column) } else { None };
        let outer_columns: Vec<_> = outer_references(subquery)?.into_iter().filter_map(column).collect();
        let has_random = |node: &LogicalPlan| Ok(node.expressions().iter().any(|expr| is_random(expr).unwrap_or(true)));
        if !outer_columns.is_empty() && outer.exists(has_random)? {
            return Err(Error::new("this subquery needs the rows of the outer query twice, and they are random")
                .with_help("keep them in a table first, or write a join"));
        }
        Ok(Self { binder, outer_rows: without_limits(outer.clone())?, outer_columns })
    }

    /// The conditions under which a row of `keyed` belongs to an outer row.
    pub fn matches(&self, keyed: &Keyed) -> Result<Vec<Expr>> {
        Ok(are_same(self.outer_columns.iter().cloned().map(Expr::Column).collect(), keyed.key_columns()?))
    }

    /// The rows of the domain, under new names.
    fn rows(&self) -> Result<Keyed> {
        let key_names: Vec<_> = self.outer_columns.iter().map(|column| self.binder.unique_name(&column.name)).collect();
        let keys =
            self.outer_columns.iter().zip(&key_names).map(|(column, name)| Expr::Column(column.clone()).alias(name));
        let plan = LogicalPlanBuilder::from(project(self.outer_rows.clone(), keys)?).distinct()?.build()?;
        Ok(Keyed { plan, key_names })
    }

    /// `expr`, reading `keys` in place of the outer columns.
    fn with_keys(&self, expr: Expr, keys: &[Expr]) -> Result<Expr> {
        let replace = |part: Expr| match &part {
            Expr::OuterReferenceColumn(_, column)
                if let Some(index) = self.outer_columns.iter().position(|it| it == column) =>
            {
                Ok(Transformed::yes(keys[index].clone()))
            }
            _ => Ok(Transformed::no(part)),
        };
        Ok(expr.transform_up(replace)?.data)
    }

    /// As [`Self::with_keys`], for expressions whose columns later steps know by name.
    fn named_with_keys(&self, exprs: &[Expr], keys: &[Expr]) -> Result<Vec<Expr>> {
        let convert = |expr: &Expr| {
            if !expr.contains_outer() {
                return Ok(expr.clone());
            }
            let (qualifier, name) = expr.qualified_name();
            Ok(self.with_keys(expr.clone().unalias(), keys)?.alias_qualified(qualifier, name))
        };
        exprs.iter().map(convert).collect()
    }

    /// The rows of `plan` for each row of the domain.
    pub fn evaluate(&self, plan: &LogicalPlan) -> Result<Keyed> {
        if self.outer_columns.is_empty() {
            return Ok(Keyed { plan: plan.clone(), key_names: Vec::new() });
        }
        if !is_correlated(plan)? {
            return self
                .rows()?
                .then(|domain| Ok(LogicalPlanBuilder::from(plan.clone()).cross_join(domain)?.build()?));
        }
        match plan {
            LogicalPlan::Join(join) => return self.join(join),
            LogicalPlan::Union(union) => return self.union(union),
            LogicalPlan::Limit(limit) => return self.limit(limit),
            LogicalPlan::Values(_) => {
                return Err(
                    Error::new("VALUES cannot use a column of the outer query").with_help("write SELECT and UNION ALL")
                );
            }
            _ => {}
        }
        let [input] = plan.inputs()[..] else { return Err(refusal("WITH RECURSIVE")) };
        let input = self.evaluate(input)?;
        let keys = input.key_columns()?;
        match plan {
            LogicalPlan::Aggregate(aggregate) => self.aggregate(aggregate, input),
            LogicalPlan::Projection(projection) => {
                input.then(|input| project(input, [self.named_with_keys(&projection.expr, &keys)?, keys].concat()))
            }
            LogicalPlan::Filter(filter) => {
                let predicate = self.with_keys(filter.predicate.clone(), &keys)?;
                input.then(|input| Ok(LogicalPlan::Filter(Filter::try_new(predicate, Arc::new(input))?)))
            }
            LogicalPlan::SubqueryAlias(alias) => input.then(|input| {
                Ok(LogicalPlan::SubqueryAlias(SubqueryAlias::try_new(Arc::new(input), alias.alias.clone())?))
            }),
            LogicalPlan::Distinct(Distinct::All(_)) => {
                input.then(|input| Ok(LogicalPlanBuilder::from(input).distinct()?.build()?))
            }
            // The keys of a sort are columns of the select list, or computed from them.
            LogicalPlan::Sort(sort) => {
                let expr = sort.expr.iter().map(|by| Ok(by.with_expr(self.with_keys(by.expr.clone(), &keys)?)));
                let expr = expr.collect::<Result<_>>()?;
                input.then(|input| Ok(LogicalPlan::Sort(Sort { expr, input: Arc::new(input), fetch: None })))
            }
            LogicalPlan::Unnest(unnest) => input.then(|input| {
                let builder = LogicalPlanBuilder::from(input);
                Ok(builder.unnest_columns_with_options(unnest.exec_columns.clone(), unnest.options.clone())?.build()?)
            }),
            LogicalPlan::Window(window) => {
                let partitioned = |call: &Expr| {
                    let mut keyed = self.with_keys(call.clone().unalias(), &keys)?;
                    if let Expr::WindowFunction(function) = &mut keyed {
                        function.params.partition_by.splice(..0, keys.iter().cloned());
                    }
                    Ok(keyed.alias(call.schema_name().to_string()))
                };
                let calls = window.window_expr.iter().map(partitioned).collect::<Result<_>>()?;
                input.then(|input| Ok(LogicalPlan::Window(Window::try_new(calls, Arc::new(input))?)))
            }
            _ if let Some(windowing) = Windowing::of(plan) => {
                let time = self.with_keys(windowing.time.clone(), &keys)?;
                input.then(|input| Ok(plan.with_new_exprs(vec![time], vec![input])?))
            }
            _ => Err(refusal("this step")),
        }
    }

    fn aggregate(&self, aggregate: &Aggregate, input: Keyed) -> Result<Keyed> {
        if aggregate.group_expr.iter().any(|key| matches!(key, Expr::GroupingSet(_))) {
            return Err(refusal("ROLLUP, CUBE or GROUPING SETS"));
        }
        let keys = input.key_columns()?;
        let calls = self.named_with_keys(&aggregate.aggr_expr, &keys)?;
        let group_by = [self.named_with_keys(&aggregate.group_expr, &keys)?, keys].concat();
        let grouped =
            input.then(|input| Ok(LogicalPlan::Aggregate(Aggregate::try_new(Arc::new(input), group_by, calls)?)))?;
        if !aggregate.group_expr.is_empty() {
            return Ok(grouped);
        }
        // With no `GROUP BY` there is a row even for no input, in which counts are 0.
        let mut columns = Vec::new();
        for (call, field) in aggregate.aggr_expr.iter().zip(aggregate.schema.fields()) {
            let column = ident(field.name());
            let of_nothing = match call.clone().unalias() {
                Expr::AggregateFunction(call) => Some(call.func.default_value(field.data_type())?),
                _ => None,
            };
            columns.push(match of_nothing {
                Some(zero) if !zero.is_null() => {
                    when(column.clone().is_null(), lit(zero)).otherwise(column)?.alias(field.name())
                }
                _ => column,
            });
        }
        let domain = self.rows()?;
        columns.extend(domain.key_columns()?);
        let on = are_same(domain.key_columns()?, grouped.key_columns()?);
        domain.then(|domain| {
            project(LogicalPlanBuilder::from(domain).join_on(grouped.plan, JoinType::Left, on)?.build()?, columns)
        })
    }

    /// Numbers the rows of each key, and keeps those in the range.
    fn limit(&self, limit: &Limit) -> Result<Keyed> {
        let (SkipType::Literal(skip), FetchType::Literal(fetch)) = (limit.get_skip_type()?, limit.get_fetch_type()?)
        else {
            return Err(refusal("a LIMIT that is no plain number"));
        };
        // Spark leaves the sort out of such a subquery, so its answer is not SQL's.
        if matches!(limit.input.as_ref(), LogicalPlan::Sort(_)) && only_tests_outer_row(&limit.input)? {
            let cause = "a subquery with ORDER BY and LIMIT cannot use the outer query's columns only among themselves";
            return Err(Error::new(cause).with_help("move that condition out of the subquery").at_word("limit"));
        }
        let mut input = self.evaluate(&limit.input)?;
        let mut order = Vec::new();
        if let LogicalPlan::Sort(sort) = input.plan {
            order = sort.expr;
            input.plan = Arc::unwrap_or_clone(sort.input);
        }
        let name = self.binder.unique_name("row number");
        let number = row_number()
            .partition_by(input.key_columns()?)
            .order_by(order)
            .window_frame(WindowFrame::new(None))
            .build()?
            .alias(&name);
        let mut is_kept = ident(&name).gt(lit(skip as u64));
        if let Some(fetch) = fetch {
            is_kept = is_kept.and(ident(&name).lt_eq(lit(skip.saturating_add(fetch) as u64)));
        }
        let columns = columns_of(&input.plan);
        input
            .then(|input| project(LogicalPlanBuilder::from(input).window([number])?.filter(is_kept)?.build()?, columns))
    }

    fn union(&self, union: &Union) -> Result<Keyed> {
        let key_names: Vec<_> = self.outer_columns.iter().map(|column| self.binder.unique_name(&column.name)).collect();
        let operand = |input: &Arc<LogicalPlan>| {
            let keyed = self.evaluate(input)?;
            let keys = keyed.key_columns()?.into_iter().zip(&key_names).map(|(key, name)| key.alias(name));
            Ok(Arc::new(project(keyed.plan, columns_of(input).into_iter().chain(keys))?))
        };
        let inputs = union.inputs.iter().map(operand).collect::<Result<_>>()?;
        Ok(Keyed { plan: LogicalPlan::Union(Union::try_new_with_loose_types(inputs)?), key_names })
    }

    fn join(&self, join: &Join) -> Result<Keyed> {
        // A side needs keys if it uses them, or if its rows can come out with no partner.
        let right_has_keys = matches!(join.join_type, JoinType::Right | JoinType::Full) || is_correlated(&join.right)?;
        let left_has_keys = !matches!(join.join_type, JoinType::Inner | JoinType::Right)
            || !right_has_keys
            || is_correlated(&join.left)?;
        let side = |plan: &LogicalPlan, has_keys| {
            if has_keys { self.evaluate(plan) } else { Ok(Keyed { plan: plan.clone(), key_names: Vec::new() }) }
        };
        let left = side(&join.left, left_has_keys)?;
        let right = side(&join.right, right_has_keys)?;
        let left_keys = left.key_columns()?;
        let right_keys = right.key_columns()?;

        let equality =
            if join.null_equality == NullEquality::NullEqualsNull { Operator::IsNotDistinctFrom } else { Operator::Eq };
        let pairs = join.on.iter().map(|(left, right)| binary_expr(left.clone(), equality, right.clone()));
        let own = pairs
            .chain(join.filter.clone())
            .map(|it| self.with_keys(it, if left_has_keys { &left_keys } else { &right_keys }));
        let on = [own.collect::<Result<_>>()?, are_same(left_keys.clone(), right_keys.clone())].concat();
        let plan = LogicalPlanBuilder::from(left.plan).join_on(right.plan, join.join_type, on)?.build()?;

        let key_names =
            if left_has_keys && join.join_type != JoinType::Right { left.key_names } else { right.key_names };
        let mut keyed = Keyed { plan, key_names };
        let mut keys = keyed.key_columns()?;
        if join.join_type == JoinType::Full {
            for ((key, right), name) in keys.iter_mut().zip(right_keys).zip(&keyed.key_names) {
                *key = when(key.clone().is_null(), right).otherwise(key.clone())?.alias(name);
            }
        }
        keyed.plan = project(keyed.plan, join.schema.columns().into_iter().map(Expr::Column).chain(keys))?;
        Ok(keyed)
    }
}

/// `plan` with at least all its rows. A `LIMIT` could pick other rows when the domain is read than for the query.
fn without_limits(plan: LogicalPlan) -> Result<LogicalPlan> {
    let remove = |node| {
        Ok(match node {
            LogicalPlan::Limit(limit) if limit.fetch.is_some() => Transformed::yes(Arc::unwrap_or_clone(limit.input)),
            LogicalPlan::Join(Join { join_type: JoinType::Inner, .. })
            | LogicalPlan::Projection(_)
            | LogicalPlan::SubqueryAlias(_)
            | LogicalPlan::Filter(_)
            | LogicalPlan::Sort(_)
            | LogicalPlan::Distinct(_)
            | LogicalPlan::Union(_)
            | LogicalPlan::Unnest(_) => Transformed::no(node),
            _ if Windowing::of(&node).is_some() => Transformed::no(node),
            _ => Transformed::new(node, false, TreeNodeRecursion::Jump),
        })
    };
    Ok(plan.transform_down(remove)?.data)
}

/// Whether `plan` uses outer columns only in conditions that read none of its own columns.
fn only_tests_outer_row(plan: &LogicalPlan) -> Result<bool> {
    let has_other_use = |node: &LogicalPlan| {
        let LogicalPlan::Filter(filter) = node else { return Ok(node.contains_outer_reference()) };
        Ok(split_conjunction(&filter.predicate).iter().any(|part| part.contains_outer() && part.any_column_refs()))
    };
    Ok(!plan.exists(has_other_use)?)
}
