//! One file that is followed: how far it has been read, and whether another file holds the same.

use std::fs::File;
use std::io;
use std::os::unix::fs::MetadataExt;
use std::sync::Arc;
use std::time::Instant;

use super::chunk::CHUNK_BYTES;
use super::files::{self, Compression, Identity};
use super::rotation::{MARK_BYTES, Marks};
use super::{Chunk, Event, FileEntry, InputId, Outlet, Position, Reading};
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
    /// Since when it has been both gone from the listing and unchanged.
    pub gone_since: Option<Instant>,
    /// Whether other bytes have taken the place of those that were read.
    pub is_rewritten: bool,
    /// Whether its directory has been searched for it since it went.
    pub was_sought: bool,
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
            gone_since: None,
            is_rewritten: false,
            was_sought: false,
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

    pub fn update(&mut self, entry: FileEntry) {
        self.stale |= entry != self.entry;
        self.entry = entry;
    }

    /// Whether nothing more can be written to it.
    pub fn is_out_of_reach(&self) -> bool {
        let is_deleted = |file: &Arc<File>| file.metadata().is_ok_and(|metadata| metadata.nlink() == 0);
        self.gone_since.is_some() && self.file.as_ref().is_none_or(is_deleted)
    }

    /// Whether `entry` starts with all that this has given. `None` if it is too early to tell.
    pub fn is_start_of(&self, entry: &FileEntry, reading: &Reading) -> Option<bool> {
        let file = entry.open().ok()??;
        let is_recoded = Compression::of(&entry.name) != Compression::of(&self.entry.name);
        match self.marks_are_of_text || is_recoded {
            true if reading.pieces.is_some() => Some(self.sent == 0 || entry.size == self.entry.size),
            true if self.sent > 0 && !entry.is_plain(&file, reading) => self.marks.fit_text(entry, reading.encoding),
            _ => Some(self.marks.fit(&file)),
        }
    }

    /// Whether `entry` is, or may prove to be, a copy of this file, which is still in use.
    pub fn is_copied_by(&mut self, entry: &FileEntry, reading: &Reading) -> bool {
        if Compression::of(&entry.name) == Compression::None {
            let marks = entry.open().ok().flatten().and_then(|file| Marks::of(&file, entry.size).ok());
            let is_copy = marks.zip(self.entry.open().ok().flatten()).is_some_and(|(marks, own)| marks.fit(&own));
            self.copy = is_copy.then_some(entry.identity).or(self.copy.filter(|&copy| copy != entry.identity));
            return is_copy;
        }
        if self.copy == Some(entry.identity) {
            return true;
        }
        let is_copy = self.is_start_of(entry, reading);
        // A header alone is too little to settle it by.
        if is_copy == Some(true) && self.sent > 2 * MARK_BYTES as u64 {
            self.copy = Some(entry.identity);
        }
        is_copy != Some(false)
    }

    pub async fn read(&mut self, outlet: &Outlet) -> Result<()> {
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
