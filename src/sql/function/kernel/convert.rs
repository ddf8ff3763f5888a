//! The casts that can fail, or that Arrow does in another way than Spark.

use std::fmt::{Display, UpperExp};
use std::sync::Arc;

use chrono::{DateTime, NaiveDate, Timelike};
use datafusion::arrow::array::timezone::Tz;
use datafusion::arrow::array::{Array, ArrayRef, AsArray, BooleanArray, ListArray, MapArray, StructArray};
use datafusion::arrow::compute::{CastOptions, cast_with_options, nullif};
use datafusion::arrow::datatypes::{DataType, Float64Type, TimeUnit};
use weir_decode::local_to_utc;

use super::Args;
use super::from_text::from_text;
use super::time::out_of_range;
use super::zone::{has_clock_changes, local, wall_clock};
use crate::types::sql_name;
use crate::{Error, Result};

pub fn relabel(args: &Args) -> Result<ArrayRef> {
    super::args::relabel(args.array(0).0, args.returns)
}

/// Extracts one field from each struct in an array.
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
        (Float32, Decimal128(..)) => inner(&arrow(&Float64)?, args.returns)?,
        (Float64, Decimal128(..)) => {
            let is_not_finite = BooleanArray::from_unary(values.as_primitive::<Float64Type>(), |it| !it.is_finite());
            inner(&inner(&nullif(values, &is_not_finite)?, &Utf8View)?, args.returns)?
        }
        (Float32, Utf8View) => float_text(args, args.native::<f32>(0))?,
        (Float64, Utf8View) => float_text(args, args.native::<f64>(0))?,
        (Timestamp(TimeUnit::Microsecond, zone), Utf8View) => timestamp_text(args, zone.is_some())?,
        (Timestamp(TimeUnit::Microsecond, Some(zone)), Timestamp(TimeUnit::Microsecond, None)) => {
            wall_clock(args, &zone.parse()?)?
        }
        (Timestamp(TimeUnit::Microsecond, Some(zone)), Date32) if has_clock_changes(zone) => {
            local_dates(args, &zone.parse()?)?
        }
        (Date32 | Timestamp(TimeUnit::Microsecond, None), Timestamp(TimeUnit::Microsecond, Some(zone)))
            if has_clock_changes(zone) =>
        {
            instants(args, &zone.parse()?)?
        }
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
        (_, to) => arrow(to).map_err(|error| {
            if to.is_numeric() {
                Error::new(format!("overflow in a cast to {}: {}", sql_name(to), Error::from(error).message()))
                    .with_help(TRY_CAST_HELP)
            } else {
                error.into()
            }
        })?,
    })
}

pub const TRY_CAST_HELP: &str = "use try_cast, which gives NULL for such values";

fn local_dates(args: &Args, zone: &Tz) -> Result<ArrayRef> {
    let micros = args.native::<i64>(0);
    args.map(|row| Ok(Some(local(micros(row), zone)?.date().to_epoch_days())))
}

/// Converts local dates or times in `zone` to instants. Arrow's cast fails on times that are skipped or repeated.
fn instants(args: &Args, zone: &Tz) -> Result<ArrayRef> {
    let instant = |wall_clock: Option<_>| Ok(Some(local_to_utc(wall_clock.ok_or_else(out_of_range)?, zone)));
    if *args.array(0).0.data_type() == DataType::Date32 {
        let days = args.native::<i32>(0);
        return args.map(|row| instant(NaiveDate::from_epoch_days(days(row)).map(Into::into)));
    }
    let micros = args.native::<i64>(0);
    args.map(|row| instant(DateTime::from_timestamp_micros(micros(row)).map(|it| it.naive_utc())))
}

fn float_text<F: Into<f64> + Copy + Display + UpperExp>(args: &Args, value: impl Fn(usize) -> F) -> Result<ArrayRef> {
    args.map(|row| Ok(Some(java_float_text(value(row)))))
}

/// Prints as Java does: plainly from 0.001 up to ten million, and otherwise like `1.0E7`.
pub fn java_float_text<F: Into<f64> + Copy + Display + UpperExp>(value: F) -> String {
    let size = value.into().abs();
    let text = if size == 0.0 || (1e-3..1e7).contains(&size) { value.to_string() } else { format!("{value:E}") };
    match text.split_once('E') {
        _ if !size.is_finite() => text.replace("inf", "Infinity"),
        _ if text.contains('.') => text,
        Some((digit, power)) => format!("{digit}.0E{power}"),
        None => text + ".0",
    }
}

fn timestamp_text(args: &Args, in_zone: bool) -> Result<ArrayRef> {
    let micros = args.native::<i64>(0);
    let zone = if in_zone { args.zone } else { crate::types::UTC.parse()? };
    args.map(|row| {
        let time = local(micros(row), &zone)?;
        let text = time.to_string();
        Ok(Some(if time.nanosecond() == 0 { text } else { text.trim_end_matches('0').to_owned() }))
    })
}
