//! What the formats with a record to a line share: CSV, Hive's text, JSON Lines and plain text.
//!
//! A connector cuts such input into chunks at likely line ends, and any core decodes a chunk as a *block*.

pub mod blocks;
pub mod cell_kinds;
pub mod coding;
pub mod column_stats;
pub mod dialect;
pub mod file_writer;
pub mod inference;
pub mod locale;
pub mod nested;
pub mod quoting;
pub mod signatures;
pub mod writer;

use std::io::Read;
use std::sync::Arc;

use coding::Reframer;
use inference::Sampler;
use weir_decode::{Dialect, Layout};

use super::{Block, Decoder, FormatOptions, Part, TextFormat};
use crate::Result;

/// What sets one format of lines apart from the others.
pub struct LineFormat {
    pub codec: &'static dyn LineCodec,
    /// For a format whose records may be spread over several lines.
    pub reframer: Option<&'static dyn Reframer>,
    /// The name of the column, if a line is one value.
    pub only_column: Option<&'static str>,
    /// Whether files are written with a header, where no option says.
    pub writes_header: bool,
    /// How NULL is written, where no option says.
    pub null: &'static str,
    pub nesting: Nesting,
    /// The rules by which Hive reads its cells.
    pub hive_dialect: Dialect,
    /// The rules by which Spark reads its cells.
    pub spark_dialect: Dialect,
    /// Whether those engines spell BINARY as base64.
    pub engines_use_base64: bool,
    /// The `strftime` pattern that timestamps must have for Hive to read them, if it cannot read ISO 8601.
    pub hive_timestamp: Option<&'static str>,
}

/// How arrays, maps and structs are spelled inside a cell.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Nesting {
    Json,
    /// With a separator byte for each level, as in Hive.
    Separators,
}

/// Is handed a stored column's index and the text of some of its values, and says whether to go on.
pub type ValueVisitor<'a> = dyn FnMut(usize, &mut dyn Iterator<Item = Vec<u8>>) -> bool + 'a;

/// Turns lines into columns, and says how columns are turned into lines.
pub trait LineCodec: Sync {
    /// Decodes the whole records of `bytes`, which start at a record; with no `layout`, at the start of the input.
    ///
    /// The rows must not depend on where the input was cut into blocks. Blocks are decoded on many cores at once, and
    /// one may be decoded again, so what is learnt of an input goes into the block's layout. The bytes of an unfinished
    /// record are left unconsumed, and come again; nothing may be left of the last block.
    fn decode(&self, decoder: &Decoder, bytes: &[u8], layout: Option<&Arc<Layout>>, part: Part) -> Result<Block>;

    /// Starts to infer the columns of a table with these `options`.
    fn sampler(&self, options: FormatOptions) -> Box<dyn Sampler>;

    /// Whether, in this `dialect`, the values may show that they have decimal commas or the day before the month.
    fn detects_locale(&self, dialect: Dialect) -> bool;

    /// Shows `visit` the values of some stored `columns` in the `text` of a whole input, to find their locale.
    fn visit_values(&self, decoder: &Decoder, text: Box<dyn Read>, columns: &[usize], visit: &mut ValueVisitor);

    /// How the rows of a table with these `options` are written.
    fn written_as(&self, options: &FormatOptions) -> TextFormat;
}
