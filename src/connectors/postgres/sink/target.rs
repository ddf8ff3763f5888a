//! The statements that change a table of PostgreSQL, in an open transaction.

use std::pin::pin;

use bytes::Bytes;
use datafusion::arrow::array::RecordBatch;
use futures::{SinkExt, Stream, StreamExt};
use tokio_postgres::Client;

use super::Done;
use super::text::csv;
use crate::connectors::database::{Shape, Tally, UNDO_TABLE_PREFIX, lacks_column, lacks_key, not_own_table};
use crate::connectors::postgres::client::{Database, quoted};
use crate::connectors::sink::logged_rows::{NumberedRows, Operation};
use crate::{Error, Result};

/// Whatever the server's default, each statement must see what was committed while it waited for a lock.
pub const BEGIN: &str = "BEGIN ISOLATION LEVEL READ COMMITTED";

/// The comment on the tables that weir made.
const OWN_MARK: &str = "made by weir";

/// PostgreSQL cuts longer names short.
const MAX_NAME_BYTES: usize = 63;

/// How many rows go to `COPY` at a time.
const PIECE_ROWS: usize = 8192;

/// The CSV of those `rows` that have this `operation`, in pieces.
fn pieces(rows: &[NumberedRows], operation: Operation) -> impl Stream<Item = Result<Bytes>> + use<> {
    let mut pieces: Vec<RecordBatch> = Vec::new();
    for NumberedRows { batch, .. } in rows.iter().filter(|rows| rows.operation == operation) {
        let starts = (0..batch.num_rows()).step_by(PIECE_ROWS);
        pieces.extend(starts.map(|at| batch.slice(at, PIECE_ROWS.min(batch.num_rows() - at))));
    }
    futures::stream::iter(pieces).map(|piece| csv(&piece))
}

/// What a row with this `key` adds to the table's checksum.
pub fn key_hash(key: &[String]) -> String {
    format!("hashtext(ROW({})::text)", key.join(", "))
}

/// Waits for other writers that weir has for the table, such as a run which was killed as it committed.
pub async fn lock(database: &Database, client: &Client) -> Done {
    client.execute("SELECT pg_advisory_xact_lock(hashtext('weir'), hashtext($1))", &[&database.table]).await?;
    Ok(())
}

pub struct PostgresTarget<'a> {
    pub client: &'a Client,
    pub database: &'a Database,
    /// The table's name in quotes.
    pub name: String,
    /// The columns that get values, quoted and as the table spells them.
    pub columns: Vec<String>,
    /// The columns of the key, in the same spelling.
    pub key: Vec<String>,
    /// The written columns that the table lacks, each with its type.
    missing: Vec<(String, String)>,
}

impl<'a> PostgresTarget<'a> {
    /// Makes the table if it is absent.
    pub async fn open(database: &'a Database, client: &'a Client, shape: &Shape) -> Done<Self> {
        let mut actual = database.columns(client).await?;
        if actual.is_empty() {
            lock(database, client).await?;
            actual = database.columns(client).await?;
        }
        // The table's own spelling of a declared column, if it has that column.
        let find = |declared: &str| {
            let declared = &declared[..declared.floor_char_boundary(MAX_NAME_BYTES)];
            let mut names = actual.iter().map(|(name, _)| name);
            let exact = names.clone().find(|name| *name == declared);
            exact.or_else(|| names.find(|name| name.to_lowercase() == declared.to_lowercase()))
        };
        let spell = |&column: &usize| {
            let declared = shape.name(column);
            quoted(&find(declared).cloned().unwrap_or_else(|| declared.to_lowercase()))
        };
        let given = shape.given();
        let needed = (0..shape.columns.len()).filter(|column| actual.is_empty() || given.contains(column));
        let missing = needed.filter(|&column| find(shape.name(column)).is_none());
        let missing = missing.map(|column| shape.columns[column].clone());
        let mut target = Self {
            client,
            database,
            name: database.name(""),
            columns: given.iter().map(spell).collect(),
            key: shape.key.iter().map(spell).collect(),
            missing: missing.collect(),
        };
        if actual.is_empty() {
            target.create().await?;
        }
        Ok(target)
    }

    fn take_missing_definitions(&mut self) -> Result<Vec<String>> {
        let definition = |(name, kind): (String, String)| {
            if name.len() > MAX_NAME_BYTES {
                return Err(Error::new(format!(
                    "PostgreSQL's names have up to {MAX_NAME_BYTES} bytes, unlike `{name}`"
                ))
                .with_help("give the column a shorter name"));
            }
            Ok(format!("{} {kind}", quoted(&name.to_lowercase())))
        };
        self.missing.drain(..).map(definition).collect()
    }

    async fn create(&mut self) -> Done {
        let mut elements = self.take_missing_definitions()?;
        if !self.key.is_empty() {
            elements.push(format!("PRIMARY KEY ({})", self.key.join(", ")));
        }
        let name = &self.name;
        let create = format!("CREATE TABLE {name} ({}); COMMENT ON TABLE {name} IS '{OWN_MARK}'", elements.join(", "));
        Ok(self.client.batch_execute(&create).await?)
    }

    async fn is_own(&self) -> Done<bool> {
        let comment =
            self.client.query_one("SELECT obj_description(to_regclass($1), 'pg_class')", &[&self.name]).await?;
        Ok(comment.get::<_, Option<&str>>(0) == Some(OWN_MARK))
    }

    /// Gives a table that weir made the columns that have been added to its declaration.
    pub async fn add_missing_columns(&mut self) -> Done {
        if !self.missing.is_empty() && !self.is_own().await? {
            return Err(lacks_column(self.database, &self.missing[0].0).into());
        }
        for definition in self.take_missing_definitions()? {
            self.run(format!("ALTER TABLE {} ADD COLUMN {definition}", self.name)).await?;
        }
        Ok(())
    }

    /// Fails if the key could match several rows. A view has no index to tell by.
    pub async fn check_key(&self) -> Done {
        let is_unique = r#"
            SELECT relkind NOT IN ('r', 'p') OR EXISTS (
                SELECT FROM pg_index
                WHERE indrelid = pg_class.oid AND indisunique AND indisvalid AND indpred IS NULL
                AND (indkey::int2[])[0:indnkeyatts - 1] <@ ARRAY(
                    SELECT attnum FROM pg_attribute
                    WHERE attrelid = pg_class.oid AND '"' || replace(attname, '"', '""') || '"' = ANY ($2::text[])
                )
            ) FROM pg_class WHERE oid = to_regclass($1)"#;
        if self.key.is_empty() || self.client.query_one(is_unique, &[&self.name, &self.key]).await?.get(0) {
            return Ok(());
        }
        Err(lacks_key(self.database).into())
    }

    /// Deletes every row. Other writers wait until the transaction ends, and readers do not.
    pub async fn empty(&self) -> Done {
        if !self.is_own().await? {
            return Err(not_own_table(self.database).into());
        }
        let empty = format!("LOCK TABLE {0} IN SHARE ROW EXCLUSIVE MODE; DELETE FROM {0}", self.name);
        Ok(self.client.batch_execute(&empty).await?)
    }

    async fn run(&self, sql: String) -> Done<i64> {
        Ok(self.client.execute(&sql, &[]).await? as i64)
    }

    /// Runs an `INSERT` or a `DELETE` of the table as `own`, which has a key.
    async fn run_tallied(&self, sql: String) -> Done<Tally> {
        let hash = key_hash(&self.key.iter().map(|column| format!("own.{column}")).collect::<Vec<_>>());
        let tally =
            format!("WITH done AS ({sql} RETURNING {hash} AS hash) SELECT count(*), coalesce(sum(hash), 0) FROM done");
        let row = self.client.query_one(&tally, &[]).await?;
        Ok(Tally { rows: row.get(0), sum: row.get(1) })
    }

    async fn copy(&self, table: &str, columns: &[String], text: impl Stream<Item = Result<Bytes>>) -> Done<i64> {
        let copy = format!("COPY {table} ({}) FROM STDIN (FORMAT csv, NULL '\\N')", columns.join(", "));
        let mut sink = pin!(self.client.copy_in(&copy).await?);
        let mut text = pin!(text);
        while let Some(piece) = text.next().await {
            sink.send(piece?).await?;
        }
        Ok(sink.finish().await? as i64)
    }

    /// Puts rows into a table that lasts for the transaction, in which `_weir_order` numbers them.
    async fn stage(&self, table: &str, columns: &[String], text: impl Stream<Item = Result<Bytes>>) -> Done {
        let create = format!(
            "DROP TABLE IF EXISTS pg_temp.{table};
             CREATE TEMP TABLE {table} ON COMMIT DROP AS SELECT {} FROM {} LIMIT 0;
             ALTER TABLE {table} ADD _weir_order bigserial",
            columns.join(", "),
            self.name
        );
        self.client.batch_execute(&create).await?;
        self.copy(table, columns, text).await?;
        self.run(format!("ANALYZE {table} ({})", self.key.join(", "))).await?;
        Ok(())
    }

    fn same_key(&self, one: &str, other: &str) -> String {
        self.key.iter().map(|column| format!("{one}.{column} = {other}.{column}")).collect::<Vec<_>>().join(" AND ")
    }

    /// Upserts the `rows` of a query, which has these `columns`.
    async fn upsert(&self, columns: &[String], rows: &str) -> Done<Tally> {
        let name = &self.name;
        let same_key = self.same_key("own", "new");
        let others = columns.iter().filter(|column| !self.key.contains(column));
        let updates = others.map(|column| format!("{column} = new.{column}")).collect::<Vec<_>>().join(", ");
        if !updates.is_empty() {
            self.run(format!("UPDATE {name} own SET {updates} FROM ({rows}) new WHERE {same_key}")).await?;
        }
        let columns = columns.join(", ");
        self.run_tallied(format!(
            "INSERT INTO {name} AS own ({columns}) OVERRIDING SYSTEM VALUE SELECT {columns} FROM ({rows}) new
             WHERE NOT EXISTS (SELECT FROM {name} own WHERE {same_key})"
        ))
        .await
    }

    /// Appends or upserts. Of rows with one key, the last stays.
    ///
    /// With no key, a row adds the id of its transaction to the checksum, which costs nothing for each row.
    pub async fn add(&self, text: impl Stream<Item = Result<Bytes>>) -> Done<Tally> {
        if self.key.is_empty() {
            let rows = self.copy(&self.name, &self.columns, text).await?;
            let transaction: i64 = self.client.query_one("SELECT txid_current() % 4294967296", &[]).await?.get(0);
            return Ok(Tally { rows, sum: rows.wrapping_mul(transaction) });
        }
        self.stage("_weir_new", &self.columns, text).await?;
        let key = self.key.join(", ");
        let newest = format!("SELECT DISTINCT ON ({key}) * FROM _weir_new ORDER BY {key}, _weir_order DESC");
        self.upsert(&self.columns, &newest).await
    }

    pub async fn change(&self, rows: &[NumberedRows]) -> Done<Tally> {
        let mut tally = Tally::default();
        if rows.iter().any(|rows| rows.operation == Operation::Delete) {
            self.stage("_weir_gone", &self.key, pieces(rows, Operation::Delete)).await?;
            let same_key = self.same_key("own", "gone");
            let delete = format!("DELETE FROM {} own USING _weir_gone gone WHERE {same_key}", self.name);
            tally += self.run_tallied(delete).await?.negated();
        }
        if rows.iter().any(|rows| rows.operation == Operation::Insert) {
            tally += self.add(pieces(rows, Operation::Insert)).await?;
        }
        Ok(tally)
    }

    /// Creates the undo table. It gets the `open` rows themselves, with NULL for `_weir_stood`, and the rows that
    /// they are about to touch, with `true`.
    pub async fn save_undo(&self, open: &[NumberedRows]) -> Done {
        let undo = self.database.name(UNDO_TABLE_PREFIX);
        let name = &self.name;
        let columns = self.columns.join(", ");
        self.run(format!("CREATE TABLE {undo} AS SELECT NULL::boolean AS _weir_stood, {columns} FROM {name} LIMIT 0"))
            .await?;
        self.copy(&undo, &self.columns, pieces(open, Operation::Insert)).await?;
        if !self.key.is_empty() {
            self.stage("_weir_gone", &self.key, pieces(open, Operation::Delete)).await?;
            let key = self.key.join(", ");
            self.run(format!(
                "INSERT INTO {undo} SELECT true, {columns} FROM {name}
                 WHERE ({key}) IN (SELECT {key} FROM {undo} UNION ALL SELECT {key} FROM _weir_gone)"
            ))
            .await?;
        }
        Ok(())
    }

    /// Undoes the open rows of the last write, if it had any. Returns how many rows that adds to the table.
    pub async fn undo(&self) -> Done<i64> {
        let undo = self.database.name(UNDO_TABLE_PREFIX);
        let name = &self.name;
        // The undo table says which columns it has, since the job may have been edited.
        let list =
            "SELECT attname::text FROM pg_attribute WHERE attrelid = to_regclass($1) AND attnum > 1 ORDER BY attnum";
        let columns: Vec<String> =
            self.client.query(list, &[&undo]).await?.iter().map(|it| quoted(it.get(0))).collect();
        if columns.is_empty() {
            return Ok(0);
        }
        let added = if self.key.is_empty() {
            let row = format!("ROW({})::text", columns.join(", "));
            let newest_first = format!(
                "SELECT tableoid, ctid, {row} AS row, row_number() OVER (PARTITION BY {row} ORDER BY age(xmin))
                 FROM {name} WHERE {row} IN (SELECT {row} FROM {undo})"
            );
            let counted = format!("SELECT {row} AS row, count(*) FROM {undo} GROUP BY 1");
            let delete = format!(
                "DELETE FROM {name} WHERE (tableoid, ctid) IN (
                     SELECT tableoid, ctid FROM ({newest_first}) own JOIN ({counted}) came USING (row)
                     WHERE row_number <= count)"
            );
            -self.run(delete).await?
        } else {
            let came = format!(
                "{} AND NOT EXISTS (SELECT FROM {undo} old WHERE old._weir_stood AND {})",
                self.same_key("own", "came"),
                self.same_key("old", "came")
            );
            let removed = self.run(format!("DELETE FROM {name} own USING {undo} came WHERE {came}")).await?;
            self.upsert(&columns, &format!("SELECT * FROM {undo} WHERE _weir_stood")).await?.rows - removed
        };
        self.run(format!("DROP TABLE {undo}")).await?;
        Ok(added)
    }
}
