//! The files of a tailed location, told apart through renames, copies, truncation and compression.

use std::collections::{HashMap, HashSet};
use std::path::Path;
use std::sync::Arc;
use std::time::{Instant, SystemTime};

use super::neighbours::{Archives, Neighbours};
use super::rotation::{earlier_names, is_rotation_of, original_name};
use super::tailed_file::TailedFile;
use crate::connectors::file::entry::Identity;
use crate::connectors::source::{FileEntry, ReadOptions};
use crate::formats::Compression;

/// Matches each listing of a location with the files that are being read.
pub struct FileTracker {
    pub files: HashMap<Identity, TailedFile>,
    pub read_options: ReadOptions,
    pub archives: Archives,
}

/// A file that is none of those that are followed.
pub struct Newcomer {
    pub entry: FileEntry,
    /// Whether the location names it. If not, it is a rotation of a file that the location names.
    pub is_listed: bool,
    /// Whether it is a copy, all of whose rows have been read.
    pub is_spent: bool,
}

/// The files that a newcomer may be a copy of.
struct Known<'a> {
    /// By each name that they have, or had at the last look.
    by_name: HashMap<&'a str, Vec<Identity>>,
    lost: Vec<Identity>,
    /// The newcomers themselves.
    fresh: HashMap<Arc<str>, FileEntry>,
}

/// How a file stood at the last look.
struct Before {
    name: Arc<str>,
    modified: Option<SystemTime>,
}

impl FileTracker {
    /// Brings the files up to date with what the location has `listed`, and gives the new ones, rotations first.
    pub fn look(&mut self, listed: Vec<FileEntry>) -> Vec<Newcomer> {
        let mut neighbours = Neighbours::new(&listed, std::mem::take(&mut self.archives));
        let mut before = HashMap::new();
        let mut unknown = Vec::new();
        let unlisted: Vec<_> =
            self.files.keys().filter(|identity| !neighbours.listed.contains(identity)).copied().collect();
        for identity in unlisted {
            let Some(file) = self.files.get_mut(&identity) else { continue };
            before.insert(identity, Before { name: file.entry.name.clone(), modified: file.entry.modified });
            file.unlisted_since.get_or_insert_with(Instant::now);
            file.is_awaited = false;
            self.locate(identity, &mut neighbours, &mut before);
        }
        for entry in listed {
            if let Some(file) = self.files.get_mut(&entry.identity) {
                file.unlisted_since = None;
                file.is_lost = false;
                file.was_searched_for = false;
                file.was_missed = false;
            }
            unknown.extend(self.recognise(entry, &mut before));
        }
        self.search_archives(&mut neighbours, &mut before);
        let mut newcomers = self.rotations(&before, &mut neighbours);
        newcomers.extend(unknown.into_iter().map(|entry| Newcomer { entry, is_listed: true, is_spent: false }));
        self.archives = neighbours.archives;
        self.without_copies(newcomers, &before)
    }

    /// Finds a file that the location no longer names among its neighbours, or else notes that it is lost.
    fn locate(&mut self, identity: Identity, neighbours: &mut Neighbours, before: &mut HashMap<Identity, Before>) {
        let Some(file) = self.files.get_mut(&identity) else { return };
        let here = file.entry.path.metadata().map(|metadata| file.entry.refreshed(&metadata));
        let here = here.ok().filter(|entry| entry.identity == identity);
        let found = here.or_else(|| neighbours.of(&file.entry).get(&identity).cloned());
        file.is_lost = found.is_none();
        if let Some(entry) = found {
            self.recognise(entry, before);
        }
    }

    /// Looks in other directories for the files that may have been rotated since the last look.
    fn search_archives(&mut self, neighbours: &mut Neighbours, before: &mut HashMap<Identity, Before>) {
        let changed: Vec<Identity> = before.keys().copied().collect();
        for identity in changed {
            let Some(file) = self.files.get_mut(&identity) else { continue };
            if file.is_lost && !file.was_searched_for {
                // Where files are removed once they are read, a search for each would be wasted.
                let has_successor = Path::new(original_name(&file.entry.name)).exists();
                if has_successor || self.read_options.is_once || neighbours.listed.is_empty() {
                    file.was_searched_for = true;
                    neighbours.find_archive(file, &self.read_options);
                    self.locate(identity, neighbours, before);
                }
            } else if file.is_too_short_to_identify() && file.unlisted_since.is_none() {
                // So short a file still fits its fingerprint after a rotation by copy and truncate, so look for a copy.
                neighbours.find_archive(file, &self.read_options);
            }
        }
    }

    /// Updates the file that `entry` is, and notes how it stood `before`. Gives the entry back if it is another.
    fn recognise(&mut self, entry: FileEntry, before: &mut HashMap<Identity, Before>) -> Option<FileEntry> {
        let Some(file) = self.files.get_mut(&entry.identity) else { return Some(entry) };
        if !file.stale && entry == file.entry {
            return None;
        }
        let stood = Before { name: file.entry.name.clone(), modified: file.entry.modified };
        if !file.has_changed(&entry) || file.is_start_of(&entry, &self.read_options) != Some(false) {
            before.insert(entry.identity, stood);
            file.update(entry);
            return None;
        }
        let mut file = self.files.remove(&entry.identity)?;
        file.was_cut_short = file.has_unread_bytes();
        file.is_rewritten = true;
        file.is_lost = true;
        file.stale = false;
        file.file = None;
        file.entry.identity = Identity::of_lost(file.input);
        file.unlisted_since = Some(Instant::now());
        before.insert(file.entry.identity, stood);
        self.files.insert(file.entry.identity, file);
        Some(entry)
    }

    /// The unlisted files that a rotation may have made since the last look, oldest first. A file that matters only
    /// because a lost file may go on in it is marked as [spent](Newcomer::is_spent).
    fn rotations(&self, before: &HashMap<Identity, Before>, neighbours: &mut Neighbours) -> Vec<Newcomer> {
        if before.is_empty() {
            return Vec::new();
        }
        let in_place = self.files.values().filter(|file| file.unlisted_since.is_none() && !file.is_lost);
        let in_place: HashSet<&str> = in_place.map(|file| &*file.entry.name).collect();
        let mut found = HashMap::<Identity, Newcomer>::new();
        for (file, stood) in before.iter().filter_map(|(identity, stood)| Some((self.files.get(identity)?, stood))) {
            let original = original_name(&stood.name);
            // A file that held no more than a header fits its fingerprint even after it has been truncated.
            let may_have_rotated =
                !in_place.contains(original) || file.is_too_short_to_identify() && *file.entry.name == *original;
            if !may_have_rotated && !file.is_lost {
                continue;
            }
            for entry in neighbours.of(&file.entry).values().filter(|it| !self.files.contains_key(&it.identity)) {
                let is_later = may_have_rotated
                    && is_rotation_of(&entry.name, original)
                    && stood.modified.is_some_and(|time| entry.modified > Some(time));
                let may_be_it = file.is_lost
                    && (!file.is_too_short_to_identify() || entry.modified >= stood.modified)
                    && earlier_names(&entry.name).any(|name| name == *stood.name || name == original);
                if is_later || may_be_it {
                    let new = Newcomer { entry: entry.clone(), is_listed: false, is_spent: true };
                    found.entry(entry.identity).or_insert(new).is_spent &= !is_later;
                }
            }
        }
        let mut found: Vec<_> = found.into_values().collect();
        found.sort_by_key(|new| new.entry.modified);
        found
    }

    /// Lets each lost file go on in its copy, and leaves out the copies of files that are still in use.
    fn without_copies(&mut self, mut newcomers: Vec<Newcomer>, before: &HashMap<Identity, Before>) -> Vec<Newcomer> {
        if newcomers.is_empty() {
            return newcomers;
        }
        let mut by_name = HashMap::<&str, Vec<Identity>>::new();
        let mut lost = Vec::new();
        let names: Vec<_> =
            self.files.values().map(|file| (file.entry.identity, file.entry.name.clone(), file.is_lost)).collect();
        for (identity, name, is_lost) in &names {
            if let Some(stood) = before.get(identity)
                && stood.name != *name
            {
                by_name.entry(&*stood.name).or_default().push(*identity);
            }
            by_name.entry(&**name).or_default().push(*identity);
            if *is_lost {
                lost.push(*identity);
            }
        }
        let fresh: HashMap<Arc<str>, FileEntry> =
            newcomers.iter().map(|new| (new.entry.name.clone(), new.entry.clone())).collect();
        let known = Known { by_name, lost, fresh };
        newcomers.retain_mut(|new| self.is_new_input(new, &known));
        newcomers
    }

    /// Whether `new` becomes an input of its own. It does not if it is a copy, or if a lost file goes on in it.
    fn is_new_input(&mut self, new: &mut Newcomer, known: &Known) -> bool {
        let entry = new.entry.clone();
        let mut names: Vec<String> = earlier_names(&entry.name).collect();
        // The new file may be a rotated copy in a subdirectory, so its original is also sought one directory up.
        if let Some((directory, name)) = entry.path.parent().and_then(Path::parent).zip(entry.path.file_name()) {
            names.extend(earlier_names(&directory.join(name).to_string_lossy()));
        }
        let is_compressed = Compression::of(&entry.name) != Compression::None;
        let new_originals = || names.iter().filter_map(|name| known.fresh.get(name.as_str()));
        // The new file is a copy if it is another new file being compressed, or if that one has just gone.
        if new_originals().any(|original| (is_compressed && entry.is_start_of(original)) || !original.path.exists()) {
            return false;
        }
        let named = names.iter().filter_map(|name| known.by_name.get(name.as_str())).flatten();
        let replaced = known.by_name.get(&*entry.name).into_iter().flatten();
        let replaced = replaced.filter(|identity| self.files.get(identity).is_some_and(TailedFile::may_be_replaced));
        let mut originals: Vec<_> = named.chain(replaced).copied().collect();
        if is_compressed || !new.is_listed {
            originals.extend(&known.lost);
        }
        originals.sort_by_key(|identity| std::cmp::Reverse(self.files.get(identity).map(|file| file.sent)));
        match originals.into_iter().find_map(|identity| self.judge_against(identity, new)) {
            Some(is_taken_on) => is_taken_on,
            None if new_originals().any(|original| entry.is_start_of(original)) => {
                new.mark_as_copy(self.read_options.is_once)
            }
            None => !new.is_spent,
        }
    }

    /// Whether `new` becomes an input of its own. `None` if it is surely no copy of the file with this `identity`.
    fn judge_against(&mut self, identity: Identity, new: &mut Newcomer) -> Option<bool> {
        let file = self.files.get_mut(&identity)?;
        if !file.is_lost {
            return match file.is_copied_by(&new.entry, &self.read_options) {
                Some(true) => Some(new.mark_as_copy(self.read_options.is_once)),
                Some(false) => None,
                None => Some(false),
            };
        }
        match file.goes_on_in(&new.entry, &self.read_options) {
            Some(true) => self.move_file(identity, new.entry.clone(), new.is_listed),
            // The file grew between its copying and its truncation.
            Some(false) if file.copy == Some(new.entry.identity) => {
                new.is_spent = true;
                return Some(true);
            }
            Some(false) => return None,
            None => file.is_awaited = true,
        }
        Some(false)
    }

    fn move_file(&mut self, from: Identity, to: FileEntry, is_listed: bool) {
        if let Some(mut file) = self.files.remove(&from).map(|file| file.moved_to(to)) {
            file.unlisted_since = (!is_listed).then(Instant::now);
            self.files.insert(file.entry.identity, file);
        }
    }
}

impl Newcomer {
    /// Marks it as a copy whose rows have been read, and says whether to track it as such from now on. A copy that may
    /// still grow, or take its original's place, is judged again at the next look.
    fn mark_as_copy(&mut self, is_last_look: bool) -> bool {
        self.is_spent = true;
        let is_final = Compression::of(&self.entry.name) == Compression::None && self.entry.is_quiet();
        if (is_final || is_last_look) && self.is_listed {
            tracing::info!("{} is left unread, since by its name and its rows it is a copy", self.entry.name);
        }
        is_final
    }
}
