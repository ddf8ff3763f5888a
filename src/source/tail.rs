//! Files that are still being written, in a place that may gain more.

use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};

use notify::{RecursiveMode, Watcher};
use tokio::sync::Notify;

use super::files::{Compression, Identity};
use super::listing::{fixed_part, is_replaceable_part, list_present};
use super::rotation::earlier_names;
use super::tailed::Tailed;
use super::{Ending, Event, FileEntry, InputId, Outlet, Position};
use crate::Result;
use crate::disk::parent;

/// How often to look when the system reports nothing, as on a network drive.
const POLL: Duration = Duration::from_millis(500);

/// How long a file that was renamed away is still read, for a writer that has yet to reopen.
const AFTER_RENAME: Duration = Duration::from_secs(30);

/// The most files kept open. Others are opened when they grow.
const OPEN_FILES: usize = 128;

struct Tail {
    outlet: Outlet,
    files: HashMap<Identity, Tailed>,
}

/// Follows the files of `pattern`, from the `known` positions of an earlier run. With `once`, it only catches up.
pub async fn follow(pattern: String, known: Vec<(InputId, Position)>, once: bool, outlet: Outlet) -> Result<()> {
    let restore = |(input, position): (InputId, Position)| (position.entry.identity, Tailed::restored(input, position));
    let mut tail = Tail { files: known.into_iter().map(restore).collect(), outlet };
    let (changed, mut watcher, mut first_look) = (Arc::new(Notify::new()), None, true);
    loop {
        watcher = watcher.or_else(|| (!once).then(|| watch(&pattern, changed.clone()))?);
        let started = Instant::now();
        let mut listed = list_present(&pattern)?;
        listed.retain(|entry| !is_replaceable_part(&entry.path));
        let listing_time = started.elapsed();
        if first_look && listed.is_empty() && !once {
            tracing::info!("waiting for a file at {pattern}");
        }
        let unknown = tail.recognise(listed);
        let unknown = tail.adopt_copies(unknown);
        let rotated = tail.seek_the_lost(&unknown);
        for (entry, is_listed, is_spent) in rotated.into_iter().chain(unknown.into_iter().map(|it| (it.0, true, it.1)))
        {
            if !tail.files.contains_key(&entry.identity) {
                let mut file = Tailed::new(tail.outlet.open(&entry.name).await?, entry);
                file.skips = is_spent || first_look && tail.outlet.reading.from_end;
                file.gone_since = (!is_listed).then_some(started);
                tail.files.insert(file.entry.identity, file);
            }
        }
        tail.read_changes(once).await?;
        if once {
            return Ok(());
        }
        first_look = false;

        // A large directory is listed less often, so that an idle job stays idle.
        let _ = tokio::time::timeout(POLL.max(200 * listing_time), changed.notified()).await;
        if listing_time > Duration::from_millis(1) {
            tokio::time::sleep(2 * listing_time).await;
        }
    }
}

impl Tail {
    /// Brings the files up to date with the listing, and gives the entries that are none of them.
    fn recognise(&mut self, listed: Vec<FileEntry>) -> Vec<FileEntry> {
        let (now, mut unknown) = (Instant::now(), Vec::new());
        for file in self.files.values_mut() {
            file.gone_since.get_or_insert(now);
        }
        for entry in listed {
            let Some(file) = self.files.get_mut(&entry.identity) else {
                unknown.push(entry);
                continue;
            };
            let has_changed = file.stale || (entry.size, entry.modified) != (file.entry.size, file.entry.modified);
            if !has_changed || file.is_start_of(&entry, &self.outlet.reading) != Some(false) {
                (file.gone_since, file.was_sought) = (None, false);
                file.update(entry);
            } else if let Some(mut file) = self.files.remove(&entry.identity) {
                tracing::info!("{} was rewritten; reading it from its start", entry.name);
                (file.is_rewritten, file.stale, file.file) = (true, false, None);
                file.entry.identity = Identity::of_lost(file.input);
                self.files.insert(file.entry.identity, file);
                unknown.push(entry);
            }
        }
        unknown
    }

    /// Lets each file that has gone go on in its copy. Gives the other entries, but for copies of files still
    /// in use, each with whether its rows have all been read already.
    fn adopt_copies(&mut self, unknown: Vec<FileEntry>) -> Vec<(FileEntry, bool)> {
        let (mut by_name, mut gone) = (HashMap::<Arc<str>, Vec<Identity>>::new(), Vec::new());
        for file in self.files.values().take_while(|_| !unknown.is_empty()).filter(|file| file.sent > 0) {
            by_name.entry(file.entry.name.clone()).or_default().push(file.entry.identity);
            gone.extend(file.gone_since.map(|_| file.entry.identity));
        }
        let is_new = |entry: FileEntry| {
            let is_compressed = Compression::of(&entry.name) != Compression::None;
            let named = earlier_names(&entry.name).chain([&*entry.name]).filter_map(|name| by_name.get(name)).flatten();
            let mut originals: Vec<_> = named.chain(gone.iter().take_while(|_| is_compressed)).collect();
            originals.sort_by_key(|identity| std::cmp::Reverse(self.files.get(identity).map(|file| file.sent)));
            for identity in originals {
                let Some(file) = self.files.get_mut(identity) else { continue };
                match file.gone_since {
                    // Renamed away, it lives on: what has its name now is another file.
                    Some(_) if file.entry.name == entry.name && file.lives_elsewhere() => {}
                    None => match file.is_copied_by(&entry, &self.outlet.reading) {
                        true => return None,
                        false => continue,
                    },
                    Some(_) => match file.is_start_of(&entry, &self.outlet.reading) {
                        Some(true) => {
                            self.move_file(*identity, entry, true);
                            return None;
                        }
                        Some(false) if file.copy == Some(entry.identity) => return Some((entry, true)),
                        Some(false) => {}
                        None => return None,
                    },
                }
            }
            Some((entry, false))
        };
        unknown.into_iter().filter_map(is_new).collect()
    }

    fn move_file(&mut self, from: Identity, to: FileEntry, is_listed: bool) {
        if let Some(mut file) = self.files.remove(&from).map(|file| file.moved_to(to)) {
            file.gone_since = (!is_listed).then(Instant::now);
            self.files.insert(file.entry.identity, file);
        }
    }

    /// Looks beside each file that is out of reach for what it has become. Gives the later rotations of it,
    /// which came and went unseen, oldest first.
    fn seek_the_lost(&mut self, unknown: &[(FileEntry, bool)]) -> Vec<(FileEntry, bool, bool)> {
        let lost = self.files.values().filter(|file| !file.was_sought && file.is_out_of_reach());
        let lost: Vec<Identity> = lost.map(|file| file.entry.identity).collect();
        let listed: std::collections::HashSet<_> =
            unknown.iter().take_while(|_| !lost.is_empty()).map(|it| it.0.identity).collect();
        let (mut directories, mut unseen) = (HashMap::<PathBuf, Vec<FileEntry>>::new(), Vec::new());
        for identity in lost {
            let Some(directory) = self.files.get(&identity).map(|file| file.entry.path.with_file_name("")) else {
                continue;
            };
            let others = directories.entry(directory).or_insert_with_key(|directory| {
                let is_other = |entry: &FileEntry| {
                    !listed.contains(&entry.identity)
                        && self.files.get(&entry.identity).is_none_or(|it| it.gone_since.is_some())
                };
                files_in(directory).filter(is_other).collect()
            });
            let Some(file) = self.files.get_mut(&identity) else { continue };
            file.was_sought = true;
            let name = file.entry.name.clone();
            let is_rotation = |entry: &FileEntry| {
                earlier_names(&entry.name).any(|it| *it == *name || earlier_names(&name).any(|own| own == it))
            };
            let is_it = |entry: &&FileEntry| {
                (entry.identity == identity || file.sent > 0 && is_rotation(entry))
                    && file.is_start_of(entry, &self.outlet.reading) == Some(true)
            };
            let found = others.iter().find(is_it).cloned();
            let since = found.as_ref().unwrap_or(&file.entry).modified;
            if file.file.is_none() && earlier_names(&name).next().is_none() && (found.is_some() || !file.is_rewritten) {
                unseen.extend(others.iter().filter(|entry| is_rotation(entry) && entry.modified > since).cloned());
            }
            match found {
                Some(entry) if entry.identity == identity || !self.files.contains_key(&entry.identity) => {
                    self.move_file(identity, entry, false);
                }
                _ => {}
            }
        }
        unseen.sort_by_key(|entry| entry.modified);
        unseen.into_iter().map(|entry| (entry, false, false)).collect()
    }

    /// Reads what is new, oldest input first, and ends the inputs that are over.
    async fn read_changes(&mut self, once: bool) -> Result<()> {
        let mut open = self.files.values().filter(|file| file.file.is_some()).count();
        let mut due: Vec<_> = self.files.values_mut().filter(|file| file.stale || file.gone_since.is_some()).collect();
        due.sort_by_key(|file| file.input);
        // All are announced first, so that an unread file holds event time back.
        for file in &mut due {
            if let (Some(_), Some(Ok(metadata))) = (file.gone_since, file.file.as_ref().map(|file| file.metadata())) {
                file.update(FileEntry::new(file.entry.path.clone(), &metadata));
            }
            if file.stale || file.is_rewritten {
                self.outlet.send(Event::Behind(file.input, Box::new(file.entry.clone()))).await?;
            }
        }
        let mut over = Vec::new();
        for file in due {
            if file.stale {
                let was_open = file.file.is_some();
                file.read(&self.outlet).await?;
                file.gone_since = file.gone_since.map(|_| Instant::now()).filter(|_| !file.stale).or(file.gone_since);
                if !was_open {
                    file.file.take_if(|_| open >= OPEN_FILES && file.gone_since.is_none());
                    open += usize::from(file.file.is_some());
                }
            }
            let is_old =
                || file.entry.modified.and_then(|time| time.elapsed().ok()).is_some_and(|age| age >= AFTER_RENAME);
            let is_over = |since: Instant| since.elapsed() >= AFTER_RENAME || once && (file.file.is_none() || is_old());
            if file.is_rewritten || file.gone_since.is_some_and(is_over) {
                let ending = if file.is_rewritten || file.stale { Ending::Cut } else { Ending::Complete };
                self.outlet.send(Event::Ended(file.input, ending)).await?;
                over.push(file.entry.identity);
            }
        }
        for identity in over {
            self.files.remove(&identity);
        }
        Ok(())
    }
}

impl Tailed {
    /// Whether it is still a file, under a name that the listing does not have.
    fn lives_elsewhere(&self) -> bool {
        match self.file {
            Some(_) => !self.is_out_of_reach(),
            None if self.is_rewritten || super::listing::is_own_part(&self.entry.path) => false,
            None => files_in(&self.entry.path.with_file_name("")).any(|entry| entry.identity == self.entry.identity),
        }
    }
}

/// The files in `directory`, which may be empty for the working one.
fn files_in(directory: &Path) -> impl Iterator<Item = FileEntry> {
    let entries = parent(&directory.join("file")).read_dir().into_iter().flatten().flatten();
    entries.filter_map(move |entry| {
        let metadata = entry.metadata().ok().filter(std::fs::Metadata::is_file)?;
        Some(FileEntry::new(directory.join(entry.file_name()), &metadata))
    })
}

/// Asks the system to report changes. Without that, polling still finds them.
fn watch(pattern: &str, changed: Arc<Notify>) -> Option<impl Watcher + use<>> {
    let mut watcher = notify::recommended_watcher(move |event: notify::Result<notify::Event>| {
        if event.is_ok_and(|event| !event.kind.is_access()) {
            changed.notify_one();
        }
    })
    .ok()?;
    let fixed = Path::new(".").join(fixed_part(pattern));
    match fixed.is_dir() {
        true if Path::new(pattern).is_dir() => watcher.watch(&fixed, RecursiveMode::Recursive).ok()?,
        true => watcher.watch(&fixed, RecursiveMode::NonRecursive).ok()?,
        false if fixed.exists() => watcher.watch(fixed.parent()?, RecursiveMode::NonRecursive).ok()?,
        false => return None,
    }
    Some(watcher)
}
