//! Kafka clients, and a producer that knows when all it sent has arrived.

use std::time::Duration;

use parking_lot::Mutex;
use rdkafka::config::RDKafkaLogLevel;
use rdkafka::consumer::ConsumerContext;
use rdkafka::error::{KafkaError, RDKafkaErrorCode};
use rdkafka::message::{Header, OwnedHeaders};
use rdkafka::producer::{BaseRecord, DeliveryResult, Producer as _, ProducerContext, ThreadedProducer};
use rdkafka::{ClientConfig, ClientContext};

use crate::connectors::remote::{Address, UrlStyle};
use crate::{Error, Result};

/// How long the brokers have to answer a question.
pub const TIMEOUT: Duration = Duration::from_secs(10);

/// The header that has the same value on a record and on each repeat of it.
const SEQUENCE: &str = "weir-sequence";

/// What a client has heard from librdkafka.
#[derive(Default)]
pub struct Reports {
    pub last_error: Mutex<Option<String>>,
    undelivered: Mutex<Option<KafkaError>>,
    /// The numbers of the records that were in a batch which the brokers refused for what it held.
    refused: Mutex<Vec<(usize, KafkaError)>>,
}

impl ClientContext for Reports {
    fn log(&self, _: RDKafkaLogLevel, _: &str, _: &str) {}

    fn error(&self, error: KafkaError, reason: &str) {
        if !matches!(
            error.rdkafka_error_code(),
            Some(RDKafkaErrorCode::AllBrokersDown | RDKafkaErrorCode::PartitionEOF)
        ) {
            *self.last_error.lock() = Some(reason.to_owned());
        }
    }
}

impl ConsumerContext for Reports {}

impl ProducerContext for Reports {
    type DeliveryOpaque = usize;

    fn delivery(&self, result: &DeliveryResult, number: usize) {
        match result {
            Ok(_) => {}
            Err((error, _)) if is_fault_of_record(error) => self.refused.lock().push((number, error.clone())),
            Err((error, _)) => {
                self.undelivered.lock().get_or_insert_with(|| error.clone());
            }
        }
    }
}

fn is_fault_of_record(error: &KafkaError) -> bool {
    use RDKafkaErrorCode::{InvalidRecord, MessageBatchTooLarge, MessageSizeTooLarge};
    matches!(error.rdkafka_error_code(), Some(MessageSizeTooLarge | MessageBatchTooLarge | InvalidRecord))
}

/// One row for a topic.
pub(crate) struct ProducerRecord<'a> {
    /// What a report of its refusal calls it.
    pub number: usize,
    pub key: &'a [u8],
    pub value: &'a [u8],
    pub sequence: &'a [u8],
    pub millis: i64,
}

impl Address {
    /// The topic, and the settings of a client: the `defaults`, then those of the URL's query, then the options.
    pub fn kafka(&self, defaults: &[(&str, &str)]) -> Result<(String, ClientConfig)> {
        let (rest, query) = self.url["kafka://".len()..].split_once('?').unwrap_or((&self.url["kafka://".len()..], ""));
        let (brokers, topic) = rest
            .split_once('/')
            .filter(|(brokers, topic)| !brokers.is_empty() && !topic.is_empty())
            .ok_or_else(|| {
                Error::new(format!("`{self}` names no broker and topic"))
                    .with_help("write it like kafka://localhost:9092/trips")
            })?;
        let mut config = ClientConfig::new();
        config.set("bootstrap.servers", brokers).set("client.id", "weir").set("enable.metrics.push", "false");
        config.extend(defaults.iter().map(|(name, value)| (name.to_string(), value.to_string())));
        config.extend(url::form_urlencoded::parse(query.as_bytes()).into_owned().chain(self.settings.clone()));
        Ok((topic.trim_end_matches('/').to_owned(), config))
    }

    pub fn kafka_failure(&self, action: &str, error: KafkaError, reports: Option<&Reports>) -> Error {
        let last = reports.and_then(|it| it.last_error.lock().clone());
        let (cause, help) = match (&error, error.rdkafka_error_code()) {
            // Its own text would show the value.
            (KafkaError::ClientConfig(_, cause, name, _), _) => (format!("`kafka.{name}`: {cause}"), None),
            (KafkaError::ClientCreation(cause), _) if cause.contains("idempotence") => {
                (cause.clone(), Some("set `'kafka.enable.idempotence' = 'false'` too"))
            }
            (_, Some(RDKafkaErrorCode::MessageSizeTooLarge)) => (
                "a row is too large for a record".into(),
                Some("raise `kafka.message.max.bytes`, and the topic's own limit"),
            ),
            (_, Some(RDKafkaErrorCode::State)) => {
                ("weir uses no transactions".into(), Some("leave out `kafka.transactional.id`"))
            }
            (_, Some(RDKafkaErrorCode::BrokerTransportFailure)) if let Some(last) = last => {
                (last, Some("check the address, and the options `kafka.security.protocol` and `kafka.sasl.*`"))
            }
            _ => (last.map_or(error.to_string(), |last| format!("{error}: {last}")), None),
        };
        help.into_iter().fold(Error::io(format_args!("{action} {self}"), cause), Error::with_help)
    }
}

/// Sends records to one topic, in order.
pub struct Producer {
    client: ThreadedProducer<Reports>,
    address: Address,
    topic: String,
}

impl Producer {
    /// A producer for `kafka://host:port/topic`. librdkafka's settings may follow as the URL's query.
    pub fn open(url: &str) -> Result<Self> {
        Self::to(&Address::new(url, UrlStyle::Server))
    }

    /// A producer that sends each record in a batch of its own, so that a refusal costs no other.
    pub(crate) fn unbatched(address: &Address) -> Result<Self> {
        let mut address = address.clone();
        address.set("batch.num.messages", "1");
        Self::to(&address)
    }

    pub(crate) fn to(address: &Address) -> Result<Self> {
        let defaults = [
            ("enable.idempotence", "true"),
            // With no connection at hand, an idempotent producer waits half a second before it asks for its id.
            ("enable.sparse.connections", "false"),
            ("partitioner", "murmur2_random"),
            // A queue that outgrows the processor's cache halves the rate.
            ("queue.buffering.max.messages", "10000"),
            ("delivery.report.only.error", "true"),
        ];
        let (topic, config) = address.kafka(&defaults)?;
        let client: ThreadedProducer<Reports> = config
            .create_with_context(Reports::default())
            .map_err(|error| address.kafka_failure("write", error, None))?;
        let reached = client.client().fetch_metadata(Some(&topic), TIMEOUT);
        reached.map_err(|error| address.kafka_failure("write", error, Some(client.context())))?;
        Ok(Self { client, address: address.clone(), topic })
    }

    /// Queues a record, and waits if the queue is full.
    pub fn send(&mut self, value: &[u8]) -> Result<()> {
        self.queue(BaseRecord::with_opaque_to(&self.topic, 0).payload(value)).map_err(|error| self.failure(error))
    }

    /// As [`Self::send`]. A record that is too large is among those that [`Self::flush_refused`] gives.
    pub(crate) fn send_record(&self, record: &ProducerRecord) -> Result<()> {
        let headers = OwnedHeaders::new_with_capacity(1).insert(Header { key: SEQUENCE, value: Some(record.sequence) });
        let unsent = BaseRecord::with_opaque_to(&self.topic, record.number).payload(record.value).key(record.key);
        match self.queue(unsent.headers(headers).timestamp(record.millis)) {
            Err(error) if is_fault_of_record(&error) => {
                self.client.context().refused.lock().push((record.number, error));
                Ok(())
            }
            queued => queued.map_err(|error| self.failure(error)),
        }
    }

    fn queue(&self, mut record: BaseRecord<[u8], [u8], usize>) -> Result<(), KafkaError> {
        let mut waited = 0;
        while let Err((error, unsent)) = self.client.send(record) {
            if error.rdkafka_error_code() != Some(RDKafkaErrorCode::QueueFull) {
                return Err(error);
            }
            self.client.context().undelivered.lock().clone().map_or(Ok(()), Err)?;
            self.pause(&mut waited);
            record = unsent;
        }
        Ok(())
    }

    fn failure(&self, error: KafkaError) -> Error {
        self.address.kafka_failure("write", error, Some(self.client.context()))
    }

    /// Fails if any record has been refused so far.
    pub(crate) fn check_none_refused(&self) -> Result<()> {
        let first = self.client.context().refused.lock().first().cloned();
        first.map_or(Ok(()), |(_, error)| Err(self.failure(error)))
    }

    /// Waits until the brokers have every record.
    pub fn flush(&self) -> Result<()> {
        self.wait()?;
        self.check_none_refused()
    }

    /// Waits until the brokers have taken or refused every record, and gives the number of each that they refused.
    pub(crate) fn flush_refused(&self) -> Result<Vec<(usize, KafkaError)>> {
        self.wait()?;
        Ok(std::mem::take(&mut *self.client.context().refused.lock()))
    }

    fn wait(&self) -> Result<()> {
        let mut waited = 0;
        // A record counts as in flight until any report of its failure has been handled.
        while self.client.in_flight_count() > 0 {
            self.pause(&mut waited);
        }
        let undelivered = self.client.context().undelivered.lock().clone();
        undelivered.map_or(Ok(()), |error| Err(self.failure(error)))
    }

    /// Adds a millisecond to those that have been `waited`, and warns once they are many.
    fn pause(&self, waited: &mut u128) {
        std::thread::sleep(Duration::from_millis(1));
        *waited += 1;
        if *waited == TIMEOUT.as_millis() / 2 {
            let cause = self.client.context().last_error.lock().clone().unwrap_or("it does not answer".into());
            tracing::warn!("still trying to write {}: {cause}", self.address);
        }
    }
}
