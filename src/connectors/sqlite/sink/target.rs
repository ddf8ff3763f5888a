//! A connection to a SQLite database, and the statements about the one table that it writes.

use std::time::Duration;

use rusqlite::Connection;

use crate::connectors::database::{Shape, lacks_column, lacks_key};
use crate::connectors::sqlite::source::sqlite_name;
use crate::disk::{make_directory, parent};
use crate::{Error, Result};

/// SQLite keeps the text of a `CREATE TABLE`, so this marks the tables that weir made.
const OWN_MARK: &str = "/* made by weir */";

/// How long to wait for another writer.
const BUSY_TIMEOUT: Duration = Duration::from_secs(30);

/// Dropping it rolls back whatever has not been committed.
pub struct SqliteTarget {
    pub database: Connection,
    /// As `PATH:TABLE`, for messages.
    pub label: String,
    pub table: String,
    /// The table's name in quotes.
    pub name: String,
}

impl SqliteTarget {
    /// Opens the database at `path`, which is created if need be, to write `table`.
    pub fn open(path: &str, table: &str) -> Result<Self> {
        let label = format!("{path}:{table}");
        make_directory(parent(path.as_ref())).map_err(|error| Error::io(format_args!("write {label}"), error))?;
        let database = Connection::open(path).map_err(|error| Error::io(format_args!("write {label}"), error))?;
        let target = Self { database, label, table: table.to_owned(), name: sqlite_name(table) };
        target.database.busy_timeout(BUSY_TIMEOUT).map_err(target.failed())?;
        // The query may be reading this database, which a spill to the file would have to wait for.
        let settings = "PRAGMA cache_spill = off; PRAGMA synchronous = extra";
        target.database.execute_batch(settings).map_err(target.failed())?;
        Ok(target)
    }

    /// Begins a transaction, once other writers have ended theirs.
    pub fn begin(&self) -> Result<()> {
        self.database.execute_batch("BEGIN IMMEDIATE").map_err(self.failed())
    }

    pub fn is_in_transaction(&self) -> bool {
        !self.database.is_autocommit()
    }

    pub fn failed(&self) -> impl Fn(rusqlite::Error) -> Error {
        move |error| Error::io(format_args!("write {}", self.label), error)
    }

    /// Runs a statement, and returns how many rows it has changed.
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

    /// The names of the columns of `table`. There are none if there is no such table.
    pub fn columns_of(&self, table: &str) -> Result<Vec<String>> {
        self.texts("SELECT name FROM pragma_table_xinfo(?1)", table)
    }

    /// Whether weir made the table.
    pub fn is_own(&self) -> Result<bool> {
        let definitions = self.texts("SELECT sql FROM sqlite_schema WHERE name = ?1 COLLATE NOCASE", &self.table)?;
        Ok(definitions.iter().any(|sql| sql.contains(OWN_MARK)))
    }

    pub fn create_if_absent(&self, shape: &Shape) -> Result<()> {
        let all: Vec<_> = (0..shape.columns.len()).collect();
        self.run(&format!("CREATE TABLE IF NOT EXISTS {} ({OWN_MARK} {})", self.name, table_elements(shape, &all)))?;
        Ok(())
    }

    /// Gives a table that weir made the columns that have been added to its declaration.
    pub fn add_missing_columns(&self, shape: &Shape) -> Result<()> {
        let actual = self.columns_of(&self.table)?;
        for column in shape.given() {
            let name = shape.name(column);
            if actual.iter().any(|own| own.eq_ignore_ascii_case(name)) {
                continue;
            }
            if !self.is_own()? {
                return Err(lacks_column(&self.label, name));
            }
            self.run(&format!(
                "ALTER TABLE {} ADD COLUMN {} {}",
                self.name,
                sqlite_name(name),
                shape.type_name(column)
            ))?;
        }
        Ok(())
    }

    /// Fails if the key could match several rows.
    pub fn check_key(&self, shape: &Shape) -> Result<()> {
        if shape.key.is_empty() {
            return Ok(());
        }
        let key = quoted_names(shape, &shape.key).join(", ");
        let values = parameters(shape.key.len());
        let upsert = format!("INSERT INTO {} ({key}) VALUES ({values}) ON CONFLICT ({key}) DO NOTHING", self.name);
        match self.database.prepare(&upsert) {
            Err(error) if error.to_string().contains("ON CONFLICT clause") => Err(lacks_key(&self.label)),
            prepared => prepared.map(drop).map_err(self.failed()),
        }
    }
}

pub fn quoted_names(shape: &Shape, columns: &[usize]) -> Vec<String> {
    columns.iter().map(|&column| sqlite_name(shape.name(column))).collect()
}

pub fn parameters(count: usize) -> String {
    vec!["?"; count].join(", ")
}

/// What goes between the brackets of a `CREATE TABLE` with these `columns` of `shape`.
pub fn table_elements(shape: &Shape, columns: &[usize]) -> String {
    let definition = |&column: &usize| format!("{} {}", sqlite_name(shape.name(column)), shape.type_name(column));
    let mut elements: Vec<_> = columns.iter().map(definition).collect();
    if !shape.key.is_empty() {
        elements.push(format!("PRIMARY KEY ({})", quoted_names(shape, &shape.key).join(", ")));
    }
    elements.join(", ")
}
