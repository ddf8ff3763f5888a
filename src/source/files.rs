//! Files, read to where they end now.

use std::collections::VecDeque;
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
use super::{Chunk, Cut, Ending, Event, InputId, Outlet, Reading, objects};
use crate::disk::unless_absent;
use crate::remote::{Download, Object};
use crate::{Error, Result};

/// How many bytes before a chunk's end are searched for the end of a record.
const CUT_WINDOW: usize = 4 << 10;

const PINNED_FILES: usize = 100;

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
    /// Where it is on a server, if it is.
    pub object: Option<Arc<Object>>,
    pinned: Pinned,
}

/// A file that is kept open, so that it can be read whatever becomes of its name.
#[derive(Clone, Debug, Default)]
struct Pinned(Option<Arc<File>>);

impl PartialEq for Pinned {
    fn eq(&self, _: &Self) -> bool {
        true
    }
}

/// Opens those of `files` that a running job may replace at any moment: the newest.
pub fn pin_newest(files: &mut [FileEntry]) {
    let is_alone = files.len() == 1;
    let mut own: Vec<_> =
        files.iter_mut().filter(|it| it.is_regular && (is_alone || super::is_own_part(&it.path))).collect();
    own.sort_by_key(|file| std::cmp::Reverse(file.modified));
    for file in own.into_iter().take(PINNED_FILES) {
        file.pinned = Pinned(file.open().ok().flatten().map(Arc::new));
    }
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
        Self {
            path: name.clone().into(),
            name: name.into(),
            size,
            modified,
            identity,
            is_regular: true,
            object: None,
            pinned: Pinned(None),
        }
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
            object: None,
            pinned: Pinned(None),
        }
    }

    /// An object is known by its name, so its identity stands for its version.
    pub fn of_object(object: Object) -> Self {
        let identity = Identity(u64::MAX - 1, crc32fast::hash(object.version.as_bytes()).into(), object.size);
        let (path, name) = (object.name.clone().into(), object.name.as_str().into());
        Self {
            path,
            name,
            size: object.size,
            modified: None,
            identity,
            is_regular: true,
            object: Some(object.into()),
            pinned: Pinned(None),
        }
    }

    /// The file; or for an object, one of its size that has only the ranges that are then [fetched](Self::fetch).
    pub fn open_in_parts(&self) -> io::Result<File> {
        match &self.object {
            Some(_) => tempfile::tempfile().and_then(|file| file.set_len(self.size).map(|()| file)),
            None => self.open_by_name(),
        }
    }

    fn open_by_name(&self) -> io::Result<File> {
        self.pinned.0.as_ref().map_or_else(|| File::open(&self.path), |file| file.try_clone())
    }

    pub fn fetch(&self, file: &File, ranges: &[Range<u64>]) -> io::Result<()> {
        self.object.as_ref().map_or(Ok(()), |object| object.fill(file, ranges))
    }

    /// `None` if its name has gone, or gone to another file.
    pub fn open(&self) -> io::Result<Option<File>> {
        let Some(file) = unless_absent(self.open_by_name())? else { return Ok(None) };
        Ok((Identity::of(&file.metadata()?) == self.identity).then_some(file))
    }

    pub fn unreadable(&self, cause: io::Error) -> Error {
        Error::io(format_args!("read {}", self.name), cause)
    }

    /// Its text from the start, if it is still there under its name.
    pub fn text(&self, coding: Coding) -> io::Result<Box<dyn Read>> {
        match self.object.clone() {
            Some(object) => coding.open(Download::start(object), &self.name),
            None => coding.open(File::open(&self.path)?, &self.name),
        }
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
    for ((entry, input), download) in files.iter().zip(inputs).zip(downloads(&files, &outlet.reading, true)) {
        send_piece(entry, 0..entry.size, download, input, &outlet).await?;
        outlet.send(Event::Ended(input, Ending::Complete)).await?;
    }
    Ok(())
}

/// Sends `range` of a file, which is all of it unless the file is plain.
pub async fn send_piece(
    entry: &FileEntry,
    range: Range<u64>,
    download: Option<Download>,
    input: InputId,
    outlet: &Outlet,
) -> Result<()> {
    if entry.object.is_some() {
        return objects::read(entry, download, input, outlet).await;
    }
    let replaced =
        || entry.unreadable(io::Error::other("it was replaced after the query began")).with_help("run the query again");
    let file = Arc::new(entry.open().map_err(|error| entry.unreadable(error))?.ok_or_else(replaced)?);
    if !entry.is_plain(&file, &outlet.reading) {
        return send_decoded(&file, entry, 0, input, outlet).await.map(drop);
    }
    if range.start > 0 {
        let start = Chunk::File(file.clone(), 0..range.start.min(CHUNK_BYTES as u64));
        outlet.send(Event::Skipped(input, start, Default::default())).await?;
    }
    send_range(&file, entry, range, input, outlet).await
}

/// For each of `files`, its download if it has one and that `is_wanted`. They begin some files ahead.
pub fn downloads<'a>(
    files: &'a [FileEntry],
    reading: &'a Reading,
    is_wanted: bool,
) -> impl Iterator<Item = Option<Download>> + 'a {
    let (mut later, mut begun) = (files.iter(), VecDeque::new());
    std::iter::from_fn(move || {
        begun.extend(
            later
                .by_ref()
                .take(objects::AHEAD - begun.len())
                .map(|it| is_wanted.then(|| objects::begin(it, reading))?),
        );
        begun.pop_front()
    })
}

/// The `pieces` of a file after those of its first `sent` bytes.
pub fn after(pieces: Vec<Chunk>, sent: u64) -> impl Iterator<Item = Chunk> {
    let mut passed = 0;
    pieces.into_iter().filter(move |piece| {
        passed += piece.len() as u64;
        passed > sent
    })
}

pub fn explain_cut(error: io::Error) -> io::Error {
    if error.kind() == io::ErrorKind::UnexpectedEof {
        io::Error::other("it is cut off; download or copy it again")
    } else {
        error
    }
}

/// Sends a file that is not plain, less the `sent` bytes that it gave before. Gives how many it adds.
///
/// While it is followed, a file that breaks off is still being written: the rest comes later.
pub async fn send_decoded(file: &File, entry: &FileEntry, sent: u64, input: InputId, outlet: &Outlet) -> Result<u64> {
    let mut file = file.try_clone().map_err(|error| entry.unreadable(error))?;
    let (name, reading, is_regular) = (entry.name.clone(), outlet.reading.clone(), entry.is_regular);
    let (may_grow, own) = (reading.follow && is_regular, entry.clone());
    let work = move |send: &dyn Fn(Chunk) -> io::Result<()>| {
        if let Some(pieces) = &reading.pieces {
            return match pieces(&own) {
                Err(error) if may_grow => {
                    tracing::info!("waiting for the rest of {name}: {error}");
                    Ok(())
                }
                pieces => after(pieces?, sent).try_for_each(send),
            };
        }
        is_regular.then(|| file.rewind()).transpose()?;
        let is_compressed = Compression::of(&name) != Compression::None;
        let rest = reading.coding.open(file, &name).and_then(|mut text| {
            io::copy(&mut text.by_ref().take(sent), &mut io::sink())?;
            chunk::send_lines(text, reading.cut, send)
        });
        match rest {
            Err(error) if error.kind() == io::ErrorKind::UnexpectedEof && may_grow => Ok(()),
            rest => rest.map_err(explain_cut)?.filter(|_| is_compressed || !may_grow).map_or(Ok(()), send),
        }
    };
    chunk::pump(work, &entry.name, input, outlet).await
}

/// Where, by the look of it, the last record before `end` ends.
pub fn record_end_before(file: &File, end: u64, cut: &Cut) -> io::Result<Option<u64>> {
    let (mut window, from) = ([0; CUT_WINDOW], end.saturating_sub(CUT_WINDOW as u64));
    let window = &mut window[..(end - from) as usize];
    file.read_exact_at(window, from).map(|()| cut(window).map(|at| from + at as u64))
}

/// Sends `range` of a file as chunks that each, by the look of it, end with a record.
pub async fn send_range(
    file: &Arc<File>,
    entry: &FileEntry,
    mut range: Range<u64>,
    input: InputId,
    outlet: &Outlet,
) -> Result<()> {
    while !range.is_empty() {
        let mut end = range.start;
        // Long lines stretch a chunk, up to a point.
        for _ in 0..16 {
            end = range.end.min(end + CHUNK_BYTES as u64);
            if end == range.end {
                break;
            }
            if let Some(cut) =
                record_end_before(file, end, &outlet.reading.cut).map_err(|error| entry.unreadable(error))?
            {
                end = cut;
                break;
            }
        }
        outlet.data(input, Chunk::File(file.clone(), range.start..end)).await?;
        range.start = end;
    }
    Ok(())
}
