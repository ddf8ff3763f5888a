//! Rows to a page that holds all of them, and needs no other file.

use std::fs::File;
use std::io::{self, Write};
use std::path::Path;

use datafusion::arrow::array::RecordBatch;
use weir_core::ResultKind;

use super::{CHART_SCRIPT, RESULT_SCRIPT, STYLE, Sheet};
use crate::Error;
use crate::formats::{FileWriter, WriteSpec};

/// A browser is slow to open a table that is longer.
const MAX_PAGE_ROWS: usize = 20_000;

pub struct PageWriter {
    file: File,
    title: String,
    sheet: Sheet,
}

impl PageWriter {
    pub fn new(file: File, spec: &WriteSpec) -> Self {
        let names: Vec<_> = spec.schema.fields().iter().map(|field| field.name().clone()).collect();
        let title = Path::new(spec.location).file_stem().unwrap_or_default().display().to_string();
        Self { file, title, sheet: Sheet::new(spec.schema, &names, ResultKind::Bounded) }
    }
}

impl FileWriter for PageWriter {
    fn write(&mut self, batch: &RecordBatch) -> io::Result<()> {
        self.sheet.rows.push(batch.clone());
        let rows: usize = self.sheet.rows.iter().map(RecordBatch::num_rows).sum();
        if rows > MAX_PAGE_ROWS {
            let error = Error::new(format!("a page holds {MAX_PAGE_ROWS} rows, and the result has more"))
                .with_help("filter or sum up the rows, or write .xlsx or CSV");
            return Err(io::Error::other(error));
        }
        Ok(())
    }

    fn finish(mut self: Box<Self>) -> io::Result<File> {
        let view = self.sheet.view("", usize::MAX).map_err(io::Error::other)?;
        let data = serde_json::json!({ "title": self.title, "view": view });
        // With no `<` in it, nothing in the data can end its element.
        let data = data.to_string().replace('<', "\\u003c");
        let page = format!(
            include_str!("standalone.html"),
            style = STYLE,
            charts = *CHART_SCRIPT,
            script = RESULT_SCRIPT,
            data = data
        );
        self.file.write_all(page.as_bytes())?;
        Ok(self.file)
    }
}
