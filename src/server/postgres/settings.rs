//! PostgreSQL's settings, by list. Each is applied, or takes only the values under which PostgreSQL behaves as weir
//! does. Any other setting is refused.

use std::collections::BTreeMap;
use std::time::Duration;

use pgwire::error::PgWireResult;

use super::login::VERSION;
use super::{failure, zone};

pub const TIME_ZONE: &str = "TimeZone";
pub const SEARCH_PATH: &str = "search_path";
pub const STATEMENT_TIMEOUT: &str = "statement_timeout";
pub const IDLE_TIMEOUT: &str = "idle_session_timeout";
pub const IDLE_IN_TRANSACTION_TIMEOUT: &str = "idle_in_transaction_session_timeout";
pub const READ_ONLY: &str = "transaction_read_only";
pub const DEFAULT_READ_ONLY: &str = "default_transaction_read_only";
pub const ISOLATION: &str = "transaction_isolation";
pub const DEFAULT_ISOLATION: &str = "default_transaction_isolation";
pub const INTERVAL_STYLE: &str = "IntervalStyle";
pub const MIN_MESSAGES: &str = "client_min_messages";
pub const IS_SUPERUSER: &str = "is_superuser";
pub const USER: &str = "session_authorization";

/// Values by the names of their settings.
pub type Values = BTreeMap<&'static str, String>;

const MAX_VALUE_BYTES: usize = 1000;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Accepts {
    /// The setting states a fact about the server, and cannot be changed.
    Nothing,
    Anything,
    Boolean,
    /// Milliseconds, or a number and a unit.
    Time,
    Zone,
    Encoding,
    DateStyle,
    OneOf(&'static [&'static str]),
}

#[derive(Debug, PartialEq)]
pub struct Setting {
    pub name: &'static str,
    pub default: &'static str,
    accepts: Accepts,
}

const fn setting(name: &'static str, default: &'static str, accepts: Accepts) -> Setting {
    Setting { name, default, accepts }
}

const ON: Accepts = Accepts::OneOf(&["on"]);
const OFF: Accepts = Accepts::OneOf(&["off"]);

/// Each query sees the tables as they are when it runs, which is all that these promise.
const ISOLATION_LEVELS: Accepts = Accepts::OneOf(&["read committed", "read uncommitted"]);

const MESSAGE_LEVELS: Accepts = Accepts::OneOf(&[
    "debug5", "debug4", "debug3", "debug2", "debug1", "debug", "log", "info", "notice", "warning", "error",
]);

static SETTINGS: &[Setting] = &[
    setting(TIME_ZONE, "UTC", Accepts::Zone),
    setting(SEARCH_PATH, "public", Accepts::Anything),
    setting(STATEMENT_TIMEOUT, "0", Accepts::Time),
    setting(IDLE_TIMEOUT, "0", Accepts::Time),
    setting(IDLE_IN_TRANSACTION_TIMEOUT, "0", Accepts::Time),
    setting(READ_ONLY, "off", Accepts::Boolean),
    setting(DEFAULT_READ_ONLY, "off", Accepts::Boolean),
    setting(INTERVAL_STYLE, "postgres", Accepts::OneOf(&["postgres", "iso_8601"])),
    setting(MIN_MESSAGES, "notice", MESSAGE_LEVELS),
    setting("application_name", "", Accepts::Anything),
    // What weir always does.
    setting(ISOLATION, "read committed", ISOLATION_LEVELS),
    setting(DEFAULT_ISOLATION, "read committed", ISOLATION_LEVELS),
    setting("client_encoding", "UTF8", Accepts::Encoding),
    setting("DateStyle", "ISO, MDY", Accepts::DateStyle),
    setting("extra_float_digits", "1", Accepts::OneOf(&["1", "2", "3"])),
    setting("bytea_output", "hex", Accepts::OneOf(&["hex"])),
    setting("standard_conforming_strings", "on", ON),
    setting("transform_null_equals", "off", OFF),
    // What tunes a part of PostgreSQL that weir does not have, and changes no answer.
    setting("lock_timeout", "0", Accepts::Time),
    setting("synchronous_commit", "on", Accepts::Anything),
    setting("work_mem", "4MB", Accepts::Anything),
    setting("maintenance_work_mem", "64MB", Accepts::Anything),
    setting("max_parallel_workers_per_gather", "2", Accepts::Anything),
    setting("random_page_cost", "4", Accepts::Anything),
    setting("plan_cache_mode", "auto", Accepts::Anything),
    setting("jit", "off", Accepts::Boolean),
    setting("geqo", "on", Accepts::Boolean),
    setting("enable_seqscan", "on", Accepts::Boolean),
    setting("enable_nestloop", "on", Accepts::Boolean),
    setting("enable_hashjoin", "on", Accepts::Boolean),
    setting("enable_mergejoin", "on", Accepts::Boolean),
    setting("synchronize_seqscans", "on", Accepts::Boolean),
    setting("row_security", "on", Accepts::Boolean),
    setting("check_function_bodies", "on", Accepts::Boolean),
    setting("escape_string_warning", "on", Accepts::Boolean),
    setting("lc_messages", "C", Accepts::Anything),
    setting("lc_monetary", "C", Accepts::Anything),
    // Facts.
    setting("server_version", VERSION, Accepts::Nothing),
    setting("server_version_num", "160006", Accepts::Nothing),
    setting("server_encoding", "UTF8", Accepts::Nothing),
    setting("integer_datetimes", "on", Accepts::Nothing),
    setting("in_hot_standby", "off", Accepts::Nothing),
    setting("max_identifier_length", "63", Accepts::Nothing),
    setting(IS_SUPERUSER, "off", Accepts::Nothing),
    setting(USER, "", Accepts::Nothing),
];

/// The settings that a client is told at its login, and whenever they change.
pub const REPORTED: [&str; 14] = [
    TIME_ZONE,
    SEARCH_PATH,
    DEFAULT_READ_ONLY,
    INTERVAL_STYLE,
    IS_SUPERUSER,
    USER,
    "application_name",
    "client_encoding",
    "DateStyle",
    "standard_conforming_strings",
    "server_version",
    "server_encoding",
    "integer_datetimes",
    "in_hot_standby",
];

impl Setting {
    pub fn find(name: &str) -> Option<&'static Self> {
        SETTINGS.iter().find(|setting| setting.name.eq_ignore_ascii_case(name))
    }

    pub fn named(name: &str) -> PgWireResult<&'static Self> {
        Self::find(name)
            .ok_or_else(|| failure("42704", format!("weir has no setting \"{name:.100}\"")).hint("leave it out").into())
    }

    /// The value that `written` stands for, as `SHOW` gives it.
    pub fn parse(&self, written: &str) -> PgWireResult<String> {
        let lower = written.trim().to_lowercase();
        let boolean = match &*lower {
            "on" | "true" | "t" | "yes" | "y" | "1" => Some("on".to_owned()),
            "off" | "false" | "f" | "no" | "n" | "0" => Some("off".to_owned()),
            _ => None,
        };
        let (value, wanted) = match self.accepts {
            Accepts::Nothing => return Err(failure("55P02", format!("{} cannot be changed", self.name)).into()),
            Accepts::Anything => (Some(written.to_owned()), format!("at most {MAX_VALUE_BYTES} bytes")),
            Accepts::Boolean => (boolean, "on or off".to_owned()),
            Accepts::Time => (parse_time(&lower).map(time_text), "milliseconds, or a time such as '30s'".to_owned()),
            Accepts::Zone => (zone::canonical(written.trim()), "a zone such as 'Europe/Oslo'".to_owned()),
            Accepts::Encoding => (encoding(&lower), "UTF8".to_owned()),
            Accepts::DateStyle => (date_style(&lower), "ISO".to_owned()),
            Accepts::OneOf(choices) => {
                let chosen = [Some(lower), boolean].into_iter().flatten().find(|it| choices.contains(&it.as_str()));
                (chosen, choices.join(" or "))
            }
        };
        value.filter(|value| value.len() <= MAX_VALUE_BYTES).ok_or_else(|| {
            failure("22023", format!("{} cannot be \"{written:.100}\" here", self.name))
                .hint(format!("give {wanted}"))
                .into()
        })
    }
}

/// With `SQL_ASCII` a client asks for the server's bytes as they are.
fn encoding(name: &str) -> Option<String> {
    match name.trim_matches('\'') {
        "utf8" | "utf-8" | "utf_8" | "unicode" => Some("UTF8".to_owned()),
        "sql_ascii" => Some("SQL_ASCII".to_owned()),
        _ => None,
    }
}

/// Dates are read and written with the year first, so the order of day and month is only remembered.
fn date_style(written: &str) -> Option<String> {
    let mut order = "MDY";
    for part in written.split([',', ' ']) {
        match part {
            "" | "iso" | "mdy" | "us" => {}
            "dmy" | "european" => order = "DMY",
            "ymd" => order = "YMD",
            _ => return None,
        }
    }
    Some(format!("ISO, {order}"))
}

const TIME_UNITS: [(&str, u64); 5] = [("d", 86_400_000), ("h", 3_600_000), ("min", 60_000), ("s", 1000), ("ms", 1)];

pub fn parse_time(text: &str) -> Option<Duration> {
    let (number, unit) = text.split_at(text.find(char::is_alphabetic).unwrap_or(text.len()));
    let (_, size) = TIME_UNITS.iter().find(|(name, _)| *name == unit || (unit.is_empty() && *name == "ms"))?;
    let millis = number.trim().parse::<f64>().ok()? * *size as f64;
    (0.0..=f64::from(i32::MAX)).contains(&millis).then(|| Duration::from_millis(millis.round() as u64))
}

pub fn time_text(time: Duration) -> String {
    let millis = time.as_millis() as u64;
    match TIME_UNITS.iter().find(|(_, size)| millis > 0 && millis.is_multiple_of(*size)) {
        Some((unit, size)) => format!("{}{unit}", millis / size),
        None => "0".to_owned(),
    }
}

/// The settings among the parameters of a login, with those in its `options`, such as `-c search_path=shop`.
pub fn of_login(parameters: &BTreeMap<String, String>) -> PgWireResult<Values> {
    let mut pairs = Vec::new();
    let mut words = words(parameters.get("options").map_or("", String::as_str)).into_iter();
    while let Some(word) = words.next() {
        let assignment = match word.strip_prefix("-c").or(word.strip_prefix("--")) {
            Some("") => words.next(),
            joined => joined.map(str::to_owned),
        };
        let Some((name, value)) = assignment.as_deref().and_then(|it| it.split_once('=')) else {
            return Err(failure("42601", format!("the option \"{word}\" is not -c name=value")).into());
        };
        pairs.push((name.replace('-', "_"), value.to_owned()));
    }
    let is_setting = |name: &str| !["user", "database", "options"].contains(&name) && !name.starts_with("_pq_.");
    pairs.extend(parameters.clone().into_iter().filter(|(name, _)| is_setting(name)));
    let mut values = Values::new();
    for (name, value) in pairs {
        let setting = Setting::named(&name)?;
        values.insert(setting.name, setting.parse(&value)?);
    }
    Ok(values)
}

/// Splits at spaces that have no backslash before them.
fn words(options: &str) -> Vec<String> {
    let mut words = Vec::new();
    let mut word = String::new();
    let mut letters = options.chars();
    while let Some(letter) = letters.next() {
        match letter {
            '\\' => word.extend(letters.next()),
            _ if letter.is_whitespace() => words.push(std::mem::take(&mut word)),
            _ => word.push(letter),
        }
    }
    words.push(word);
    words.retain(|word| !word.is_empty());
    words
}
