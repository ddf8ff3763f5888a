//! Delimited text as cells of text, for judging it before its columns are known.

use std::io::{self, Read};

use datafusion::arrow::array::{AsArray, StringViewArray};
use datafusion::arrow::datatypes::DataType;
use weir_decode::*;

use super::fault::excerpt;

/// How many records at the start of an input may be titles, notes and header.
pub const HEAD_RECORDS: usize = 50;

/// How many lines of notes may look like rows.
pub const NOTES_LIKE_ROWS: usize = 10;

/// A record that is not blank.
#[derive(Debug)]
pub struct Record {
    pub cells: Vec<String>,
    pub start: usize,
    /// Where the next record starts.
    pub end: usize,
    pub follows_blank: bool,
}

impl Record {
    pub fn filled(&self) -> usize {
        self.cells.iter().filter(|cell| !cell.is_empty()).count()
    }

    /// Whether it reads like `Exported on:,Monday`.
    pub fn is_labelled_note(&self) -> bool {
        self.cells[0].ends_with(':')
    }

    /// Whether there is a space beside each of its separators, or with `is_header`, beside any.
    pub fn is_padded(&self, bytes: &[u8], delimiter: u8, is_header: bool) -> bool {
        let line = &bytes[self.start..self.end];
        let padded = line.windows(3).filter(|around| around[1] == delimiter && around.contains(&b' ')).count();
        padded > 0
            && !line.contains(&b'"')
            && (is_header || padded + 1 == self.cells.len() && line.windows(2).any(|pair| pair == [b' ', delimiter]))
    }

    pub fn shown(&self, bytes: &[u8]) -> String {
        excerpt(bytes[self.start..self.end].trim_ascii())
    }
}

/// Up to `most` whole records of `bytes`, from `start` on.
pub fn records(bytes: &[u8], mut start: usize, syntax: Syntax, most: usize) -> Vec<Record> {
    let (mut index, mut length, mut found, mut follows_blank) = (Index::default(), 1024, Vec::new(), false);
    loop {
        let (base, end) = (start, bytes.len().min(start + length));
        let block = &bytes[base..end];
        index.build(block, syntax);
        let cells = Cells::new(block, &[], syntax.quoted.then(|| Quoting::doubled(true)));
        for (number, end) in index.record_ends().enumerate().map(|(number, end)| (number, base + end)) {
            let is_blank = bytes[start..end].iter().all(|&byte| byte == syntax.delimiter || byte.is_ascii_whitespace());
            if !is_blank {
                let text = |span| String::from_utf8_lossy(&cells.content(span)).trim().to_owned();
                found.push(Record { cells: index.cells(block, number).map(text).collect(), start, end, follows_blank });
            }
            if found.len() == most {
                return found;
            }
            (start, follows_blank) = (end, is_blank);
        }
        if end == bytes.len() {
            return found;
        }
        length *= 4;
    }
}

/// The delimiter that a first line such as `sep=;` names, and where the next line starts.
pub fn stated_delimiter(bytes: &[u8]) -> Option<(u8, usize)> {
    let (end, next) = line_at(bytes, 0)?;
    let (word, rest) = bytes[..end].strip_prefix(b"\"").unwrap_or(&bytes[..end]).split_at_checked(4)?;
    let (&delimiter, padding) = rest.split_first().filter(|_| word.eq_ignore_ascii_case(b"sep="))?;
    let is_alone = padding.iter().all(|&byte| byte == delimiter || byte == b'"');
    (is_alone && delimiter != b'"' && delimiter.is_ascii() && !delimiter.is_ascii_alphanumeric())
        .then_some((delimiter, next))
}

/// The first `width` cells of the whole records of `bytes`, by column, and where those records lie.
pub fn text_columns(
    bytes: &[u8],
    syntax: Syntax,
    width: usize,
    rule: Width,
    last: bool,
) -> (Vec<StringViewArray>, Decoded) {
    let (cells, habits) = ((0..width).map(Some).collect(), vec![Habit::default(); width]);
    let decoder = CsvDecoder::new(vec![DataType::Utf8View; width], Notation::default(), false);
    let decoded = decoder
        .decode(bytes, &Layout { syntax, is_padded: false, width, rule, cells, habits }, last)
        .unwrap_or_default();
    (decoded.columns.iter().map(|column| column.as_string_view().clone()).collect(), decoded)
}

/// Gives `take` blocks of `text` of about `size` bytes, and whether each is the last, which ends in a line end.
/// It answers how many bytes it used, or `None` to stop. Gives whether the end was reached.
pub fn in_blocks(
    mut text: impl Read,
    size: usize,
    mut take: impl FnMut(&[u8], bool) -> Option<usize>,
) -> io::Result<bool> {
    let mut block = Vec::new();
    while block.len() <= RECORD_LIMIT {
        let wanted = size.max(block.len());
        block.reserve(wanted + 1);
        let last = text.by_ref().take(wanted as u64).read_to_end(&mut block)? < wanted;
        block.extend(last.then_some(b'\n'));
        match take(&block, last) {
            Some(used) if !last => drop(block.drain(..used)),
            _ => return Ok(last),
        }
    }
    Ok(false)
}
