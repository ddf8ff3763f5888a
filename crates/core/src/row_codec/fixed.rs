//! Values of a fixed size: numbers, times, booleans and fixed-size binary.

use std::sync::Arc;

use arrow::array::{
    Array, ArrayRef, AsArray, BooleanArray, FixedSizeBinaryArray, NullArray, PrimitiveArray, downcast_primitive,
    downcast_primitive_array,
};
use arrow::buffer::{BooleanBuffer, Buffer, MutableBuffer, NullBuffer};
use arrow::datatypes::DataType;

use super::column::{Column, Encoding, Layout, unsupported};
use super::cursor::{Decoder, Encoder, NullRows, VALID, Writer, is_null};
use crate::Result;

const _: () = assert!(cfg!(target_endian = "little"), "numbers are copied as they are in memory");

const SIGN_BIT: u8 = 0x80;

/// What decides the order of a number's bits.
#[derive(Clone, Copy, Debug)]
pub(super) enum Number {
    Unsigned,
    Signed,
    Float,
    /// One or two signed parts of four bytes, and then one that is half of the whole.
    Interval,
}

impl Number {
    /// Turns little-endian bytes into bytes that compare as the numbers do.
    #[inline(always)]
    fn make_ordered(self, bytes: &mut [u8]) {
        if let Self::Interval = self {
            return for_each_part(bytes, |part| {
                part.reverse();
                part[0] ^= SIGN_BIT;
            });
        }
        bytes.reverse();
        match self {
            Self::Float if bytes[0] >= SIGN_BIT => invert(bytes, u8::MAX),
            Self::Unsigned => {}
            _ => bytes[0] ^= SIGN_BIT,
        }
    }

    /// The reverse of [`Self::make_ordered`].
    #[inline(always)]
    fn make_plain(self, bytes: &mut [u8]) {
        match self {
            Self::Interval => {
                return for_each_part(bytes, |part| {
                    part[0] ^= SIGN_BIT;
                    part.reverse();
                });
            }
            Self::Float if bytes[0] < SIGN_BIT => invert(bytes, u8::MAX),
            Self::Unsigned => {}
            _ => bytes[0] ^= SIGN_BIT,
        }
        bytes.reverse();
    }
}

fn for_each_part(interval: &mut [u8], mut change: impl FnMut(&mut [u8])) {
    let (first_parts, last_part) = interval.split_at_mut(interval.len() / 2);
    first_parts.chunks_mut(4).for_each(&mut change);
    change(last_part);
}

#[inline(always)]
fn invert(bytes: &mut [u8], mask: u8) {
    for byte in bytes {
        *byte ^= mask;
    }
}

/// Encodes and decodes the type Null, which takes no bytes.
#[derive(Default)]
pub(super) struct Nothing {
    row_count: usize,
}

impl Encoder for Nothing {
    fn write(&self, _writer: &mut Writer) {}
}

impl Decoder for Nothing {
    fn read(&mut self, rows: &mut [&[u8]]) -> Option<()> {
        self.row_count += rows.len();
        Some(())
    }

    fn finish(self: Box<Self>) -> Result<ArrayRef> {
        Ok(Arc::new(NullArray::new(self.row_count)))
    }
}

struct NumberEncoder<'a, const SIZE: usize> {
    encoding: Encoding,
    number: Number,
    values: &'a [[u8; SIZE]],
    nulls: Option<&'a NullBuffer>,
}

pub(super) fn number_encoder<'a>(
    encoding: Encoding,
    number: Number,
    size: usize,
    array: &'a ArrayRef,
) -> Result<Box<dyn Encoder + 'a>> {
    let array = array.as_ref();
    let nulls = array.nulls().filter(|nulls| nulls.null_count() > 0);
    let bytes: &[u8] = downcast_primitive_array!(
        array => array.values().inner().as_slice(),
        other => return Err(unsupported(other))
    );
    Ok(match size {
        1 => Box::new(NumberEncoder::<1> { encoding, number, values: bytes.as_chunks().0, nulls }),
        2 => Box::new(NumberEncoder::<2> { encoding, number, values: bytes.as_chunks().0, nulls }),
        4 => Box::new(NumberEncoder::<4> { encoding, number, values: bytes.as_chunks().0, nulls }),
        8 => Box::new(NumberEncoder::<8> { encoding, number, values: bytes.as_chunks().0, nulls }),
        16 => Box::new(NumberEncoder::<16> { encoding, number, values: bytes.as_chunks().0, nulls }),
        32 => Box::new(NumberEncoder::<32> { encoding, number, values: bytes.as_chunks().0, nulls }),
        _ => return Err(unsupported(array.data_type())),
    })
}

impl<const SIZE: usize> NumberEncoder<'_, SIZE> {
    #[inline(always)]
    fn write_with(&self, writer: &mut Writer, nulls: Option<&NullBuffer>, change: impl Fn(&mut [u8])) {
        let values = self.values;
        writer.append(|row, out| {
            let out = &mut out[..1 + SIZE];
            if is_null(nulls, row) {
                out[0] = self.encoding.null;
            } else {
                let mut value = values[row];
                change(&mut value);
                out[0] = VALID;
                out[1..].copy_from_slice(&value);
            }
            1 + SIZE
        });
    }

    #[inline(always)]
    fn write_ordered(&self, writer: &mut Writer, number: Number) {
        let mask = self.encoding.mask;
        self.write_with(writer, self.nulls, |value| {
            number.make_ordered(value);
            invert(value, mask);
        });
    }
}

impl<const SIZE: usize> Encoder for NumberEncoder<'_, SIZE> {
    /// The common cases each get a loop of their own, with nothing to decide for a row.
    fn write(&self, writer: &mut Writer) {
        match (self.encoding.is_ordered, self.number, self.nulls) {
            (false, _, None) => self.write_with(writer, None, |_| {}),
            (false, _, nulls) => self.write_with(writer, nulls, |_| {}),
            (true, Number::Signed, _) => self.write_ordered(writer, Number::Signed),
            (true, Number::Float, _) => self.write_ordered(writer, Number::Float),
            (true, number, _) => self.write_ordered(writer, number),
        }
    }
}

/// Encodes values of `size` bytes, which `write_value` writes for a row.
struct SizedEncoder<'a, F> {
    encoding: Encoding,
    size: usize,
    nulls: Option<&'a NullBuffer>,
    write_value: F,
}

pub(super) fn boolean_encoder(encoding: Encoding, array: &ArrayRef) -> Box<dyn Encoder + '_> {
    let values = array.as_boolean().values();
    let write_value = move |row: usize, out: &mut [u8]| out[0] = u8::from(values.value(row)) ^ encoding.mask;
    Box::new(SizedEncoder { encoding, size: 1, nulls: array.nulls(), write_value })
}

pub(super) fn binary_encoder(encoding: Encoding, array: &ArrayRef) -> Box<dyn Encoder + '_> {
    let array = array.as_fixed_size_binary();
    let write_value = move |row: usize, out: &mut [u8]| {
        out.copy_from_slice(array.value(row));
        invert(out, encoding.mask);
    };
    Box::new(SizedEncoder { encoding, size: array.value_length() as usize, nulls: array.nulls(), write_value })
}

impl<F: Fn(usize, &mut [u8])> Encoder for SizedEncoder<'_, F> {
    fn write(&self, writer: &mut Writer) {
        writer.append(|row, out| {
            if is_null(self.nulls, row) {
                out[0] = self.encoding.null;
            } else {
                out[0] = VALID;
                (self.write_value)(row, &mut out[1..1 + self.size]);
            }
            1 + self.size
        });
    }
}

struct SizedDecoder<'a> {
    column: &'a Column,
    size: usize,
    values: MutableBuffer,
    nulls: NullRows,
    row_count: usize,
}

pub(super) fn decoder(column: &Column, size: usize, capacity: usize) -> Box<dyn Decoder + '_> {
    // An allocation with the alignment of the widest number costs less than one with Arrow's default.
    let values = MutableBuffer::from(Vec::<i128>::with_capacity((size * capacity).div_ceil(size_of::<i128>())));
    Box::new(SizedDecoder { column, size, values, nulls: NullRows::default(), row_count: 0 })
}

impl SizedDecoder<'_> {
    /// `size` is the decoder's own. Where it is a constant, a value is copied by a single move.
    #[inline(always)]
    fn read_sized(&mut self, rows: &mut [&[u8]], size: usize) -> Option<()> {
        let start = self.values.len();
        self.values.resize(start + size * rows.len(), 0);
        let values = &mut self.values.as_slice_mut()[start..];
        for (index, row) in rows.iter_mut().enumerate() {
            let (encoded, rest) = row.split_at_checked(1 + size)?;
            values[index * size..][..size].copy_from_slice(&encoded[1..]);
            if encoded[0] != VALID {
                self.nulls.push(self.row_count + index);
            }
            *row = rest;
        }
        self.row_count += rows.len();
        if self.column.encoding.is_ordered {
            invert(values, self.column.encoding.mask);
            if let Layout::Number(number, _) = self.column.layout {
                values.chunks_exact_mut(size).for_each(|value| number.make_plain(value));
            }
        }
        Some(())
    }
}

impl Decoder for SizedDecoder<'_> {
    fn read(&mut self, rows: &mut [&[u8]]) -> Option<()> {
        match self.size {
            1 => self.read_sized(rows, 1),
            2 => self.read_sized(rows, 2),
            4 => self.read_sized(rows, 4),
            8 => self.read_sized(rows, 8),
            16 => self.read_sized(rows, 16),
            size => self.read_sized(rows, size),
        }
    }

    fn finish(self: Box<Self>) -> Result<ArrayRef> {
        let row_count = self.row_count;
        let nulls = self.nulls.finish(row_count);
        let data_type = &self.column.data_type;
        let values = Buffer::from(self.values);
        macro_rules! numbers {
            ($type:ty) => {
                Arc::new(PrimitiveArray::<$type>::try_new(values.into(), nulls)?.with_data_type(data_type.clone()))
            };
        }
        let array: ArrayRef = downcast_primitive! {
            data_type => (numbers),
            DataType::Boolean => {
                Arc::new(BooleanArray::new(BooleanBuffer::collect_bool(row_count, |row| values[row] == 1), nulls))
            }
            _ => Arc::new(FixedSizeBinaryArray::try_new_with_len(self.size as i32, values, nulls, row_count)?),
        };
        Ok(array)
    }
}
