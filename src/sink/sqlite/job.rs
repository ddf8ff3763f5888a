//! A streaming job's writes to a SQLite table. Each is one transaction, which also moves the table's mark on.

use datafusion::arrow::array::RecordBatch;
use rusqlite::types::Value;
use rusqlite::{Connection, OptionalExtension, params_from_iter};

use super::{begin, for_each_row};
use crate::operator::{Changes, Saved};
use crate::sink::shape::Shape;
use crate::sink::streamed::Mark;
use crate::source::sqlite_name;
use crate::{Error, Result};

/// For each table: its mark, how many rows its job has added, and whether it had others before.
const JOBS: &str = "CREATE TABLE IF NOT EXISTS _weir_jobs
    (target TEXT PRIMARY KEY COLLATE NOCASE, mark TEXT, own_rows INTEGER, had_rows INTEGER)";

struct Target<'a> {
    database: Connection,
    path: &'a str,
    table: &'a str,
    name: String,
    /// Holds, while there are open rows, what is needed to take them back.
    undo: String,
}

impl<'a> Target<'a> {
    fn open(path: &'a str, table: &'a str) -> Result<Self> {
        let (name, undo) = (sqlite_name(table), sqlite_name(&format!("_weir_open_{table}")));
        Ok(Self { database: begin(path, table)?, path, table, name, undo })
    }

    fn failed(&self) -> impl Fn(rusqlite::Error) -> Error {
        move |error| Error::io(format_args!("write {}:{}", self.path, self.table), error)
    }

    fn run(&self, sql: &str) -> Result<usize> {
        self.database.execute(sql, []).map_err(self.failed())
    }

    fn run_with<'v>(&self, sql: &str, values: impl IntoIterator<Item = &'v Value>) -> Result<usize> {
        self.database.prepare_cached(sql).and_then(|mut it| it.execute(params_from_iter(values))).map_err(self.failed())
    }

    fn number(&self, sql: &str) -> Result<i64> {
        self.database.query_row(sql, [], |row| row.get(0)).map_err(self.failed())
    }

    fn has_table(&self, table: &str) -> Result<bool> {
        let find = "SELECT EXISTS (SELECT 1 FROM sqlite_schema WHERE name = ? COLLATE NOCASE)";
        self.database.query_row(find, [table], |row| row.get(0)).map_err(self.failed())
    }

    fn has_rows(&self) -> Result<bool> {
        Ok(self.number(&format!("SELECT EXISTS (SELECT 1 FROM {})", self.name))? > 0)
    }

    /// The table's row of `_weir_jobs`. A table that was dropped has none.
    fn job(&self) -> Result<Option<(String, i64, bool)>> {
        if !self.has_table(self.table)? || !self.has_table("_weir_jobs")? {
            return Ok(None);
        }
        let find = "SELECT mark, own_rows, had_rows FROM _weir_jobs WHERE target = ?";
        self.database.query_row(find, [self.table], |row| row.try_into()).optional().map_err(self.failed())
    }

    /// Applies `changes`, and gives how many rows that adds.
    fn change(&self, shape: &Shape, changes: &Changes) -> Result<i64> {
        let (add, upsert) = (shape.insert(&self.name, "VALUES", "NOTHING"), shape.upsert(&self.name, "VALUES"));
        let (delete, mut added) = (format!("DELETE FROM {} WHERE {}", self.name, shape.has_key()), 0);
        // A row that is replaced keeps its other columns, so only keys that go for good are deleted.
        let mut going = std::collections::BTreeMap::new();
        let key_of = |row: &[&Value]| shape.key.iter().map(|&column| row[column].clone()).collect::<Vec<_>>();
        each(&changes.deleted, |row| {
            going.insert(format!("{:?}", key_of(row)), key_of(row));
            Ok(())
        })?;
        each(&changes.inserted, |row| {
            let is_replaced = !going.is_empty() && going.remove(&format!("{:?}", key_of(row))).is_some();
            match is_replaced || self.run_with(&add, row.iter().copied())? == 0 {
                true => drop(self.run_with(&upsert, row.iter().copied())?),
                false => added += 1,
            }
            Ok(())
        })?;
        going.values().try_fold(added, |added, key| Ok(added - self.run_with(&delete, key)? as i64))
    }

    /// Notes how the rows that `open` is about to touch stand.
    fn note_undo(&self, shape: &Shape, open: &Changes) -> Result<()> {
        let (undo, names) = (&self.undo, shape.names().join(", "));
        self.run(&format!("CREATE TABLE {undo} (_weir_stood INTEGER, {})", shape.elements()))?;
        let stood =
            format!("INSERT OR IGNORE INTO {undo} SELECT 1, {names} FROM {} WHERE {}", self.name, shape.has_key());
        let came = format!("INSERT OR IGNORE INTO {undo} VALUES (0{})", ", ?".repeat(shape.columns.len()));
        each(open.batches(), |row| {
            if !shape.key.is_empty() {
                self.run_with(&stood, shape.key.iter().map(|&column| row[column]))?;
            }
            self.run_with(&came, row.iter().copied()).map(drop)
        })
    }

    /// Takes the open rows of the last write back, and gives how many rows that adds.
    fn undo(&self, shape: &Shape) -> Result<i64> {
        let (name, undo, names) = (&self.name, &self.undo, shape.names());
        let (stood, key) =
            (format!("SELECT {} FROM {undo} WHERE _weir_stood", names.join(", ")), shape.key_names().join(", "));
        let mut added = 0;
        if shape.key.is_empty() {
            let same: Vec<_> = names.iter().map(|column| format!("own.{column} IS came.{column}")).collect();
            let newest = format!(
                "DELETE FROM {name} WHERE rowid = (SELECT own.rowid FROM {undo} came, {name} own WHERE came.rowid = ? AND {} ORDER BY 1 DESC LIMIT 1)",
                same.join(" AND ")
            );
            for row in 1..=self.number(&format!("SELECT count(*) FROM {undo}"))? {
                added -= self.run_with(&newest, [&row.into()])? as i64;
            }
        } else {
            added -= self
                .run(&format!("DELETE FROM {name} WHERE ({key}) IN (SELECT {key} FROM {undo} WHERE NOT _weir_stood)"))?
                as i64;
            added += self.run(&shape.insert(name, &stood, "NOTHING"))? as i64;
            self.run(&shape.upsert(name, &stood))?;
        }
        self.run(&format!("DROP TABLE {undo}")).map(|_| added)
    }
}

fn each<'b>(
    batches: impl IntoIterator<Item = &'b RecordBatch>,
    mut visit: impl FnMut(&[&Value]) -> Result<()>,
) -> Result<()> {
    batches.into_iter().try_for_each(|batch| for_each_row(batch, &mut visit))
}

pub fn mark(path: &str, table: &str) -> Result<Option<Mark>> {
    let job = std::path::Path::new(path).exists().then(|| Target::open(path, table)?.job()).transpose()?.flatten();
    let mark = job.map(|(mark, ..)| serde_json::from_str(&mark)).transpose();
    mark.map_err(|error| Error::io(format_args!("read _weir_jobs in {path}"), error))
}

pub fn is_intact(path: &str, table: &str) -> Result<bool> {
    let target = Target::open(path, table)?;
    Ok(target.job()?.is_some_and(|(_, own_rows, _)| own_rows <= 0) || target.has_rows()?)
}

pub fn apply(path: &str, table: &str, shape: &Shape, rows: &[u8], mark: &Mark) -> Result<()> {
    let (target, mut rows) = (Target::open(path, table)?, Saved::new(rows)?);
    let (job, changes, open) = (target.job()?, rows.changes()?, rows.changes()?);
    target.run(JOBS)?;
    target.run(&shape.create(&target.name))?;
    let (mut own_rows, had_rows) = match job {
        Some((_, own_rows, had_rows)) => (own_rows, had_rows),
        None => {
            target.run(&format!("DROP TABLE IF EXISTS {}", target.undo)).and_then(|_| Ok((0, target.has_rows()?)))?
        }
    };
    if target.has_table(&format!("_weir_open_{table}"))? {
        own_rows += target.undo(shape)?;
    }
    own_rows += target.change(shape, &changes)?;
    if !open.is_empty() {
        target.note_undo(shape, &open)?;
        own_rows += target.change(shape, &open)?;
    }
    let mark = serde_json::to_string(mark).map_err(|error| Error::io("mark the table", error))?;
    let row = [table.to_owned().into(), mark.into(), own_rows.into(), had_rows.into()];
    target.run_with("INSERT OR REPLACE INTO _weir_jobs VALUES (?, ?, ?, ?)", &row)?;
    target.run("COMMIT").map(drop)
}

pub fn take_back(path: &str, table: &str) -> Result<()> {
    let target = Target::open(path, table)?;
    let Some((_, own_rows, had_rows)) = target.job()? else { return Ok(()) };
    let rows = target.number(&format!("SELECT count(*) FROM {}", target.name))?;
    if rows > 0 && (had_rows || rows > own_rows) {
        return Err(crate::sink::has_others_rows(format_args!("{path}:{table}")));
    }
    target.run(&format!("DELETE FROM {}", target.name))?;
    target.run(&format!("DROP TABLE IF EXISTS {}", target.undo))?;
    target.run_with("DELETE FROM _weir_jobs WHERE target = ?", [&table.to_owned().into()])?;
    target.run("COMMIT").map(drop)
}
