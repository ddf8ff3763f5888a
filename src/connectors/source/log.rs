//! The log of what a socket or pipe gave, which cannot be asked for again.
//!
//! Events are numbered. A segment is named for its first, and goes once a checkpoint covers its last.
//! Segments are synced beside the flow of rows, which never waits for the disk.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::io::{self, BufReader, IoSlice, Read, Write};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use tokio::sync::Notify;

use super::commit::{Commit, CommitListener};
use super::{Chunk, Ending, Event, InputId, Outlet, Source};
use crate::disk::{make_directory, sync_directory, unless_absent};
use crate::{Error, Result, types};

/// The checksum of all that follows, the kind, the input, the time of arrival, and the length of the bytes.
const HEADER: usize = 4 + 1 + 8 + 8 + 4;

/// A segment is left for a new one at this size, or once a checkpoint has covered some of it.
const SEGMENT_BYTES: usize = 64 << 20;

/// The least time between two syncs.
const MIN_SYNC_INTERVAL: Duration = Duration::from_millis(100);

/// The disk rests this many times as long as a sync took, so that a fast feed leaves it to the commits.
const SYNC_REST_FACTOR: u32 = 10;

#[derive(Debug)]
pub struct Log {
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
pub type Backlog = Vec<(Event, i64)>;

impl Log {
    /// Opens the log in `directory`, of which a checkpoint covers `covered` events.
    pub fn open(directory: PathBuf, covered: u64) -> io::Result<(Arc<Self>, Backlog)> {
        make_directory(&directory)?;
        let firsts = directory.read_dir()?.flatten().filter_map(|entry| entry.file_name().to_str()?.parse().ok());
        let (segments, mut backlog): (BTreeSet<u64>, _) = (firsts.collect(), Vec::new());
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
            let Some(first) = segments.iter().nth(1).is_some_and(|&next| next <= covered).then(|| segments.pop_first())
            else {
                return Ok(());
            };
            drop(segments);
            first.map(|first| fs::remove_file(self.directory.join(first.to_string()))).transpose()?;
        }
    }

    /// Passes the events of `source` on, each once it is logged. The first is number `next`, and ends the inputs
    /// that an earlier run left `open`. Inputs are numbered from `first_input`.
    pub async fn record(
        self: Arc<Self>,
        source: Source,
        next: u64,
        inputs: (Vec<InputId>, u64),
        outlet: Outlet,
    ) -> Result<()> {
        tokio::select! {
            done = self.append_all(source, next, inputs, outlet) => done,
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
            if let Some(segment) = unless_absent(File::open(self.directory.join(first.to_string())))? {
                segment.sync_data()?;
            }
        }
        sync_directory(&self.directory)
    }

    async fn append_all(
        &self,
        mut source: Source,
        mut next: u64,
        (open, first_input): (Vec<InputId>, u64),
        outlet: Outlet,
    ) -> Result<()> {
        let mut cuts = open.into_iter().map(|input| Event::Ended(input, Ending::Cut));
        let mut segment: Option<(File, u64, usize)> = None;
        loop {
            let event = match cuts.next() {
                Some(event) => event,
                None => match std::future::poll_fn(|cx| source.poll_next(cx)).await.transpose()? {
                    Some(mut event) => {
                        event.input_mut().0 += first_input;
                        event
                    }
                    None => return Ok(()),
                },
            };
            segment.take_if(|(_, first, size)| *size >= SEGMENT_BYTES || *first < self.covered.load(Relaxed));
            let mut append = || {
                let (file, first, size) = match &mut segment {
                    Some(segment) => segment,
                    None => {
                        self.segments.lock().insert(next);
                        segment.insert((File::create(self.directory.join(next.to_string()))?, next, 0))
                    }
                };
                *size += write_event(file, &event)?;
                if self.unsynced.lock().insert(*first) {
                    self.written.notify_one();
                }
                io::Result::Ok(())
            };
            append()
                .map_err(|error| Error::io(format_args!("write the log in {}", self.directory.display()), error))?;
            next += 1;
            outlet.send(event).await?;
        }
    }
}

impl CommitListener for Log {
    fn on_commit(&self, commit: &Commit) -> Result<()> {
        let trimmed = self.trim(commit.events);
        trimmed.map_err(|error| Error::io(format_args!("trim the log in {}", self.directory.display()), error))
    }
}

fn write_event(file: &mut File, event: &Event) -> io::Result<usize> {
    let (kind, input, bytes): (u8, _, &[u8]) = match event {
        Event::Opened(input, name) => (0, input, name.as_bytes()),
        Event::Data(input, Chunk::Bytes(bytes), ..) => (1, input, bytes),
        Event::CaughtUp(input) => (2, input, &[]),
        Event::Ended(input, Ending::Complete) => (3, input, &[]),
        Event::Ended(input, Ending::Cut) => (4, input, &[]),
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
fn read_segment(path: &Path) -> io::Result<Backlog> {
    let file = Arc::new(File::open(path)?);
    let (mut reader, mut events, mut offset) = (BufReader::new(&*file), Vec::new(), 0);
    let (mut header, mut bytes) = ([0; HEADER], Vec::new());
    loop {
        match reader.read_exact(&mut header) {
            Err(error) if error.kind() == io::ErrorKind::UnexpectedEof => return Ok(events),
            read => read?,
        }
        let number =
            |range: std::ops::Range<usize>| header[range].iter().rev().fold(0, |all, &byte| all << 8 | u64::from(byte));
        let (input, length) = (InputId(number(5..13)), number(21..25));
        bytes.clear();
        reader.by_ref().take(length).read_to_end(&mut bytes)?;
        if u64::from(checksum(&header[4..], &bytes)) != number(0..4) {
            return Ok(events);
        }
        offset += HEADER as u64 + length;
        let event = match header[4] {
            0 => Event::Opened(input, String::from_utf8_lossy(&bytes).into()),
            1 => Event::Data(input, Chunk::File(file.clone(), offset - length..offset), None, Instant::now()),
            2 => Event::CaughtUp(input),
            kind => Event::Ended(input, if kind == 3 { Ending::Complete } else { Ending::Cut }),
        };
        events.push((event, number(13..21) as i64));
    }
}
