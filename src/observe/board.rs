//! The status of jobs and queries, for the dashboard. Jobs put copies here, so that no reader can hold them back.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use datafusion::arrow::array::RecordBatch;
use parking_lot::Mutex;
use serde::Serialize;

use super::Summary;
use crate::catalog::{Entry, Table};
use crate::formats::html::Sheet;
use crate::operators::StateSize;
use crate::planner::NodeMetrics;
use crate::secret::hide_secrets;
use crate::sql::Origin;

/// For how long after the board was last read jobs keep their rows on it up to date.
const READER_TIMEOUT: Duration = Duration::from_secs(3);

/// How many queries that have ended stay on the board.
const MAX_ENDED_QUERIES: usize = 12;

/// Where sessions put their latest results and metrics, for a [`Dashboard`](crate::Dashboard). Clones share it.
#[derive(Clone, Debug, Default)]
pub struct Board(Arc<Mutex<BoardState>>);

#[derive(Debug, Default)]
struct BoardState {
    queries: BTreeMap<u64, QueryStatus>,
    jobs: BTreeMap<u64, JobMetrics>,
    /// The definition that each table had when a statement began to fill it, by its schema and its name.
    definitions: BTreeMap<(String, String), Entry>,
    last_id: u64,
    looked_at: Option<Instant>,
}

#[derive(Clone, Debug, Serialize)]
pub struct QueryStatus {
    pub title: String,
    pub sql: String,
    /// The schema and the name of the table that it fills.
    #[serde(skip)]
    pub table: Option<(String, String)>,
    /// What that table was then. Its name may since have been given to another.
    #[serde(skip)]
    pub definition: Option<Entry>,
    #[serde(skip)]
    pub sheet: Sheet,
    /// Counts the changes of `sheet`.
    pub version: u64,
    pub is_running: bool,
    /// Why it has stopped, if it is a view that failed.
    pub failure: Option<String>,
    pub pipeline: Option<NodeMetrics>,
}

#[derive(Clone, Debug, Serialize)]
pub struct JobMetrics {
    pub name: String,
    /// When these were taken, in microseconds since 1970, as are the other times.
    pub at: i64,
    pub summary: Summary,
    pub streams: Vec<StreamMetrics>,
    pub state: StateSize,
    /// The last checkpoint that this run has completed.
    pub checkpoint: Option<CheckpointMetrics>,
    pub rejects: Vec<serde_json::Value>,
}

#[derive(Clone, Debug, Serialize)]
pub struct CheckpointMetrics {
    pub at: i64,
    pub seconds: f64,
    /// All that it needs on disk.
    pub total_bytes: u64,
    /// What it added to the checkpoint before it.
    pub written_bytes: u64,
}

#[derive(Clone, Debug, Serialize)]
pub struct StreamMetrics {
    pub name: String,
    pub watermark: Option<i64>,
    /// The input that holds the watermark back.
    pub slowest_input: Option<Arc<str>>,
}

impl Board {
    /// A number for a query or a job.
    pub(crate) fn new_id(&self) -> u64 {
        let mut contents = self.0.lock();
        contents.last_id += 1;
        contents.last_id
    }

    pub(crate) fn add_query(&self, mut query: QueryStatus) -> u64 {
        let id = self.new_id();
        let BoardState { queries, definitions, .. } = &mut *self.0.lock();
        query.definition = query.table.as_ref().and_then(|table| definitions.get(table)).cloned();
        let ended: Vec<u64> = queries.iter().filter(|(_, it)| !it.is_running).map(|(id, _)| *id).collect();
        for old in ended.iter().rev().skip(MAX_ENDED_QUERIES) {
            queries.remove(old);
        }
        // The new query replaces the ended queries that filled the same table.
        queries.retain(|_, it| it.is_running || it.table.is_none() || it.table != query.table);
        queries.insert(id, query);
        id
    }

    pub(crate) fn update_query(&self, id: u64, change: impl FnOnce(&mut QueryStatus)) {
        if let Some(query) = self.0.lock().queries.get_mut(&id) {
            change(query);
        }
    }

    pub(crate) fn forget_table(&self, table: &(String, String)) {
        self.0.lock().queries.retain(|_, query| query.table.as_ref() != Some(table));
    }

    /// A statement has changed `table`, so the queries that once filled it no longer show its rows. `filled` is its
    /// definition, if that statement fills it.
    pub(crate) fn table_changed(&self, table: (String, String), filled: Option<Entry>) {
        let mut contents = self.0.lock();
        contents.queries.retain(|_, query| query.is_running || query.table.as_ref() != Some(&table));
        match filled {
            Some(definition) => contents.definitions.insert(table, definition),
            None => contents.definitions.remove(&table),
        };
    }

    pub(crate) fn set_failure(&self, table: &(String, String), cause: Option<String>) {
        for query in self.0.lock().queries.values_mut().filter(|query| query.table.as_ref() == Some(table)) {
            query.failure = cause.clone();
        }
    }

    pub(crate) fn set_job(&self, id: u64, metrics: JobMetrics) {
        self.0.lock().jobs.insert(id, metrics);
    }

    pub(crate) fn remove_job(&self, id: u64) {
        self.0.lock().jobs.remove(&id);
    }

    /// Whether a running query writes `table`.
    pub(crate) fn is_filling(&self, table: &(String, String)) -> bool {
        self.0.lock().queries.values().any(|query| query.is_running && query.table.as_ref() == Some(table))
    }

    pub(crate) fn is_looked_at(&self) -> bool {
        self.0.lock().looked_at.is_some_and(|at| at.elapsed() < READER_TIMEOUT)
    }

    /// A copy of all that is on it, by id.
    pub(crate) fn look(&self) -> (BTreeMap<u64, QueryStatus>, BTreeMap<u64, JobMetrics>) {
        let mut contents = self.0.lock();
        contents.looked_at = Some(Instant::now());
        (contents.queries.clone(), contents.jobs.clone())
    }
}

impl QueryStatus {
    /// The query at `origin`, which fills `table` or else prints.
    pub fn new(origin: &Origin, table: Option<&Table>, sheet: Sheet) -> Self {
        Self {
            title: table.map_or_else(|| origin.label(), |table| table.name.clone()),
            sql: hide_secrets(&origin.text()).into(),
            table: table.and_then(|table| Some((table.schema_name.clone()?, table.name.clone()))),
            definition: None,
            sheet,
            version: 0,
            is_running: true,
            failure: None,
            pipeline: None,
        }
    }

    pub fn set_rows(&mut self, rows: Vec<RecordBatch>, open: Vec<RecordBatch>, is_partial: bool) {
        self.sheet.rows = rows;
        self.sheet.open = open;
        self.sheet.is_partial = is_partial;
        self.version += 1;
    }
}
