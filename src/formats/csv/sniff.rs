//! The layout of text whose columns are not known: its delimiter, and which row may be its header.

use std::collections::{BTreeMap, HashSet};

use weir_decode::{Fault, Notation, Syntax, Width};

use super::record::{
    CsvRecord, MAX_PREAMBLE_RECORDS, MAX_ROW_LIKE_NOTES, PROBE_BYTES, records, stated_delimiter, text_columns,
};
use crate::formats::FormatOptions;
use crate::formats::lines::blocks::after_skipped_lines;
use crate::formats::lines::cell_kinds::{is_null, is_number, is_unit, is_value, is_word};

/// How many records the delimiter and the width are judged by.
const SAMPLE_RECORDS: usize = 2 * MAX_PREAMBLE_RECORDS;

/// How many lines are looked at to tell whether text is a single column of numbers.
const ONE_COLUMN_LINES: usize = 5;

/// What the start of some text shows.
pub struct Sniffed {
    pub syntax: Syntax,
    /// The first records below any titles and notes. The first of them may be a header.
    pub records: Vec<CsvRecord>,
}

/// How much the records that a delimiter gives look like a table. The fields count in their order.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct TableScore {
    is_rectangular: bool,
    /// How many records have the usual width.
    rows: usize,
    /// How many of those have no other delimiter left in a cell.
    clean_rows: usize,
    /// How many numbers and dates the first two of them have.
    values: usize,
}

impl TableScore {
    /// `None` if the records are no table of several columns.
    fn of(found: &[CsvRecord], notation: &Notation) -> Option<Self> {
        let width = usual_width(found);
        let table = &found[found.iter().position(|row| row.cells.len() >= width).unwrap_or(0)..];
        let rows: Vec<_> = table.iter().filter(|row| row.cells.len() == width).collect();
        let is_table = width > 1 && 2 * rows.len() > table.len() && (rows.len() > 1 || found.len() == 1);
        if !is_table {
            return None;
        }
        // Cut at its comma, `Bonn;12,50` leaves a semicolon in a cell. Cut at the semicolon, it leaves only a number.
        let is_clean = |cell: &String| !has_delimiter(cell) || is_number(cell);
        Some(Self {
            is_rectangular: rows.len() == found.len(),
            rows: rows.len(),
            clean_rows: rows.iter().filter(|row| row.cells.iter().all(is_clean)).count(),
            values: rows.iter().take(2).flat_map(|row| &row.cells).filter(|cell| is_value(cell, notation)).count(),
        })
    }
}

fn has_delimiter(text: &str) -> bool {
    text.bytes().any(|byte| Syntax::DELIMITERS.contains(&byte))
}

/// Whether the text from `start` is a name above one column of numbers with decimal commas.
fn is_one_column_with_commas(bytes: &[u8], start: usize, comment: Option<u8>) -> bool {
    let lines = records(bytes, start, Syntax { comment, ..Syntax::LINES }, ONE_COLUMN_LINES);
    let Some((name, rest)) = lines.split_first() else { return false };
    !has_delimiter(&name.cells[0])
        && rest.iter().all(|line| is_number(&line.cells[0]))
        && rest.iter().any(|line| line.cells[0].contains(','))
}

/// The syntax of a feed that starts with `bytes`, and the width of its first row, once that is whole.
pub fn first_row_shape(bytes: &[u8], format: &FormatOptions) -> Option<(Syntax, usize)> {
    let (syntax, found) = sniff(bytes, format, 1);
    found.first().map(|row| (syntax, row.cells.len()))
}

/// The syntax of text that starts with `bytes`, and up to `max_records` of its records.
fn sniff(bytes: &[u8], format: &FormatOptions, max_records: usize) -> (Syntax, Vec<CsvRecord>) {
    let usual = format.syntax;
    let Some(start) = after_skipped_lines(bytes, format.skip) else { return (usual, Vec::new()) };
    let stated = if format.may_guess() { stated_delimiter(bytes, start) } else { None };
    let start = stated.map_or(start, |(_, next)| next);
    let read = |delimiter| {
        let syntax = Syntax { delimiter, ..usual };
        (syntax, records(bytes, start, syntax, max_records))
    };
    if !format.detects_delimiter {
        return read(usual.delimiter);
    }
    if let Some((delimiter, _)) = stated {
        return read(delimiter);
    }
    if is_one_column_with_commas(bytes, start, usual.comment) {
        return read(b';');
    }

    let as_usual = read(usual.delimiter);
    let is_candidate = |it: &u8| *it != usual.delimiter && bytes[..bytes.len().min(PROBE_BYTES)].contains(it);
    // The usual delimiter wins a tie.
    let score =
        |(syntax, found): &(Syntax, Vec<CsvRecord>)| (TableScore::of(found, &format.notation), *syntax == usual);
    // A single column may have any other delimiter in its cells. Its name is then no title, unless a header follows.
    let is_single = as_usual.1.iter().all(|row| row.cells.len() == 1);
    let is_possible = |(_, found): &(Syntax, Vec<CsvRecord>)| {
        let is_sure = |index: usize| found[index].follows_blank || names_values(&found[index..], &format.notation);
        !is_single
            || found.first().is_some_and(|first| first.cells.len() > 1)
            || header_below_notes(found, &format.notation).is_some_and(is_sure)
    };
    Syntax::DELIMITERS
        .into_iter()
        .filter(is_candidate)
        .map(read)
        .filter(is_possible)
        .chain([as_usual])
        .max_by_key(score)
        .unwrap_or((usual, Vec::new()))
}

/// The number of cells that most records have. Titles are narrow, so the widest wins a tie.
fn usual_width(found: &[CsvRecord]) -> usize {
    let mut counts = BTreeMap::<usize, usize>::new();
    for row in found {
        *counts.entry(row.cells.len()).or_default() += 1;
    }
    let last = found.last().map_or(1, |row| row.cells.len());
    // Many lines of notes may outnumber the rows, which then show by being last.
    let rank = |&(width, count): &(usize, usize)| (count > 1 && width > 1 && width == last, count, width);
    counts.into_iter().max_by_key(rank).map_or(1, |(width, _)| width)
}

/// The syntax and the first records of text that starts with `bytes`, and ends with them if they are the last.
pub fn sniff_start(bytes: &[u8], format: &FormatOptions, is_last: bool) -> Sniffed {
    let (mut syntax, mut found) = sniff(bytes, format, SAMPLE_RECORDS);
    if format.may_guess()
        && let Some(start) = found.first().map(|first| first.start)
        && let Some(escaped) = with_backslashes(&bytes[start..], syntax, is_last)
    {
        syntax = escaped;
        found = sniff(bytes, &FormatOptions { syntax, ..format.clone() }, SAMPLE_RECORDS).1;
    }
    let may_have_notes = format.may_guess() && format.header != Some(false);
    if may_have_notes && let Some(header) = header_below_notes(&found, &format.notation) {
        found.drain(..header);
    }
    Sniffed { syntax, records: found }
}

/// The syntax in which `\"` is a quote, as Spark writes one, if `bytes` are well-formed only in that.
fn with_backslashes(bytes: &[u8], usual: Syntax, is_last: bool) -> Option<Syntax> {
    let is_broken = |syntax| {
        let (_, decoded) = text_columns(bytes, syntax, 1, Width::AtLeast, is_last);
        decoded.bad.iter().any(|bad| matches!(bad.fault, Fault::AfterQuote | Fault::OpenQuote))
    };
    let escaped = Syntax { escape: Some(b'\\'), ..usual };
    let is_suspect = usual.escape.is_none() && memchr::memmem::find(bytes, &[b'\\', usual.quote]).is_some();
    (is_suspect && is_broken(usual) && !is_broken(escaped)).then_some(escaped)
}

/// Whether the first record of `table` has a word above a column of numbers or dates. A row of units may be between.
fn names_values(table: &[CsvRecord], notation: &Notation) -> bool {
    let Some((header, rows)) = table.split_first() else { return false };
    let is_values = |column: usize| {
        let cells = || rows.iter().filter_map(move |row| row.cells.get(column)).filter(|cell| !is_null(cell, notation));
        let values = cells().filter(|cell| is_value(cell, notation)).count();
        values > 0 && values == cells().skip_while(|cell| is_unit(cell)).count()
    };
    (0..header.cells.len()).any(|column| is_word(&header.cells[column], notation) && is_values(column))
}

/// Which record is the header, if that is not the first.
///
/// Where all have the same number of cells, the file is well-formed as it stands. Its first record is then passed over
/// only if no program would write it as a header, and the one below it could hardly be a row.
fn header_below_notes(found: &[CsvRecord], notation: &Notation) -> Option<usize> {
    let index = likely_header(found, notation).filter(|&index| index > 0)?;
    let (notes, table) = found.split_at(index);
    if notes.iter().any(|note| note.cells.len() != table[0].cells.len()) {
        return Some(index);
    }
    // pandas gives its index no name.
    let first = &notes[0];
    let names = || first.cells.iter().zip(&table[0].cells).skip_while(|(name, _)| name.is_empty());
    let distinct: HashSet<_> = names().map(|(name, _)| name).filter(|name| !name.is_empty()).collect();
    let has_gaps = distinct.len() < names().filter(|(_, below)| !below.is_empty()).count();
    let is_after_empty_line = table[0].start - notes[index - 1].end == 1;
    let is_note = has_gaps || is_after_empty_line || first.is_labelled_note() || first.cells[0].starts_with("# ");
    let are_titles = has_gaps && notes.iter().all(|note| note.filled() == 1 || note.is_labelled_note());
    (are_titles || (is_note && names_values(table, notation))).then_some(index)
}

/// The record that looks most like a header, if any does.
fn likely_header(found: &[CsvRecord], notation: &Notation) -> Option<usize> {
    let is_used = |cell: usize| found.iter().any(|row| row.cells.get(cell).is_some_and(|it| !it.is_empty()));
    let width = (0..usual_width(found)).filter(|&cell| is_used(cell)).count();
    let has_value = |row: &CsvRecord| row.cells.iter().any(|cell| is_value(cell, notation));
    let distinct = |row: &CsvRecord| row.cells.iter().filter(|cell| !cell.is_empty()).collect::<HashSet<_>>().len();
    let is_names = |row: &CsvRecord| {
        let units = row.cells.iter().filter(|cell| cell.len() > 1 && is_unit(cell)).count();
        !has_value(row)
            && row.cells.iter().any(|cell| is_word(cell, notation))
            && 2 * units < row.filled()
            && !row.is_labelled_note()
    };
    let is_wide = |row: &CsvRecord| row.filled() > 1 && 2 * row.filled() > width && !row.is_labelled_note();
    let is_above_values = |index: usize| is_names(&found[index]) && found[index + 1..].iter().take(2).any(has_value);
    let mut indexes = 0..found.len().min(MAX_PREAMBLE_RECORDS);

    let after_blank = indexes.clone().take(MAX_ROW_LIKE_NOTES + 1).skip(1).find(|&index| found[index].follows_blank);
    let below_blank = after_blank.filter(|&index| {
        distinct(&found[index]) >= width
            && is_above_values(index)
            && !is_above_values(0)
            && !found[..index].iter().all(|row| is_wide(row) && has_value(row))
    });
    let mut header = below_blank.or_else(|| indexes.find(|&index| is_wide(&found[index])))?;
    // A comment may hold the delimiter.
    let is_comment = |index: usize| found[index].cells[0].starts_with('#');
    while header + 1 < found.len().min(MAX_PREAMBLE_RECORDS)
        && is_comment(header)
        && (is_comment(header + 1) || is_above_values(header + 1))
    {
        header += 1;
    }
    // A row of group names has gaps or repeats, which the names below it have not.
    while header + 1 < found.len()
        && !has_value(&found[header])
        && distinct(&found[header + 1]) > distinct(&found[header])
        && is_above_values(header + 1)
    {
        header += 1;
    }
    let is_set_off = found[header].follows_blank || (width > 2 && found.len() > 2 * header);
    (is_above_values(header) || (is_names(&found[header]) && is_set_off)).then_some(header)
}
