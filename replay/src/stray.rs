//! Tells a stray time, such as one trip dated 2088, from a real gap. A stray time must not set the pace.

use std::collections::VecDeque;

use crate::pattern::DAY;

/// How many rows on each side a time is compared with.
pub const NEIGHBOURS: usize = 16;

/// A time this close to the one before is believed without a look at the rows after it. In microseconds.
const MAX_USUAL_STEP: u64 = 60_000_000;

/// A time that is in order, as a last row's may be, is stray only if it is further than this from the others.
const MAX_LONE_GAP: u64 = 30 * DAY as u64;

/// The latest times that were believed.
#[derive(Default)]
pub struct RecentTimes(VecDeque<i64>);

impl RecentTimes {
    #[inline]
    pub fn is_usual(&self, time: i64) -> bool {
        self.0.back().is_some_and(|last| last.abs_diff(time) <= MAX_USUAL_STEP)
    }

    #[inline]
    pub fn believe(&mut self, time: i64) {
        if self.0.len() == NEIGHBOURS {
            self.0.pop_front();
        }
        self.0.push_back(time);
    }

    /// Whether `time` is far from its neighbours, by the measure of how far those are from each other.
    pub fn is_stray(&self, time: i64, mut following: Vec<i64>) -> bool {
        let mut neighbours: Vec<i64> = self.0.iter().chain(&following).copied().collect();
        if self.is_usual(time) || neighbours.len() < 2 {
            return false;
        }
        let Some(middle) = quantile(&mut neighbours, 2) else { return false };
        let distances = |from: i64| neighbours.iter().map(|other| other.abs_diff(from)).collect::<Vec<_>>();
        let spread = quantile(&mut distances(middle), 2).unwrap_or(0);
        let is_alone = quantile(&mut distances(time), 3) > Some(MAX_LONE_GAP.max(spread.saturating_mul(100)));

        let far = MAX_USUAL_STEP.max(spread.saturating_mul(10));
        let is_far_above = |high: i64, low: i64| high > low && high.abs_diff(low) > far;
        let previous = self.0.back().copied();
        let next = quantile(&mut following, 2);
        let is_spike = next.is_some_and(|next| is_far_above(time, next))
            && previous.is_none_or(|previous| is_far_above(time, previous));
        let is_dip = previous.is_some_and(|previous| is_far_above(previous, time))
            && next.is_none_or(|next| is_far_above(next, time));
        is_alone || is_spike || is_dip
    }
}

/// The value that ends the lowest of so many equal `parts`: with 2, the median.
fn quantile<T: Ord + Copy>(values: &mut [T], parts: usize) -> Option<T> {
    let rank = values.len().checked_sub(1)? / parts;
    Some(*values.select_nth_unstable(rank).1)
}
