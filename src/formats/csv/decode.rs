//! Delimited text: the layout that the start of each input sets, and its rows.

use std::io::Read;
use std::sync::Arc;

use datafusion::arrow::array::StringViewArray;
use weir_decode::{ColumnLocale, Decoded, Dialect, Layout, Locale, Width, count_lines};

use super::header::{HeaderDetector, Preamble};
use super::record::{records, text_columns};
use crate::Result;
use crate::formats::lines::blocks::{REREAD_BLOCK_BYTES, after_skipped_lines, in_blocks};
use crate::formats::lines::locale::{LocaleVotes, number_evidence};
use crate::formats::{Block, Decoder, Part};

/// How much of an input's start shows how its numbers are written.
const NUMBER_SAMPLE_BYTES: usize = 16 << 10;

impl Decoder {
    pub(super) fn decode_delimited(&self, bytes: &[u8], layout: Option<&Arc<Layout>>, part: Part) -> Result<Block> {
        let mut block = Block { layout: layout.cloned(), ..Block::default() };
        let mut body = 0;
        let mut skipped = 0;
        if layout.is_none() {
            let Some(preamble) = self.header_detector().detect(bytes, part)? else {
                // Nothing but blank lines may stay unjudged at the end.
                let consumed = if part.is_last { bytes.len() } else { 0 };
                block.decoded = self.csv.decode(&bytes[..consumed], &self.usual_layout(), part.is_last)?;
                return Ok(block);
            };
            block.schema_drift = self.unknown_name(bytes, &preamble);
            block.layout = Some(Arc::new(self.layout(&preamble, &bytes[preamble.body..], part)));
            body = preamble.body;
            skipped = preamble.skipped;
            block.notices = preamble.notices;
        }
        let is_start = layout.is_none();
        let Some(layout) = block.layout.clone() else { return Ok(block) };
        let rows = &bytes[body..];
        block.decoded = self.decode_by_locale(&layout.column_locales, layout.syntax.delimiter, |locales| {
            if locales == layout.column_locales {
                return Ok(self.csv.decode(rows, &layout, part.is_last)?);
            }
            let layout = Layout { column_locales: locales.to_vec(), ..(*layout).clone() };
            Ok(self.csv.decode(rows, &layout, part.is_last)?)
        })?;
        block.decoded.shift(body, count_lines(&bytes[..body]));
        block.decoded.skipped += skipped;
        self.drop_unused_rows(bytes, &layout, &mut block, part, is_start);
        self.handle_totals(bytes, &layout, &mut block, part, is_start)?;
        Ok(block)
    }

    fn header_detector(&self) -> HeaderDetector<'_> {
        let width = match self.format.width {
            Width::AtLeast => self.columns.iter().max().map_or(1, |last| last + 1),
            _ => self.stored.len(),
        };
        HeaderDetector { format: &self.format, stored: &self.stored, width }
    }

    /// The layout of an input with no header.
    pub fn usual_layout(&self) -> Arc<Layout> {
        Arc::new(self.layout(&Preamble::none(&self.format), b"", Part::start("")))
    }

    /// How many cells the rows below `preamble` have.
    fn width(&self, preamble: &Preamble) -> usize {
        match &preamble.by_name {
            Some(mapping) => mapping.width,
            None => self.header_detector().width,
        }
    }

    fn layout(&self, preamble: &Preamble, body: &[u8], part: Part) -> Layout {
        let numbers = self.number_locales(preamble, &body[..body.len().min(NUMBER_SAMPLE_BYTES)], part);
        Layout {
            syntax: preamble.syntax,
            is_padded: preamble.is_padded,
            blanks: preamble.blanks,
            binary: None,
            width: self.width(preamble),
            rule: self.format.width,
            cells: self.columns.iter().map(|&column| preamble.cell_of(column)).collect(),
            column_locales: self.columns.iter().map(|&column| numbers[column]).collect(),
        }
    }

    /// For each stored column, how its numbers are written: as its first values show, or else those beside it.
    fn number_locales(&self, preamble: &Preamble, sample: &[u8], part: Part) -> Vec<ColumnLocale> {
        if self.format.notation.dialect != Dialect::Weir && self.format.notation.decimal.is_none() {
            return vec![ColumnLocale::Plain; self.stored.len()];
        }
        let delimiter = preamble.syntax.delimiter;
        let is_numeric = |column: usize| self.stored[column].data_type().is_numeric();
        let for_numbers = |locale_of: &dyn Fn(usize) -> ColumnLocale| -> Vec<ColumnLocale> {
            let columns = 0..self.stored.len();
            columns.map(|column| if is_numeric(column) { locale_of(column) } else { ColumnLocale::Presumed }).collect()
        };
        if let Some(locale) = self.format.notation.decimal {
            return for_numbers(&|_| ColumnLocale::Known(locale));
        }
        // A file with semicolons between its cells mostly has them because its numbers have decimal commas.
        let suggests_commas = delimiter == b';' && preamble.syntax.quoted && !part.is_own;
        // Where commas separate cells, only a quoted cell can have one.
        let sign_of_comma = if delimiter == b',' { b'"' } else { b',' };
        let may_have_commas = preamble.syntax.quoted && sample.contains(&sign_of_comma);
        if !(suggests_commas || may_have_commas) || !(0..self.stored.len()).any(is_numeric) {
            return vec![ColumnLocale::Presumed; self.stored.len()];
        }

        let (cells, _) = text_columns(sample, preamble.syntax, self.width(preamble), self.format.width, false);
        let mut locales = vec![None; self.stored.len()];
        for column in (0..self.stored.len()).filter(|&column| is_numeric(column)) {
            let Some(values) = preamble.cell_of(column).and_then(|cell| cells.get(cell)) else { continue };
            let mut votes = LocaleVotes::default();
            for value in values.iter().flatten() {
                votes.add(number_evidence(value, delimiter));
            }
            locales[column] = votes.winner();
        }
        let has_points = locales.contains(&Some(Locale::American));
        let has_commas = locales.contains(&Some(Locale::European)) && delimiter != b',';
        for_numbers(&|column| match locales[column] {
            Some(Locale::European) => ColumnLocale::Known(Locale::European),
            None if has_commas && !has_points => ColumnLocale::Known(Locale::European),
            None if has_commas || (suggests_commas && !has_points) => ColumnLocale::Undecided,
            Some(Locale::American) | None => ColumnLocale::Presumed,
        })
    }

    /// Tells of schema drift: a name in the header that the files which were sampled do not have.
    fn unknown_name(&self, bytes: &[u8], preamble: &Preamble) -> Option<String> {
        let known = self.known_names.as_ref()?;
        let mapping = preamble.by_name.as_ref()?;
        let start = after_skipped_lines(bytes, self.format.skip)?;
        let above = records(&bytes[..preamble.body], start, preamble.syntax, usize::MAX);
        let header = above.iter().rfind(|row| {
            row.cells.len() == mapping.width && row.cells.iter().any(|cell| known.contains(&cell.to_lowercase()))
        })?;
        let is_unknown = |(index, cell): &(usize, &String)| !cell.is_empty() && !mapping.cells.contains(&Some(*index));
        let (_, name) = header.cells.iter().enumerate().find(is_unknown)?;
        Some(format!("it has a column `{name}`"))
    }

    /// Reads the `text` of an input from its start, as columns of text, for as long as `visit` says to go on.
    /// Returns whether the end was reached, or `None` if the text could not be read.
    pub(super) fn scan_as_text(
        &self,
        text: impl Read,
        mut visit: impl FnMut(&Preamble, &[u8], &[StringViewArray], &Decoded) -> bool,
    ) -> Option<bool> {
        let mut preamble = None;
        let take = |block: &[u8], is_last| {
            let mut start = 0;
            if preamble.is_none() {
                preamble = self.header_detector().detect(block, Part { is_last, ..Part::start("") }).ok()?;
                start = preamble.as_ref().map_or(0, |preamble| preamble.body);
            }
            let Some(preamble) = &preamble else { return Some(0) };
            let (columns, decoded) =
                text_columns(&block[start..], preamble.syntax, self.width(preamble), Width::Ragged, is_last);
            visit(preamble, &block[start..], &columns, &decoded).then_some(start + decoded.consumed)
        };
        in_blocks(text, REREAD_BLOCK_BYTES, take).ok()
    }
}
