//! Steps on the file system that a crash cannot leave half done.

use std::fs::{File, Permissions};
use std::io::{self, Read, Seek, SeekFrom, Write};
use std::os::unix::fs::{OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::thread::JoinHandle;

use serde::{Deserialize, Serialize};

/// The directory that holds `path`.
pub fn parent(path: &Path) -> &Path {
    path.parent().filter(|parent| !parent.as_os_str().is_empty()).unwrap_or(Path::new("."))
}

/// Waits for the lock on `directory`, which is held until the result is dropped or the process dies.
pub fn lock_directory(directory: &Path) -> io::Result<File> {
    let lock = File::open(directory)?;
    lock.lock()?;
    Ok(lock)
}

/// Makes the names in `directory` last through a power cut.
pub fn sync_directory(directory: &Path) -> io::Result<()> {
    File::open(directory)?.sync_all()
}

/// Gives `path` these `bytes` in one step, durably. The caller must be its only writer.
pub fn replace_file(path: &Path, bytes: &[u8]) -> io::Result<()> {
    replace_with_mode(path, bytes, None)
}

/// [`replace_file`] for a file that only its owner may read.
///
/// If the old file was opened to its group, and to nobody else, the new one is too.
pub fn replace_private_file(path: &Path, bytes: &[u8]) -> io::Result<()> {
    const OWNER_ONLY: u32 = 0o600;
    const OTHERS: u32 = 0o007;
    let mode = match path.metadata().map(|metadata| metadata.permissions().mode() & 0o777) {
        Ok(old_mode) if old_mode & OTHERS == 0 => old_mode,
        _ => OWNER_ONLY,
    };
    replace_with_mode(path, bytes, Some(mode))
}

fn replace_with_mode(path: &Path, bytes: &[u8], mode: Option<u32>) -> io::Result<()> {
    let draft = path.with_added_extension("tmp");
    let mut file = File::options().write(true).create(true).truncate(true).mode(mode.unwrap_or(0o666)).open(&draft)?;
    if let Some(mode) = mode {
        // A draft that a crash left behind has its old mode. Some file systems have no modes, so this may fail.
        let _ = file.set_permissions(Permissions::from_mode(mode));
    }
    file.write_all(bytes)?;
    file.sync_all()?;
    std::fs::rename(&draft, path)?;
    sync_directory(parent(path))
}

/// Makes `directory` and those above it, durably.
pub fn make_directory(directory: &Path) -> io::Result<()> {
    let is_missing = |ancestor: &&Path| !ancestor.as_os_str().is_empty() && !ancestor.exists();
    let missing: Vec<_> = directory.ancestors().take_while(is_missing).collect();
    std::fs::create_dir_all(directory)?;
    for made in missing {
        sync_directory(parent(made))?;
    }
    Ok(())
}

/// `result`, with `None` in place of the error that a file does not exist.
pub fn none_if_missing<T>(result: io::Result<T>) -> io::Result<Option<T>> {
    match result {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
        other => other.map(Some),
    }
}

/// Bytes that are stored in JSON as text, with one character for each.
#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(from = "String")]
pub struct Blob(pub Vec<u8>);

impl From<String> for Blob {
    fn from(text: String) -> Self {
        Self(text.chars().map(|letter| letter as u8).collect())
    }
}

impl Serialize for Blob {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        match str::from_utf8(&self.0) {
            // A blob may be megabytes long. Most are ASCII, which is written without a copy.
            Ok(text) if text.is_ascii() => serializer.serialize_str(text),
            _ => serializer.serialize_str(&self.0.iter().copied().map(char::from).collect::<String>()),
        }
    }
}

/// Cuts the file at `path` off at `offset` and appends `bytes`, durably.
pub fn append_at(path: &Path, offset: u64, bytes: &mut impl Read) -> io::Result<()> {
    let mut file = File::options().write(true).open(path)?;
    file.set_len(offset)?;
    file.seek(SeekFrom::Start(offset))?;
    io::copy(bytes, &mut file)?;
    file.sync_data()
}

/// A file that is synced in the background while it is written, so that its final sync has little left to do.
pub struct BackgroundSyncFile {
    file: File,
    /// How many bytes were written since the last sync began. `None` if the file need not survive a crash.
    unsynced_bytes: Option<usize>,
    running_sync: Option<JoinHandle<io::Result<()>>>,
}

impl BackgroundSyncFile {
    const SYNC_INTERVAL_BYTES: usize = 16 << 20;

    /// Wraps `file`. Unless it `is_durable`, it is never synced.
    pub fn new(file: File, is_durable: bool) -> Self {
        Self { file, unsynced_bytes: is_durable.then_some(0), running_sync: None }
    }

    /// The system reports a write error to one sync only, so the result of each must be looked at.
    fn wait_for_sync(&mut self) -> io::Result<()> {
        match self.running_sync.take() {
            Some(thread) => thread.join().unwrap_or_else(|_| Err(io::Error::other("internal error"))),
            None => Ok(()),
        }
    }

    /// Gives the file back, for the caller to do the final sync.
    pub fn finish(mut self) -> io::Result<File> {
        self.wait_for_sync()?;
        Ok(self.file)
    }
}

impl Write for BackgroundSyncFile {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let is_sync_due = self.unsynced_bytes.is_some_and(|unsynced| unsynced >= Self::SYNC_INTERVAL_BYTES);
        if is_sync_due && self.running_sync.as_ref().is_none_or(JoinHandle::is_finished) {
            self.wait_for_sync()?;
            let file = self.file.try_clone()?;
            self.running_sync = Some(std::thread::spawn(move || file.sync_data()));
            self.unsynced_bytes = Some(0);
        }
        let written = self.file.write(bytes)?;
        if let Some(unsynced) = &mut self.unsynced_bytes {
            *unsynced += written;
        }
        Ok(written)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// The absolute form of `path`, with no links or `..` in as much of it as exists.
pub fn real_path(path: &Path) -> PathBuf {
    let absolute = std::path::absolute(path).unwrap_or_else(|_| path.into());
    for ancestor in absolute.ancestors() {
        if let Ok(real) = ancestor.canonicalize()
            && let Ok(rest) = absolute.strip_prefix(ancestor)
        {
            return real.components().chain(rest.components()).collect();
        }
    }
    absolute
}

/// Renames `staged` to `path`, with the permissions of any file that it replaces there.
pub fn rename_keeping_permissions(staged: &Path, path: &Path) -> io::Result<()> {
    if let Ok(old) = path.metadata() {
        std::fs::set_permissions(staged, old.permissions())?;
    }
    std::fs::rename(staged, path)
}

/// The target of `path` if that is a symbolic link, or else `path`. To replace the target leaves the link in place.
pub fn resolve_link(path: &Path) -> PathBuf {
    if path.is_symlink()
        && let Ok(target) = path.canonicalize()
    {
        return target;
    }
    path.into()
}
