//! Delimited text: CSV, TSV and Hive's text.
//!
//! CSV is often saved by people, so much here is guessing: the delimiter, titles above the header, a row of units,
//! totals at the end. A guess never changes how a well-formed file is read, and what it leaves out is reported.

mod decode;
mod header;
mod hive;
mod infer;
mod record;
mod sniff;
mod totals;
mod unused_rows;

use std::io::{self, Read};
use std::sync::Arc;

pub use hive::HiveText;
pub use sniff::first_row_shape;
pub use totals::OrdinaryLabels;
pub use unused_rows::UnusedRowVerdicts;
use weir_decode::{Dialect, Layout, Syntax};

use super::lines::inference::Sampler;
use super::lines::{LineCodec, LineFormat, Nesting, ValueVisitor, file_writer};
use super::{Block, Decoder, Family, FileWriter, Format, FormatOptions, Part, TextFormat, WriteSpec};
use crate::Result;
use crate::disk::BackgroundSyncFile;

pub const OPTIONS: &[&str] = &[
    "delimiter",
    "header",
    "decimal",
    "ragged",
    "optional_columns",
    "totals",
    "quote",
    "escape",
    "comment",
    "record_delimiter",
    "skip",
];

/// Delimited text whose cells may be quoted.
pub struct Csv {
    name: &'static str,
    extensions: &'static [&'static str],
    delimiter: u8,
}

impl Csv {
    pub const COMMAS: Self = Self { name: "csv", extensions: &["csv"], delimiter: b',' };
    pub const TABS: Self = Self { name: "tsv", extensions: &["tsv", "tab"], delimiter: b'\t' };
}

static LINES: LineFormat = LineFormat {
    codec: &Delimited,
    reframer: None,
    only_column: None,
    writes_header: true,
    null: "",
    nesting: Nesting::Json,
    hive_dialect: Dialect::OpenCsv,
    spark_dialect: Dialect::Spark,
    engines_use_base64: false,
    hive_timestamp: None,
};

impl Format for Csv {
    fn name(&self) -> &'static str {
        self.name
    }

    fn canonical_name(&self) -> &'static str {
        Self::COMMAS.name
    }

    fn extensions(&self) -> &'static [&'static str] {
        self.extensions
    }

    fn written_extension(&self, options: &FormatOptions) -> &'static str {
        if options.syntax.delimiter == b'\t' { "tsv" } else { "csv" }
    }

    fn options(&self) -> &'static [&'static str] {
        OPTIONS
    }

    fn default_syntax(&self) -> Syntax {
        Syntax { delimiter: self.delimiter, ..Syntax::CSV }
    }

    fn names_columns(&self) -> bool {
        false
    }

    fn family(&self) -> Family {
        Family::Lines(&LINES)
    }

    fn writer(&self, file: BackgroundSyncFile, spec: &WriteSpec) -> io::Result<Box<dyn FileWriter>> {
        file_writer::open(file, spec)
    }
}

/// The codec of all delimited text, with quotes or without.
pub struct Delimited;

impl LineCodec for Delimited {
    fn decode(&self, decoder: &Decoder, bytes: &[u8], layout: Option<&Arc<Layout>>, part: Part) -> Result<Block> {
        if decoder.turns_out_to_be_json(bytes, layout) {
            decoder.decode_json(bytes, layout, part)
        } else {
            decoder.decode_delimited(bytes, layout, part)
        }
    }

    fn sampler(&self, options: FormatOptions) -> Box<dyn Sampler> {
        Box::new(infer::DelimitedSampler::new(options))
    }

    fn detects_locale(&self, dialect: Dialect) -> bool {
        dialect == Dialect::Weir
    }

    fn visit_values(&self, decoder: &Decoder, text: Box<dyn Read>, columns: &[usize], visit: &mut ValueVisitor) {
        decoder.scan_as_text(text, |preamble, _, cells, _| {
            columns.iter().all(|&column| {
                let values = preamble.cell_of(column).and_then(|cell| cells.get(cell));
                visit(column, &mut values.into_iter().flatten().flatten().map(Vec::from))
            })
        });
    }

    fn written_as(&self, options: &FormatOptions) -> TextFormat {
        TextFormat::Delimited(options.syntax.delimiter)
    }
}
