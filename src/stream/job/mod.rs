//! The micro-batch loop, for the streaming queries that start together.
//!
//! The loop waits for one thing at a time: a chunk of decoded rows from a stream, a timer, the end of a checkpoint,
//! or the request to stop. Rows gather until the [`Schedule`] calls for a micro-batch. A checkpoint is only ever taken
//! between two micro-batches, so the streams' positions and the operators' state always agree.

mod commit;
mod micro_batch;
mod schedule;
mod stall;
mod start;
mod streams;

use std::future::poll_fn;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

use futures::future::{OptionFuture, join_all};
use tokio::time::{Instant, sleep_until};
use tokio_util::sync::CancellationToken;
use weir_core::memory::{Reservation, Shortages};

use self::micro_batch::BatchKind;
use self::schedule::Schedule;
use self::stall::Stall;
use self::streams::BranchId;
use super::feed::{Feed, FeedItem};
use super::{CheckpointCoordinator, JobListener, JobView, Query};
use crate::context::RuntimeContext;
use crate::operators::Resources;
use crate::results::ResultSender;
use crate::{Error, Result};

/// How often [`Job::tick`] runs.
const TICK_INTERVAL: Duration = Duration::from_millis(100);

pub(super) struct RunningQuery {
    pub query: Query,
    /// Where each of its branches gets its rows.
    branches: Vec<BranchId>,
    stall: Stall,
}

/// Streaming queries that share their streams, their micro-batches and their checkpoint.
pub struct Job {
    feeds: Vec<Feed>,
    queries: Vec<RunningQuery>,
    context: Arc<RuntimeContext>,
    /// `None` if the job has no checkpoint.
    coordinator: Option<CheckpointCoordinator>,
    listener: Option<Box<dyn JobListener>>,
    schedule: Schedule,
    resources: Resources,
    shortages: Shortages,
    /// For the rows of the tables that its queries join, which cannot spill.
    _table_memory: Reservation,
    /// Whether the last micro-batch may have left changes for a later one.
    has_deferred: bool,
    /// Whether changed state is being written in steps, ahead of a checkpoint.
    is_writing_ahead: bool,
    /// The stream to poll first, so that the streams take turns.
    next_feed: usize,
    next_tick: Instant,
}

/// What the loop woke for.
enum Wakeup {
    StopRequested,
    /// `item` is `None` when the stream has ended.
    Input {
        feed: usize,
        item: Option<Result<FeedItem>>,
    },
    /// A timer has run out, or a checkpoint is complete.
    TimePassed,
    /// Something in the process has grown past the memory budget.
    MemoryShort,
    /// The job only prints, and nobody reads any more.
    ReadersGone,
}

impl Job {
    /// Runs until the input ends, nobody reads the results, or the session is stopped.
    /// A stop is an error if the input `has_end`, since the results are then incomplete.
    pub async fn run(mut self, has_end: bool, stop: &CancellationToken) -> Result<()> {
        let mut result = self.run_loop(has_end, stop).await;
        if let Some(coordinator) = &mut self.coordinator {
            result = result.and(coordinator.wait_for_commit().await);
            self.context.observer.stop_holding_rejects();
        }
        let has_succeeded = result.is_ok();
        result = result.and(self.tell_listener(|listener, view| listener.on_end(view, has_succeeded)));
        self.listener = None;
        for result_sender in self.queries.into_iter().filter_map(|running| running.query.result_sender) {
            result_sender.finish(result.clone()).await;
        }
        result
    }

    async fn run_loop(&mut self, has_end: bool, stop: &CancellationToken) -> Result<()> {
        // A cluster may have read a backlog before the job started.
        if self.feeds.iter().flat_map(|feed| &feed.outputs).any(|rows| !rows.is_empty()) {
            self.schedule.add_rows(std::time::Instant::now(), 0);
            self.run_micro_batch(BatchKind::Complete).await?;
        }
        // A new job and its tables are tied to each other before any row is written.
        if self.is_checkpoint_due() {
            self.checkpoint().await?;
        }

        let mut is_stopping = false;
        while self.queries.iter().any(|running| running.query.is_wanted()) && !self.has_input_ended() {
            let deadline = self.batch_deadline();
            let can_read = is_stopping || !self.schedule.is_full();
            let is_polled: Vec<bool> = (0..self.feeds.len()).map(|feed| can_read && !self.is_ahead(feed)).collect();
            let pending_stop = if is_stopping { None } else { Some(stop) };
            match self.wait(deadline, &is_polled, pending_stop).await? {
                Wakeup::StopRequested => {
                    is_stopping = true;
                    for feed in &mut self.feeds {
                        feed.intake.close();
                    }
                }
                Wakeup::Input { feed, item: Some(item) } => self.absorb(feed, item?)?,
                Wakeup::Input { feed, item: None } => {
                    self.feeds[feed].ended = true;
                    self.feeds[feed].is_exhausted = !is_stopping && self.coordinator.is_none();
                    self.schedule.request_batch_now();
                }
                Wakeup::TimePassed => {}
                Wakeup::MemoryShort => self.spill_for_others()?,
                Wakeup::ReadersGone => return Ok(()),
            }

            if self.next_tick <= Instant::now() {
                self.tick(|feed| is_polled[feed]);
            }
            if self.next_inspection().is_some_and(|at| at <= Instant::now()) {
                self.tell_listener(|listener, view| listener.inspect(view))?;
            }
            let is_input_idle = || self.feeds.iter().all(|feed| feed.intake.is_idle());
            if deadline.is_some_and(|at| at <= Instant::now()) || self.schedule.should_start_early(is_input_idle) {
                let kind = if is_input_idle() { BatchKind::Complete } else { BatchKind::Backlog };
                self.run_micro_batch(kind).await?;
                // At the end of the input the last checkpoint follows, and can write a result in fewer files.
                if self.is_checkpoint_due() && self.has_delivered_all() && !self.has_input_ended() {
                    self.advance_checkpoint(has_end).await?;
                }
            }
        }

        if self.coordinator.is_some() {
            self.last_checkpoint(is_stopping).await?;
        } else if is_stopping {
            self.run_micro_batch(BatchKind::Complete).await?;
        } else {
            self.run_micro_batch(BatchKind::Final).await?;
        }
        if is_stopping && has_end { Err(Error::interrupted()) } else { Ok(()) }
    }

    /// Waits for the next thing that the loop must act on. It reads only the streams for which `is_polled` holds.
    async fn wait(
        &mut self,
        deadline: Option<Instant>,
        is_polled: &[bool],
        stop: Option<&CancellationToken>,
    ) -> Result<Wakeup> {
        let wake_at = [deadline, self.next_inspection(), self.tick_deadline()].into_iter().flatten().min();
        let only_prints = self.queries.iter().all(|running| running.query.sink.is_none());
        let result_senders = self.queries.iter().filter_map(|running| running.query.result_sender.as_ref());
        let readers_gone = join_all(result_senders.map(ResultSender::closed));
        let stopped = OptionFuture::from(stop.map(CancellationToken::cancelled));
        let committing = self.coordinator.as_mut().filter(|coordinator| coordinator.is_committing());
        let committed = OptionFuture::from(committing.map(CheckpointCoordinator::wait_for_commit));
        let input = poll_fn(|cx| poll_feeds(&mut self.feeds, is_polled, &mut self.next_feed, cx));
        let timer = OptionFuture::from(wake_at.map(sleep_until));
        tokio::select! {
            biased;
            Some(()) = stopped => Ok(Wakeup::StopRequested),
            Some(result) = committed => result.map(|()| Wakeup::TimePassed),
            () = self.shortages.next() => Ok(Wakeup::MemoryShort),
            wakeup = input => Ok(wakeup),
            Some(()) = timer => Ok(Wakeup::TimePassed),
            _ = readers_gone, if only_prints => Ok(Wakeup::ReadersGone),
        }
    }

    fn has_input_ended(&self) -> bool {
        self.feeds.iter().all(|feed| feed.ended)
    }

    /// When the next micro-batch is due, if no more input comes.
    fn batch_deadline(&self) -> Option<Instant> {
        let next_checkpoint = self.coordinator.as_ref().and_then(CheckpointCoordinator::deadline);
        let follows_wall_clock = self.queries.iter().any(|running| running.query.pipeline.plan.follows_clock);
        self.schedule.deadline(next_checkpoint, follows_wall_clock)
    }

    /// When [`Self::tick`] must run, even if no input comes.
    fn tick_deadline(&self) -> Option<Instant> {
        let is_needed = self.feeds.iter().filter_map(Feed::clock).any(|clock| clock.needs_ticks())
            || self.queries.iter().any(|running| running.stall.is_waiting());
        is_needed.then_some(self.next_tick)
    }

    /// Does what the passing of time calls for: moves watermarks past idle inputs and streams, and says what queries
    /// wait for. Only a stream that `was_polled` can have been idle.
    fn tick(&mut self, was_polled: impl Fn(usize) -> bool) {
        let mut has_watermark_moved = false;
        for (index, feed) in self.feeds.iter_mut().enumerate() {
            if was_polled(index) {
                has_watermark_moved |= feed.tick();
            }
        }
        for RunningQuery { query, branches, stall } in &mut self.queries {
            has_watermark_moved |= streams::release_quiet(&mut self.feeds, &query.pipeline.branches, branches);
            stall.report(query, branches, &self.feeds);
        }
        if has_watermark_moved {
            self.schedule.request_batch_now();
        }
        self.next_tick = Instant::now() + TICK_INTERVAL;
    }

    /// Adds what a stream has given to the next micro-batch.
    fn absorb(&mut self, feed: usize, item: FeedItem) -> Result<()> {
        if let Some(coordinator) = &mut self.coordinator {
            coordinator.note_input();
        }
        if let Some((received, bytes)) = self.feeds[feed].absorb(item, &self.context)? {
            self.schedule.add_rows(received, bytes);
        }
        // An input that ends may close windows, so it calls for a micro-batch as rows do.
        self.schedule.request_batch();
        Ok(())
    }

    /// Whether a query reads `feed` with another stream that is further back in event time and has rows on the way.
    /// Reading that one first keeps a join of two backlogs from holding the whole of one.
    fn is_ahead(&self, feed: usize) -> bool {
        let Some(progress) = self.feeds[feed].progress() else { return false };
        let readers = self.queries.iter().filter(|running| running.branches.iter().any(|id| id.feed == feed));
        let mut partners = readers.flat_map(|running| &running.branches).map(|id| &self.feeds[id.feed]);
        partners.any(|other| !other.intake.is_idle() && other.progress().is_some_and(|theirs| theirs < progress))
    }

    fn next_inspection(&self) -> Option<Instant> {
        self.listener.as_ref().map(|listener| listener.next_inspection())
    }

    fn tell_listener(&mut self, call: impl FnOnce(&mut dyn JobListener, &mut JobView) -> Result<()>) -> Result<()> {
        let Some(listener) = &mut self.listener else { return Ok(()) };
        let last_commit = self.coordinator.as_ref().and_then(|coordinator| coordinator.last_commit);
        call(
            listener.as_mut(),
            &mut JobView { queries: &mut self.queries, feeds: &self.feeds, resources: &self.resources, last_commit },
        )
    }
}

/// Polls each stream once, starting at `next_feed`, and moves that past the first stream that has something.
fn poll_feeds(feeds: &mut [Feed], is_polled: &[bool], next_feed: &mut usize, cx: &mut Context) -> Poll<Wakeup> {
    for turn in 0..feeds.len() {
        let feed = (*next_feed + turn) % feeds.len();
        if feeds[feed].ended || !is_polled[feed] {
            continue;
        }
        if let Poll::Ready(item) = feeds[feed].intake.poll_next(cx) {
            *next_feed = feed + 1;
            return Poll::Ready(Wakeup::Input { feed, item });
        }
    }
    Poll::Pending
}
