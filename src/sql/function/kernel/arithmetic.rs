//! Arithmetic that fails where it would wrap, and other functions of numbers.

use std::sync::Arc;

use bigdecimal::{BigDecimal, RoundingMode};
use datafusion::arrow::array::{
    Array, ArrayRef, ArrowNativeTypeOp, AsArray, Datum, Scalar, StringViewArray, new_null_array,
};
use datafusion::arrow::compute::kernels::numeric;
use datafusion::arrow::compute::{cast, concat};
use datafusion::arrow::datatypes::*;
use datafusion::arrow::error::ArrowError;

use super::args::Output;
use super::{Args, Entry, Returns, convert};
use crate::types::{DAY, sql_name};
use crate::{Error, Result};

/// The most items or characters that a function makes from a count.
const MAX_ITEMS: i64 = 100_000_000;

pub const KERNELS: &[Entry] = &[
    ("canonical", Returns::Double, |args| {
        // The optimiser tries conditions on untyped NULLs, and takes their sum for an integer.
        let values = cast(args.array(0).0, &DataType::Float64)?;
        Ok(Arc::new(values.as_primitive::<Float64Type>().unary::<_, Float64Type>(canonical)))
    }),
    // DataFusion's `array_length` allocates an array for each row.
    ("array_length", Returns::Unsigned, |args| {
        let (lists, is_constant) = args.array(0);
        let length = |row| Some(i64::from(lists.as_list_opt::<i32>()?.value_length(if is_constant { 0 } else { row })));
        args.map(|row| Ok(length(row)))
    }),
    ("conv", Returns::Text, conv),
    ("element_index", Returns::BigInt, |args| {
        let index = args.native::<i32>(0);
        let size = args.native::<i32>(1);
        args.map(|row| match index(row) {
            0 => Err(Error::new("element_at counts from 1")),
            index if index.unsigned_abs() <= size(row).unsigned_abs() => Ok(Some(i64::from(index))),
            _ => Err(Error::new(format!("the index is out of bounds for an array of {}", size(row)))
                .with_help("use try_element_at or get, which give NULL")),
        })
    }),
    ("interval_days", Returns::Int, |args| {
        args.map(|row| match args.native::<IntervalMonthDayNano>(0)(row) {
            IntervalMonthDayNano { months: 0, days, nanoseconds: 0 } => Ok(Some(days)),
            _ => Err(Error::new("only an interval of days can be cast to a number").with_help("use timestampdiff")),
        })
    }),
    ("interval_within_range", Returns::Item, |args| {
        let interval = args.native::<IntervalMonthDayNano>(0);
        args.map(|row| within_range(interval(row)).map(Some).ok_or_else(|| overflow(args)))
    }),
    ("interval_length", Returns::BigInt, |args| {
        let interval = args.native::<IntervalMonthDayNano>(0);
        let days = |it: IntervalMonthDayNano| i64::from(it.months) * 30 + i64::from(it.days);
        args.map(|row| {
            Ok(Some(days(interval(row)).saturating_mul(DAY).saturating_add(interval(row).nanoseconds / 1000)))
        })
    }),
    ("listed", Returns::Boolean, |args| Ok(args.array(0).0.clone())),
    ("log1p", Returns::Double, |args| double(args, |value| (value > -1.0 || value.is_nan()).then(|| value.ln_1p()))),
    ("modest", Returns::BigInt, |args| {
        let count = args.native::<i32>(0);
        args.map(|row| modest(count(row).into()).map(Some))
    }),
    ("narrow_sum", Returns::BigInt, |args| {
        let sum = args.native::<i128>(0);
        args.map(|row| i64::try_from(sum(row)).map(Some).map_err(|_| overflow(args)))
    }),
    ("ordered", Returns::BigInt, |args| {
        let bits = |value: f64| flip_negative(canonical(value).to_bits() as i64);
        Ok(Arc::new(args.array(0).0.as_primitive::<Float64Type>().unary::<_, Int64Type>(bits)))
    }),
    ("pow", Returns::Double, |args| {
        let base = args.native::<f64>(0);
        let power = args.native::<f64>(1);
        args.map(|row| {
            // C takes these powers of 1 and -1 for 1, and Java does not.
            let is_undefined = base(row).abs() == 1.0 && !power(row).is_finite();
            Ok(Some(if is_undefined { f64::NAN } else { base(row).powf(power(row)) }))
        })
    }),
    ("sequence_step", Returns::BigInt, |args| {
        let [start, stop, step] = [0, 1, 2].map(|at| args.native::<i64>(at));
        args.map(|row| match (i128::from(stop(row)) - i128::from(start(row)), i128::from(step(row))) {
            (0, _) => Ok(Some(1)),
            (distance, by) if distance.signum() == by.signum() => {
                modest((distance / by).min(i64::MAX.into()) as i64).map(|_| Some(step(row)))
            }
            _ => Err(Error::new("the step of a sequence does not lead to its end")),
        })
    }),
    ("signum", Returns::Double, |args| double(args, |value| Some(if value == 0.0 { value } else { value.signum() }))),
    ("sqrt", Returns::Double, |args| double(args, |value| Some(if value < 0.0 { f64::NAN } else { value.sqrt() }))),
    ("unordered", Returns::Double, |args| {
        Ok(Arc::new(
            args.array(0)
                .0
                .as_primitive::<Int64Type>()
                .unary::<_, Float64Type>(|bits| f64::from_bits(flip_negative(bits) as u64)),
        ))
    }),
    ("whole_days", Returns::Item, |args| Ok(args.array(0).0.clone())),
    ("widen", Returns::Wide, |args| {
        let values = cast(args.array(0).0, &DataType::Int64)?;
        let wide = values.as_primitive::<Int64Type>().unary::<_, Decimal128Type>(i128::from);
        Ok(Arc::new(wide.with_data_type(args.returns.clone())))
    }),
    ("width_bucket", Returns::BigInt, |args| {
        let [value, first, last] = [0, 1, 2].map(|at| args.native::<f64>(at));
        let count = args.native::<i64>(3);
        args.map(|row| {
            let span = last(row) - first(row);
            let count = count(row);
            let position = count as f64 * (value(row) - first(row)) / span;
            let valid = (1..i64::MAX).contains(&count) && span != 0.0 && span.is_finite() && !position.is_nan();
            Ok(valid.then(|| (position.floor() as i64).clamp(-1, count) + 1))
        })
    }),
];

/// Maps every NaN to one NaN, and `-0.0` to `0.0`.
fn canonical(value: f64) -> f64 {
    if value.is_nan() { f64::NAN } else { value + 0.0 }
}

/// Turns a float's bits into an integer that sorts as it does, and back.
fn flip_negative(bits: i64) -> i64 {
    bits ^ ((bits >> 63) as u64 >> 1) as i64
}

fn modest(count: i64) -> Result<i64> {
    (count <= MAX_ITEMS)
        .then_some(count.max(0))
        .ok_or_else(|| Error::new(format!("a count of {count} is past the limit of 100 million")))
}

fn double(args: &Args, each: impl Fn(f64) -> Option<f64>) -> Result<ArrayRef> {
    let value = args.native::<f64>(0);
    args.map(|row| Ok(each(value(row))))
}

fn overflow(args: &Args) -> Error {
    Error::new(format!("arithmetic overflow: the result does not fit {}", sql_name(args.returns)))
        .with_help("cast to a wider type, or use try_add, try_multiply or try_sum, which give NULL")
}

pub fn by_zero() -> Error {
    Error::new("division by zero").with_help("use try_divide or try_mod, which give NULL")
}

/// Applies one of Arrow's checked kernels, and fits the result to the type that Spark gives.
fn checked(args: &Args, kernel: fn(&dyn Datum, &dyn Datum) -> Result<ArrayRef, ArrowError>) -> Result<ArrayRef> {
    let rows = |start: usize, count: usize| {
        let operand = |at| -> Box<dyn Datum> {
            match args.array(at) {
                (constant, true) => Box::new(Scalar::new(constant.clone())),
                (values, false) => Box::new(values.slice(start, count)),
            }
        };
        match kernel(&*operand(0), &*operand(1)) {
            Ok(result) => convert::cast(&args.of(result, args.returns)).map_err(|_| overflow(args)),
            Err(ArrowError::DivideByZero) => Err(by_zero()),
            Err(_) => Err(overflow(args)),
        }
    };
    match rows(0, args.rows) {
        Err(_) if args.lenient => {
            let each: Vec<_> =
                (0..args.rows).map(|row| rows(row, 1).unwrap_or_else(|_| new_null_array(args.returns, 1))).collect();
            Ok(concat(&each.iter().map(AsRef::as_ref).collect::<Vec<_>>())?)
        }
        result => result,
    }
}

pub fn add(args: &Args) -> Result<ArrayRef> {
    checked(args, numeric::add)
}

pub fn subtract(args: &Args) -> Result<ArrayRef> {
    checked(args, numeric::sub)
}

pub fn multiply(args: &Args) -> Result<ArrayRef> {
    checked(args, numeric::mul)
}

pub fn divide(args: &Args) -> Result<ArrayRef> {
    if args.returns.is_floating() { by_nonzero(args, |a, b| a / b) } else { checked(args, numeric::div) }
}

pub fn remainder(args: &Args) -> Result<ArrayRef> {
    if *args.returns == DataType::Float64 { by_nonzero(args, |a, b| a % b) } else { checked(args, numeric::rem) }
}

fn by_nonzero(args: &Args, each: impl Fn(f64, f64) -> f64) -> Result<ArrayRef> {
    let dividend = args.native::<f64>(0);
    let divisor = args.native::<f64>(1);
    args.map(|row| if divisor(row) == 0.0 { Err(by_zero()) } else { Ok(Some(each(dividend(row), divisor(row)))) })
}

pub fn negate(args: &Args) -> Result<ArrayRef> {
    numeric::neg(args.array(0).0).map_err(|_| overflow(args))
}

/// The absolute value of a signed integer.
pub fn absolute(args: &Args) -> Result<ArrayRef> {
    fn each<T: ArrowNativeTypeOp + Output>(args: &Args) -> Result<ArrayRef> {
        let value = args.native::<T>(0);
        let absolute = |value: T| if value.is_lt(T::ZERO) { value.neg_checked() } else { Ok(value) };
        args.map(|row| absolute(value(row)).map(Some).map_err(|_| overflow(args)))
    }
    match args.returns {
        DataType::Int8 => each::<i8>(args),
        DataType::Int16 => each::<i16>(args),
        DataType::Int32 => each::<i32>(args),
        _ => each::<i64>(args),
    }
}

/// Spark counts the days and the time of an interval in microseconds, in 64 bits.
fn within_range(interval: IntervalMonthDayNano) -> Option<IntervalMonthDayNano> {
    i64::from(interval.days).checked_mul(DAY)?.checked_add(interval.nanoseconds / 1000).map(|_| interval)
}

pub fn scale_interval(args: &Args) -> Result<ArrayRef> {
    let interval = args.native::<IntervalMonthDayNano>(0);
    let count = args.native::<i32>(1);
    let times = |count: i32| IntervalMonthDayNano::new(count, count, count.into());
    args.map(|row| {
        interval(row).checked_mul(times(count(row))).and_then(within_range).map(Some).ok_or_else(|| overflow(args))
    })
}

/// Rounds the decimal digits that a number prints with, as Java's `BigDecimal` does.
pub fn round(args: &Args) -> Result<ArrayRef> {
    let values = args.array(0).0;
    let scale = args.native::<i32>(1)(0);
    if values.data_type().is_integer() && scale >= 0 {
        return Ok(values.clone());
    }
    // A FLOAT is rounded by the digits that it has as a DOUBLE.
    let values = &if values.data_type().is_floating() { cast(values, &DataType::Float64)? } else { values.clone() };
    let mode = match args.text(2)(0) {
        "half even" => RoundingMode::HalfEven,
        "ceiling" => RoundingMode::Ceiling,
        "floor" => RoundingMode::Floor,
        _ => RoundingMode::HalfUp,
    };
    let exactly = |text: &str| {
        text.parse::<BigDecimal>()
            .map_or(text.to_owned(), |it| it.with_scale_round(scale.into(), mode).to_plain_string())
    };
    if let (Some(doubles), 0..=15) = (values.as_primitive_opt::<Float64Type>(), scale) {
        let factor = 10_f64.powi(scale);
        // Only a value that lands next to a tie needs its digits looked at.
        let rounded = doubles.unary::<_, Float64Type>(|value| match value * factor {
            scaled if scaled.abs() < 1e9 && (scaled.fract().abs() - 0.5).abs() > 1e-5 => scaled.round() / factor + 0.0,
            _ => exactly(&value.to_string()).parse().unwrap_or(value),
        });
        return Ok(cast(&rounded, args.returns)?);
    }
    let texts = cast(values, &DataType::Utf8View)?;
    let rounded: StringViewArray = texts.as_string_view().iter().map(|text| text.map(exactly)).collect();
    convert::cast(&args.of(Arc::new(rounded), args.returns)).map_err(|_| overflow(args))
}

fn conv(args: &Args) -> Result<ArrayRef> {
    let text = args.text(0);
    let from = args.native::<i32>(1);
    let to = args.native::<i32>(2);
    args.map(|row| {
        let text = text(row).trim();
        let from = from(row);
        let base = to(row).unsigned_abs();
        if !(2..=36).contains(&from) || !(2..=36).contains(&base) || text.is_empty() {
            return Ok(None);
        }
        let mut digits = text.trim_start_matches('-').chars().map_while(|digit| digit.to_digit(from as u32));
        let size = digits.try_fold(0_u64, |value, digit| value.checked_mul(from as u64)?.checked_add(digit.into()));
        let size = size.ok_or_else(|| Error::new("arithmetic overflow: the number does not fit 64 bits"))?;
        let value = if text.starts_with('-') { size.wrapping_neg() } else { size };
        let is_negative = to(row) < 0 && (value as i64) < 0;
        let size = if is_negative { value.wrapping_neg() } else { value };
        let quotients = std::iter::successors(Some(size), |rest| Some(rest / u64::from(base)).filter(|&rest| rest > 0));
        let digits = quotients
            .filter_map(|rest| char::from_digit((rest % u64::from(base)) as u32, base))
            .chain(is_negative.then_some('-'));
        Ok(Some(digits.collect::<String>().to_uppercase().chars().rev().collect::<String>()))
    })
}
