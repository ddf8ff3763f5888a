//! Rows to an Excel workbook. A cell is a number, a date or text by its column's type, and never a formula.

use std::fs::File;
use std::io;

use datafusion::arrow::array::{Array, ArrayRef, AsArray, RecordBatch};
use datafusion::arrow::datatypes::{DataType, Date32Type, Schema, TimestampMicrosecondType};
use rust_xlsxwriter::{Format, Workbook, Worksheet, XlsxError};

use crate::formats::cell_text;
use crate::types::{DAY, UTC, in_zone};
use crate::{Error, Result};

const SHEET_ROWS: usize = 1 << 20;
const SHEET_COLUMNS: usize = 1 << 14;

/// The day number of 1970-01-01, and the days that a sheet counts rightly: from March 1900 to the year 9999.
const EPOCH: f64 = 25_569.0;
const DAYS: std::ops::Range<f64> = 61.0..2_958_466.0;

/// A sheet keeps this many digits of a number, so a longer exact one goes in as text.
const DIGITS: usize = 15;

pub struct WorkbookWriter {
    workbook: Workbook,
    file: File,
    /// With the header.
    rows: usize,
    /// Of each column, in characters.
    widths: Vec<usize>,
}

fn failed(error: XlsxError) -> Error {
    Error::io("write the workbook", error)
}

/// Each value as a sheet's number, where that loses nothing, and how such numbers are shown.
fn numbers(column: &ArrayRef, texts: &[Option<String>]) -> Result<(Vec<Option<f64>>, Format)> {
    let day = |days: f64| Some(EPOCH + days).filter(|day| DAYS.contains(day));
    let shown_as = |pattern: &str| Format::new().set_num_format(pattern);
    Ok(match column.data_type() {
        DataType::Date32 => {
            let days = column.as_primitive::<Date32Type>().iter().map(|days| day(days?.into()));
            (days.collect(), shown_as("yyyy-mm-dd"))
        }
        DataType::Timestamp(_, zone) if let Some(times) = column.as_primitive_opt::<TimestampMicrosecondType>() => {
            let zone = zone.as_deref().unwrap_or(UTC).parse()?;
            let local = |micros| {
                let local = in_zone(micros, &zone)?.naive_local();
                day(local.and_utc().timestamp_micros() as f64 / DAY as f64)
            };
            (times.iter().map(|time| local(time?)).collect(), shown_as("yyyy-mm-dd hh:mm:ss"))
        }
        number if number.is_numeric() => {
            let read = |text: &Option<String>| {
                let (text, value) = text.as_ref().and_then(|text| Some((text, text.parse::<f64>().ok()?)))?;
                let digits = text.trim_matches(['-', '0', '.']).bytes().filter(u8::is_ascii_digit).count();
                (value.is_finite() && (number.is_floating() || digits <= DIGITS)).then_some(value)
            };
            let format = match *number {
                DataType::Decimal128(_, scale @ 1..=15) => shown_as(&format!("0.{}", "0".repeat(scale as usize))),
                _ if number.is_integer() => shown_as("0"),
                _ => Format::new(),
            };
            (texts.iter().map(read).collect(), format)
        }
        _ => (vec![None; column.len()], Format::new()),
    })
}

impl WorkbookWriter {
    pub fn new(file: File, schema: &Schema) -> Result<Self> {
        if schema.fields().len() > SHEET_COLUMNS {
            return Err(Error::new("a sheet holds 16,384 columns, and the result has more").with_help("select fewer"));
        }
        let (mut workbook, bold) = (Workbook::new(), Format::new().set_bold());
        let sheet = workbook.add_worksheet_with_constant_memory().map_err(failed)?;
        for (column, field) in schema.fields().iter().enumerate() {
            sheet.write_string_with_format(0, column as u16, field.name(), &bold).map_err(failed)?;
        }
        sheet.set_freeze_panes(1, 0).map_err(failed)?;
        let widths = schema.fields().iter().map(|field| field.name().chars().count()).collect();
        Ok(Self { workbook, file, rows: 1, widths })
    }

    fn sheet(workbook: &mut Workbook) -> Result<&mut Worksheet> {
        workbook.worksheet_from_index(0).map_err(failed)
    }

    pub fn write(&mut self, batch: &RecordBatch) -> Result<()> {
        if self.rows + batch.num_rows() > SHEET_ROWS {
            return Err(Error::new("a sheet holds 1,048,575 rows under its header, and the result has more")
                .with_help("filter or sum up the rows, or write CSV or Parquet"));
        }
        let prepare = |column: &ArrayRef| {
            let texts = cell_text(column)?;
            Ok((numbers(column, &texts)?, texts))
        };
        let (columns, sheet) =
            (batch.columns().iter().map(prepare).collect::<Result<Vec<_>>>()?, Self::sheet(&mut self.workbook)?);
        for row in 0..batch.num_rows() {
            for (column, ((numbers, format), texts)) in columns.iter().enumerate() {
                let (Some(text), at) = (&texts[row], (self.rows + row) as u32) else { continue };
                self.widths[column] = self.widths[column].max(text.len());
                let written = match (numbers[row], batch.column(column).as_boolean_opt()) {
                    (Some(number), _) => sheet.write_number_with_format(at, column as u16, number, format),
                    (_, Some(flags)) => sheet.write_boolean(at, column as u16, flags.value(row)),
                    _ => sheet.write_string(at, column as u16, text),
                };
                written.map_err(|error| {
                    let name = batch.schema_ref().field(column).name();
                    Error::io(format_args!("write `{name}` of row {at} to the workbook"), error)
                        .with_help("shorten it with left(), or write CSV or Parquet")
                })?;
            }
        }
        self.rows += batch.num_rows();
        Ok(())
    }

    pub fn finish(mut self) -> io::Result<File> {
        let sheet = Self::sheet(&mut self.workbook).map_err(io::Error::other)?;
        for (column, width) in self.widths.iter().enumerate() {
            sheet.set_column_width(column as u16, (width + 2).clamp(8, 60) as f64).map_err(io::Error::other)?;
        }
        self.workbook.save_to_writer(&mut self.file).map(|()| self.file).map_err(io::Error::other)
    }
}
