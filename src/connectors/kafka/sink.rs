//! Rows as records of a Kafka topic, at least once. A repeat has the same key and `weir-sequence` as its original.

use std::collections::{BTreeMap, HashSet};
use std::fs;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use datafusion::arrow::array::RecordBatch;
use datafusion::arrow::datatypes::{DataType, Field, Schema};
use datafusion::common::ScalarValue;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use weir_core::batch::batch_of;

use super::client::{Producer, ProducerRecord};
use crate::connectors::remote::Address;
use crate::connectors::sink::logged_rows::{LoggedRows, NumberedRows, Operation, PREPARED_ROWS, Refusals};
use crate::connectors::sink::{
    BatchSink, CommitMarker, Prepared, RefusedRow, SinkId, SinkState, SinkTable, SinkWrite, TwoPhaseSink, UpdateMode,
    unique_name, write_failure,
};
use crate::disk::{none_if_missing, replace_file};
use crate::formats::{FormatOptions, TextFormat, TextWriter};
use crate::results::OPERATION_COLUMN;
use crate::{Error, Result};

/// librdkafka's `message.max.bytes`, unless it is set.
const DEFAULT_MAX_RECORD_BYTES: usize = 1_000_000;

pub fn batch_sink(address: &Address, table: &SinkTable) -> Result<Box<dyn BatchSink>> {
    check_writable(table)?;
    let encoder = RecordEncoder::new(table, &format!("{}/0", unique_name()));
    Ok(Box::new(KafkaBatchSink { producer: Producer::to(address)?, encoder, sent: 0 }))
}

pub fn stream_sink(address: &Address, table: &SinkTable) -> Result<Box<dyn TwoPhaseSink>> {
    check_writable(table)?;
    Ok(Box::new(KafkaStreamSink { address: address.clone(), table: table.clone(), idle_producer: Mutex::default() }))
}

fn check_writable(table: &SinkTable) -> Result<()> {
    if !table.partition_columns().is_empty() {
        return Err(
            Error::new("a topic has no partition columns").with_help("declare a PRIMARY KEY to say where records go")
        );
    }
    Ok(())
}

/// Turns the rows of one write into records.
struct RecordEncoder {
    format: FormatOptions,
    fields: Vec<Arc<Field>>,
    key: Vec<usize>,
    is_updating: bool,
    /// What the sequence of each record starts with.
    prefix: String,
}

impl RecordEncoder {
    fn new(table: &SinkTable, write_name: &str) -> Self {
        Self {
            format: table.format.clone(),
            fields: table.schema.fields().to_vec(),
            key: table.key.clone(),
            is_updating: table.is_updating,
            prefix: format!("{write_name}/"),
        }
    }

    /// Gives `visit` a record for each row of `batch`, with the next of the `numbers`. If a row has no text, it gets none.
    fn encode(
        &self,
        batch: &RecordBatch,
        operation: Operation,
        numbers: impl Iterator<Item = usize>,
        mut visit: impl FnMut(&ProducerRecord) -> Result<()>,
    ) -> Result<()> {
        let mut fields = self.fields.clone();
        let mut columns = batch.columns().to_vec();
        let has_operation = self.is_updating || operation == Operation::Delete;
        if has_operation {
            let word = if operation == Operation::Delete { "delete" } else { "insert" };
            fields.insert(0, Field::new(OPERATION_COLUMN, DataType::Utf8View, true).into());
            columns.insert(0, ScalarValue::Utf8View(Some(word.into())).to_array_of_size(batch.num_rows())?);
        }
        let rows = batch_of(&Arc::new(Schema::new(fields)), columns, batch.num_rows())?;
        let values = TextWriter::for_table(&self.format, rows.schema()).lines(&rows)?;
        // A row's delete must come to the partition that its insert came to.
        let key_columns =
            if self.key.is_empty() { has_operation.then(|| batch.clone()) } else { Some(batch.project(&self.key)?) };
        let keys = match key_columns {
            Some(columns) => Some(TextWriter::new(TextFormat::Delimited(b','), columns.schema()).lines(&columns)?),
            None => None,
        };
        let mut sequence = self.prefix.clone().into_bytes();
        let millis = crate::types::now() / 1000;
        for (row, number) in (0..batch.num_rows()).zip(numbers) {
            sequence.truncate(self.prefix.len());
            sequence.extend_from_slice(itoa::Buffer::new().format(number).as_bytes());
            let key = keys.as_ref().map_or(&sequence[..], |keys| keys.get(row));
            visit(&ProducerRecord { number, key, value: values.get(row), sequence: &sequence, millis })?;
        }
        Ok(())
    }

    /// Gives `visit` a record for each row of `write` that has a text, and refuses the others.
    fn encode_all(&self, write: &LoggedRows, mut visit: impl FnMut(&ProducerRecord) -> Result<()>) -> Result<Refusals> {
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
fn refusals_of(write: &LoggedRows, reasons: &BTreeMap<usize, String>) -> Refusals {
    let mut refusals = Refusals::new();
    for rows in &write.closed {
        for (index, number) in rows.numbers.iter().enumerate() {
            if let Some(reason) = reasons.get(number) {
                rows.refuse_value(index, reason, &mut refusals);
            }
        }
    }
    refusals
}

/// The rows of `write` that are sure to be refused.
fn certain_refusals(address: &Address, encoder: &RecordEncoder, write: &LoggedRows) -> Result<Refusals> {
    let (_, config) = address.kafka(&[])?;
    let limit = config.get("message.max.bytes").and_then(|text| text.parse().ok()).unwrap_or(DEFAULT_MAX_RECORD_BYTES);
    let mut too_large = BTreeMap::new();
    let mut refusals = encoder.encode_all(write, |record| {
        if record.key.len() + record.value.len() > limit {
            too_large.insert(record.number, format!("it is larger than `kafka.message.max.bytes`, {limit}"));
        }
        Ok(())
    })?;
    refusals.extend(refusals_of(write, &too_large));
    Ok(refusals)
}

/// Sends the rows of `write`, and returns those that the topic does not take.
fn produce(producer: &Producer, address: &Address, encoder: &RecordEncoder, write: &LoggedRows) -> Result<Refusals> {
    let mut refusals = encoder.encode_all(write, |record| producer.send_record(record))?;
    let failed: HashSet<usize> = producer.flush_refused()?.into_iter().map(|(number, _)| number).collect();
    if failed.is_empty() {
        return Ok(refusals);
    }

    // A broker refuses a whole batch for one record, so each goes again alone.
    let producer = Producer::unbatched(address)?;
    encoder.encode_all(
        write,
        |record| if failed.contains(&record.number) { producer.send_record(record) } else { Ok(()) },
    )?;
    let refused = producer.flush_refused()?;
    let reasons: BTreeMap<_, _> = refused
        .into_iter()
        .map(|(number, error)| (number, error.rdkafka_error_code().map_or(error.to_string(), |code| code.to_string())))
        .collect();

    // A record that was sent again now stands after later records with its key. Repeat those, so that the newest is last.
    let mut overtaken_keys = HashSet::new();
    let mut has_repeated = HashSet::new();
    encoder.encode_all(write, |record| {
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
    refusals.extend(refusals_of(write, &reasons));
    Ok(refusals)
}

/// A streaming job's writes. A topic cannot bear a marker, so that is kept in a file beside the checkpoint.
struct KafkaStreamSink {
    address: Address,
    table: SinkTable,
    /// The producer of the last commit, kept for the next. One that has failed is not kept.
    idle_producer: Mutex<Option<Producer>>,
}

/// What that file holds.
#[derive(Serialize, Deserialize)]
struct LastWrite {
    #[serde(flatten)]
    marker: CommitMarker,
    #[serde(default, skip_serializing_if = "Refusals::is_empty")]
    refusals: Refusals,
}

impl KafkaStreamSink {
    fn take_producer(&self) -> Result<Producer> {
        let idle = self.idle_producer.lock().take();
        match idle {
            Some(producer) => Ok(producer),
            None => Producer::to(&self.address),
        }
    }

    fn marker_file(&self, checkpoint: &Path) -> PathBuf {
        checkpoint.join(format!("topic-{:08x}", crc32fast::hash(self.id().to_string().as_bytes())))
    }

    fn failed(&self) -> impl Fn(std::io::Error) -> Error {
        move |error| write_failure(self.id(), error)
    }

    fn last_write(&self, checkpoint: &Path) -> Result<Option<LastWrite>> {
        let Some(json) = none_if_missing(fs::read(self.marker_file(checkpoint))).map_err(self.failed())? else {
            return Ok(None);
        };
        serde_json::from_slice(&json).map_err(|error| Error::io(format_args!("read the mark of {}", self.id()), error))
    }
}

impl TwoPhaseSink for KafkaStreamSink {
    fn id(&self) -> SinkId {
        SinkId::of_url(&self.address)
    }

    fn update_mode(&self) -> UpdateMode {
        UpdateMode::Changelog
    }

    fn last_committed(&self, checkpoint: &Path) -> Result<Option<CommitMarker>> {
        Ok(self.last_write(checkpoint)?.map(|last| last.marker))
    }

    /// Fails if the table's format cannot hold its columns, or if its options are wrong.
    fn check_destination(&self, table: &SinkTable, _state: &SinkState) -> Result<()> {
        let no_rows = RecordBatch::new_empty(table.schema.clone());
        RecordEncoder::new(table, "").encode(&no_rows, Operation::Insert, 0..0, |_| Ok(()))?;
        self.address.kafka(&[])?;
        Ok(())
    }

    fn prepare(&self, _: &SinkTable, mut write: SinkWrite, _: &CommitMarker, _: &mut SinkState) -> Result<Prepared> {
        if write.open.take().is_some_and(|open| !open.is_empty()) {
            tracing::info!("{} cannot delete rows, so those that are not final wait for the next run", self.id());
        }
        Prepared::new(PREPARED_ROWS, (), LoggedRows::encode(write)?)
    }

    fn dry_run(&self, prepared: &Prepared) -> Result<Vec<RefusedRow>> {
        let rows = LoggedRows::decode(&prepared.data)?;
        rows.refused_rows(&certain_refusals(&self.address, &RecordEncoder::new(&self.table, ""), &rows)?)
    }

    fn commit(&self, prepared: &Prepared, marker: &CommitMarker) -> Result<Vec<RefusedRow>> {
        let rows = LoggedRows::decode(&prepared.data)?;
        let encoder = RecordEncoder::new(&self.table, &format!("{}/{}", marker.job, marker.writes));
        let producer = self.take_producer()?;
        let refusals = produce(&producer, &self.address, &encoder, &rows)?;
        *self.idle_producer.lock() = Some(producer);
        let last = LastWrite { marker: marker.clone(), refusals };
        let json = serde_json::to_vec(&last).map_err(|error| Error::io("mark the table", error))?;
        replace_file(&self.marker_file(&marker.checkpoint), &json).map_err(self.failed())?;
        rows.refused_rows(&last.refusals)
    }

    fn last_refused(&self, prepared: &Prepared, marker: &CommitMarker) -> Result<Vec<RefusedRow>> {
        let refusals = self.last_write(&marker.checkpoint)?.map(|last| last.refusals).unwrap_or_default();
        LoggedRows::decode(&prepared.data)?.refused_rows(&refusals)
    }

    fn roll_back(&self, _job: &str, checkpoint: &Path) -> Result<()> {
        tracing::warn!("{} keeps the records that the job wrote, and will get them again", self.id());
        fs::remove_file(self.marker_file(checkpoint)).map_err(self.failed())
    }
}

/// A bounded write, which fails on a row that the topic does not take.
struct KafkaBatchSink {
    producer: Producer,
    encoder: RecordEncoder,
    sent: usize,
}

impl BatchSink for KafkaBatchSink {
    fn write(&mut self, batch: &RecordBatch) -> Result<()> {
        self.encoder.encode(batch, Operation::Insert, self.sent.., |record| self.producer.send_record(record))?;
        self.sent += batch.num_rows();
        self.producer.check_none_refused()
    }

    fn commit(self: Box<Self>) -> Result<()> {
        self.producer.flush()
    }
}
