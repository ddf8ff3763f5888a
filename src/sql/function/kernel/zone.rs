//! Instants to wall-clock times and back, and arithmetic on the wall clock.

use chrono::{DateTime, FixedOffset, Months, NaiveDateTime, TimeDelta};
use datafusion::arrow::array::ArrayRef;
use datafusion::arrow::array::timezone::Tz;
use datafusion::arrow::datatypes::{DataType, IntervalMonthDayNano};
use weir_decode::local_to_utc;

use super::time::out_of_range;
use super::{Args, Entry, Returns};
use crate::Result;
use crate::types::{DAY, SECOND, parse_zone};

pub const KERNELS: &[Entry] = &[
    ("add_interval", Returns::Timestamp, |args| shift(args, 1)),
    ("subtract_interval", Returns::Timestamp, |args| shift(args, -1)),
    ("subtract_times", Returns::Duration, |args| {
        let [later, earlier] = [0, 1].map(|at| args.native::<i64>(at));
        args.map(|row| Ok((local(later(row), &args.zone)? - local(earlier(row), &args.zone)?).num_microseconds()))
    }),
    ("wall_clock", Returns::WallClock, |args| wall_clock(args, &args.zone)),
];

/// The zones that Java knows by a short name, where the tz database does not.
const SHORT_NAMES: [(&str, &str); 27] = [
    ("ACT", "Australia/Darwin"),
    ("AET", "Australia/Sydney"),
    ("AGT", "America/Argentina/Buenos_Aires"),
    ("ART", "Africa/Cairo"),
    ("AST", "America/Anchorage"),
    ("BET", "America/Sao_Paulo"),
    ("BST", "Asia/Dhaka"),
    ("CAT", "Africa/Harare"),
    ("CNT", "America/St_Johns"),
    ("CST", "America/Chicago"),
    ("CTT", "Asia/Shanghai"),
    ("EAT", "Africa/Addis_Ababa"),
    ("ECT", "Europe/Paris"),
    ("IET", "America/Indiana/Indianapolis"),
    ("IST", "Asia/Kolkata"),
    ("JST", "Asia/Tokyo"),
    ("MIT", "Pacific/Apia"),
    ("NET", "Asia/Yerevan"),
    ("NST", "Pacific/Auckland"),
    ("PLT", "Asia/Karachi"),
    ("PNT", "America/Phoenix"),
    ("PRT", "America/Puerto_Rico"),
    ("PST", "America/Los_Angeles"),
    ("SST", "Pacific/Guadalcanal"),
    ("UT", "UTC"),
    ("VST", "Asia/Ho_Chi_Minh"),
    ("Z", "UTC"),
];

/// The zone that a function's argument names.
pub fn named(name: &str) -> Result<Tz> {
    match find(name) {
        Some(zone) => Ok(zone),
        None => Ok(parse_zone(name)?.parse()?),
    }
}

/// The zone that has this name, in the tz database or in Java.
pub fn find(name: &str) -> Option<Tz> {
    SHORT_NAMES.iter().find(|(short, _)| *short == name).map_or(name, |(_, long)| long).parse().ok()
}

/// Whether the clocks of the zone of this name may change.
pub fn has_clock_changes(zone: &str) -> bool {
    !zone.starts_with(['+', '-']) && zone != "UTC" && zone != "Etc/UTC"
}

/// An instant with the offset that `zone` has then.
pub fn in_zone(micros: i64, zone: &Tz) -> Result<DateTime<FixedOffset>> {
    crate::types::in_zone(micros, zone).ok_or_else(out_of_range)
}

/// What the clocks of `zone` show at an instant.
pub fn local(micros: i64, zone: &Tz) -> Result<NaiveDateTime> {
    Ok(in_zone(micros, zone)?.naive_local())
}

/// The first argument as a time without a zone.
pub fn wall_clock(args: &Args, zone: &Tz) -> Result<ArrayRef> {
    let micros = args.native::<i64>(0);
    args.map(|row| Ok(Some(local(micros(row), zone)?.and_utc().timestamp_micros())))
}

pub fn add_months(time: NaiveDateTime, count: i64) -> Result<NaiveDateTime> {
    let months = Months::new(count.unsigned_abs().try_into().map_err(|_| out_of_range())?);
    if count < 0 { time.checked_sub_months(months) } else { time.checked_add_months(months) }.ok_or_else(out_of_range)
}

/// Moves an instant by months and days, keeping its time of day.
///
/// If the clocks show the new time twice, it keeps its offset too, as in Java.
pub fn move_on_calendar(micros: i64, months: i64, days: i64, zone: &Tz) -> Result<i64> {
    let start = in_zone(micros, zone)?;
    let days = TimeDelta::try_days(days).ok_or_else(out_of_range)?;
    let end = add_months(start.naive_local(), months)?.checked_add_signed(days).ok_or_else(out_of_range)?;
    let at_same_offset = end.and_utc().timestamp_micros() - i64::from(start.offset().local_minus_utc()) * SECOND;
    Ok(if local(at_same_offset, zone)? == end { at_same_offset } else { local_to_utc(end, zone) })
}

/// To Spark, each whole 24 hours of an interval are a day of the calendar, and only the rest is elapsed time.
fn shift(args: &Args, sign: i64) -> Result<ArrayRef> {
    let time = args.native::<i64>(0);
    let months_and_micros: Box<dyn Fn(usize) -> (i64, i64)> = match args.array(1).0.data_type() {
        DataType::Interval(_) => {
            let interval = args.native::<IntervalMonthDayNano>(1);
            Box::new(move |row| {
                let IntervalMonthDayNano { months, days, nanoseconds } = interval(row);
                (months.into(), i64::from(days).saturating_mul(DAY).saturating_add(nanoseconds / 1000))
            })
        }
        _ => {
            let micros = args.native::<i64>(1);
            Box::new(move |row| (0, micros(row)))
        }
    };
    args.map(|row| {
        let (months, micros) = months_and_micros(row);
        let moved = move_on_calendar(time(row), sign * months, sign * (micros / DAY), &args.zone)?;
        Ok(Some(moved + sign * (micros % DAY)))
    })
}
