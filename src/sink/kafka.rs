//! Rows as records of a Kafka topic, at least once. A repeat has the same key and `weir-sequence` as its original.

use std::collections::HashMap;
use std::sync::{Arc, LazyLock};

use datafusion::arrow::array::RecordBatch;
use datafusion::arrow::datatypes::{DataType, Field, Schema};
use datafusion::common::ScalarValue;
use parking_lot::Mutex;

use super::split::Split;
use super::{Sink, new_stem};
use crate::Result;
use crate::catalog::Table;
use crate::format::{Format, TextFormat, TextWriter};
use crate::operator::{Changes, batch_of};
use crate::remote::Address;
use crate::remote::kafka::Producer;

/// Producers that have nothing on the way, since a job writes every second.
static IDLE: LazyLock<Mutex<HashMap<Address, Producer>>> = LazyLock::new(Mutex::default);

pub struct KafkaSink {
    producer: Producer,
    address: Address,
    format: Format,
    fields: Vec<Arc<Field>>,
    key: Vec<usize>,
    /// What the sequence of each record starts with, and how many there have been.
    sequence: (String, u64),
}

impl KafkaSink {
    /// `write` names this write, or with `None`, it is one that is never repeated.
    pub fn open(address: &Address, table: &Table, write: Option<String>) -> Result<Self> {
        let idle = IDLE.lock().remove(address);
        Ok(Self {
            producer: idle.map_or_else(|| Producer::to(address), Ok)?,
            address: address.clone(),
            format: table.options.format.clone(),
            fields: Split::new(table)?.schema.fields().to_vec(),
            key: super::shape::Shape::of(table, |_| "").key,
            sequence: (write.unwrap_or_else(|| format!("{}/0", new_stem())), 0),
        })
    }

    pub fn write_changes(&mut self, changes: &Changes, is_changing: bool) -> Result<()> {
        changes.deleted.iter().try_for_each(|batch| self.send(batch, Some("delete")))?;
        changes.inserted.iter().try_for_each(|batch| self.send(batch, is_changing.then_some("insert")))
    }

    fn send(&mut self, batch: &RecordBatch, operation: Option<&str>) -> Result<()> {
        let (mut fields, mut columns) = (self.fields.clone(), batch.columns().to_vec());
        if let Some(operation) = operation {
            fields.insert(0, Field::new("_op", DataType::Utf8View, true).into());
            columns.insert(0, ScalarValue::Utf8View(Some(operation.into())).to_array_of_size(batch.num_rows())?);
        }
        let rows = batch_of(&Arc::new(Schema::new(fields)), columns, batch.num_rows())?;
        let values = TextWriter::for_table(&self.format, rows.schema()).lines(&rows)?;
        // A row's delete must come to the partition that its insert came to.
        let keyed =
            if self.key.is_empty() { operation.map(|_| batch.clone()) } else { Some(batch.project(&self.key)?) };
        let keys = keyed.map(|it| TextWriter::new(TextFormat::Delimited(b','), it.schema()).lines(&it)).transpose()?;
        let (mut sequence, millis) = (format!("{}/", self.sequence.0).into_bytes(), crate::types::now() / 1000);
        for row in 0..batch.num_rows() {
            sequence.truncate(self.sequence.0.len() + 1);
            sequence.extend_from_slice(itoa::Buffer::new().format(self.sequence.1).as_bytes());
            self.sequence.1 += 1;
            let key = keys.as_ref().map_or(&sequence[..], |keys| keys.get(row));
            self.producer.send_keyed(values.get(row), key, &sequence, millis)?;
        }
        Ok(())
    }
}

impl Sink for KafkaSink {
    fn write(&mut self, batch: &RecordBatch) -> Result<()> {
        self.send(batch, None)
    }

    fn commit(self: Box<Self>) -> Result<()> {
        self.producer.flush()?;
        IDLE.lock().insert(self.address, self.producer);
        Ok(())
    }
}
