//! A stream of objects: their location is listed again and again, and what is new is read.
//!
//! A last line with no line end may be half a row. On a web server, and in an object that has been seen to grow, it
//! waits for its end, as in a local file. Other objects are most likely whole, so there it waits only briefly.

use std::collections::BTreeMap;
use std::io;
use std::sync::Arc;
use std::time::{Duration, Instant};

use futures::StreamExt;
use parking_lot::Mutex;

use super::resume::{Digest, Resume, Seen, SeenText, compare, end_of, is_line_end, monitored};
use super::{Listing, chunks};
use crate::Result;
use crate::connectors::SourceContext;
use crate::connectors::file::listing::is_replaceable_part;
use crate::connectors::file::source::read;
use crate::connectors::remote::{Address, Download, Transfers, is_gone};
use crate::connectors::source::chunk::send_from_thread;
use crate::connectors::source::{
    Chunk, Ending, Event, FileEntry, FileFingerprint, FilePosition, InputFailure, InputId, SourceOutput,
};
use crate::formats::Compression;

/// How often a prefix is listed, at most.
const POLL: Duration = Duration::from_secs(1);

/// How long an object must stay as it is before a last line with no line end counts as a row.
const LAST_LINE_DELAY: Duration = Duration::from_secs(5);

/// After this many polls in a row at which an object changed while it was read, the user is told.
const MAX_QUIET_RETRIES: u32 = 4;

/// With `start = 'latest'`, this many of the newest objects can be known again if they grow. Each costs a request.
const MAX_SKIPPED_WITH_CHECKSUM: usize = 1000;

struct Followed {
    input: InputId,
    position: FilePosition,
    /// When it was last read, or the run began.
    read_at: Instant,
}

struct Watcher {
    objects: BTreeMap<Arc<str>, Followed>,
    may_grow: bool,
    is_once: bool,
    output: SourceOutput,
}

/// Why a poll left an object unread.
enum Setback {
    /// The object was replaced or removed after it was listed.
    Changed(crate::Error),
    Failed(crate::Error),
}

impl From<crate::Error> for Setback {
    fn from(error: crate::Error) -> Self {
        Self::Failed(error)
    }
}

/// Files on a server, which are followed by listing them again and again.
pub struct Remote {
    pub address: Address,
    pub list: fn(&Address, Listing) -> Result<Vec<FileEntry>>,
    /// Whether a file may be seen while it is still being written, so that its last line may be half a row.
    pub may_grow: bool,
}

/// Follows the files of `remote`, from the positions in `context`.
pub async fn watch(remote: Remote, context: SourceContext) -> Result<()> {
    let Remote { address, list, may_grow } = remote;
    let SourceContext { output, start } = context;
    let once = output.read_options.is_once;
    let restore = |(input, position): (InputId, FilePosition)| {
        (position.entry.name.clone(), Followed { input, position, read_at: Instant::now() })
    };
    let objects = start.into_files().into_iter().map(restore).collect();
    let mut watcher = Watcher { objects, may_grow, is_once: once, output };
    let mut is_first = true;
    let mut setbacks = 0;
    let mut has_warned = false;
    loop {
        let started = Instant::now();
        let own = address.clone();
        let purpose = if is_first { Listing::FirstPoll } else { Listing::LaterPoll };
        let listed = tokio::task::spawn_blocking(move || list(&own, purpose)).await?;
        let pause = POLL.max(10 * started.elapsed());
        let polled = match listed {
            Ok(listed) => watcher.poll(listed, is_first && watcher.output.read_options.from_end).await,
            Err(error) => Err(Setback::Failed(error)),
        };
        setbacks = if polled.is_ok() { 0 } else { setbacks + 1 };
        match polled {
            Ok(()) => has_warned = false,
            Err(Setback::Changed(_)) if setbacks <= MAX_QUIET_RETRIES => {
                tokio::time::sleep(pause).await;
                continue;
            }
            Err(Setback::Failed(error)) if once || is_first || error.is_interrupted() => return Err(error),
            Err(Setback::Changed(error)) if once => return Err(error),
            Err(Setback::Changed(error) | Setback::Failed(error)) => {
                if !std::mem::replace(&mut has_warned, true) {
                    tracing::warn!("{}; trying again", error.message());
                }
            }
        }
        if std::mem::take(&mut is_first) {
            watcher.output.send(Event::CaughtUp(InputId::ALL)).await?;
        }
        if once {
            return Ok(());
        }
        tokio::time::sleep(pause).await;
    }
}

impl Watcher {
    /// Reads what is new among the `listed` objects, or `skips` it. One that cannot be read keeps no other waiting.
    async fn poll(&mut self, mut listed: Vec<FileEntry>, skips: bool) -> Result<(), Setback> {
        let is_listed = |name: &Arc<str>| listed.is_empty() || listed.binary_search_by(|it| it.name.cmp(name)).is_ok();
        let removed: Vec<_> = self.objects.extract_if(.., |name, _| !is_listed(name)).collect();
        for (_, followed) in removed {
            self.output.send(Event::Ended(followed.input, Ending::Complete)).await?;
        }
        listed.retain(|entry| !is_replaceable_part(&entry.path) && !self.is_read(entry));
        if skips {
            return Ok(self.skip(listed).await?);
        }

        let mut outcome = Ok(());
        let mut due = Vec::new();
        // All are announced first, so that an unread object holds event time back.
        for entry in &listed {
            match self.announce(entry.clone()).await {
                Ok(true) => due.push(monitored(entry)),
                Ok(false) => {}
                Err(setback) => outcome = outcome.and(Err(setback)),
            }
        }
        let read_options = self.output.read_options.clone();
        let entries: Vec<_> = due.iter().map(|(entry, _)| entry.clone()).collect();
        for ((entry, transfers), download) in due.iter().zip(read::downloads(&entries, &read_options)) {
            match self.read(entry, download, transfers).await {
                Err(Setback::Failed(error)) if error.is_interrupted() => return Err(error.into()),
                read => outcome = outcome.and(read),
            }
        }
        self.take_last_lines(&listed).await?;
        outcome
    }

    fn is_read(&self, entry: &FileEntry) -> bool {
        let position = self.objects.get(&entry.name).map(|followed| &followed.position);
        position.is_some_and(|it| it.is_read && it.entry.identity == entry.identity)
    }

    /// Says that the input of `entry` is that version now, and may have more. It is opened if it is new.
    async fn note(&mut self, entry: FileEntry) -> Result<InputId> {
        let (input, fingerprint) = match self.objects.remove(&entry.name) {
            Some(followed) => (followed.input, followed.position.fingerprint),
            None => (self.output.open(&entry.name).await?, FileFingerprint::default()),
        };
        let position = FilePosition { entry: entry.clone(), is_read: false, fingerprint };
        self.objects.insert(entry.name.clone(), Followed { input, position, read_at: Instant::now() });
        self.output.send(Event::Behind(input, Box::new(entry))).await?;
        Ok(input)
    }

    /// Says that all of `entry` has been dealt with, as its `seen` has it.
    async fn note_read(&mut self, entry: FileEntry) -> Result<()> {
        let name = entry.name.clone();
        let holds_last_line = matches!(entry.seen, Some(Seen::Text(seen)) if seen.holds_last_line);
        let input = self.note(entry).await?;
        if let Some(followed) = self.objects.get_mut(&name) {
            followed.position.is_read = true;
        }
        self.output
            .send(if holds_last_line { Event::CaughtUp(input) } else { Event::Ended(input, Ending::ForNow) })
            .await
    }

    async fn skip(&mut self, mut listed: Vec<FileEntry>) -> Result<()> {
        listed.sort_by_key(|entry| std::cmp::Reverse(entry.object.as_ref().map(|object| object.modified)));
        let newest = listed.iter().take(MAX_SKIPPED_WITH_CHECKSUM);
        let objects: Vec<_> = newest.filter_map(|entry| entry.object.clone()).collect();
        let requests =
            objects.into_iter().map(|object| async move { object.checksum_of(end_of(object.size)).await.ok() });
        let requests: Vec<_> = requests.collect();
        let ends: Vec<Option<u32>> = futures::stream::iter(requests).buffered(4 * super::AHEAD).collect().await;
        for (number, mut entry) in listed.into_iter().enumerate() {
            entry.seen = Some(Seen::Skipped(ends.get(number).copied().flatten()));
            self.note_read(entry).await?;
        }
        Ok(())
    }

    /// Finds where to go on in `entry`, and says whether it has anything to read.
    async fn announce(&mut self, mut entry: FileEntry) -> Result<bool, Setback> {
        let Some(followed) = self.objects.get_mut(&entry.name) else {
            self.note(entry).await?;
            return Ok(true);
        };
        let input = followed.input;
        let old = followed.position.clone();
        entry.seen = old.entry.seen;
        let resume = match entry.seen {
            Some(Seen::Skipped(_)) if old.entry.identity == entry.identity => Resume::Unchanged,
            _ if old.entry.identity == entry.identity => Resume::AfterWhatWasRead,
            _ => {
                let own = entry.clone();
                let read_options = self.output.read_options.clone();
                let compared = tokio::task::spawn_blocking(move || compare(&old, &own, &read_options)).await;
                compared.map_err(crate::Error::from)?.map_err(|error| {
                    let setback = if is_gone(&error) { Setback::Changed } else { Setback::Failed };
                    setback(entry.unreadable(error))
                })?
            }
        };
        match resume {
            Resume::Unchanged => {
                self.note_read(entry).await?;
                return Ok(false);
            }
            Resume::AfterWhatWasRead => {}
            Resume::AfterLines(lines) => {
                entry.seen = Some(Seen::Text(lines.seen));
                followed.position.fingerprint = lines.fingerprint.clone();
                self.output.send(Event::Skipped(input, lines.start, lines.fingerprint)).await?;
            }
            Resume::FromStart => {
                tracing::warn!("{} was replaced, and is read from its start", entry.name);
                self.objects.remove(&entry.name);
                entry.seen = None;
                self.output.send(Event::Ended(input, Ending::Complete)).await?;
            }
        }
        self.note(entry).await?;
        Ok(true)
    }

    /// Reads the rest of an object that has been announced.
    async fn read(
        &mut self,
        entry: &FileEntry,
        download: Option<Download>,
        transfers: &Transfers,
    ) -> Result<(), Setback> {
        let Some(followed) = self.objects.get_mut(&entry.name) else { return Ok(()) };
        let sent = followed.position.fingerprint.length;
        let progress = Arc::new(Mutex::new(ReadProgress {
            fingerprint: followed.position.fingerprint.clone(),
            ..ReadProgress::default()
        }));
        let work = {
            let progress = progress.clone();
            let entry = entry.clone();
            let read_options = self.output.read_options.clone();
            move |send: &dyn Fn(Chunk) -> io::Result<()>| {
                let noting = |chunk: Chunk| {
                    progress.lock().add(&chunk)?;
                    send(chunk)
                };
                let done = chunks(&entry, download, sent, &mut Passed(&progress), &read_options, &noting);
                progress.lock().is_system_failure = done.as_ref().is_err_and(|it| it.raw_os_error().is_some());
                done
            }
        };
        let done = send_from_thread(work, &entry.name, followed.input, &self.output).await;
        let progress = std::mem::take(&mut *progress.lock());
        followed.position.fingerprint = progress.fingerprint.clone();
        let mut entry = followed.position.entry.clone();
        if let Err(error) = done {
            let failure = transfers.failure();
            if failure.is_some_and(|kind| is_gone(&kind.into())) {
                return Err(Setback::Changed(error));
            }
            if failure.is_some() || progress.is_system_failure || error.is_interrupted() {
                return Err(Setback::Failed(error));
            }
            // Its content is at fault, so only another version is worth another try.
            self.output.send(Event::Failed(followed.input, InputFailure::Damaged, error)).await?;
            return Ok(self.note_read(entry).await?);
        }

        let before = if let Some(Seen::Text(seen)) = entry.seen { seen } else { SeenText::default() };
        entry.seen = Some(if self.output.read_options.pieces.is_some() {
            Seen::Rows(transfers.checksum())
        } else {
            let holds_last_line = match &progress.last_chunk {
                Some(bytes) => self.may_end_in_half_line(&entry, bytes),
                None => before.holds_last_line,
            };
            let has_grown = before.has_grown || (before.length > 0 && progress.last_chunk.is_some());
            Seen::Text(SeenText {
                length: progress.digest.length,
                crc: progress.digest.crc(),
                holds_last_line,
                has_grown,
            })
        });
        Ok(self.note_read(entry).await?)
    }

    fn may_end_in_half_line(&self, entry: &FileEntry, end: &[u8]) -> bool {
        let line = end.rsplit(|&byte| is_line_end(byte)).next().unwrap_or_default();
        let is_whole_object = self.output.read_options.coding.reframer.is_some()
            && line.trim_ascii_start().starts_with(b"{")
            && serde_json::from_slice::<serde::de::IgnoredAny>(line).is_ok();
        !line.is_empty() && !is_whole_object && Compression::of(&entry.name) == Compression::None
    }

    /// Takes for rows the last lines that have waited long enough. The `changed` objects are those of this poll.
    async fn take_last_lines(&mut self, changed: &[FileEntry]) -> Result<()> {
        let mut due = Vec::new();
        for Followed { position, read_at, .. } in self.objects.values() {
            let Some(Seen::Text(seen)) = position.entry.seen else { continue };
            if !seen.holds_last_line || !position.is_read {
                continue;
            }
            let is_changed = changed.binary_search_by(|it| it.name.cmp(&position.entry.name)).is_ok();
            if self.may_grow || seen.has_grown {
                if is_changed && !seen.has_grown && !self.is_once {
                    tracing::info!("the last line of {} has no line end, and waits for one", position.entry.name);
                }
            } else if self.is_once || (!is_changed && read_at.elapsed() >= LAST_LINE_DELAY) {
                let mut entry = position.entry.clone();
                entry.seen = Some(Seen::Text(SeenText { holds_last_line: false, ..seen }));
                due.push(entry);
            }
        }
        for entry in due {
            self.note_read(entry).await?;
        }
        Ok(())
    }
}

/// How far the thread that reads an object has come.
#[derive(Default)]
struct ReadProgress {
    fingerprint: FileFingerprint,
    /// The digest of all of the object's text so far.
    digest: Digest,
    last_chunk: Option<bytes::Bytes>,
    is_system_failure: bool,
}

impl ReadProgress {
    fn add(&mut self, chunk: &Chunk) -> io::Result<()> {
        self.fingerprint.extend(chunk.fingerprint()?);
        if let Chunk::Bytes(bytes) = chunk {
            self.digest.add(bytes);
            self.last_chunk = Some(bytes.clone());
        }
        Ok(())
    }
}

/// Takes the text that an earlier reading has sent.
struct Passed<'a>(&'a Mutex<ReadProgress>);

impl io::Write for Passed<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.0.lock().digest.add(bytes);
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
