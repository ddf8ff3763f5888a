//! One file that is followed: how far it has been read, and whether another file holds the same.

use std::fs::File;
use std::io;
use std::os::unix::fs::MetadataExt;
use std::sync::Arc;
use std::time::Instant;

use super::chunk::CHUNK_BYTES;
use super::entry::Identity;
use super::files::{self};
use super::rotation::{MARK_BYTES, Marks};
use super::{Chunk, Coding, Compression, Event, FileEntry, InputId, Outlet, Position, Reading};
use crate::Result;

/// How far a skipped file is searched for its header, and for the start of its last line.
const SKIP_WINDOW: u64 = 256 << 10;

pub struct Tailed {
    pub input: InputId,
    pub entry: FileEntry,
    pub file: Option<Arc<File>>,
    /// How many bytes it has given.
    pub sent: u64,
    marks: Marks,
    /// Whether the marks are of the text that it gave, which for a file that is not plain are not its bytes.
    marks_are_of_text: bool,
    /// Whether what it holds at first is to be skipped.
    pub skips: bool,
    /// Whether the file may have changed since it was last read.
    pub stale: bool,
    /// Whether it is stale only by its name.
    is_only_renamed: bool,
    /// Since when it has been both missing from the listing and unchanged.
    pub unlisted_since: Option<Instant>,
    /// Whether it is not in its directory either.
    pub is_lost: bool,
    /// Whether it was lost by other bytes taking the place of those that were read.
    pub is_rewritten: bool,
    /// Whether a file that is still being written may prove to be its copy.
    pub is_awaited: bool,
    /// Whether its last line has been taken for whole.
    pub is_settled: bool,
    /// A copy of it, which takes its place when it goes.
    pub copy: Option<Identity>,
}

impl Tailed {
    pub fn new(input: InputId, entry: FileEntry) -> Self {
        Self {
            input,
            entry,
            file: None,
            sent: 0,
            marks: Marks::default(),
            marks_are_of_text: false,
            skips: false,
            stale: true,
            is_only_renamed: false,
            unlisted_since: None,
            is_lost: false,
            is_rewritten: false,
            is_awaited: false,
            is_settled: false,
            copy: None,
        }
    }

    pub fn restored(input: InputId, Position { entry, is_read, marks }: Position) -> Self {
        Self { sent: marks.length, marks, marks_are_of_text: true, stale: !is_read, ..Self::new(input, entry) }
    }

    /// Goes on in `entry`, which holds what has been read.
    pub fn moved_to(self, entry: FileEntry) -> Self {
        let is_recoded = Compression::of(&entry.name) != Compression::of(&self.entry.name);
        let marks_are_of_text = self.marks_are_of_text || is_recoded;
        Self { sent: self.sent, marks: self.marks, marks_are_of_text, ..Self::new(self.input, entry) }
    }

    pub fn has_changed(&self, entry: &FileEntry) -> bool {
        self.stale && !self.is_only_renamed || (entry.size, entry.modified) != (self.entry.size, self.entry.modified)
    }

    pub fn update(&mut self, entry: FileEntry) {
        self.is_only_renamed = !self.has_changed(&entry);
        self.stale |= entry != self.entry;
        self.entry = entry;
    }

    /// Whether it has given too little to be known by: a header, perhaps.
    pub fn is_slight(&self) -> bool {
        self.sent <= 2 * MARK_BYTES as u64
    }

    /// Whether a file with its name and its bytes would be this one, put back in one step. One that has
    /// been away for a while has no time of change.
    pub fn may_be_replaced(&self) -> bool {
        let is_deleted = |file: &Arc<File>| file.metadata().is_ok_and(|metadata| metadata.nlink() == 0);
        self.is_lost && self.entry.modified.is_some() && self.file.as_ref().is_none_or(is_deleted)
    }

    /// Whether `entry` starts with all that this has given. `None` if it is too early to tell.
    pub fn is_start_of(&self, entry: &FileEntry, reading: &Reading) -> Option<bool> {
        let file = entry.open().ok()??;
        let is_recoded = Compression::of(&entry.name) != Compression::of(&self.entry.name);
        match self.marks_are_of_text || is_recoded {
            true if reading.pieces.is_some() => Some(self.sent == 0 || entry.size == self.entry.size),
            true if self.sent > 0 && !entry.is_plain(&file, reading) => self.marks.fit_text(entry, reading.coding),
            _ => Some(self.marks.fit(&file)),
        }
    }

    /// Whether this file, which is lost, goes on in `entry`. One that has given nothing is known only while it is open.
    pub fn goes_on_in(&self, entry: &FileEntry, reading: &Reading) -> Option<bool> {
        if self.sent > 0 {
            return self.is_start_of(entry, reading);
        }
        let marks = self.file.as_ref().and_then(|file| Marks::of(file, file.metadata().ok()?.len()).ok());
        marks.filter(|marks| marks.length > 0).map_or(Some(false), |marks| marks.fit_text(entry, Coding::default()))
    }

    /// Whether `entry` is a copy of this file, which is still in use. `None` if this has gone or been truncated
    /// since it was listed.
    pub fn is_copied_by(&mut self, entry: &FileEntry, reading: &Reading) -> Option<bool> {
        let is_compressed = Compression::of(&entry.name) != Compression::None;
        let is_copy =
            is_compressed && !self.is_slight() && self.copy == Some(entry.identity) || entry.is_start_of(&self.entry);
        self.copy = is_copy.then_some(entry.identity).or(self.copy.filter(|&copy| copy != entry.identity));
        let has_shrunk = || self.entry.path.metadata().is_ok_and(|now| now.len() < self.entry.size);
        (is_copy || !has_shrunk() && self.is_start_of(&self.entry, reading) == Some(true)).then_some(is_copy)
    }

    pub async fn read(&mut self, outlet: &Outlet) -> Result<()> {
        if std::mem::take(&mut self.is_only_renamed) {
            self.stale = false;
            return outlet.send(Event::CaughtUp(self.input)).await;
        }
        if self.file.is_none() {
            self.file = self.entry.open().map_err(|error| self.entry.unreadable(error))?.map(Arc::new);
        }
        // If it has been renamed or cut short just now, the next look will tell.
        let (Some(file), size) = (self.file.clone(), self.entry.size) else { return Ok(()) };
        let (is_plain, Ok(marks)) = (self.entry.is_plain(&file, &outlet.reading), Marks::of(&file, size)) else {
            return Ok(());
        };
        match (is_plain, self.skips) {
            (true, _) => {
                if self.skips {
                    self.sent = self.skip(&file, outlet).await.map_err(|error| self.entry.unreadable(error))?;
                }
                let rest = self.sent.min(size)..size;
                // A little is read at once, so that a truncation cannot come between.
                if (1..=CHUNK_BYTES as u64).contains(&(rest.end - rest.start)) {
                    let bytes = Chunk::File(file.clone(), rest).with_bytes(bytes::Bytes::copy_from_slice);
                    let Some(bytes) = bytes.ok().filter(|_| self.skips || self.marks.fit(&file)) else { return Ok(()) };
                    outlet.data(self.input, Chunk::Bytes(bytes)).await?;
                } else {
                    files::send_range(&file, &self.entry, rest, self.input, outlet).await?;
                }
                self.sent = size;
            }
            (false, false) => {
                self.sent += files::send_decoded(&file, &self.entry, self.sent, self.input, outlet).await?
            }
            (false, true) => {}
        }
        (self.marks, self.marks_are_of_text, self.stale, self.skips) = (marks, false, false, false);
        outlet.send(Event::CaughtUp(self.input)).await
    }

    /// Shows the start of the file, where a header may be, and gives the end of its last whole line.
    async fn skip(&self, file: &Arc<File>, outlet: &Outlet) -> io::Result<u64> {
        let (size, window) = (self.entry.size, self.entry.size.min(SKIP_WINDOW));
        let last = Chunk::File(file.clone(), size - window..size).with_bytes(|bytes| memchr::memrchr(b'\n', bytes))?;
        let end = last.map_or(size - window, |at| size - window + at as u64 + 1);
        let start = Chunk::File(file.clone(), 0..end.min(SKIP_WINDOW));
        outlet.send(Event::Skipped(self.input, start, Marks::of(file, end)?)).await.map_err(io::Error::other)?;
        tracing::info!("following {} from its end", self.entry.name);
        Ok(end)
    }
}
