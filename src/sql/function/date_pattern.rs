//! Prints and reads times by a pattern of Java's `DateTimeFormatter`, as strictly as Spark does.

use std::fmt::Write;

use chrono::{DateTime, Datelike, FixedOffset, NaiveDate, NaiveDateTime, NaiveTime, Timelike};

use super::pattern::{PatternToken, pieces, unsupported};
use crate::Result;

const MONTHS: [&str; 12] = [
    "January",
    "February",
    "March",
    "April",
    "May",
    "June",
    "July",
    "August",
    "September",
    "October",
    "November",
    "December",
];
const WEEKDAYS: [&str; 7] = ["Monday", "Tuesday", "Wednesday", "Thursday", "Friday", "Saturday", "Sunday"];

/// The most digits of a number whose width is not fixed.
const MAX_DIGITS: usize = 18;

/// A part of a date or time.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Unit {
    Year,
    Quarter,
    Month,
    Day,
    DayOfYear,
    /// From 1 for Monday.
    Weekday,
    /// 1 for AM, and 2 for PM.
    Half,
    Hour,
    HourOfHalf,
    Minute,
    Second,
    Nanosecond,
    /// In seconds.
    Offset,
}

const UNIT_COUNT: usize = Unit::Offset as usize + 1;

enum Field {
    Text(String),
    Number {
        unit: Unit,
        min_digits: usize,
        max_digits: usize,
    },
    /// An hour that is written as 12 or 24, its `cycle`, where it would be 0.
    ClockHour {
        unit: Unit,
        cycle: i64,
        digits: usize,
    },
    /// From 2000 to 2099.
    TwoDigitYear,
    Name {
        unit: Unit,
        names: &'static [&'static str],
        is_short: bool,
    },
    Fraction {
        digits: usize,
    },
    /// With one letter, minutes that are 0 are left out; with three, a colon comes before them.
    Offset {
        letters: usize,
        zero_is_z: bool,
    },
}

pub struct DatePattern(Vec<Field>);

impl DatePattern {
    pub fn for_printing(pattern: &str) -> Result<Self> {
        let field = |piece| match piece {
            PatternToken::Text(text) => Ok(Field::Text(text)),
            PatternToken::Letters(run) => Field::of(run).ok_or_else(|| unsupported(run, pattern)),
        };
        pieces(pattern)?.into_iter().map(field).collect::<Result<_>>().map(Self)
    }

    pub fn for_parsing(pattern: &str) -> Result<Self> {
        let parsed = Self::for_printing(pattern)?;
        if parsed.0.iter().any(|field| matches!(field, Field::Number { unit: Unit::Quarter, .. })) {
            return Err(unsupported("Q", pattern));
        }
        Ok(parsed)
    }

    pub fn print(&self, time: DateTime<FixedOffset>) -> String {
        let mut text = String::new();
        let offset = time.offset().local_minus_utc();
        let time = time.naive_local();
        for field in &self.0 {
            // Writing to a string cannot fail.
            let _ = field.print(time, offset, &mut text);
        }
        text
    }

    /// The time that all of `text` stands for, and its offset in seconds if it has one.
    pub fn parse(&self, text: &str) -> Option<(NaiveDateTime, Option<i64>)> {
        let mut rest = text;
        let mut found = Found::default();
        for (index, field) in self.0.iter().enumerate() {
            // A number leaves their digits to those of fixed width right after it, as in `Hmm`.
            let reserved = self.0[index + 1..].iter().map_while(Field::fixed_digits).sum();
            field.parse(&mut rest, reserved, &mut found)?;
        }
        if !rest.is_empty() {
            return None;
        }
        Some((found.date()?.and_time(found.time()?), found.get(Unit::Offset)))
    }
}

impl Field {
    /// The field for a run of one letter.
    fn of(run: &str) -> Option<Self> {
        let count = run.len();
        let number =
            |unit| Self::Number { unit, min_digits: count, max_digits: if count == 1 { MAX_DIGITS } else { count } };
        Some(match (run.as_bytes()[0], count) {
            (b'y' | b'u', 2) => Self::TwoDigitYear,
            (b'y' | b'u', 1..=6) => Self::Number { unit: Unit::Year, min_digits: count, max_digits: MAX_DIGITS },
            (b'Q' | b'q', 1..=2) => number(Unit::Quarter),
            (b'M' | b'L', 1..=2) => number(Unit::Month),
            (b'M' | b'L', 3..=4) => Self::Name { unit: Unit::Month, names: &MONTHS, is_short: count == 3 },
            (b'd', 1..=2) => number(Unit::Day),
            (b'D', 2) => Self::Number { unit: Unit::DayOfYear, min_digits: 2, max_digits: 3 },
            (b'D', 1 | 3) => number(Unit::DayOfYear),
            (b'E', 1..=4) => Self::Name { unit: Unit::Weekday, names: &WEEKDAYS, is_short: count < 4 },
            (b'a', 1) => Self::Name { unit: Unit::Half, names: &["AM", "PM"], is_short: false },
            (b'H', 1..=2) => number(Unit::Hour),
            (b'K', 1..=2) => number(Unit::HourOfHalf),
            (b'k', 1..=2) => Self::ClockHour { unit: Unit::Hour, cycle: 24, digits: count },
            (b'h', 1..=2) => Self::ClockHour { unit: Unit::HourOfHalf, cycle: 12, digits: count },
            (b'm', 1..=2) => number(Unit::Minute),
            (b's', 1..=2) => number(Unit::Second),
            (b'S', 1..=9) => Self::Fraction { digits: count },
            (letter @ (b'X' | b'x'), 1..=3) => Self::Offset { letters: count, zero_is_z: letter == b'X' },
            (b'Z', 1..=3) => Self::Offset { letters: 2, zero_is_z: false },
            _ => return None,
        })
    }

    fn fixed_digits(&self) -> Option<usize> {
        match *self {
            Self::Fraction { digits } => Some(digits),
            Self::Number { min_digits, max_digits, .. } if min_digits == max_digits => Some(min_digits),
            Self::TwoDigitYear | Self::ClockHour { digits: 2, .. } => Some(2),
            _ => None,
        }
    }

    fn print(&self, time: NaiveDateTime, offset: i32, out: &mut String) -> std::fmt::Result {
        match *self {
            Self::Text(ref text) => out.write_str(text),
            Self::Number { unit, min_digits, .. } => {
                let value = unit.of(time);
                if value < 0 {
                    out.push('-');
                } else if min_digits >= 4 && value >= 10_i64.pow(min_digits as u32) {
                    out.push('+');
                }
                write!(out, "{:0min_digits$}", value.abs())
            }
            Self::ClockHour { unit, cycle, digits } => {
                write!(out, "{:0digits$}", if unit.of(time) == 0 { cycle } else { unit.of(time) })
            }
            Self::TwoDigitYear => write!(out, "{:02}", time.year().abs() % 100),
            Self::Name { unit, names, is_short } => {
                let name = names[unit.of(time) as usize - 1];
                out.write_str(if is_short { &name[..3] } else { name })
            }
            Self::Fraction { digits } => write!(out, "{:0digits$}", time.nanosecond() / 10_u32.pow(9 - digits as u32)),
            Self::Offset { zero_is_z: true, .. } if offset == 0 => out.write_char('Z'),
            Self::Offset { letters, .. } => {
                write!(out, "{}{:02}", if offset < 0 { '-' } else { '+' }, offset.abs() / 3600)?;
                match (letters, offset.abs() / 60 % 60) {
                    (1, 0) => Ok(()),
                    (3, minutes) => write!(out, ":{minutes:02}"),
                    (_, minutes) => write!(out, "{minutes:02}"),
                }
            }
        }
    }

    /// Reads the field off the start of `text`, leaving `reserved` digits.
    fn parse(&self, text: &mut &str, reserved: usize, found: &mut Found) -> Option<()> {
        match *self {
            Self::Text(ref expected) => skip(text, expected).then_some(()),
            Self::Number { unit: Unit::Year, min_digits, .. } => {
                found.set(Unit::Year, year(text, min_digits, reserved)?)
            }
            Self::Number { unit, min_digits, max_digits } => {
                found.set(unit, digits(text, min_digits, max_digits, reserved)?.parse().ok()?)
            }
            Self::ClockHour { unit, cycle, digits: count } => {
                let max_digits = if count == 1 { MAX_DIGITS } else { count };
                let hour: i64 = digits(text, count, max_digits, reserved)?.parse().ok()?;
                if (1..=cycle).contains(&hour) { found.set(unit, hour % cycle) } else { None }
            }
            Self::TwoDigitYear => found.set(Unit::Year, 2000 + two_digits(text)?),
            Self::Name { unit, names, is_short } => {
                let index = names.iter().position(|name| skip(text, if is_short { &name[..3] } else { name }))?;
                found.set(unit, index as i64 + 1)
            }
            Self::Fraction { digits: count } => {
                let written = digits(text, 1, count, 0)?;
                found.set(Unit::Nanosecond, written.parse::<i64>().ok()? * 10_i64.pow(9 - written.len() as u32))
            }
            Self::Offset { zero_is_z: true, .. } if skip(text, "Z") => found.set(Unit::Offset, 0),
            Self::Offset { letters, .. } => found.set(Unit::Offset, offset(text, letters)?),
        }
    }
}

/// Takes `expected`, in any letter case, off the start of `text`.
fn skip(text: &mut &str, expected: &str) -> bool {
    match text.split_at_checked(expected.len()) {
        Some((start, rest)) if start.eq_ignore_ascii_case(expected) => {
            *text = rest;
            true
        }
        _ => false,
    }
}

fn digits<'a>(text: &mut &'a str, min: usize, max: usize, reserved: usize) -> Option<&'a str> {
    let available = text.bytes().take_while(u8::is_ascii_digit).count();
    if available < min {
        return None;
    }
    let (digits, rest) = text.split_at(available.saturating_sub(reserved).clamp(min, max));
    *text = rest;
    Some(digits)
}

fn two_digits(text: &mut &str) -> Option<i64> {
    digits(text, 2, 2, 0)?.parse().ok()
}

/// A year of four or more letters has more digits than that only after a sign.
fn year(text: &mut &str, letters: usize, reserved: usize) -> Option<i64> {
    if skip(text, "-") {
        return Some(-digits(text, letters, MAX_DIGITS, reserved)?.parse::<i64>().ok()?);
    }
    let written = if letters < 4 {
        digits(text, letters, MAX_DIGITS, reserved)
    } else if skip(text, "+") {
        digits(text, letters + 1, MAX_DIGITS, reserved)
    } else {
        digits(text, letters, letters, 0)
    };
    written?.parse().ok()
}

fn offset(text: &mut &str, letters: usize) -> Option<i64> {
    let is_negative = skip(text, "-");
    if !is_negative && !skip(text, "+") {
        return None;
    }
    let hours = two_digits(text)?;
    if letters == 3 && !skip(text, ":") {
        return None;
    }
    let minutes = if letters == 1 { two_digits(text).unwrap_or(0) } else { two_digits(text)? };
    let seconds = hours * 3600 + minutes * 60;
    (minutes < 60 && seconds <= 18 * 3600).then_some(if is_negative { -seconds } else { seconds })
}

impl Unit {
    fn of(self, time: NaiveDateTime) -> i64 {
        i64::from(match self {
            Self::Year => return time.year().into(),
            Self::Quarter => time.quarter(),
            Self::Month => time.month(),
            Self::Day => time.day(),
            Self::DayOfYear => time.ordinal(),
            Self::Weekday => time.weekday().number_from_monday(),
            Self::Half => time.hour() / 12 + 1,
            Self::Hour => time.hour(),
            Self::HourOfHalf => time.hour() % 12,
            Self::Minute => time.minute(),
            Self::Second => time.second(),
            Self::Nanosecond => time.nanosecond(),
            Self::Offset => 0,
        })
    }
}

/// The value of each unit that a text has given.
#[derive(Default)]
struct Found([Option<i64>; UNIT_COUNT]);

impl Found {
    fn get(&self, unit: Unit) -> Option<i64> {
        self.0[unit as usize]
    }

    /// `None` if the text has given the unit another value before.
    fn set(&mut self, unit: Unit, value: i64) -> Option<()> {
        (*self.0[unit as usize].get_or_insert(value) == value).then_some(())
    }

    fn or(&self, unit: Unit, default: i64) -> Option<u32> {
        self.get(unit).unwrap_or(default).try_into().ok()
    }

    fn agrees_with(&self, time: NaiveDateTime, units: &[Unit]) -> bool {
        units.iter().all(|&unit| self.get(unit).is_none_or(|value| value == unit.of(time)))
    }

    fn date(&self) -> Option<NaiveDate> {
        let year = self.get(Unit::Year).unwrap_or(1970).try_into().ok()?;
        let date = match self.get(Unit::DayOfYear) {
            Some(day) => NaiveDate::from_yo_opt(year, day.try_into().ok()?)?,
            None => NaiveDate::from_ymd_opt(year, self.or(Unit::Month, 1)?, self.or(Unit::Day, 1)?)?,
        };
        self.agrees_with(date.into(), &[Unit::Month, Unit::Day, Unit::Weekday]).then_some(date)
    }

    fn time(&self) -> Option<NaiveTime> {
        let by_half = self.get(Unit::HourOfHalf).unwrap_or(0) + 12 * (self.get(Unit::Half).unwrap_or(1) - 1);
        let time = NaiveTime::from_hms_nano_opt(
            self.or(Unit::Hour, by_half)?,
            self.or(Unit::Minute, 0)?,
            self.or(Unit::Second, 0)?,
            self.or(Unit::Nanosecond, 0)?,
        )?;
        self.agrees_with(NaiveDate::MIN.and_time(time), &[Unit::Half, Unit::HourOfHalf]).then_some(time)
    }
}
