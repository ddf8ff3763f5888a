//! Rows as the text that PostgreSQL reads.

use std::sync::Arc;

use bytes::Bytes;
use datafusion::arrow::array::{ArrayRef, AsArray, RecordBatch, StringArray};

use crate::Result;
use crate::formats::{TextWriter, cell_text};

/// A column with its bytes spelled as PostgreSQL reads them.
fn with_hex(values: &ArrayRef) -> ArrayRef {
    let hex = |bytes: &[u8]| bytes.iter().fold("\\x".to_owned(), |text, byte| text + &format!("{byte:02x}"));
    match values.as_binary_opt::<i32>() {
        Some(values) => Arc::new(values.iter().map(|it| it.map(hex)).collect::<StringArray>()),
        None => values.clone(),
    }
}

/// The rows of `batch` for `COPY`.
pub fn csv(batch: &RecordBatch) -> Result<Bytes> {
    let columns = batch.columns().iter().enumerate().map(|(index, values)| (index.to_string(), with_hex(values)));
    let batch = RecordBatch::try_from_iter(columns)?;
    let mut text = Vec::new();
    TextWriter::with_marked_nulls(batch.schema()).rows(&batch, &mut text)?;
    Ok(text.into())
}

/// The text of each cell, row after row.
pub fn cells(batch: &RecordBatch) -> Result<Vec<Option<String>>> {
    let texts = |values: &ArrayRef| cell_text(&with_hex(values));
    let mut columns = batch.columns().iter().map(texts).collect::<Result<Vec<_>>>()?;
    let mut cells = Vec::new();
    for row in 0..batch.num_rows() {
        cells.extend(columns.iter_mut().map(|column| column[row].take()));
    }
    Ok(cells)
}
