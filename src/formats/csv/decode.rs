//! Delimited text: the layout that the start of each input sets, and its rows.

use std::io::Read;
use std::sync::Arc;

use datafusion::arrow::array::StringViewArray;
use weir_decode::{ColumnLocale, Decoded, Dialect, Layout, Locale, Width, count_lines};

use super::header::{Head, Judge};
use super::record::{records, text_columns};
use crate::Result;
use crate::formats::lines::blocks::{REREAD_BLOCK_BYTES, after_preamble, in_blocks};
use crate::formats::lines::locale::{Votes, number_evidence};
use crate::formats::{Block, Decoder, Part};

/// How much of an input's start shows how its numbers are written.
const NUMBER_SAMPLE_BYTES: usize = 16 << 10;

impl Decoder {
    pub(super) fn decode_delimited(&self, bytes: &[u8], layout: Option<&Arc<Layout>>, part: Part) -> Result<Block> {
        let mut block = Block { layout: layout.cloned(), ..Block::default() };
        let mut body = 0;
        let mut skipped = 0;
        if layout.is_none() {
            let Some(head) = self.judge().head(bytes, part)? else {
                // Nothing but blank lines may stay unjudged at the end.
                let consumed = if part.is_last { bytes.len() } else { 0 };
                block.decoded = self.csv.decode(&bytes[..consumed], &self.usual_layout(), part.is_last)?;
                return Ok(block);
            };
            block.schema_drift = self.unknown_name(bytes, &head);
            block.layout = Some(Arc::new(self.layout(&head, &bytes[head.body..], part)));
            body = head.body;
            skipped = head.skipped;
            block.notices = head.notices;
        }
        let is_start = layout.is_none();
        let Some(layout) = block.layout.clone() else { return Ok(block) };
        block.decoded =
            self.decode_by_locale(
                &layout.column_locales,
                layout.syntax.delimiter,
                |column_locales| match column_locales == layout.column_locales {
                    true => Ok(self.csv.decode(&bytes[body..], &layout, part.is_last)?),
                    false => Ok(self.csv.decode(
                        &bytes[body..],
                        &Layout { column_locales: column_locales.to_vec(), ..(*layout).clone() },
                        part.is_last,
                    )?),
                },
            )?;
        block.decoded.shift(body, count_lines(&bytes[..body]));
        block.decoded.skipped += skipped;
        self.mind_unused_rows(bytes, &layout, &mut block, part, is_start);
        self.mind_totals(bytes, &layout, &mut block, part, is_start)?;
        Ok(block)
    }

    fn judge(&self) -> Judge<'_> {
        let width = match self.format.width {
            Width::AtLeast => self.columns.iter().max().map_or(1, |last| last + 1),
            _ => self.stored.len(),
        };
        Judge { format: &self.format, stored: &self.stored, width }
    }

    /// The layout of an input with no header.
    pub fn usual_layout(&self) -> Arc<Layout> {
        Arc::new(self.layout(&Head::of_rows(&self.format), b"", Part::start("")))
    }

    fn width(&self, head: &Head) -> usize {
        head.places.as_ref().map_or(self.judge().width, |(_, width)| *width)
    }

    fn layout(&self, head: &Head, body: &[u8], part: Part) -> Layout {
        let numbers = self.number_locales(head, &body[..body.len().min(NUMBER_SAMPLE_BYTES)], part);
        Layout {
            syntax: head.syntax,
            is_padded: head.is_padded,
            blanks: head.blanks,
            binary: None,
            width: self.width(head),
            rule: self.format.width,
            cells: self.columns.iter().map(|&column| head.place(column)).collect(),
            column_locales: self.columns.iter().map(|&column| numbers[column]).collect(),
        }
    }

    /// For each stored column, how its numbers are written: as its first values show, or else those beside it.
    fn number_locales(&self, head: &Head, sample: &[u8], part: Part) -> Vec<ColumnLocale> {
        if self.format.notation.dialect != Dialect::Weir && self.format.notation.decimal.is_none() {
            return vec![ColumnLocale::Plain; self.stored.len()];
        }
        let (delimiter, is_numeric) =
            (head.syntax.delimiter, |column: usize| self.stored[column].data_type().is_numeric());
        let each = |column_locale: &dyn Fn(usize) -> ColumnLocale| {
            (0..self.stored.len())
                .map(|column| if is_numeric(column) { column_locale(column) } else { ColumnLocale::Presumed })
                .collect()
        };
        // Those who separate cells by semicolons mostly do so because their numbers have commas.
        let is_open = delimiter == b';' && head.syntax.quoted && !part.is_own;
        let may_have_commas = head.syntax.quoted && sample.contains(if delimiter == b',' { &b'"' } else { &b',' });
        match self.format.notation.decimal {
            Some(locale) => return each(&|_| ColumnLocale::Known(locale)),
            None if !is_open && !may_have_commas || !(0..self.stored.len()).any(is_numeric) => {
                return each(&|_| ColumnLocale::Presumed);
            }
            None => {}
        }
        let (columns, _) = text_columns(sample, head.syntax, self.width(head), self.format.width, false);
        let votes = |column: usize| {
            let cells = head.place(column).and_then(|place| columns.get(place)).filter(|_| is_numeric(column));
            cells.into_iter().flatten().flatten().map(|cell| number_evidence(cell, delimiter)).collect::<Votes>()
        };
        let own: Vec<_> = (0..self.stored.len()).map(|column| votes(column).winner()).collect();
        let (has_points, has_commas) = (own.contains(&Some(Locale::American)), own.contains(&Some(Locale::European)));
        each(&|column| match own[column] {
            Some(Locale::European) => ColumnLocale::Known(Locale::European),
            None if has_commas && !has_points && delimiter != b',' => ColumnLocale::Known(Locale::European),
            None if (has_commas && delimiter != b',') || (is_open && !has_points) => ColumnLocale::Undecided,
            _ => ColumnLocale::Presumed,
        })
    }

    /// A name in the header that the files which were sampled do not have.
    fn unknown_name(&self, bytes: &[u8], head: &Head) -> Option<String> {
        let (known, (places, width)) = (self.known_names.as_ref()?, head.places.as_ref()?);
        let above = records(&bytes[..head.body], after_preamble(bytes, self.format.skip)?, head.syntax, usize::MAX);
        let header = above.iter().rfind(|row| {
            row.cells.len() == *width && row.cells.iter().any(|cell| known.contains(&cell.to_lowercase()))
        })?;
        let is_unknown = |(place, cell): &(usize, &String)| !cell.is_empty() && !places.contains(&Some(*place));
        header.cells.iter().enumerate().find(is_unknown).map(|(_, name)| format!("it has a column `{name}`"))
    }

    /// Reads the `text` of an input from its start, as columns of text, for as long as `visit` says to go on.
    pub(super) fn survey(
        &self,
        text: impl Read,
        mut visit: impl FnMut(&Head, &[u8], &[StringViewArray], &Decoded) -> bool,
    ) -> Option<bool> {
        let mut head = None;
        let take = |block: &[u8], is_last| {
            let mut start = 0;
            if head.is_none() {
                head = self.judge().head(block, Part { is_last, ..Part::start("") }).ok()?;
                start = head.as_ref().map_or(0, |head| head.body);
            }
            let Some(head) = &head else { return Some(0) };
            let (columns, decoded) =
                text_columns(&block[start..], head.syntax, self.width(head), Width::Ragged, is_last);
            visit(head, &block[start..], &columns, &decoded).then_some(start + decoded.consumed)
        };
        in_blocks(text, REREAD_BLOCK_BYTES, take).ok()
    }
}
