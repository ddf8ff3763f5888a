//! Functions of JSON text.

use datafusion::arrow::datatypes::DataType;
use weir_core::print::cell_text;

use super::convert::java_float_text;
use super::json_tree::{Json, write_separated, write_string};
use super::{Entry, Returns};

pub const KERNELS: &[Entry] = &[
    ("get_json_object", Returns::Text, |args| {
        let text = args.text(0);
        let mut path = args.prepared(1, |path| Ok(parse_path(path)));
        args.map(|row| {
            let path = path(row)?;
            let Some((path, document)) = path.as_deref().zip(Json::parse(text(row))) else { return Ok(None) };
            let mut found = Vec::new();
            Ok(follow(&document, path, Style::Bare, &mut found).then(|| found.join(" ")))
        })
    }),
    ("json_array_length", Returns::Int, |args| {
        args.map(|row| match Json::parse(args.text(0)(row)) {
            Some(Json::Array(items)) => Ok(Some(items.len() as i32)),
            _ => Ok(None),
        })
    }),
    ("json_object_keys", Returns::Texts, |args| {
        args.map(|row| match Json::parse(args.text(0)(row)) {
            Some(Json::Object(members)) => Ok(Some(members.into_iter().map(|(key, _)| Some(key)).collect::<Vec<_>>())),
            _ => Ok(None),
        })
    }),
    ("to_json", Returns::Text, |args| {
        let values = args.array(0).0;
        let texts = cell_text(values)?;
        args.map(|row| {
            let Some(value) = texts[row].as_deref().and_then(Json::parse_with_nan) else { return Ok(None) };
            let mut text = String::new();
            write_typed(&value, values.data_type(), &mut text);
            Ok(Some(text))
        })
    }),
];

/// Writes a value of `data_type` as Spark does: with Java's numbers, and without the fields that are NULL.
fn write_typed(value: &Json, data_type: &DataType, out: &mut String) {
    let write_member = |key: &str, value: &Json, data_type: &DataType, out: &mut String| {
        write_string(key, out);
        out.push(':');
        write_typed(value, data_type, out);
    };
    match (value, data_type) {
        (Json::Object(members), DataType::Struct(fields)) => {
            let present = members.iter().zip(fields).filter(|((_, value), _)| !matches!(value, Json::Null));
            write_separated(present, ['{', '}'], out, |((key, value), field), out| {
                write_member(key, value, field.data_type(), out);
            });
        }
        (Json::Object(members), DataType::Map(entry, _)) if let DataType::Struct(pair) = entry.data_type() => {
            write_separated(members, ['{', '}'], out, |(key, value), out| {
                write_member(key, value, pair[1].data_type(), out);
            });
        }
        (Json::Array(items), DataType::List(item)) => {
            write_separated(items, ['[', ']'], out, |value, out| write_typed(value, item.data_type(), out));
        }
        (Json::Float(digits), DataType::Decimal128(..)) => out.push_str(digits),
        (Json::Float(digits), DataType::Float32)
            if let Some(value) = digits.parse::<f32>().ok().filter(|it| it.is_finite()) =>
        {
            out.push_str(&java_float_text(value));
        }
        _ => value.write(out),
    }
}

enum Segment {
    Key(String),
    Index(usize),
    EveryItem,
}

fn parse_path(path: &str) -> Option<Vec<Segment>> {
    let mut rest = path.strip_prefix('$')?;
    let mut segments = Vec::new();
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

/// How what a path leads to is written.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Style {
    /// A string has no quotes, and `[*]` gives a single match without brackets.
    Bare,
    Quoted,
    /// An array gives its items, as under `[*][*]`.
    Flattened,
}

/// Adds the text of each value that `path` leads to. Says whether there was any.
fn follow(value: &Json, path: &[Segment], style: Style, found: &mut Vec<String>) -> bool {
    use Segment::{EveryItem, Index, Key};
    match (value, path) {
        (Json::Text(text), []) if style == Style::Bare => {
            found.push(text.to_string());
            true
        }
        (Json::Array(items), []) if style == Style::Flattened => follow_each(items, path, style, found) > 0,
        (_, []) => {
            found.push(value.to_text());
            true
        }
        (Json::Object(members), [Key(wanted), rest @ ..]) => members
            .iter()
            .any(|(key, member)| key == wanted && !matches!(member, Json::Null) && follow(member, rest, style, found)),
        (Json::Array(items), [Index(index), rest @ ..]) => {
            let style = if matches!(rest, [EveryItem, ..]) { Style::Quoted } else { style };
            items.get(*index).is_some_and(|item| follow(item, rest, style, found))
        }
        (Json::Array(items), [EveryItem, EveryItem, rest @ ..]) => {
            let mut inner = Vec::new();
            let count = follow_each(items, rest, Style::Flattened, &mut inner);
            found.push(format!("[{}]", inner.join(",")));
            count > 0
        }
        (Json::Array(items), [EveryItem, rest @ ..]) => {
            let mut inner = Vec::new();
            let count = follow_each(items, rest, if style == Style::Bare { Style::Quoted } else { style }, &mut inner);
            if count > 1 || style == Style::Quoted {
                found.push(format!("[{}]", inner.join(",")));
            } else if count == 1 {
                found.push(inner.join(","));
            }
            count > 0
        }
        _ => false,
    }
}

/// How many of `items` the path leads anywhere from.
fn follow_each(items: &[Json], path: &[Segment], style: Style, found: &mut Vec<String>) -> usize {
    items.iter().filter(|item| follow(item, path, style, found)).count()
}
