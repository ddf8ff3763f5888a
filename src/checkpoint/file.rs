//! The checkpoint file: a line with its format, a snapshot, and a record for each checkpoint since.
//!
//! A record is its length and CRC-32, and then parts, each with its length: a manifest in JSON, and blobs.
//! A new snapshot replaces the whole file in one step.

use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};

use super::record::{Manifest, Record};
use super::remote::CheckpointObject;
use super::{CheckpointLocation, FILE, damaged};
use crate::disk::{append_at, none_if_missing, parent, replace_file, sync_directory};
use crate::{Error, Result};

const TITLE: &str = "weir checkpoint, format ";
const FORMAT: u32 = 2;

/// The records after a snapshot may grow to this size, however small that is.
const MIN_LOG_BYTES: u64 = 256 << 10;

const LENGTH_BYTES: usize = size_of::<u64>();

/// What comes before a record's parts: their length, and their CRC-32.
const HEADER_BYTES: usize = LENGTH_BYTES + size_of::<u32>();

/// The sizes of the checkpoint file's two parts, in bytes.
#[derive(Clone, Copy, Default)]
struct CheckpointSizes {
    /// Zero if there is no file of this format yet.
    snapshot: u64,
    /// The whole records that follow the snapshot.
    log: u64,
}

/// What holds the file's bytes.
enum Medium {
    Disk(PathBuf),
    Store(Box<CheckpointObject>),
}

pub struct CheckpointFile {
    medium: Medium,
    sizes: CheckpointSizes,
}

impl CheckpointFile {
    /// Opens the file at `location`, which is locked. With `is_fresh`, one that cannot be read has no records.
    pub fn open(location: &CheckpointLocation, is_fresh: bool) -> Result<(Self, Vec<Record>)> {
        let (medium, parsed) = match &location.store {
            Some(store) => {
                let object = CheckpointObject::take_over(location, store, is_fresh)?;
                let bytes = object.file();
                let parsed = if bytes.is_empty() { Ok(Default::default()) } else { parse(bytes, location) };
                (Medium::Store(Box::new(object)), parsed)
            }
            None => {
                let path = location.directory.join(FILE);
                let parsed = match none_if_missing(read_durably(&path)) {
                    Ok(Some(bytes)) => parse(&bytes, location),
                    Ok(None) => Ok(Default::default()),
                    Err(error) => Err(Error::io(format_args!("read {}", path.display()), error)),
                };
                (Medium::Disk(path), parsed)
            }
        };
        let (records, sizes) = if is_fresh { parsed.unwrap_or_default() } else { parsed? };
        Ok((Self { medium, sizes }, records))
    }

    /// The records at `location`, and their size. It changes nothing, so another run may be using the file.
    pub fn peek(location: &CheckpointLocation) -> Result<(Vec<Record>, u64)> {
        let bytes = match &location.store {
            Some(store) => CheckpointObject::peek(location, store)?,
            None => none_if_missing(fs::read(location.directory.join(FILE)))
                .map_err(|error| Error::io(format_args!("read the checkpoint in {location}"), error))?
                .unwrap_or_default(),
        };
        if bytes.is_empty() {
            return Ok((Vec::new(), 0));
        }
        Ok((parse(&bytes, location)?.0, bytes.len() as u64))
    }

    /// The lowest id that this run of the job may use, whatever the records say.
    pub fn first_id(&self) -> u64 {
        match &self.medium {
            Medium::Disk(_) => 0,
            Medium::Store(object) => object.first_id(),
        }
    }

    /// Whether the last record was committed on another machine, or from another directory.
    pub fn has_moved(&self) -> bool {
        matches!(&self.medium, Medium::Store(object) if object.has_moved)
    }

    /// Fails if another run has taken the file over. On a disk, the lock keeps that from happening.
    pub fn check_owner(&mut self) -> Result<()> {
        match &mut self.medium {
            Medium::Disk(_) => Ok(()),
            Medium::Store(object) => object.check_owner(),
        }
    }

    /// Whether the next record should replace the file: there is none of this format, or its log has outgrown its
    /// snapshot. An object is written whole in any case.
    pub fn needs_snapshot(&self) -> bool {
        matches!(self.medium, Medium::Store(_))
            || self.sizes.snapshot == 0
            || self.sizes.log > self.sizes.snapshot.max(MIN_LOG_BYTES)
    }

    pub fn size(&self) -> u64 {
        self.sizes.snapshot + self.sizes.log
    }

    /// Leaves no record.
    pub fn clear(&mut self) -> Result<()> {
        self.sizes = CheckpointSizes::default();
        match &mut self.medium {
            Medium::Disk(path) => {
                let removed = none_if_missing(fs::remove_file(&path)).and_then(|_| sync_directory(parent(path)));
                removed.map_err(|error| write_failure(path, error))
            }
            Medium::Store(object) => object.write_at(0, &[]),
        }
    }

    /// Replaces the file with one that has only this record, which must be a snapshot.
    pub fn replace(&mut self, manifest: &Manifest, blobs: &[&[u8]]) -> Result<()> {
        let mut bytes = format!("{TITLE}{FORMAT}\n").into_bytes();
        put_record(manifest, blobs, &mut bytes).map_err(Error::internal)?;
        match &mut self.medium {
            Medium::Disk(path) => replace_file(path, &bytes).map_err(|error| write_failure(path, error))?,
            Medium::Store(object) => object.write_at(0, &bytes)?,
        }
        self.sizes = CheckpointSizes { snapshot: bytes.len() as u64, log: 0 };
        Ok(())
    }

    /// Appends a record after the last whole one.
    pub fn append(&mut self, manifest: &Manifest, blobs: &[&[u8]]) -> Result<()> {
        let mut bytes = Vec::new();
        put_record(manifest, blobs, &mut bytes).map_err(Error::internal)?;
        let end = self.size();
        match &mut self.medium {
            Medium::Disk(path) => append_at(path, end, &mut &bytes[..]).map_err(|error| write_failure(path, error))?,
            Medium::Store(object) => object.write_at(end, &bytes)?,
        }
        self.sizes.log += bytes.len() as u64;
        Ok(())
    }
}

fn write_failure(path: &Path, error: io::Error) -> Error {
    Error::io(format_args!("write {}", path.display()), error)
        .with_help("the last checkpoint is good: mend that, and run the job again")
}

/// A run that was killed may have written a record and not synced it. It must be durable before sinks commit by it.
fn read_durably(path: &Path) -> io::Result<Vec<u8>> {
    File::open(path)?.sync_all()?;
    sync_directory(parent(path))?;
    fs::read(path)
}

/// The records that are whole. Whether it is safe to do without the rest is for the sinks to say.
fn parse(bytes: &[u8], location: &CheckpointLocation) -> Result<(Vec<Record>, CheckpointSizes)> {
    let mut rest = bytes;
    let format = take_format(&mut rest).ok_or_else(|| damaged(location))?;
    if format > FORMAT {
        let message = format!("the checkpoint in {location} has format {format}, and this weir knows {FORMAT}");
        return Err(Error::in_data(message).with_help("upgrade weir"));
    }
    let mut records = vec![take_record(&mut rest).ok_or_else(|| damaged(location))?];
    let snapshot_end = bytes.len() - rest.len();
    let mut end = snapshot_end;
    while let Some(record) = take_record(&mut rest) {
        records.push(record);
        end = bytes.len() - rest.len();
    }
    if end < bytes.len() {
        tracing::warn!(
            "the end of the checkpoint in {location} is cut off or damaged; going on from the commit before"
        );
    }
    let mut sizes = CheckpointSizes::default();
    if format == FORMAT {
        sizes = CheckpointSizes { snapshot: snapshot_end as u64, log: (end - snapshot_end) as u64 };
    }
    Ok((records, sizes))
}

/// Counts what is written to it.
struct ByteCount(usize);

impl io::Write for ByteCount {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.0 += bytes.len();
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

fn put_record(manifest: &Manifest, blobs: &[&[u8]], out: &mut Vec<u8>) -> io::Result<()> {
    // The manifest may hold megabytes of rejects and half lines, so it is measured first and then written in place.
    let mut manifest_size = ByteCount(0);
    serde_json::to_writer(&mut manifest_size, manifest)?;
    let blobs_size: usize = blobs.iter().map(|blob| LENGTH_BYTES + blob.len()).sum();
    out.reserve_exact(HEADER_BYTES + LENGTH_BYTES + manifest_size.0 + blobs_size);
    let start = out.len();
    out.extend([0; HEADER_BYTES]);
    out.extend((manifest_size.0 as u64).to_le_bytes());
    serde_json::to_writer(&mut *out, manifest)?;
    for blob in blobs {
        out.extend((blob.len() as u64).to_le_bytes());
        out.extend_from_slice(blob);
    }
    let (header, body) = out[start..].split_at_mut(HEADER_BYTES);
    header[..LENGTH_BYTES].copy_from_slice(&(body.len() as u64).to_le_bytes());
    header[LENGTH_BYTES..].copy_from_slice(&crc32fast::hash(body).to_le_bytes());
    Ok(())
}

/// Takes the file's first line off `bytes`, and returns the format that it names.
fn take_format(bytes: &mut &[u8]) -> Option<u32> {
    let line_end = memchr::memchr(b'\n', bytes)?;
    let line = bytes.split_off(..line_end + 1)?;
    str::from_utf8(line).ok()?.strip_prefix(TITLE)?.trim().parse().ok()
}

fn take_array<const N: usize>(bytes: &mut &[u8]) -> Option<[u8; N]> {
    bytes.split_off(..N)?.try_into().ok()
}

fn take_part<'a>(bytes: &mut &'a [u8]) -> Option<&'a [u8]> {
    let length = u64::from_le_bytes(take_array(bytes)?);
    bytes.split_off(..length as usize)
}

/// Takes a record off `bytes`, if they start with a whole one.
fn take_record(bytes: &mut &[u8]) -> Option<Record> {
    let length = u64::from_le_bytes(take_array(bytes)?);
    let checksum = u32::from_le_bytes(take_array(bytes)?);
    let mut body = bytes.split_off(..length as usize)?;
    if crc32fast::hash(body) != checksum {
        return None;
    }
    let manifest = serde_json::from_slice(take_part(&mut body)?).ok()?;
    let blobs = std::iter::from_fn(|| take_part(&mut body)).map(<[u8]>::to_vec).collect();
    Some(Record { manifest, blobs })
}
