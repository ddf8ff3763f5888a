//! The dashboard and the PostgreSQL port. Each has threads of its own, so that no client holds a stream back.

mod dashboard;
mod lobby;
mod postgres;
mod views;

use std::net::{SocketAddr, TcpListener};

pub use dashboard::Dashboard;
pub use postgres::Server;
use tokio::runtime::{Builder, Handle, Runtime};

use crate::catalog::{ADMIN, Verifier};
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

    /// What checks the password of `name`, and what that lets it do.
    fn find(&self, name: &str) -> Result<(Verifier, Access)> {
        let name = name.to_lowercase();
        let (found, access) = match &*name {
            ADMIN => (self.admin.clone(), Access::Admin),
            _ => (self.session.catalog().roles()?.remove(&name).map(|role| role.verifier), Access::Role(name.clone())),
        };
        Ok((found.unwrap_or_else(|| Verifier::decoy(&self.secret, &name)), access))
    }
}

/// The `name` is the client's own text, so it is cut short and escaped.
fn log_failed_login(place: &str, name: &str, peer: SocketAddr) {
    tracing::warn!("a login to {place} as {:?} from {peer} failed", format!("{name:.64}"));
}

/// Threads that work until this is dropped.
#[derive(Debug)]
struct Threads(Handle, Option<Runtime>);

impl Threads {
    fn new(count: usize) -> Result<Self> {
        let mut builder = Builder::new_multi_thread();
        let runtime = builder.worker_threads(count).event_interval(1).thread_stack_size(16 << 20).enable_all().build();
        runtime.map(|it| Self(it.handle().clone(), Some(it))).map_err(|error| Error::io("start threads", error))
    }

    /// A socket for these threads. `option` is the one that chooses its address.
    fn listen(&self, address: &str, option: &str) -> Result<(SocketAddr, tokio::net::TcpListener)> {
        let _entered = self.0.enter();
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
        self.1.take().into_iter().for_each(Runtime::shutdown_background);
    }
}
