//! What the encoders and decoders of all types share.

use std::ops::Range;

use arrow::array::{ArrayRef, BooleanBufferBuilder};
use arrow::buffer::NullBuffer;

use crate::{Error, Result};

/// Rows are converted a column at a time, in blocks of this many, so that a block's bytes stay in the cache.
pub(super) const BLOCK_ROWS: usize = 256;

/// The byte before a value that is not NULL.
pub(super) const VALID: u8 = 1;

/// Encodes one array.
pub(super) trait Encoder {
    /// Adds the length of each row's value to `lengths`. It is not called for a type with a fixed width.
    fn add_lengths(&self, _lengths: &mut [usize]) {}

    /// Appends its value to each of the writer's rows.
    fn write(&self, writer: &mut Writer);
}

/// Builds one array.
pub(super) trait Decoder {
    /// Takes a value from the front of each of `rows`. It gives `None` if the bytes are not such a value.
    fn read(&mut self, rows: &mut [&[u8]]) -> Option<()>;

    /// The array of all the values that were read.
    fn finish(self: Box<Self>) -> Result<ArrayRef>;
}

pub(super) fn damaged() -> Error {
    Error::in_data("a row in the state is damaged, or does not have the types that the query needs")
}

/// Appends to a block of rows, for which there is room in `bytes` already. That room is zeroed.
pub(super) struct Writer<'a> {
    pub bytes: &'a mut [u8],
    pub rows: Range<usize>,
    pub cursors: Cursors<'a>,
}

/// Where the next value of each row goes.
pub(super) enum Cursors<'a> {
    /// For rows of one width. All values that are appended have a fixed width.
    Spaced {
        first: usize,
        stride: usize,
    },
    Each(&'a mut [usize]),
}

impl Writer<'_> {
    /// Calls `write` with each row's index and the bytes from its cursor on. It returns how many it has used.
    #[inline(always)]
    pub fn append(&mut self, mut write: impl FnMut(usize, &mut [u8]) -> usize) {
        match &mut self.cursors {
            Cursors::Spaced { first, stride } => {
                let mut cursor = *first;
                let mut length = 0;
                for row in self.rows.clone() {
                    length = write(row, &mut self.bytes[cursor..]);
                    cursor += *stride;
                }
                *first += length;
            }
            Cursors::Each(cursors) => {
                for (row, cursor) in self.rows.clone().zip(cursors.iter_mut()) {
                    *cursor += write(row, &mut self.bytes[*cursor..]);
                }
            }
        }
    }
}

#[inline(always)]
pub(super) fn is_null(nulls: Option<&NullBuffer>, row: usize) -> bool {
    nulls.is_some_and(|nulls| nulls.is_null(row))
}

/// The indices of the NULLs in an array that is being built.
#[derive(Default)]
pub(super) struct NullRows(Vec<usize>);

impl NullRows {
    #[inline]
    pub fn push(&mut self, row: usize) {
        self.0.push(row);
    }

    pub fn finish(&self, row_count: usize) -> Option<NullBuffer> {
        if self.0.is_empty() {
            return None;
        }
        let mut validity = BooleanBufferBuilder::new(row_count);
        validity.append_n(row_count, true);
        for &row in &self.0 {
            validity.set_bit(row, false);
        }
        Some(validity.finish().into())
    }
}

#[inline(always)]
pub(super) fn varint_length(number: usize) -> usize {
    if number < 0x80 { 1 } else { number.ilog2() as usize / 7 + 1 }
}

/// Writes `number` at the start of `out`, and gives its length.
#[inline(always)]
pub(super) fn write_varint(mut number: usize, out: &mut [u8]) -> usize {
    let mut length = 0;
    while number >= 0x80 {
        out[length] = number as u8 | 0x80;
        number >>= 7;
        length += 1;
    }
    out[length] = number as u8;
    length + 1
}

/// Takes a varint from the front of `bytes`.
#[inline(always)]
pub(super) fn read_varint(bytes: &mut &[u8]) -> Option<usize> {
    let mut number = 0;
    let mut shift = 0;
    loop {
        let byte = *bytes.split_off_first()?;
        number |= usize::from(byte & 0x7f).checked_shl(shift)?;
        if byte < 0x80 {
            return Some(number);
        }
        shift += 7;
    }
}
