//! A copy on disk of what can be read only once, so that a bounded query may read it again.

use std::collections::BTreeMap;
use std::future::poll_fn;
use std::io::Write;
use std::sync::Arc;

use tempfile::{NamedTempFile, TempPath};

use super::{Event, FileEntry, Source};
use crate::{Error, Result};

/// One temporary file for each input of a source. They are removed when this is dropped.
#[derive(Debug, Default)]
pub struct Spool {
    pub files: Vec<FileEntry>,
    paths: Vec<TempPath>,
}

impl Spool {
    /// Reads `source` to its end.
    pub async fn fill(mut source: Source) -> Result<Self> {
        let mut spool = Self::default();
        let mut open = BTreeMap::new();
        while let Some(event) = poll_fn(|cx| source.poll_next(cx)).await {
            match event? {
                Event::Opened(input, name) => {
                    open.insert(input, (name, NamedTempFile::with_prefix("weir-").map_err(failed)?));
                }
                Event::Data(input, chunk, ..) => {
                    if let Some((_, file)) = open.get_mut(&input) {
                        chunk.with_bytes(|bytes| file.write_all(bytes)).flatten().map_err(failed)?;
                    }
                }
                Event::Failed(_, _, error) => return Err(error),
                Event::Lagging(_)
                | Event::CaughtUp(_)
                | Event::Skipped(..)
                | Event::Behind(..)
                | Event::Checksummed(..) => {}
                Event::Ended(input, _) => {
                    if let Some((name, file)) = open.remove(&input) {
                        spool.add(name, file)?;
                    }
                }
            }
        }
        // Partitions stay open when their source ends.
        for (name, file) in open.into_values() {
            spool.add(name, file)?;
        }
        Ok(spool)
    }

    fn add(&mut self, name: Arc<str>, file: NamedTempFile) -> Result<()> {
        let mut entry = FileEntry::new(file.path().into(), &file.path().metadata().map_err(failed)?);
        entry.name = name;
        self.files.push(entry);
        self.paths.push(file.into_temp_path());
        Ok(())
    }
}

fn failed(error: std::io::Error) -> Error {
    Error::io("keep a copy of the input", error).with_help("set TMPDIR to a directory with room for it")
}
