//! Knowing a file again by what it holds, after it was renamed, copied or compressed.

use std::fs::File;
use std::io::{self, Read};
use std::os::unix::fs::FileExt;

use serde::{Deserialize, Serialize};

use super::{Coding, Compression, FileEntry};
use crate::disk::Blob;

/// How many bytes are kept from each end of what was read.
pub const MARK_BYTES: usize = 256;

/// A number of this many digits in a name is taken for a date.
const DATE_DIGITS: usize = 8;

/// The first and last bytes of the first `length` of a file.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Marks {
    pub length: u64,
    first: Blob,
    last: Blob,
}

impl Marks {
    pub fn of(file: &File, length: u64) -> io::Result<Self> {
        Self::of_range(file, 0..length)
    }

    pub(super) fn of_range(file: &File, range: std::ops::Range<u64>) -> io::Result<Self> {
        let length = range.end - range.start;
        let count = length.min(MARK_BYTES as u64);
        let read = |start| {
            let mut mark = vec![0; count as usize];
            file.read_exact_at(&mut mark, start).map(|()| Blob(mark))
        };
        Ok(Self { length, first: read(range.start)?, last: read(range.end - count)? })
    }

    pub(super) fn of_bytes(bytes: &[u8], length: usize) -> Self {
        let count = bytes.len().min(MARK_BYTES);
        Self {
            length: length as u64,
            first: Blob(bytes[..count].into()),
            last: Blob(bytes[bytes.len() - count..].into()),
        }
    }

    /// Takes in the bytes that follow.
    pub fn extend(&mut self, next: Self) {
        self.length += next.length;
        self.first.0.extend(next.first.0.iter().take(MARK_BYTES - self.first.0.len()));
        self.last.0.extend(next.last.0);
        self.last.0.drain(..self.last.0.len().saturating_sub(MARK_BYTES));
    }

    /// Whether `file` starts with the bytes that were marked.
    pub fn fit(&self, file: &File) -> bool {
        Self::of(file, self.length).is_ok_and(|marks| marks == *self)
    }

    /// Whether the text of a file that is not plain starts with them. `None` if it breaks off before that shows.
    pub fn fit_text(&self, entry: &FileEntry, coding: Coding) -> Option<bool> {
        match self.are_start_of(entry, coding) {
            _ if entry.size == 0 => None,
            Err(error) if error.kind() == io::ErrorKind::UnexpectedEof => None,
            same => Some(same.unwrap_or(false)),
        }
    }

    pub fn are_start_of(&self, entry: &FileEntry, coding: Coding) -> io::Result<bool> {
        let holds = |start: u64, Blob(mark): &Blob| {
            let (mut text, mut found) = (entry.text(coding)?, Vec::new());
            io::copy(&mut text.by_ref().take(start), &mut io::sink())?;
            text.take(mark.len() as u64).read_to_end(&mut found)?;
            io::Result::Ok(found == *mark)
        };
        let last_start = self.length - self.last.0.len() as u64;
        Ok(holds(0, &self.first)? && holds(last_start, &self.last)?)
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
        let marks = self.open().ok().flatten().and_then(|file| Marks::of(&file, self.size).ok());
        marks.zip(other.open().ok().flatten()).is_some_and(|(marks, other)| marks.fit(&other))
    }

    /// Whether nobody has written to it for a while.
    pub fn is_quiet(&self) -> bool {
        self.modified.and_then(|time| time.elapsed().ok()).is_some_and(|age| age >= super::tail::AFTER_RENAME)
    }
}

fn uncompressed(name: &str) -> &str {
    &name[..name.len() - Compression::of(name).extension().len()]
}

/// `name` up to each place where a number or a date may have been added to it, shortest first.
fn without_numbers(name: &str) -> impl Iterator<Item = &str> {
    let stem = name.trim_end_matches(|letter: char| letter.is_ascii_digit() || ".-_T".contains(letter)).len();
    name[stem..].match_indices(['.', '-', '_']).map(move |(at, _)| &name[..stem + at])
}

/// The names that `name` may be a copy of: `a.log` for `a.log.1`, `a.log.gz`, `a.1.log` and `a-20240131.log`.
/// `a-2.log` is a file of its own.
pub fn earlier_names(name: &str) -> impl Iterator<Item = String> {
    let plain = uncompressed(name);
    let (stem, extension) = plain.rsplit_once('.').unwrap_or_default();
    let is_rotated = move |own: &&str| stem[own.len()..].starts_with('.') || stem.len() - own.len() > DATE_DIGITS;
    let numbered_within = without_numbers(stem).filter(is_rotated).map(move |stem| format!("{stem}.{extension}"));
    without_numbers(plain).chain((plain != name).then_some(plain)).map(str::to_owned).chain(numbered_within)
}

/// Whether the name alone says that it is a rotation of `original`, as `feed-2` does not of `feed`.
pub fn is_rotation_of(name: &str, original: &str) -> bool {
    let has_extension = std::path::Path::new(original).extension().is_some();
    without_numbers(uncompressed(name)).any(|it| it == original)
        && (has_extension || name[original.len()..].starts_with('.'))
}

/// The name that `name` is a rotation of, or else itself.
pub fn original_name(name: &str) -> &str {
    without_numbers(uncompressed(name)).find(|original| is_rotation_of(name, original)).unwrap_or(name)
}
