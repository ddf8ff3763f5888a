//! Which correlated subqueries DataFusion turns into the right join.
//!
//! It moves the conditions that use outer columns up to the top of the subquery, and joins on them there. That loses
//! the row which an aggregate gives for no input, lets a `LIMIT` or a window see the rows of all outer rows together,
//! and mixes up columns of the same name. The binder joins every subquery that is not accepted here.

use datafusion::common::tree_node::{TreeNode, TreeNodeRecursion};
use datafusion::common::{Column, DFSchema, DFSchemaRef, Result};
use datafusion::logical_expr::simplify::SimplifyContext;
use datafusion::logical_expr::utils::split_conjunction;
use datafusion::logical_expr::{Aggregate, BinaryExpr, Distinct, Expr, LogicalPlan, Operator};
use datafusion::optimizer::simplify_expressions::ExprSimplifier;

/// How a subquery is used.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Use {
    /// For any number of rows.
    Rows,
    /// For the one row of an aggregate with no `GROUP BY`.
    Value,
}

/// Whether `subquery` is one `SELECT` that only its `WHERE` ties to rows of `outer`, in a way that suits its use.
pub fn is_simple_subquery(subquery: &LogicalPlan, outer: &DFSchema, used_for: Use) -> Result<bool> {
    let (top, is_distinct) = match subquery {
        LogicalPlan::Distinct(Distinct::All(input)) if used_for == Use::Rows => (input.as_ref(), true),
        other => (other, false),
    };
    let LogicalPlan::Projection(results) = top else { return Ok(false) };
    let mut steps = vec![top];
    let mut next = results.input.as_ref();
    if let LogicalPlan::Filter(having) = next
        && matches!(having.input.as_ref(), LogicalPlan::Aggregate(_))
        && used_for == Use::Rows
    {
        steps.push(next);
        next = &having.input;
    }
    let aggregate = if let LogicalPlan::Aggregate(aggregate) = next { Some(aggregate) } else { None };
    if let Some(aggregate) = aggregate {
        steps.push(next);
        next = &aggregate.input;
    }
    let LogicalPlan::Filter(filter) = next else { return Ok(false) };
    if steps.iter().any(|step| step.contains_outer_reference()) || !filter.input.all_out_ref_exprs().is_empty() {
        return Ok(false);
    }
    let suits_use = match (used_for, aggregate) {
        (Use::Rows, _) => aggregate.is_none_or(always_has_keys),
        (Use::Value, Some(aggregate)) => {
            aggregate.group_expr.is_empty()
                && results.expr.iter().all(|result| reads_an_aggregate(result, &aggregate.schema))
        }
        (Use::Value, None) => false,
    };

    let ties: Vec<_> = split_conjunction(&filter.predicate).into_iter().filter(|part| part.contains_outer()).collect();
    let needs_equality = is_distinct || aggregate.is_some();
    if !suits_use || (needs_equality && !ties.iter().all(|tie| is_equality(tie))) {
        return Ok(false);
    }
    let mut inner_columns: Vec<&Column> = Vec::new();
    let mut is_confusing = false;
    for tie in ties {
        tie.apply(|part| {
            match part {
                Expr::Column(column) if !inner_columns.contains(&column) => inner_columns.push(column),
                Expr::OuterReferenceColumn(_, column) => {
                    is_confusing |= filter.input.schema().has_column(column) || top.schema().has_column(column)
                }
                Expr::ScalarSubquery(_) | Expr::Exists(_) | Expr::InSubquery(_) => is_confusing = true,
                _ => {}
            }
            Ok(TreeNodeRecursion::Continue)
        })?;
    }
    // The inner columns of the conditions join the results, and all of them are then known by their names alone.
    let added =
        inner_columns.into_iter().filter(|&column| results.expr.iter().all(|it| it.try_as_col() != Some(column)));
    let mut names: Vec<_> =
        results.schema.fields().iter().map(|field| field.name()).chain(added.map(|it| &it.name)).collect();
    names.extend(outer.iter().filter(|(table, _)| table.is_none()).map(|(_, field)| field.name()));
    names.sort_unstable();
    Ok(!is_confusing && names.windows(2).all(|pair| pair[0] != pair[1]))
}

/// Whether `aggregate` gives no row for no input.
fn always_has_keys(aggregate: &Aggregate) -> bool {
    let has_sets = aggregate.group_expr.iter().any(|key| matches!(key, Expr::GroupingSet(_)));
    !has_sets && aggregate.group_expr.iter().any(|key| key.try_as_col().is_some())
}

/// Whether `result` still reads a column once it is simplified. One that does not is NULL where no row matches.
fn reads_an_aggregate(result: &Expr, schema: &DFSchemaRef) -> bool {
    let is_subquery = |part: &Expr| Ok(matches!(part, Expr::ScalarSubquery(_)));
    let simplifier = ExprSimplifier::new(SimplifyContext::builder().with_schema(schema.clone()).build());
    let simplified = simplifier.coerce(result.clone(), schema).and_then(|result| simplifier.simplify(result));
    simplified.is_ok_and(|result| result.any_column_refs() && result.exists(is_subquery).is_ok_and(|found| !found))
}

/// Whether `tie` equates an inner column with something of the outer row alone.
fn is_equality(tie: &Expr) -> bool {
    let Expr::BinaryExpr(BinaryExpr { left, op: Operator::Eq, right }) = tie else { return false };
    let is_column = |side: &Expr| match side {
        Expr::Cast(cast) => cast.expr.try_as_col().is_some(),
        other => other.try_as_col().is_some(),
    };
    (is_column(left) && !right.any_column_refs()) || (is_column(right) && !left.any_column_refs())
}
