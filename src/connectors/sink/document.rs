//! Files for people, which are written whole.

use std::fs::File;
use std::io::{self, Write};
use std::path::Path;

use datafusion::arrow::array::RecordBatch;
use datafusion::arrow::datatypes::Schema;

use super::workbook::WorkbookWriter;
use crate::catalog::Document;
use crate::connectors::Location;
use crate::page::{self, Sheet};
use crate::{Error, Result, ResultKind};

/// A browser is slow to open a table that is longer.
const PAGE_ROWS: usize = 20_000;

pub enum DocumentWriter {
    Workbook(Box<WorkbookWriter>),
    Page { file: File, title: String, sheet: Box<Sheet> },
}

impl DocumentWriter {
    pub fn new(document: Document, file: File, location: &Location, schema: &Schema) -> Result<Self> {
        let names: Vec<_> = schema.fields().iter().map(|field| field.name().clone()).collect();
        Ok(match document {
            Document::Workbook => Self::Workbook(WorkbookWriter::new(file, schema)?.into()),
            Document::Page => {
                let title = Path::new(&location.to_string()).file_stem().unwrap_or_default().display().to_string();
                Self::Page { file, title, sheet: Sheet::new(schema, &names, ResultKind::Bounded).into() }
            }
        })
    }

    pub fn write(&mut self, batch: &RecordBatch) -> Result<()> {
        let rows = match self {
            Self::Workbook(writer) => return writer.write(batch),
            Self::Page { sheet, .. } => &mut sheet.rows,
        };
        rows.push(batch.clone());
        match rows.iter().map(RecordBatch::num_rows).sum::<usize>() {
            ..=PAGE_ROWS => Ok(()),
            _ => Err(Error::new(format!("a page holds {PAGE_ROWS} rows, and the result has more"))
                .with_help("filter or sum up the rows, or write .xlsx or CSV")),
        }
    }

    pub fn finish(self) -> io::Result<File> {
        match self {
            Self::Workbook(writer) => writer.finish(),
            Self::Page { mut file, title, sheet } => {
                file.write_all(page::standalone(&title, &sheet).map_err(io::Error::other)?.as_bytes()).map(|()| file)
            }
        }
    }
}
