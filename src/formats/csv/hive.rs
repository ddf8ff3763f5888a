//! Hive's text format, as its `LazySimpleSerDe` has it: no quotes, `\N` for NULL, and control bytes as separators.

use std::io;

use weir_decode::{Dialect, Syntax};

use super::Delimited;
use crate::disk::BackgroundSyncFile;
use crate::formats::lines::{LineFormat, Nesting, file_writer};
use crate::formats::{Family, FileWriter, Format, WriteSpec};

pub struct HiveText;

static LINES: LineFormat = LineFormat {
    codec: &Delimited,
    reframer: None,
    only_column: None,
    writes_header: false,
    null: "\\N",
    nesting: Nesting::Separators,
    hive_dialect: Dialect::Hive,
    spark_dialect: Dialect::Hive,
    engines_use_base64: true,
    hive_timestamp: Some("%Y-%m-%d %H:%M:%S%.f"),
};

impl Format for HiveText {
    fn name(&self) -> &'static str {
        "hive"
    }

    fn extensions(&self) -> &'static [&'static str] {
        &[]
    }

    fn options(&self) -> &'static [&'static str] {
        &[
            "delimiter",
            "header",
            "decimal",
            "ragged",
            "optional_columns",
            "totals",
            "comment",
            "record_delimiter",
            "skip",
        ]
    }

    fn default_syntax(&self) -> Syntax {
        Syntax { delimiter: b'\x01', ..Syntax::LINES }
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
