//! The counts and latencies of a session, as its user sees them.

use std::path::PathBuf;
use std::time::Duration;

use hdrhistogram::Histogram;
use serde::Serialize;

const MAX_LATENCY_MICROS: u64 = 24 * 60 * 60 * 1_000_000;
const SIGNIFICANT_DIGITS: u8 = 3;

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
    /// The latency of the newest micro-batch.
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
        Self(Histogram::new_with_max(MAX_LATENCY_MICROS, SIGNIFICANT_DIGITS).expect("the bounds are valid"))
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
