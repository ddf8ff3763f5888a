//! The statements that change a table of a SQLite database, in one transaction.

use std::time::Duration;

use datafusion::arrow::array::{Array, ArrayRef, AsArray, RecordBatch};
use datafusion::arrow::compute::cast;
use datafusion::arrow::datatypes::{DataType, Float64Type, Int64Type, TimeUnit, TimestampMicrosecondType};
use rusqlite::types::Value;
use rusqlite::{CachedStatement, Connection, params_from_iter};

use super::time::Spelling;
use crate::connectors::sink::shape::{Shape, lacks_column, lacks_key};
use crate::connectors::source::sqlite_name;
use crate::disk::{make_directory, parent};
use crate::formats::{cell_text, check_times};
use crate::{Error, Result};

/// SQLite keeps the text of a `CREATE TABLE`, so this marks the tables that weir made.
const OWN_MARK: &str = "/* made by weir */";

/// How long to wait for another writer.
const BUSY_TIMEOUT: Duration = Duration::from_secs(30);

/// Dropping it rolls back whatever has not been committed.
pub struct Target {
    pub database: Connection,
    /// As `PATH:TABLE`, for messages.
    pub place: String,
    pub table: String,
    /// The table's name in quotes.
    pub name: String,
}

impl Target {
    /// Opens the database at `path`, made if need be, and begins a transaction that is to write `table`.
    pub fn begin(path: &str, table: &str) -> Result<Self> {
        let place = format!("{path}:{table}");
        make_directory(parent(path.as_ref())).map_err(|error| Error::io(format_args!("write {place}"), error))?;
        let open = || {
            let database = Connection::open(path)?;
            database.busy_timeout(BUSY_TIMEOUT)?;
            // The query may be reading this database, which a spill to the file would have to wait for.
            database
                .execute_batch("PRAGMA cache_spill = off; PRAGMA synchronous = extra; BEGIN IMMEDIATE")
                .map(|()| database)
        };
        let database = open().map_err(|error| Error::io(format_args!("write {place}"), error))?;
        Ok(Self { database, place, table: table.to_owned(), name: sqlite_name(table) })
    }

    pub fn failed(&self) -> impl Fn(rusqlite::Error) -> Error {
        move |error| Error::io(format_args!("write {}", self.place), error)
    }

    pub fn run(&self, sql: &str) -> Result<i64> {
        Ok(self.database.execute(sql, []).map_err(self.failed())? as i64)
    }

    pub fn number(&self, sql: &str) -> Result<i64> {
        self.database.query_row(sql, [], |row| row.get(0)).map_err(self.failed())
    }

    /// The first column of a query about the table `?1`.
    pub fn texts(&self, sql: &str, table: &str) -> Result<Vec<String>> {
        let mut statement = self.database.prepare(sql).map_err(self.failed())?;
        let texts = statement.query_map([table], |row| row.get(0)).map_err(self.failed())?;
        texts.collect::<rusqlite::Result<_>>().map_err(self.failed())
    }

    /// There are none if there is no such table.
    pub fn columns_of(&self, table: &str) -> Result<Vec<String>> {
        self.texts("SELECT name FROM pragma_table_xinfo(?1)", table)
    }

    pub fn is_own(&self) -> Result<bool> {
        let definitions = self.texts("SELECT sql FROM sqlite_schema WHERE name = ?1 COLLATE NOCASE", &self.table)?;
        Ok(definitions.iter().any(|sql| sql.contains(OWN_MARK)))
    }

    pub fn create_if_absent(&self, shape: &Shape) -> Result<()> {
        let all: Vec<_> = (0..shape.columns.len()).collect();
        self.run(&format!("CREATE TABLE IF NOT EXISTS {} ({OWN_MARK} {})", self.name, elements(shape, &all))).map(drop)
    }

    /// Gives a table that weir made the columns that have been added to its declaration.
    pub fn add_missing_columns(&self, shape: &Shape) -> Result<()> {
        let actual = self.columns_of(&self.table)?;
        for place in shape.given_places() {
            let (name, kind) = &shape.columns[place];
            if actual.iter().any(|own| own.eq_ignore_ascii_case(name)) {
                continue;
            }
            if !self.is_own()? {
                return Err(lacks_column(&self.place, name));
            }
            self.run(&format!("ALTER TABLE {} ADD COLUMN {} {kind}", self.name, sqlite_name(name)))?;
        }
        Ok(())
    }

    /// Fails if the key could match several rows.
    pub fn check_key(&self, shape: &Shape) -> Result<()> {
        if shape.key.is_empty() {
            return Ok(());
        }
        let key = names(shape, &shape.key).join(", ");
        let values = parameters(shape.key.len());
        let upsert = format!("INSERT INTO {} ({key}) VALUES ({values}) ON CONFLICT ({key}) DO NOTHING", self.name);
        match self.database.prepare(&upsert) {
            Err(error) if error.to_string().contains("ON CONFLICT clause") => Err(lacks_key(&self.place)),
            prepared => prepared.map(drop).map_err(self.failed()),
        }
    }
}

pub fn names(shape: &Shape, places: &[usize]) -> Vec<String> {
    places.iter().map(|&place| sqlite_name(&shape.columns[place].0)).collect()
}

pub fn parameters(count: usize) -> String {
    vec!["?"; count].join(", ")
}

/// What goes between the brackets of a `CREATE TABLE` with the columns at these `places`.
pub fn elements(shape: &Shape, places: &[usize]) -> String {
    let typed = |(name, &place): (String, &usize)| format!("{name} {}", shape.columns[place].1);
    let mut elements: Vec<_> = names(shape, places).into_iter().zip(places).map(typed).collect();
    if !shape.key.is_empty() {
        elements.push(format!("PRIMARY KEY ({})", names(shape, &shape.key).join(", ")));
    }
    elements.join(", ")
}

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
    /// The places of the key's columns among those given.
    pub key: Vec<usize>,
    /// How each column's times are written, and how those of each column of the key are looked for.
    spellings: Vec<Spelling>,
    key_spellings: Vec<Vec<Spelling>>,
}

impl<'a> RowWriter<'a> {
    pub fn new(target: &'a Target, shape: &Shape) -> rusqlite::Result<Self> {
        let Target { database, name, .. } = target;
        let given = shape.given_places();
        let columns = names(shape, &given);
        let key = shape.key_among_given();
        let is_time = |column: usize| shape.columns[given[column]].1 == "TIMESTAMP";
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
        let key_list = names(shape, &shape.key).join(", ");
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

    /// Puts a row in the place of the one with its key, or else adds it. Says whether it was added.
    pub fn upsert(&mut self, cells: &Cells, keys: &Cells, row: usize) -> rusqlite::Result<bool> {
        if let Some(update) = &mut self.update {
            let others = cells.row(row).enumerate().filter(|(column, _)| !self.key.contains(column));
            if update.execute(params_from_iter(others.map(|(_, value)| value).chain(keys.row(row))))? > 0 {
                return Ok(false);
            }
        }
        Ok(self.insert.execute(params_from_iter(cells.row(row)))? > 0)
    }

    /// Gives the key of each row that it has deleted, as the table held it.
    pub fn delete(&mut self, keys: &Cells, row: usize) -> rusqlite::Result<Vec<Vec<Value>>> {
        let Some(delete) = &mut self.delete else { return Ok(Vec::new()) };
        let width = self.key.len();
        let key = |deleted: &rusqlite::Row| {
            (0..width).map(|place| deleted.get::<_, Value>(place)).collect::<rusqlite::Result<Vec<_>>>()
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
