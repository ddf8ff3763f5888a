//! SCRAM-SHA-256, against stored keys. The library's own needs a secret that is as good as the password.

use std::collections::BTreeMap;
use std::fmt::Debug;

use async_trait::async_trait;
use futures::{Sink, SinkExt};
use pgwire::api::auth::sasl::scram::random_nonce;
use pgwire::api::auth::{self, StartupHandler};
use pgwire::api::query::send_ready_for_query;
use pgwire::api::{ClientInfo, METADATA_USER, PgWireConnectionState};
use pgwire::error::{PgWireError, PgWireResult};
use pgwire::messages::response::TransactionStatus;
use pgwire::messages::startup::{Authentication, BackendKeyData, SecretKey};
use pgwire::messages::{PgWireBackendMessage, PgWireFrontendMessage};

use super::client::Client;
use super::protocol::{Handlers, announce_changes};
use super::{failure, settings};
use crate::catalog::Verifier;
use crate::random::random_bytes;
use crate::server::log_failed_login;
use crate::session::Access;

const METHOD: &str = "SCRAM-SHA-256";

/// What clients are told that they talk to. They choose their queries of the catalog by it.
pub const VERSION: &str = "16.6";

/// A login that is under way.
pub struct Attempt {
    name: String,
    verifier: Verifier,
    access: Access,
    /// What the client sent with its name. The settings among it count once the password is right.
    parameters: BTreeMap<String, String>,
    /// The messages so far, and the nonce, once the client has sent its first.
    begun: Option<(String, String)>,
}

fn refusal(message: impl ToString) -> PgWireError {
    failure("28P01", message.to_string()).into()
}

impl Attempt {
    fn first_reply(&mut self, message: &[u8]) -> Option<String> {
        let bare = str::from_utf8(message).ok()?.strip_prefix(['n', 'y'])?.strip_prefix(",,")?;
        let nonce = format!("{}{}", bare.split(',').find_map(|part| part.strip_prefix("r="))?, random_nonce());
        let reply = format!("r={nonce},s={},i={}", self.verifier.salt, self.verifier.iterations);
        self.begun = Some((format!("{bare},{reply}"), nonce));
        Some(reply)
    }

    fn last_reply(&self, message: &[u8]) -> Option<String> {
        let (said, proof) = str::from_utf8(message).ok()?.rsplit_once(",p=")?;
        let (before, nonce) = self.begun.as_ref()?;
        said.split(',').find(|part| part.strip_prefix("r=") == Some(nonce))?;
        Some(format!("v={}", self.verifier.check_proof(&format!("{before},{said}"), proof)?))
    }
}

#[async_trait]
impl StartupHandler for Handlers {
    async fn on_startup<C>(&self, client: &mut C, message: PgWireFrontendMessage) -> PgWireResult<()>
    where
        C: ClientInfo + Sink<PgWireBackendMessage> + Unpin + Send + Sync,
        C::Error: Debug,
        PgWireError: From<C::Error>,
    {
        let connection = &self.0;
        let port = &self.0.port;
        let attempt = connection.attempt.lock().take();
        let peer = client.socket_addr();
        let failed = |attempt: &Attempt| {
            log_failed_login("the PostgreSQL port", &attempt.name, peer);
            refusal(format!("password authentication failed for user \"{}\"", attempt.name))
        };
        let (attempt, reply) = match (message, attempt) {
            (PgWireFrontendMessage::Startup(_), None) if port.tls.is_some() && !client.is_secure() => {
                return Err(refusal("this server needs TLS: connect with sslmode=require"));
            }
            (PgWireFrontendMessage::Startup(startup), None) => {
                auth::protocol_negotiation(client, &startup).await.map_err(refusal)?;
                client.set_state(PgWireConnectionState::AuthenticationInProgress);
                let name = startup.parameters.get(METADATA_USER).cloned().unwrap_or_default();
                let (verifier, access) = port.logins.find(&name).map_err(|_| refusal("the roles cannot be read"))?;
                let attempt = Attempt { name, verifier, access, parameters: startup.parameters, begun: None };
                (attempt, Authentication::SASL(vec![METHOD.into()]))
            }
            (PgWireFrontendMessage::PasswordMessageFamily(message), Some(mut attempt)) if attempt.begun.is_none() => {
                let first = message.into_sasl_initial_response().ok().filter(|it| it.auth_method == METHOD);
                let reply = first.and_then(|it| attempt.first_reply(&it.data?)).ok_or_else(|| failed(&attempt))?;
                (attempt, Authentication::SASLContinue(reply.into()))
            }
            (PgWireFrontendMessage::PasswordMessageFamily(message), Some(attempt)) => {
                let reply = message.into_sasl_response().ok().and_then(|it| attempt.last_reply(&it.data));
                let reply = Authentication::SASLFinal(reply.ok_or_else(|| failed(&attempt))?.into());
                client.feed(PgWireBackendMessage::Authentication(reply)).await?;
                let random = || random_bytes().map(i32::from_be_bytes).map_err(refusal);
                let key = (random()? & i32::MAX, random()?);
                let asked = settings::of_login(&attempt.parameters)?;
                connection.log_in(Client::new(port.clone(), &attempt.name, attempt.access, asked)?, key)?;
                client.feed(PgWireBackendMessage::Authentication(Authentication::Ok)).await?;
                announce_changes(connection, client).await?;
                let key = BackendKeyData::new(key.0, SecretKey::I32(key.1));
                client.feed(PgWireBackendMessage::BackendKeyData(key)).await?;
                client.set_state(PgWireConnectionState::ReadyForQuery);
                return send_ready_for_query(client, TransactionStatus::Idle).await;
            }
            _ => return Err(refusal("log in first")),
        };
        *connection.attempt.lock() = Some(attempt);
        Ok(client.send(PgWireBackendMessage::Authentication(reply)).await?)
    }
}
