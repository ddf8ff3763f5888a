//! The messages of the simple and the extended protocol.

use std::fmt::Debug;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use async_trait::async_trait;
use futures::{Sink, SinkExt};
use pgwire::api::cancel::CancelHandler;
use pgwire::api::portal::{Format, Portal, PortalExecutionState};
use pgwire::api::query::{self, ExtendedQueryHandler, SimpleQueryHandler};
use pgwire::api::results::{DescribePortalResponse, DescribeStatementResponse, FieldInfo, Response, Tag};
use pgwire::api::stmt::{NoopQueryParser, StoredStatement};
use pgwire::api::store::{Entry, PortalStore};
use pgwire::api::{ClientInfo, ClientPortalStore, DEFAULT_NAME, Type};
use pgwire::error::{PgWireError, PgWireResult};
use pgwire::messages::PgWireBackendMessage;
use pgwire::messages::cancel::CancelRequest;
use pgwire::messages::extendedquery::{self, Execute};
use pgwire::messages::response::EmptyQueryResponse;
use pgwire::messages::startup::{ParameterStatus, SecretKey};

use super::client::StatementOutcome;
use super::command::Command;
use super::connection::Connection;
use super::parameters::{self, Parameter};
use super::rehearsal::Undo;
use super::request::{Kind, Request};
use super::rows::fields;
use super::settings::INTERVAL_STYLE;
use crate::Error;

const REMEMBERED_STATEMENTS: usize = 1000;

pub struct Handlers(pub Arc<Connection>);

fn only_request(sql: &str) -> PgWireResult<Option<Request>> {
    let mut requests = Request::split(sql)?;
    if requests.len() > 1 {
        return Err(Error::new("a prepared statement is one statement").into());
    }
    Ok(requests.pop())
}

fn types(columns: &[FieldInfo]) -> Vec<Type> {
    columns.iter().map(|column| column.datatype().clone()).collect()
}

fn hash(sql: &str) -> u64 {
    BuildHasherDefault::<DefaultHasher>::default().hash_one(sql)
}

impl Handlers {
    async fn answer(&self, request: Request, parameters: Vec<Parameter>, format: &Format) -> PgWireResult<Response> {
        let connection = &self.0;
        let client = connection.client()?;
        let cancel = connection.cancellation();
        let has_iso_intervals = client.setting(INTERVAL_STYLE) == "iso_8601";
        let kind = request.kind.clone();
        let outcome = connection.apart(async move { client.run(&request, &parameters).await }).await?;
        match kind {
            Kind::Command(Command::Deallocate(name)) => connection.prepared.lock().deallocate(name.as_deref()),
            Kind::Command(Command::DiscardAll) => connection.prepared.lock().deallocate(None),
            Kind::Command(Command::End { .. }) => {
                connection.prepared.lock().close_portals();
                connection.changes.store(0, Relaxed);
            }
            _ => {}
        }
        Ok(match outcome {
            StatementOutcome::Rows(table) => Response::Query(table.respond(format, has_iso_intervals, cancel)?),
            StatementOutcome::Done(tag) => Response::Execution(tag),
            StatementOutcome::Changed(tag) => {
                connection.changes.fetch_add(1, Relaxed);
                Response::Execution(tag)
            }
        })
    }

    async fn columns(&self, sql: &str, parameters: Vec<Parameter>, format: &Format) -> PgWireResult<Vec<FieldInfo>> {
        let Some(request) = only_request(sql)? else { return Ok(Vec::new()) };
        let client = self.0.client()?;
        let described = self.0.apart(async move { client.describe(&request, &parameters).await });
        let columns =
            self.0.within_limits(described).await?.map_or(Ok(Vec::new()), |schema| fields(&schema, format))?;
        let mut told = self.0.told.lock();
        if told.len() >= REMEMBERED_STATEMENTS {
            told.clear();
        }
        told.insert(hash(sql), types(&columns));
        Ok(columns)
    }

    /// Ends a message, or the messages up to a Sync, and asks for more.
    async fn finish<C>(&self, client: &mut C) -> PgWireResult<()>
    where
        C: ClientInfo + Sink<PgWireBackendMessage, Error: Debug> + Unpin,
        PgWireError: From<C::Error>,
    {
        self.0.finish_batch()?;
        announce_changes(&self.0, client).await?;
        let status = client.transaction_status();
        query::send_ready_for_query(client, status).await
    }
}

/// Tells a client its warnings and the settings that have changed, and the library where its transaction stands.
pub async fn announce_changes<C>(connection: &Connection, socket: &mut C) -> PgWireResult<()>
where
    C: ClientInfo + Sink<PgWireBackendMessage, Error: Debug> + Unpin,
    PgWireError: From<C::Error>,
{
    let client = connection.client()?;
    socket.set_transaction_status(client.transaction.lock().status);
    let warnings = std::mem::take(&mut *client.warnings.lock());
    for warning in warnings {
        socket.feed(PgWireBackendMessage::NoticeResponse(warning.into())).await?;
    }
    for (name, value) in connection.changed_settings()? {
        socket.feed(PgWireBackendMessage::ParameterStatus(ParameterStatus::new(name.to_owned(), value))).await?;
    }
    Ok(())
}

/// Sends all of `response`, a row at a time.
async fn send<C>(client: &mut C, response: Response, with_columns: bool) -> PgWireResult<()>
where
    C: ClientInfo + Sink<PgWireBackendMessage, Error: Debug> + Unpin,
    PgWireError: From<C::Error>,
{
    match response {
        Response::Query(rows) => query::send_query_response(client, rows, with_columns).await,
        Response::Execution(tag) => query::send_execution_response(client, tag).await,
        _ => Ok(client.feed(PgWireBackendMessage::EmptyQueryResponse(EmptyQueryResponse::new())).await?),
    }
}

#[async_trait]
impl SimpleQueryHandler for Handlers {
    /// The rows of one statement are sent before the next runs.
    async fn do_query<C>(&self, client: &mut C, sql: &str) -> PgWireResult<Vec<Response>>
    where
        C: ClientInfo + Sink<PgWireBackendMessage, Error: Debug> + Unpin + Send + Sync,
        PgWireError: From<C::Error>,
    {
        let mut requests = Request::split(sql)?;
        if requests.is_empty() {
            return Ok(vec![Response::EmptyQuery]);
        }
        let mut undo = Undo::default();
        if requests.len() > 1 {
            let own = self.0.client()?;
            let rehearsed = self.0.apart(async move { own.rehearse(&requests).await.map(|undo| (requests, undo)) });
            (requests, undo) = self.0.within_limits(rehearsed).await?;
        }
        for (index, request) in requests.into_iter().enumerate() {
            let work = async {
                let response = self.answer(request, Vec::new(), &Format::UnifiedText).await?;
                send(client, response, true).await
            };
            if let Err(error) = self.0.within_limits(work).await {
                let own = self.0.client()?;
                if own.roll_back(&undo, index).await {
                    self.0.changes.store(0, Relaxed);
                }
                return Err(error);
            }
        }
        Ok(Vec::new())
    }

    async fn on_query<C>(&self, client: &mut C, message: pgwire::messages::simplequery::Query) -> PgWireResult<()>
    where
        C: ClientInfo
            + ClientPortalStore<PortalStore: PortalStore>
            + Sink<PgWireBackendMessage, Error: Debug>
            + Unpin
            + Send
            + Sync,
        PgWireError: From<C::Error>,
    {
        for response in SimpleQueryHandler::do_query(self, client, &message.query).await? {
            send(client, response, true).await?;
        }
        self.finish(client).await
    }
}

#[async_trait]
impl ExtendedQueryHandler for Handlers {
    type Statement = String;
    type QueryParser = NoopQueryParser;

    fn query_parser(&self) -> Arc<NoopQueryParser> {
        Arc::new(NoopQueryParser)
    }

    async fn do_describe_statement<C>(
        &self,
        _: &mut C,
        statement: &StoredStatement<String>,
    ) -> PgWireResult<DescribeStatementResponse>
    where
        C: Send,
    {
        let given = &statement.parameter_types;
        let count = only_request(&statement.statement)?.as_ref().map_or(0, Request::parameter_count).max(given.len());
        let types: Vec<_> = (0..count).map(|index| given.get(index).cloned().flatten().unwrap_or(Type::TEXT)).collect();
        let examples = types.iter().map(Parameter::example).collect();
        let columns = self.columns(&statement.statement, examples, &Format::UnifiedText).await?;
        Ok(DescribeStatementResponse::new(types, columns))
    }

    async fn do_describe_portal<C>(&self, _: &mut C, portal: &Portal<String>) -> PgWireResult<DescribePortalResponse>
    where
        C: Send,
    {
        let parameters = parameters::of_portal(portal)?;
        let columns = self.columns(&portal.statement.statement, parameters, &portal.result_column_format).await?;
        Ok(DescribePortalResponse::new(columns))
    }

    async fn do_query<C>(&self, _: &mut C, portal: &Portal<String>, _: usize) -> PgWireResult<Response>
    where
        C: Send,
    {
        let Some(request) = only_request(&portal.statement.statement)? else { return Ok(Response::EmptyQuery) };
        // The client may have been told the columns before, and reads the rows by those.
        let told = self.0.told.lock().get(&hash(&portal.statement.statement)).cloned();
        match self.answer(request, parameters::of_portal(portal)?, &portal.result_column_format).await? {
            Response::Query(rows) if told.is_some_and(|told| told != types(&rows.row_schema())) => {
                Err(Error::new("the columns of the result have changed since the statement was prepared")
                    .with_help("prepare it again; if a table's columns are inferred, declare them")
                    .into())
            }
            response => Ok(response),
        }
    }

    /// Unlike the library's, this sends rows as they come, and does not first gather all that are asked for.
    async fn on_execute<C>(&self, client: &mut C, message: Execute) -> PgWireResult<()>
    where
        C: ClientInfo
            + ClientPortalStore<PortalStore: PortalStore<Statement = String>>
            + Sink<PgWireBackendMessage, Error: Debug>
            + Unpin
            + Send
            + Sync,
        PgWireError: From<C::Error>,
    {
        let portal = client.portal_store().get_portal(message.name.as_deref().unwrap_or(DEFAULT_NAME));
        let Some(Entry::Value(portal)) = portal else { return self._on_execute(client, message).await };
        let state = std::mem::replace(&mut *portal.state().lock().await, PortalExecutionState::Finished);
        let work = async {
            let response = match state {
                PortalExecutionState::Initial => ExtendedQueryHandler::do_query(self, client, &portal, 0).await?,
                PortalExecutionState::Suspended(rest) => Response::Query(rest),
                PortalExecutionState::Finished => Response::Execution(Tag::new("SELECT").with_rows(0)),
            };
            match response {
                Response::Query(mut rows) if message.max_rows > 0 => {
                    if query::send_partial_query_response(client, &mut rows, message.max_rows as usize).await? {
                        portal.start(rows).await;
                    }
                    Ok(())
                }
                whole => send(client, whole, false).await,
            }
        };
        self.0.within_limits(work).await
    }

    async fn on_sync<C>(&self, client: &mut C, _: extendedquery::Sync) -> PgWireResult<()>
    where
        C: ClientInfo + Sink<PgWireBackendMessage, Error: Debug> + Unpin + Send + Sync,
        PgWireError: From<C::Error>,
    {
        self.finish(client).await
    }
}

#[async_trait]
impl CancelHandler for Handlers {
    async fn on_cancel_request(&self, request: CancelRequest) {
        let secret = match request.secret_key {
            SecretKey::I32(secret) => Some(secret),
            SecretKey::Bytes(bytes) => bytes[..].try_into().ok().map(i32::from_be_bytes),
        };
        let found = secret.and_then(|secret| self.0.port.connections.lock().get(&(request.pid, secret)).cloned());
        found.and_then(|connection| connection.upgrade()).inspect(|connection| connection.cancel());
    }
}
