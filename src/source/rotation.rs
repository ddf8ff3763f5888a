//! Knowing a file again after it has been compressed, by what it holds.

use std::fs::File;
use std::io::{self, Read};
use std::os::unix::fs::FileExt;

use super::FileEntry;
use super::files::open_text;

/// How many bytes are kept from each end of what was read.
const MARK_BYTES: u64 = 256;

/// The first and last bytes of the first `length` of a file.
#[derive(Clone, Default, PartialEq)]
pub struct Marks {
    length: u64,
    first: Vec<u8>,
    last: Vec<u8>,
}

impl Marks {
    pub fn of(file: &File, length: u64) -> Self {
        let count = length.min(MARK_BYTES);
        let read = |start| {
            let mut mark = vec![0; count as usize];
            file.read_exact_at(&mut mark, start).map(|()| mark).unwrap_or_default()
        };
        Self { length, first: read(0), last: read(length - count) }
    }

    /// Whether `file` still starts with the bytes that were marked.
    pub fn fit(&self, file: &File) -> bool {
        self.last.is_empty() || Self::of(file, self.length) == *self
    }

    /// Whether the text of a compressed file starts with them. `None` if it breaks off before that shows.
    pub fn fit_compressed(&self, entry: &FileEntry) -> Option<bool> {
        let holds = |start: u64, mark: &[u8]| {
            let (mut text, mut found) = (open_text(File::open(&entry.path)?, &entry.name, None)?, Vec::new());
            io::copy(&mut text.by_ref().take(start), &mut io::sink())?;
            text.take(mark.len() as u64).read_to_end(&mut found)?;
            io::Result::Ok(found == mark)
        };
        let last_start = self.length - self.last.len() as u64;
        match holds(0, &self.first).and_then(|same| Ok(same && holds(last_start, &self.last)?)) {
            _ if entry.size == 0 => None,
            Err(error) if error.kind() == io::ErrorKind::UnexpectedEof => None,
            same => Some(same.unwrap_or(false)),
        }
    }
}
