//! PostgreSQL's side of the [database protocol](crate::connectors::database).
//!
//! Each method blocks on its statements, while the network's threads drive the connection.

use std::sync::Arc;

use futures::executor::block_on;
use tokio_postgres::types::ToSql;
use tokio_postgres::{Client, Row};

use super::target::{BEGIN, PostgresTarget, key_hash, lock};
use super::text::cells;
use super::{Done, refusals};
use crate::Result;
use crate::connectors::database::{
    CommitRecord, DatabaseConnection, JOBS_TABLE, JobRecord, RowDigest, Shape, TableChecksum, TableNames, TableWriter,
    Tally, UNDO_TABLE_PREFIX, Which,
};
use crate::connectors::postgres::client::{Database, PostgresError, quoted};
use crate::connectors::sink::logged_rows::{LoggedRows, NumberedRows, Operation, Refusals};

/// What PostgreSQL's catalog says of a table.
struct Relation {
    id: u32,
    /// Whether its rows tell the transaction that wrote them, as those of a view or a foreign table do not.
    has_xmin: bool,
}

fn relation(client: &Client, table: &str) -> Done<Option<Relation>> {
    let find = "SELECT oid, relkind IN ('r', 'p') FROM pg_class WHERE oid = to_regclass($1)";
    let row = block_on(client.query_opt(find, &[&table]))?;
    Ok(row.map(|row| Relation { id: row.get(0), has_xmin: row.get(1) }))
}

fn parameters<'a>(texts: &'a [&'a str]) -> Vec<&'a (dyn ToSql + Sync)> {
    texts.iter().map(|text| text as &(dyn ToSql + Sync)).collect()
}

pub struct PostgresConnection {
    database: Database,
    client: Arc<Client>,
    names: TableNames,
}

impl PostgresConnection {
    pub fn new(database: Database, client: Arc<Client>) -> Self {
        let names = TableNames {
            declared: database.table.clone(),
            target: database.name(""),
            jobs: database.sibling(JOBS_TABLE),
            undo: database.name(UNDO_TABLE_PREFIX),
        };
        Self { database, client, names }
    }

    fn query_one(&self, sql: &str, texts: &[&str]) -> Done<Row> {
        Ok(block_on(self.client.query_one(sql, &parameters(texts)))?)
    }

    /// Whether a row of the table, as `own`, meets `condition`.
    fn has_row(&self, condition: &str, texts: &[&str]) -> Done<bool> {
        let find = format!("SELECT EXISTS (SELECT FROM {} own WHERE {condition})", self.names.target);
        Ok(self.query_one(&find, texts)?.get(0))
    }

    fn has_columns(&self, wanted: &[String]) -> Done<bool> {
        let columns = block_on(self.database.columns(&self.client))?;
        Ok(wanted.iter().all(|wanted| columns.iter().any(|(name, _)| quoted(name) == *wanted)))
    }

    /// The expression for what each row adds to the checksum of `job`, if the table can still be held against that.
    fn summand(&self, job: &JobRecord) -> Done<Option<String>> {
        let Some(checksum) = &job.progress.checksum else { return Ok(None) };
        if !checksum.columns.is_empty() {
            return Ok(self.has_columns(&checksum.columns)?.then(|| key_hash(&checksum.columns)));
        }
        let table = relation(&self.client, &self.names.target)?;
        let is_comparable = table.is_some_and(|table| table.has_xmin && job.progress.table_id == Some(table.id));
        Ok(is_comparable.then(|| "xmin::text::bigint".to_owned()))
    }
}

impl DatabaseConnection for PostgresConnection {
    type Failure = PostgresError;
    type Writer<'a> = PostgresTarget<'a>;

    fn names(&self) -> &TableNames {
        &self.names
    }

    fn begin(&self) -> Done {
        self.execute(BEGIN, &[])?;
        block_on(lock(&self.database, &self.client))
    }

    fn commit(&self) -> Done {
        self.execute("COMMIT", &[])
    }

    fn roll_back(&self) -> Done {
        self.execute("ROLLBACK", &[])
    }

    fn execute(&self, sql: &str, texts: &[&str]) -> Done {
        if texts.is_empty() {
            // A simple query takes one round trip, and a prepared statement two.
            block_on(self.client.batch_execute(sql))?;
        } else {
            block_on(self.client.execute(sql, &parameters(texts)))?;
        }
        Ok(())
    }

    fn query_flag(&self, sql: &str) -> Done<bool> {
        Ok(self.query_one(sql, &[])?.get(0))
    }

    fn has_table(&self, which: Which) -> Done<bool> {
        let table = match which {
            Which::Target => &self.names.target,
            Which::Jobs => &self.names.jobs,
        };
        Ok(relation(&self.client, table)?.is_some())
    }

    fn query_job(&self, sql: &str, target: &str) -> Done<Option<(String, i64, bool)>> {
        let row = block_on(self.client.query_opt(sql, &[&target]))?;
        Ok(row.map(|row| (row.get(0), row.get(1), row.get(2))))
    }

    fn create_jobs_table(&self) -> Done {
        // Without the lock, one of two jobs that start together would fail.
        let create = format!(
            "SELECT pg_advisory_xact_lock(hashtext('{JOBS_TABLE}'));
             CREATE TABLE IF NOT EXISTS {} (target text PRIMARY KEY, mark text, own_rows bigint, had_rows boolean)",
            self.names.jobs
        );
        self.execute(&create, &[])
    }

    /// The table must have a row that is no newer than its marker, or else the row that the job wrote last.
    fn has_rows_of(&self, job: &JobRecord) -> Done<bool> {
        let Some(table) = relation(&self.client, &self.names.target)? else { return Ok(false) };
        if table.has_xmin && job.progress.table_id.is_none_or(|id| id == table.id) {
            let jobs = &self.names.jobs;
            let is_as_old_as_marker = format!("age(own.xmin) >= (SELECT age(xmin) FROM {jobs} WHERE target = $1)");
            if self.has_row(&is_as_old_as_marker, &[&self.names.declared])? {
                return Ok(true);
            }
        }
        match &job.progress.last_row {
            Some(row) if table.has_xmin && self.has_columns(&row.columns)? => {
                self.has_row(&format!("md5(ROW({})::text) = $1", row.columns.join(", ")), &[&row.digest])
            }
            _ => self.has_row("true", &[]),
        }
    }

    fn delete_all(&self, job: &JobRecord, check: impl Fn(TableChecksum) -> Result<()>) -> Done {
        let name = &self.names.target;
        let summand = self.summand(job)?.unwrap_or("NULL::bigint".to_owned());
        // In one statement, so that it deletes no row that it has not counted.
        let delete = format!(
            "WITH gone AS (DELETE FROM {name} RETURNING 1) SELECT count(*), sum({summand})::bigint FROM {name}"
        );
        let found = self.query_one(&delete, &[])?;
        Ok(check(TableChecksum { rows: found.get(0), sum: found.get(1) })?)
    }

    fn writer<'a>(&'a self, shape: &'a Shape) -> Done<PostgresTarget<'a>> {
        let mut target = block_on(PostgresTarget::open(&self.database, &self.client, shape))?;
        block_on(target.add_missing_columns())?;
        Ok(target)
    }

    fn check_deferred_constraints(&self) -> Done {
        self.execute("SET CONSTRAINTS ALL IMMEDIATE", &[])
    }

    fn may_be_of_a_row(failure: &PostgresError) -> bool {
        refusals::may_be_of_a_row(failure)
    }

    /// A transaction that has failed is good for nothing, so the rows are tried one by one in another.
    fn find_refusals(&self, _: &PostgresError, shape: &Shape, rows: &LoggedRows) -> Done<Refusals> {
        self.roll_back()?;
        self.begin()?;
        let target = self.writer(shape)?;
        block_on(target.undo())?;
        block_on(refusals::find_refusals(&target, rows))
    }
}

impl TableWriter for PostgresTarget<'_> {
    type Failure = PostgresError;

    fn check_key(&self) -> Done {
        block_on(PostgresTarget::check_key(self))
    }

    fn check_privileges(&self) -> Done {
        block_on(self.add(futures::stream::empty()))?;
        Ok(())
    }

    fn change(&mut self, rows: &[NumberedRows]) -> Done<Tally> {
        block_on(PostgresTarget::change(self, rows))
    }

    fn save_undo(&self, open: &[NumberedRows]) -> Done {
        block_on(PostgresTarget::save_undo(self, open))
    }

    fn undo(&self) -> Done<i64> {
        block_on(PostgresTarget::undo(self))
    }

    /// With no key there are none: each row then adds the id of its transaction.
    fn summed_columns(&self) -> Vec<String> {
        self.key.clone()
    }

    fn update_progress(&self, progress: &mut CommitRecord, rows: &LoggedRows, undone: i64) -> Done {
        let table_id = relation(self.client, &self.name)?.map(|table| table.id);
        // A table that was restored from a dump has other transactions in its rows.
        let is_restored = self.key.is_empty() && progress.table_id.is_some() && progress.table_id != table_id;
        progress.checksum.take_if(|checksum| checksum.columns != self.key || is_restored);
        progress.table_id = table_id;
        if undone != 0 || !rows.is_empty() {
            progress.last_row = last_row(self, rows)?;
        }
        Ok(())
    }
}

/// The digest of the row that `write` ends with, as the table holds it. `None` if it ends with a delete.
fn last_row(target: &PostgresTarget, write: &LoggedRows) -> Done<Option<RowDigest>> {
    let Some(rows) = write.iter().last().filter(|rows| rows.operation == Operation::Insert) else { return Ok(None) };
    let values = cells(&rows.batch.slice(rows.len() - 1, 1))?;
    let types = block_on(target.database.columns(target.client))?;
    let cast = |(index, column): (usize, &String)| {
        let kind = types.iter().find(|(name, _)| quoted(name) == *column).map_or("text", |(_, kind)| kind.as_str());
        format!("($1::text[])[{}]::{kind}", index + 1)
    };
    let casts: Vec<_> = target.columns.iter().enumerate().map(cast).collect();
    let select = format!("SELECT md5(ROW({})::text)", casts.join(", "));
    let digest = block_on(target.client.query_one(&select, &[&values]))?.get(0);
    Ok(Some(RowDigest { columns: target.columns.clone(), digest }))
}
