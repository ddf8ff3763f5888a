//! The prepared statements that insert, update and delete single rows, and Arrow's values as their parameters.

use datafusion::arrow::array::{Array, ArrayRef, AsArray, RecordBatch};
use datafusion::arrow::compute::cast;
use datafusion::arrow::datatypes::{DataType, Float64Type, Int64Type, TimeUnit, TimestampMicrosecondType};
use rusqlite::types::Value;
use rusqlite::{CachedStatement, params_from_iter};

use super::target::{SqliteTarget, parameters, quoted_names};
use super::time::Spelling;
use crate::Result;
use crate::connectors::database::Shape;
use crate::formats::{cell_text, check_times};

/// Columns of values for a statement's parameters.
pub struct Cells(Vec<Vec<Value>>);

impl Cells {
    pub fn row(&self, row: usize) -> impl Iterator<Item = &Value> {
        self.0.iter().map(move |column| &column[row])
    }
}

/// Writes rows that have the given columns of a shape.
pub struct RowWriter<'a> {
    insert: CachedStatement<'a>,
    /// Only for a table with a key.
    update: Option<CachedStatement<'a>>,
    delete: Option<CachedStatement<'a>>,
    /// The condition that a row has the key in [`Self::key_cells`].
    pub has_key: String,
    /// The indices of the key's columns among those given.
    pub key: Vec<usize>,
    /// How each column's times are written.
    spellings: Vec<Spelling>,
    /// For each column of the key, all spellings by which its times are looked for.
    key_spellings: Vec<Vec<Spelling>>,
}

impl<'a> RowWriter<'a> {
    pub fn new(target: &'a SqliteTarget, shape: &Shape) -> rusqlite::Result<Self> {
        let SqliteTarget { database, name, .. } = target;
        let given = shape.given();
        let columns = quoted_names(shape, &given);
        let key = shape.key_among_given();
        let is_time = |column: usize| shape.type_name(given[column]) == "TIMESTAMP";
        let mut spellings = vec![Spelling::Sqlite; columns.len()];
        for column in (0..columns.len()).filter(|&column| is_time(column)) {
            spellings[column] = Spelling::of_column(database, name, &columns[column])?;
        }
        let mut key_spellings = Vec::new();
        let mut conditions = Vec::new();
        for &column in &key {
            let mut all = vec![Spelling::Sqlite];
            if is_time(column) {
                all = Spelling::all_of_key(database, name, &columns[column])?;
            }
            conditions.push(format!("{} IN ({})", columns[column], parameters(all.len())));
            key_spellings.push(all);
        }
        let has_key = conditions.join(" AND ");
        let others = (0..columns.len()).filter(|column| !key.contains(column));
        let mut updates: Vec<_> = others.map(|column| format!("{} = ?", columns[column])).collect();
        if updates.is_empty() {
            updates.push(format!("{0} = {0}", columns[0]));
        }
        let if_keyed = |sql: String| (!key.is_empty()).then(|| database.prepare_cached(&sql)).transpose();
        let update = if_keyed(format!("UPDATE {name} SET {} WHERE {has_key}", updates.join(", ")))?;
        let key_list = quoted_names(shape, &shape.key).join(", ");
        let delete = if_keyed(format!("DELETE FROM {name} WHERE {has_key} RETURNING {key_list}"))?;
        let insert = format!("INSERT INTO {name} ({}) VALUES ({})", columns.join(", "), parameters(columns.len()));
        Ok(Self { insert: database.prepare_cached(&insert)?, update, delete, has_key, key, spellings, key_spellings })
    }

    pub fn cells(&self, rows: &RecordBatch) -> Result<Cells> {
        let columns = rows.columns().iter().zip(&self.spellings).map(|(column, &spelling)| values(column, spelling));
        columns.collect::<Result<_>>().map(Cells)
    }

    /// The parameters that find each of these `keys`.
    pub fn key_cells(&self, keys: &RecordBatch) -> Result<Cells> {
        let mut columns = Vec::new();
        for (column, spellings) in keys.columns().iter().zip(&self.key_spellings) {
            for &spelling in spellings {
                columns.push(values(column, spelling)?);
            }
        }
        Ok(Cells(columns))
    }

    /// Updates the row with the same key, or else inserts one. Returns whether it was added.
    pub fn upsert(&mut self, cells: &Cells, keys: &Cells, row: usize) -> rusqlite::Result<bool> {
        if let Some(update) = &mut self.update {
            let others = cells.row(row).enumerate().filter(|(column, _)| !self.key.contains(column));
            if update.execute(params_from_iter(others.map(|(_, value)| value).chain(keys.row(row))))? > 0 {
                return Ok(false);
            }
        }
        Ok(self.insert.execute(params_from_iter(cells.row(row)))? > 0)
    }

    /// Returns the key of each row that it has deleted, as the table held it.
    pub fn delete(&mut self, keys: &Cells, row: usize) -> rusqlite::Result<Vec<Vec<Value>>> {
        let Some(delete) = &mut self.delete else { return Ok(Vec::new()) };
        let width = self.key.len();
        let key = |deleted: &rusqlite::Row| {
            (0..width).map(|column| deleted.get::<_, Value>(column)).collect::<rusqlite::Result<Vec<_>>>()
        };
        delete.query_map(params_from_iter(keys.row(row)), key)?.collect()
    }
}

fn values(column: &ArrayRef, spelling: Spelling) -> Result<Vec<Value>> {
    Ok(match column.data_type() {
        DataType::Binary => column.as_binary::<i32>().iter().map(|value| value.map(<[u8]>::to_vec).into()).collect(),
        // SQLite would store NaN as NULL.
        float if float.is_floating() => {
            let number = |value: Option<f64>| {
                if value.is_some_and(f64::is_nan) { Value::Text("NaN".into()) } else { value.into() }
            };
            cast(column, &DataType::Float64)?.as_primitive::<Float64Type>().iter().map(number).collect()
        }
        whole if whole.is_integer() || *whole == DataType::Boolean => {
            cast(column, &DataType::Int64)?.as_primitive::<Int64Type>().iter().map(Value::from).collect()
        }
        DataType::Timestamp(TimeUnit::Microsecond, _) => {
            check_times(column)?;
            let times = column.as_primitive::<TimestampMicrosecondType>();
            times.iter().map(|micros| micros.and_then(|micros| spelling.text(micros)).into()).collect()
        }
        _ => cell_text(column)?.into_iter().map(Value::from).collect(),
    })
}
