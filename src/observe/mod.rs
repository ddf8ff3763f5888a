//! Counters, latencies, and the rows that were set aside. How they are shown is not decided here.

mod board;
mod recent;
mod reject;
mod rejects_file;
mod rejects_objects;
mod rotation;
mod summary;

use std::path::PathBuf;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

pub use board::{Board, CheckpointMetrics, JobMetrics, QueryStatus, StreamMetrics};
use parking_lot::Mutex;
pub use recent::{RECENT_ROWS, Recent};
pub use reject::{Reject, RejectKind, RejectMaker, excerpt_of};
use rejects_file::RejectsFile;
pub use rejects_objects::{new_rejects_object, put_rejects_object};
pub use rotation::{rotate, rotated_name};
pub use summary::{Latencies, Percentiles, Summary};

use crate::Result;

/// A count for one session, which also goes to the process's `metrics` recorder.
#[derive(Debug)]
struct Counter {
    count: AtomicU64,
    metric: metrics::Counter,
}

impl Counter {
    fn new(name: &'static str) -> Self {
        Self { count: AtomicU64::new(0), metric: metrics::counter!(name) }
    }

    fn add(&self, amount: u64) {
        self.count.fetch_add(amount, Relaxed);
        self.metric.increment(amount);
    }

    fn get(&self) -> u64 {
        self.count.load(Relaxed)
    }
}

#[derive(Debug, Default)]
struct BatchLatencies {
    all: Latencies,
    newest: Duration,
}

/// The one place where a session's rows are counted and its rejects are kept.
#[derive(Debug)]
pub struct Observer {
    read: Counter,
    late: Counter,
    bad: Counter,
    skipped: Counter,
    results_bad: Counter,
    batches: Counter,
    bytes: Counter,
    bytes_expected: AtomicU64,
    provisional: AtomicU64,
    latencies: Mutex<BatchLatencies>,
    rejects: Mutex<RejectsFile>,
}

impl Observer {
    pub fn new(rejects: Option<PathBuf>) -> Self {
        Self {
            read: Counter::new("weir_rows_read_total"),
            late: Counter::new("weir_rows_late_total"),
            bad: Counter::new("weir_rows_bad_total"),
            skipped: Counter::new("weir_rows_skipped_total"),
            results_bad: Counter::new("weir_results_bad_total"),
            batches: Counter::new("weir_batches_total"),
            bytes: Counter::new("weir_read_bytes_total"),
            bytes_expected: AtomicU64::new(0),
            provisional: AtomicU64::new(0),
            latencies: Mutex::default(),
            rejects: Mutex::new(RejectsFile::new(rejects)),
        }
    }

    /// Counts input rows, good or not, and their bytes as stored.
    pub fn read(&self, rows: u64, bytes: u64) {
        self.read.add(rows);
        self.bytes.add(bytes);
    }

    /// Counts records that are no rows, such as titles and comments.
    pub fn skip(&self, records: u64) {
        self.skipped.add(records);
    }

    pub fn rows_read(&self) -> u64 {
        self.read.get()
    }

    /// How many of the bad rows were last lines that the next run reads again.
    pub fn provisional_rows(&self) -> u64 {
        self.provisional.load(Relaxed)
    }

    /// Adds to the bytes that a progress bar counts up to.
    pub fn expect_bytes(&self, bytes: u64) {
        self.bytes_expected.fetch_add(bytes, Relaxed);
    }

    /// Counts a micro-batch whose first row came `latency` ago, or a bounded statement.
    pub fn batch(&self, latency: Option<Duration>) {
        self.batches.add(1);
        if let Some(latency) = latency {
            metrics::histogram!("weir_batch_latency_seconds").record(latency);
            let mut latencies = self.latencies.lock();
            latencies.all.record(latency);
            latencies.newest = latency;
        }
    }

    /// Counts, keeps and warns of rows that were read and not accepted.
    pub fn reject(&self, rejects: &[Reject]) -> Result<()> {
        if rejects.is_empty() {
            return Ok(());
        }
        let counters =
            [(RejectKind::Late, &self.late), (RejectKind::Bad, &self.bad), (RejectKind::Result, &self.results_bad)];
        for (kind, counter) in counters {
            counter.add(rejects.iter().filter(|reject| reject.kind == kind).count() as u64);
        }
        self.provisional.fetch_add(rejects.iter().filter(|reject| reject.is_provisional).count() as u64, Relaxed);
        self.rejects.lock().append(rejects)
    }

    /// Counts and warns of result rows that a sink refused, and gives their lines for the caller to keep.
    pub fn reject_results_apart(&self, rejects: &[Reject]) -> Vec<u8> {
        if !rejects.is_empty() {
            self.results_bad.add(rejects.len() as u64);
            self.rejects.lock().report(rejects);
        }
        reject::lines_of(rejects)
    }

    /// Has rejects wait for [`Self::take_held_rejects`], to go to the file at `default` unless another was named.
    pub fn hold_rejects(&self, default: Option<PathBuf>) {
        self.rejects.lock().hold(default);
    }

    pub fn stop_holding_rejects(&self) {
        self.rejects.lock().held = None;
    }

    pub fn held_reject_bytes(&self) -> usize {
        self.rejects.lock().held.as_ref().map_or(0, Vec::len)
    }

    /// The file of rejects, and the lines that have waited for it.
    pub fn take_held_rejects(&self) -> (PathBuf, Vec<u8>) {
        self.rejects.lock().take_held()
    }

    /// The newest rejects, as their file has them, with long text cut short.
    pub fn latest_rejects(&self) -> Vec<serde_json::Value> {
        self.rejects.lock().latest.iter().rev().map(Reject::preview).collect()
    }

    /// Counts the bad row on which a table failed.
    pub fn fatal_row(&self) {
        self.read.add(1);
        self.bad.add(1);
    }

    /// Warns of the rejects that have had no warning yet.
    pub fn warn_of_the_rest(&self) {
        self.rejects.lock().warn_of_the_rest();
    }

    pub fn summary(&self) -> Summary {
        let rows_late = self.late.get();
        let rows_bad = self.bad.get();
        let rows_read = self.read.get();
        let latencies = self.latencies.lock();
        Summary {
            rows_read,
            rows_accepted: rows_read.saturating_sub(rows_late + rows_bad),
            rows_late,
            rows_bad,
            rows_skipped: self.skipped.get(),
            results_bad: self.results_bad.get(),
            batches: self.batches.get(),
            bytes_read: self.bytes.get(),
            bytes_expected: self.bytes_expected.load(Relaxed),
            latency_ms: latencies.all.percentiles(),
            lag: latencies.newest,
            rejects: self.rejects.lock().path_in_use(),
        }
    }
}
