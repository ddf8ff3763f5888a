//! The checkpoint file: a line with its format, a snapshot, and a record for each checkpoint since.
//!
//! A record is its length and CRC-32, and then parts, each with its length: a manifest in JSON, and blobs.
//! A new snapshot replaces the whole file in one step.

use std::fs;
use std::io;
use std::path::PathBuf;

use super::START_OVER;
use super::record::{Manifest, Record};
use crate::disk::{append_at, none_if_missing, replace_file};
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

pub struct CheckpointFile {
    path: PathBuf,
    sizes: CheckpointSizes,
}

impl CheckpointFile {
    pub fn new(path: PathBuf) -> Self {
        Self { path, sizes: CheckpointSizes::default() }
    }

    /// Reads the records that are whole. Whether it is safe to do without the rest is for the sinks to say.
    pub fn open(path: PathBuf) -> Result<(Self, Vec<Record>)> {
        let name = path.display();
        let bytes = none_if_missing(fs::read(&path)).map_err(|error| Error::io(format_args!("read {name}"), error))?;
        let Some(bytes) = bytes else { return Ok((Self::new(path), Vec::new())) };
        let damaged = || {
            Error::in_data(format!("the checkpoint {name} is damaged"))
                .with_help(format!("put back a copy of it and of its sinks; or {START_OVER}"))
        };
        let mut rest = &bytes[..];
        let format = take_format(&mut rest).ok_or_else(damaged)?;
        if format > FORMAT {
            let message = format!("{name} has format {format}, and this weir knows {FORMAT}");
            return Err(Error::in_data(message).with_help("upgrade weir"));
        }
        let mut records = vec![take_record(&mut rest).ok_or_else(damaged)?];
        let snapshot_end = bytes.len() - rest.len();
        let mut end = snapshot_end;
        while let Some(record) = take_record(&mut rest) {
            records.push(record);
            end = bytes.len() - rest.len();
        }
        if end < bytes.len() {
            tracing::warn!("the end of {name} is cut off or damaged; going on from the commit before");
        }
        let mut sizes = CheckpointSizes::default();
        if format == FORMAT {
            sizes = CheckpointSizes { snapshot: snapshot_end as u64, log: (end - snapshot_end) as u64 };
        }
        Ok((Self { path, sizes }, records))
    }

    /// Whether the next record should replace the file: there is none of this format, or its log has outgrown its
    /// snapshot.
    pub fn needs_snapshot(&self) -> bool {
        self.sizes.snapshot == 0 || self.sizes.log > self.sizes.snapshot.max(MIN_LOG_BYTES)
    }

    pub fn size(&self) -> u64 {
        self.sizes.snapshot + self.sizes.log
    }

    /// Replaces the file with one that has only this record, which must be a snapshot.
    pub fn replace(&mut self, manifest: &Manifest, blobs: &[&[u8]]) -> Result<()> {
        let mut bytes = format!("{TITLE}{FORMAT}\n").into_bytes();
        put_record(manifest, blobs, &mut bytes).map_err(self.failed())?;
        replace_file(&self.path, &bytes).map_err(self.failed())?;
        self.sizes = CheckpointSizes { snapshot: bytes.len() as u64, log: 0 };
        Ok(())
    }

    /// Appends a record after the last whole one.
    pub fn append(&mut self, manifest: &Manifest, blobs: &[&[u8]]) -> Result<()> {
        let mut bytes = Vec::new();
        put_record(manifest, blobs, &mut bytes).map_err(self.failed())?;
        append_at(&self.path, self.sizes.snapshot + self.sizes.log, &mut &bytes[..]).map_err(self.failed())?;
        self.sizes.log += bytes.len() as u64;
        Ok(())
    }

    fn failed(&self) -> impl Fn(io::Error) -> Error {
        move |error| {
            Error::io(format_args!("write {}", self.path.display()), error)
                .with_help("the last checkpoint is good: mend that, and run the job again")
        }
    }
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
