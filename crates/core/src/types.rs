//! The Arrow types behind SQL's, and their names in messages.

use std::sync::Arc;

use arrow::array::timezone::Tz;
use arrow::datatypes::{DataType, TimeUnit};
use chrono::{DateTime, Datelike, FixedOffset};

/// The time zone of a session until `SET TIME ZONE`.
pub const UTC: &str = "+00:00";

/// A second, in microseconds.
pub const SECOND: i64 = 1_000_000;
/// An hour, in microseconds.
pub const HOUR: i64 = 3600 * SECOND;
/// A day of 24 hours, in microseconds.
pub const DAY: i64 = 24 * HOUR;

/// The times that can be written down in any zone: about 262,000 years either way.
pub const INSTANTS: std::ops::RangeInclusive<i64> = -95_000_000 * DAY..=95_000_000 * DAY;

/// The type of an instant in microseconds, shown and taken apart in `zone`.
pub fn timestamp(zone: &Arc<str>) -> DataType {
    DataType::Timestamp(TimeUnit::Microsecond, Some(zone.clone()))
}

/// An instant with the offset that `zone` has then. Arrow's own conversions know no daylight saving time after 2099.
pub fn in_zone(micros: i64, zone: &Tz) -> Option<DateTime<FixedOffset>> {
    let time = DateTime::from_timestamp_micros(micros).filter(|time| time.year().abs() < 262_000)?;
    Some(time.with_timezone(&weir_decode::TimeParser::offset_at(time.naive_utc(), zone)))
}

/// The wall clock, in microseconds since 1970.
pub fn now() -> i64 {
    chrono::Utc::now().timestamp_micros()
}

/// A number of seconds for a message: `31 s`, or `3days 4h` once that would be hard to read.
pub fn readable_seconds(seconds: u64) -> String {
    if seconds < 120 {
        return format!("{seconds} s");
    }
    humantime::format_duration(std::time::Duration::from_secs(seconds)).to_string()
}

/// A type as SQL spells it.
pub fn sql_name(data_type: &DataType) -> String {
    let name = match data_type {
        DataType::Null => "VOID",
        DataType::Boolean => "BOOLEAN",
        DataType::Int8 => "TINYINT",
        DataType::Int16 | DataType::UInt8 => "SMALLINT",
        DataType::Int32 | DataType::UInt16 => "INT",
        DataType::Int64 | DataType::UInt32 | DataType::UInt64 => "BIGINT",
        DataType::Float32 | DataType::Float16 => "FLOAT",
        DataType::Float64 => "DOUBLE",
        DataType::Utf8 | DataType::Utf8View | DataType::LargeUtf8 => "STRING",
        DataType::Binary | DataType::BinaryView | DataType::LargeBinary | DataType::FixedSizeBinary(_) => "BINARY",
        DataType::Date32 | DataType::Date64 => "DATE",
        DataType::Timestamp(_, Some(_)) => "TIMESTAMP",
        DataType::Timestamp(_, None) => "TIMESTAMP_NTZ",
        DataType::Interval(_) | DataType::Duration(_) => "INTERVAL",
        DataType::Decimal128(precision, scale) => return format!("DECIMAL({precision},{scale})"),
        DataType::List(item) | DataType::LargeList(item) => return format!("ARRAY<{}>", sql_name(item.data_type())),
        DataType::Struct(fields) => {
            let fields =
                fields.iter().map(|field| format!("{}: {}", sql_identifier(field.name()), sql_name(field.data_type())));
            return format!("STRUCT<{}>", fields.collect::<Vec<_>>().join(", "));
        }
        DataType::Map(entry, _) => match entry.data_type() {
            DataType::Struct(pair) => {
                return format!("MAP<{}, {}>", sql_name(pair[0].data_type()), sql_name(pair[1].data_type()));
            }
            other => return other.to_string(),
        },
        other => return other.to_string(),
    };
    name.to_owned()
}

/// A name as SQL spells it: in backticks, if it needs them.
pub fn sql_identifier(name: &str) -> String {
    let has_plain_letters = name.chars().all(|letter| letter.is_ascii_alphanumeric() || letter == '_');
    if has_plain_letters && name.starts_with(|letter: char| !letter.is_ascii_digit()) {
        name.to_owned()
    } else {
        format!("`{}`", name.replace('`', "``"))
    }
}

/// A time zone such as `Europe/Berlin` or `+02:00`, under the name that Arrow knows it by.
pub fn parse_zone(name: &str) -> crate::Result<Arc<str>> {
    let offset = name.strip_prefix("UTC").or(name.strip_prefix("GMT")).unwrap_or(name);
    let zone = match offset.as_bytes() {
        [] | b"Z" => UTC.to_owned(),
        [sign @ (b'+' | b'-'), hour] => format!("{}0{}:00", char::from(*sign), char::from(*hour)),
        _ => offset.to_owned(),
    };
    match zone.parse::<Tz>() {
        Ok(_) => Ok(zone.into()),
        Err(_) => Err(crate::Error::unknown("time zone", name, chrono_tz::TZ_VARIANTS.iter().map(|zone| zone.name()))),
    }
}

/// Text as a SQL literal.
pub fn sql_string(text: &str) -> String {
    format!("'{}'", text.replace('\\', "\\\\").replace('\'', "\\'").replace('\t', "\\t").replace('\n', "\\n"))
}
