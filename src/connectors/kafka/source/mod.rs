//! The records of a Kafka topic, as lines. Each partition is an input, numbered as the partition is.
//!
//! Kafka orders records only within a partition, and hands over one partition's backlog at a time. So a partition counts
//! as behind, and holds the watermark back, unless the brokers have just said that it has nothing more.

mod brokers;
mod partition;
mod position;
mod resume;
mod watcher;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::{Duration, Instant};

use rdkafka::consumer::Consumer;
use rdkafka::error::{KafkaError, KafkaResult, RDKafkaErrorCode};
use rdkafka::message::BorrowedMessage;
use rdkafka::{ClientConfig, Message};

use self::brokers::{Brokers, is_transient};
use self::partition::{PartitionReader, fingerprint};
use self::position::LogIdentity;
use self::resume::Survey;
use self::watcher::Watcher;
use crate::connectors::SourceContext;
use crate::connectors::backoff::Backoff;
use crate::connectors::remote::Address;
use crate::connectors::sink::START_OVER;
use crate::connectors::source::{Ending, Event, InputId, Position, SourceOutput};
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

/// For how long the brokers' word on where the partitions end is believed.
const MAX_REPORT_AGE: Duration = Duration::from_secs(2);

/// How long a read that does not follow the topic goes on trying without a record.
const MAX_OUTAGE: Duration = Duration::from_secs(60);

/// The wait before a new consumer is made. It does not grow, since librdkafka backs off from brokers by itself.
const RECONNECT_DELAY: Duration = Duration::from_millis(500);

/// How long records are gathered while more keep coming.
const GATHERING: Duration = Duration::from_millis(2);

/// Where to go on from when an offset cannot be used: `auto.offset.reset`.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Reset {
    Refuse,
    Earliest,
    Latest,
}

/// Why reading through one consumer has ended.
enum ConsumerExit {
    Finished,
    /// The topic may have changed, so it must be looked at anew.
    Reconnect,
}

struct Topic {
    address: Address,
    name: String,
    config: ClientConfig,
    reset: Reset,
    /// The inputs that the job has been told of, in this run or an earlier one.
    opened: BTreeSet<i32>,
    partitions: BTreeMap<i32, PartitionReader>,
    /// Whether the brokers have answered in this run.
    has_started: bool,
    has_warned: bool,
    /// When a record last came, and when the ends of the partitions were last asked for.
    progressed_at: Instant,
    reported_at: Instant,
    output: SourceOutput,
}

pub async fn read(address: Address, context: SourceContext) -> Result<()> {
    let SourceContext { output, start } = context;
    let (name, mut config) = address.kafka(&DEFAULTS)?;
    config.set("enable.partition.eof", "true");
    let reset = match config.get("auto.offset.reset") {
        Some("earliest" | "smallest" | "beginning") => Reset::Earliest,
        Some("latest" | "largest" | "end") => Reset::Latest,
        _ => Reset::Refuse,
    };
    if reset != Reset::Refuse {
        // librdkafka would reset an offset in silence.
        config.set("auto.offset.reset", "error");
    }
    let mut partitions = BTreeMap::new();
    for (input, restored) in start.inputs.iter().filter(|(_, restored)| !restored.position.is_empty()) {
        partitions.insert(input.0 as i32, PartitionReader::restored(restored)?);
    }
    let mut topic = Topic {
        address,
        name,
        config,
        reset,
        opened: start.inputs.keys().map(|input| input.0 as i32).collect(),
        partitions,
        has_started: false,
        has_warned: false,
        progressed_at: Instant::now(),
        reported_at: Instant::now(),
        output,
    };
    tokio::task::spawn_blocking(move || topic.run()).await?
}

fn input(number: i32) -> InputId {
    InputId(number as u64)
}

impl Topic {
    fn run(&mut self) -> Result<()> {
        let mut backoff = Backoff::new(RECONNECT_DELAY, RECONNECT_DELAY);
        while !self.output.sender.is_closed() {
            self.announce(|_| true)?;
            let brokers = self.connect()?;
            let outcome = self.read_from(&brokers);
            brokers.close();
            match outcome? {
                ConsumerExit::Finished => break,
                ConsumerExit::Reconnect => {
                    self.announce(|_| true)?;
                    std::thread::sleep(backoff.next_delay());
                }
            }
        }
        self.partitions.keys().try_for_each(|&number| self.send(Event::Ended(input(number), Ending::ForNow)))
    }

    fn connect(&self) -> Result<Brokers> {
        Brokers::new(&self.config, &self.name).map_err(|error| self.address.kafka_failure("read", error, None))
    }

    fn send(&self, event: Event) -> Result<()> {
        self.output.sender.blocking_send(Ok(event)).map_err(|_| Error::interrupted())
    }

    /// Warns once of an `error` that is to be waited out, and fails on any other.
    fn tolerate(&mut self, error: KafkaError, brokers: &Brokers) -> Result<()> {
        let has_time = self.output.read_options.follow || self.progressed_at.elapsed() < MAX_OUTAGE;
        let is_tolerable = is_transient(&error) && self.has_started && has_time;
        let error = self.address.kafka_failure("read", error, Some(brokers.consumer.context()));
        if !is_tolerable {
            return Err(error);
        }
        if !std::mem::replace(&mut self.has_warned, true) {
            tracing::warn!("{}; trying again", error.message());
        }
        Ok(())
    }

    fn read_from(&mut self, brokers: &Brokers) -> Result<ConsumerExit> {
        let follow = self.output.read_options.follow;
        let from_end = self.output.read_options.from_end && !self.has_started;
        self.reported_at = Instant::now();
        let survey = match Survey::take(brokers, &self.partitions, from_end) {
            Ok(survey) => survey,
            Err(error) => {
                brokers.take_in_errors();
                return self.tolerate(error, brokers).map(|()| ConsumerExit::Reconnect);
            }
        };
        match &survey {
            Some(survey) => self.take_positions(survey, from_end)?,
            None if !follow => return Err(Error::in_data(format!("there is no topic at {}", self.address))),
            None if !std::mem::replace(&mut self.has_warned, true) => {
                tracing::info!("waiting for the topic at {}", self.address);
            }
            None => {}
        }
        if !std::mem::replace(&mut self.has_started, true) {
            self.send(Event::CaughtUp(InputId::ALL))?;
        }
        if survey.is_none() {
            return Ok(ConsumerExit::Reconnect);
        }
        let unfinished = self.partitions.iter().filter(|(_, it)| !it.is_done).map(|(&number, it)| (number, it.next));
        brokers.assign(unfinished).map_err(|error| self.address.kafka_failure("read", error, None))?;
        let watcher = if follow { Some(Watcher::start(self.connect()?, self.partitions.len() as i32)) } else { None };
        self.consume(brokers, watcher.as_ref())
    }

    /// Decides where each partition of the `survey` is read from, and tells the job.
    fn take_positions(&mut self, survey: &Survey, from_end: bool) -> Result<()> {
        let foreign_partitions = survey.foreign_partitions(&self.name, &self.partitions);
        if let Some((_, cause)) = foreign_partitions.iter().find(|&(number, _)| self.partitions[number].next > 0) {
            self.permit_reset(format!("the job's offsets are not those of {}: {cause}", self.address))?;
        }
        let count = survey.ends.len() as i32;
        for number in 0..count {
            let first = survey.firsts[number as usize];
            let end = survey.ends[number as usize];
            let name: Arc<str> = format!("{}/{number}", self.address).into();
            let reset_offset = if self.reset == Reset::Latest { end } else { first };
            let known = self.partitions.remove(&number);
            let is_new = known.is_none();
            let mut partition = known.unwrap_or_default();
            let mut last_record = survey.last_records.get(&number).copied();
            if is_new {
                partition.next = if from_end { end } else { first };
            } else if foreign_partitions.contains_key(&number) {
                partition.next = reset_offset;
                partition.restarted_as = Some(name.clone());
                last_record = None;
            } else if partition.next < first {
                self.permit_reset(format!(
                    "offset {} of partition {number} of {}, which holds {first} to {end}, has been removed by retention",
                    partition.next, self.address
                ))?;
                partition.next = reset_offset;
            }
            partition.origin = LogIdentity { topic: self.name.clone(), cluster: survey.cluster.clone(), last_record };
            partition.first_end = end;
            partition.latest_end = end;
            partition.is_at_eof = false;
            partition.is_done |= !self.output.read_options.follow && partition.next == end;
            partition.has_moved = true;
            self.partitions.insert(number, partition);
            if self.opened.insert(number) {
                self.send(Event::Opened(input(number), name))?;
            }
        }
        self.announce(|_| true)?;
        self.partitions.retain(|&number, _| number < count);
        for gone in self.opened.split_off(&count) {
            self.send(Event::Ended(input(gone), Ending::Complete))?;
        }
        self.flush()
    }

    /// Fails with `problem`, unless the stream's options say where to go on from.
    fn permit_reset(&self, problem: String) -> Result<()> {
        if self.reset == Reset::Refuse {
            return Err(Error::in_data(problem).with_help(format!(
                "check the location; or set `'kafka.auto.offset.reset' = 'earliest'` to go on with the records that \
                 are there; or {START_OVER}"
            )));
        }
        tracing::warn!("{problem}; going on as `kafka.auto.offset.reset` says");
        Ok(())
    }

    fn consume(&mut self, brokers: &Brokers, watcher: Option<&Watcher>) -> Result<ConsumerExit> {
        use RDKafkaErrorCode::{AllBrokersDown, AutoOffsetReset, UnknownPartition, UnknownTopicOrPartition};
        while !self.output.sender.is_closed() && !self.partitions.values().all(|it| it.is_done) {
            let gathered = self.gather(brokers);
            self.flush()?;
            match gathered {
                Ok(()) => {}
                Err(KafkaError::PartitionEOF(number)) => {
                    if let Some(partition) = self.partitions.get_mut(&number) {
                        partition.is_at_eof = true;
                        partition.is_done = watcher.is_none();
                    }
                    if watcher.is_none() {
                        self.skip_markers(brokers)?;
                    }
                }
                Err(error) if error.rdkafka_error_code() == Some(AutoOffsetReset) => {
                    // The next survey finds the cause. If it finds none, this must not go on for ever.
                    let timed_out = KafkaError::MessageConsumption(RDKafkaErrorCode::OffsetNotAvailable);
                    return self.tolerate(timed_out, brokers).map(|()| ConsumerExit::Reconnect);
                }
                Err(error) => {
                    let code = error.rdkafka_error_code();
                    self.tolerate(error, brokers)?;
                    if matches!(code, Some(AllBrokersDown | UnknownTopicOrPartition | UnknownPartition)) {
                        return Ok(ConsumerExit::Reconnect);
                    }
                }
            }
            if let Some(report) = watcher.and_then(Watcher::take_report) {
                match report.ends {
                    Ok(ends) if ends.len() > self.partitions.len() => return Ok(ConsumerExit::Reconnect),
                    Ok(ends) => {
                        for (partition, end) in self.partitions.values_mut().zip(ends) {
                            partition.latest_end = end;
                        }
                        self.reported_at = report.asked_at;
                        self.skip_markers(brokers)?;
                    }
                    Err(error) => self.tolerate(error, brokers)?,
                }
            }
            self.announce_lag()?;
        }
        Ok(ConsumerExit::Finished)
    }

    /// Takes the records that are at hand, or waits a moment for one.
    fn gather(&mut self, brokers: &Brokers) -> KafkaResult<()> {
        let mut wait = Duration::from_millis(100);
        let mut started = None;
        let mut count = 0_u32;
        // Only the last of a run of records from one partition needs a fingerprint.
        let mut previous: Option<BorrowedMessage> = None;
        let result = loop {
            let record = match brokers.consumer.poll(std::mem::take(&mut wait)) {
                Some(Ok(record)) => record,
                Some(Err(error)) => break Err(error),
                None => break Ok(()),
            };
            let number = record.partition();
            let mut is_full = false;
            if let Some(partition) = self.partitions.get_mut(&number)
                && !partition.is_done
                && record.offset() >= partition.next
            {
                partition.push(&record, &self.output.read_options);
                is_full = partition.is_full();
                if let Some(last) = previous.replace(record)
                    && last.partition() != number
                {
                    self.note_last_record(&last);
                }
            }
            count += 1;
            let started = *started.get_or_insert_with(Instant::now);
            if is_full || (count.is_multiple_of(256) && started.elapsed() >= GATHERING) {
                break Ok(());
            }
        };
        if let Some(last) = previous {
            self.note_last_record(&last);
            self.progressed_at = Instant::now();
            self.has_warned = false;
        }
        result
    }

    fn note_last_record(&mut self, record: &BorrowedMessage) {
        if let Some(partition) = self.partitions.get_mut(&record.partition()) {
            partition.origin.last_record = Some(fingerprint(record));
        }
    }

    /// Moves partitions on over the markers of transactions at their ends, which are never delivered.
    fn skip_markers(&mut self, brokers: &Brokers) -> Result<()> {
        if !self.partitions.values().any(|it| it.is_at_eof && it.next < it.latest_end) {
            return Ok(());
        }
        let positions = brokers.positions().map_err(|error| self.address.kafka_failure("read", error, None))?;
        for (number, position) in positions {
            if let Some(partition) = self.partitions.get_mut(&number).filter(|it| it.is_at_eof) {
                // A read that is done with a partition drops what still comes of it.
                partition.skip_to(if partition.is_done { position.min(partition.first_end) } else { position });
            }
        }
        self.flush()
    }

    /// Passes on what has been gathered.
    fn flush(&mut self) -> Result<()> {
        let moved: Vec<_> = self.partitions.iter().filter(|(_, it)| it.has_moved).map(|(&number, _)| number).collect();
        for number in moved {
            let Some(partition) = self.partitions.get_mut(&number) else { continue };
            let (chunk, position) = partition.take_chunk();
            // The process may have been held up since the last chunk, while every partition got records.
            if self.is_report_stale() {
                self.announce(|_| true)?;
            }
            self.send(Event::Data(input(number), chunk, Some(Position::from_fields(&position)?), Instant::now()))?;
        }
        Ok(())
    }

    fn is_report_stale(&self) -> bool {
        self.output.read_options.follow && self.reported_at.elapsed() > MAX_REPORT_AGE
    }

    fn announce_lag(&mut self) -> Result<()> {
        if !self.output.read_options.follow {
            self.announce(|partition| !partition.is_done)
        } else if self.is_report_stale() {
            self.announce(|_| true)
        } else {
            self.announce(PartitionReader::has_backlog)
        }
    }

    /// Tells the job of each partition that has fallen behind, and then of each that has caught up.
    fn announce(&mut self, is_behind: impl Fn(&PartitionReader) -> bool) -> Result<()> {
        let mut events = Vec::new();
        for (&number, partition) in &mut self.partitions {
            if partition.is_behind != is_behind(partition) {
                partition.is_behind = !partition.is_behind;
                events.push((partition.is_behind, input(number)));
            }
        }
        events.sort_by_key(|&(is_behind, _)| !is_behind);
        for (is_behind, input) in events {
            self.send(if is_behind { Event::Lagging(input) } else { Event::CaughtUp(input) })?;
        }
        Ok(())
    }
}
