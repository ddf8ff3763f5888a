//! Records to rows: shape checks, recovery from a stray quote, and the wanted columns.

use std::borrow::Cow;
use std::cell::RefCell;

use arrow_schema::{ArrowError, DataType};
use fearless_simd::Level;

use crate::index::between;
use crate::{BadRecord, Cells, ColumnLocale, Decoded, Dialect, Fault, Index, Notation, Quoting, Span, Syntax};
use crate::{MAX_LIVE_RECORD_LINES, MAX_RECORD_BYTES, count_lines, line_at};

/// How much to index after a restart, so that many stray quotes do not cost quadratic time.
const RESTART_BYTES: usize = 1024;

/// How strictly a record must have its layout's number of cells.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Width {
    /// No fewer, and any more must be empty.
    Exact,
    /// Missing cells are NULL, and any more must be empty.
    Ragged,
    /// No fewer; any more are ignored.
    AtLeast,
    /// Missing cells are NULL, and any more are ignored, as in Hive and Spark.
    Any,
}

impl Width {
    /// Whether a record may lack cells.
    pub fn allows_fewer(self) -> bool {
        matches!(self, Self::Ragged | Self::Any)
    }
}

/// Which records with nothing but spaces and delimiters are rows.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Blanks {
    /// None: they are the empty rows of a spreadsheet.
    Skipped,
    /// The blank records that have a cell for each column. An empty line has none.
    WithCells,
    /// All of them.
    All,
}

/// Where the wanted columns are in the records of one input.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Layout {
    /// How its records are cut.
    pub syntax: Syntax,
    /// Whether its cells are padded, so that spaces around a text are no part of it.
    pub is_padded: bool,
    /// Which of its blank records are rows.
    pub blanks: Blanks,
    /// If the input is not text at all, the reason that its one bad record gets.
    pub binary: Option<&'static str>,
    /// The number of cells in a record.
    pub width: usize,
    /// What to do with a record that has another number.
    pub rule: Width,
    /// For each wanted column, the index of its cell. `None` makes it NULL.
    pub cells: Vec<Option<usize>>,
    /// For each wanted column, what is known of its locale.
    pub column_locales: Vec<ColumnLocale>,
}

impl Layout {
    /// The layout that gives each of `width` cells as it is written, and skips blank records.
    pub fn of_all_cells(syntax: Syntax, width: usize, rule: Width) -> Self {
        Self {
            syntax,
            is_padded: false,
            blanks: Blanks::Skipped,
            binary: None,
            width,
            rule,
            cells: (0..width).map(Some).collect(),
            column_locales: vec![ColumnLocale::default(); width],
        }
    }
}

/// Decodes delimited text. Only the wanted columns are converted.
#[derive(Clone, Debug)]
pub struct CsvDecoder {
    types: Vec<DataType>,
    notation: Notation,
    live: bool,
    pub(crate) level: Level,
}

/// Memory that a thread reuses from block to block.
#[derive(Default)]
struct Scratch {
    index: Index,
    /// For each row, the index of the stop before its first cell.
    firsts: Vec<u32>,
    /// The cells of the column that is being converted.
    spans: Vec<Span>,
    /// Where each comment and skipped row of delimiters starts.
    skipped: Vec<u32>,
}

thread_local!(static SCRATCH: RefCell<Scratch> = RefCell::default());

impl CsvDecoder {
    /// A decoder of columns with these `types`. A `live` one limits how long a quote stays open.
    pub fn new(types: Vec<DataType>, notation: Notation, live: bool) -> Self {
        Self { types, notation, live, level: *crate::index::LEVEL }
    }

    /// Decodes the whole records of `block`, which starts at one.
    ///
    /// The `last` block of an input must end in a line end; nothing is left of it.
    pub fn decode(&self, block: &[u8], layout: &Layout, last: bool) -> Result<Decoded, ArrowError> {
        let mut parts = Vec::new();
        let mut start = 0;
        let mut lines = 0;
        let mut length = block.len();
        loop {
            let end = block.len().min(start + length);
            let at_end = end == block.len();
            let (mut part, restarted) = SCRATCH
                .with_borrow_mut(|scratch| self.decode_part(&block[start..end], layout, last && at_end, scratch))?;
            part.shift(start, lines);
            start = part.consumed;
            lines = part.lines;
            parts.push(part);
            if at_end && !restarted {
                return Decoded::join(parts);
            }
            length = if restarted { RESTART_BYTES } else { 2 * length };
        }
    }

    /// Decodes up to the first bad record of several lines, and returns whether there was one. Its quote has
    /// misled the index, so the caller starts again at its second line.
    fn decode_part(
        &self,
        block: &[u8],
        layout: &Layout,
        last: bool,
        scratch: &mut Scratch,
    ) -> Result<(Decoded, bool), ArrowError> {
        scratch.index.build_with(self.level, block, layout.syntax);
        let indexed_stops = scratch.index.stop_count;
        let mut part = self.classify_records(block, layout, scratch);
        let Scratch { index, firsts, spans, skipped } = scratch;
        let dialect = self.notation.dialect;
        let utf8 = index.ascii || simdutf8::basic::from_utf8(&block[..part.consumed]).is_ok();
        let quoting = layout.syntax.quoted.then(|| Quoting::doubled(index.doubled_quotes));
        for ((&cell, &column_locale), data_type) in layout.cells.iter().zip(&layout.column_locales).zip(&self.types) {
            spans.clear();
            gather_spans(block, &index.stops, firsts, cell, layout, spans);
            // Records that lack cells have had their stops copied behind those of the index.
            if index.stop_count > indexed_stops {
                let short = firsts.iter().zip(spans.iter_mut()).filter(|(first, _)| **first as usize >= indexed_stops);
                for (&first, span) in short {
                    if cell >= Some(index.stops[first as usize + layout.width + 1] as usize) {
                        *span = Cells::missing(block);
                    }
                }
            }
            if index.padded_quotes {
                for span in spans.iter_mut() {
                    let trimmed = span.trimmed(block);
                    if trimmed.of(block).starts_with(b"\"") {
                        *span = trimmed;
                    }
                }
            }
            let resolved = index.is_bytewise.then(|| resolve_cells(block, spans, layout.syntax, &self.notation));
            let cells = Cells { block, spans, quoting, column_locale, is_padded: layout.is_padded, dialect, utf8 };
            let cells = match &resolved {
                Some(block) => Cells { block, quoting: Some(Quoting::doubled(false)), ..cells },
                None => cells,
            };
            part.push_column(&cells, data_type, &self.notation)?;
        }

        let rest = Span::new(part.consumed, block.len());
        if index.quoted_breaks > 0 && rest.start < rest.end && (last || self.is_overdue(rest.of(block))) {
            part.bad.push(BadRecord { span: rest, fault: Fault::OpenQuote });
        }
        let mut restarted = false;
        if index.quoted_breaks > 0 {
            restarted = cut_at_first_broken_record(block, &mut part);
            part.lines = count_lines(&block[..part.consumed]);
        }
        part.skipped = skipped.partition_point(|&start| (start as usize) < part.consumed);
        part.drop_bad_rows()?;
        Ok((part, restarted))
    }

    /// Whether a record that spans lines has gone on for too long.
    fn is_overdue(&self, record: &[u8]) -> bool {
        let too_long = record.len() > MAX_RECORD_BYTES && line_at(record, 0).is_some();
        too_long || (self.live && record.len() >= MAX_LIVE_RECORD_LINES && count_lines(record) >= MAX_LIVE_RECORD_LINES)
    }

    /// Sorts the indexed records into rows, bad records and blank lines.
    fn classify_records(&self, block: &[u8], layout: &Layout, scratch: &mut Scratch) -> Decoded {
        let Scratch { index, firsts, skipped, .. } = scratch;
        skipped.clear();
        let ends = index.ends();
        let stops = &index.stops[..];
        let consumed = ends.last().map_or(0, |&end| stops[end as usize] as usize + 1);
        let mut part = Decoded { consumed, lines: ends.len(), ..Decoded::default() };
        firsts.clear();
        firsts.push(0);
        firsts.extend_from_slice(ends);
        firsts.pop();
        let checks_all = !index.after_quote.is_empty()
            || (index.is_bytewise && layout.syntax.comment.is_some())
            || block.len() > MAX_RECORD_BYTES
            || (self.live && index.quoted_breaks >= MAX_LIVE_RECORD_LINES);
        // No record has zero cells, so with that width each one counts as irregular and is checked.
        let width = if checks_all { 0 } else { layout.width as u32 };
        let delimiter = layout.syntax.delimiter;
        let mut irregular = Vec::new();
        part.rows.extend(firsts.iter().zip(ends).enumerate().map(|(record, (&first, &end))| {
            let span = between(block, stops[first as usize], stops[end as usize]);
            // A blank record has nothing but spaces and separators, at its ends too.
            let is_text = |at: u32| block.get(at as usize).is_some_and(|&it| it > b' ' && it != delimiter);
            if end - first != width || !(is_text(span.start) || (span.start < span.end && is_text(span.end - 1))) {
                irregular.push(record);
            }
            span
        }));
        const NO_ROW: u32 = u32::MAX;
        for &record in &irregular {
            let span = part.rows[record];
            let text = span.of(block);
            let found = index.cells(block, record).len();
            if is_no_record(text, found, layout) {
                let is_of_lines = layout.syntax.delimiter == b'\n';
                if found > 1 || is_of_lines || !text.trim_ascii().is_empty() {
                    skipped.push(span.start);
                }
                firsts[record] = NO_ROW;
                continue;
            }
            if layout.rule == Width::Any && found != layout.width && self.notation.is_lenient {
                part.tolerated.get_or_insert(Fault::Width { found, expected: layout.width });
            }
            firsts[record] = match self.check_irregular(block, layout, index, record, firsts[record], span) {
                Ok(first) => first,
                Err(fault) => {
                    part.bad.push(BadRecord { span, fault });
                    NO_ROW
                }
            };
        }
        if irregular.iter().any(|&record| firsts[record] == NO_ROW) {
            let mut kept = firsts.iter();
            part.rows.retain(|_| kept.next() != Some(&NO_ROW));
            firsts.retain(|&first| first != NO_ROW);
        }
        part
    }

    /// Checks a record that is not plainly a row, and returns the index of the stop before its first cell.
    #[inline(never)]
    fn check_irregular(
        &self,
        block: &[u8],
        layout: &Layout,
        index: &mut Index,
        record: usize,
        first: u32,
        span: Span,
    ) -> Result<u32, Fault> {
        let text = span.of(block);
        let next_junk = index.after_quote.partition_point(|&at| at < span.start);
        if index.after_quote.get(next_junk).is_some_and(|&at| at < span.end) {
            return Err(if count_lines(text) > 0 { Fault::OpenQuote } else { Fault::AfterQuote });
        }
        if self.is_overdue(text) {
            return Err(Fault::OpenQuote);
        }
        if text.len() > MAX_RECORD_BYTES {
            return Err(Fault::TooLong);
        }
        let found = index.cells(block, record).len();
        let is_empty = |cell: Span| {
            let written = cell.of(block).trim_ascii();
            written.is_empty() || (layout.syntax.quoted && written == [layout.syntax.quote; 2])
        };
        if found >= layout.width {
            let ignores_more = matches!(layout.rule, Width::AtLeast | Width::Any);
            if ignores_more || index.cells(block, record).skip(layout.width).all(is_empty) {
                return Ok(first);
            }
        } else if layout.rule.allows_fewer() {
            // A padded copy of its stops makes the missing cells empty. After the copy comes its true number of cells.
            let copy = index.stop_count;
            index.stops.truncate(copy);
            index.stops.extend_from_within(first as usize..first as usize + found);
            index.stops.resize(copy + layout.width + 1, span.end);
            let has_no_cell = text.is_empty() && self.notation.dialect == Dialect::OpenCsv;
            index.stops.push(if has_no_cell { 0 } else { found as u32 });
            index.stop_count = index.stops.len();
            return Ok(copy as u32);
        }
        Err(Fault::Width { found, expected: layout.width })
    }
}

/// Whether a line with this `text`, in which `found` cells were found, is a comment or a blank that is no row.
fn is_no_record(text: &[u8], found: usize, layout: &Layout) -> bool {
    let syntax = layout.syntax;
    if syntax.is_comment(text) {
        return true;
    }
    if !text.iter().all(|&byte| byte == syntax.delimiter || byte == b' ' || byte == b'\t') {
        return false;
    }
    match layout.blanks {
        Blanks::Skipped => true,
        Blanks::WithCells if found == 1 => layout.width > 1 || syntax.bare(text).is_empty(),
        Blanks::WithCells => found < layout.width && layout.rule != Width::Any,
        Blanks::All => false,
    }
}

/// Copies the cells at `spans` to a new block, in which a quoted cell is its text between two `"`, and moves the spans.
fn resolve_cells(block: &[u8], spans: &mut [Span], syntax: Syntax, notation: &Notation) -> Vec<u8> {
    let mut resolved = Vec::new();
    let mut missing = Vec::new();
    for (row, span) in spans.iter_mut().enumerate() {
        if *span == Cells::missing(block) {
            missing.push(row);
        }
        let start = resolved.len();
        let written = syntax.bare(span.of(block));
        let is_null = (written == b"\\N" && notation.dialect == Dialect::Weir)
            || notation.null.as_ref().is_some_and(|null| null.as_bytes() == written);
        match syntax.text_of(written, notation.dialect) {
            _ if is_null => resolved.extend_from_slice(written),
            Cow::Borrowed(text) if !text.trim_ascii_start().starts_with(b"\"") => resolved.extend_from_slice(text),
            text => {
                resolved.push(b'"');
                resolved.extend_from_slice(&text);
                resolved.push(b'"');
            }
        }
        *span = Span::new(start, resolved.len());
    }
    resolved.push(b'\n');
    for row in missing {
        spans[row] = Cells::missing(&resolved);
    }
    resolved
}

/// Appends the span of each row's `cell` to `out`. Only a record's last cell can end in the CR of a CRLF.
fn gather_spans(
    block: &[u8],
    stops: &[u32],
    firsts: &[u32],
    cell: Option<usize>,
    layout: &Layout,
    out: &mut Vec<Span>,
) {
    let Some(cell) = cell else { return out.resize(firsts.len(), Span::default()) };
    let pairs = firsts.iter().map(|&first| &stops[first as usize + cell..][..2]);
    if cell + 1 == layout.width || layout.rule.allows_fewer() {
        out.extend(pairs.map(|pair| between(block, pair[0], pair[1])));
    } else {
        out.extend(pairs.map(|pair| Span { start: pair[0].wrapping_add(1), end: pair[1] }));
    }
}

/// Where a bad record spans lines, blames its first line alone and ends `part` there.
/// One that is well-formed, and has a misfit that is not to do with its line breaks, stays whole.
fn cut_at_first_broken_record(block: &[u8], part: &mut Decoded) -> bool {
    part.sort_bad();
    for (position, bad) in part.bad.iter_mut().enumerate() {
        let is_well_formed = matches!(&bad.fault, Fault::Misfit { value, .. } if count_lines(value) == 0);
        if !is_well_formed
            && let Some((end, next)) = line_at(block, bad.span.start as usize)
            && end < bad.span.end as usize
        {
            bad.span.end = end as u32;
            part.bad.truncate(position + 1);
            part.consumed = next;
            return true;
        }
    }
    false
}

impl Quoting {
    /// CSV's quoting, in which `""` stands for a quote. `present` says whether the block has any.
    pub fn doubled(present: bool) -> Self {
        fn halve(quoted: &[u8]) -> Cow<'_, [u8]> {
            let mut rest = &quoted[1..quoted.len() - 1];
            let mut text = Vec::with_capacity(quoted.len());
            while let Some(quote) = memchr::memchr(b'"', rest) {
                text.extend_from_slice(&rest[..=quote]);
                rest = rest.get(quote + 2..).unwrap_or_default();
            }
            text.extend_from_slice(rest);
            Cow::Owned(text)
        }
        Self { escape: present.then_some(b'"'), unescape: halve }
    }
}
