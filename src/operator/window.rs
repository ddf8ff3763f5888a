//! Where time is cut into windows.

use std::sync::Arc;

use chrono::{DateTime, TimeDelta};
use datafusion::arrow::array::timezone::Tz;

use crate::types::{DAY, UTC};

/// Cuts time every `size` microseconds from 1970. Whole days follow a time zone's calendar.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Window {
    pub size: i64,
    calendar: Option<Arc<str>>,
}

impl Window {
    pub fn new(size: i64, zone: &Arc<str>) -> Self {
        Self { size, calendar: (size % DAY == 0 && **zone != *UTC).then(|| zone.clone()) }
    }

    /// The start and the end of the window that holds `time`.
    pub fn around(&self, time: i64) -> (i64, i64) {
        self.on_calendar(time).unwrap_or_else(|| {
            let start = time.saturating_sub(time.rem_euclid(self.size));
            (start, start.saturating_add(self.size))
        })
    }

    fn on_calendar(&self, time: i64) -> Option<(i64, i64)> {
        let zone: Tz = self.calendar.as_ref()?.parse().ok()?;
        let local = DateTime::from_timestamp_micros(time)?.with_timezone(&zone).naive_local();
        let wall = local.and_utc().timestamp_micros();
        let start = local.checked_sub_signed(TimeDelta::microseconds(wall.rem_euclid(self.size)))?;
        let end = start.checked_add_signed(TimeDelta::microseconds(self.size))?;
        Some((weir_decode::local_to_utc(start, &zone), weir_decode::local_to_utc(end, &zone)))
    }

    /// [`Self::around`] for many times, which is quick while they stay in one window.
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
