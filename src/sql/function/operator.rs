//! Literals and operators, with Spark's types and checked arithmetic.

use bigdecimal::{BigDecimal, ToPrimitive};
use datafusion::arrow::datatypes::DataType;
use datafusion::common::ScalarValue;
use datafusion::logical_expr::{Case, Expr, Operator, binary_expr, cast, lit};
use datafusion::sql::sqlparser::ast::BinaryOperator as Sql;

use super::Builder;
use super::cast::{as_computed, as_literal};
use super::coerce::{MAX_DIGITS, common_type, decimal, digits};
use super::kernel::{Body, arithmetic};
use crate::types::sql_name;
use crate::{Error, Result};

/// A number as written: INT, BIGINT or DECIMAL by its digits, DOUBLE with an exponent, or as its suffix says.
pub fn number(text: &str) -> Result<Expr> {
    let lower = text.to_ascii_lowercase();
    let bare = lower.trim_end_matches(|c: char| c.is_ascii_alphabetic());
    let exact = || {
        let value =
            bare.parse::<BigDecimal>().ok().filter(|it| it.fractional_digit_count().abs() <= MAX_DIGITS.into())?;
        let (value, scale) = value.with_scale(value.fractional_digit_count().max(0)).into_bigint_and_exponent();
        let value = value.to_i128()?;
        let precision = (value.unsigned_abs().checked_ilog10().unwrap_or(0) as i64 + 1).max(scale);
        (precision <= MAX_DIGITS.into()).then_some(ScalarValue::Decimal128(Some(value), precision as u8, scale as i8))
    };
    let value = match &lower[bare.len()..] {
        "y" => bare.parse::<i8>().ok().map(Into::into),
        "s" => bare.parse::<i16>().ok().map(Into::into),
        "l" => bare.parse::<i64>().ok().map(Into::into),
        "f" => bare.parse::<f32>().ok().filter(|it| it.is_finite()).map(Into::into),
        "bd" => exact(),
        suffix if suffix == "d" || bare.contains('e') => {
            bare.parse::<f64>().ok().filter(|it| it.is_finite()).map(Into::into)
        }
        _ => bare.parse::<i32>().map(Into::into).or_else(|_| bare.parse::<i64>().map(Into::into)).ok().or_else(exact),
    };
    value.map(lit).ok_or_else(|| Error::new(format!("the number {text} is out of range")))
}

impl Builder<'_> {
    pub fn binary(&self, op: &Sql, left: Expr, right: Expr) -> Result<Expr> {
        let operator = match op {
            Sql::Plus => return self.arithmetic(Operator::Plus, left, right),
            Sql::Minus => return self.arithmetic(Operator::Minus, left, right),
            Sql::Multiply => return self.arithmetic(Operator::Multiply, left, right),
            Sql::Divide => return self.arithmetic(Operator::Divide, left, right),
            Sql::Modulo => return self.arithmetic(Operator::Modulo, left, right),
            Sql::MyIntegerDivide => return self.arithmetic(Operator::IntegerDivide, left, right),
            Sql::StringConcat => return self.call("concat", vec![left, right]),
            Sql::PGBitwiseShiftLeft => return self.call("shiftleft", vec![left, right]),
            Sql::PGBitwiseShiftRight => return self.call("shiftright", vec![left, right]),
            Sql::And | Sql::Or => {
                let operator = if *op == Sql::And { Operator::And } else { Operator::Or };
                return Ok(binary_expr(self.condition(left)?, operator, self.condition(right)?));
            }
            Sql::Eq => Operator::Eq,
            Sql::NotEq => Operator::NotEq,
            Sql::Lt => Operator::Lt,
            Sql::LtEq => Operator::LtEq,
            Sql::Gt => Operator::Gt,
            Sql::GtEq => Operator::GtEq,
            Sql::Spaceship => Operator::IsNotDistinctFrom,
            Sql::BitwiseAnd => Operator::BitwiseAnd,
            Sql::BitwiseOr => Operator::BitwiseOr,
            Sql::BitwiseXor => Operator::BitwiseXor,
            Sql::PGRegexMatch => return Err(Error::new("weir has no operator `~`").with_help("write RLIKE")),
            other => return Err(Error::new(format!("weir has no operator `{other}`"))),
        };
        if matches!(operator, Operator::BitwiseAnd | Operator::BitwiseOr | Operator::BitwiseXor) {
            let types = [self.type_of(&left)?, self.type_of(&right)?];
            if !common_type(&types, self.zone).is_ok_and(|it| it.is_integer() || it.is_null()) {
                return Err(mismatch(operator, &types));
            }
        }
        let is_span = |value: &Expr| {
            self.type_of(value).is_ok_and(|it| matches!(it, DataType::Interval(_) | DataType::Duration(_)))
        };
        let mut operands =
            if is_span(&left) && is_span(&right) { vec![left, right] } else { self.unify(vec![left, right])? };
        let right = operands.remove(1);
        let left = operands.remove(0);
        Ok(binary_expr(self.comparable(left)?, operator, self.comparable(right)?))
    }

    /// `value` in a form that Arrow compares as Spark would: an interval by its length, and every NaN as the highest.
    pub fn comparable(&self, value: Expr) -> Result<Expr> {
        match (self.type_of(&value)?, &value) {
            (DataType::Interval(_), _) => self.kernel("interval_length", vec![value]),
            (DataType::Duration(_), _) => Ok(cast(value, DataType::Int64)),
            (DataType::Float64, Expr::BinaryExpr(_) | Expr::ScalarFunction(_)) => self.kernel("canonical", vec![value]),
            _ => Ok(value),
        }
    }

    fn condition(&self, value: Expr) -> Result<Expr> {
        match self.type_of(&value)? {
            it if it == DataType::Boolean || it.is_null() || it.is_string() => self.cast(value, &DataType::Boolean),
            other => Err(Error::new(format!("a condition is needed where there is {}", sql_name(&other)))),
        }
    }

    /// Casts `values` to the type that they have in common.
    pub fn unify(&self, values: Vec<Expr>) -> Result<Vec<Expr>> {
        let types = values.iter().map(|value| self.type_of(value)).collect::<Result<Vec<_>>>()?;
        let common = common_type(&types, self.zone)?;
        values.into_iter().map(|value| self.cast(value, &common)).collect()
    }

    pub fn case(&self, branches: Vec<(Expr, Expr)>, otherwise: Expr) -> Result<Expr> {
        let (conditions, mut results): (Vec<_>, Vec<_>) = branches.into_iter().unzip();
        results.push(otherwise);
        let mut results = self.unify(results)?;
        let otherwise = results.pop().map(Box::new);
        let branch = |(condition, result)| Ok((Box::new(self.condition(condition)?), Box::new(result)));
        Ok(Expr::Case(Case::new(
            None,
            conditions.into_iter().zip(results).map(branch).collect::<Result<_>>()?,
            otherwise,
        )))
    }

    pub fn negate(&self, value: Expr) -> Result<Expr> {
        let data_type = self.type_of(&value)?;
        let value = as_literal(value);
        Ok(match &value {
            Expr::Literal(constant, _) if let Ok(negated) = constant.arithmetic_negate() => as_computed(lit(negated)),
            _ if data_type.is_integer() => self.apply("negative", data_type, arithmetic::negate, vec![value]),
            _ => Expr::Negative(Box::new(value)),
        })
    }

    pub(super) fn arithmetic(&self, op: Operator, left: Expr, right: Expr) -> Result<Expr> {
        use DataType::*;
        let types = [self.type_of(&left)?, self.type_of(&right)?];
        if types.iter().any(|it| it.is_temporal()) {
            return self.time_arithmetic(op, left, right, &types);
        }
        let common = match common_type(&types, self.zone) {
            Ok(common) if common.is_numeric() => common,
            Ok(Null | Utf8View) => {
                if op == Operator::IntegerDivide {
                    Int64
                } else {
                    Float64
                }
            }
            _ => return Err(mismatch(op, &types)),
        };
        let common = match (op, common) {
            (_, Decimal128(..)) => return self.decimal_arithmetic(op, left, right),
            (Operator::Divide, _) => Float64,
            (Operator::IntegerDivide, common) if common.is_floating() => return Err(mismatch(op, &types)),
            (Operator::IntegerDivide, _) => Int64,
            (_, common) => common,
        };
        let left = self.cast(left, &common)?;
        let right = self.cast(as_literal(right), &common)?;
        let by_nonzero = || matches!(&right, Expr::Literal(value, _) if ScalarValue::new_zero(&common).is_ok_and(|zero| zero < *value));
        Ok(match op {
            Operator::Plus | Operator::Minus | Operator::Multiply if common.is_floating() => {
                binary_expr(left, op, right)
            }
            Operator::Divide | Operator::Modulo if by_nonzero() => binary_expr(left, op, right),
            Operator::IntegerDivide if by_nonzero() => binary_expr(left, Operator::Divide, right),
            _ => self.checked(op, common, left, right),
        })
    }

    pub(super) fn checked(&self, op: Operator, returns: DataType, left: Expr, right: Expr) -> Expr {
        let (name, body): (_, Body) = match op {
            Operator::Plus => ("add", arithmetic::add),
            Operator::Minus => ("subtract", arithmetic::subtract),
            Operator::Multiply => ("multiply", arithmetic::multiply),
            Operator::Modulo => ("mod", arithmetic::remainder),
            _ => ("divide", arithmetic::divide),
        };
        self.apply(name, returns, body, vec![left, right])
    }

    fn decimal_arithmetic(&self, op: Operator, left: Expr, right: Expr) -> Result<Expr> {
        // A whole literal counts with the digits that it has, and not with those of its type, unless it is a TINYINT.
        let operand = |value: &Expr| match value {
            Expr::Literal(
                constant @ (ScalarValue::Int16(Some(_)) | ScalarValue::Int32(Some(_)) | ScalarValue::Int64(Some(_))),
                _,
            ) => Ok((constant.to_string().trim_start_matches('-').len() as i32, 0)),
            _ => Ok::<_, Error>(digits(&self.type_of(value)?).unwrap_or((1, 0))),
        };
        let (p1, s1) = operand(&left)?;
        let (p2, s2) = operand(&right)?;
        let (precision, scale) = match op {
            Operator::Plus | Operator::Minus => ((p1 - s1).max(p2 - s2) + s1.max(s2) + 1, s1.max(s2)),
            Operator::Multiply => (p1 + p2 + 1, s1 + s2),
            Operator::Modulo => ((p1 - s1).min(p2 - s2) + s1.max(s2), s1.max(s2)),
            _ => (p1 - s1 + s2 + (s1 + p2 + 1).max(6), (s1 + p2 + 1).max(6)),
        };
        let returns = if op == Operator::IntegerDivide { DataType::Int64 } else { decimal(precision, scale, 6) };
        let result_scale = digits(&returns).map_or(0, |(_, scale)| scale);
        // Arrow cuts a quotient off four digits past its dividend's scale; one more than the result's is enough.
        let s1 = if op == Operator::Divide { s1.max(result_scale - 3) } else { s1 };
        let fits = precision <= MAX_DIGITS && matches!(op, Operator::Plus | Operator::Minus | Operator::Multiply);
        let exact = |value, precision: i32, scale: i32| {
            if fits {
                cast(value, DataType::Decimal128(precision as u8, scale as i8))
            } else {
                cast(value, DataType::Decimal256(76, scale as i8))
            }
        };
        Ok(self.checked(op, returns, exact(left, p1, s1), exact(right, p2, s2)))
    }
}

pub fn mismatch(op: Operator, [left, right]: &[DataType; 2]) -> Error {
    Error::new(format!("operator `{op}` does not take {} and {}", sql_name(left), sql_name(right)))
}
