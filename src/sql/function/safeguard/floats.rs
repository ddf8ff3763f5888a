//! The two zeros and the many NaNs.
//!
//! In Spark, `0.0` equals `-0.0`, and every NaN is equal to every other and greater than any number. Arrow compares
//! and hashes a float's bits. So each value is normalised where it is compared, and keeps its bits elsewhere.

use std::sync::Arc;

use datafusion::arrow::array::{Array, ArrayRef, ArrowNativeTypeOp, AsArray, make_array};
use datafusion::arrow::datatypes::{ArrowPrimitiveType, DataType, Float32Type, Float64Type};
use datafusion::common::tree_node::Transformed;
use datafusion::common::{DFSchema, Result, ScalarValue};
use datafusion::logical_expr::expr_rewriter::NamePreserver;
use datafusion::logical_expr::{Expr, ExprSchemable, LogicalPlan, Operator, ScalarUDFImpl};

use super::{Safeguard, keeping_names};

/// Library functions to which equal arguments, or equal items of those, must be the same.
const MATCHING: [&str; 7] =
    ["array_contains", "array_distinct", "array_except", "array_position", "array_remove_all", "atan2", "xxhash64"];

/// Library functions that order the items of an array.
const ORDERING_ITEMS: [&str; 3] = ["array_max", "array_min", "array_sort"];

/// `values` with one zero and one NaN, at any depth.
pub fn normalize_floats(values: &ArrayRef) -> crate::Result<ArrayRef> {
    // The sum of the two zeros is the positive one.
    normalize(values, 0.0)
}

pub fn normalize_nans(values: &ArrayRef) -> crate::Result<ArrayRef> {
    // Adding the negative zero changes no number.
    normalize(values, -0.0)
}

fn normalize(values: &ArrayRef, zero: f32) -> crate::Result<ArrayRef> {
    Ok(match values.data_type() {
        DataType::Float32 => replace::<Float32Type>(values, |it| if it.is_nan() { f32::NAN } else { it + zero }),
        DataType::Float64 => {
            replace::<Float64Type>(values, |it| if it.is_nan() { f64::NAN } else { it + f64::from(zero) })
        }
        nested if holds_floats(nested) => {
            let data = values.to_data();
            let children =
                data.child_data().iter().map(|child| Ok(normalize(&make_array(child.clone()), zero)?.to_data()));
            let children = children.collect::<crate::Result<_>>()?;
            make_array(data.into_builder().child_data(children).build()?)
        }
        _ => values.clone(),
    })
}

/// Nearly always there is nothing to replace, which one pass without branches finds out.
fn replace<T: ArrowPrimitiveType>(values: &ArrayRef, normal: impl Fn(T::Native) -> T::Native) -> ArrayRef {
    let floats = values.as_primitive::<T>();
    let is_normal = floats.values().iter().fold(true, |so_far, &value| so_far & normal(value).is_eq(value));
    if is_normal { values.clone() } else { Arc::new(floats.unary::<_, T>(normal)) }
}

fn holds_floats(data_type: &DataType) -> bool {
    match data_type {
        DataType::List(item) | DataType::LargeList(item) | DataType::Map(item, _) => holds_floats(item.data_type()),
        DataType::Struct(fields) => fields.iter().any(|field| holds_floats(field.data_type())),
        other => matches!(other, DataType::Float32 | DataType::Float64),
    }
}

/// Puts `value` under `safeguard`, unless it cannot hold an unusual float. Says whether it did.
fn wrap(value: &mut Expr, safeguard: Safeguard, schema: &DFSchema) -> bool {
    let is_normal = match &*value {
        Expr::Literal(constant, _) => is_normal_constant(constant),
        Expr::Cast(cast) => cast.expr.get_type(schema).is_ok_and(|it| it.is_integer()),
        Expr::ScalarFunction(call) => ["canonical", "normalize", safeguard.name()].contains(&call.name()),
        _ => false,
    };
    if is_normal || !value.get_type(schema).is_ok_and(|it| holds_floats(&it)) {
        return false;
    }
    *value = safeguard.call(std::mem::take(value));
    true
}

fn is_normal_constant(constant: &ScalarValue) -> bool {
    if !holds_floats(&constant.data_type()) {
        return true;
    }
    constant.to_array().is_ok_and(|values| normalize_floats(&values).is_ok_and(|normal| *normal == *values))
}

/// Normalises those operands that `expr` compares, and that are `wanted`.
pub fn normalize_operands(
    mut expr: Expr,
    schema: &DFSchema,
    wanted: &dyn Fn(&Expr) -> bool,
) -> Result<Transformed<Expr>> {
    let mut safeguard = Safeguard::Normalize;
    let mut compared: Vec<&mut Expr> = Vec::new();
    match &mut expr {
        Expr::BinaryExpr(binary) if is_comparison(binary.op) => {
            compared.extend([&mut *binary.left, &mut *binary.right])
        }
        Expr::InList(test) => {
            compared.push(&mut test.expr);
            compared.extend(&mut test.list);
        }
        Expr::ScalarFunction(call) => {
            let name = call.func.name();
            if name == "greatest" || name == "least" || ORDERING_ITEMS.contains(&name) {
                // Between plain floats either zero may win, so each can keep its sign.
                let is_plain = call.args[0].get_type(schema).is_ok_and(|it| match it {
                    DataType::List(item) if ORDERING_ITEMS.contains(&name) => item.data_type().is_floating(),
                    other => other.is_floating(),
                });
                if is_plain {
                    safeguard = Safeguard::NormalizeNan;
                }
                compared.extend(&mut call.args);
            } else if MATCHING.contains(&name) {
                compared.extend(&mut call.args);
            } else if name == "map_from_arrays" {
                compared.extend(call.args.first_mut());
            }
        }
        Expr::AggregateFunction(call) => {
            if call.params.distinct || compares_values(call.func.name()) {
                compared.extend(&mut call.params.args);
            }
            compared.extend(call.params.order_by.iter_mut().map(|by| &mut by.expr));
        }
        Expr::WindowFunction(call) => {
            let call = &mut **call;
            if call.params.distinct || compares_values(call.fun.name()) {
                compared.extend(&mut call.params.args);
            }
            compared.extend(&mut call.params.partition_by);
            compared.extend(call.params.order_by.iter_mut().map(|by| &mut by.expr));
        }
        _ => {}
    }
    let mut is_changed = false;
    for operand in compared {
        if wanted(operand) {
            is_changed |= wrap(operand, safeguard, schema);
        }
    }
    Ok(Transformed::new_transformed(expr, is_changed))
}

fn is_comparison(operator: Operator) -> bool {
    use Operator::*;
    matches!(operator, Eq | NotEq | Lt | LtEq | Gt | GtEq | IsDistinctFrom | IsNotDistinctFrom)
}

fn compares_values(aggregate: &str) -> bool {
    ["min", "max", "approx_distinct"].contains(&aggregate)
}

/// Normalises what `node` groups, sorts or joins by.
pub fn normalize_keys(mut node: LogicalPlan) -> Result<LogicalPlan> {
    match &mut node {
        LogicalPlan::Aggregate(aggregate) => {
            let schema = aggregate.input.schema();
            let normalize_key = |key: Expr| {
                let mut value = key.clone().unalias();
                let is_wrapped = wrap(&mut value, Safeguard::Normalize, schema);
                Ok(if is_wrapped { Transformed::yes(value) } else { Transformed::no(key) })
            };
            for key in &mut aggregate.group_expr {
                *key = keeping_names(std::mem::take(key), &NamePreserver::new_for_projection(), normalize_key)?.data;
            }
        }
        LogicalPlan::Sort(sort) => {
            for by in &mut sort.expr {
                wrap(&mut by.expr, Safeguard::Normalize, sort.input.schema());
            }
        }
        LogicalPlan::Join(join) => {
            for (left, right) in &mut join.on {
                wrap(left, Safeguard::Normalize, join.left.schema());
                wrap(right, Safeguard::Normalize, join.right.schema());
            }
        }
        _ => {}
    }
    Ok(node)
}
