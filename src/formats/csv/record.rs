//! Delimited text as cells of text, for judging it before its columns are known.

use datafusion::arrow::array::{AsArray, StringViewArray};
use datafusion::arrow::datatypes::DataType;
use weir_decode::{CsvDecoder, Decoded, Dialect, Index, Layout, Notation, Syntax, Width, line_at};

use crate::formats::explain::excerpt;

/// How many records at the start of an input may be titles, notes and header.
pub const MAX_PREAMBLE_RECORDS: usize = 50;

/// How much of an input's start is searched for other delimiters, or for line ends.
pub const PROBE_BYTES: usize = 64 << 10;

/// How many lines of notes above a header may look like rows.
pub const MAX_ROW_LIKE_NOTES: usize = 10;

/// A record that is not blank.
#[derive(Debug)]
pub struct CsvRecord {
    pub cells: Vec<String>,
    pub start: usize,
    /// Where the next record starts.
    pub end: usize,
    /// Whether an empty line or a row of bare delimiters stands above it.
    pub follows_blank: bool,
    /// Whether some delimiter has a space beside it.
    pub has_padding: bool,
    /// Whether some delimiter has none, though unquoted text follows it.
    pub lacks_padding: bool,
}

impl CsvRecord {
    /// How many of its cells are not empty.
    pub fn filled(&self) -> usize {
        self.cells.iter().filter(|cell| !cell.is_empty()).count()
    }

    /// Whether it reads like `Exported on:,Monday`.
    pub fn is_labelled_note(&self) -> bool {
        self.cells[0].ends_with(':')
    }

    /// Its text for a message, where `bytes` are those that it was found in.
    pub fn excerpt(&self, bytes: &[u8]) -> String {
        excerpt(bytes[self.start..self.end].trim_ascii())
    }
}

/// Up to `max_records` whole records of `bytes`, from `start` on. Comments and blank records are passed over.
pub fn records(bytes: &[u8], mut start: usize, syntax: Syntax, max_records: usize) -> Vec<CsvRecord> {
    let mut index = Index::default();
    let mut found = Vec::new();
    // Few records are wanted, so only a little is indexed at first.
    let mut length = 1024;
    let mut follows_blank = false;
    loop {
        let base = start;
        let end = bytes.len().min(start + length);
        let block = &bytes[base..end];
        index.build(block, syntax);
        for (number, end) in index.record_ends().enumerate().map(|(number, end)| (number, base + end)) {
            let line = &bytes[start..end];
            let is_blank = line.iter().all(|&byte| byte == syntax.delimiter || byte.is_ascii_whitespace());
            if !is_blank && !syntax.is_comment(line) {
                let written: Vec<&[u8]> = index.cells_as_written(block, number).map(|span| span.of(block)).collect();
                let text =
                    |cell: &&[u8]| String::from_utf8_lossy(&syntax.text_of(cell, Dialect::Weir)).trim().to_owned();
                let has_space = |pair: &[&[u8]]| pair[0].ends_with(b" ") || pair[1].starts_with(b" ");
                let needs_none = |cell: &[u8]| cell.first().is_none_or(|&first| first == syntax.quote);
                found.push(CsvRecord {
                    cells: written.iter().map(text).collect(),
                    start,
                    end,
                    follows_blank,
                    has_padding: written.windows(2).any(has_space),
                    lacks_padding: written.windows(2).any(|pair| !has_space(pair) && !needs_none(pair[1])),
                });
            }
            if found.len() == max_records {
                return found;
            }
            start = end;
            follows_blank = is_blank;
        }
        if end == bytes.len() {
            return found;
        }
        length *= 4;
    }
}

/// The record that a `line` without its line end is, unless it is blank.
pub fn record_of(line: &[u8], syntax: Syntax) -> Option<CsvRecord> {
    records(&[line, b"\n"].concat(), 0, syntax, 1).pop()
}

/// The delimiter that a line such as `sep=;` at `start` names, and where the next line starts.
pub fn stated_delimiter(bytes: &[u8], start: usize) -> Option<(u8, usize)> {
    let (end, next) = line_at(bytes, start)?;
    let line = &bytes[start..end];
    let (word, rest) = line.strip_prefix(b"\"").unwrap_or(line).split_at_checked(4)?;
    if !word.eq_ignore_ascii_case(b"sep=") {
        return None;
    }
    let (&delimiter, padding) = rest.split_first()?;
    let is_alone = padding.iter().all(|&byte| byte == delimiter || byte == b'"');
    let is_possible = delimiter != b'"' && delimiter.is_ascii() && !delimiter.is_ascii_alphanumeric();
    (is_alone && is_possible).then_some((delimiter, next))
}

/// The first `width` cells of the whole records of `bytes`, by column, and where those records lie.
pub fn text_columns(
    bytes: &[u8],
    syntax: Syntax,
    width: usize,
    rule: Width,
    is_last: bool,
) -> (Vec<StringViewArray>, Decoded) {
    let decoder = CsvDecoder::new(vec![DataType::Utf8View; width], Notation::default(), false);
    let decoded = decoder.decode(bytes, &Layout::of_all_cells(syntax, width, rule), is_last).unwrap_or_default();
    (decoded.columns.iter().map(|column| column.as_string_view().clone()).collect(), decoded)
}
