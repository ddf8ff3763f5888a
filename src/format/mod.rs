//! Bytes to Arrow and back. Formats know nothing of where the bytes come from.

mod delimited;
mod fault;
mod write;

use std::sync::Arc;

use datafusion::arrow::datatypes::Fields;
pub use delimited::first_row;
use weir_decode::{Decoded, Layout, Notation, Syntax, Width};
pub use write::{TextFormat, TextWriter, cell_text};

use crate::Result;

const BOM: &[u8] = b"\xEF\xBB\xBF";

/// How the bytes of a table or stream are laid out.
#[derive(Clone, Debug, PartialEq)]
pub struct Format {
    pub syntax: Syntax,
    /// Whether each input starts with a header. `None` judges by its first row.
    pub header: Option<bool>,
    pub width: Width,
    pub notation: Notation,
}

/// Turns blocks of one table's bytes into the columns that a job reads.
#[derive(Debug)]
pub struct Decoder {
    delimited: delimited::Delimited,
    wanted: Fields,
}

/// The whole records at the start of a block.
#[derive(Debug)]
pub struct Block {
    pub decoded: Decoded,
    /// The layout of the input from here on. `None` until its first record is whole.
    pub layout: Option<Arc<Layout>>,
    /// What the user should be told, once the block is known to be right.
    pub notice: Option<String>,
}

impl Decoder {
    /// A decoder of the `wanted` ones among the `stored` columns. See [`weir_decode::CsvDecoder`] for `live`.
    pub fn new(format: &Format, stored: &Fields, wanted: &[usize], live: bool) -> Self {
        let fields: Fields = wanted.iter().map(|&column| stored[column].clone()).collect();
        Self { delimited: delimited::Delimited::new(format, stored, wanted, live), wanted: fields }
    }

    /// Decodes `bytes`, which start at a record; with no `layout`, at the start of the input `name`.
    pub fn decode(&self, bytes: &[u8], layout: Option<&Arc<Layout>>, last: bool, name: &str) -> Result<Block> {
        let mark = if layout.is_none() && bytes.starts_with(BOM) { BOM.len() } else { 0 };
        let mut block = self.delimited.decode(&bytes[mark..], layout, last, name)?;
        block.decoded.shift(mark, 0);
        Ok(block)
    }

    /// The layout of an input with no header.
    pub fn usual_layout(&self) -> Arc<Layout> {
        self.delimited.by_position()
    }
}
