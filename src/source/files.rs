//! Files, read to where they end now.

use std::fs::{File, Metadata};
use std::io::{self, Read, Seek};
use std::ops::Range;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use serde::{Deserialize, Serialize};

use super::chunk::{self, CHUNK_BYTES};
use super::text::{Coding, Compression, START_BYTES};
use super::{Chunk, Ending, Event, InputId, Outlet, Reading};
use crate::disk::unless_absent;
use crate::{Error, Result};

/// How many bytes before a chunk's end are searched for the end of a record.
const CUT_WINDOW: usize = 4 << 10;

/// What a rename keeps of a file: its device and inode, and when it was made, since inodes are used again.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Identity(u64, u64, u64);

impl Identity {
    fn of(metadata: &Metadata) -> Self {
        let made = metadata.created().ok().and_then(|time| time.duration_since(SystemTime::UNIX_EPOCH).ok());
        Self(metadata.dev(), metadata.ino(), made.unwrap_or_default().as_nanos() as u64)
    }

    /// One that no file has, for an input whose file has become another.
    pub fn of_lost(input: InputId) -> Self {
        Self(u64::MAX, input.0, 0)
    }
}

/// A file as it was when it was listed.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(from = "StoredEntry", into = "StoredEntry")]
pub struct FileEntry {
    pub path: PathBuf,
    /// What messages and `_file` call it.
    pub name: Arc<str>,
    pub size: u64,
    pub modified: Option<SystemTime>,
    pub identity: Identity,
    is_regular: bool,
}

/// The name, the identity, the size, and when it was last changed.
#[derive(Serialize, Deserialize)]
struct StoredEntry(String, Identity, u64, Option<u64>);

impl From<FileEntry> for StoredEntry {
    fn from(entry: FileEntry) -> Self {
        let modified = entry.modified.and_then(|time| time.duration_since(SystemTime::UNIX_EPOCH).ok());
        Self(entry.name.to_string(), entry.identity, entry.size, modified.map(|time| time.as_nanos() as u64))
    }
}

impl From<StoredEntry> for FileEntry {
    fn from(StoredEntry(name, identity, size, modified): StoredEntry) -> Self {
        let modified = modified.map(|nanos| SystemTime::UNIX_EPOCH + Duration::from_nanos(nanos));
        Self { path: name.clone().into(), name: name.into(), size, modified, identity, is_regular: true }
    }
}

impl FileEntry {
    pub fn new(path: PathBuf, metadata: &Metadata) -> Self {
        Self {
            name: path.to_string_lossy().into(),
            path,
            size: metadata.len(),
            modified: metadata.modified().ok(),
            identity: Identity::of(metadata),
            is_regular: metadata.is_file(),
        }
    }

    /// `None` if its name has gone, or gone to another file.
    pub fn open(&self) -> io::Result<Option<File>> {
        let Some(file) = unless_absent(File::open(&self.path))? else { return Ok(None) };
        Ok((Identity::of(&file.metadata()?) == self.identity).then_some(file))
    }

    pub fn unreadable(&self, cause: io::Error) -> Error {
        Error::io(format_args!("read {}", self.name), cause)
    }

    /// Its text from the start, if it is still there under its name.
    pub fn text(&self, coding: Coding) -> io::Result<Box<dyn Read>> {
        coding.open(File::open(&self.path)?, &self.name)
    }

    /// Whether `file`, which is this one, holds lines of UTF-8 that can be read in any order.
    pub fn is_plain(&self, file: &File, reading: &Reading) -> bool {
        let mut start = [0; START_BYTES];
        self.is_regular
            && reading.pieces.is_none()
            && Compression::of(&self.name) == Compression::None
            && file.read_at(&mut start, 0).is_ok_and(|count| reading.coding.is_plain(&start[..count]))
    }
}

pub async fn read_all(files: Vec<FileEntry>, outlet: Outlet) -> Result<()> {
    // All are announced first, so that an unread file holds event time back.
    let mut inputs = Vec::with_capacity(files.len());
    for entry in &files {
        inputs.push(outlet.open(&entry.name).await?);
    }
    for (entry, input) in files.iter().zip(inputs) {
        let replaced = || {
            entry.unreadable(io::Error::other("it was replaced after the query began")).with_help("run the query again")
        };
        let file = Arc::new(entry.open().map_err(|error| entry.unreadable(error))?.ok_or_else(replaced)?);
        if entry.is_plain(&file, &outlet.reading) {
            send_range(&file, entry, 0..entry.size, input, &outlet).await?;
        } else {
            send_decoded(&file, entry, 0, input, &outlet).await?;
        }
        outlet.send(Event::Ended(input, Ending::Complete)).await?;
    }
    Ok(())
}

/// Sends a file that is not plain, less the `sent` bytes that it gave before. Gives how many it adds.
///
/// While it is followed, a file that breaks off is still being written: the rest comes later.
pub async fn send_decoded(file: &File, entry: &FileEntry, sent: u64, input: InputId, outlet: &Outlet) -> Result<u64> {
    let mut file = file.try_clone().map_err(|error| entry.unreadable(error))?;
    let (name, reading, is_regular) = (entry.name.clone(), outlet.reading.clone(), entry.is_regular);
    let may_grow = reading.follow && is_regular;
    let work = move |send: &dyn Fn(Chunk) -> io::Result<()>| {
        if let Some(pieces) = &reading.pieces {
            return match pieces(file) {
                Err(error) if may_grow => {
                    tracing::info!("waiting for the rest of {name}: {error}");
                    Ok(())
                }
                pieces => {
                    let mut passed = 0;
                    let is_new = |piece: &Chunk| {
                        passed += piece.len() as u64;
                        passed > sent
                    };
                    pieces?.into_iter().filter(is_new).try_for_each(send)
                }
            };
        }
        is_regular.then(|| file.rewind()).transpose()?;
        let is_compressed = Compression::of(&name) != Compression::None;
        let rest = reading.coding.open(file, &name).and_then(|mut text| {
            io::copy(&mut text.by_ref().take(sent), &mut io::sink())?;
            chunk::send_lines(text, reading.cut, send)
        });
        match rest {
            Err(error) if error.kind() == io::ErrorKind::UnexpectedEof => match may_grow {
                true => Ok(()),
                false => Err(io::Error::other("it is cut off; download or copy it again")),
            },
            rest => rest?.filter(|_| is_compressed || !may_grow).map_or(Ok(()), send),
        }
    };
    chunk::pump(work, &entry.name, input, outlet).await
}

/// Sends `range` of a file as chunks that each, by the look of it, end with a record.
pub async fn send_range(
    file: &Arc<File>,
    entry: &FileEntry,
    mut range: Range<u64>,
    input: InputId,
    outlet: &Outlet,
) -> Result<()> {
    let mut window = vec![0; CUT_WINDOW];
    while !range.is_empty() {
        let mut end = range.start;
        // Long lines stretch a chunk, up to a point.
        for _ in 0..16 {
            end = range.end.min(end + CHUNK_BYTES as u64);
            if end == range.end {
                break;
            }
            let from = end - CUT_WINDOW as u64;
            file.read_exact_at(&mut window, from).map_err(|error| entry.unreadable(error))?;
            if let Some(cut) = (outlet.reading.cut)(&window) {
                end = from + cut as u64;
                break;
            }
        }
        outlet.data(input, Chunk::File(file.clone(), range.start..end)).await?;
        range.start = end;
    }
    Ok(())
}
