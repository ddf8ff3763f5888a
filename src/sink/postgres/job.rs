//! A streaming job's writes to a table of PostgreSQL. Each also moves the table's mark on, so it is safe to try again.

use std::sync::Arc;
use std::time::Duration;

use tokio_postgres::Client;

use super::{Done, Target};
use crate::operator::{Changes, Saved};
use crate::remote::postgres::{Database, PATIENCE};
use crate::sink::shape::Shape;
use crate::sink::streamed::Mark;
use crate::{Error, Result};

/// How long a streaming job waits for its server, before it fails and leaves the rest to its next run.
const JOB_PATIENCE: Duration = Duration::from_secs(600);

/// A table's row of `_weir_jobs`.
struct Job {
    mark: Mark,
    /// How many rows the job has added, and whether the table had others before.
    own_rows: i64,
    had_rows: bool,
}

async fn exists(client: &Client, table: &str) -> Done<bool> {
    Ok(client.query_one("SELECT to_regclass($1) IS NOT NULL", &[&table]).await?.get(0))
}

async fn has_rows(database: &Database, client: &Client) -> Done<bool> {
    Ok(client.query_one(&format!("SELECT EXISTS (SELECT FROM {})", database.name("")), &[]).await?.get(0))
}

/// Waits for any other write of a job to the table, such as that of a run which was killed as it committed.
async fn lock(database: &Database, client: &Client) -> Done {
    Ok(client
        .execute("SELECT pg_advisory_xact_lock(hashtext('weir'), hashtext($1))", &[&database.table])
        .await
        .map(drop)?)
}

/// A table that was dropped has none.
async fn job(database: &Database, client: &Client) -> Done<Option<Job>> {
    lock(database, client).await?;
    let jobs = database.sibling("_weir_jobs");
    if !exists(client, &database.name("")).await? || !exists(client, &jobs).await? {
        return Ok(None);
    }
    let row = client
        .query_opt(&format!("SELECT mark, own_rows, had_rows FROM {jobs} WHERE target = $1"), &[&database.table])
        .await?;
    let job = row.map(|row| {
        serde_json::from_str(row.get(0)).map(|mark| Job { mark, own_rows: row.get(1), had_rows: row.get(2) })
    });
    Ok(job.transpose().map_err(|error| Error::io(format_args!("read {jobs}"), error))?)
}

pub fn mark(database: &Database) -> Result<Option<Mark>> {
    database.run("write", 3 * PATIENCE, |database, client| {
        Box::pin(async { Ok(job(database, client).await?.map(|job| job.mark)) })
    })
}

pub fn is_intact(database: &Database) -> Result<bool> {
    database.run("write", PATIENCE, |database, client| {
        Box::pin(async {
            Ok(job(database, client).await?.is_some_and(|job| job.own_rows <= 0) || has_rows(database, client).await?)
        })
    })
}

pub fn apply(database: &Database, shape: &Shape, rows: &[u8], mark: &Mark) -> Result<()> {
    let mut rows = Saved::new(rows)?;
    let write = Arc::new((shape.clone(), rows.changes()?, rows.changes()?, mark.clone()));
    database.run("write", JOB_PATIENCE, move |database, client| {
        let write = write.clone();
        Box::pin(async move { apply_once(database, client, &write.0, (&write.1, &write.2), &write.3).await })
    })
}

async fn apply_once(
    database: &Database,
    client: &Client,
    shape: &Shape,
    (changes, open): (&Changes, &Changes),
    mark: &Mark,
) -> Done {
    lock(database, client).await?;
    let (target, jobs, undo) =
        (Target::begin(database, client, shape).await?, database.sibling("_weir_jobs"), database.name("_weir_open_"));
    let (mut own_rows, had_rows) = match job(database, client).await?.filter(|_| !target.is_new) {
        // The server went away between committing this write and saying so.
        Some(job) if job.mark.job == mark.job && job.mark.writes == mark.writes => {
            return Ok(client.batch_execute("ROLLBACK").await?);
        }
        Some(job) if job.mark.job == mark.job && job.mark.writes + 1 == mark.writes => (job.own_rows, job.had_rows),
        None if mark.writes == 1 => {
            let create = format!(
                "CREATE TABLE IF NOT EXISTS {jobs} (target text PRIMARY KEY, mark text, own_rows bigint, had_rows boolean)"
            );
            client
                .batch_execute(&format!(
                    "SELECT pg_advisory_xact_lock(hashtext('_weir_jobs')); {create}; DROP TABLE IF EXISTS {undo}"
                ))
                .await?;
            (0, has_rows(database, client).await?)
        }
        _ => {
            return Err(Error::in_data(format!("{database} no longer holds what this job wrote"))
                .with_help(crate::checkpoint::START_OVER)
                .into());
        }
    };
    if exists(client, &undo).await? {
        own_rows += target.undo().await?;
    }
    own_rows += target.change(changes).await?;
    if !open.is_empty() {
        target.note_undo(open).await?;
        own_rows += target.change(open).await?;
    }
    let mark = serde_json::to_string(mark).map_err(|error| Error::io("mark the table", error))?;
    let store = format!(
        "INSERT INTO {jobs} VALUES ($1, $2, $3, $4) ON CONFLICT (target) DO UPDATE SET mark = $2, own_rows = $3, had_rows = $4"
    );
    client.execute(&store, &[&database.table, &mark, &own_rows, &had_rows]).await?;
    Ok(client.batch_execute("COMMIT").await?)
}

pub fn take_back(database: &Database) -> Result<()> {
    database.run("write", PATIENCE, |database, client| {
        Box::pin(async move {
            client.batch_execute("BEGIN").await?;
            if let Some(job) = job(database, client).await? {
                let rows = client.execute(&format!("DELETE FROM {}", database.name("")), &[]).await? as i64;
                if rows > 0 && (job.had_rows || rows > job.own_rows) {
                    return Err(crate::sink::has_others_rows(database).into());
                }
                client.batch_execute(&format!("DROP TABLE IF EXISTS {}", database.name("_weir_open_"))).await?;
                client
                    .execute(
                        &format!("DELETE FROM {} WHERE target = $1", database.sibling("_weir_jobs")),
                        &[&database.table],
                    )
                    .await?;
            }
            Ok(client.batch_execute("COMMIT").await?)
        })
    })
}
