//! JSON to arrays, structs and maps. Each level is cut into the spans of the next, and no value is built.

use std::collections::HashMap;
use std::sync::Arc;

use arrow_array::{ArrayRef, BooleanArray, ListArray, MapArray, StructArray};
use arrow_buffer::{NullBuffer, OffsetBuffer};
use arrow_schema::{ArrowError, DataType, Fields};

use crate::json::members;
use crate::{Cells, Notation, Quoting, Span};

/// A column of JSON values.
#[derive(Debug)]
pub struct Nested {
    /// The parts that do not fit are NULL in it.
    pub array: ArrayRef,
    /// The rows that have such parts, in order.
    pub misfits: Vec<usize>,
    /// A key that no field of a struct has.
    pub stranger: Option<String>,
}

/// Reads each of the `texts` as JSON of `data_type`.
pub fn convert_json<'a>(
    texts: impl Iterator<Item = Option<&'a str>>,
    data_type: &DataType,
) -> Result<Nested, ArrowError> {
    let mut block = Vec::new();
    let span = |text: Option<&str>| {
        let start = block.len();
        block
            .extend_from_slice(text.map(str::trim_ascii).filter(|text| *text != "null").unwrap_or_default().as_bytes());
        Span::new(start, block.len())
    };
    let spans: Vec<Span> = texts.map(span).collect();
    let mut converter = Converter { cells: Cells::new(&block, &[], Some(Quoting::json(&block))), stranger: None };
    converter.cells.utf8 = true;
    let (array, mut misfits) = converter.convert(&spans, data_type)?;
    misfits.sort_unstable();
    misfits.dedup();
    Ok(Nested { array, misfits, stranger: converter.stranger })
}

struct Converter<'a> {
    cells: Cells<'a>,
    stranger: Option<String>,
}

/// The containers of one level.
struct Level {
    /// The key and the value of each member of each, and how many each has.
    parts: Vec<(Span, Span)>,
    offsets: OffsetBuffer<i32>,
    nulls: Option<NullBuffer>,
    misfits: Vec<usize>,
}

type Converted = Result<(ArrayRef, Vec<usize>), ArrowError>;

impl Converter<'_> {
    fn convert(&mut self, spans: &[Span], data_type: &DataType) -> Converted {
        if !data_type.is_nested() {
            let (array, misfits) = Cells { spans, ..self.cells }.convert(data_type, &Notation::default())?;
            if misfits.is_empty() {
                return Ok((array, misfits));
            }
            let mut is_misfit = vec![false; spans.len()];
            misfits.iter().for_each(|&row| is_misfit[row] = true);
            return Ok((arrow_select::nullif::nullif(&array, &BooleanArray::from(is_misfit))?, misfits));
        }
        let Level { parts, offsets, nulls, mut misfits } = self.cut(spans, data_type);
        let owner = |part: usize| offsets.partition_point(|&start| start as usize <= part) - 1;
        let values = || parts.iter().map(|(_, value)| *value).collect::<Vec<_>>();
        let array: ArrayRef = match data_type {
            DataType::Struct(fields) => {
                let mut columns = Vec::new();
                for (spans, field) in self.by_field(&parts, &offsets, fields).iter().zip(fields) {
                    let (column, inner) = self.convert(spans, field.data_type())?;
                    columns.push(column);
                    misfits.extend(inner);
                }
                Arc::new(StructArray::try_new_with_length(fields.clone(), columns, nulls, spans.len())?)
            }
            DataType::List(item) => {
                let (items, inner) = self.convert(&values(), item.data_type())?;
                misfits.extend(inner.into_iter().map(owner));
                Arc::new(ListArray::try_new(item.clone(), offsets, items, nulls)?)
            }
            DataType::Map(entry, sorted) if let DataType::Struct(pair) = entry.data_type() => {
                let keys: Vec<_> = parts.iter().map(|(key, _)| *key).collect();
                let (keys, bad_keys) =
                    Cells { spans: &keys, ..self.cells }.convert(pair[0].data_type(), &Notation::default())?;
                let (items, bad_items) = self.convert(&values(), pair[1].data_type())?;
                misfits.extend(bad_keys.into_iter().chain(bad_items).map(owner));
                let entries = StructArray::try_new(pair.clone(), vec![keys, items], None)?;
                Arc::new(MapArray::try_new(entry.clone(), offsets, entries, nulls, *sorted)?)
            }
            other => return Err(ArrowError::ParseError(format!("JSON cannot be read as {other}"))),
        };
        Ok((array, misfits))
    }

    fn cut(&self, spans: &[Span], data_type: &DataType) -> Level {
        let opener = if matches!(data_type, DataType::List(_)) { b'[' } else { b'{' };
        let (mut parts, mut offsets, mut misfits) = (Vec::with_capacity(4 * spans.len()), vec![0], Vec::new());
        let cut = |(row, &span): (usize, &Span)| {
            let (start, is_null) = (parts.len(), span.start == span.end);
            let fits = !is_null && members(self.cells.block, span, opener, &mut parts).is_some();
            if !fits && !is_null {
                parts.truncate(start);
                misfits.push(row);
            } else if matches!(data_type, DataType::Map(..)) && parts.len() > start + 1 {
                self.drop_repeated_keys(&mut parts, start);
            }
            offsets.push(parts.len() as i32);
            fits
        };
        let nulls = Some(spans.iter().enumerate().map(cut).collect::<NullBuffer>()).filter(|it| it.null_count() > 0);
        Level { parts, offsets: OffsetBuffer::new(offsets.into()), nulls, misfits }
    }

    /// Among the `parts` from `start` on, a key keeps its first place and its last value.
    fn drop_repeated_keys(&self, parts: &mut Vec<(Span, Span)>, start: usize) {
        let mut places = HashMap::new();
        for (key, value) in parts.split_off(start) {
            match *places.entry(self.cells.content(key)).or_insert(parts.len()) {
                place if place == parts.len() => parts.push((key, value)),
                place => parts[place].1 = value,
            }
        }
    }

    /// For each of the `fields`, its value in each object.
    fn by_field(&mut self, parts: &[(Span, Span)], offsets: &[i32], fields: &Fields) -> Vec<Vec<Span>> {
        let mut columns = vec![vec![Span::default(); offsets.len() - 1]; fields.len()];
        for (row, ends) in offsets.windows(2).enumerate() {
            for (usual, &(key, value)) in parts[ends[0] as usize..ends[1] as usize].iter().enumerate() {
                let key = self.cells.content(key);
                let is_it = |place: &usize| fields[*place].name().as_bytes().eq_ignore_ascii_case(&key);
                match (usual..fields.len()).chain(0..usual.min(fields.len())).find(is_it) {
                    Some(place) => columns[place][row] = value,
                    None => _ = self.stranger.get_or_insert_with(|| String::from_utf8_lossy(&key).into_owned()),
                }
            }
        }
        columns
    }
}
