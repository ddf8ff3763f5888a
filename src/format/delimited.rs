//! Delimited text: whether an input has a header, and so where its columns are.

use std::sync::Arc;

use datafusion::arrow::datatypes::{DataType, Fields};
use weir_decode::{Cells, CsvDecoder, Index, Layout, Notation, Quoting, Syntax, Width, count_lines};

use super::fault::excerpt;
use super::{Block, Format};
use crate::{Error, Result};

#[derive(Debug)]
pub struct Delimited {
    decoder: CsvDecoder,
    format: Format,
    stored: Fields,
    wanted: Vec<usize>,
}

/// The first record of an input that is not blank.
pub struct FirstRow {
    pub cells: Vec<String>,
    start: usize,
    /// Where the next record starts.
    pub end: usize,
}

/// The first row of `bytes`, once it is whole.
pub fn first_row(bytes: &[u8], syntax: Syntax) -> Option<FirstRow> {
    let (mut index, mut length) = (Index::default(), 4096);
    loop {
        let block = &bytes[..bytes.len().min(length)];
        index.build(block, syntax);
        let cells = Cells::new(block, &[], syntax.quoted.then(|| Quoting::doubled(true)));
        let mut start = 0;
        for (record, end) in index.record_ends().enumerate() {
            if !block[start..end].iter().all(|&byte| byte == syntax.delimiter || byte.is_ascii_whitespace()) {
                let text = |span| String::from_utf8_lossy(&cells.content(span)).trim().to_owned();
                return Some(FirstRow { cells: index.cells(block, record).map(text).collect(), start, end });
            }
            start = end;
        }
        if block.len() == bytes.len() {
            return None;
        }
        length *= 8;
    }
}

impl Delimited {
    pub fn new(format: &Format, stored: &Fields, wanted: &[usize], live: bool) -> Self {
        let types = wanted.iter().map(|&column| super::flat(stored[column].data_type())).collect();
        let decoder = CsvDecoder::new(format.syntax, types, format.notation.clone(), live);
        Self { decoder, format: format.clone(), stored: stored.clone(), wanted: wanted.to_vec() }
    }

    pub fn decode(&self, bytes: &[u8], layout: Option<&Arc<Layout>>, last: bool, name: &str) -> Result<Block> {
        if let Some(layout) = layout {
            let decoded = self.decoder.decode(bytes, layout, last)?;
            return Ok(Block { decoded, layout: Some(layout.clone()), notice: None });
        }
        let first = first_row(bytes, self.format.syntax);
        if let Some(row) = &first
            && let Some((layout, notice)) = self.header(row, bytes[row.start..row.end].trim_ascii(), name)?
        {
            let mut decoded = self.decoder.decode(&bytes[row.end..], &layout, last)?;
            decoded.shift(row.end, count_lines(&bytes[..row.end]));
            return Ok(Block { decoded, layout: Some(layout), notice });
        }
        let layout = self.by_position();
        let decoded = self.decoder.decode(bytes, &layout, last)?;
        let settled = first.is_some() || !decoded.bad.is_empty();
        Ok(Block { decoded, layout: settled.then_some(layout), notice: None })
    }

    pub fn by_position(&self) -> Arc<Layout> {
        let width = match self.format.width {
            Width::AtLeast => self.wanted.iter().max().map_or(1, |last| last + 1),
            _ => self.stored.len(),
        };
        Arc::new(Layout { width, rule: self.format.width, cells: self.wanted.iter().copied().map(Some).collect() })
    }

    /// If `row` is a header, the layout that it sets and what to say of it.
    fn header(&self, row: &FirstRow, line: &[u8], name: &str) -> Result<Option<(Arc<Layout>, Option<String>)>> {
        if self.format.header == Some(false) {
            return Ok(None);
        }
        let names: Vec<String> = row.cells.iter().map(|cell| cell.to_lowercase()).collect();
        let places: Vec<_> =
            self.stored.iter().map(|field| names.iter().position(|name| name == field.name())).collect();
        if places.iter().all(Option::is_some) {
            let mut wanted = self.wanted.iter().map(|&column| self.stored[column].name());
            if let Some(twice) = wanted.find(|wanted| names.iter().filter(|name| name == wanted).count() > 1) {
                return Err(Error::in_data(format!("{name}: the header names `{twice}` twice: {}", excerpt(line)))
                    .with_help("declare the columns in the file's order, under names that differ"));
            }
            let cells = self.wanted.iter().map(|&column| places[column]).collect();
            return Ok(Some((Arc::new(Layout { width: names.len(), rule: self.format.width, cells }), None)));
        }
        if self.format.header.is_none() && !self.has_words_for_values(&row.cells) {
            return Ok(None);
        }
        let misplaced = places.iter().enumerate().find_map(|(column, place)| {
            place.filter(|_| names.get(column) != Some(self.stored[column].name())).map(|place| (column, place))
        });
        if let Some((column, place)) = misplaced {
            let missing = self.stored.iter().zip(&places).filter(|(_, place)| place.is_none());
            let missing: Vec<_> = missing.map(|(field, _)| format!("`{}`", field.name())).collect();
            return Err(Error::in_data(format!(
                "{name}: `{}` is declared as column {}, but is column {} of the header: {}",
                self.stored[column].name(),
                column + 1,
                place + 1,
                excerpt(line)
            ))
            .with_help(format!(
                "the header lacks {}: declare the header's own names, or declare the columns in its order",
                missing.join(", ")
            )));
        }
        let notice = self.format.header.is_none().then(|| {
            format!("{name}: this line was taken for a header, and columns match by position: {}", excerpt(line))
        });
        Ok(Some((self.by_position(), notice)))
    }

    /// Whether some column needs a number or date, and each such column has a word instead.
    fn has_words_for_values(&self, cells: &[String]) -> bool {
        let needs_value = |data_type: &DataType| data_type.is_numeric() || data_type.is_temporal();
        let mut typed = self.stored.iter().enumerate().filter(|(_, field)| needs_value(field.data_type())).peekable();
        typed.peek().is_some()
            && typed.all(|(column, _)| cells.get(column).is_some_and(|cell| is_word(cell, &self.format.notation)))
    }
}

/// Whether a cell is no number, date or NULL.
pub fn is_word(cell: &str, notation: &Notation) -> bool {
    let formats = [None, notation.date_format.as_deref(), notation.timestamp_format.as_deref()];
    cell.chars().any(char::is_alphabetic)
        && notation.null.as_deref() != Some(cell)
        && !weir_decode::is_null_number(cell.as_bytes())
        && weir_decode::parse_float::<f64>(cell.as_bytes()).is_none()
        && !formats.iter().any(|format| weir_decode::is_time(cell.as_bytes(), *format))
}
