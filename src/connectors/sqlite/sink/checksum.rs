//! The checksum of a job's rows in a SQLite table: the sum of a hash of each cell.

use rusqlite::types::{Value, ValueRef};

use super::target::{SqliteTarget, quoted_names};
use crate::Result;
use crate::connectors::database::Shape;

/// A number has the same hash as its text, since a column's affinity may store either.
fn cell_hash(value: ValueRef) -> i64 {
    // Adding zero turns -0.0 into 0.0.
    let number = |value: f64| crc32fast::hash(&(value + 0.0).to_le_bytes());
    i64::from(match value {
        ValueRef::Null => 0,
        ValueRef::Integer(value) => number(value as f64),
        ValueRef::Real(value) => number(value),
        ValueRef::Text(bytes) | ValueRef::Blob(bytes) => {
            let parsed = str::from_utf8(bytes).ok().and_then(|text| text.trim().parse().ok());
            parsed.map_or_else(|| crc32fast::hash(bytes), number)
        }
    })
}

pub fn of_cells<'a>(cells: impl Iterator<Item = &'a Value>) -> i64 {
    cells.map(|value| cell_hash(value.into())).sum()
}

/// The columns that the checksum is over: those that weir never changes in a row.
pub fn summed_columns(shape: &Shape) -> Vec<String> {
    let columns = if shape.key.is_empty() { shape.given() } else { shape.key.clone() };
    quoted_names(shape, &columns).iter().map(|name| name.to_lowercase()).collect()
}

/// The checksum of the table as it is, unless it has lost some of the `columns`.
pub fn of_table(target: &SqliteTarget, columns: &[String]) -> Result<Option<i64>> {
    let select = format!("SELECT {} FROM {}", columns.join(", "), target.name);
    let Ok(mut statement) = target.database.prepare(&select) else { return Ok(None) };
    let mut rows = statement.query([]).map_err(target.failed())?;
    let mut sum = 0_i64;
    while let Some(row) = rows.next().map_err(target.failed())? {
        for column in 0..columns.len() {
            sum = sum.wrapping_add(cell_hash(row.get_ref(column).map_err(target.failed())?));
        }
    }
    Ok(Some(sum))
}
