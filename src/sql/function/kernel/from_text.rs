//! Casts from text, by Spark's grammar. It is stricter than the file readers, which also guess at other spellings.

use std::ops::RangeInclusive;
use std::str::FromStr;

use bigdecimal::{BigDecimal, RoundingMode, ToPrimitive, Zero};
use chrono::{FixedOffset, NaiveDate, NaiveDateTime, NaiveTime};
use datafusion::arrow::array::ArrayRef;
use datafusion::arrow::array::timezone::Tz;
use datafusion::arrow::datatypes::{DataType, Decimal128Type, DecimalType};
use weir_decode::{TimeParser, local_to_utc, parse_float, parse_scaled};

use super::args::Output;
use super::convert::TRY_CAST_HELP;
use super::{Args, zone};
use crate::types::{INSTANTS, SECOND, UTC, sql_name};
use crate::{Error, Result};

pub fn from_text(args: &Args) -> Result<ArrayRef> {
    match args.returns {
        DataType::Boolean => each(args, boolean),
        DataType::Int8 => each(args, |text| text.parse::<i8>().ok()),
        DataType::Int16 => each(args, |text| text.parse::<i16>().ok()),
        DataType::Int32 => each(args, |text| text.parse::<i32>().ok()),
        DataType::Int64 => each(args, |text| text.parse::<i64>().ok()),
        DataType::Float32 => each(args, |text| {
            parse_float::<f32>(text.as_bytes()).filter(|it| !it.is_nan()).or_else(|| rare_float(text))
        }),
        DataType::Float64 => each(args, |text| {
            parse_float::<f64>(text.as_bytes()).filter(|it| !it.is_nan()).or_else(|| rare_float(text))
        }),
        &DataType::Decimal128(precision, scale) => each(args, |text| {
            let value = parse_scaled(text.as_bytes(), scale).or_else(|| rounded_decimal(text, scale))?;
            Decimal128Type::is_valid_decimal_precision(value, precision).then_some(value)
        }),
        DataType::Date32 => each(args, date),
        DataType::Timestamp(_, name) => {
            let zone: Tz = name.as_deref().unwrap_or(UTC).parse()?;
            let mut usual = TimeParser::new(zone, None);
            each(args, |text| {
                if is_usual_timestamp(text.as_bytes()) {
                    return usual.parse(text.as_bytes());
                }
                let written = WrittenTime::parse(text)?;
                let micros = if name.is_some() { written.instant(zone, args.now)? } else { written.wall_clock()? };
                INSTANTS.contains(&micros).then_some(micros)
            })
        }
        other => Err(Error::new(format!("STRING cannot be cast to {}", sql_name(other)))),
    }
}

fn each<T: Output>(args: &Args, mut parse: impl FnMut(&str) -> Option<T>) -> Result<ArrayRef> {
    let text = args.text(0);
    let misfit =
        |text| Error::new(format!("'{text}' cannot be cast to {}", sql_name(args.returns))).with_help(TRY_CAST_HELP);
    let is_padding = |it: char| it == ' ' || it.is_ascii_control();
    args.map(|row| parse(text(row).trim_matches(is_padding)).map(Some).ok_or_else(|| misfit(text(row))))
}

fn boolean(text: &str) -> Option<bool> {
    let is_among = |words: [&str; 5]| words.iter().any(|word| text.eq_ignore_ascii_case(word));
    if is_among(["true", "t", "yes", "y", "1"]) {
        return Some(true);
    }
    is_among(["false", "f", "no", "n", "0"]).then_some(false)
}

/// NaN, a number past the type's range, or one with Java's suffix, as in `1.5f`.
fn rare_float<F: FromStr>(text: &str) -> Option<F> {
    if text.eq_ignore_ascii_case("nan") || text == "+NaN" || text == "-NaN" {
        return "NaN".parse().ok();
    }
    let number = text.strip_suffix(['d', 'D', 'f', 'F']).unwrap_or(text);
    if is_plain_number(number) { number.parse().ok() } else { None }
}

fn is_plain_number(text: &str) -> bool {
    text.bytes().all(|byte| byte.is_ascii_digit() || b"+-.eE".contains(&byte)) && text.parse::<f64>().is_ok()
}

fn rounded_decimal(text: &str, scale: i8) -> Option<i128> {
    /// No decimal has digits this far from the point, and scaling by a huge exponent would take long.
    const MAX_MAGNITUDE: i64 = 40;
    if !is_plain_number(text) {
        return None;
    }
    let value = text.parse::<BigDecimal>().ok()?;
    let magnitude = (value.digits() as i64).saturating_sub(value.fractional_digit_count());
    if value.is_zero() || magnitude < -MAX_MAGNITUDE {
        return Some(0);
    }
    if magnitude > MAX_MAGNITUDE {
        return None;
    }
    value.with_scale_round(scale.into(), RoundingMode::HalfUp).into_bigint_and_exponent().0.to_i128()
}

/// The text that is yet to be read.
struct Cursor<'a>(&'a str);

impl Cursor<'_> {
    fn skip(&mut self, mark: char) -> bool {
        self.0.strip_prefix(mark).map(|rest| self.0 = rest).is_some()
    }

    fn digits(&mut self) -> &str {
        let (digits, rest) = self.0.split_at(self.0.bytes().take_while(u8::is_ascii_digit).count());
        self.0 = rest;
        digits
    }

    fn number(&mut self, lengths: RangeInclusive<usize>) -> Option<u32> {
        let digits = self.digits();
        if lengths.contains(&digits.len()) { digits.parse().ok() } else { None }
    }

    /// A year, which stands for its first day, or a year and month, if the text ends there; or else a whole date.
    fn date(&mut self) -> Option<NaiveDate> {
        let is_negative = !self.skip('+') && self.skip('-');
        let year = self.number(4..=7)? as i32;
        let month = self.next_field('-', 1)?;
        let day = self.next_field('-', 1)?;
        NaiveDate::from_ymd_opt(if is_negative { -year } else { year }, month, day)
    }

    /// One or two digits after `separator`, or `default` at the end of the text.
    fn next_field(&mut self, separator: char, default: u32) -> Option<u32> {
        if self.0.is_empty() {
            return Some(default);
        }
        if self.skip(separator) { self.number(1..=2) } else { None }
    }

    /// A time of day. Only if it has its seconds may any text follow.
    fn time(&mut self) -> Option<NaiveTime> {
        let hour = self.number(1..=2)?;
        let minute = self.next_field(':', 0)?;
        let second = self.next_field(':', 0)?;
        let mut micros = 0;
        if self.skip('.') {
            let padded = self.digits().bytes().chain(std::iter::repeat(b'0'));
            micros = padded.take(6).fold(0, |value, digit| value * 10 + u32::from(digit - b'0'));
        }
        NaiveTime::from_hms_micro_opt(hour, minute, second, micros)
    }
}

/// After a whole date, a space or a `T` may start any other text.
fn date(text: &str) -> Option<i32> {
    let mut cursor = Cursor(text);
    let date = cursor.date()?;
    (cursor.0.is_empty() || cursor.0.starts_with([' ', 'T'])).then(|| date.to_epoch_days())
}

/// Whether `text` is laid out like `2025-03-04 05:06:07.089Z`, which the readers' quick parser takes as Spark does.
fn is_usual_timestamp(text: &[u8]) -> bool {
    let [_, _, _, _, b'-', _, _, b'-', _, _, b' ' | b'T', _, _, b':', _, _, b':', _, b'0'..=b'9', rest @ ..] = text
    else {
        return false;
    };
    match rest.strip_suffix(b"Z").unwrap_or(rest) {
        [] => true,
        [b'.', digits @ ..] => !digits.is_empty() && digits.iter().all(u8::is_ascii_digit),
        _ => false,
    }
}

enum WrittenZone {
    Offset(FixedOffset),
    Named(Tz),
}

struct WrittenTime {
    /// `None` for a time of day alone.
    date: Option<NaiveDate>,
    time: NaiveTime,
    zone: Option<WrittenZone>,
}

impl WrittenTime {
    fn parse(text: &str) -> Option<Self> {
        let mut cursor = Cursor(text);
        let is_time_alone =
            cursor.skip('T') || text.trim_start_matches(|it: char| it.is_ascii_digit()).starts_with(':');
        let mut date = None;
        if !is_time_alone {
            date = Some(cursor.date()?);
            if cursor.0.is_empty() {
                return Some(Self { date, time: NaiveTime::MIN, zone: None });
            }
            if !cursor.skip(' ') && !cursor.skip('T') {
                return None;
            }
        }
        let time = cursor.time()?;
        let zone = if cursor.0.is_empty() { None } else { Some(written_zone(cursor.0.trim_start())?) };
        Some(Self { date, time, zone })
    }

    /// A time of day alone is one of the day that it is `now`.
    fn instant(self, session_zone: Tz, now: i64) -> Option<i64> {
        match self.zone.unwrap_or(WrittenZone::Named(session_zone)) {
            WrittenZone::Named(zone) => {
                let date = self.date.or_else(|| Some(zone::local(now, &zone).ok()?.date()))?;
                Some(local_to_utc(date.and_time(self.time), &zone))
            }
            WrittenZone::Offset(offset) => {
                let today = || Some(chrono::DateTime::from_timestamp_micros(now)?.with_timezone(&offset).date_naive());
                let time = self.date.or_else(today)?.and_time(self.time);
                Some(micros_of(time) - i64::from(offset.local_minus_utc()) * SECOND)
            }
        }
    }

    /// The time as it was written, whatever its zone.
    fn wall_clock(self) -> Option<i64> {
        Some(micros_of(self.date?.and_time(self.time)))
    }
}

fn micros_of(time: NaiveDateTime) -> i64 {
    time.and_utc().timestamp_micros()
}

fn written_zone(text: &str) -> Option<WrittenZone> {
    let offset = ["UTC", "GMT", "UT"].iter().find_map(|prefix| text.strip_prefix(prefix)).unwrap_or(text);
    let Some(amount) = offset.strip_prefix(['+', '-']) else {
        return zone::find(text).map(WrittenZone::Named);
    };
    if !amount.bytes().all(|byte| byte.is_ascii_digit() || byte == b':') {
        return None;
    }
    let parts: Vec<&str> = match amount.len() {
        4 | 6 if !amount.contains(':') => (0..amount.len()).step_by(2).map(|at| &amount[at..at + 2]).collect(),
        _ => amount.split(':').collect(),
    };
    let mut seconds = 0;
    for (index, part) in parts.iter().enumerate() {
        let count: i32 = part.parse().ok().filter(|&count| count < 60 && part.len() <= 2)?;
        seconds += count * [3600, 60, 1].get(index)?;
    }
    if seconds > 18 * 3600 {
        return None;
    }
    FixedOffset::east_opt(if offset.starts_with('-') { -seconds } else { seconds }).map(WrittenZone::Offset)
}
