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
use crate::operators::{FailedRow, Round, Task, Time, spill_if_over_budget, spill_past_fair_share};
use crate::stream::Query;
use crate::stream::feed::GUARD_IT;
use crate::stream::tree::{Node, RoundOutput, open_rows, operators, run_round};
use crate::{Error, Result, types};

/// What a micro-batch is run for.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum BatchKind {
    /// More rows are on their way, so changes that only a checkpoint would see may wait.
    Backlog,
    /// Every change is given.
    Complete,
    /// The input has ended, which closes every window.
    Final,
}

/// One query's share of a micro-batch.
struct QueryBatch {
    index: usize,
    /// What each of its branches gave.
    inputs: Vec<Changes>,
    time: Time,
    may_defer: bool,
    input_rows: usize,
    has_given_rows: bool,
    is_complete: bool,
}

impl Job {
    pub(super) async fn run_micro_batch(&mut self, kind: BatchKind) -> Result<()> {
        let started = Instant::now();
        let now = types::now();
        let arrival = self.feeds.iter_mut().map(|feed| feed.intake.arrival_watermark()).min().unwrap_or(now);
        let is_preview_due = self.context.options.show_open_rows && self.schedule.is_preview_due(started);
        let batches = (0..self.queries.len()).map(|index| self.query_batch(index, arrival, kind));
        let batches = batches.collect::<Result<Vec<_>>>()?;
        self.has_deferred = batches.iter().any(|batch| batch.may_defer);

        // Queries with few rows go first, so that their results do not wait for the others, which run side by side.
        let workers = self.resources.workers.clone();
        let (large, small) = batches.into_iter().partition(|batch| workers.for_rows(batch.input_rows).threads() > 1);
        let mut operator_time = Duration::ZERO;
        for batches in [small, large] {
            operator_time += self.run_queries(batches, is_preview_due).await?;
        }

        if is_preview_due {
            self.schedule.end_preview(started.elapsed());
        }
        if let Some(received) = self.schedule.end_batch(operator_time) {
            self.context.observer.batch(Some(received.elapsed()));
        }
        if let Some(coordinator) = &mut self.coordinator {
            coordinator.note_load(kind == BatchKind::Backlog, &mut self.queries);
        }
        Ok(())
    }

    /// Takes what has gathered for one query.
    fn query_batch(&mut self, index: usize, arrival: i64, kind: BatchKind) -> Result<QueryBatch> {
        let RunningQuery { query, branches, .. } = &self.queries[index];
        let watermarks = query.pipeline.branches.iter().zip(branches);
        let watermarks = watermarks.map(|(branch, id)| self.feeds[id.feed].watermark(branch)).collect();
        let inputs = branches.iter().map(|id| self.feeds[id.feed].take_changes(id.branch));
        let inputs = inputs.collect::<Result<Vec<Changes>>>()?;
        let is_watched = query.sink.is_none() || self.listener.is_some();
        Ok(QueryBatch {
            index,
            input_rows: inputs.iter().map(Changes::row_count).sum(),
            inputs,
            time: Time::new(watermarks, arrival, kind == BatchKind::Final),
            may_defer: kind == BatchKind::Backlog && !is_watched,
            has_given_rows: false,
            is_complete: false,
        })
    }

    /// Runs rounds until each of `batches` is complete, and gives the time that the operators took.
    async fn run_queries(&mut self, mut batches: Vec<QueryBatch>, is_preview_due: bool) -> Result<Duration> {
        let mut operator_time = Duration::ZERO;
        while !batches.is_empty() {
            let began = Instant::now();
            let outputs = self.run_round(&mut batches)?;
            self.spill()?;
            operator_time += began.elapsed();
            for (batch, (output, failed)) in batches.iter_mut().zip(outputs) {
                batch.is_complete = output.is_complete;
                batch.has_given_rows |= has_rows(&output.changes.inserted);
                self.note_output(batch, &output.changes, failed)?;
                let began = Instant::now();
                let open = self.preview(batch, is_preview_due)?;
                operator_time += began.elapsed();
                self.deliver(batch.index, output.changes, open).await?;
            }
            batches.retain(|batch| !batch.is_complete);
        }
        Ok(operator_time)
    }

    /// Runs one round of each of `batches`, which are in the order of their queries.
    fn run_round(&mut self, batches: &mut [QueryBatch]) -> Result<Vec<(RoundOutput, Vec<FailedRow>)>> {
        let resources = &self.resources;
        let workers = resources.workers.for_rows(batches.iter().map(|batch| batch.input_rows).max().unwrap_or(0));
        let mut queries = self.queries.iter_mut().enumerate();
        let with_query = |batch| {
            let batch: &mut QueryBatch = batch;
            let (_, running) = queries.find(|(index, _)| *index == batch.index)?;
            Some((batch, &mut running.query.pipeline.root))
        };
        workers.try_map(batches.iter_mut().filter_map(with_query).collect(), |(batch, root)| {
            let mut round = Round { resources, time: &mut batch.time, may_defer: batch.may_defer, failed: Vec::new() };
            let output = run_round(root, &mut batch.inputs, &mut round)?;
            Ok((output, round.failed))
        })
    }

    fn spill(&mut self) -> Result<()> {
        if !self.resources.memory.is_exceeded() {
            return Ok(());
        }
        spill_if_over_budget(&mut tasks(&mut self.queries), &self.resources)
    }

    /// Makes room for another job or a bounded query.
    pub(super) fn spill_for_others(&mut self) -> Result<()> {
        spill_past_fair_share(&mut tasks(&mut self.queries), &self.resources)?;
        self.spill()
    }

    /// Tells all who must know of one round's `changes`, and of the rows on which an expression `failed` in it.
    fn note_output(&mut self, batch: &QueryBatch, changes: &Changes, failed: Vec<FailedRow>) -> Result<()> {
        let RunningQuery { query, stall, .. } = &mut self.queries[batch.index];
        let rejects = result_rejects(failed, &query.label)?;
        if let Some(reject) = rejects.first() {
            check_bad_results_allowed(query, reject)?;
        }
        self.context.observer.reject(&rejects)?;

        if let Some(coordinator) = &mut self.coordinator {
            coordinator.note_changes(batch.index, changes)?;
        }
        if let Some(listener) = &mut self.listener {
            listener.on_changes(batch.index, changes, self.schedule.has_rows())?;
        }
        if batch.is_complete && query.pipeline.plan.holds_rows_back {
            stall.note(batch.input_rows > 0, batch.has_given_rows);
        }
        Ok(())
    }

    /// The open rows of a query, if its reader is to be shown them now.
    fn preview(&mut self, batch: &QueryBatch, is_preview_due: bool) -> Result<Option<Vec<RecordBatch>>> {
        let query = &mut self.queries[batch.index].query;
        let is_wanted = is_preview_due || (self.context.options.show_open_rows && batch.has_given_rows);
        if !is_wanted || !batch.is_complete || query.result_sender.is_none() {
            return Ok(None);
        }
        if batch.time.ended {
            return Ok(Some(Vec::new()));
        }
        open_rows(&mut query.pipeline.root, &batch.time, &self.resources).map(Some)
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

fn tasks(queries: &mut [RunningQuery]) -> Vec<&mut Task> {
    let all = queries.iter_mut().flat_map(|running| operators(&mut running.query.pipeline.root));
    all.map(|operator| &mut operator.task).collect()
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
