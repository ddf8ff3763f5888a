//! Whether weir wrote a file that the user has named, and so may replace it.
//!
//! Such a file is known by a note beside it. In a directory, weir knows its files by their names.

use std::collections::{BTreeMap, HashSet};
use std::ffi::OsStr;
use std::fs;
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use super::directory::TableDirectory;
use crate::Error;
use crate::disk::{make_directory, none_if_missing, parent, rename_keeping_permissions, sync_directory};

/// The directory of the notes. Each is the name of an empty file, since other readers pass over those.
const NOTES: &str = ".weir-own";

/// The file in which the first release kept its notes.
const NOTES_IN_JSON: &str = ".weir-written";

pub fn not_own(path: &Path) -> Error {
    Error::new(format!("{} would be replaced, and weir did not write it as it is now", path.display()))
        .with_help("move or remove it yourself, or write somewhere else")
}

/// The size of a file, and when it was last changed. The notes in JSON have each as an array.
#[derive(Clone, Copy, serde::Deserialize)]
struct FileStamp {
    size: u64,
    seconds: i64,
    nanoseconds: i64,
}

fn fingerprint(path: &Path) -> Option<FileStamp> {
    let metadata = path.metadata().ok()?;
    Some(FileStamp { size: metadata.len(), seconds: metadata.mtime(), nanoseconds: metadata.mtime_nsec() })
}

/// What the notes for the file called `name` start with.
fn note_prefix(name: &OsStr) -> String {
    format!("{:08x}_", crc32fast::hash(name.as_encoded_bytes()))
}

/// The name of the note that weir wrote the file called `name` with this `fingerprint`.
fn note(name: &OsStr, fingerprint: FileStamp) -> String {
    let FileStamp { size, seconds, nanoseconds } = fingerprint;
    format!("{}{size}_{seconds}_{nanoseconds}", note_prefix(name))
}

/// The notes that an earlier release kept in `directory`, as JSON.
fn notes_in_json(directory: &Path) -> Vec<String> {
    let bytes = fs::read(directory.join(NOTES_IN_JSON)).unwrap_or_default();
    let written: BTreeMap<String, Vec<FileStamp>> = serde_json::from_slice(&bytes).unwrap_or_default();
    written.iter().flat_map(|(name, all)| all.iter().map(move |&it| note(name.as_ref(), it))).collect()
}

/// Whether replacing `path` loses nothing of someone else's.
pub fn may_replace(path: &Path) -> bool {
    let Some(now) = fingerprint(path) else { return true };
    let note = note(path.file_name().unwrap_or_default(), now);
    let directory = parent(path);
    (now.size == 0 && path.is_file())
        || directory.join(NOTES).join(&note).exists()
        || notes_in_json(directory).contains(&note)
}

/// Puts `staged` in the place of `path`, as weir's own if `is_own`. The caller holds the directory's lock.
pub fn commit_file(staged: &Path, path: &Path, is_own: bool) -> io::Result<()> {
    if is_own {
        note_as_own(staged, path)?;
    }
    rename_keeping_permissions(staged, path)?;
    sync_directory(parent(path))
}

fn note_as_own(staged: &Path, path: &Path) -> io::Result<()> {
    let directory = parent(path);
    let name = path.file_name().unwrap_or_default();
    let table = TableDirectory::Disk(directory);
    // The old file too, since a crash may come before the rename.
    let own: Vec<_> = [staged, path].into_iter().filter_map(fingerprint).map(|it| note(name, it)).collect();
    make_directory(&directory.join(NOTES))?;
    table.create_empty(NOTES.as_ref(), &[notes_in_json(directory), own.clone()].concat())?;
    none_if_missing(fs::remove_file(directory.join(NOTES_IN_JSON)))?;

    let others = directory.read_dir()?.flatten().map(|entry| entry.file_name()).filter(|other| other != name);
    let others: HashSet<String> = others.map(|other| note_prefix(&other)).collect();
    let is_of_another = |note: &String| note.split_inclusive('_').next().is_some_and(|prefix| others.contains(prefix));
    let notes = table.names_in(NOTES.as_ref())?;
    table.remove(NOTES.as_ref(), notes.into_iter().filter(|note| !own.contains(note) && !is_of_another(note)))
}
