//! The records of a Kafka topic, as lines. Each partition is an input, numbered as the partition is.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use rdkafka::consumer::{BaseConsumer, Consumer};
use rdkafka::error::{KafkaError, RDKafkaErrorCode};
use rdkafka::{Message, Offset, TopicPartitionList};
use weir_decode::Index;

use super::chunk::CHUNK_BYTES;
use super::{Chunk, Ending, Event, InputId, Outlet, Reading};
use crate::remote::Address;
use crate::remote::kafka::{PATIENCE, Reports};
use crate::{Error, Result};

const DEFAULTS: [(&str, &str); 7] = [
    ("group.id", "weir"),
    ("enable.auto.commit", "false"),
    ("enable.auto.offset.store", "false"),
    ("auto.offset.reset", "error"),
    ("isolation.level", "read_committed"),
    // librdkafka's own second would leave a fast reader idle most of the time.
    ("fetch.queue.backoff.ms", "2"),
    ("fetch.wait.max.ms", "100"),
];

/// How often the topic is asked for new partitions.
const LOOK: Duration = Duration::from_secs(5);

/// Some brokers understate where a partition ends, so a read goes on to its true end, unless that keeps moving.
const PAST_THE_END: Duration = Duration::from_secs(1);

/// How long records are gathered while more keep coming.
const GATHERING: Duration = Duration::from_millis(2);

#[derive(Default)]
struct Partition {
    lines: Vec<u8>,
    /// The offset to go on from, if it has moved since that was last told.
    next: Option<i64>,
    /// Where it ends, for a read that does not follow it.
    end: Option<i64>,
    passed_end: Option<Instant>,
    is_done: bool,
    /// Whether its last record may have left a quote open, which must not swallow the next.
    is_unbalanced: bool,
}

impl Partition {
    fn push(&mut self, value: &[u8], reading: &Reading, index: &mut Index) {
        // A tombstone has no value, and is no row.
        if value.trim_ascii().is_empty() {
            return;
        }
        let start = self.lines.len();
        self.lines.extend_from_slice(value);
        if reading.coding.is_json && memchr::memchr2(b'\n', b'\r', value).is_some() {
            self.lines[start..].iter_mut().filter(|byte| b"\r\n".contains(byte)).for_each(|byte| *byte = b' ');
        }
        self.lines.extend((self.lines.last() != Some(&b'\n')).then_some(b'\n'));
        // By their count too, since the delimiter may turn out to be another.
        self.is_unbalanced =
            !reading.coding.is_json && reading.syntax.quoted && memchr::memchr(b'"', value).is_some() && {
                index.build(&self.lines[start..], reading.syntax);
                index.record_ends().last() != Some(self.lines.len() - start)
                    || memchr::memchr_iter(b'"', value).count() % 2 == 1
            };
    }
}

struct Topic {
    consumer: BaseConsumer<Reports>,
    address: Address,
    name: String,
    /// For each partition that an earlier run knew, the offset to go on from.
    known: BTreeMap<InputId, Option<i64>>,
    partitions: BTreeMap<i32, Partition>,
    skips_lost: bool,
    index: Index,
    outlet: Outlet,
}

pub async fn read(address: Address, known: BTreeMap<InputId, Option<i64>>, outlet: Outlet) -> Result<()> {
    let (name, mut config) = address.kafka(&DEFAULTS)?;
    config.set("enable.partition.eof", "true");
    let consumer =
        config.create_with_context(Reports::default()).map_err(|error| address.kafka_failure("read", error, None))?;
    let skips_lost = config.get("auto.offset.reset") != Some("error");
    let mut topic = Topic {
        consumer,
        address,
        name,
        known,
        partitions: BTreeMap::new(),
        skips_lost,
        index: Index::default(),
        outlet,
    };
    let read = move || {
        let done = topic.run();
        // Closing takes a tenth of a second, and there is nothing to commit.
        let consumer = topic.consumer;
        std::thread::spawn(move || drop(consumer));
        done
    };
    tokio::task::spawn_blocking(read).await?
}

impl Topic {
    fn send(&self, event: Event) -> Result<()> {
        self.outlet.sender.blocking_send(Ok(event)).map_err(|_| Error::interrupted())
    }

    fn failure(&self, error: KafkaError) -> Error {
        // The causes wait in the consumer's queue.
        while self.partitions.is_empty() && self.consumer.poll(Duration::from_millis(1)).is_some() {}
        self.address.kafka_failure("read", error, Some(self.consumer.context()))
    }

    fn run(&mut self) -> Result<()> {
        let follow = self.outlet.reading.follow;
        if !self.find_partitions(self.outlet.reading.from_end)? {
            if !follow {
                return Err(Error::in_data(format!("there is no topic at {}", self.address)));
            }
            tracing::info!("waiting for the topic at {}", self.address);
        }
        self.send(Event::CaughtUp(InputId::ALL))?;
        let (mut looked, mut has_warned) = (Instant::now(), false);
        while !self.outlet.sender.is_closed() && (follow || !self.partitions.values().all(|it| it.is_done)) {
            match self.gather() {
                Ok(has_records) => has_warned &= !has_records,
                Err(KafkaError::PartitionEOF(number)) => {
                    self.partitions.entry(number).or_default().is_done = !follow;
                    self.flush()?;
                    self.send(Event::CaughtUp(InputId(number as u64)))?;
                }
                Err(error) if error.rdkafka_error_code() == Some(RDKafkaErrorCode::AutoOffsetReset) => {
                    return Err(self.lost("records that were next to be read"));
                }
                Err(error) if is_passing(&error) && (follow || looked.elapsed() < 6 * PATIENCE) => {
                    if !std::mem::replace(&mut has_warned, true) {
                        tracing::warn!("{}; trying again", self.failure(error).message());
                    }
                }
                Err(error) => return Err(self.failure(error)),
            }
            if self.flush()? && !follow {
                looked = Instant::now();
            }
            if follow && looked.elapsed() >= if self.partitions.is_empty() { LOOK / 10 } else { LOOK } {
                // Brokers that are away are waited for.
                if self.consumer.fetch_metadata(Some(&self.name), LOOK / 5).is_ok() {
                    self.find_partitions(false)?;
                }
                looked = Instant::now();
            }
        }
        self.partitions.keys().try_for_each(|&number| self.send(Event::Ended(InputId(number as u64), Ending::ForNow)))
    }

    /// Takes the records that are at hand, or waits a moment for one. Says whether there were any.
    fn gather(&mut self) -> Result<bool, KafkaError> {
        let (mut wait, mut started, mut count) = (Duration::from_millis(100), None, 0_u32);
        while let Some(record) = self.consumer.poll(std::mem::take(&mut wait)).transpose()? {
            let partition = self.partitions.entry(record.partition()).or_default();
            if !partition.is_done {
                partition.push(record.payload().unwrap_or_default(), &self.outlet.reading, &mut self.index);
                partition.next = Some(record.offset() + 1);
            }
            if partition.end.is_some_and(|end| record.offset() + 1 >= end) {
                partition.is_done |= partition.passed_end.get_or_insert_with(Instant::now).elapsed() >= PAST_THE_END;
            }
            count += 1;
            let started = *started.get_or_insert_with(Instant::now);
            if partition.is_unbalanced
                || partition.lines.len() >= CHUNK_BYTES
                || (count % 256 == 0 && started.elapsed() >= GATHERING)
            {
                break;
            }
        }
        Ok(count > 0)
    }

    /// Passes on what has been gathered, and says whether there was anything.
    fn flush(&mut self) -> Result<bool> {
        let take = |(&number, it): (&i32, &mut Partition)| {
            Some((number, it.next.take()?, std::mem::take(&mut it.lines), std::mem::take(&mut it.is_unbalanced)))
        };
        let moved: Vec<_> = self.partitions.iter_mut().filter_map(take).collect();
        let has_moved = !moved.is_empty();
        for (number, next, lines, is_unbalanced) in moved {
            self.send(Event::Data(InputId(number as u64), Chunk::Records(lines.into(), next), Instant::now()))?;
            if is_unbalanced {
                self.send(Event::Ended(InputId(number as u64), Ending::ForNow))?;
            }
        }
        Ok(has_moved)
    }

    /// Starts on each partition that is new, and says whether the topic exists.
    fn find_partitions(&mut self, from_end: bool) -> Result<bool> {
        let metadata = self.consumer.fetch_metadata(Some(&self.name), PATIENCE).map_err(|error| self.failure(error))?;
        let mut numbers: Vec<_> = metadata.topics().iter().flat_map(|it| it.partitions()).map(|it| it.id()).collect();
        if let Some(code) = metadata.topics().iter().find_map(|it| it.error().map(RDKafkaErrorCode::from))
            && !is_passing(&KafkaError::MetadataFetch(code))
        {
            return Err(self.failure(KafkaError::MetadataFetch(code)));
        }
        numbers.retain(|number| !self.partitions.contains_key(number));
        let (mut assigned, mut found) = (TopicPartitionList::new(), Vec::new());
        let ask = |which| self.offsets(&numbers, which).map_err(|error| self.failure(error));
        for ((&number, first), end) in numbers.iter().zip(ask(Offset::Beginning)?).zip(ask(Offset::End)?) {
            let (input, known) = (InputId(number as u64), self.known.get(&InputId(number as u64)).copied());
            let start = match known.flatten() {
                Some(next) if next < first && !self.skips_lost => {
                    return Err(
                        self.lost(&format!("offset {next} of partition {number}, which holds {first} to {end},"))
                    );
                }
                next => next.unwrap_or(if from_end { end } else { first }),
            };
            if known.is_none() {
                self.send(Event::Opened(input, format!("{}/{number}", self.address).into()))?;
            }
            assigned
                .add_partition_offset(&self.name, number, Offset::Offset(start))
                .map_err(|error| self.failure(error))?;
            let end = (!self.outlet.reading.follow).then_some(end);
            found.push((
                number,
                Partition { next: Some(start), end, is_done: end == Some(start), ..Partition::default() },
            ));
        }
        if !found.is_empty() {
            self.consumer.incremental_assign(&assigned).map_err(|error| self.failure(error))?;
        }
        self.partitions.extend(found);
        self.flush().map(|_| !self.partitions.is_empty())
    }

    /// Where each of the partitions with these `numbers` begins or ends, in one request.
    fn offsets(&self, numbers: &[i32], which: Offset) -> Result<Vec<i64>, KafkaError> {
        if numbers.is_empty() {
            return Ok(Vec::new());
        }
        let mut asked = TopicPartitionList::new();
        numbers.iter().try_for_each(|&number| asked.add_partition_offset(&self.name, number, which))?;
        let told = self.consumer.offsets_for_times(asked, PATIENCE)?;
        let offset =
            |&number: &i32| match told.find_partition(&self.name, number).map(|it| it.error().map(|()| it.offset())) {
                Some(Ok(Offset::Offset(offset))) => Ok(offset),
                Some(Err(error)) => Err(error),
                _ => Err(KafkaError::OffsetFetch(RDKafkaErrorCode::OffsetNotAvailable)),
            };
        numbers.iter().map(offset).collect()
    }

    fn lost(&self, what: &str) -> Error {
        Error::in_data(format!(
            "{what} can no longer be had from {}: retention has removed them, or the topic was made anew",
            self.address
        ))
        .with_help(
            "set `'kafka.auto.offset.reset' = 'earliest'` to go on without them, or run with --fresh to start over",
        )
    }
}

fn is_passing(error: &KafkaError) -> bool {
    use RDKafkaErrorCode::*;
    let passing = [
        BrokerTransportFailure,
        AllBrokersDown,
        Resolve,
        OperationTimedOut,
        RequestTimedOut,
        LeaderNotAvailable,
        NotLeaderForPartition,
        UnknownTopicOrPartition,
        NetworkException,
    ];
    error.rdkafka_error_code().is_some_and(|code| passing.contains(&code))
}
