//! When the next checkpoint is due, so that checkpoints take a small share of a job's time.

use std::time::Duration;

use tokio::time::Instant;

/// The pause after a checkpoint is this many times as long as gathering it took, so that it costs the loop little.
const GATHER_PAUSE_FACTOR: u32 = 20;

/// Under a backlog, the pause is this many times as long as the next checkpoint is expected to take.
const BACKLOG_PAUSE_FACTOR: u32 = 10;

/// About how fast changed state is written, with the results that it makes.
const WRITTEN_BYTES_PER_SECOND: f64 = 100e6;

const MAX_PAUSE: Duration = Duration::from_secs(10);

pub struct Pace {
    interval: Duration,
    last_started: Instant,
    last_duration: Duration,
    not_before: Instant,
    /// While input is waiting, the rows that a checkpoint would write are soon replaced. It is put off until this.
    backlog_until: Option<Instant>,
}

impl Pace {
    /// The first checkpoint is due at once, and later ones at most every `interval`.
    pub fn new(interval: Duration) -> Self {
        let now = Instant::now();
        Self { interval, last_started: now, last_duration: Duration::ZERO, not_before: now, backlog_until: None }
    }

    pub fn next(&self) -> Instant {
        self.backlog_until.map_or(self.not_before, |until| until.max(self.not_before))
    }

    /// `backlog` has the size of the state that has changed, if more input is waiting.
    pub fn note_load(&mut self, backlog: Option<usize>) {
        self.backlog_until = backlog.map(|dirty_bytes| {
            let for_state = Duration::from_secs_f64(dirty_bytes as f64 / WRITTEN_BYTES_PER_SECOND);
            let expected = for_state.max(self.last_duration);
            self.last_started + (BACKLOG_PAUSE_FACTOR * expected).min(MAX_PAUSE).max(2 * self.last_duration)
        });
    }

    /// Notes that a checkpoint has been gathered, from `started` until now.
    pub fn note_gathering(&mut self, started: Instant) {
        let pause = (GATHER_PAUSE_FACTOR * started.elapsed()).min(MAX_PAUSE);
        self.last_started = started;
        self.not_before = started + self.interval.max(pause);
    }

    /// A checkpoint that rewrites a large result leaves the disk and the cores alone for as long as it took.
    pub fn note_commit(&mut self, duration: Duration) {
        self.last_duration = duration;
        self.not_before = self.not_before.max(Instant::now() + duration.min(MAX_PAUSE));
    }
}
