//! Rows as records of a Kafka topic, at least once. A repeat has the same key and `weir-sequence` as its original.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::sync::{Arc, LazyLock};

use datafusion::arrow::array::RecordBatch;
use datafusion::arrow::datatypes::{DataType, Field, Schema};
use datafusion::common::ScalarValue;
use parking_lot::Mutex;

use super::client::{Producer, Record};
use crate::Result;
use crate::catalog::Table;
use crate::connectors::file::sink::split::Split;
use crate::connectors::remote::Address;
use crate::connectors::sink::streamed::pending::{NumberedRows, Operation, PendingWrite, Refusals};
use crate::connectors::sink::{Sink, new_stem};
use crate::formats::{FormatOptions, TextFormat, TextWriter};
use crate::operators::batch_of;

/// librdkafka's `message.max.bytes`, unless it is set.
const DEFAULT_MAX_RECORD_BYTES: usize = 1_000_000;

/// Producers that have nothing on the way, since a job writes every second.
static IDLE: LazyLock<Mutex<HashMap<Address, Producer>>> = LazyLock::new(Mutex::default);

fn producer(address: &Address) -> Result<Producer> {
    let idle = IDLE.lock().remove(address);
    idle.map_or_else(|| Producer::to(address), Ok)
}

/// Turns the rows of one write into records.
struct Encoder {
    format: FormatOptions,
    fields: Vec<Arc<Field>>,
    key: Vec<usize>,
    is_changing: bool,
    /// What the sequence of each record starts with.
    prefix: String,
}

impl Encoder {
    fn new(table: &Table, write: &str) -> Result<Self> {
        Ok(Self {
            format: table.options.format.clone(),
            fields: Split::new(table)?.schema.fields().to_vec(),
            key: crate::connectors::sink::shape::Shape::of(table, |_| "").key,
            is_changing: table.takes_changes,
            prefix: format!("{write}/"),
        })
    }

    /// Gives `visit` a record for each row of `batch`, with the next of the `numbers`. If a row has no text, it gets none.
    fn encode(
        &self,
        batch: &RecordBatch,
        operation: Operation,
        numbers: impl Iterator<Item = usize>,
        mut visit: impl FnMut(&Record) -> Result<()>,
    ) -> Result<()> {
        let mut fields = self.fields.clone();
        let mut columns = batch.columns().to_vec();
        let has_operation = self.is_changing || operation == Operation::Delete;
        if has_operation {
            let word = if operation == Operation::Delete { "delete" } else { "insert" };
            fields.insert(0, Field::new("_op", DataType::Utf8View, true).into());
            columns.insert(0, ScalarValue::Utf8View(Some(word.into())).to_array_of_size(batch.num_rows())?);
        }
        let rows = batch_of(&Arc::new(Schema::new(fields)), columns, batch.num_rows())?;
        let values = TextWriter::for_table(&self.format, rows.schema()).lines(&rows)?;
        // A row's delete must come to the partition that its insert came to.
        let keyed =
            if self.key.is_empty() { has_operation.then(|| batch.clone()) } else { Some(batch.project(&self.key)?) };
        let keys = keyed.map(|it| TextWriter::new(TextFormat::Delimited(b','), it.schema()).lines(&it)).transpose()?;
        let mut sequence = self.prefix.clone().into_bytes();
        let millis = crate::types::now() / 1000;
        for (row, number) in (0..batch.num_rows()).zip(numbers) {
            sequence.truncate(self.prefix.len());
            sequence.extend_from_slice(itoa::Buffer::new().format(number).as_bytes());
            let key = keys.as_ref().map_or(&sequence[..], |keys| keys.get(row));
            visit(&Record { number, key, value: values.get(row), sequence: &sequence, millis })?;
        }
        Ok(())
    }

    /// Gives `visit` a record for each row of `write` that has a text, and refuses the others.
    fn encode_all(&self, write: &PendingWrite, mut visit: impl FnMut(&Record) -> Result<()>) -> Result<Refusals> {
        let mut refusals = Refusals::new();
        for rows in &write.closed {
            let mut has_text = false;
            let encoded = self.encode(&rows.batch, rows.operation, rows.numbers.iter().copied(), |record| {
                has_text = true;
                visit(record)
            });
            if encoded.is_ok() || has_text {
                encoded?;
                continue;
            }
            refusals.extend(rows.unencodable(|row| self.encode(row, rows.operation, 0..1, |_| Ok(()))));
            let NumberedRows { operation, batch, numbers } = rows.without(&refusals)?;
            self.encode(&batch, operation, numbers.into_iter(), &mut visit)?;
        }
        Ok(refusals)
    }
}

/// The refusals of the records with these numbers. A delete is refused for what its insert was refused for.
fn refusals_of(write: &PendingWrite, reasons: &BTreeMap<usize, String>) -> Refusals {
    let mut refusals = Refusals::new();
    for rows in &write.closed {
        let refused = rows.numbers.iter().enumerate().filter_map(|(index, number)| Some((index, reasons.get(number)?)));
        refusals.extend(refused.map(|(index, reason)| rows.refusal_of_value(index, reason)));
    }
    refusals
}

/// Fails if the table's format cannot hold its columns, and gives the rows that are sure to be refused.
pub fn rehearse(address: &Address, table: &Table, rows: &[u8]) -> Result<Refusals> {
    let encoder = Encoder::new(table, "")?;
    let no_rows = RecordBatch::new_empty(Arc::new(Schema::new(encoder.fields.clone())));
    encoder.encode(&no_rows, Operation::Insert, 0..0, |_| Ok(()))?;
    let (_, config) = address.kafka(&[])?;
    let limit = config.get("message.max.bytes").and_then(|it| it.parse().ok()).unwrap_or(DEFAULT_MAX_RECORD_BYTES);
    let write = PendingWrite::read(rows)?;
    let mut too_large = BTreeMap::new();
    let mut refusals = encoder.encode_all(&write, |record| {
        if record.key.len() + record.value.len() > limit {
            too_large.insert(record.number, format!("it is larger than `kafka.message.max.bytes`, {limit}"));
        }
        Ok(())
    })?;
    refusals.extend(refusals_of(&write, &too_large));
    Ok(refusals)
}

/// Sends the `rows` of a job's write with this `name`, and gives those that the topic does not take.
pub fn apply(address: &Address, table: &Table, name: &str, rows: &[u8]) -> Result<Refusals> {
    let encoder = Encoder::new(table, name)?;
    let write = PendingWrite::read(rows)?;
    let producer = producer(address)?;
    let mut refusals = encoder.encode_all(&write, |record| producer.send_record(record))?;
    let failed: HashSet<usize> = producer.flush_refused()?.into_iter().map(|(number, _)| number).collect();
    IDLE.lock().insert(address.clone(), producer);
    if failed.is_empty() {
        return Ok(refusals);
    }

    // A broker refuses a whole batch for one record, so each goes again alone.
    let producer = Producer::unbatched(address)?;
    encoder.encode_all(
        &write,
        |record| if failed.contains(&record.number) { producer.send_record(record) } else { Ok(()) },
    )?;
    let refused = producer.flush_refused()?;
    let reasons: BTreeMap<_, _> = refused
        .into_iter()
        .map(|(number, error)| (number, error.rdkafka_error_code().map_or(error.to_string(), |code| code.to_string())))
        .collect();

    // Those that got through now have overtaken later records with their keys, which must be the last word.
    let mut overtaken_keys = HashSet::new();
    let mut has_repeated = HashSet::new();
    encoder.encode_all(&write, |record| {
        if reasons.contains_key(&record.number) {
            return Ok(());
        }
        let is_resent = failed.contains(&record.number);
        if is_resent {
            overtaken_keys.insert(record.key.to_vec());
        }
        if (!is_resent && overtaken_keys.contains(record.key)) || has_repeated.contains(record.key) {
            has_repeated.insert(record.key.to_vec());
            producer.send_record(record)?;
        }
        Ok(())
    })?;
    producer.flush()?;
    refusals.extend(refusals_of(&write, &reasons));
    Ok(refusals)
}

/// A bounded write, which fails on a row that the topic does not take.
pub struct KafkaSink {
    producer: Producer,
    address: Address,
    encoder: Encoder,
    sent: usize,
}

impl KafkaSink {
    pub fn open(address: &Address, table: &Table) -> Result<Self> {
        let encoder = Encoder::new(table, &format!("{}/0", new_stem()))?;
        Ok(Self { producer: producer(address)?, address: address.clone(), encoder, sent: 0 })
    }
}

impl Sink for KafkaSink {
    fn write(&mut self, batch: &RecordBatch) -> Result<()> {
        self.encoder.encode(batch, Operation::Insert, self.sent.., |record| self.producer.send_record(record))?;
        self.sent += batch.num_rows();
        self.producer.check_none_refused()
    }

    fn commit(self: Box<Self>) -> Result<()> {
        self.producer.flush()?;
        IDLE.lock().insert(self.address, self.producer);
        Ok(())
    }
}
