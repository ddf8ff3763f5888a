//! The micro-batch loop, for the streaming queries that start together.

use std::future::poll_fn;
use std::sync::Arc;
use std::task::Poll;
use std::time::Duration;

use bytesize::ByteSize;
use datafusion::arrow::array::RecordBatch;
use datafusion::arrow::compute::concat_batches;
use datafusion::execution::SessionState;
use futures::TryStreamExt;
use tokio::time::{Instant, sleep_until};

use tokio_util::sync::CancellationToken;

use super::Shared;
use super::feed::Feed;
use super::tree::{is_done, open_rows, sizes, step};
use super::{Bounded, explain_failure};
use crate::catalog::Table;
use crate::format::row_text;
use crate::observe::{Reject, RejectKind};
use crate::operator::{Context, Time};
use crate::plan::{Branch, Pipeline, nullable};
use crate::results::Outlet;
use crate::{Error, Result, types};

/// While input keeps coming, how long rows wait for their micro-batch, unless micro-batches take longer.
const BUSY_CADENCE: Duration = Duration::from_millis(2);

const SLOWEST_CADENCE: Duration = Duration::from_millis(250);

/// How often a job that follows the wall clock looks at it, in microseconds.
const CLOCK_TICK: i64 = 50_000;

/// How often open rows are shown, at most.
const PREVIEW_CADENCE: Duration = Duration::from_millis(100);

/// Reading waits once this many bytes are held for the next micro-batch.
const HELD_BYTES: usize = 32 << 20;

/// A streaming query, and where its rows go.
pub struct Query {
    pub pipeline: Pipeline,
    pub outlet: Outlet,
    /// What rejects call it.
    pub label: Arc<str>,
}

struct Running {
    query: Query,
    /// For each branch, its feed and its place there.
    branches: Vec<(usize, usize)>,
}

pub struct Job {
    feeds: Vec<Feed>,
    queries: Vec<Running>,
    shared: Arc<Shared>,
    /// When the oldest row that waits for a micro-batch was received.
    oldest: Option<std::time::Instant>,
    held_bytes: usize,
    next_batch: Option<Instant>,
    /// When open rows may next be shown, and whether they have changed.
    preview: (Instant, bool),
    next_feed: usize,
    /// While input keeps coming, how long rows wait for their micro-batch.
    cadence: Duration,
    /// How much has gone to the operators since their state was last measured.
    unmeasured_bytes: u64,
}

impl Job {
    /// Reads the tables that the `queries` need, and opens each of their streams, once.
    pub async fn start(queries: Vec<Query>, state: &SessionState, shared: &Arc<Shared>) -> Result<Self> {
        let tables: Vec<_> = queries.iter().flat_map(|query| query.pipeline.tables.clone()).collect();
        for (plan, loaded) in tables {
            let schema = nullable(plan.schema().as_arrow());
            let batches: Vec<_> =
                Bounded::plan(plan, state, shared).await?.start()?.try_collect().await.map_err(explain_failure)?;
            let _ = loaded.set(concat_batches(&schema, &batches)?);
        }
        let props = state.execution_props();
        let mut streams: Vec<(Arc<Table>, Vec<Branch>)> = Vec::new();
        let mut place = |branch: &Branch| {
            let feed = streams.iter().position(|(table, _)| *table == branch.table).unwrap_or(streams.len());
            if feed == streams.len() {
                streams.push((branch.table.clone(), Vec::new()));
            }
            streams[feed].1.push(branch.clone());
            (feed, streams[feed].1.len() - 1)
        };
        let running =
            |query: Query| Running { branches: query.pipeline.branches.iter().map(&mut place).collect(), query };
        let queries: Vec<Running> = queries.into_iter().map(running).collect();
        let feeds = streams.into_iter().map(|(table, branches)| Feed::start(table, branches, props, shared));
        Ok(Self {
            feeds: feeds.collect::<Result<_>>()?,
            queries,
            shared: shared.clone(),
            oldest: None,
            held_bytes: 0,
            next_batch: shared.options.trigger.map(|trigger| Instant::now() + trigger),
            preview: (Instant::now(), false),
            next_feed: 0,
            cadence: BUSY_CADENCE,
            unmeasured_bytes: 0,
        })
    }

    /// Runs until the input ends, nobody reads the results, or the session is stopped.
    pub async fn run(mut self, has_end: bool, stop: &CancellationToken) -> Result<()> {
        let result = self.run_batches(has_end, stop).await;
        for running in self.queries {
            running.query.outlet.finish(result.clone()).await;
        }
        result
    }

    async fn run_batches(&mut self, has_end: bool, stop: &CancellationToken) -> Result<()> {
        let mut stopping = false;
        let stopped = stop.cancelled();
        tokio::pin!(stopped);
        while !self.queries.is_empty() && !self.feeds.iter().all(|feed| feed.ended) {
            let (deadline, has_room) = (self.deadline(), self.held_bytes < HELD_BYTES || stopping);
            let ahead: Vec<bool> = (0..self.feeds.len()).map(|feed| self.is_ahead(feed)).collect();
            let Self { feeds, queries, next_feed, .. } = self;
            let unread = queries.iter().map(|running| running.query.outlet.closed()).collect::<Vec<_>>();
            let next = poll_fn(|cx| {
                for turn in 0..feeds.len() {
                    let place = (*next_feed + turn) % feeds.len();
                    if !feeds[place].ended
                        && !ahead[place]
                        && let Poll::Ready(item) = feeds[place].intake.poll_next(cx)
                    {
                        *next_feed = place + 1;
                        return Poll::Ready((place, item));
                    }
                }
                Poll::Pending
            });
            tokio::select! {
                biased;
                () = &mut stopped, if !stopping => {
                    stopping = true;
                    self.feeds.iter_mut().for_each(|feed| feed.intake.close());
                }
                (place, item) = next, if has_room => match item {
                    Some(item) => self.absorb(place, item?)?,
                    None => {
                        (self.feeds[place].ended, self.feeds[place].is_exhausted) = (true, !stopping);
                        self.next_batch.get_or_insert_with(Instant::now);
                    }
                },
                () = sleep_until(deadline.unwrap_or_else(Instant::now)), if deadline.is_some() => {}
                _ = futures::future::join_all(unread) => return Ok(()),
            }
            let is_full = self.held_bytes >= HELD_BYTES && self.shared.options.trigger.is_none();
            let is_due = is_full || deadline.is_some_and(|at| at <= Instant::now());
            let idle = self.oldest.is_some() && self.feeds.iter().all(|feed| feed.intake.is_idle());
            if (idle && self.shared.options.trigger.is_none()) || is_due {
                self.micro_batch(false).await?;
            }
        }
        self.micro_batch(!stopping).await?;
        if stopping && has_end { Err(Error::interrupted()) } else { Ok(()) }
    }

    fn absorb(
        &mut self,
        feed: usize,
        item: super::intake::Item<<super::feed::Branches as super::intake::Work>::Output>,
    ) -> Result<()> {
        if let Some((received, size)) = self.feeds[feed].absorb(item, &self.shared)? {
            self.oldest.get_or_insert(received);
            self.held_bytes += size;
        }
        // An input that ends may close windows, so it calls for a micro-batch as rows do.
        self.next_batch.get_or_insert_with(|| Instant::now() + self.cadence);
        Ok(())
    }

    /// Whether a query reads `feed` with another that is further back in time and has rows on the way.
    /// Reading that one first keeps a join of two backlogs from holding the whole of one.
    fn is_ahead(&self, feed: usize) -> bool {
        let together = self.queries.iter().filter(|running| running.branches.iter().any(|(own, _)| *own == feed));
        together.flat_map(|running| &running.branches).map(|(other, _)| &self.feeds[*other]).any(|other| {
            !other.intake.is_idle()
                && other.progress().zip(self.feeds[feed].progress()).is_some_and(|(theirs, own)| theirs < own)
        })
    }

    /// Fails, naming the largest state, if the operators hold more than the memory limit.
    fn check_memory(&mut self) -> Result<()> {
        self.unmeasured_bytes += std::mem::take(&mut self.held_bytes) as u64;
        let limit = self.shared.memory_limit;
        if self.unmeasured_bytes < limit / 16 {
            return Ok(());
        }
        self.unmeasured_bytes = 0;
        let all = self.queries.iter().flat_map(|it| {
            sizes(&it.query.pipeline.root).into_iter().map(|(size, name)| (size, name, &it.query.label))
        });
        let all: Vec<_> = all.collect();
        match all.iter().max() {
            Some((size, name, label)) if all.iter().map(|(size, ..)| *size as u64).sum::<u64>() > limit => {
                Err(Error::in_data(format!(
                    "the state of `{name}` at {label} has grown to {}, and the memory limit is {}",
                    ByteSize(*size as u64),
                    ByteSize(limit)
                ))
                .with_help(
                    "raise --memory-limit, or give the query a window; `weir check` shows what frees each state",
                ))
            }
            _ => Ok(()),
        }
    }

    /// When the next micro-batch is due, if no more input comes.
    fn deadline(&self) -> Option<Instant> {
        if self.shared.options.trigger.is_some() {
            return self.next_batch;
        }
        let follows_clock = self.queries.iter().any(|running| running.query.pipeline.follows_clock)
            || self.feeds.iter().any(|feed| feed.table.options.idle_timeout.is_some());
        let tick = || Instant::now() + Duration::from_micros((CLOCK_TICK - types::now().rem_euclid(CLOCK_TICK)) as u64);
        [self.next_batch, follows_clock.then(tick), self.preview.1.then_some(self.preview.0)]
            .into_iter()
            .flatten()
            .min()
    }

    async fn micro_batch(&mut self, ended: bool) -> Result<()> {
        let (started, now) = (Instant::now(), types::now());
        let watermarks: Vec<i64> = self.feeds.iter_mut().map(|feed| feed.watermark(now)).collect();
        let arrival = self.feeds.iter_mut().map(|feed| feed.intake.arrival_watermark()).min().unwrap_or(now);
        let mut outputs: Vec<Vec<_>> =
            self.feeds.iter_mut().map(|feed| feed.outputs.iter_mut().map(std::mem::take).collect()).collect();
        self.preview.1 |= self.shared.options.show_open_rows && self.oldest.is_some();
        let previewing = self.preview.1 && self.preview.0 <= started;

        let (mut going_on, mut stepping) = (Vec::new(), Duration::ZERO);
        while let Some(mut running) = (!self.queries.is_empty()).then(|| self.queries.remove(0)) {
            let Running { query, branches } = &mut running;
            let time =
                Time { watermarks: branches.iter().map(|&(feed, _)| watermarks[feed]).collect(), arrival, ended };
            let mut inputs: Vec<_> =
                branches.iter().map(|&(feed, place)| std::mem::take(&mut outputs[feed][place])).collect();
            let mut context = Context { time: &time, failed: Vec::new() };
            let began = Instant::now();
            let stepped = step(&mut query.pipeline.root, &mut inputs, &mut context).and_then(|changes| {
                self.shared.observer.reject(&result_rejects(context.failed, &query.label)?)?;
                let gave_rows = changes.inserted.iter().any(|batch| batch.num_rows() > 0);
                let show = previewing || (self.shared.options.show_open_rows && gave_rows);
                Ok((changes, show.then(|| open_rows(&mut query.pipeline.root)).transpose()?))
            });
            stepping += began.elapsed();
            let sent = match stepped {
                Ok((changes, open)) => query.outlet.send(changes, open, self.shared.observer.rows_read()).await,
                Err(error) => Err(error),
            };
            match sent {
                Ok(true) if !is_done(&query.pipeline.root) => going_on.push(running),
                Ok(_) => running.query.outlet.finish(Ok(())).await,
                Err(error) => {
                    self.queries.extend(going_on.into_iter().chain([running]));
                    return Err(error);
                }
            }
        }
        self.queries = going_on;

        if let Some(oldest) = self.oldest.take() {
            self.shared.observer.batch(Some(oldest.elapsed()));
        }
        if previewing {
            self.preview = (Instant::now() + PREVIEW_CADENCE.max(20 * started.elapsed()), false);
        }
        // A costly micro-batch is mostly costly however few its rows, so it is worth gathering more.
        self.cadence = stepping.clamp(BUSY_CADENCE, SLOWEST_CADENCE);
        let after = |(at, trigger): (Instant, Duration)| (at + trigger).max(Instant::now());
        self.next_batch = self.next_batch.zip(self.shared.options.trigger).map(after);
        self.check_memory()
    }
}

fn result_rejects(failed: Vec<(RecordBatch, String)>, label: &Arc<str>) -> Result<Vec<Reject>> {
    let reject = |(row, reason): (RecordBatch, String)| {
        let raw = row_text(&row, 0)?;
        Ok(Reject { kind: RejectKind::Result, source: label.clone(), line: None, reason, raw, delay_needed: None })
    };
    failed.into_iter().map(reject).collect()
}
