//! What a server needs of sessions, beside running scripts.

use std::sync::Arc;

use datafusion::arrow::datatypes::SchemaRef;
use datafusion::execution::runtime_env::RuntimeEnv;
use parking_lot::{Mutex, MutexGuard};
use tokio_util::sync::CancellationToken;

use super::{Access, Session};
use crate::catalog::{Catalog, Definition};
use crate::page::Sheet;
use crate::runtime::Shared;
use crate::sql::Statement;
use crate::{Options, Result, ResultKind, Script};

impl Session {
    /// A session on the same warehouse and in the same memory limit, with a schema and a time zone of its own.
    pub(crate) fn sibling(&self, options: Options, access: Access) -> Result<Self> {
        let catalog = Arc::new(Mutex::new(Catalog::open(options.warehouse.clone(), options.check_only)?));
        let (shared, state) = (Shared::new(options), Arc::new(Mutex::new(self.state())));
        let (seen_columns, running, started) = Default::default();
        Ok(Self { shared, catalog, state, access, seen_columns, running, started, ..self.clone() })
    }

    /// This session, remembering nothing of the inputs that it has read.
    pub(crate) fn afresh(&self) -> Self {
        let options = Options { memory_limit: Some(self.shared.memory_limit), ..self.options().clone() };
        // The process's metrics are of its jobs.
        let shared = metrics::with_local_recorder(&metrics::NoopRecorder, || Shared::new(options));
        Self { shared, ..self.clone() }
    }

    pub(crate) fn options(&self) -> &Options {
        &self.shared.options
    }

    pub(crate) fn catalog(&self) -> MutexGuard<'_, Catalog> {
        self.catalog.lock()
    }

    pub(crate) fn memory(&self) -> Arc<RuntimeEnv> {
        self.state().runtime_env().clone()
    }

    /// What is cancelled once a script has started its streams, or has ended well.
    pub(crate) fn started(&self) -> CancellationToken {
        self.started.clone()
    }

    /// The tables, streams and views of every schema that it may read.
    pub(crate) fn visible(&self) -> Result<Vec<Definition>> {
        let (grants, all) = (self.grants()?, self.catalog.lock().all_definitions()?);
        let is_granted =
            |it: &Definition| grants.as_ref().is_none_or(|all| all.contains(&(it.schema.clone(), it.name.clone())));
        Ok(all.into_iter().filter(is_granted).collect())
    }

    /// Fails if the query of `view` cannot be planned.
    pub(crate) async fn plan_view(&self, view: Definition) -> Result<()> {
        self.planning(&view.origin.clone(), move |resolver| resolver.view(&view).map(drop)).await
    }

    /// The columns of the rows that one statement gives, if it gives any. No query is run.
    pub(crate) async fn columns(&self, script: Script) -> Result<Option<SchemaRef>> {
        match script.parse(&self.options().variables)?.pop() {
            Some((Statement::Query(query, _), origin)) => {
                let planned = self.planning(&origin, |resolver| resolver.planner().query(query)).await;
                let (plan, names) = planned.map_err(|error| self.discreet(error))?;
                Ok(Some(Sheet::new(plan.schema().as_arrow(), &names, ResultKind::Bounded).schema))
            }
            Some((Statement::Show(_) | Statement::Describe(_) | Statement::Explain { .. }, _)) => {
                Ok(Some(self.query(script).await?.schema().clone()))
            }
            _ => Ok(None),
        }
    }
}
