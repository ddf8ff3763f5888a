//! A consumer of one topic, and the questions that it puts to the brokers.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use rdkafka::consumer::{BaseConsumer, Consumer};
use rdkafka::error::{KafkaError, KafkaResult, RDKafkaErrorCode};
use rdkafka::{ClientConfig, Message, Offset, TopicPartitionList};

use super::partition::fingerprint;
use super::position::Fingerprint;
use crate::connectors::kafka::client::{Reports, TIMEOUT};

pub struct Brokers {
    pub consumer: BaseConsumer<Reports>,
    topic: String,
}

impl Brokers {
    pub fn new(config: &ClientConfig, topic: &str) -> KafkaResult<Self> {
        Ok(Self { consumer: config.create_with_context(Reports::default())?, topic: topic.to_owned() })
    }

    /// Does not wait: closing takes a tenth of a second, and there is nothing to commit.
    pub fn close(self) {
        std::thread::spawn(move || drop(self));
    }

    /// Empties the queue of a consumer that has no partitions, so that its context knows the last error.
    pub fn take_in_errors(&self) {
        while self.consumer.poll(Duration::from_millis(1)).is_some() {}
    }

    /// Partitions are numbered from 0. A topic that does not exist has none.
    pub fn partition_count(&self, timeout: Duration) -> KafkaResult<i32> {
        let metadata = self.consumer.fetch_metadata(Some(&self.topic), timeout)?;
        if let Some(code) = metadata.topics().iter().find_map(|it| it.error().map(RDKafkaErrorCode::from))
            && !is_transient(&KafkaError::MetadataFetch(code))
        {
            return Err(KafkaError::MetadataFetch(code));
        }
        Ok(metadata.topics().iter().map(|it| it.partitions().len() as i32).sum())
    }

    pub fn cluster_id(&self) -> Option<String> {
        self.consumer.client().fetch_cluster_id(TIMEOUT)
    }

    fn list(&self, offsets: impl IntoIterator<Item = (i32, Offset)>) -> KafkaResult<TopicPartitionList> {
        let mut list = TopicPartitionList::new();
        for (number, offset) in offsets {
            list.add_partition_offset(&self.topic, number, offset)?;
        }
        Ok(list)
    }

    /// Where each of `count` partitions begins or ends, in one request.
    pub fn offsets(&self, count: i32, which: Offset, timeout: Duration) -> KafkaResult<Vec<i64>> {
        let answers = self.consumer.offsets_for_times(self.list((0..count).map(|number| (number, which)))?, timeout)?;
        let offset = |number: i32| {
            let answer = answers.find_partition(&self.topic, number).map(|it| it.error().map(|()| it.offset()));
            match answer.transpose()? {
                Some(Offset::Offset(offset)) => Ok(offset),
                _ => Err(KafkaError::OffsetFetch(RDKafkaErrorCode::OffsetNotAvailable)),
            }
        };
        (0..count).map(offset).collect()
    }

    /// Starts to read each partition at its offset.
    pub fn assign(&self, offsets: impl IntoIterator<Item = (i32, i64)>) -> KafkaResult<()> {
        let list = self.list(offsets.into_iter().map(|(number, offset)| (number, Offset::Offset(offset))))?;
        if list.count() == 0 { Ok(()) } else { self.consumer.incremental_assign(&list) }
    }

    /// How far the consumer has come in each partition, counting offsets that gave no record.
    pub fn positions(&self) -> KafkaResult<Vec<(i32, i64)>> {
        let list = self.consumer.position()?;
        let known = list.elements().into_iter().filter_map(|it| match it.offset() {
            Offset::Offset(offset) => Some((it.partition(), offset)),
            _ => None,
        });
        Ok(known.collect())
    }

    /// The first record of each partition at or after its `wanted` offset, if it has one. `ends` are those of all.
    pub fn peek(&self, mut wanted: BTreeMap<i32, i64>, ends: &[i64]) -> KafkaResult<BTreeMap<i32, Fingerprint>> {
        self.assign(wanted.clone())?;
        let mut found = BTreeMap::new();
        let mut last_answer = Instant::now();
        while !wanted.is_empty() {
            let answered = match self.consumer.poll(Duration::from_millis(100)) {
                Some(Ok(record)) => {
                    found.entry(record.partition()).or_insert_with(|| fingerprint(&record));
                    vec![record.partition()]
                }
                Some(Err(KafkaError::PartitionEOF(number))) => vec![number],
                // This error means that an offset is out of range, but does not name the partition.
                Some(Err(error)) if error.rdkafka_error_code() == Some(RDKafkaErrorCode::AutoOffsetReset) => {
                    wanted.keys().copied().filter(|number| wanted[number] > ends[*number as usize]).collect()
                }
                Some(Err(error)) if !is_transient(&error) => return Err(error),
                _ if last_answer.elapsed() >= TIMEOUT => {
                    return Err(KafkaError::MessageConsumption(RDKafkaErrorCode::OperationTimedOut));
                }
                _ => Vec::new(),
            };
            for number in answered {
                if wanted.remove(&number).is_some() {
                    self.consumer.incremental_unassign(&self.list([(number, Offset::Invalid)])?)?;
                    last_answer = Instant::now();
                }
            }
        }
        Ok(found)
    }
}

/// Whether waiting may mend it.
pub fn is_transient(error: &KafkaError) -> bool {
    use RDKafkaErrorCode::*;
    let transient = [
        BrokerTransportFailure,
        AllBrokersDown,
        Resolve,
        OperationTimedOut,
        RequestTimedOut,
        LeaderNotAvailable,
        NotLeaderForPartition,
        OffsetNotAvailable,
        UnknownTopicOrPartition,
        UnknownTopic,
        UnknownPartition,
        NetworkException,
    ];
    error.rdkafka_error_code().is_some_and(|code| transient.contains(&code))
}
