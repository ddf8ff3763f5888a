//! Finds a row's timestamp, and writes another in the same style.

use std::collections::HashMap;
use std::io::{self, Write};
use std::ops::Range;
use std::rc::Rc;

use chrono::DateTime;
use serde_json::value::RawValue;
use weir_decode::{Index, Syntax, TimeParser, parse_scaled};

use crate::pattern::{DAY, DayOrder, Pattern};

/// Where the time is in the records of one file.
pub struct TimeColumn {
    field: TimeField,
    syntax: Syntax,
    index: Index,
    parser: TimeParser<'static>,
    day_order: Option<DayOrder>,
    /// The pattern of the last time that could not be parsed without one.
    pattern: Option<Rc<Pattern>>,
    /// For numbers of each length, the pattern by which they spell a date, if the first of that length did.
    compact: Vec<(usize, Option<Rc<Pattern>>)>,
}

enum TimeField {
    Cell(usize),
    Key(String),
}

/// A time as a row has it.
pub struct Stamp {
    pub micros: i64,
    /// The smallest step that its style can show, in microseconds.
    pub unit: i64,
    range: Range<usize>,
    style: Style,
}

enum Style {
    /// ISO 8601, with two digits for each part after the year.
    Iso,
    /// A count since 1970, with the power of ten that turns it into nanoseconds.
    Count(u32),
    Pattern(Rc<Pattern>),
}

impl TimeColumn {
    /// The column called `name` in a feed that has this `header`.
    pub fn new(name: &str, syntax: Syntax, header: &[u8], day_order: Option<DayOrder>) -> io::Result<Self> {
        let mut column = Self {
            field: TimeField::Key(name.to_owned()),
            syntax,
            index: Index::default(),
            parser: TimeParser::new("+00:00".parse().map_err(io::Error::other)?, None),
            day_order,
            pattern: None,
            compact: Vec::new(),
        };
        if syntax != Syntax::LINES {
            let named = |cell: &Range<usize>| header[cell.clone()].eq_ignore_ascii_case(name.as_bytes());
            let cell_index = name.parse().ok().or_else(|| column.cells(header).position(|cell| named(&cell)));
            let header = String::from_utf8_lossy(header.trim_ascii());
            let missing = || io::Error::other(format!("no column is named `{name}` in the header {header:?}"));
            column.field = TimeField::Cell(cell_index.ok_or_else(missing)?);
        }
        Ok(column)
    }

    /// Whether the column was found by its name in a header.
    pub fn needs_header(name: &str, syntax: Syntax) -> bool {
        syntax != Syntax::LINES && name.parse::<usize>().is_err()
    }

    fn cells(&mut self, record: &[u8]) -> impl Iterator<Item = Range<usize>> {
        self.index.build(record, self.syntax);
        let whole = (self.index.record_ends().len() > 0).then(|| self.index.cells(record, 0));
        whole.into_iter().flatten().map(|cell| bare(record, cell.start as usize..cell.end as usize))
    }

    /// Whether its dates have been read with the month first for want of any evidence.
    pub fn guesses_day_order(&self) -> bool {
        self.day_order.is_none() && self.pattern.as_ref().is_some_and(|pattern| pattern.has_day_order())
    }

    /// Where the time is in `record`.
    pub fn locate(&mut self, record: &[u8]) -> Option<Range<usize>> {
        Some(match &self.field {
            &TimeField::Cell(cell) => self.cells(record).nth(cell)?,
            TimeField::Key(key) => {
                let object: HashMap<String, &RawValue> = serde_json::from_slice(record).ok()?;
                let value = object.iter().find(|(name, _)| name.eq_ignore_ascii_case(key))?.1.get();
                let start = value.as_ptr() as usize - record.as_ptr() as usize;
                bare(record, start..start + value.len())
            }
        })
    }

    pub fn find(&mut self, record: &[u8]) -> Option<Stamp> {
        let range = self.locate(record)?;
        let text = &record[range.clone()];
        let step = |digits: u32| 10_i64.pow(digits.saturating_sub(fraction_digits(text) as u32));
        let has_iso_widths = text.get(7) == Some(&b'-') && (text.len() == 10 || text.get(13) == Some(&b':'));
        if has_iso_widths
            && text.get(19) != Some(&b',')
            && text[9].is_ascii_digit()
            && let Some(micros) = self.parser.parse(text)
        {
            let unit = if text.len() == 10 { DAY } else { step(6) };
            return Some(Stamp { micros, unit, range, style: Style::Iso });
        }
        let number = parse_scaled(text, 9);
        let pattern = if number.is_some() { self.compact_pattern(text) } else { self.pattern_of(text) };
        if let Some(pattern) = pattern {
            let text = str::from_utf8(text).ok()?;
            let micros = pattern.parse(text)?.timestamp_micros();
            return Some(Stamp { micros, unit: pattern.unit(text), range, style: Style::Pattern(pattern) });
        }
        // A number counts seconds, milliseconds, microseconds or nanoseconds: its size tells which.
        let billionths = number?;
        let thousands = (billionths.unsigned_abs().checked_ilog10().unwrap_or(0).saturating_sub(17) / 3).min(3);
        let micros = (billionths / 1000_i128.pow(thousands + 1)).try_into().ok()?;
        let unit = step(6_u32.saturating_sub(3 * thousands));
        Some(Stamp { micros, unit, range, style: Style::Count(9 - 3 * thousands) })
    }

    /// A count may pass through digits that spell a date, so the first number of each length decides for the rest.
    fn compact_pattern(&mut self, number: &[u8]) -> Option<Rc<Pattern>> {
        let length = number.iter().take_while(|byte| byte.is_ascii_digit()).count();
        if let Some((_, pattern)) = self.compact.iter().find(|(known, _)| *known == length) {
            return pattern.clone();
        }
        let pattern = str::from_utf8(number).ok().and_then(Pattern::compact).map(Rc::new);
        self.compact.push((length, pattern.clone()));
        pattern
    }

    fn pattern_of(&mut self, text: &[u8]) -> Option<Rc<Pattern>> {
        let text = str::from_utf8(text).ok()?;
        if self.pattern.as_ref().is_none_or(|pattern| pattern.parse(text).is_none()) {
            let found = match self.day_order {
                Some(order) => Pattern::find(text, order),
                None => Pattern::find(text, DayOrder::MonthFirst).or_else(|| Pattern::find(text, DayOrder::DayFirst)),
            };
            self.pattern = Some(Rc::new(found?));
        }
        self.pattern.clone()
    }
}

fn bare(record: &[u8], mut range: Range<usize>) -> Range<usize> {
    let is_padding = |at: usize| matches!(record[at], b' ' | b'"');
    while !range.is_empty() && is_padding(range.start) {
        range.start += 1;
    }
    while !range.is_empty() && is_padding(range.end - 1) {
        range.end -= 1;
    }
    range
}

fn fraction_digits(text: &[u8]) -> usize {
    text.iter().skip_while(|&&byte| byte != b'.').skip(1).take_while(|byte| byte.is_ascii_digit()).count()
}

impl Stamp {
    /// Appends `record` with `micros` in place of this time.
    pub fn rewrite(&self, record: &[u8], micros: i64, out: &mut Vec<u8>) -> io::Result<()> {
        let old = &record[self.range.clone()];
        let digits = fraction_digits(old);
        let fraction = |billionths: i128, out: &mut Vec<u8>| match digits {
            0 => Ok(()),
            _ => write!(out, ".{:0<digits$.digits$}", format!("{billionths:09}")),
        };
        out.extend_from_slice(&record[..self.range.start]);
        let too_late = || io::Error::other("a time has moved past the year 262142");
        if let Style::Pattern(pattern) = &self.style {
            let new = pattern.format(micros, &String::from_utf8_lossy(old)).ok_or_else(too_late)?;
            out.extend_from_slice(new.as_bytes());
        } else if let Style::Count(scale) = self.style {
            let billionths = i128::from(micros) * 1000 * 10_i128.pow(9 - scale);
            write!(out, "{}", billionths.div_euclid(1_000_000_000))?;
            fraction(billionths.rem_euclid(1_000_000_000), out)?;
        } else {
            let clock = old.iter().skip(11).take_while(|byte| byte.is_ascii_digit() || b":.".contains(byte)).count();
            let zone = old.get(11 + clock..).unwrap_or_default();
            let mut parser = TimeParser::new("+00:00".parse().map_err(io::Error::other)?, None);
            let wall = old.get(..old.len() - zone.len()).and_then(|wall| parser.parse(wall));
            let local =
                DateTime::from_timestamp_micros(micros.saturating_add(wall.map_or(0, |wall| wall - self.micros)));
            let local = local.ok_or_else(too_late)?;
            write!(out, "{}", local.date_naive())?;
            if old.len() > 10 {
                write!(out, "{}{}", if old.contains(&b'T') { 'T' } else { ' ' }, local.format("%H:%M:%S"))?;
                fraction(local.timestamp_subsec_nanos().into(), out)?;
                out.extend_from_slice(zone);
            }
        }
        out.extend_from_slice(&record[self.range.end..]);
        Ok(())
    }
}
