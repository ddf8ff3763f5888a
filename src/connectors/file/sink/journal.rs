//! How several files of a directory change in one step.
//!
//! A commit is a journal of renames and removals. Once the journal is on disk the commit has happened, and whoever
//! comes next applies it.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};
use tempfile::TempDir;

use super::directory::TableDirectory;
use crate::disk::{lock_directory, none_if_missing, replace_file, sync_directory};
use crate::formats::is_own_part;
use crate::{Error, Result};

const JOURNAL: &str = "_weir-commit.json";
const STAGING: &str = "_weir-staging-";

/// The directory for files whose own names are too long.
const UNPLACED: &str = "_weir-unplaced";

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
    pub fn of_renames(renames: Vec<(PathBuf, PathBuf)>) -> Self {
        Self { renames, removals: Vec::new() }
    }

    pub fn of_removals(removals: Vec<PathBuf>) -> Self {
        Self { renames: Vec::new(), removals }
    }

    /// Commits. The caller holds the lock on `root`, and keeps the staged files if this fails.
    pub fn commit(mut self, root: &Path) -> io::Result<()> {
        if self.simplify() {
            return self.apply(root);
        }
        replace_file(&root.join(JOURNAL), &serde_json::to_vec(&self)?)?;
        Self::recover(root)
    }

    /// Shortens the journal if it can. Returns whether at most one step is left, which need not be stored.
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

    /// Applies the journal of `root`, if it has one. The caller holds the lock.
    pub fn recover(root: &Path) -> io::Result<()> {
        let Some(bytes) = none_if_missing(fs::read(root.join(JOURNAL)))? else { return Ok(()) };
        let damaged = |_| io::Error::other(format!("{JOURNAL} is damaged; remove it, and write those rows again"));
        serde_json::from_slice::<Self>(&bytes).map_err(damaged)?.apply(root)?;
        fs::remove_file(root.join(JOURNAL))
    }

    fn paths(&self) -> impl Iterator<Item = &PathBuf> {
        self.renames.iter().map(|(_, to)| to).chain(&self.removals)
    }

    /// Fails if the journal would replace or remove a file that is not weir's.
    pub fn check(&self) -> io::Result<()> {
        if !self.paths().all(|path| is_own_part(path) && path.iter().all(|part| part != ".." && part != "/")) {
            return Err(io::Error::other(format!("{JOURNAL} names a file that is not weir's")));
        }
        Ok(())
    }

    /// This journal without the names that are too long for `table`. Earlier releases committed those, and then could not
    /// go on. The files that were to have them are set aside.
    pub fn within_limits(&self, table: TableDirectory) -> Self {
        let mut journal = Self::default();
        journal.removals.extend(self.removals.iter().filter(|path| table.can_hold(path)).cloned());
        for (from, to) in self.renames.iter().filter(|(from, _)| table.can_hold(from)) {
            if table.can_hold(to) {
                journal.renames.push((from.clone(), to.clone()));
                continue;
            }
            let partition = to.parent().unwrap_or(to).display().to_string();
            let directory = Path::new(UNPLACED).join(format!("{:08x}", crc32fast::hash(partition.as_bytes())));
            let aside = directory.join(to.file_name().unwrap_or_default());
            tracing::warn!(
                "{table} cannot have a partition with so long a name, so its rows are set aside there in {}: {partition}",
                aside.display()
            );
            journal.renames.push((from.clone(), aside));
        }
        journal
    }

    /// Renames and then removes the files under `root`, durably. It is safe to repeat.
    pub fn apply(&self, root: &Path) -> io::Result<()> {
        self.apply_in_order(root, [Self::rename, Self::remove])
    }

    /// The same with the removals first, so that no row shows twice. No file may get the name of one that is removed.
    pub fn apply_removals_first(&self, root: &Path) -> io::Result<()> {
        self.apply_in_order(root, [Self::remove, Self::rename])
    }

    /// Nothing else is done between the `steps`, since other programs see half of the commit then.
    fn apply_in_order(&self, root: &Path, steps: [Step; 2]) -> io::Result<()> {
        self.check()?;
        let journal = self.within_limits(TableDirectory::Disk(root));
        for directory in journal.renames.iter().filter_map(|(_, to)| to.parent()).collect::<BTreeSet<_>>() {
            fs::create_dir_all(root.join(directory))?;
        }
        for step in steps {
            step(&journal, root)?;
        }
        journal.remove_empty_directories(root);
        let directories: BTreeSet<_> = journal.paths().flat_map(|path| path.ancestors().skip(1)).collect();
        for directory in directories {
            none_if_missing(sync_directory(&root.join(directory)))?;
        }
        Ok(())
    }

    fn rename(&self, root: &Path) -> io::Result<()> {
        for (from, to) in &self.renames {
            none_if_missing(fs::rename(root.join(from), root.join(to)))?;
        }
        Ok(())
    }

    fn remove(&self, root: &Path) -> io::Result<()> {
        for path in &self.removals {
            none_if_missing(fs::remove_file(root.join(path)))?;
        }
        Ok(())
    }

    fn remove_empty_directories(&self, root: &Path) {
        for emptied in self.removals.iter().filter_map(|path| path.parent()).collect::<BTreeSet<_>>() {
            for directory in emptied.ancestors().filter(|directory| directory.parent().is_some()) {
                // Only an empty directory can be removed.
                if fs::remove_dir(root.join(directory)).is_err() {
                    break;
                }
            }
        }
    }
}

/// The renames or the removals of a journal, under a table's directory.
type Step = fn(&Journal, &Path) -> io::Result<()>;

/// All of a file's name after its first `.`.
fn extensions(path: &Path) -> Option<&str> {
    Some(path.file_name()?.to_str()?.split_once('.')?.1)
}

/// If `path` is a directory, finishes the commit there that a crash cut short, and returns the lock that
/// holds other writers off.
pub fn recover_and_lock(path: &Path) -> Result<Option<File>> {
    if !path.is_dir() {
        return Ok(None);
    }
    let Ok(lock) = lock_directory(path) else { return Ok(None) };
    Journal::recover(path)
        .map_err(|error| Error::io(format_args!("finish the last write to {}", path.display()), error))?;
    Ok(Some(lock))
}

/// Removes weir's files under `root`, and the directories that are then empty.
pub fn remove_own_files(root: &Path) -> Result<()> {
    let Some(_lock) = recover_and_lock(root)? else { return Ok(()) };
    let failed = |error| Error::io(format_args!("remove the files in {}", root.display()), error);
    let names = TableDirectory::Disk(root).files().map_err(failed)?.into_iter().map(|file| file.name);
    let journal = Journal::of_removals(names.filter(|name| is_own_part(name)).collect());
    journal.commit(root).map_err(failed)?;
    let _ = fs::remove_dir(root);
    Ok(())
}
