//! Functions of dates and times.

use chrono::{DateTime, Datelike, NaiveDate, NaiveDateTime, Weekday};
use datafusion::arrow::array::{Array, ArrayRef, UInt32Array};
use datafusion::arrow::compute::take;
use datafusion::arrow::datatypes::IntervalMonthDayNano;
use weir_decode::local_to_utc;

use super::zone::{add_months, in_zone, local, move_on_calendar, named as zone};
use super::{Args, Entry, Returns};
use crate::sql::function::date_pattern::DatePattern;
use crate::types::{DAY, HOUR, INSTANTS, SECOND};
use crate::{Error, Result};

pub const KERNELS: &[Entry] = &[
    ("add_months", Returns::Date, |args| {
        let days = args.native::<i32>(0);
        let count = args.native::<i32>(1);
        args.map(|row| Ok(Some(add_months(date(days(row))?.into(), count(row).into())?.date().to_epoch_days())))
    }),
    ("date_add", Returns::Date, |args| {
        let days = args.native::<i32>(0);
        let count = args.native::<i32>(1);
        args.map(|row| days(row).checked_add(count(row)).map(Some).ok_or_else(out_of_range))
    }),
    ("date_format", Returns::Text, date_format),
    ("date_sequence", Returns::Dates, |args| {
        let [first, last] = [0, 1].map(|at| args.native::<i32>(at));
        let step = args.native::<IntervalMonthDayNano>(2);
        args.map(|row| {
            let first = first(row);
            let last = last(row);
            let step = step(row);
            let direction = (i64::from(step.months) * 28 + i64::from(step.days)).signum();
            if step.nanoseconds != 0 || direction == 0 || direction * (i64::from(last) - i64::from(first)) < 0 {
                return Err(Error::new(
                    "the step of a sequence of dates must be whole days or months, and lead to its end",
                ));
            }
            let nth = |count: i64| {
                Ok(i64::from(add_months(date(first)?.into(), count * i64::from(step.months))?.date().to_epoch_days())
                    + count * i64::from(step.days))
            };
            date(last)?;
            args.allowance.spend(last.abs_diff(first) as usize * size_of::<i32>(), "`sequence`")?;
            let days = (0..)
                .map(nth)
                .take_while(|day: &Result<i64>| !day.as_ref().is_ok_and(|day| direction * (day - i64::from(last)) > 0));
            days.map(|day| Ok(day? as i32)).collect::<Result<Vec<i32>>>().map(Some)
        })
    }),
    ("timestamp_micros", Returns::Timestamp, |args| {
        let micros = args.native::<i64>(0);
        args.map(|row| Some(micros(row)).filter(|it| INSTANTS.contains(it)).map(Some).ok_or_else(out_of_range))
    }),
    ("from_utc_timestamp", Returns::Timestamp, |args| {
        let micros = args.native::<i64>(0);
        let mut zone = args.prepared(1, zone);
        args.map(|row| Ok(Some(local(micros(row), &*zone(row)?)?.and_utc().timestamp_micros())))
    }),
    ("make_date", Returns::Date, |args| {
        let [year, month, day] = [0, 1, 2].map(|at| args.native::<i32>(at));
        args.map(|row| match NaiveDate::from_ymd_opt(year(row), month(row) as u32, day(row) as u32) {
            Some(date) => Ok(Some(date.to_epoch_days())),
            None => Err(Error::new(format!("{}-{}-{} is no date", year(row), month(row), day(row)))),
        })
    }),
    ("make_timestamp", Returns::Timestamp, |args| {
        let [days, hour, minute] = [0, 1, 2].map(|at| args.native::<i32>(at));
        let second = args.native::<f64>(3);
        let mut zone = args.prepared(4, zone);
        args.map(|row| {
            let start = date(days(row))?.and_hms_opt(hour(row) as u32, minute(row) as u32, 0);
            let start = if (0.0..=60.0).contains(&second(row)) { start } else { None };
            let start = start.ok_or_else(|| {
                Error::new(format!("{}:{}:{} is no time of day", hour(row), minute(row), second(row)))
            })?;
            Ok(Some(local_to_utc(start, &*zone(row)?) + (second(row) * 1e6).round() as i64))
        })
    }),
    ("months_between", Returns::Double, |args| {
        let [later, earlier] = [0, 1].map(|at| args.native::<i64>(at));
        args.map(|row| {
            // Spark counts the time that has passed since midnight, even if the clocks have changed.
            let seconds = |instant: i64| {
                let date = local(instant, &args.zone)?.date();
                let since_midnight = (instant - local_to_utc(date.into(), &args.zone)) / SECOND;
                Ok::<_, Error>(i64::from(date.day()) * 86_400 + since_midnight)
            };
            let difference = seconds(later(row))? - seconds(earlier(row))?;
            let [later, earlier] = [local(later(row), &args.zone)?, local(earlier(row), &args.zone)?];
            let is_last = |time: NaiveDateTime| time.day() == u32::from(time.num_days_in_month());
            let is_whole = later.day() == earlier.day() || (is_last(later) && is_last(earlier));
            let part = if is_whole { 0.0 } else { difference as f64 / (31.0 * 86_400.0) };
            Ok(Some((month_number(later) - month_number(earlier)) as f64 + part))
        })
    }),
    ("next_day", Returns::Date, |args| {
        let days = args.native::<i32>(0);
        let name = args.text(1);
        args.map(|row| {
            let by_two_letters = |day: &Weekday| day.to_string()[..2].eq_ignore_ascii_case(name(row));
            let wanted = name(row)
                .parse()
                .ok()
                .or_else(|| (0..7).filter_map(|day| Weekday::try_from(day).ok()).find(by_two_letters));
            let wanted: Weekday = wanted.ok_or_else(|| Error::new(format!("'{}' is no day of the week", name(row))))?;
            Ok(Some(days(row) + 1 + wanted.days_since(date(days(row))?.weekday().succ()) as i32))
        })
    }),
    ("parse_timestamp", Returns::Timestamp, |args| {
        let text = args.text(0);
        let mut pattern = args.prepared(1, DatePattern::for_parsing);
        // A pattern that cannot be used is an error even for the `try_` functions.
        if args.rows > 0 && args.array(1).0.is_valid(0) {
            pattern(0)?;
        }
        let mut parse = |row| {
            let instant = |(time, offset): (NaiveDateTime, Option<i64>)| match offset {
                Some(seconds) => time.and_utc().timestamp_micros() - seconds * SECOND,
                None => local_to_utc(time, &args.zone),
            };
            Ok::<_, Error>(pattern(row)?.parse(text(row)).map(instant).filter(|it| INSTANTS.contains(it)))
        };
        args.map(|row| match parse(row)? {
            Some(micros) => Ok(Some(micros)),
            None => Err(Error::new(format!("'{}' does not match the pattern '{}'", text(row), args.text(1)(row)))
                .with_help("use try_to_timestamp or try_to_date, which give NULL for such values")),
        })
    }),
    ("timestampadd", Returns::Timestamp, |args| {
        let mut unit = args.prepared(0, Unit::named);
        let count = args.native::<i64>(1);
        let micros = args.native::<i64>(2);
        args.map(|row| {
            let count = count(row);
            let start = micros(row);
            let end = match *unit(row)? {
                Unit::Months(months) => Some(move_on_calendar(start, count.saturating_mul(months), 0, &args.zone)?),
                Unit::Micros(size) if size >= DAY => {
                    Some(move_on_calendar(start, 0, count.saturating_mul(size / DAY), &args.zone)?)
                }
                Unit::Micros(size) => count.checked_mul(size).and_then(|step| start.checked_add(step)),
            };
            end.map(Some).ok_or_else(out_of_range)
        })
    }),
    ("timestampdiff", Returns::BigInt, timestampdiff),
    ("truncate", Returns::Timestamp, |args| {
        let unit = Unit::named(args.text(0)(0))?;
        let micros = args.native::<i64>(1);
        args.map(|row| {
            let time = local(micros(row), &args.zone)?;
            let start = match unit {
                Unit::Months(size) => {
                    time.date().with_day(1).and_then(|day| day.with_month0(time.month0() / size as u32 * size as u32))
                }
                Unit::Micros(size) if size > DAY => time.date().week(Weekday::Mon).checked_first_day(),
                Unit::Micros(DAY) => Some(time.date()),
                Unit::Micros(size) => {
                    return Ok(Some(micros(row) - time.and_utc().timestamp_micros().rem_euclid(size)));
                }
            };
            Ok(Some(local_to_utc(start.ok_or_else(out_of_range)?.into(), &args.zone)))
        })
    }),
    ("to_utc_timestamp", Returns::Timestamp, |args| {
        let micros = args.native::<i64>(0);
        let mut zone = args.prepared(1, zone);
        let wall = |row| DateTime::from_timestamp_micros(micros(row)).ok_or_else(out_of_range);
        args.map(|row| Ok(Some(local_to_utc(wall(row)?.naive_utc(), &*zone(row)?))))
    }),
];

pub fn out_of_range() -> Error {
    Error::new("overflow: a date or time is out of range")
}

fn date(days: i32) -> Result<NaiveDate> {
    NaiveDate::from_epoch_days(days).ok_or_else(out_of_range)
}

fn month_number(time: NaiveDateTime) -> i64 {
    i64::from(time.year()) * 12 + i64::from(time.month())
}

enum Unit {
    Months(i64),
    Micros(i64),
}

impl Unit {
    fn named(name: &str) -> Result<Self> {
        Ok(match name.to_lowercase().as_str() {
            "year" => Self::Months(12),
            "quarter" => Self::Months(3),
            "month" => Self::Months(1),
            "week" => Self::Micros(7 * DAY),
            "day" | "dayofyear" => Self::Micros(DAY),
            "hour" => Self::Micros(HOUR),
            "minute" => Self::Micros(60 * SECOND),
            "second" => Self::Micros(SECOND),
            "millisecond" => Self::Micros(1000),
            "microsecond" => Self::Micros(1),
            _ => return Err(Error::new(format!("`{name}` is no unit of time"))),
        })
    }
}

fn timestampdiff(args: &Args) -> Result<ArrayRef> {
    let mut unit = args.prepared(0, Unit::named);
    let [start, end] = [1, 2].map(|at| args.native::<i64>(at));
    args.map(|row| {
        let start = local(start(row), &args.zone)?;
        let end = local(end(row), &args.zone)?;
        Ok(Some(match *unit(row)? {
            Unit::Micros(size) => (end - start).num_microseconds().ok_or_else(out_of_range)? / size,
            Unit::Months(size) => {
                let months = month_number(end) - month_number(start);
                let rest = (end.day(), end.time()).cmp(&(start.day(), start.time())) as i64;
                (months - if rest == -months.signum() { months.signum() } else { 0 }) / size
            }
        }))
    })
}

/// Neighbouring rows mostly print the same, so each run of them is printed once.
fn date_format(args: &Args) -> Result<ArrayRef> {
    let times = args.array(0).0;
    let (patterns, is_constant) = args.array(1);
    let print = |times: &Args| {
        let micros = times.native::<i64>(0);
        let mut pattern = args.prepared(1, DatePattern::for_printing);
        times.map(|row| {
            let text = pattern(row)?.print(in_zone(micros(row), &args.zone)?);
            args.allowance.spend(text.len(), "`date_format`")?;
            Ok(Some(text))
        })
    };
    if !is_constant || patterns.is_null(0) || times.null_count() > 0 || args.text(1)(0).contains('S') {
        return print(args);
    }
    let micros = args.native::<i64>(0);
    let mut firsts = Vec::new();
    let mut last = None;
    let run = |row: usize| {
        let second = Some(micros(row).div_euclid(SECOND));
        firsts.extend((std::mem::replace(&mut last, second) != second).then_some(row as u32));
        firsts.len() as u32 - 1
    };
    let runs = UInt32Array::from_iter_values((0..args.rows).map(run));
    Ok(take(&print(&args.of(take(times, &UInt32Array::from(firsts), None)?, args.returns))?, &runs, None)?)
}
