//! Publishes a job's metrics and results on the [`Board`], in a small share of the job's time.

use std::sync::Arc;
use std::time::Duration;

use tokio::time::Instant;
use weir_core::Changes;

use crate::context::RuntimeContext;
use crate::observe::Recent;
use crate::observe::{Board, JobMetrics, QueryStatus};
use crate::stream::{JobListener, JobView};
use crate::{Result, types};

const REPORT_INTERVAL: Duration = Duration::from_millis(250);

/// Measuring the state and copying the results both walk all the state. After either, the reporter leaves it out for
/// this many times as long as it took.
const REST_FACTOR: u32 = 60;

struct ReportedQuery {
    /// Its number on the board.
    id: u64,
    /// Its latest rows, built up from its changes. `None` if its operators hold the whole result anyway.
    recent: Option<Recent>,
    is_updating: bool,
}

pub struct StatusReporter {
    board: Board,
    context: Arc<RuntimeContext>,
    /// The job's number on the board, from when it starts. No job has the number 0.
    id: u64,
    name: String,
    /// The queries, until the job starts and they go on the board.
    unstarted: Vec<QueryStatus>,
    queries: Vec<ReportedQuery>,
    /// Whether the rows on the board may be out of date.
    are_rows_stale: bool,
    state_bytes: usize,
    next_report: Instant,
    next_measurement: Instant,
    next_copy: Instant,
}

impl StatusReporter {
    pub fn new(board: Board, queries: Vec<QueryStatus>, context: Arc<RuntimeContext>) -> Self {
        let now = Instant::now();
        Self {
            id: 0,
            board,
            context,
            name: queries.first().map(|query| query.title.clone()).unwrap_or_default(),
            unstarted: queries,
            queries: Vec::new(),
            are_rows_stale: true,
            state_bytes: 0,
            next_report: now,
            next_measurement: now,
            next_copy: now,
        }
    }

    fn publish_metrics(&mut self, job: &mut JobView) {
        let started = Instant::now();
        let at = types::now();
        if self.next_measurement <= started {
            self.state_bytes = job.state_bytes();
            self.next_measurement = started + REST_FACTOR * started.elapsed();
        }
        for (index, query) in self.queries.iter().enumerate() {
            let pipeline = job.pipeline_metrics(index);
            self.board.update_query(query.id, |status| status.pipeline = Some(pipeline));
        }
        let metrics = JobMetrics {
            name: self.name.clone(),
            at,
            summary: self.context.observer.summary(),
            streams: job.stream_metrics(),
            state_bytes: self.state_bytes,
            checkpoint_at: job.last_commit.map(|commit| commit.at),
            rejects: self.context.observer.latest_rejects(),
        };
        set_gauges(&metrics);
        self.board.set_job(self.id, metrics);
        self.next_report = Instant::now() + REPORT_INTERVAL;
    }

    fn publish_rows(&mut self, job: &mut JobView, has_ended: bool) -> Result<()> {
        let started = Instant::now();
        for (index, query) in self.queries.iter_mut().enumerate() {
            let rows = match &mut query.recent {
                Some(recent) => recent.rows()?,
                None => job.current_result(index)?,
            };
            let is_partial = query.recent.as_ref().is_some_and(|recent| recent.is_partial);
            let open = if query.is_updating || has_ended { Vec::new() } else { job.open_rows(index)? };
            self.board.update_query(query.id, |status| status.set_rows(rows, open, is_partial));
        }
        self.are_rows_stale = false;
        self.next_copy = started + REST_FACTOR * started.elapsed();
        Ok(())
    }
}

impl JobListener for StatusReporter {
    fn on_start(&mut self, job: &mut JobView) -> Result<()> {
        for (index, status) in self.unstarted.drain(..).enumerate() {
            let is_updating = job.is_updating(index);
            let recent = if is_updating && job.holds_result(index) { None } else { Some(Recent::default()) };
            self.queries.push(ReportedQuery { id: self.board.add_query(status), recent, is_updating });
        }
        self.id = self.board.new_id();
        Ok(())
    }

    fn on_changes(&mut self, query: usize, changes: &Changes, had_input: bool) -> Result<()> {
        self.are_rows_stale |= had_input || !changes.is_empty();
        let query = &mut self.queries[query];
        let Some(recent) = &mut query.recent else { return Ok(()) };
        if query.is_updating { recent.fold(changes) } else { recent.append(&changes.inserted) }
    }

    fn next_inspection(&self) -> Instant {
        self.next_report
    }

    fn inspect(&mut self, job: &mut JobView) -> Result<()> {
        self.publish_metrics(job);
        if self.are_rows_stale && self.next_copy <= Instant::now() && self.board.is_looked_at() {
            self.publish_rows(job, false)?;
        }
        Ok(())
    }

    fn on_end(&mut self, job: &mut JobView, has_succeeded: bool) -> Result<()> {
        self.publish_metrics(job);
        if has_succeeded && self.are_rows_stale {
            self.publish_rows(job, true)?;
        }
        Ok(())
    }
}

impl Drop for StatusReporter {
    fn drop(&mut self) {
        for query in &self.queries {
            self.board.update_query(query.id, |status| status.is_running = false);
        }
        self.board.remove_job(self.id);
    }
}

fn set_gauges(job: &JobMetrics) {
    let seconds = |micros: i64| micros as f64 / 1e6;
    metrics::gauge!("weir_state_bytes", "query" => job.name.clone()).set(job.state_bytes as f64);
    if let Some(at) = job.checkpoint_at {
        metrics::gauge!("weir_checkpoint_timestamp_seconds", "query" => job.name.clone()).set(seconds(at));
    }
    for stream in &job.streams {
        let Some(watermark) = stream.watermark else { continue };
        let labels = [("query", job.name.clone()), ("stream", stream.name.clone())];
        metrics::gauge!("weir_watermark_timestamp_seconds", &labels).set(seconds(watermark));
        metrics::gauge!("weir_watermark_lag_seconds", &labels).set(seconds(job.at.saturating_sub(watermark)));
    }
}
