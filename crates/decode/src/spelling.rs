//! Values as people spell them: `1.234,50`, `14/03/2025`, `3 Jan 2025 1:05 PM`.

use std::borrow::Cow;

use chrono::{Month, NaiveDate, Weekday};

use crate::time::{Cursor, Fields, clock, iso_fields};

/// The two ways to write numbers and dates.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Locale {
    /// A decimal point, and the month before the day.
    American,
    /// A decimal comma, and the day before the month.
    European,
}

/// What is known of a column's convention.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum ColumnLocale {
    /// A point is taken for a decimal point. Any other value must mean one thing only.
    #[default]
    Presumed,
    /// A value must mean the same in both conventions.
    Undecided,
    /// It is this one.
    Known(Locale),
    /// Values are as programs write them: numbers have a point and no other mark, and dates start with the year.
    Plain,
}

impl ColumnLocale {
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
            Self::Presumed => read(Locale::American).filter(|_| read(Locale::European).is_none()),
            Self::Undecided if !text.iter().any(u8::is_ascii_digit) => read(Locale::American),
            Self::Undecided => read(Locale::American).filter(|value| read(Locale::European).as_ref() == Some(value)),
        }
    }

    pub(crate) fn time(self, text: &[u8]) -> Option<Fields> {
        match self {
            Self::Plain => iso_fields(text),
            Self::Known(locale) => time_fields(text, locale),
            _ => time_fields(text, Locale::American).filter(|it| time_fields(text, Locale::European) == Some(*it)),
        }
    }
}

/// What one value says of its column's convention.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum LocaleEvidence {
    /// It is no such value in either.
    Neither,
    /// It means the same in both.
    Either,
    /// It is a value in this one alone.
    Only(Locale),
    /// It means one thing in one, and another in the other.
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

    /// Of `text` as a number.
    pub fn of_number(text: &[u8]) -> Self {
        Self::of(|locale| spelled_number(text, locale).map(f64::to_bits))
    }

    /// Of `text` as a date or timestamp.
    pub fn of_time(text: &[u8]) -> Self {
        Self::of(|locale| time_fields(text, locale))
    }

    /// The convention that it proves.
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

/// `text` with a decimal point, and no marks between its thousands. They must be in their places.
fn plain_number(text: &[u8], locale: Locale) -> Option<Cow<'_, [u8]>> {
    let (point, group) = if locale == Locale::American { (b'.', ",") } else { (b',', ".") };
    if text.iter().all(|&byte| byte.is_ascii_alphanumeric() || b"+-".contains(&byte) || (byte, point) == (b'.', b'.')) {
        return Some(Cow::Borrowed(text));
    }
    let (mut text, mut plain) = (Cursor(text), Vec::with_capacity(text.len()));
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
        groups.iter().for_each(|group| plain.extend_from_slice(group));
    }
    plain.extend(text.take(&[point]).map(|_| b'.'));
    plain.extend_from_slice(text.0);
    (!text.0.contains(&b'.')).then_some(Cow::Owned(plain))
}

/// The wall-clock time in `text`, and its offset if it states one. A year has four digits.
fn time_fields(text: &[u8], locale: Locale) -> Option<Fields> {
    iso_fields(text).or_else(|| {
        let mut text = Cursor(text);
        let date = date(&mut text, locale)?;
        if text.0.is_empty() {
            return Some((date.into(), None));
        }
        (!text.run(|byte| b"T ,:".contains(byte)).is_empty()).then(|| clock(text, date, true))?
    })
}

fn date(text: &mut Cursor, locale: Locale) -> Option<NaiveDate> {
    let gap = |text: &mut Cursor| text.run(|byte| b" ,.-/".contains(byte)).len();
    let word = |text: &mut Cursor| str::from_utf8(text.run(u8::is_ascii_alphabetic)).map(str::to_owned).ok();
    let named_month = |name: String| {
        let name = if name.eq_ignore_ascii_case("sept") { "sep" } else { &name };
        name.parse::<Month>().ok().map(|month| month.number_from_month())
    };
    let starts_word = |text: &Cursor| text.0.first().is_some_and(u8::is_ascii_alphabetic);
    let mut after_weekday = Cursor(text.0);
    if starts_word(text) && word(&mut after_weekday)?.parse::<Weekday>().is_ok() {
        text.0 = after_weekday.0;
        gap(text);
    }
    let (year, month, day) = if starts_word(text) {
        let month = named_month(word(text)?)?;
        gap(text);
        let day = text.number(1, 2)?;
        (!text.run(|byte| b" ,-".contains(byte)).is_empty()).then_some((text.number(4, 4)?, month, day))?
    } else {
        match text.0.iter().take_while(|byte| byte.is_ascii_digit()).count() {
            8 => {
                (text.number(4, 4).filter(|year| (1900..2200).contains(year))?, text.number(2, 2)?, text.number(2, 2)?)
            }
            4 => {
                let (year, separator) = (text.number(4, 4)?, [text.take(b"-/.")?]);
                let month = text.number(1, 2)?;
                text.take(&separator).and(Some((year, month, text.number(1, 2)?)))?
            }
            _ => {
                let (first, separator) = (text.number(1, 2)?, text.take(b"-/. ")?);
                text.take(b" ");
                if starts_word(text) {
                    let month = named_month(word(text)?)?;
                    gap(text);
                    (text.number(4, 4)?, month, first)
                } else {
                    let second = text.number(1, 2).filter(|_| separator != b' ')?;
                    text.take(&[separator])?;
                    text.take(b" ");
                    let is_day_first = locale == Locale::European;
                    let (month, day) = if is_day_first { (second, first) } else { (first, second) };
                    (text.number(4, 4)?, month, day)
                }
            }
        }
    };
    NaiveDate::from_ymd_opt(year as i32, month, day)
}
