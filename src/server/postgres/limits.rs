//! What one client may take of the server. `docs/serve.md` states each limit.

use std::time::Duration;

use pgwire::error::PgWireError;
use sysinfo::{ProcessRefreshKind, ProcessesToUpdate, System};

use super::failure;
use crate::open_files::max_clients;

pub const MAX_LOGIN_TIME: Duration = Duration::from_secs(10);
pub const MAX_LOGIN_MESSAGE_BYTES: usize = 10_000;
pub const MAX_MESSAGE_BYTES: usize = 16 << 20;
pub const MAX_STATEMENT_BYTES: usize = 4 << 20;

/// The size limit of a statement once its parameters are substituted. One parameter may be used many times.
pub const MAX_EXPANDED_BYTES: usize = 32 << 20;

/// The size limit of all the statements and portals that a connection has open.
pub const MAX_PREPARED_BYTES: usize = 64 << 20;
pub const MAX_PORTALS: usize = 100;
pub const MAX_SAVEPOINTS: usize = 1000;

/// The connections that only `admin` may have, so that it gets in when the roles have all the others.
pub const RESERVED_FOR_ADMIN: usize = 3;

/// How many clients may be logged in.
pub fn max_connections() -> usize {
    (max_clients() / 2).clamp(RESERVED_FOR_ADMIN + 1, 256)
}

/// How many clients may be logging in at once.
pub fn max_logins() -> usize {
    (max_clients() / 4).clamp(1, 128)
}

/// Completes once the process has grown by more than `memory_limit` since this was first awaited.
///
/// A query's sorts, joins and aggregates keep to the limit themselves. This is for what nothing counts, such as very
/// long values on their way from one step to the next.
pub async fn outgrown(memory_limit: u64) -> PgWireError {
    /// Below this, growth may be only the allocator's and the streams' own.
    const MIN_GROWTH: u64 = 256 << 20;
    const INTERVAL: Duration = Duration::from_millis(25);
    let mut least = u64::MAX;
    loop {
        tokio::time::sleep(INTERVAL).await;
        let resident = resident_bytes().unwrap_or(0);
        least = least.min(resident);
        if resident - least > memory_limit.max(MIN_GROWTH) {
            return failure("53200", "the statement needs more memory than the server's limit")
                .hint("ask for less, or raise the server's --memory-limit")
                .into();
        }
    }
}

fn resident_bytes() -> Option<u64> {
    let process = sysinfo::get_current_pid().ok()?;
    let mut system = System::new().ok()?;
    let memory = ProcessRefreshKind::nothing().without_tasks().with_memory();
    system.refresh_processes_specifics(ProcessesToUpdate::Some(&[process]), false, memory);
    Some(system.process(process)?.memory())
}
