//! Arrays, maps and structs inside a cell: as JSON, or between Hive's separators.

use datafusion::arrow::array::AsArray;
use datafusion::arrow::datatypes::{DataType, Fields};
use serde_json::Value;
use weir_decode::{BadRecord, Decoded, Fault, Nested, convert_json};

use super::{Format, Kind};
use crate::Result;

/// Turns the nested columns among `fields` that were decoded as text into their own types.
/// Where those were guessed, tells of a key that they lack.
pub fn parse_columns(decoded: &mut Decoded, fields: &Fields, format: &Format) -> Result<Option<String>> {
    let (bad_before, mut stranger) = (decoded.bad.len(), None);
    for (column, field) in fields.iter().enumerate().filter(|(_, field)| field.data_type().is_nested()) {
        let Some(texts) = decoded.columns[column].as_string_view_opt().cloned() else { continue };
        let Nested { array, misfits, stranger: unknown } = match format.kind {
            Kind::Hive => {
                let separators = hive_separators(format);
                let json: Vec<_> =
                    texts.iter().map(|it| Some(split(it?, field.data_type(), &separators).to_string())).collect();
                convert_json(json.iter().map(Option::as_deref), field.data_type())?
            }
            _ => convert_json(texts.iter(), field.data_type())?,
        };
        stranger = stranger.or(unknown.filter(|_| format.notation.is_guessed));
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
