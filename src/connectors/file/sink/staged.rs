//! A prepared write to files: what has been staged, and the names that it is to get.
//!
//! Committing it is safe to repeat after a crash. It is never done to a table that is not as the write left it.

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::fmt::Display;
use std::io;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use super::directory::{TableDirectory, key};
use super::marker::{self, is_marker};
use super::stager::StagedFile;
use crate::connectors::sink::{CommitMarker, lost_writes};
use crate::disk::make_directory;

/// The job directory, which holds a job's marker and its staged files.
pub const JOB_DIRECTORY: &str = "_weir-job";

/// Paths are from the table's directory.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct StagedFiles {
    pub removals: Vec<PathBuf>,
    /// Staged files and their names in the table; and files of the table that get their final names.
    pub renames: Vec<(PathBuf, PathBuf)>,
    /// How many of the first renames replace a file. They may take rows out of it, which the later ones bring back.
    #[serde(default)]
    pub replacements: usize,
    /// The size of each staged file.
    #[serde(default)]
    pub sizes: BTreeMap<PathBuf, u64>,
    /// For one large file, the offset from which the staged bytes replace the rest of it.
    pub append_at: Option<u64>,
    /// For one file, the size that it is to have.
    #[serde(default)]
    pub file_size: Option<u64>,
}

/// The error for a table that was deleted or replaced while its job ran.
pub fn lost(table: impl Display) -> io::Error {
    io::Error::other(lost_writes(table))
}

/// Makes the `job_directory` under the local `root`, and removes what earlier writes have staged there.
pub fn clear_staging(root: &Path, job_directory: &Path) -> io::Result<()> {
    make_directory(&root.join(job_directory))?;
    let directory = TableDirectory::Disk(root);
    let names = directory.names_in(job_directory)?;
    directory.remove(job_directory, names.into_iter().filter(|name| !is_marker(name)))
}

impl StagedFiles {
    /// Has `file` get this `name` in the table.
    pub fn add(&mut self, file: StagedFile, name: PathBuf) {
        self.renames.push((file.path.clone(), name));
        self.sizes.insert(file.path, file.size);
    }

    /// Drops the removals of files that a rename replaces, and puts those renames first.
    pub fn replace_in_place(&mut self) {
        let mut removals: BTreeSet<_> = self.removals.drain(..).collect();
        let (replacements, additions): (Vec<_>, Vec<_>) =
            self.renames.drain(..).partition(|(_, name)| removals.remove(name));
        self.replacements = replacements.len();
        self.renames = [replacements, additions].concat();
        self.removals.extend(removals);
    }

    /// The renames, in steps that must follow one another: replacements, other staged files, and final names.
    pub fn rename_steps(&self) -> [Vec<(PathBuf, PathBuf)>; 3] {
        let (replacements, rest) = self.renames.split_at(self.replacements.min(self.renames.len()));
        let (additions, final_names) = rest.iter().cloned().partition(|(from, _)| from.starts_with(JOB_DIRECTORY));
        [replacements.to_vec(), additions, final_names]
    }

    /// Fails unless the table's marker is the one before `next`, and each file is still staged or already renamed.
    /// A backup from just before the write has that marker too, and not the files.
    ///
    /// Returns the names in the `job_directory`.
    pub fn check_turn(
        &self,
        table: TableDirectory,
        job_directory: &Path,
        next: &CommitMarker,
    ) -> io::Result<Vec<String>> {
        let names = table.names_in(job_directory)?;
        let is_its_turn = match marker::read(table, job_directory, &names)? {
            Some(found) => found.marker.is_followed_by(next),
            None => next.writes == 1,
        };
        if !is_its_turn {
            return Err(lost(table));
        }
        let present: HashSet<&String> = names.iter().collect();
        for (staged, name) in self.renames.iter().filter(|(_, name)| table.can_hold(name)) {
            let Some(&size) = self.sizes.get(staged) else { continue };
            if staged.strip_prefix(job_directory).is_ok_and(|staged| present.contains(&key(staged))) {
                continue;
            }
            let final_name = self.renames.iter().find(|(from, _)| from == name).map_or(name, |(_, to)| to);
            if table.size(name)? != Some(size) && table.size(final_name)? != Some(size) {
                return Err(lost(table));
            }
        }
        Ok(names)
    }
}
