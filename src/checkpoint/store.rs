//! The checkpoint file: a line with its format, a snapshot, and a record for each commit since.
//!
//! A record is its length and CRC-32, and then parts, each with its length: a manifest in JSON, and Arrow data.
//! A new snapshot replaces the whole file in one step.

use std::fs;
use std::io;
use std::path::PathBuf;

use super::START_OVER;
use super::record::Record;
use crate::disk::{append_at, replace_file, unless_absent};
use crate::{Error, Result};

const TITLE: &str = "weir checkpoint, format ";
const FORMAT: u32 = 1;

pub struct Store {
    path: PathBuf,
    /// Where the snapshot ends, and where the last whole record does.
    ends: (u64, u64),
}

impl Store {
    pub fn new(path: PathBuf) -> Self {
        Self { path, ends: (0, 0) }
    }

    /// Reads the records that are whole. Whether it is safe to do without the rest is for the sinks to say.
    pub fn open(path: PathBuf) -> Result<(Self, Vec<Record>)> {
        let (mut store, mut records) = (Self::new(path.clone()), Vec::new());
        let bytes = unless_absent(fs::read(&path))
            .map_err(|error| Error::io(format_args!("read {}", path.display()), error))?;
        let Some(bytes) = bytes else { return Ok((store, records)) };
        let (title, mut rest) = bytes.split_at(memchr::memchr(b'\n', &bytes).map_or(0, |end| end + 1));
        let format = str::from_utf8(title).ok().and_then(|title| title.strip_prefix(TITLE)?.trim().parse::<u32>().ok());
        if let Some(format) = format.filter(|&format| format > FORMAT) {
            return Err(Error::in_data(format!(
                "{} has format {format}, and this weir knows {FORMAT}",
                path.display()
            ))
            .with_help("upgrade weir"));
        }
        while let Some(record) = format.and_then(|_| take_record(&mut rest)) {
            store.ends.1 = (bytes.len() - rest.len()) as u64;
            store.ends.0 = if records.is_empty() { store.ends.1 } else { store.ends.0 };
            records.push(record);
        }
        if records.is_empty() {
            return Err(Error::in_data(format!("the checkpoint {} is damaged", path.display()))
                .with_help(format!("put back a copy of it and of its sinks; or {START_OVER}")));
        }
        if store.ends.1 < bytes.len() as u64 {
            tracing::warn!("the end of {} is cut off or damaged; going on from the commit before", path.display());
        }
        Ok((store, records))
    }

    pub fn sizes(&self) -> (u64, u64) {
        (self.ends.0, self.ends.1 - self.ends.0)
    }

    pub fn write(&mut self, record: &Record, is_snapshot: bool) -> Result<()> {
        let mut write = || {
            let mut bytes = if is_snapshot { format!("{TITLE}{FORMAT}\n").into_bytes() } else { Vec::new() };
            put_record(record, &mut bytes)?;
            let size = bytes.len() as u64;
            match is_snapshot {
                true => replace_file(&self.path, &bytes).map(|()| self.ends = (size, size)),
                false => append_at(&self.path, self.ends.1, &mut &bytes[..]).map(|()| self.ends.1 += size),
            }
        };
        write().map_err(|error| {
            Error::io(format_args!("write {}", self.path.display()), error)
                .with_help("the last checkpoint is good: mend that, and run the job again")
        })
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

fn put_record(record: &Record, out: &mut Vec<u8>) -> io::Result<()> {
    // The manifest may hold megabytes of rejects and half lines, so it is measured first and then written in place.
    let mut manifest = ByteCount(0);
    serde_json::to_writer(&mut manifest, &record.manifest)?;
    out.reserve_exact(12 + 8 + manifest.0 + record.blobs.iter().map(|blob| 8 + blob.len()).sum::<usize>());
    let start = out.len();
    out.extend([0; 12]);
    out.extend((manifest.0 as u64).to_le_bytes());
    serde_json::to_writer(&mut *out, &record.manifest)?;
    for part in &record.blobs {
        out.extend((part.len() as u64).to_le_bytes());
        out.extend_from_slice(part);
    }
    let (head, body) = out[start..].split_at_mut(12);
    head[..8].copy_from_slice(&(body.len() as u64).to_le_bytes());
    head[8..].copy_from_slice(&crc32fast::hash(body).to_le_bytes());
    Ok(())
}

fn take_number<const N: usize>(bytes: &mut &[u8]) -> Option<[u8; N]> {
    bytes.split_off(..N)?.try_into().ok()
}

fn take_record(bytes: &mut &[u8]) -> Option<Record> {
    let (length, sum) = (u64::from_le_bytes(take_number(bytes)?), u32::from_le_bytes(take_number(bytes)?));
    let mut body = bytes.split_off(..length as usize).filter(|body| crc32fast::hash(body) == sum)?;
    let mut parts = std::iter::from_fn(|| {
        let length = u64::from_le_bytes(take_number(&mut body)?);
        body.split_off(..length as usize)
    });
    Some(Record { manifest: serde_json::from_slice(parts.next()?).ok()?, blobs: parts.map(<[u8]>::to_vec).collect() })
}
