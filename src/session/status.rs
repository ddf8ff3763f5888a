//! Publishes a job's metrics and results on the [`Board`], in a small share of the job's time.

use std::sync::Arc;
use std::time::Duration;

use tokio::time::Instant;
use weir_core::Changes;

use crate::checkpoint::CommitSummary;
use crate::context::RuntimeContext;
use crate::observe::{Board, CheckpointMetrics, JobMetrics, QueryStatus, RECENT_ROWS, Recent};
use crate::operators::ResultSample;
use crate::stream::{JobListener, JobView};
use crate::{Result, types};

const REPORT_INTERVAL: Duration = Duration::from_millis(250);

/// After it has copied the results, the reporter rests for this many times as long as that took.
const REST_FACTOR: u32 = 60;

/// About how much memory the copy of one row takes. The copy of a result may fill one of the budget's buffers.
const BYTES_PER_COPIED_ROW: usize = 64;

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
    next_report: Instant,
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
            next_report: now,
            next_copy: now,
        }
    }

    fn publish_metrics(&mut self, job: &mut JobView) {
        let at = types::now();
        let state = job.state_size();
        for (index, query) in self.queries.iter().enumerate() {
            let pipeline = job.pipeline_metrics(index);
            self.board.update_query(query.id, |status| status.pipeline = Some(pipeline));
        }
        let metrics = JobMetrics {
            name: self.name.clone(),
            at,
            summary: self.context.observer.summary(),
            streams: job.stream_metrics(),
            state,
            checkpoint: job.last_commit.map(checkpoint_metrics),
            rejects: self.context.observer.latest_rejects(),
        };
        set_gauges(&metrics);
        metrics::gauge!("weir_memory_limit_bytes").set(self.context.memory.limit() as f64);
        metrics::gauge!("weir_memory_reserved_bytes").set(self.context.memory.reserved() as f64);
        self.board.set_job(self.id, metrics);
        self.next_report = Instant::now() + REPORT_INTERVAL;
    }

    fn publish_rows(&mut self, job: &mut JobView, has_ended: bool) -> Result<()> {
        let started = Instant::now();
        let max_rows = RECENT_ROWS.max(self.context.memory.buffer_bytes() / BYTES_PER_COPIED_ROW / self.queries.len());
        for (index, query) in self.queries.iter_mut().enumerate() {
            let ResultSample { rows, is_partial } = match &mut query.recent {
                Some(recent) => ResultSample { rows: recent.rows()?, is_partial: recent.is_partial },
                None => job.current_result(index, max_rows)?,
            };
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

fn checkpoint_metrics(commit: CommitSummary) -> CheckpointMetrics {
    let CommitSummary { at, duration, written_bytes, total_bytes, .. } = commit;
    CheckpointMetrics { at, seconds: duration.as_secs_f64(), total_bytes, written_bytes }
}

fn set_gauges(job: &JobMetrics) {
    let seconds = |micros: i64| micros as f64 / 1e6;
    let set = |name: &'static str, value: f64| metrics::gauge!(name, "query" => job.name.clone()).set(value);
    set("weir_state_bytes", job.state.memory_bytes as f64);
    set("weir_state_disk_bytes", job.state.disk_bytes as f64);
    if let Some(checkpoint) = &job.checkpoint {
        set("weir_checkpoint_timestamp_seconds", seconds(checkpoint.at));
        set("weir_checkpoint_duration_seconds", checkpoint.seconds);
        set("weir_checkpoint_size_bytes", checkpoint.total_bytes as f64);
        set("weir_checkpoint_written_bytes", checkpoint.written_bytes as f64);
    }
    for stream in &job.streams {
        let Some(watermark) = stream.watermark else { continue };
        let labels = [("query", job.name.clone()), ("stream", stream.name.clone())];
        metrics::gauge!("weir_watermark_timestamp_seconds", &labels).set(seconds(watermark));
        metrics::gauge!("weir_watermark_lag_seconds", &labels).set(seconds(job.at.saturating_sub(watermark)));
    }
}
