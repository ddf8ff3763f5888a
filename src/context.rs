//! What all the work of one session shares.

use std::sync::Arc;

use weir_core::memory::MemoryBudget;

use crate::connectors::source::chunk::CHUNK_BYTES;
use crate::ingest::InputCache;
use crate::observe::Observer;
use crate::operators::state::RunDirectory;
use crate::operators::{Resources, Workers};
use crate::options::{Options, THREAD_STACK_BYTES};

/// So many pending events keep a thread busy.
const PENDING_PER_THREAD: usize = 6;

/// How many events may be pending, however little memory there is.
const MIN_INTAKE_DEPTH: usize = 3;

/// How many of the memory budget's buffers the pending events may fill.
const INTAKE_BUFFERS: usize = 4;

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
        let memory = MemoryBudget::new(options.memory_bytes() as usize);
        let workers = Arc::new(Workers::new(options.threads.get(), THREAD_STACK_BYTES));
        Self::with(options, memory, workers)
    }

    /// The context of another session, which shares this one's memory and threads.
    pub fn sibling(&self, options: Options) -> Arc<Self> {
        Self::with(options, self.memory.clone(), self.workers.clone())
    }

    fn with(options: Options, memory: Arc<MemoryBudget>, workers: Arc<Workers>) -> Arc<Self> {
        Arc::new(Self {
            memory_limit: memory.limit() as u64,
            memory,
            workers,
            observer: Observer::new(options.rejects.clone()),
            options,
            inputs: InputCache::default(),
            started: crate::types::now(),
        })
    }

    /// How many of one source's events may wait to be decoded or confirmed, if each chunk gives `rows_bytes` of rows.
    /// Beyond that the source waits.
    pub fn intake_depth(&self, rows_bytes: usize) -> usize {
        let for_memory = INTAKE_BUFFERS * self.memory.buffer_bytes() / (CHUNK_BYTES + rows_bytes);
        (PENDING_PER_THREAD * self.options.threads.get()).min(for_memory.max(MIN_INTAKE_DEPTH))
    }

    /// What a job's operators run with, if they write their state to `runs`.
    pub fn resources(&self, runs: Arc<RunDirectory>) -> Resources {
        Resources { workers: self.workers.clone(), memory: self.memory.clone(), runs }
    }
}
