//! The undo table in SQLite. It has the given columns, after `_weir_stood`: 1 for a row as it stood before the open
//! rows were written, and 0 for an open row that replaced none.

use rusqlite::params_from_iter;

use super::rows::RowWriter;
use super::target::{SqliteTarget, parameters, quoted_names, table_elements};
use crate::Result;
use crate::connectors::database::{Shape, UNDO_TABLE_PREFIX};
use crate::connectors::sink::logged_rows::{NumberedRows, Operation};
use crate::connectors::sqlite::source::sqlite_name;

/// The name of the undo table, without quotes.
pub fn table_name(target: &SqliteTarget) -> String {
    format!("{UNDO_TABLE_PREFIX}{}", target.table)
}

/// Creates the undo table, with how the rows that `open` is about to touch stand.
pub fn save(target: &SqliteTarget, shape: &Shape, writer: &RowWriter, open: &[NumberedRows]) -> Result<()> {
    let undo = sqlite_name(&table_name(target));
    let given = shape.given();
    target.run(&format!("CREATE TABLE {undo} (_weir_stood INTEGER, {})", table_elements(shape, &given)))?;
    let columns = quoted_names(shape, &given).join(", ");
    let save_old =
        format!("INSERT OR IGNORE INTO {undo} SELECT 1, {columns} FROM {} WHERE {}", target.name, writer.has_key);
    let save_new = format!("INSERT OR IGNORE INTO {undo} VALUES (0, {})", parameters(given.len()));
    for rows in open {
        let mut statements = Vec::new();
        match rows.operation {
            Operation::Delete => statements.push((&save_old, writer.key_cells(&rows.batch))),
            Operation::Insert if shape.key.is_empty() => statements.push((&save_new, writer.cells(&rows.batch))),
            Operation::Insert => {
                statements.push((&save_old, writer.key_cells(&rows.batch.project(&writer.key)?)));
                statements.push((&save_new, writer.cells(&rows.batch)));
            }
        }
        for (sql, cells) in statements {
            // Rows that have no text are refused next, and then this attempt is rolled back.
            let Ok(cells) = cells else { continue };
            let mut statement = target.database.prepare(sql).map_err(target.failed())?;
            for row in 0..rows.len() {
                statement.execute(params_from_iter(cells.row(row))).map_err(target.failed())?;
            }
        }
    }
    Ok(())
}

/// Undoes the open rows of the last write, if it had any. Returns how many rows that adds to the table.
pub fn apply(target: &SqliteTarget) -> Result<i64> {
    // The undo table says which columns it has, since the job may have been edited.
    let columns = columns_where(target, "cid > 0")?;
    if columns.is_empty() {
        return Ok(0);
    }
    let key = columns_where(target, "pk > 0")?;
    let undo = sqlite_name(&table_name(target));
    let added = if key.is_empty() {
        -delete_newest_copies(target, &undo, &columns)?
    } else {
        restore_by_key(target, &undo, &columns, &key)?
    };
    target.run(&format!("DROP TABLE {undo}"))?;
    Ok(added)
}

fn columns_where(target: &SqliteTarget, condition: &str) -> Result<Vec<String>> {
    let names =
        target.texts(&format!("SELECT name FROM pragma_table_info(?1) WHERE {condition}"), &table_name(target))?;
    Ok(names.iter().map(|name| sqlite_name(name)).collect())
}

/// The condition that the rows `own` and `noted` agree in these `columns`.
fn same_values(columns: &[String]) -> String {
    columns.iter().map(|column| format!("own.{column} IS noted.{column}")).collect::<Vec<_>>().join(" AND ")
}

/// For each row of `undo`, deletes the newest row of the table that equals it. Returns how many were deleted.
fn delete_newest_copies(target: &SqliteTarget, undo: &str, columns: &[String]) -> Result<i64> {
    let name = &target.name;
    let delete = format!(
        "DELETE FROM {name} WHERE rowid =
         (SELECT own.rowid FROM {undo} noted, {name} own WHERE noted.rowid = ? AND {} ORDER BY 1 DESC LIMIT 1)",
        same_values(columns)
    );
    let mut delete = target.database.prepare(&delete).map_err(target.failed())?;
    let mut deleted = 0;
    // The search starts at the table's end, where the last of the open rows is.
    for row in (1..=target.number(&format!("SELECT count(*) FROM {undo}"))?).rev() {
        deleted += delete.execute([row]).map_err(target.failed())? as i64;
    }
    Ok(deleted)
}

/// Puts each key of `undo` back as it stood. Returns how many rows that adds to the table.
fn restore_by_key(target: &SqliteTarget, undo: &str, columns: &[String], key: &[String]) -> Result<i64> {
    let name = &target.name;
    let key_list = key.join(", ");
    let list = columns.join(", ");
    let same_key = same_values(key);
    let updates = columns.iter().map(|column| format!("{column} = noted.{column}")).collect::<Vec<_>>().join(", ");
    let deleted = target.run(&format!(
        "DELETE FROM {name} WHERE ({key_list}) IN (SELECT {key_list} FROM {undo} WHERE NOT _weir_stood)"
    ))?;
    target.run(&format!("UPDATE {name} AS own SET {updates} FROM {undo} noted WHERE _weir_stood AND {same_key}"))?;
    let inserted = target.run(&format!(
        "INSERT INTO {name} ({list}) SELECT {list} FROM {undo} noted
         WHERE _weir_stood AND NOT EXISTS (SELECT 1 FROM {name} own WHERE {same_key})"
    ))?;
    Ok(inserted - deleted)
}
