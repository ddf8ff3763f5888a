//! Time zones as PostgreSQL spells them. A bare number counts hours east of Greenwich, but `+02:00` and `UTC+2` are
//! POSIX's, and count west.

use crate::types::UTC;

const MAX_OFFSET_MINUTES: i32 = 18 * 60;

/// The setting's value for what a client has written.
pub fn canonical(written: &str) -> Option<String> {
    if let Some(zone) = chrono_tz::TZ_VARIANTS.iter().find(|zone| zone.name().eq_ignore_ascii_case(written)) {
        return Some(zone.name().to_owned());
    }
    if let Ok(hours) = written.parse::<f64>() {
        return if hours.is_finite() { of_offset((hours * 60.0).round() as i32) } else { None };
    }
    of_offset(-minutes(posix_offset(written))?)
}

/// The setting's value for `INTERVAL '+02:00'`, or for a fixed zone of weir's.
pub fn of_interval(offset: &str) -> Option<String> {
    of_offset(minutes(offset)?)
}

/// The setting's value for a zone of weir's.
pub fn from_weir(zone: &str) -> String {
    of_interval(zone).unwrap_or_else(|| zone.to_owned())
}

/// weir's name for a value of the setting.
pub fn to_weir(value: &str) -> String {
    match value.strip_prefix('<').and_then(|rest| rest.split_once('>')) {
        Some((east, _)) if east.contains(':') => east.to_owned(),
        Some((east, _)) => format!("{east}:00"),
        None if value == "UTC" => UTC.to_owned(),
        None => value.to_owned(),
    }
}

/// What follows the abbreviation in `GMT-09:00` or `<+09>-09`.
fn posix_offset(zone: &str) -> &str {
    match zone.split_once('>') {
        Some((_, offset)) => offset,
        None => zone.trim_start_matches(|letter: char| letter.is_ascii_alphabetic()),
    }
}

/// The signed minutes of `2`, `+02` or `-03:30`.
fn minutes(offset: &str) -> Option<i32> {
    let (hours, minutes) = offset.split_once(':').unwrap_or((offset, "0"));
    let minutes = minutes.parse::<u8>().ok().filter(|&minutes| minutes < 60)?;
    let size = i32::from(hours.parse::<i8>().ok()?).abs() * 60 + i32::from(minutes);
    Some(if hours.starts_with('-') { -size } else { size })
}

fn of_offset(minutes_east: i32) -> Option<String> {
    if !(-MAX_OFFSET_MINUTES..=MAX_OFFSET_MINUTES).contains(&minutes_east) {
        return None;
    }
    let size = match (minutes_east.abs() / 60, minutes_east.abs() % 60) {
        (0, 0) => return Some("UTC".to_owned()),
        (hours, 0) => format!("{hours:02}"),
        (hours, minutes) => format!("{hours:02}:{minutes:02}"),
    };
    Some(if minutes_east > 0 { format!("<+{size}>-{size}") } else { format!("<-{size}>+{size}") })
}
