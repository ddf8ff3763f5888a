//! Reads the fields of a stored key or value, one after another.

use weir_core::row_codec::RowCodec;
use weir_core::{Error, Result};

/// The bytes that are still to be read. To read past their end is an error.
#[derive(Clone, Copy)]
pub(crate) struct ValueReader<'a>(&'a [u8]);

impl<'a> ValueReader<'a> {
    #[inline]
    pub fn new(bytes: &'a [u8]) -> Self {
        Self(bytes)
    }

    #[cold]
    pub fn damaged() -> Error {
        Error::in_data("its state does not have the shape that the query needs")
    }

    #[inline]
    pub fn rest(&self) -> &'a [u8] {
        self.0
    }

    #[inline]
    pub fn array<const LENGTH: usize>(&mut self) -> Result<[u8; LENGTH]> {
        let (bytes, rest) = self.0.split_first_chunk().ok_or_else(Self::damaged)?;
        self.0 = rest;
        Ok(*bytes)
    }

    #[inline]
    pub fn bytes(&mut self, length: usize) -> Result<&'a [u8]> {
        let (bytes, rest) = self.0.split_at_checked(length).ok_or_else(Self::damaged)?;
        self.0 = rest;
        Ok(bytes)
    }

    /// Eight bytes, little-endian.
    #[inline]
    pub fn number(&mut self) -> Result<i64> {
        self.array().map(i64::from_le_bytes)
    }

    /// What [`write_varint`] wrote.
    #[inline]
    pub fn varint(&mut self) -> Result<u64> {
        let mut value = 0;
        for shift in (0..u64::BITS).step_by(7) {
            let [byte] = self.array()?;
            value |= u64::from(byte & 0x7f) << shift;
            if byte < 0x80 {
                return Ok(value);
            }
        }
        Err(Self::damaged())
    }

    /// A row that `codec` encoded.
    #[inline]
    pub fn row(&mut self, codec: &RowCodec) -> Result<&'a [u8]> {
        let (row, rest) = codec.split_row(self.0)?;
        self.0 = rest;
        Ok(row)
    }
}

/// Appends `value` as an unsigned LEB128 number.
#[inline]
pub(crate) fn write_varint(mut value: u64, out: &mut Vec<u8>) {
    while value >= 0x80 {
        out.push(value as u8 | 0x80);
        value >>= 7;
    }
    out.push(value as u8);
}
