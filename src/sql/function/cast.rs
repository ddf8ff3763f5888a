//! `CAST`, with Spark's ANSI meaning: a value that does not fit is an error.

use datafusion::arrow::datatypes::DataType;
use datafusion::common::ScalarValue;
use datafusion::logical_expr::{Expr, cast, lit};

use super::Builder;
use super::coerce::digits;
use super::kernel::convert;
use crate::types::sql_name;
use crate::{Error, Result};

impl Builder<'_> {
    /// A cast that the query spells out. Its result is never a literal, whose own digits set a decimal's precision.
    pub fn written_cast(&self, value: Expr, to: &DataType) -> Result<Expr> {
        Ok(as_computed(self.cast(value, to)?))
    }

    pub fn cast(&self, value: Expr, to: &DataType) -> Result<Expr> {
        use DataType::*;
        let from = &self.type_of(&value)?;
        let body = match (from, to) {
            _ if from == to => return Ok(value),
            // DataFusion's optimiser moves its own casts across comparisons, which is right only for these.
            _ if is_lossless(from, to) => {
                return Ok(match &value {
                    Expr::Literal(constant, _) => {
                        constant.cast_to(to).map_or_else(|_| cast(value.clone(), to.clone()), lit)
                    }
                    _ => cast(value, to.clone()),
                });
            }
            (Utf8 | Utf8View, Date32 | Timestamp(..)) if let Some(template) = named_time(&value, to) => {
                return self.cast(self.expand(template, &[], &[])?, to);
            }
            (Timestamp(..), _) if to.is_numeric() => {
                let seconds =
                    if to.is_integer() { "unix_seconds(a)" } else { "CAST(unix_micros(a) AS DECIMAL(20)) * 0.000001" };
                return self.cast(self.expand(seconds, &[value], &[])?, to);
            }
            (_, Timestamp(..)) if from.is_numeric() => {
                let micros = if from.is_integer() {
                    "timestamp_micros(bigint(a) * 1000000)"
                } else {
                    "timestamp_micros(bigint(a * 1000000))"
                };
                return self.cast(self.expand(micros, &[value], &[])?, to);
            }
            (Interval(_), _) if to.is_numeric() => return self.cast(self.kernel("interval_days", vec![value])?, to),
            (Duration(_), _) if to.is_numeric() => {
                let seconds = if to.is_integer() { "a DIV 1000000" } else { "CAST(a AS DECIMAL(20)) * 0.000001" };
                return self.cast(self.expand(seconds, &[cast(value, Int64)], &[])?, to);
            }
            _ if !is_allowed(from, to) => {
                return Err(Error::new(format!("{} cannot be cast to {}", sql_name(from), sql_name(to))));
            }
            _ => convert::cast,
        };
        Ok(self.apply("cast", to.clone(), body, vec![value]))
    }
}

/// Hides that `value` is an integer literal, until the optimiser folds it.
pub fn as_computed(value: Expr) -> Expr {
    match value.as_literal().map(ScalarValue::data_type) {
        Some(integer) if integer.is_integer() => cast(value, integer),
        _ => value,
    }
}

/// The reverse of [`as_computed`].
pub fn as_literal(value: Expr) -> Expr {
    match value {
        Expr::Cast(it) if it.expr.as_literal().is_some_and(|own| own.data_type() == *it.field.data_type()) => *it.expr,
        other => other,
    }
}

/// The template for a constant such as `'today'`, as a value of type `to`.
fn named_time(value: &Expr, to: &DataType) -> Option<&'static str> {
    Some(match value.as_literal()?.try_as_str()??.trim().to_lowercase().as_str() {
        "epoch" if matches!(to, DataType::Timestamp(_, Some(_))) => "timestamp_micros(0)",
        "epoch" => "date('1970-01-01')",
        "now" => "now()",
        "today" => "current_date()",
        "tomorrow" => "date_add(current_date(), 1)",
        "yesterday" => "date_sub(current_date(), 1)",
        _ => return None,
    })
}

fn is_lossless(from: &DataType, to: &DataType) -> bool {
    use DataType::*;
    match (from, to) {
        (Null, _) => true,
        _ if from.is_string() => to.is_string(),
        (Int8 | Int16 | Int32 | Int64 | Float32, Float64) => true,
        (List(from), List(to)) => from.data_type() == to.data_type() || is_lossless(from.data_type(), to.data_type()),
        (Timestamp(from, Some(_)), Timestamp(to, Some(_))) => from == to,
        _ if from.is_signed_integer() && to.is_signed_integer() => digits(from) < digits(to),
        (_, Decimal128(..)) => {
            digits(from).zip(digits(to)).is_some_and(|((p1, s1), (p2, s2))| s1 <= s2 && p1 - s1 <= p2 - s2)
        }
        _ => false,
    }
}

fn is_allowed(from: &DataType, to: &DataType) -> bool {
    use DataType::*;
    let is_amount = |it: &DataType| it.is_numeric() || *it == Boolean;
    let is_time = |it: &DataType| matches!(it, Date32 | Date64 | Timestamp(..));
    let is_bytes =
        |it: &DataType| it.is_string() || matches!(it, Binary | BinaryView | LargeBinary | FixedSizeBinary(_));
    match (from, to) {
        (Null, _) => true,
        (List(from) | Map(from, _), List(to) | Map(to, _)) => is_allowed(from.data_type(), to.data_type()),
        (Struct(from), Struct(to)) => {
            from.len() == to.len() && from.iter().zip(to).all(|(from, to)| is_allowed(from.data_type(), to.data_type()))
        }
        (List(item), _) if to.is_string() => is_allowed(item.data_type(), to),
        (Interval(_) | Duration(_), Interval(_)) => true,
        _ if from.is_string() => is_amount(to) || is_time(to) || is_bytes(to),
        _ if to.is_string() => is_amount(from) || is_time(from) || is_bytes(from),
        _ => (is_amount(from) && is_amount(to)) || (is_time(from) && is_time(to)) || (is_bytes(from) && is_bytes(to)),
    }
}
