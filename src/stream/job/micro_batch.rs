//! One micro-batch: what has gathered goes through each query's operators, and on to its reader or its table.

use std::sync::Arc;
use std::time::Duration;

use datafusion::arrow::array::RecordBatch;
use tokio::time::Instant;
use weir_core::Changes;

use super::{Job, RunningQuery};
use crate::catalog::OnBadRow;
use crate::formats::row_text;
use crate::observe::{Reject, RejectKind, RejectMaker};
use crate::operators::{Context, FailedRow, Time};
use crate::stream::Query;
use crate::stream::feed::GUARD_IT;
use crate::stream::tree::{BatchLogEntry, Node, open_rows, step};
use crate::{Error, Result, types};

impl Job {
    pub(super) async fn run_micro_batch(&mut self) -> Result<()> {
        self.micro_batch(false).await
    }

    /// Runs the micro-batch that tells the operators that the input has ended, which closes every window.
    pub(super) async fn run_final_micro_batch(&mut self) -> Result<()> {
        self.micro_batch(true).await
    }

    async fn micro_batch(&mut self, ended: bool) -> Result<()> {
        let started = Instant::now();
        let now = types::now();
        let arrival = self.feeds.iter_mut().map(|feed| feed.intake.arrival_watermark()).min().unwrap_or(now);
        let wants_open_rows = self.context.options.show_open_rows;
        let is_preview_due = wants_open_rows && self.schedule.is_preview_due(started);

        let mut operator_time = Duration::ZERO;
        for index in 0..self.queries.len() {
            let began = Instant::now();
            let mut time = Time::new(self.watermarks(index), arrival, ended);
            let changes = self.step_query(index, &mut time)?;

            let query = &mut self.queries[index].query;
            let mut open = None;
            if query.result_sender.is_some() && (is_preview_due || (wants_open_rows && has_rows(&changes.inserted))) {
                open = Some(open_rows(&mut query.pipeline.root)?);
            }
            operator_time += began.elapsed();
            self.deliver(index, changes, open).await?;
        }

        if is_preview_due {
            self.schedule.end_preview(started.elapsed());
        }
        let gathered = self.schedule.end_batch(operator_time);
        if let Some(received) = gathered.oldest_row {
            self.context.observer.batch(Some(received.elapsed()));
        }
        self.memory.after_batch(gathered.bytes, &self.queries)
    }

    /// The watermark of each branch of a query.
    fn watermarks(&self, query: usize) -> Vec<i64> {
        let RunningQuery { query, branches, .. } = &self.queries[query];
        let branches = query.pipeline.branches.iter().zip(branches);
        branches.map(|(branch, id)| self.feeds[id.feed].watermark(branch)).collect()
    }

    /// Runs one query's operators on the rows that have gathered for it.
    fn step_query(&mut self, index: usize, time: &mut Time) -> Result<Changes> {
        let RunningQuery { query, branches, stall } = &mut self.queries[index];
        let inputs = branches.iter().map(|id| self.feeds[id.feed].take_changes(id.branch));
        let mut inputs = inputs.collect::<Result<Vec<Changes>>>()?;
        let had_rows = inputs.iter().any(|changes| !changes.is_empty());

        let mut log_entry = None;
        if self.coordinator.is_some() {
            log_entry = Some(BatchLogEntry {
                time: time.clone(),
                inputs: Vec::new(),
                is_eventful: false,
                is_repeatable: query.pipeline.plan.is_deterministic,
            });
        }
        let mut step_context = Context { time, failed: Vec::new() };
        let changes = step(&mut query.pipeline.root, &mut inputs, &mut step_context, &mut log_entry)?;

        let rejects = result_rejects(step_context.failed, &query.label)?;
        if let Some(reject) = rejects.first() {
            check_bad_results_allowed(query, reject)?;
        }
        self.context.observer.reject(&rejects)?;

        if let Some(coordinator) = &mut self.coordinator
            && let Some(log_entry) = log_entry
        {
            coordinator.note_micro_batch(index, log_entry, &changes);
        }
        if let Some(listener) = &mut self.listener {
            listener.on_changes(index, &changes, self.schedule.has_rows())?;
        }
        if query.pipeline.plan.holds_rows_back {
            stall.note(had_rows, has_rows(&changes.inserted));
        }
        Ok(changes)
    }

    /// Sends a query's changes to its reader, if it has one. A slow reader makes the job wait here.
    async fn deliver(&mut self, index: usize, changes: Changes, open: Option<Vec<RecordBatch>>) -> Result<()> {
        let query = &mut self.queries[index].query;
        let Some(result_sender) = &query.result_sender else { return Ok(()) };
        let is_still_read = result_sender.send(changes, open, self.context.observer.rows_read()).await?;
        if is_still_read && !query.is_finished() {
            return Ok(());
        }
        query.result_sender = None;
        // Its state can be freed, unless a checkpoint or a listener still reads it.
        if self.coordinator.is_none() && self.listener.is_none() {
            query.pipeline.root = Node::Table(None);
        }
        Ok(())
    }
}

fn has_rows(batches: &[RecordBatch]) -> bool {
    batches.iter().any(|batch| batch.num_rows() > 0)
}

/// The rejects for result rows on which an expression failed.
fn result_rejects(failed: Vec<FailedRow>, label: &Arc<str>) -> Result<Vec<Reject>> {
    let mut maker = RejectMaker::new(label);
    let mut rejects = Vec::new();
    for FailedRow { row, cause } in failed {
        rejects.push(maker.make(RejectKind::Result, None, &cause, &row_text(&row, 0)?));
    }
    Ok(rejects)
}

/// Fails with the cause of `reject` if one of the query's streams has `on_bad_row = 'fail'`.
fn check_bad_results_allowed(query: &Query, reject: &Reject) -> Result<()> {
    if query.pipeline.branches.iter().all(|branch| branch.table.options.on_bad_row != OnBadRow::Fail) {
        return Ok(());
    }
    let cause = format!("bad result of the query at {}: {}", query.label, reject.reason());
    let help = format!("{GUARD_IT}; or set `on_bad_row = 'reject'` to set such rows aside and go on");
    Err(Error::in_data(cause).with_help(help))
}
