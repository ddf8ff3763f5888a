//! The event time of one input: a file, a connection or a partition.

use std::ops::RangeInclusive;

use serde::{Deserialize, Serialize};
use weir_core::types::HOUR;

use super::backlog::BacklogFile;

/// Stands for an event time that is not known yet. It is before every real time, so a maximum ignores it and a minimum
/// waits for it. Checkpoints hold this value.
pub const NO_TIME: i64 = i64::MIN;

/// A time that is further ahead of the one before it than this must be confirmed by the next.
pub const MAX_STEP: i64 = HOUR;

/// The `quiet_since` of an input that counts as quiet at once: the start of 1970, on the wall clock.
pub const LONG_AGO: i64 = 0;

/// Fewer rows than this may all come from one wrong clock.
pub const FEW_ROWS: usize = 10;

/// The newest of a series of times, leaving out each that is far ahead of both its neighbours.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct MaxEventTime {
    /// The newest time that is confirmed. [`NO_TIME`] until there is one.
    pub newest: i64,
    /// The last time of the series. [`NO_TIME`] until there is one.
    pub previous: i64,
    /// Whether `previous` jumped ahead, and waits to be judged by the next time.
    pub jumped: bool,
}

impl Default for MaxEventTime {
    fn default() -> Self {
        Self::at(NO_TIME)
    }
}

impl MaxEventTime {
    pub fn at(time: i64) -> Self {
        Self { newest: time, previous: time, jumped: false }
    }

    #[inline]
    pub fn push(&mut self, time: i64) {
        if self.jumped && self.previous.saturating_sub(time) <= MAX_STEP {
            self.newest = self.newest.max(self.previous);
        }
        self.jumped = time.saturating_sub(self.previous) > MAX_STEP;
        self.previous = time;
        if !self.jumped {
            self.newest = self.newest.max(time);
        }
    }

    /// Pushes all the `times` at once if they are steady, and returns whether they were.
    ///
    /// They are steady if all are in `range`, none jumps ahead, and none is more than `delay` behind the newest.
    pub fn push_if_steady(&mut self, times: &[i64], range: RangeInclusive<i64>, delay: i64) -> bool {
        let Some(&last) = times.last() else { return true };
        let mut newest = self.newest;
        let mut oldest = last;
        let mut lag = 0;
        for &time in times {
            newest = newest.max(time);
            oldest = oldest.min(time);
            // This wraps only for times so far apart that they count as a jump.
            lag = lag.max(newest.wrapping_sub(time));
        }
        let may_jump = self.jumped || newest.saturating_sub(oldest.min(self.previous)) > MAX_STEP;
        let is_steady = !may_jump && lag <= delay && range.contains(&oldest) && range.contains(&newest);
        if is_steady {
            self.newest = newest;
            self.previous = last;
        }
        is_steady
    }

    /// The newest time, if a last one that jumped ahead is believed for want of another.
    pub fn unconfirmed(&self) -> i64 {
        if self.jumped { self.newest.max(self.previous) } else { self.newest }
    }
}

/// How far one input has come. Checkpoints hold it, so the names of its fields must not change.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct InputProgress {
    #[serde(flatten)]
    pub(super) progress: MaxEventTime,
    /// Since when, on the wall clock, the input has had nothing more. `None` while it has rows on the way.
    pub(super) quiet_since: Option<i64>,
    /// The time of its last row, if that was ahead of the wall clock and was not believed.
    #[serde(default)]
    pub(super) stray: Option<i64>,
    /// What `quiet_since` goes back to, if the rows that were on the way turn out to be none.
    #[serde(skip)]
    pub(super) was_quiet_since: Option<i64>,
    /// For a new sender, the latest time that fits those of the senders before it.
    #[serde(skip)]
    pub(super) expected_until: Option<i64>,
    /// How many rows it has given in this run.
    #[serde(skip)]
    pub(super) rows: usize,
    /// Whether it has given a time since it last vouched for other inputs.
    #[serde(skip)]
    pub(super) may_vouch: bool,
    /// For a file of a large backlog, until it has been read.
    #[serde(skip)]
    pub(super) backlog: Option<BacklogFile>,
}

impl InputProgress {
    pub(super) fn is_behind(&self) -> bool {
        self.quiet_since.is_none()
    }

    /// Whether it has rows on the way, and nothing is known of their times.
    pub(super) fn is_unread(&self) -> bool {
        self.is_behind() && self.progress.newest == NO_TIME && self.previewed_start().is_none()
    }

    /// Where a preview has shown it to start, for as long as it has no time of its own.
    pub(super) fn previewed_start(&self) -> Option<i64> {
        let start = self.backlog?.start;
        (start > NO_TIME && self.progress.newest == NO_TIME).then_some(start)
    }

    /// Whether it has given one time, which no second has confirmed.
    pub(super) fn has_one_row(&self) -> bool {
        self.progress.newest == NO_TIME && self.progress.jumped
    }

    /// Whether it is a new sender with a few rows, which are far ahead of the senders before it.
    pub(super) fn is_skewed(&self) -> bool {
        self.rows < FEW_ROWS && self.expected_until.is_some_and(|latest| self.progress.unconfirmed() > latest)
    }

    /// Whether none of the times that it has given can be believed.
    pub(super) fn has_only_strays(&self) -> bool {
        self.is_skewed() || (self.stray.is_some() && self.progress.previous == NO_TIME)
    }
}
