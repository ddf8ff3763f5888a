//! Rows as lines of CSV, TSV or JSON.

use std::sync::Arc;

use datafusion::arrow::array::{Array, ArrayRef, RecordBatch, StringViewArray};
use datafusion::arrow::datatypes::{DataType, SchemaRef};
use datafusion::arrow::util::display::{ArrayFormatter, FormatOptions};
use weir_decode::{Convention, Notation};

use super::fault::excerpt;
use super::nested::{hive_separators, join};
use super::print::{cell_text, delimited, json, plain, write_delimited, write_json_key};
use super::{Format, Kind};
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
    table: Option<Format>,
    marks_nulls: bool,
}

impl TextWriter {
    /// A writer of batches with this `schema`.
    pub fn new(format: TextFormat, schema: SchemaRef) -> Self {
        Self { format, schema, table: None, marks_nulls: false }
    }

    pub(crate) fn for_table(table: &Format, schema: SchemaRef) -> Self {
        let format = if table.kind == Kind::Json {
            TextFormat::JsonLines
        } else {
            TextFormat::Delimited(table.syntax.delimiter)
        };
        Self { format, schema, table: Some(table.clone()), marks_nulls: false }
    }

    /// A writer of CSV in which NULL is `\N`.
    pub(crate) fn with_marked_nulls(schema: SchemaRef) -> Self {
        Self { marks_nulls: true, ..Self::new(TextFormat::Delimited(b','), schema) }
    }

    fn null(&self) -> &str {
        match &self.table {
            _ if self.marks_nulls => "\\N",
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
        let Notation { date_format, timestamp_format, decimal, .. } = &table.notation;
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
            number if number.is_numeric() && *decimal == Some(Convention::European) => {
                let texts = cell_text(array)?.into_iter().map(|text| text.map(|text| text.replace('.', ",")));
                Arc::new(texts.collect::<StringViewArray>())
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
            joined
                .filter(|it| {
                    !it.contains([char::from(table.syntax.delimiter), '\n', '\r'])
                        && (it != self.null() || it.is_empty())
                })
                .ok_or_else(|| {
                    Error::in_data(format!(
                        "`{}` in column `{name}` holds a separator or reads as NULL, and this format has no quotes",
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
        self.write(batch, out, |_| {})
    }

    #[cfg(feature = "kafka")]
    pub(crate) fn lines(&self, batch: &RecordBatch) -> Result<Lines> {
        let (mut text, mut starts) = (Vec::new(), vec![0]);
        self.write(batch, &mut text, |end| starts.push(end)).map(|()| Lines { text, starts })
    }

    /// Also tells where each line has ended.
    fn write(&self, batch: &RecordBatch, out: &mut Vec<u8>, mut ended: impl FnMut(usize)) -> Result<()> {
        let arrays =
            self.schema.fields().iter().zip(batch.columns()).map(|(field, array)| self.respell(field.name(), array));
        let (arrays, mut columns) = (arrays.collect::<Result<Vec<_>>>()?, Vec::new());
        for (position, (field, array)) in self.schema.fields().iter().zip(&arrays).enumerate() {
            let mut lead = Vec::new();
            let print = match self.format {
                TextFormat::Delimited(delimiter) => {
                    lead.extend((position > 0).then_some(delimiter));
                    if self.table.as_ref().is_none_or(|table| table.syntax.quoted) {
                        delimited(array, delimiter, self.null())?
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
            ended(out.len());
        }
        Ok(())
    }
}

/// The text of each row of a batch.
#[cfg(feature = "kafka")]
pub(crate) struct Lines {
    text: Vec<u8>,
    starts: Vec<usize>,
}

#[cfg(feature = "kafka")]
impl Lines {
    /// Without its line end.
    pub fn get(&self, row: usize) -> &[u8] {
        &self.text[self.starts[row]..self.starts[row + 1] - 1]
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
