//! The timers of one segment, in the order in which they fire.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

use super::record::NO_TIMER;

/// Once this share of the heap has been popped at one go, one pass over the rest is the cheaper.
const HEAP_SCAN_RATIO: usize = 32;

/// A timer names its entry by the hash, since the entry may move. It stays queued when the entry's timer is changed or
/// the entry is removed, so it counts only if an entry with that hash still has that time.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Timer {
    pub time: i64,
    /// Orders the timers of one time as they were set.
    pub sequence: u32,
    pub hash: u32,
}

pub struct TimerQueue {
    /// No timer is earlier than this.
    earliest: i64,
    /// Timers that no frontier has been compared with yet. Under a backlog most fire from here, and are never sorted.
    recent: Vec<Timer>,
    heap: BinaryHeap<Reverse<Timer>>,
}

impl Default for TimerQueue {
    fn default() -> Self {
        Self { earliest: NO_TIMER, recent: Vec::new(), heap: BinaryHeap::new() }
    }
}

impl TimerQueue {
    #[inline]
    pub fn earliest(&self) -> i64 {
        self.earliest
    }

    pub fn count(&self) -> usize {
        self.recent.len() + self.heap.len()
    }

    pub fn bytes(&self) -> usize {
        (self.recent.capacity() + self.heap.capacity()) * size_of::<Timer>()
    }

    #[inline]
    pub fn push(&mut self, timer: Timer) {
        if timer.time != NO_TIMER {
            self.earliest = self.earliest.min(timer.time);
            self.recent.push(timer);
        }
    }

    /// Moves the timers before `frontier` to `due`.
    pub fn take_due(&mut self, frontier: i64, due: &mut Vec<Timer>) {
        if self.earliest >= frontier {
            return;
        }
        let mut pops_left = self.heap.len() / HEAP_SCAN_RATIO + HEAP_SCAN_RATIO;
        while self.heap.peek().is_some_and(|next| next.0.time < frontier) {
            if pops_left == 0 {
                self.recent.extend(self.heap.drain().map(|timer| timer.0));
                break;
            }
            pops_left -= 1;
            due.extend(self.heap.pop().map(|timer| timer.0));
        }
        for timer in self.recent.drain(..) {
            if timer.time < frontier {
                due.push(timer);
            } else {
                self.heap.push(Reverse(timer));
            }
        }
        self.earliest = self.heap.peek().map_or(NO_TIMER, |next| next.0.time);
    }

    /// The timers before `frontier`, which stay queued.
    pub fn peek_due(&mut self, frontier: i64) -> Vec<Timer> {
        let mut due = Vec::new();
        self.take_due(frontier, &mut due);
        for &timer in &due {
            self.push(timer);
        }
        due
    }
}
