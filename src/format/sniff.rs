//! The layout of text whose columns are not known: its format, its delimiter, and which row may be its header.

use std::collections::{BTreeMap, HashSet};

use weir_decode::{Notation, Syntax};

use super::record::{HEAD_RECORDS, NOTES_LIKE_ROWS, Record, records, stated_delimiter};
use super::words::{is_number, is_unit, is_value, is_word};
use super::{Format, Kind, without_mark};

/// How many records the delimiter and the width are judged by.
const SAMPLE_RECORDS: usize = 2 * HEAD_RECORDS;

/// The format that the `start` of a file shows, if it is not delimited text.
pub fn kind_by_content(start: &[u8]) -> Option<Kind> {
    let mut marks = without_mark(start).1.iter().filter(|byte| !byte.is_ascii_whitespace());
    match (marks.next()?, marks.next()?) {
        (b'{', b'"') | (b'[', b'{') => Some(Kind::Json),
        _ => (start.starts_with(b"PAR1") && start.contains(&0)).then_some(Kind::Parquet),
    }
}

/// The syntax of a feed that starts with `bytes`, and the width of its first row, once that is whole.
pub fn first_row_shape(bytes: &[u8], format: &Format) -> Option<(Syntax, usize)> {
    let (syntax, found) = sniff(without_mark(bytes).1, format, 1);
    found.first().map(|row| (syntax, row.cells.len()))
}

/// The syntax of text that starts with `bytes`, and up to `most` of its records.
fn sniff(bytes: &[u8], format: &Format, most: usize) -> (Syntax, Vec<Record>) {
    let (usual, stated) = (format.syntax, stated_delimiter(bytes).filter(|_| format.syntax.quoted));
    let start = stated.map_or(0, |(_, next)| next);
    // One column of numbers with decimal commas, below its name.
    let lines = records(bytes, start, Syntax::LINES, 5);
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
        (is_table.then_some((rows.len(), clean, values)), syntax.delimiter == own)
    };
    Syntax::DELIMITERS
        .into_iter()
        .filter(is_candidate)
        .chain([own])
        .map(read)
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
pub fn top(bytes: &[u8], format: &Format) -> (Syntax, Vec<Record>, usize) {
    let (syntax, found) = sniff(bytes, format, SAMPLE_RECORDS);
    let may_have_notes = syntax.quoted && format.header != Some(false);
    let header = may_have_notes.then(|| header_below_notes(&found, &format.notation)).flatten();
    (syntax, found, header.unwrap_or(0))
}

fn header_below_notes(found: &[Record], notation: &Notation) -> Option<usize> {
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
    // A title that holds the delimiter: a comment, or a name and a year above rows that have none.
    let has_year =
        |row: &Record| row.cells.iter().any(|cell| cell.parse().is_ok_and(|year: u32| (1900..2100).contains(&year)));
    let is_title = |place: usize| {
        found[place].cells[0].starts_with('#') || (has_year(&found[place]) && !found[place + 1..].iter().any(has_year))
    };
    let is_comment = |place: usize| found[place].cells[0].starts_with('#');
    while header + 1 < found.len().min(NOTES_LIKE_ROWS)
        && is_title(header)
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
