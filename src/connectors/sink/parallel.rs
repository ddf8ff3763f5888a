//! Blocking work on several threads.
//!
//! The threads last for one call. They are not those of a pool, so that no micro-batch waits behind a slow disk.

use std::thread;

use parking_lot::Mutex;
use tokio::runtime::Handle;

/// How many tasks wait for a disk or a server at once.
const MAX_WAITING_THREADS: usize = 16;

/// Reading a result evaluates its expressions, which may be deeply nested.
const STACK_BYTES: usize = 16 << 20;

/// Runs `work`, which mostly waits, for several `items` at once. The results are in the order of the items.
pub fn side_by_side<T: Send, R: Send, E: Send>(
    items: Vec<T>,
    work: impl Fn(T) -> Result<R, E> + Sync,
) -> Result<Vec<R>, E> {
    on_threads(MAX_WAITING_THREADS, Handle::try_current().ok(), items, work)
}

/// Runs `work`, which mostly computes, on as many threads as the runtime has, up to `max_threads`.
pub fn on_all_cores<T: Send, R: Send, E: Send>(
    max_threads: usize,
    items: Vec<T>,
    work: impl Fn(T) -> Result<R, E> + Sync,
) -> Result<Vec<R>, E> {
    let runtime = Handle::try_current().ok();
    let cores = runtime.as_ref().map_or(1, |runtime| runtime.metrics().num_workers());
    // A file's writer hands pieces to the runtime if it has one. That pays only while some cores are idle.
    let runtime = runtime.filter(|_| items.len() < cores);
    on_threads(cores.min(max_threads), runtime, items, work)
}

/// After an error no more items are begun, and the error of the earliest item is returned.
fn on_threads<T: Send, R: Send, E: Send>(
    threads: usize,
    runtime: Option<Handle>,
    items: Vec<T>,
    work: impl Fn(T) -> Result<R, E> + Sync,
) -> Result<Vec<R>, E> {
    let threads = threads.min(items.len());
    if threads <= 1 {
        return items.into_iter().map(work).collect();
    }
    let queue = Mutex::new(items.into_iter().enumerate());
    let outcomes = Mutex::new(Vec::new());
    let take_item = || queue.lock().next();
    let work_off_queue = || {
        let _entered = runtime.as_ref().map(Handle::enter);
        while let Some((index, item)) = take_item() {
            let outcome = work(item);
            if outcome.is_err() {
                queue.lock().by_ref().for_each(drop);
            }
            outcomes.lock().push((index, outcome));
        }
    };
    thread::scope(|scope| {
        for _ in 0..threads {
            let builder = thread::Builder::new().name("weir-sink".to_owned()).stack_size(STACK_BYTES);
            if builder.spawn_scoped(scope, work_off_queue).is_err() {
                return work_off_queue();
            }
        }
    });
    let mut outcomes = outcomes.into_inner();
    outcomes.sort_unstable_by_key(|(index, _)| *index);
    outcomes.into_iter().map(|(_, outcome)| outcome).collect()
}
