//! Counters, latencies, and the rows that were set aside. How they are shown is not decided here.

mod board;
mod recent;
mod rejects;
mod rotation;

use std::path::PathBuf;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

pub use board::{Board, JobFigures, ShownQuery, StreamFigures};
use hdrhistogram::Histogram;
use parking_lot::Mutex;
pub use recent::Recent;
pub use rejects::{Reject, RejectKind, RejectMaker, excerpt_of};
pub use rotation::{rotate, rotated_name};
use serde::Serialize;

use crate::Result;

/// What a session has done so far. `rows_read = rows_accepted + rows_late + rows_bad`.
#[derive(Clone, Debug, Default, Serialize)]
#[non_exhaustive]
pub struct Summary {
    /// Input rows. A row counts once, however many queries read it.
    pub rows_read: u64,
    /// Input rows that were neither late nor bad.
    pub rows_accepted: u64,
    /// Input rows that came after their window had closed.
    pub rows_late: u64,
    /// Input rows of the wrong shape, or with a value that did not fit or on which an expression failed.
    pub rows_bad: u64,
    /// Records that are no rows, and no part of `rows_read`: titles, units, comments, and the totals of a table.
    pub rows_skipped: u64,
    /// Result rows on which an expression failed.
    pub results_bad: u64,
    /// Micro-batches, and one for each bounded statement.
    pub batches: u64,
    /// Input bytes, as stored.
    pub bytes_read: u64,
    /// The size of the files that work with an end has begun to read.
    #[serde(skip)]
    pub bytes_expected: u64,
    /// The time from receiving a micro-batch's first row to handing over its result.
    pub latency_ms: Percentiles,
    /// That time for the newest micro-batch.
    #[serde(skip)]
    pub lag: Duration,
    /// The file that holds the late and bad rows, once there are any.
    pub rejects: Option<PathBuf>,
}

/// A distribution of times, in milliseconds.
#[derive(Clone, Copy, Debug, Default, Serialize)]
pub struct Percentiles {
    /// The median.
    pub p50: f64,
    /// The 99th percentile.
    pub p99: f64,
    /// The longest.
    pub max: f64,
}

/// Records times, from a microsecond to a day, to three digits.
#[derive(Debug)]
pub struct Latencies(Histogram<u64>);

impl Default for Latencies {
    fn default() -> Self {
        Self(Histogram::new_with_max(86_400_000_000, 3).expect("the bounds are valid"))
    }
}

impl Latencies {
    /// Adds one time.
    pub fn record(&mut self, time: Duration) {
        self.0.saturating_record(time.as_micros() as u64);
    }

    /// The distribution so far.
    pub fn percentiles(&self) -> Percentiles {
        let at = |quantile| self.0.value_at_quantile(quantile) as f64 / 1e3;
        Percentiles { p50: at(0.5), p99: at(0.99), max: at(1.0) }
    }
}

/// A count for one session, which also goes to the process's `metrics` recorder.
#[derive(Debug)]
struct Counter(AtomicU64, metrics::Counter);

impl Counter {
    fn new(name: &'static str) -> Self {
        Self(AtomicU64::new(0), metrics::counter!(name))
    }

    fn add(&self, amount: u64) {
        self.0.fetch_add(amount, Relaxed);
        self.1.increment(amount);
    }

    fn get(&self) -> u64 {
        self.0.load(Relaxed)
    }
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
    latencies: Mutex<(Latencies, Duration)>,
    rejects: Mutex<rejects::RejectsFile>,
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
            rejects: Mutex::new(rejects::RejectsFile::new(rejects)),
        }
    }

    pub fn read(&self, rows: u64, bytes: u64) {
        self.read.add(rows);
        self.bytes.add(bytes);
    }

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

    pub fn expect_bytes(&self, bytes: u64) {
        self.bytes_expected.fetch_add(bytes, Relaxed);
    }

    /// Counts a micro-batch whose first row came `latency` ago, or a bounded statement.
    pub fn batch(&self, latency: Option<Duration>) {
        self.batches.add(1);
        if let Some(latency) = latency {
            metrics::histogram!("weir_batch_latency_seconds").record(latency);
            let mut latencies = self.latencies.lock();
            latencies.0.record(latency);
            latencies.1 = latency;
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
        self.rejects.lock().latest.iter().rev().map(Reject::excerpt).collect()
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
        let (rows_late, rows_bad, rows_read) = (self.late.get(), self.bad.get(), self.read.get());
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
            latency_ms: latencies.0.percentiles(),
            lag: latencies.1,
            rejects: self.rejects.lock().path_in_use(),
        }
    }
}
