//! JSON to arrays, structs and maps. One pass notes where the plain values are, and those are converted by column.

use std::collections::HashMap;
use std::sync::Arc;

use arrow_array::{ArrayRef, BooleanArray, ListArray, MapArray, StructArray};
use arrow_buffer::{NullBuffer, OffsetBuffer};
use arrow_schema::{ArrowError, DataType};

use super::key_cache::{KeyCache, Next};
use super::syntax::{MAX_DEPTH, each_member, value_end};
use crate::{Cells, Notation, Quoting, Span};

/// A column of JSON values.
#[derive(Debug)]
pub struct NestedColumn {
    /// The column. Any part of a value that does not fit is NULL.
    pub array: ArrayRef,
    /// The rows that have such parts, in order.
    pub misfits: Vec<usize>,
    /// A key that no field of a struct has.
    pub unknown_key: Option<String>,
}

/// Reads each of the `texts` as JSON of `data_type`.
pub fn convert_json<'a>(
    texts: impl Iterator<Item = Option<&'a str>>,
    data_type: &DataType,
) -> Result<NestedColumn, ArrowError> {
    let mut block = Vec::with_capacity(32 * texts.size_hint().0);
    let span = |text: Option<&str>| {
        let start = block.len();
        block.extend_from_slice(text.map_or("null", str::trim_ascii).as_bytes());
        Span::new(start, block.len())
    };
    let spans: Vec<Span> = texts.map(span).collect();
    let mut builder = NestedBuilder::new(&block, data_type, MAX_DEPTH);
    for (row, span) in spans.into_iter().enumerate() {
        let text = &block[..span.end as usize];
        if builder.read(row, text, span.start as usize) != Some(text.len()) {
            builder.truncate(row);
        }
        builder.end_row(row, false);
    }
    builder.finish()
}

/// Builds a nested column, a row at a time.
pub struct NestedBuilder<'a> {
    root: NestedValues<'a>,
    reader: Reader<'a>,
}

impl<'a> NestedBuilder<'a> {
    /// A builder for values in `block`, which must be UTF-8, that may nest `levels` deep.
    pub fn new(block: &'a [u8], data_type: &'a DataType, levels: usize) -> Self {
        let cells = Cells { utf8: true, ..Cells::new(block, &[], Some(Quoting::json(block))) };
        Self { root: NestedValues::of(data_type, levels), reader: Reader { cells, unknown_key: None } }
    }

    /// Takes the value at `start` for this `row`, and gives its end. `None` if it is no JSON.
    pub fn read(&mut self, row: usize, text: &[u8], start: usize) -> Option<usize> {
        if self.root.spans.len() > row {
            self.truncate(row);
        }
        self.reader.read(&mut self.root, text, start)
    }

    /// Ends `row`. If no value was read for it, it becomes NULL if it `is_null`, and else a misfit.
    #[inline]
    pub fn end_row(&mut self, row: usize, is_null: bool) {
        if self.root.spans.len() > row {
            return;
        }
        if is_null {
            self.root.push(Span::default());
        } else {
            self.root.push_misfit();
        }
    }

    pub fn truncate(&mut self, rows: usize) {
        self.root.truncate(rows);
    }

    pub fn finish(self) -> Result<NestedColumn, ArrowError> {
        let (array, mut misfits) = self.root.finish(self.reader.cells)?;
        misfits.sort_unstable();
        misfits.dedup();
        Ok(NestedColumn { array, misfits, unknown_key: self.reader.unknown_key })
    }
}

/// The values of one part of a type: the column itself, a field, or the items of a list.
struct NestedValues<'a> {
    data_type: &'a DataType,
    /// Where each value is. NULL is an empty span.
    spans: Vec<Span>,
    /// For each list or map, how many items there are up to its end.
    ends: Vec<i32>,
    /// A struct's fields, a list's items, or a map's keys and values.
    children: Vec<NestedValues<'a>>,
    misfits: Vec<usize>,
    key_cache: KeyCache,
    /// How deeply a value here may nest.
    levels: usize,
}

impl<'a> NestedValues<'a> {
    fn of(data_type: &'a DataType, levels: usize) -> Self {
        let inner = levels.saturating_sub(1);
        let children = match data_type {
            DataType::Struct(fields) => fields.iter().map(|field| Self::of(field.data_type(), inner)).collect(),
            DataType::List(item) => vec![Self::of(item.data_type(), inner)],
            DataType::Map(entry, _) => Self::of(entry.data_type(), levels).children,
            _ => Vec::new(),
        };
        Self {
            data_type,
            spans: Vec::new(),
            ends: Vec::new(),
            children,
            misfits: Vec::new(),
            key_cache: KeyCache::default(),
            levels,
        }
    }

    /// Ends a value, whose parts have been read. The fields that it lacks are NULL.
    #[inline]
    fn push(&mut self, span: Span) {
        self.spans.push(span);
        match (self.data_type, &mut self.children[..]) {
            (_, []) => {}
            (DataType::Struct(_), fields) => {
                for field in fields {
                    if field.spans.len() < self.spans.len() {
                        field.push(Span::default());
                    }
                }
            }
            (_, [items, ..]) => self.ends.push(items.spans.len() as i32),
        }
    }

    fn push_misfit(&mut self) {
        self.misfits.push(self.spans.len());
        self.push(Span::default());
    }

    /// Drops all but the first `count` values, and whatever has been read of a next.
    fn truncate(&mut self, count: usize) {
        self.spans.truncate(count);
        self.ends.truncate(count);
        while self.misfits.pop_if(|misfit| *misfit >= count).is_some() {}
        let is_struct = matches!(self.data_type, DataType::Struct(_));
        let kept = if is_struct { count } else { self.ends.last().map_or(0, |&end| end as usize) };
        for child in &mut self.children {
            child.truncate(kept);
        }
    }

    /// The values as an array, and the indexes of those with a part that does not fit.
    fn finish(self, cells: Cells) -> Result<(ArrayRef, Vec<usize>), ArrowError> {
        let Self { data_type, spans, ends, children, mut misfits, .. } = self;
        if !data_type.is_nested() {
            let (array, unfit) = Cells { spans: &spans, ..cells }.convert(data_type, &Notation::default())?;
            if unfit.is_empty() {
                return Ok((array, misfits));
            }
            let mut is_unfit = vec![false; spans.len()];
            for &row in &unfit {
                is_unfit[row] = true;
            }
            return Ok((
                arrow_select::nullif::nullif(&array, &BooleanArray::from(is_unfit))?,
                [misfits, unfit].concat(),
            ));
        }
        let is_struct = matches!(data_type, DataType::Struct(_));
        let mut columns = Vec::new();
        for (position, child) in children.into_iter().enumerate() {
            // A key cannot be NULL, even where it does not fit.
            let (column, inner) = match data_type {
                DataType::Map(..) if position == 0 => {
                    Cells { spans: &child.spans, ..cells }.convert(child.data_type, &Notation::default())?
                }
                _ => child.finish(cells)?,
            };
            let owner = |part: usize| if is_struct { part } else { ends.partition_point(|&end| end as usize <= part) };
            misfits.extend(inner.into_iter().map(owner));
            columns.push(column);
        }
        let nulls: NullBuffer = spans.iter().map(|span| span.end > 0).collect();
        let nulls = (nulls.null_count() > 0).then_some(nulls);
        let offsets = OffsetBuffer::new([0].into_iter().chain(ends).collect());
        let array: ArrayRef = match data_type {
            DataType::Struct(fields) => {
                Arc::new(StructArray::try_new_with_length(fields.clone(), columns, nulls, spans.len())?)
            }
            DataType::List(item) => Arc::new(ListArray::try_new(item.clone(), offsets, columns.remove(0), nulls)?),
            DataType::Map(entry, sorted) if let DataType::Struct(pair) = entry.data_type() => {
                let entries = StructArray::try_new(pair.clone(), columns, None)?;
                Arc::new(MapArray::try_new(entry.clone(), offsets, entries, nulls, *sorted)?)
            }
            other => return Err(ArrowError::ParseError(format!("JSON cannot be read as {other}"))),
        };
        Ok((array, misfits))
    }
}

struct Reader<'a> {
    cells: Cells<'a>,
    unknown_key: Option<String>,
}

impl Reader<'_> {
    /// Adds the value at `start` to `node`, and gives its end. `None` if it is no JSON.
    #[inline(always)]
    fn read(&mut self, node: &mut NestedValues, text: &[u8], start: usize) -> Option<usize> {
        let first = *text.get(start)?;
        if let (b'[', DataType::List(_)) | (b'{', DataType::Struct(_) | DataType::Map(..)) = (first, node.data_type) {
            let end = self.read_parts(node, text, start)?;
            node.push(Span::new(start, end));
            return Some(end);
        }
        let end = value_end(text, start, node.levels)?;
        match first {
            b'n' => node.push(Span::default()),
            _ if node.children.is_empty() => node.spans.push(Span::new(start, end)),
            _ => node.push_misfit(),
        }
        Some(end)
    }

    /// Adds the parts of the object or array at `start` to the children of `node`, and gives its end.
    #[inline(never)]
    fn read_parts(&mut self, node: &mut NestedValues, text: &[u8], start: usize) -> Option<usize> {
        let row = node.spans.len();
        let children = &mut node.children;
        let inner = node.levels.checked_sub(1)?;
        match node.data_type {
            DataType::Struct(fields) => {
                let mut position = 0;
                let mut at = start;
                loop {
                    let field_of = |key: &[u8]| {
                        let found = fields.iter().position(|field| field.name().as_bytes().eq_ignore_ascii_case(key));
                        if found.is_none() {
                            self.unknown_key.get_or_insert_with(|| String::from_utf8_lossy(key).into_owned());
                        }
                        found
                    };
                    at = match node.key_cache.next(position, text, at, field_of) {
                        Next::Value(value, Some(field)) => {
                            if children[field].spans.len() > row {
                                children[field].truncate(row);
                            }
                            self.read(&mut children[field], text, value)?
                        }
                        Next::Value(value, None) => value_end(text, value, inner)?,
                        Next::End(end) => return Some(end),
                        Next::Broken(_) => return None,
                    };
                    position += 1;
                }
            }
            DataType::List(_) => each_member(text, start, |_, at| self.read(&mut children[0], text, at)),
            _ => {
                // A key that is repeated keeps its first place, and its last value.
                let mut entries = Vec::new();
                let mut positions = HashMap::new();
                let end = each_member(text, start, |key, at| {
                    match *positions.entry(self.cells.content(key)).or_insert(entries.len()) {
                        position if position == entries.len() => entries.push((key, at)),
                        position => entries[position].1 = at,
                    }
                    value_end(text, at, inner)
                })?;
                for (key, at) in entries {
                    children[0].push(key);
                    self.read(&mut children[1], text, at)?;
                }
                Some(end)
            }
        }
    }
}
