//! Where a stream goes on in an object that has a new version. A version says nothing of what changed, so the
//! content is compared with a checksum of what was read.

use std::io::{self, Read, Write};
use std::ops::Range;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::connectors::remote::{Download, Transfers};
use crate::connectors::source::chunk::CHUNK_BYTES;
use crate::connectors::source::{Chunk, FileEntry, FileFingerprint, FilePosition, ReadOptions};

/// How much of its end an object that was skipped is known by.
const END_BYTES: u64 = 4 << 10;

/// How much of an object a stream has read, as its checkpoint keeps it.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Seen {
    Text(SeenText),
    /// For a binary format, the checksum of the parts that were read.
    Rows(u32),
    /// For an object that `start = 'latest'` skipped, the checksum of its [end](end_of).
    Skipped(Option<u32>),
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct SeenText {
    pub length: u64,
    pub crc: u32,
    /// Whether it ends in a line that has no line end and has not been taken for a row.
    pub holds_last_line: bool,
    /// Whether it has been seen to grow, as a log does.
    pub has_grown: bool,
}

/// Where to go on in an object that has been written again since it was read.
pub enum Resume {
    /// The object holds the same as before.
    Unchanged,
    /// The object starts with all that was read, and what follows is new.
    AfterWhatWasRead,
    /// What follows these lines is to be read.
    AfterLines(Box<Lines>),
    /// The object has other contents, and is read as a new file.
    FromStart,
}

/// Whole lines from the start of an object.
pub struct Lines {
    /// The first of them, where a header may be.
    pub start: Chunk,
    pub fingerprint: FileFingerprint,
    pub seen: SeenText,
}

/// The length and the checksum of all that is written to it.
#[derive(Default)]
pub struct Digest {
    pub length: u64,
    hasher: crc32fast::Hasher,
    last_byte: Option<u8>,
}

impl Digest {
    pub fn add(&mut self, bytes: &[u8]) {
        self.length += bytes.len() as u64;
        self.hasher.update(bytes);
        self.last_byte = bytes.last().copied().or(self.last_byte);
    }

    pub fn crc(&self) -> u32 {
        self.hasher.clone().finalize()
    }
}

impl Write for Digest {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.add(bytes);
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

pub fn is_line_end(byte: u8) -> bool {
    byte == b'\n' || byte == b'\r'
}

/// The last bytes of an object of this `size`.
pub fn end_of(size: u64) -> Range<u64> {
    size.saturating_sub(END_BYTES)..size
}

/// `entry`, and what comes of its requests from now on.
pub fn monitored(entry: &FileEntry) -> (FileEntry, Arc<Transfers>) {
    let transfers = Arc::new(Transfers::default());
    let mut entry = entry.clone();
    entry.object = entry.object.map(|object| object.reporting_to(transfers.clone()).into());
    (entry, transfers)
}

/// How to go on in `entry`, which has replaced the object that was read up to `position`. This blocks.
pub fn compare(position: &FilePosition, entry: &FileEntry, read_options: &ReadOptions) -> io::Result<Resume> {
    let (entry, transfers) = monitored(entry);
    let compared = match (position.entry.seen, &read_options.pieces) {
        (Some(Seen::Skipped(end)), _) => compare_skipped(position.entry.size, end, &entry, read_options),
        (Some(Seen::Rows(crc)), Some(pieces)) if position.entry.size == entry.size => {
            pieces(&entry).map(|_| if transfers.checksum() == crc { Resume::Unchanged } else { Resume::FromStart })
        }
        _ if position.fingerprint.length == 0 => Ok(Resume::AfterWhatWasRead),
        (_, Some(_)) => Ok(Resume::FromStart),
        (_, None) => compare_text(position, &entry, read_options),
    };
    compared.or_else(|error| match transfers.failure() {
        Some(kind) => Err(io::Error::new(kind, error)),
        None if error.raw_os_error().is_some() => Err(error),
        // The new version cannot be decoded as far as the old one was read, so it is another file.
        None => Ok(Resume::FromStart),
    })
}

fn compare_skipped(
    old_size: u64,
    end: Option<u32>,
    entry: &FileEntry,
    read_options: &ReadOptions,
) -> io::Result<Resume> {
    let Some(object) = entry.object.clone() else { return Ok(Resume::FromStart) };
    if entry.size < old_size
        || end.is_none()
        || end != Some(futures::executor::block_on(object.checksum_of(end_of(old_size)))?)
    {
        return Ok(Resume::FromStart);
    }
    if entry.size == old_size {
        return Ok(Resume::Unchanged);
    }
    if read_options.pieces.is_some() {
        return Ok(Resume::FromStart);
    }
    whole_lines(read_options.coding.open(Download::start(object).take(old_size), &entry.name)?)
}

fn compare_text(position: &FilePosition, entry: &FileEntry, read_options: &ReadOptions) -> io::Result<Resume> {
    let length = position.fingerprint.length;
    // After a kill in the middle of an object, the checksum covers only what was read before.
    let seen = match position.entry.seen {
        Some(Seen::Text(seen)) if seen.length <= length => seen,
        _ => SeenText::default(),
    };
    let mut text = entry.text(read_options.coding)?;
    let mut digest = Digest::default();
    io::copy(&mut text.by_ref().take(seen.length), &mut digest)?;
    if digest.crc() != seen.crc {
        return Ok(Resume::FromStart);
    }
    io::copy(&mut text.by_ref().take(length - seen.length), &mut digest)?;
    if digest.length < length
        || (seen.length < length && !position.fingerprint.are_start_of(entry, read_options.coding)?)
    {
        return Ok(Resume::FromStart);
    }

    let mut next = [b'\n'];
    let goes_on_in_line =
        text.read(&mut next)? > 0 && !is_line_end(next[0]) && !digest.last_byte.is_some_and(is_line_end);
    if goes_on_in_line && position.is_read && !seen.holds_last_line && read_options.coding.reframer.is_none() {
        tracing::warn!(
            "the last line of {} was taken for a row, and has grown since; it is read again in full",
            entry.name
        );
        return whole_lines(entry.text(read_options.coding)?.take(length));
    }
    Ok(Resume::AfterWhatWasRead)
}

/// Goes on after the last line end of `text`.
fn whole_lines(mut text: impl Read) -> io::Result<Resume> {
    let mut start = None;
    let mut fingerprint = FileFingerprint::default();
    let mut digest = Digest::default();
    let mut block = Vec::new();
    while text.by_ref().take(CHUNK_BYTES as u64).read_to_end(&mut block)? > 0 {
        let Some(line_end) = block.iter().rposition(|&byte| is_line_end(byte)) else { continue };
        let rest = block.split_off(line_end + 1);
        digest.add(&block);
        let lines = Chunk::Bytes(std::mem::replace(&mut block, rest).into());
        fingerprint.extend(lines.fingerprint()?);
        start.get_or_insert(lines);
    }
    let seen = SeenText { length: digest.length, crc: digest.crc(), holds_last_line: false, has_grown: true };
    let start = start.unwrap_or(Chunk::Bytes(Default::default()));
    Ok(Resume::AfterLines(Box::new(Lines { start, fingerprint, seen })))
}
