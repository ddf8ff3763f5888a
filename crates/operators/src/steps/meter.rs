//! Counters for one node of a running plan.

use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

/// How many rows a node has emitted, and how much state it holds. Clones share their counters.
#[derive(Clone, Debug, Default)]
pub struct Meter(Arc<Counters>);

#[derive(Debug, Default)]
struct Counters {
    rows: AtomicUsize,
    bytes: AtomicUsize,
}

impl Meter {
    /// Counts more emitted rows.
    pub fn add_rows(&self, rows: usize) {
        self.0.rows.fetch_add(rows, Relaxed);
    }

    /// Notes the size of the state.
    pub fn set_bytes(&self, bytes: usize) {
        self.0.bytes.store(bytes, Relaxed);
    }

    /// How many rows have been emitted.
    pub fn rows(&self) -> usize {
        self.0.rows.load(Relaxed)
    }

    /// The size of the state when it was last measured.
    pub fn bytes(&self) -> usize {
        self.0.bytes.load(Relaxed)
    }
}
