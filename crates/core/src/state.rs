//! State as numbers and Arrow batches. Each of the two is read back in the order in which it was put.

use std::collections::VecDeque;
use std::sync::Arc;

use arrow::array::{ArrayRef, AsArray, Int64Array, RecordBatch};
use arrow::compute::concat_batches;
use arrow::datatypes::{Field, Int64Type, Schema};
use arrow::ipc::reader::StreamReader;
use arrow::ipc::writer::StreamWriter;

use crate::Changes;
use crate::batch::compact;
use crate::row_codec::{Encoded, RowCodec};
use crate::{Error, Result};

#[derive(Default)]
pub struct StateWriter {
    numbers: Vec<i64>,
    /// For each batch, its pool and its length.
    places: Vec<i64>,
    /// Batches with the same types, which are stored as one: a small batch costs Arrow more than its rows.
    pools: Vec<Vec<RecordBatch>>,
}

impl StateWriter {
    pub fn number(&mut self, number: i64) {
        self.numbers.push(number);
    }

    pub fn count(&mut self, count: usize) {
        self.number(count as i64);
    }

    pub fn batch(&mut self, batch: &RecordBatch) {
        fn types(batch: &RecordBatch) -> impl Iterator<Item = &arrow::datatypes::DataType> {
            batch.columns().iter().map(|column| column.data_type())
        }
        let pool = self.pools.iter().position(|pool| types(&pool[0]).eq(types(batch))).unwrap_or(self.pools.len());
        self.pools.resize_with(self.pools.len().max(pool + 1), Vec::new);
        self.pools[pool].push(batch.clone());
        self.places.extend([pool as i64, batch.num_rows() as i64]);
    }

    pub fn batches<'a>(&mut self, batches: impl IntoIterator<Item = &'a RecordBatch>) {
        let count = batches.into_iter().map(|batch| self.batch(batch)).count();
        self.count(count);
    }

    pub fn changes(&mut self, changes: &Changes) {
        self.batches(&changes.deleted);
        self.batches(&changes.inserted);
    }

    /// Encoded rows go as columns, since their encoding may differ from one release of Arrow to the next.
    pub fn rows<'a>(&mut self, codec: &RowCodec, rows: impl IntoIterator<Item = &'a [u8]>) -> Result<()> {
        self.batch(&codec.decode(rows)?);
        Ok(())
    }

    /// Arrow IPC streams, one after another: the numbers, the places, and each pool.
    pub fn into_bytes(self) -> Result<Vec<u8>> {
        let mut bytes = Vec::new();
        let column = |numbers| {
            RecordBatch::try_from_iter([("", Arc::new(Int64Array::from(numbers)) as ArrayRef)]).map(|it| vec![it])
        };
        for pool in [column(self.numbers)?, column(self.places)?].into_iter().chain(self.pools) {
            let fields = pool[0].columns().iter().map(|column| Field::new("", column.data_type().clone(), true));
            let schema = Arc::new(Schema::new(fields.collect::<Vec<_>>()));
            let mut writer = StreamWriter::try_new(&mut bytes, &schema)?;
            writer.write(&compact(&concat_batches(&schema, &pool)?)?)?;
            writer.finish()?;
        }
        Ok(bytes)
    }
}

pub struct StateReader {
    numbers: VecDeque<i64>,
    places: VecDeque<i64>,
    /// Each pool, and how many of its rows have been taken.
    pools: Vec<(RecordBatch, usize)>,
}

fn misfit() -> Error {
    Error::in_data("its state does not have the shape that the query needs")
}

impl StateReader {
    pub fn new(mut bytes: &[u8]) -> Result<Self> {
        let mut streams = VecDeque::new();
        while !bytes.is_empty() {
            streams.extend(StreamReader::try_new(&mut bytes, None)?.collect::<Result<Vec<_>, _>>()?);
        }
        let mut numbers = || {
            let batch = streams.pop_front()?;
            Some(batch.columns().first()?.as_primitive_opt::<Int64Type>()?.values().to_vec().into())
        };
        let (numbers, places) = numbers().zip(numbers()).ok_or_else(misfit)?;
        Ok(Self { numbers, places, pools: streams.into_iter().map(|pool| (pool, 0)).collect() })
    }

    pub fn number(&mut self) -> Result<i64> {
        self.numbers.pop_front().ok_or_else(misfit)
    }

    pub fn count(&mut self) -> Result<usize> {
        Ok(self.number()? as usize)
    }

    /// As many items as the next number says.
    pub fn list<T>(&mut self, mut item: impl FnMut(&mut Self) -> Result<T>) -> Result<Vec<T>> {
        (0..self.count()?).map(|_| item(self)).collect()
    }

    pub fn batch(&mut self) -> Result<RecordBatch> {
        let (pool, rows) = self.places.pop_front().zip(self.places.pop_front()).ok_or_else(misfit)?;
        let pool = self.pools.get_mut(pool as usize).filter(|(pool, taken)| rows as usize <= pool.num_rows() - taken);
        let (pool, taken) = pool.ok_or_else(misfit)?;
        *taken += rows as usize;
        Ok(pool.slice(*taken - rows as usize, rows as usize))
    }

    pub fn batches(&mut self) -> Result<Vec<RecordBatch>> {
        self.list(Self::batch)
    }

    pub fn changes(&mut self) -> Result<Changes> {
        Ok(Changes { deleted: self.batches()?, inserted: self.batches()? })
    }

    pub fn rows(&mut self, codec: &RowCodec) -> Result<SavedRows> {
        let batch = self.batch()?;
        Ok(SavedRows(codec.encode_own(batch.columns(), batch.num_rows())?, 0..batch.num_rows()))
    }
}

/// Encoded rows, to be taken one by one.
pub struct SavedRows(Encoded, std::ops::Range<usize>);

impl SavedRows {
    pub fn next(&mut self) -> Result<&[u8]> {
        self.1.next().map(|row| self.0.row(row)).ok_or_else(misfit)
    }
}
