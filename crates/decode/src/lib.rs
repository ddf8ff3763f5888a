//! weir's decoding kernel: delimited text and JSON in, Arrow columns out. It does no I/O.
//!
//! A *block* is some bytes of an input, starting at a record. A *record* is one line, or several if a quoted cell
//! has line breaks, and consists of *cells*. A record becomes a *row* unless it is blank, a comment or bad. A *misfit*
//! is a cell whose text is no value of its column's type.
//!
//! [`Index`] finds the cells and records of a block with SIMD. [`CsvDecoder`] checks each record's shape and hands
//! the wanted cells to [`Cells::convert`], a column at a time. [`scan_json`] finds the cells of JSON Lines, which are
//! converted in the same way.

mod bits;
mod bytewise;
mod column;
mod csv;
mod index;
mod json;
mod lines;
mod locale;
mod number;
mod syntax;
#[cfg(test)]
mod tests;
mod text;
mod time;

pub use column::{Cells, Dialect, EXACT_DIGITS, Notation, Quoting, is_null_number, parse_bool};
pub use csv::{Blanks, CsvDecoder, Layout, Width};
pub use index::Index;
pub use json::{JsonCells, NestedColumn, convert_json, scan_json};
pub use lines::{count_lines, line_at};
pub use locale::{ColumnLocale, Locale, LocaleEvidence, is_code, spelled_number};
pub use number::{parse_float, parse_scaled};
pub use syntax::Syntax;
pub use time::{TimeParser, is_time, local_to_utc, parse_date};

use arrow_array::{ArrayRef, BooleanArray};
use arrow_schema::ArrowError;

/// The most bytes that one record may take.
pub const MAX_RECORD_BYTES: usize = 16 << 20;

/// How many lines a quoted cell may stay open on a live feed.
pub const MAX_LIVE_RECORD_LINES: usize = 100;

/// A range of bytes in a block.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Span {
    /// The first byte.
    pub start: u32,
    /// One past the last byte.
    pub end: u32,
}

impl Span {
    /// The span of `start..end`. Blocks are far smaller than 4 GiB.
    pub fn new(start: usize, end: usize) -> Self {
        Self { start: start as u32, end: end as u32 }
    }

    /// The bytes of `block` that the span covers.
    #[inline]
    pub fn of(self, block: &[u8]) -> &[u8] {
        &block[self.start as usize..self.end as usize]
    }

    /// The span without the spaces at its ends.
    pub(crate) fn trimmed(self, block: &[u8]) -> Self {
        let text = self.of(block);
        let is_space = |byte: &&u8| **byte == b' ';
        let before = text.iter().take_while(is_space).count();
        let after = text[before..].iter().rev().take_while(is_space).count();
        Self { start: self.start + before as u32, end: self.end - after as u32 }
    }

    fn shifted(self, by: usize) -> Self {
        Self { start: self.start + by as u32, end: self.end + by as u32 }
    }
}

/// Why a record is bad.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Fault {
    /// It has the wrong number of cells.
    Width {
        /// The cells that it has.
        found: usize,
        /// The cells that it needs.
        expected: usize,
    },
    /// A quoted cell never ends.
    OpenQuote,
    /// A quoted cell goes on after its closing quote.
    AfterQuote,
    /// It is longer than [`MAX_RECORD_BYTES`].
    TooLong,
    /// It sums up the rows above it.
    Totals,
    /// It breaks the rules of its format in another way.
    Malformed(String),
    /// A value does not fit its column.
    Misfit {
        /// The index of its column among the decoded columns.
        column: usize,
        /// The value as written.
        value: Vec<u8>,
    },
}

/// A record that could not become a row.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct BadRecord {
    /// Where it lies, without its line end.
    pub span: Span,
    /// What is wrong with it.
    pub fault: Fault,
}

/// The whole records at the start of a block.
#[derive(Debug, Default)]
pub struct Decoded {
    /// The wanted columns of the good records.
    pub columns: Vec<ArrayRef>,
    /// Where each good record lies, without its line end.
    pub rows: Vec<Span>,
    /// The other records, in input order.
    pub bad: Vec<BadRecord>,
    /// How many comments and rows of bare delimiters were left out.
    pub skipped: usize,
    /// The first fault that cost no row, since the dialect reads NULL for it or ignores it.
    pub tolerated: Option<Fault>,
    /// The bytes used. The rest is an unfinished record.
    pub consumed: usize,
    /// The lines in the bytes used.
    pub lines: usize,
}

impl Decoded {
    /// Converts one more column, and notes the rows whose value does not fit.
    pub fn push_column(
        &mut self,
        cells: &Cells,
        data_type: &arrow_schema::DataType,
        notation: &Notation,
    ) -> Result<(), ArrowError> {
        let (array, mut misfits) = cells.convert(data_type, notation)?;
        let column = self.columns.len();
        // Text that is not UTF-8 is a matter of its encoding, and never NULL.
        if notation.is_lenient
            && *data_type != arrow_schema::DataType::Utf8View
            && let Some(&row) = misfits.first()
        {
            self.tolerated.get_or_insert(Fault::Misfit { column, value: cells.content(cells.spans[row]).into_owned() });
            misfits.clear();
        }
        self.bad.extend(misfits.iter().map(|&row| {
            let value = cells.content(cells.spans[row]).into_owned();
            BadRecord { span: self.rows[row], fault: Fault::Misfit { column, value } }
        }));
        self.columns.push(array);
        Ok(())
    }

    /// Puts the bad records in order, one entry each.
    fn sort_bad(&mut self) {
        self.bad.sort_by_key(|bad| bad.span.start);
        self.bad.dedup_by_key(|bad| bad.span.start);
    }

    /// Drops the rows that turned out to be bad, and those past the bytes used.
    pub fn drop_bad_rows(&mut self) -> Result<(), ArrowError> {
        self.sort_bad();
        if self.bad.is_empty() {
            return Ok(());
        }
        let mut bad = self.bad.iter().map(|bad| bad.span.start).peekable();
        let mut keep = Vec::with_capacity(self.rows.len());
        self.rows.retain(|row| {
            while bad.next_if(|&start| start < row.start).is_some() {}
            let good = bad.peek() != Some(&row.start) && (row.start as usize) < self.consumed;
            keep.push(good);
            good
        });
        if self.rows.len() < keep.len() {
            let keep = arrow_select::filter::FilterBuilder::new(&BooleanArray::from(keep)).optimize().build();
            for column in &mut self.columns {
                *column = keep.filter(column)?;
            }
        }
        Ok(())
    }

    /// The consecutive `parts` of a block as one. Each must have been [shifted](Self::shift) to its place.
    pub fn join(mut parts: Vec<Self>) -> Result<Self, ArrowError> {
        let mut whole = parts.pop().unwrap_or_default();
        if parts.is_empty() {
            return Ok(whole);
        }
        for (position, column) in whole.columns.iter_mut().enumerate() {
            let mut pieces: Vec<_> = parts.iter().map(|part| part.columns[position].as_ref()).collect();
            pieces.push(column.as_ref());
            *column = arrow_select::concat::concat(&pieces)?;
        }
        whole.skipped += parts.iter().map(|part| part.skipped).sum::<usize>();
        whole.tolerated = parts.iter().find_map(|part| part.tolerated.clone()).or(whole.tolerated);
        whole.rows.splice(..0, parts.iter().flat_map(|part| part.rows.iter().copied()));
        whole.bad.splice(..0, parts.into_iter().flat_map(|part| part.bad));
        Ok(whole)
    }

    /// Moves every position on by `bytes` and `lines`, for a block that began further in.
    pub fn shift(&mut self, bytes: usize, lines: usize) {
        if bytes > 0 {
            for row in &mut self.rows {
                *row = row.shifted(bytes);
            }
            for bad in &mut self.bad {
                bad.span = bad.span.shifted(bytes);
            }
        }
        self.consumed += bytes;
        self.lines += lines;
    }
}
