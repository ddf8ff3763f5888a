//! Rows as bytes, for state that is looked up by key.
//!
//! Checkpoints hold these bytes, so the format must never change.
//!
//! A row is the concatenation of its columns' values. Equal values give equal bytes, and no value's bytes are a prefix
//! of another's. So the bytes of two codecs may be joined and cut again, and whatever follows a row is ignored.
//!
//! There are two encodings. The **plain** one is the faster. In the **ordered** one, bytes compare as the rows do.
//!
//! # The plain encoding
//!
//! A *varint* is an unsigned LEB128 number.
//!
//! | Type | Value | NULL |
//! |---|---|---|
//! | Null | | nothing |
//! | Boolean | 1, then 0 or 1 | 0, 0 |
//! | Number, time, interval | 1, then its little-endian bytes, as Arrow lays them out | 0, then as many zeros |
//! | Fixed-size binary | 1, then its bytes | 0, then as many zeros |
//! | Text, binary | its length plus one as a varint, then its bytes | 0 |
//! | List | its length plus one as a varint, then its elements | 0 |
//! | Struct, fixed-size list | 1, then its members | 0, then a NULL for each member |
//! | Union | its type id, then its value | a NULL of the first variant |
//!
//! A map is a list of structs. A dictionary or a run-end encoded column is encoded as its values are.
//!
//! # The ordered encoding
//!
//! It differs from the plain one as follows.
//!
//! - The first byte of a NULL is 0 if NULLs come first, and 255 if they come last.
//! - Numbers are big-endian. The sign bit of a signed one is flipped, and so is every other bit of a negative float.
//!   An interval is its signed parts, from the largest unit to the smallest.
//! - Text is each of its bytes plus two, and then 1. UTF-8 has no byte above 244.
//! - Binary is 1, its bytes, and 0. Among its bytes, 0 becomes 1, 1 and 1 becomes 1, 2.
//! - A list is 1, then 1 and the element for each element, and then 0.
//! - In descending order all these bytes are inverted, but for NULLs and the 1 that says that a value is not NULL.

mod bytes;
mod column;
mod cursor;
mod fixed;
mod nested;

use arrow::array::{ArrayRef, RecordBatch, UInt32Array};
use arrow::compute::{SortOptions, take};
use arrow::datatypes::{DataType, Field, Schema, SchemaRef};
use datafusion_common::utils::normalize_float_zero;

use self::column::{Column, Encoding};
use self::cursor::{BLOCK_ROWS, Cursors, Writer, damaged};
use crate::batch::batch_of;
use crate::{Error, Result, short_bytes};

/// One encoded row or key, in memory of its own.
pub type RowBytes = Box<[u8]>;

/// Converts between some columns of batches and rows of bytes.
#[derive(Clone, Debug)]
pub struct RowCodec {
    /// The schema of the encoded columns.
    schema: SchemaRef,
    /// Where those columns are in the batches that are encoded.
    positions: Vec<usize>,
    columns: Vec<Column>,
    fixed_width: Option<usize>,
    /// Whether there are floats whose `-0.0` is encoded as `0.0`, so that the two are one key.
    normalizes_zero: bool,
}

/// The encoded rows of one batch.
#[derive(Clone, Debug, Default)]
pub struct EncodedRows {
    bytes: Vec<u8>,
    /// Where each row starts, and where the last one ends. It is empty if all rows have the same `width`.
    offsets: Vec<usize>,
    width: usize,
    row_count: usize,
}

impl EncodedRows {
    /// Encodes `arrays`, which have the types of `columns` and `row_count` rows.
    fn new(columns: &[Column], arrays: &[&ArrayRef], row_count: usize) -> Result<Self> {
        let mut encoders = Vec::with_capacity(columns.len());
        for (column, array) in columns.iter().zip(arrays) {
            encoders.push(column.encoder(array)?);
        }
        let width: usize = columns.iter().filter_map(|column| column.width).sum();
        let mut offsets = Vec::new();
        let mut size = width * row_count;
        if columns.iter().any(|column| column.width.is_none()) {
            offsets = vec![0; row_count + 1];
            for (encoder, _) in encoders.iter().zip(columns).filter(|(_, column)| column.width.is_none()) {
                encoder.add_lengths(&mut offsets[1..]);
            }
            // The slot for a row's end first holds its start, and advances as the row is written.
            size = 0;
            for offset in &mut offsets[1..] {
                size += width + std::mem::replace(offset, size);
            }
        }
        let mut bytes = vec![0; size];
        for start in (0..row_count).step_by(BLOCK_ROWS) {
            let rows = start..row_count.min(start + BLOCK_ROWS);
            let cursors = match offsets.get_mut(rows.start + 1..rows.end + 1) {
                Some(cursors) => Cursors::Each(cursors),
                None => Cursors::Spaced { first: start * width, stride: width },
            };
            let mut writer = Writer { bytes: &mut bytes, rows, cursors };
            for encoder in &encoders {
                encoder.write(&mut writer);
            }
        }
        Ok(Self { bytes, offsets, width, row_count })
    }

    /// The row with this index.
    #[inline]
    pub fn row(&self, index: usize) -> &[u8] {
        self.span(index, index + 1)
    }

    /// The bytes of the rows from `start` up to `end`.
    #[inline]
    fn span(&self, start: usize, end: usize) -> &[u8] {
        if self.offsets.is_empty() {
            return &self.bytes[start * self.width..end * self.width];
        }
        &self.bytes[self.offsets[start]..self.offsets[end]]
    }

    /// All rows, in order.
    pub fn iter(&self) -> impl ExactSizeIterator<Item = &[u8]> + DoubleEndedIterator + Clone {
        (0..self.row_count).map(|index| self.row(index))
    }

    /// Each row with the same row of `others` after it. That is how one codec would encode the columns of both.
    pub fn joined(&self, others: &Self) -> Self {
        let mut bytes = vec![0; self.bytes.len() + others.bytes.len()];
        let mut offsets = Vec::with_capacity(self.row_count + 1);
        let mut end = 0;
        offsets.push(end);
        for (row, other) in self.iter().zip(others.iter()) {
            end += short_bytes::copy(row, &mut bytes[end..]);
            end += short_bytes::copy(other, &mut bytes[end..]);
            offsets.push(end);
        }
        Self { bytes, offsets, width: 0, row_count: self.row_count }
    }

    /// How many rows there are.
    pub fn row_count(&self) -> usize {
        self.row_count
    }

    /// All rows, one after another.
    pub fn bytes(&self) -> &[u8] {
        &self.bytes
    }
}

impl RowCodec {
    /// For all the columns of `schema`. A batch may have further columns after them.
    pub fn new(schema: &SchemaRef) -> Result<Self> {
        Self::for_columns(schema, 0..schema.fields().len())
    }

    /// For bare columns of these `types`.
    pub fn for_types(types: impl IntoIterator<Item = DataType>) -> Result<Self> {
        let fields: Vec<_> = types.into_iter().map(|data_type| Field::new("", data_type, true)).collect();
        Self::new(&Schema::new(fields).into())
    }

    /// For some `columns` of `schema`.
    pub fn for_columns(schema: &SchemaRef, columns: impl IntoIterator<Item = usize>) -> Result<Self> {
        Self::with_encodings(schema, columns.into_iter().map(|column| (column, Encoding::PLAIN)))
    }

    /// For the `columns` that rows are matched or partitioned by.
    pub fn for_keys(schema: &SchemaRef, columns: impl IntoIterator<Item = usize>) -> Result<Self> {
        let codec = Self::for_columns(schema, columns)?;
        let normalizes_zero = codec.columns.iter().any(|column| column.data_type.is_floating());
        Ok(Self { normalizes_zero, ..codec })
    }

    /// For sort keys, whose bytes compare in this `order`. The bytes of other codecs are in no useful order.
    pub fn for_order(schema: &SchemaRef, order: &[(usize, SortOptions)]) -> Result<Self> {
        Self::with_encodings(schema, order.iter().map(|&(column, options)| (column, Encoding::ordered(options))))
    }

    fn with_encodings(schema: &SchemaRef, encodings: impl Iterator<Item = (usize, Encoding)>) -> Result<Self> {
        let (positions, encodings): (Vec<_>, Vec<_>) = encodings.unzip();
        let schema = schema.project(&positions)?;
        let mut columns = Vec::new();
        for (field, encoding) in schema.fields().iter().zip(encodings) {
            columns.push(Column::new(field.data_type(), encoding)?);
        }
        let fixed_width = columns.iter().map(|column| column.width).sum();
        Ok(Self { schema: schema.into(), positions, columns, fixed_width, normalizes_zero: false })
    }

    /// The schema of the encoded columns.
    pub fn schema(&self) -> &SchemaRef {
        &self.schema
    }

    /// How many columns are encoded.
    pub fn column_count(&self) -> usize {
        self.columns.len()
    }

    /// The length of every encoded row, if each column has a fixed width.
    #[inline]
    pub fn fixed_width(&self) -> Option<usize> {
        self.fixed_width
    }

    /// Cuts `bytes` after the encoded row that they start with.
    #[inline]
    pub fn split_row<'a>(&self, bytes: &'a [u8]) -> Result<(&'a [u8], &'a [u8])> {
        let length = self.fixed_width.or_else(|| column::length_of_all(&self.columns, bytes));
        length.and_then(|length| bytes.split_at_checked(length)).ok_or_else(damaged)
    }

    /// Encodes the codec's columns of `batch`.
    pub fn encode(&self, batch: &RecordBatch) -> Result<EncodedRows> {
        self.encode_arrays(self.positions.iter().map(|&column| batch.column(column)).collect(), batch.num_rows())
    }

    /// Encodes the codec's columns of the rows of `batch` at `indices`, in that order.
    pub fn encode_rows(&self, batch: &RecordBatch, indices: &[u32]) -> Result<EncodedRows> {
        if indices.is_empty() {
            return Ok(EncodedRows::default());
        }
        if indices.iter().copied().eq(0..batch.num_rows() as u32) {
            return self.encode(batch);
        }
        let indices = UInt32Array::from(indices.to_vec());
        let taken = self.positions.iter().map(|&column| take(batch.column(column), &indices, None));
        self.encode_columns(&taken.collect::<Result<Vec<_>, _>>()?, indices.len())
    }

    /// Encodes `columns`, which are just those that [`Self::decode_columns`] gives.
    pub fn encode_columns(&self, columns: &[ArrayRef], row_count: usize) -> Result<EncodedRows> {
        self.encode_arrays(columns.iter().collect(), row_count)
    }

    fn encode_arrays(&self, arrays: Vec<&ArrayRef>, row_count: usize) -> Result<EncodedRows> {
        let fits = |(array, column): (&&ArrayRef, &Column)| {
            array.len() == row_count && array.data_type().equals_datatype(&column.data_type)
        };
        if arrays.len() != self.columns.len() || !arrays.iter().zip(&self.columns).all(fits) {
            let found: Vec<_> = arrays.iter().map(|array| array.data_type()).collect();
            let expected: Vec<_> = self.columns.iter().map(|column| &column.data_type).collect();
            return Err(Error::internal(format!("cannot encode {found:?} as {row_count} rows of {expected:?}")));
        }
        if self.normalizes_zero {
            let normalized: Vec<_> = arrays.into_iter().map(normalize_float_zero).collect();
            return EncodedRows::new(&self.columns, &normalized.iter().collect::<Vec<_>>(), row_count);
        }
        EncodedRows::new(&self.columns, &arrays, row_count)
    }

    /// A batch of the encoded columns, from `rows` that start with what this codec made.
    pub fn decode<'a>(&self, rows: impl IntoIterator<Item = &'a [u8]>) -> Result<RecordBatch> {
        let (columns, row_count) = self.decode_counting(rows.into_iter())?;
        batch_of(&self.schema, columns, row_count)
    }

    /// [`Self::decode`], to bare columns.
    pub fn decode_columns<'a>(&self, rows: impl IntoIterator<Item = &'a [u8]>) -> Result<Vec<ArrayRef>> {
        Ok(self.decode_counting(rows.into_iter())?.0)
    }

    /// [`Self::decode_columns`], which also moves each of `rows` past what was decoded.
    pub fn decode_prefixes(&self, rows: &mut [&[u8]]) -> Result<Vec<ArrayRef>> {
        let mut decoders = column::decoders(&self.columns, rows.len());
        for block in rows.chunks_mut(BLOCK_ROWS) {
            column::read_all(&mut decoders, block).ok_or_else(damaged)?;
        }
        column::finish_all(decoders)
    }

    fn decode_counting<'a>(&self, mut rows: impl Iterator<Item = &'a [u8]>) -> Result<(Vec<ArrayRef>, usize)> {
        let mut block: Vec<_> = rows.by_ref().take(BLOCK_ROWS).collect();
        let mut decoders = column::decoders(&self.columns, block.len() + rows.size_hint().0);
        let mut row_count = 0;
        loop {
            column::read_all(&mut decoders, &mut block).ok_or_else(damaged)?;
            row_count += block.len();
            if block.len() < BLOCK_ROWS {
                return Ok((column::finish_all(decoders)?, row_count));
            }
            block.clear();
            block.extend(rows.by_ref().take(BLOCK_ROWS));
        }
    }
}
