//! The directory on this machine that goes with a checkpoint in an object store.
//!
//! It has copies of runs, spilled state, the write-ahead logs, and **side files**: the small files that a checkpoint on a
//! disk has beside it, such as a topic's commit marker. Each commit takes the side files along to the store.

use std::collections::BTreeMap;
use std::fs;
use std::io;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use crate::checkpoint::{DEFAULT_STATE, LOGS};
use crate::connectors::file::partition::escape;
use crate::connectors::remote::Store;
use crate::connectors::sink::unique_name;
use crate::disk::{Blob, none_if_missing, replace_file};

const IDENTITY_FILE: &str = "cache.json";

/// How much of a URL is in the name of its cache.
const MAX_NAME_CHARS: usize = 60;

pub type SideFiles = BTreeMap<String, Blob>;

#[derive(Serialize, Deserialize)]
struct Identity {
    /// No other cache has it.
    name: String,
    url: String,
}

impl Identity {
    fn read(directory: &Path) -> Option<Self> {
        serde_json::from_slice(&fs::read(directory.join(IDENTITY_FILE)).ok()?).ok()
    }
}

pub struct Cache {
    directory: PathBuf,
    pub name: String,
}

impl Cache {
    pub fn directory_for(store: &Store) -> PathBuf {
        let url = store.to_string();
        let readable = escape(&url.replace("://", "-").replace('/', "-"));
        Path::new(DEFAULT_STATE).join(format!("{readable:.MAX_NAME_CHARS$}-{:08x}", crc32fast::hash(url.as_bytes())))
    }

    /// If `directory` is a cache, the URL of its checkpoint.
    pub fn url_in(directory: &Path) -> Option<String> {
        Identity::read(directory).map(|identity| identity.url)
    }

    /// The cache of `store` in `directory`, which is locked. It gets a name if it is new.
    pub fn open(directory: &Path, store: &Store) -> io::Result<Self> {
        let identity = match Identity::read(directory) {
            Some(identity) => identity,
            None => {
                let identity = Identity { name: unique_name(), url: store.to_string() };
                replace_file(&directory.join(IDENTITY_FILE), &serde_json::to_vec(&identity)?)?;
                identity
            }
        };
        Ok(Self { directory: directory.to_owned(), name: identity.name })
    }

    pub fn side_files(&self) -> io::Result<SideFiles> {
        let mut files = SideFiles::new();
        for entry in fs::read_dir(&self.directory)? {
            let entry = entry?;
            if let Ok(name) = entry.file_name().into_string()
                && is_side_file(&name)
                && entry.file_type()?.is_file()
            {
                files.insert(name, Blob(fs::read(entry.path())?));
            }
        }
        Ok(files)
    }

    /// Makes it go with a checkpoint that was committed elsewhere, and has these side `files`.
    ///
    /// Its logs go, since that checkpoint covers other events under the same numbers. Its runs stay true.
    pub fn reset(&self, files: &SideFiles) -> io::Result<()> {
        none_if_missing(fs::remove_dir_all(self.directory.join(LOGS)))?;
        for name in self.side_files()?.keys() {
            fs::remove_file(self.directory.join(name))?;
        }
        for (name, bytes) in files.iter().filter(|(name, _)| is_side_file(name)) {
            replace_file(&self.directory.join(name), &bytes.0)?;
        }
        crate::disk::sync_directory(&self.directory)
    }
}

/// Drafts and hidden files are none. Nor is a name that would lead out of the directory.
fn is_side_file(name: &str) -> bool {
    name != IDENTITY_FILE && !name.starts_with('.') && !name.ends_with(".tmp") && !name.contains('/')
}
