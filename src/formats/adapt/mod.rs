//! Schema adaptation: rows that come with types of their own, as from Parquet or SQLite, to a table's columns.

mod nested;

use std::collections::BTreeSet;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use chrono::DateTime;
use datafusion::arrow::array::timezone::Tz;
use datafusion::arrow::array::{Array, ArrayRef, AsArray, RecordBatch, new_null_array};
use datafusion::arrow::compute::{cast, kernels::cmp::distinct};
use datafusion::arrow::datatypes::{
    DataType, Float32Type, Float64Type, TimeUnit, TimestampMicrosecondType, TimestampNanosecondType,
};
pub use nested::field_for;
use parking_lot::Mutex;
use weir_decode::{BadRecord, Cells, Decoded, Fault, Notation, Quoting, Span, convert_json, local_to_utc};

use super::decoder::flat_type;
use super::{Decoder, cell_text};
use crate::types::{UTC, sql_name};
use crate::{Error, Result};

/// The columns that the user has been told have fractions of a microsecond, so that no file or query repeats it.
static WARNED_OF_NANOSECONDS: Mutex<BTreeSet<String>> = Mutex::new(BTreeSet::new());

/// Values in their new type, and the rows whose value does not fit it.
type Converted = (ArrayRef, Vec<usize>);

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
        if let Some(text) = text {
            block.push(b'"');
            block.extend_from_slice(text.as_bytes());
            block.push(b'"');
        }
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
        let stored = batch.schema_ref().fields();
        for (column, field) in self.wanted.iter().enumerate() {
            let Some(index) = nested::only_match(field.name(), stored, 0..stored.len())? else {
                decoded.columns.push(new_null_array(field.data_type(), rows));
                continue;
            };
            self.seen[column].store(true, Relaxed);
            let values = batch.column(index);
            let conversion = Conversion { column: field.name(), notation: &self.format.notation };
            let (array, misfits) = conversion.convert(values, field.data_type())?;
            for row in misfits {
                let value = cell_text(&values.slice(row, 1))?.remove(0).unwrap_or_default().into();
                decoded.bad.push(BadRecord { span: decoded.rows[row], fault: Fault::Misfit { column, value } });
            }
            decoded.columns.push(array);
        }
        decoded.drop_bad_rows()?;
        Ok(decoded)
    }
}

/// The conversion of one column, at any depth of it.
struct Conversion<'a> {
    column: &'a str,
    notation: &'a Notation,
}

impl Conversion<'_> {
    fn convert(&self, values: &ArrayRef, to: &DataType) -> Result<Converted> {
        use DataType::*;
        let from = values.data_type();
        let is_number_for_time = (from.is_numeric() && to.is_temporal()) || (from.is_temporal() && to.is_numeric());
        if is_number_for_time || (from.is_nested() && !to.is_nested() && !to.is_string()) {
            let message = format!("its column `{}` is {}, and not {}", self.column, sql_name(from), sql_name(to));
            return Err(Error::in_data(message));
        }
        let converted = match (from, to) {
            _ if from == to => return Ok((values.clone(), Vec::new())),
            (Struct(_), Struct(fields)) => return self.structs(values.as_struct(), fields),
            (List(_), List(item)) => return self.lists(values.as_list(), item),
            (Map(..), Map(entry, _)) if let Struct(pair) = entry.data_type() => {
                return self.maps(values.as_map(), entry, pair);
            }
            _ if (from.is_string() || *from == Binary) && !to.is_string() && !to.is_binary() => {
                return self.parse(values, to);
            }
            (Timestamp(TimeUnit::Nanosecond, zone), Timestamp(..)) => {
                return self.convert(&self.in_microseconds(values, zone.clone()), to);
            }
            (Timestamp(_, None) | Date32, Timestamp(_, Some(zone))) => local_to_instants(values, zone)?,
            _ => cast(values, to)?,
        };
        let misfits = changed_rows(values, &converted)?;
        Ok((converted, misfits))
    }

    /// Converts text, or bytes that hold text, as if it were read from a cell.
    fn parse(&self, values: &ArrayRef, to: &DataType) -> Result<Converted> {
        let texts = cast(&cast(values, &DataType::Utf8)?, &DataType::Utf8View)?;
        if flat_type(to) == *to {
            let (array, misfits) = from_text(texts.as_string_view().iter(), to, self.notation)?;
            return Ok((array, [misfits, lost_rows(values, &texts)].concat()));
        }
        let nested = convert_json(texts.as_string_view().iter(), to)?;
        Ok((nested.array, nested.misfits))
    }

    /// Rounds down, as when a time is read from text, and says so if that loses anything.
    fn in_microseconds(&self, times: &ArrayRef, zone: Option<Arc<str>>) -> ArrayRef {
        let nanos = times.as_primitive::<TimestampNanosecondType>();
        let has_fractions = nanos.iter().flatten().any(|time| time % 1000 != 0);
        if has_fractions && WARNED_OF_NANOSECONDS.lock().insert(self.column.to_owned()) {
            tracing::warn!(
                "`{}` has fractions of a microsecond, which a timestamp drops; declare it as STRING to keep them",
                self.column
            );
        }
        Arc::new(nanos.unary::<_, TimestampMicrosecondType>(|time| time.div_euclid(1000)).with_timezone_opt(zone))
    }
}

/// Dates, or times with no zone, as the instants at which the clocks of `zone` showed them.
fn local_to_instants(values: &ArrayRef, zone: &Arc<str>) -> Result<ArrayRef> {
    let local = cast(values, &DataType::Timestamp(TimeUnit::Microsecond, None))?;
    let local = local.as_primitive::<TimestampMicrosecondType>();
    if **zone == *UTC {
        return Ok(Arc::new(local.clone().with_timezone(zone.clone())));
    }
    // Arrow's own cast has no answer for a time that the clocks skipped or showed twice.
    let parsed_zone: Tz = zone.parse()?;
    let instant = |micros| Some(local_to_utc(DateTime::from_timestamp_micros(micros)?.naive_utc(), &parsed_zone));
    Ok(Arc::new(local.unary_opt::<_, TimestampMicrosecondType>(instant).with_timezone(zone.clone())))
}

/// The rows that have a value `before` a conversion, and none `after`.
fn lost_rows(before: &ArrayRef, after: &ArrayRef) -> Vec<usize> {
    if after.logical_null_count() == before.logical_null_count() {
        return Vec::new();
    }
    (0..before.len()).filter(|&row| after.is_null(row) && before.is_valid(row)).collect()
}

/// The rows whose value a conversion has lost or cut.
fn changed_rows(before: &ArrayRef, after: &ArrayRef) -> Result<Vec<usize>> {
    use DataType::*;
    Ok(match (before.data_type(), after.data_type()) {
        (Float64, Float32) => {
            let wide = before.as_primitive::<Float64Type>();
            let narrow = after.as_primitive::<Float32Type>();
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
        _ => lost_rows(before, after),
    })
}
