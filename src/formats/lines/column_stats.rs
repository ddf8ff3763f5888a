//! What the values of a column have been so far, and the type that holds them.

use std::sync::Arc;

use datafusion::arrow::datatypes::{DataType, Field};
use serde_json::Value;
use weir_decode::{
    Dialect, EXACT_DIGITS, Locale, LocaleEvidence, Notation, is_code, is_time, parse_date, parse_float, spelled_number,
};

use super::cell_kinds::{is_null, is_placeholder, is_unit};
use super::locale::{Votes, number_evidence};
use crate::types::timestamp;

/// After this many words, and few values among them, a column is text whatever follows.
const SURELY_TEXT: u64 = 1000;

/// Members by name, in the order in which they were first met.
pub type Members = Vec<(String, Tally)>;

#[derive(Clone, Debug, Default)]
pub struct Tally {
    /// The delimiter of its file.
    delimiter: u8,
    /// A number that only a decimal comma explains.
    comma_number: Option<String>,
    /// The first of its codes and long integers, and a bit for each length that its whole numbers have.
    first_code: Option<String>,
    lengths: u64,
    /// Spellings such as `NA`, which are NULL among values.
    pub missing: u64,
    booleans: u64,
    numbers: u64,
    /// Whether a number has a fraction or an exponent, in each convention.
    has_fraction: [bool; 2],
    has_long_integer: bool,
    pub number_votes: Votes,
    has_ambiguous_comma: bool,
    times: u64,
    has_clock: bool,
    pub time_votes: Votes,
    pub has_ambiguous_time: bool,
    /// Digits that a number would not preserve.
    codes: u64,
    words: u64,
    /// The words that read as amounts or dates to a person, such as `12 kg`.
    lookalikes: u64,
    pub first_word: Option<String>,
    items: Option<Box<Tally>>,
    members: Option<Members>,
}

pub fn member<'a>(members: &'a mut Members, name: &str) -> &'a mut Tally {
    let is_it = |(known, _): &(String, _)| {
        known.eq_ignore_ascii_case(name) || (!name.is_ascii() && known.to_lowercase() == name.to_lowercase())
    };
    let place = members.iter().position(is_it).unwrap_or_else(|| {
        members.push((name.to_owned(), Tally::default()));
        members.len() - 1
    });
    &mut members[place].1
}

impl Tally {
    pub fn new(delimiter: u8) -> Self {
        Self { delimiter, ..Self::default() }
    }

    pub fn is_surely_text(&self) -> bool {
        self.codes >= SURELY_TEXT || (self.words - self.lookalikes >= SURELY_TEXT && self.words > 4 * self.values())
    }

    fn values(&self) -> u64 {
        self.numbers.max(self.times).max(self.booleans)
    }

    fn all(&self) -> u64 {
        self.numbers + self.times + self.booleans + self.codes + self.words
    }

    /// Whether it is mostly numbers, dates or truth values.
    pub fn is_typed(&self) -> bool {
        self.values() > 0 && 2 * self.values() >= self.all()
    }

    pub fn is_numbers(&self) -> bool {
        self.is_typed() && self.numbers == self.values()
    }

    pub fn is_blank(&self) -> bool {
        self.all() == 0 && self.items.is_none() && self.members.is_none()
    }

    /// Whether it is mostly numbers or dates, and would be all that but for some words.
    pub fn is_mixed(&self) -> bool {
        self.codes == 0
            && self.words > 0
            && self.numbers.max(self.times) > 0
            && 2 * (self.numbers.max(self.times) + self.lookalikes) >= self.all()
    }

    /// Whether so few words are among its values that they are surely mistakes.
    pub fn is_only_dirty(&self) -> bool {
        self.is_mixed() && (10 * self.words <= self.all() || (self.words == 1 && self.values() > 1))
    }

    /// A value that shows how text which reads as amounts would not be ordered as those.
    pub fn lookalike(&self) -> Option<String> {
        match self.words {
            0 => self
                .first_code
                .clone()
                .filter(|_| self.numbers > 0 && (self.lengths.count_ones() > 1 || self.has_fraction[0])),
            _ => self.first_word.clone().filter(|_| self.codes == 0 && 2 * self.lookalikes > self.all()),
        }
    }

    fn add_whole(&mut self, cell: &str, digits: usize) {
        let is_code = is_code(cell.as_bytes()) || (digits > 18 && cell.parse::<i64>().is_err());
        *if is_code { &mut self.codes } else { &mut self.numbers } += 1;
        (self.lengths, self.has_long_integer) =
            (self.lengths | 1 << digits.min(63), self.has_long_integer || digits > EXACT_DIGITS);
        if is_code || digits > EXACT_DIGITS {
            self.first_code.get_or_insert_with(|| cell.chars().take(100).collect());
        }
    }

    pub fn add_cell(&mut self, cell: &str, notation: &Notation) {
        let (cell, bytes) = (cell.trim_ascii(), cell.trim_ascii().as_bytes());
        let digits = bytes.strip_prefix(b"-").or(bytes.strip_prefix(b"+")).unwrap_or(bytes);
        let whole = digits.iter().take_while(|byte| byte.is_ascii_digit()).count();
        let is_formatted =
            |format: &Option<String>| format.as_deref().is_some_and(|format| is_time(bytes, Some(format)));
        match &digits[whole..] {
            _ if cell.is_empty() || notation.null.as_deref() == Some(cell) => {}
            _ if is_formatted(&notation.date_format) => self.times += 1,
            _ if is_formatted(&notation.timestamp_format) => (self.times, self.has_clock) = (self.times + 1, true),
            [] if whole > 0 => self.add_whole(cell, whole),
            // The usual number, told without parsing it.
            [b'.', fraction @ ..]
                if whole > 0 && fraction.len() != 3 && !is_code(bytes) && fraction.iter().all(u8::is_ascii_digit) =>
            {
                self.number_votes.add(LocaleEvidence::Only(Locale::American));
                (self.numbers, self.has_fraction[0]) = (self.numbers + 1, true);
            }
            _ if cell.eq_ignore_ascii_case("true") || cell.eq_ignore_ascii_case("false") => self.booleans += 1,
            // Other engines know only the spellings that programs write.
            _ if notation.dialect != Dialect::Weir && parse_float::<f64>(bytes).is_none() && !is_time(bytes, None) => {
                self.add_word(cell, false)
            }
            _ if is_null(cell, notation) => self.missing += 1,
            _ if self.add_time(cell) || self.add_number(cell) => {}
            _ => self.add_word(cell, is_lookalike(cell) || (is_placeholder(cell) && self.numbers + self.times > 0)),
        }
    }

    fn add_time(&mut self, cell: &str) -> bool {
        let evidence = match cell.len() {
            ..8 => LocaleEvidence::Neither,
            _ if is_time(cell.as_bytes(), None) => LocaleEvidence::Either,
            _ if cell.bytes().all(|byte| byte.is_ascii_digit()) => LocaleEvidence::Neither,
            _ => LocaleEvidence::of_time(cell.as_bytes()),
        };
        if evidence != LocaleEvidence::Neither {
            self.time_votes.add(evidence);
            self.has_clock |= cell.contains(':') || (cell.len() > 10 && parse_date(cell.as_bytes(), None).is_some());
            (self.times, self.has_ambiguous_time) =
                (self.times + 1, self.has_ambiguous_time || evidence == LocaleEvidence::Ambiguous);
        }
        evidence != LocaleEvidence::Neither
    }

    fn add_number(&mut self, cell: &str) -> bool {
        // Groups of digits alone may as well be a telephone number or an IP address.
        let has_only = |mark: char, least: usize| {
            cell.matches(mark).count() >= least && cell.chars().all(|it| it == mark || it.is_ascii_digit())
        };
        let evidence = LocaleEvidence::of_number(cell.as_bytes());
        if evidence == LocaleEvidence::Neither || has_only(' ', 2) || has_only('.', 3) {
            return false;
        }
        for (locale, point) in [(Locale::American, '.'), (Locale::European, ',')] {
            let is_whole = !cell.contains(|letter: char| letter == point || letter.is_ascii_alphabetic());
            self.has_fraction[locale as usize] |= !is_whole && spelled_number(cell.as_bytes(), locale).is_some();
        }
        self.has_ambiguous_comma |= evidence == LocaleEvidence::Ambiguous && cell.contains(',');
        self.number_votes.add(number_evidence(cell, self.delimiter));
        if evidence == LocaleEvidence::Only(Locale::European) {
            self.comma_number.get_or_insert_with(|| cell.to_owned());
        }
        *if is_code(cell.as_bytes()) { &mut self.codes } else { &mut self.numbers } += 1;
        true
    }

    fn add_word(&mut self, word: &str, is_lookalike: bool) {
        (self.words, self.lookalikes) = (self.words + 1, self.lookalikes + u64::from(is_lookalike));
        self.first_word.get_or_insert_with(|| word.chars().take(100).collect());
    }

    pub fn add_json(&mut self, value: &Value, notation: &Notation) {
        match value {
            Value::Null => {}
            Value::Bool(_) => self.booleans += 1,
            Value::Number(number)
                if number.is_f64() && number.as_f64().is_some_and(|it| it.abs() < 9e18 || it.abs() > 1e40) =>
            {
                (self.numbers, self.has_fraction) = (self.numbers + 1, [true; 2]);
            }
            Value::Number(number) if number.is_i64() => self.add_cell(&number.to_string(), notation),
            Value::Number(_) => self.codes += 1,
            Value::String(_) if self.is_surely_text() => {}
            // A string says that it is text, unless it is a date, which JSON has no other way to write.
            Value::String(text) => {
                let mut alone = Self::default();
                alone.add_cell(text, notation);
                match alone.numbers + alone.booleans {
                    0 => self.merge(alone),
                    _ if self.numbers > 0 && self.words == 0 && !text.contains(',') => self.merge(alone),
                    _ => self.add_word(text, alone.numbers > 0),
                }
            }
            Value::Array(items) => {
                let tally = self.items.get_or_insert_default();
                items.iter().for_each(|item| tally.add_json(item, notation));
            }
            Value::Object(object) => {
                let members = self.members.get_or_insert_default();
                object.iter().for_each(|(key, value)| member(members, key).add_json(value, notation));
            }
        }
    }

    /// Settles whether its numbers are whole, in the `locale` of their file.
    /// Where `has_points`, as a column does if most of its numbers do, one with a decimal comma is no number.
    pub fn settle(&mut self, locale: Option<Locale>, has_points: bool) {
        if has_points || self.number_votes.winner() == Some(Locale::American) {
            let others = self.number_votes.strike(Locale::European).min(self.numbers);
            (self.numbers, self.words) = (self.numbers - others, self.words + others);
            self.first_word = self.first_word.take().or(self.comma_number.take());
        }
        let has_fraction = match self.number_votes.winner().or(locale) {
            Some(locale) => self.has_fraction[locale as usize],
            None => self.has_fraction[0] || self.has_ambiguous_comma,
        };
        self.has_fraction = [has_fraction; 2];
    }

    /// Takes in the cells of the same column in another file.
    pub fn merge(&mut self, other: Self) {
        (self.missing, self.booleans) = (self.missing + other.missing, self.booleans + other.booleans);
        (self.numbers, self.times) = (self.numbers + other.numbers, self.times + other.times);
        (self.codes, self.words) = (self.codes + other.codes, self.words + other.words);
        (self.lookalikes, self.lengths) = (self.lookalikes + other.lookalikes, self.lengths | other.lengths);
        self.first_code = self.first_code.take().or(other.first_code);
        self.has_fraction = [0, 1].map(|it| self.has_fraction[it] || other.has_fraction[it]);
        self.has_long_integer |= other.has_long_integer;
        self.has_clock |= other.has_clock;
        self.has_ambiguous_time |= other.has_ambiguous_time;
        self.number_votes.merge(other.number_votes);
        self.time_votes.merge(other.time_votes);
        self.first_word = self.first_word.take().or(other.first_word);
    }

    /// The type that holds all its values; or with `is_lenient`, all but a few dirty ones.
    pub fn data_type(&self, zone: &Arc<str>, is_lenient: bool) -> DataType {
        let all = self.all() - if is_lenient && self.is_only_dirty() { self.words } else { 0 };
        match (&self.items, &self.members) {
            (Some(items), None) if all == 0 => DataType::new_list(items.data_type(zone, false), true),
            (None, Some(members)) if all == 0 && !members.is_empty() => DataType::Struct(
                members.iter().map(|(name, it)| Field::new(name, it.data_type(zone, false), true)).collect(),
            ),
            (None, None) if all > 0 => match all {
                _ if all == self.booleans => DataType::Boolean,
                _ if all == self.numbers && !self.has_fraction[0] => DataType::Int64,
                _ if all == self.numbers && !self.has_long_integer => DataType::Float64,
                _ if all == self.times && self.has_clock => timestamp(zone),
                _ if all == self.times => DataType::Date32,
                _ => DataType::Utf8View,
            },
            _ => DataType::Utf8View,
        }
    }
}

/// Whether text that is no number or date has one in it, as `$12`, `(7.5)`, `12 kg`, `9:30` and `1/2/25` do.
fn is_lookalike(cell: &str) -> bool {
    let amount = cell.split_once(' ').filter(|(_, unit)| is_unit(unit)).map_or(cell, |(amount, _)| amount);
    let amount = amount.trim_matches(['$', '€', '£', '¥', '%', '(', ')', '-', ' ']);
    let is_short_date = || {
        cell.split(' ')
            .next()
            .is_some_and(|date| date.split('/').filter(|part| part.parse::<u8>().is_ok()).count() == 3)
    };
    cell.len() < 32
        && amount.starts_with(char::is_numeric)
        && (amount.chars().all(|it| it.is_numeric() || ".,．".contains(it))
            && (amount.len() < cell.len() || !cell.is_ascii())
            || is_short_date()
            || matches!(cell.as_bytes(), [_, b':', b'0'..=b'5', b'0'..=b'9', ..]))
}
