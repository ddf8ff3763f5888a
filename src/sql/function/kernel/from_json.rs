//! `from_json`. As in Spark, a field that does not fit is NULL, and so is an array or map with an item that does not.

use std::borrow::Cow;
use std::sync::Arc;

use base64::Engine;
use datafusion::arrow::array::*;
use datafusion::arrow::buffer::{NullBuffer, OffsetBuffer};
use datafusion::arrow::compute::take;
use datafusion::arrow::datatypes::{DataType, FieldRef, Fields};

use super::json_tree::{Json, NOT_FINITE};
use super::{Args, convert};
use crate::{Error, Result};

pub fn from_json(args: &Args) -> Result<ArrayRef> {
    let is_list_of_structs =
        matches!(args.returns, DataType::List(item) if matches!(item.data_type(), DataType::Struct(_)));
    let document = |text: Option<_>| {
        let Some(text) = text.filter(|text: &&str| !text.trim_ascii().is_empty()) else { return Json::Null };
        match Json::parse_with_nan(text) {
            Some(object @ Json::Object(_)) if is_list_of_structs => Json::Array(vec![object]),
            Some(object @ Json::Object(_)) => object,
            _ if matches!(args.returns, DataType::Struct(_)) => Json::Object(Vec::new()),
            other => other.unwrap_or(Json::Null),
        }
    };
    let documents: Vec<Json> = args.array(0).0.as_string_view().iter().map(document).collect();
    convert_values(&documents.iter().collect::<Vec<_>>(), args.returns, args)
}

/// A value is NULL in the result if it is `null`, or does not fit.
fn convert_values(values: &[&Json], to: &DataType, args: &Args) -> Result<ArrayRef> {
    match to {
        DataType::Struct(fields) => structs(values, fields, args),
        DataType::List(item) => lists(values, item, args),
        DataType::Map(entry, _) => maps(values, entry, args),
        DataType::Binary => {
            let bytes = |value: &&Json| match value {
                Json::Text(text) => base64::engine::general_purpose::STANDARD.decode(text.as_bytes()).ok(),
                _ => None,
            };
            Ok(Arc::new(values.iter().map(bytes).collect::<BinaryArray>()))
        }
        _ => {
            let texts: StringViewArray = values.iter().map(|value| castable_text(value, to)).collect();
            let mut texts = args.of(Arc::new(texts), to);
            texts.lenient = true;
            convert::cast(&texts)
        }
    }
}

/// The text to cast to `to`, if `value` is of a kind that may stand for such a type.
fn castable_text<'a>(value: &'a Json, to: &DataType) -> Option<Cow<'a, str>> {
    use DataType::*;
    Some(match (value, to) {
        (Json::Null, _) => return None,
        (Json::Text(text), Utf8View | Date32 | Timestamp(..)) => Cow::Borrowed(text),
        (other, Utf8View) => other.to_text().into(),
        (Json::Boolean(truth), Boolean) => truth.to_string().into(),
        (Json::Integer(digits), _) if to.is_numeric() => Cow::Borrowed(digits),
        (Json::Float(digits), Float32 | Float64 | Decimal128(..)) => Cow::Borrowed(digits),
        (Json::Text(text), Float32 | Float64) if NOT_FINITE.contains(&&**text) => Cow::Borrowed(text),
        (Json::Text(text), Decimal128(..)) => text.replace(',', "").into(),
        (Json::Integer(seconds), Timestamp(_, Some(_))) => {
            format!("{}Z", chrono::DateTime::from_timestamp(seconds.parse().ok()?, 0)?.naive_utc()).into()
        }
        _ => return None,
    })
}

fn members<'a, 'b>(value: &'a Json<'b>) -> &'a [(Cow<'b, str>, Json<'b>)] {
    if let Json::Object(members) = value { members } else { &[] }
}

fn structs(values: &[&Json], fields: &Fields, args: &Args) -> Result<ArrayRef> {
    let null = Json::Null;
    let mut columns = Vec::new();
    for field in fields {
        let mut cells = Vec::with_capacity(values.len());
        for value in values {
            let member = members(value).iter().rfind(|(key, _)| is_named(key, field.name()));
            cells.push(member.map_or(&null, |(_, cell)| cell));
        }
        columns.push(convert_values(&cells, field.data_type(), args)?);
    }
    let nulls: NullBuffer = values.iter().map(|value| matches!(value, Json::Object(_))).collect();
    Ok(Arc::new(StructArray::try_new_with_length(fields.clone(), columns, Some(nulls), values.len())?))
}

/// Keys match by their letter case. But a name in SQL has lost the case of its letters beyond ASCII.
fn is_named(key: &str, name: &str) -> bool {
    if key.is_ascii() {
        return key == name;
    }
    let fold = |letter: char| if letter.is_ascii() { letter.to_string() } else { letter.to_lowercase().to_string() };
    key == name || key.chars().map(fold).collect::<String>() == name
}

fn lists(values: &[&Json], item: &FieldRef, args: &Args) -> Result<ArrayRef> {
    let mut items = Vec::new();
    let mut lengths = Vec::new();
    for value in values {
        let own = if let Json::Array(own) = value { &own[..] } else { &[] };
        items.extend(own);
        lengths.push(own.len());
    }
    let converted = convert_values(&items, item.data_type(), args)?;
    let offsets = OffsetBuffer::from_lengths(lengths);
    let kept = rows_that_fit(&offsets, &items, &converted, |row| matches!(values[row], Json::Array(_)));
    Ok(take(&ListArray::try_new(item.clone(), offsets, converted, None)?, &kept, None)?)
}

fn maps(values: &[&Json], entry: &FieldRef, args: &Args) -> Result<ArrayRef> {
    let pair = match entry.data_type() {
        DataType::Struct(pair) if pair[0].data_type().is_string() => pair,
        _ => return Err(Error::new("the keys of a map in JSON are of type STRING")),
    };
    let all_members = || values.iter().flat_map(|value| members(value));
    let keys = StringViewArray::from_iter_values(all_members().map(|(key, _)| key));
    let items: Vec<&Json> = all_members().map(|(_, item)| item).collect();
    let converted = convert_values(&items, pair[1].data_type(), args)?;
    let offsets = OffsetBuffer::from_lengths(values.iter().map(|value| members(value).len()));
    let kept = rows_that_fit(&offsets, &items, &converted, |row| matches!(values[row], Json::Object(_)));
    let entries = StructArray::try_new(pair.clone(), vec![Arc::new(keys), converted], None)?;
    Ok(take(&MapArray::try_new(entry.clone(), offsets, entries, None, false)?, &kept, None)?)
}

/// The index of each row that is of the right kind and whose items all fit, and NULL for the others.
fn rows_that_fit(
    offsets: &OffsetBuffer<i32>,
    items: &[&Json],
    converted: &ArrayRef,
    is_right_kind: impl Fn(usize) -> bool,
) -> UInt32Array {
    let item_fits = |item: i32| converted.is_valid(item as usize) || matches!(items[item as usize], Json::Null);
    let fits = |row: usize| is_right_kind(row) && (offsets[row]..offsets[row + 1]).all(item_fits);
    (0..offsets.len() - 1).map(|row| fits(row).then_some(row as u32)).collect()
}
