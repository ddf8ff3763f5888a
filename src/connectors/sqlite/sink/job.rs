//! A streaming job's writes to a SQLite table. Each is one transaction, which also moves the table's mark on.

use std::path::Path;

use rusqlite::types::{Value, ValueRef};
use rusqlite::{ErrorCode, OptionalExtension, params, params_from_iter};

use super::foreign_keys;
use super::target::{RowWriter, Target, elements, names, parameters};
use crate::connectors::sink::shape::Shape;
use crate::connectors::sink::streamed::CommitMarker;
use crate::connectors::sink::streamed::pending::{NumberedRows, Operation, PendingWrite, Refusals};
use crate::connectors::sink::streamed::progress::{JobRecord, Progress, Tally, lost_mark, lost_rows};
use crate::connectors::source::sqlite_name;
use crate::{Error, Result};

/// For each table: its mark, how many rows its job has added, and whether it had others before.
const JOBS: &str = "CREATE TABLE IF NOT EXISTS _weir_jobs
    (target TEXT PRIMARY KEY COLLATE NOCASE, mark TEXT, own_rows INTEGER, had_rows INTEGER)";

/// Whether a statement that was prepared has failed for the values that it was given.
fn is_of_a_row(error: &rusqlite::Error) -> bool {
    // `Unknown` is SQLITE_ERROR, as from a function in a trigger or a generated column.
    use ErrorCode::{ConstraintViolation, TooBig, TypeMismatch, Unknown};
    matches!(error.sqlite_error_code(), Some(ConstraintViolation | TooBig | TypeMismatch | Unknown))
}

/// What a cell adds to the checksum. A number adds the same as its text, since a column's affinity may store either.
fn cell_hash(value: ValueRef) -> i64 {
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

fn sum_of<'a>(cells: impl Iterator<Item = &'a Value>) -> i64 {
    cells.map(|value| cell_hash(value.into())).sum()
}

/// The columns that the checksum is over: those that weir never changes in a row.
fn summed_columns(shape: &Shape) -> Vec<String> {
    let places = if shape.key.is_empty() { shape.given_places() } else { shape.key.clone() };
    names(shape, &places).iter().map(|name| name.to_lowercase()).collect()
}

/// One try at a write. If it finds rows that are refused, it is rolled back, and another is made without them.
struct Attempt<'a> {
    target: &'a Target,
    shape: &'a Shape,
    writer: RowWriter<'a>,
    refusals: Refusals,
}

impl<'a> Attempt<'a> {
    fn new(target: &'a Target, shape: &'a Shape) -> Result<Self> {
        target.create_if_absent(shape)?;
        target.add_missing_columns(shape)?;
        let writer = RowWriter::new(target, shape).map_err(target.failed())?;
        Ok(Self { target, shape, writer, refusals: Refusals::new() })
    }

    /// Whether a constraint or a trigger has ended the whole transaction, as `ROLLBACK` in them does.
    fn is_over(&self) -> bool {
        self.target.database.is_autocommit()
    }

    /// Gives what the closed rows add, and what the open ones do.
    fn write(&mut self, write: &PendingWrite) -> Result<(Tally, Tally)> {
        let closed = self.change(&write.closed)?;
        if write.open.is_empty() || self.is_over() {
            return Ok((closed, Tally::default()));
        }
        self.note_undo(&write.open)?;
        Ok((closed, self.change(&write.open)?))
    }

    fn change(&mut self, part: &[NumberedRows]) -> Result<Tally> {
        let mut tally = Tally::default();
        for rows in part {
            if self.is_over() {
                break;
            }
            tally += match rows.operation {
                Operation::Delete => self.delete(rows)?,
                Operation::Insert => self.upsert(rows)?,
            };
        }
        Ok(tally)
    }

    /// Notes the refusal of a row, and fails on any other error.
    fn refuse(&mut self, rows: &NumberedRows, row: usize, error: rusqlite::Error) -> Result<()> {
        if !is_of_a_row(&error) {
            return Err(self.target.failed()(error));
        }
        self.refusals.extend([rows.refusal(row, &error.to_string())]);
        Ok(())
    }

    /// Refuses those of `rows` that have no text, which `error` says there are, and gives the others.
    fn refuse_unencodable(&mut self, rows: &NumberedRows, error: Error) -> Result<NumberedRows> {
        let unencodable = rows.unencodable(|row| self.writer.cells(row));
        if unencodable.is_empty() {
            return Err(error);
        }
        let rest = rows.without(&unencodable);
        self.refusals.extend(unencodable);
        rest
    }

    fn upsert(&mut self, rows: &NumberedRows) -> Result<Tally> {
        let mut tally = Tally::default();
        let cells = match self.writer.cells(&rows.batch) {
            Ok(cells) => cells,
            Err(error) => return self.refuse_unencodable(rows, error).and_then(|rest| self.upsert(&rest)),
        };
        let key = self.writer.key.clone();
        let keys = self.writer.key_cells(&rows.batch.project(&key)?)?;
        for row in 0..rows.numbers.len() {
            match self.writer.upsert(&cells, &keys, row) {
                Ok(true) => {
                    let summed =
                        cells.row(row).enumerate().filter(|(column, _)| key.is_empty() || key.contains(column));
                    tally += Tally { rows: 1, sum: sum_of(summed.map(|(_, value)| value)) };
                }
                Ok(false) => {}
                Err(error) => self.refuse(rows, row, error)?,
            }
            if self.is_over() {
                break;
            }
        }
        Ok(tally)
    }

    fn delete(&mut self, rows: &NumberedRows) -> Result<Tally> {
        let mut tally = Tally::default();
        let keys = match self.writer.key_cells(&rows.batch) {
            Ok(keys) => keys,
            Err(error) => return self.refuse_unencodable(rows, error).and_then(|rest| self.delete(&rest)),
        };
        for row in 0..rows.numbers.len() {
            match self.writer.delete(&keys, row) {
                Ok(deleted) => {
                    for key in deleted {
                        tally += Tally { rows: 1, sum: sum_of(key.iter()) }.negated();
                    }
                }
                Err(error) => self.refuse(rows, row, error)?,
            }
            if self.is_over() {
                break;
            }
        }
        Ok(tally)
    }

    /// Notes how the rows that `open` is about to touch stand.
    fn note_undo(&self, open: &[NumberedRows]) -> Result<()> {
        let Self { target, shape, writer, .. } = self;
        let undo = sqlite_name(&undo_table(target));
        let given = shape.given_places();
        target.run(&format!("CREATE TABLE {undo} (_weir_stood INTEGER, {})", elements(shape, &given)))?;
        let columns = names(shape, &given).join(", ");
        let stood =
            format!("INSERT OR IGNORE INTO {undo} SELECT 1, {columns} FROM {} WHERE {}", target.name, writer.has_key);
        let came = format!("INSERT OR IGNORE INTO {undo} VALUES (0, {})", parameters(given.len()));
        for rows in open {
            let mut notes = Vec::new();
            match rows.operation {
                Operation::Delete => notes.push((&stood, writer.key_cells(&rows.batch))),
                Operation::Insert if shape.key.is_empty() => notes.push((&came, writer.cells(&rows.batch))),
                Operation::Insert => {
                    notes.push((&stood, writer.key_cells(&rows.batch.project(&writer.key)?)));
                    notes.push((&came, writer.cells(&rows.batch)));
                }
            }
            for (sql, cells) in notes {
                // Rows that have no text are refused next, and then this attempt does not count.
                let Ok(cells) = cells else { continue };
                let mut statement = target.database.prepare(sql).map_err(target.failed())?;
                for row in 0..rows.numbers.len() {
                    statement.execute(params_from_iter(cells.row(row))).map_err(target.failed())?;
                }
            }
        }
        Ok(())
    }
}

/// Holds, while there are open rows, what is needed to take them back.
fn undo_table(target: &Target) -> String {
    format!("_weir_open_{}", target.table)
}

/// Takes back the open rows of the last write, if it had any, and gives how many rows that adds.
fn undo(target: &Target) -> Result<i64> {
    // The job may have had other columns then.
    let names_where = |condition: &str| {
        let found =
            target.texts(&format!("SELECT name FROM pragma_table_info(?1) WHERE {condition}"), &undo_table(target));
        found.map(|names| names.iter().map(|name| sqlite_name(name)).collect::<Vec<_>>())
    };
    let columns = names_where("cid > 0")?;
    let key = names_where("pk > 0")?;
    if columns.is_empty() {
        return Ok(0);
    }
    let name = &target.name;
    let undo = sqlite_name(&undo_table(target));
    let same = |columns: &[String]| {
        columns.iter().map(|column| format!("own.{column} IS noted.{column}")).collect::<Vec<_>>().join(" AND ")
    };
    let mut added = 0;
    if key.is_empty() {
        let newest = format!(
            "DELETE FROM {name} WHERE rowid =
             (SELECT own.rowid FROM {undo} noted, {name} own WHERE noted.rowid = ? AND {} ORDER BY 1 DESC LIMIT 1)",
            same(&columns)
        );
        let mut delete = target.database.prepare(&newest).map_err(target.failed())?;
        for row in 1..=target.number(&format!("SELECT count(*) FROM {undo}"))? {
            added -= delete.execute([row]).map_err(target.failed())? as i64;
        }
    } else {
        let key_list = key.join(", ");
        let list = columns.join(", ");
        let same_key = same(&key);
        let updates = columns.iter().map(|column| format!("{column} = noted.{column}")).collect::<Vec<_>>().join(", ");
        added -= target.run(&format!(
            "DELETE FROM {name} WHERE ({key_list}) IN (SELECT {key_list} FROM {undo} WHERE NOT _weir_stood)"
        ))?;
        target
            .run(&format!("UPDATE {name} AS own SET {updates} FROM {undo} noted WHERE _weir_stood AND {same_key}"))?;
        added += target.run(&format!(
            "INSERT INTO {name} ({list}) SELECT {list} FROM {undo} noted
             WHERE _weir_stood AND NOT EXISTS (SELECT 1 FROM {name} own WHERE {same_key})"
        ))?;
    }
    target.run(&format!("DROP TABLE {undo}"))?;
    Ok(added)
}

fn has_rows(target: &Target) -> Result<bool> {
    Ok(target.number(&format!("SELECT EXISTS (SELECT 1 FROM {})", target.name))? > 0)
}

/// The table's row of `_weir_jobs`. A table that was dropped has none.
fn job(target: &Target) -> Result<Option<JobRecord>> {
    if target.columns_of(&target.table)?.is_empty() || target.columns_of("_weir_jobs")?.is_empty() {
        return Ok(None);
    }
    let find = "SELECT mark, own_rows, had_rows FROM _weir_jobs WHERE target = ?";
    let row: Option<(String, i64, bool)> =
        target.database.query_row(find, [&target.table], |row| row.try_into()).optional().map_err(target.failed())?;
    let Some((progress, own_rows, had_rows)) = row else { return Ok(None) };
    Ok(Some(JobRecord { progress: Progress::parse(progress.as_bytes(), &target.place)?, own_rows, had_rows }))
}

fn check_not_emptied(target: &Target, job: &JobRecord) -> Result<()> {
    if job.own_rows > 0 && !has_rows(target)? { Err(lost_rows(&target.place)) } else { Ok(()) }
}

pub fn mark(path: &str, table: &str) -> Result<Option<CommitMarker>> {
    if !Path::new(path).exists() {
        return Ok(None);
    }
    Ok(job(&Target::begin(path, table)?)?.map(|job| job.progress.mark))
}

pub fn is_intact(path: &str, table: &str) -> Result<bool> {
    let target = Target::begin(path, table)?;
    let Some(job) = job(&target)? else { return Ok(false) };
    check_not_emptied(&target, &job).map(|()| true)
}

/// Fails if the table cannot take rows of this `shape`, and gives some of the `rows` that it would refuse, if any.
pub fn rehearse(path: &str, table: &str, shape: &Shape, rows: &[u8]) -> Result<Refusals> {
    if !Path::new(path).exists() {
        return Ok(Refusals::new());
    }
    let target = Target::begin(path, table)?;
    let mut attempt = Attempt::new(&target, shape)?;
    target.check_key(shape)?;
    if !rows.is_empty() {
        undo(&target)?;
        attempt.write(&PendingWrite::read(rows)?.for_table(shape, &Refusals::new())?)?;
    }
    Ok(std::mem::take(&mut attempt.refusals))
}

/// Writes the `rows` that the table takes, unless it has them already, and gives the others.
pub fn apply(path: &str, table: &str, shape: &Shape, rows: &[u8], mark: &CommitMarker) -> Result<Refusals> {
    if mark.writes > 1 && !Path::new(path).exists() {
        return Err(lost_mark(format_args!("{path}:{table}")));
    }
    let whole = PendingWrite::read(rows)?;
    let mut refusals = Refusals::new();
    let mut checks_foreign_keys = false;
    loop {
        let target = Target::begin(path, table)?;
        let previous = match job(&target)? {
            Some(job) if job.progress.is_at(mark) => return Ok(job.progress.refusals),
            Some(job) if job.progress.is_just_before(mark) => check_not_emptied(&target, &job).map(|()| Some(job))?,
            None if mark.writes == 1 => None,
            _ => return Err(lost_mark(&target.place)),
        };
        let mut attempt = Attempt::new(&target, shape)?;
        let mut job = match previous {
            Some(job) => job,
            None => {
                target.run(JOBS)?;
                target.run(&format!("DROP TABLE IF EXISTS {}", sqlite_name(&undo_table(&target))))?;
                JobRecord::first(mark, summed_columns(shape), has_rows(&target)?)
            }
        };
        let undone = undo(&target)?;
        if checks_foreign_keys {
            foreign_keys::check_at_once(&target.database, table).map_err(target.failed())?;
        }
        let (closed, open) = attempt.write(&whole.for_table(shape, &refusals)?)?;
        if !attempt.refusals.is_empty() {
            refusals.append(&mut attempt.refusals);
            continue;
        }
        job.advance(mark, undone, closed, open, &refusals);
        follow_columns(&mut job.progress, shape);
        let row = params![table, job.progress.to_json()?, job.own_rows, job.had_rows];
        target
            .database
            .execute("INSERT OR REPLACE INTO _weir_jobs VALUES (?, ?, ?, ?)", row)
            .map_err(target.failed())?;
        match target.database.execute_batch("COMMIT") {
            Err(error) if is_of_a_row(&error) && !checks_foreign_keys => checks_foreign_keys = true,
            committed => return committed.map(|()| refusals).map_err(target.failed()),
        }
    }
}

/// Keeps the checksum through an edit that adds columns, since NULL adds nothing to it. Other edits end it.
fn follow_columns(progress: &mut Progress, shape: &Shape) {
    let columns = summed_columns(shape);
    match &mut progress.checksum {
        Some(checksum) if checksum.columns == columns => {}
        Some(checksum) if shape.key.is_empty() && checksum.columns.iter().all(|old| columns.contains(old)) => {
            checksum.columns = columns;
        }
        checksum => *checksum = None,
    }
}

/// The checksum of the table as it is, unless it has lost some of the `columns`.
fn actual_sum(target: &Target, columns: &[String]) -> Result<Option<i64>> {
    let select = format!("SELECT {} FROM {}", columns.join(", "), target.name);
    let Ok(mut statement) = target.database.prepare(&select) else { return Ok(None) };
    let mut rows = statement.query([]).map_err(target.failed())?;
    let mut sum = 0_i64;
    while let Some(row) = rows.next().map_err(target.failed())? {
        for place in 0..columns.len() {
            sum = sum.wrapping_add(cell_hash(row.get_ref(place).map_err(target.failed())?));
        }
    }
    Ok(Some(sum))
}

pub fn take_back(path: &str, table: &str) -> Result<()> {
    let target = Target::begin(path, table)?;
    let Some(job) = job(&target)? else { return Ok(()) };
    let rows = target.number(&format!("SELECT count(*) FROM {}", target.name))?;
    let sum = job.progress.checksum.as_ref().map(|checksum| actual_sum(&target, &checksum.columns)).transpose()?;
    job.check_owns(rows, sum.flatten(), &target.place)?;
    target.run(&format!("DELETE FROM {}", target.name))?;
    target.run(&format!("DROP TABLE IF EXISTS {}", sqlite_name(&undo_table(&target))))?;
    target.database.execute("DELETE FROM _weir_jobs WHERE target = ?", [table]).map_err(target.failed())?;
    target.run("COMMIT").map(drop)
}
