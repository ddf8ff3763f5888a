//! Type coercion: the common type of values of different types, by Spark's ANSI rules.

use std::sync::Arc;

use datafusion::arrow::datatypes::{DataType, Field, Fields};

use crate::sql::types::map_type;
use crate::types::{sql_name, timestamp};
use crate::{Error, Result};

pub const MAX_DIGITS: i32 = 38;

pub fn common_type(types: &[DataType], zone: &Arc<str>) -> Result<DataType> {
    types.iter().try_fold(DataType::Null, |so_far, next| {
        meet(&so_far, next, zone).ok_or_else(|| {
            Error::new(format!("{} and {} have no type in common", sql_name(&so_far), sql_name(next)))
                .with_help("cast one of them")
        })
    })
}

/// The precision and scale of the decimal that holds every value of an exact type.
pub fn digits(data_type: &DataType) -> Option<(i32, i32)> {
    Some(match data_type {
        DataType::Int8 | DataType::UInt8 => (3, 0),
        DataType::Int16 | DataType::UInt16 => (5, 0),
        DataType::Int32 | DataType::UInt32 => (10, 0),
        DataType::Int64 | DataType::UInt64 => (20, 0),
        &DataType::Decimal128(precision, scale) => (precision.into(), scale.into()),
        _ => return None,
    })
}

/// The decimal for a result of these digits. Past 38, it gives up fraction digits, but keeps `least_scale`.
pub fn decimal(precision: i32, scale: i32, least_scale: i32) -> DataType {
    let scale = scale.min((MAX_DIGITS - (precision - scale)).max(least_scale));
    DataType::Decimal128(precision.clamp(1, MAX_DIGITS) as u8, scale as i8)
}

fn meet(a: &DataType, b: &DataType, zone: &Arc<str>) -> Option<DataType> {
    use DataType::*;
    Some(match (a, b) {
        _ if (a.is_string() || *a == Null) && b.is_string() => Utf8View,
        _ if a == b => a.clone(),
        (Null, other) | (other, Null) => other.clone(),
        (_, text) if text.is_string() => return meet(b, a, zone),
        (text, other) if text.is_string() => match other {
            _ if other.is_integer() => Int64,
            _ if other.is_numeric() => Float64,
            Boolean | Date32 | Timestamp(..) | Binary => other.clone(),
            _ => return None,
        },
        _ if a.is_signed_integer() && b.is_signed_integer() => if digits(a) > digits(b) { a } else { b }.clone(),
        _ if a.is_integer() && b.is_integer() => Int64,
        _ if a.is_numeric() && b.is_numeric() => match digits(a).zip(digits(b)) {
            Some(((p1, s1), (p2, s2))) => decimal((p1 - s1).max(p2 - s2) + s1.max(s2), s1.max(s2), 0),
            None => Float64,
        },
        (Date32, clock @ Timestamp(_, None)) | (clock @ Timestamp(_, None), Date32) => clock.clone(),
        (Date32 | Timestamp(..), Date32 | Timestamp(..)) => timestamp(zone),
        (Interval(_) | Duration(_), Interval(_) | Duration(_)) => if matches!(a, Interval(_)) { a } else { b }.clone(),
        (Binary | BinaryView | LargeBinary, Binary | BinaryView | LargeBinary) => Binary,
        (List(a), List(b)) => DataType::new_list(meet(a.data_type(), b.data_type(), zone)?, true),
        (Struct(a), Struct(b)) if a.len() == b.len() => {
            let field = |(a, b): (&Arc<Field>, &Arc<Field>)| {
                Some(Field::new(a.name(), meet(a.data_type(), b.data_type(), zone)?, true))
            };
            Struct(a.iter().zip(b).map(field).collect::<Option<Fields>>()?)
        }
        (Map(..), Map(..)) if sql_name(a) == sql_name(b) => a.clone(),
        (Map(a, _), Map(b, _)) => {
            let (Struct(a), Struct(b)) = (a.data_type(), b.data_type()) else { return None };
            let key = meet(a[0].data_type(), b[0].data_type(), zone)?;
            // A cast could make two keys the same.
            let keeps = |own: &DataType| sql_name(own) == sql_name(&key) || (own.is_integer() && key.is_integer());
            if !keeps(a[0].data_type()) || !keeps(b[0].data_type()) {
                return None;
            }
            map_type(key, meet(a[1].data_type(), b[1].data_type(), zone)?)
        }
        _ => return None,
    })
}
