//! The messages of the simple and the extended protocol.

use std::fmt::Debug;
use std::sync::Arc;

use arrow_pg::datatypes::df::deserialize_parameters_with_server_types;
use async_trait::async_trait;
use datafusion::common::{ParamValues, ScalarValue};
use futures::{Sink, SinkExt};
use pgwire::api::auth::StartupHandler;
use pgwire::api::cancel::CancelHandler;
use pgwire::api::portal::{Format, Portal, PortalExecutionState};
use pgwire::api::query::{self, ExtendedQueryHandler, SimpleQueryHandler};
use pgwire::api::results::{DescribePortalResponse, DescribeStatementResponse, FieldInfo, Response, Tag};
use pgwire::api::stmt::{NoopQueryParser, StoredStatement};
use pgwire::api::store::{Entry, PortalStore};
use pgwire::api::{ClientInfo, ClientPortalStore, DEFAULT_NAME, PgWireServerHandlers, Type};
use pgwire::error::{PgWireError, PgWireResult};
use pgwire::messages::PgWireBackendMessage;
use pgwire::messages::cancel::CancelRequest;
use pgwire::messages::extendedquery::Execute;
use pgwire::messages::response::{EmptyQueryResponse, TransactionStatus};
use pgwire::messages::startup::SecretKey;

use super::connection::Connection;
use super::request::{Kind, Request};
use super::rows::fields;
use crate::{Error, Result};

/// The library gathers what a client fetches at once. A client that asks for more than this gets all, as it comes.
const FETCHED_ROWS: i32 = 1 << 20;

const REMEMBERED_STATEMENTS: usize = 1000;

#[derive(Clone)]
pub struct Handlers(pub Arc<Connection>);

impl PgWireServerHandlers for Handlers {
    fn simple_query_handler(&self) -> Arc<impl SimpleQueryHandler> {
        Arc::new(self.clone())
    }

    fn extended_query_handler(&self) -> Arc<impl ExtendedQueryHandler> {
        Arc::new(self.clone())
    }

    fn startup_handler(&self) -> Arc<impl StartupHandler> {
        Arc::new(self.clone())
    }

    fn cancel_handler(&self) -> Arc<impl CancelHandler> {
        Arc::new(self.clone())
    }
}

fn only_request(sql: &str) -> Result<Option<Request>> {
    let mut requests = Request::split(sql)?;
    if requests.len() > 1 { Err(Error::new("a prepared statement is one statement")) } else { Ok(requests.pop()) }
}

fn types(columns: &[FieldInfo]) -> Vec<Type> {
    columns.iter().map(|column| column.datatype().clone()).collect()
}

fn values(portal: &Portal<String>) -> PgWireResult<Vec<ScalarValue>> {
    if matches!(&portal.parameter_format, Format::Individual(codes) if codes.len() != portal.parameter_len()) {
        return Err(Error::new("there are not as many formats as parameters").into());
    }
    // Of a parameter with no type, the library would drop a NULL and make an array of `{…}`.
    match deserialize_parameters_with_server_types(portal, &[], &vec![Some(&Type::TEXT); portal.parameter_len()])? {
        ParamValues::List(all) if all.len() == portal.parameter_len() => {
            Ok(all.into_iter().map(|it| it.value).collect())
        }
        _ => Err(Error::new("a parameter is of a type that weir does not know").into()),
    }
}

impl Handlers {
    async fn answer(
        &self,
        request: &Request,
        values: &[ScalarValue],
        format: &Format,
        status: TransactionStatus,
    ) -> PgWireResult<Response> {
        let (cancel, tag) = (self.0.cancellation(), Tag::new(&request.tag()));
        let (connection, own, values) = (self.0.clone(), request.clone(), values.to_vec());
        let done = self.0.apart(async move { connection.run(&own, &values, status != TransactionStatus::Idle).await });
        Ok(match (done.await?, &request.kind) {
            (Some(table), _) => Response::Query(table.respond(format, cancel)?),
            (_, Kind::Begin) => Response::TransactionStart(tag),
            (_, Kind::End) => Response::TransactionEnd(tag),
            _ => Response::Execution(tag),
        })
    }

    async fn columns(&self, sql: &str, values: &[ScalarValue], format: &Format) -> PgWireResult<Vec<FieldInfo>> {
        let Some(request) = only_request(sql)? else { return Ok(Vec::new()) };
        let (connection, values) = (self.0.clone(), values.to_vec());
        let described = self.0.apart(async move { connection.describe(&request, &values).await }).await?;
        let columns = described.map_or(Ok(Vec::new()), |schema| fields(&schema, format))?;
        let mut told = self.0.told.lock();
        if told.len() >= REMEMBERED_STATEMENTS {
            told.clear();
        }
        told.insert(sql.to_owned(), types(&columns));
        Ok(columns)
    }
}

/// Sends all of `response`, a row at a time.
async fn send<C>(client: &mut C, response: Response, with_columns: bool) -> PgWireResult<()>
where
    C: ClientInfo + Sink<PgWireBackendMessage, Error: Debug> + Unpin,
    PgWireError: From<C::Error>,
{
    let (tag, status) = match response {
        Response::Query(rows) => return query::send_query_response(client, rows, with_columns).await,
        Response::Execution(tag) => (tag, client.transaction_status()),
        Response::TransactionStart(tag) => (tag, TransactionStatus::Transaction),
        Response::TransactionEnd(tag) => (tag, TransactionStatus::Idle),
        _ => return Ok(client.feed(PgWireBackendMessage::EmptyQueryResponse(EmptyQueryResponse::new())).await?),
    };
    client.set_transaction_status(status);
    query::send_execution_response(client, tag).await
}

#[async_trait]
impl SimpleQueryHandler for Handlers {
    /// The rows of one statement are sent before the next runs.
    async fn do_query<C>(&self, client: &mut C, sql: &str) -> PgWireResult<Vec<Response>>
    where
        C: ClientInfo + Sink<PgWireBackendMessage, Error: Debug> + Unpin + Send + Sync,
        PgWireError: From<C::Error>,
    {
        let requests = Request::split(sql)?;
        for request in &requests {
            let response = self.answer(request, &[], &Format::UnifiedText, client.transaction_status()).await?;
            send(client, response, true).await?;
        }
        Ok(requests.is_empty().then_some(Response::EmptyQuery).into_iter().collect())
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
        let status = client.transaction_status();
        query::send_ready_for_query(client, status).await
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
        let (request, given) = (only_request(&statement.statement)?, &statement.parameter_types);
        let count = request.as_ref().map_or(0, Request::parameter_count).max(given.len());
        let types: Vec<_> = (0..count).map(|place| given.get(place).cloned().flatten().unwrap_or(Type::TEXT)).collect();
        let examples: Vec<_> = types.iter().map(super::rows::example).collect();
        Ok(DescribeStatementResponse::new(
            types,
            self.columns(&statement.statement, &examples, &Format::UnifiedText).await?,
        ))
    }

    async fn do_describe_portal<C>(&self, _: &mut C, portal: &Portal<String>) -> PgWireResult<DescribePortalResponse>
    where
        C: Send,
    {
        Ok(DescribePortalResponse::new(
            self.columns(&portal.statement.statement, &values(portal)?, &portal.result_column_format).await?,
        ))
    }

    async fn do_query<C>(&self, client: &mut C, portal: &Portal<String>, _: usize) -> PgWireResult<Response>
    where
        C: ClientInfo + Send,
    {
        let Some(request) = only_request(&portal.statement.statement)? else { return Ok(Response::EmptyQuery) };
        let (values, format) = (values(portal)?, &portal.result_column_format);
        // The client may have been told the columns before, and reads the rows by those.
        let told = self.0.told.lock().get(&portal.statement.statement).cloned();
        match self.answer(&request, &values, format, client.transaction_status()).await? {
            Response::Query(rows) if told.is_some_and(|told| told != types(&rows.row_schema())) => {
                Err(Error::new("the columns of the result have changed since the statement was prepared")
                    .with_help("prepare it again; if a table's columns are inferred, declare them")
                    .into())
            }
            response => Ok(response),
        }
    }

    async fn on_execute<C>(&self, client: &mut C, mut message: Execute) -> PgWireResult<()>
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
        let (false, Some(Entry::Value(portal))) = ((1..=FETCHED_ROWS).contains(&message.max_rows), portal) else {
            message.max_rows = message.max_rows.clamp(0, FETCHED_ROWS);
            return self._on_execute(client, message).await;
        };
        let state = std::mem::replace(&mut *portal.state().lock().await, PortalExecutionState::Finished);
        let response = match state {
            PortalExecutionState::Initial => ExtendedQueryHandler::do_query(self, client, &portal, 0).await?,
            PortalExecutionState::Suspended(rest) => Response::Query(rest),
            PortalExecutionState::Finished => Response::Execution(Tag::new("SELECT").with_rows(0)),
        };
        send(client, response, false).await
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
