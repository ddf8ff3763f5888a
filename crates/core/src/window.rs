//! Tumbling and hopping windows.
//!
//! Windows of whole days follow a time zone's calendar. They are cut in *local time*, which is the reading of that
//! zone's clocks as microseconds since 1970, and their edges are then converted back to instants.

use std::fmt::{self, Display};
use std::sync::Arc;

use arrow::array::timezone::Tz;
use chrono::DateTime;
use serde::{Deserialize, Serialize};
use weir_decode::TimeParser;

use crate::types::{DAY, SECOND, UTC};

/// Instants this far from 1970 are not shifted by a time zone, so that the shift cannot overflow.
const MAX_ZONED_INSTANT: i64 = i64::MAX / 4;

/// One of the two ends of a window.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Edge {
    /// The first instant in the window.
    Start,
    /// The first instant after the window.
    End,
}

/// A series of windows, one of which starts at the beginning of 1970.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Window {
    /// The microseconds from the start of one window to that of the next. For tumbling windows, this is `size`.
    pub slide: i64,
    /// The length of each window, in microseconds.
    pub size: i64,
    /// The time zone whose days the windows follow, if they are whole days and the zone is not UTC.
    calendar: Option<String>,
}

/// This text goes into the fingerprint of stored state, so it must not change.
impl Display for Window {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let seconds = |micros| micros as f64 / 1e6;
        write!(f, "{} s every {} s", seconds(self.size), seconds(self.slide))?;
        if let Some(zone) = &self.calendar {
            write!(f, " in {zone}")?;
        }
        Ok(())
    }
}

impl Window {
    /// Windows of `size` microseconds that start every `slide`, in a session whose time zone is `zone`.
    pub fn new(slide: i64, size: i64, zone: &Arc<str>) -> Self {
        let follows_calendar = slide % DAY == 0 && size % DAY == 0 && **zone != *UTC;
        Self { slide, size, calendar: follows_calendar.then(|| zone.to_string()) }
    }

    /// The *panes* of these windows: the longest tumbling windows that no edge cuts. `None` unless the windows overlap
    /// and have a fixed length.
    pub fn panes(&self) -> Option<Self> {
        if self.calendar.is_some() || self.size <= self.slide {
            return None;
        }
        let size = greatest_common_divisor(self.size, self.slide);
        Some(Self { slide: size, size, calendar: None })
    }

    /// The length of each window, unless that depends on the calendar.
    pub fn fixed_size(&self) -> Option<i64> {
        self.calendar.is_none().then_some(self.size)
    }

    fn zone(&self) -> Option<Tz> {
        self.calendar.as_ref()?.parse().ok()
    }

    /// The start of the first window that ends after `local`, in local time too.
    fn first_start(&self, local: i64) -> i64 {
        // The windows that start at or before this have ended.
        let ended = local.saturating_sub(self.size);
        ended.saturating_sub(ended.rem_euclid(self.slide)).saturating_add(self.slide)
    }

    /// The start and the end of the first window that ends after `time`.
    pub fn around(&self, time: i64) -> (i64, i64) {
        let zone = self.zone();
        let start = self.first_start(to_local(time, zone));
        (to_instant(start, zone), to_instant(start.saturating_add(self.size), zone))
    }

    /// The starts of all the windows that hold `time`.
    pub fn starts(&self, time: i64) -> impl Iterator<Item = i64> + use<> {
        let zone = self.zone();
        let local = to_local(time, zone);
        (self.first_start(local)..=local).step_by(self.slide as usize).map(move |start| to_instant(start, zone))
    }

    /// The end of the window that begins at `start`.
    pub fn end_of(&self, start: i64) -> i64 {
        let zone = self.zone();
        let mut local = to_local(start, zone);
        // A day whose midnight the clocks skip starts at 01:00, and its window still ends at midnight.
        if zone.is_some() {
            local -= local.rem_euclid(DAY);
        }
        to_instant(local.saturating_add(self.size), zone)
    }

    /// [`Self::around`] as a function that remembers its last answer. The windows must not overlap.
    pub fn finder(&self) -> impl FnMut(i64) -> (i64, i64) {
        let mut last = (0, 0);
        move |time| {
            let (start, end) = last;
            if time < start || time >= end {
                last = self.around(time);
            }
            last
        }
    }
}

fn to_local(instant: i64, zone: Option<Tz>) -> i64 {
    if let Some(zone) = zone
        && let Some(utc) = DateTime::from_timestamp_micros(instant)
        && instant.abs() < MAX_ZONED_INSTANT
    {
        let offset = TimeParser::offset_at(utc.naive_utc(), &zone);
        return instant + i64::from(offset.local_minus_utc()) * SECOND;
    }
    instant
}

fn to_instant(local: i64, zone: Option<Tz>) -> i64 {
    if let Some(zone) = zone
        && let Some(reading) = DateTime::from_timestamp_micros(local)
    {
        return weir_decode::local_to_utc(reading.naive_utc(), &zone);
    }
    local
}

fn greatest_common_divisor(a: i64, b: i64) -> i64 {
    if b > 0 { greatest_common_divisor(b, a % b) } else { a }
}
