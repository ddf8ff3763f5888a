//! Watermarks: one for each input, and from those one for the stream.
//!
//! The stream's watermark is the lowest among the inputs that *hold* it. Two kinds of input do not:
//!
//! - A *quiet* one has had nothing for a while. Only time in which the job was listening counts towards that, so a
//!   pause of the job makes no input quiet.
//! - One whose times are all *stray*: so far ahead that they are taken to come from a wrong clock.
//!
//! Senders hold it even before they are known: those that connected during a pause, and those that a restart cut off.

mod input;
#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, HashMap, VecDeque};
use std::hash::Hash;

use serde::{Deserialize, Serialize};

pub use self::input::InputProgress;
use self::input::{FEW_ROWS, MAX_STEP, Progress};
use super::Window;
use weir_core::types::{DAY, SECOND};

/// How long an input that has caught up may have nothing, before it stops holding the others back.
const QUIET_LIMIT: i64 = 30 * SECOND;

/// If the job has not listened for longer than this, it was paused or blocked.
const MAX_LISTENING_GAP: i64 = SECOND / 2;

/// How long the inputs get, after such a gap, to show what was waiting.
const RECHECK_TIME: i64 = SECOND / 5;

/// How far ahead of the wall clock a time may be, and not be stray.
const MAX_SKEW: i64 = 15 * 60 * SECOND;

/// A time this far behind the watermark is taken to come from a clock that was reset, as to 1970.
const MAX_LAG: i64 = 365 * DAY;

/// How long a new stream must give only stray times, before it is taken to be ahead as a whole.
const NEW_STREAM_DOUBT: i64 = 5 * SECOND;

/// This many stray times in a row need no waiting for that.
const MANY_ROWS: usize = 1000;

/// Of a series of files with one row each, only this many before the newest hold the watermark.
const HOLDING_READINGS: usize = 2;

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

/// What the inputs of a stream are.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum InputKind {
    /// They keep their rows while the job is down. While one is being read, the others are not looked at.
    Files,
    /// They keep their rows while the job is down, and are read side by side.
    Partitions,
    /// Connections and pipes, which do not outlast a run.
    Senders,
}

/// The stray times that a stream has given since its last believable one.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
struct Strays {
    /// When the first came, on the wall clock.
    since: i64,
    first: i64,
    rows: usize,
    progress: Progress,
}

/// What a checkpoint keeps of a stream's clock, beside that of each input.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ClockState {
    watermark: i64,
    /// The newest watermark of any input.
    newest: Option<i64>,
    #[serde(default)]
    last_row_at: Option<i64>,
    #[serde(default)]
    brief_inputs: Progress,
    #[serde(default)]
    strays: Option<Strays>,
    #[serde(default)]
    floors: BTreeMap<String, i64>,
}

impl ClockState {
    /// The state after one file of a backlog, of which others are unread and hold the watermark where it was `before`.
    pub fn after_backlog(self, before: Option<Self>) -> Self {
        let watermark = before.as_ref().map_or(i64::MIN, |before| before.watermark);
        let newest = self.newest.max(before.and_then(|before| before.newest));
        Self { watermark, newest, ..self }
    }
}

/// The time after a gap in listening, in which no input is known to be quiet.
#[derive(Clone, Copy, Debug)]
struct Recheck {
    since: i64,
    /// A stream that is never idle has given each input its turn after this many more events.
    events_left: usize,
    /// For this many more events, the watermark waits for senders that connected during the gap. A further gap does not
    /// start it again, so that the watermark of a job that is always slow still moves.
    held_events_left: usize,
}

/// Why a stream's watermark is no further on.
#[derive(Debug, PartialEq, Eq)]
pub enum Obstacle<K> {
    NoRows,
    /// Its latest times are ahead of the wall clock, as this one is.
    StrayTimes(i64),
    /// This many of the senders that were connected when the last run ended have not come back.
    AbsentSenders(usize),
    /// This input is behind the others.
    Input(K),
    /// It has had no later row.
    NoLaterRow,
}

/// The event time of one stream, whose inputs are known by `K`.
#[derive(Debug)]
pub struct WatermarkTracker<K> {
    kind: InputKind,
    delay: i64,
    idle_timeout: Option<i64>,
    inputs: HashMap<K, InputProgress>,
    /// How many inputs have rows on the way, and how many of those have no time yet.
    behind: usize,
    unread: usize,
    watermark: i64,
    /// The newest time that is believed, of any input.
    newest: i64,
    /// The last times of inputs that are too brief to confirm their own, as one series.
    brief_inputs: Progress,
    /// The files that had one row when they caught up, oldest first.
    readings: VecDeque<K>,
    strays: Option<Strays>,
    /// For each set of streams that a query waits on, how far the others moved the watermark while this was quiet.
    floors: BTreeMap<String, i64>,
    /// The wall clock when the job last listened. Quiet time is measured up to here.
    listened_at: i64,
    /// When the last believable row came. This and the next three move on with each gap in listening.
    last_row_at: i64,
    /// The same, or when this run began if it has had none.
    idle_since: i64,
    last_event_at: i64,
    started_at: i64,
    /// How many more senders must connect, to be as many as the last run left.
    absent_senders: usize,
    /// Whether the source has said, in this run, which inputs have rows waiting.
    has_looked: bool,
    recheck: Option<Recheck>,
}

impl<K: Clone + Eq + Hash> WatermarkTracker<K> {
    pub fn new(kind: InputKind, delay: i64, idle_timeout: Option<i64>, now: i64) -> Self {
        Self {
            kind,
            delay,
            idle_timeout,
            inputs: HashMap::new(),
            behind: 0,
            unread: 0,
            watermark: i64::MIN,
            newest: i64::MIN,
            brief_inputs: Progress::default(),
            readings: VecDeque::new(),
            strays: None,
            floors: BTreeMap::new(),
            listened_at: now,
            last_row_at: now,
            idle_since: now,
            last_event_at: now,
            started_at: now,
            absent_senders: 0,
            has_looked: kind == InputKind::Senders,
            recheck: None,
        }
    }

    pub fn watermark(&self) -> i64 {
        self.watermark
    }

    pub fn delay(&self) -> i64 {
        self.delay
    }

    /// How far the other `streams` of a query have moved this one's watermark, for that query.
    pub fn floor(&self, streams: &str) -> i64 {
        self.floors.get(streams).copied().unwrap_or(i64::MIN)
    }

    /// Says whether that moved it.
    pub fn raise_floor(&mut self, streams: &str, floor: i64) -> bool {
        let is_higher = floor > self.floor(streams).max(self.watermark);
        if is_higher {
            self.floors.insert(streams.to_owned(), floor);
        }
        is_higher
    }

    pub fn state(&self) -> ClockState {
        ClockState {
            watermark: self.watermark,
            newest: (self.newest > i64::MIN).then(|| self.newest.saturating_sub(self.delay)),
            last_row_at: Some(self.last_row_at),
            brief_inputs: self.brief_inputs,
            strays: self.strays,
            floors: self.floors.clone(),
        }
    }

    pub fn input(&self, input: &K) -> Option<InputProgress> {
        self.inputs.get(input).cloned()
    }

    /// Goes on from a checkpoint.
    ///
    /// A file or partition that gained nothing while the job was down was quiet all that time. Of a sender, nobody knows.
    pub fn restore(&mut self, state: Option<ClockState>, inputs: impl Iterator<Item = (K, Option<InputProgress>)>) {
        let keeps_rows = self.kind != InputKind::Senders;
        if let Some(state) = state {
            self.watermark = state.watermark;
            self.newest = match state.newest {
                None | Some(i64::MIN) => i64::MIN,
                Some(watermark) => watermark.saturating_add(self.delay),
            };
            self.brief_inputs = state.brief_inputs;
            self.strays = state.strays;
            self.floors = state.floors;
            if keeps_rows {
                self.last_row_at = state.last_row_at.unwrap_or(self.last_row_at);
            }
        }
        for (input, clock) in inputs {
            let mut clock = clock.unwrap_or(InputProgress { quiet_since: Some(0), ..InputProgress::default() });
            if !keeps_rows {
                clock.quiet_since = Some(self.listened_at);
            }
            self.insert(input, clock);
        }
    }

    /// Holds the watermark until `count` senders have connected, or for as long as it takes an input to be quiet.
    ///
    /// Senders come back one by one after a restart, each with the rows that it could not send meanwhile.
    pub fn await_senders(&mut self, count: usize) {
        self.absent_senders = count;
    }

    fn has_absent_senders(&self) -> bool {
        self.absent_senders > 0 && !self.has_had_nothing(self.started_at)
    }

    fn insert(&mut self, input: K, clock: InputProgress) {
        self.remove(&input);
        self.behind += usize::from(clock.is_behind());
        self.unread += usize::from(clock.is_unread());
        self.inputs.insert(input, clock);
    }

    fn remove(&mut self, input: &K) -> Option<InputProgress> {
        let clock = self.inputs.remove(input)?;
        self.behind -= usize::from(clock.is_behind());
        self.unread -= usize::from(clock.is_unread());
        Some(clock)
    }

    /// Notes that the job has just asked the source for more. The time since it last did counts as quiet, if it is short.
    fn listen(&mut self, now: i64) {
        if self.kind == InputKind::Files && self.behind > 0 {
            return;
        }
        let gap = now - self.listened_at;
        self.listened_at = now;
        if gap.abs() <= MAX_LISTENING_GAP {
            return;
        }
        let quiet_times = self.inputs.values_mut().flat_map(|it| [&mut it.quiet_since, &mut it.was_quiet_since]);
        for time in quiet_times.flatten().chain([&mut self.last_row_at, &mut self.idle_since]) {
            *time += gap;
        }
        self.last_event_at += gap;
        self.started_at += gap;
        // Files need none: all that have grown are announced before any is read.
        if self.kind != InputKind::Files {
            let events_left = 4 * self.inputs.len() + 64;
            let held_events_left = self.recheck.map_or(events_left, |recheck| recheck.held_events_left);
            self.recheck = Some(Recheck { since: now, events_left, held_events_left });
        }
    }

    /// To be called for each event of the source, before the method that takes it.
    pub fn note_event(&mut self, now: i64) {
        self.listen(now);
        self.last_event_at = self.listened_at;
        if let Some(recheck) = &mut self.recheck {
            recheck.events_left -= 1;
            recheck.held_events_left = recheck.held_events_left.saturating_sub(1);
        }
        self.recheck.take_if(|recheck| recheck.events_left == 0);
    }

    pub fn open(&mut self, input: K) {
        let mut clock = InputProgress::default();
        if self.kind == InputKind::Senders && self.newest > i64::MIN {
            clock.expected_until = Some(self.newest.saturating_add(MAX_STEP));
        }
        self.absent_senders = self.absent_senders.saturating_sub(1);
        self.insert(input, clock);
        self.let_go_of_a_reading();
    }

    /// Where each reading comes as a file of its own, a new file shows that the oldest will not grow.
    fn let_go_of_a_reading(&mut self) {
        while self.readings.len() > HOLDING_READINGS
            && let Some(oldest) = self.readings.pop_front()
        {
            let is_waited_for = |clock: &InputProgress| clock.has_one_row() && !clock.is_behind() && self.holds(clock);
            if self.inputs.get(&oldest).is_some_and(is_waited_for) {
                self.inputs.entry(oldest).and_modify(|clock| clock.quiet_since = Some(0));
                return;
            }
        }
    }

    /// Notes that an input has rows on the way, so that it holds time back however long it was quiet.
    pub fn fell_behind(&mut self, input: &K) {
        if let Some(mut clock) = self.remove(input) {
            clock.was_quiet_since = clock.quiet_since.take().or(clock.was_quiet_since);
            self.insert(input.clone(), clock);
        }
    }

    pub fn caught_up(&mut self, input: &K) {
        self.has_looked = true;
        if let Some(mut clock) = self.remove(input) {
            let since = clock.was_quiet_since.take().unwrap_or(self.listened_at);
            clock.quiet_since.get_or_insert(since);
            if clock.has_one_row() && self.vouch(&mut clock) && self.kind == InputKind::Files {
                self.readings.push_back(input.clone());
            }
            self.insert(input.clone(), clock);
        }
        self.advance();
    }

    pub fn end(&mut self, input: &K) {
        if let Some(mut clock) = self.remove(input) {
            if clock.progress.jumped || clock.is_skewed() {
                self.vouch(&mut clock);
            }
            self.advance();
        }
    }

    /// Adds the last time of `clock` to those of the other brief inputs, unless it is there. Says whether it did.
    fn vouch(&mut self, clock: &mut InputProgress) -> bool {
        let is_new = std::mem::take(&mut clock.may_vouch);
        if is_new {
            self.brief_inputs.push(clock.progress.previous);
            self.newest = self.newest.max(self.brief_inputs.newest);
        }
        is_new
    }

    /// The latest time that is not stray, for a stream that has come as far as `newest`.
    fn horizon(newest: i64, now: i64) -> i64 {
        let is_ahead_as_a_whole = newest > now + MAX_SKEW;
        newest.max(now).saturating_add(if is_ahead_as_a_whole { DAY } else { MAX_SKEW })
    }

    /// Takes the times of an input's next rows, with `i64::MAX` for NULL. Gives each row that is behind the watermark,
    /// with the watermark that it met.
    pub fn observe(&mut self, input: &K, times: &[i64], now: i64) -> Vec<(usize, i64)> {
        self.has_looked = true;
        let Some(mut clock) = self.remove(input) else { return Vec::new() };
        let mut progress = clock.progress;
        let mut horizon = Self::horizon(self.newest, now);
        let mut behind = Vec::new();
        let mut believed_until = 0;
        for (row, &time) in times.iter().enumerate() {
            if time > horizon {
                horizon = Self::horizon(self.newest.max(progress.newest), now);
                if time > horizon {
                    continue;
                }
            }
            progress.push(time);
            let watermark = self.watermark.max(progress.newest.saturating_sub(self.delay));
            if time < watermark {
                behind.push((row, watermark));
            }
            believed_until = row + 1;
        }
        clock.progress = progress;
        clock.rows += believed_until;
        // Rows from a clock that was reset do not keep their input from being quiet.
        let reset_rows = behind.iter().filter(|&&(row, watermark)| watermark.saturating_sub(times[row]) > MAX_LAG);
        if believed_until > reset_rows.count() {
            self.note_believable_rows(&mut clock);
        }
        // A sender may leave its connection open after its one row.
        if self.kind == InputKind::Senders && clock.has_one_row() && !clock.is_skewed() {
            self.vouch(&mut clock);
        }
        for &time in times[believed_until..].iter().filter(|&&time| time < i64::MAX) {
            let first = Strays { since: now, first: time, rows: 0, progress: Progress::default() };
            let strays = self.strays.get_or_insert(first);
            strays.rows += 1;
            strays.progress.push(time);
            clock.stray = Some(time);
        }
        self.insert(input.clone(), clock);
        self.judge_strays(now);
        self.advance();
        behind
    }

    fn note_believable_rows(&mut self, clock: &mut InputProgress) {
        clock.may_vouch = true;
        clock.stray = None;
        clock.was_quiet_since = None;
        // A socket says that it has caught up only once: it is never behind for long.
        if !clock.is_behind() {
            clock.quiet_since = Some(self.listened_at);
        }
        self.strays = None;
        self.last_row_at = self.listened_at;
        self.idle_since = self.listened_at;
        if !clock.is_skewed() && clock.progress.newest > i64::MIN {
            self.newest = self.newest.max(clock.progress.newest);
            self.brief_inputs.previous = clock.progress.newest;
            self.brief_inputs.jumped = false;
        }
    }

    /// Whether the strays, which began at `first`, are a burst from another input beside ones that are punctual.
    fn are_strays_an_intrusion(&self, first: i64) -> bool {
        let has_punctual_inputs = self.newest > i64::MIN && self.listened_at - self.last_row_at < QUIET_LIMIT;
        let carries_on = first.saturating_sub(self.newest) <= MAX_SKEW;
        has_punctual_inputs && !carries_on && self.inputs.values().all(|it| it.stray.is_none() || it.has_only_strays())
    }

    /// Believes the stray times, once there have been no others for so long that the whole feed must be ahead.
    fn judge_strays(&mut self, now: i64) {
        let Some(Strays { since, first, rows, progress }) = self.strays else { return };
        let time = progress.newest;
        let is_near = time <= self.newest.max(now).saturating_add(DAY);
        let is_whole_feed = if is_near && rows >= MANY_ROWS && !self.are_strays_an_intrusion(first) {
            true
        } else if self.newest == i64::MIN {
            let has_moved_on = time.saturating_sub(first) >= 60 * SECOND || self.idle_timeout.is_some();
            now - since >= NEW_STREAM_DOUBT && (rows >= FEW_ROWS || (is_near && has_moved_on))
        } else {
            now - since >= QUIET_LIMIT && rows >= FEW_ROWS && is_near
        };
        if !is_whole_feed || time == i64::MIN {
            return;
        }
        let with_strays = self.inputs.iter().filter(|(_, clock)| clock.stray.is_some());
        for input in with_strays.map(|(input, _)| input.clone()).collect::<Vec<_>>() {
            let Some(mut clock) = self.remove(&input) else { continue };
            clock.progress = Progress::at(clock.stray.unwrap_or(time).min(time));
            clock.expected_until = None;
            self.note_believable_rows(&mut clock);
            self.insert(input, clock);
        }
        self.strays = None;
        self.newest = time;
        self.brief_inputs = Progress::at(time);
    }

    /// Whether the wall clock alone may yet change anything, so that [`Self::tick`] is to be called often.
    pub fn needs_ticks(&self) -> bool {
        let is_recent = self.listened_at - self.last_event_at <= QUIET_LIMIT + SECOND;
        let is_stuck_reading = self.kind == InputKind::Files && self.behind > 0;
        self.idle_timeout.is_some() || self.recheck.is_some() || (is_recent && !is_stuck_reading)
    }

    /// To be called when the source was just asked for more, and had nothing.
    ///
    /// Lets go of the inputs that have become quiet. With an idle timeout, lets time run on with the wall clock once
    /// every input is.
    pub fn tick(&mut self, now: i64) {
        self.listen(now);
        self.recheck.take_if(|recheck| now - recheck.since >= RECHECK_TIME);
        self.judge_strays(now);
        self.advance();
        let idle_time = self.listened_at - self.idle_since;
        if self.idle_timeout.is_some_and(|timeout| idle_time >= timeout) && self.is_quiet() {
            let believable = self.inputs.values().filter(|clock| !clock.is_skewed());
            let last_times = believable.map(|clock| &clock.progress).chain([&self.brief_inputs]);
            let newest = last_times.map(Progress::unconfirmed).fold(self.newest, i64::max);
            if newest > i64::MIN {
                self.watermark = self.watermark.max(newest.saturating_sub(self.delay).saturating_add(idle_time));
            }
        }
    }

    fn quiet_limit(&self) -> i64 {
        self.idle_timeout.map_or(QUIET_LIMIT, |timeout| timeout.min(QUIET_LIMIT))
    }

    /// Whether the job has listened, and found nothing, from `since` up to the limit.
    fn has_had_nothing(&self, since: i64) -> bool {
        self.has_looked && self.recheck.is_none() && self.listened_at - since >= self.quiet_limit()
    }

    fn holds(&self, clock: &InputProgress) -> bool {
        clock.quiet_since.is_none_or(|since| !clock.has_only_strays() && !self.has_had_nothing(since))
    }

    /// Whether the whole stream is quiet, so that it holds back no other.
    pub fn is_quiet(&self) -> bool {
        self.behind == 0 && self.has_had_nothing(self.last_row_at)
    }

    /// Whether it is quiet, even if the time before this run does not count.
    pub fn is_idle(&self) -> bool {
        self.behind == 0 && self.has_had_nothing(self.idle_since)
    }

    /// The input that holds the watermark back, and its time.
    pub fn slowest(&self) -> Option<(&K, i64)> {
        let time_of = |clock: &InputProgress| match clock.has_one_row() {
            true => clock.progress.previous.min(self.brief_inputs.newest),
            false => clock.progress.newest,
        };
        let holding = self.inputs.iter().filter(|(_, clock)| self.holds(clock));
        holding.map(|(input, clock)| (input, time_of(clock))).min_by_key(|(_, time)| *time)
    }

    pub fn advance(&mut self) {
        let may_have_unknown_senders =
            self.kind == InputKind::Senders && self.recheck.is_some_and(|recheck| recheck.held_events_left > 0);
        if self.unread > 0 || may_have_unknown_senders || self.has_absent_senders() {
            return;
        }
        let time = match self.slowest() {
            Some((_, time)) => time,
            None if self.is_idle() => self.newest,
            None => self.brief_inputs.newest,
        };
        self.watermark = self.watermark.max(time.saturating_sub(self.delay));
    }

    pub fn obstacle(&self) -> Obstacle<&K> {
        match (self.strays, self.slowest()) {
            (Some(strays), _) if self.listened_at - self.last_row_at > SECOND => Obstacle::StrayTimes(strays.first),
            _ if self.has_absent_senders() => Obstacle::AbsentSenders(self.absent_senders),
            (_, Some((input, time))) if time.saturating_add(SECOND) < self.newest => Obstacle::Input(input),
            _ if self.brief_inputs.previous == i64::MIN && self.inputs.values().all(|clock| clock.rows == 0) => {
                Obstacle::NoRows
            }
            _ => Obstacle::NoLaterRow,
        }
    }
}
