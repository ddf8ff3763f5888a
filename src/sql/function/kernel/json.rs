//! Functions of JSON text.

use datafusion::arrow::array::{ArrayRef, AsArray};
use datafusion::arrow::datatypes::DataType;
use serde_json::Value;
use serde_json::value::RawValue;

use super::{Args, Entry, Returns};
use crate::Result;
use crate::format::cell_text;

pub const KERNELS: &[Entry] = &[
    ("get_json_object", Returns::Text, |args| {
        let (text, mut path) = (args.text(0), args.prepared(1, |path| Ok(parse_path(path))));
        args.map(|row| {
            let found =
                path(row)?.as_ref().as_ref().zip(parse(text(row))).and_then(|(path, value)| follow(value, path));
            Ok(found.and_then(|value| match value {
                Value::Null => None,
                Value::String(text) => Some(text),
                other => Some(other.to_string()),
            }))
        })
    }),
    ("json_array_length", Returns::Int, |args| {
        args.map(|row| Ok(parse(args.text(0)(row)).and_then(|value| Some(value.as_array()?.len() as i32))))
    }),
    ("json_object_keys", Returns::Texts, |args| {
        args.map(|row| {
            Ok(parse(args.text(0)(row))
                .and_then(|value| Some(value.as_object()?.keys().cloned().map(Some).collect::<Vec<_>>())))
        })
    }),
    ("to_json", Returns::Text, |args| {
        let values = args.array(0).0;
        let texts = cell_text(values)?;
        args.map(|row| {
            let value = texts[row].as_deref().and_then(parse);
            Ok(value.map(|mut value| {
                drop_null_fields(&mut value, values.data_type());
                value.to_string()
            }))
        })
    }),
];

fn parse(text: &str) -> Option<Value> {
    serde_json::Deserializer::from_str(text).into_iter().next()?.ok()
}

/// As in Spark, text that is no JSON, and a value that does not fit its field, give NULL.
pub fn from_json(args: &Args) -> Result<ArrayRef> {
    let broken = if matches!(args.returns, DataType::Struct(_)) { "{}" } else { "null" };
    let first = |text| {
        serde_json::Deserializer::from_str(text)
            .into_iter::<&RawValue>()
            .next()
            .map(|it| it.map_or(broken, RawValue::get))
    };
    Ok(weir_decode::convert_json(args.array(0).0.as_string_view().iter().map(|text| first(text?)), args.returns)?.array)
}

fn drop_null_fields(value: &mut Value, data_type: &DataType) {
    match (value, data_type) {
        (Value::Object(object), DataType::Struct(fields)) => {
            object.values_mut().zip(fields).for_each(|(value, field)| drop_null_fields(value, field.data_type()));
            object.retain(|_, value| !value.is_null());
        }
        (Value::Object(object), DataType::Map(entry, _)) if let DataType::Struct(pair) = entry.data_type() => {
            object.values_mut().for_each(|value| drop_null_fields(value, pair[1].data_type()));
        }
        (Value::Array(items), DataType::List(item)) => {
            items.iter_mut().for_each(|value| drop_null_fields(value, item.data_type()))
        }
        _ => {}
    }
}

enum Segment {
    Key(String),
    Index(usize),
    EveryItem,
}

fn parse_path(path: &str) -> Option<Vec<Segment>> {
    let (mut rest, mut segments) = (path.strip_prefix('$')?, Vec::new());
    while !rest.is_empty() {
        let (segment, after) = if let Some(quoted) = rest.strip_prefix("['") {
            quoted.split_once("']").map(|(key, after)| (Segment::Key(key.into()), after))?
        } else if let Some(bracketed) = rest.strip_prefix('[') {
            let (index, after) = bracketed.split_once(']')?;
            (if index == "*" { Segment::EveryItem } else { Segment::Index(index.parse().ok()?) }, after)
        } else {
            let dotted = rest.strip_prefix('.')?;
            let (key, after) = dotted.split_at(dotted.find(['.', '[']).unwrap_or(dotted.len()));
            (Segment::Key(key.into()), after)
        };
        segments.push(segment);
        rest = after;
    }
    Some(segments)
}

fn follow(value: Value, path: &[Segment]) -> Option<Value> {
    match (path.split_first(), value) {
        (None, value) => Some(value),
        (Some((Segment::Key(key), rest)), Value::Object(mut object)) => {
            follow(object.swap_remove(key).filter(|it| !it.is_null())?, rest)
        }
        (Some((&Segment::Index(index), rest)), Value::Array(items)) => follow(items.into_iter().nth(index)?, rest),
        (Some((Segment::EveryItem, rest)), Value::Array(items)) => {
            let mut found: Vec<_> = items.into_iter().filter_map(|item| follow(item, rest)).collect();
            // Spark gives a single match bare, and as JSON even where it is a string.
            if found.len() > 1 {
                Some(Value::Array(found))
            } else {
                found.pop().map(|only| Value::String(only.to_string()))
            }
        }
        _ => None,
    }
}
