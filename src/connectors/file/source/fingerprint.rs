//! Knowing a file again by what it holds, after it was renamed, copied or compressed.

use std::fs::{File, Metadata};
use std::io::{self, Read};
use std::os::unix::fs::FileExt;

use serde::{Deserialize, Serialize};

use crate::connectors::source::{Chunk, FileEntry};
use crate::disk::Blob;
use crate::formats::{Coding, Compression};

/// How many bytes are kept from each end of what was read.
pub const END_BYTES: usize = 256;

/// About how many bytes at the start of a file are under its checksum. It bounds the cost of knowing a file again.
pub const MAX_CHECKSUM_BYTES: u64 = 64 << 20;

/// The CRC-32 of the first `length` bytes of a file.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Checksum {
    length: u64,
    crc: u32,
}

impl Checksum {
    /// The checksum of the first `size` bytes of `file`, or of [`MAX_CHECKSUM_BYTES`] if those are fewer.
    pub fn of_file(file: &File, size: u64) -> io::Result<Self> {
        Self::of(FileStart { file, offset: 0 }, size.min(MAX_CHECKSUM_BYTES))
    }

    fn of(bytes: impl Read, length: u64) -> io::Result<Self> {
        let mut bytes = bytes.take(length);
        let mut hasher = crc32fast::Hasher::new();
        let mut block = vec![0; length.min(128 << 10) as usize];
        loop {
            match bytes.read(&mut block)? {
                0 => return Ok(Self { length: length - bytes.limit(), crc: hasher.finalize() }),
                count => hasher.update(&block[..count]),
            }
        }
    }

    fn matches(self, bytes: impl Read) -> io::Result<bool> {
        Self::of(bytes, self.length).map(|found| found.length == self.length && found.crc == self.crc)
    }

    /// Whether `file` starts with the bytes that this is of.
    pub fn fits(self, file: &File) -> bool {
        self.matches(FileStart { file, offset: 0 }).unwrap_or(false)
    }

    fn extend(&mut self, next: Self) {
        let mut hasher = crc32fast::Hasher::new_with_initial_len(self.crc, self.length);
        hasher.combine(&crc32fast::Hasher::new_with_initial_len(next.crc, next.length));
        *self = Self { length: self.length + next.length, crc: hasher.finalize() };
    }
}

/// Reads a file from its start, and leaves its cursor to whoever shares it.
struct FileStart<'a> {
    file: &'a File,
    offset: u64,
}

impl Read for FileStart<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.file.read_at(buffer, self.offset)?;
        self.offset += count as u64;
        Ok(count)
    }
}

/// What the first `length` bytes of a file are known by: their ends, which are quick to check, and a checksum.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct FileFingerprint {
    pub length: u64,
    first: Blob,
    last: Blob,
    /// The checksum of the bytes that were read. If the file's start was skipped, it covers nothing.
    #[serde(default)]
    pub checksum: Checksum,
}

impl FileFingerprint {
    pub fn of(file: &File, length: u64) -> io::Result<Self> {
        Self::of_range(file, 0..length)
    }

    pub fn of_range(file: &File, range: std::ops::Range<u64>) -> io::Result<Self> {
        let length = range.end - range.start;
        let count = length.min(END_BYTES as u64);
        let read = |start| {
            let mut bytes = vec![0; count as usize];
            file.read_exact_at(&mut bytes, start).map(|()| Blob(bytes))
        };
        Ok(Self { length, first: read(range.start)?, last: read(range.end - count)?, checksum: Checksum::default() })
    }

    pub fn of_bytes(bytes: &[u8]) -> Self {
        let checksum = Checksum { length: bytes.len() as u64, crc: crc32fast::hash(bytes) };
        Self { checksum, ..Self::of_ends(bytes, bytes.len()) }
    }

    pub fn of_ends(bytes: &[u8], length: usize) -> Self {
        let count = bytes.len().min(END_BYTES);
        Self {
            length: length as u64,
            first: Blob(bytes[..count].into()),
            last: Blob(bytes[bytes.len() - count..].into()),
            checksum: Checksum::default(),
        }
    }

    fn is_checksum_growing(&self) -> bool {
        self.checksum.length == self.length && self.length < MAX_CHECKSUM_BYTES
    }

    /// Takes in the chunk that follows.
    pub fn add(&mut self, chunk: &Chunk) -> io::Result<()> {
        let next = match chunk {
            Chunk::Bytes(bytes) if !self.is_checksum_growing() => Self::of_ends(bytes, bytes.len()),
            _ => chunk.fingerprint()?,
        };
        self.extend(next);
        Ok(())
    }

    /// Takes in the fingerprint of the bytes that follow.
    pub fn extend(&mut self, next: Self) {
        if self.is_checksum_growing() && next.checksum.length > 0 {
            self.checksum.extend(next.checksum);
        }
        self.length += next.length;
        self.first.0.extend(next.first.0.iter().take(END_BYTES - self.first.0.len()));
        self.last.0.extend(next.last.0);
        self.last.0.drain(..self.last.0.len().saturating_sub(END_BYTES));
    }

    /// Whether `file` has the same first and last bytes within this length.
    pub fn fit(&self, file: &File) -> bool {
        Self::of(file, self.length)
            .is_ok_and(|fingerprint| fingerprint.first == self.first && fingerprint.last == self.last)
    }

    /// Whether the decoded text of `entry` starts with the fingerprinted bytes. `None` if it breaks off too early to tell.
    pub fn fit_text(&self, entry: &FileEntry, coding: Coding) -> Option<bool> {
        match self.are_start_of(entry, coding) {
            _ if entry.size == 0 => None,
            Err(error) if error.kind() == io::ErrorKind::UnexpectedEof => None,
            same => Some(same.unwrap_or(false)),
        }
    }

    pub fn are_start_of(&self, entry: &FileEntry, coding: Coding) -> io::Result<bool> {
        let holds = |start: u64, Blob(expected): &Blob| {
            let mut text = entry.text(coding)?;
            let mut found = Vec::new();
            io::copy(&mut text.by_ref().take(start), &mut io::sink())?;
            text.take(expected.len() as u64).read_to_end(&mut found)?;
            io::Result::Ok(found == *expected)
        };
        let last_start = self.length - self.last.0.len() as u64;
        Ok(holds(0, &self.first)? && holds(last_start, &self.last)? && self.checksum.matches(entry.text(coding)?)?)
    }
}

impl FileEntry {
    /// Whether `other` starts with all of this file; if this is compressed, as far as the first of its text shows.
    pub fn is_start_of(&self, other: &Self) -> bool {
        if Compression::of(&self.name) != Compression::None {
            let start = |entry: &Self| {
                let mut text = Vec::new();
                // A file that is still being written breaks off.
                let _ = entry.text(Coding::default()).and_then(|it| it.take(64 << 10).read_to_end(&mut text));
                text
            };
            return start(other).starts_with(&start(self));
        }
        let fingerprint = self.open().ok().flatten().and_then(|file| FileFingerprint::of(&file, self.size).ok());
        fingerprint.zip(other.open().ok().flatten()).is_some_and(|(fingerprint, other)| fingerprint.fit(&other))
    }

    /// The same file under the same name, as `metadata` has it now.
    pub fn refreshed(&self, metadata: &Metadata) -> Self {
        let mut entry = Self::new(self.path.clone(), metadata);
        entry.name = self.name.clone();
        entry
    }

    /// Whether nobody has written to it for a while.
    pub fn is_quiet(&self) -> bool {
        self.modified.and_then(|time| time.elapsed().ok()).is_some_and(|age| age >= super::tail::AFTER_RENAME)
    }
}
