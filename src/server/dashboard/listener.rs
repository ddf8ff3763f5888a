//! Accepts the dashboard's connections, and closes those that are idle or too many.

use std::io;
use std::net::SocketAddr;
use std::pin::Pin;
use std::task::{Context, Poll};
use std::time::Duration;

use axum::extract::connect_info::Connected;
use axum::serve::{IncomingStream, Listener};
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::net::{TcpListener, TcpStream};
use tokio::time::{Instant, Sleep};
use tokio_util::sync::WaitForCancellationFutureOwned;

use crate::open_files::max_clients;
use crate::server::connection_limiter::{ConnectionLimiter, Ticket};

const MAX_CONNECTIONS: usize = 128;

/// How long a connection may go without taking any of an answer, whether it is silent, slow to ask or slow to read.
const MAX_IDLE_TIME: Duration = Duration::from_secs(30);

pub struct LimitedListener {
    socket: TcpListener,
    limiter: ConnectionLimiter,
}

impl LimitedListener {
    pub fn new(socket: TcpListener) -> Self {
        Self { socket, limiter: ConnectionLimiter::new((max_clients() / 4).clamp(1, MAX_CONNECTIONS)) }
    }
}

impl Listener for LimitedListener {
    type Io = LimitedStream;
    type Addr = SocketAddr;

    async fn accept(&mut self) -> (LimitedStream, SocketAddr) {
        // So that a connection which was evicted is closed before the next is taken.
        tokio::task::yield_now().await;
        let (stream, peer) = Listener::accept(&mut self.socket).await;
        let ticket = self.limiter.enter();
        let evicted = Box::pin(ticket.evicted.clone().cancelled_owned());
        (LimitedStream { stream, evicted, idle: Box::pin(tokio::time::sleep(MAX_IDLE_TIME)), _ticket: ticket }, peer)
    }

    fn local_addr(&self) -> io::Result<SocketAddr> {
        self.socket.local_addr()
    }
}

/// Where a request comes from.
#[derive(Clone)]
pub struct Peer(pub SocketAddr);

impl Connected<IncomingStream<'_, LimitedListener>> for Peer {
    fn connect_info(stream: IncomingStream<'_, LimitedListener>) -> Self {
        Self(*stream.remote_addr())
    }
}

pub struct LimitedStream {
    stream: TcpStream,
    evicted: Pin<Box<WaitForCancellationFutureOwned>>,
    idle: Pin<Box<Sleep>>,
    _ticket: Ticket,
}

impl LimitedStream {
    fn check_open(&mut self, context: &mut Context) -> io::Result<()> {
        if self.evicted.as_mut().poll(context).is_ready() || self.idle.as_mut().poll(context).is_ready() {
            return Err(io::ErrorKind::TimedOut.into());
        }
        Ok(())
    }
}

impl AsyncRead for LimitedStream {
    fn poll_read(mut self: Pin<&mut Self>, context: &mut Context, buffer: &mut ReadBuf) -> Poll<io::Result<()>> {
        self.check_open(context)?;
        Pin::new(&mut self.stream).poll_read(context, buffer)
    }
}

impl AsyncWrite for LimitedStream {
    fn poll_write(mut self: Pin<&mut Self>, context: &mut Context, bytes: &[u8]) -> Poll<io::Result<usize>> {
        self.check_open(context)?;
        let written = Pin::new(&mut self.stream).poll_write(context, bytes);
        if written.is_ready() {
            self.idle.as_mut().reset(Instant::now() + MAX_IDLE_TIME);
        }
        written
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_flush(context)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_shutdown(context)
    }
}
