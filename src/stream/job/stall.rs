//! Says what a query waits for, when rows go into it and none come out.

use std::collections::HashMap;
use std::time::Duration;

use tokio::time::Instant;

use super::Query;
use super::streams::BranchId;
use crate::operators::{NO_WATERMARK, Obstacle};
use crate::stream::feed::Feed;

/// How long rows may wait before the user is told why.
const MAX_SILENCE: Duration = Duration::from_secs(8);

/// How soon a cause that needs looking into is given again.
const REPEAT_AFTER: Duration = Duration::from_secs(600);

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Cause {
    /// A window or the input has yet to end, as is usual. This is said once in a run.
    Usual,
    EmptyStream,
    SlowInput,
    StrayTimes,
}

#[derive(Default)]
pub struct Stall {
    /// When the first row went in since the last result, or since the last look at why.
    since: Option<Instant>,
    said: HashMap<Cause, Instant>,
}

impl Stall {
    /// Takes one micro-batch of a query that holds rows back until they are final.
    pub fn note(&mut self, had_rows: bool, gave_rows: bool) {
        if gave_rows {
            self.since = None;
        } else if had_rows {
            self.since.get_or_insert_with(Instant::now);
        }
    }

    pub fn is_waiting(&self) -> bool {
        self.since.is_some()
    }

    /// Says what `query` waits for, if it has done so for long and the user has not just been told.
    pub fn report(&mut self, query: &Query, ids: &[BranchId], feeds: &[Feed]) {
        if self.since.take_if(|since| since.elapsed() >= MAX_SILENCE).is_none() {
            return;
        }
        let Some((cause, what)) = awaited(query, ids, feeds) else { return };
        if self.said.get(&cause).is_some_and(|at| cause == Cause::Usual || at.elapsed() < REPEAT_AFTER) {
            return;
        }
        self.said.insert(cause, Instant::now());
        match cause {
            Cause::Usual => tracing::info!("the query at {} is waiting for {what}", query.label),
            _ => tracing::warn!("the query at {} is waiting for {what}", query.label),
        }
    }
}

fn format_time(time: i64) -> String {
    let time = chrono::DateTime::from_timestamp_micros(time);
    time.map_or("a time out of range".to_owned(), |time| time.format("%Y-%m-%dT%H:%M:%SZ").to_string())
}

/// `None` if the query only waits for files that are being read to their end.
fn awaited(query: &Query, ids: &[BranchId], feeds: &[Feed]) -> Option<(Cause, String)> {
    let relying = query.pipeline.branches.iter().zip(ids).filter(|(branch, _)| branch.watermark_column().is_some());
    let watermarks = relying.map(|(branch, id)| (feeds[id.feed].watermark(branch), &feeds[id.feed]));
    let Some((watermark, feed)) = watermarks.min_by_key(|(watermark, _)| *watermark) else {
        if query.pipeline.plan.follows_clock {
            return Some((Cause::Usual, "the wall clock to pass its rows' window".to_owned()));
        }
        let is_live = ids.iter().any(|id| feeds[id.feed].table.options.location.capabilities().is_live());
        return is_live.then(|| (Cause::Usual, "the end of its input; EMIT CHANGES gives rows before that".to_owned()));
    };
    let stream = &feed.table.name;
    Some(match feed.clock()?.obstacle() {
        Obstacle::NoRows => {
            (Cause::EmptyStream, format!("the first row of `{stream}`, or for that stream to be quiet"))
        }
        Obstacle::StrayTimes(time) => (
            Cause::StrayTimes,
            format!(
                "a believable time in `{stream}`: {} is ahead of the wall clock; check the sender's clock and time zone",
                format_time(time)
            ),
        ),
        Obstacle::AbsentSenders(count) => (
            Cause::SlowInput,
            format!("{count} of the last run's senders to connect to `{stream}` again, or to count as quiet"),
        ),
        Obstacle::Input(&input) => {
            let input = feed.intake.name_of(input).unwrap_or_else(|| "an input".into());
            (
                Cause::SlowInput,
                format!("{input}, which holds back the watermark of `{stream}` until it catches up or is quiet"),
            )
        }
        Obstacle::NoLaterRow if watermark == NO_WATERMARK => {
            (Cause::Usual, format!("more rows of `{stream}`, which has no watermark yet"))
        }
        Obstacle::NoLaterRow => {
            (Cause::Usual, format!("the watermark of `{stream}` to pass its rows; it is at {}", format_time(watermark)))
        }
    })
}
