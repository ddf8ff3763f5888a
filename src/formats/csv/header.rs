//! The *preamble* of a delimited input whose columns are known: all that stands above its rows.
//!
//! A preamble may have a `sep=` line, titles and notes, a header, and a row of units. A *value* here is a number or a
//! date, and a *word* is text that is neither.

use datafusion::arrow::datatypes::{FieldRef, Fields};
use weir_decode::{Blanks, MAX_LIVE_RECORD_LINES, Syntax, Width, count_lines};

use super::record::{CsvRecord, MAX_PREAMBLE_RECORDS, MAX_ROW_LIKE_NOTES, PROBE_BYTES, records, stated_delimiter};
use crate::formats::lines::blocks::after_skipped_lines;
use crate::formats::lines::cell_kinds::{are_units, is_null, is_value, is_word, needs_value, usable_names};
use crate::formats::{FormatOptions, Part};
use crate::{Error, Result};

/// How many records must be padded for an input to count as padded throughout.
const PADDED_RECORDS: usize = 1000;

/// What the start of an input has shown.
pub struct Preamble {
    pub syntax: Syntax,
    /// Whether cells have spaces around them that are no part of their text.
    pub is_padded: bool,
    pub blanks: Blanks,
    /// If the input may be a spreadsheet's export, how many rows of bare delimiters at its end show that it is one.
    pub min_unused_rows: Option<usize>,
    /// Where the rows start.
    pub body: usize,
    /// How many records above those are left out, apart from the header.
    pub skipped: usize,
    /// `None` if columns match by position.
    pub by_name: Option<ColumnMapping>,
    pub notices: Vec<String>,
}

/// Where a header has the table's columns.
pub struct ColumnMapping {
    /// For each stored column, the index of its cell.
    pub cells: Vec<Option<usize>>,
    /// How many cells the header has.
    pub width: usize,
}

/// How a header contradicts the declared columns.
struct Contradiction {
    cause: String,
    help: String,
}

/// How well a delimiter suits the first records. The fields count in their order.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct DelimiterScore {
    /// If a record names the columns, how many cells it has, up to 2.
    header_cells: Option<usize>,
    is_rectangular: bool,
    rows: usize,
    wins_tie: bool,
}

/// What the first records are, under one delimiter.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum HeaderMatch {
    /// The record at this index is a header that names the columns.
    Names(usize),
    /// The record at this index is a header with other names.
    Words(usize),
    /// There is no header, and some record is a row.
    Rows,
    /// No record so far is a header or a row.
    Nothing,
}

/// Finds the preamble in the inputs of a table with these `stored` columns, whose rows must have `width` cells.
pub struct HeaderDetector<'a> {
    pub format: &'a FormatOptions,
    pub stored: &'a Fields,
    pub width: usize,
}

impl HeaderDetector<'_> {
    /// The preamble of an input that starts with `bytes`. `None` until those are enough to tell, which they are as soon
    /// as they hold a row.
    pub fn detect(&self, bytes: &[u8], part: Part) -> Result<Option<Preamble>> {
        let mut preamble = Preamble::none(self.format);
        let Some(start) = after_skipped_lines(bytes, self.format.skip) else {
            preamble.body = bytes.len();
            preamble.skipped = count_lines(bytes);
            return Ok(part.is_last.then_some(preamble));
        };
        preamble.body = start;
        preamble.skipped = self.format.skip;
        if self.format.is_exact {
            Ok(self.declared_preamble(bytes, preamble, part))
        } else {
            self.guessed_preamble(bytes, preamble, part)
        }
    }

    /// The preamble of an input that is laid out as its table says, with columns by position.
    fn declared_preamble(&self, bytes: &[u8], mut preamble: Preamble, part: Part) -> Option<Preamble> {
        if self.format.header == Some(false) {
            return Some(preamble);
        }
        let Some(first) = records(bytes, preamble.body, preamble.syntax, 1).pop() else {
            let starts_blank = self.format.header.is_none() && count_lines(&bytes[preamble.body..]) > 0;
            return (part.is_last || starts_blank).then_some(preamble);
        };
        if self.format.header == Some(true) {
            preamble.body = first.end;
        } else if first.start == preamble.body && self.is_unannounced_header(&first) {
            preamble.notices.push(format!("{}: left out a line of column names: {}", part.input, first.excerpt(bytes)));
            preamble.body = first.end;
            preamble.skipped += 1;
        }
        Some(preamble)
    }

    /// Whether `row` has only words, and above some column of numbers or dates that column's own name, alone or as in
    /// `stock_price_open`. Hive could make nothing but NULLs of it, and never writes such a line.
    fn is_unannounced_header(&self, row: &CsvRecord) -> bool {
        let names_values = |(field, cell): (&FieldRef, &String)| {
            let cell = cell.to_lowercase();
            let is_name = |word: &str| word == field.name() || word.strip_suffix('s') == Some(field.name().as_str());
            needs_value(field.data_type()) && (is_name(&cell) || cell.split(['_', ' ']).any(is_name))
        };
        row.cells.len() == self.stored.len()
            && row.cells.iter().all(|cell| is_word(cell, &self.format.notation))
            && self.stored.iter().zip(&row.cells).any(names_values)
    }

    fn guessed_preamble(&self, bytes: &[u8], mut preamble: Preamble, part: Part) -> Result<Option<Preamble>> {
        let stated = if self.format.syntax.quoted { stated_delimiter(bytes, preamble.body) } else { None };
        let start = stated.map_or(preamble.body, |(_, next)| next);
        let (syntax, found) = self.choose_syntax(bytes, start, stated.map(|(delimiter, _)| delimiter));
        let is_overdue = part.is_last || count_lines(&bytes[..bytes.len().min(PROBE_BYTES)]) >= MAX_LIVE_RECORD_LINES;
        preamble.syntax = syntax;
        preamble.body = start;
        let (header, by_name) = match self.find(&found) {
            HeaderMatch::Nothing if found.is_empty() && bytes.trim_ascii().is_empty() => return Ok(None),
            HeaderMatch::Nothing if !is_overdue && found.len() < MAX_PREAMBLE_RECORDS => return Ok(None),
            HeaderMatch::Nothing | HeaderMatch::Rows => {
                preamble.is_padded = found.first().is_some_and(|first| is_padded(bytes, first, syntax));
                return Ok(Some(preamble));
            }
            HeaderMatch::Names(header) => (header, true),
            HeaderMatch::Words(header) => (header, false),
        };
        let row = &found[header];
        let name = part.input;
        if header > 0 {
            let lines = if header == 1 { "a line".to_owned() } else { format!("{header} lines") };
            preamble.notices.push(format!("{name}: left out {lines} above the header: {}", found[0].excerpt(bytes)));
            preamble.skipped += header;
        }
        let cell_indexes = self.cell_indexes(row);
        let checked =
            if by_name { self.check_no_repeats(row, &cell_indexes) } else { self.check_order(row, &cell_indexes) };
        if let Err(Contradiction { cause, help }) = checked {
            return Err(Error::in_data(format!("{name}: {cause}: {}", row.excerpt(bytes))).with_help(help));
        }
        if by_name {
            preamble.by_name = Some(ColumnMapping { cells: cell_indexes, width: row.cells.len() });
        } else if self.format.header.is_none() {
            preamble.skipped += 1;
            let row_text = row.excerpt(bytes);
            preamble
                .notices
                .push(format!("{name}: this line was taken for a header, and columns match by position: {row_text}"));
        }
        preamble.body = row.end;
        preamble.is_padded = is_padded(bytes, row, syntax);
        // Spreadsheets end lines in CRLF, and so do some programs.
        let has_returns = bytes[..row.end].ends_with(b"\r\n");
        if syntax.quoted && (header > 0 || stated.is_some()) {
            preamble.blanks = Blanks::Skipped;
        } else if syntax.quoted && has_returns {
            preamble.min_unused_rows = Some(if bytes.starts_with("\u{feff}".as_bytes()) { 1 } else { 2 });
        } else if syntax.quoted && row.cells.len() == 1 {
            // This is how DuckDB writes a NULL that is alone in its row.
            preamble.blanks = Blanks::All;
        }
        match found.get(header + 1) {
            None if !is_overdue && count_lines(&bytes[row.end..]) == 0 => return Ok(None),
            Some(next)
                if syntax.quoted
                    && !part.is_own
                    && are_units(self.typed_cells(next, &preamble), &self.format.notation) =>
            {
                preamble.notices.push(format!("{name}: left out a row of units: {}", next.excerpt(bytes)));
                preamble.body = next.end;
                preamble.skipped += 1;
            }
            _ => {}
        }
        Ok(Some(preamble))
    }

    /// The delimiter under which the first records make most sense, and those records.
    fn choose_syntax(&self, bytes: &[u8], start: usize, stated: Option<u8>) -> (Syntax, Vec<CsvRecord>) {
        let usual = self.format.syntax;
        let own = match stated {
            Some(delimiter) if self.format.detects_delimiter => Syntax { delimiter, ..usual },
            _ => usual,
        };
        let is_free = self.format.detects_delimiter && stated.is_none();
        let first = records(bytes, start, own, 2);
        let end = first.last().map_or(start, |last| last.end);
        let has = |delimiter: &u8, end: usize| *delimiter != own.delimiter && bytes[start..end].contains(delimiter);
        let is_alone = !is_free || !Syntax::DELIMITERS.iter().any(|it| has(it, end));
        let starts_plainly = |row: &CsvRecord| {
            self.is_names(row) || (is_alone && self.is_typed() && !self.format.notation.is_guessed && self.is_data(row))
        };
        if first.first().is_some_and(starts_plainly) && !first.iter().any(|row| row.follows_blank) {
            return (own, first);
        }
        let end = bytes.len().min(start + PROBE_BYTES);
        let others = Syntax::DELIMITERS.into_iter().filter(|it| is_free && has(it, end));
        let read = |delimiter| {
            let syntax = Syntax { delimiter, ..usual };
            (syntax, records(bytes, start, syntax, MAX_PREAMBLE_RECORDS))
        };
        let score = |(syntax, found): &(Syntax, Vec<CsvRecord>)| {
            let header = found.iter().find(|row| self.is_names(row));
            let rows = found.iter().filter(|row| self.is_data(row) && row.cells.len() >= self.width.min(2)).count();
            let is_rectangular = found.iter().all(|row| row.cells.len() == self.width);
            // `Bonn;12,50` is a row under either, and what ends in a number is seldom meant to be cut at the comma.
            let may_have_decimal_commas = rows > 0 && self.is_typed() && self.width > 1;
            DelimiterScore {
                header_cells: header.map(|row| row.cells.len().min(2)),
                is_rectangular: is_rectangular && (rows > 0 || *syntax == own),
                rows,
                wins_tie: if may_have_decimal_commas { syntax.delimiter != b',' } else { *syntax == own },
            }
        };
        others.chain([own.delimiter]).map(read).max_by_key(score).unwrap_or((own, first))
    }

    /// Which of the `found` records is the header, if any is.
    fn find(&self, found: &[CsvRecord]) -> HeaderMatch {
        let Some(first) = found.first() else { return HeaderMatch::Nothing };
        let is_message_row = self.format.header.is_none() && self.format.is_of_messages && !self.is_names(first);
        if self.format.header == Some(false) || is_message_row {
            return HeaderMatch::Rows;
        }
        let first_data = found.iter().position(|row| self.is_data(row));
        let has_row_above = |index: usize| found[..index].iter().any(|row| self.is_like_row(row));
        // Whether all that stands above the record at `index` can be titles and notes.
        let may_be_header = |index: usize| {
            if !self.format.syntax.quoted {
                return index == 0;
            }
            let is_set_off =
                found[index].follows_blank || (self.format.notation.is_guessed && self.is_names(&found[index]));
            let has_only_notes = index <= MAX_ROW_LIKE_NOTES || !has_row_above(index);
            first_data.is_none_or(|data| index <= data) || (is_set_off && has_only_notes)
        };
        let first_header = |is_match: &dyn Fn(&CsvRecord) -> bool| {
            found.iter().position(is_match).filter(|&index| may_be_header(index))
        };

        if let Some(index) = first_header(&|row| self.is_names(row)) {
            return HeaderMatch::Names(index);
        }
        if let Some(index) = first_header(&|row| self.has_words_for_values(row)) {
            let is_above_rows = first_data.is_none_or(|data| index < data) && !has_row_above(index);
            if index == 0 || is_above_rows {
                return HeaderMatch::Words(index);
            }
        }
        if self.format.header == Some(true) {
            if self.is_typed() || first.cells.get(self.width - 1).is_some_and(|last| !last.is_empty()) {
                return HeaderMatch::Words(0);
            }
            return HeaderMatch::Words(first_header(&|row| 2 * row.filled() > self.width).unwrap_or(0));
        }
        if found.iter().any(|row| self.fits(row)) { HeaderMatch::Rows } else { HeaderMatch::Nothing }
    }

    /// For each stored column, the cell of `header` that names it.
    fn cell_indexes(&self, header: &CsvRecord) -> Vec<Option<usize>> {
        let names: Vec<_> = usable_names(&header.cells).iter().map(|name| name.to_lowercase()).collect();
        self.stored.iter().map(|field| names.iter().position(|name| name == field.name())).collect()
    }

    /// Whether `row` names all columns; or where they are optional, whether most of its cells name one.
    fn is_names(&self, row: &CsvRecord) -> bool {
        if self.format.header == Some(false) {
            return false;
        }
        let cells = self.cell_indexes(row);
        let named = cells.iter().flatten().filter(|&&index| !row.cells[index].is_empty()).count();
        let names_all = cells.iter().all(Option::is_some);
        named > 0 && (names_all || (self.format.has_optional_columns && 2 * named > row.filled()))
    }

    /// Fails if a `header` that matches by name has a column's name again, in a cell that no column reads.
    fn check_no_repeats(&self, header: &CsvRecord, cells: &[Option<usize>]) -> Result<(), Contradiction> {
        for (field, cell) in self.stored.iter().zip(cells) {
            let Some(cell) = cell else { continue };
            let name = field.name();
            let is_repeat = |index: usize| header.cells[index].to_lowercase() == *name && !cells.contains(&Some(index));
            if (cell + 1..header.cells.len()).any(is_repeat) {
                return Err(Contradiction {
                    cause: format!("the header names `{name}` twice"),
                    help: "declare the columns in the file's order, under names that differ".to_owned(),
                });
            }
        }
        Ok(())
    }

    /// Fails if a `header` that matches by position has a column's name at another position.
    fn check_order(&self, header: &CsvRecord, cells: &[Option<usize>]) -> Result<(), Contradiction> {
        for (column, &cell) in cells.iter().enumerate() {
            let Some(cell) = cell else { continue };
            if cell == column || header.cells[cell].is_empty() {
                continue;
            }
            let missing = self.stored.iter().zip(cells).filter(|(_, cell)| cell.is_none());
            let missing: Vec<_> = missing.map(|(field, _)| format!("`{}`", field.name())).collect();
            let name = self.stored[column].name();
            return Err(Contradiction {
                cause: format!(
                    "`{name}` is declared as column {}, but is column {} of the header",
                    column + 1,
                    cell + 1
                ),
                help: format!(
                    "the header lacks {}: declare the header's own names, declare the columns in its order, \
                     or set `optional_columns = true`",
                    missing.join(", ")
                ),
            });
        }
        Ok(())
    }

    /// Whether any column holds numbers or dates.
    fn is_typed(&self) -> bool {
        self.stored.iter().any(|field| needs_value(field.data_type()))
    }

    /// The cells of `row` where a number or date belongs, by position.
    fn values<'r>(&self, row: &'r CsvRecord) -> impl Iterator<Item = &'r str> {
        self.stored.iter().zip(&row.cells).filter(|(field, _)| needs_value(field.data_type())).map(|(_, cell)| &**cell)
    }

    /// The cells of `row` that are of the table, each with whether a number or date belongs there.
    fn typed_cells<'r>(&self, row: &'r CsvRecord, preamble: &Preamble) -> impl Iterator<Item = (&'r str, bool)> {
        let cell = |(column, field): (usize, &FieldRef)| {
            Some((row.cells.get(preamble.cell_of(column)?)?.as_str(), needs_value(field.data_type())))
        };
        self.stored.iter().enumerate().filter_map(cell)
    }

    fn has_width(&self, row: &CsvRecord) -> bool {
        let has_no_more = || row.cells.iter().skip(self.width).all(String::is_empty);
        match self.format.width {
            Width::Exact => row.cells.len() >= self.width && has_no_more(),
            Width::Ragged => has_no_more(),
            Width::AtLeast => row.cells.len() >= self.width,
            Width::Any => true,
        }
    }

    /// Whether the record could be a row. What a job does not read need not fit, so one value that does is enough.
    fn fits(&self, row: &CsvRecord) -> bool {
        let notation = &self.format.notation;
        self.has_width(row) && (self.values(row).all(|cell| is_null(cell, notation)) || self.is_data(row))
    }

    /// Whether the record is surely a row, and no title with separators after it.
    fn is_data(&self, row: &CsvRecord) -> bool {
        let has_content = if self.is_typed() {
            self.values(row).any(|cell| is_value(cell, &self.format.notation))
        } else {
            2 * row.filled() > self.width
        };
        has_content && self.has_width(row) && !row.is_labelled_note()
    }

    /// Whether the record may be a row whose values are NULL. A header of other names below it must not make it a note.
    fn is_like_row(&self, row: &CsvRecord) -> bool {
        self.fits(row) && row.filled() > 1 && 2 * row.filled() > self.width
    }

    /// Whether some column needs a number or date, and each such column has a word instead.
    fn has_words_for_values(&self, row: &CsvRecord) -> bool {
        let needed = self.stored.iter().filter(|field| needs_value(field.data_type())).count();
        let words = self.values(row).filter(|cell| is_word(cell, &self.format.notation)).count();
        needed > 0 && words == needed && row.filled() >= self.width.min(2) && !row.is_labelled_note()
    }
}

/// Whether the records from the `first` on all have spaces beside their delimiters, as `a, b, c` has.
fn is_padded(bytes: &[u8], first: &CsvRecord, syntax: Syntax) -> bool {
    syntax.quoted
        && first.has_padding
        && !first.lacks_padding
        && first.cells.iter().skip(1).any(|cell| !cell.is_empty())
        && records(bytes, first.end, syntax, PADDED_RECORDS).iter().all(|row| !row.lacks_padding)
}

impl Preamble {
    /// The preamble of an input that has nothing but rows.
    pub fn none(format: &FormatOptions) -> Self {
        Self {
            syntax: format.syntax,
            is_padded: false,
            blanks: format.blanks(),
            min_unused_rows: None,
            body: 0,
            skipped: 0,
            by_name: None,
            notices: Vec::new(),
        }
    }

    /// The cell that holds a stored column.
    pub fn cell_of(&self, column: usize) -> Option<usize> {
        match &self.by_name {
            Some(mapping) => mapping.cells[column],
            None => Some(column),
        }
    }
}
