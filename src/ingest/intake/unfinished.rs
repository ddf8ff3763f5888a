//! The unfinished records of a stream's inputs: how much they take in sum, and which have held lines back for too long.

use std::collections::HashMap;
use std::pin::Pin;
use std::task::Context;
use std::time::Duration;

use tokio::time::{Sleep, sleep};

use crate::connectors::source::InputId;

/// The most bytes that the unfinished records of a feed's senders may take together.
pub const MAX_UNFINISHED_BYTES: usize = 20 << 20;

/// A record may hold whole lines back for this many ticks. Time is counted in ticks of waiting for the source, so that
/// a pause of weir's own, or a backlog, makes no record overdue.
const MAX_HELD_TICKS: u32 = 6;
const TICK: Duration = Duration::from_millis(500);

#[derive(Default)]
pub struct Unfinished {
    sizes: HashMap<InputId, usize>,
    total: usize,
    /// For each input whose unfinished record has a line end, how long it has been the same record.
    ticks: HashMap<InputId, u32>,
    timer: Option<Pin<Box<Sleep>>>,
}

impl Unfinished {
    /// Notes that `record` is what `input` has left unfinished, and whether it `is_new` since the last call.
    pub fn note(&mut self, input: InputId, record: &[u8], is_new: bool) {
        let before = if record.is_empty() { self.sizes.remove(&input) } else { self.sizes.insert(input, record.len()) };
        self.total = self.total + record.len() - before.unwrap_or(0);
        if is_new {
            self.ticks.remove(&input);
        }
        if memchr::memchr2(b'\n', b'\r', record).is_some() {
            self.ticks.entry(input).or_insert(0);
        }
    }

    /// The input with the longest record, if the records together are past their limit.
    pub fn excess(&self) -> Option<InputId> {
        if self.total <= MAX_UNFINISHED_BYTES {
            return None;
        }
        self.sizes.iter().max_by_key(|&(input, size)| (size, input)).map(|(&input, _)| input)
    }

    /// The inputs whose records have become overdue. It is to be called while the source has nothing to give.
    pub fn poll_overdue(&mut self, cx: &mut Context) -> Vec<InputId> {
        let mut overdue = Vec::new();
        while !self.ticks.is_empty() {
            if self.timer.get_or_insert_with(|| Box::pin(sleep(TICK))).as_mut().poll(cx).is_pending() {
                return overdue;
            }
            self.timer = None;
            for ticks in self.ticks.values_mut() {
                *ticks += 1;
            }
            overdue.extend(self.ticks.extract_if(|_, ticks| *ticks >= MAX_HELD_TICKS).map(|(input, _)| input));
        }
        self.timer = None;
        overdue
    }
}
