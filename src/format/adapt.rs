//! Rows that come with types of their own, as from Parquet or SQLite, to a table's columns.

use std::sync::atomic::Ordering::Relaxed;

use datafusion::arrow::array::{Array, ArrayRef, AsArray, RecordBatch, new_null_array};
use datafusion::arrow::compute::{cast, kernels::cmp::distinct};
use datafusion::arrow::datatypes::{DataType, TimeUnit};
use weir_decode::{BadRecord, Cells, Decoded, Fault, Notation, Quoting, Span, convert_json};

use super::{Decoder, cell_text, flat};
use crate::Result;

/// Reads `texts` as cells of `data_type`, and gives the rows that do not fit.
pub fn from_text<'a>(
    texts: impl Iterator<Item = Option<&'a str>>,
    data_type: &DataType,
    notation: &Notation,
) -> Result<(ArrayRef, Vec<usize>)> {
    let mut block = Vec::new();
    // Quoted, so that empty text stays text.
    let span = |text: Option<&str>| {
        let start = block.len();
        text.into_iter().flat_map(|text| ["\"", text, "\""]).for_each(|part| block.extend_from_slice(part.as_bytes()));
        Span::new(start, block.len())
    };
    let spans: Vec<Span> = texts.map(span).collect();
    Ok(Cells::new(&block, &spans, Some(Quoting::doubled(false))).convert(data_type, notation)?)
}

impl Decoder {
    /// The wanted columns of `batch`, by name. Each row's span is its number.
    pub fn adapt(&self, batch: &RecordBatch) -> Result<Decoded> {
        let rows = batch.num_rows();
        let mut decoded = Decoded { consumed: rows, lines: rows, ..Decoded::default() };
        decoded.rows = (0..rows).map(|row| Span::new(row, row + 1)).collect();
        for (column, field) in self.wanted.iter().enumerate() {
            let place = batch.schema_ref().fields().iter().position(|own| own.name().to_lowercase() == *field.name());
            let Some(values) = place.map(|place| batch.column(place)) else {
                decoded.columns.push(new_null_array(field.data_type(), rows));
                continue;
            };
            self.seen[column].store(true, Relaxed);
            let (array, misfits) = self.convert(values, field.data_type())?;
            for row in misfits {
                let value = cell_text(&values.slice(row, 1))?.remove(0).unwrap_or_default().into();
                decoded.bad.push(BadRecord { span: decoded.rows[row], fault: Fault::Misfit { column, value } });
            }
            decoded.columns.push(array);
        }
        decoded.drop_bad_rows()?;
        Ok(decoded)
    }

    fn convert(&self, values: &ArrayRef, to: &DataType) -> Result<(ArrayRef, Vec<usize>)> {
        let from = values.data_type();
        if from == to {
            return Ok((values.clone(), Vec::new()));
        }
        if from.is_string() && !to.is_string() && !to.is_binary() {
            let texts = cast(values, &DataType::Utf8View)?;
            if flat(to) == *to {
                return from_text(texts.as_string_view().iter(), to, &self.format.notation);
            }
            return Ok(convert_json(texts.as_string_view().iter(), to).map(|it| (it.array, it.misfits))?);
        }
        let converted = match (from, to) {
            // A stored time with no zone is an instant, as Spark and Hive write it.
            (DataType::Timestamp(_, None), DataType::Timestamp(..)) => {
                cast(&cast(values, &DataType::Timestamp(TimeUnit::Microsecond, Some(crate::types::UTC.into())))?, to)?
            }
            _ => cast(values, to)?,
        };
        let misfits = match to {
            _ if from.is_numeric() && to.is_numeric() && !to.is_floating() => {
                distinct(&cast(&converted, from)?, values)?.values().set_indices().collect()
            }
            _ if converted.logical_null_count() == values.logical_null_count() => Vec::new(),
            _ => (0..values.len()).filter(|&row| converted.is_null(row) && values.is_valid(row)).collect(),
        };
        Ok((converted, misfits))
    }
}
