//! How far one partition has been read, and the records that wait to be passed on.

use std::sync::Arc;
use std::time::{Duration, Instant};

use rdkafka::Message;
use rdkafka::message::BorrowedMessage;
use weir_decode::{Index, count_lines};

use crate::connectors::source::chunk::CHUNK_BYTES;
use crate::connectors::source::records::{EmptyRecord, Fingerprint, KnownPartition, Origin, Records};
use crate::connectors::source::{Chunk, Reading};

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
pub struct Partition {
    /// The offset to go on from.
    pub next: i64,
    pub origin: Origin,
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
    lines: Vec<u8>,
    empty: Vec<EmptyRecord>,
    /// How many bytes of `lines` lie before the last of the `empty` records.
    counted_bytes: usize,
    /// A record that comes after `lines`, and goes in a chunk of its own.
    isolated: Option<IsolatedRecord>,
}

struct IsolatedRecord {
    line: Vec<u8>,
    /// The offset to go on from before it.
    previous_next: i64,
}

impl Partition {
    /// `None` if nothing had been noted of it but its name.
    pub fn restored(known: &KnownPartition) -> Option<Self> {
        let topic = known.name.trim_end_matches(|it| it != '/').trim_end_matches('/').rsplit('/').next()?;
        let origin = known.origin.clone().unwrap_or_else(|| Origin { topic: topic.to_owned(), ..Origin::default() });
        Some(Self { next: known.offset?, origin, ..Self::default() })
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

    pub fn push(&mut self, record: &BorrowedMessage, reading: &Reading, index: &mut Index) {
        match record.payload() {
            Some(value) if !value.trim_ascii().is_empty() => self.push_value(value, reading, index),
            Some(_) => self.push_empty(record.offset(), "is blank"),
            None => self.push_empty(record.offset(), "is a tombstone"),
        }
        self.next = record.offset() + 1;
        self.has_moved = true;
        self.is_at_eof = false;
        if !reading.follow && self.next >= self.first_end {
            self.is_done = self.passed_end.get_or_insert_with(Instant::now).elapsed() >= PAST_THE_END;
        }
    }

    fn push_empty(&mut self, offset: i64, state: &str) {
        let line = self.empty.last().map_or(0, |it| it.line) + count_lines(&self.lines[self.counted_bytes..]) as u64;
        self.counted_bytes = self.lines.len();
        self.empty.push(EmptyRecord { line, reason: format!("the record at offset {offset} {state}") });
    }

    fn push_value(&mut self, mut value: &[u8], reading: &Reading, index: &mut Index) {
        while let [rest @ .., b'\n' | b'\r'] = value {
            value = rest;
        }
        let start = self.lines.len();
        self.lines.extend_from_slice(value);
        self.lines.push(b'\n');
        let has_line_break = memchr::memchr2(b'\n', b'\r', value).is_some();
        if reading.coding.is_json {
            if has_line_break {
                let copy = &mut self.lines[start..start + value.len()];
                copy.iter_mut().filter(|byte| b"\r\n".contains(byte)).for_each(|byte| *byte = b' ');
            }
        } else if has_line_break || may_run_on(&self.lines[start..], reading, index) {
            self.isolated = Some(IsolatedRecord { line: self.lines.split_off(start), previous_next: self.next });
        }
    }

    /// Whether what it holds must be passed on before it takes another record.
    pub fn is_full(&self) -> bool {
        self.isolated.is_some() || self.lines.len() >= CHUNK_BYTES
    }

    /// What has been gathered since the last call.
    pub fn take_chunks(&mut self) -> Vec<Chunk> {
        if !std::mem::take(&mut self.has_moved) {
            return Vec::new();
        }
        self.counted_bytes = 0;
        let lines = std::mem::take(&mut self.lines).into();
        let mut records = Records {
            next_offset: self.next,
            origin: self.origin.clone(),
            restarted_as: self.restarted_as.take(),
            is_one_record: false,
            empty: std::mem::take(&mut self.empty),
        };
        let Some(isolated) = self.isolated.take() else { return vec![Chunk::Records(lines, Arc::new(records))] };
        records.next_offset = isolated.previous_next;
        records.origin.last_record = None;
        let last =
            Records { next_offset: self.next, origin: self.origin.clone(), is_one_record: true, ..Records::default() };
        vec![Chunk::Records(lines, Arc::new(records)), Chunk::Records(isolated.line.into(), Arc::new(last))]
    }
}

/// Whether an open quote or an escape may join the next record to this `line`.
fn may_run_on(line: &[u8], reading: &Reading, index: &mut Index) -> bool {
    let syntax = reading.syntax;
    let has = |byte: u8| memchr::memchr(byte, line).is_some();
    let has_quote = syntax.quoted && has(syntax.quote);
    if !has_quote && !syntax.escape.is_some_and(has) {
        return false;
    }
    index.build(line, syntax);
    // By their count too, since the delimiter may turn out to be another.
    index.record_ends().last() != Some(line.len())
        || (has_quote && memchr::memchr_iter(syntax.quote, line).count() % 2 == 1)
}
