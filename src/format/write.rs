//! Rows as lines of CSV, TSV or JSON.

use std::io::Write;

use datafusion::arrow::array::{Array, ArrayRef, AsArray, RecordBatch, StringViewArray};
use datafusion::arrow::datatypes::*;
use datafusion::arrow::util::display::{ArrayFormatter, FormatOptions};

use super::fault::excerpt;
use super::nested::{hive_separators, join};
use super::{Format, Kind};
use crate::{Error, Result};
use std::sync::Arc;
use weir_decode::Notation;

/// A format of one row to a line.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum TextFormat {
    /// Cells separated by this byte, quoted where they need it. NULL is an empty cell.
    Delimited(u8),
    /// One JSON object to a line, with the keys in column order.
    JsonLines,
}

/// Writes batches in a [`TextFormat`].
#[derive(Clone, Debug)]
pub struct TextWriter {
    format: TextFormat,
    schema: SchemaRef,
    /// The table that is being written, whose own spellings must be used so that it reads back.
    table: Option<Format>,
}

/// Appends the text of one value, which is not NULL.
type Printer<'a> = Box<dyn Fn(usize, &mut Vec<u8>) + 'a>;

impl TextWriter {
    /// A writer of batches with this `schema`.
    pub fn new(format: TextFormat, schema: SchemaRef) -> Self {
        Self { format, schema, table: None }
    }

    pub(crate) fn for_table(table: &Format, schema: SchemaRef) -> Self {
        let format = if table.kind == Kind::Json {
            TextFormat::JsonLines
        } else {
            TextFormat::Delimited(table.syntax.delimiter)
        };
        Self { format, schema, table: Some(table.clone()) }
    }

    fn null(&self) -> &str {
        match &self.table {
            _ if self.format == TextFormat::JsonLines => "null",
            Some(table) => {
                table.notation.null.as_deref().unwrap_or(if table.kind == Kind::Quoted { "" } else { "\\N" })
            }
            None => "",
        }
    }

    /// A column as the table spells it, where that is not the usual way.
    fn respell(&self, name: &str, array: &ArrayRef) -> Result<ArrayRef> {
        let Some(table) = &self.table else { return Ok(array.clone()) };
        let Notation { date_format, timestamp_format, .. } = &table.notation;
        let array = match array.data_type() {
            DataType::Date32 if date_format.is_some() => {
                formatted(array, FormatOptions::new().with_date_format(date_format.as_deref()))?
            }
            DataType::Timestamp(..) if timestamp_format.is_some() => {
                let pattern = timestamp_format.as_ref().map(|pattern| pattern.replace("%#z", "%:z"));
                formatted(
                    array,
                    FormatOptions::new()
                        .with_timestamp_tz_format(pattern.as_deref())
                        .with_timestamp_format(pattern.as_deref()),
                )?
            }
            binary if binary.is_binary() => {
                return Err(Error::new(format!("`{name}` is BINARY, which text cannot hold"))
                    .with_help("use base64(), or Parquet"));
            }
            _ => array.clone(),
        };
        if table.syntax.quoted || table.kind == Kind::Json || array.data_type().is_numeric() {
            return Ok(array);
        }
        let separators = hive_separators(table);
        let unquoted = |text: String| {
            let joined = match array.data_type().is_nested() {
                true => serde_json::from_str(&text)
                    .ok()
                    .and_then(|value| join(&value, array.data_type(), &separators, &separators)),
                false => Some(text.clone()),
            };
            joined.filter(|it| !it.contains([char::from(table.syntax.delimiter), '\n', '\r'])).ok_or_else(|| {
                Error::in_data(format!(
                    "`{}` in column `{name}` holds a separator, and this format has no quotes",
                    excerpt(text.as_bytes())
                ))
                .with_help("choose another delimiter, or use CSV or Parquet")
            })
        };
        let texts = cell_text(&array)?.into_iter().map(|text| text.map(unquoted).transpose());
        Ok(Arc::new(texts.collect::<Result<StringViewArray>>()?))
    }

    /// Appends the line of column names, in the formats that have one.
    pub fn header(&self, out: &mut Vec<u8>) {
        let TextFormat::Delimited(delimiter) = self.format else { return };
        for field in self.schema.fields() {
            write_delimited(field.name().as_bytes(), delimiter, out);
            out.push(delimiter);
        }
        out.pop();
        out.push(b'\n');
    }

    /// Appends a line for each row of `batch`.
    pub fn rows(&self, batch: &RecordBatch, out: &mut Vec<u8>) -> Result<()> {
        let arrays =
            self.schema.fields().iter().zip(batch.columns()).map(|(field, array)| self.respell(field.name(), array));
        let (arrays, mut columns) = (arrays.collect::<Result<Vec<_>>>()?, Vec::new());
        for (position, (field, array)) in self.schema.fields().iter().zip(&arrays).enumerate() {
            let mut lead = Vec::new();
            let print = match self.format {
                TextFormat::Delimited(delimiter) => {
                    lead.extend((position > 0).then_some(delimiter));
                    if self.table.as_ref().is_none_or(|table| table.syntax.quoted) {
                        delimited(array, delimiter)?
                    } else {
                        plain(array)?
                    }
                }
                TextFormat::JsonLines => {
                    lead.push(if position > 0 { b',' } else { b'{' });
                    write_json_key(field.name(), &mut lead);
                    json(array)?
                }
            };
            columns.push((lead, array.logical_nulls(), print));
        }
        let (is_json, null) = (self.format == TextFormat::JsonLines, self.null().as_bytes());
        for row in 0..batch.num_rows() {
            let start = out.len();
            for (lead, nulls, print) in &columns {
                out.extend_from_slice(lead);
                match nulls {
                    Some(nulls) if nulls.is_null(row) => out.extend_from_slice(null),
                    _ => print(row, out),
                }
            }
            if is_json {
                out.push(b'}');
            } else if out.len() - start < columns.len() {
                // A row of nothing but NULLs would be a blank line, which is no row.
                out.extend_from_slice(b"\\N");
            }
            out.push(b'\n');
        }
        Ok(())
    }
}

fn formatted(array: &dyn Array, options: FormatOptions) -> Result<ArrayRef> {
    let formatter = ArrayFormatter::try_new(array, &options)?;
    let text = |row| array.is_valid(row).then(|| formatter.value(row).try_to_string()).transpose();
    Ok(Arc::new((0..array.len()).map(text).collect::<Result<StringViewArray, _>>()?))
}

/// One row of `batch` as CSV, for a row that has no text of its own.
pub fn row_text(batch: &RecordBatch, row: usize) -> Result<Vec<u8>> {
    let mut text = Vec::new();
    TextWriter::new(TextFormat::Delimited(b','), batch.schema()).rows(&batch.slice(row, 1), &mut text)?;
    text.pop();
    Ok(text)
}

/// Each value of `array` as it is shown to a person. NULL is `None`.
pub fn cell_text(array: &dyn Array) -> Result<Vec<Option<String>>> {
    let (print, nulls) = (plain(array)?, array.logical_nulls());
    let text = |row| {
        let mut text = Vec::new();
        print(row, &mut text);
        String::from_utf8_lossy(&text).into_owned()
    };
    Ok((0..array.len()).map(|row| nulls.as_ref().is_none_or(|nulls| nulls.is_valid(row)).then(|| text(row))).collect())
}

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

fn plain(array: &dyn Array) -> Result<Printer<'_>> {
    fn integers<T: ArrowPrimitiveType<Native: itoa::Integer>>(array: &dyn Array) -> Printer<'_> {
        let values = array.as_primitive::<T>().values();
        Box::new(|row, out| out.extend_from_slice(itoa::Buffer::new().format(values[row]).as_bytes()))
    }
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
        DataType::Int32 => integers::<Int32Type>(array),
        DataType::Int64 => integers::<Int64Type>(array),
        DataType::Float32 => floats::<Float32Type>(array),
        DataType::Float64 => floats::<Float64Type>(array),
        nested if nested.is_nested() => json(array)?,
        _ => {
            let formatter = ArrayFormatter::try_new(array, &FormatOptions::new().with_display_error(true))?;
            Box::new(move |row, out| drop(write!(out, "{}", formatter.value(row))))
        }
    })
}

fn delimited(array: &dyn Array, delimiter: u8) -> Result<Printer<'_>> {
    if let Some(print) = strings(array, move |text, out| write_delimited(text.as_bytes(), delimiter, out)) {
        return Ok(print);
    }
    let print = plain(array)?;
    let is_scalar = array.data_type().is_numeric() || array.data_type().is_temporal();
    if is_scalar && b",\t;|\x01".contains(&delimiter) {
        return Ok(print);
    }
    Ok(Box::new(move |row, out| {
        let mut text = Vec::new();
        print(row, &mut text);
        write_delimited(&text, delimiter, out);
    }))
}

/// Empty text and `\N` are quoted too, so that they do not read back as NULL.
fn write_delimited(text: &[u8], delimiter: u8, out: &mut Vec<u8>) {
    let special =
        text.iter().fold(false, |any, &byte| any | (byte == delimiter) | matches!(byte, b'"' | b'\n' | b'\r'));
    if !special && !text.is_empty() && text != b"\\N" {
        return out.extend_from_slice(text);
    }
    out.push(b'"');
    for piece in text.split_inclusive(|&byte| byte == b'"') {
        out.extend_from_slice(piece);
        out.extend(piece.last().filter(|&&byte| byte == b'"'));
    }
    out.push(b'"');
}

fn write_json_text(text: &str, out: &mut Vec<u8>) {
    // Writing to memory cannot fail.
    let _ = serde_json::to_writer(out, text);
}

fn write_json_key(key: &str, out: &mut Vec<u8>) {
    write_json_text(key, out);
    out.push(b':');
}

fn json_or_null(array: &dyn Array) -> Result<Printer<'_>> {
    let (print, nulls) = (json(array)?, array.logical_nulls());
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
        out.extend((item > items.start).then_some(b','));
        print(item, out);
    }
    out.push(brackets[1]);
}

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
            let (keys, value) = (cell_text(map.keys())?, json_or_null(map.values())?);
            Box::new(move |row, out| {
                write_joined(b"{}", range(map.offsets(), row), out, |entry, out| {
                    write_json_key(keys[entry].as_deref().unwrap_or_default(), out);
                    value(entry, out);
                })
            })
        }
        nested if nested.is_nested() => return Err(Error::new(format!("a {nested} cannot be written as text"))),
        data_type => {
            let (print, bare) = (plain(array)?, data_type.is_numeric() || *data_type == DataType::Boolean);
            let is_float = data_type.is_floating();
            Box::new(move |row, out| {
                let start = out.len();
                print(row, out);
                // JSON has no NaN or Infinity, so those are text, as Spark writes them.
                if !bare || (is_float && !out.last().is_some_and(u8::is_ascii_digit)) {
                    let text = out.split_off(start);
                    write_json_text(&String::from_utf8_lossy(&text), out);
                }
            })
        }
    })
}
