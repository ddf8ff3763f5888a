//! A result as a web page with a table and charts, which is written only. The dashboard shows results with the same parts.

mod assets;
mod chart;
mod sheet;
mod writer;

use std::io;

pub use assets::{CHART_SCRIPT, RESULT_SCRIPT, STYLE};
pub use sheet::Sheet;

use super::{Family, FileWriter, Format, WriteSpec, csv};
use crate::disk::BackgroundSyncFile;

pub struct Html;

impl Format for Html {
    fn name(&self) -> &'static str {
        "html"
    }

    fn extensions(&self) -> &'static [&'static str] {
        &["html"]
    }

    /// A statement that writes CSV stays valid when only the extension of its file is changed.
    fn options(&self) -> &'static [&'static str] {
        csv::OPTIONS
    }

    fn names_columns(&self) -> bool {
        true
    }

    fn family(&self) -> Family {
        Family::Document { read_help: "to read its lines, declare a table WITH (format = 'text')" }
    }

    fn writer(&self, file: BackgroundSyncFile, spec: &WriteSpec) -> io::Result<Box<dyn FileWriter>> {
        Ok(Box::new(writer::PageWriter::new(file.finish()?, spec)))
    }
}
