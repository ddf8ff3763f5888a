//! Plain text, in which each line is one value.

use std::io;

use weir_decode::Dialect;

use super::csv::Delimited;
use super::lines::{LineFormat, Nesting, file_writer};
use super::{Family, FileWriter, Format, WriteSpec};
use crate::disk::BackgroundSyncFile;

pub struct Text;

/// Lines are read as delimited text whose delimiter is the line end.
pub static LINES: LineFormat = LineFormat {
    codec: &Delimited,
    reframer: None,
    only_column: Some("value"),
    writes_header: false,
    null: "\\N",
    nesting: Nesting::Json,
    hive_dialect: Dialect::SparkText,
    spark_dialect: Dialect::SparkText,
    engines_use_base64: false,
    hive_timestamp: None,
};

impl Format for Text {
    fn name(&self) -> &'static str {
        "text"
    }

    fn extensions(&self) -> &'static [&'static str] {
        &[]
    }

    fn options(&self) -> &'static [&'static str] {
        &["comment", "record_delimiter", "skip"]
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
