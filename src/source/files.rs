//! Files, read to where they end now.

use std::fs::{File, Metadata};
use std::io;
use std::ops::Range;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::PathBuf;
use std::sync::Arc;
use std::time::SystemTime;

use super::chunk::{self, CHUNK_BYTES};
use super::{Chunk, Ending, Event, InputId, Outlet};
use crate::{Error, Result};

/// How many bytes before a chunk's end are searched for the end of a record.
const CUT_WINDOW: usize = 4 << 10;

/// A file as it was when it was listed.
#[derive(Clone, Debug)]
pub struct FileEntry {
    pub path: PathBuf,
    /// What messages and `_file` call it.
    pub name: Arc<str>,
    pub size: u64,
    pub modified: Option<SystemTime>,
    /// Its device and inode, which a rename keeps.
    pub identity: (u64, u64),
    is_regular: bool,
}

impl FileEntry {
    pub fn new(path: PathBuf, metadata: &Metadata) -> Self {
        Self {
            name: path.to_string_lossy().into(),
            path,
            size: metadata.len(),
            modified: metadata.modified().ok(),
            identity: (metadata.dev(), metadata.ino()),
            is_regular: metadata.is_file(),
        }
    }

    pub fn unreadable(&self, cause: io::Error) -> Error {
        Error::io(format_args!("read {}", self.name), cause)
    }

    /// Whether its bytes can be read in any order.
    pub fn is_seekable(&self) -> bool {
        self.is_regular
    }
}

pub async fn read_all(files: Vec<FileEntry>, outlet: Outlet) -> Result<()> {
    // All are announced first, so that an unread file holds event time back.
    let mut inputs = Vec::with_capacity(files.len());
    for entry in &files {
        inputs.push(outlet.open(&entry.name).await?);
    }
    for (entry, input) in files.iter().zip(inputs) {
        if entry.is_seekable() {
            let file = Arc::new(File::open(&entry.path).map_err(|error| entry.unreadable(error))?);
            send_range(&file, entry, 0..entry.size, input, &outlet).await?;
        } else {
            send_whole(entry, input, &outlet).await?;
        }
        outlet.send(Event::Ended(input, Ending::Complete)).await?;
    }
    Ok(())
}

/// Sends a file that can only be read in order.
pub async fn send_whole(entry: &FileEntry, input: InputId, outlet: &Outlet) -> Result<()> {
    let path = entry.path.clone();
    chunk::pump(move || File::open(path), &entry.name, input, outlet).await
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
