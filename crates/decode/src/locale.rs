//! Numbers and dates as people spell them: `1.234,50`, `14/03/2025`, `3 Jan 2025 1:05 PM`.
//!
//! `1,234` and `01/02/2025` mean different things in the two [`Locale`]s. Such a value is a misfit until its column's
//! locale is known, which other values prove or an option gives.

use std::borrow::Cow;

use chrono::{Month, NaiveDate, Weekday};

use crate::time::{Cursor, Hours, WallTime, parse_clock, parse_iso};

/// The two ways to write numbers and dates.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Locale {
    /// A decimal point, and the month before the day.
    American,
    /// A decimal comma, and the day before the month.
    European,
}

/// What is known of a column's locale.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum ColumnLocale {
    /// A point is taken for a decimal point. Any other value must mean one thing only.
    #[default]
    Presumed,
    /// A value must mean the same in both locales.
    Undecided,
    /// The column has this locale.
    Known(Locale),
    /// Values are as programs write them: numbers have a point and no other mark, and dates start with the year.
    Plain,
}

impl ColumnLocale {
    /// Whether a point in a number is a decimal point.
    pub(crate) fn has_point(self) -> bool {
        matches!(self, Self::Presumed | Self::Plain | Self::Known(Locale::American))
    }

    /// The value of the number `text`, by `parse`, which knows only plain numbers.
    pub(crate) fn number<V: PartialEq>(self, text: &[u8], parse: impl Fn(&[u8]) -> Option<V>) -> Option<V> {
        let read = |locale| parse(&plain_number(text, locale)?);
        match self {
            Self::Plain => parse(text),
            Self::Known(locale) => read(locale),
            Self::Presumed if !text.contains(&b',') => read(Locale::American),
            Self::Presumed => {
                let value = read(Locale::American)?;
                read(Locale::European).is_none().then_some(value)
            }
            Self::Undecided if !text.iter().any(u8::is_ascii_digit) => read(Locale::American),
            Self::Undecided => read(Locale::American).filter(|value| read(Locale::European).as_ref() == Some(value)),
        }
    }

    pub(crate) fn time(self, text: &[u8]) -> Option<WallTime> {
        match self {
            Self::Plain => parse_iso(text),
            Self::Known(locale) => parse_spelled(text, locale),
            Self::Presumed | Self::Undecided => {
                let time = parse_spelled(text, Locale::American)?;
                (parse_spelled(text, Locale::European) == Some(time)).then_some(time)
            }
        }
    }
}

/// What one value says of its column's locale.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum LocaleEvidence {
    /// The text is no such value in either locale.
    Neither,
    /// The value means the same in both locales.
    Either,
    /// The text is a value in this locale alone.
    Only(Locale),
    /// The text is a different value in each locale.
    Ambiguous,
}

impl LocaleEvidence {
    fn of<V: PartialEq>(read: impl Fn(Locale) -> Option<V>) -> Self {
        match (read(Locale::American), read(Locale::European)) {
            (None, None) => Self::Neither,
            (Some(_), None) => Self::Only(Locale::American),
            (None, Some(_)) => Self::Only(Locale::European),
            (one, other) if one == other => Self::Either,
            _ => Self::Ambiguous,
        }
    }

    /// What `text` shows when it is read as a number.
    pub fn of_number(text: &[u8]) -> Self {
        Self::of(|locale| spelled_number(text, locale).map(f64::to_bits))
    }

    /// What `text` shows when it is read as a date or timestamp.
    pub fn of_time(text: &[u8]) -> Self {
        Self::of(|locale| parse_spelled(text, locale))
    }

    /// The locale that the value proves.
    pub fn proof(self) -> Option<Locale> {
        if let Self::Only(locale) = self { Some(locale) } else { None }
    }
}

/// The number that `text` is in a `locale`.
pub fn spelled_number(text: &[u8], locale: Locale) -> Option<f64> {
    crate::parse_float(&plain_number(text, locale)?)
}

/// Whether digits are a code that a number would not preserve, such as `0042` or a telephone number.
#[inline]
pub fn is_code(text: &[u8]) -> bool {
    match text {
        [b'0', b'0'..=b'9', ..] => true,
        [b'+', digits @ ..] => digits.len() >= 10 && digits.iter().all(u8::is_ascii_digit),
        _ => false,
    }
}

/// `text` with a decimal point, and no marks between its thousands. `None` if such a mark is misplaced.
fn plain_number(text: &[u8], locale: Locale) -> Option<Cow<'_, [u8]>> {
    let (point, group) = if locale == Locale::American { (b'.', ",") } else { (b',', ".") };
    if text.iter().all(|&byte| byte.is_ascii_alphanumeric() || b"+-".contains(&byte) || (byte, point) == (b'.', b'.')) {
        return Some(Cow::Borrowed(text));
    }
    let mut plain = Vec::with_capacity(text.len());
    let mut text = Cursor(text);
    plain.extend(if text.skip("\u{2212}") { Some(b'-') } else { text.take(b"+-") });
    let first = text.run(u8::is_ascii_digit);
    plain.extend_from_slice(first);
    if let Some(mark) = [group, "'", "\u{2019}", " ", "\u{a0}", "\u{202f}"].into_iter().find(|mark| text.skip(mark)) {
        let mut groups = vec![text.run(u8::is_ascii_digit)];
        while text.skip(mark) {
            groups.push(text.run(u8::is_ascii_digit));
        }
        let (last, middle) = groups.split_last()?;
        let all_have = |size: usize| first.len() <= size && middle.iter().all(|group| group.len() == size);
        // In India, the groups before the last have two digits.
        if matches!(first, [] | [b'0', ..]) || last.len() != 3 || !(all_have(3) || (mark == "," && all_have(2))) {
            return None;
        }
        for group in groups {
            plain.extend_from_slice(group);
        }
    }
    if text.take(&[point]).is_some() {
        plain.push(b'.');
    }
    plain.extend_from_slice(text.0);
    (!text.0.contains(&b'.')).then_some(Cow::Owned(plain))
}

/// The date or timestamp that `text` is in a `locale`. A year must have four digits.
fn parse_spelled(text: &[u8], locale: Locale) -> Option<WallTime> {
    if let Some(time) = parse_iso(text) {
        return Some(time);
    }
    let mut text = Cursor(text);
    let date = take_date(&mut text, locale)?;
    if text.0.is_empty() {
        return Some(WallTime::midnight(date));
    }
    if text.run(|byte| b"T ,:".contains(byte)).is_empty() {
        return None;
    }
    parse_clock(text, date, Hours::MayHaveAmPm)
}

fn take_date(text: &mut Cursor, locale: Locale) -> Option<NaiveDate> {
    let mut after_weekday = Cursor(text.0);
    if starts_with_letter(text) && take_word(&mut after_weekday)?.parse::<Weekday>().is_ok() {
        text.0 = after_weekday.0;
        skip_punctuation(text);
    }
    if starts_with_letter(text) {
        return take_month_name_first(text);
    }
    match text.0.iter().take_while(|byte| byte.is_ascii_digit()).count() {
        8 => take_compact(text),
        4 => take_year_first(text),
        _ => take_year_last(text, locale),
    }
}

/// `March 14, 2025`
fn take_month_name_first(text: &mut Cursor) -> Option<NaiveDate> {
    let month = take_month_name(text)?;
    skip_punctuation(text);
    let day = text.number(1, 2)?;
    if text.run(|byte| b" ,-".contains(byte)).is_empty() {
        return None;
    }
    let year = text.number(4, 4)?;
    NaiveDate::from_ymd_opt(year as i32, month, day)
}

/// `20250314`. With an unlikely year, it is rather a number.
fn take_compact(text: &mut Cursor) -> Option<NaiveDate> {
    let year = text.number(4, 4).filter(|year| (1900..2200).contains(year))?;
    let month = text.number(2, 2)?;
    let day = text.number(2, 2)?;
    NaiveDate::from_ymd_opt(year as i32, month, day)
}

/// `2025.03.14`
fn take_year_first(text: &mut Cursor) -> Option<NaiveDate> {
    let year = text.number(4, 4)?;
    let separator = text.take(b"-/.")?;
    let month = text.number(1, 2)?;
    text.take(&[separator])?;
    let day = text.number(1, 2)?;
    NaiveDate::from_ymd_opt(year as i32, month, day)
}

/// `14 Mar 2025`, `14/03/2025` or `03/14/2025`
fn take_year_last(text: &mut Cursor, locale: Locale) -> Option<NaiveDate> {
    let first = text.number(1, 2)?;
    let separator = text.take(b"-/. ")?;
    text.take(b" ");
    if starts_with_letter(text) {
        let month = take_month_name(text)?;
        skip_punctuation(text);
        let year = text.number(4, 4)?;
        return NaiveDate::from_ymd_opt(year as i32, month, first);
    }
    if separator == b' ' {
        return None;
    }
    let second = text.number(1, 2)?;
    text.take(&[separator])?;
    text.take(b" ");
    let year = text.number(4, 4)? as i32;
    match locale {
        Locale::American => NaiveDate::from_ymd_opt(year, first, second),
        Locale::European => NaiveDate::from_ymd_opt(year, second, first),
    }
}

fn take_month_name(text: &mut Cursor) -> Option<u32> {
    let name = take_word(text)?;
    let name = if name.eq_ignore_ascii_case("sept") { "sep" } else { name };
    name.parse::<Month>().ok().map(|month| month.number_from_month())
}

fn take_word<'a>(text: &mut Cursor<'a>) -> Option<&'a str> {
    str::from_utf8(text.run(u8::is_ascii_alphabetic)).ok()
}

fn starts_with_letter(text: &Cursor) -> bool {
    text.0.first().is_some_and(u8::is_ascii_alphabetic)
}

fn skip_punctuation(text: &mut Cursor) {
    text.run(|byte| b" ,.-/".contains(byte));
}
