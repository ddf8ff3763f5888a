//! One connection: who has logged in, and the limits within which its statements run.

use std::collections::HashMap;
use std::future::pending;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};

use parking_lot::Mutex;
use pgwire::api::Type;
use pgwire::error::{ErrorInfo, PgWireError, PgWireResult};
use pgwire::messages::response::TransactionStatus;
use tokio_util::sync::CancellationToken;
use tokio_util::task::AbortOnDropHandle;

use super::client::Client;
use super::limits::{RESERVED_FOR_ADMIN, max_connections, outgrown};
use super::login::Attempt;
use super::prepared::Prepared;
use super::settings::{REPORTED, Values, time_text};
use super::{Port, failure};
use crate::Error;
use crate::session::Access;

pub struct Connection {
    pub port: Arc<Port>,
    pub attempt: Mutex<Option<Attempt>>,
    pub prepared: Mutex<Prepared>,
    /// The types of the columns that each prepared statement was said to give, by a hash of its text.
    pub told: Mutex<HashMap<u64, Vec<Type>>>,
    /// How many statements of the current message, or since the last Sync, have changed something.
    pub changes: AtomicUsize,
    /// The settings as the client was last told them.
    reported: Mutex<Values>,
    client: OnceLock<Arc<Client>>,
    /// The process id and the secret with which another connection may cancel this one's query.
    key: OnceLock<(i32, i32)>,
    /// What a cancel request stops: the statements under way, which are several where portals are open.
    running: Mutex<CancellationToken>,
}

impl Connection {
    pub fn new(port: Arc<Port>) -> Arc<Self> {
        Arc::new(Self {
            port,
            attempt: Mutex::default(),
            prepared: Mutex::default(),
            told: Mutex::default(),
            changes: AtomicUsize::new(0),
            reported: Mutex::default(),
            client: OnceLock::new(),
            key: OnceLock::new(),
            running: Mutex::default(),
        })
    }

    /// Lets in a `client` whose password is right, if there is room.
    pub fn log_in(self: &Arc<Self>, client: Client, key: (i32, i32)) -> PgWireResult<()> {
        let limit = max_connections() - if client.access == Access::Admin { 0 } else { RESERVED_FOR_ADMIN };
        let mut connections = self.port.connections.lock();
        if connections.len() >= limit {
            let message = format!("too many connections: {limit} clients are logged in");
            return Err(failure("53300", message).hint("close some, or share them through a pool").into());
        }
        connections.insert(key, Arc::downgrade(self));
        self.key.get_or_init(|| key);
        self.client.get_or_init(|| Arc::new(client));
        Ok(())
    }

    pub fn client(&self) -> PgWireResult<Arc<Client>> {
        self.client.get().cloned().ok_or_else(|| failure("08P01", "log in first").into())
    }

    pub fn cancellation(&self) -> CancellationToken {
        self.running.lock().clone()
    }

    pub fn cancel(&self) {
        std::mem::take(&mut *self.running.lock()).cancel();
    }

    /// Does `work` on the threads of the queries, unless it is cancelled.
    pub async fn apart<T: Send + 'static>(
        &self,
        work: impl Future<Output = PgWireResult<T>> + Send + 'static,
    ) -> PgWireResult<T> {
        let task = AbortOnDropHandle::new(self.port.queries.handle.spawn(work));
        self.cancellation().run_until_cancelled(task).await.ok_or_else(Error::interrupted)?.map_err(Error::from)?
    }

    /// Does the `work` of one statement, and drops it once it takes too long or, for a role, too much memory.
    pub async fn within_limits<T>(&self, work: impl Future<Output = PgWireResult<T>>) -> PgWireResult<T> {
        let client = self.client()?;
        let max_time = client.transaction.lock().statement_time();
        let timed_out = async {
            let Some(time) = max_time else { return pending().await };
            tokio::time::sleep(time).await;
            let hint = format!("statement_timeout is {}; the server's --role-timeout limits a role's", time_text(time));
            PgWireError::from(failure("57014", "canceling statement due to statement timeout").hint(hint))
        };
        tokio::select! {
            biased;
            done = work => done,
            error = timed_out => Err(error),
            error = outgrown(client.session.memory_limit()), if client.access != Access::Admin => Err(error),
        }
    }

    /// The reported settings that the client has not been told yet.
    pub fn changed_settings(&self) -> PgWireResult<Values> {
        let client = self.client()?;
        let mut reported = self.reported.lock();
        let current = REPORTED.into_iter().map(|name| (name, client.setting(name)));
        let changed: Values = current.filter(|(name, value)| reported.get(name) != Some(value)).collect();
        reported.extend(changed.clone());
        Ok(changed)
    }

    /// Ends an implicit transaction and closes its portals, at the end of a message or at a Sync.
    pub fn finish_batch(&self) -> PgWireResult<()> {
        let client = self.client()?;
        let mut transaction = client.transaction.lock();
        transaction.commit_if_implicit();
        if transaction.status == TransactionStatus::Idle {
            self.prepared.lock().close_portals();
        }
        self.changes.store(0, Relaxed);
        Ok(())
    }

    /// Undoes what `error` undoes in PostgreSQL, as far as that can be done, and adds to it what stays applied.
    pub fn fail(&self, error: PgWireError) -> PgWireResult<PgWireError> {
        self.client()?.transaction.lock().fail();
        let mut error = ErrorInfo::from(error);
        let changes = self.changes.swap(0, Relaxed);
        if changes > 0 {
            error.message += &format!(" (weir has no transactions: the {changes} changes before this stay applied)");
        }
        Ok(PgWireError::UserError(error.into()))
    }
}

impl Drop for Connection {
    fn drop(&mut self) {
        if let Some(key) = self.key.get() {
            self.port.connections.lock().remove(key);
        }
    }
}
