//! What all the work of one session shares.

use std::sync::Arc;

use weir_core::memory::MemoryBudget;

use crate::ingest::InputCache;
use crate::observe::Observer;
use crate::operators::state::RunDirectory;
use crate::operators::{Resources, Workers};
use crate::options::{Options, THREAD_STACK_BYTES};

/// What all the work of a session shares.
#[derive(Debug)]
pub struct RuntimeContext {
    pub options: Options,
    /// In bytes.
    pub memory_limit: u64,
    pub memory: Arc<MemoryBudget>,
    /// The threads that stateful operators run on.
    pub workers: Arc<Workers>,
    pub observer: Observer,
    pub inputs: InputCache,
    /// When the session began, which is every row's `_arrived` in batch mode.
    pub started: i64,
}

impl RuntimeContext {
    pub fn new(options: Options) -> Arc<Self> {
        let observer = Observer::new(options.rejects.clone());
        let started = crate::types::now();
        let memory_limit = options.memory_limit.unwrap_or_else(usable_memory);
        Arc::new(Self {
            memory_limit,
            memory: MemoryBudget::new(memory_limit as usize),
            workers: Arc::new(Workers::new(options.threads.get(), THREAD_STACK_BYTES)),
            options,
            observer,
            inputs: InputCache::default(),
            started,
        })
    }

    /// What a job's operators run with, if they write their state to `runs`.
    pub fn resources(&self, runs: Arc<RunDirectory>) -> Resources {
        Resources { workers: self.workers.clone(), memory: self.memory.clone(), runs }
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
