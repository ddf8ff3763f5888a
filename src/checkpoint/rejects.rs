//! Late and bad rows, appended to their file exactly once. Others may append to that file too, and lose nothing.

use std::fs::File;
use std::io::{self, Read, Seek, Write};
use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use crate::connectors::object_store::is_url;
use crate::disk::{Blob, make_directory, parent, sync_directory};
use crate::observe::{new_rejects_object, put_rejects_object, rotate, rotated_name};
use crate::{Error, Result};

/// Lines for the rejects file at `path`, or for an object under it if that is a URL.
#[derive(Clone)]
pub struct Rejects {
    pub path: PathBuf,
    pub lines: Vec<u8>,
    /// The rejects of rows that are not final, which the next run reads or writes again.
    pub open: Vec<u8>,
}

/// An append to the rejects file, as the checkpoint stores it.
#[derive(Serialize, Deserialize)]
pub struct PreparedRejects {
    path: PathBuf,
    /// The name that the file gets first, if it is full.
    rotate_to: Option<PathBuf>,
    /// The offset at which the lines are to start.
    at: u64,
    lines: Blob,
    open: Blob,
}

impl Rejects {
    /// It creates the file if there is none, so that a path that cannot be written never gets into a checkpoint.
    pub(super) fn prepare(self) -> Result<Option<PreparedRejects>> {
        let Self { path, lines, open } = self;
        if lines.is_empty() && open.is_empty() {
            return Ok(None);
        }
        if let Some(path) = new_rejects_object(&path) {
            return Ok(Some(PreparedRejects { path, rotate_to: None, at: 0, lines: Blob(lines), open: Blob(open) }));
        }
        let size = path.metadata().map_or(0, |metadata| metadata.len());
        let rotate_to = rotated_name(&path);
        let at = if rotate_to.is_some() { 0 } else { size };
        let prepared = PreparedRejects { at, path, rotate_to, lines: Blob(lines), open: Blob(open) };
        if size == 0 {
            prepared.with_file(|_| Ok(()))?;
        }
        Ok(Some(prepared))
    }
}

impl PreparedRejects {
    pub fn commit(&self) -> Result<()> {
        if is_url(&self.path) {
            return self.put([&self.lines.0[..], &self.open.0].concat());
        }
        self.with_file(|file| {
            file.write_all(&self.lines.0)?;
            file.write_all(&self.open.0)
        })
    }

    /// Appends the lines that a crash kept out, and removes the open ones.
    pub fn recover(&self) -> Result<()> {
        if is_url(&self.path) {
            return self.put(self.lines.0.clone());
        }
        if self.rotate_to.is_none() && !self.path.exists() {
            return Ok(());
        }
        self.with_file(|file| {
            let metadata = file.metadata()?;
            // Someone has moved the file away, or it is no file at all.
            if metadata.len() < self.at || !metadata.is_file() {
                return Ok(());
            }
            let lines = &self.lines.0[..];
            let mut found = Vec::new();
            file.seek(io::SeekFrom::Start(self.at))?;
            // One more byte tells whether someone else has appended since.
            Read::by_ref(file).take((lines.len() + self.open.0.len()) as u64 + 1).read_to_end(&mut found)?;
            match found.strip_prefix(lines) {
                Some(rest) if self.open.0.starts_with(rest) => file.set_len(self.at + lines.len() as u64),
                Some(_) => Ok(()),
                None => file.write_all(lines.strip_prefix(&found[..]).unwrap_or(lines)),
            }
        })
    }

    fn put(&self, lines: Vec<u8>) -> Result<()> {
        put_rejects_object(&self.path, lines).map_err(|error| self.failed(error))
    }

    fn failed(&self, error: io::Error) -> Error {
        Error::io(format_args!("keep late and bad rows in {}", self.path.display()), error)
            .with_help("make room for that file, or name another with --rejects")
    }

    /// Rotates the file if that is still to be done, opens it for `change`, and syncs it.
    fn with_file(&self, change: impl FnOnce(&mut File) -> io::Result<()>) -> Result<()> {
        let attempt = || {
            make_directory(parent(&self.path))?;
            if let Some(rotated) = &self.rotate_to
                && !rotated.exists()
            {
                rotate(&self.path, rotated)?;
            }
            let mut file = File::options().read(true).append(true).create(true).open(&self.path)?;
            change(&mut file)?;
            if file.metadata()?.is_file() {
                file.sync_all()?;
                sync_directory(parent(&self.path))?;
            }
            Ok(())
        };
        attempt().map_err(|error| self.failed(error))
    }
}
