//! The threads that operators run on.

use std::sync::OnceLock;

use rayon::iter::{IndexedParallelIterator, IntoParallelIterator, ParallelIterator};
use rayon::{ThreadPool, ThreadPoolBuilder};
use weir_core::{Error, Result};

/// Less work than this is done on the calling thread, which takes no longer than to wake others.
const MIN_PARALLEL_ROWS: usize = 8192;
const MIN_PARALLEL_BYTES: usize = 256 << 10;

/// A pool of threads, which are started when they are first needed.
#[derive(Debug)]
pub struct Workers {
    threads: usize,
    stack_bytes: usize,
    min_parallel_rows: usize,
    pool: OnceLock<Result<ThreadPool>>,
}

static CALLING_THREAD: Workers = Workers::new(1, 0);

impl Workers {
    /// With one thread, all work is done on the thread that asks for it.
    pub const fn new(threads: usize, stack_bytes: usize) -> Self {
        Self { threads, stack_bytes, min_parallel_rows: MIN_PARALLEL_ROWS, pool: OnceLock::new() }
    }

    /// The same workers, which share out even so few `rows`. Tests reach all paths with small inputs in that way.
    pub fn sharing_from(self, rows: usize) -> Self {
        Self { min_parallel_rows: rows, ..self }
    }

    /// How many threads it has.
    pub fn threads(&self) -> usize {
        self.threads
    }

    /// These workers if there are enough `rows` to share out, and else only the calling thread.
    pub fn for_rows(&self, rows: usize) -> &Self {
        if rows >= self.min_parallel_rows { self } else { &CALLING_THREAD }
    }

    /// The same as [`Self::for_rows`], for work that is measured in `bytes`.
    pub fn for_bytes(&self, bytes: usize) -> &Self {
        if bytes >= MIN_PARALLEL_BYTES { self } else { &CALLING_THREAD }
    }

    /// Applies `work` to each of `items`, on all the threads, and gives the results in their order.
    pub fn try_map<T: Send, U: Send>(&self, items: Vec<T>, work: impl Fn(T) -> Result<U> + Sync) -> Result<Vec<U>> {
        if self.threads == 1 || items.len() <= 1 {
            return items.into_iter().map(work).collect();
        }
        let start = || {
            let builder = ThreadPoolBuilder::new().num_threads(self.threads).stack_size(self.stack_bytes);
            let builder = builder.thread_name(|_| "weir-operator".to_owned());
            builder.build().map_err(|error| Error::io("start threads", error))
        };
        let pool = self.pool.get_or_init(start).as_ref().map_err(Error::clone)?;
        pool.install(|| items.into_par_iter().with_max_len(1).map(&work).collect())
    }
}
