//! Arrays, maps and structs inside a cell: as JSON, or between Hive's separators.

use std::sync::Arc;

use datafusion::arrow::array::{ArrayRef, AsArray, ListArray, MapArray, StructArray};
use datafusion::arrow::buffer::{NullBuffer, OffsetBuffer};
use datafusion::arrow::datatypes::{DataType, Fields};
use serde_json::Value;
use weir_decode::{BadRecord, Decoded, Fault, Notation};

use super::adapt::from_text;
use super::{Format, Kind};
use crate::Result;

/// Turns the nested columns among `fields`, which were decoded as text, into their own types.
/// Where those were guessed, tells of a key that they lack.
pub fn parse_columns(decoded: &mut Decoded, fields: &Fields, format: &Format) -> Result<Option<String>> {
    let (bad_before, mut stranger) = (decoded.bad.len(), None);
    for (column, field) in fields.iter().enumerate().filter(|(_, field)| field.data_type().is_nested()) {
        let texts = decoded.columns[column].as_string_view().clone();
        let parse = |text: &str| match format.kind {
            Kind::Hive => split(text, field.data_type(), &hive_separators(format)),
            _ => serde_json::from_str(text).unwrap_or_else(|_| text.into()),
        };
        let values: Vec<Value> = texts.iter().map(|text| text.map_or(Value::Null, parse)).collect();
        if format.notation.is_guessed && stranger.is_none() {
            stranger = values.iter().find_map(|value| unknown_key(value, field.data_type())).cloned();
        }
        let (array, misfits) = json_to_array(&values.iter().collect::<Vec<_>>(), field.data_type())?;
        decoded.columns[column] = array;
        decoded.bad.extend(misfits.into_iter().map(|row| BadRecord {
            span: decoded.rows[row],
            fault: Fault::Misfit { column, value: texts.value(row).into() },
        }));
    }
    if decoded.bad.len() > bad_before {
        decoded.drop_bad_rows()?;
    }
    Ok(stranger.map(|key| format!("it has a key `{key}`")))
}

fn unknown_key<'a>(value: &'a Value, data_type: &DataType) -> Option<&'a String> {
    match (value, data_type) {
        (Value::Array(items), DataType::List(item)) => items.iter().find_map(|it| unknown_key(it, item.data_type())),
        (Value::Object(object), DataType::Struct(fields)) => object.iter().find_map(|(key, value)| {
            let field = fields.iter().find(|field| field.name().eq_ignore_ascii_case(key));
            field.map_or(Some(key), |field| unknown_key(value, field.data_type()))
        }),
        _ => None,
    }
}

/// The separator for each level of nesting.
pub fn hive_separators(format: &Format) -> Vec<char> {
    format.separators.into_iter().chain(4..=8).map(char::from).collect()
}

fn split(text: &str, data_type: &DataType, separators: &[char]) -> Value {
    let parts = |separator| text.split(separator).filter(|_| !text.is_empty());
    match (data_type, separators) {
        _ if text == "\\N" => Value::Null,
        (DataType::List(item), [own, deeper @ ..]) => {
            parts(*own).map(|part| split(part, item.data_type(), deeper)).collect()
        }
        (DataType::Struct(fields), [own, deeper @ ..]) if parts(*own).count() <= fields.len() => parts(*own)
            .zip(fields)
            .map(|(part, field)| (field.name(), split(part, field.data_type(), deeper)))
            .collect(),
        (DataType::Map(entry, _), [own, pairing, deeper @ ..]) if let DataType::Struct(pair) = entry.data_type() => {
            let entries = parts(*own).map(|part| part.split_once(*pairing).unwrap_or((part, "\\N")));
            entries.map(|(key, value)| (key, split(value, pair[1].data_type(), deeper))).collect()
        }
        _ => text.into(),
    }
}

/// The reverse of [`split`], for a value as JSON has it. `None` if its text holds a separator.
pub fn join(value: &Value, data_type: &DataType, separators: &[char], all: &[char]) -> Option<String> {
    let (parts, own): (Option<Vec<String>>, _) = match (value, data_type, separators) {
        (Value::Null, ..) => return Some("\\N".into()),
        (Value::Array(items), DataType::List(item), [own, deeper @ ..]) => {
            (items.iter().map(|value| join(value, item.data_type(), deeper, all)).collect(), own)
        }
        (Value::Object(object), DataType::Struct(fields), [own, deeper @ ..]) => (
            object.values().zip(fields).map(|(value, field)| join(value, field.data_type(), deeper, all)).collect(),
            own,
        ),
        (Value::Object(object), DataType::Map(entry, _), [own, pairing, deeper @ ..])
            if let DataType::Struct(pair) = entry.data_type() =>
        {
            let entry = |(key, value): (&String, _)| {
                Some(format!("{key}{pairing}{}", join(value, pair[1].data_type(), deeper, all)?))
                    .filter(|_| !key.contains(all))
            };
            (object.iter().map(entry).collect(), own)
        }
        _ => return Some(scalar_text(value)).filter(|text| !text.contains(&all[..all.len() - separators.len()])),
    };
    Some(parts?.join(&own.to_string()))
}

fn scalar_text(value: &Value) -> String {
    value.as_str().map_or_else(|| value.to_string(), str::to_owned)
}

/// `values` as a column of `data_type`, and the rows that do not fit it. Those parts are NULL.
pub fn json_to_array(values: &[&Value], data_type: &DataType) -> Result<(ArrayRef, Vec<usize>)> {
    let fits =
        |value: &Value| if matches!(data_type, DataType::List(_)) { value.is_array() } else { value.is_object() };
    let nulls = Some(values.iter().map(|value| fits(value)).collect::<NullBuffer>());
    let mut misfits: Vec<usize> =
        (0..values.len()).filter(|&row| !fits(values[row]) && !values[row].is_null()).collect();
    let owner = |offsets: &OffsetBuffer<i32>, item: usize| offsets.partition_point(|&start| start as usize <= item) - 1;
    let array: ArrayRef = match data_type {
        DataType::List(item) => {
            let lists = values.iter().map(|value| value.as_array().map_or(&[][..], Vec::as_slice));
            let offsets = OffsetBuffer::from_lengths(lists.clone().map(<[_]>::len));
            let (items, inner) = json_to_array(&lists.flatten().collect::<Vec<_>>(), item.data_type())?;
            misfits.extend(inner.into_iter().map(|item| owner(&offsets, item)));
            Arc::new(ListArray::try_new(item.clone(), offsets, items, nulls)?)
        }
        DataType::Struct(fields) => {
            let mut columns = Vec::new();
            for field in fields {
                let named = |(key, _): &(&String, &Value)| key.eq_ignore_ascii_case(field.name());
                let members = values.iter().map(|value| {
                    value.as_object().and_then(|it| it.iter().find(named)).map_or(&Value::Null, |it| it.1)
                });
                let (column, inner) = json_to_array(&members.collect::<Vec<_>>(), field.data_type())?;
                columns.push(column);
                misfits.extend(inner);
            }
            Arc::new(StructArray::try_new_with_length(fields.clone(), columns, nulls, values.len())?)
        }
        DataType::Map(entry, sorted) if let DataType::Struct(pair) = entry.data_type() => {
            let offsets =
                OffsetBuffer::from_lengths(values.iter().map(|value| value.as_object().map_or(0, |it| it.len())));
            let (keys, items): (Vec<_>, Vec<_>) = values.iter().filter_map(|value| value.as_object()).flatten().unzip();
            let (keys, bad_keys) =
                from_text(keys.iter().map(|key| Some(key.as_str())), pair[0].data_type(), &Notation::default())?;
            let (items, bad_items) = json_to_array(&items, pair[1].data_type())?;
            misfits.extend(bad_keys.into_iter().chain(bad_items).map(|item| owner(&offsets, item)));
            let entries = StructArray::try_new(pair.clone(), vec![keys, items], None)?;
            Arc::new(MapArray::try_new(entry.clone(), offsets, entries, nulls, *sorted)?)
        }
        _ => {
            let texts: Vec<_> = values.iter().map(|value| (!value.is_null()).then(|| scalar_text(value))).collect();
            let (array, misfits) = from_text(texts.iter().map(Option::as_deref), data_type, &Notation::default())?;
            let mut present = vec![false; values.len()];
            misfits.iter().for_each(|&row| present[row] = true);
            return Ok((datafusion::arrow::compute::nullif(&array, &present.into())?, misfits));
        }
    };
    misfits.sort_unstable();
    misfits.dedup();
    Ok((array, misfits))
}
