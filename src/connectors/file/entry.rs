//! A file or an object, as it was listed.

use std::fs::{File, Metadata};
use std::io::{self, Read};
use std::ops::Range;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use serde::{Deserialize, Serialize};

use super::listing::is_replaceable_part;
use crate::Error;
use crate::connectors::object_store::source::Seen;
use crate::connectors::remote::{Download, Object};
use crate::connectors::source::{InputId, ReadOptions};
use crate::disk::none_if_missing;
use crate::formats::binary::StoredFile;
use crate::formats::{Coding, Compression, START_BYTES, is_own_part};
use crate::open_files::max_pinned_files;

/// How many of the newest files are taken to be parts that may still grow.
const PINNED_PARTS: usize = 100;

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
    pub is_regular: bool,
    /// Where it is on a server, if it is.
    pub object: Option<Arc<Object>>,
    /// What a stream has made of that object.
    pub seen: Option<Seen>,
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

/// Reads a file whose own offset is shared with others.
struct PinnedReader {
    file: Arc<File>,
    offset: u64,
}

impl Read for PinnedReader {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.file.read_at(buffer, self.offset)?;
        self.offset += count as u64;
        Ok(count)
    }
}

/// Opens those of `files` that a running job may replace at any moment: the newest, and all whose rows are not final.
pub fn pin_replaceable(files: &mut [FileEntry]) {
    let is_alone = files.len() == 1;
    let mut own: Vec<_> = files.iter_mut().filter(|it| it.is_regular && (is_alone || is_own_part(&it.path))).collect();
    own.sort_by_key(|file| std::cmp::Reverse(file.modified));
    let older = own.split_off(PINNED_PARTS.min(own.len()));
    own.extend(older.into_iter().filter(|file| is_replaceable_part(&file.path)).take(max_pinned_files()));
    for file in own {
        file.pinned = Pinned(file.open().ok().flatten().map(Arc::new));
    }
}

/// The name, the identity, the size, when it was last changed, and what was seen of an object.
#[derive(Serialize, Deserialize)]
struct StoredEntry(
    String,
    Identity,
    u64,
    Option<u64>,
    #[serde(default, skip_serializing_if = "Option::is_none")] Option<Seen>,
);

impl From<FileEntry> for StoredEntry {
    fn from(entry: FileEntry) -> Self {
        let modified = entry.modified.and_then(|time| time.duration_since(SystemTime::UNIX_EPOCH).ok());
        Self(
            entry.name.to_string(),
            entry.identity,
            entry.size,
            modified.map(|time| time.as_nanos() as u64),
            entry.seen,
        )
    }
}

impl From<StoredEntry> for FileEntry {
    fn from(StoredEntry(name, identity, size, modified, seen): StoredEntry) -> Self {
        let modified = modified.map(|nanos| SystemTime::UNIX_EPOCH + Duration::from_nanos(nanos));
        Self {
            path: name.clone().into(),
            name: name.into(),
            size,
            modified,
            identity,
            is_regular: true,
            object: None,
            seen,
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
            seen: None,
            pinned: Pinned(None),
        }
    }

    /// An object is known by its name, so its identity stands for its version.
    pub fn of_object(object: Object) -> Self {
        let identity = Identity(u64::MAX - 1, crc32fast::hash(object.version.as_bytes()).into(), object.size);
        Self {
            path: object.name.clone().into(),
            name: object.name.as_str().into(),
            size: object.size,
            modified: None,
            identity,
            is_regular: true,
            object: Some(object.into()),
            seen: None,
            pinned: Pinned(None),
        }
    }

    fn open_by_name(&self) -> io::Result<File> {
        self.pinned.0.as_ref().map_or_else(|| File::open(&self.path), |file| file.try_clone())
    }

    /// `None` if its name has gone, or gone to another file.
    pub fn open(&self) -> io::Result<Option<File>> {
        let Some(file) = none_if_missing(self.open_by_name())? else { return Ok(None) };
        Ok((Identity::of(&file.metadata()?) == self.identity).then_some(file))
    }

    pub fn unreadable(&self, cause: io::Error) -> Error {
        Error::io(format_args!("read {}", self.name), cause)
    }

    /// Its text from the start, if it is pinned or still there under its name.
    pub fn text(&self, coding: Coding) -> io::Result<Box<dyn Read>> {
        match (self.object.clone(), self.pinned.0.clone()) {
            (Some(object), _) => coding.open(Download::start(object), &self.name),
            (None, Some(file)) => coding.open(PinnedReader { file, offset: 0 }, &self.name),
            (None, None) => coding.open(File::open(&self.path)?, &self.name),
        }
    }

    /// Whether `file`, which is this one, holds lines of UTF-8 that can be read in any order.
    pub fn is_plain(&self, file: &File, read_options: &ReadOptions) -> bool {
        let mut start = [0; START_BYTES];
        self.is_regular
            && read_options.pieces.is_none()
            && Compression::of(&self.name) == Compression::None
            && file.read_at(&mut start, 0).is_ok_and(|count| read_options.coding.is_plain(&start[..count]))
    }
}

impl StoredFile for FileEntry {
    fn open_sparse(&self) -> io::Result<File> {
        if self.object.is_none() {
            return self.open_by_name();
        }
        let file = tempfile::tempfile()?;
        file.set_len(self.size)?;
        Ok(file)
    }

    fn fetch(&self, local: &File, ranges: &[Range<u64>]) -> io::Result<()> {
        match &self.object {
            Some(object) => object.fill(local, ranges),
            None => Ok(()),
        }
    }
}
