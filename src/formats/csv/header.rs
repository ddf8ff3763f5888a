//! The start of a delimited input whose columns are known: its delimiter, notes, header and row of units.

use datafusion::arrow::datatypes::{FieldRef, Fields};
use weir_decode::{Blanks, MAX_LIVE_RECORD_LINES, Syntax, Width, count_lines};

use super::record::{HEAD_RECORDS, NOTES_LIKE_ROWS, Record, records, stated_delimiter};
use crate::formats::lines::blocks::after_preamble;
use crate::formats::lines::cell_kinds::{are_units, is_null, is_value, is_word, needs_value, usable_names};
use crate::formats::{FormatOptions, Part};
use crate::{Error, Result};

/// How many records must be padded for an input to count as padded throughout.
const PADDED_RECORDS: usize = 1000;

pub struct Head {
    pub syntax: Syntax,
    pub is_padded: bool,
    pub blanks: Blanks,
    /// If the input may be a spreadsheet's export, how many rows of bare delimiters at its end show that it is one.
    pub min_unused_rows: Option<usize>,
    /// Where the rows start.
    pub body: usize,
    /// How many records above those are left out, apart from the header.
    pub skipped: usize,
    /// If columns match by name, the cell of each, and the header's width.
    pub places: Option<(Vec<Option<usize>>, usize)>,
    pub notices: Vec<String>,
}

/// What the first records are, under one delimiter.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Finding {
    /// The record at this place is a header that names the columns.
    Names(usize),
    /// It is a header with other names.
    Words(usize),
    Rows,
    Nothing,
}

/// Judges the inputs of a table with these `stored` columns, of which a row must have `width`.
pub struct Judge<'a> {
    pub format: &'a FormatOptions,
    pub stored: &'a Fields,
    pub width: usize,
}

impl Judge<'_> {
    /// `None` until `bytes`, the start of an input, are enough to tell. They are as soon as they hold a row.
    pub fn head(&self, bytes: &[u8], part: Part) -> Result<Option<Head>> {
        let mut head = Head::of_rows(self.format);
        let Some(start) = after_preamble(bytes, self.format.skip) else {
            head.body = bytes.len();
            head.skipped = count_lines(bytes);
            return Ok(part.is_last.then_some(head));
        };
        head.body = start;
        head.skipped = self.format.skip;
        if self.format.is_exact {
            Ok(self.stated_head(bytes, head, part))
        } else {
            self.guessed_head(bytes, head, part)
        }
    }

    /// The head of an input that is laid out as its table says, with columns by position.
    fn stated_head(&self, bytes: &[u8], mut head: Head, part: Part) -> Option<Head> {
        if self.format.header == Some(false) {
            return Some(head);
        }
        let Some(first) = records(bytes, head.body, head.syntax, 1).pop() else {
            let starts_blank = self.format.header.is_none() && count_lines(&bytes[head.body..]) > 0;
            return (part.is_last || starts_blank).then_some(head);
        };
        if self.format.header == Some(true) {
            head.body = first.end;
        } else if first.start == head.body && self.is_unannounced_header(&first) {
            head.notices.push(format!("{}: left out a line of column names: {}", part.input, first.shown(bytes)));
            head.body = first.end;
            head.skipped += 1;
        }
        Some(head)
    }

    /// Whether `row` has only words, and above some column of numbers or dates that column's own name, alone or as in
    /// `stock_price_open`. Hive could make nothing but NULLs of it, and never writes such a line.
    fn is_unannounced_header(&self, row: &Record) -> bool {
        let names_values = |(field, cell): (&FieldRef, &String)| {
            let cell = cell.to_lowercase();
            let is_name = |word: &str| word == field.name() || word.strip_suffix('s') == Some(field.name().as_str());
            needs_value(field.data_type()) && (is_name(&cell) || cell.split(['_', ' ']).any(is_name))
        };
        row.cells.len() == self.stored.len()
            && row.cells.iter().all(|cell| is_word(cell, &self.format.notation))
            && self.stored.iter().zip(&row.cells).any(names_values)
    }

    fn guessed_head(&self, bytes: &[u8], mut head: Head, part: Part) -> Result<Option<Head>> {
        let stated = stated_delimiter(bytes, head.body).filter(|_| self.format.syntax.quoted);
        let start = stated.map_or(head.body, |(_, next)| next);
        let (syntax, found) = self.choose_syntax(bytes, start, stated.map(|(delimiter, _)| delimiter));
        let is_overdue = part.is_last || count_lines(&bytes[..bytes.len().min(1 << 16)]) >= MAX_LIVE_RECORD_LINES;
        head.syntax = syntax;
        head.body = start;
        let (header, by_name) = match self.find(&found) {
            Finding::Nothing if found.is_empty() && bytes.trim_ascii().is_empty() => return Ok(None),
            Finding::Nothing if !is_overdue && found.len() < HEAD_RECORDS => return Ok(None),
            Finding::Nothing | Finding::Rows => {
                head.is_padded = found.first().is_some_and(|first| is_padded(bytes, first, syntax));
                return Ok(Some(head));
            }
            Finding::Names(header) => (header, true),
            Finding::Words(header) => (header, false),
        };
        let row = &found[header];
        let name = part.input;
        if header > 0 {
            let lines = if header == 1 { "a line".to_owned() } else { format!("{header} lines") };
            head.notices.push(format!("{name}: left out {lines} above the header: {}", found[0].shown(bytes)));
            head.skipped += header;
        }
        let places = self.places(row);
        self.check(row, &places, by_name).map_err(|(cause, help)| {
            Error::in_data(format!("{name}: {cause}: {}", row.shown(bytes))).with_help(help)
        })?;
        if by_name {
            head.places = Some((places, row.cells.len()));
        } else if self.format.header.is_none() {
            head.skipped += 1;
            let shown = row.shown(bytes);
            head.notices
                .push(format!("{name}: this line was taken for a header, and columns match by position: {shown}"));
        }
        head.body = row.end;
        head.is_padded = is_padded(bytes, row, syntax);
        // Spreadsheets end lines in CRLF, and so do some programs.
        let has_returns = bytes[..row.end].ends_with(b"\r\n");
        if syntax.quoted && (header > 0 || stated.is_some()) {
            head.blanks = Blanks::Skipped;
        } else if syntax.quoted && has_returns {
            head.min_unused_rows = Some(if bytes.starts_with("\u{feff}".as_bytes()) { 1 } else { 2 });
        } else if syntax.quoted && row.cells.len() == 1 {
            // This is how DuckDB writes a NULL that is alone in its row.
            head.blanks = Blanks::All;
        }
        match found.get(header + 1) {
            None if !is_overdue && count_lines(&bytes[row.end..]) == 0 => return Ok(None),
            Some(next)
                if syntax.quoted && !part.is_own && are_units(self.typed_cells(next, &head), &self.format.notation) =>
            {
                head.notices.push(format!("{name}: left out a row of units: {}", next.shown(bytes)));
                head.body = next.end;
                head.skipped += 1;
            }
            _ => {}
        }
        Ok(Some(head))
    }

    /// The delimiter under which the first records make most sense, and those records.
    fn choose_syntax(&self, bytes: &[u8], start: usize, stated: Option<u8>) -> (Syntax, Vec<Record>) {
        let (usual, is_free) = (self.format.syntax, self.format.detects_delimiter);
        let own = Syntax { delimiter: stated.filter(|_| is_free).unwrap_or(usual.delimiter), ..usual };
        let first = records(bytes, start, own, 2);
        let end = first.last().map_or(start, |last| last.end);
        let has = |delimiter: &u8, end: usize| *delimiter != own.delimiter && bytes[start..end].contains(delimiter);
        let is_alone = !is_free || stated.is_some() || !Syntax::DELIMITERS.iter().any(|it| has(it, end));
        let starts_plainly = |row: &Record| {
            self.is_names(row) || (is_alone && self.is_typed() && !self.format.notation.is_guessed && self.is_data(row))
        };
        if first.first().is_some_and(starts_plainly) && !first.iter().any(|row| row.follows_blank) {
            return (own, first);
        }
        let end = bytes.len().min(start + (1 << 16));
        let others = Syntax::DELIMITERS.into_iter().filter(|it| is_free && stated.is_none() && has(it, end));
        let read = |delimiter| {
            let syntax = Syntax { delimiter, ..usual };
            (syntax, records(bytes, start, syntax, HEAD_RECORDS))
        };
        let score = |(syntax, found): &(Syntax, Vec<Record>)| {
            let names = found.iter().find(|row| self.is_names(row)).map(|row| row.cells.len().min(2));
            let rows = found.iter().filter(|row| self.is_data(row) && row.cells.len() >= self.width.min(2)).count();
            let is_rectangular = found.iter().all(|row| row.cells.len() == self.width);
            // `Bonn;12,50` is a row under either, and what ends in a number is seldom meant to be cut at the comma.
            (
                names,
                is_rectangular && (rows > 0 || *syntax == own),
                rows,
                if rows > 0 && self.is_typed() && self.width > 1 { syntax.delimiter != b',' } else { *syntax == own },
            )
        };
        others.chain([own.delimiter]).map(read).max_by_key(score).unwrap_or((own, first))
    }

    fn find(&self, found: &[Record]) -> Finding {
        let first_data = found.iter().position(|row| self.is_data(row));
        let is_above = |place: usize| match place {
            _ if !self.format.syntax.quoted => place == 0,
            _ => {
                let is_set_off =
                    found[place].follows_blank || (self.format.notation.is_guessed && self.is_names(&found[place]));
                let has_only_notes =
                    place <= NOTES_LIKE_ROWS || !found[..place].iter().any(|row| self.is_like_row(row));
                first_data.is_none_or(|data| place <= data) || (is_set_off && has_only_notes)
            }
        };
        let first = |is_it: &dyn Fn(&Record) -> bool| found.iter().position(is_it).filter(|&place| is_above(place));
        let rows = if found.iter().any(|row| self.fits(row)) { Finding::Rows } else { Finding::Nothing };
        match self.format.header {
            _ if found.is_empty() => Finding::Nothing,
            Some(false) => Finding::Rows,
            None if self.format.is_of_messages && !self.is_names(&found[0]) => Finding::Rows,
            _ if let Some(place) = first(&|row| self.is_names(row)) => Finding::Names(place),
            _ if let Some(place) = first(&|row| self.has_words_for_values(row))
                && (place == 0
                    || first_data.is_none_or(|data| place < data)
                        && !found[..place].iter().any(|row| self.is_like_row(row))) =>
            {
                Finding::Words(place)
            }
            Some(true)
                if self.is_typed() || found[0].cells.get(self.width - 1).is_some_and(|last| !last.is_empty()) =>
            {
                Finding::Words(0)
            }
            Some(true) => Finding::Words(first(&|row| 2 * row.filled() > self.width).unwrap_or(0)),
            None => rows,
        }
    }

    fn places(&self, header: &Record) -> Vec<Option<usize>> {
        let names: Vec<_> = usable_names(&header.cells).iter().map(|name| name.to_lowercase()).collect();
        self.stored.iter().map(|field| names.iter().position(|name| name == field.name())).collect()
    }

    fn is_names(&self, row: &Record) -> bool {
        if self.format.header == Some(false) {
            return false;
        }
        let named = self.places(row).iter().flatten().filter(|&&place| !row.cells[place].is_empty()).count();
        let is_all = || self.places(row).iter().all(Option::is_some);
        named > 0 && (is_all() || self.format.has_optional_columns && 2 * named > row.filled())
    }

    /// The cause and the way out, if `header` contradicts the declared columns.
    fn check(&self, header: &Record, places: &[Option<usize>], by_name: bool) -> Result<(), (String, String)> {
        let names = self.stored.iter().map(|field| field.name());
        if by_name {
            let is_repeated = |(name, place): &(&String, &Option<usize>)| {
                let later = header.cells.iter().enumerate().skip(place.map_or(usize::MAX, |place| place + 1));
                later.filter(|(_, cell)| cell.to_lowercase() == **name).any(|(place, _)| !places.contains(&Some(place)))
            };
            return names.zip(places).find(is_repeated).map_or(Ok(()), |(name, _)| {
                let help = "declare the columns in the file's order, under names that differ";
                Err((format!("the header names `{name}` twice"), help.to_owned()))
            });
        }
        let is_misplaced = |(column, place): &(usize, &Option<usize>)| {
            place.is_some_and(|place| place != *column && !header.cells[place].is_empty())
        };
        let Some((column, Some(place))) = places.iter().enumerate().find(is_misplaced) else { return Ok(()) };
        let missing: Vec<_> =
            names.zip(places).filter(|(_, place)| place.is_none()).map(|(name, _)| format!("`{name}`")).collect();
        Err((
            format!(
                "`{}` is declared as column {}, but is column {} of the header",
                self.stored[column].name(),
                column + 1,
                place + 1
            ),
            format!(
                "the header lacks {}: declare the header's own names, declare the columns in its order, or set `optional_columns = true`",
                missing.join(", ")
            ),
        ))
    }

    fn is_typed(&self) -> bool {
        self.stored.iter().any(|field| needs_value(field.data_type()))
    }

    /// The cells of `row` where a number or date belongs, by position.
    fn values<'r>(&self, row: &'r Record) -> impl Iterator<Item = &'r str> {
        self.stored.iter().zip(&row.cells).filter(|(field, _)| needs_value(field.data_type())).map(|(_, cell)| &**cell)
    }

    /// The cells of `row` that are of the table, each with whether a number or date belongs there.
    fn typed_cells<'r>(&self, row: &'r Record, head: &Head) -> impl Iterator<Item = (&'r str, bool)> {
        let cell = |(column, field): (usize, &FieldRef)| {
            Some((row.cells.get(head.place(column)?)?.as_str(), needs_value(field.data_type())))
        };
        self.stored.iter().enumerate().filter_map(cell)
    }

    fn has_width(&self, row: &Record) -> bool {
        let has_no_more = || row.cells.iter().skip(self.width).all(String::is_empty);
        match self.format.width {
            Width::Exact => row.cells.len() >= self.width && has_no_more(),
            Width::Ragged => has_no_more(),
            Width::AtLeast => row.cells.len() >= self.width,
            Width::Any => true,
        }
    }

    /// Whether it could be a row. What a job does not read need not fit, so one value that does is enough.
    fn fits(&self, row: &Record) -> bool {
        let notation = &self.format.notation;
        self.has_width(row) && (self.values(row).all(|cell| is_null(cell, notation)) || self.is_data(row))
    }

    /// Whether it is surely a row, and no title with separators after it.
    fn is_data(&self, row: &Record) -> bool {
        let has_content = match self.is_typed() {
            true => self.values(row).any(|cell| is_value(cell, &self.format.notation)),
            false => 2 * row.filled() > self.width,
        };
        has_content && self.has_width(row) && !row.is_labelled_note()
    }

    /// Whether it may be a row with NULLs for its values, which a header of other names must not make a note of.
    fn is_like_row(&self, row: &Record) -> bool {
        self.fits(row) && row.filled() > 1 && 2 * row.filled() > self.width
    }

    /// Whether some column needs a number or date, and each such column has a word instead.
    fn has_words_for_values(&self, row: &Record) -> bool {
        let needed = self.stored.iter().filter(|field| needs_value(field.data_type())).count();
        let words = self.values(row).filter(|cell| is_word(cell, &self.format.notation)).count();
        needed > 0 && words == needed && row.filled() >= self.width.min(2) && !row.is_labelled_note()
    }
}

/// Whether the records from the `first` on all have spaces beside their delimiters, as `a, b, c` has.
fn is_padded(bytes: &[u8], first: &Record, syntax: Syntax) -> bool {
    syntax.quoted
        && first.has_padding
        && !first.lacks_padding
        && first.cells.iter().skip(1).any(|cell| !cell.is_empty())
        && records(bytes, first.end, syntax, PADDED_RECORDS).iter().all(|row| !row.lacks_padding)
}

impl Head {
    /// The head of an input that has nothing but rows.
    pub fn of_rows(format: &FormatOptions) -> Self {
        Self {
            syntax: format.syntax,
            is_padded: false,
            blanks: format.blanks(),
            min_unused_rows: None,
            body: 0,
            skipped: 0,
            places: None,
            notices: Vec::new(),
        }
    }

    /// The cell that holds a stored column.
    pub fn place(&self, column: usize) -> Option<usize> {
        self.places.as_ref().map_or(Some(column), |(places, _)| places[column])
    }
}
