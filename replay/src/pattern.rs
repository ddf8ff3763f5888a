//! Times that are neither ISO 8601 nor a count since 1970, such as `01/25/2025 10:00:00 AM` or `20250125100000`.
//!
//! Such a time is matched with a `strftime` pattern, by which its replacement can be written the same way.

use chrono::format::{Parsed, StrftimeItems, parse_and_remainder};
use chrono::{DateTime, Datelike, FixedOffset, NaiveDate};

const SECOND: i64 = 1_000_000;
pub const DAY: i64 = 86_400 * SECOND;

const MONTH_FIRST: [&str; 4] = ["%m/%d/%Y", "%m/%d/%y", "%m-%d-%Y", "%m-%d-%y"];
const DAY_FIRST: [&str; 4] = ["%d/%m/%Y", "%d/%m/%y", "%d-%m-%Y", "%d-%m-%y"];

/// The last two are for logs that leave out the year, or the whole date.
const OTHER_DATES: [&str; 20] = [
    "%Y-%m-%d",
    "%Y/%m/%d",
    "%Y.%m.%d",
    "%Y%m%d",
    "%d.%m.%Y",
    "%d.%m.%y",
    "%d-%b-%Y",
    "%d-%b-%y",
    "%d/%b/%Y",
    "%d %b %Y",
    "%d %B %Y",
    "%d. %B %Y",
    "%b %d, %Y",
    "%B %d, %Y",
    "%b %d %Y",
    "%B %d %Y",
    "%a, %d %b %Y",
    "%A, %B %d, %Y",
    "%b %d",
    "",
];
const SEPARATORS: [&str; 6] = [" ", "T", ", ", ":", "-", "_"];
const CLOCKS: [&str; 7] =
    ["%H:%M:%S%.f", "%H:%M:%S,%3f", "%H:%M", "%I:%M:%S%.f %p", "%I:%M %p", "%H%M%S%.f", "%H.%M.%S%.f"];
const ZONES: [&str; 4] = ["", "Z", " UTC", " GMT"];

/// Times in digits alone, by how many those are.
const COMPACT: [(usize, &str); 5] =
    [(8, "%Y%m%d"), (10, "%Y%m%d%H"), (12, "%Y%m%d%H%M"), (14, "%Y%m%d%H%M%S%.f"), (17, "%Y%m%d%H%M%S%3f")];

/// Digits that would be a date outside these years are a count since 1970.
const COMPACT_YEARS: std::ops::Range<i32> = 1900..2200;

/// For a time with no year. It is a leap year, so that every day is in it.
const ANY_YEAR: i64 = 2000;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum DayOrder {
    MonthFirst,
    DayFirst,
}

#[derive(Clone, Debug)]
pub struct Pattern(String);

impl Pattern {
    /// The pattern of `text`, if it is digits that spell a date.
    pub fn compact(text: &str) -> Option<Self> {
        let digits = text.bytes().take_while(u8::is_ascii_digit).count();
        let pattern = Self(COMPACT.iter().find(|(count, _)| *count == digits)?.1.to_owned());
        let year = pattern.parse(text)?.year();
        COMPACT_YEARS.contains(&year).then_some(pattern)
    }

    /// The pattern of `text`, which is no number.
    pub fn find(text: &str, order: DayOrder) -> Option<Self> {
        let starts_text =
            |pattern: &str| parse_and_remainder(&mut Parsed::new(), text, StrftimeItems::new(pattern)).is_ok();
        let numeric = if order == DayOrder::DayFirst { DAY_FIRST } else { MONTH_FIRST };
        let gap_before_offset = if text.contains(" +") || text.contains(" -") { " " } else { "" };
        let mut candidates = Vec::new();
        for date in numeric.into_iter().chain(OTHER_DATES).filter(|date| starts_text(date)) {
            let separators = if date.is_empty() { &[""][..] } else { &SEPARATORS };
            if !date.is_empty() {
                candidates.push(date.to_owned());
            }
            let times = separators.iter().flat_map(|gap| CLOCKS.map(|clock| format!("{date}{gap}{clock}")));
            for time in times.filter(|time| starts_text(time)) {
                candidates.extend(ZONES.map(|zone| format!("{time}{zone}")));
                candidates.push(format!("{time}{gap_before_offset}%z"));
            }
        }
        candidates.into_iter().map(Self).find(|pattern| pattern.parse(text).is_some())
    }

    /// A time that states no offset is taken to be in UTC.
    pub fn parse(&self, text: &str) -> Option<DateTime<FixedOffset>> {
        let mut parsed = Parsed::new();
        chrono::format::parse(&mut parsed, text, StrftimeItems::new(&self.0)).ok()?;
        // `%Y` takes any number of digits, so it would read the year of `01/25/25` as 25.
        if parsed.year().is_some_and(|year| year < 1000 && !text.contains(&format!("{year:04}"))) {
            return None;
        }
        if parsed.year().is_none() && parsed.year_mod_100().is_none() {
            parsed.set_year(ANY_YEAR).ok()?;
        }
        if parsed.day().is_none() {
            parsed.set_ordinal(1).ok()?;
        }
        if parsed.hour_mod_12().is_none() {
            parsed.set_hour(0).ok()?;
        }
        if parsed.minute().is_none() {
            parsed.set_minute(0).ok()?;
        }
        if parsed.offset().is_none() {
            parsed.set_offset(0).ok()?;
        }
        parsed.to_datetime().ok()
    }

    /// The smallest step that it can show, in microseconds, where `text` is an example of it.
    pub fn unit(&self, text: &str) -> i64 {
        let has = |part: &str| self.0.contains(part);
        if has("%3f") {
            1000
        } else if has("%S") {
            10_i64.pow(6_u32.saturating_sub(self.fraction_digits(text) as u32))
        } else if has("%M") {
            60 * SECOND
        } else if has("%H") {
            3600 * SECOND
        } else {
            DAY
        }
    }

    fn fraction_digits(&self, text: &str) -> usize {
        let Some((before, _)) = self.0.split_once("%.f") else { return 0 };
        let rest = parse_and_remainder(&mut Parsed::new(), text, StrftimeItems::new(before)).unwrap_or_default();
        rest.strip_prefix('.').map_or(0, |rest| rest.bytes().take_while(u8::is_ascii_digit).count())
    }

    /// `micros` in the style of `old`, and at its offset.
    pub fn format(&self, micros: i64, old: &str) -> Option<String> {
        let time = DateTime::from_timestamp_micros(micros)?.with_timezone(self.parse(old)?.offset());
        let fraction = match self.fraction_digits(old) {
            0 => String::new(),
            digits => format!(".{:0<digits$.digits$}", format!("{:09}", time.timestamp_subsec_nanos())),
        };
        let has_colon = old.bytes().nth_back(2) == Some(b':');
        let pattern = self.0.replace("%.f", &fraction).replace("%z", if has_colon { "%:z" } else { "%z" });
        Some(time.format(&pattern).to_string())
    }

    /// Whether its day and month could be taken for each other.
    pub fn has_day_order(&self) -> bool {
        MONTH_FIRST.iter().chain(&DAY_FIRST).any(|date| self.0.starts_with(date))
    }
}

/// What a column of times has shown of its [`DayOrder`].
#[derive(Default)]
pub struct DayOrderEvidence {
    /// The last date as it was written.
    last_text: Vec<u8>,
    /// The first date that could be read both ways: with the month first, and with the day.
    first: Option<[NaiveDate; 2]>,
    /// The order in which the dates lie closer together.
    likely: Option<DayOrder>,
    proved: Option<DayOrder>,
    /// How many rows have been seen, not counting those of the one date that has been read so far.
    rows: usize,
}

impl DayOrderEvidence {
    /// How far proof is looked for.
    const MAX_ROWS: usize = 1000;

    /// Takes the time of the next row, and gives whether that is enough.
    pub fn weigh(&mut self, time: &[u8]) -> bool {
        let date = time.split(|byte| b" T,:_".contains(byte)).next().unwrap_or_default();
        let is_repeat = date == self.last_text;
        if !is_repeat {
            self.last_text = date.to_vec();
            self.weigh_date(str::from_utf8(date).unwrap_or_default());
        }
        if !is_repeat || self.first.is_none() || self.likely.is_some() {
            self.rows += 1;
        }
        self.proved.is_some() || self.rows >= Self::MAX_ROWS
    }

    fn weigh_date(&mut self, date: &str) {
        let read = |patterns: [&str; 4]| {
            patterns.into_iter().find_map(|it| Pattern(it.to_owned()).parse(date)).map(|it| it.date_naive())
        };
        match (read(MONTH_FIRST), read(DAY_FIRST)) {
            (None, None) => {}
            (Some(_), None) => self.proved = Some(DayOrder::MonthFirst),
            (None, Some(_)) => self.proved = Some(DayOrder::DayFirst),
            (Some(month_first), Some(day_first)) => {
                let first = *self.first.get_or_insert([month_first, day_first]);
                let closer = match (month_first - first[0]).abs().cmp(&(day_first - first[1]).abs()) {
                    std::cmp::Ordering::Less => Some(DayOrder::MonthFirst),
                    std::cmp::Ordering::Equal => None,
                    std::cmp::Ordering::Greater => Some(DayOrder::DayFirst),
                };
                self.likely = self.likely.or(closer);
            }
        }
    }

    pub fn order(&self) -> Option<DayOrder> {
        self.proved.or(self.likely)
    }
}
