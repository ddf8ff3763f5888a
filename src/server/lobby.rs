//! A limit on connections that have not shown who they are.
//!
//! When it is reached the oldest is closed, and not the newest refused, so that idle connections lock nobody out.

use std::collections::BTreeMap;
use std::sync::Arc;

use parking_lot::Mutex;
use tokio_util::sync::CancellationToken;

pub struct Lobby {
    capacity: usize,
    /// What closes each connection, in their order of arrival.
    waiting: Arc<Mutex<BTreeMap<u64, CancellationToken>>>,
    arrivals: u64,
}

/// A connection's place in a [`Lobby`]. Dropping it leaves.
pub struct Ticket {
    waiting: Arc<Mutex<BTreeMap<u64, CancellationToken>>>,
    number: u64,
    /// Cancelled when the connection must make room for a newer one.
    pub evicted: CancellationToken,
}

impl Lobby {
    pub fn new(capacity: usize) -> Self {
        Self { capacity, waiting: Arc::default(), arrivals: 0 }
    }

    pub fn enter(&mut self) -> Ticket {
        let mut waiting = self.waiting.lock();
        if waiting.len() >= self.capacity
            && let Some((_, oldest)) = waiting.pop_first()
        {
            oldest.cancel();
        }
        self.arrivals += 1;
        let evicted = CancellationToken::new();
        waiting.insert(self.arrivals, evicted.clone());
        Ticket { waiting: self.waiting.clone(), number: self.arrivals, evicted }
    }
}

impl Drop for Ticket {
    fn drop(&mut self) {
        self.waiting.lock().remove(&self.number);
    }
}
