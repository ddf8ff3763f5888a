//! Stray times: those so far ahead that they are taken to come from a wrong clock, unless the whole feed turns out to
//! be.

use std::hash::Hash;

use serde::{Deserialize, Serialize};
use weir_core::batch::NULL_TIME;
use weir_core::types::{DAY, SECOND};

use super::input::{FEW_ROWS, InputProgress, MaxEventTime, NO_TIME};
use super::{QUIET_LIMIT, WatermarkTracker};

/// How far ahead of the wall clock a time may be, and not be stray.
const MAX_SKEW: i64 = 15 * 60 * SECOND;

/// How long a new stream must give only stray times, before it is taken to be ahead as a whole.
const NEW_STREAM_DOUBT: i64 = 5 * SECOND;

/// This many stray times in a row need no waiting for that.
const MANY_ROWS: usize = 1000;

/// The stray times that a stream has given since its last believable one.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Strays {
    /// When the first came, on the wall clock.
    since: i64,
    pub first: i64,
    rows: usize,
    progress: MaxEventTime,
}

impl<K: Clone + Ord + Hash> WatermarkTracker<K> {
    /// The latest time that is not stray, for a stream that has come as far as `newest`.
    pub(super) fn horizon(newest: i64, now: i64) -> i64 {
        let is_ahead_as_a_whole = newest > now + MAX_SKEW;
        newest.max(now).saturating_add(if is_ahead_as_a_whole { DAY } else { MAX_SKEW })
    }

    /// Notes the `times` that an input gave after its last believable one.
    pub(super) fn note_strays(&mut self, input_state: &mut InputProgress, times: &[i64], now: i64) {
        for &time in times.iter().filter(|&&time| time != NULL_TIME) {
            let first = Strays { since: now, first: time, rows: 0, progress: MaxEventTime::default() };
            let strays = self.strays.get_or_insert(first);
            strays.rows += 1;
            strays.progress.push(time);
            input_state.stray = Some(time);
        }
    }

    /// Whether the strays, which began at `first`, are a burst from another input beside ones that are punctual.
    fn are_strays_an_intrusion(&self, first: i64) -> bool {
        let has_punctual_inputs = self.newest > NO_TIME && self.listened_at - self.last_row_at < QUIET_LIMIT;
        let carries_on = first.saturating_sub(self.newest) <= MAX_SKEW;
        has_punctual_inputs && !carries_on && self.inputs.values().all(|it| it.stray.is_none() || it.has_only_strays())
    }

    /// Believes the stray times, once there have been no others for so long that the whole feed must be ahead.
    pub(super) fn judge_strays(&mut self, now: i64) {
        let Some(Strays { since, first, rows, progress }) = self.strays else { return };
        let time = progress.newest;
        let is_near = time <= self.newest.max(now).saturating_add(DAY);
        let is_whole_feed = if is_near && rows >= MANY_ROWS && !self.are_strays_an_intrusion(first) {
            true
        } else if self.newest == NO_TIME {
            let has_moved_on = time.saturating_sub(first) >= 60 * SECOND || self.idle_timeout.is_some();
            now - since >= NEW_STREAM_DOUBT && (rows >= FEW_ROWS || (is_near && has_moved_on))
        } else {
            now - since >= QUIET_LIMIT && rows >= FEW_ROWS && is_near
        };
        if !is_whole_feed || time == NO_TIME {
            return;
        }
        let with_strays = self.inputs.iter().filter(|(_, input_state)| input_state.stray.is_some());
        for input in with_strays.map(|(input, _)| input.clone()).collect::<Vec<_>>() {
            let Some(mut input_state) = self.remove(&input) else { continue };
            input_state.progress = MaxEventTime::at(input_state.stray.unwrap_or(time).min(time));
            input_state.expected_until = None;
            self.note_believable_rows(&mut input_state);
            self.insert(input, input_state);
        }
        self.strays = None;
        self.newest = time;
        self.brief_inputs = MaxEventTime::at(time);
    }
}
