//! Kafka clients, and a producer that knows when all it sent has arrived.

use std::time::{Duration, Instant};

use parking_lot::Mutex;
use rdkafka::config::RDKafkaLogLevel;
use rdkafka::consumer::ConsumerContext;
use rdkafka::error::{KafkaError, RDKafkaErrorCode};
use rdkafka::message::{Header, OwnedHeaders};
use rdkafka::producer::{BaseRecord, DeliveryResult, Producer as _, ProducerContext, ThreadedProducer};
use rdkafka::{ClientConfig, ClientContext};

use super::Address;
use crate::{Error, Result};

/// How long the brokers have to answer a question.
pub const PATIENCE: Duration = Duration::from_secs(10);

/// The header that has the same value on a record and on each repeat of it.
const SEQUENCE: &str = "weir-sequence";

/// What a client has heard from librdkafka.
#[derive(Default)]
pub struct Reports {
    pub last_error: Mutex<Option<String>>,
    undelivered: Mutex<Option<KafkaError>>,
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
    type DeliveryOpaque = ();

    fn delivery(&self, result: &DeliveryResult, (): ()) {
        if let Err((error, _)) = result {
            self.undelivered.lock().get_or_insert_with(|| error.clone());
        }
    }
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
        let cause = match error {
            // Its own text would show the value.
            KafkaError::ClientConfig(_, cause, name, _) => format!("`kafka.{name}`: {cause}"),
            _ => reports
                .and_then(|it| it.last_error.lock().clone())
                .map_or(error.to_string(), |last| format!("{error}: {last}")),
        };
        Error::io(format_args!("{action} {self}"), cause)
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
        Self::to(&Address::new(url))
    }

    pub(crate) fn to(address: &Address) -> Result<Self> {
        let defaults = [
            ("enable.idempotence", "true"),
            // With no connection at hand, an idempotent producer waits half a second before it asks for its id.
            ("enable.sparse.connections", "false"),
            ("partitioner", "murmur2_random"),
            ("delivery.report.only.error", "true"),
        ];
        let (topic, config) = address.kafka(&defaults)?;
        let client: ThreadedProducer<Reports> = config
            .create_with_context(Reports::default())
            .map_err(|error| address.kafka_failure("write", error, None))?;
        let reached = client.client().fetch_metadata(Some(&topic), PATIENCE);
        reached.map_err(|error| address.kafka_failure("write", error, Some(client.context())))?;
        Ok(Self { client, address: address.clone(), topic })
    }

    /// Queues a record, and waits if the queue is full.
    pub fn send(&mut self, value: &[u8]) -> Result<()> {
        self.send_keyed(value, None)
    }

    pub(crate) fn send_keyed(&mut self, value: &[u8], key_and_sequence: Option<(&[u8], &[u8])>) -> Result<()> {
        let mut record = BaseRecord::<[u8], [u8]>::to(&self.topic).payload(value);
        if let Some((key, sequence)) = key_and_sequence {
            record = record
                .key(key)
                .headers(OwnedHeaders::new_with_capacity(1).insert(Header { key: SEQUENCE, value: Some(sequence) }));
        }
        while let Err((error, unsent)) = self.client.send(record) {
            if error.rdkafka_error_code() != Some(RDKafkaErrorCode::QueueFull) {
                return Err(self.address.kafka_failure("write", error, None));
            }
            self.check()?;
            std::thread::sleep(Duration::from_millis(1));
            record = unsent;
        }
        Ok(())
    }

    fn check(&self) -> Result<()> {
        let reports = self.client.context();
        let undelivered = reports.undelivered.lock().clone();
        undelivered.map_or(Ok(()), |error| Err(self.address.kafka_failure("write", error, Some(reports))))
    }

    /// Waits until the brokers have every record.
    pub fn flush(&self) -> Result<()> {
        let mut warn_at = Some(Instant::now() + PATIENCE / 2);
        // A record counts as in flight until any report of its failure has been handled.
        while self.client.in_flight_count() > 0 {
            if warn_at.take_if(|at| *at <= Instant::now()).is_some() {
                let cause = self.client.context().last_error.lock().clone().unwrap_or("it does not answer".into());
                tracing::warn!("still trying to write {}: {cause}", self.address);
            }
            std::thread::sleep(Duration::from_millis(1));
        }
        self.check()
    }
}
