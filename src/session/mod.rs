//! The library's front door: a catalog, and scripts that run in it.

mod access;
mod check;
mod client;
mod constants;
mod define;
mod describe;
mod discover;
mod feed_columns;
mod pending_query;
mod resolve;
mod resume;
mod runner;
mod samples;
mod show;
mod sink;
mod state;
mod status;
mod text_ordering;

mod write;

use std::sync::Arc;

use datafusion::execution::SessionState;
use futures::StreamExt;
use parking_lot::Mutex;
use tokio::sync::mpsc;
use tokio_util::sync::CancellationToken;
use tokio_util::task::AbortOnDropHandle;

pub(crate) use self::access::Access;
use self::feed_columns::FeedColumns;
use self::resolve::Resolver;
pub(crate) use self::show::text_table;
use crate::catalog::{Catalog, Table};
use crate::connectors::sink::SinkId;
use crate::context::RuntimeContext;
use crate::sql::Origin;
use crate::{Error, Options, Result, Rows, Run, Script, Summary};

/// A catalog of tables and streams, and the means to run SQL on them. Clones share both.
///
/// Its work runs on the tokio runtime that it is used from.
#[derive(Clone, Debug)]
pub struct Session {
    context: Arc<RuntimeContext>,
    catalog: Arc<Mutex<Catalog>>,
    state: Arc<Mutex<Arc<SessionState>>>,
    /// The columns of the tables that statements have read.
    seen_columns: Arc<Mutex<std::collections::BTreeSet<String>>>,
    /// [`Self::run`] gives each run of scripts a clone of the session with a new scope.
    script: Arc<ScriptScope>,
    /// What the next [`stop`](Self::stop) cancels.
    running: Arc<Mutex<CancellationToken>>,
    /// Cancelled once a script has started its streams, or has ended well.
    started: CancellationToken,
    access: Access,
    rows_written: Arc<std::sync::atomic::AtomicUsize>,
    /// The dashboard's, which a server's clients share though they show nothing on it.
    owner_board: Option<crate::Board>,
    /// Why each materialized view of a server that has failed did so, by its schema and its name.
    view_failures: Arc<Mutex<std::collections::BTreeMap<(String, String), String>>>,
}

/// What lasts for one run of scripts.
#[derive(Debug, Default)]
struct ScriptScope {
    stop: CancellationToken,
    /// The tables that the checkpoint has written, which `CREATE OR REPLACE` must not empty.
    resumed_sinks: Mutex<Vec<SinkId>>,
    /// The tables of the current statement whose columns were inferred from a sample.
    sampled: Mutex<Vec<Arc<Table>>>,
    /// The views and the columns of the tables that the current statement reads, as text. Checkpoints store a digest.
    definitions: Mutex<std::collections::BTreeSet<String>>,
    /// The columns of the feeds that declare none.
    feed_columns: Arc<FeedColumns>,
}

impl Session {
    /// Opens a session.
    pub fn new(options: Options) -> Result<Self> {
        if options.cluster.is_some() && !cfg!(feature = "cluster") {
            return Err(crate::missing_feature("cluster"));
        }
        if let Some(state) = &options.state {
            crate::checkpoint::CheckpointLocation::check(state)?;
        }
        let catalog = Catalog::open(options.warehouse.clone(), options.check_only)?;
        let context = RuntimeContext::new(options);
        Ok(Self {
            state: Arc::new(Mutex::new(Arc::new(state::build(&context)?))),
            owner_board: context.options.board.clone(),
            context,
            catalog: Arc::new(Mutex::new(catalog)),
            seen_columns: Arc::default(),
            script: Arc::default(),
            running: Arc::default(),
            started: CancellationToken::new(),
            access: Access::Owner,
            rows_written: Arc::default(),
            view_failures: Arc::default(),
        })
    }

    /// Runs the statements of `scripts` in order.
    ///
    /// Streaming queries start together: at the end, or before a later statement that reads data.
    pub fn run(&self, scripts: impl IntoIterator<Item = Script>) -> Run {
        let (sender, queries) = mpsc::channel(1);
        let scope = ScriptScope { stop: self.running.lock().clone(), ..ScriptScope::default() };
        let session = Self { script: Arc::new(scope), ..self.clone() };
        let task = tokio::spawn(runner::run(session, scripts.into_iter().collect(), sender));
        Run { queries, _task: AbortOnDropHandle::new(task) }
    }

    /// Runs `script`, and gives the rows of its first query.
    pub async fn query(&self, script: impl Into<Script>) -> Result<Rows> {
        let mut run = self.run([script.into()]);
        let mut rows = run.next().await.ok_or_else(|| Error::new("the script has no query"))??;
        rows.run = Some(Box::new(run));
        Ok(rows)
    }

    /// Runs `script` to its end, for its effects. Its queries are ended as they start.
    pub async fn execute(&self, script: impl Into<Script>) -> Result<()> {
        let mut run = self.run([script.into()]);
        while run.next().await.transpose()?.is_some() {}
        Ok(())
    }

    /// Ends what is running. An endless job finishes the rows that it has, and succeeds; other work
    /// fails with an error that [`is_interrupted`](Error::is_interrupted).
    pub fn stop(&self) {
        std::mem::take(&mut *self.running.lock()).cancel();
    }

    /// The names that a statement might use: of schemas, tables, streams and views, their columns, and functions.
    pub fn names(&self) -> Vec<String> {
        let catalog = self.catalog.lock();
        let mut names = catalog.schemas().unwrap_or_default();
        for definition in catalog.definitions(catalog.current_schema()).unwrap_or_default() {
            names.extend(definition.create.columns.iter().map(|column| column.name().value.clone()));
            names.push(definition.name);
        }
        names.extend(self.seen_columns.lock().iter().cloned());
        names.extend(crate::sql::function_names().into_iter().map(str::to_owned));
        names
    }

    /// What the session has done so far.
    pub fn summary(&self) -> Summary {
        self.context.observer.summary()
    }

    /// Does `work` where it may block, as finding a table's columns can.
    async fn planning<T: Send + 'static>(
        &self,
        origin: &Origin,
        work: impl FnOnce(&Resolver) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let session = self.clone();
        let mentions = origin.mentions();
        let schema = self.catalog.lock().current_schema().to_owned();
        let task = tokio::task::spawn_blocking(move || {
            work(&Resolver { session: &session, state: &session.state(), mentions, schema, views: Vec::new() })
        });
        self.until_stopped(async { task.await? }).await
    }

    async fn until_stopped<T>(&self, work: impl Future<Output = Result<T>>) -> Result<T> {
        self.script.stop.run_until_cancelled(work).await.unwrap_or_else(|| Err(Error::interrupted()))
    }

    fn state(&self) -> Arc<SessionState> {
        self.state.lock().clone()
    }
}
