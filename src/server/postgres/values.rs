//! The values that the library would encode wrongly: decimals of over 28 digits, offsets of part of an hour, years
//! before 1, NULL intervals, and infinities.

use chrono::{DateTime, Datelike, NaiveDate, NaiveDateTime, Timelike};
use datafusion::arrow::array::timezone::Tz;
use datafusion::arrow::array::{ArrayRef, AsArray, BinaryArray};
use datafusion::arrow::compute::cast;
use datafusion::arrow::datatypes::{
    DataType, Date32Type, DurationMicrosecondType, IntervalMonthDayNanoType, IntervalUnit, TimeUnit,
    TimestampMicrosecondType,
};

use crate::formats::{cell_text, check_times};
use crate::types::{DAY, HOUR, SECOND};
use crate::{Error, Result};

/// PostgreSQL counts from 1 January 2000.
pub const DAYS_TO_2000: i32 = 10_957;
pub const MICROS_TO_2000: i64 = DAYS_TO_2000 as i64 * DAY;

#[derive(Clone, Copy)]
pub struct Encoding {
    pub is_binary: bool,
    /// Whether intervals are text in ISO 8601, and not in PostgreSQL's own style.
    pub has_iso_intervals: bool,
}

impl Encoding {
    /// Each value of `column` as it is sent. `None` if its type is left to the library.
    pub fn encode(self, column: &ArrayRef) -> Result<Option<BinaryArray>> {
        let too_far = || Error::in_data("a date or time is too far away to be sent");
        let cells: Vec<Option<Vec<u8>>> = match column.data_type() {
            DataType::Decimal128(..) if self.is_binary => each(cell_text(column)?, |it| Ok(binary_numeric(&it)))?,
            DataType::Decimal128(..) => each(cell_text(column)?, |text| Ok(text.into_bytes()))?,
            DataType::Float32 | DataType::Float64 if !self.is_binary => {
                each(cell_text(column)?, |text| Ok(text.strip_suffix(".0").unwrap_or(&text).into()))?
            }
            DataType::Date32 => {
                check_times(column)?;
                each(column.as_primitive::<Date32Type>(), |day| self.date(day).ok_or_else(too_far))?
            }
            DataType::Timestamp(_, zone) => {
                let times = cast(column, &DataType::Timestamp(TimeUnit::Microsecond, zone.clone()))?;
                check_times(&times)?;
                let zone: Option<Tz> = zone.as_deref().map(str::parse).transpose()?;
                each(times.as_primitive::<TimestampMicrosecondType>(), |it| {
                    self.timestamp(it, zone).ok_or_else(too_far)
                })?
            }
            DataType::Duration(_) => {
                let lengths = cast(column, &DataType::Duration(TimeUnit::Microsecond))?;
                each(lengths.as_primitive::<DurationMicrosecondType>(), |micros| {
                    Ok(self.interval(0, (micros / DAY) as i32, micros % DAY))
                })?
            }
            DataType::Interval(_) => {
                let intervals = cast(column, &DataType::Interval(IntervalUnit::MonthDayNano))?;
                each(intervals.as_primitive::<IntervalMonthDayNanoType>(), |it| {
                    Ok(self.interval(it.months, it.days, it.nanoseconds / 1000))
                })?
            }
            _ => return Ok(None),
        };
        Ok(Some(cells.into_iter().collect()))
    }

    fn date(self, day: i32) -> Option<Vec<u8>> {
        if self.is_binary {
            return Some((day - DAYS_TO_2000).to_be_bytes().to_vec());
        }
        let date = NaiveDate::from_epoch_days(day)?;
        Some(format!("{}{}", date_text(date), era(date)).into())
    }

    fn timestamp(self, micros: i64, zone: Option<Tz>) -> Option<Vec<u8>> {
        if self.is_binary {
            return Some((micros - MICROS_TO_2000).to_be_bytes().to_vec());
        }
        let utc = DateTime::from_timestamp_micros(micros)?.naive_utc();
        let offset = zone.map(|zone| weir_decode::TimeParser::offset_at(utc, &zone));
        let local: NaiveDateTime = offset.map_or(Some(utc), |offset| utc.checked_add_offset(offset))?;
        let clock =
            clock_text(u64::from(local.num_seconds_from_midnight()) * 1_000_000 + micros.rem_euclid(SECOND) as u64);
        // `+05:30:00` is written `+05:30`, and `+02:00` is `+02`.
        let offset = offset.map(|offset| offset.to_string()).unwrap_or_default();
        let offset = offset.strip_suffix(":00").unwrap_or(&offset);
        Some(format!("{} {clock}{offset}{}", date_text(local.date()), era(local.date())).into())
    }

    fn interval(self, months: i32, days: i32, micros: i64) -> Vec<u8> {
        if self.is_binary {
            [&micros.to_be_bytes()[..], &days.to_be_bytes(), &months.to_be_bytes()].concat()
        } else if self.has_iso_intervals {
            iso_interval(months, days, micros).into()
        } else {
            postgres_interval(months, days, micros).into()
        }
    }
}

fn each<T>(
    values: impl IntoIterator<Item = Option<T>>,
    encode: impl Fn(T) -> Result<Vec<u8>>,
) -> Result<Vec<Option<Vec<u8>>>> {
    values.into_iter().map(|value| value.map(&encode).transpose()).collect()
}

fn date_text(date: NaiveDate) -> String {
    format!("{:04}-{:02}-{:02}", date.year_ce().1, date.month(), date.day())
}

fn era(date: NaiveDate) -> &'static str {
    if date.year() > 0 { "" } else { " BC" }
}

/// `.25`, or nothing for a whole second.
fn fraction_text(micros: u64) -> String {
    format!(".{:06}", micros % 1_000_000).trim_end_matches('0').trim_end_matches('.').to_owned()
}

fn clock_text(micros: u64) -> String {
    let seconds = micros / 1_000_000;
    format!("{:02}:{:02}:{:02}{}", seconds / 3600, seconds / 60 % 60, seconds % 60, fraction_text(micros))
}

/// `1 year 2 mons -3 days +04:05:06`. A positive part has a sign if the one before it is negative.
fn postgres_interval(months: i32, days: i32, micros: i64) -> String {
    let mut parts = Vec::new();
    let mut plus = "";
    for (amount, unit) in [(months / 12, "year"), (months % 12, "mon"), (days, "day")] {
        if amount != 0 {
            let sign = if amount > 0 { plus } else { "" };
            parts.push(format!("{sign}{amount} {unit}{}", if amount == 1 { "" } else { "s" }));
            plus = if amount < 0 { "+" } else { "" };
        }
    }
    if micros != 0 || parts.is_empty() {
        parts.push(format!("{}{}", if micros < 0 { "-" } else { plus }, clock_text(micros.unsigned_abs())));
    }
    parts.join(" ")
}

/// `P1Y2M-3DT4H5M6S`.
fn iso_interval(months: i32, days: i32, micros: i64) -> String {
    const MINUTE: i64 = 60 * SECOND;
    let part = |amount: i64, unit: char| if amount == 0 { String::new() } else { format!("{amount}{unit}") };
    let date = [part((months / 12).into(), 'Y'), part((months % 12).into(), 'M'), part(days.into(), 'D')].concat();
    let mut time = [part(micros / HOUR, 'H'), part(micros % HOUR / MINUTE, 'M')].concat();
    let rest = (micros % MINUTE).unsigned_abs();
    if rest != 0 || (date.is_empty() && time.is_empty()) {
        time += &format!("{}{}{}S", if micros < 0 { "-" } else { "" }, rest / 1_000_000, fraction_text(rest));
    }
    format!("P{date}{}{time}", if time.is_empty() { "" } else { "T" })
}

/// The count of its digits in base 10,000, the weight of the first, the sign and the scale, and then those digits.
fn binary_numeric(text: &str) -> Vec<u8> {
    let unsigned = text.trim_start_matches('-');
    let (whole, fraction) = unsigned.split_once('.').unwrap_or((unsigned, ""));
    let before = whole.len().next_multiple_of(4);
    let after = fraction.len().next_multiple_of(4);
    let padded = format!("{whole:0>before$}{fraction:0<after$}");
    let digits =
        padded.as_bytes().chunks(4).map(|four| four.iter().fold(0, |sum, digit| sum * 10 + usize::from(digit - b'0')));
    let head = [padded.len() / 4, before / 4 - 1, if text.starts_with('-') { 0x4000 } else { 0 }, fraction.len()];
    head.into_iter().chain(digits).flat_map(|word| (word as u16).to_be_bytes()).collect()
}
