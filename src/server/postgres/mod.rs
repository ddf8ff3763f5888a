//! The PostgreSQL protocol, over a warehouse.

mod catalog;
mod client;
mod command;
mod connection;
mod limits;
mod login;
mod parameters;
mod prepared;
mod protocol;
mod rehearsal;
mod request;
mod rows;
mod settings;
mod socket;
mod transaction;
mod values;
mod zone;

use std::collections::HashMap;
use std::net::SocketAddr;
use std::path::Path;
use std::sync::{Arc, Weak};
use std::time::Duration;

use connection::Connection;
use parking_lot::Mutex;
use pgwire::tokio::TlsAcceptor;
use rows::failure;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use tokio::net::TcpListener;
use tokio::runtime::Handle;

use super::connection_limiter::ConnectionLimiter;
use super::views::Views;
use super::{Logins, Threads};
use crate::{Error, Result};

/// How long the port stays shut while a job sets up its tables and roles.
const SETTING_UP: Duration = Duration::from_secs(5);

/// A PostgreSQL port. Dropping it ends its connections.
pub struct Server {
    address: SocketAddr,
    threads: Threads,
    socket: Mutex<Option<TcpListener>>,
    port: Arc<Port>,
}

/// What the connections share.
struct Port {
    logins: Logins,
    views: Views,
    /// The threads that run queries. The sockets have others, so that a cancel request is heard however busy these are.
    queries: Threads,
    tls: Option<TlsAcceptor>,
    role_timeout: Mutex<Option<Duration>>,
    /// The connections that are logged in, by the keys of their cancel requests.
    connections: Mutex<HashMap<(i32, i32), Weak<Connection>>>,
}

fn acceptor((certificate, key): (&Path, &Path)) -> Result<TlsAcceptor> {
    let failed = |path: &Path, error| Error::io(format_args!("read {} as PEM", path.display()), error);
    let chain =
        CertificateDer::pem_file_iter(certificate).and_then(Iterator::collect).map_err(|it| failed(certificate, it))?;
    let key = PrivateKeyDer::from_pem_file(key).map_err(|error| failed(key, error))?;
    let settings = rustls::ServerConfig::builder_with_provider(crate::connectors::remote::cryptography())
        .with_safe_default_protocol_versions()
        .and_then(|it| it.with_no_client_auth().with_single_cert(chain, key));
    Ok(Arc::new(settings.map_err(|error| Error::io("set up TLS", error))?).into())
}

impl Server {
    /// How long a statement of a role may take, unless [`set_role_timeout`](Self::set_role_timeout) changes that.
    pub const ROLE_TIMEOUT: Duration = Duration::from_secs(60);

    /// Takes `address` for the session of `logins`, which needs a warehouse. With a certificate and its key, in PEM
    /// files, every client must use TLS. Materialized views run on the tokio runtime that this is called from.
    pub fn bind(address: &str, logins: Logins, tls: Option<(&Path, &Path)>) -> Result<Self> {
        let session = logins.session.clone();
        let tls = tls.map(acceptor).transpose()?;
        if session.options().warehouse.is_none() {
            return Err(Error::new("a server needs a warehouse"));
        }
        let cores = session.options().threads.get();
        // With threads to spare, a light query need not wait for a turn of a heavy one.
        let threads = Threads::new(cores)?;
        let queries = Threads::new(2 * cores + 2)?;
        let (address, socket) = threads.listen(address, "--postgres")?;
        let port = Port {
            logins,
            views: Views::new(session, Handle::current()),
            queries,
            tls,
            role_timeout: Mutex::new(Some(Self::ROLE_TIMEOUT)),
            connections: Mutex::default(),
        };
        Ok(Self { address, threads, socket: Mutex::new(Some(socket)), port: Arc::new(port) })
    }

    /// Sets how long a statement may take for the roles that log in from now on. `None` is no limit.
    pub fn set_role_timeout(&self, timeout: Option<Duration>) {
        *self.port.role_timeout.lock() = timeout;
    }

    /// The address that the port listens on.
    pub fn address(&self) -> SocketAddr {
        self.address
    }

    /// Starts the stored views and lets clients in, once the session's script has started its streams or has ended.
    pub async fn open(&self) -> Result<()> {
        let _ = tokio::time::timeout(SETTING_UP, self.port.logins.session.started().cancelled()).await;
        let Some(socket) = self.socket.lock().take() else { return Ok(()) };
        let port = self.port.clone();
        port.views.resume().await?;
        self.threads.handle.spawn(async move {
            let mut limiter = ConnectionLimiter::new(limits::max_logins());
            loop {
                match socket.accept().await {
                    Ok((client, _)) => {
                        tokio::spawn(socket::serve(client, port.clone(), limiter.enter()));
                        // So that a connection which was evicted is closed before the next is taken.
                        tokio::task::yield_now().await;
                    }
                    // Out of files, most likely, until some client leaves.
                    Err(_) => tokio::time::sleep(Duration::from_millis(100)).await,
                }
            }
        });
        Ok(())
    }

    /// Stops the materialized views, each at a checkpoint.
    pub async fn stop(&self) {
        self.port.views.stop().await;
    }
}
