//! The bounds that a join's condition sets on a column of one side, by which that side's rows are searched.
//!
//! Checkpoints hold the rows in the order of that column, so a condition must always lead to the same choice of it.

use std::cmp::Reverse;

use datafusion::arrow::datatypes::{DataType, TimeUnit};
use datafusion::common::{DFSchema, ScalarValue};
use datafusion::logical_expr::{BinaryExpr, Expr, ExprSchemable, Operator};

use super::time_attribute::Shift;
use crate::operators::{Band, BandBound};
use crate::sql::all_conjuncts;
use crate::types::DAY;

/// A larger constant is not taken for an offset, so that sums of offsets do not overflow.
const MAX_OFFSET: u64 = 1 << 52;

/// A part of a condition which says that one expression is at most another.
pub struct Comparison<'a> {
    pub lesser: &'a Expr,
    pub greater: &'a Expr,
    /// Whether they may not be equal.
    is_strict: bool,
}

/// All that `condition` says, if it is a comparison.
pub fn comparisons(condition: &Expr) -> Vec<Comparison<'_>> {
    let Expr::BinaryExpr(BinaryExpr { left, op, right }) = condition else { return Vec::new() };
    let is_strict = matches!(op, Operator::Lt | Operator::Gt);
    let mut found = Vec::new();
    if matches!(op, Operator::Lt | Operator::LtEq | Operator::Eq) {
        found.push(Comparison { lesser: left, greater: right, is_strict });
    }
    if matches!(op, Operator::Gt | Operator::GtEq | Operator::Eq) {
        found.push(Comparison { lesser: right, greater: left, is_strict });
    }
    found
}

/// What a band may be made of, on one side of a join.
#[derive(Clone, Copy)]
pub struct BandSide<'a> {
    /// The side's own columns.
    pub schema: &'a DFSchema,
    /// The time at which its rows expire, and the column of its input that has this.
    pub expiry: Option<(&'a Expr, usize)>,
}

/// How far one value is from another.
#[derive(Clone, Copy, Default)]
struct Distance {
    offset: i64,
    /// By how much more or less it may be, where the clocks change.
    slack: i64,
    /// Whether the sum fails on some values. Only the condition itself can report those.
    may_overflow: bool,
}

/// The operand and the constant, if `expr` adds one to an integer or subtracts it.
fn integer_shift(expr: &Expr) -> Option<(&Expr, i64)> {
    let constant = |operand: &Expr| match operand.as_literal()? {
        ScalarValue::Int32(value) => value.map(i64::from),
        ScalarValue::Int64(value) => value.filter(|value| value.unsigned_abs() <= MAX_OFFSET),
        _ => None,
    };
    let Expr::ScalarFunction(call) = expr else { return None };
    match (call.name(), &call.args[..]) {
        ("add", [left, right]) => Some(left).zip(constant(right)).or(Some(right).zip(constant(left))),
        ("subtract", [left, right]) => Some((left, -constant(right)?)),
        _ => None,
    }
}

impl BandSide<'_> {
    /// `expr` without the constants that it adds and the casts that only widen it, and what that takes away.
    fn base_of<'e>(&self, mut expr: &'e Expr) -> (&'e Expr, Distance) {
        let mut distance = Distance::default();
        loop {
            if let Some(shift) = Shift::of(expr, self.schema) {
                distance.offset = distance.offset.saturating_add(shift.micros);
                // Zones have skipped whole days, and a band that is too wide costs only time.
                distance.slack += if shift.slack > 0 { DAY } else { 0 };
                expr = shift.time;
            } else if let Some((operand, offset)) = integer_shift(expr)
                && operand.get_type(self.schema).is_ok_and(|it| it.is_signed_integer())
            {
                distance.offset = distance.offset.saturating_add(offset);
                distance.may_overflow = true;
                expr = operand;
            } else if let Expr::Cast(cast) = expr
                && let (Ok(from), Ok(to)) = (cast.expr.get_type(self.schema), expr.get_type(self.schema))
                && from.is_signed_integer()
                && to.is_signed_integer()
                && from.primitive_width() <= to.primitive_width()
            {
                expr = &cast.expr;
            } else {
                return (expr, distance);
            }
        }
    }

    /// The type of `expr`, if it reads just this side and its values order as integers do.
    fn ordered_type(&self, expr: &Expr) -> Option<DataType> {
        let is_own = expr.any_column_refs() && expr.column_refs().iter().all(|column| self.schema.has_column(column));
        let data_type = expr.get_type(self.schema).ok()?;
        let is_time = matches!(data_type, DataType::Timestamp(TimeUnit::Microsecond, _) | DataType::Date32);
        (is_own && (is_time || data_type.is_signed_integer())).then_some(data_type)
    }

    /// A column of the side's input, and how far past that `expr` is.
    fn column_near(&self, expr: &Expr) -> Option<(usize, Distance)> {
        if let Some((time, column)) = self.expiry {
            if expr == time {
                return Some((column, Distance::default()));
            }
            let (base, distance) = self.base_of(expr);
            let (expiry_base, of_expiry) = self.base_of(time);
            if base == expiry_base {
                let offset = distance.offset.saturating_sub(of_expiry.offset);
                return Some((column, Distance { offset, slack: distance.slack + of_expiry.slack, ..distance }));
            }
        }
        let (base, distance) = self.base_of(expr);
        Some((self.schema.maybe_index_of_column(base.try_as_col()?)?, distance))
    }
}

/// One bound on one column.
struct Limit {
    column: usize,
    data_type: DataType,
    is_upper: bool,
    bound: BandBound,
    is_exact: bool,
}

/// The bound that `comparison` sets on a column of the `own` side.
fn limit(comparison: &Comparison, own: BandSide, other: BandSide) -> Option<Limit> {
    let is_upper = own.ordered_type(comparison.lesser).is_some();
    let (own_expr, other_expr) =
        if is_upper { (comparison.lesser, comparison.greater) } else { (comparison.greater, comparison.lesser) };
    let data_type = own.ordered_type(own_expr)?;
    if other.ordered_type(other_expr)? != data_type {
        return None;
    }
    let (column, own_distance) = own.column_near(own_expr)?;
    let (other_column, other_distance) = other.column_near(other_expr)?;
    let slack = own_distance.slack + other_distance.slack;
    let outwards = slack - i64::from(comparison.is_strict);
    let offset = other_distance.offset.saturating_sub(own_distance.offset);
    let offset = offset.saturating_add(if is_upper { outwards } else { -outwards });
    let may_overflow = own_distance.may_overflow || other_distance.may_overflow;
    let is_exact = slack == 0 && !may_overflow && data_type != DataType::Int64;
    Some(Limit { column, data_type, is_upper, bound: BandBound { column: other_column, offset }, is_exact })
}

/// The band in which `condition` puts the rows of the `own` side that match a row of the `other`.
///
/// It is on the side's expiry, if there is one. Else a column with both bounds is best, and then a timestamp.
pub fn band(condition: &Expr, own: BandSide, other: BandSide) -> Option<Band> {
    let mut limits = Vec::new();
    let mut is_all_limits = true;
    for conjunct in all_conjuncts(condition) {
        let comparisons = comparisons(conjunct);
        let found: Vec<Limit> = comparisons.iter().filter_map(|comparison| limit(comparison, own, other)).collect();
        is_all_limits &= !found.is_empty() && found.len() == comparisons.len();
        limits.extend(found);
    }
    let bounds = |column: usize, is_upper: bool| -> Vec<BandBound> {
        let found = limits.iter().filter(|limit| limit.column == column && limit.is_upper == is_upper);
        found.map(|limit| limit.bound).collect()
    };
    let merit = |limit: &&Limit| {
        let has_both_bounds = !bounds(limit.column, !limit.is_upper).is_empty();
        (has_both_bounds, matches!(limit.data_type, DataType::Timestamp(..)), Reverse(limit.column))
    };
    let candidates = limits.iter().filter(|limit| own.expiry.is_none_or(|(_, column)| column == limit.column));
    let column = candidates.max_by_key(merit)?.column;
    let is_exact = is_all_limits && limits.iter().all(|limit| limit.column == column && limit.is_exact);
    Some(Band { column, lower: bounds(column, false), upper: bounds(column, true), is_exact })
}
