//! How far an edge of a `RANGE` frame is from a row's time.

use arrow::array::timezone::Tz;
use arrow::datatypes::{DataType, IntervalMonthDayNano, TimestampMicrosecondType};
use datafusion_common::ScalarValue;
use datafusion_expr::WindowFrameBound;
use weir_core::batch::NULL_TIME;
use weir_core::types::{DAY, HOUR, UTC};

/// The most by which a change of the clocks makes a day longer.
const MAX_CLOCK_CHANGE: i64 = 2 * HOUR;
const MAX_MONTH: i64 = 31 * DAY;

pub(super) enum Distance {
    /// In microseconds.
    Fixed(i64),
    /// It has months, or days on which the clocks may change.
    Calendar(IntervalMonthDayNano, Tz),
}

impl Distance {
    pub fn of(bound: &WindowFrameBound, time_type: &DataType) -> Option<Self> {
        match bound {
            WindowFrameBound::CurrentRow => Some(Self::Fixed(0)),
            WindowFrameBound::Preceding(ScalarValue::IntervalMonthDayNano(Some(interval))) => {
                Self::of_interval(*interval, time_type)
            }
            _ => None,
        }
    }

    pub fn of_interval(interval: IntervalMonthDayNano, time_type: &DataType) -> Option<Self> {
        let zone = match time_type {
            DataType::Timestamp(_, Some(zone)) => zone,
            _ => UTC,
        };
        if interval.months == 0 && (interval.days == 0 || zone == UTC) {
            return Some(Self::Fixed(days_and_micros(interval)));
        }
        Some(Self::Calendar(interval, zone.parse().ok()?))
    }

    /// The frame of a row with no time is its peers. An edge at a local time that does not exist, or exists twice,
    /// stays where it was for the row before, as in batch mode.
    #[inline]
    pub fn before(&self, time: i64) -> i64 {
        match self {
            _ if time == NULL_TIME => time,
            Self::Fixed(micros) => time.saturating_sub(*micros),
            Self::Calendar(interval, zone) => {
                TimestampMicrosecondType::subtract_month_day_nano(time, *interval, *zone).unwrap_or(i64::MIN)
            }
        }
    }

    pub fn longest(&self) -> i64 {
        match self {
            Self::Fixed(micros) => *micros,
            Self::Calendar(interval, _) => {
                let months = i64::from(interval.months).saturating_mul(MAX_MONTH);
                months.saturating_add(days_and_micros(*interval)).saturating_add(MAX_CLOCK_CHANGE)
            }
        }
    }
}

/// The length of `interval` without its months, in days of 24 hours.
fn days_and_micros(interval: IntervalMonthDayNano) -> i64 {
    i64::from(interval.days).saturating_mul(DAY).saturating_add(interval.nanoseconds / 1000)
}
