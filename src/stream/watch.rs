//! Puts a job's figures and results on the board, in a small share of the job's time.

use std::time::Duration;

use tokio::time::Instant;

use super::feed::Feed;
use super::job::Running;
use super::tree::{open_rows, sizes, whole_result};
use crate::context::RuntimeContext;
use crate::observe::{Board, JobFigures, ShownQuery};
use crate::operators::{Changes, Recent};
use crate::stream::CheckpointCoordinator;
use crate::{Result, types};

const CADENCE: Duration = Duration::from_millis(250);

/// What has to walk all the state takes one part in this many of the job's time, for each of sizes and rows.
const TIME_SHARE: u32 = 60;

struct Watched {
    id: u64,
    /// `None` where the operators hold the whole result, so that following its changes would be waste.
    recent: Option<Recent>,
    is_changing: bool,
}

pub struct Watch {
    board: Board,
    id: u64,
    name: String,
    queries: Vec<Watched>,
    has_news: bool,
    state_bytes: usize,
    pub next: Instant,
    next_sizes: Instant,
    next_rows: Instant,
}

impl Watch {
    pub fn new(board: Board, running: &mut [Running]) -> Result<Self> {
        let mut queries = Vec::new();
        for Running { query, .. } in &mut *running {
            let is_changing = query.pipeline.is_changing;
            let is_held = is_changing && whole_result(&mut query.pipeline.root, false)?.is_some();
            let (id, recent) = (board.add_query(query.shown.clone()), (!is_held).then(Recent::default));
            queries.push(Watched { id, recent, is_changing });
        }
        let (name, now) = (running.first().map(|it| it.query.shown.title.clone()).unwrap_or_default(), Instant::now());
        let id = board.new_id();
        Ok(Self {
            id,
            board,
            name,
            queries,
            has_news: true,
            state_bytes: 0,
            next: now,
            next_sizes: now,
            next_rows: now,
        })
    }

    /// Takes one micro-batch of the query at `place`.
    pub fn note(&mut self, place: usize, changes: &Changes, had_input: bool) -> Result<()> {
        self.has_news |= had_input || !changes.is_empty();
        match &mut self.queries[place] {
            Watched { recent: Some(recent), is_changing: true, .. } => recent.fold(changes),
            Watched { recent: Some(recent), .. } => recent.append(&changes.inserted),
            _ => Ok(()),
        }
    }

    pub fn show_figures(
        &mut self,
        running: &[Running],
        feeds: &[Feed],
        durable: Option<&CheckpointCoordinator>,
        shared: &RuntimeContext,
    ) {
        let (started, at) = (Instant::now(), types::now());
        if self.next_sizes <= started {
            self.state_bytes = running.iter().flat_map(|it| sizes(&it.query.pipeline.root)).map(|(size, _)| size).sum();
            self.next_sizes = started + TIME_SHARE * started.elapsed();
        }
        for (watched, Running { query, .. }) in self.queries.iter().zip(running) {
            let pipeline = query.pipeline.outline.figures();
            self.board.update_query(watched.id, |shown| shown.pipeline = Some(pipeline));
        }
        let figures = JobFigures {
            name: self.name.clone(),
            at,
            summary: shared.observer.summary(),
            streams: feeds.iter().map(Feed::figures).collect(),
            state_bytes: self.state_bytes,
            checkpoint_at: durable.and_then(|durable| durable.committed_at),
            rejects: shared.observer.latest_rejects(),
        };
        set_gauges(&figures);
        self.board.set_job(self.id, Some(figures));
        self.next = Instant::now() + CADENCE;
    }

    /// Does nothing unless they have changed, and somebody looks or they are the `last`.
    pub fn show_rows(&mut self, running: &mut [Running], last: bool) -> Result<()> {
        let started = Instant::now();
        if !self.has_news || !(last || (self.next_rows <= started && self.board.is_looked_at())) {
            return Ok(());
        }
        for (watched, Running { query, .. }) in self.queries.iter_mut().zip(running) {
            let root = &mut query.pipeline.root;
            let (rows, is_partial) = match &mut watched.recent {
                Some(recent) => (recent.rows()?, recent.is_partial),
                None => (whole_result(root, true)?.unwrap_or_default(), false),
            };
            let open = if watched.is_changing || last { Vec::new() } else { open_rows(root)? };
            self.board.update_query(watched.id, |shown| shown.set_rows(rows, open, is_partial));
        }
        (self.has_news, self.next_rows) = (false, started + TIME_SHARE * started.elapsed());
        Ok(())
    }
}

impl Drop for Watch {
    fn drop(&mut self) {
        let stop = |shown: &mut ShownQuery| shown.is_running = false;
        self.queries.iter().for_each(|watched| self.board.update_query(watched.id, stop));
        self.board.set_job(self.id, None);
    }
}

fn set_gauges(figures: &JobFigures) {
    let (job, seconds) = (|| figures.name.clone(), |micros: i64| micros as f64 / 1e6);
    metrics::gauge!("weir_state_bytes", "query" => job()).set(figures.state_bytes as f64);
    if let Some(at) = figures.checkpoint_at {
        metrics::gauge!("weir_checkpoint_timestamp_seconds", "query" => job()).set(seconds(at));
    }
    for (stream, watermark) in figures.streams.iter().filter_map(|it| Some((&it.name, it.watermark?))) {
        let labels = [("query", job()), ("stream", stream.clone())];
        metrics::gauge!("weir_watermark_timestamp_seconds", &labels).set(seconds(watermark));
        metrics::gauge!("weir_watermark_lag_seconds", &labels).set(seconds(figures.at.saturating_sub(watermark)));
    }
}
