//! The SQL types of a binary format's columns, in one file and over several.

use std::sync::Arc;

use datafusion::arrow::datatypes::{DataType, Field, Fields, TimeUnit};

use crate::formats::adapt::field_for;
use crate::sql::common_type;
use crate::types::timestamp;
use crate::{Error, Result};

/// The SQL type that holds a stored column of `data_type`.
pub fn column_type(data_type: &DataType, zone: &Arc<str>) -> DataType {
    use DataType::*;
    match data_type {
        Null | Utf8 | LargeUtf8 | Time32(_) | Time64(_) => Utf8View,
        UInt8 => Int16,
        UInt16 => Int32,
        UInt32 => Int64,
        UInt64 => Decimal128(20, 0),
        Float16 => Float32,
        &(Decimal32(precision, scale) | Decimal64(precision, scale)) => Decimal128(precision, scale),
        LargeBinary | FixedSizeBinary(_) => Binary,
        Timestamp(_, None) => Timestamp(TimeUnit::Microsecond, None),
        Timestamp(_, Some(_)) => timestamp(zone),
        List(item) => DataType::new_list(column_type(item.data_type(), zone), true),
        Struct(fields) => {
            Struct(fields.iter().map(|it| Field::new(it.name(), column_type(it.data_type(), zone), true)).collect())
        }
        Map(entry, _) if let Struct(pair) = entry.data_type() => {
            map_type(column_type(pair[0].data_type(), zone), column_type(pair[1].data_type(), zone))
        }
        other => other.clone(),
    }
}

fn map_type(key: DataType, value: DataType) -> DataType {
    let key = Field::new("key", key, false);
    let value = Field::new("value", value, true);
    Field::new_map("", "entries", key, value, false, true).data_type().clone()
}

/// The fields that are `known` from other files, joined by name with those of one more.
pub fn merge_fields(known: &Fields, more: &Fields, zone: &Arc<str>) -> Result<Fields> {
    let mut merged = Vec::new();
    let mut is_known = vec![false; more.len()];
    for field in known {
        let Some(index) = field_for(field.name(), known, more)? else {
            merged.push(field.clone());
            continue;
        };
        is_known[index] = true;
        let data_type = merge_types(field.data_type(), more[index].data_type(), zone).map_err(|error| {
            Error::new(format!("the files differ in `{}`: {}", field.name(), error.message()))
                .with_help("declare the table's columns")
        })?;
        merged.push(Field::new(field.name(), data_type, true).into());
    }
    merged.extend(more.iter().zip(is_known).filter(|(_, is_known)| !is_known).map(|(field, _)| field.clone()));
    Ok(merged.into())
}

fn merge_types(one: &DataType, other: &DataType, zone: &Arc<str>) -> Result<DataType> {
    use DataType::*;
    Ok(match (one, other) {
        _ if one == other => one.clone(),
        (Null, typed) | (typed, Null) => typed.clone(),
        (Struct(known), Struct(more)) => Struct(merge_fields(known, more, zone)?),
        (List(one), List(other)) => DataType::new_list(merge_types(one.data_type(), other.data_type(), zone)?, true),
        (Map(one, _), Map(other, _)) if let (Struct(one), Struct(other)) = (one.data_type(), other.data_type()) => {
            let part = |index: usize| merge_types(one[index].data_type(), other[index].data_type(), zone);
            map_type(part(0)?, part(1)?)
        }
        _ => common_type(&[column_type(one, zone), column_type(other, zone)], zone)?,
    })
}
