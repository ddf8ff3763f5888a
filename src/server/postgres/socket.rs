//! Reads one client's messages and hands them to their handlers. The library's own loop would hold a message of a
//! gigabyte, and wait a minute for a login.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use bytes::BytesMut;
use futures::SinkExt;
use pgwire::api::{ClientInfo, ClientPortalStore, NoopHandler, PgWireConnectionState};
use pgwire::error::{ErrorInfo, PgWireError, PgWireResult};
use pgwire::messages::{PgWireBackendMessage, PgWireFrontendMessage};
use pgwire::tokio::server::{MaybeTls, PgWireMessageServerCodec, negotiate_tls, process_error, process_message};
use tokio::io::AsyncReadExt;
use tokio::net::TcpStream;
use tokio::time::timeout;
use tokio_util::codec::{Decoder, Framed};

use super::connection::Connection;
use super::limits::{MAX_LOGIN_MESSAGE_BYTES, MAX_LOGIN_TIME, MAX_MESSAGE_BYTES};
use super::protocol::{Handlers, announce_changes};
use super::{Port, failure};
use crate::server::connection_limiter::Ticket;

/// How long a client gets to take the error that ends its connection.
const FAREWELL_TIME: Duration = Duration::from_secs(2);

const READ_BYTES: usize = 16 << 10;

struct Socket {
    framed: Framed<MaybeTls, PgWireMessageServerCodec<String>>,
    /// The bytes that have been read, and are no whole message yet.
    input: BytesMut,
    handlers: Arc<Handlers>,
}

/// Serves a client until it leaves or breaks a limit.
pub async fn serve(stream: TcpStream, port: Arc<Port>, ticket: Ticket) {
    let login = ticket.evicted.run_until_cancelled(timeout(MAX_LOGIN_TIME, Socket::log_in(stream, port)));
    let Some(Ok(Some(mut socket))) = login.await else { return };
    drop(ticket);
    if let Err(error) = socket.answer_all().await {
        socket.end_with(error).await;
    }
}

impl Socket {
    async fn log_in(stream: TcpStream, port: Arc<Port>) -> Option<Self> {
        let mut framed = negotiate_tls(stream, port.tls.clone()).await.ok()??;
        let input = framed.read_buffer_mut().split();
        let mut socket = Self { framed, input, handlers: Arc::new(Handlers(Connection::new(port))) };
        while !matches!(socket.framed.state(), PgWireConnectionState::ReadyForQuery) {
            let handled = match socket.read(MAX_LOGIN_MESSAGE_BYTES).await {
                Ok(Some((message @ PgWireFrontendMessage::CancelRequest(_), _))) => {
                    return socket.handle(message).await.ok().and(None);
                }
                Ok(Some((message, _))) => socket.handle(message).await,
                Ok(None) => return None,
                Err(error) => Err(error),
            };
            if let Err(error) = handled {
                socket.end_with(error).await;
                return None;
            }
        }
        Some(socket)
    }

    /// Returns an error only if that ends the connection.
    async fn answer_all(&mut self) -> PgWireResult<()> {
        let connection = self.handlers.0.clone();
        loop {
            let read = self.read(MAX_MESSAGE_BYTES);
            let next = match connection.client()?.max_idle_time() {
                Some((time, code)) => timeout(time, read).await.map_err(|_| failure(code, "idle for too long"))?,
                None => read.await,
            };
            let Some((message, bytes)) = next? else { return Ok(()) };
            let is_extended = message.is_extended_query();
            // After an error, messages are skipped up to the next Sync.
            let is_skipped = matches!(self.framed.state(), PgWireConnectionState::AwaitingSync);
            let admitted = if is_skipped { Ok(()) } else { connection.prepared.lock().admit(&message, bytes) };
            let handled = match admitted {
                Ok(()) => self.handle(message).await,
                refused => refused,
            };
            if let Err(error) = handled {
                let error = connection.fail(error)?;
                announce_changes(&connection, &mut self.framed).await?;
                process_error(&mut self.framed, error, is_extended).await?;
            }
            connection.prepared.lock().remove_closed(self.framed.portal_store());
        }
    }

    /// The next message and its size, or `None` if the client has left.
    async fn read(&mut self, max_bytes: usize) -> PgWireResult<Option<(PgWireFrontendMessage, usize)>> {
        // The first message has no byte for its type before its length.
        let start = usize::from(!matches!(self.framed.state(), PgWireConnectionState::AwaitingStartup));
        loop {
            if let Some(&length) = self.input.get(start..).and_then(<[u8]>::first_chunk::<4>) {
                let bytes = u32::from_be_bytes(length) as usize;
                if bytes > max_bytes {
                    let message = format!("a message of {bytes} bytes is over the limit of {max_bytes}");
                    return Err(failure("54000", message).hint("put its rows into a file").into());
                }
                match self.framed.codec_mut().decode(&mut self.input)? {
                    Some(PgWireFrontendMessage::Terminate(_)) => return Ok(None),
                    Some(message) => return Ok(Some((message, bytes))),
                    None => {}
                }
            }
            self.input.reserve(READ_BYTES);
            if self.framed.get_mut().read_buf(&mut self.input).await? == 0 {
                return Ok(None);
            }
        }
    }

    async fn handle(&mut self, message: PgWireFrontendMessage) -> PgWireResult<()> {
        let own = || self.handlers.clone();
        process_message(message, &mut self.framed, own(), own(), own(), Arc::new(NoopHandler), own()).await
    }

    async fn end_with(&mut self, error: PgWireError) {
        let mut error = ErrorInfo::from(error);
        error.severity = "FATAL".into();
        let farewell = async {
            self.framed.send(PgWireBackendMessage::ErrorResponse(error.into())).await?;
            self.framed.close().await?;
            // Closing with the client's bytes unread would reset the connection, and could cost it the error.
            tokio::io::copy(self.framed.get_mut(), &mut tokio::io::sink()).await?;
            io::Result::Ok(())
        };
        let _ = timeout(FAREWELL_TIME, farewell).await;
    }
}
