//! Excel workbooks, which are written only.

mod writer;

use std::io;

use super::{Family, FileWriter, Format, WriteSpec, csv};
use crate::disk::BackgroundSyncFile;

pub struct Xlsx;

impl Format for Xlsx {
    fn name(&self) -> &'static str {
        "xlsx"
    }

    fn extensions(&self) -> &'static [&'static str] {
        &["xlsx"]
    }

    /// A statement that writes CSV stays valid when only the extension of its file is changed.
    fn options(&self) -> &'static [&'static str] {
        csv::OPTIONS
    }

    fn names_columns(&self) -> bool {
        true
    }

    fn family(&self) -> Family {
        Family::Document { read_help: "save the sheet as CSV" }
    }

    fn writer(&self, file: BackgroundSyncFile, spec: &WriteSpec) -> io::Result<Box<dyn FileWriter>> {
        let writer = writer::WorkbookWriter::new(file.finish()?, spec.schema).map_err(io::Error::other)?;
        Ok(Box::new(writer))
    }
}
