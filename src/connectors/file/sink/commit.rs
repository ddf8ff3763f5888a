//! Which files are weir's, and how several of them change in one step.
//!
//! In a directory, weir knows its files by their names. A commit there is a journal of renames and
//! removals: once it is on disk it has happened, and whoever comes next carries it out. A file
//! that the user named is known by a note beside it.

use std::collections::{BTreeMap, HashSet};
use std::ffi::OsStr;
use std::fs::{self, File};
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};
use tempfile::TempDir;

use super::place::Place;
use crate::connectors::source::is_own_part;
use crate::disk::{lock_directory, make_directory, parent, replace_file, sync_directory, take_place, unless_absent};
use crate::{Error, Result};

const JOURNAL: &str = "_weir-commit.json";
const STAGING: &str = "_weir-staging-";
const UNPLACED: &str = "_weir-unplaced";

/// The directory of the notes. Each is the name of an empty file, since other readers pass over those.
const NOTES: &str = ".weir-own";
const NOTES_IN_JSON: &str = ".weir-written";

/// A name for the files of one write, which sorts after those of earlier writes.
pub fn new_stem() -> String {
    format!("weir-{:014x}{:08x}", crate::types::now(), fastrand::u32(..))
}

/// A hidden directory for files that are not committed yet. It is locked while its writer lives.
pub struct Staging {
    pub directory: TempDir,
    _lock: File,
}

impl Staging {
    /// Also clears away what dead writers left in `root`.
    pub fn new(root: &Path) -> io::Result<Self> {
        let _lock = lock_directory(root)?;
        Journal::recover(root)?;
        for entry in root.read_dir()?.flatten().filter(|entry| entry.file_name().to_string_lossy().starts_with(STAGING))
        {
            if File::open(entry.path()).is_ok_and(|directory| directory.try_lock().is_ok()) {
                let _ = fs::remove_dir_all(entry.path());
            }
        }
        let directory = TempDir::with_prefix_in(STAGING, root)?;
        Ok(Self { _lock: lock_directory(directory.path())?, directory })
    }
}

/// Paths are from the table's directory.
#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Journal {
    pub renames: Vec<(PathBuf, PathBuf)>,
    pub removals: Vec<PathBuf>,
}

impl Journal {
    /// Commits. The caller holds the lock on `root`, and keeps the staged files if this fails.
    pub fn commit(mut self, root: &Path) -> io::Result<()> {
        if self.simplify() {
            return self.carry_out(root);
        }
        replace_file(&root.join(JOURNAL), &serde_json::to_vec(&self)?)?;
        Self::recover(root)
    }

    /// Says whether it comes to one step, which needs no journal.
    pub fn simplify(&mut self) -> bool {
        // One file that takes the name of the one that it replaces is atomic for any reader.
        if let ([(_, new)], [old]) = (&mut self.renames[..], &self.removals[..])
            && new.parent() == old.parent()
            && extensions(new) == extensions(old)
        {
            *new = self.removals.remove(0);
        }
        self.renames.len() + self.removals.len() <= 1
    }

    /// Carries out the journal of `root`, if it has one. The caller holds the lock.
    pub fn recover(root: &Path) -> io::Result<()> {
        let Some(bytes) = unless_absent(fs::read(root.join(JOURNAL)))? else { return Ok(()) };
        let damaged = |_| io::Error::other(format!("{JOURNAL} is damaged; remove it, and write those rows again"));
        serde_json::from_slice::<Self>(&bytes).map_err(damaged)?.carry_out(root)?;
        fs::remove_file(root.join(JOURNAL))
    }

    fn paths(&self) -> impl Iterator<Item = &PathBuf> {
        self.renames.iter().map(|(_, to)| to).chain(&self.removals)
    }

    pub fn check(&self) -> io::Result<()> {
        if !self.paths().all(|path| is_own_part(path) && path.iter().all(|part| part != ".." && part != "/")) {
            return Err(io::Error::other(format!("{JOURNAL} names a file that is not weir's")));
        }
        Ok(())
    }

    /// The same, without the names that are too long for `place`. Earlier releases committed those, and then could not
    /// go on. The files that were to have them are set aside.
    pub fn within_limits(&self, place: Place) -> Self {
        let mut journal = Self::default();
        journal.removals.extend(self.removals.iter().filter(|path| place.can_hold(path)).cloned());
        for (from, to) in self.renames.iter().filter(|(from, _)| place.can_hold(from)) {
            if place.can_hold(to) {
                journal.renames.push((from.clone(), to.clone()));
                continue;
            }
            let partition = to.parent().unwrap_or(to).display().to_string();
            let directory = Path::new(UNPLACED).join(format!("{:08x}", crc32fast::hash(partition.as_bytes())));
            let aside = directory.join(to.file_name().unwrap_or_default());
            tracing::warn!(
                "{place} cannot have a partition with so long a name, so its rows are set aside there in {}: {partition}",
                aside.display()
            );
            journal.renames.push((from.clone(), aside));
        }
        journal
    }

    pub fn carry_out(&self, root: &Path) -> io::Result<()> {
        self.check()?;
        self.within_limits(Place::Disk(root)).rename_and_remove(root)
    }

    fn rename_and_remove(&self, root: &Path) -> io::Result<()> {
        for (from, to) in &self.renames {
            fs::create_dir_all(parent(&root.join(to)))?;
            unless_absent(fs::rename(root.join(from), root.join(to)))?;
        }
        for path in &self.removals {
            unless_absent(fs::remove_file(root.join(path)))?;
            let _ = path
                .ancestors()
                .skip(1)
                .filter(|it| it.parent().is_some())
                .try_for_each(|it| fs::remove_dir(root.join(it)));
        }
        let directories: std::collections::BTreeSet<_> =
            self.paths().flat_map(|path| path.ancestors().skip(1)).collect();
        directories.into_iter().try_for_each(|directory| unless_absent(sync_directory(&root.join(directory))).map(drop))
    }
}

/// All of a file's name after its first `.`.
fn extensions(path: &Path) -> Option<&str> {
    Some(path.file_name()?.to_str()?.split_once('.')?.1)
}

/// If `path` is a directory, finishes the commit there that a crash cut short, and holds others off.
pub fn settle(path: &Path) -> Result<Option<File>> {
    let Some(lock) = path.is_dir().then(|| lock_directory(path).ok()).flatten() else { return Ok(None) };
    Journal::recover(path)
        .map_err(|error| Error::io(format_args!("finish the last write to {}", path.display()), error))?;
    Ok(Some(lock))
}

pub fn not_own(path: &Path) -> Error {
    Error::new(format!("{} would be replaced, and weir did not write it as it is now", path.display()))
        .with_help("move or remove it yourself, or write somewhere else")
}

/// Removes weir's files under `root`, and the directories that are then empty.
pub fn remove_own_files(root: &Path) -> Result<()> {
    let Some(_lock) = settle(root)? else { return Ok(()) };
    let failed = |error| Error::io(format_args!("remove the files in {}", root.display()), error);
    let names = Place::Disk(root).files().map_err(failed)?.into_iter().map(|file| file.name);
    let journal = Journal { renames: Vec::new(), removals: names.filter(|name| is_own_part(name)).collect() };
    journal.commit(root).map_err(failed)?;
    let _ = fs::remove_dir(root);
    Ok(())
}

/// The size of a file and when it was last changed, in seconds and nanoseconds.
type Fingerprint = (u64, i64, i64);

fn fingerprint(path: &Path) -> Option<Fingerprint> {
    path.metadata().ok().map(|it| (it.len(), it.mtime(), it.mtime_nsec()))
}

/// What the notes for the file called `name` start with.
fn note_prefix(name: &OsStr) -> String {
    format!("{:08x}_", crc32fast::hash(name.as_encoded_bytes()))
}

/// The name of the note that weir wrote the file called `name` with this `fingerprint`.
fn note(name: &OsStr, (size, seconds, nanoseconds): Fingerprint) -> String {
    format!("{}{size}_{seconds}_{nanoseconds}", note_prefix(name))
}

/// The notes that an earlier release kept in `directory`, as JSON.
fn notes_in_json(directory: &Path) -> Vec<String> {
    let bytes = fs::read(directory.join(NOTES_IN_JSON)).unwrap_or_default();
    let written: BTreeMap<String, Vec<Fingerprint>> = serde_json::from_slice(&bytes).unwrap_or_default();
    written.iter().flat_map(|(name, all)| all.iter().map(move |&it| note(name.as_ref(), it))).collect()
}

/// Whether replacing `path` loses nothing of someone else's.
pub fn may_replace(path: &Path) -> bool {
    let Some(now) = fingerprint(path) else { return true };
    let note = note(path.file_name().unwrap_or_default(), now);
    let directory = parent(path);
    (now.0 == 0 && path.is_file())
        || directory.join(NOTES).join(&note).exists()
        || notes_in_json(directory).contains(&note)
}

/// Puts `staged` in the place of `path`, as weir's own if `is_own`. The caller holds the directory's lock.
pub fn commit_file(staged: &Path, path: &Path, is_own: bool) -> io::Result<()> {
    if is_own {
        note_as_own(staged, path)?;
    }
    take_place(staged, path)?;
    sync_directory(parent(path))
}

fn note_as_own(staged: &Path, path: &Path) -> io::Result<()> {
    let directory = parent(path);
    let name = path.file_name().unwrap_or_default();
    let place = Place::Disk(directory);
    // The old file too, since a crash may come before the rename.
    let own: Vec<_> = [staged, path].into_iter().filter_map(fingerprint).map(|it| note(name, it)).collect();
    make_directory(&directory.join(NOTES))?;
    place.create_empty(NOTES.as_ref(), &[notes_in_json(directory), own.clone()].concat())?;
    unless_absent(fs::remove_file(directory.join(NOTES_IN_JSON)))?;

    let others = directory.read_dir()?.flatten().map(|entry| entry.file_name()).filter(|other| other != name);
    let others: HashSet<String> = others.map(|other| note_prefix(&other)).collect();
    let is_of_another = |note: &String| note.split_inclusive('_').next().is_some_and(|prefix| others.contains(prefix));
    let notes = place.names_in(NOTES.as_ref())?;
    place.remove(NOTES.as_ref(), notes.into_iter().filter(|note| !own.contains(note) && !is_of_another(note)))
}
