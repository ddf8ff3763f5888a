//! Rejects under a prefix of an object store, where nothing can be appended: each write is an object of its own.

use std::io;
use std::path::{Path, PathBuf};

use object_store::PutMode;

use crate::connectors::object_store::{is_url, store_at};
use crate::connectors::sink::unique_name;

/// If `path` is the URL of a prefix, that of a new object under it. Their names sort by time.
pub fn new_rejects_object(path: &Path) -> Option<PathBuf> {
    is_url(path).then(|| path.join(format!("{}.jsonl", unique_name())))
}

/// Makes the object at `url` hold just these `lines`. With none, it is removed.
pub fn put_rejects_object(url: &Path, lines: Vec<u8>) -> io::Result<()> {
    let store = store_at(url).map_err(io::Error::other)?.ok_or(io::ErrorKind::InvalidInput)?;
    if lines.is_empty() { store.remove([""]) } else { store.put("", lines, PutMode::Overwrite) }
}
