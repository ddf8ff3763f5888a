//! Where time is cut into windows.

use std::sync::Arc;

use arrow::array::timezone::Tz;
use chrono::DateTime;
use weir_decode::TimeParser;

use crate::types::{DAY, SECOND, UTC};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, serde::Serialize, serde::Deserialize)]
pub enum Edge {
    Start,
    End,
}

/// Windows of `size` microseconds that start every `slide` from 1970. Whole days follow a time zone's calendar.
#[derive(Clone, Debug, PartialEq, Eq, Hash, serde::Serialize, serde::Deserialize)]
pub struct Window {
    pub slide: i64,
    pub size: i64,
    calendar: Option<String>,
}

impl std::fmt::Display for Window {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        let seconds = |micros| micros as f64 / 1e6;
        write!(f, "{} s every {} s", seconds(self.size), seconds(self.slide))?;
        self.calendar.iter().try_for_each(|zone| write!(f, " in {zone}"))
    }
}

impl Window {
    pub fn new(slide: i64, size: i64, zone: &Arc<str>) -> Self {
        Self {
            slide,
            size,
            calendar: (slide % DAY == 0 && size % DAY == 0 && **zone != *UTC).then(|| zone.to_string()),
        }
    }

    /// The stretches that no edge of a window cuts, where the windows overlap and have a fixed length.
    pub fn panes(&self) -> Option<Self> {
        let (mut a, mut b) = (self.size, self.slide);
        while b > 0 {
            (a, b) = (b, a % b);
        }
        (self.calendar.is_none() && self.size > self.slide).then_some(Self { slide: a, size: a, calendar: None })
    }

    /// Its length, unless that depends on the calendar.
    pub fn fixed_size(&self) -> Option<i64> {
        self.calendar.is_none().then_some(self.size)
    }

    fn zone(&self) -> Option<Tz> {
        self.calendar.as_ref()?.parse().ok()
    }

    fn wall(time: i64, zone: Option<Tz>) -> i64 {
        let local = zone.zip(DateTime::from_timestamp_micros(time).filter(|_| time.abs() < i64::MAX / 4));
        let Some((zone, utc)) = local else { return time };
        time + i64::from(TimeParser::offset_at(utc.naive_utc(), &zone).local_minus_utc()) * SECOND
    }

    fn instant(wall: i64, zone: Option<Tz>) -> i64 {
        let local = zone.zip(DateTime::from_timestamp_micros(wall));
        local.map_or(wall, |(zone, wall)| weir_decode::local_to_utc(wall.naive_utc(), &zone))
    }

    fn first_start(&self, wall: i64) -> i64 {
        let latest_over = wall.saturating_sub(self.size);
        latest_over.saturating_sub(latest_over.rem_euclid(self.slide)).saturating_add(self.slide)
    }

    /// The start and the end of the first window that ends after `time`.
    pub fn around(&self, time: i64) -> (i64, i64) {
        let zone = self.zone();
        let start = self.first_start(Self::wall(time, zone));
        (Self::instant(start, zone), Self::instant(start.saturating_add(self.size), zone))
    }

    /// The starts of all the windows that hold `time`.
    pub fn starts(&self, time: i64) -> impl Iterator<Item = i64> + use<> {
        let zone = self.zone();
        let wall = Self::wall(time, zone);
        (self.first_start(wall)..=wall).step_by(self.slide as usize).map(move |start| Self::instant(start, zone))
    }

    pub fn end_of(&self, start: i64) -> i64 {
        let zone = self.zone();
        let mut wall = Self::wall(start, zone);
        // A day whose midnight the clocks skip starts at 01:00, and its window still ends at midnight.
        if zone.is_some() {
            wall -= wall.rem_euclid(DAY);
        }
        Self::instant(wall.saturating_add(self.size), zone)
    }

    /// [`Self::around`] for many times of windows that do not overlap, which is quick while they stay in one.
    pub fn finder(&self) -> impl FnMut(i64) -> (i64, i64) {
        let mut last = (0, 0);
        move |time| {
            if time < last.0 || time >= last.1 {
                last = self.around(time);
            }
            last
        }
    }
}
