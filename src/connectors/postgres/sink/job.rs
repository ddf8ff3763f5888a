//! A streaming job's writes to a table of PostgreSQL. Each also moves the table's mark on, so it is safe to try again.

use std::sync::Arc;
use std::time::Duration;

use tokio_postgres::Client;
use tokio_postgres::types::ToSql;

use super::judge::{find_refusals, may_be_of_a_row};
use super::target::{BEGIN, Target, key_hash, lock};
use super::{Done, cells};
use crate::Result;
use crate::connectors::postgres::client::{Database, TIMEOUT, quoted};
use crate::connectors::sink::shape::Shape;
use crate::connectors::sink::streamed::CommitMarker;
use crate::connectors::sink::streamed::pending::{Operation, PendingWrite, Refusals};
use crate::connectors::sink::streamed::progress::{JobRecord, Progress, RowDigest, Tally, lost_mark, lost_rows};

/// How long a streaming job waits for its server, before it fails and leaves the rest to its next run.
const JOB_TIMEOUT: Duration = Duration::from_secs(600);

/// How often a write may fail though no row of it is refused alone, as when another writer adds the same key.
const MAX_UNEXPLAINED_FAILURES: usize = 2;

/// What the catalog says of the job's table.
struct Relation {
    id: u32,
    /// Whether its rows tell the transaction that wrote them, as those of a view or a foreign table do not.
    has_xmin: bool,
}

async fn relation(client: &Client, table: &str) -> Done<Option<Relation>> {
    let find = "SELECT oid, relkind IN ('r', 'p') FROM pg_class WHERE oid = to_regclass($1)";
    Ok(client.query_opt(find, &[&table]).await?.map(|row| Relation { id: row.get(0), has_xmin: row.get(1) }))
}

async fn has_row(database: &Database, client: &Client, condition: &str, values: &[&(dyn ToSql + Sync)]) -> Done<bool> {
    let find = format!("SELECT EXISTS (SELECT FROM {} own WHERE {condition})", database.name(""));
    Ok(client.query_one(&find, values).await?.get(0))
}

async fn has_columns(database: &Database, client: &Client, wanted: &[String]) -> Done<bool> {
    let columns = database.columns(client).await?;
    Ok(wanted.iter().all(|wanted| columns.iter().any(|(name, _)| quoted(name) == *wanted)))
}

/// A table that was dropped has none.
async fn job(database: &Database, client: &Client) -> Done<Option<(JobRecord, Relation)>> {
    lock(database, client).await?;
    let jobs = database.sibling("_weir_jobs");
    let (Some(table), Some(_)) = (relation(client, &database.name("")).await?, relation(client, &jobs).await?) else {
        return Ok(None);
    };
    let find = format!("SELECT mark, own_rows, had_rows FROM {jobs} WHERE target = $1");
    let Some(row) = client.query_opt(&find, &[&database.table]).await? else { return Ok(None) };
    let progress = Progress::parse(row.get::<_, &str>(0).as_bytes(), database)?;
    Ok(Some((JobRecord { progress, own_rows: row.get(1), had_rows: row.get(2) }, table)))
}

pub fn mark(database: &Database) -> Result<Option<CommitMarker>> {
    database.run("write", 3 * TIMEOUT, |database, client| {
        Box::pin(async { Ok(job(database, client).await?.map(|(job, _)| job.progress.mark)) })
    })
}

/// Fails if the table has been emptied, or filled anew with rows among which the job's last is not. Others may delete
/// or change some of its rows.
async fn check_rows(database: &Database, client: &Client, job: &JobRecord, table: &Relation) -> Done {
    if job.own_rows <= 0 {
        return Ok(());
    }
    if table.has_xmin && job.progress.table_id.is_none_or(|id| id == table.id) {
        let jobs = database.sibling("_weir_jobs");
        let is_as_old_as_mark = format!("age(own.xmin) >= (SELECT age(xmin) FROM {jobs} WHERE target = $1)");
        if has_row(database, client, &is_as_old_as_mark, &[&database.table]).await? {
            return Ok(());
        }
    }
    let is_whole = match &job.progress.last_row {
        Some(row) if table.has_xmin && has_columns(database, client, &row.columns).await? => {
            let is_last_row = format!("md5(ROW({})::text) = $1", row.columns.join(", "));
            has_row(database, client, &is_last_row, &[&row.digest]).await?
        }
        _ => has_row(database, client, "true", &[]).await?,
    };
    if is_whole { Ok(()) } else { Err(lost_rows(database).into()) }
}

pub fn is_intact(database: &Database) -> Result<bool> {
    database.run("write", TIMEOUT, |database, client| {
        Box::pin(async {
            let Some((job, table)) = job(database, client).await? else { return Ok(false) };
            check_rows(database, client, &job, &table).await.map(|()| true)
        })
    })
}

/// Fails if the table cannot take rows of this `shape`, and gives those of `rows` that it would refuse.
pub fn rehearse(database: &Database, shape: &Shape, rows: &[u8]) -> Result<Refusals> {
    let write = PendingWrite::read(rows)?.for_table(shape, &Refusals::new())?;
    let patience = if rows.is_empty() { TIMEOUT } else { JOB_TIMEOUT };
    let shared = Arc::new((shape.clone(), write));
    database.run("write", patience, move |database, client| {
        let shared = shared.clone();
        Box::pin(async move {
            let (shape, write) = &*shared;
            client.batch_execute(BEGIN).await?;
            let target = open(database, client, shape).await?;
            target.check_key().await?;
            let mut refusals = Refusals::new();
            if write.all().next().is_none() {
                target.add(futures::stream::empty()).await?;
            } else {
                target.undo().await?;
                let tried = async {
                    target.change(&write.closed).await?;
                    target.change(&write.open).await?;
                    Done::Ok(client.batch_execute("SET CONSTRAINTS ALL IMMEDIATE").await?)
                };
                match tried.await {
                    Err(failure) if may_be_of_a_row(&failure) => {
                        refusals = judge(database, client, shape, write).await?
                    }
                    tried => tried?,
                }
            }
            client.batch_execute("ROLLBACK").await?;
            Ok(refusals)
        })
    })
}

async fn open<'a>(database: &'a Database, client: &'a Client, shape: &Shape) -> Done<Target<'a>> {
    lock(database, client).await?;
    let mut target = Target::open(database, client, shape).await?;
    target.add_missing_columns().await?;
    Ok(target)
}

/// Ends the transaction that has failed, and tries the rows of `write` one by one in another, which is left open.
async fn judge(database: &Database, client: &Client, shape: &Shape, write: &PendingWrite) -> Done<Refusals> {
    client.batch_execute(&format!("ROLLBACK; {BEGIN}")).await?;
    let target = open(database, client, shape).await?;
    target.undo().await?;
    find_refusals(&target, write).await
}

/// Writes the `rows` that the table takes, unless it has them already, and gives the others.
pub fn apply(database: &Database, shape: &Shape, rows: &[u8], mark: &CommitMarker) -> Result<Refusals> {
    let shared = Arc::new((shape.clone(), PendingWrite::read(rows)?, mark.clone()));
    database.run("write", JOB_TIMEOUT, move |database, client| {
        let shared = shared.clone();
        Box::pin(async move { apply_accepted(database, client, &shared.0, &shared.1, &shared.2).await })
    })
}

async fn apply_accepted(
    database: &Database,
    client: &Client,
    shape: &Shape,
    whole: &PendingWrite,
    mark: &CommitMarker,
) -> Done<Refusals> {
    let mut refusals = Refusals::new();
    let mut unexplained = 0;
    loop {
        client.batch_execute(BEGIN).await?;
        let previous = match job(database, client).await? {
            Some((job, _)) if job.progress.is_at(mark) => {
                client.batch_execute("ROLLBACK").await?;
                return Ok(job.progress.refusals);
            }
            Some((job, table)) if job.progress.is_just_before(mark) => {
                check_rows(database, client, &job, &table).await?;
                Some(job)
            }
            None if mark.writes == 1 => None,
            _ => return Err(lost_mark(database).into()),
        };
        let write = whole.for_table(shape, &refusals)?;
        let failure = match commit(database, client, shape, &write, previous, mark, &refusals).await {
            Err(failure) if may_be_of_a_row(&failure) => failure,
            done => return done.map(|()| refusals),
        };
        let found = judge(database, client, shape, &write).await?;
        client.batch_execute("ROLLBACK").await?;
        unexplained += usize::from(found.is_empty());
        if unexplained > MAX_UNEXPLAINED_FAILURES {
            return Err(failure);
        }
        refusals.extend(found);
    }
}

async fn commit(
    database: &Database,
    client: &Client,
    shape: &Shape,
    write: &PendingWrite,
    previous: Option<JobRecord>,
    mark: &CommitMarker,
    refusals: &Refusals,
) -> Done {
    let target = open(database, client, shape).await?;
    let jobs = database.sibling("_weir_jobs");
    let mut job = match previous {
        Some(job) => job,
        None => {
            let undo = database.name("_weir_open_");
            let prepare = format!(
                "SELECT pg_advisory_xact_lock(hashtext('_weir_jobs'));
                 CREATE TABLE IF NOT EXISTS {jobs} (target text PRIMARY KEY, mark text, own_rows bigint, had_rows boolean);
                 DROP TABLE IF EXISTS {undo}"
            );
            client.batch_execute(&prepare).await?;
            JobRecord::first(mark, target.key.clone(), has_row(database, client, "true", &[]).await?)
        }
    };
    let undone = target.undo().await?;
    let closed = target.change(&write.closed).await?;
    let mut open = Tally::default();
    if !write.open.is_empty() {
        target.note_undo(&write.open).await?;
        open = target.change(&write.open).await?;
    }
    job.advance(mark, undone, closed, open, refusals);

    let progress = &mut job.progress;
    let table_id = relation(client, &target.name).await?.map(|table| table.id);
    // A table that was restored from a dump has other transactions in its rows.
    let is_restored = target.key.is_empty() && progress.table_id.is_some() && progress.table_id != table_id;
    progress.checksum.take_if(|checksum| checksum.columns != target.key || is_restored);
    progress.table_id = table_id;
    if undone != 0 || write.all().next().is_some() {
        progress.last_row = last_row(database, &target, write).await?;
    }
    let store = format!(
        "INSERT INTO {jobs} VALUES ($1, $2, $3, $4) ON CONFLICT (target) DO UPDATE SET mark = $2, own_rows = $3, had_rows = $4"
    );
    client.execute(&store, &[&database.table, &job.progress.to_json()?, &job.own_rows, &job.had_rows]).await?;
    Ok(client.batch_execute("COMMIT").await?)
}

/// The row that `write` ends with, as the table holds it. `None` if it ends with a delete.
async fn last_row(database: &Database, target: &Target<'_>, write: &PendingWrite) -> Done<Option<RowDigest>> {
    let Some(rows) = write.all().last().filter(|rows| rows.operation == Operation::Insert) else { return Ok(None) };
    let values = cells(&rows.batch.slice(rows.numbers.len() - 1, 1))?;
    let types = database.columns(target.client).await?;
    let cast = |(place, column): (usize, &String)| {
        let kind = types.iter().find(|(name, _)| quoted(name) == *column).map_or("text", |(_, kind)| kind.as_str());
        format!("($1::text[])[{}]::{kind}", place + 1)
    };
    let casts: Vec<_> = target.columns.iter().enumerate().map(cast).collect();
    let digest = format!("SELECT md5(ROW({})::text)", casts.join(", "));
    let digest = target.client.query_one(&digest, &[&values]).await?.get(0);
    Ok(Some(RowDigest { columns: target.columns.clone(), digest }))
}

/// What each row adds to the job's checksum, if it has one that the table can still be held against.
async fn summand(database: &Database, client: &Client, job: &JobRecord, table: &Relation) -> Done<Option<String>> {
    let Some(checksum) = &job.progress.checksum else { return Ok(None) };
    if checksum.columns.is_empty() {
        let is_comparable = table.has_xmin && job.progress.table_id == Some(table.id);
        return Ok(is_comparable.then(|| "xmin::text::bigint".to_owned()));
    }
    Ok(has_columns(database, client, &checksum.columns).await?.then(|| key_hash(&checksum.columns)))
}

pub fn take_back(database: &Database) -> Result<()> {
    database.run("write", TIMEOUT, |database, client| {
        Box::pin(async move {
            client.batch_execute(BEGIN).await?;
            if let Some((job, table)) = job(database, client).await? {
                let name = database.name("");
                let summand = summand(database, client, &job, &table).await?.unwrap_or("NULL::bigint".to_owned());
                // In one statement, so that it deletes no row that it has not counted.
                let delete = format!(
                    "WITH gone AS (DELETE FROM {name} RETURNING 1) SELECT count(*), sum({summand})::bigint FROM {name}"
                );
                let found = client.query_one(&delete, &[]).await?;
                job.check_owns(found.get(0), found.get(1), database)?;
                client.batch_execute(&format!("DROP TABLE IF EXISTS {}", database.name("_weir_open_"))).await?;
                let forget = format!("DELETE FROM {} WHERE target = $1", database.sibling("_weir_jobs"));
                client.execute(&forget, &[&database.table]).await?;
            }
            Ok(client.batch_execute("COMMIT").await?)
        })
    })
}
