//! The object that holds the checkpoint file, and fences the runs of its job.

use std::io;

use object_store::{GetOptions, GetRange, PutMode, UpdateVersion};
use serde::{Deserialize, Serialize};

use super::cache::{Cache, SideFiles};
use crate::checkpoint::{CheckpointLocation, FILE, damaged};
use crate::connectors::remote::Store;
use crate::connectors::sink::unique_name;
use crate::disk::none_if_missing;
use crate::{Error, Result};

/// An owner's ids start at least this far above those of the one before, and at most twice as far.
///
/// The distance is random, so that ids are new even after the checkpoint was deleted, or put back from a backup.
const IDS_PER_OWNER: u64 = 1 << 36;

/// An owner that is still committing may get in between the read and the write of a takeover.
const MAX_TAKEOVER_ATTEMPTS: usize = 10;

/// This much of the start of the object has the name of its owner.
const OWNER_BYTES: u64 = 64;

/// The object's first line.
#[derive(Default, Serialize, Deserialize)]
struct Header {
    /// It must come first, within [`OWNER_BYTES`].
    owner: String,
    /// The owner's ids of runs start here.
    first_id: u64,
    /// The caches that have been opened at the last record. The logs of any other do not go on from that.
    caches: Vec<String>,
    side_files: SideFiles,
}

pub struct CheckpointObject {
    location: CheckpointLocation,
    store: Store,
    cache: Cache,
    header: Header,
    /// The checkpoint file. It is empty before the first commit.
    file: Vec<u8>,
    /// The object's version, if that has been read since it was last written.
    version: Option<UpdateVersion>,
    /// Whether the last record was committed with another cache, which then has what was logged since.
    pub has_moved: bool,
}

fn is_overtaken(error: &io::Error) -> bool {
    error.kind() == io::ErrorKind::StaleNetworkFileHandle
}

/// The header of an object, and the checkpoint file after it.
fn parse(bytes: &[u8]) -> Option<(Header, Vec<u8>)> {
    let line_end = memchr::memchr(b'\n', bytes)?;
    Some((serde_json::from_slice(&bytes[..line_end]).ok()?, bytes[line_end + 1..].to_vec()))
}

impl CheckpointObject {
    /// Makes this run the owner of the checkpoint in `store`. If it `is_fresh`, a damaged object is taken for empty.
    pub fn take_over(location: &CheckpointLocation, store: &Store, is_fresh: bool) -> Result<Self> {
        let cache = Cache::open(&location.directory, store).map_err(|error| location.unusable(error))?;
        let mut object = Self {
            location: location.clone(),
            store: store.clone(),
            cache,
            header: Header::default(),
            file: Vec::new(),
            version: None,
            has_moved: false,
        };
        for _ in 0..MAX_TAKEOVER_ATTEMPTS {
            let mode = object.read(is_fresh)?;
            object.adopt()?;
            match object.put(mode) {
                Err(error) if is_overtaken(&error) => {}
                written => return written.map(|()| object).map_err(|error| location.unreachable(error)),
            }
        }
        Err(Error::in_data(format!("another run is using the checkpoint in {location}"))
            .with_help("stop it, or give this one its own --state"))
    }

    /// The checkpoint file in `store`, which stays its owner's. It is empty if there is none.
    pub fn peek(location: &CheckpointLocation, store: &Store) -> Result<Vec<u8>> {
        match store.get(FILE).map_err(|error| location.unreachable(error))? {
            Some((bytes, _)) => parse(&bytes).map(|(_, file)| file).ok_or_else(|| damaged(location)),
            None => Ok(Vec::new()),
        }
    }

    /// Reads the object, and gives the condition under which it may be written.
    fn read(&mut self, is_fresh: bool) -> Result<PutMode> {
        let found = self.store.get(FILE).map_err(|error| self.location.unreachable(error))?;
        let Some((bytes, version)) = found else {
            (self.header, self.file) = Default::default();
            return Ok(PutMode::Create);
        };
        (self.header, self.file) = match parse(&bytes) {
            Some(parsed) => parsed,
            None if is_fresh => Default::default(),
            None => return Err(damaged(&self.location)),
        };
        Ok(PutMode::Update(version))
    }

    /// Makes the header that was read this run's own, and the cache agree with it.
    fn adopt(&mut self) -> Result<()> {
        self.has_moved = !self.header.caches.contains(&self.cache.name);
        if self.has_moved {
            self.cache.reset(&self.header.side_files).map_err(|error| self.location.unusable(error))?;
            self.header.caches.push(self.cache.name.clone());
        }
        self.header.owner = unique_name();
        self.header.first_id = self.header.first_id.saturating_add(fastrand::u64(IDS_PER_OWNER..2 * IDS_PER_OWNER));
        Ok(())
    }

    pub fn file(&self) -> &[u8] {
        &self.file
    }

    pub fn first_id(&self) -> u64 {
        self.header.first_id
    }

    /// Fails if another run has taken the checkpoint over.
    pub fn check_owner(&mut self) -> Result<()> {
        let options = GetOptions { range: Some(GetRange::Bounded(0..OWNER_BYTES)), ..GetOptions::default() };
        let found = self.store.run(FILE, |client, path| async move {
            let found = client.get_opts(&path, options).await?;
            let version = UpdateVersion { e_tag: found.meta.e_tag.clone(), version: found.meta.version.clone() };
            Ok((found.bytes().await?, version))
        });
        let Some((start, version)) = none_if_missing(found).map_err(|error| self.location.unreachable(error))? else {
            return Err(Error::in_data(format!("the checkpoint in {} was deleted while its job ran", self.location)));
        };
        if memchr::memmem::find(&start, self.header.owner.as_bytes()).is_none() {
            return Err(self.taken_over());
        }
        self.version = Some(version);
        Ok(())
    }

    /// Cuts the checkpoint file off at `offset`, and appends `bytes`, unless another run has taken it over.
    pub fn write_at(&mut self, offset: u64, bytes: &[u8]) -> Result<()> {
        if self.version.is_none() {
            self.check_owner()?;
        }
        let version = self.version.take().ok_or_else(|| Error::internal("a checkpoint has no version"))?;
        self.file.truncate(offset as usize);
        self.file.extend_from_slice(bytes);
        self.header.caches = vec![self.cache.name.clone()];
        self.header.side_files = self.cache.side_files().map_err(|error| self.location.unusable(error))?;
        match self.put(PutMode::Update(version)) {
            Err(error) if is_overtaken(&error) => Err(self.taken_over()),
            written => written.map_err(|error| self.location.unreachable(error)),
        }
    }

    fn put(&self, mode: PutMode) -> io::Result<()> {
        let mut bytes = serde_json::to_vec(&self.header)?;
        bytes.push(b'\n');
        bytes.extend_from_slice(&self.file);
        self.store.put(FILE, bytes, mode)
    }

    fn taken_over(&self) -> Error {
        Error::in_data(format!("another run has taken over the checkpoint in {}", self.location))
            .with_help("run a job in one place at a time, and give each job its own --state")
    }
}
