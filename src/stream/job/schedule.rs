//! When a job runs its next micro-batch.
//!
//! With a trigger, micro-batches start at fixed intervals. Without one, a micro-batch starts as soon as the input
//! pauses. While input keeps coming, rows gather for about as long as the last micro-batch took.

use std::sync::Arc;
use std::time::Duration;

use tokio::time::Instant;
use weir_core::memory::MemoryBudget;

use crate::types;

/// The bounds on how long rows gather while input keeps coming.
const MIN_GATHER_TIME: Duration = Duration::from_millis(2);
const MAX_GATHER_TIME: Duration = Duration::from_millis(250);

/// How often a job that follows the wall clock looks at it, in microseconds.
const WALL_CLOCK_INTERVAL: i64 = 50_000;

/// Backpressure: reading waits once this many bytes have gathered for the next micro-batch.
const MAX_GATHERED_BYTES: usize = 32 << 20;

/// The least time between two previews of the rows that are not final yet.
const MIN_PREVIEW_INTERVAL: Duration = Duration::from_millis(100);

/// After a preview, the next one waits at least this many times as long as its micro-batch took.
const PREVIEW_REST_FACTOR: u32 = 20;

pub struct Schedule {
    trigger: Option<Duration>,
    next_batch: Option<Instant>,
    gather_time: Duration,
    /// When the oldest row that waits for a micro-batch was received.
    oldest_row: Option<std::time::Instant>,
    gathered_bytes: usize,
    memory: Arc<MemoryBudget>,
    next_preview: Instant,
    /// Whether rows have come since the last preview.
    is_preview_stale: bool,
}

impl Schedule {
    /// No more gathers than fills one buffer of the `memory`.
    pub fn new(trigger: Option<Duration>, memory: Arc<MemoryBudget>) -> Self {
        Self {
            trigger,
            next_batch: trigger.map(|trigger| Instant::now() + trigger),
            gather_time: MIN_GATHER_TIME,
            oldest_row: None,
            gathered_bytes: 0,
            memory,
            next_preview: Instant::now(),
            is_preview_stale: false,
        }
    }

    pub fn add_rows(&mut self, received: std::time::Instant, bytes: usize) {
        self.oldest_row.get_or_insert(received);
        self.gathered_bytes += bytes;
    }

    pub fn has_rows(&self) -> bool {
        self.oldest_row.is_some()
    }

    /// Whether reading must wait for the next micro-batch.
    pub fn is_full(&self) -> bool {
        self.gathered_bytes >= self.memory.buffer_bytes().clamp(1, MAX_GATHERED_BYTES)
    }

    /// Asks for a micro-batch once rows have had their time to gather, unless one is scheduled.
    pub fn request_batch(&mut self) {
        self.next_batch.get_or_insert_with(|| Instant::now() + self.gather_time);
    }

    /// Asks for a micro-batch at once, unless one is scheduled.
    pub fn request_batch_now(&mut self) {
        self.next_batch.get_or_insert_with(Instant::now);
    }

    /// When the next micro-batch is due, if no more input comes. Only the trigger counts, if there is one.
    pub fn deadline(&self, next_checkpoint: Option<Instant>, follows_wall_clock: bool) -> Option<Instant> {
        if self.trigger.is_some() {
            return self.next_batch;
        }
        let wall_clock = follows_wall_clock.then(next_wall_clock_tick);
        let preview = self.is_preview_stale.then_some(self.next_preview);
        [self.next_batch, next_checkpoint, wall_clock, preview].into_iter().flatten().min()
    }

    /// Whether a micro-batch should start before its deadline.
    pub fn should_start_early(&self, is_input_idle: impl FnOnce() -> bool) -> bool {
        self.trigger.is_none() && (self.is_full() || (self.has_rows() && is_input_idle()))
    }

    /// Whether the micro-batch that starts `now` should preview the open rows. Call it only if they are wanted.
    pub fn is_preview_due(&mut self, now: Instant) -> bool {
        self.is_preview_stale |= self.has_rows();
        self.is_preview_stale && self.next_preview <= now
    }

    pub fn end_preview(&mut self, batch_time: Duration) {
        self.next_preview = Instant::now() + MIN_PREVIEW_INTERVAL.max(PREVIEW_REST_FACTOR * batch_time);
        self.is_preview_stale = false;
    }

    /// Schedules what follows a micro-batch whose operators took `operator_time`, and gives when its oldest row came.
    pub fn end_batch(&mut self, operator_time: Duration) -> Option<std::time::Instant> {
        // A costly micro-batch is mostly costly however few its rows, so it is worth gathering more.
        self.gather_time = operator_time.clamp(MIN_GATHER_TIME, MAX_GATHER_TIME);
        self.next_batch = match (self.next_batch, self.trigger) {
            (Some(last), Some(trigger)) => Some((last + trigger).max(Instant::now())),
            _ => None,
        };
        self.gathered_bytes = 0;
        self.oldest_row.take()
    }
}

/// The next whole multiple of the interval on the wall clock, where windows of it end.
fn next_wall_clock_tick() -> Instant {
    let micros_left = WALL_CLOCK_INTERVAL - types::now().rem_euclid(WALL_CLOCK_INTERVAL);
    Instant::now() + Duration::from_micros(micros_left as u64)
}
