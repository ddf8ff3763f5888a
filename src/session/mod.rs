//! The library's front door: a catalog, and scripts that run in it.

mod resolve;
mod runner;
mod state;

use std::sync::Arc;

use datafusion::execution::SessionState;
use futures::StreamExt;
use parking_lot::Mutex;
use tokio::sync::mpsc;
use tokio_util::task::AbortOnDropHandle;

use self::resolve::Resolver;
use crate::catalog::Catalog;
use crate::runtime::Shared;
use crate::sql::Origin;
use crate::{Error, Options, Result, Rows, Run, Script, Summary};

/// A catalog of tables and streams, and the means to run SQL on them. Clones share both.
///
/// Its work runs on the tokio runtime that it is used from.
#[derive(Clone, Debug)]
pub struct Session {
    shared: Arc<Shared>,
    catalog: Arc<Mutex<Catalog>>,
    state: Arc<Mutex<Arc<SessionState>>>,
}

impl Session {
    /// Opens a session.
    pub fn new(options: Options) -> Result<Self> {
        let state = Arc::new(Mutex::new(Arc::new(state::build(&options)?)));
        Ok(Self { shared: Shared::new(options), catalog: Arc::default(), state })
    }

    /// Runs the statements of `scripts` in order.
    ///
    /// Streaming queries start together: at the end, or before a later statement that reads data.
    pub fn run(&self, scripts: impl IntoIterator<Item = Script>) -> Run {
        let (sender, queries) = mpsc::channel(1);
        let task = tokio::spawn(runner::run(self.clone(), scripts.into_iter().collect(), sender));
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
        self.shared.stop.cancel();
    }

    /// What the session has done so far.
    pub fn summary(&self) -> Summary {
        self.shared.observer.summary()
    }

    /// Does `work` where it may block, as finding a table's columns can.
    async fn planning<T: Send + 'static>(
        &self,
        origin: &Origin,
        work: impl FnOnce(&Resolver) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let (session, mentions) = (self.clone(), origin.mentions());
        let task = tokio::task::spawn_blocking(move || {
            work(&Resolver { session: &session, state: &session.state(), mentions })
        });
        self.until_stopped(async { task.await? }).await
    }

    async fn until_stopped<T>(&self, work: impl Future<Output = Result<T>>) -> Result<T> {
        self.shared.stop.run_until_cancelled(work).await.unwrap_or_else(|| Err(Error::interrupted()))
    }

    fn state(&self) -> Arc<SessionState> {
        self.state.lock().clone()
    }
}
