//! Steps on the file system that a crash cannot leave half done.

use std::fs::{File, Permissions};
use std::io::{self, Write};
use std::os::unix::fs::{OpenOptionsExt, PermissionsExt};
use std::path::Path;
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

/// The same for a file that only its owner may read. One that was opened to its group, and to nobody else, stays so.
pub fn replace_private_file(path: &Path, bytes: &[u8]) -> io::Result<()> {
    let old_mode = path.metadata().map(|it| it.permissions().mode() & 0o777).ok();
    replace_with_mode(path, bytes, Some(old_mode.filter(|mode| mode & 0o007 == 0).unwrap_or(0o600)))
}

fn replace_with_mode(path: &Path, bytes: &[u8], mode: Option<u32>) -> io::Result<()> {
    let draft = path.with_added_extension("tmp");
    let mut file = File::options().write(true).create(true).truncate(true).mode(mode.unwrap_or(0o666)).open(&draft)?;
    if let Some(mode) = mode {
        // A draft that a crash left has its own. Some file systems have no modes to set.
        let _ = file.set_permissions(Permissions::from_mode(mode));
    }
    file.write_all(bytes)?;
    file.sync_all()?;
    std::fs::rename(&draft, path)?;
    sync_directory(parent(path))
}

/// Makes `directory` and those above it, durably.
pub fn make_directory(directory: &Path) -> io::Result<()> {
    let missing: Vec<_> = directory.ancestors().take_while(|it| !it.as_os_str().is_empty() && !it.exists()).collect();
    std::fs::create_dir_all(directory)?;
    missing.into_iter().try_for_each(|made| sync_directory(parent(made)))
}

pub fn unless_absent<T>(result: io::Result<T>) -> io::Result<Option<T>> {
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
            // It may be megabytes long, and mostly needs no copy.
            Ok(text) if text.is_ascii() => serializer.serialize_str(text),
            _ => serializer.serialize_str(&self.0.iter().copied().map(char::from).collect::<String>()),
        }
    }
}

/// Replaces what the file at `path` holds from `at` on with `bytes`, durably.
pub fn append_at(path: &Path, at: u64, bytes: &mut impl io::Read) -> io::Result<()> {
    let mut file = File::options().write(true).open(path)?;
    file.set_len(at)?;
    io::Seek::seek(&mut file, io::SeekFrom::Start(at))?;
    io::copy(bytes, &mut file)?;
    file.sync_data()
}

/// A file that is to be synced. What has been written goes to the disk meanwhile, so that little is left for the end.
pub struct BackgroundSyncFile {
    file: File,
    /// `None` if it need not outlast a crash after all.
    unsynced: Option<usize>,
    syncing: Option<JoinHandle<io::Result<()>>>,
}

impl BackgroundSyncFile {
    const STEP_BYTES: usize = 16 << 20;

    pub fn new(file: File, is_lasting: bool) -> Self {
        Self { file, unsynced: is_lasting.then_some(0), syncing: None }
    }

    /// An error is reported to one sync only, so none may be dropped.
    fn wait(&mut self) -> io::Result<()> {
        self.syncing
            .take()
            .map_or(Ok(()), |thread| thread.join().unwrap_or_else(|_| Err(io::Error::other("internal error"))))
    }

    pub fn finish(mut self) -> io::Result<File> {
        self.wait().map(|()| self.file)
    }
}

impl io::Write for BackgroundSyncFile {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        if self.unsynced >= Some(Self::STEP_BYTES) && self.syncing.as_ref().is_none_or(JoinHandle::is_finished) {
            let file = self.wait().and_then(|()| self.file.try_clone())?;
            (self.syncing, self.unsynced) = (Some(std::thread::spawn(move || file.sync_data())), Some(0));
        }
        self.file.write(bytes).inspect(|count| self.unsynced = self.unsynced.map(|bytes| bytes + count))
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// `path` in full, with no links or `..` in as much of it as exists.
pub fn real_path(path: &Path) -> std::path::PathBuf {
    let full = std::path::absolute(path).unwrap_or_else(|_| path.into());
    let real = |known: &Path| {
        Some(known.canonicalize().ok()?.components().chain(full.strip_prefix(known).ok()?.components()).collect())
    };
    full.ancestors().find_map(real).unwrap_or_else(|| full.clone())
}

/// Renames `staged` to `path`, with the permissions of any file that it replaces there.
pub fn take_place(staged: &Path, path: &Path) -> io::Result<()> {
    if let Ok(old) = path.metadata() {
        std::fs::set_permissions(staged, old.permissions())?;
    }
    std::fs::rename(staged, path)
}

/// The file that `path` is a link to, so that it is that which is replaced. Else `path` itself.
pub fn through_link(path: &Path) -> std::path::PathBuf {
    path.canonicalize().ok().filter(|_| path.is_symlink()).unwrap_or_else(|| path.into())
}
