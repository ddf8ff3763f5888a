//! JSON Lines: an object to a line, whose keys are the columns. A file may also be one array of objects.

mod decode;
mod infer;
mod reframe;

use std::io::{self, Read};
use std::sync::Arc;

use weir_decode::{Dialect, Layout};

use super::lines::blocks::after_skipped_lines;
use super::lines::inference::Sampler;
use super::lines::{LineCodec, LineFormat, Nesting, ValueVisitor, file_writer};
use super::{Block, Decoder, Family, FileWriter, Format, FormatOptions, Part, TextFormat, WriteSpec};
use crate::Result;
use crate::disk::BackgroundSyncFile;

pub struct Json;

static LINES: LineFormat = LineFormat {
    codec: &Json,
    reframer: Some(&reframe::JsonReframer),
    only_column: None,
    writes_header: false,
    null: "null",
    nesting: Nesting::Json,
    // All engines agree on JSON.
    hive_dialect: Dialect::Hive,
    spark_dialect: Dialect::Hive,
    engines_use_base64: true,
    hive_timestamp: None,
};

impl Format for Json {
    fn name(&self) -> &'static str {
        "json"
    }

    fn extensions(&self) -> &'static [&'static str] {
        &["jsonl", "json", "ndjson"]
    }

    fn recognises(&self, start: &[u8]) -> bool {
        let text = &start[after_skipped_lines(start, 0).unwrap_or(0)..];
        let mut marks = text.iter().filter(|byte| !byte.is_ascii_whitespace());
        matches!((marks.next(), marks.next()), (Some(b'{'), Some(b'"')) | (Some(b'['), Some(b'{')))
    }

    fn options(&self) -> &'static [&'static str] {
        &["skip"]
    }

    fn names_columns(&self) -> bool {
        true
    }

    fn family(&self) -> Family {
        Family::Lines(&LINES)
    }

    fn writer(&self, file: BackgroundSyncFile, spec: &WriteSpec) -> io::Result<Box<dyn FileWriter>> {
        file_writer::open(file, spec)
    }
}

impl LineCodec for Json {
    fn decode(&self, decoder: &Decoder, bytes: &[u8], layout: Option<&Arc<Layout>>, part: Part) -> Result<Block> {
        decoder.decode_json(bytes, layout, part)
    }

    fn sampler(&self, options: FormatOptions) -> Box<dyn Sampler> {
        Box::new(infer::JsonSampler::new(options))
    }

    fn detects_locale(&self, _: Dialect) -> bool {
        true
    }

    fn visit_values(&self, decoder: &Decoder, text: Box<dyn Read>, columns: &[usize], visit: &mut ValueVisitor) {
        decoder.visit_json_values(text, columns, visit);
    }

    fn written_as(&self, _: &FormatOptions) -> TextFormat {
        TextFormat::JsonLines
    }
}
