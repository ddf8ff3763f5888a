//! A client that has logged in: its session and settings, and what each of its statements comes to.

use std::sync::Arc;
use std::time::Duration;

use datafusion::arrow::datatypes::SchemaRef;
use datafusion::physical_plan::stream::RecordBatchReceiverStream;
use datafusion::prelude::DataFrame;
use datafusion::sql::sqlparser::ast::Ident;
use futures::{StreamExt, TryStreamExt, stream};
use parking_lot::Mutex;
use pgwire::api::results::Tag;
use pgwire::error::{ErrorInfo, PgWireResult};
use pgwire::messages::response::TransactionStatus;

use super::catalog::PgCatalog;
use super::command::Command;
use super::parameters::Parameter;
use super::request::{Kind, PUBLIC, Request};
use super::rows::{ResultSet, plain};
use super::settings::{self, Values, parse_time};
use super::transaction::Transaction;
use super::{Port, failure, zone};
use crate::catalog::DEFAULT_SCHEMA;
use crate::session::{Access, text_table};
use crate::sql::Statement;
use crate::types::{parse_zone, sql_identifier};
use crate::{Error, Mode, Options, Result, Script, Session};

pub struct Client {
    pub port: Arc<Port>,
    pub name: String,
    pub access: Access,
    pub session: Session,
    pub transaction: Mutex<Transaction>,
    /// The warnings that have not been sent to the client yet.
    pub warnings: Mutex<Vec<ErrorInfo>>,
    catalog: Mutex<Option<Arc<PgCatalog>>>,
}

pub enum StatementOutcome {
    Rows(ResultSet),
    Done(Tag),
    /// The statement has changed what other clients see.
    Changed(Tag),
}

impl Client {
    /// `asked` are the settings that came with the login.
    pub fn new(port: Arc<Port>, name: &str, access: Access, asked: Values) -> PgWireResult<Self> {
        let owner = &port.logins.session;
        let options = Options { mode: Mode::Batch, board: None, state: None, fresh: false, ..owner.options().clone() };
        let session = owner.sibling(options, access.clone())?;
        let is_admin = access == Access::Admin;
        let mut initial = Values::from([
            (settings::TIME_ZONE, zone::from_weir(&session.time_zone())),
            (settings::SEARCH_PATH, schema_for_client(&session, DEFAULT_SCHEMA)?),
            (settings::IS_SUPERUSER, if is_admin { "on" } else { "off" }.to_owned()),
            (settings::USER, name.to_owned()),
        ]);
        initial.extend(asked);
        let max_statement_time = if is_admin { None } else { *port.role_timeout.lock() };
        let client = Self {
            port,
            name: name.to_owned(),
            access,
            session,
            transaction: Mutex::new(Transaction::new(initial, max_statement_time)),
            warnings: Mutex::default(),
            catalog: Mutex::default(),
        };
        client.check_search_path()?;
        Ok(client)
    }

    pub fn setting(&self, name: &str) -> String {
        self.transaction.lock().get(name)
    }

    /// How long the client may be idle, and the SQLSTATE of the error that then ends its connection.
    pub fn max_idle_time(&self) -> Option<(Duration, &'static str)> {
        let transaction = self.transaction.lock();
        match transaction.status {
            TransactionStatus::Idle => Some((transaction.time(settings::IDLE_TIMEOUT)?, "57P05")),
            _ => Some((transaction.time(settings::IDLE_IN_TRANSACTION_TIMEOUT)?, "25P03")),
        }
    }

    fn warn(&self, message: String) {
        let mut warnings = self.warnings.lock();
        if self.setting(settings::MIN_MESSAGES) != "error" && warnings.iter().all(|old| old.message != message) {
            warnings.push(ErrorInfo::new("WARNING".into(), "01000".into(), message));
        }
    }

    /// The schemas of `search_path` that exist and that the client may see. There is at least one.
    fn schemas(&self, session: &Session, path: &str) -> PgWireResult<Vec<String>> {
        let existing = session.catalog().schemas()?;
        let mut found = Vec::new();
        for name in path.split(',').map(|name| name.trim().trim_matches('"').to_lowercase()) {
            let name = match &*name {
                "$user" => self.name.to_lowercase(),
                PUBLIC if !existing.contains(&name) => DEFAULT_SCHEMA.to_owned(),
                _ => name,
            };
            let is_visible =
                || name == DEFAULT_SCHEMA || session.check_allowed(&Statement::Use(Ident::new(&name))).is_ok();
            if existing.contains(&name) && is_visible() && !found.contains(&name) {
                found.push(name);
            }
        }
        if found.is_empty() {
            let message = format!("search_path is \"{path}\", which names no schema that this role may use");
            return Err(failure("3F000", message).hint("SHOW SCHEMAS lists them").into());
        }
        Ok(found)
    }

    /// Has `session` look names up as `search_path` says.
    pub fn follow_search_path(&self, session: &Session, transaction: &Transaction) -> PgWireResult<()> {
        let mut schemas = self.schemas(session, &transaction.get(settings::SEARCH_PATH))?;
        let mut catalog = session.catalog();
        catalog.later_schemas = schemas.split_off(1);
        Ok(catalog.use_schema(&schemas[0])?)
    }

    fn check_search_path(&self) -> PgWireResult<()> {
        self.follow_search_path(&self.session, &self.transaction.lock())
    }

    /// Parses a statement of weir's and checks that it may run. `session` gets the schema and the zone of the settings.
    pub fn admit(
        &self,
        request: &Request,
        parameters: &[Parameter],
        session: &Session,
        transaction: &Transaction,
    ) -> PgWireResult<(Statement, Script)> {
        transaction.check_not_failed()?;
        let (statement, script) = self.parse(request, parameters)?;
        session.check_allowed(&statement)?;
        if statement.has_effects() {
            transaction.check_writable()?;
        }
        session.set_time_zone(&zone::to_weir(&transaction.get(settings::TIME_ZONE)))?;
        // Once its schema has been dropped, a client can still make or choose another.
        if !matches!(statement, Statement::Use(_) | Statement::CreateSchema { .. } | Statement::DropSchema { .. }) {
            self.follow_search_path(session, transaction)?;
        }
        Ok((statement, script))
    }

    pub fn parse(&self, request: &Request, parameters: &[Parameter]) -> Result<(Statement, Script)> {
        let script = Script::from(request.text(parameters, has_public(&self.session)?)?);
        let script = if self.access == Access::Admin { script } else { script.without_variables() };
        match <[_; 1]>::try_from(script.parse(&self.session.options().variables)?) {
            Ok([(statement, _)]) => Ok((statement, script)),
            Err(_) => Err(Error::new("one statement is needed here")),
        }
    }

    /// The columns of the rows that `request` gives, if any.
    pub async fn describe(&self, request: &Request, parameters: &[Parameter]) -> PgWireResult<Option<SchemaRef>> {
        Ok(match request.kind {
            Kind::Weir if self.parse(request, parameters)?.0.has_effects() => None,
            Kind::Weir => {
                let session = self.session.without_caches();
                let (_, script) = self.admit(request, parameters, &session, &self.transaction.lock())?;
                session.columns(script).await?.map(|schema| plain(&schema))
            }
            Kind::Catalog => Some(self.plan_of_catalog(request, parameters).await?.schema().inner().clone()),
            Kind::Command(Command::Show(name)) => Some(text_table([name], [])?.schema()),
            Kind::Command(_) => None,
        })
    }

    /// Runs `request`, up to its first rows if it gives any.
    pub async fn run(&self, request: &Request, parameters: &[Parameter]) -> PgWireResult<StatementOutcome> {
        match &request.kind {
            Kind::Weir => self.run_statement(request, parameters).await,
            Kind::Command(command) => self.run_command(command, request.tag()).await,
            Kind::Catalog => {
                let plan = self.plan_of_catalog(request, parameters).await?;
                let schema = plan.schema().inner().clone();
                let mut batches = plan.execute_stream().await.map_err(Error::from)?;
                let mut relay = RecordBatchReceiverStream::builder(schema.clone(), 1);
                let sender = relay.tx();
                relay.spawn(async move {
                    while let Some(batch) = batches.next().await
                        && sender.send(batch).await.is_ok()
                    {}
                    Ok(())
                });
                Ok(StatementOutcome::Rows(ResultSet { schema, batches: relay.build().err_into().boxed() }))
            }
        }
    }

    async fn run_command(&self, command: &Command, tag: String) -> PgWireResult<StatementOutcome> {
        let had_failed = self.transaction.lock().status == TransactionStatus::Error;
        self.transaction.lock().run(command)?;
        match command {
            Command::Show(name) => {
                let batch = text_table([*name], [[self.setting(name)]])?;
                return Ok(StatementOutcome::Rows(ResultSet {
                    schema: batch.schema(),
                    batches: stream::iter([Ok(batch)]).boxed(),
                }));
            }
            Command::End { commits, .. } => {
                return Ok(StatementOutcome::Done(Tag::new(if *commits && !had_failed {
                    "COMMIT"
                } else {
                    "ROLLBACK"
                })));
            }
            Command::Set { assignments, .. } => match &assignments[..] {
                [(settings::SEARCH_PATH, _)] => self.check_search_path()?,
                [(settings::STATEMENT_TIMEOUT, Some(asked))] => {
                    let granted = self.setting(settings::STATEMENT_TIMEOUT);
                    if parse_time(&granted) != parse_time(asked) {
                        self.warn(format!("statement_timeout stays {granted}, which is the most that a role may have"));
                    }
                }
                _ => {}
            },
            Command::DiscardAll | Command::DiscardTemporary => {
                for table in self.session.temporary_definitions()? {
                    let sql = format!("DROP TABLE {}", sql_identifier(&table.name));
                    self.session.without_caches().execute(Script::from(sql).without_variables()).await?;
                }
            }
            _ => {}
        }
        Ok(StatementOutcome::Done(Tag::new(&tag)))
    }

    async fn run_statement(&self, request: &Request, parameters: &[Parameter]) -> PgWireResult<StatementOutcome> {
        let session = self.session.without_caches();
        let (statement, script) = self.admit(request, parameters, &session, &self.transaction.lock())?;
        let tag = Tag::new(&request.tag());
        if apply_setting(&statement, &session, &mut self.transaction.lock())? {
            return Ok(StatementOutcome::Done(tag));
        }
        let schema = session.catalog().current_schema().to_owned();
        if let Statement::Create(create) = &statement
            && create.materialized
        {
            let port = self.port.clone();
            let create = create.clone();
            // As a task of its own, so that a cancel request cannot leave a view that nothing fills.
            let created = tokio::spawn(async move { port.views.create(&create, script, &schema).await });
            created.await.map_err(Error::from)??;
            return Ok(StatementOutcome::Changed(tag));
        }
        let views = &self.port.views;
        let removed = views.removed_by(&statement, &session)?;
        if !removed.is_empty() {
            views.try_out(&removed, &script, session.trial()?).await?;
        }
        for name in &removed {
            if views.has(name)? {
                views.end(name).await?;
            }
        }
        let mut run = session.run([script]);
        let Some(mut rows) = run.try_next().await? else {
            let count = session.rows_written();
            return Ok(match &*request.tag() {
                "INSERT" => StatementOutcome::Changed(tag.with_oid(0).with_rows(count)),
                "COPY" => StatementOutcome::Changed(tag.with_rows(count)),
                _ if statement.has_effects() => StatementOutcome::Changed(tag),
                _ => StatementOutcome::Done(tag),
            });
        };
        rows.run = Some(Box::new(run));
        let schema = plain(rows.schema());
        Ok(StatementOutcome::Rows(ResultSet {
            schema,
            batches: rows.map_err(move |error| session.redact_for_role(error)).boxed(),
        }))
    }

    async fn plan_of_catalog(&self, request: &Request, parameters: &[Parameter]) -> PgWireResult<DataFrame> {
        self.transaction.lock().check_not_failed()?;
        let old = self.catalog.lock().clone();
        let catalog = PgCatalog::current(old, &self.session.without_caches(), &self.name).await?;
        *self.catalog.lock() = Some(catalog.clone());
        let schemas = self.schemas(&self.session, &self.setting(settings::SEARCH_PATH)).unwrap_or_default();
        catalog.use_schema(schemas.first().map(|schema| schema_for_client(&self.session, schema)).transpose()?);
        Ok(catalog.plan(&request.text(parameters, false)?).await?)
    }
}

/// Takes weir's own `USE` and `SET` as changes of the settings, so that they are undone with those. Gives whether
/// `statement` was one.
pub fn apply_setting(statement: &Statement, session: &Session, transaction: &mut Transaction) -> Result<bool> {
    let assignment = match statement {
        Statement::Use(schema) => {
            let schema = schema.value.to_lowercase();
            session.catalog().use_schema(&schema)?;
            (settings::SEARCH_PATH, Some(schema_for_client(session, &schema)?))
        }
        Statement::SetTimeZone(name) => (settings::TIME_ZONE, Some(zone::from_weir(&parse_zone(name)?))),
        _ => return Ok(false),
    };
    transaction.assign(assignment, false);
    Ok(true)
}

/// Whether a real schema is called `public`, which is otherwise the clients' name for the default one.
fn has_public(session: &Session) -> Result<bool> {
    Ok(session.catalog().schemas()?.iter().any(|schema| schema == PUBLIC))
}

fn schema_for_client(session: &Session, schema: &str) -> Result<String> {
    Ok(if schema == DEFAULT_SCHEMA && !has_public(session)? { PUBLIC } else { schema }.to_owned())
}
