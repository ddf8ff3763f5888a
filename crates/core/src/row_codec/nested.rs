//! Values that are made of other values: lists, maps, structs, unions and dictionaries.

use std::sync::Arc;

use arrow::array::{
    Array, ArrayRef, AsArray, FixedSizeListArray, ListArray, MapArray, StructArray, UInt64Array, UnionArray, make_array,
};
use arrow::buffer::OffsetBuffer;
use arrow::compute::{CastOptions, cast, cast_with_options, take};
use arrow::datatypes::{DataType, UnionMode};

use super::EncodedRows;
use super::column::{Column, Decoders, Encoding, Layout, decoders, finish_all, read_all, read_validity, unsupported};
use super::cursor::{Decoder, Encoder, NullRows, VALID, Writer, damaged, read_varint, write_varint};
use crate::Result;
use crate::short_bytes::copy;

/// In an ordered list, the byte before each element.
const LIST_ELEMENT: u8 = 1;
const LIST_END: u8 = 0;

const MAX_VARINT_BYTES: usize = 10;

/// A nested column is encoded by itself, and then copied into the rows.
impl Encoder for EncodedRows {
    fn add_lengths(&self, lengths: &mut [usize]) {
        for (length, value) in lengths.iter_mut().zip(self.iter()) {
            *length += value.len();
        }
    }

    fn write(&self, writer: &mut Writer) {
        writer.append(|row, out| copy(self.row(row), out));
    }
}

fn encode_one(column: &Column, array: &ArrayRef) -> Result<EncodedRows> {
    EncodedRows::new(std::slice::from_ref(column), &[array], array.len())
}

/// The values of `array`, where `write` appends one that is not NULL.
fn encode_each(column: &Column, array: &ArrayRef, mut write: impl FnMut(usize, &mut Vec<u8>)) -> EncodedRows {
    let null = if array.null_count() > 0 { column.null() } else { Vec::new() };
    let mut bytes = Vec::new();
    let mut offsets = Vec::with_capacity(array.len() + 1);
    offsets.push(0);
    for row in 0..array.len() {
        if array.is_null(row) {
            bytes.extend_from_slice(&null);
        } else {
            write(row, &mut bytes);
        }
        offsets.push(bytes.len());
    }
    EncodedRows { bytes, offsets, width: 0, row_count: array.len() }
}

/// The values of `array`, which has the nested type of `column`.
pub(super) fn encode(column: &Column, array: &ArrayRef) -> Result<EncodedRows> {
    match &column.layout {
        Layout::List(element) => encode_lists(column, element, array),
        Layout::FixedList(element, size) => {
            let elements = encode_one(element, array.as_fixed_size_list().values())?;
            Ok(encode_each(column, array, |row, out| {
                out.push(VALID);
                out.extend_from_slice(elements.span(row * size, (row + 1) * size));
            }))
        }
        Layout::Struct(fields) => {
            let members: Vec<_> = array.as_struct().columns().iter().collect();
            let members = EncodedRows::new(fields, &members, array.len())?;
            Ok(encode_each(column, array, |row, out| {
                out.push(VALID);
                out.extend_from_slice(members.row(row));
            }))
        }
        Layout::Union(variants) => {
            let union = array.as_union();
            let mut values = vec![EncodedRows::default(); 1 << u8::BITS];
            for (id, variant) in variants {
                values[usize::from(*id as u8)] = encode_one(variant, union.child(*id))?;
            }
            Ok(encode_each(column, array, |row, out| {
                let id = union.type_id(row) as u8;
                out.push(id ^ column.encoding.mask);
                out.extend_from_slice(values[usize::from(id)].row(union.value_offset(row)));
            }))
        }
        Layout::Converted(simpler) => match array.as_any_dictionary_opt() {
            Some(dictionary) => encode_one(simpler, &take(dictionary.values(), dictionary.keys(), None)?),
            None => encode_one(simpler, &cast(array, &simpler.data_type)?),
        },
        _ => Err(unsupported(&column.data_type)),
    }
}

fn encode_lists(column: &Column, element: &Column, array: &ArrayRef) -> Result<EncodedRows> {
    let (offsets, elements): (_, &dyn Array) = match array.as_map_opt() {
        Some(maps) => (maps.value_offsets(), maps.entries()),
        None => (array.as_list::<i32>().value_offsets(), array.as_list::<i32>().values().as_ref()),
    };
    let first = offsets[0] as usize;
    let elements = encode_one(element, &elements.slice(first, offsets[array.len()] as usize - first))?;
    let Encoding { is_ordered, mask, .. } = column.encoding;
    Ok(encode_each(column, array, |row, out| {
        let start = offsets[row] as usize - first;
        let end = offsets[row + 1] as usize - first;
        if is_ordered {
            out.push(VALID);
            for index in start..end {
                out.push(LIST_ELEMENT ^ mask);
                out.extend_from_slice(elements.row(index));
            }
            out.push(LIST_END ^ mask);
        } else {
            let mut header = [0; MAX_VARINT_BYTES];
            let length = write_varint(end - start + 1, &mut header);
            out.extend_from_slice(&header[..length]);
            out.extend_from_slice(elements.span(start, end));
        }
    }))
}

/// Takes a list from the front of `row`, gives each element to `visit`, and says whether the list is not NULL.
pub(super) fn read_list<'a>(
    encoding: Encoding,
    element: &Column,
    row: &mut &'a [u8],
    mut visit: impl FnMut(&'a [u8]),
) -> Option<bool> {
    if !encoding.is_ordered {
        let header = read_varint(row)?;
        i32::try_from(header).ok()?;
        for _ in 1..header {
            visit(element.split_off(row)?);
        }
        return Some(header > 0);
    }
    let is_valid = read_validity(row)?;
    while is_valid && row.split_off_first()? ^ encoding.mask == LIST_ELEMENT {
        visit(element.split_off(row)?);
    }
    Some(is_valid)
}

struct NestedDecoder<'a> {
    column: &'a Column,
    children: Decoders<'a>,
    nulls: NullRows,
    row_count: usize,
    /// How many values each child has read. It is kept for lists and unions.
    child_counts: Vec<i32>,
    /// Where each list, or each value of a union, starts in its child.
    offsets: Vec<i32>,
    type_ids: Vec<i8>,
}

pub(super) fn decoder(column: &Column, capacity: usize) -> Box<dyn Decoder + '_> {
    let children = match &column.layout {
        Layout::List(child) | Layout::FixedList(child, _) | Layout::Converted(child) => vec![child.decoder(capacity)],
        Layout::Struct(fields) => decoders(fields, capacity),
        Layout::Union(variants) => variants.iter().map(|(_, variant)| variant.decoder(0)).collect(),
        _ => Vec::new(),
    };
    Box::new(NestedDecoder {
        column,
        child_counts: vec![0; children.len()],
        children,
        nulls: NullRows::default(),
        row_count: 0,
        offsets: Vec::new(),
        type_ids: Vec::new(),
    })
}

impl NestedDecoder<'_> {
    fn read_validities(&mut self, rows: &mut [&[u8]]) -> Option<()> {
        for (index, row) in rows.iter_mut().enumerate() {
            if !read_validity(row)? {
                self.nulls.push(self.row_count + index);
            }
        }
        Some(())
    }

    fn read_lists(&mut self, element: &Column, rows: &mut [&[u8]]) -> Option<()> {
        let mut elements = Vec::new();
        for (index, row) in rows.iter_mut().enumerate() {
            self.offsets.push(self.child_counts[0]);
            let before = elements.len();
            if !read_list(self.column.encoding, element, row, |element| elements.push(element))? {
                self.nulls.push(self.row_count + index);
            }
            self.child_counts[0] = self.child_counts[0].checked_add((elements.len() - before).try_into().ok()?)?;
        }
        self.children[0].read(&mut elements)
    }

    fn read_union(&mut self, variants: &[(i8, Column)], row: &mut &[u8]) -> Option<()> {
        let id = (row.split_off_first()? ^ self.column.encoding.mask) as i8;
        let chosen = variants.iter().position(|variant| variant.0 == id)?;
        self.type_ids.push(id);
        self.offsets.push(self.child_counts[chosen]);
        self.child_counts[chosen] += 1;
        if let DataType::Union(_, UnionMode::Sparse) = self.column.data_type {
            for other in (0..variants.len()).filter(|&other| other != chosen) {
                self.children[other].read(&mut [&variants[other].1.null()])?;
            }
        }
        self.children[chosen].read(std::slice::from_mut(row))
    }
}

impl Decoder for NestedDecoder<'_> {
    fn read(&mut self, rows: &mut [&[u8]]) -> Option<()> {
        match &self.column.layout {
            Layout::List(element) => self.read_lists(element, rows)?,
            Layout::FixedList(element, size) => {
                self.read_validities(rows)?;
                let mut elements = Vec::with_capacity(size * rows.len());
                for row in rows.iter_mut() {
                    for _ in 0..*size {
                        elements.push(element.split_off(row)?);
                    }
                }
                self.children[0].read(&mut elements)?;
            }
            Layout::Struct(_) => {
                self.read_validities(rows)?;
                read_all(&mut self.children, rows)?;
            }
            Layout::Union(variants) => rows.iter_mut().try_for_each(|row| self.read_union(variants, row))?,
            _ => read_all(&mut self.children, rows)?,
        }
        self.row_count += rows.len();
        Some(())
    }

    fn finish(self: Box<Self>) -> Result<ArrayRef> {
        let Self { column, children, nulls, row_count, child_counts, mut offsets, type_ids } = *self;
        let nulls = nulls.finish(row_count);
        let mut children = finish_all(children)?;
        match &column.data_type {
            DataType::Struct(fields) => {
                return Ok(Arc::new(StructArray::try_new_with_length(fields.clone(), children, nulls, row_count)?));
            }
            DataType::Union(fields, mode) => {
                let offsets = (*mode == UnionMode::Dense).then(|| offsets.into());
                return Ok(Arc::new(UnionArray::try_new(fields.clone(), type_ids.into(), offsets, children)?));
            }
            _ => {}
        }
        let child = children.pop().ok_or_else(damaged)?;
        offsets.extend(child_counts);
        let offsets = OffsetBuffer::new(offsets.into());
        Ok(match &column.data_type {
            DataType::List(field) => Arc::new(ListArray::try_new(field.clone(), offsets, child, nulls)?),
            DataType::Map(field, is_sorted) => {
                Arc::new(MapArray::try_new(field.clone(), offsets, child.as_struct().clone(), nulls, *is_sorted)?)
            }
            DataType::FixedSizeList(field, size) => {
                Arc::new(FixedSizeListArray::try_new_with_length(field.clone(), *size, child, nulls, row_count)?)
            }
            data_type @ DataType::Dictionary(key_type, _) => {
                cast(&child, data_type).or_else(|_| dictionary_of_each(child, key_type, data_type))?
            }
            data_type => cast(&child, data_type)?,
        })
    }
}

/// A dictionary with an entry for each of `values`, for the types of which Arrow cannot find the distinct ones.
fn dictionary_of_each(values: ArrayRef, key_type: &DataType, data_type: &DataType) -> Result<ArrayRef> {
    let keys = UInt64Array::new((0..values.len() as u64).collect(), values.logical_nulls());
    let keys = cast_with_options(&keys, key_type, &CastOptions { safe: false, ..CastOptions::default() })?;
    let data = keys.to_data().into_builder().data_type(data_type.clone()).child_data(vec![values.to_data()]);
    Ok(make_array(data.build()?))
}
