//! `+`, `-` and `*` on dates, timestamps and intervals.

use datafusion::arrow::datatypes::DataType;
use datafusion::common::ScalarValue;
use datafusion::common::tree_node::TreeNode;
use datafusion::logical_expr::{Expr, Operator, binary_expr};

use super::Builder;
use super::kernel::arithmetic;
use super::kernel::zone::has_clock_changes;
use super::operator::mismatch;
use crate::Result;
use crate::types::{DAY, timestamp};

/// The operands and the operator, if `expr` adds to a timestamp or subtracts from one by the wall clock.
pub fn time_operands(expr: &Expr) -> Option<(&Expr, Operator, &Expr)> {
    let Expr::ScalarFunction(call) = expr else { return None };
    let operator = match call.name().trim_start_matches("try_") {
        "add_interval" => Operator::Plus,
        "subtract_interval" | "subtract_times" => Operator::Minus,
        _ => return None,
    };
    Some((&call.args[0], operator, &call.args[1]))
}

fn is_span(data_type: &DataType) -> bool {
    matches!(data_type, DataType::Interval(_) | DataType::Duration(_))
}

impl Builder<'_> {
    pub(super) fn time_arithmetic(&self, op: Operator, left: Expr, right: Expr, types: &[DataType; 2]) -> Result<Expr> {
        use DataType::*;
        use Operator::{Minus, Multiply, Plus};
        match (op, &types[0], &types[1]) {
            (Plus | Minus, Date32, days) if days.is_integer() || days.is_null() => {
                self.call(if op == Plus { "date_add" } else { "date_sub" }, vec![left, right])
            }
            (Minus, Date32 | Utf8 | Utf8View, Date32 | Utf8 | Utf8View) => {
                self.expand("kernel.whole_days(INTERVAL '1' DAY * datediff(a, b))", &[left, right], &[])
            }
            (Plus | Minus, Date32, Interval(_)) if self.is_whole_days(&right)? => Ok(binary_expr(left, op, right)),
            (Plus | Minus, Interval(_), Interval(_)) if self.lenient => {
                self.kernel("interval_within_range", vec![self.checked(op, types[0].clone(), left, right)])
            }
            (Plus | Minus, a, b) if is_span(a) && is_span(b) => Ok(binary_expr(left, op, right)),
            (Plus | Minus, Timestamp(_, None), span) if is_span(span) => Ok(binary_expr(left, op, right)),
            (Plus | Minus, text, span) if text.is_string() && is_span(span) => {
                self.cast(self.shift(left, op, right)?, &Utf8View)
            }
            (Plus | Minus, time, span) if is_span(span) && !time.is_numeric() => self.shift(left, op, right),
            (Minus, a, b) if !is_span(a) && !a.is_numeric() && !b.is_numeric() => {
                if is_wall_clock(types) {
                    self.zoneless().difference(left, right)
                } else {
                    self.difference(left, right)
                }
            }
            (Multiply, Interval(_), count) if count.is_integer() => Ok(self.apply(
                "multiply",
                types[0].clone(),
                arithmetic::scale_interval,
                vec![left, self.cast(right, &Int32)?],
            )),
            (Plus, a, b @ (Date32 | Timestamp(..) | Utf8 | Utf8View))
                if is_span(a) || (a.is_integer() && *b == Date32) =>
            {
                self.arithmetic(op, right, left)
            }
            (Multiply, count, Interval(_)) if count.is_integer() => self.arithmetic(op, right, left),
            _ => Err(mismatch(op, types)),
        }
    }

    fn is_whole_days(&self, interval: &Expr) -> Result<bool> {
        // To Spark, a multiple of days may have hours too, unless it is the difference of two dates.
        let is_multiple = match interval {
            Expr::ScalarFunction(call) if call.name().ends_with("whole_days") => return Ok(true),
            other => matches!(other, Expr::ScalarFunction(_)),
        };
        let has_hours = |part: &Expr| {
            Ok(match part {
                Expr::Literal(ScalarValue::IntervalMonthDayNano(Some(it)), _) => {
                    it.nanoseconds != 0 || is_multiple && it.days != 0
                }
                Expr::Column(_) | Expr::ScalarSubquery(_) => self.type_of(part).is_ok_and(|it| holds_span(&it)),
                _ => false,
            })
        };
        Ok(!interval.exists(has_hours)?)
    }

    /// Arrow takes 24 hours for elapsed time, and fails where a day leads to a time that the clocks skip or repeat.
    fn shift(&self, time: Expr, op: Operator, interval: Expr) -> Result<Expr> {
        let time = self.cast(time, &timestamp(self.zone))?;
        let is_under_a_day = matches!(interval.as_literal(), Some(ScalarValue::IntervalMonthDayNano(Some(it)))
            if it.months == 0 && it.days == 0 && (it.nanoseconds / 1000).abs() < DAY);
        if is_under_a_day || !has_clock_changes(self.zone) {
            return Ok(binary_expr(time, op, interval));
        }
        self.kernel(if op == Operator::Plus { "add_interval" } else { "subtract_interval" }, vec![time, interval])
    }

    /// Spark subtracts what the clocks show, and not the instants.
    fn difference(&self, later: Expr, earlier: Expr) -> Result<Expr> {
        let later = self.cast(later, &timestamp(self.zone))?;
        let earlier = self.cast(earlier, &timestamp(self.zone))?;
        if has_clock_changes(self.zone) {
            self.kernel("subtract_times", vec![later, earlier])
        } else {
            Ok(binary_expr(later, Operator::Minus, earlier))
        }
    }
}

/// Whether there is a time without a zone among `types`, and none with one.
pub fn is_wall_clock(types: &[DataType]) -> bool {
    types.iter().any(|it| matches!(it, DataType::Timestamp(_, None)))
        && !types.iter().any(|it| matches!(it, DataType::Timestamp(_, Some(_))))
}

pub fn holds_span(data_type: &DataType) -> bool {
    match data_type {
        DataType::List(item) | DataType::Map(item, _) => holds_span(item.data_type()),
        DataType::Struct(fields) => fields.iter().any(|field| holds_span(field.data_type())),
        other => is_span(other),
    }
}
