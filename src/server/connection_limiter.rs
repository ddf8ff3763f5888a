//! A limit on connections that have not shown who they are.
//!
//! When it is reached the oldest is closed, and not the newest refused, so that idle connections lock nobody out.

use std::collections::BTreeMap;
use std::sync::Arc;

use parking_lot::Mutex;
use tokio_util::sync::CancellationToken;

/// Counts the connections that have not logged in, and evicts the oldest when there are too many.
pub struct ConnectionLimiter {
    capacity: usize,
    /// What closes each connection, in their order of arrival.
    connections: Arc<Mutex<BTreeMap<u64, CancellationToken>>>,
    arrivals: u64,
}

/// A connection's place in a [`ConnectionLimiter`]. Dropping it leaves.
pub struct Ticket {
    connections: Arc<Mutex<BTreeMap<u64, CancellationToken>>>,
    number: u64,
    /// Cancelled when the connection must make room for a newer one.
    pub evicted: CancellationToken,
}

impl ConnectionLimiter {
    pub fn new(capacity: usize) -> Self {
        Self { capacity, connections: Arc::default(), arrivals: 0 }
    }

    pub fn enter(&mut self) -> Ticket {
        let mut connections = self.connections.lock();
        if connections.len() >= self.capacity
            && let Some((_, oldest)) = connections.pop_first()
        {
            oldest.cancel();
        }
        self.arrivals += 1;
        let evicted = CancellationToken::new();
        connections.insert(self.arrivals, evicted.clone());
        Ticket { connections: self.connections.clone(), number: self.arrivals, evicted }
    }
}

impl Drop for Ticket {
    fn drop(&mut self) {
        self.connections.lock().remove(&self.number);
    }
}
