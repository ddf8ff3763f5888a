//! Timestamps in SQLite, which has no type for them. It compares them as text, so one instant must have one spelling.
//!
//! weir writes them as SQLite's own `datetime()` does: in UTC, as `2025-05-01 08:00:00`. A column whose times have
//! a `T` already, as the first release wrote them, goes on with that, and with `Z` if they have a zone.

use std::collections::HashMap;
use std::sync::LazyLock;

use chrono::{DateTime, FixedOffset, SecondsFormat, Utc};
use parking_lot::Mutex;
use rusqlite::{Connection, OptionalExtension};

/// How a time with a `T` starts, as a pattern for `GLOB`.
const RFC_3339: &str = "????-??-??T*";

/// The offsets in each key column, by its database, table and name. Finding them reads the whole column, and weir adds none.
static OFFSETS: LazyLock<Mutex<HashMap<[String; 3], Vec<FixedOffset>>>> = LazyLock::new(Mutex::default);

#[derive(Clone, Copy, PartialEq)]
pub enum Spelling {
    Sqlite,
    /// With a `T`, and no zone.
    Iso,
    Rfc3339(FixedOffset),
}

impl Spelling {
    fn utc() -> Self {
        Self::Rfc3339(chrono::Offset::fix(&Utc))
    }

    /// The spelling for new values of `column` in `table`. Both names are quoted.
    pub fn of_column(database: &Connection, table: &str, column: &str) -> rusqlite::Result<Self> {
        let find = format!(
            "SELECT {column} GLOB '{RFC_3339}', {column} GLOB '{RFC_3339}[Z+-]*' FROM {table} WHERE {column} IS NOT NULL LIMIT 1"
        );
        let first: Option<(bool, bool)> = database.query_row(&find, [], |row| row.try_into()).optional()?;
        Ok(match first {
            Some((true, true)) => Self::utc(),
            Some((true, false)) => Self::Iso,
            _ => Self::Sqlite,
        })
    }

    /// All spellings by which a key in `column` of `table` is looked for.
    pub fn all_of_key(database: &Connection, table: &str, column: &str) -> rusqlite::Result<Vec<Self>> {
        let cache_key = [database.path().unwrap_or_default(), table, column].map(str::to_owned);
        let known = OFFSETS.lock().get(&cache_key).cloned();
        let offsets = match known {
            Some(offsets) => offsets,
            None => {
                let find = format!(
                    "SELECT DISTINCT substr({column}, -6) FROM {table} WHERE {column} GLOB '{RFC_3339}[+-]??:??'"
                );
                let mut statement = database.prepare(&find)?;
                let texts = statement.query_map([], |row| row.get(0))?.collect::<rusqlite::Result<Vec<String>>>()?;
                let offsets: Vec<FixedOffset> = texts.iter().filter_map(|text| text.parse().ok()).collect();
                OFFSETS.lock().insert(cache_key, offsets.clone());
                offsets
            }
        };
        Ok([Self::Sqlite, Self::Iso, Self::utc()].into_iter().chain(offsets.into_iter().map(Self::Rfc3339)).collect())
    }

    pub fn text(self, micros: i64) -> Option<String> {
        let time = DateTime::from_timestamp_micros(micros)?;
        Some(match self {
            Self::Sqlite => time.naive_utc().to_string(),
            Self::Iso => time.format("%Y-%m-%dT%H:%M:%S%.f").to_string(),
            Self::Rfc3339(offset) => time.with_timezone(&offset).to_rfc3339_opts(SecondsFormat::AutoSi, true),
        })
    }
}
