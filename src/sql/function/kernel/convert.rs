//! The casts that can fail, or that Arrow does in another way than Spark.

use std::sync::Arc;

use bigdecimal::{BigDecimal, RoundingMode, ToPrimitive};
use chrono::{DateTime, Timelike};
use datafusion::arrow::array::{Array, ArrayRef, AsArray, ListArray, MapArray, StructArray};
use datafusion::arrow::compute::{CastOptions, cast_with_options};
use datafusion::arrow::datatypes::{DataType, Decimal128Type, DecimalType, TimeUnit};
use weir_decode::{TimeParser, parse_bool, parse_date, parse_float};

use super::Args;
use super::args::Output;
use crate::types::{UTC, sql_name};
use crate::{Error, Result};

pub fn relabel(args: &Args) -> Result<ArrayRef> {
    super::args::relabel(args.array(0).0, args.returns)
}

/// An array of structs to the array of one of their fields.
pub fn field_of_each(args: &Args) -> Result<ArrayRef> {
    let (_, offsets, rows, nulls) = args.array(0).0.as_list::<i32>().clone().into_parts();
    let (fields, columns) = rows.as_struct().flatten();
    let values = columns[fields.find(args.text(1)(0)).map_or(0, |it| it.0)].clone();
    let item = datafusion::arrow::datatypes::Field::new_list_field(values.data_type().clone(), true);
    Ok(Arc::new(ListArray::try_new(item.into(), offsets, values, nulls)?))
}

pub fn cast(args: &Args) -> Result<ArrayRef> {
    use DataType::*;
    let values = args.array(0).0;
    let inner = |values: &ArrayRef, to: &DataType| cast(&args.of(values.clone(), to));
    let arrow =
        |to: &DataType| cast_with_options(values, to, &CastOptions { safe: args.lenient, ..CastOptions::default() });
    Ok(match (values.data_type(), args.returns) {
        (from, to) if from == to => values.clone(),
        (Utf8View, to) if !to.is_string() && *to != Binary => from_text(args)?,
        (Utf8 | LargeUtf8, _) => inner(&arrow(&Utf8View)?, args.returns)?,
        (Float32 | Float64, Decimal128(..)) => inner(&inner(values, &Utf8View)?, args.returns)?,
        (Float32, Utf8View) => float_text(args, args.native::<f32>(0))?,
        (Float64, Utf8View) => float_text(args, args.native::<f64>(0))?,
        (Timestamp(TimeUnit::Microsecond, zone), Utf8View) => timestamp_text(args, zone.is_some())?,
        (List(_), Utf8View) => {
            let lists = inner(values, &DataType::new_list(Utf8View, true))?;
            let args = args.of(lists, args.returns);
            let items = |list: ArrayRef| {
                list.as_string_view().iter().map(|it| it.unwrap_or("null")).collect::<Vec<_>>().join(", ")
            };
            args.map(|row| Ok(Some(format!("[{}]", items(args.list(0)(row))))))?
        }
        (List(_), List(item)) => {
            let (_, offsets, items, nulls) = values.as_list::<i32>().clone().into_parts();
            Arc::new(ListArray::try_new(item.clone(), offsets, inner(&items, item.data_type())?, nulls)?)
        }
        (Map(..), Map(entry, sorted)) => {
            let (_, offsets, entries, nulls, _) = values.as_map().clone().into_parts();
            let entries = inner(&(Arc::new(entries) as ArrayRef), entry.data_type())?;
            Arc::new(MapArray::try_new(entry.clone(), offsets, entries.as_struct().clone(), nulls, *sorted)?)
        }
        (Struct(_), Struct(fields)) => {
            let columns =
                values.as_struct().columns().iter().zip(fields).map(|(values, field)| inner(values, field.data_type()));
            Arc::new(StructArray::try_new(fields.clone(), columns.collect::<Result<_>>()?, values.nulls().cloned())?)
        }
        (_, to) => arrow(to).map_err(|error| match to.is_numeric() {
            true => Error::new(format!("overflow in a cast to {}: {}", sql_name(to), Error::from(error).message()))
                .with_help(WAY_OUT),
            false => error.into(),
        })?,
    })
}

const WAY_OUT: &str = "use try_cast, which gives NULL for such values";

fn from_text(args: &Args) -> Result<ArrayRef> {
    fn each<T: Output>(args: &Args, mut parse: impl FnMut(&str) -> Option<T>) -> Result<ArrayRef> {
        let text = args.text(0);
        let misfit =
            |text| Error::new(format!("'{text}' cannot be cast to {}", sql_name(args.returns))).with_help(WAY_OUT);
        args.map(|row| parse(text(row).trim_ascii()).map(Some).ok_or_else(|| misfit(text(row))))
    }
    // Spark takes a year, or a year and month, for its first day.
    let first_day =
        |text: &str| parse_date(format!("{text}{}", if text.len() == 4 { "-1-1" } else { "-1" }).as_bytes(), None);
    match args.returns {
        DataType::Boolean => each(args, |text| parse_bool(text.as_bytes())),
        DataType::Int8 => each(args, |text| text.parse::<i8>().ok()),
        DataType::Int16 => each(args, |text| text.parse::<i16>().ok()),
        DataType::Int32 => each(args, |text| text.parse::<i32>().ok()),
        DataType::Int64 => each(args, |text| text.parse::<i64>().ok()),
        DataType::Float32 => each(args, |text| parse_float::<f32>(text.as_bytes()).or_else(|| text.parse().ok())),
        DataType::Float64 => each(args, |text| parse_float::<f64>(text.as_bytes()).or_else(|| text.parse().ok())),
        &DataType::Decimal128(precision, scale) => each(args, |text| {
            let rounded = || {
                let value = text.parse::<BigDecimal>().ok().filter(|it| it.fractional_digit_count().abs() < 1000)?;
                value.with_scale_round(scale.into(), RoundingMode::HalfUp).into_bigint_and_exponent().0.to_i128()
            };
            let value = weir_decode::parse_scaled(text.as_bytes(), scale).or_else(rounded)?;
            Decimal128Type::is_valid_decimal_precision(value, precision).then_some(value)
        }),
        DataType::Date32 => each(args, |text| {
            let day = || {
                text.split([' ', 'T'])
                    .next()
                    .and_then(|day| parse_date(day.as_bytes(), None).or_else(|| first_day(day)))
            };
            parse_date(text.as_bytes(), None).or_else(day).filter(|_| text.as_bytes().get(4) != Some(&b'/'))
        }),
        DataType::Timestamp(_, zone) => {
            let mut parser = TimeParser::new(zone.as_deref().unwrap_or(UTC).parse()?, None);
            each(args, |text| {
                let completed = || ["-1-1", "-1", ":00"].map(|rest| format!("{text}{rest}"));
                let time = parser
                    .parse(text.as_bytes())
                    .or_else(|| completed().iter().find_map(|it| parser.parse(it.as_bytes())));
                time.filter(|_| text.as_bytes().get(4) != Some(&b'/'))
            })
        }
        other => Err(Error::new(format!("STRING cannot be cast to {}", sql_name(other)))),
    }
}

/// Prints as Java does: plainly from 0.001 up to ten million, and otherwise like `1.0E7`.
fn float_text<F: Into<f64> + Copy + std::fmt::Display + std::fmt::UpperExp>(
    args: &Args,
    value: impl Fn(usize) -> F,
) -> Result<ArrayRef> {
    args.map(|row| {
        let (value, size) = (value(row), value(row).into().abs());
        let text = if size == 0.0 || (1e-3..1e7).contains(&size) { value.to_string() } else { format!("{value:E}") };
        Ok(Some(match text.split_once('E') {
            _ if !size.is_finite() => text.replace("inf", "Infinity"),
            _ if text.contains('.') => text,
            Some((digit, power)) => format!("{digit}.0E{power}"),
            None => text + ".0",
        }))
    })
}

fn timestamp_text(args: &Args, in_zone: bool) -> Result<ArrayRef> {
    let micros = args.native::<i64>(0);
    args.map(|row| {
        let time = DateTime::from_timestamp_micros(micros(row)).ok_or_else(super::time::out_of_range)?;
        let time = if in_zone { time.with_timezone(&args.zone).naive_local() } else { time.naive_utc() };
        let text = time.to_string();
        Ok(Some(if time.nanosecond() == 0 { text } else { text.trim_end_matches('0').to_owned() }))
    })
}
