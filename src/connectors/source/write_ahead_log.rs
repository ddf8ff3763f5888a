//! The write-ahead log of a source that cannot replay, such as a socket or a pipe.
//!
//! Events are numbered. A segment is named for its first, and goes once a checkpoint covers its last.
//! Segments are synced beside the flow of rows, which never waits for the disk.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::io::{self, BufReader, IoSlice, Read, Write};
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use tokio::sync::Notify;

use super::commit::{Commit, CommitListener};
use super::{Chunk, Ending, Event, InputId, Source, SourceOutput};
use crate::disk::{make_directory, none_if_missing, sync_directory};
use crate::{Error, Result, types};

/// The checksum of all that follows, the kind, the input, the time of arrival, and the length of the bytes.
const HEADER: usize = 4 + 1 + 8 + 8 + 4;
const CHECKSUM_FIELD: Range<usize> = 0..4;
const KIND_FIELD: usize = 4;
const INPUT_FIELD: Range<usize> = 5..13;
const ARRIVED_FIELD: Range<usize> = 13..21;
const LENGTH_FIELD: Range<usize> = 21..25;

/// The kinds of event, as they are stored.
const OPENED: u8 = 0;
const DATA: u8 = 1;
const CAUGHT_UP: u8 = 2;
const ENDED: u8 = 3;
const CUT_OFF: u8 = 4;

/// A segment is left for a new one at this size, or once a checkpoint has covered some of it.
const SEGMENT_BYTES: usize = 64 << 20;

/// The least time between two syncs.
const MIN_SYNC_INTERVAL: Duration = Duration::from_millis(100);

/// The disk rests this many times as long as a sync took, so that a fast feed leaves it to the commits.
const SYNC_REST_FACTOR: u32 = 10;

#[derive(Debug)]
pub struct WriteAheadLog {
    directory: PathBuf,
    /// The first event of each segment.
    segments: Mutex<BTreeSet<u64>>,
    /// How many events the last checkpoint covers.
    covered: AtomicU64,
    /// The segments that have been written to since they were last synced.
    unsynced: Mutex<BTreeSet<u64>>,
    written: Notify,
}

/// The events that a checkpoint does not cover, each with its time of arrival.
pub type LoggedEvents = Vec<(Event, i64)>;

/// Where a log goes on after its backlog.
pub struct LogEnd {
    /// The number of the next event.
    pub next_event: u64,
    /// The inputs that an earlier run left open. They count as cut off.
    pub open_inputs: BTreeSet<InputId>,
    /// The number for the next new input.
    pub next_input: u64,
}

/// The segment that is being written.
struct Segment {
    file: File,
    first_event: u64,
    bytes: usize,
}

impl WriteAheadLog {
    /// Opens the log in `directory`, of which a checkpoint covers `covered` events.
    pub fn open(directory: PathBuf, covered: u64) -> io::Result<(Arc<Self>, LoggedEvents)> {
        make_directory(&directory)?;
        let firsts = directory.read_dir()?.flatten().filter_map(|entry| entry.file_name().to_str()?.parse().ok());
        let segments: BTreeSet<u64> = firsts.collect();
        let mut backlog = Vec::new();
        if segments.first().is_some_and(|&first| first > covered) {
            tracing::warn!("the log in {} has lost rows that no checkpoint had", directory.display());
        }
        let log = Self {
            directory,
            segments: Mutex::default(),
            covered: covered.into(),
            unsynced: Mutex::default(),
            written: Notify::new(),
        };
        for first in segments {
            let path = log.directory.join(first.to_string());
            // After a power cut, a later segment may have outlived the end of an earlier one.
            if first > covered + backlog.len() as u64 {
                fs::remove_file(path)?;
                continue;
            }
            backlog.truncate(first.saturating_sub(covered) as usize);
            backlog.extend(read_segment(&path)?.into_iter().skip(covered.saturating_sub(first) as usize));
            log.segments.lock().insert(first);
        }
        Ok((Arc::new(log), backlog))
    }

    /// Removes the segments that a checkpoint of `covered` events has made needless.
    fn trim(&self, covered: u64) -> io::Result<()> {
        self.covered.store(covered, Relaxed);
        loop {
            let mut segments = self.segments.lock();
            let is_covered = segments.iter().nth(1).is_some_and(|&second| second <= covered);
            if !is_covered {
                return Ok(());
            }
            let first = segments.pop_first();
            drop(segments);
            if let Some(first) = first {
                fs::remove_file(self.directory.join(first.to_string()))?;
            }
        }
    }

    /// Passes the events of `source` on, each once it is logged after the `end` of an earlier run.
    pub async fn record(self: Arc<Self>, source: Source, end: LogEnd, output: SourceOutput) -> Result<()> {
        tokio::select! {
            done = self.append_all(source, end, output) => done,
            failed = self.clone().keep_synced() => failed,
        }
    }

    /// Syncs what is written, until that fails.
    async fn keep_synced(self: Arc<Self>) -> Result<()> {
        loop {
            self.written.notified().await;
            let started = Instant::now();
            let log = self.clone();
            let synced = tokio::task::spawn_blocking(move || log.sync()).await?;
            synced.map_err(|error| Error::io(format_args!("sync the log in {}", self.directory.display()), error))?;
            tokio::time::sleep(MIN_SYNC_INTERVAL.max(SYNC_REST_FACTOR * started.elapsed())).await;
        }
    }

    fn sync(&self) -> io::Result<()> {
        let unsynced = std::mem::take(&mut *self.unsynced.lock());
        for first in unsynced {
            // A segment that has been trimmed meanwhile is covered by a checkpoint.
            if let Some(segment) = none_if_missing(File::open(self.directory.join(first.to_string())))? {
                segment.sync_data()?;
            }
        }
        sync_directory(&self.directory)
    }

    async fn append_all(&self, mut source: Source, end: LogEnd, output: SourceOutput) -> Result<()> {
        let mut cut_off = end.open_inputs.into_iter().map(|input| Event::Ended(input, Ending::CutOff));
        let mut segment = None;
        let mut number = end.next_event;
        loop {
            let event = match cut_off.next() {
                Some(event) => event,
                None => {
                    let Some(event) = std::future::poll_fn(|cx| source.poll_next(cx)).await else { return Ok(()) };
                    let mut event = event?;
                    let input = event.input_mut();
                    input.0 = input.0.saturating_add(end.next_input);
                    event
                }
            };
            self.append(&mut segment, number, &event)
                .map_err(|error| Error::io(format_args!("write the log in {}", self.directory.display()), error))?;
            number += 1;
            output.send(event).await?;
        }
    }

    /// Writes the event with this `number` to the `current` segment, or to a new one if that is due.
    fn append(&self, current: &mut Option<Segment>, number: u64, event: &Event) -> io::Result<()> {
        current.take_if(|segment| segment.bytes >= SEGMENT_BYTES || segment.first_event < self.covered.load(Relaxed));
        let segment = match current {
            Some(segment) => segment,
            None => {
                self.segments.lock().insert(number);
                let file = File::create(self.directory.join(number.to_string()))?;
                current.insert(Segment { file, first_event: number, bytes: 0 })
            }
        };
        segment.bytes += write_event(&mut segment.file, event)?;
        if self.unsynced.lock().insert(segment.first_event) {
            self.written.notify_one();
        }
        Ok(())
    }
}

impl CommitListener for WriteAheadLog {
    fn on_commit(&self, commit: &Commit) -> Result<()> {
        let trimmed = self.trim(commit.events);
        trimmed.map_err(|error| Error::io(format_args!("trim the log in {}", self.directory.display()), error))
    }
}

fn write_event(file: &mut File, event: &Event) -> io::Result<usize> {
    let (kind, input, bytes): (u8, _, &[u8]) = match event {
        Event::Opened(input, name) => (OPENED, input, name.as_bytes()),
        Event::Data(input, Chunk::Bytes(bytes), ..) => (DATA, input, bytes),
        Event::CaughtUp(input) => (CAUGHT_UP, input, &[]),
        Event::Ended(input, Ending::Complete) => (ENDED, input, &[]),
        Event::Ended(input, Ending::CutOff) => (CUT_OFF, input, &[]),
        _ => return Err(io::Error::other("a source that cannot replay must send bytes through connections")),
    };
    let numbers =
        [&[kind][..], &input.0.to_le_bytes(), &types::now().to_le_bytes(), &(bytes.len() as u32).to_le_bytes()]
            .concat();
    let sum = checksum(&numbers, bytes).to_le_bytes();
    let mut parts = &mut [IoSlice::new(&sum), IoSlice::new(&numbers), IoSlice::new(bytes)][..];
    while !parts.is_empty() {
        let written = file.write_vectored(parts)?;
        IoSlice::advance_slices(&mut parts, written);
    }
    Ok(HEADER + bytes.len())
}

fn checksum(numbers: &[u8], bytes: &[u8]) -> u32 {
    let mut hasher = crc32fast::Hasher::new();
    hasher.update(numbers);
    hasher.update(bytes);
    hasher.finalize()
}

/// The events of a segment, as far as it was written whole. Their bytes stay on the disk.
fn read_segment(path: &Path) -> io::Result<LoggedEvents> {
    let file = Arc::new(File::open(path)?);
    let mut reader = BufReader::new(&*file);
    let mut events = Vec::new();
    let mut offset = 0;
    let mut header = [0; HEADER];
    let mut bytes = Vec::new();
    loop {
        match reader.read_exact(&mut header) {
            Err(error) if error.kind() == io::ErrorKind::UnexpectedEof => return Ok(events),
            read => read?,
        }
        let number = |range: Range<usize>| header[range].iter().rev().fold(0, |all, &byte| all << 8 | u64::from(byte));
        let input = InputId(number(INPUT_FIELD));
        let length = number(LENGTH_FIELD);
        bytes.clear();
        reader.by_ref().take(length).read_to_end(&mut bytes)?;
        if u64::from(checksum(&header[CHECKSUM_FIELD.end..], &bytes)) != number(CHECKSUM_FIELD) {
            return Ok(events);
        }
        offset += HEADER as u64 + length;
        let event = match header[KIND_FIELD] {
            OPENED => Event::Opened(input, String::from_utf8_lossy(&bytes).into()),
            DATA => Event::Data(input, Chunk::File(file.clone(), offset - length..offset), None, Instant::now()),
            CAUGHT_UP => Event::CaughtUp(input),
            ENDED => Event::Ended(input, Ending::Complete),
            CUT_OFF => Event::Ended(input, Ending::CutOff),
            kind => return Err(io::Error::other(format!("it has an event of the unknown kind {kind}"))),
        };
        events.push((event, number(ARRIVED_FIELD) as i64));
    }
}
