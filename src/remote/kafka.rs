//! Kafka clients, and a producer that knows when all it sent has arrived.

use std::time::Duration;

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
        Self::to(&Address::new(url))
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
        let reached = client.client().fetch_metadata(Some(&topic), PATIENCE);
        reached.map_err(|error| address.kafka_failure("write", error, Some(client.context())))?;
        Ok(Self { client, address: address.clone(), topic })
    }

    /// Queues a record, and waits if the queue is full.
    pub fn send(&mut self, value: &[u8]) -> Result<()> {
        self.queue(BaseRecord::to(&self.topic).payload(value))
    }

    pub(crate) fn send_keyed(&mut self, value: &[u8], key: &[u8], sequence: &[u8], millis: i64) -> Result<()> {
        let headers = OwnedHeaders::new_with_capacity(1).insert(Header { key: SEQUENCE, value: Some(sequence) });
        self.queue(BaseRecord::to(&self.topic).payload(value).key(key).headers(headers).timestamp(millis))
    }

    fn queue(&self, mut record: BaseRecord<[u8], [u8]>) -> Result<()> {
        let mut waited = 0;
        while let Err((error, unsent)) = self.client.send(record) {
            if error.rdkafka_error_code() != Some(RDKafkaErrorCode::QueueFull) {
                return Err(self.address.kafka_failure("write", error, None));
            }
            self.check()?;
            self.pause(&mut waited);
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
        let mut waited = 0;
        // A record counts as in flight until any report of its failure has been handled.
        while self.client.in_flight_count() > 0 {
            self.pause(&mut waited);
        }
        self.check()
    }

    /// Adds a millisecond to those that have been `waited`, and warns once they are many.
    fn pause(&self, waited: &mut u128) {
        std::thread::sleep(Duration::from_millis(1));
        *waited += 1;
        if *waited == PATIENCE.as_millis() / 2 {
            let cause = self.client.context().last_error.lock().clone().unwrap_or("it does not answer".into());
            tracing::warn!("still trying to write {}: {cause}", self.address);
        }
    }
}
