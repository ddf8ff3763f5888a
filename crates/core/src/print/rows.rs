//! The texts of several columns, joined into rows.

use arrow::array::Array;
use arrow::buffer::NullBuffer;

use super::Printer;
use super::short::{ShortPrinter, ShortText};

/// Columns are printed for this many rows at a time, so that their texts stay in the fastest cache.
const BLOCK_ROWS: usize = 64;

/// The most that is reserved for text which is only expected.
const MAX_RESERVED_BYTES: usize = 16 << 20;

/// How one column of a batch is written.
pub struct ColumnPrinter<'a> {
    /// What comes before each value: a delimiter, or a key.
    prefix: Vec<u8>,
    nulls: Option<NullBuffer>,
    null: &'a str,
    short: Option<ShortPrinter<'a>>,
    /// For the values that `short` leaves empty.
    general: Printer<'a>,
    /// The texts of the current block.
    texts: [ShortText; BLOCK_ROWS],
}

impl<'a> ColumnPrinter<'a> {
    /// A printer of `array`, which spells NULL as `null` and leaves every other value to `general`.
    pub fn new(array: &dyn Array, null: &'a str, general: Printer<'a>) -> Self {
        let texts = [ShortText::EMPTY; BLOCK_ROWS];
        Self { prefix: Vec::new(), nulls: array.logical_nulls(), null, short: None, general, texts }
    }

    /// Has `prefix` written before each value.
    pub fn with_prefix(self, prefix: Vec<u8>) -> Self {
        Self { prefix, ..self }
    }

    pub(super) fn with_short(self, short: Option<ShortPrinter<'a>>) -> Self {
        Self { short, ..self }
    }

    fn start_block(&mut self, first_row: usize, rows: usize) {
        let Some(short) = &self.short else { return };
        short(first_row, &mut self.texts[..rows]);
        if let Some(nulls) = &self.nulls {
            for index in (0..rows).filter(|index| nulls.is_null(first_row + index)) {
                self.texts[index] = ShortText::EMPTY;
            }
        }
    }

    #[inline(always)]
    fn append(&self, row: usize, out: &mut Vec<u8>) {
        match *self.prefix {
            [] => {}
            [delimiter] => out.push(delimiter),
            _ => out.extend_from_slice(&self.prefix),
        }
        let text = &self.texts[row % BLOCK_ROWS];
        if !text.is_empty() {
            text.append_to(out);
        } else if self.nulls.as_ref().is_some_and(|nulls| nulls.is_null(row)) {
            out.extend_from_slice(self.null.as_bytes());
        } else {
            (self.general)(row, out);
        }
    }
}

/// Appends so many `rows` of `columns`. After the values of each, `end_row` is told where in `out` they start.
pub fn write_rows(
    columns: &mut [ColumnPrinter],
    rows: usize,
    out: &mut Vec<u8>,
    mut end_row: impl FnMut(usize, &mut Vec<u8>),
) {
    let length_before = out.len();
    for first_row in (0..rows).step_by(BLOCK_ROWS) {
        if first_row == BLOCK_ROWS {
            let expected_bytes = (out.len() - length_before) * (rows / BLOCK_ROWS);
            out.reserve((expected_bytes + expected_bytes / 4).min(MAX_RESERVED_BYTES));
        }
        let block = first_row..rows.min(first_row + BLOCK_ROWS);
        for column in columns.iter_mut() {
            column.start_block(first_row, block.len());
        }
        for row in block {
            let start = out.len();
            for column in columns.iter() {
                column.append(row, out);
            }
            end_row(start, out);
        }
    }
}
