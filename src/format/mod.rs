//! Bytes to Arrow and back. Formats know nothing of where the bytes come from.

mod adapt;
mod delimited;
mod fault;
mod infer;
mod nested;
pub mod parquet;
mod print;
mod write;

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

pub use adapt::from_text;
use datafusion::arrow::datatypes::{DataType, Fields};
pub use delimited::first_row;
pub use infer::Inference;
pub use nested::json_to_array;
pub use print::cell_text;
use weir_decode::{Cells, Decoded, Layout, Notation, Quoting, Syntax, Width, scan_json};
pub use write::{TextFormat, TextWriter, row_text};

use crate::Result;

const BOM: &[u8] = b"\xEF\xBB\xBF";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    /// CSV and TSV.
    Quoted,
    /// Hive's text: no quotes, and `\N` for NULL.
    Hive,
    /// Each line is one value.
    Text,
    Json,
    Parquet,
}

/// How the bytes of a table or stream are laid out.
#[derive(Clone, Debug, PartialEq)]
pub struct Format {
    pub kind: Kind,
    pub syntax: Syntax,
    /// Whether each input starts with a header. `None` judges by its first row.
    pub header: Option<bool>,
    pub width: Width,
    pub notation: Notation,
    /// In Hive's text, what separates the items of a collection, and a map's keys from its values.
    pub separators: [u8; 2],
}

/// Turns blocks of one table's bytes into the columns that a job reads.
#[derive(Debug)]
pub struct Decoder {
    format: Format,
    delimited: delimited::Delimited,
    wanted: Fields,
    /// For each wanted column, whether some record has had it.
    seen: Vec<AtomicBool>,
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

/// The type that the kernel decodes a column as. A nested one is text at first.
fn flat(data_type: &DataType) -> DataType {
    if data_type.is_nested() { DataType::Utf8View } else { data_type.clone() }
}

impl Decoder {
    /// A decoder of the `wanted` ones among the `stored` columns. See [`weir_decode::CsvDecoder`] for `live`.
    pub fn new(format: &Format, stored: &Fields, wanted: &[usize], live: bool) -> Self {
        Self {
            format: format.clone(),
            delimited: delimited::Delimited::new(format, stored, wanted, live),
            wanted: wanted.iter().map(|&column| stored[column].clone()).collect(),
            seen: wanted.iter().map(|_| AtomicBool::new(false)).collect(),
        }
    }

    /// Decodes `bytes`, which start at a record; with no `layout`, at the start of the input `name`.
    pub fn decode(&self, bytes: &[u8], layout: Option<&Arc<Layout>>, last: bool, name: &str) -> Result<Block> {
        let mark = if layout.is_none() && bytes.starts_with(BOM) { BOM.len() } else { 0 };
        let mut block = match self.format.kind {
            Kind::Json => self.json(&bytes[mark..])?,
            _ => self.delimited.decode(&bytes[mark..], layout, last, name)?,
        };
        nested::parse_columns(&mut block.decoded, &self.wanted, &self.format)?;
        block.decoded.shift(mark, 0);
        Ok(block)
    }

    fn json(&self, bytes: &[u8]) -> Result<Block> {
        let keys: Vec<String> = self.wanted.iter().map(|field| field.name().clone()).collect();
        let weir_decode::JsonCells { mut decoded, cells, seen } = scan_json(bytes, &keys);
        let quoting = Some(Quoting::json(bytes));
        for (spans, field) in cells.iter().zip(&self.wanted) {
            decoded.push_column(&Cells::new(bytes, spans, quoting), &flat(field.data_type()), &self.format.notation)?;
        }
        decoded.drop_bad_rows()?;
        self.seen.iter().zip(seen).filter(|(_, seen)| *seen).for_each(|(flag, _)| flag.store(true, Relaxed));
        Ok(Block { decoded, layout: Some(self.usual_layout()), notice: None })
    }

    /// The layout of an input with no header.
    pub fn usual_layout(&self) -> Arc<Layout> {
        self.delimited.by_position()
    }

    /// Warns, once, of each wanted column that no record of `table` has had.
    pub fn warn_of_missing_columns(&self, table: &str) {
        for (field, seen) in self.wanted.iter().zip(&self.seen) {
            if matches!(self.format.kind, Kind::Json | Kind::Parquet) && !seen.swap(true, Relaxed) {
                tracing::warn!(
                    "no record of {table} has `{}`, so that column is NULL; check its spelling",
                    field.name()
                );
            }
        }
    }
}
