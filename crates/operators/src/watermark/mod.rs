//! Watermarks: one for each input, and from those one for the stream.
//!
//! The stream's watermark is the lowest among the inputs that *hold* it. Two kinds of input do not:
//!
//! - A *quiet* one has had nothing for a while. Only time in which the job was listening counts towards that, so a
//!   pause of the job makes no input quiet.
//! - One whose times are all *stray*: so far ahead that they are taken to come from a wrong clock.
//!
//! Senders hold it even before they are known: those that connected during a pause, and those that a restart cut off.

mod backlog;
mod checkpoint;
mod holders;
mod input;
mod lateness;
mod strays;

use std::collections::{BTreeMap, HashMap, VecDeque};
use std::hash::Hash;

use weir_core::types::{DAY, SECOND};

pub use self::backlog::FilePreview;
pub use self::checkpoint::WatermarkState;
use self::holders::Holders;
pub use self::input::InputProgress;
use self::input::{LONG_AGO, MAX_STEP, MaxEventTime, NO_TIME};
pub use self::lateness::Lateness;
use self::strays::Strays;

/// Times are first checked in blocks of this many. Only a block with an unusual one is gone through row by row.
const BLOCK_ROWS: usize = 256;

/// The watermark of a stream that has none yet. No row is behind it. Checkpoints hold this value.
pub const NO_WATERMARK: i64 = i64::MIN;

/// The watermark of a stream whose input has ended. It closes every window.
pub const MAX_WATERMARK: i64 = i64::MAX;

/// How long an input that has caught up may have nothing, before it stops holding the others back.
const QUIET_LIMIT: i64 = 30 * SECOND;

/// If the job has not listened for longer than this, it was paused or blocked.
const MAX_LISTENING_GAP: i64 = SECOND / 2;

/// How long the inputs get, after such a gap, to show what was waiting.
const RECHECK_TIME: i64 = SECOND / 5;

/// A time this far behind the watermark is taken to come from a clock that was reset, as to 1970.
const MAX_LAG: i64 = 365 * DAY;

/// Of a series of files with one row each, only this many before the newest hold the watermark.
const HOLDING_READINGS: usize = 2;

/// What the inputs of a stream are.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum InputKind {
    /// Files, which keep their rows while the job is down. While one is being read, the others are not looked at.
    Files,
    /// Partitions of a log, which keep their rows while the job is down, and are read side by side.
    Partitions,
    /// Connections and pipes, which do not outlast a run.
    Senders,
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
    /// The stream has had no row yet.
    NoRows,
    /// The stream's latest times are ahead of the wall clock, as this one is.
    StrayTimes(i64),
    /// This many of the senders that were connected when the last run ended have not come back.
    AbsentSenders(usize),
    /// This input is behind the others.
    Input(K),
    /// The stream has had no later row.
    NoLaterRow,
}

/// The event time of one stream, whose inputs are known by `K`.
#[derive(Debug)]
pub struct WatermarkTracker<K> {
    kind: InputKind,
    delay: i64,
    idle_timeout: Option<i64>,
    inputs: HashMap<K, InputProgress>,
    /// Those of them that have not been found to hold nothing.
    holders: Holders<K>,
    /// Where the files of the current backlog start, and when the last that starts there was written to.
    backlog_starts: BTreeMap<i64, Option<i64>>,
    /// How many inputs have rows on the way, and how many of those have no time yet.
    behind: usize,
    unread: usize,
    watermark: i64,
    /// The newest time that is believed, of any input.
    newest: i64,
    /// The last times of inputs that are too brief to confirm their own, as one series.
    brief_inputs: MaxEventTime,
    /// The files that had one row when they caught up, oldest first.
    readings: VecDeque<K>,
    strays: Option<Strays>,
    /// For each set of streams that a query waits on, how far the others moved the watermark while this was quiet.
    floors: BTreeMap<String, i64>,
    /// The wall clock when the job last listened. Quiet time is measured up to here.
    listened_at: i64,
    /// When the last believable row came. This and the next three move on with each gap in listening.
    last_row_at: i64,
    /// When the last believable row came, or when this run began if it has had no such row.
    idle_since: i64,
    last_event_at: i64,
    started_at: i64,
    /// How many more senders must connect, to be as many as the last run left.
    absent_senders: usize,
    /// Whether the source has said, in this run, which inputs have rows waiting.
    has_looked: bool,
    recheck: Option<Recheck>,
}

impl<K: Clone + Ord + Hash> WatermarkTracker<K> {
    /// A tracker with no inputs. The watermark stays `delay` behind the newest time, and `now` is the wall clock.
    pub fn new(kind: InputKind, delay: i64, idle_timeout: Option<i64>, now: i64) -> Self {
        Self {
            kind,
            delay,
            idle_timeout,
            inputs: HashMap::new(),
            holders: Holders::new(),
            backlog_starts: BTreeMap::new(),
            behind: 0,
            unread: 0,
            watermark: NO_WATERMARK,
            newest: NO_TIME,
            brief_inputs: MaxEventTime::default(),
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

    /// The watermark, which never goes back. It is [`NO_WATERMARK`] until the stream has one.
    pub fn watermark(&self) -> i64 {
        self.watermark
    }

    /// How far the watermark stays behind the newest time.
    pub fn delay(&self) -> i64 {
        self.delay
    }

    /// How far the other `streams` of a query have moved this one's watermark, for that query.
    pub fn floor(&self, streams: &str) -> i64 {
        self.floors.get(streams).copied().unwrap_or(NO_WATERMARK)
    }

    /// Raises the [floor](Self::floor) for these `streams`, and says whether that moved their watermark.
    pub fn raise_floor(&mut self, streams: &str, floor: i64) -> bool {
        let is_higher = floor > self.floor(streams).max(self.watermark);
        if is_higher {
            self.floors.insert(streams.to_owned(), floor);
        }
        is_higher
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

    fn insert(&mut self, input: K, input_state: InputProgress) {
        self.remove(&input);
        self.behind += usize::from(input_state.is_behind());
        self.unread += usize::from(input_state.is_unread());
        self.holders.insert(&input, &input_state);
        self.inputs.insert(input, input_state);
    }

    fn remove(&mut self, input: &K) -> Option<InputProgress> {
        let input_state = self.inputs.remove(input)?;
        self.behind -= usize::from(input_state.is_behind());
        self.unread -= usize::from(input_state.is_unread());
        self.holders.remove(input, &input_state);
        Some(input_state)
    }

    /// Notes that the job has just asked the source for more. The time since it last did counts as quiet, if it is
    /// short.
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
            for (input, input_state) in &self.inputs {
                self.holders.insert(input, input_state);
            }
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

    /// Adds an `input`. It holds the watermark until it has caught up.
    pub fn open(&mut self, input: K) {
        let mut input_state = InputProgress::default();
        if self.kind == InputKind::Senders && self.newest > NO_TIME {
            input_state.expected_until = Some(self.newest.saturating_add(MAX_STEP));
        }
        self.absent_senders = self.absent_senders.saturating_sub(1);
        self.insert(input, input_state);
        self.let_go_of_a_reading();
    }

    /// Where each reading comes as a file of its own, a new file shows that the oldest will not grow.
    fn let_go_of_a_reading(&mut self) {
        while self.readings.len() > HOLDING_READINGS
            && let Some(oldest) = self.readings.pop_front()
        {
            let is_waited_for = |input_state: &InputProgress| {
                input_state.has_one_row() && !input_state.is_behind() && self.holds(input_state)
            };
            if self.inputs.get(&oldest).is_some_and(is_waited_for) {
                self.inputs.entry(oldest).and_modify(|input_state| input_state.quiet_since = Some(LONG_AGO));
                return;
            }
        }
    }

    /// Notes that an input has rows on the way, so that it holds time back however long it was quiet.
    pub fn fell_behind(&mut self, input: &K) {
        if let Some(mut input_state) = self.remove(input) {
            input_state.was_quiet_since = input_state.quiet_since.take().or(input_state.was_quiet_since);
            self.insert(input.clone(), input_state);
        }
    }

    /// Notes that an `input` has no more rows for now.
    pub fn caught_up(&mut self, input: &K) {
        self.has_looked = true;
        if let Some(mut input_state) = self.remove(input) {
            let since = input_state.was_quiet_since.take().unwrap_or(self.listened_at);
            input_state.quiet_since.get_or_insert(since);
            if input_state.has_one_row() && self.vouch(&mut input_state) && self.kind == InputKind::Files {
                self.readings.push_back(input.clone());
            }
            self.let_go_if_succeeded(&mut input_state);
            self.insert(input.clone(), input_state);
        }
        self.advance();
    }

    /// Removes an `input` that will have no more rows.
    pub fn end(&mut self, input: &K) {
        if let Some(mut input_state) = self.remove(input) {
            if input_state.progress.jumped || input_state.is_skewed() {
                self.vouch(&mut input_state);
            }
            self.advance();
        }
    }

    /// Adds the last time of `input_state` to those of the other brief inputs, unless it is there. Says whether it did.
    fn vouch(&mut self, input_state: &mut InputProgress) -> bool {
        let is_new = std::mem::take(&mut input_state.may_vouch);
        if is_new {
            self.brief_inputs.push(input_state.progress.previous);
            self.newest = self.newest.max(self.brief_inputs.newest);
        }
        is_new
    }

    /// Takes the times of an input's next rows, as `weir_core::batch::times` gives them. Gives each row that is behind
    /// the watermark, with the watermark that it met.
    pub fn observe(&mut self, input: &K, times: &[i64], now: i64) -> Vec<(usize, i64)> {
        self.has_looked = true;
        let Some(mut input_state) = self.remove(input) else { return Vec::new() };
        let mut progress = input_state.progress;
        let mut horizon = Self::horizon(self.newest, now);
        let mut behind = Vec::new();
        let mut believed_until = 0;
        for (start, block) in (0..).step_by(BLOCK_ROWS).zip(times.chunks(BLOCK_ROWS)) {
            if progress.push_if_steady(block, self.watermark..=horizon, self.delay) {
                believed_until = start + block.len();
                continue;
            }
            for (row, &time) in (start..).zip(block) {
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
        }
        input_state.progress = progress;
        input_state.rows += believed_until;
        // Rows from a clock that was reset do not keep their input from being quiet.
        let reset_rows = behind.iter().filter(|&&(row, watermark)| watermark.saturating_sub(times[row]) > MAX_LAG);
        if believed_until > reset_rows.count() {
            self.note_believable_rows(&mut input_state);
        }
        // A sender may leave its connection open after its one row.
        if self.kind == InputKind::Senders && input_state.has_one_row() && !input_state.is_skewed() {
            self.vouch(&mut input_state);
        }
        self.note_strays(&mut input_state, &times[believed_until..], now);
        self.insert(input.clone(), input_state);
        self.judge_strays(now);
        self.advance();
        behind
    }

    fn note_believable_rows(&mut self, input_state: &mut InputProgress) {
        input_state.may_vouch = true;
        input_state.stray = None;
        input_state.was_quiet_since = None;
        // A socket says that it has caught up only once: it is never behind for long.
        if !input_state.is_behind() {
            input_state.quiet_since = Some(self.listened_at);
        }
        self.strays = None;
        self.last_row_at = self.listened_at;
        self.idle_since = self.listened_at;
        if !input_state.is_skewed() && input_state.progress.newest > NO_TIME {
            self.newest = self.newest.max(input_state.progress.newest);
            self.brief_inputs.previous = input_state.progress.newest;
            self.brief_inputs.jumped = false;
        }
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
            let believable = self.inputs.values().filter(|input_state| !input_state.is_skewed());
            let last_times = believable.map(|input_state| &input_state.progress).chain([&self.brief_inputs]);
            let newest = last_times.map(MaxEventTime::unconfirmed).fold(self.newest, i64::max);
            if newest > NO_TIME {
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

    fn holds(&self, input_state: &InputProgress) -> bool {
        input_state.quiet_since.is_none_or(|since| !input_state.has_only_strays() && !self.has_had_nothing(since))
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
        self.holders.slowest(self.brief_inputs.newest, |input| self.is_holding(input))
    }

    fn is_holding(&self, input: &K) -> bool {
        self.inputs.get(input).is_some_and(|input_state| self.holds(input_state))
    }

    /// Moves the watermark on, as far as the inputs allow.
    pub fn advance(&mut self) {
        let mut holders = std::mem::replace(&mut self.holders, Holders::new());
        holders.prune(|input| self.is_holding(input));
        self.holders = holders;
        if self.behind == 0 {
            self.backlog_starts.clear();
        }

        let may_have_unknown_senders =
            self.kind == InputKind::Senders && self.recheck.is_some_and(|recheck| recheck.held_events_left > 0);
        if self.unread > 0 || may_have_unknown_senders || self.has_absent_senders() {
            return;
        }
        let time = match self.slowest() {
            // A preview only holds the watermark back. Rows move it.
            Some((input, time)) if self.inputs[input].previewed_start().is_some() => time.min(self.newest),
            Some((_, time)) => time,
            None if self.is_idle() => self.newest,
            None => self.brief_inputs.newest,
        };
        self.watermark = self.watermark.max(time.saturating_sub(self.delay));
    }

    /// Why the watermark is no further on.
    pub fn obstacle(&self) -> Obstacle<&K> {
        match (self.strays, self.slowest()) {
            (Some(strays), _) if self.listened_at - self.last_row_at > SECOND => Obstacle::StrayTimes(strays.first),
            _ if self.has_absent_senders() => Obstacle::AbsentSenders(self.absent_senders),
            (_, Some((input, time))) if time.saturating_add(SECOND) < self.newest => Obstacle::Input(input),
            _ if self.brief_inputs.previous == NO_TIME
                && self.inputs.values().all(|input_state| input_state.rows == 0) =>
            {
                Obstacle::NoRows
            }
            _ => Obstacle::NoLaterRow,
        }
    }
}
