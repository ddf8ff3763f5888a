//! One client: its session, and what each of its statements comes to.

use std::collections::HashMap;
use std::sync::{Arc, OnceLock};

use datafusion::arrow::datatypes::SchemaRef;
use datafusion::common::ScalarValue;
use datafusion::physical_plan::stream::RecordBatchReceiverStream;
use datafusion::prelude::DataFrame;
use futures::{StreamExt, TryStreamExt, stream};
use parking_lot::Mutex;
use pgwire::api::Type;
use tokio_util::sync::CancellationToken;
use tokio_util::task::AbortOnDropHandle;

use super::Port;
use super::catalog::PgCatalog;
use super::login::Attempt;
use super::request::{Kind, PUBLIC, Request};
use super::rows::{Table, plain};
use crate::catalog::Catalog;
use crate::session::{Access, text_table};
use crate::sql::{Statement, TableName, Target};
use crate::{Error, Mode, Options, Result, Script, Session};

pub struct Connection {
    pub port: Arc<Port>,
    pub attempt: Mutex<Option<Attempt>>,
    /// The types of the columns that each prepared statement was said to give.
    pub told: Mutex<HashMap<String, Vec<Type>>>,
    client: OnceLock<Client>,
    /// What a cancel request stops: the statements under way, which are several where portals are open.
    running: Mutex<CancellationToken>,
}

/// Who has logged in.
pub struct Client {
    name: String,
    access: Access,
    key: (i32, i32),
    session: Session,
    catalog: Mutex<Option<Arc<PgCatalog>>>,
}

impl Connection {
    pub fn new(port: Arc<Port>) -> Arc<Self> {
        Arc::new(Self {
            port,
            attempt: Mutex::default(),
            told: Mutex::default(),
            client: OnceLock::new(),
            running: Mutex::default(),
        })
    }

    pub fn log_in(&self, name: &str, access: Access, key: (i32, i32)) -> Result<()> {
        let owner = &self.port.logins.session;
        let options = Options { mode: Mode::Batch, board: None, state: None, fresh: false, ..owner.options().clone() };
        let session = owner.sibling(options, access.clone())?;
        let _ = self.client.set(Client { name: name.to_owned(), access, key, session, catalog: Mutex::default() });
        Ok(())
    }

    fn client(&self) -> Result<&Client> {
        self.client.get().ok_or_else(|| Error::new("log in first"))
    }

    pub fn cancellation(&self) -> CancellationToken {
        self.running.lock().clone()
    }

    /// Does `work` on the threads of the queries, unless it is cancelled.
    pub async fn apart<T: Send + 'static>(&self, work: impl Future<Output = Result<T>> + Send + 'static) -> Result<T> {
        let task = AbortOnDropHandle::new(self.port.queries.0.spawn(work));
        self.cancellation().run_until_cancelled(task).await.ok_or_else(Error::interrupted)??
    }

    pub fn cancel(&self) {
        std::mem::take(&mut *self.running.lock()).cancel();
    }

    /// The columns of the rows that `request` gives, if any.
    pub async fn describe(&self, request: &Request, values: &[ScalarValue]) -> Result<Option<SchemaRef>> {
        let client = self.client()?;
        Ok(match request.kind {
            Kind::Weir => client.session.afresh().columns(client.script(request, values)?).await?.map(|it| plain(&it)),
            Kind::Catalog => Some(client.plan_of_catalog(request, values).await?.schema().inner().clone()),
            Kind::Setting(name, _) => Some(text_table([name], [])?.schema()),
            _ => None,
        })
    }

    /// Runs `request`, up to its first rows if it gives any.
    pub async fn run(
        &self,
        request: &Request,
        values: &[ScalarValue],
        is_in_transaction: bool,
    ) -> Result<Option<Table>> {
        let client = self.client()?;
        Ok(match request.kind {
            Kind::Weir => return self.run_own(client.script(request, values)?, is_in_transaction).await,
            Kind::Catalog => {
                let plan = client.plan_of_catalog(request, values).await?;
                let schema = plan.schema().inner().clone();
                let (mut batches, mut relay) =
                    (plan.execute_stream().await?, RecordBatchReceiverStream::builder(schema.clone(), 1));
                let sender = relay.tx();
                relay.spawn(async move {
                    while let Some(batch) = batches.next().await
                        && sender.send(batch).await.is_ok()
                    {}
                    Ok(())
                });
                Some(Table { schema, batches: relay.build().err_into().boxed() })
            }
            Kind::Setting(name, value) => {
                let batch = text_table([name], [[value.to_owned()]])?;
                Some(Table { schema: batch.schema(), batches: stream::iter([Ok(batch)]).boxed() })
            }
            _ => None,
        })
    }

    async fn run_own(&self, script: Script, is_in_transaction: bool) -> Result<Option<Table>> {
        let (client, views) = (self.client()?, &self.port.views);
        let (session, mut statements) = (client.session.afresh(), script.parse(&client.session.options().variables)?);
        let (Some((statement, _)), []) = (statements.pop(), &statements[..]) else {
            return Err(Error::new("one statement is needed here"));
        };
        session.check_allowed(&statement)?;
        if is_in_transaction && statement.has_effects() {
            return Err(Error::new("weir has no transactions, so this could not be rolled back")
                .with_help("turn autocommit on"));
        }
        let schema = session.catalog().current_schema().to_owned();
        let qualified = |name| Catalog::qualify(&TableName::of(name)?, &schema);
        let dropped = match &statement {
            Statement::Create(create) if create.materialized => {
                return views.create(create, script, &schema).await.map(|()| None);
            }
            Statement::Create(create) if create.or_replace => vec![qualified(&create.name)?],
            Statement::Insert(insert) if let Target::Table(name) = &insert.target => {
                views.has(&qualified(name)?).map(|_| Vec::new())?
            }
            Statement::Drop { names, .. } => names.iter().map(qualified).collect::<Result<_>>()?,
            Statement::DropSchema { name, cascade: true, .. } => {
                let objects = session.visible()?.into_iter().map(|it| (it.schema, it.name));
                objects.filter(|(schema, _)| *schema == name.value.to_lowercase()).collect()
            }
            _ => Vec::new(),
        };
        views.try_out(&dropped, &script, &schema).await?;
        for name in &dropped {
            if views.has(name)? {
                views.end(name).await?;
            }
        }
        let mut run = session.run([script]);
        let Some(mut rows) = run.try_next().await? else { return Ok(None) };
        rows.run = Some(Box::new(run));
        Ok(Some(Table {
            schema: plain(rows.schema()),
            batches: rows.map_err(move |error| session.discreet(error)).boxed(),
        }))
    }
}

impl Client {
    fn script(&self, request: &Request, values: &[ScalarValue]) -> Result<Script> {
        let has_public = self.session.catalog().schemas()?.iter().any(|schema| schema == PUBLIC);
        let script = Script::from(request.text(values, has_public)?);
        Ok(if self.access == Access::Admin { script } else { script.without_variables() })
    }

    async fn plan_of_catalog(&self, request: &Request, values: &[ScalarValue]) -> Result<DataFrame> {
        let old = self.catalog.lock().clone();
        let catalog = PgCatalog::current(old, &self.session.afresh(), &self.name).await?;
        *self.catalog.lock() = Some(catalog.clone());
        catalog.plan(&request.text(values, false)?).await
    }
}

impl Drop for Connection {
    fn drop(&mut self) {
        self.client.get().map(|client| self.port.connections.lock().remove(&client.key));
    }
}
