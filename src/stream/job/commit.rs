//! The points in a job's loop at which it takes a checkpoint.

use std::future::poll_fn;

use super::Job;
use super::micro_batch::BatchKind;
use crate::Result;
use crate::stream::tree::operators;

/// To write this much changed state holds a live job up for a few milliseconds.
const WRITE_AHEAD_BYTES: usize = 4 << 20;

impl Job {
    /// A checkpoint stays due while its state is written in steps. After a gap, the next step would be a long one.
    pub(super) fn is_checkpoint_due(&self) -> bool {
        self.is_writing_ahead || self.coordinator.as_ref().is_some_and(|coordinator| coordinator.is_due(&self.context))
    }

    /// Whether every row has gone somewhere. A job that only prints must not commit rows that nobody read.
    pub(super) fn has_delivered_all(&self) -> bool {
        let mut queries = self.queries.iter().map(|running| &running.query);
        queries.any(|query| query.sink.is_some() || query.result_sender.is_some() || query.is_finished())
    }

    /// Works towards the checkpoint that is due.
    ///
    /// A live job first writes much changed state in steps, with micro-batches between them. If the input `has_end`, or
    /// the job has a trigger, a pause does no harm. The state is then written at once, which is less work.
    pub(super) async fn advance_checkpoint(&mut self, has_end: bool) -> Result<()> {
        let is_live = !has_end && self.context.options.trigger.is_none();
        let can_wait = self.coordinator.as_ref().is_some_and(|it| !it.is_committing() && !it.is_full(&self.context));
        self.is_writing_ahead = false;
        if is_live && can_wait {
            for operator in self.queries.iter_mut().flat_map(|running| operators(&mut running.query.pipeline.root)) {
                self.is_writing_ahead |= operator.task.write_ahead(WRITE_AHEAD_BYTES, &self.resources)?;
            }
        }
        if self.is_writing_ahead { Ok(()) } else { self.checkpoint().await }
    }

    /// Starts a checkpoint, once the one before it is complete. It is written beside the loop.
    pub(super) async fn checkpoint(&mut self) -> Result<()> {
        if self.has_deferred {
            self.run_micro_batch(BatchKind::Complete).await?;
        }
        let Some(coordinator) = &mut self.coordinator else { return Ok(()) };
        coordinator.wait_for_commit().await?;
        let gathered = coordinator.gather(&mut self.queries, &mut self.feeds, &self.context)?;
        coordinator.start_commit(gathered);
        Ok(())
    }

    /// Starts the last checkpoint of a run.
    ///
    /// The next run may bring more rows, so the stored state is that from before the end of the input. The rows that
    /// the end itself gives, such as those of open windows, are written too, and the next run replaces them.
    pub(super) async fn last_checkpoint(&mut self, was_stopped: bool) -> Result<()> {
        self.tick(|_| false);
        self.run_micro_batch(BatchKind::Complete).await?;
        if !self.has_delivered_all() {
            return Ok(());
        }
        let Some(coordinator) = &mut self.coordinator else { return Ok(()) };
        coordinator.wait_for_commit().await?;
        for operator in self.queries.iter_mut().flat_map(|running| operators(&mut running.query.pipeline.root)) {
            operator.task.write_dirty(&self.resources)?;
        }
        let mut gathered = coordinator.gather(&mut self.queries, &mut self.feeds, &self.context)?;
        if !was_stopped && self.has_input_ended() {
            self.read_unterminated_lines().await?;
            self.run_micro_batch(BatchKind::Final).await?;
            if let Some(coordinator) = &mut self.coordinator {
                coordinator.add_open_rows(&mut gathered, &mut self.queries, &self.context)?;
            }
        }
        if let Some(coordinator) = &mut self.coordinator {
            coordinator.start_commit(gathered);
        }
        Ok(())
    }

    async fn read_unterminated_lines(&mut self) -> Result<()> {
        for feed in 0..self.feeds.len() {
            self.feeds[feed].intake.finish_lines();
            while let Some(item) = poll_fn(|cx| self.feeds[feed].intake.poll_next(cx)).await {
                self.absorb(feed, item?)?;
            }
        }
        Ok(())
    }
}
