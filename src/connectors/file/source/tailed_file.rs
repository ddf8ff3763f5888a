//! One file that is followed: how far it has been read, and whether another file holds the same.

use std::fs::File;
use std::io;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::sync::Arc;
use std::time::Instant;

use super::fingerprint::{Checksum, END_BYTES, FileFingerprint, MAX_CHECKSUM_BYTES};
use super::read;
use crate::Result;
use crate::connectors::file::entry::Identity;
use crate::connectors::source::chunk::CHUNK_BYTES;
use crate::connectors::source::{
    Chunk, Event, FileEntry, FilePosition, InputFailure, InputId, ReadOptions, SourceOutput,
};
use crate::formats::{Coding, Compression};

/// How far a skipped file is searched for its header, and for the start of its last line.
const SKIP_WINDOW: u64 = 256 << 10;

/// Up to this size, a file that has grown is checked against its checksum, and not only by its ends.
const MAX_RECHECKED_BYTES: u64 = 256 << 10;

pub struct TailedFile {
    pub input: InputId,
    pub entry: FileEntry,
    pub file: Option<Arc<File>>,
    /// How many bytes it has given.
    pub sent: u64,
    fingerprint: FileFingerprint,
    /// Whether the fingerprint is of the decoded text. For a compressed or recoded file that differs from its bytes.
    fingerprint_is_of_text: bool,
    /// Whether what it holds at first is to be skipped.
    pub skips: bool,
    /// Whether the file may have changed since it was last read.
    pub stale: bool,
    /// Whether the file was renamed, and has not changed otherwise.
    is_only_renamed: bool,
    /// Since when it has been both missing from the listing and unchanged.
    pub unlisted_since: Option<Instant>,
    /// Whether the file is missing from its directory too, and not only from the listing.
    pub is_lost: bool,
    /// Whether it was lost by other bytes taking the place of those that were read.
    pub is_rewritten: bool,
    /// Whether it was rewritten before all that it was seen to hold had been read.
    pub was_cut_short: bool,
    /// Whether, being lost, it has been looked for in other directories.
    pub was_searched_for: bool,
    /// Whether the user has been told that it is lost.
    pub was_missed: bool,
    /// Whether the last attempt to open it failed.
    pub is_unavailable: bool,
    /// Whether a file that is still being written may prove to be its copy.
    pub is_awaited: bool,
    /// Whether the input has been ended for now, so that its last line counts as whole.
    pub has_ended_for_now: bool,
    /// A copy of it, which takes its place when it goes.
    pub copy: Option<Identity>,
}

impl TailedFile {
    pub fn new(input: InputId, entry: FileEntry) -> Self {
        Self {
            input,
            entry,
            file: None,
            sent: 0,
            fingerprint: FileFingerprint::default(),
            fingerprint_is_of_text: false,
            skips: false,
            stale: true,
            is_only_renamed: false,
            unlisted_since: None,
            is_lost: false,
            is_rewritten: false,
            was_cut_short: false,
            was_searched_for: false,
            was_missed: false,
            is_unavailable: false,
            is_awaited: false,
            has_ended_for_now: false,
            copy: None,
        }
    }

    pub fn restored(input: InputId, FilePosition { entry, is_read, fingerprint }: FilePosition) -> Self {
        Self {
            sent: fingerprint.length,
            fingerprint,
            fingerprint_is_of_text: true,
            stale: !is_read,
            ..Self::new(input, entry)
        }
    }

    /// Goes on in `entry`, which holds what has been read.
    pub fn moved_to(self, entry: FileEntry) -> Self {
        let is_recoded = Compression::of(&entry.name) != Compression::of(&self.entry.name);
        let fingerprint_is_of_text = self.fingerprint_is_of_text || is_recoded;
        Self { sent: self.sent, fingerprint: self.fingerprint, fingerprint_is_of_text, ..Self::new(self.input, entry) }
    }

    pub fn has_changed(&self, entry: &FileEntry) -> bool {
        self.stale && !self.is_only_renamed || (entry.size, entry.modified) != (self.entry.size, self.entry.modified)
    }

    pub fn has_unread_bytes(&self) -> bool {
        self.stale && !self.is_only_renamed && self.entry.size != self.fingerprint.length
    }

    pub fn update(&mut self, entry: FileEntry) {
        self.is_only_renamed = !self.has_changed(&entry);
        self.stale |= entry != self.entry;
        self.entry = entry;
    }

    /// Whether too little has been read to tell the file from others, which may have the same header.
    pub fn is_too_short_to_identify(&self) -> bool {
        self.sent <= 2 * END_BYTES as u64
    }

    /// Whether the file may just have been replaced atomically, so that a file with its name and its bytes is the same
    /// input. A file that has been missing for a while has no modification time, and does not count.
    pub fn may_be_replaced(&self) -> bool {
        let is_deleted = |file: &Arc<File>| file.metadata().is_ok_and(|metadata| metadata.nlink() == 0);
        self.is_lost && self.entry.modified.is_some() && self.file.as_ref().is_none_or(is_deleted)
    }

    /// Whether `entry` starts with all that this has given. `None` if it is too early to tell.
    pub fn is_start_of(&self, entry: &FileEntry, read_options: &ReadOptions) -> Option<bool> {
        let file = entry.open().ok()??;
        let is_recoded = Compression::of(&entry.name) != Compression::of(&self.entry.name);
        let compares_text = self.fingerprint_is_of_text || is_recoded;
        if compares_text && read_options.pieces.is_some() {
            return Some(self.sent == 0 || (entry.size == self.entry.size && self.fingerprint.checksum.fits(&file)));
        }
        if compares_text && self.sent > 0 && !entry.is_plain(&file, read_options) {
            return self.fingerprint.fit_text(entry, read_options.coding);
        }
        Some(self.fingerprint.fit(&file) && (self.is_appended_to(entry) || self.fingerprint.checksum.fits(&file)))
    }

    /// Whether `entry` is this file, grown while it was followed, and too large to read again at each append.
    fn is_appended_to(&self, entry: &FileEntry) -> bool {
        let has_grown = entry.identity == self.entry.identity && entry.size > self.entry.size;
        has_grown && !self.fingerprint_is_of_text && self.sent > MAX_RECHECKED_BYTES
    }

    /// Whether this file, which is lost, goes on in `entry`. One that has given nothing is known only while it is open.
    pub fn goes_on_in(&self, entry: &FileEntry, read_options: &ReadOptions) -> Option<bool> {
        if self.sent > 0 {
            return self.is_start_of(entry, read_options);
        }
        let fingerprint =
            self.file.as_ref().and_then(|file| FileFingerprint::of(file, file.metadata().ok()?.len()).ok());
        fingerprint
            .filter(|fingerprint| fingerprint.length > 0)
            .map_or(Some(false), |fingerprint| fingerprint.fit_text(entry, Coding::default()))
    }

    /// Whether `entry` is a copy of this file, which is still in use. `None` if this has gone or been truncated
    /// since it was listed.
    pub fn is_copied_by(&mut self, entry: &FileEntry, read_options: &ReadOptions) -> Option<bool> {
        let is_compressed = Compression::of(&entry.name) != Compression::None;
        let is_copy = is_compressed && !self.is_too_short_to_identify() && self.copy == Some(entry.identity)
            || entry.is_start_of(&self.entry);
        if is_copy {
            self.copy = Some(entry.identity);
            return Some(true);
        }
        if self.copy == Some(entry.identity) {
            self.copy = None;
        }
        let has_shrunk = self.entry.path.metadata().is_ok_and(|now| now.len() < self.entry.size);
        if has_shrunk || self.is_start_of(&self.entry, read_options) != Some(true) {
            return None;
        }
        Some(false)
    }

    /// Sends what is new. If the file is renamed or cut short meanwhile, it stays stale, and the next look tells.
    pub async fn read(&mut self, output: &SourceOutput) -> Result<()> {
        if std::mem::take(&mut self.is_only_renamed) {
            self.stale = false;
            return output.send(Event::CaughtUp(self.input)).await;
        }
        let Some(file) = self.open(output).await? else { return Ok(()) };
        let is_read = if self.entry.is_plain(&file, &output.read_options) {
            self.read_plain(&file, output).await?
        } else {
            self.read_decoded(&file, output).await?
        };
        if !is_read {
            return Ok(());
        }
        self.fingerprint_is_of_text = false;
        self.stale = false;
        self.skips = false;
        output.send(Event::CaughtUp(self.input)).await
    }

    /// The open file. One that cannot be opened is reported once, and tried again at each look.
    async fn open(&mut self, output: &SourceOutput) -> Result<Option<Arc<File>>> {
        if self.file.is_none() {
            match self.entry.open() {
                Ok(file) => self.file = file.map(Arc::new),
                Err(_) if self.is_unavailable => {}
                Err(error) => {
                    self.is_unavailable = true;
                    output
                        .send(Event::Failed(self.input, InputFailure::Unavailable, self.entry.unreadable(error)))
                        .await?;
                }
            }
        }
        if self.file.is_some() && std::mem::take(&mut self.is_unavailable) {
            output.send(Event::Behind(self.input, Box::new(self.entry.clone()))).await?;
        }
        Ok(self.file.clone())
    }

    /// Sends the new bytes of a plain file, and says whether it got to their end.
    ///
    /// Each chunk is read here, and the file checked after that, so a truncation never puts other bytes in its place.
    async fn read_plain(&mut self, file: &Arc<File>, output: &SourceOutput) -> Result<bool> {
        let size = self.entry.size;
        if self.skips {
            let Ok((start, fingerprint)) = self.skip(file) else { return Ok(false) };
            output.send(Event::Skipped(self.input, start, fingerprint.clone())).await?;
            tracing::info!("following {} from its end", self.entry.name);
            self.sent = fingerprint.length;
            self.fingerprint = fingerprint;
            self.skips = false;
        }
        // The rest of a large file that nobody writes to is read faster by the cores that decode it.
        let is_at_rest = output.read_options.is_once && self.entry.is_quiet();
        while self.sent < size {
            if is_at_rest && self.sent >= MAX_CHECKSUM_BYTES {
                let Ok(rest) = FileFingerprint::of_range(file, self.sent..size) else { return Ok(false) };
                read::send_range(file, &self.entry, self.sent..size, self.input, output).await?;
                self.fingerprint.extend(rest);
                self.sent = size;
                break;
            }
            let mut bytes = vec![0; (size - self.sent).min(CHUNK_BYTES as u64) as usize];
            match file.read_exact_at(&mut bytes, self.sent) {
                Ok(()) if self.fingerprint.fit(file) => {}
                Err(error) if error.kind() != io::ErrorKind::UnexpectedEof => return Err(self.entry.unreadable(error)),
                _ => return Ok(false),
            }
            if self.sent + (bytes.len() as u64) < size {
                bytes.truncate((output.read_options.find_record_end)(&bytes).unwrap_or(bytes.len()));
            }
            let chunk = Chunk::Bytes(bytes.into());
            self.fingerprint.add(&chunk).map_err(|error| self.entry.unreadable(error))?;
            self.sent += chunk.len() as u64;
            output.data(self.input, chunk).await?;
        }
        Ok(true)
    }

    /// Sends what is new in a file that is compressed, in another encoding, or not text. Says whether it could.
    async fn read_decoded(&mut self, file: &File, output: &SourceOutput) -> Result<bool> {
        let size = self.entry.size;
        let (Ok(mut fingerprint), Ok(checksum)) = (FileFingerprint::of(file, size), Checksum::of_file(file, size))
        else {
            return Ok(false);
        };
        fingerprint.checksum = checksum;
        if output.read_options.pieces.is_some() {
            output.send(Event::Checksummed(self.input, checksum)).await?;
        }
        if !self.skips {
            self.sent += read::send_decoded(file, &self.entry, self.sent, self.input, output).await?;
        }
        self.fingerprint = fingerprint;
        Ok(true)
    }

    /// The start of the file, where a header may be, and the fingerprint of its whole lines.
    fn skip(&self, file: &Arc<File>) -> io::Result<(Chunk, FileFingerprint)> {
        let size = self.entry.size;
        let window_start = size.saturating_sub(SKIP_WINDOW);
        let window = Chunk::File(file.clone(), window_start..size);
        let last_line_end = window.with_bytes(|bytes| memchr::memrchr2(b'\n', b'\r', bytes))?;
        let end = last_line_end.map_or(window_start, |at| window_start + at as u64 + 1);
        let start = Chunk::File(file.clone(), 0..end.min(SKIP_WINDOW)).with_bytes(bytes::Bytes::copy_from_slice)?;
        Ok((Chunk::Bytes(start), FileFingerprint::of(file, end)?))
    }
}
