//! Late and bad rows, added to their file exactly once. Others may add to that file too, and lose nothing.

use std::fs::File;
use std::io::{self, Read, Seek, Write};
use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use crate::disk::{Blob, make_directory, parent, sync_directory};
use crate::observe::{rotate, rotated_name};
use crate::{Error, Result};

/// Lines for the file at `path`.
#[derive(Clone)]
pub struct Rejects {
    pub path: PathBuf,
    pub lines: Vec<u8>,
    /// Those for last lines that had no line end, which the next run reads again.
    pub open: Vec<u8>,
}

#[derive(Serialize, Deserialize)]
pub struct Addition {
    path: PathBuf,
    rotate_to: Option<PathBuf>,
    /// The size of the file before.
    at: u64,
    lines: Blob,
    open: Blob,
}

impl Rejects {
    /// Makes the file if there is none, so that a path that cannot be written is never committed to.
    pub(super) fn stage(self) -> Result<Option<Addition>> {
        let Self { path, lines, open } = self;
        if lines.is_empty() && open.is_empty() {
            return Ok(None);
        }
        let size = path.metadata().map_or(0, |it| it.len());
        let rotate_to = rotated_name(&path);
        let at = if rotate_to.is_some() { 0 } else { size };
        let addition = Addition { at, path, rotate_to, lines: Blob(lines), open: Blob(open) };
        (size == 0).then(|| addition.with_file(|_| Ok(()))).transpose()?;
        Ok(Some(addition))
    }
}

impl Addition {
    pub fn apply(&self) -> Result<()> {
        self.with_file(|file| file.write_all(&self.lines.0).and_then(|()| file.write_all(&self.open.0)))
    }

    /// Adds the lines that a crash kept out, and takes the open ones back.
    pub fn recover(&self) -> Result<()> {
        if self.rotate_to.is_none() && !self.path.exists() {
            return Ok(());
        }
        self.with_file(|file| {
            let (size, lines, mut found) = (file.metadata()?.len(), &self.lines.0[..], Vec::new());
            // Someone has moved the file away, or it is no file at all.
            if size < self.at || !file.metadata()?.is_file() {
                return Ok(());
            }
            file.seek(io::SeekFrom::Start(self.at))?;
            Read::by_ref(file).take((lines.len() + self.open.0.len()) as u64 + 1).read_to_end(&mut found)?;
            match found.strip_prefix(lines) {
                Some(rest) if self.open.0.starts_with(rest) => file.set_len(self.at + lines.len() as u64),
                Some(_) => Ok(()),
                None => file.write_all(lines.strip_prefix(&found[..]).unwrap_or(lines)),
            }
        })
    }

    fn with_file(&self, change: impl FnOnce(&mut File) -> io::Result<()>) -> Result<()> {
        let attempt = || {
            make_directory(parent(&self.path))?;
            if let Some(full) = self.rotate_to.as_ref().filter(|full| !full.exists()) {
                rotate(&self.path, full)?;
            }
            let mut file = File::options().read(true).append(true).create(true).open(&self.path)?;
            change(&mut file)?;
            if file.metadata()?.is_file() {
                file.sync_all().and_then(|()| sync_directory(parent(&self.path)))
            } else {
                Ok(())
            }
        };
        attempt().map_err(|error: io::Error| {
            Error::io(format_args!("keep late and bad rows in {}", self.path.display()), error)
                .with_help("make room for that file, or name another with --rejects")
        })
    }
}
