//! Rows that come with types of their own, as from Parquet or SQLite, to a table's columns.

use std::sync::atomic::Ordering::Relaxed;

use datafusion::arrow::array::{Array, ArrayRef, AsArray, RecordBatch, new_null_array};
use datafusion::arrow::compute::{cast, kernels::cmp::distinct};
use datafusion::arrow::datatypes::{DataType, Float32Type, Float64Type, TimeUnit};
use weir_decode::{BadRecord, Cells, Decoded, Fault, Notation, Quoting, Span, convert_json};

use super::{Decoder, cell_text, flat};
use crate::types::sql_name;
use crate::{Error, Result};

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
            let (from, to) = (values.data_type(), field.data_type());
            if (from.is_numeric() && to.is_temporal())
                || (from.is_temporal() && to.is_numeric())
                || (from.is_nested() && !to.is_nested() && !to.is_string())
            {
                return Err(Error::in_data(format!(
                    "its column `{}` is {}, and not {}",
                    field.name(),
                    sql_name(from),
                    sql_name(to)
                )));
            }
            let (array, misfits) = self.convert(values, to)?;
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
        if (from.is_string() || *from == DataType::Binary) && !to.is_string() && !to.is_binary() {
            let texts = cast(&cast(values, &DataType::Utf8)?, &DataType::Utf8View)?;
            if flat(to) == *to {
                let (array, misfits) = from_text(texts.as_string_view().iter(), to, &self.format.notation)?;
                return Ok((array, [misfits, lost(values, &texts)].concat()));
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
        let misfits = changed(values, &converted)?;
        Ok((converted, misfits))
    }
}

/// The rows that have a value `before` a conversion, and none `after`.
fn lost(before: &ArrayRef, after: &ArrayRef) -> Vec<usize> {
    let rows = if after.logical_null_count() == before.logical_null_count() { 0 } else { before.len() };
    (0..rows).filter(|&row| after.is_null(row) && before.is_valid(row)).collect()
}

/// The rows whose value a conversion has lost or cut.
fn changed(before: &ArrayRef, after: &ArrayRef) -> Result<Vec<usize>> {
    use DataType::*;
    Ok(match (before.data_type(), after.data_type()) {
        (Float64, Float32) => {
            let (wide, narrow) = (before.as_primitive::<Float64Type>(), after.as_primitive::<Float32Type>());
            (0..wide.len())
                .filter(|&row| wide.is_valid(row) && narrow.value(row).is_infinite() && wide.value(row).is_finite())
                .collect()
        }
        (from, to)
            if (from.is_numeric() && (to.is_integer() || to.is_decimal() || *to == Boolean))
                || matches!((from, to), (Timestamp(..), Date32)) =>
        {
            distinct(&cast(after, from)?, before)?.values().set_indices().collect()
        }
        (List(_), List(_))
            if let (old, new) = (before.as_list::<i32>(), after.as_list::<i32>())
                && old.values().len() == new.values().len() =>
        {
            let owner = |item: usize| old.offsets().partition_point(|&start| start as usize <= item).wrapping_sub(1);
            changed(old.values(), new.values())?.into_iter().map(owner).filter(|&row| row < old.len()).collect()
        }
        _ => lost(before, after),
    })
}
