//! The bytes that give delimited text its structure, and the text of a cell without them.

use std::borrow::Cow;

use crate::{Dialect, Span};

/// How far before a line end a quote is looked for, to tell whether that line end is quoted.
const QUOTE_SEARCH_BYTES: usize = 4096;

/// The bytes that give delimited text its structure.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Syntax {
    /// Separates cells.
    pub delimiter: u8,
    /// Whether any run of spaces and tabs separates cells. The delimiter is then a space.
    pub splits_at_whitespace: bool,
    /// Whether `quote` at the start of a cell opens a quoted cell.
    pub quoted: bool,
    /// The quote character. Inside a quoted cell, two of it stand for one.
    pub quote: u8,
    /// The escape character. Inside a quoted cell it escapes a quote or itself; in a syntax with no quotes, any byte.
    pub escape: Option<u8>,
    /// The byte that starts a comment line.
    pub comment: Option<u8>,
}

impl Syntax {
    /// Comma-separated values.
    pub const CSV: Self =
        Self { delimiter: b',', splits_at_whitespace: false, quoted: true, quote: b'"', escape: None, comment: None };

    /// The delimiters that a file may be found to have.
    pub const DELIMITERS: [u8; 4] = *b",;\t|";

    /// Plain lines, each one cell.
    pub const LINES: Self = Self { delimiter: b'\n', quoted: false, ..Self::CSV };

    /// Whether `block` has no structure but delimiters and `"` quotes, which is all that the SIMD index knows.
    pub(crate) fn is_plain_in(self, block: &[u8]) -> bool {
        let has_escape = |escape| memchr::memchr(escape, block).is_some();
        let starts_line = |at: usize| at == 0 || matches!(block[at - 1], b'\n' | b'\r');
        let has_comment = |comment| memchr::memchr_iter(comment, block).any(starts_line);
        self.quote == b'"'
            && !self.splits_at_whitespace
            && !self.escape.is_some_and(has_escape)
            && !self.comment.is_some_and(has_comment)
    }

    /// Whether `byte` and the `next` one stand for one byte of text.
    pub(crate) fn is_escape_pair(self, byte: u8, next: Option<u8>, is_in_quotes: bool) -> bool {
        let Some(next) = next else { return false };
        let is_escape = self.escape == Some(byte);
        if is_in_quotes {
            (is_escape && next == byte) || ((is_escape || byte == self.quote) && next == self.quote)
        } else {
            is_escape && !self.quoted && next != b'\n' && next != b'\r'
        }
    }

    /// Whether `line` is a comment.
    pub fn is_comment(self, line: &[u8]) -> bool {
        self.comment.is_some() && self.bare(line).first() == self.comment.as_ref()
    }

    /// `cell` without the whitespace that only separates it from its neighbours.
    pub(crate) fn bare(self, cell: &[u8]) -> &[u8] {
        if self.splits_at_whitespace { cell.trim_ascii() } else { cell }
    }

    /// The text of a `cell`, with its quotes and escapes resolved. It is borrowed only if the cell has none.
    pub fn text_of(self, cell: &[u8], dialect: Dialect) -> Cow<'_, [u8]> {
        let cell = self.bare(cell);
        let (mut rest, is_in_quotes) = match Span::new(0, cell.len()).trimmed(cell).of(cell) {
            [first, inner @ .., _] if self.quoted && *first == self.quote => (inner, true),
            _ => (cell, false),
        };
        let is_open_csv = dialect == Dialect::OpenCsv;
        let may_have_escapes = !self.quoted || is_open_csv;
        if !is_in_quotes && !self.escape.is_some_and(|escape| may_have_escapes && rest.contains(&escape)) {
            return Cow::Borrowed(rest);
        }
        let mut text = Vec::with_capacity(rest.len());
        while let [byte, after @ ..] = rest {
            if self.is_escape_pair(*byte, after.first().copied(), is_in_quotes || is_open_csv) {
                text.push(match after[0] {
                    b'n' => b'\n',
                    b'r' => b'\r',
                    b't' => b'\t',
                    other => other,
                });
                rest = &after[1..];
                continue;
            }
            // OpenCSV drops an escape that escapes nothing.
            if !is_open_csv || self.escape != Some(*byte) {
                text.push(*byte);
            }
            rest = after;
        }
        Cow::Owned(text)
    }

    /// A guess at the last place where a record ends in `window`, which may start anywhere.
    ///
    /// The nearest quote that can only open, or only close, tells which line ends are quoted.
    pub fn likely_record_end(self, window: &[u8]) -> Option<usize> {
        let last = memchr::memrchr(b'\n', window)? + 1;
        if !self.quoted || !self.is_plain_in(window) {
            return Some(last);
        }
        let is_text = |at: usize| {
            ![self.delimiter, b'"', b'\n', b'\r'].contains(&window[at]) && !Self::DELIMITERS.contains(&window[at])
        };
        let near = last.saturating_sub(QUOTE_SEARCH_BYTES);
        let quotes = memchr::memrchr_iter(b'"', &window[near..last]).map(|at| near + at);
        // A quote with text only after it opens a cell, and one with text only before it closes one.
        let telling = quotes.enumerate().find(|&(_, at)| at > 0 && is_text(at - 1) != is_text(at + 1));
        let Some((later_quotes, at)) = telling else { return Some(last) };
        let mut inside = is_text(at + 1) != (later_quotes % 2 == 1);
        for at in memchr::memrchr2_iter(b'"', b'\n', &window[..last]) {
            match window[at] {
                b'"' => inside = !inside,
                _ if !inside => return Some(at + 1),
                _ => {}
            }
        }
        Some(last)
    }
}
