//! The second half of a job's write to files: what was staged takes its place, and the mark moves on.
//!
//! This is safe to do again after a crash. It is never done to a table that is not as the write left it.

use std::collections::{BTreeMap, HashSet};
use std::fs::File;
use std::io;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use super::commit::Journal;
use super::mark::{self, StoredMark};
use super::place::{Place, key};
use crate::Error;
use crate::checkpoint::START_OVER;
use crate::connectors::sink::streamed::{CommitMarker, Destination};
use crate::disk::{append_at, lock_directory, make_directory, parent, sync_directory, take_place, unless_absent};

/// The directory of a job's mark and its staged files.
pub const JOB_DIRECTORY: &str = "_weir-job";

/// For a table that is one file, this is there while a write is staged or half applied.
pub const APPLYING: &str = "applying";

/// How staged files take their places. Paths are from the table's directory.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Swap {
    pub removals: Vec<PathBuf>,
    pub renames: Vec<(PathBuf, PathBuf)>,
    /// The size of each staged file.
    #[serde(default)]
    pub sizes: BTreeMap<PathBuf, u64>,
    /// For one large file, where the staged bytes replace the rest of it.
    pub append_at: Option<u64>,
    /// For one file, the size that it is to have.
    #[serde(default)]
    pub file_size: Option<u64>,
}

/// The directory that `destination` is in or is, and from there the one for the mark and the staged files.
pub fn directories(destination: &Destination) -> (&Path, PathBuf) {
    match destination {
        Destination::File(path) => {
            (parent(path), format!("{JOB_DIRECTORY}-{}", path.file_name().unwrap_or_default().display()).into())
        }
        Destination::Directory(path) => (path, JOB_DIRECTORY.into()),
        Destination::Sqlite { .. } | Destination::Server(_) => (Path::new(""), PathBuf::new()),
    }
}

/// The error for a table that was deleted or replaced while its job ran.
pub fn lost(table: impl std::fmt::Display) -> io::Error {
    let error = Error::in_data(format!("{table} no longer holds what this job wrote"));
    io::Error::other(error.with_help(format!("put back what was lost; or {START_OVER}")))
}

impl Swap {
    /// Fails unless the table's mark is the one before `next`, and each file is still staged or already in place.
    /// A backup from just before the write has that mark too, and not the files.
    ///
    /// Gives the names in the job's `own` directory.
    pub fn check_turn(&self, place: Place, own: &Path, next: &CommitMarker) -> io::Result<Vec<String>> {
        let names = place.names_in(own)?;
        let is_its_turn = match mark::read(place, own, &names)? {
            Some(found) => found.mark.job == next.job && found.mark.writes + 1 == next.writes,
            None => next.writes == 1,
        };
        if !is_its_turn {
            return Err(lost(place));
        }
        let present: HashSet<&String> = names.iter().collect();
        for (staged, name) in self.renames.iter().filter(|(_, name)| place.can_hold(name)) {
            let Some(&size) = self.sizes.get(staged) else { continue };
            if staged.strip_prefix(own).is_ok_and(|staged| present.contains(&key(staged))) {
                continue;
            }
            let finished = self.renames.iter().find(|(from, _)| from == name).map_or(name, |(_, to)| to);
            if place.size(name)? != Some(size) && place.size(finished)? != Some(size) {
                return Err(lost(place));
            }
        }
        Ok(names)
    }

    pub fn apply(&self, destination: &Destination, mark: &CommitMarker) -> io::Result<()> {
        let (root, own) = directories(destination);
        let place = Place::Disk(root);
        let present = self.check_turn(place, &own, mark)?;
        make_directory(&root.join(&own))?;
        let _lock = lock_directory(root)?;
        let Destination::File(path) = destination else {
            // Rows that have become final go from among the open ones first, so that none shows twice.
            Journal { renames: Vec::new(), removals: self.removals.clone() }.carry_out(root)?;
            Journal { renames: self.renames.clone(), removals: Vec::new() }.carry_out(root)?;
            return mark::write(place, &own, present, &StoredMark { mark: mark.clone(), size: None });
        };
        let staged = root.join(&own).join("0");
        match (self.append_at, unless_absent(File::open(&staged))?) {
            (Some(at), Some(mut bytes)) if path.metadata().is_ok_and(|it| it.len() >= at) => {
                append_at(path, at, &mut bytes)?;
            }
            (Some(_), _) => return Err(lost(path.display())),
            (None, _) => {
                unless_absent(take_place(&staged, path))?;
                sync_directory(root)?;
            }
        }
        let size = unless_absent(path.metadata())?.map(|metadata| metadata.len());
        if size.is_none() || self.file_size.is_some_and(|wanted| size != Some(wanted)) {
            return Err(lost(path.display()));
        }
        mark::write(place, &own, present, &StoredMark { mark: mark.clone(), size })?;
        place.remove(&own, ["0".to_owned(), APPLYING.to_owned()])
    }
}
