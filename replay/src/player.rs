//! Plays the files once for one receiver.

use std::collections::VecDeque;
use std::io::{self, Write};
use std::path::Path;

use crate::feed::{Feed, FileStart};
use crate::pace::Paced;
use crate::records::{Records, without_mark};
use crate::stamp::{Stamp, TimeColumn};
use crate::stray::{NEIGHBOURS, RecentTimes};
use crate::{Rate, Replay, unreadable};

const DEFAULT_RATE: Rate = Rate::PerSecond(2.0);

/// A longer wait for a row's own time is announced.
const MAX_SILENT_SECONDS: f64 = 10.0;

/// A column that is empty in this many of a file's first rows is taken for the wrong one.
const MAX_LEADING_BLANKS: usize = 1000;

/// A replay whose files have been looked at.
#[derive(Clone, Debug)]
pub struct Program {
    pub replay: Replay,
    /// `None` until the first rows show it.
    pub feed: Option<Feed>,
    /// Whether it is played only to see whether that fails.
    pub is_trial: bool,
}

pub fn play(program: &Program, out: &mut impl Write) -> io::Result<()> {
    let replay = &program.replay;
    let mut player = Player {
        replay,
        feed: program.feed.clone(),
        out: Paced::new(out),
        rows: 0,
        begun: false,
        started: chrono::Utc::now().timestamp_micros(),
        lap: None,
        shift: 0,
        recent: RecentTimes::default(),
        held: VecDeque::new(),
        latest_due: 0.0,
        longest_wait: MAX_SILENT_SECONDS,
        may_warn_of_stray: !program.is_trial && (replay.speed.is_some() || replay.repeat),
        may_warn_of_day_order: !program.is_trial && (replay.restamp || replay.repeat),
    };
    loop {
        let before = player.rows;
        for path in &replay.files {
            player.play_file(path)?;
        }
        player.release(0)?;
        if !replay.repeat || player.rows == before || player.rows_left() == 0 {
            return player.out.flush();
        }
        player.recent = RecentTimes::default();
        if let Some(lap) = &mut player.lap {
            player.shift += *lap.length.get_or_insert(lap.measure(player.rows));
        }
    }
}

/// The times in one lap of the files.
#[derive(Clone, Copy)]
struct Lap {
    first: i64,
    earliest: i64,
    latest: i64,
    unit: i64,
    length: Option<i64>,
}

impl Lap {
    /// From the earliest time to the latest and one usual gap more, in whole units.
    fn measure(self, rows: u64) -> i64 {
        let span = self.latest.saturating_sub(self.earliest);
        let gap = if span == 0 { 1_000_000 } else { span / (rows.max(2) - 1) as i64 };
        (span.saturating_add(gap.max(1)) - 1) / self.unit * self.unit + self.unit
    }
}

struct Player<'a, W> {
    replay: &'a Replay,
    feed: Option<Feed>,
    out: Paced<'a, W>,
    rows: u64,
    /// Whether any record has been sent.
    begun: bool,
    /// The wall clock at the start, in microseconds.
    started: i64,
    lap: Option<Lap>,
    /// What the laps so far add to each time.
    shift: i64,
    recent: RecentTimes,
    /// A row whose time may be stray, and the records after it, which will tell.
    held: VecDeque<(Vec<u8>, Option<Stamp>)>,
    /// The furthest that the rows' own times have come, in seconds of playing.
    latest_due: f64,
    /// The longest wait that has been announced.
    longest_wait: f64,
    may_warn_of_stray: bool,
    may_warn_of_day_order: bool,
}

impl<W: Write> Player<'_, W> {
    fn rows_left(&self) -> u64 {
        self.replay.limit.map_or(u64::MAX, |limit| limit - self.rows)
    }

    fn play_file(&mut self, path: &Path) -> io::Result<()> {
        let unreadable = |error| unreadable(path, error);
        let mut records = Records::open(self.replay, path).map_err(unreadable)?;
        let Some(file) = FileStart::of(&records) else { return Ok(()) };
        if self.feed.is_none() {
            self.feed = Feed::of(self.replay, std::slice::from_ref(&file));
        }
        let Some(feed) = self.feed.clone() else { return Ok(()) };
        let has_header = feed.has_header(&file);
        let mut rearrangement = feed.rearrangement(&file).map_err(unreadable)?;
        let name = self.replay.time_column.as_deref();
        let mut column = name.map(|name| feed.time_column(name)).transpose().map_err(unreadable)?;
        let is_plain = self.replay.rate == Some(Rate::Max) && name.is_none() && rearrangement.is_none();
        let mut seen = 0_u64;
        let mut timed = false;
        // Above the first time: the rows that have something else in its place, and those that have nothing.
        let mut misfits = 0;
        let mut blanks = 0;
        while let Some((block, ends)) = records.next_block().map_err(unreadable)? {
            if is_plain && seen > 0 && self.replay.limit.is_none() {
                self.rows += ends.len() as u64;
                self.out.send(&block[..ends.last().copied().unwrap_or(0)])?;
                continue;
            }
            for (&start, &end) in [0].iter().chain(ends).zip(ends) {
                let mut record = &block[start..end];
                if self.rows_left() == 0 {
                    return Ok(());
                }
                if is_blank(record) {
                    self.queue(record, None)?;
                    continue;
                }
                seen += 1;
                if seen == 1 {
                    let (mark, rest) = record.split_at(record.len() - without_mark(record).len());
                    record = rest;
                    if !std::mem::replace(&mut self.begun, true) {
                        self.out.buffer.extend_from_slice(mark);
                        self.out.buffer.extend_from_slice(without_mark(&feed.header));
                    }
                    if has_header {
                        continue;
                    }
                }
                if let Some(rearrangement) = &mut rearrangement {
                    record = rearrangement.apply(record);
                }
                let stamp = column.as_mut().and_then(|column| column.find(record));
                if !timed && stamp.is_some() {
                    timed = true;
                    self.warn_of_day_order(column.as_ref(), path);
                }
                if let Some((name, column)) = name.zip(column.as_mut()).filter(|_| !timed) {
                    match column.locate(record).map(|range| &record[range]) {
                        Some(b"" | b"null") => blanks += 1,
                        _ => misfits += 1,
                    }
                    if misfits == 2 || blanks == MAX_LEADING_BLANKS {
                        let row = String::from_utf8_lossy(record.trim_ascii());
                        return Err(unreadable(holds_no_time(name, &format!("the row {row:?}"))));
                    }
                }
                self.queue(record, stamp)?;
            }
        }
        match name {
            Some(name) if !timed && misfits + blanks > 1 => Err(unreadable(holds_no_time(name, "any row"))),
            _ => Ok(()),
        }
    }

    fn warn_of_day_order(&mut self, column: Option<&TimeColumn>, path: &Path) {
        if column.is_some_and(TimeColumn::guesses_day_order) && std::mem::take(&mut self.may_warn_of_day_order) {
            eprintln!(
                "warning: the dates in {} could have the day or the month first; taking the month",
                path.display()
            );
        }
    }

    /// Sends `record`, or holds it until the rows after it have shown whether a time is stray.
    #[inline]
    fn queue(&mut self, record: &[u8], stamp: Option<Stamp>) -> io::Result<()> {
        if self.held.is_empty() && stamp.as_ref().is_none_or(|stamp| self.recent.is_usual(stamp.micros)) {
            return self.send(record, stamp, false);
        }
        self.held.push_back((record.to_vec(), stamp));
        self.release(NEIGHBOURS)
    }

    /// Sends the held rows that need no judging, or have `lookahead` rows after them to be judged by.
    fn release(&mut self, lookahead: usize) -> io::Result<()> {
        while self.rows_left() > 0
            && let Some((record, stamp)) = self.held.pop_front()
        {
            let unusual = stamp.as_ref().map(|stamp| stamp.micros).filter(|&time| !self.recent.is_usual(time));
            if unusual.is_some() && self.held.len() < lookahead {
                self.held.push_front((record, stamp));
                break;
            }
            let following = || self.held.iter().filter_map(|(_, stamp)| Some(stamp.as_ref()?.micros)).collect();
            let is_stray = unusual.is_some_and(|time| self.recent.is_stray(time, following()));
            if is_stray && std::mem::take(&mut self.may_warn_of_stray) {
                let row = String::from_utf8_lossy(record.trim_ascii());
                eprintln!("warning: the time of {row:?} is far from its neighbours'; such rows are sent in their turn");
            }
            self.send(&record, stamp, is_stray)?;
        }
        Ok(())
    }

    #[inline]
    fn send(&mut self, record: &[u8], stamp: Option<Stamp>, is_stray: bool) -> io::Result<()> {
        if is_blank(record) {
            return self.out.buffer.write_all(record);
        }
        let since_first = match &stamp {
            Some(stamp) if !is_stray => Some(self.advance(stamp)),
            _ => None,
        };
        let due = match (self.replay.speed, self.replay.rate.unwrap_or(DEFAULT_RATE)) {
            (Some(speed), _) => {
                let due = since_first.map_or(self.latest_due, |micros| micros as f64 / 1e6 / speed);
                self.announce_wait(due, record);
                Some(due)
            }
            (None, Rate::PerSecond(rate)) => Some(self.rows as f64 / rate),
            (None, Rate::Max) => None,
        };
        self.out.wait_until(due.unwrap_or(0.0))?;
        self.rows += 1;
        match stamp {
            Some(stamp) if self.replay.restamp => {
                let now =
                    due.map_or_else(|| chrono::Utc::now().timestamp_micros(), |due| self.started + (due * 1e6) as i64);
                stamp.rewrite(record, now, &mut self.out.buffer)
            }
            Some(stamp) if self.shift > 0 => {
                stamp.rewrite(record, stamp.micros.saturating_add(self.shift), &mut self.out.buffer)
            }
            _ => self.out.buffer.write_all(record),
        }
    }

    /// Takes note of a time that is believed, and gives how long it is after the first of the first lap.
    #[inline]
    fn advance(&mut self, &Stamp { micros, unit, .. }: &Stamp) -> i64 {
        self.recent.believe(micros);
        let lap = self.lap.get_or_insert(Lap { first: micros, earliest: micros, latest: micros, unit, length: None });
        lap.earliest = lap.earliest.min(micros);
        lap.latest = lap.latest.max(micros);
        lap.unit = lap.unit.max(unit);
        micros.saturating_sub(lap.first).saturating_add(self.shift)
    }

    /// Says why nothing will be sent for a while, if that is much longer than any wait before.
    fn announce_wait(&mut self, due: f64, record: &[u8]) {
        let wait = due - self.latest_due;
        self.latest_due = self.latest_due.max(due);
        if wait > self.longest_wait {
            self.longest_wait = 2.0 * wait;
            let row = String::from_utf8_lossy(record.trim_ascii());
            eprintln!("waiting {wait:.0} s for the time of {row:?}; a higher --speed shortens that");
        }
    }
}

fn holds_no_time(column: &str, rows: &str) -> io::Error {
    io::Error::other(format!("column {column} (positions count from 0) holds no time in {rows}"))
}

#[inline]
fn is_blank(record: &[u8]) -> bool {
    record.trim_ascii_start().is_empty()
}
