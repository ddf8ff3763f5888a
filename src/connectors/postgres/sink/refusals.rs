//! Finds the rows that PostgreSQL refuses, once a write of all of them has failed.
//!
//! A temporary function tries each row in a subtransaction, so there is no round trip for a row, and no line in the
//! server's log. The caller rolls back whatever that has written.

use tokio_postgres::error::DbError;

use super::Done;
use super::target::PostgresTarget;
use super::text::cells;
use crate::connectors::postgres::client::PostgresError;
use crate::connectors::sink::logged_rows::{LoggedRows, NumberedRows, Operation, Refusals};

/// The classes of SQLSTATE that speak of the server, the session or the statement. A trigger may raise any other.
const NOT_OF_A_ROW: [&str; 16] =
    ["08", "0A", "25", "26", "28", "3D", "3F", "40", "42", "53", "55", "57", "58", "F0", "HV", "XX"];

/// A policy refuses a row with the SQLSTATE of a missing privilege, so only its message tells.
const OF_A_POLICY: &str = "violates row-level security";

/// How many rows go in one call.
const CALL_ROWS: usize = 4096;

/// Whether leaving out some rows may mend `failure`.
pub fn may_be_of_a_row(failure: &PostgresError) -> bool {
    let is_of_a_row = |error: &DbError| {
        !NOT_OF_A_ROW.iter().any(|class| error.code().code().starts_with(class))
            || error.message().contains(OF_A_POLICY)
    };
    match failure {
        PostgresError::Server(error) => error.as_db_error().is_some_and(is_of_a_row),
        // Such as a time that has no text.
        PostgresError::Own(_) => true,
    }
}

pub async fn find_refusals(target: &PostgresTarget<'_>, write: &LoggedRows) -> Done<Refusals> {
    target.client.batch_execute("SET CONSTRAINTS ALL IMMEDIATE").await?;
    let mut refusals = Refusals::new();
    let mut defined = None;
    for rows in write.iter() {
        if defined != Some(rows.operation) {
            defined = Some(rows.operation);
            target.client.batch_execute(&function(target, rows.operation)).await?;
        }
        if cells(&rows.batch).is_err() {
            refusals.extend(rows.unencodable(cells));
        }
        refusals.extend(try_rows(target, &rows.without(&refusals)?).await?);
    }
    Ok(refusals)
}

async fn try_rows(target: &PostgresTarget<'_>, rows: &NumberedRows) -> Done<Refusals> {
    let mut refusals = Refusals::new();
    for start in (0..rows.len()).step_by(CALL_ROWS) {
        let piece = rows.batch.slice(start, CALL_ROWS.min(rows.len() - start));
        // As bytes, so that it is the function which fails on a NUL, or on a character that the database lacks.
        let bytes: Vec<_> = cells(&piece)?.into_iter().map(|cell| cell.map(String::into_bytes)).collect();
        for refused in target.client.query("SELECT * FROM pg_temp._weir_try($1)", &[&bytes]).await? {
            let index = start + refused.get::<_, i32>(0) as usize;
            let is_converted: bool = refused.get(1);
            let reason: &str = refused.get(2);
            if is_converted {
                rows.refuse(index, reason, &mut refusals);
            } else {
                rows.refuse_value(index, reason, &mut refusals);
            }
        }
    }
    Ok(refusals)
}

/// Defines `_weir_try`, which takes the cells of rows, and gives for each that is refused its index, whether its
/// values fit their types, and the reason.
fn function(target: &PostgresTarget, operation: Operation) -> String {
    let name = &target.name;
    let columns = if operation == Operation::Delete { &target.key } else { &target.columns };
    let width = columns.len();
    let variable = |index: usize| format!("_weir_value_{index}");
    let declare = |(index, column): (usize, &String)| {
        let cell = format!("_weir_cells[_weir_row * {width} + {index} + 1]");
        format!("{} {name}.{column}%TYPE := convert_from({cell}, 'UTF8');", variable(index))
    };
    let declarations: String = columns.iter().enumerate().map(declare).collect();
    let equations = |of_key: bool| {
        let chosen = columns.iter().enumerate().filter(|(_, column)| target.key.contains(column) == of_key);
        chosen.map(|(index, column)| format!("{column} = {}", variable(index))).collect::<Vec<_>>()
    };
    let has_key = equations(true).join(" AND ");
    let updates = equations(false).join(", ");
    let values = (0..width).map(variable).collect::<Vec<_>>().join(", ");
    let insert = format!("INSERT INTO {name} ({}) OVERRIDING SYSTEM VALUE VALUES ({values});", columns.join(", "));
    let statement = match operation {
        Operation::Delete => format!("DELETE FROM {name} WHERE {has_key};"),
        Operation::Insert if has_key.is_empty() => insert,
        Operation::Insert if updates.is_empty() => {
            format!("PERFORM FROM {name} WHERE {has_key}; IF NOT FOUND THEN {insert} END IF;")
        }
        Operation::Insert => format!("UPDATE {name} SET {updates} WHERE {has_key}; IF NOT FOUND THEN {insert} END IF;"),
    };
    let classes = NOT_OF_A_ROW.join("', '");
    format!(
        "CREATE OR REPLACE FUNCTION pg_temp._weir_try(_weir_cells bytea[])
         RETURNS TABLE (_weir_index integer, _weir_is_converted boolean, _weir_reason text) LANGUAGE plpgsql AS $_weir$
         BEGIN
             FOR _weir_row IN 0 .. cardinality(_weir_cells) / {width} - 1 LOOP
                 BEGIN
                     _weir_is_converted := false;
                     DECLARE {declarations}
                     BEGIN
                         _weir_is_converted := true;
                         {statement}
                     END;
                 EXCEPTION WHEN OTHERS OR assert_failure THEN
                     IF left(SQLSTATE, 2) IN ('{classes}') AND strpos(SQLERRM, '{OF_A_POLICY}') = 0 THEN
                         RAISE;
                     END IF;
                     _weir_index := _weir_row;
                     _weir_reason := SQLERRM;
                     RETURN NEXT;
                 END;
             END LOOP;
         END $_weir$"
    )
}
