//! How a running job is observed from outside, as by the dashboard.

use datafusion::arrow::array::RecordBatch;
use tokio::time::Instant;
use weir_core::Changes;

use super::feed::Feed;
use super::job::RunningQuery;
use super::tree::{materialized_result, no_time, open_rows, operators, steps_after_materialized};
use crate::Result;
use crate::checkpoint::CommitSummary;
use crate::observe::StreamMetrics;
use crate::operators::{Resources, ResultSample, StateSize};
use crate::planner::NodeMetrics;

/// Hears what a job does. Queries are numbered in the order in which the job was given them.
///
/// The job calls it on its own thread, and reads no input meanwhile, so every call must be short.
/// An error from a call ends the job.
pub trait JobListener: Send {
    /// Called once, before the first micro-batch.
    fn on_start(&mut self, job: &mut JobView) -> Result<()>;

    /// Called with what each round of a micro-batch changed in each query's result, even if that is nothing.
    fn on_changes(&mut self, query: usize, changes: &Changes, had_input: bool) -> Result<()>;

    /// When the job should next call [`Self::inspect`]. The job wakes for it if no input comes.
    fn next_inspection(&self) -> Instant;

    /// Called between two micro-batches.
    fn inspect(&mut self, job: &mut JobView) -> Result<()>;

    /// Called once, when the job has ended. The state of a job that has failed may be half updated.
    fn on_end(&mut self, job: &mut JobView, has_succeeded: bool) -> Result<()>;
}

/// What a [`JobListener`] can read of a job.
pub struct JobView<'a> {
    pub(super) queries: &'a mut [RunningQuery],
    pub(super) feeds: &'a [Feed],
    pub(super) resources: &'a Resources,
    /// The last checkpoint that this run has completed.
    pub last_commit: Option<CommitSummary>,
}

impl JobView<'_> {
    /// The size of all operators' state. Their meters get their own sizes too.
    pub fn state_size(&mut self) -> StateSize {
        let mut total = StateSize::default();
        for operator in self.queries.iter_mut().flat_map(|running| operators(&mut running.query.pipeline.root)) {
            let task = &operator.task;
            let size = StateSize { memory_bytes: task.memory_bytes() as u64, disk_bytes: task.stored_bytes() };
            operator.meter.set_state(size);
            total.memory_bytes += size.memory_bytes;
            total.disk_bytes += size.disk_bytes;
        }
        total
    }

    pub fn stream_metrics(&self) -> Vec<StreamMetrics> {
        self.feeds.iter().map(Feed::metrics).collect()
    }

    pub fn pipeline_metrics(&self, query: usize) -> NodeMetrics {
        self.queries[query].query.pipeline.metrics()
    }

    /// Whether the query may retract rows.
    pub fn is_updating(&self, query: usize) -> bool {
        self.queries[query].query.pipeline.plan.is_updating
    }

    /// Whether the query's operators hold its whole result, so that [`Self::current_result`] can give it.
    pub fn holds_result(&self, query: usize) -> bool {
        steps_after_materialized(&self.queries[query].query.pipeline.root).is_some()
    }

    /// The rows of the query's result that up to `max_entries` of its state make.
    pub fn current_result(&mut self, query: usize, max_entries: usize) -> Result<ResultSample> {
        let pipeline = &mut self.queries[query].query.pipeline;
        materialized_result(&mut pipeline.root, max_entries, &no_time(pipeline.plan.sources.len()), self.resources)
    }

    /// The rows of the query's windows that have not closed, as they stand.
    pub fn open_rows(&mut self, query: usize) -> Result<Vec<RecordBatch>> {
        let pipeline = &mut self.queries[query].query.pipeline;
        open_rows(&mut pipeline.root, &no_time(pipeline.plan.sources.len()), self.resources)
    }
}
