//! Refuses to order by a column that is text only because a few of its numbers are dirty, or because weir lacks its type.

use std::collections::HashMap;

use datafusion::common::tree_node::{TreeNode, TreeNodeRecursion};
use datafusion::logical_expr::{Expr, LogicalPlan, Operator};

use crate::catalog::Relation;
use crate::formats::Remark;
use crate::types::sql_identifier;
use crate::{Error, Result};

const ORDERING_FUNCTIONS: [&str; 4] = ["max", "min", "greatest", "least"];

const TIDYING_FUNCTIONS: [&str; 6] = ["nullif", "coalesce", "btrim", "ltrim", "rtrim", "replace"];

/// A column that was inferred as text, though its values look like numbers or dates.
#[derive(Clone)]
struct DoubtfulColumn {
    name: String,
    table: String,
    remark: Remark,
}

/// Fails if `plan` would compare the text of a column that is mostly numbers or dates. Warns if it only reads as those.
pub fn check_ordering(plan: &LogicalPlan) -> Result<()> {
    let mut nodes = Vec::new();
    plan.apply_with_subqueries(|node| {
        nodes.push(node.clone());
        Ok(TreeNodeRecursion::Continue)
    })?;
    // By the name that each has at the current node. The walk goes from the tables up.
    let mut doubtful = HashMap::<String, DoubtfulColumn>::new();
    for node in nodes.iter().rev() {
        if let LogicalPlan::TableScan(scan) = node
            && let Some(Relation { table, .. }) = Relation::of(scan)
        {
            for (name, remark) in
                table.options.inferred.remarks.iter().filter(|(_, it)| !matches!(it, Remark::DateOrder(_)))
            {
                let column = DoubtfulColumn { name: name.clone(), table: table.name.clone(), remark: remark.clone() };
                doubtful.insert(name.clone(), column);
            }
        }
        if doubtful.is_empty() {
            continue;
        }
        for name in ordered_columns(node)? {
            if let Some(column) = doubtful.remove(&name) {
                column.report(&name)?;
            }
        }
        for expr in node.expressions() {
            let Expr::Alias(alias) = &expr else { continue };
            match column_under(&alias.expr).and_then(|column| doubtful.get(column)).cloned() {
                Some(column) => doubtful.insert(alias.name.clone(), column),
                None => doubtful.remove(&alias.name),
            };
        }
    }
    Ok(())
}

impl DoubtfulColumn {
    /// Refuses, or warns of, ordering by it where the query calls it `alias`.
    fn report(&self, alias: &str) -> Result<()> {
        let Self { name, table, remark } = self;
        match remark {
            Remark::Mixed(word) => {
                let cause = format!(
                    "`{name}` of {table} holds `{word}` among its numbers or dates, so it would be ordered as text"
                );
                let spelled = sql_identifier(name);
                let help =
                    format!("mend that value, write try_cast({spelled} AS DOUBLE), or declare the column's type");
                return Err(Error::new(cause).with_help(help).at_word(alias));
            }
            Remark::OwnOrder(kind) => {
                let cause = format!("`{name}` of {table} is of the type {kind}, whose order is not that of its text");
                let help = "declare the table's columns, with STRING for this one, to order it as text; \
                            or read a view that ranks it";
                return Err(Error::new(cause).with_help(help).at_word(alias));
            }
            Remark::Lookalike(word) => {
                tracing::warn!("`{name}` of {table} is text, such as `{word}`, and is ordered as text");
            }
            Remark::DateOrder(_) => {}
        }
        Ok(())
    }
}

/// The names of the columns that `node` orders or compares as they are.
fn ordered_columns(node: &LogicalPlan) -> Result<Vec<String>> {
    let mut ordered: Vec<Expr> = if matches!(node, LogicalPlan::Sort(_)) { node.expressions() } else { Vec::new() };
    let mut note = |expr: &Expr| {
        match expr {
            Expr::BinaryExpr(it) if matches!(it.op, Operator::Lt | Operator::LtEq | Operator::Gt | Operator::GtEq) => {
                ordered.extend([*it.left.clone(), *it.right.clone()]);
            }
            Expr::Between(it) => ordered.push(*it.expr.clone()),
            Expr::ScalarFunction(it) if ORDERING_FUNCTIONS.contains(&it.name()) => ordered.extend(it.args.clone()),
            Expr::AggregateFunction(it) => {
                if ORDERING_FUNCTIONS.contains(&it.func.name()) {
                    ordered.extend(it.params.args.clone());
                }
                ordered.extend(it.params.order_by.iter().map(|sort| sort.expr.clone()));
            }
            Expr::WindowFunction(it) => {
                if ORDERING_FUNCTIONS.contains(&it.fun.name()) {
                    ordered.extend(it.params.args.clone());
                }
                ordered.extend(it.params.order_by.iter().map(|sort| sort.expr.clone()));
            }
            _ => {}
        }
        Ok(TreeNodeRecursion::Continue)
    };
    node.apply_expressions(|expr| expr.apply(&mut note))?;
    Ok(ordered.into_iter().filter_map(|expr| column_under(&expr).cloned()).collect())
}

/// The column whose text `expr` is, but for spaces and NULLs.
fn column_under(expr: &Expr) -> Option<&String> {
    match expr {
        Expr::Column(column) => Some(&column.name),
        Expr::Alias(alias) => column_under(&alias.expr),
        Expr::ScalarFunction(call) if TIDYING_FUNCTIONS.contains(&call.name()) => column_under(call.args.first()?),
        Expr::Case(case) => {
            case.else_expr.iter().chain(case.when_then_expr.iter().map(|it| &it.1)).find_map(|it| column_under(it))
        }
        Expr::Cast(cast) if cast.field.data_type().is_string() => column_under(&cast.expr),
        _ => None,
    }
}
