//! Rows to an Excel workbook. A cell is a number, a date or text by its column's type, and never a formula.

use std::fs::File;
use std::io;
use std::ops::Range;

use datafusion::arrow::array::{Array, ArrayRef, AsArray, RecordBatch};
use datafusion::arrow::datatypes::{DataType, Date32Type, Schema, TimestampMicrosecondType};
use rust_xlsxwriter::{Format as CellFormat, Workbook, Worksheet, XlsxError};

use crate::formats::{FileWriter, cell_text};
use crate::types::{DAY, UTC, in_zone};
use crate::{Error, Result};

const MAX_SHEET_ROWS: usize = 1 << 20;
const MAX_SHEET_COLUMNS: usize = 1 << 14;

/// A sheet's number for the day 1970-01-01.
const EPOCH_DAY: f64 = 25_569.0;

/// The days that a sheet counts rightly: from March 1900 to the year 9999.
const VALID_DAYS: Range<f64> = 61.0..2_958_466.0;

/// A sheet keeps this many digits of a number, so a longer exact one goes in as text.
const MAX_DIGITS: usize = 15;

/// The bounds on a column's width, and the room beside its longest value, in characters.
const MIN_WIDTH: usize = 8;
const MAX_WIDTH: usize = 60;
const MARGIN: usize = 2;

pub struct WorkbookWriter {
    workbook: Workbook,
    file: File,
    /// How many rows the sheet has, the header included.
    rows: usize,
    /// The length of each column's longest value.
    widths: Vec<usize>,
}

/// One column of a batch, ready for a sheet.
struct SheetColumn {
    /// Each value as text. NULL is `None`.
    texts: Vec<Option<String>>,
    /// Each value as a sheet's number, where that loses nothing.
    numbers: Vec<Option<f64>>,
    /// How those numbers are shown.
    format: CellFormat,
}

impl SheetColumn {
    fn of(column: &ArrayRef) -> Result<Self> {
        let texts = cell_text(column)?;
        let shown_as = |pattern: &str| CellFormat::new().set_num_format(pattern);
        let (numbers, format) = match column.data_type() {
            DataType::Date32 => {
                let days = column.as_primitive::<Date32Type>().iter().map(|days| sheet_day(days?.into()));
                (days.collect(), shown_as("yyyy-mm-dd"))
            }
            DataType::Timestamp(_, zone) if let Some(times) = column.as_primitive_opt::<TimestampMicrosecondType>() => {
                let zone = zone.as_deref().unwrap_or(UTC).parse()?;
                let local_day = |micros| {
                    let local = in_zone(micros, &zone)?.naive_local();
                    sheet_day(local.and_utc().timestamp_micros() as f64 / DAY as f64)
                };
                (times.iter().map(|time| local_day(time?)).collect(), shown_as("yyyy-mm-dd hh:mm:ss"))
            }
            number if number.is_numeric() => {
                let format = match *number {
                    DataType::Decimal128(_, scale @ 1..=15) => shown_as(&format!("0.{}", "0".repeat(scale as usize))),
                    _ if number.is_integer() => shown_as("0"),
                    _ => CellFormat::new(),
                };
                (texts.iter().map(|text| sheet_number(text.as_deref()?, number)).collect(), format)
            }
            _ => (vec![None; column.len()], CellFormat::new()),
        };
        Ok(Self { texts, numbers, format })
    }
}

/// A sheet's number for a time that is `days` after the start of 1970, if it has one.
fn sheet_day(days: f64) -> Option<f64> {
    let day = EPOCH_DAY + days;
    VALID_DAYS.contains(&day).then_some(day)
}

/// The number of `data_type` that is written as `text`, if a sheet can hold it.
fn sheet_number(text: &str, data_type: &DataType) -> Option<f64> {
    let value: f64 = text.parse().ok()?;
    let digits = text.trim_matches(['-', '0', '.']).bytes().filter(u8::is_ascii_digit).count();
    (value.is_finite() && (data_type.is_floating() || digits <= MAX_DIGITS)).then_some(value)
}

fn write_error(error: XlsxError) -> Error {
    Error::io("write the workbook", error)
}

fn only_sheet(workbook: &mut Workbook) -> Result<&mut Worksheet> {
    workbook.worksheet_from_index(0).map_err(write_error)
}

impl WorkbookWriter {
    pub fn new(file: File, schema: &Schema) -> Result<Self> {
        if schema.fields().len() > MAX_SHEET_COLUMNS {
            return Err(Error::new("a sheet holds 16,384 columns, and the result has more").with_help("select fewer"));
        }
        let mut workbook = Workbook::new();
        let sheet = workbook.add_worksheet_with_constant_memory().map_err(write_error)?;
        let bold = CellFormat::new().set_bold();
        for (column, field) in schema.fields().iter().enumerate() {
            sheet.write_string_with_format(0, column as u16, field.name(), &bold).map_err(write_error)?;
        }
        sheet.set_freeze_panes(1, 0).map_err(write_error)?;
        let widths = schema.fields().iter().map(|field| field.name().chars().count()).collect();
        Ok(Self { workbook, file, rows: 1, widths })
    }

    fn add_rows(&mut self, batch: &RecordBatch) -> Result<()> {
        if self.rows + batch.num_rows() > MAX_SHEET_ROWS {
            return Err(Error::new("a sheet holds 1,048,575 rows under its header, and the result has more")
                .with_help("filter or sum up the rows, or write CSV or Parquet"));
        }
        let columns = batch.columns().iter().map(SheetColumn::of).collect::<Result<Vec<_>>>()?;
        let sheet = only_sheet(&mut self.workbook)?;
        for row in 0..batch.num_rows() {
            let sheet_row = (self.rows + row) as u32;
            for (index, column) in columns.iter().enumerate() {
                let Some(text) = &column.texts[row] else { continue };
                self.widths[index] = self.widths[index].max(text.len());
                let written = if let Some(number) = column.numbers[row] {
                    sheet.write_number_with_format(sheet_row, index as u16, number, &column.format)
                } else if let Some(flags) = batch.column(index).as_boolean_opt() {
                    sheet.write_boolean(sheet_row, index as u16, flags.value(row))
                } else {
                    sheet.write_string(sheet_row, index as u16, text)
                };
                written.map_err(|error| {
                    let name = batch.schema_ref().field(index).name();
                    Error::io(format_args!("write `{name}` of row {sheet_row} to the workbook"), error)
                        .with_help("shorten it with left(), or write CSV or Parquet")
                })?;
            }
        }
        self.rows += batch.num_rows();
        Ok(())
    }
}

impl FileWriter for WorkbookWriter {
    fn write(&mut self, batch: &RecordBatch) -> io::Result<()> {
        self.add_rows(batch).map_err(io::Error::other)
    }

    fn finish(self: Box<Self>) -> io::Result<File> {
        let Self { mut workbook, mut file, widths, .. } = *self;
        let sheet = only_sheet(&mut workbook).map_err(io::Error::other)?;
        for (column, width) in widths.iter().enumerate() {
            let width = (width + MARGIN).clamp(MIN_WIDTH, MAX_WIDTH);
            sheet.set_column_width(column as u16, width as f64).map_err(io::Error::other)?;
        }
        workbook.save_to_writer(&mut file).map_err(io::Error::other)?;
        Ok(file)
    }
}
