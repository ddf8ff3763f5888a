//! Rows as lines of CSV, TSV or JSON.

use std::sync::Arc;

use datafusion::arrow::array::timezone::Tz;
use datafusion::arrow::array::{Array, ArrayRef, AsArray, RecordBatch, StringViewArray};
use datafusion::arrow::datatypes::{DataType, SchemaRef, TimeUnit, TimestampMicrosecondType};
use datafusion::arrow::util::display::{ArrayFormatter, FormatOptions as DisplayOptions};
use weir_core::print::{
    ColumnPrinter, cell_text, delimited_column, json_column, write_delimited, write_json_key, write_rows,
};
use weir_decode::{Dialect, Locale, Notation, Syntax};

use super::dialect::{holds_binary, to_base64};
use super::nested::join;
use super::{Nesting, quoting};
use crate::formats::FormatOptions;
use crate::formats::explain::excerpt;
use crate::types::in_zone;
use crate::{Error, Result};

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
    table: Option<FormatOptions>,
    /// Whether NULL is `\N`, as a database wants it.
    marks_nulls: bool,
}

impl TextWriter {
    /// A writer of batches with this `schema`.
    pub fn new(format: TextFormat, schema: SchemaRef) -> Self {
        Self { format, schema, table: None, marks_nulls: false }
    }

    /// A writer of rows as `table` reads them.
    pub(crate) fn for_table(table: &FormatOptions, schema: SchemaRef) -> Self {
        let format = table.lines().codec.written_as(table);
        Self { format, schema, table: Some(table.clone()), marks_nulls: false }
    }

    /// A writer of CSV in which NULL is `\N`.
    pub(crate) fn with_marked_nulls(schema: SchemaRef) -> Self {
        Self { marks_nulls: true, ..Self::new(TextFormat::Delimited(b','), schema) }
    }

    /// How NULL is written.
    fn null(&self) -> &str {
        if self.marks_nulls {
            return "\\N";
        }
        if self.format == TextFormat::JsonLines {
            return "null";
        }
        let Some(table) = &self.table else { return "" };
        if let Some(null) = &table.notation.null {
            return null;
        }
        let usual = if table.notation.dialect == Dialect::SparkText { "" } else { table.lines().null };
        // Between runs of whitespace there are no empty cells.
        if usual.is_empty() && table.syntax.splits_at_whitespace { "\\N" } else { usual }
    }

    /// A column as the table spells it, where that is not the usual way.
    fn respell(&self, name: &str, array: &ArrayRef) -> Result<ArrayRef> {
        let Some(table) = &self.table else { return Ok(array.clone()) };
        let Notation { date_format, timestamp_format, decimal, dialect, .. } = &table.notation;
        let hive_timestamp = if *dialect == Dialect::Hive { table.lines().hive_timestamp } else { None };
        let timestamp_format = timestamp_format.as_deref().or(hive_timestamp);
        let array = match array.data_type() {
            DataType::Date32 if date_format.is_some() => {
                formatted(array, DisplayOptions::new().with_date_format(date_format.as_deref()))?
            }
            DataType::Timestamp(TimeUnit::Microsecond, Some(zone)) if let Some(pattern) = timestamp_format => {
                formatted_in_zone(array, &zone.parse()?, &pattern.replace("%#z", "%:z"))?
            }
            DataType::Timestamp(..) if timestamp_format.is_some() => {
                formatted(array, DisplayOptions::new().with_timestamp_format(timestamp_format))?
            }
            number if number.is_numeric() && *decimal == Some(Locale::European) => {
                let texts = cell_text(array)?.into_iter().map(|text| text.map(|text| text.replace('.', ",")));
                Arc::new(texts.collect::<StringViewArray>())
            }
            binary if binary.is_binary() && table.has_base64() => to_base64(array)?,
            binary if holds_binary(binary) => {
                return Err(Error::new(format!("`{name}` has BINARY, which text cannot hold"))
                    .with_help("use base64(), or Parquet"));
            }
            _ => array.clone(),
        };
        let can_hold_any_text =
            self.format == TextFormat::JsonLines || table.syntax.quoted || table.syntax.escape.is_some();
        if (can_hold_any_text && table.record_delimiter.is_none()) || array.data_type().is_numeric() {
            return Ok(array);
        }
        let texts = cell_text(&array)?.into_iter();
        let texts =
            texts.map(|text| text.map(|text| self.unquoted_text(table, name, array.data_type(), text)).transpose());
        Ok(Arc::new(texts.collect::<Result<StringViewArray>>()?))
    }

    /// The `text` of a value of the column `name`, for a `table` with no quotes. Fails if it would not read back.
    fn unquoted_text(&self, table: &FormatOptions, name: &str, data_type: &DataType, text: String) -> Result<String> {
        let joined = if data_type.is_nested() && table.lines().nesting == Nesting::Separators {
            serde_json::from_str(&text).ok().and_then(|value| join(&value, data_type, table, 0))
        } else {
            Some(text.clone())
        };
        let reads_back = |text: &String| {
            let ends_record = text.bytes().any(|byte| byte == b'\r' || Some(byte) == table.record_delimiter);
            let is_set_apart = table.syntax.quoted || quoting::stands_alone(text.as_bytes(), table.syntax);
            let is_lost = if text.is_empty() { table.syntax.splits_at_whitespace } else { text == self.null() };
            is_set_apart && !ends_record && !is_lost
        };
        joined.filter(reads_back).ok_or_else(|| {
            let cell_excerpt = excerpt(text.as_bytes());
            Error::in_data(format!(
                "`{cell_excerpt}` in column `{name}` holds a separator or reads as NULL, and this format has no quotes for it"
            ))
            .with_help("choose another delimiter, or use CSV or Parquet")
        })
    }

    /// The table, if its cells are not written as plain CSV has them.
    fn unusual_table(&self) -> Option<&FormatOptions> {
        self.table.as_ref().filter(|table| {
            let is_plain = table.syntax == Syntax { delimiter: table.syntax.delimiter, ..Syntax::CSV };
            !is_plain || table.notation.dialect == Dialect::OpenCsv
        })
    }

    fn line_end(&self) -> u8 {
        self.table.as_ref().and_then(|table| table.record_delimiter).unwrap_or(b'\n')
    }

    /// Appends the line of column names, in the formats that have one.
    pub fn header(&self, out: &mut Vec<u8>) {
        let TextFormat::Delimited(delimiter) = self.format else { return };
        for field in self.schema.fields() {
            match self.unusual_table() {
                Some(table) => quoting::write_cell(field.name().as_bytes(), table, "", out),
                None => write_delimited(field.name().as_bytes(), delimiter, out),
            }
            out.push(delimiter);
        }
        out.pop();
        out.push(self.line_end());
    }

    /// What a file of the table has above its rows: the lines that its readers skip, and its header.
    pub(crate) fn start_of_file(&self) -> Vec<u8> {
        let mut start = Vec::new();
        let Some(table) = &self.table else { return start };
        let has_header = table.writes_header();
        // Hive skips a line where others have a header.
        if !has_header && table.skip > 0 {
            self.header(&mut start);
        }
        let empty_lines = table.skip - usize::from(!start.is_empty());
        start.resize(start.len() + empty_lines, self.line_end());
        if has_header {
            self.header(&mut start);
        }
        start
    }

    /// What stands for a row that has one empty cell, since an empty line is seldom a row.
    fn lone_null(&self) -> Vec<u8> {
        let syntax = self.table.as_ref().map_or(Syntax::CSV, |table| table.syntax);
        let is_text = self.schema.fields().iter().any(|field| field.data_type().is_string());
        match self.table.as_ref().map_or(Dialect::Weir, |table| table.notation.dialect) {
            Dialect::Weir if is_text || !syntax.quoted => b"\\N".to_vec(),
            Dialect::Weir | Dialect::Spark if syntax.quoted => vec![syntax.quote; 2],
            _ => Vec::new(),
        }
    }

    /// Appends a line for each row of `batch`.
    pub fn rows(&self, batch: &RecordBatch, out: &mut Vec<u8>) -> Result<()> {
        self.write(batch, out, |_| {})
    }

    pub(crate) fn lines(&self, batch: &RecordBatch) -> Result<Lines> {
        let mut text = Vec::new();
        let mut starts = vec![0];
        self.write(batch, &mut text, |end| starts.push(end))?;
        Ok(Lines { text, starts })
    }

    /// Appends a line for each row, and tells `on_line_end` where in `out` each has ended.
    fn write(&self, batch: &RecordBatch, out: &mut Vec<u8>, mut on_line_end: impl FnMut(usize)) -> Result<()> {
        let mut arrays = Vec::new();
        for (field, array) in self.schema.fields().iter().zip(batch.columns()) {
            arrays.push(self.respell(field.name(), array)?);
        }
        let mut columns = Vec::new();
        for (position, (field, array)) in self.schema.fields().iter().zip(&arrays).enumerate() {
            let mut prefix = Vec::new();
            let column = match self.format {
                TextFormat::Delimited(delimiter) => {
                    if position > 0 {
                        prefix.push(delimiter);
                    }
                    match self.unusual_table() {
                        Some(table) => {
                            ColumnPrinter::new(array, self.null(), quoting::cells(array, table, self.null())?)
                        }
                        None => delimited_column(array, delimiter, self.null())?,
                    }
                }
                TextFormat::JsonLines => {
                    prefix.push(if position > 0 { b',' } else { b'{' });
                    let key = self.table.as_ref().map_or(field.name().as_str(), |table| table.json_key(field.name()));
                    write_json_key(key, &mut prefix);
                    json_column(array)?
                }
            };
            columns.push(column.with_prefix(prefix));
        }
        let is_json = self.format == TextFormat::JsonLines;
        let lone_null = self.lone_null();
        let line_end = self.line_end();
        write_rows(&mut columns, batch.num_rows(), out, |start, out| {
            if is_json {
                out.push(b'}');
            } else if out.len() == start {
                out.extend_from_slice(&lone_null);
            }
            out.push(line_end);
            on_line_end(out.len());
        });
        Ok(())
    }
}

/// The text of each row of a batch.
pub(crate) struct Lines {
    text: Vec<u8>,
    starts: Vec<usize>,
}

impl Lines {
    /// The text of `row`, without its line end.
    pub fn get(&self, row: usize) -> &[u8] {
        &self.text[self.starts[row]..self.starts[row + 1] - 1]
    }
}

fn formatted_in_zone(times: &dyn Array, zone: &Tz, pattern: &str) -> Result<ArrayRef> {
    let text = |micros| {
        let mut text = String::new();
        in_zone(micros, zone)
            .and_then(|time| time.format(pattern).write_to(&mut text).ok())
            .ok_or_else(|| Error::in_data("a time cannot be written in the table's timestamp_format"))?;
        Ok(text)
    };
    let texts = times.as_primitive::<TimestampMicrosecondType>().iter().map(|micros| micros.map(text).transpose());
    Ok(Arc::new(texts.collect::<Result<StringViewArray>>()?))
}

fn formatted(array: &dyn Array, options: DisplayOptions) -> Result<ArrayRef> {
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
