//! The dashboard and the PostgreSQL port. Each has threads of its own, so that no client holds a stream back.

mod dashboard;
mod postgres;
mod views;

use std::net::{SocketAddr, TcpListener};

pub use dashboard::Dashboard;
pub use postgres::Server;
use tokio::runtime::{Builder, Runtime};

use crate::catalog::{ADMIN, Verifier};
use crate::secret::random_bytes;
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

/// A socket that listens, and the threads that serve it until this is dropped.
#[derive(Debug)]
struct Listening {
    address: SocketAddr,
    runtime: Option<Runtime>,
}

impl Listening {
    /// `option` is the one that chooses the address.
    fn on(address: &str, option: &str, threads: usize) -> Result<(Self, tokio::net::TcpListener)> {
        let failed = |error| {
            Error::io(format_args!("listen on {address}"), error)
                .with_help(format!("choose another HOST:PORT with {option}"))
        };
        let socket = TcpListener::bind(address).map_err(failed)?;
        let runtime =
            Builder::new_multi_thread().worker_threads(threads).thread_stack_size(16 << 20).enable_all().build();
        let listening = Self { address: socket.local_addr().map_err(failed)?, runtime: Some(runtime.map_err(failed)?) };
        let entered = listening.runtime.as_ref().map(Runtime::enter);
        let socket = socket.set_nonblocking(true).and_then(|()| socket.try_into()).map_err(failed);
        drop(entered);
        Ok((listening, socket?))
    }

    fn spawn(&self, work: impl Future<Output: Send> + Send + 'static) {
        self.runtime.as_ref().map(|runtime| runtime.spawn(work));
    }
}

impl Drop for Listening {
    fn drop(&mut self) {
        self.runtime.take().into_iter().for_each(Runtime::shutdown_background);
    }
}
