//! The dashboard and the PostgreSQL port. Each has threads of its own, so that no client holds a stream back.

mod connection_limiter;
mod dashboard;
mod postgres;
mod views;

use std::net::{SocketAddr, TcpListener};

pub use dashboard::Dashboard;
pub use postgres::Server;
use tokio::runtime::{Builder, Handle, Runtime};

use crate::catalog::{ADMIN, Verifier};
use crate::options::THREAD_STACK_BYTES;
use crate::random::random_bytes;
use crate::session::Access;
use crate::{Error, Result, Session};

/// Who may log in: the roles of a session's warehouse, and `admin` if that has a password.
#[derive(Clone, Debug)]
pub struct Logins {
    session: Session,
    admin: Option<Verifier>,
    secret: [u8; 32],
}

impl Logins {
    /// With no password, or an empty one, `admin` is disabled.
    pub fn new(session: &Session, admin_password: Option<&str>) -> Result<Self> {
        let admin = admin_password.filter(|password| !password.is_empty()).map(Verifier::new).transpose()?;
        Ok(Self { session: session.clone(), admin, secret: random_bytes()? })
    }

    /// The verifier of the password of `name`, and what that user may do. An unknown name gets a verifier that no
    /// password fits.
    fn find(&self, name: &str) -> Result<(Verifier, Access)> {
        let name = name.to_lowercase();
        let decoy = || Verifier::decoy(&self.secret, &name);
        if name == ADMIN {
            return Ok((self.admin.clone().unwrap_or_else(decoy), Access::Admin));
        }
        let role = self.session.catalog().roles()?.remove(&name);
        let verifier = role.map_or_else(decoy, |role| role.verifier);
        Ok((verifier, Access::Role(name)))
    }
}

/// The `name` is the client's own text, so it is cut short and escaped.
fn log_failed_login(service: &str, name: &str, peer: SocketAddr) {
    tracing::warn!("a login to {service} as {:?} from {peer} failed", format!("{name:.64}"));
}

/// A runtime that works until this is dropped. Unlike a bare one, it can be dropped from async code.
#[derive(Debug)]
struct Threads {
    handle: Handle,
    /// `None` only while it is being dropped.
    runtime: Option<Runtime>,
}

impl Threads {
    fn new(count: usize) -> Result<Self> {
        let mut builder = Builder::new_multi_thread();
        builder.worker_threads(count).event_interval(1).thread_stack_size(THREAD_STACK_BYTES).enable_all();
        let runtime = builder.build().map_err(|error| Error::io("start threads", error))?;
        Ok(Self { handle: runtime.handle().clone(), runtime: Some(runtime) })
    }

    /// A socket for these threads. `option` is the one that chooses its address.
    fn listen(&self, address: &str, option: &str) -> Result<(SocketAddr, tokio::net::TcpListener)> {
        let _entered = self.handle.enter();
        let listening = TcpListener::bind(address).and_then(|socket| {
            socket.set_nonblocking(true)?;
            Ok((socket.local_addr()?, socket.try_into()?))
        });
        listening.map_err(|error| {
            Error::io(format_args!("listen on {address}"), error)
                .with_help(format!("choose another HOST:PORT with {option}"))
        })
    }
}

impl Drop for Threads {
    fn drop(&mut self) {
        if let Some(runtime) = self.runtime.take() {
            runtime.shutdown_background();
        }
    }
}
