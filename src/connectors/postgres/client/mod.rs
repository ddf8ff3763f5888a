//! Connections to PostgreSQL, with TLS as libpq's `sslmode` means it, and retries for a server that restarts.

pub mod settings;
pub mod tls;

use std::collections::HashMap;
use std::sync::{Arc, LazyLock};
use std::time::{Duration, Instant};

use futures::executor::block_on;
use parking_lot::Mutex;
use tokio_postgres::Client;
use tokio_postgres_rustls::MakeRustlsConnect;

use crate::connectors::backoff::Backoff;
use crate::connectors::remote::{Address, wait, with_causes};
use crate::{Error, Result};

/// How long a statement waits for a server that is down.
pub const TIMEOUT: Duration = Duration::from_secs(10);

const MIN_RETRY_DELAY: Duration = Duration::from_millis(25);
const MAX_RETRY_DELAY: Duration = Duration::from_secs(1);

/// For each server, a connection that is in no transaction.
///
/// The process shares it, because a server allows few connections: sinks commit in turn, so a job needs only one however
/// many tables it writes. Planning uses it too, before there is a sink.
static IDLE: LazyLock<Mutex<HashMap<Address, Arc<Client>>>> = LazyLock::new(Mutex::default);

/// One table of a database.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Database {
    pub address: Address,
    /// With its schema and a point before it, if it has one.
    pub table: String,
}

pub enum PostgresError {
    Server(tokio_postgres::Error),
    Own(Error),
}

impl From<tokio_postgres::Error> for PostgresError {
    fn from(error: tokio_postgres::Error) -> Self {
        Self::Server(error)
    }
}

impl From<Error> for PostgresError {
    fn from(error: Error) -> Self {
        Self::Own(error)
    }
}

impl PostgresError {
    /// Whether the server is away, starting or stopping, or gave up on a deadlock.
    fn is_transient(&self) -> bool {
        let Self::Server(error) = self else { return false };
        let cause = std::error::Error::source(error).and_then(|cause| cause.downcast_ref::<std::io::Error>());
        match error.code() {
            Some(state) => ["08", "40", "57P"].iter().any(|class| state.code().starts_with(class)),
            None => error.is_closed() || cause.is_some_and(|cause| cause.kind() != std::io::ErrorKind::InvalidData),
        }
    }

    pub fn into_error(self, action: &str, database: &Database) -> Error {
        match self {
            Self::Own(error) => error,
            Self::Server(error) => {
                let context =
                    error.as_db_error().and_then(|it| it.where_()).map(|it| format!(" ({it})")).unwrap_or_default();
                let cause = error.as_db_error().map_or_else(|| with_causes(&error), |it| it.message().to_owned());
                Error::io(format_args!("{action} {database}"), format_args!("{cause}{context}"))
            }
        }
    }
}

impl std::fmt::Display for Database {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        write!(f, "{}, table {}", self.address, self.table)
    }
}

pub fn quoted(name: &str) -> String {
    format!("\"{}\"", name.replace('"', "\"\""))
}

impl Database {
    /// The table's name in SQL; or with a `prefix`, that of one beside it.
    pub fn name(&self, prefix: &str) -> String {
        let (schema, table) =
            self.table.split_once('.').map_or((None, &*self.table), |(schema, table)| (Some(schema), table));
        self.beside(schema, &format!("{prefix}{table}"))
    }

    pub fn sibling(&self, table: &str) -> String {
        self.beside(self.table.split_once('.').map(|(schema, _)| schema), table)
    }

    fn beside(&self, schema: Option<&str>, table: &str) -> String {
        schema.into_iter().chain([table]).map(quoted).collect::<Vec<_>>().join(".")
    }

    /// The name and the type of each column, with the type under a domain in place of that. There are none if there is
    /// no such table.
    pub async fn columns(&self, client: &Client) -> Result<Vec<(String, String)>, PostgresError> {
        let list = "
            WITH RECURSIVE typed (ordinal, name, kind, modifier, is_array, depth) AS (
                SELECT attnum, attname, atttypid, atttypmod, false, 0 FROM pg_attribute
                WHERE attrelid = to_regclass($1) AND attnum > 0 AND NOT attisdropped
                UNION ALL
                SELECT ordinal, name, CASE typtype WHEN 'd' THEN typbasetype ELSE typelem END,
                    greatest(modifier, typtypmod), is_array OR typtype <> 'd', depth + 1
                FROM typed JOIN pg_type ON pg_type.oid = kind
                WHERE typtype = 'd' OR format_type(kind, NULL) LIKE '%[]'
            )
            SELECT DISTINCT ON (ordinal) name::text, format_type(kind, modifier) || CASE WHEN is_array THEN '[]' ELSE '' END
            FROM typed ORDER BY ordinal, depth DESC";
        Ok(client.query(list, &[&self.name("")]).await?.iter().map(|row| (row.get(0), row.get(1))).collect())
    }

    pub fn stored_columns(&self) -> Result<Vec<(String, String)>> {
        let columns = self.run("read", TIMEOUT, |client| block_on(self.columns(client)))?;
        Some(columns)
            .filter(|it| !it.is_empty())
            .ok_or_else(|| Error::in_data(format!("{} has no table `{}`", self.address, self.table)))
    }

    /// Runs `work`, which may block, on a connection that is in no transaction. If it fails, that is closed.
    ///
    /// While the server is away, `work` is run again from its start, for up to `timeout`.
    pub fn run<T>(
        &self,
        action: &str,
        timeout: Duration,
        work: impl Fn(&Arc<Client>) -> Result<T, PostgresError>,
    ) -> Result<T> {
        let attempt = || {
            let idle = IDLE.lock().remove(&self.address).filter(|client| !client.is_closed());
            let client = match idle {
                Some(client) => client,
                None => {
                    let address = self.address.clone();
                    Arc::new(wait(async move { connect(&address).await })?)
                }
            };
            let done = work(&client)?;
            IDLE.lock().insert(self.address.clone(), client);
            Ok::<T, PostgresError>(done)
        };
        let mut retries = Retries::new(self, action, timeout);
        loop {
            match attempt() {
                Ok(done) => return Ok(done),
                Err(failure) => std::thread::sleep(retries.delay_after(failure)?),
            }
        }
    }

    /// A connection of its own.
    pub async fn connect(&self, action: &str) -> Result<Client> {
        let mut retries = Retries::new(self, action, TIMEOUT);
        loop {
            let delay = match connect(&self.address).await {
                Ok(client) => return Ok(client),
                Err(failure) => retries.delay_after(failure)?,
            };
            tokio::time::sleep(delay).await;
        }
    }
}

/// Retries for a server that is away, until `timeout` has passed since the first failure.
struct Retries<'a> {
    database: &'a Database,
    action: &'a str,
    timeout: Duration,
    first_failure: Option<Instant>,
    backoff: Backoff,
}

impl<'a> Retries<'a> {
    fn new(database: &'a Database, action: &'a str, timeout: Duration) -> Self {
        Self { database, action, timeout, first_failure: None, backoff: Backoff::new(MIN_RETRY_DELAY, MAX_RETRY_DELAY) }
    }

    /// How long to wait before the next attempt; or the error, if there is to be none.
    fn delay_after(&mut self, failure: PostgresError) -> Result<Duration> {
        let may_retry = failure.is_transient() && self.first_failure.is_none_or(|first| first.elapsed() < self.timeout);
        let error = failure.into_error(self.action, self.database);
        if !may_retry {
            return Err(error);
        }
        if self.first_failure.is_none() {
            self.first_failure = Some(Instant::now());
            tracing::warn!("{}; trying again", error.message());
        }
        Ok(self.backoff.next_delay())
    }
}

async fn connect(address: &Address) -> Result<Client, PostgresError> {
    let (config, tls) = settings::configuration(address, |name| std::env::var(name).ok())?;
    let (client, connection) = config.connect(MakeRustlsConnect::new(tls.configuration()?)).await?;
    tokio::spawn(connection);
    client.batch_execute("SET TimeZone = 'UTC'; SET DateStyle = 'ISO'; SET extra_float_digits = 1; SET standard_conforming_strings = on; SET client_min_messages = error").await?;
    Ok(client)
}
