//! Counts of what the sampled values of a column are, and the type that holds them.
//!
//! Here a *value* is a number, a date or a truth value, a *code* is digits that a number would not preserve, such as
//! `007`, and a *word* is any other text.

use std::sync::Arc;

use datafusion::arrow::datatypes::{DataType, Field};
use serde_json::Value;
use weir_decode::{
    Dialect, EXACT_DIGITS, Locale, LocaleEvidence, Notation, is_code, is_time, parse_date, parse_float, spelled_number,
};

use super::cell_kinds::{is_null, is_placeholder, is_unit};
use super::locale::{LocaleVotes, number_evidence};
use crate::types::timestamp;

/// After this many words, and few values among them, a column is text whatever follows.
const MIN_WORDS_FOR_TEXT: u64 = 1000;

/// The most characters of a cell that is kept as an example.
const MAX_EXAMPLE_CHARS: usize = 100;

/// A BIGINT holds every number of this many digits.
const SAFE_BIGINT_DIGITS: usize = 18;

/// Columns or fields by name, in the order in which they were first met.
pub type NamedStats = Vec<(String, ColumnStats)>;

#[derive(Clone, Debug, Default)]
pub struct ColumnStats {
    /// The delimiter of the column's file.
    delimiter: u8,
    /// The first number that only a decimal comma explains.
    comma_number: Option<String>,
    /// The first code or long integer.
    first_code: Option<String>,
    /// Has a bit set for each number of digits that a whole number has had.
    lengths: u64,
    /// How many cells are spellings such as `NA`, which are NULL among values.
    pub missing: u64,
    booleans: u64,
    numbers: u64,
    /// Whether a number has a fraction or an exponent, when read with a decimal point.
    has_point_fraction: bool,
    /// Whether one has, when read with a decimal comma.
    has_comma_fraction: bool,
    /// Whether a whole number has more digits than a DOUBLE holds.
    has_long_integer: bool,
    pub number_votes: LocaleVotes,
    /// Whether a number such as `1,234` has a comma that may be of either kind.
    has_ambiguous_comma: bool,
    /// How many cells are dates or timestamps.
    times: u64,
    has_time_of_day: bool,
    pub time_votes: LocaleVotes,
    pub has_ambiguous_time: bool,
    codes: u64,
    words: u64,
    /// How many of the words read as amounts or dates to a person, such as `12 kg`.
    lookalikes: u64,
    pub first_word: Option<String>,
    /// The items of the column's JSON arrays.
    items: Option<Box<ColumnStats>>,
    /// The fields of the column's JSON objects.
    fields: Option<NamedStats>,
}

/// The entry of `all` that is called `name` in any case, which is added if there is none.
pub fn stats_of<'a>(all: &'a mut NamedStats, name: &str) -> &'a mut ColumnStats {
    let has_name = |(known, _): &(String, _)| {
        known.eq_ignore_ascii_case(name) || (!name.is_ascii() && known.to_lowercase() == name.to_lowercase())
    };
    let index = all.iter().position(has_name).unwrap_or_else(|| {
        all.push((name.to_owned(), ColumnStats::default()));
        all.len() - 1
    });
    &mut all[index].1
}

fn example(cell: &str) -> String {
    cell.chars().take(MAX_EXAMPLE_CHARS).collect()
}

impl ColumnStats {
    pub fn new(delimiter: u8) -> Self {
        Self { delimiter, ..Self::default() }
    }

    pub fn is_surely_text(&self) -> bool {
        self.codes >= MIN_WORDS_FOR_TEXT
            || (self.words - self.lookalikes >= MIN_WORDS_FOR_TEXT && self.words > 4 * self.values())
    }

    /// How many cells are values of the commonest kind.
    fn values(&self) -> u64 {
        self.numbers.max(self.times).max(self.booleans)
    }

    /// How many cells are not NULL.
    fn all(&self) -> u64 {
        self.numbers + self.times + self.booleans + self.codes + self.words
    }

    /// Whether the column is mostly values of one kind.
    pub fn is_typed(&self) -> bool {
        self.values() > 0 && 2 * self.values() >= self.all()
    }

    pub fn is_numbers(&self) -> bool {
        self.is_typed() && self.numbers == self.values()
    }

    pub fn is_blank(&self) -> bool {
        self.all() == 0 && self.items.is_none() && self.fields.is_none()
    }

    /// Whether the column is mostly numbers or dates, and only some words make it text.
    pub fn is_mixed(&self) -> bool {
        self.codes == 0
            && self.words > 0
            && self.numbers.max(self.times) > 0
            && 2 * (self.numbers.max(self.times) + self.lookalikes) >= self.all()
    }

    /// Whether so few words are among its values that they are surely mistakes.
    fn is_only_dirty(&self) -> bool {
        self.is_mixed() && (10 * self.words <= self.all() || (self.words == 1 && self.values() > 1))
    }

    /// If the column is text that a person reads as amounts, and that would not sort as those do, an example of it.
    pub fn lookalike(&self) -> Option<String> {
        if self.words == 0 {
            let sorts_differently = self.lengths.count_ones() > 1 || self.has_point_fraction;
            if self.numbers > 0 && sorts_differently {
                return self.first_code.clone();
            }
        } else if self.codes == 0 && 2 * self.lookalikes > self.all() {
            return self.first_word.clone();
        }
        None
    }

    fn add_whole_number(&mut self, cell: &str, digits: usize) {
        let is_code = is_code(cell.as_bytes()) || (digits > SAFE_BIGINT_DIGITS && cell.parse::<i64>().is_err());
        if is_code {
            self.codes += 1;
        } else {
            self.numbers += 1;
        }
        self.lengths |= 1 << digits.min(63);
        self.has_long_integer |= digits > EXACT_DIGITS;
        if is_code || digits > EXACT_DIGITS {
            self.first_code.get_or_insert_with(|| example(cell));
        }
    }

    pub fn add_cell(&mut self, cell: &str, notation: &Notation) {
        let cell = cell.trim_ascii();
        if cell.is_empty() || notation.null.as_deref() == Some(cell) {
            return;
        }
        let bytes = cell.as_bytes();
        let unsigned = bytes.strip_prefix(b"-").or(bytes.strip_prefix(b"+")).unwrap_or(bytes);
        let whole_digits = unsigned.iter().take_while(|byte| byte.is_ascii_digit()).count();
        let rest = &unsigned[whole_digits..];
        let is_formatted =
            |format: &Option<String>| format.as_deref().is_some_and(|format| is_time(bytes, Some(format)));
        if is_formatted(&notation.date_format) {
            self.times += 1;
        } else if is_formatted(&notation.timestamp_format) {
            self.times += 1;
            self.has_time_of_day = true;
        } else if whole_digits > 0 && rest.is_empty() {
            self.add_whole_number(cell, whole_digits);
        } else if whole_digits > 0 && is_surely_fraction(rest) && !is_code(bytes) {
            // The usual number is told without parsing it.
            self.number_votes.american += 1;
            self.numbers += 1;
            self.has_point_fraction = true;
        } else if cell.eq_ignore_ascii_case("true") || cell.eq_ignore_ascii_case("false") {
            self.booleans += 1;
        } else if notation.dialect != Dialect::Weir && parse_float::<f64>(bytes).is_none() && !is_time(bytes, None) {
            // Other engines know only the spellings that programs write.
            self.add_word(cell);
        } else if is_null(cell, notation) {
            self.missing += 1;
        } else if !self.try_add_time(cell) && !self.try_add_number(cell) {
            self.add_word(cell);
            if looks_like_amount(cell) || (is_placeholder(cell) && self.numbers + self.times > 0) {
                self.lookalikes += 1;
            }
        }
    }

    /// Counts `cell` if it is a date or a timestamp, and returns whether it is.
    fn try_add_time(&mut self, cell: &str) -> bool {
        if cell.len() < "1/1/2025".len() {
            return false;
        }
        let evidence = if is_time(cell.as_bytes(), None) {
            LocaleEvidence::Either
        } else if cell.bytes().all(|byte| byte.is_ascii_digit()) {
            LocaleEvidence::Neither
        } else {
            LocaleEvidence::of_time(cell.as_bytes())
        };
        if evidence == LocaleEvidence::Neither {
            return false;
        }
        self.times += 1;
        self.time_votes.add(evidence);
        self.has_time_of_day |=
            cell.contains(':') || (cell.len() > "2025-01-01".len() && parse_date(cell.as_bytes(), None).is_some());
        self.has_ambiguous_time |= evidence == LocaleEvidence::Ambiguous;
        true
    }

    /// Counts `cell` if it is a number in some locale, and returns whether it is.
    fn try_add_number(&mut self, cell: &str) -> bool {
        // Groups of digits alone may as well be a telephone number or an IP address.
        let is_groups = |mark: char, min_marks: usize| {
            cell.matches(mark).count() >= min_marks && cell.chars().all(|it| it == mark || it.is_ascii_digit())
        };
        let evidence = LocaleEvidence::of_number(cell.as_bytes());
        if evidence == LocaleEvidence::Neither || is_groups(' ', 2) || is_groups('.', 3) {
            return false;
        }
        let has_fraction = |locale: Locale, point: char| {
            cell.contains(|letter: char| letter == point || letter.is_ascii_alphabetic())
                && spelled_number(cell.as_bytes(), locale).is_some()
        };
        self.has_point_fraction |= has_fraction(Locale::American, '.');
        self.has_comma_fraction |= has_fraction(Locale::European, ',');
        self.has_ambiguous_comma |= evidence == LocaleEvidence::Ambiguous && cell.contains(',');
        self.number_votes.add(number_evidence(cell, self.delimiter));
        if evidence == LocaleEvidence::Only(Locale::European) {
            self.comma_number.get_or_insert_with(|| cell.to_owned());
        }
        if is_code(cell.as_bytes()) {
            self.codes += 1;
        } else {
            self.numbers += 1;
        }
        true
    }

    fn add_word(&mut self, word: &str) {
        self.words += 1;
        self.first_word.get_or_insert_with(|| example(word));
    }

    pub fn add_json(&mut self, value: &Value, notation: &Notation) {
        match value {
            Value::Null => {}
            Value::Bool(_) => self.booleans += 1,
            // The parser also makes a float of a whole number that is too long for 64 bits. Those are codes.
            Value::Number(number)
                if number.is_f64() && number.as_f64().is_some_and(|it| it.abs() < 9e18 || it.abs() > 1e40) =>
            {
                self.numbers += 1;
                self.has_point_fraction = true;
                self.has_comma_fraction = true;
            }
            Value::Number(number) if number.is_i64() => self.add_cell(&number.to_string(), notation),
            Value::Number(_) => self.codes += 1,
            Value::String(_) if self.is_surely_text() => {}
            Value::String(text) => self.add_json_string(text, notation),
            Value::Array(items) => {
                let stats = self.items.get_or_insert_default();
                for item in items {
                    stats.add_json(item, notation);
                }
            }
            Value::Object(object) => {
                let fields = self.fields.get_or_insert_default();
                for (key, value) in object {
                    stats_of(fields, key).add_json(value, notation);
                }
            }
        }
    }

    /// A string says that it is text, unless it is a date, which JSON has no other way to write, or stands among numbers.
    fn add_json_string(&mut self, text: &str, notation: &Notation) {
        let mut as_cell = Self::default();
        as_cell.add_cell(text, notation);
        let is_among_numbers = self.numbers > 0 && self.words == 0 && !text.contains(',');
        if as_cell.numbers + as_cell.booleans == 0 || is_among_numbers {
            self.merge(as_cell);
        } else {
            self.add_word(text);
            self.lookalikes += u64::from(as_cell.numbers > 0);
        }
    }

    /// Decides whether the numbers are whole, by their own locale or else by that of their file.
    /// If the file `has_points`, or most of the column's numbers do, one with a decimal comma counts as a word.
    pub fn apply_locale(&mut self, of_file: Option<Locale>, has_points: bool) {
        if has_points || self.number_votes.winner() == Some(Locale::American) {
            let with_commas = std::mem::take(&mut self.number_votes.european).min(self.numbers);
            self.numbers -= with_commas;
            self.words += with_commas;
            self.first_word = self.first_word.take().or(self.comma_number.take());
        }
        let has_fraction = match self.number_votes.winner().or(of_file) {
            Some(Locale::American) => self.has_point_fraction,
            Some(Locale::European) => self.has_comma_fraction,
            None => self.has_point_fraction || self.has_ambiguous_comma,
        };
        self.has_point_fraction = has_fraction;
        self.has_comma_fraction = has_fraction;
    }

    /// Takes in the cells of the same column in another file.
    pub fn merge(&mut self, other: Self) {
        self.missing += other.missing;
        self.booleans += other.booleans;
        self.numbers += other.numbers;
        self.times += other.times;
        self.codes += other.codes;
        self.words += other.words;
        self.lookalikes += other.lookalikes;
        self.lengths |= other.lengths;
        self.has_point_fraction |= other.has_point_fraction;
        self.has_comma_fraction |= other.has_comma_fraction;
        self.has_long_integer |= other.has_long_integer;
        self.has_time_of_day |= other.has_time_of_day;
        self.has_ambiguous_time |= other.has_ambiguous_time;
        self.number_votes.merge(other.number_votes);
        self.time_votes.merge(other.time_votes);
        self.first_code = self.first_code.take().or(other.first_code);
        self.first_word = self.first_word.take().or(other.first_word);
    }

    /// The type that holds all its values; or with `is_lenient`, all but a few dirty ones.
    pub fn data_type(&self, zone: &Arc<str>, is_lenient: bool) -> DataType {
        let dirty = if is_lenient && self.is_only_dirty() { self.words } else { 0 };
        let scalars = self.all() - dirty;
        match (&self.items, &self.fields) {
            (Some(items), None) if scalars == 0 => DataType::new_list(items.data_type(zone, false), true),
            (None, Some(fields)) if scalars == 0 && !fields.is_empty() => DataType::Struct(
                fields.iter().map(|(name, stats)| Field::new(name, stats.data_type(zone, false), true)).collect(),
            ),
            (None, None) if scalars > 0 => self.scalar_type(scalars, zone),
            _ => DataType::Utf8View,
        }
    }

    /// The type of the kind of value that has all of the `count` cells, or else text.
    fn scalar_type(&self, count: u64, zone: &Arc<str>) -> DataType {
        if count == self.booleans {
            DataType::Boolean
        } else if count == self.numbers && !self.has_point_fraction {
            DataType::Int64
        } else if count == self.numbers && !self.has_long_integer {
            DataType::Float64
        } else if count == self.times && self.has_time_of_day {
            timestamp(zone)
        } else if count == self.times {
            DataType::Date32
        } else {
            DataType::Utf8View
        }
    }
}

/// Whether `text` is a point and digits. With three digits, the point may as well mark thousands.
fn is_surely_fraction(text: &[u8]) -> bool {
    matches!(text, [b'.', digits @ ..] if digits.len() != 3 && digits.iter().all(u8::is_ascii_digit))
}

/// Whether text that is no number or date has one in it, as `$12`, `(7.5)`, `12 kg`, `9:30` and `1/2/25` do.
fn looks_like_amount(cell: &str) -> bool {
    const MAX_BYTES: usize = 31;
    let amount = match cell.split_once(' ') {
        Some((amount, unit)) if is_unit(unit) => amount,
        _ => cell,
    };
    let amount = amount.trim_matches(['$', '€', '£', '¥', '%', '(', ')', '-', ' ']);
    if cell.len() > MAX_BYTES || !amount.starts_with(char::is_numeric) {
        return false;
    }
    let is_number = amount.chars().all(|it| it.is_numeric() || ".,．".contains(it));
    let is_decorated = amount.len() < cell.len() || !cell.is_ascii();
    let first_word = cell.split(' ').next().unwrap_or_default();
    let is_short_date = first_word.split('/').filter(|part| part.parse::<u8>().is_ok()).count() == 3;
    let is_short_time = matches!(cell.as_bytes(), [_, b':', b'0'..=b'5', b'0'..=b'9', ..]);
    (is_number && is_decorated) || is_short_date || is_short_time
}
