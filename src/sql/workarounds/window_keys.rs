//! Computes the keys of `PARTITION BY` as columns, before the window functions.
//!
//! DataFusion sorts rows by a computed key, and may then fail to see that they are sorted by it.

use std::sync::Arc;

use datafusion::common::tree_node::Transformed;
use datafusion::common::{Column, Result};
use datafusion::logical_expr::{Expr, LogicalPlan, Projection, Window};

/// Apply it to an optimised plan, since the optimiser would put the keys back.
pub fn compute_partition_keys(plan: LogicalPlan) -> Result<LogicalPlan> {
    let compute = |node: LogicalPlan| {
        let LogicalPlan::Window(window) = &node else { return Ok(Transformed::no(node)) };
        let mut keys = Vec::new();
        let mut calls = Vec::new();
        for written in &window.window_expr {
            let mut call = written.clone().unalias();
            if let Expr::WindowFunction(function) = &mut call {
                for key in &mut function.params.partition_by {
                    if !matches!(key.clone().unalias_nested().data, Expr::Column(_) | Expr::Literal(..)) {
                        *key = column_for(std::mem::take(key), &mut keys);
                    }
                }
            }
            calls.push(call.alias(written.schema_name().to_string()));
        }
        if keys.is_empty() {
            return Ok(Transformed::no(node));
        }
        let computed = keys.into_iter().enumerate().map(|(index, key)| key.unalias().alias(key_name(index)));
        let inputs = window.input.schema().columns().into_iter().map(Expr::Column).chain(computed).collect();
        let input = LogicalPlan::Projection(Projection::try_new(inputs, window.input.clone())?);
        let computed = LogicalPlan::Window(Window::try_new(calls, Arc::new(input))?);
        let results = window.schema.columns().into_iter().map(Expr::Column).collect();
        Ok(Transformed::yes(LogicalPlan::Projection(Projection::try_new(results, Arc::new(computed))?)))
    };
    Ok(plan.transform_up_with_subqueries(compute)?.data)
}

/// The column that will hold `key`, which is added to `keys` if it is new.
fn column_for(key: Expr, keys: &mut Vec<Expr>) -> Expr {
    let index = keys.iter().position(|known| *known == key).unwrap_or(keys.len());
    if index == keys.len() {
        keys.push(key);
    }
    Expr::Column(Column::from_name(key_name(index)))
}

fn key_name(index: usize) -> String {
    format!("partition key #{index}")
}
