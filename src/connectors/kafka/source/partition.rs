//! How far one partition has been read, and the records that wait to be passed on.

use std::sync::Arc;
use std::time::{Duration, Instant};

use rdkafka::Message;
use rdkafka::message::BorrowedMessage;

use super::position::{Fingerprint, LogIdentity, PartitionPosition};
use crate::Result;
use crate::connectors::source::messages::MessageBuffer;
use crate::connectors::source::{Chunk, ReadOptions, RestoredInput};

/// Some brokers understate where a partition ends, so a read goes on to its true end, unless that keeps moving.
const PAST_THE_END: Duration = Duration::from_secs(1);

pub fn fingerprint(record: &BorrowedMessage) -> Fingerprint {
    let mut hasher = crc32fast::Hasher::new();
    hasher.update(&record.timestamp().to_millis().unwrap_or(-1).to_le_bytes());
    hasher.update(record.key().unwrap_or_default());
    hasher.update(record.payload().unwrap_or_default());
    Fingerprint { offset: record.offset(), checksum: hasher.finalize() }
}

#[derive(Default)]
pub struct PartitionReader {
    /// The offset to go on from.
    pub next: i64,
    pub origin: LogIdentity,
    /// Where it ended when reading began, and when the brokers were last asked.
    pub first_end: i64,
    pub latest_end: i64,
    /// Whether the consumer has said that it has nothing more, and given no record since.
    pub is_at_eof: bool,
    /// Whether a read that does not follow the topic has finished with it.
    pub is_done: bool,
    /// Whether the job has last been told that it is behind.
    pub is_behind: bool,
    pub restarted_as: Option<Arc<str>>,
    /// Whether the job has yet to be told of `next`.
    pub has_moved: bool,
    passed_end: Option<Instant>,
    buffer: MessageBuffer,
}

impl PartitionReader {
    /// The partition at the position that a checkpoint has for it.
    pub fn restored(input: &RestoredInput) -> Result<Self> {
        let PartitionPosition { offset, origin } = input.position.to_fields()?;
        // The name is `kafka://BROKERS/TOPIC/NUMBER`.
        let topic = input.name.trim_end_matches(|it| it != '/').trim_end_matches('/').rsplit('/').next();
        let origin =
            origin.unwrap_or_else(|| LogIdentity { topic: topic.unwrap_or_default().into(), ..LogIdentity::default() });
        Ok(Self { next: offset, origin, ..Self::default() })
    }

    /// Whether records may be waiting, as far as the brokers have said.
    pub fn has_backlog(&self) -> bool {
        // Compaction may have removed the last records, so that `next` never comes to the end.
        let reached = if self.is_at_eof { self.next.max(self.first_end) } else { self.next };
        reached < self.latest_end
    }

    /// Moves on over offsets that hold no record, such as the markers of transactions.
    pub fn skip_to(&mut self, offset: i64) {
        self.has_moved |= offset > self.next;
        self.next = self.next.max(offset);
    }

    pub fn push(&mut self, record: &BorrowedMessage, read_options: &ReadOptions) {
        let offset = record.offset();
        match record.payload() {
            Some(value) if !value.trim_ascii().is_empty() => self.buffer.push(value),
            Some(_) => self.buffer.push_empty(format!("the record at offset {offset} is blank")),
            None => self.buffer.push_empty(format!("the record at offset {offset} is a tombstone")),
        }
        self.next = offset + 1;
        self.has_moved = true;
        self.is_at_eof = false;
        if !read_options.follow && self.next >= self.first_end {
            self.is_done = self.passed_end.get_or_insert_with(Instant::now).elapsed() >= PAST_THE_END;
        }
    }

    /// Whether what it holds must be passed on before it takes another record.
    pub fn is_full(&self) -> bool {
        self.buffer.is_full()
    }

    /// What has been gathered since the last call, and the position after it.
    pub fn take_chunk(&mut self) -> (Chunk, PartitionPosition) {
        self.has_moved = false;
        let chunk = self.buffer.take(self.restarted_as.take());
        (chunk, PartitionPosition { offset: self.next, origin: Some(self.origin.clone()) })
    }
}
