//! Plays the files once for one receiver.

use std::io::{self, Write};
use std::path::Path;

use crate::pace::Paced;
use crate::records::{Records, without_mark};
use crate::stamp::{Stamp, TimeColumn};
use crate::{Rate, Replay, context};

const DEFAULT_RATE: Rate = Rate::PerSecond(2.0);

pub fn play(replay: &Replay, out: &mut impl Write) -> io::Result<()> {
    let started = chrono::Utc::now().timestamp_micros();
    let mut player = Player { replay, out: Paced::new(out), rows: 0, begun: false, started, lap: None, shift: 0 };
    loop {
        let before = player.rows;
        for path in &replay.files {
            player.play_file(path)?;
        }
        if !replay.repeat || player.rows == before || player.room() == 0 {
            return player.out.flush();
        }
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
    out: Paced<'a, W>,
    rows: u64,
    /// Whether any record has been sent.
    begun: bool,
    /// The wall clock at the start, in microseconds.
    started: i64,
    lap: Option<Lap>,
    /// What the laps so far add to each time.
    shift: i64,
}

impl<W: Write> Player<'_, W> {
    fn room(&self) -> u64 {
        self.replay.limit.map_or(u64::MAX, |limit| limit - self.rows)
    }

    fn play_file(&mut self, path: &Path) -> io::Result<()> {
        let unreadable = |error| context(format_args!("cannot read {}", path.display()), error);
        let mut records = Records::open(path).map_err(unreadable)?;
        let (syntax, name) = (records.syntax, self.replay.time_column.as_deref());
        let has_header = self.replay.header || name.is_some_and(|name| TimeColumn::needs_header(name, syntax));
        let is_plain = self.replay.rate == Some(Rate::Max) && name.is_none();
        let (mut column, mut seen, mut timed) = (None, 0_u64, false);
        while let Some((block, ends)) = records.next_block().map_err(unreadable)? {
            if is_plain && seen > 0 && self.replay.limit.is_none() {
                self.rows += ends.len() as u64;
                self.out.send(&block[..ends.last().copied().unwrap_or(0)])?;
                continue;
            }
            for (&start, &end) in [0].iter().chain(ends).zip(ends) {
                let mut record = &block[start..end];
                if self.room() == 0 {
                    return Ok(());
                }
                if record.trim_ascii_start().is_empty() {
                    self.out.buffer.extend_from_slice(record);
                    continue;
                }
                seen += 1;
                if seen == 1 {
                    let (mark, rest) = record.split_at(record.len() - without_mark(record).len());
                    record = rest;
                    column = name.map(|name| TimeColumn::new(name, syntax, record)).transpose().map_err(unreadable)?;
                    if !std::mem::replace(&mut self.begun, true) {
                        self.out.buffer.extend_from_slice(mark);
                        self.out.buffer.extend_from_slice(if has_header { record } else { b"" });
                    }
                    if has_header {
                        continue;
                    }
                }
                let stamp = column.as_mut().and_then(|column| column.find(record));
                timed |= stamp.is_some();
                if let Some(name) = name.filter(|_| !timed && seen == 2 + u64::from(has_header)) {
                    let row = String::from_utf8_lossy(record.trim_ascii());
                    let message = format!("column {name} (positions count from 0) holds no time in the row {row:?}");
                    return Err(unreadable(io::Error::other(message)));
                }
                self.send(record, stamp)?;
            }
        }
        Ok(())
    }

    fn send(&mut self, record: &[u8], stamp: Option<Stamp>) -> io::Result<()> {
        let since_first = stamp.as_ref().map(|&Stamp { micros, unit, .. }| {
            let lap =
                self.lap.get_or_insert(Lap { first: micros, earliest: micros, latest: micros, unit, length: None });
            (lap.earliest, lap.latest, lap.unit) =
                (lap.earliest.min(micros), lap.latest.max(micros), lap.unit.max(unit));
            micros.saturating_sub(lap.first).saturating_add(self.shift)
        });
        let due = match (self.replay.speed, self.replay.rate.unwrap_or(DEFAULT_RATE)) {
            (Some(speed), _) => since_first.map(|micros| micros as f64 / 1e6 / speed),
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
            Some(stamp) if self.shift > 0 => stamp.rewrite(record, stamp.micros + self.shift, &mut self.out.buffer),
            _ => self.out.buffer.write_all(record),
        }
    }
}
