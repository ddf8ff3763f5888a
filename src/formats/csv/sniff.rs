//! The layout of text whose columns are not known: its format, its delimiter, and which row may be its header.

use std::collections::{BTreeMap, HashSet};

use weir_decode::{Fault, Notation, Syntax, Width};

use super::record::{HEAD_RECORDS, NOTES_LIKE_ROWS, Record, records, stated_delimiter, text_columns};
use crate::formats::FormatOptions;
use crate::formats::lines::blocks::after_preamble;
use crate::formats::lines::cell_kinds::{is_null, is_number, is_unit, is_value, is_word};

/// How many records the delimiter and the width are judged by.
const SAMPLE_RECORDS: usize = 2 * HEAD_RECORDS;

/// The syntax of a feed that starts with `bytes`, and the width of its first row, once that is whole.
pub fn first_row_shape(bytes: &[u8], format: &FormatOptions) -> Option<(Syntax, usize)> {
    let (syntax, found) = sniff(bytes, format, 1);
    found.first().map(|row| (syntax, row.cells.len()))
}

/// The syntax of text that starts with `bytes`, and up to `most` of its records.
fn sniff(bytes: &[u8], format: &FormatOptions, most: usize) -> (Syntax, Vec<Record>) {
    let usual = format.syntax;
    let Some(start) = after_preamble(bytes, format.skip) else { return (usual, Vec::new()) };
    let stated = stated_delimiter(bytes, start).filter(|_| format.may_guess());
    let start = stated.map_or(start, |(_, next)| next);
    // One column of numbers with decimal commas, below its name.
    let lines = records(bytes, start, Syntax { comment: usual.comment, ..Syntax::LINES }, 5);
    let is_one_column = lines.split_first().is_some_and(|(name, rest)| {
        !name.cells[0].bytes().any(|byte| Syntax::DELIMITERS.contains(&byte))
            && rest.iter().all(|it| is_number(&it.cells[0]))
            && rest.iter().any(|it| it.cells[0].contains(','))
    });
    let usual = if is_one_column && format.detects_delimiter { Syntax { delimiter: b';', ..usual } } else { usual };
    let own = stated.filter(|_| format.detects_delimiter).map_or(usual.delimiter, |(delimiter, _)| delimiter);
    let is_candidate = |it: &u8| {
        format.detects_delimiter
            && stated.is_none()
            && !is_one_column
            && *it != own
            && bytes[..bytes.len().min(1 << 16)].contains(it)
    };
    let read = |delimiter| (Syntax { delimiter, ..usual }, records(bytes, start, Syntax { delimiter, ..usual }, most));
    let score = |(syntax, found): &(Syntax, Vec<Record>)| {
        let width = usual_width(found);
        let table = &found[found.iter().position(|row| row.cells.len() >= width).unwrap_or(0)..];
        let rows: Vec<_> = table.iter().filter(|row| row.cells.len() == width).collect();
        let is_table = width > 1 && 2 * rows.len() > table.len() && (rows.len() > 1 || found.len() == 1);
        // Cut at its comma, `Bonn;12,50` leaves a semicolon in a cell. Cut at that, it leaves only a number.
        let is_clean = |cell: &String| !cell.bytes().any(|byte| Syntax::DELIMITERS.contains(&byte)) || is_number(cell);
        let clean = rows.iter().filter(|row| row.cells.iter().all(is_clean)).count();
        let values =
            rows.iter().take(2).flat_map(|row| &row.cells).filter(|cell| is_value(cell, &format.notation)).count();
        let is_rectangular = rows.len() == found.len();
        (is_table.then_some((is_rectangular, rows.len(), clean, values)), syntax.delimiter == own)
    };
    let as_usual = read(own);
    // A single column may have any other delimiter in its cells. Its name is then no title, unless a header follows.
    let is_single = as_usual.1.iter().all(|row| row.cells.len() == 1);
    let is_possible = |(_, found): &(Syntax, Vec<Record>)| {
        let is_sure = |place: usize| found[place].follows_blank || names_values(&found[place..], &format.notation);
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
fn usual_width(found: &[Record]) -> usize {
    let mut counts = BTreeMap::<usize, usize>::new();
    found.iter().for_each(|row| *counts.entry(row.cells.len()).or_default() += 1);
    let last = found.last().map_or(1, |row| row.cells.len());
    counts
        .into_iter()
        .max_by_key(|&(width, count)| (count > 1 && width > 1 && width == last, count, width))
        .map_or(1, |it| it.0)
}

/// The syntax of text that starts with `bytes`, its first records, and which of those is its header if any is.
pub fn top(bytes: &[u8], format: &FormatOptions, is_last: bool) -> (Syntax, Vec<Record>, usize) {
    let (mut syntax, mut found) = sniff(bytes, format, SAMPLE_RECORDS);
    if format.may_guess()
        && let Some(start) = found.first().map(|first| first.start)
        && let Some(escaped) = with_backslashes(&bytes[start..], syntax, is_last)
    {
        syntax = escaped;
        found = sniff(bytes, &FormatOptions { syntax, ..format.clone() }, SAMPLE_RECORDS).1;
    }
    let may_have_notes = format.may_guess() && format.header != Some(false);
    let header = may_have_notes.then(|| header_below_notes(&found, &format.notation)).flatten();
    (syntax, found, header.unwrap_or(0))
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
fn names_values(table: &[Record], notation: &Notation) -> bool {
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
fn header_below_notes(found: &[Record], notation: &Notation) -> Option<usize> {
    let place = likely_header(found, notation).filter(|&place| place > 0)?;
    let (notes, table) = found.split_at(place);
    if notes.iter().any(|note| note.cells.len() != table[0].cells.len()) {
        return Some(place);
    }
    // pandas gives its index no name.
    let first = &notes[0];
    let names = || first.cells.iter().zip(&table[0].cells).skip_while(|(name, _)| name.is_empty());
    let distinct: HashSet<_> = names().map(|(name, _)| name).filter(|name| !name.is_empty()).collect();
    let has_gaps = distinct.len() < names().filter(|(_, below)| !below.is_empty()).count();
    let is_after_empty_line = table[0].start - notes[place - 1].end == 1;
    let is_note = has_gaps || is_after_empty_line || first.is_labelled_note() || first.cells[0].starts_with("# ");
    let are_titles = has_gaps && notes.iter().all(|note| note.filled() == 1 || note.is_labelled_note());
    (are_titles || (is_note && names_values(table, notation))).then_some(place)
}

fn likely_header(found: &[Record], notation: &Notation) -> Option<usize> {
    let is_used = |cell: usize| found.iter().any(|row| row.cells.get(cell).is_some_and(|it| !it.is_empty()));
    let width = (0..usual_width(found)).filter(|&cell| is_used(cell)).count();
    let has_value = |row: &Record| row.cells.iter().any(|cell| is_value(cell, notation));
    let distinct = |row: &Record| row.cells.iter().filter(|cell| !cell.is_empty()).collect::<HashSet<_>>().len();
    let is_names = |row: &Record| {
        let units = row.cells.iter().filter(|cell| cell.len() > 1 && is_unit(cell)).count();
        !has_value(row)
            && row.cells.iter().any(|cell| is_word(cell, notation))
            && 2 * units < row.filled()
            && !row.is_labelled_note()
    };
    let is_wide = |row: &Record| row.filled() > 1 && 2 * row.filled() > width && !row.is_labelled_note();
    let is_above_values = |place: usize| is_names(&found[place]) && found[place + 1..].iter().take(2).any(has_value);
    let mut places = 0..found.len().min(HEAD_RECORDS);

    let after_blank = places.clone().take(NOTES_LIKE_ROWS + 1).skip(1).find(|&place| found[place].follows_blank);
    let parted = after_blank.filter(|&place| {
        distinct(&found[place]) >= width
            && is_above_values(place)
            && !is_above_values(0)
            && !found[..place].iter().all(|row| is_wide(row) && has_value(row))
    });
    let mut header = parted.or_else(|| places.find(|&place| is_wide(&found[place])))?;
    // A comment may hold the delimiter.
    let is_comment = |place: usize| found[place].cells[0].starts_with('#');
    while header + 1 < found.len().min(HEAD_RECORDS)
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
