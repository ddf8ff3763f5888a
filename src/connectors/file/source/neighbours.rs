//! The files that a rotation may have made: those beside a followed file, and those in its archive.
//!
//! An archive is a directory that rotated files are moved to, as by logrotate's `olddir`. Its files are named as if
//! they had stayed beside their original, so the rest of tailing need not know of it.

use std::collections::{HashMap, HashSet};
use std::fs::{DirEntry, Metadata};
use std::path::{Path, PathBuf};

use super::rotation::{earlier_names, original_name};
use super::tailed_file::TailedFile;
use crate::connectors::file::entry::Identity;
use crate::connectors::source::{FileEntry, ReadOptions};

/// How many directories, and how many names in each, a search for an archive looks at.
const MAX_SEARCHED_DIRECTORIES: usize = 256;
const MAX_SEARCHED_NAMES: usize = 10_000;

/// For the directory of a followed file, its archive.
pub type Archives = HashMap<PathBuf, PathBuf>;

/// What one look has seen outside the location. Each directory is listed once.
pub struct Neighbours {
    /// The files of the location itself, which are nobody's neighbours.
    pub listed: HashSet<Identity>,
    pub archives: Archives,
    by_home: HashMap<PathBuf, HashMap<Identity, FileEntry>>,
    candidates: HashMap<PathBuf, Vec<Candidate>>,
}

/// A directory that may be an archive.
struct Candidate {
    directory: PathBuf,
    is_below_home: bool,
    /// Its files, by each name that they may be a rotation of.
    rotations: HashMap<String, Vec<FileEntry>>,
}

impl Neighbours {
    pub fn new(listed: &[FileEntry], archives: Archives) -> Self {
        let listed = listed.iter().map(|entry| entry.identity).collect();
        Self { listed, archives, by_home: HashMap::new(), candidates: HashMap::new() }
    }

    pub fn of(&mut self, entry: &FileEntry) -> &HashMap<Identity, FileEntry> {
        self.by_home.entry(home_of(entry)).or_insert_with_key(|home| {
            let beside = entries(home).filter_map(|found| file_entry(&found, home, home));
            let archived = self.archives.get(home).into_iter().flat_map(|archive| rotations_in(archive, home));
            let all = beside.chain(archived).filter(|it| !self.listed.contains(&it.identity));
            all.map(|it| (it.identity, it)).collect()
        })
    }

    /// Looks for the archive of `file` in the directories below and beside its own.
    ///
    /// One below need only hold a rotation's name. One beside may be another program's, so it must hold this very file.
    pub fn find_archive(&mut self, file: &TailedFile, read_options: &ReadOptions) {
        let home = home_of(&file.entry);
        let original = original_name(&file.entry.name);
        let is_archive = |candidate: &&Candidate| {
            let Some(rotations) = candidate.rotations.get(original) else { return false };
            let is_this_file = |entry: &FileEntry| {
                entry.identity == file.entry.identity
                    || (!file.is_too_short_to_identify() && file.goes_on_in(entry, read_options) == Some(true))
            };
            let has_own_original =
                Path::new(original).file_name().is_some_and(|it| candidate.directory.join(it).exists());
            (candidate.is_below_home && !has_own_original) || (file.is_lost && rotations.iter().any(is_this_file))
        };
        let candidates = self.candidates.entry(home.clone()).or_insert_with_key(|home| candidates(home));
        if let Some(archive) = candidates.iter().find(is_archive) {
            self.by_home.remove(&home);
            self.archives.insert(home, archive.directory.clone());
        }
    }
}

/// The directory that the name of `entry` is in. For an archived file, that is not where it lies.
fn home_of(entry: &FileEntry) -> PathBuf {
    let is_archived = entry.path.to_string_lossy() != *entry.name;
    let path = if is_archived { Path::new(&*entry.name) } else { entry.path.as_path() };
    path.with_file_name("")
}

fn entries(directory: &Path) -> impl Iterator<Item = DirEntry> + use<> {
    Path::new(".").join(directory).read_dir().into_iter().flatten().flatten()
}

/// The file `found` in `directory`, named as if it were in `home`.
fn file_entry(found: &DirEntry, directory: &Path, home: &Path) -> Option<FileEntry> {
    let metadata = found.metadata().ok().filter(Metadata::is_file)?;
    let mut entry = FileEntry::new(directory.join(found.file_name()), &metadata);
    entry.name = home.join(found.file_name()).to_string_lossy().into();
    Some(entry)
}

/// The files of `directory` that have the name of a rotation.
fn rotations_in(directory: &Path, home: &Path) -> Vec<FileEntry> {
    let is_rotation = |found: &DirEntry| earlier_names(&found.file_name().to_string_lossy()).next().is_some();
    let found = entries(directory).take(MAX_SEARCHED_NAMES).filter(is_rotation);
    found.filter_map(|found| file_entry(&found, directory, home)).collect()
}

fn candidates(home: &Path) -> Vec<Candidate> {
    let real_home = Path::new(".").join(home).canonicalize().ok();
    let mut candidates = Vec::new();
    for (parent, is_below_home) in [(home.to_owned(), true), (home.join(".."), false)] {
        let is_directory = |found: &DirEntry| {
            found.file_type().is_ok_and(|kind| kind.is_dir() || (kind.is_symlink() && found.path().is_dir()))
        };
        for found in entries(&parent).filter(is_directory).take(MAX_SEARCHED_DIRECTORIES) {
            let directory = parent.join(found.file_name());
            if directory.canonicalize().ok() == real_home {
                continue;
            }
            let mut rotations = HashMap::<String, Vec<FileEntry>>::new();
            for entry in rotations_in(&directory, home) {
                for name in earlier_names(&entry.name) {
                    rotations.entry(name).or_default().push(entry.clone());
                }
            }
            candidates.push(Candidate { directory, is_below_home, rotations });
        }
    }
    candidates
}
