//! The micro-batch loop, for the streaming queries that start together.

mod stall;
mod streams;

use std::future::poll_fn;
use std::sync::Arc;
use std::task::Poll;
use std::time::Duration;

use bytesize::ByteSize;
use datafusion::arrow::array::RecordBatch;
use datafusion::arrow::compute::concat_batches;
use datafusion::execution::SessionState;
use futures::TryStreamExt;
use futures::future::OptionFuture;
use tokio::time::{Instant, sleep_until};
use tokio_util::sync::CancellationToken;

use self::stall::Stall;
use self::streams::{BranchPlace, Stream};
use super::Shared;
use super::feed::{Feed, FeedItem, GUARD_IT, Start};
use super::tree::{Lap, is_done, open_rows, sizes, step};
use super::watch::Watch;
use super::{Bounded, Durable, explain_failure};
use crate::catalog::{OnBadRow, Table};
use crate::checkpoint::{Checkpoint, StreamRecord};
use crate::format::row_text;
use crate::observe::{Reject, RejectKind, RejectMaker, ShownQuery};
use crate::operator::{Context, Time};
use crate::plan::{Branch, Node, Pipeline, nullable};
use crate::results::Outlet;
use crate::sink::Destination;
use crate::{Error, Result, types};

/// While input keeps coming, how long rows wait for their micro-batch, unless micro-batches take longer.
const BUSY_CADENCE: Duration = Duration::from_millis(2);

const SLOWEST_CADENCE: Duration = Duration::from_millis(250);

/// How often a job that follows the wall clock looks at it, in microseconds.
const CLOCK_TICK: i64 = 50_000;

/// How often the streams' clocks are told that the job is listening.
const LISTENING_TICK: Duration = Duration::from_millis(100);

/// How often open rows are shown, at most.
const PREVIEW_CADENCE: Duration = Duration::from_millis(100);

/// Reading waits once this many bytes are held for the next micro-batch.
const HELD_BYTES: usize = 32 << 20;

/// A streaming query, and where its rows go.
pub struct Query {
    pub pipeline: Pipeline,
    /// `None` if it writes a table, or nobody reads any more.
    pub outlet: Option<Outlet>,
    /// The number that the checkpoint has for its table, and where that is.
    pub sink: Option<(usize, Destination)>,
    /// What its state means.
    pub meaning: Vec<String>,
    /// A checksum of its text.
    pub wording: u32,
    pub zone: String,
    /// What rejects call it.
    pub label: Arc<str>,
    pub shown: ShownQuery,
}

pub(super) struct Running {
    pub query: Query,
    branches: Vec<BranchPlace>,
    stall: Stall,
}

impl Running {
    fn is_wanted(&self) -> bool {
        self.query.outlet.is_some() || self.query.sink.is_some() && !is_done(&self.query.pipeline.root)
    }
}

pub struct Job {
    feeds: Vec<Feed>,
    queries: Vec<Running>,
    shared: Arc<Shared>,
    durable: Option<Durable>,
    watch: Option<Watch>,
    /// When the oldest row that waits for a micro-batch was received.
    oldest: Option<std::time::Instant>,
    held_bytes: usize,
    next_batch: Option<Instant>,
    /// When open rows may next be shown, and whether they have changed.
    preview: (Instant, bool),
    next_feed: usize,
    next_tick: Instant,
    /// While input keeps coming, how long rows wait for their micro-batch.
    cadence: Duration,
    /// How much has gone to the operators since their state was last measured.
    unmeasured_bytes: u64,
}

impl Job {
    /// Fails if these queries cannot run together.
    pub fn check(queries: &[&Pipeline], has_checkpoint: bool) -> Result<()> {
        streams::gather(queries, has_checkpoint).map(drop)
    }

    /// Reads the tables that the `queries` need, and opens each of their streams, once.
    pub async fn start(
        queries: Vec<Query>,
        mut durable: Option<Durable>,
        state: &SessionState,
        shared: &Arc<Shared>,
    ) -> Result<Self> {
        let (streams, places) = {
            let pipelines: Vec<_> = queries.iter().map(|query| &query.pipeline).collect();
            streams::gather(&pipelines, durable.is_some())?
        };
        let tables: Vec<_> = queries.iter().flat_map(|query| query.pipeline.tables.clone()).collect();
        for (plan, loaded) in tables {
            let schema = nullable(plan.schema().as_arrow());
            let batches: Vec<_> =
                Bounded::plan(plan, state, shared).await?.start()?.try_collect().await.map_err(explain_failure)?;
            let _ = loaded.set(concat_batches(&schema, &batches)?);
        }
        let props = state.execution_props();
        let running = |(query, branches)| Running { query, branches, stall: Stall::default() };
        let mut queries: Vec<Running> = queries.into_iter().zip(places).map(running).collect();
        let mut feeds = Vec::new();
        for Stream { table, branches } in streams {
            let was = durable.as_mut().and_then(|durable| durable.stream(&table.name));
            let (start, outputs) = start_of(&table, &branches, was, state, shared).await?;
            let mut feed = Feed::start(table, branches, props, start, shared)?;
            outputs.into_iter().for_each(|outputs| feed.adopt(outputs));
            feeds.push(feed);
        }
        Ok(Self {
            watch: shared.options.board.clone().map(|board| Watch::new(board, &mut queries)).transpose()?,
            feeds,
            durable,
            queries,
            shared: shared.clone(),
            oldest: None,
            held_bytes: 0,
            next_batch: shared.options.trigger.map(|trigger| Instant::now() + trigger),
            preview: (Instant::now(), false),
            next_feed: 0,
            next_tick: Instant::now() + LISTENING_TICK,
            cadence: BUSY_CADENCE,
            unmeasured_bytes: 0,
        })
    }

    /// Runs until the input ends, nobody reads the results, or the session is stopped.
    pub async fn run(mut self, has_end: bool, stop: &CancellationToken) -> Result<()> {
        let mut result = self.run_batches(has_end, stop).await;
        if let Some(durable) = &mut self.durable {
            result = result.and(durable.settle().await);
            self.shared.observer.stop_holding_rejects();
        }
        if let Some(mut watch) = self.watch.take() {
            watch.show_figures(&self.queries, &self.feeds, self.durable.as_ref(), &self.shared);
            result = result.and_then(|()| watch.show_rows(&mut self.queries, true));
        }
        for outlet in self.queries.into_iter().filter_map(|running| running.query.outlet) {
            outlet.finish(result.clone()).await;
        }
        result
    }

    async fn run_batches(&mut self, has_end: bool, stop: &CancellationToken) -> Result<()> {
        let mut stopping = false;
        let stopped = stop.cancelled();
        tokio::pin!(stopped);
        if self.feeds.iter().flat_map(|feed| &feed.outputs).any(|rows| !rows.is_empty()) {
            self.oldest = Some(std::time::Instant::now());
            self.micro_batch(false).await?;
        }
        // A new job and its tables are tied to each other before any row is written.
        if self.durable.as_ref().is_some_and(|durable| durable.is_due(&self.shared)) {
            self.commit().await?;
        }
        while self.queries.iter().any(Running::is_wanted) && !self.feeds.iter().all(|feed| feed.ended) {
            let (deadline, has_room) = (self.deadline(), self.held_bytes < HELD_BYTES || stopping);
            let ahead: Vec<bool> = (0..self.feeds.len()).map(|feed| self.is_ahead(feed)).collect();
            let next_look = self.watch.as_ref().map(|watch| watch.next).into_iter().chain(self.tick_due()).min();
            let Self { feeds, queries, next_feed, durable, .. } = self;
            let unread: Vec<_> = queries.iter().filter_map(|it| it.query.outlet.as_ref().map(Outlet::closed)).collect();
            let (only_prints, is_committing) = (
                queries.iter().all(|it| it.query.sink.is_none()),
                durable.as_ref().is_some_and(Durable::is_committing),
            );
            let committed = OptionFuture::from(durable.as_mut().map(Durable::settle));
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
                Some(done) = committed, if is_committing => done?,
                (place, item) = next, if has_room => match item {
                    Some(item) => self.absorb(place, item?)?,
                    None => {
                        (self.feeds[place].ended, self.feeds[place].is_exhausted) = (true, !stopping && self.durable.is_none());
                        self.next_batch.get_or_insert_with(Instant::now);
                    }
                },
                () = sleep_until(deadline.unwrap_or_else(Instant::now)), if deadline.is_some() => {}
                () = sleep_until(next_look.unwrap_or_else(Instant::now)), if next_look.is_some() => {}
                _ = futures::future::join_all(unread), if only_prints => return Ok(()),
            }
            if self.next_tick <= Instant::now() {
                self.tick(|feed| has_room && !ahead[feed]);
            }
            if let Some(watch) = self.watch.as_mut().filter(|watch| watch.next <= Instant::now()) {
                watch.show_figures(&self.queries, &self.feeds, self.durable.as_ref(), &self.shared);
                watch.show_rows(&mut self.queries, false)?;
            }
            let is_full = self.held_bytes >= HELD_BYTES && self.shared.options.trigger.is_none();
            let is_due = is_full || deadline.is_some_and(|at| at <= Instant::now());
            let idle = self.oldest.is_some() && self.feeds.iter().all(|feed| feed.intake.is_idle());
            if (idle && self.shared.options.trigger.is_none()) || is_due {
                self.micro_batch(false).await?;
                if self.durable.as_ref().is_some_and(|durable| durable.is_due(&self.shared)) && self.has_given_all() {
                    self.commit().await?;
                }
            }
        }
        match self.durable {
            Some(_) => self.commit_last(!stopping).await?,
            None => self.micro_batch(!stopping).await?,
        }
        if stopping && has_end { Err(Error::interrupted()) } else { Ok(()) }
    }

    /// When [`Self::tick`] must run, even if no input comes.
    fn tick_due(&self) -> Option<Instant> {
        let is_needed = self.feeds.iter().filter_map(Feed::clock).any(|clock| clock.needs_ticks())
            || self.queries.iter().any(|running| running.stall.is_waiting());
        is_needed.then_some(self.next_tick)
    }

    /// Does what the passing of time calls for: lets go of quiet inputs and streams, and says what queries wait for.
    fn tick(&mut self, was_polled: impl Fn(usize) -> bool) {
        let mut has_moved = false;
        for (place, feed) in self.feeds.iter_mut().enumerate() {
            has_moved |= was_polled(place) && feed.tick();
        }
        for Running { query, branches, stall } in &mut self.queries {
            has_moved |= streams::release_quiet(&mut self.feeds, &query.pipeline.branches, branches);
            stall.report(query, branches, &self.feeds);
        }
        if has_moved {
            self.next_batch.get_or_insert_with(Instant::now);
        }
        self.next_tick = Instant::now() + LISTENING_TICK;
    }

    /// Whether every row has gone somewhere. If it only prints, a job must not commit rows that nobody read.
    fn has_given_all(&self) -> bool {
        self.queries
            .iter()
            .any(|it| it.query.sink.is_some() || it.query.outlet.is_some() || is_done(&it.query.pipeline.root))
    }

    async fn commit(&mut self) -> Result<()> {
        let Some(durable) = &mut self.durable else { return Ok(()) };
        durable.settle().await?;
        let draft = durable.draft(&mut self.queries, &mut self.feeds, &self.shared)?;
        durable.begin(draft);
        Ok(())
    }

    /// The end of the input closes nothing in a checkpoint. What it gives is written, for the next run to replace.
    async fn commit_last(&mut self, has_ended: bool) -> Result<()> {
        self.tick(|_| false);
        self.micro_batch(false).await?;
        let has_given_all = self.has_given_all();
        let Some(durable) = self.durable.as_mut().filter(|_| has_given_all) else { return Ok(()) };
        durable.settle().await?;
        let mut draft = durable.draft(&mut self.queries, &mut self.feeds, &self.shared)?;
        if has_ended && self.feeds.iter().all(|feed| feed.ended) {
            for feed in 0..self.feeds.len() {
                self.feeds[feed].intake.finish_lines();
                while let Some(item) = poll_fn(|cx| self.feeds[feed].intake.poll_next(cx)).await {
                    self.absorb(feed, item?)?;
                }
            }
            self.micro_batch(true).await?;
            if let Some(durable) = &mut self.durable {
                durable.add_open_rows(&mut draft, &mut self.queries, &self.shared)?;
            }
        }
        if let Some(durable) = &mut self.durable {
            durable.begin(draft);
        }
        Ok(())
    }

    fn absorb(&mut self, feed: usize, item: FeedItem) -> Result<()> {
        self.durable.iter_mut().for_each(Durable::note_input);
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
        let together = self.queries.iter().filter(|running| running.branches.iter().any(|own| own.feed == feed));
        together.flat_map(|running| &running.branches).map(|other| &self.feeds[other.feed]).any(|other| {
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
                    "raise --memory-limit, or keep less, as with a window or a shorter one; `weir check` shows what frees each state",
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
        let follows_clock = self.queries.iter().any(|running| running.query.pipeline.follows_clock);
        let tick = || Instant::now() + Duration::from_micros((CLOCK_TICK - types::now().rem_euclid(CLOCK_TICK)) as u64);
        [
            self.next_batch,
            self.durable.as_ref().and_then(Durable::deadline),
            follows_clock.then(tick),
            self.preview.1.then_some(self.preview.0),
        ]
        .into_iter()
        .flatten()
        .min()
    }

    async fn micro_batch(&mut self, ended: bool) -> Result<()> {
        let (started, now) = (Instant::now(), types::now());
        let arrival = self.feeds.iter_mut().map(|feed| feed.intake.arrival_watermark()).min().unwrap_or(now);
        let mut outputs: Vec<Vec<_>> =
            self.feeds.iter_mut().map(|feed| feed.outputs.iter_mut().map(std::mem::take).collect()).collect();
        self.preview.1 |= self.shared.options.show_open_rows && self.oldest.is_some();
        let previewing = self.preview.1 && self.preview.0 <= started;

        let mut stepping = Duration::ZERO;
        for (number, Running { query, branches, stall }) in self.queries.iter_mut().enumerate() {
            let placed = query.pipeline.branches.iter().zip(&*branches);
            let watermarks = placed.map(|(branch, place)| self.feeds[place.feed].watermark(branch)).collect();
            let time = Time { watermarks, arrival, ended };
            let mut inputs: Vec<Vec<RecordBatch>> =
                branches.iter().map(|place| std::mem::take(&mut outputs[place.feed][place.branch])).collect();
            let had_rows = inputs.iter().flatten().any(|batch| batch.num_rows() > 0);
            let mut context = Context { time: &time, failed: Vec::new() };
            let (began, root) = (Instant::now(), &mut query.pipeline.root);
            let mut lap = self.durable.as_ref().map(|_| Lap {
                time: time.clone(),
                inputs: Vec::new(),
                is_eventful: false,
                is_repeatable: query.pipeline.is_repeatable,
            });
            let changes = step(root, &mut inputs, &mut context, &mut lap)?;
            let rejects = result_rejects(context.failed, &query.label)?;
            if let Some(reject) = rejects.first()
                && query.pipeline.branches.iter().any(|branch| branch.table.options.on_bad_row == OnBadRow::Fail)
            {
                return Err(Error::in_data(format!("bad result of the query at {}: {}", query.label, reject.reason()))
                    .with_help(format!(
                        "{GUARD_IT}; or set `on_bad_row = 'reject'` to set such rows aside and go on"
                    )));
            }
            self.shared.observer.reject(&rejects)?;
            if let Some((durable, lap)) = self.durable.as_mut().zip(lap) {
                durable.note(number, lap, &changes);
            }
            self.watch.iter_mut().try_for_each(|watch| watch.note(number, &changes, self.oldest.is_some()))?;
            let gave_rows = changes.inserted.iter().any(|batch| batch.num_rows() > 0);
            if query.pipeline.holds_rows_back {
                stall.note(had_rows, gave_rows);
            }
            let show = query.outlet.is_some() && (previewing || (self.shared.options.show_open_rows && gave_rows));
            let open = show.then(|| open_rows(root)).transpose()?;
            stepping += began.elapsed();
            if let Some(outlet) = &query.outlet
                && (!outlet.send(changes, open, self.shared.observer.rows_read()).await? || is_done(root))
            {
                query.outlet = None;
                // A checkpoint needs the state of every statement.
                if self.durable.is_none() && self.watch.is_none() {
                    *root = Node::Table(None);
                }
            }
        }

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

/// Where a stream starts, given where it `was`, and what a cluster has made of its files before that.
#[cfg_attr(not(feature = "cluster"), expect(unused))]
async fn start_of<'a>(
    table: &Table,
    branches: &[Branch],
    mut was: Option<(StreamRecord, &'a mut Checkpoint)>,
    state: &SessionState,
    shared: &Shared,
) -> Result<(Start<'a>, Option<Vec<Vec<RecordBatch>>>)> {
    #[cfg(not(feature = "cluster"))]
    let outputs = None;
    #[cfg(feature = "cluster")]
    let outputs = if branches.iter().any(|branch| *branch.table != *table) {
        None
    } else {
        let (is_final, mut unsaved) =
            (was.is_none() && shared.options.mode == crate::Mode::Drain, StreamRecord::default());
        let stream = was.as_mut().map_or(&mut unsaved, |(stream, _)| stream);
        let outputs = super::cluster::read_backlog(table, branches, stream, is_final, state, shared).await?;
        if outputs.is_some() && was.is_none() {
            return Ok((if is_final { Start::AtEnd } else { Start::After(unsaved, None) }, outputs));
        }
        outputs
    };
    Ok((was.map_or(Start::Afresh, |(stream, checkpoint)| Start::After(stream, Some(checkpoint))), outputs))
}

fn result_rejects(failed: Vec<(RecordBatch, String)>, label: &Arc<str>) -> Result<Vec<Reject>> {
    let mut maker = RejectMaker::new(label);
    let reject =
        |(row, reason): (RecordBatch, String)| Ok(maker.make(RejectKind::Result, None, &reason, &row_text(&row, 0)?));
    failed.into_iter().map(reject).collect()
}
