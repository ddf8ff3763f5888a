//! Watermarks: one for each input, and from those one for the stream.

use std::collections::HashMap;
use std::hash::Hash;

use serde::{Deserialize, Serialize};

use super::Window;
use crate::types::{DAY, HOUR, SECOND};

/// How long an input that has caught up may be quiet before it stops holding the others back.
const QUIET_LIMIT: i64 = 30 * SECOND;

/// When a query can no longer use a row.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Lateness {
    /// Once the watermark has reached the end of the row's first window.
    Window(Window),
    /// Once it has passed the row's own time.
    Row,
}

impl Lateness {
    /// The first watermark at which a row with this `time` is late.
    pub fn deadline(&self, time: i64) -> i64 {
        match self {
            Self::Window(window) => window.around(time).1,
            Self::Row => time.saturating_add(1),
        }
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct InputClock {
    /// The newest time that is known not to be stray.
    newest: i64,
    previous: i64,
    /// Whether `previous` jumped ahead, and waits to be judged by the next row.
    jumped: bool,
    /// Since when, on the wall clock, the input has had nothing more.
    quiet_since: Option<i64>,
}

impl Default for InputClock {
    fn default() -> Self {
        Self { newest: i64::MIN, previous: i64::MIN, jumped: false, quiet_since: None }
    }
}

/// What a checkpoint keeps of a stream's clock, beside that of each input.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct ClockState {
    watermark: i64,
    newest: Option<i64>,
}

#[cfg(feature = "cluster")]
impl ClockState {
    /// The state after one file of a backlog, of which others are unread and hold the watermark where it was `before`.
    pub fn after_backlog(self, before: Option<Self>) -> Self {
        let before = before.unwrap_or(Self { watermark: i64::MIN, newest: None });
        Self { newest: self.newest.max(before.newest), ..before }
    }
}

/// The event time of one stream, whose inputs are known by `K`.
#[derive(Debug)]
pub struct StreamClock<K> {
    delay: i64,
    idle_timeout: Option<i64>,
    inputs: HashMap<K, InputClock>,
    /// How many inputs have no time yet, and have not caught up.
    unread: usize,
    watermark: i64,
    /// The newest watermark of any input, and when on the wall clock the last row came.
    last_row: Option<(i64, i64)>,
}

impl<K: Eq + Hash> StreamClock<K> {
    pub fn new(delay: i64, idle_timeout: Option<i64>) -> Self {
        Self { delay, idle_timeout, inputs: HashMap::new(), unread: 0, watermark: i64::MIN, last_row: None }
    }

    pub fn watermark(&self) -> i64 {
        self.watermark
    }

    pub fn delay(&self) -> i64 {
        self.delay
    }

    pub fn state(&self) -> ClockState {
        ClockState { watermark: self.watermark, newest: self.last_row.map(|(newest, _)| newest) }
    }

    pub fn input(&self, input: &K) -> Option<InputClock> {
        self.inputs.get(input).cloned()
    }

    /// Goes on from a checkpoint. The time that the job was down is no idleness of the stream.
    pub fn restore(
        &mut self,
        state: Option<ClockState>,
        inputs: impl Iterator<Item = (K, Option<InputClock>)>,
        now: i64,
    ) {
        if let Some(state) = state {
            (self.watermark, self.last_row) = (state.watermark, state.newest.map(|newest| (newest, now)));
        }
        let long_quiet = InputClock { quiet_since: Some(0), ..InputClock::default() };
        self.inputs.extend(inputs.map(|(input, clock)| (input, clock.unwrap_or_else(|| long_quiet.clone()))));
        self.unread = self.inputs.values().filter(|clock| clock.is_unread()).count();
    }

    /// Notes that an input has rows on the way, so that it holds time back however long it was quiet.
    pub fn fell_behind(&mut self, input: &K) {
        if let Some(clock) = self.inputs.get_mut(input) {
            self.unread += usize::from(clock.quiet_since.take().is_some() && clock.is_unread());
        }
    }

    pub fn open(&mut self, input: K) {
        self.inputs.insert(input, InputClock::default());
        self.unread += 1;
    }

    pub fn caught_up(&mut self, input: &K, now: i64) {
        if let Some(clock) = self.inputs.get_mut(input) {
            self.unread -= usize::from(clock.is_unread());
            clock.quiet_since.get_or_insert(now);
        }
    }

    pub fn end(&mut self, input: &K, now: i64) {
        if let Some(clock) = self.inputs.remove(input) {
            self.unread -= usize::from(clock.is_unread());
            self.last_row.iter_mut().for_each(|(newest, _)| *newest = clock.reached(self.delay).max(*newest));
            self.advance(now);
        }
    }

    /// Takes the times of an input's next rows. Gives each row that is behind the watermark, with
    /// the watermark that it met.
    pub fn observe(&mut self, input: &K, times: &[i64], now: i64) -> Vec<(usize, i64)> {
        let Some(stored) = self.inputs.get_mut(input).filter(|_| !times.is_empty()) else { return Vec::new() };
        let (mut clock, mut behind) = (stored.clone(), Vec::new());
        let mut watermark = self.watermark.max(clock.newest.saturating_sub(self.delay));
        for (row, &time) in times.iter().enumerate() {
            if clock.jumped && clock.previous.saturating_sub(time) <= HOUR {
                clock.newest = clock.newest.max(clock.previous);
                watermark = watermark.max(clock.newest.saturating_sub(self.delay));
            }
            if time < watermark {
                behind.push((row, watermark));
            }
            let plausible = time <= now + DAY;
            clock.jumped = plausible && time.saturating_sub(clock.previous) > HOUR;
            clock.previous = time;
            if plausible && !clock.jumped {
                clock.newest = clock.newest.max(time);
                watermark = watermark.max(time.saturating_sub(self.delay));
            }
        }
        // A socket says that it has caught up only once: it is never behind for long.
        clock.quiet_since = clock.quiet_since.map(|_| now);
        self.unread -= usize::from(stored.is_unread() && !clock.is_unread());
        let newest = self.last_row.map_or(i64::MIN, |(newest, _)| newest).max(clock.newest.saturating_sub(self.delay));
        self.last_row = Some((newest, now));
        *stored = clock;
        self.advance(now);
        behind
    }

    /// Whether an input that is quiet may yet stop holding the others back, with no further row.
    pub fn awaits_quiet(&self, now: i64) -> bool {
        self.inputs.len() > 1
            && self.last_row.is_some_and(|(newest, at)| self.watermark < newest && now - at < QUIET_LIMIT)
    }

    /// Lets go of the inputs that have long been quiet. With an idle timeout, lets time run on with the wall clock once
    /// every input is.
    pub fn tick(&mut self, now: i64) {
        if self.awaits_quiet(now) {
            self.advance(now);
        }
        if let (Some(timeout), Some((newest, at))) = (self.idle_timeout, self.last_row)
            && now - at >= timeout
            && let newest = self.inputs.values().map(|clock| clock.reached(self.delay)).fold(newest, i64::max)
            && newest > i64::MIN
            && self.inputs.values().all(|clock| clock.quiet_since.is_some())
        {
            self.watermark = self.watermark.max(newest.saturating_add(now - at));
        }
    }

    /// The input that holds the watermark back, and its time.
    pub fn slowest(&self, now: i64) -> Option<(&K, i64)> {
        let limit = self.idle_timeout.map_or(QUIET_LIMIT, |timeout| timeout.min(QUIET_LIMIT));
        let moving = self.inputs.iter().filter(|(_, clock)| clock.quiet_since.is_none_or(|since| now - since < limit));
        moving.map(|(input, clock)| (input, clock.newest)).min_by_key(|(_, newest)| *newest)
    }

    pub fn advance(&mut self, now: i64) {
        if self.unread == 0
            && let Some((_, oldest)) = self.slowest(now)
        {
            self.watermark = self.watermark.max(oldest.saturating_sub(self.delay));
        }
    }
}

impl InputClock {
    /// Its watermark, if a last row that jumped ahead is believed for want of another.
    fn reached(&self, delay: i64) -> i64 {
        self.newest.max(if self.jumped { self.previous } else { i64::MIN }).saturating_sub(delay)
    }

    fn is_unread(&self) -> bool {
        self.newest == i64::MIN && self.quiet_since.is_none()
    }
}

#[test]
fn a_quiet_input_lets_go_without_another_row() {
    let mut clock = StreamClock::new(0, None);
    ["rotated", "current"].into_iter().for_each(|input| clock.open(input));
    for (input, time, now) in [("rotated", 1, 0), ("current", 9, 8 * SECOND)] {
        clock.observe(&input, &[time - 1, time], now);
        clock.caught_up(&input, now);
    }
    clock.tick(QUIET_LIMIT - 1);
    assert_eq!(clock.watermark(), 1);
    clock.tick(QUIET_LIMIT);
    assert_eq!((clock.watermark(), clock.awaits_quiet(QUIET_LIMIT)), (9, false));
}

#[test]
fn a_stray_time_is_forgotten_by_the_idle_timeout() {
    let mut clock = StreamClock::new(0, Some(SECOND));
    clock.open(());
    for time in [1, 2, 12 * HOUR, 3] {
        clock.observe(&(), &[time], 0);
    }
    clock.caught_up(&(), 0);
    clock.tick(SECOND);
    assert_eq!(clock.watermark(), SECOND + 3);
}
