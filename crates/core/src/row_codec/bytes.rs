//! Text and binary values.

use std::marker::PhantomData;
use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, BinaryViewArray, GenericByteArray, StringViewArray};
use arrow::buffer::{Buffer, NullBuffer, OffsetBuffer};
use arrow::datatypes::{
    ArrowNativeType, BinaryType, ByteArrayType, DataType, LargeBinaryType, LargeUtf8Type, Utf8Type,
};

use super::column::{Column, Encoding, Layout, read_validity};
use super::cursor::{
    Decoder, Encoder, NullRows, VALID, Writer, damaged, is_null, read_varint, varint_length, write_varint,
};
use crate::{Error, Result, short_bytes};

/// What is added to each byte of ordered text, to keep it above NULL and [`TEXT_END`].
const TEXT_SHIFT: u8 = 2;
const TEXT_END: u8 = 1;
const BINARY_END: u8 = 0;
/// In ordered binary, a byte up to this one becomes this one, and then the byte plus one.
const BINARY_ESCAPE: u8 = 1;

/// The longest value that Arrow keeps inside its view.
const MAX_INLINE_BYTES: usize = 12;
/// The offset in a view is a signed number of 32 bits.
const MAX_BUFFER_BYTES: usize = i32::MAX as usize;
/// The bits of an inline view that are clear if its value is ASCII.
const NON_ASCII_BITS: u128 = u128::from_le_bytes([0x80; 16]) << 32;

/// How the end of a value is known.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Form {
    Plain,
    OrderedText,
    OrderedBinary,
}

impl Form {
    pub fn of(column: &Column) -> Self {
        match column.layout {
            _ if !column.encoding.is_ordered => Self::Plain,
            Layout::Text => Self::OrderedText,
            _ => Self::OrderedBinary,
        }
    }

    #[inline(always)]
    fn length(self, value: &[u8]) -> usize {
        match self {
            Self::Plain => varint_length(value.len() + 1) + value.len(),
            Self::OrderedText => value.len() + 1,
            Self::OrderedBinary => value.len() + value.iter().filter(|&&byte| byte <= BINARY_ESCAPE).count() + 2,
        }
    }

    /// Writes `value` at the start of `out`, and gives its length there.
    #[inline(always)]
    fn write(self, mask: u8, value: &[u8], out: &mut [u8]) -> usize {
        match self {
            Self::Plain => {
                let header = write_varint(value.len() + 1, out);
                header + short_bytes::copy(value, &mut out[header..])
            }
            Self::OrderedText => {
                short_bytes::map(value, out, |byte| byte.wrapping_add(TEXT_SHIFT) ^ mask);
                out[value.len()] = TEXT_END ^ mask;
                value.len() + 1
            }
            Self::OrderedBinary => {
                out[0] = VALID;
                let mut length = 1;
                for &byte in value {
                    if byte <= BINARY_ESCAPE {
                        out[length] = BINARY_ESCAPE ^ mask;
                        length += 1;
                    }
                    out[length] = (byte + u8::from(byte <= BINARY_ESCAPE)) ^ mask;
                    length += 1;
                }
                out[length] = BINARY_END ^ mask;
                length + 1
            }
        }
    }

    /// Takes a value from the front of `row`, and gives its bytes as they are stored, or `Some(None)` for NULL.
    #[inline(always)]
    pub fn read<'a>(self, encoding: Encoding, row: &mut &'a [u8]) -> Option<Option<&'a [u8]>> {
        let end = match self {
            Self::Plain => {
                return match read_varint(row)? {
                    0 => Some(None),
                    length => row.split_off(..length - 1).map(Some),
                };
            }
            Self::OrderedText if *row.first()? == encoding.null => return row.split_off_first().map(|_| None),
            Self::OrderedText => TEXT_END,
            Self::OrderedBinary if read_validity(row)? => BINARY_END,
            Self::OrderedBinary => return Some(None),
        };
        let length = memchr::memchr(end ^ encoding.mask, row)?;
        let stored = &row[..length];
        *row = &row[length + 1..];
        Some(Some(stored))
    }

    /// Sets `value` to what the `stored` bytes of an ordered value stand for.
    fn restore(self, mask: u8, stored: &[u8], value: &mut Vec<u8>) -> Option<()> {
        if self == Self::OrderedText {
            value.resize(stored.len(), 0);
            short_bytes::map(stored, value, |byte| (byte ^ mask).wrapping_sub(TEXT_SHIFT));
            return Some(());
        }
        value.clear();
        let mut bytes = stored.iter().map(|byte| byte ^ mask);
        while let Some(byte) = bytes.next() {
            value.push(if byte == BINARY_ESCAPE { bytes.next()?.wrapping_sub(1) } else { byte });
        }
        Some(())
    }
}

struct BytesEncoder<'a, F> {
    form: Form,
    encoding: Encoding,
    nulls: Option<&'a NullBuffer>,
    /// Whether its values may lie far apart, as the long ones of a view array do once its rows are partitioned.
    is_scattered: bool,
    value: F,
}

pub(super) fn encoder<'a>(column: &Column, array: &'a ArrayRef) -> Box<dyn Encoder + 'a> {
    let is_scattered = array.as_string_view_opt().is_some_and(|views| !views.data_buffers().is_empty());
    let (form, encoding, nulls) = (Form::of(column), column.encoding, array.nulls());
    macro_rules! encoder_of {
        ($typed:expr) => {{
            let typed = $typed;
            let value = move |row: usize| -> &'a [u8] { typed.value(row).as_ref() };
            Box::new(BytesEncoder { form, encoding, nulls, is_scattered, value })
        }};
    }
    match column.data_type {
        DataType::Utf8View => encoder_of!(array.as_string_view()),
        DataType::Utf8 => encoder_of!(array.as_string::<i32>()),
        DataType::LargeUtf8 => encoder_of!(array.as_string::<i64>()),
        DataType::BinaryView => encoder_of!(array.as_binary_view()),
        DataType::Binary => encoder_of!(array.as_binary::<i32>()),
        _ => encoder_of!(array.as_binary::<i64>()),
    }
}

impl<'a, F: Fn(usize) -> &'a [u8]> BytesEncoder<'a, F> {
    #[inline(always)]
    fn write_as(&self, form: Form, writer: &mut Writer) {
        writer.append(|row, out| {
            if is_null(self.nulls, row) {
                out[0] = self.encoding.null;
                return 1;
            }
            form.write(self.encoding.mask, (self.value)(row), out)
        });
    }
}

impl<'a, F: Fn(usize) -> &'a [u8]> Encoder for BytesEncoder<'a, F> {
    fn add_lengths(&self, lengths: &mut [usize]) {
        for (row, length) in lengths.iter_mut().enumerate() {
            *length += if is_null(self.nulls, row) { 1 } else { self.form.length((self.value)(row)) };
        }
    }

    fn write(&self, writer: &mut Writer) {
        if self.is_scattered {
            short_bytes::prefetch_all(writer.rows.clone().map(&self.value));
        }
        match self.form {
            Form::Plain => self.write_as(Form::Plain, writer),
            Form::OrderedText => self.write_as(Form::OrderedText, writer),
            Form::OrderedBinary => self.write_as(Form::OrderedBinary, writer),
        }
    }
}

/// Collects values in one of Arrow's layouts.
trait Values {
    fn count(&self) -> usize;

    /// Adds the first `length` of `bytes`. The rest may be read, and is ignored.
    fn push(&mut self, bytes: &[u8], length: usize);

    fn finish(self, nulls: Option<NullBuffer>) -> Result<ArrayRef>;
}

struct BytesDecoder<V> {
    form: Form,
    encoding: Encoding,
    values: V,
    nulls: NullRows,
}

pub(super) fn decoder(column: &Column, capacity: usize) -> Box<dyn Decoder> {
    fn decoder_of(column: &Column, values: impl Values + 'static) -> Box<dyn Decoder> {
        Box::new(BytesDecoder { form: Form::of(column), encoding: column.encoding, values, nulls: NullRows::default() })
    }

    match column.data_type {
        DataType::Utf8View => decoder_of(column, Views::new(capacity, true)),
        DataType::BinaryView => decoder_of(column, Views::new(capacity, false)),
        DataType::Utf8 => decoder_of(column, Contiguous::<Utf8Type>::new(capacity)),
        DataType::LargeUtf8 => decoder_of(column, Contiguous::<LargeUtf8Type>::new(capacity)),
        DataType::Binary => decoder_of(column, Contiguous::<BinaryType>::new(capacity)),
        _ => decoder_of(column, Contiguous::<LargeBinaryType>::new(capacity)),
    }
}

impl<V: Values> BytesDecoder<V> {
    fn push_null(&mut self) {
        self.nulls.push(self.values.count());
        self.values.push(&[], 0);
    }
}

impl<V: Values> Decoder for BytesDecoder<V> {
    fn read(&mut self, rows: &mut [&[u8]]) -> Option<()> {
        if self.form == Form::Plain {
            for row in rows {
                let mut bytes = *row;
                let Some(length) = read_varint(&mut bytes)?.checked_sub(1) else {
                    *row = bytes;
                    self.push_null();
                    continue;
                };
                *row = bytes.get(length..)?;
                self.values.push(bytes, length);
            }
            return Some(());
        }
        let mut value = Vec::new();
        for row in rows {
            let Some(stored) = self.form.read(self.encoding, row)? else {
                self.push_null();
                continue;
            };
            self.form.restore(self.encoding.mask, stored, &mut value)?;
            self.values.push(&value, value.len());
        }
        Some(())
    }

    fn finish(self: Box<Self>) -> Result<ArrayRef> {
        let nulls = self.nulls.finish(self.values.count());
        self.values.finish(nulls)
    }
}

/// Values one after another, with their offsets.
struct Contiguous<T: ByteArrayType> {
    offsets: Vec<T::Offset>,
    bytes: Vec<u8>,
    array_type: PhantomData<T>,
}

impl<T: ByteArrayType> Contiguous<T> {
    fn new(capacity: usize) -> Self {
        let mut offsets = Vec::with_capacity(capacity + 1);
        offsets.push(T::Offset::usize_as(0));
        Self { offsets, bytes: Vec::new(), array_type: PhantomData }
    }
}

impl<T: ByteArrayType> Values for Contiguous<T> {
    fn count(&self) -> usize {
        self.offsets.len() - 1
    }

    #[inline(always)]
    fn push(&mut self, bytes: &[u8], length: usize) {
        self.bytes.extend_from_slice(&bytes[..length]);
        self.offsets.push(T::Offset::usize_as(self.bytes.len()));
    }

    fn finish(self, nulls: Option<NullBuffer>) -> Result<ArrayRef> {
        if T::Offset::from_usize(self.bytes.len()).is_none() {
            return Err(Error::new("one column of a batch has more than 2 GiB of text or bytes"));
        }
        let offsets = OffsetBuffer::new(self.offsets.into());
        Ok(Arc::new(GenericByteArray::<T>::try_new(offsets, Buffer::from_vec(self.bytes), nulls)?))
    }
}

/// Values as views.
struct Views {
    views: Vec<u128>,
    full_buffers: Vec<Buffer>,
    /// The long values since the last full buffer.
    buffer: Vec<u8>,
    is_text: bool,
    /// Whether each inline value is UTF-8, and no long one starts inside a character.
    may_be_utf8: bool,
}

impl Views {
    fn new(capacity: usize, is_text: bool) -> Self {
        let views = Vec::with_capacity(capacity);
        Self { views, full_buffers: Vec::new(), buffer: Vec::new(), is_text, may_be_utf8: true }
    }

    #[inline(always)]
    fn inline_view(&mut self, bytes: &[u8], length: usize) -> u128 {
        // One wide load and a mask, where a copy of varying length would mispredict.
        let value = match bytes.first_chunk() {
            Some(wide) => u128::from_le_bytes(*wide) & ((1 << (8 * length)) - 1),
            None => load_short(&bytes[..length]),
        };
        let view = value << 32 | length as u128;
        if view & NON_ASCII_BITS != 0 && self.is_text {
            self.may_be_utf8 &= str::from_utf8(&bytes[..length]).is_ok();
        }
        view
    }

    #[inline(always)]
    fn long_view(&mut self, value: &[u8]) -> u128 {
        if self.buffer.len() + value.len() > MAX_BUFFER_BYTES {
            self.full_buffers.push(Buffer::from_vec(std::mem::take(&mut self.buffer)));
        }
        let is_continuation = value[0] & 0xc0 == 0x80;
        self.may_be_utf8 &= !is_continuation && value.len() <= MAX_BUFFER_BYTES;
        let prefix = u32::from_le_bytes([value[0], value[1], value[2], value[3]]);
        let place = (self.buffer.len() as u128) << 32 | self.full_buffers.len() as u128;
        self.buffer.extend_from_slice(value);
        place << 64 | u128::from(prefix) << 32 | value.len() as u128
    }
}

/// Up to 16 bytes as a little-endian number, by two overlapping loads.
#[inline(always)]
fn load_short(bytes: &[u8]) -> u128 {
    if let (Some(head), Some(tail)) = (bytes.first_chunk(), bytes.last_chunk()) {
        return u128::from(u64::from_le_bytes(*head))
            | u128::from(u64::from_le_bytes(*tail)) << (8 * (bytes.len() - 8));
    }
    if let (Some(head), Some(tail)) = (bytes.first_chunk(), bytes.last_chunk()) {
        let tail = u64::from(u32::from_le_bytes(*tail)) << (8 * (bytes.len() - 4));
        return u128::from(u64::from(u32::from_le_bytes(*head)) | tail);
    }
    bytes.iter().rev().fold(0, |number, &byte| number << 8 | u128::from(byte))
}

impl Values for Views {
    fn count(&self) -> usize {
        self.views.len()
    }

    #[inline(always)]
    fn push(&mut self, bytes: &[u8], length: usize) {
        let is_inline = length <= MAX_INLINE_BYTES;
        let view = if is_inline { self.inline_view(bytes, length) } else { self.long_view(&bytes[..length]) };
        self.views.push(view);
    }

    #[allow(unsafe_code)]
    fn finish(self, nulls: Option<NullBuffer>) -> Result<ArrayRef> {
        let mut buffers = self.full_buffers;
        if !self.buffer.is_empty() {
            buffers.push(Buffer::from_vec(self.buffer));
        }
        if !self.is_text {
            return Ok(Arc::new(BinaryViewArray::try_new(self.views.into(), buffers, nulls)?));
        }
        if !self.may_be_utf8 || buffers.iter().any(|buffer| !buffer.is_ascii() && str::from_utf8(buffer).is_err()) {
            return Err(damaged());
        }
        // SAFETY: each view was built by `push` from its value's length and bytes, with zero padding or with its place
        // in a buffer, and there is a validity bit for each. An inline value is ASCII, or was checked alone. The long
        // ones fill buffers that are UTF-8, and each starts at a character, so each also ends at one.
        Ok(Arc::new(unsafe { StringViewArray::new_unchecked(self.views.into(), buffers, nulls) }))
    }
}
