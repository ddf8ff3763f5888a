//! Dates and timestamps from text.

use arrow_array::timezone::Tz;
use chrono::format::{Parsed, StrftimeItems};
use chrono::{Datelike, FixedOffset, NaiveDate, NaiveDateTime, NaiveTime, Offset, TimeDelta, TimeZone};

use crate::ColumnLocale;
use crate::number::leading_digits;

const MICROS_PER_SECOND: i64 = 1_000_000;
const DAYS_TO_1970: i32 = 719_163;

/// A time as text gives it.
#[derive(Clone, Copy, PartialEq)]
pub(crate) struct WallTime {
    pub local: NaiveDateTime,
    /// Seconds east of UTC, if the text says.
    pub offset: Option<i32>,
}

impl WallTime {
    pub fn midnight(date: NaiveDate) -> Self {
        Self { local: date.into(), offset: None }
    }
}

/// How the hours of a time may be counted.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Hours {
    UpTo24,
    MayHaveAmPm,
}

/// Reads timestamps as microseconds since 1970. Digits past the microsecond are dropped.
#[derive(Clone, Debug)]
pub struct TimeParser<'a> {
    zone: Tz,
    format: Option<&'a str>,
    /// The text of the last minute that was parsed, which neighbouring rows mostly share.
    minute: [u8; 16],
    /// `minute` as a wall-clock time, if it is valid.
    minute_start: Option<NaiveDateTime>,
    /// `minute` as an instant, once it was needed: first in `zone`, then in UTC.
    micros: [Option<i64>; 2],
}

impl<'a> TimeParser<'a> {
    /// A parser of ISO 8601, or of a `strftime` `format`. A time with no offset is in `zone`.
    pub fn new(zone: Tz, format: Option<&'a str>) -> Self {
        Self { zone, format, minute: [0; 16], minute_start: None, micros: [None; 2] }
    }

    /// The offset that `zone` has at a time in UTC. [`local_to_utc`] goes the other way by the same rules.
    pub fn offset_at(utc: NaiveDateTime, zone: &Tz) -> FixedOffset {
        zone.offset_from_utc_datetime(&in_listed_year(utc)).fix()
    }

    /// The instant that `text` names.
    #[inline]
    pub fn parse(&mut self, text: &[u8]) -> Option<i64> {
        if self.format.is_none()
            && let Some(micros) = self.parse_usual(text)
        {
            return Some(micros);
        }
        self.parse_any(text)
    }

    #[inline(never)]
    fn parse_any(&self, text: &[u8]) -> Option<i64> {
        wall_time(text, self.format).map(|time| self.instant(time))
    }

    /// The instant in a cell, which may be spelled in any usual way if there is no format.
    pub(crate) fn parse_cell(&self, text: &[u8], column_locale: ColumnLocale) -> Option<i64> {
        cell_time(text, self.format, column_locale).map(|time| self.instant(time))
    }

    fn instant(&self, WallTime { local, offset }: WallTime) -> i64 {
        match offset {
            Some(seconds) => local.and_utc().timestamp_micros() - i64::from(seconds) * MICROS_PER_SECOND,
            None => local_to_utc(local, &self.zone),
        }
    }

    /// The fast path, for `2025-05-01T08:00:10` with up to eight digits of fraction and an optional `Z`.
    #[inline(always)]
    pub(crate) fn parse_usual(&mut self, text: &[u8]) -> Option<i64> {
        let is_utc = text.last() == Some(&b'Z');
        let text = &text[..text.len() - usize::from(is_utc)];
        let (minute, &[b':', tens @ b'0'..=b'5', units @ b'0'..=b'9', ref fraction @ ..]) = text.split_first_chunk()?
        else {
            return None;
        };
        let fraction = match fraction {
            [] => 0,
            [b'.', digits @ ..] if (1..=8).contains(&digits.len()) => {
                const TO_EIGHT_DIGITS: [u32; 8] = [10_000_000, 1_000_000, 100_000, 10_000, 1_000, 100, 10, 1];
                let word = u64::from_le_bytes(*text.last_chunk()?) >> (64 - 8 * digits.len());
                leading_digits(word, digits.len() as u32)? * TO_EIGHT_DIGITS[digits.len() - 1] / 100
            }
            _ => return None,
        };
        let start = match self.micros[usize::from(is_utc)] {
            Some(start) if *minute == self.minute => start,
            _ => self.remember(minute, is_utc)?,
        };
        Some(start + i64::from((tens - b'0') * 10 + (units - b'0')) * MICROS_PER_SECOND + i64::from(fraction))
    }

    /// Parses a `minute` that is not in the cache, and returns the instant of its start.
    #[inline(never)]
    fn remember(&mut self, minute: &[u8; 16], is_utc: bool) -> Option<i64> {
        if *minute != self.minute {
            let has_usual_shape = b"Tt ".contains(&minute[10]) && minute[13] == b':';
            let time = parse_iso(minute).filter(|time| has_usual_shape && time.offset.is_none());
            self.minute_start = time.map(|time| time.local);
            self.minute = *minute;
            self.micros = [None; 2];
        }
        let local = self.minute_start?;
        let start = if is_utc { local.and_utc().timestamp_micros() } else { local_to_utc(local, &self.zone) };
        self.micros[usize::from(is_utc)] = Some(start);
        Some(start)
    }
}

/// The instant of a wall-clock time, in microseconds. As in Java, a time that the clocks showed
/// twice is the earlier one, and a time that they skipped moves on by the length of the gap.
pub fn local_to_utc(local: NaiveDateTime, zone: &Tz) -> i64 {
    let listed = in_listed_year(local);
    let offset = zone.offset_from_local_datetime(&listed).earliest().unwrap_or_else(|| {
        zone.offset_from_utc_datetime(&listed.checked_sub_signed(TimeDelta::days(1)).unwrap_or(listed))
    });
    local.and_utc().timestamp_micros() - i64::from(offset.fix().local_minus_utc()) * MICROS_PER_SECOND
}

/// `chrono-tz` lists clock changes only up to 2099. A later year has those of one with the same calendar.
#[inline]
fn in_listed_year(time: NaiveDateTime) -> NaiveDateTime {
    const LAST_LISTED_YEAR: i32 = 2099;
    if time.year() <= LAST_LISTED_YEAR {
        return time;
    }
    let has_same_calendar = |other: &NaiveDateTime| {
        other.weekday() == time.weekday() && other.date().leap_year() == time.date().leap_year()
    };
    (2072..=LAST_LISTED_YEAR).rev().filter_map(|year| time.with_year(year)).find(has_same_calendar).unwrap_or(time)
}

/// Reads year-month-day, or a `strftime` `format`, as days since 1970. Only midnight may follow.
pub fn parse_date(text: &[u8], format: Option<&str>) -> Option<i32> {
    day_of(wall_time(text, format)?.local)
}

/// `2025-05-01` as days since 1970. A leap day is left to the general reader.
#[inline(always)]
pub(crate) fn usual_date(text: &[u8]) -> Option<i32> {
    const LENGTHS: [u32; 12] = [31, 28, 31, 30, 31, 30, 31, 31, 30, 31, 30, 31];
    const FROM_MARCH: [u32; 12] = [306, 337, 0, 31, 61, 92, 122, 153, 184, 214, 245, 275];
    const DAYS_FROM_YEAR_MINUS_400: i32 = 719_469 + 146_097;
    let &[a, b, c, d, b'-', e, f, b'-', g, h] = text else { return None };
    let digits = leading_digits(u64::from_le_bytes([a, b, c, d, e, f, g, h]), 8)?;
    let month = (digits / 100 % 100).wrapping_sub(1) as usize;
    let day = digits % 100;
    if day.wrapping_sub(1) >= *LENGTHS.get(month)? {
        return None;
    }
    // Years start in March here, so that a leap day is the last of its year.
    let year = digits / 10_000 + 400 - u32::from(month < 2);
    Some((365 * year + year / 4 - year / 100 + year / 400 + FROM_MARCH[month] + day) as i32 - DAYS_FROM_YEAR_MINUS_400)
}

/// The time in a cell: by the `format` if there is one, and else in any spelling that its column allows.
pub(crate) fn cell_time(text: &[u8], format: Option<&str>, column_locale: ColumnLocale) -> Option<WallTime> {
    if format.is_some() { wall_time(text, format) } else { column_locale.time(text) }
}

/// The days from 1970 to `local`, if that is a midnight.
pub(crate) fn day_of(local: NaiveDateTime) -> Option<i32> {
    (local.time() == NaiveTime::MIN).then(|| local.num_days_from_ce() - DAYS_TO_1970)
}

/// Whether `text` is a date or timestamp in ISO 8601, or in a `strftime` `format`.
pub fn is_time(text: &[u8], format: Option<&str>) -> bool {
    wall_time(text, format).is_some()
}

fn wall_time(text: &[u8], format: Option<&str>) -> Option<WallTime> {
    let Some(format) = format else { return parse_iso(text) };
    let mut parsed = Parsed::new();
    chrono::format::parse(&mut parsed, str::from_utf8(text).ok()?, StrftimeItems::new(format)).ok()?;
    // Fewer digits where the format has four are a mistake, and not the first millennium.
    if parsed
        .year()
        .is_some_and(|year| year < 1000 && memchr::memmem::find(text, format!("{year:04}").as_bytes()).is_none())
    {
        return None;
    }
    // Fields that the format lacks get defaults. Setting one fails, harmlessly, where the text gave it.
    if parsed.ordinal().is_none() {
        let _ = parsed.set_month(1);
        let _ = parsed.set_day(1);
    }
    if parsed.hour_mod_12().is_none() {
        parsed.set_hour(0).ok()?;
    }
    let _ = parsed.set_ampm(false);
    let _ = parsed.set_minute(0);
    if parsed.year().is_none() {
        parsed.set_year(parsed.year_mod_100().map_or(1970, |year| 2000 + i64::from(year))).ok()?;
    }
    let local = parsed.to_naive_date().ok()?.and_time(parsed.to_naive_time().ok()?);
    Some(WallTime { local, offset: parsed.offset() })
}

pub(crate) fn parse_iso(text: &[u8]) -> Option<WallTime> {
    let mut text = Cursor(text);
    let year = text.number(4, 4)?;
    let separator = [text.take(b"-/")?];
    let month = text.number(1, 2)?;
    text.take(&separator)?;
    let date = NaiveDate::from_ymd_opt(year as i32, month, text.number(1, 2)?)?;
    if text.0.is_empty() {
        return Some(WallTime::midnight(date));
    }
    text.take(b"Tt ")?;
    parse_clock(text, date, Hours::UpTo24)
}

/// Reads all of `text` as a time on `date`.
pub(crate) fn parse_clock(mut text: Cursor, date: NaiveDate, hours: Hours) -> Option<WallTime> {
    let mut hour = text.number(1, 2)?;
    text.take(b":")?;
    let minute = text.number(2, 2)?;
    let second = if text.take(b":").is_some() { text.number(2, 2)? } else { 0 };
    let mut micros = 0;
    if text.take(b".,").is_some() {
        let before = text.0.len();
        micros = text.number(1, 6)? * 10_u32.pow(6 - (before - text.0.len()) as u32);
        while text.take(b"0123456789").is_some() {}
    }
    text.take(b" ");
    if hours == Hours::MayHaveAmPm
        && let Some(half) = text.take(b"AaPp")
    {
        text.take(b"Mm")?;
        if !(1..=12).contains(&hour) {
            return None;
        }
        hour = hour % 12 + if b"Pp".contains(&half) { 12 } else { 0 };
        text.take(b" ");
    }
    let local = date.and_hms_micro_opt(hour, minute, second, micros)?;
    if matches!(text.0, b"" | b"Z" | b"z" | b"UTC" | b"GMT") {
        return Some(WallTime { local, offset: (!text.0.is_empty()).then_some(0) });
    }
    let sign = if text.take(b"+-")? == b'-' { -1 } else { 1 };
    let hours = text.number(2, 2)?;
    text.take(b":");
    let minutes = if text.0.is_empty() { 0 } else { text.number(2, 2)? };
    if !text.0.is_empty() || hours > 18 || minutes >= 60 {
        return None;
    }
    Some(WallTime { local, offset: Some(sign * (hours * 3600 + minutes * 60) as i32) })
}

/// The text that is left to parse.
pub(crate) struct Cursor<'a>(pub &'a [u8]);

impl<'a> Cursor<'a> {
    /// Steps over `text` if that comes next, and returns whether it did.
    pub fn skip(&mut self, text: &str) -> bool {
        let Some(rest) = self.0.strip_prefix(text.as_bytes()) else { return false };
        self.0 = rest;
        true
    }

    /// Takes bytes for as long as they belong.
    pub fn run(&mut self, belongs: impl Fn(&u8) -> bool) -> &'a [u8] {
        let (run, rest) = self.0.split_at(self.0.iter().take_while(|byte| belongs(byte)).count());
        self.0 = rest;
        run
    }

    /// Takes the next byte, if it is one of those `allowed`.
    #[inline(always)]
    pub fn take(&mut self, allowed: &[u8]) -> Option<u8> {
        let (&first, rest) = self.0.split_first().filter(|(first, _)| allowed.iter().any(|byte| byte == *first))?;
        self.0 = rest;
        Some(first)
    }

    /// Takes a number of `min` to `max` digits.
    #[inline(always)]
    pub fn number(&mut self, min: usize, max: usize) -> Option<u32> {
        let count = self.0.iter().take(max).take_while(|byte| byte.is_ascii_digit()).count();
        let (digits, rest) = self.0.split_at(count);
        self.0 = rest;
        (count >= min).then(|| digits.iter().fold(0, |value, digit| value * 10 + u32::from(digit - b'0')))
    }
}
