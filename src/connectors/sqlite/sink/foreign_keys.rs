//! A deferred foreign key fails the `COMMIT`, and SQLite cannot be told to check it sooner. To find the rows at fault,
//! temporary triggers check it at once.

use rusqlite::Connection;

use crate::connectors::sqlite::source::sqlite_name;

/// For each foreign key from or to the table `?1`: its child and parent, the conditions that the child `NEW` has a value
/// and that a row is its parent, that a row is a child of the parent `OLD`, and whether deleting that leaves it an orphan.
const FOREIGN_KEYS: &str = r#"
    SELECT child, parent, group_concat(format('NEW."%w" IS NOT NULL', own), ' AND '),
        group_concat(format('"%w" = NEW."%w"', other, own), ' AND '),
        group_concat(format('"%w" = OLD."%w"', own, other), ' AND '), on_delete = 'NO ACTION'
    FROM (
        SELECT tables.name AS child, fk."table" AS parent, fk.id, fk.on_delete, fk."from" AS own,
            coalesce(fk."to", (SELECT name FROM pragma_table_info(fk."table") WHERE pk = fk.seq + 1)) AS other
        FROM sqlite_schema tables, pragma_foreign_key_list(tables.name) fk WHERE tables.type = 'table'
    )
    WHERE child = ?1 COLLATE NOCASE OR parent = ?1 COLLATE NOCASE
    GROUP BY child, id"#;

/// Has each later statement on `table` fail if it breaks a foreign key, for as long as the transaction lasts.
pub fn check_at_once(database: &Connection, table: &str) -> rusqlite::Result<()> {
    let mut triggers = Vec::new();
    let mut statement = database.prepare(FOREIGN_KEYS)?;
    let mut keys = statement.query([table])?;
    while let Some(key) = keys.next()? {
        let text = |column: usize| key.get::<_, String>(column);
        let child = text(0)?;
        let parent = text(1)?;
        if child.eq_ignore_ascii_case(table) {
            let is_orphan =
                format!("{} AND NOT EXISTS (SELECT 1 FROM {} WHERE {})", text(2)?, sqlite_name(&parent), text(3)?);
            triggers.extend([("INSERT", is_orphan.clone()), ("UPDATE", is_orphan)]);
        }
        if parent.eq_ignore_ascii_case(table) && key.get::<_, bool>(5)? {
            triggers.push(("DELETE", format!("EXISTS (SELECT 1 FROM {} WHERE {})", sqlite_name(&child), text(4)?)));
        }
    }
    for (number, (event, condition)) in triggers.iter().enumerate() {
        database.execute_batch(&format!(
            "CREATE TEMP TRIGGER _weir_foreign_key_{number} AFTER {event} ON main.{} WHEN {condition}
             BEGIN SELECT RAISE(ABORT, 'FOREIGN KEY constraint failed'); END",
            sqlite_name(table)
        ))?;
    }
    Ok(())
}
