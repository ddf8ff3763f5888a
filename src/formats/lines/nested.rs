//! Arrays, maps and structs inside a cell: as JSON, or between Hive's separators.

use datafusion::arrow::array::AsArray;
use datafusion::arrow::datatypes::{DataType, Fields};
use serde_json::{Map, Value};
use weir_decode::{BadRecord, Decoded, Dialect, Fault, NestedColumn, convert_json};

use super::Nesting;
use crate::Result;
use crate::formats::FormatOptions;

/// Turns the nested columns among `fields` that were decoded as text into their own types.
/// If those were inferred, returns any schema drift: a key that they lack.
pub fn parse_columns(decoded: &mut Decoded, fields: &Fields, format: &FormatOptions) -> Result<Option<String>> {
    let bad_before = decoded.bad.len();
    let mut unknown_key = None;
    for (column, field) in fields.iter().enumerate().filter(|(_, field)| field.data_type().is_nested()) {
        let Some(texts) = decoded.columns[column].as_string_view_opt().cloned() else { continue };
        let NestedColumn { array, misfits, unknown_key: unknown } = match format.lines().nesting {
            Nesting::Separators => {
                let separators = hive_separators(format);
                let json: Vec<_> = texts
                    .iter()
                    .map(|it| Some(split(it?, field.data_type(), &separators, format).to_string()))
                    .collect();
                convert_json(json.iter().map(Option::as_deref), field.data_type())?
            }
            Nesting::Json => convert_json(texts.iter(), field.data_type())?,
        };
        if format.notation.is_guessed {
            unknown_key = unknown_key.or(unknown);
        }
        decoded.columns[column] = array;
        if format.notation.is_lenient {
            let first = misfits.first().map(|&row| Fault::Misfit { column, value: texts.value(row).into() });
            decoded.tolerated = decoded.tolerated.take().or(first);
            continue;
        }
        decoded.bad.extend(misfits.into_iter().map(|row| BadRecord {
            span: decoded.rows[row],
            fault: Fault::Misfit { column, value: texts.value(row).into() },
        }));
    }
    if decoded.bad.len() > bad_before {
        decoded.drop_bad_rows()?;
    }
    Ok(unknown_key.map(|key| format!("it has a key `{key}`")))
}

/// The separator for each level of nesting. Below those of the table's options, Hive uses the next control bytes.
fn hive_separators(format: &FormatOptions) -> Vec<char> {
    format.separators.into_iter().chain(4..=8).map(char::from).collect()
}

/// How NULL is spelled inside a nested value.
fn inner_null(format: &FormatOptions) -> &str {
    match (&format.notation.null, format.notation.dialect) {
        (Some(null), Dialect::Hive) => null,
        _ => "\\N",
    }
}

/// A value of `data_type` in Hive's spelling, as JSON. `separators` has those of its level and the deeper ones.
fn split(text: &str, data_type: &DataType, separators: &[char], format: &FormatOptions) -> Value {
    // Empty text is a collection with no items, and not one with an empty item.
    let max_parts = if text.is_empty() { 0 } else { usize::MAX };
    let parts = |separator| text.split(separator).take(max_parts);
    let null = inner_null(format);
    match (data_type, separators) {
        _ if text == null => Value::Null,
        (DataType::List(item), [own, deeper @ ..]) => {
            parts(*own).map(|part| split(part, item.data_type(), deeper, format)).collect()
        }
        (DataType::Struct(fields), [own, deeper @ ..])
            if format.notation.is_lenient || parts(*own).count() <= fields.len() =>
        {
            let fields = text.split(*own).zip(fields);
            fields.map(|(part, field)| (field.name(), split(part, field.data_type(), deeper, format))).collect()
        }
        (DataType::Map(entry, _), [own, pairing, deeper @ ..]) if let DataType::Struct(pair) = entry.data_type() => {
            let mut entries = Map::new();
            for part in parts(*own) {
                let (key, value) = part.split_once(*pairing).unwrap_or((part, null));
                // Of a key that is there twice, Hive keeps the first value.
                entries.entry(key).or_insert_with(|| split(value, pair[1].data_type(), deeper, format));
            }
            entries.into()
        }
        _ => text.into(),
    }
}

/// The reverse of [`split`], for a value as JSON has it. `None` if its text holds a separator, or reads as NULL.
pub fn join(value: &Value, data_type: &DataType, format: &FormatOptions, level: usize) -> Option<String> {
    let all = hive_separators(format);
    let parts: Option<Vec<String>> = match (value, data_type, &all[level..]) {
        (Value::Null, ..) => return Some(inner_null(format).into()),
        (Value::Array(items), DataType::List(item), [_, ..]) => {
            items.iter().map(|value| join(value, item.data_type(), format, level + 1)).collect()
        }
        (Value::Object(object), DataType::Struct(fields), [_, ..]) => object
            .values()
            .zip(fields)
            .map(|(value, field)| join(value, field.data_type(), format, level + 1))
            .collect(),
        (Value::Object(object), DataType::Map(entry, _), [_, pairing, ..])
            if let DataType::Struct(pair) = entry.data_type() =>
        {
            let entry = |(key, value): (&String, _)| {
                let value = join(value, pair[1].data_type(), format, level + 2)?;
                (!key.contains(&all[..])).then(|| format!("{key}{pairing}{value}"))
            };
            object.iter().map(entry).collect()
        }
        _ => {
            let text = scalar_text(value, data_type, format);
            return (!text.contains(&all[..level]) && text != inner_null(format)).then_some(text);
        }
    };
    Some(parts?.join(&all[level].to_string()))
}

fn scalar_text(value: &Value, data_type: &DataType, format: &FormatOptions) -> String {
    let text = value.as_str().map_or_else(|| value.to_string(), str::to_owned);
    match (data_type, text.split_once('T')) {
        // Hive knows only the time on the clock.
        (DataType::Timestamp(..), Some((day, time))) if format.notation.dialect == Dialect::Hive => {
            format!("{day} {}", time.split(['Z', '+', '-']).next().unwrap_or(time))
        }
        _ => text,
    }
}
