//! Finds a row's timestamp, and writes another in the same style.

use std::collections::HashMap;
use std::io::{self, Write};
use std::ops::Range;

use chrono::DateTime;
use serde_json::value::RawValue;
use weir_decode::{Index, Syntax, TimeParser, parse_scaled};

/// Where the time is in the records of one file.
pub struct TimeColumn {
    place: Place,
    syntax: Syntax,
    index: Index,
    parser: TimeParser<'static>,
}

enum Place {
    Cell(usize),
    Key(String),
}

/// A time as a row has it.
pub struct Stamp {
    pub micros: i64,
    /// The smallest step that its style can show, in microseconds.
    pub unit: i64,
    range: Range<usize>,
    /// For a number, the power of ten that turns it into nanoseconds.
    scale: Option<u32>,
}

impl TimeColumn {
    /// The column called `name` in a file whose first record is `first`.
    pub fn new(name: &str, syntax: Syntax, first: &[u8]) -> io::Result<Self> {
        let parser = TimeParser::new("+00:00".parse().map_err(io::Error::other)?, None);
        let mut column = Self { place: Place::Key(name.to_owned()), syntax, index: Index::default(), parser };
        if syntax != Syntax::LINES {
            let named = |cell: &Range<usize>| first[cell.clone()].eq_ignore_ascii_case(name.as_bytes());
            let place = name.parse().ok().or_else(|| column.cells(first).position(|cell| named(&cell)));
            let header = String::from_utf8_lossy(first.trim_ascii());
            let missing = || io::Error::other(format!("no column is named `{name}` in the header {header:?}"));
            column.place = Place::Cell(place.ok_or_else(missing)?);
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

    pub fn find(&mut self, record: &[u8]) -> Option<Stamp> {
        let range = match &self.place {
            &Place::Cell(cell) => self.cells(record).nth(cell)?,
            Place::Key(key) => {
                let object: HashMap<String, &RawValue> = serde_json::from_slice(record).ok()?;
                let value = object.iter().find(|(name, _)| name.eq_ignore_ascii_case(key))?.1.get();
                let start = value.as_ptr() as usize - record.as_ptr() as usize;
                bare(record, start..start + value.len())
            }
        };
        let text = &record[range.clone()];
        let step = |digits: u32| 10_i64.pow(digits.saturating_sub(fraction_digits(text) as u32));
        if let Some(micros) = self.parser.parse(text) {
            let unit = if text.len() <= 10 { 86_400_000_000 } else { step(6) };
            return Some(Stamp { micros, unit, range, scale: None });
        }
        // A number counts seconds, milliseconds, microseconds or nanoseconds: its size tells which.
        let billionths = parse_scaled(text, 9)?;
        let thousands = (billionths.unsigned_abs().checked_ilog10().unwrap_or(0).saturating_sub(17) / 3).min(3);
        let micros = (billionths / 1000_i128.pow(thousands + 1)).try_into().ok()?;
        Some(Stamp { micros, unit: step(6_u32.saturating_sub(3 * thousands)), range, scale: Some(9 - 3 * thousands) })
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
        if let Some(scale) = self.scale {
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
            let local = local.ok_or_else(|| io::Error::other("a time has moved past the year 262142"))?;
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
