//! A remote file, read in ranges that are fetched side by side.

use std::collections::VecDeque;
use std::fs::File;
use std::io::{self, Read};
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};

use bytes::{Buf, Bytes};
use futures::future::RemoteHandle;
use futures::{StreamExt, TryStreamExt};
use object_store::path::Path;
use object_store::{GetOptions, ObjectMeta, ObjectStore};

use super::store;
use super::transport::PLACEHOLDER;
use crate::connectors::http::client as http;
use crate::connectors::remote::{Address, spawn, wait};

/// The first range is all that a sample takes, so no other is asked for until that has been read.
const FIRST_RANGE_BYTES: u64 = 3 << 20;
const RANGE_BYTES: u64 = 8 << 20;
const RANGES_AT_ONCE: usize = 6;

/// One version of a remote file.
#[derive(Clone, Debug)]
pub struct Object {
    pub name: String,
    pub size: u64,
    pub version: String,
    /// When it was written, in microseconds since 1970. 0 if that is not known.
    pub modified: i64,
    origin: ObjectBackend,
    transfers: Option<Arc<Transfers>>,
}

/// What has come of fetching an object. Decoders wrap errors, so only this tells a failed transfer from bad content.
#[derive(Debug, Default)]
pub struct Transfers {
    checksum: AtomicU32,
    failure: OnceLock<io::ErrorKind>,
}

impl Transfers {
    /// The checksum of the ranges that were [filled in](Object::fill), in whatever order they came.
    pub fn checksum(&self) -> u32 {
        self.checksum.load(Relaxed)
    }

    /// The kind of the first error.
    pub fn failure(&self) -> Option<io::ErrorKind> {
        self.failure.get().copied()
    }
}

#[derive(Clone)]
pub enum ObjectBackend {
    Store(Arc<dyn ObjectStore>, Path),
    Http(Address),
    Copy(Arc<File>),
}

impl std::fmt::Debug for ObjectBackend {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        f.debug_struct("ObjectBackend").finish_non_exhaustive()
    }
}

impl PartialEq for Object {
    fn eq(&self, other: &Self) -> bool {
        (&self.name, &self.version) == (&other.name, &other.version)
    }
}

/// Whether `error` says that an object has been replaced or removed since it was listed.
pub fn is_gone(error: &io::Error) -> bool {
    matches!(error.kind(), io::ErrorKind::NotFound | io::ErrorKind::StaleNetworkFileHandle)
}

impl Object {
    pub fn in_store(name: String, client: Arc<dyn ObjectStore>, meta: ObjectMeta) -> Self {
        let version = meta.e_tag.unwrap_or_default().trim_matches('"').to_owned();
        let modified = meta.last_modified.timestamp_micros();
        Self { modified, ..Self::new(name, meta.size, version, ObjectBackend::Store(client, meta.location)) }
    }

    pub fn new(name: String, size: u64, version: String, origin: ObjectBackend) -> Self {
        Self { name, size, version, modified: 0, origin, transfers: None }
    }

    /// A copy that tells `transfers` what comes of its requests.
    pub fn reporting_to(&self, transfers: Arc<Transfers>) -> Self {
        Self { transfers: Some(transfers), ..self.clone() }
    }

    /// Starts to work out the CRC-32 of `range`.
    pub fn checksum_of(self: &Arc<Self>, range: Range<u64>) -> RemoteHandle<io::Result<u32>> {
        let object = self.clone();
        spawn(async move { Ok(checksum(0, &object.range(range).await?)) })
    }

    fn note_failure(&self, error: &io::Error) {
        if let Some(transfers) = &self.transfers {
            transfers.failure.get_or_init(|| error.kind());
        }
    }

    async fn range(self: Arc<Self>, range: Range<u64>) -> io::Result<Vec<Bytes>> {
        self.request(range).await.inspect_err(|error| self.note_failure(error))
    }

    async fn request(&self, range: Range<u64>) -> io::Result<Vec<Bytes>> {
        match &self.origin {
            _ if range.is_empty() => Ok(Vec::new()),
            ObjectBackend::Store(_, path) if path.as_ref().contains(PLACEHOLDER) => Err(io::Error::other(
                "its key has `//`, a part that is `.` or `..`, or a control character; rename it, or leave it out with a glob",
            )),
            ObjectBackend::Store(client, path) => {
                let options = GetOptions { range: Some(range.into()), ..GetOptions::default() };
                let found = client.get_opts(path, options).await.map_err(store::failure)?;
                if found.meta.size != self.size
                    || found.meta.e_tag.as_ref().is_some_and(|it| it.trim_matches('"') != self.version)
                {
                    return Err(io::Error::new(
                        io::ErrorKind::StaleNetworkFileHandle,
                        "it was replaced after it was listed; try again",
                    ));
                }
                found.into_stream().try_collect().await.map_err(store::failure)
            }
            ObjectBackend::Http(address) => http::range(address, self, range).await,
            ObjectBackend::Copy(file) => {
                let mut bytes = vec![0; (range.end - range.start) as usize];
                file.read_exact_at(&mut bytes, range.start).map(|()| vec![bytes.into()])
            }
        }
    }

    /// Fetches `ranges` into the same places of `file`.
    pub fn fill(self: &Arc<Self>, file: &File, ranges: &[Range<u64>]) -> io::Result<()> {
        let pieces = |range: &Range<u64>| {
            let end = range.end.min(self.size);
            (range.start..end).step_by(RANGE_BYTES as usize).map(move |start| start..end.min(start + RANGE_BYTES))
        };
        let ranges: Vec<_> = ranges.iter().flat_map(pieces).collect();
        let object = self.clone();
        let file = Arc::new(file.try_clone()?);
        let fetch = move |range: Range<u64>| {
            let object = object.clone();
            let file = file.clone();
            async move {
                let write = |at: u64, bytes: &Bytes| file.write_all_at(bytes, at).map(|()| at + bytes.len() as u64);
                let pieces = object.clone().range(range.clone()).await?;
                if let Some(transfers) = &object.transfers {
                    transfers.checksum.fetch_add(checksum(range.start as u32, &pieces), Relaxed);
                }
                pieces.iter().try_fold(range.start, write).map(drop).inspect_err(|error| object.note_failure(error))
            }
        };
        wait(futures::stream::iter(ranges).map(fetch).buffer_unordered(RANGES_AT_ONCE).try_collect())
    }
}

fn checksum(seed: u32, pieces: &[Bytes]) -> u32 {
    let mut hasher = crc32fast::Hasher::new_with_initial(seed);
    for piece in pieces {
        hasher.update(piece);
    }
    hasher.finalize()
}

/// The bytes of an object, in order. Its first range is on the way from the start.
pub struct Download {
    object: Arc<Object>,
    asked: u64,
    coming: VecDeque<RemoteHandle<io::Result<Vec<Bytes>>>>,
    here: VecDeque<Bytes>,
    given: u64,
}

impl Download {
    pub fn start(object: Arc<Object>) -> Self {
        let mut download = Self { object, asked: 0, coming: VecDeque::new(), here: VecDeque::new(), given: 0 };
        download.ask(1, FIRST_RANGE_BYTES);
        download
    }

    fn ask(&mut self, at_once: usize, bytes: u64) {
        while self.coming.len() < at_once && self.asked < self.object.size {
            let range = self.asked..self.object.size.min(self.asked + bytes);
            self.asked = range.end;
            self.coming.push_back(spawn(self.object.clone().range(range)));
        }
    }
}

impl Read for Download {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        while self.here.is_empty() {
            if self.given > 0 {
                self.ask(RANGES_AT_ONCE, RANGE_BYTES);
            }
            let Some(next) = self.coming.pop_front() else {
                return if self.given == self.object.size { Ok(0) } else { Err(io::ErrorKind::UnexpectedEof.into()) };
            };
            self.here.extend(futures::executor::block_on(next)?.into_iter().filter(|piece| !piece.is_empty()));
        }
        let mut count = 0;
        while count < buffer.len()
            && let Some(piece) = self.here.front_mut()
        {
            let length = piece.len().min(buffer.len() - count);
            piece.copy_to_slice(&mut buffer[count..count + length]);
            count += length;
            self.here.pop_front_if(|piece| piece.is_empty());
        }
        self.given += count as u64;
        Ok(count)
    }
}
