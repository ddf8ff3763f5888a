//! The columns of text that declares none, judged from its values.

use std::collections::{BTreeMap, HashSet};
use std::sync::Arc;

use datafusion::arrow::datatypes::{DataType, Field};
use serde_json::Value;
use weir_decode::{Cells, Index, Notation, Quoting, Syntax, is_null_number, is_time, parse_date, parse_float};

use super::delimited::is_word;
use super::{BOM, Format, Kind, first_row};
use crate::types::timestamp;

/// What a column's values have been so far. Each is wider than those that merge into it.
#[derive(Clone, Debug, Default, PartialEq)]
enum Shape {
    #[default]
    Unknown,
    /// Only spellings such as `NA`, which are NULL if numbers follow.
    Missing,
    Boolean,
    Integer,
    Double,
    Date,
    Timestamp,
    Text,
    List(Box<Shape>),
    Object(Vec<(String, Shape)>),
}

impl Shape {
    fn of_text(text: &[u8], notation: &Notation) -> Self {
        let text = text.trim_ascii();
        let digits = text.strip_prefix(b"-").or(text.strip_prefix(b"+")).unwrap_or(text);
        let is_whole = digits.iter().all(u8::is_ascii_digit);
        match text {
            b"" | b"\\N" => Self::Unknown,
            _ if notation.null.as_deref().is_some_and(|null| null.as_bytes() == text) => Self::Unknown,
            _ if is_null_number(text) => Self::Missing,
            _ if text.eq_ignore_ascii_case(b"true") || text.eq_ignore_ascii_case(b"false") => Self::Boolean,
            _ if notation.date_format.is_some() && parse_date(text, notation.date_format.as_deref()).is_some() => {
                Self::Date
            }
            _ if notation.timestamp_format.is_some() && is_time(text, notation.timestamp_format.as_deref()) => {
                Self::Timestamp
            }
            // A code such as 0042, or an identifier too long for a number, would not survive as one.
            _ if matches!(digits, [b'0', b'0'..=b'9', ..]) && !text.contains(&b'-')
                || (is_whole && digits.len() > 18) =>
            {
                Self::Text
            }
            _ if is_whole && !digits.is_empty() => Self::Integer,
            _ if parse_float::<f64>(text).is_some() => Self::Double,
            _ if is_time(text, None) => {
                if text.len() <= 10 {
                    Self::Date
                } else {
                    Self::Timestamp
                }
            }
            _ => Self::Text,
        }
    }

    fn add(&mut self, other: Self) {
        use Shape::*;
        *self = match (std::mem::take(self), other) {
            (List(mut item), List(other)) => {
                item.add(*other);
                List(item)
            }
            (Object(mut members), Object(others)) => {
                others.into_iter().for_each(|(key, shape)| member(&mut members, &key).add(shape));
                Object(members)
            }
            (Unknown, shape) | (shape, Unknown) => shape,
            (a, b) if a == b => a,
            (Missing, shape) | (shape, Missing) if shape != Text => shape,
            (Integer | Double, Integer | Double) => Double,
            (Date | Timestamp, Date | Timestamp) => Timestamp,
            _ => Text,
        };
    }

    fn of_json(value: &Value) -> Self {
        match value {
            Value::Null => Self::Unknown,
            Value::Bool(_) => Self::Boolean,
            Value::Number(number) if number.is_i64() => Self::Integer,
            Value::Number(number) if number.is_u64() => Self::Text,
            Value::Number(_) => Self::Double,
            Value::String(text) if is_time(text.as_bytes(), None) => {
                Self::of_text(text.as_bytes(), &Notation::default())
            }
            Value::String(_) => Self::Text,
            Value::Array(items) => Self::List(Box::new(items.iter().fold(Self::Unknown, |mut shape, item| {
                shape.add(Self::of_json(item));
                shape
            }))),
            Value::Object(object) => {
                Self::Object(object.iter().map(|(key, value)| (key.clone(), Self::of_json(value))).collect())
            }
        }
    }

    fn data_type(&self, zone: &Arc<str>) -> DataType {
        match self {
            Self::Boolean => DataType::Boolean,
            Self::Integer => DataType::Int64,
            Self::Double => DataType::Float64,
            Self::Date => DataType::Date32,
            Self::Timestamp => timestamp(zone),
            Self::List(item) => DataType::new_list(item.data_type(zone), true),
            Self::Object(members) if !members.is_empty() => DataType::Struct(fields(members, zone).into()),
            _ => DataType::Utf8View,
        }
    }

    fn is_typed(&self) -> bool {
        !matches!(self, Self::Unknown | Self::Missing | Self::Text)
    }
}

fn member<'a>(members: &'a mut Vec<(String, Shape)>, name: &str) -> &'a mut Shape {
    let place = members
        .iter()
        .position(|(known, _)| known.eq_ignore_ascii_case(name) || known.to_lowercase() == name.to_lowercase());
    let place = place.unwrap_or_else(|| {
        members.push((name.to_owned(), Shape::Unknown));
        members.len() - 1
    });
    &mut members[place].1
}

fn fields(members: &[(String, Shape)], zone: &Arc<str>) -> Vec<Field> {
    members.iter().map(|(name, shape)| Field::new(name, shape.data_type(zone), true)).collect()
}

/// Learns a table's columns from its files, each fed from its start.
pub struct Inference {
    format: Format,
    /// Whether the delimiter is yet to be chosen.
    sniffing: bool,
    /// Columns by name, from JSON or from files with a header.
    named: Vec<(String, Shape)>,
    /// Columns by position, from files with none.
    unnamed: Vec<Shape>,
    /// The current file's first row and the shapes below it.
    file: Option<(Vec<String>, Vec<Shape>)>,
    /// Whether a value of that first row stands below it too.
    first_row_recurs: bool,
    /// Whether some header's names cannot all be told apart.
    odd_header: bool,
}

impl Inference {
    pub fn new(format: Format, delimiter_is_given: bool) -> Self {
        let sniffing = format.kind == Kind::Quoted && !delimiter_is_given;
        Self {
            format,
            sniffing,
            named: vec![],
            unnamed: vec![],
            file: None,
            first_row_recurs: false,
            odd_header: false,
        }
    }

    /// Takes the whole records at the start of `bytes`, and says how many bytes those were.
    pub fn feed(&mut self, all: &[u8]) -> usize {
        let bytes = all.strip_prefix(BOM).unwrap_or(all);
        let used = if self.format.kind == Kind::Json { self.feed_json(bytes) } else { self.feed_delimited(bytes) };
        used + all.len() - bytes.len()
    }

    fn feed_json(&mut self, bytes: &[u8]) -> usize {
        let whole = memchr::memrchr(b'\n', bytes).map_or(0, |end| end + 1);
        for line in bytes[..whole].split(|&byte| byte == b'\n') {
            if let Ok(Value::Object(object)) = serde_json::from_slice(line) {
                object.iter().for_each(|(key, value)| member(&mut self.named, key).add(Shape::of_json(value)));
            }
        }
        whole
    }

    fn feed_delimited(&mut self, bytes: &[u8]) -> usize {
        if std::mem::take(&mut self.sniffing) {
            self.format.syntax.delimiter = sniff(&bytes[..bytes.len().min(64 << 10)], self.format.syntax.delimiter);
        }
        let mut start = 0;
        if self.file.is_none() {
            let Some(row) = first_row(bytes, self.format.syntax) else { return 0 };
            start = row.end;
            self.file = Some((row.cells.clone(), vec![Shape::Unknown; row.cells.len()]));
        }
        let (block, mut index) = (&bytes[start..], Index::default());
        index.build(block, self.format.syntax);
        let cells = Cells::new(block, &[], self.format.syntax.quoted.then(|| Quoting::doubled(true)));
        let Some((first, shapes)) = &mut self.file else { return 0 };
        for record in (0..index.record_ends().len()).filter(|&record| index.cells(block, record).len() >= first.len()) {
            for ((span, shape), name) in index.cells(block, record).zip(shapes.iter_mut()).zip(first.iter()) {
                let text = cells.content(span);
                self.first_row_recurs |= !name.is_empty() && *text == *name.as_bytes();
                if *shape != Shape::Text {
                    shape.add(Shape::of_text(&text, &self.format.notation));
                }
            }
        }
        start + index.record_ends().last().unwrap_or(0)
    }

    /// Ends the current file, and decides whether its first row was a header.
    pub fn end_file(&mut self) {
        let Some((first, mut shapes)) = self.file.take() else { return };
        let notation = &self.format.notation;
        let recurs = std::mem::take(&mut self.first_row_recurs);
        let is_known = |name: &String| self.named.iter().any(|(known, _)| known.eq_ignore_ascii_case(name));
        let is_header = self.format.header.unwrap_or_else(|| match shapes.iter().any(Shape::is_typed) {
            true => first.iter().zip(&shapes).any(|(cell, shape)| {
                shape.is_typed() && is_word(cell, notation) && Shape::of_text(cell.as_bytes(), notation) == Shape::Text
            }),
            false if !self.named.is_empty() => first.iter().any(is_known),
            false => !recurs && first.iter().all(|cell| is_word(cell, notation)),
        });
        if !is_header {
            shapes
                .iter_mut()
                .zip(&first)
                .for_each(|(shape, cell)| shape.add(Shape::of_text(cell.as_bytes(), notation)));
            self.unnamed.resize(self.unnamed.len().max(shapes.len()), Shape::Unknown);
            return self.unnamed.iter_mut().zip(shapes).for_each(|(known, shape)| known.add(shape));
        }
        let mut taken = HashSet::new();
        for (place, (name, shape)) in first.iter().zip(shapes).enumerate() {
            let is_usable = !name.is_empty() && taken.insert(name.to_lowercase());
            // A separator at the end of each line is no column.
            if name.is_empty() && place + 1 == first.len() && shape == Shape::Unknown {
                continue;
            }
            self.odd_header |= !is_usable;
            let name = if is_usable {
                name.clone()
            } else if name.is_empty() {
                format!("_c{place}")
            } else {
                format!("{name}{place}")
            };
            member(&mut self.named, &name).add(shape);
        }
    }

    /// The columns, and the format with what was decided about it.
    pub fn finish(mut self, zone: &Arc<str>) -> (Vec<Field>, Format) {
        if self.odd_header {
            self.format.header = Some(true);
        } else if self.named.is_empty() {
            self.format.header = Some(false);
        }
        for (place, shape) in self.unnamed.into_iter().enumerate() {
            match self.named.get_mut(place) {
                Some((_, known)) => known.add(shape),
                None => self.named.push((format!("_c{place}"), shape)),
            }
        }
        (fields(&self.named, zone), self.format)
    }
}

/// The delimiter that cuts the most lines into the same number of cells. `usual` wins a tie.
fn sniff(sample: &[u8], usual: u8) -> u8 {
    let mut index = Index::default();
    let score = |&delimiter: &u8| {
        index.build(sample, Syntax { delimiter, quoted: true });
        let mut widths = BTreeMap::<usize, usize>::new();
        (0..index.record_ends().len())
            .for_each(|record| *widths.entry(index.cells(sample, record).len()).or_default() += 1);
        let lines: usize = widths.values().sum();
        let best =
            widths.into_iter().filter(|&(width, count)| width > 1 && 2 * count > lines).map(|(_, count)| count).max();
        (best, delimiter == usual)
    };
    [b'|', b';', b',', b'\t', usual].into_iter().max_by_key(score).unwrap_or(usual)
}
