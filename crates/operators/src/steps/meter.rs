//! Counters for one node of a running plan.

use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

/// How large some state is. An entry that a checkpoint has written, and that is still in memory, counts in both places.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct StateSize {
    /// What it takes of the memory budget.
    pub memory_bytes: u64,
    /// The size of its runs.
    pub disk_bytes: u64,
}

/// How many rows a node has emitted, and how much state it holds. Clones share their counters.
#[derive(Clone, Debug, Default)]
pub struct Meter(Arc<Counters>);

#[derive(Debug, Default)]
struct Counters {
    rows: AtomicUsize,
    state: Mutex<StateSize>,
}

impl Meter {
    /// Counts more emitted rows.
    pub fn add_rows(&self, rows: usize) {
        self.0.rows.fetch_add(rows, Relaxed);
    }

    /// Notes the size of the state.
    pub fn set_state(&self, size: StateSize) {
        *self.0.state.lock() = size;
    }

    /// How many rows have been emitted.
    pub fn rows(&self) -> usize {
        self.0.rows.load(Relaxed)
    }

    /// The size of the state when it was last measured.
    pub fn state(&self) -> StateSize {
        *self.0.state.lock()
    }
}
