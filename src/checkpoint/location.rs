//! Where a checkpoint is: in a directory, or under a prefix of an object store with a directory as its cache.

use std::fmt;
use std::fs::{self, File, TryLockError};
use std::io;
use std::path::{Path, PathBuf};

use super::FILE;
use super::remote::Cache;
use crate::connectors::object_store::store_at;
use crate::connectors::remote::Store;
use crate::disk::make_directory;
use crate::secret::hide_secrets;
use crate::{Error, Result};

#[derive(Clone)]
pub struct CheckpointLocation {
    /// The checkpoint's own directory, or its cache.
    pub(super) directory: PathBuf,
    pub(super) store: Option<Store>,
}

impl CheckpointLocation {
    /// `name` is a path or a URL. No request is sent.
    pub fn new(name: &Path) -> Result<Self> {
        let store = store_at(name)?;
        let directory = store.as_ref().map_or_else(|| name.to_owned(), Cache::directory_for);
        Ok(Self { directory, store })
    }

    /// Fails if no checkpoint can be at `name`. A checkpoint's URL is stored in its sinks, so it must have no secret.
    pub fn check(name: &Path) -> Result<()> {
        let text = name.to_string_lossy();
        if text.contains("://") && hide_secrets(&text) != text {
            return Err(Error::new("the URL of a checkpoint cannot have credentials")
                .with_help("give them in the store's usual environment variables"));
        }
        Self::new(name).map(drop)
    }

    /// The checkpoint that a job keeps in `directory`, or that it has a cache of there.
    pub(super) fn with_directory(directory: &Path) -> Result<Self> {
        match Cache::url_in(directory) {
            Some(url) => Self::new(Path::new(&url)),
            None => Ok(Self { directory: directory.to_owned(), store: None }),
        }
    }

    pub fn has_checkpoint(&self) -> Result<bool> {
        match &self.store {
            Some(store) => Ok(store.find(FILE).map_err(|error| self.unreachable(error))?.is_some()),
            None => Ok(self.directory.join(FILE).exists()),
        }
    }

    pub(super) fn real_directory(&self) -> PathBuf {
        fs::canonicalize(&self.directory).unwrap_or_default()
    }

    pub(super) fn is_same_as(&self, other: &Self) -> bool {
        match (&self.store, &other.store) {
            (None, None) => self.real_directory() == other.real_directory(),
            (Some(own), Some(other)) => own.to_string() == other.to_string(),
            _ => false,
        }
    }

    /// Makes its directory, and locks that until the result is dropped.
    pub(super) fn lock(&self) -> Result<File> {
        make_directory(&self.directory).map_err(|error| self.unusable(error))?;
        let lock = File::open(&self.directory).map_err(|error| self.unusable(error))?;
        match lock.try_lock() {
            Ok(()) => Ok(lock),
            Err(TryLockError::Error(error)) => Err(self.unusable(error)),
            Err(TryLockError::WouldBlock) => {
                Err(Error::in_data(format!("another run is using the checkpoint in {self}"))
                    .with_help("wait for it to end, or give this one its own --state"))
            }
        }
    }

    /// The error for a directory that cannot be written.
    pub(super) fn unusable(&self, error: io::Error) -> Error {
        let directory = self.directory.display();
        match self.store {
            Some(_) => Error::io(format_args!("keep a cache of the checkpoint in {directory}"), error)
                .with_help("start the job in a directory that can be written"),
            None => Error::io(format_args!("keep a checkpoint in {directory}"), error)
                .with_help("name a directory that can be written with --state"),
        }
    }

    /// The error for a request to the store that failed.
    pub(super) fn unreachable(&self, error: io::Error) -> Error {
        Error::io(format_args!("keep a checkpoint in {self}"), error)
    }
}

impl fmt::Display for CheckpointLocation {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match &self.store {
            Some(store) => write!(f, "{store}"),
            None => write!(f, "{}", self.directory.display()),
        }
    }
}
