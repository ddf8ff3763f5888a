//! A stored sequence of numbers and a sequence of Arrow batches. Checkpoints have the rows for a database or a topic
//! in this form, and those of format 1 have operators' state in it too.
//!
//! Each sequence is read back in the order in which it was written. The two are independent, so a reader may take a
//! batch before numbers that were written ahead of it.
//!
//! The bytes are Arrow IPC streams, one after another:
//!
//! 1. The numbers.
//! 2. The directory: for each batch, the index of its pool and its row count.
//! 3. Each *pool*: all the batches with the same column types, concatenated. A small batch would cost Arrow more than
//!    its rows.
//!
//! Checkpoints hold these bytes, so the layout must not change.

use std::collections::VecDeque;
use std::sync::Arc;

use arrow::array::{ArrayRef, AsArray, Int64Array, RecordBatch};
use arrow::compute::concat_batches;
use arrow::datatypes::{DataType, Field, Int64Type, Schema};
use arrow::ipc::reader::StreamReader;
use arrow::ipc::writer::StreamWriter;

use crate::batch::compact;
use crate::row_codec::{EncodedRows, RowCodec};
use crate::{Changes, Error, Result};

/// Collects state, to be read back by a [`StateReader`] through the methods of the same names.
#[derive(Default)]
pub struct StateWriter {
    numbers: Vec<i64>,
    directory: Vec<i64>,
    pools: Vec<Vec<RecordBatch>>,
}

impl StateWriter {
    /// Writes a number.
    pub fn number(&mut self, number: i64) {
        self.numbers.push(number);
    }

    /// Writes a count, such as the length of a list whose items follow.
    pub fn count(&mut self, count: usize) {
        self.number(count as i64);
    }

    /// Writes a batch. The names of its columns are not kept.
    pub fn batch(&mut self, batch: &RecordBatch) {
        let has_same_types = |pool: &Vec<RecordBatch>| column_types(&pool[0]).eq(column_types(batch));
        let pool = self.pools.iter().position(has_same_types).unwrap_or(self.pools.len());
        if pool == self.pools.len() {
            self.pools.push(Vec::new());
        }
        self.pools[pool].push(batch.clone());
        self.directory.extend([pool as i64, batch.num_rows() as i64]);
    }

    /// Writes any number of batches.
    pub fn batches<'a>(&mut self, batches: impl IntoIterator<Item = &'a RecordBatch>) {
        let mut count = 0;
        for batch in batches {
            self.batch(batch);
            count += 1;
        }
        self.count(count);
    }

    /// Writes deletes and inserts.
    pub fn changes(&mut self, changes: &Changes) {
        self.batches(&changes.deleted);
        self.batches(&changes.inserted);
    }

    /// Writes encoded rows as one batch.
    pub fn rows<'a>(&mut self, codec: &RowCodec, rows: impl IntoIterator<Item = &'a [u8]>) -> Result<()> {
        self.batch(&codec.decode(rows)?);
        Ok(())
    }

    /// The bytes of all that was written.
    pub fn into_bytes(self) -> Result<Vec<u8>> {
        let mut bytes = Vec::new();
        for numbers in [self.numbers, self.directory] {
            let column: ArrayRef = Arc::new(Int64Array::from(numbers));
            write_stream(&[RecordBatch::try_from_iter([("", column)])?], &mut bytes)?;
        }
        for pool in self.pools {
            write_stream(&pool, &mut bytes)?;
        }
        Ok(bytes)
    }
}

fn column_types(batch: &RecordBatch) -> impl Iterator<Item = &DataType> {
    batch.columns().iter().map(|column| column.data_type())
}

/// Appends an IPC stream with one batch, which is the concatenation of `batches`.
fn write_stream(batches: &[RecordBatch], bytes: &mut Vec<u8>) -> Result<()> {
    let fields: Vec<_> = column_types(&batches[0]).map(|data_type| Field::new("", data_type.clone(), true)).collect();
    let schema = Arc::new(Schema::new(fields));
    let mut writer = StreamWriter::try_new(bytes, &schema)?;
    writer.write(&compact(&concat_batches(&schema, batches)?)?)?;
    Ok(writer.finish()?)
}

/// Reads what a [`StateWriter`] wrote. To read more than that is an error.
pub struct StateReader {
    numbers: VecDeque<i64>,
    directory: VecDeque<i64>,
    pools: Vec<Pool>,
}

struct Pool {
    rows: RecordBatch,
    /// How many of the rows have been read.
    offset: usize,
}

fn wrong_shape() -> Error {
    Error::in_data("its state does not have the shape that the query needs")
}

fn numbers_of(batch: Option<RecordBatch>) -> Option<VecDeque<i64>> {
    let batch = batch?;
    let column = batch.columns().first()?.as_primitive_opt::<Int64Type>()?;
    Some(column.values().to_vec().into())
}

impl StateReader {
    /// Opens the `bytes` that [`StateWriter::into_bytes`] gave.
    pub fn new(mut bytes: &[u8]) -> Result<Self> {
        let mut streams = VecDeque::new();
        while !bytes.is_empty() {
            for batch in StreamReader::try_new(&mut bytes, None)? {
                streams.push_back(batch?);
            }
        }
        let numbers = numbers_of(streams.pop_front()).ok_or_else(wrong_shape)?;
        let directory = numbers_of(streams.pop_front()).ok_or_else(wrong_shape)?;
        let pools = streams.into_iter().map(|rows| Pool { rows, offset: 0 }).collect();
        Ok(Self { numbers, directory, pools })
    }

    /// Reads a number.
    pub fn number(&mut self) -> Result<i64> {
        self.numbers.pop_front().ok_or_else(wrong_shape)
    }

    /// Reads a count.
    pub fn count(&mut self) -> Result<usize> {
        Ok(self.number()? as usize)
    }

    /// Reads a count, and then that many items.
    pub fn list<T>(&mut self, mut read_item: impl FnMut(&mut Self) -> Result<T>) -> Result<Vec<T>> {
        (0..self.count()?).map(|_| read_item(self)).collect()
    }

    /// Reads a batch. It is a slice of its pool, so it keeps all of that in memory.
    pub fn batch(&mut self) -> Result<RecordBatch> {
        let pool = self.directory.pop_front().ok_or_else(wrong_shape)? as usize;
        let row_count = self.directory.pop_front().ok_or_else(wrong_shape)? as usize;
        let pool = self.pools.get_mut(pool).ok_or_else(wrong_shape)?;
        if row_count > pool.rows.num_rows() - pool.offset {
            return Err(wrong_shape());
        }
        let batch = pool.rows.slice(pool.offset, row_count);
        pool.offset += row_count;
        Ok(batch)
    }

    /// Reads the batches that were written together.
    pub fn batches(&mut self) -> Result<Vec<RecordBatch>> {
        self.list(Self::batch)
    }

    /// Reads deletes and inserts.
    pub fn changes(&mut self) -> Result<Changes> {
        let deleted = self.batches()?;
        let inserted = self.batches()?;
        Ok(Changes { deleted, inserted })
    }

    /// Reads a batch, as encoded rows.
    pub fn rows(&mut self, codec: &RowCodec) -> Result<SavedRows> {
        let batch = self.batch()?;
        let rows = codec.encode_columns(batch.columns(), batch.num_rows())?;
        Ok(SavedRows { rows, next_index: 0 })
    }
}

/// Encoded rows from stored state, to be taken one by one.
pub struct SavedRows {
    rows: EncodedRows,
    next_index: usize,
}

impl SavedRows {
    /// The next row. It is an error if there is none.
    pub fn next_row(&mut self) -> Result<&[u8]> {
        let index = self.next_index;
        if index == self.rows.row_count() {
            return Err(wrong_shape());
        }
        self.next_index += 1;
        Ok(self.rows.row(index))
    }
}
