//! Runs: immutable, sorted files of one table's entries.
//!
//! A run has a **section** for each key group that it has entries of. Every part of it is an **extent**, which is known
//! by its offset, its length and a checksum, so any part can be read and checked alone.
//!
//! | Extent | Holds |
//! |---|---|
//! | Block | About 1 KB of one section's [records](super::record), sorted by hash. No hash is in two blocks. |
//! | Block list | For each block of a section, its first hash and its extent |
//! | Filter | A Bloom filter of a section's hashes |
//! | Timer block | Pairs of a time and a hash, sorted by time |
//! | Timer list | For each timer block of a section, its first time and its extent |
//! | Directory | For each section, its key group, its sizes, the range of its timers, and its three other extents |
//!
//! The file ends with the directory's extent and [`MAGIC`]. Numbers are little-endian. Checkpoints hold runs, so the
//! layout must not change.

mod directory;
mod filter;
mod merge;
mod section;
mod writer;

use std::fmt::Display;
use std::fs::{self, File};
use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, Ordering};

use bytes::{Buf, BufMut};
use weir_core::{Error, Result};
use xxhash_rust::xxh3::xxh3_64;

pub use self::directory::RunDirectory;
pub(super) use self::merge::{ALL_HASHES, Merge, runs_to_merge, scan};
pub(super) use self::section::Section;
pub(super) use self::writer::RunWriter;
use super::KeyGroup;

const MAGIC: &[u8; 8] = b"weirrun2";

#[derive(Clone, Copy, Debug)]
struct Extent {
    offset: u64,
    length: u32,
    checksum: u32,
}

impl Extent {
    const BYTES: usize = 16;

    fn of(bytes: &[u8], offset: u64) -> Self {
        Self { offset, length: bytes.len() as u32, checksum: xxh3_64(bytes) as u32 }
    }

    fn end(self) -> u64 {
        self.offset + u64::from(self.length)
    }

    fn put(self, out: &mut Vec<u8>) {
        out.put_u64_le(self.offset);
        out.put_u32_le(self.length);
        out.put_u32_le(self.checksum);
    }

    fn take(bytes: &mut &[u8]) -> Self {
        Self { offset: bytes.get_u64_le(), length: bytes.get_u32_le(), checksum: bytes.get_u32_le() }
    }
}

/// Where the bytes of a run are.
enum RunData {
    /// A small run has no file. A checkpoint holds its bytes in its own record.
    Inline(Vec<u8>),
    File(RunFile),
    Remote(Box<dyn RunReader>),
}

/// Reads a run that is not on this machine. It is shown as the place that has the run.
pub trait RunReader: Display + Send + Sync {
    /// Fills `buffer` with the bytes from `offset`, which are all within the run.
    fn read_exact_at(&self, buffer: &mut [u8], offset: u64) -> io::Result<()>;
}

/// A file that is deleted when it is dropped, unless a checkpoint needs it.
struct RunFile {
    file: File,
    /// `None` for a temporary file, which has no name.
    path: Option<PathBuf>,
    is_pinned: AtomicBool,
}

impl RunFile {
    fn name(&self) -> String {
        match &self.path {
            Some(path) => path.display().to_string(),
            None => format!("a temporary file in {}", std::env::temp_dir().display()),
        }
    }
}

impl Drop for RunFile {
    fn drop(&mut self) {
        if let Some(path) = &self.path
            && !self.is_pinned.load(Ordering::Relaxed)
        {
            // A file that stays is removed when the job next starts.
            let _ = fs::remove_file(path);
        }
    }
}

/// An immutable file of one table's entries.
pub struct Run {
    id: u64,
    data: RunData,
    size: u64,
    /// In the order of their key groups.
    sections: Vec<Section>,
}

impl Run {
    /// Reads the directory of a run whose `data` has this `size`.
    fn open(id: u64, data: RunData, size: u64) -> Result<Self> {
        let mut run = Self { id, data, size, sections: Vec::new() };
        let footer_start = size.checked_sub((Extent::BYTES + MAGIC.len()) as u64).ok_or_else(|| run.damaged())?;
        let mut footer = Vec::new();
        run.read_at(footer_start..size, &mut footer)?;
        if !footer.ends_with(MAGIC) {
            return Err(run.damaged());
        }
        let directory = run.read(Extent::take(&mut footer.as_slice()))?;
        run.sections = directory.chunks_exact(Section::BYTES).map(Section::parse).collect();
        Ok(run)
    }

    /// The number by which checkpoints know it.
    pub fn id(&self) -> u64 {
        self.id
    }

    /// Its size in bytes.
    pub fn size(&self) -> u64 {
        self.size
    }

    /// Its bytes, if it is too small to have a file.
    pub fn inline_bytes(&self) -> Option<&[u8]> {
        match &self.data {
            RunData::Inline(bytes) => Some(bytes),
            RunData::File(_) | RunData::Remote(_) => None,
        }
    }

    /// Makes its file durable, and has that stay when the run is dropped. To remove it is then up to the caller.
    pub fn pin(&self) -> Result<()> {
        if let RunData::File(file) = &self.data
            && !file.is_pinned.swap(true, Ordering::Relaxed)
        {
            file.file.sync_all().map_err(|error| Error::io(format_args!("write {}", file.name()), error))?;
        }
        Ok(())
    }

    pub(super) fn section(&self, group: KeyGroup) -> Option<&Section> {
        let index = self.sections.binary_search_by_key(&group, |section| section.group).ok()?;
        Some(&self.sections[index])
    }

    pub(super) fn largest_section_bytes(&self) -> u64 {
        self.sections.iter().map(|section| section.record_bytes).max().unwrap_or(0)
    }

    /// Whether all its entries count as deleted, once the timers before `fired` have fired.
    pub(super) fn has_expired(&self, fired: i64) -> bool {
        self.sections.iter().all(|section| section.latest_timer < fired)
    }

    /// The memory of the block lists and filters that lookups have read.
    pub(super) fn cached_bytes(&self) -> usize {
        self.sections.iter().map(Section::cached_bytes).sum()
    }

    pub(super) fn clear_cache(&self) {
        for section in &self.sections {
            section.clear_cache();
        }
    }

    fn damaged(&self) -> Error {
        let name = match &self.data {
            RunData::Inline(_) => "the checkpoint".to_owned(),
            RunData::File(file) => file.name(),
            RunData::Remote(reader) => reader.to_string(),
        };
        Error::in_data(format!("the state in {name} is damaged")).with_help(
            "put back a copy of the checkpoint and of its sinks; or use --fresh, which deletes the job's rows",
        )
    }

    /// Replaces the content of `buffer` by the bytes in `range`.
    fn read_at(&self, range: Range<u64>, buffer: &mut Vec<u8>) -> Result<()> {
        if range.end > self.size {
            return Err(self.damaged());
        }
        buffer.resize((range.end - range.start) as usize, 0);
        match &self.data {
            RunData::Inline(bytes) => buffer.copy_from_slice(&bytes[range.start as usize..range.end as usize]),
            RunData::File(file) => {
                let read = file.file.read_exact_at(buffer, range.start);
                read.map_err(|error| Error::io(format_args!("read {}", file.name()), error))?;
            }
            RunData::Remote(reader) => {
                let read = reader.read_exact_at(buffer, range.start);
                read.map_err(|error| Error::io(format_args!("read {reader}"), error))?;
            }
        }
        Ok(())
    }

    fn check<'a>(&self, extent: Extent, bytes: &'a [u8]) -> Result<&'a [u8]> {
        if xxh3_64(bytes) as u32 == extent.checksum { Ok(bytes) } else { Err(self.damaged()) }
    }

    fn read(&self, extent: Extent) -> Result<Vec<u8>> {
        let mut bytes = Vec::new();
        self.read_at(extent.offset..extent.offset.saturating_add(extent.length.into()), &mut bytes)?;
        self.check(extent, &bytes)?;
        Ok(bytes)
    }

    /// Calls `visit` with the bytes of each of `extents`, which ascend. Those that lie close together take one read.
    fn read_each(&self, extents: &[Extent], mut visit: impl FnMut(&[u8]) -> Result<()>) -> Result<()> {
        /// To read this much that is not wanted costs about as much as another read.
        const MAX_GAP_BYTES: u64 = 4 << 10;
        const MAX_EXTENTS_PER_READ: usize = 128;

        let mut buffer = Vec::new();
        let near = extents.chunk_by(|before, after| after.offset - before.end() <= MAX_GAP_BYTES);
        for extents in near.flat_map(|near| near.chunks(MAX_EXTENTS_PER_READ)) {
            let start = extents[0].offset;
            self.read_at(start..extents[extents.len() - 1].end(), &mut buffer)?;
            for &extent in extents {
                visit(self.check(extent, &buffer[(extent.offset - start) as usize..][..extent.length as usize])?)?;
            }
        }
        Ok(())
    }
}
