//! Runs of state as objects. One that is not in the cache is fetched a chunk at a time, as it is read.

use std::collections::BTreeMap;
use std::fmt;
use std::fs::{self, File};
use std::io;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use object_store::{ObjectStoreExt, PutMode};
use parking_lot::Mutex;

use crate::checkpoint::RUNS;
use crate::connectors::remote::Store;
use crate::disk::{make_directory, parent};
use crate::operators::state::{Run, RunDirectory, RunReader};
use crate::{Error, Result};

/// A request takes about as long to start as to bring this much.
const CHUNK_BYTES: u64 = 2 << 20;

pub struct RemoteRuns {
    /// The prefix that has the runs.
    store: Store,
    /// The size of each run that was there when the job started, by its id.
    found: BTreeMap<u64, u64>,
}

impl RemoteRuns {
    /// Lists the runs of the checkpoint in `store`.
    pub fn list(store: &Store) -> io::Result<Self> {
        let store = store.at(store.path(RUNS)?.as_ref());
        let objects = store.list("")?;
        let found = objects.iter().filter_map(|object| Some((RunDirectory::id_of(store.key_of(object))?, object.size)));
        Ok(Self { found: found.collect(), store })
    }

    pub fn found_ids(&self) -> impl Iterator<Item = u64> {
        self.found.keys().copied()
    }

    /// The run `id`, whose copy on this machine is at `path`, or will be once all of it has been read.
    pub fn open(&self, id: u64, path: &Path, directory: &RunDirectory) -> Result<Option<Arc<Run>>> {
        let Some(&size) = self.found.get(&id) else { return Ok(None) };
        if path.metadata().is_ok_and(|copy| copy.len() == size) {
            return directory.open(id).map(Some);
        }
        let download = Download::start(&self.store, id, size, path);
        let download = download.map_err(|error| Error::io(format_args!("write {}", path.display()), error))?;
        RunDirectory::remote(id, size, Box::new(download)).map(Some)
    }

    pub fn upload(&self, id: u64, path: &Path) -> Result<()> {
        let key = RunDirectory::file_name(id);
        let uploaded = File::open(path).and_then(|file| self.store.upload(&key, file, false, PutMode::Overwrite));
        uploaded.map_err(|error| Error::io(format_args!("write {}/{key}", self.store), error))
    }

    pub fn remove(&self, ids: &[u64]) -> Result<()> {
        let removed = self.store.remove(ids.iter().map(|&id| RunDirectory::file_name(id)));
        removed.map_err(|error| Error::io(format_args!("remove old state from {}", self.store), error))
    }
}

/// A sparse copy of a run, which gets its final name once it has all chunks.
struct Download {
    store: Store,
    key: String,
    size: u64,
    file: File,
    draft: PathBuf,
    path: PathBuf,
    /// Whether the file has each chunk. A chunk's lock is held while it is fetched.
    has_chunk: Vec<Mutex<bool>>,
    missing_chunks: AtomicUsize,
}

impl Download {
    fn start(store: &Store, id: u64, size: u64, path: &Path) -> io::Result<Self> {
        make_directory(parent(path))?;
        let draft = path.with_added_extension("tmp");
        let file = File::options().read(true).write(true).create(true).truncate(true).open(&draft)?;
        let chunk_count = size.div_ceil(CHUNK_BYTES) as usize;
        Ok(Self {
            store: store.clone(),
            key: RunDirectory::file_name(id),
            size,
            file,
            draft,
            path: path.to_owned(),
            has_chunk: (0..chunk_count).map(|_| Mutex::new(false)).collect(),
            missing_chunks: AtomicUsize::new(chunk_count),
        })
    }

    fn fetch(&self, chunk: u64) -> io::Result<()> {
        let mut has_chunk = self.has_chunk[chunk as usize].lock();
        if *has_chunk {
            return Ok(());
        }
        let start = chunk * CHUNK_BYTES;
        let end = self.size.min(start + CHUNK_BYTES);
        let bytes =
            self.store.run(&self.key, |client, path| async move { client.get_range(&path, start..end).await })?;
        if bytes.len() as u64 != end - start {
            return Err(io::Error::other("the store gave another range than was asked for"));
        }
        self.file.write_all_at(&bytes, start)?;
        *has_chunk = true;
        if self.missing_chunks.fetch_sub(1, Ordering::AcqRel) == 1 {
            self.file.sync_all()?;
            fs::rename(&self.draft, &self.path)?;
        }
        Ok(())
    }
}

impl RunReader for Download {
    fn read_exact_at(&self, buffer: &mut [u8], offset: u64) -> io::Result<()> {
        for chunk in offset / CHUNK_BYTES..(offset + buffer.len() as u64).div_ceil(CHUNK_BYTES) {
            self.fetch(chunk)?;
        }
        self.file.read_exact_at(buffer, offset)
    }
}

impl fmt::Display for Download {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{}/{}", self.store, self.key)
    }
}

impl Drop for Download {
    fn drop(&mut self) {
        // A draft that stays is removed when the job next starts.
        let _ = fs::remove_file(&self.draft);
    }
}
