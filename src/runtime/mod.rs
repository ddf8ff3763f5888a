//! Runs plans: the micro-batch loop for streams, and the scans of bounded queries.

mod bounded;
#[cfg(feature = "cluster")]
mod cluster;
mod decoding;
mod durable;
mod feed;
mod input;
mod inputs;
mod intake;
mod job;
mod opening;
mod physical;
mod pool;
mod rank;
mod reading;
mod rerun;
mod rows;
mod sample;
mod scan;
mod sort;
mod sort_keys;
mod statement;
mod tree;
mod watch;

use std::sync::Arc;

pub use bounded::{Bounded, explain_failure};
#[cfg(feature = "cluster")]
pub use cluster::{run_executor, run_scheduler};
pub use durable::Durable;
pub use input::InputState;
pub use inputs::Inputs;
pub use job::{Job, Query};
pub use physical::BySize;
pub use pool::Pool;
pub use rerun::function;
pub use sample::Sample;
pub use scan::check_sample;

use crate::Options;
use crate::observe::Observer;

/// What all the work of a session shares.
#[derive(Debug)]
pub struct Shared {
    pub options: Options,
    /// In bytes.
    pub memory_limit: u64,
    pub observer: Observer,
    pub inputs: Inputs,
    /// When the session began, which is every row's `_arrived` in batch mode.
    pub started: i64,
}

impl Shared {
    pub fn new(options: Options) -> Arc<Self> {
        let (observer, started) = (Observer::new(options.rejects.clone()), crate::types::now());
        Arc::new(Self {
            memory_limit: options.memory_limit.unwrap_or_else(usable_memory),
            options,
            observer,
            inputs: Inputs::default(),
            started,
        })
    }
}

/// Most of what the machine, or the process's cgroup, has.
fn usable_memory() -> u64 {
    let total = sysinfo::System::new().ok().and_then(|mut system| {
        system.refresh_memory();
        Some(system.cgroup_limits().map_or(system.total_memory(), |limits| limits.total_memory)).filter(|&it| it > 0)
    });
    total.unwrap_or(4 << 30) / 5 * 4
}
