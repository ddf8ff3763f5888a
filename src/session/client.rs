//! What a server needs of sessions, beside running scripts.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use datafusion::arrow::datatypes::SchemaRef;
use datafusion::execution::runtime_env::RuntimeEnv;
use parking_lot::{Mutex, MutexGuard};
use tokio_util::sync::CancellationToken;

use super::{Access, Session, state};
use crate::catalog::{Catalog, Definition};
use crate::formats::html::Sheet;
use crate::sql::{ObjectKind, Statement, TableName, Target};
use crate::types::UTC;
use crate::{Options, Result, ResultKind, Script};

impl Session {
    /// A session on the same warehouse and in the same memory limit, with a schema and a time zone of its own.
    pub(crate) fn sibling(&self, options: Options, access: Access) -> Result<Self> {
        let catalog = Arc::new(Mutex::new(Catalog::open(options.warehouse.clone(), options.check_only)?));
        let context = self.context.sibling(options);
        let state = Arc::new(Mutex::new(self.state()));
        let (seen_columns, running, started) = Default::default();
        Ok(Self { context, catalog, state, access, seen_columns, running, started, ..self.clone() })
    }

    /// This session, remembering nothing of the inputs that it has read.
    pub(crate) fn without_caches(&self) -> Self {
        // The process's metrics are of its jobs.
        let context =
            metrics::with_local_recorder(&metrics::NoopRecorder, || self.context.sibling(self.options().clone()));
        Self { context, rows_written: Arc::default(), ..self.clone() }
    }

    /// A session that only plans its statements, on a copy of this one's catalog.
    pub(crate) fn trial(&self) -> Result<Self> {
        let options = Options { check_only: true, ..self.options().clone() };
        let trial = metrics::with_local_recorder(&metrics::NoopRecorder, || self.sibling(options, Access::Owner))?;
        let schema = self.catalog().current_schema().to_owned();
        // A schema that has been dropped leaves the default one in use.
        let _ = trial.catalog().use_schema(&schema);
        trial.catalog().later_schemas = self.catalog().later_schemas.clone();
        for definition in self.temporary_definitions()? {
            trial.catalog().put(&definition, None, || Ok(()))?;
        }
        Ok(trial)
    }

    pub(crate) fn temporary_definitions(&self) -> Result<Vec<Definition>> {
        let mut definitions = self.catalog().definitions(crate::catalog::DEFAULT_SCHEMA)?;
        definitions.retain(|definition| definition.create.temporary);
        Ok(definitions)
    }

    /// How many rows its bounded statements have written since [`without_caches`](Self::afresh).
    pub(crate) fn rows_written(&self) -> usize {
        self.rows_written.load(Relaxed)
    }

    pub(crate) fn memory_limit(&self) -> u64 {
        self.context.memory_limit
    }

    pub(crate) fn time_zone(&self) -> String {
        self.state().config_options().execution.time_zone.as_deref().unwrap_or(UTC).to_owned()
    }

    pub(crate) fn set_time_zone(&self, zone: &str) -> Result<()> {
        if self.time_zone() != zone {
            let changed = state::in_time_zone(&self.state(), zone)?;
            *self.state.lock() = Arc::new(changed);
        }
        Ok(())
    }

    /// Has clients' queries of a materialized view fail with the `cause` for which it stopped. `None` lets them again.
    pub(crate) fn set_view_failure(&self, view: &(String, String), cause: Option<String>) {
        let mut failures = self.view_failures.lock();
        match cause {
            Some(cause) => failures.insert(view.clone(), cause),
            None => failures.remove(view),
        };
    }

    /// Tells the dashboard which tables `statement` has changed, so that it shows no rows that they no longer have.
    pub(super) fn note_changed_tables(&self, statement: &Statement) {
        let Some(board) = &self.owner_board else { return };
        let (names, fills) = match statement {
            _ if self.options().check_only => return,
            Statement::Create(create) if !create.temporary => {
                (std::slice::from_ref(&create.name), create.kind == ObjectKind::Table && create.query.is_some())
            }
            Statement::Insert(insert) if let Target::Table(name) = &insert.target => (std::slice::from_ref(name), true),
            Statement::Drop { names, .. } => (&names[..], false),
            _ => return,
        };
        let catalog = self.catalog();
        let qualified =
            |name| Catalog::qualify(&catalog.search(&TableName::of(name).ok()?).ok()?, catalog.current_schema()).ok();
        for (schema, name) in names.iter().filter_map(qualified) {
            let filled = if fills { catalog.find(&schema, &name, false).ok().flatten() } else { None };
            board.table_changed((schema, name), filled.map(|definition| definition.entry));
        }
    }

    pub(crate) fn options(&self) -> &Options {
        &self.context.options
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
        let grants = self.grants()?;
        let all = self.catalog.lock().all_definitions()?;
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
                let (plan, names) = planned.map_err(|error| self.redact_for_role(error))?;
                Ok(Some(Sheet::new(plan.schema().as_arrow(), &names, ResultKind::Bounded).schema))
            }
            Some((Statement::Show(_) | Statement::Describe(_) | Statement::Explain { .. }, _)) => {
                Ok(Some(self.query(script).await?.schema().clone()))
            }
            _ => Ok(None),
        }
    }
}
