//! One value as text: plainly, as a cell of CSV, or as JSON.

mod rows;
mod short;

use std::io::Write;

use arrow::array::timezone::Tz;
use arrow::array::{Array, AsArray};
use arrow::compute::{max, min};
use arrow::datatypes::*;
use arrow::util::display::{ArrayFormatter, FormatOptions};
use chrono::SecondsFormat;

pub use self::rows::{ColumnPrinter, write_rows};
use self::short::ShortText;
use crate::types::{DAY, INSTANTS, UTC, in_zone};
use crate::{Error, Result};

/// Appends the text of one value, which is not NULL.
pub type Printer<'a> = Box<dyn Fn(usize, &mut Vec<u8>) + 'a>;

/// Each value of `array` as it is shown to a person. NULL is `None`.
pub fn cell_text(array: &dyn Array) -> Result<Vec<Option<String>>> {
    let print = plain(array)?;
    let nulls = array.logical_nulls();
    let text = |row| {
        let mut text = Vec::new();
        print(row, &mut text);
        String::from_utf8_lossy(&text).into_owned()
    };
    Ok((0..array.len()).map(|row| nulls.as_ref().is_none_or(|nulls| nulls.is_valid(row)).then(|| text(row))).collect())
}

/// A printer that hands each value to `write`, if `array` is text.
fn strings<'a>(array: &'a dyn Array, write: impl Fn(&str, &mut Vec<u8>) + 'a) -> Option<Printer<'a>> {
    Some(match array.data_type() {
        DataType::Utf8View => {
            let array = array.as_string_view();
            Box::new(move |row, out| write(array.value(row), out))
        }
        DataType::Utf8 => {
            let array = array.as_string::<i32>();
            Box::new(move |row, out| write(array.value(row), out))
        }
        _ => return None,
    })
}

/// A printer of values with no quotes or escapes. Nested ones are JSON.
pub fn plain(array: &dyn Array) -> Result<Printer<'_>> {
    let general = general(array)?;
    let Some(short) = short::scalars::<false>(array) else { return Ok(general) };
    Ok(Box::new(move |row, out| {
        let mut text = [ShortText::EMPTY];
        short(row, &mut text);
        if text[0].is_empty() { general(row, out) } else { text[0].append_to(out) }
    }))
}

/// What [`plain`] does for values that are not [short].
fn general(array: &dyn Array) -> Result<Printer<'_>> {
    fn floats<T: ArrowPrimitiveType<Native: zmij::Float>>(array: &dyn Array) -> Printer<'_> {
        let values = array.as_primitive::<T>().values();
        Box::new(|row, out| match zmij::Buffer::new().format(values[row]) {
            "inf" => out.extend_from_slice(b"Infinity"),
            "-inf" => out.extend_from_slice(b"-Infinity"),
            text => out.extend_from_slice(text.as_bytes()),
        })
    }
    if let Some(print) = strings(array, |text, out| out.extend_from_slice(text.as_bytes())) {
        return Ok(print);
    }
    Ok(match array.data_type() {
        DataType::Float32 => floats::<Float32Type>(array),
        DataType::Float64 => floats::<Float64Type>(array),
        &DataType::Decimal128(_, scale @ 0..) => {
            decimals(array.as_primitive::<Decimal128Type>().values(), scale as usize)
        }
        nested if nested.is_nested() => json(array)?,
        _ => {
            check_times(array)?;
            let formatter = ArrayFormatter::try_new(array, &FormatOptions::new().with_display_error(true))?;
            let general: Printer = Box::new(move |row, out| drop(write!(out, "{}", formatter.value(row))));
            match array.data_type() {
                DataType::Timestamp(TimeUnit::Microsecond, Some(zone)) if **zone != *UTC => {
                    zoned_timestamps(array.as_primitive::<TimestampMicrosecondType>().values(), zone.parse()?, general)
                }
                _ => general,
            }
        }
    })
}

fn zoned_timestamps<'a>(micros: &'a [i64], zone: Tz, general: Printer<'a>) -> Printer<'a> {
    Box::new(move |row, out| match in_zone(micros[row], &zone) {
        Some(time) => out.extend_from_slice(time.to_rfc3339_opts(SecondsFormat::AutoSi, true).as_bytes()),
        None => general(row, out),
    })
}

/// Fails if `array` has a date or a time that cannot be written down.
pub fn check_times(array: &dyn Array) -> Result<()> {
    fn ends<T: ArrowPrimitiveType<Native: Into<i64>>>(array: &dyn Array, unit: i64) -> [Option<i64>; 2] {
        [min, max].map(|end| end(array.as_primitive::<T>()).map(|it| it.into().saturating_mul(unit)))
    }
    let ends = match array.data_type() {
        DataType::Date32 => ends::<Date32Type>(array, DAY),
        DataType::Timestamp(TimeUnit::Microsecond, _) if are_all_near(array) => return Ok(()),
        DataType::Timestamp(TimeUnit::Microsecond, _) => ends::<TimestampMicrosecondType>(array, 1),
        _ => return Ok(()),
    };
    if ends.iter().flatten().all(|end| INSTANTS.contains(end)) {
        return Ok(());
    }
    Err(Error::in_data("a date or time is over 260,000 years away").with_help("check the unit that it was made from"))
}

/// Whether all `times` are within 146,000 years, which takes a fraction of the time that finding their ends does.
fn are_all_near(times: &dyn Array) -> bool {
    let micros = times.as_primitive::<TimestampMicrosecondType>().values();
    micros.iter().fold(0, |signs, time| signs | time.wrapping_add(1 << 62)) >= 0
}

/// Whether no number, date or time has `delimiter` in it.
fn sets_scalars_apart(delimiter: u8) -> bool {
    b",\t;|\x01".contains(&delimiter)
}

/// A column of cells of plain CSV. Text that is spelled like `null` is quoted.
pub fn delimited_column<'a>(array: &'a dyn Array, delimiter: u8, null: &'a str) -> Result<ColumnPrinter<'a>> {
    // Quotes, spaces and line ends come before `-`.
    let short = match array.as_string_view_opt() {
        Some(texts) => matches!(null, "" | "\\N").then(|| short::strings::<false>(texts, b'-', [delimiter, b'\\'])),
        None if sets_scalars_apart(delimiter) => short::scalars::<false>(array),
        None => None,
    };
    Ok(ColumnPrinter::new(array, null, delimited(array, delimiter, null)?).with_short(short))
}

/// A column of values of JSON.
pub fn json_column(array: &dyn Array) -> Result<ColumnPrinter<'_>> {
    let short = match array.as_string_view_opt() {
        Some(texts) => Some(short::strings::<true>(texts, b' ', [b'"', b'\\'])),
        None => short::scalars::<true>(array),
    };
    Ok(ColumnPrinter::new(array, "null", json(array)?).with_short(short))
}

fn delimited<'a>(array: &'a dyn Array, delimiter: u8, null: &'a str) -> Result<Printer<'a>> {
    let write = move |text: &str, out: &mut Vec<u8>| {
        if text == null { write_quoted(text.as_bytes(), out) } else { write_delimited(text.as_bytes(), delimiter, out) }
    };
    if let Some(print) = strings(array, write) {
        return Ok(print);
    }
    let print = plain(array)?;
    let is_scalar = array.data_type().is_numeric() || array.data_type().is_temporal();
    if is_scalar && sets_scalars_apart(delimiter) {
        return Ok(print);
    }
    Ok(Box::new(move |row, out| {
        let mut text = Vec::new();
        print(row, &mut text);
        write_delimited(&text, delimiter, out);
    }))
}

/// Whether any byte of `text` is special. With no early exit, and in bytes, this compiles to a few wide comparisons.
#[inline(always)]
fn has_any(text: &[u8], is_special: impl Fn(u8) -> u8) -> bool {
    let any_in = |bytes: &[u8; 16]| bytes.iter().fold(0, |any, &byte| any | is_special(byte)) != 0;
    match text.last_chunk() {
        Some(last) => any_in(last) || text.as_chunks().0.iter().any(any_in),
        None => text.iter().any(|&byte| is_special(byte) != 0),
    }
}

/// Appends `text` as a cell of plain CSV. Empty text, `\N`, PostgreSQL's `\.` and text with a space at an end are
/// quoted too, so that they read back as they are.
pub fn write_delimited(text: &[u8], delimiter: u8, out: &mut Vec<u8>) {
    let is_special = |byte: u8| {
        u8::from(byte == delimiter) | u8::from(byte == b'"') | u8::from(byte == b'\n') | u8::from(byte == b'\r')
    };
    if !has_any(text, is_special) && !matches!(text, [] | b"\\N" | b"\\." | [b' ', ..] | [.., b' ']) {
        return out.extend_from_slice(text);
    }
    write_quoted(text, out);
}

fn write_quoted(text: &[u8], out: &mut Vec<u8>) {
    out.push(b'"');
    for piece in text.split_inclusive(|&byte| byte == b'"') {
        out.extend_from_slice(piece);
        if piece.last() == Some(&b'"') {
            out.push(b'"');
        }
    }
    out.push(b'"');
}

/// Appends `text` as a JSON string.
pub fn write_json_text(text: &str, out: &mut Vec<u8>) {
    if has_any(text.as_bytes(), |byte| u8::from(byte < b' ') | u8::from(byte == b'"') | u8::from(byte == b'\\')) {
        // Writing to memory cannot fail.
        return drop(serde_json::to_writer(out, text));
    }
    out.push(b'"');
    out.extend_from_slice(text.as_bytes());
    out.push(b'"');
}

/// Appends `key` as a JSON string, and a colon.
pub fn write_json_key(key: &str, out: &mut Vec<u8>) {
    write_json_text(key, out);
    out.push(b':');
}

fn json_or_null(array: &dyn Array) -> Result<Printer<'_>> {
    let print = json(array)?;
    let nulls = array.logical_nulls();
    Ok(Box::new(move |row, out| match &nulls {
        Some(nulls) if nulls.is_null(row) => out.extend_from_slice(b"null"),
        _ => print(row, out),
    }))
}

fn write_joined(
    brackets: &[u8; 2],
    items: std::ops::Range<usize>,
    out: &mut Vec<u8>,
    print: impl Fn(usize, &mut Vec<u8>),
) {
    out.push(brackets[0]);
    for item in items.clone() {
        if item > items.start {
            out.push(b',');
        }
        print(item, out);
    }
    out.push(brackets[1]);
}

/// A printer of values as JSON.
fn json(array: &dyn Array) -> Result<Printer<'_>> {
    if let Some(print) = strings(array, write_json_text) {
        return Ok(print);
    }
    let range = |offsets: &[i32], row: usize| offsets[row] as usize..offsets[row + 1] as usize;
    Ok(match array.data_type() {
        DataType::List(_) => {
            let list = array.as_list::<i32>();
            let item = json_or_null(list.values())?;
            Box::new(move |row, out| write_joined(b"[]", range(list.offsets(), row), out, &item))
        }
        DataType::Struct(fields) => {
            let values = array.as_struct().columns().iter().map(|column| json_or_null(column));
            let values = values.collect::<Result<Vec<_>>>()?;
            Box::new(move |row, out| {
                write_joined(b"{}", 0..values.len(), out, |field, out| {
                    write_json_key(fields[field].name(), out);
                    values[field](row, out);
                })
            })
        }
        DataType::Map(..) => {
            let map = array.as_map();
            let keys = cell_text(map.keys())?;
            let value = json_or_null(map.values())?;
            Box::new(move |row, out| {
                write_joined(b"{}", range(map.offsets(), row), out, |entry, out| {
                    write_json_key(keys[entry].as_deref().unwrap_or_default(), out);
                    value(entry, out);
                })
            })
        }
        nested if nested.is_nested() => return Err(Error::new(format!("a {nested} cannot be written as text"))),
        data_type => {
            let print = plain(array)?;
            let is_unquoted = data_type.is_numeric() || *data_type == DataType::Boolean;
            let is_float = data_type.is_floating();
            Box::new(move |row, out| {
                let start = out.len();
                print(row, out);
                // JSON has no NaN or Infinity, so those are text, as Spark writes them.
                if !is_unquoted || (is_float && !out.last().is_some_and(u8::is_ascii_digit)) {
                    let text = out.split_off(start);
                    write_json_text(&String::from_utf8_lossy(&text), out);
                }
            })
        }
    })
}

fn decimals(values: &[i128], scale: usize) -> Printer<'_> {
    Box::new(move |row, out| {
        let mut buffer = itoa::Buffer::new();
        let digits = match u64::try_from(values[row].unsigned_abs()) {
            Ok(small) => buffer.format(small).as_bytes(),
            Err(_) => buffer.format(values[row].unsigned_abs()).as_bytes(),
        };
        let (whole, fraction) = digits.split_at(digits.len().saturating_sub(scale));
        if values[row] < 0 {
            out.push(b'-');
        }
        out.extend_from_slice(if whole.is_empty() { b"0" } else { whole });
        if scale > 0 {
            out.push(b'.');
        }
        out.extend(std::iter::repeat_n(b'0', scale - fraction.len()));
        out.extend_from_slice(fraction);
    })
}
