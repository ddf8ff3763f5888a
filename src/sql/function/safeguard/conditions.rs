//! Keeps an expression that can fail from the rows that a condition has ruled out.
//!
//! DataFusion evaluates both sides of `AND` and `OR` on every row, so `b <> 0 AND a / b > 1` would fail. Only a
//! `CASE` skips rows.

use datafusion::common::ScalarValue;
use datafusion::common::tree_node::{Transformed, TreeNode, TreeNodeRecursion};
use datafusion::logical_expr::expr::ScalarFunction;
use datafusion::logical_expr::{BinaryExpr, Case, Expr, Operator, binary_expr, lit};

use super::Safeguard;
use crate::sql::function::kernel::Kernel;

/// Kernels that fail on no value, or only on a time that is out of range.
const INFALLIBLE_KERNELS: [&str; 17] = [
    "add_interval",
    "array_length",
    "array_sort",
    "canonical",
    "listed",
    "ordered",
    "signum",
    "sqrt",
    "substr",
    "substr_index",
    "subtract_interval",
    "subtract_times",
    "truncate",
    "unix_date",
    "unix_micros",
    "wall_clock",
    "widen",
];

/// Library functions that fail on some values.
const FALLIBLE_LIBRARY: [&str; 6] =
    ["bit_get", "format_string", "map_from_arrays", "map_from_entries", "sha2", "unbase64"];

/// The most nodes in a condition that a fingerprint repeats. Each repeat doubles the text.
const MAX_REPEATED_NODES: usize = 2000;

/// Whether `expr` can fail on some row.
pub fn may_fail(expr: &Expr) -> bool {
    calls(expr, |call| is_fallible_kernel(call) || is_fallible_otherwise(call))
}

/// The part of [`may_fail`] that shapes a job's state and its fingerprint. Widening it would refuse checkpoints.
pub fn kernel_may_fail(expr: &Expr) -> bool {
    calls(expr, is_fallible_kernel)
}

fn calls(expr: &Expr, test: fn(&ScalarFunction) -> bool) -> bool {
    expr.exists(|node| Ok(matches!(node, Expr::ScalarFunction(call) if test(call)))).unwrap_or(true)
}

fn is_fallible_kernel(call: &ScalarFunction) -> bool {
    match (call.name(), Kernel::of(call)) {
        ("abs", _) | (_, None) => false,
        (name, Some(kernel)) => !kernel.is_lenient() && !INFALLIBLE_KERNELS.contains(&name),
    }
}

fn is_fallible_otherwise(call: &ScalarFunction) -> bool {
    let varies = |argument: &Expr| argument.as_literal().is_none();
    match call.name() {
        // The kernel is for integers, of which the lowest has no opposite.
        "abs" => Kernel::of(call).is_some(),
        "slice" => call.args[1..].iter().any(varies),
        "split_part" => varies(&call.args[2]),
        name => FALLIBLE_LIBRARY.contains(&name),
    }
}

fn case(value: Option<Expr>, branches: Vec<(Expr, Expr)>, otherwise: Option<Expr>) -> Expr {
    let branches = branches.into_iter().map(|(when, then)| (Box::new(when), Box::new(then))).collect();
    Expr::Case(Case::new(value.map(Box::new), branches, otherwise.map(Box::new)))
}

/// An aggregate's `argument`, evaluated only on the rows that pass its `filter`.
pub fn filtered(argument: Expr, filter: &Expr) -> Expr {
    if !may_fail(&argument) {
        return argument;
    }
    let is_in_fingerprint = kernel_may_fail(&argument);
    let guarded = case(None, vec![(filter.clone(), argument)], None);
    if is_in_fingerprint { guarded } else { Safeguard::Filtered.call(guarded) }
}

/// Makes `AND` or `OR` skip a right side that can fail, on the rows that the left side decides.
pub fn short_circuit(expr: Expr) -> Transformed<Expr> {
    match expr {
        Expr::BinaryExpr(BinaryExpr { left, op: op @ (Operator::And | Operator::Or), right }) if may_fail(&right) => {
            // One side has to stand twice. Were it the larger, a chain of conditions would double at each link.
            let right_size = count_nodes(&right, usize::MAX);
            let guarded = if count_nodes(&left, right_size) < right_size {
                repeating_left(*left, op, *right)
            } else {
                repeating_right(*left, op, *right)
            };
            Transformed::yes(Safeguard::ShortCircuit.call(guarded))
        }
        other => Transformed::no(other),
    }
}

/// How many nodes `expr` has, or `limit` if that is fewer.
fn count_nodes(expr: &Expr, limit: usize) -> usize {
    let mut count = 0;
    let _ = expr.apply(|_| {
        count += 1;
        Ok(if count < limit { TreeNodeRecursion::Continue } else { TreeNodeRecursion::Stop })
    });
    count
}

fn repeating_left(left: Expr, op: Operator, right: Expr) -> Expr {
    let decisive = op == Operator::Or;
    let is_decided = if decisive { left.clone().is_true() } else { left.clone().is_false() };
    case(None, vec![(is_decided, lit(decisive))], Some(binary_expr(left, op, right)))
}

fn repeating_right(left: Expr, op: Operator, right: Expr) -> Expr {
    let decisive = op == Operator::Or;
    let if_unknown = binary_expr(lit(ScalarValue::Boolean(None)), op, right.clone());
    case(Some(left), vec![(lit(decisive), lit(decisive)), (lit(!decisive), right)], Some(if_unknown))
}

/// What [`short_circuit`] made this `CASE` of.
fn operands(guarded: &Expr) -> Option<(&Expr, Operator, &Expr)> {
    let Expr::Case(case) = guarded else { return None };
    let Expr::BinaryExpr(whole) = case.else_expr.as_deref()? else { return None };
    Some((case.expr.as_deref().unwrap_or(&whole.left), whole.op, &whole.right))
}

pub fn short_circuit_as_written(guarded: &Expr) -> Expr {
    let Some((left, op, right)) = operands(guarded) else { return guarded.clone() };
    if kernel_may_fail(right) && count_nodes(left, MAX_REPEATED_NODES) < MAX_REPEATED_NODES {
        repeating_left(left.clone(), op, right.clone())
    } else {
        binary_expr(left.clone(), op, right.clone())
    }
}

/// The conditions that `condition` joins by `AND`, as far as the fingerprint of a job's state shows them so.
pub fn conjuncts(condition: &Expr) -> Vec<&Expr> {
    split_at_and(condition, |right| !kernel_may_fail(right))
}

/// All the conditions that `condition` joins by `AND`. One may fail on the rows that an earlier one rules out.
pub fn all_conjuncts(condition: &Expr) -> Vec<&Expr> {
    split_at_and(condition, |_| true)
}

/// Splits `condition` at each plain `AND`, and at each guarded one whose right side `is_split`.
fn split_at_and(condition: &Expr, is_split: fn(&Expr) -> bool) -> Vec<&Expr> {
    let mut found = Vec::new();
    let mut pending = vec![condition];
    while let Some(part) = pending.pop() {
        match (part, Safeguard::of(part)) {
            (Expr::Alias(alias), _) => pending.push(&alias.expr),
            (Expr::BinaryExpr(BinaryExpr { left, op: Operator::And, right }), _) => pending.extend([&**right, &**left]),
            (_, Some((Safeguard::ShortCircuit, guarded)))
                if let Some((left, Operator::And, right)) = operands(guarded)
                    && is_split(right) =>
            {
                pending.extend([right, left]);
            }
            _ => found.push(part),
        }
    }
    found
}
