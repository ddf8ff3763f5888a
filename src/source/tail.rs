//! Files that are still being written, in a place that may gain more.

use std::collections::HashMap;
use std::fs::File;
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, Instant};

use notify::{RecursiveMode, Watcher};
use tokio::sync::Notify;

use super::files::Compression;
use super::listing::{fixed_part, list_present};
use super::rotation::Marks;
use super::{Chunk, Ending, Event, FileEntry, InputId, Outlet, files};
use crate::Result;

/// How often to look when the system reports nothing, as on a network drive.
const POLL: Duration = Duration::from_millis(500);

/// How long a file that was renamed away is still read, for a writer that has yet to reopen.
const AFTER_RENAME: Duration = Duration::from_secs(30);

/// The most files kept open. Others are opened when they grow.
const OPEN_FILES: usize = 128;

/// How far a skipped file is searched for its header, and for the start of its last line.
const SKIP_WINDOW: u64 = 256 << 10;

type Identity = (u64, u64);

struct Tailed {
    input: InputId,
    entry: FileEntry,
    file: Option<Arc<File>>,
    offset: u64,
    /// Whether what it holds at first is to be skipped.
    skips: bool,
    /// For a file that is not plain, how many bytes it has given.
    decoded: u64,
    marks: Marks,
    /// A compressed copy of it, which takes its place when it goes.
    copy: Option<Identity>,
    /// Whether the file may have changed since it was last read.
    stale: bool,
    /// Since when it has been both gone from the listing and unchanged.
    gone_since: Option<Instant>,
}

pub async fn follow(pattern: String, outlet: Outlet) -> Result<()> {
    let changed = Arc::new(Notify::new());
    let mut watcher = None;
    let mut tailed: HashMap<Identity, Tailed> = HashMap::new();
    let mut first_look = true;
    loop {
        watcher = watcher.or_else(|| watch(&pattern, changed.clone()));
        let started = Instant::now();
        let listed = list_present(&pattern)?;
        let listing_time = started.elapsed();
        if first_look && listed.is_empty() {
            tracing::info!("waiting for a file at {pattern}");
        }
        for file in tailed.values_mut() {
            file.gone_since.get_or_insert(started);
        }
        let mut unknown = Vec::new();
        for entry in listed {
            match tailed.get_mut(&entry.identity) {
                Some(file) => {
                    file.gone_since = None;
                    file.update(entry);
                }
                None => unknown.push(entry),
            }
        }
        for entry in unknown {
            if tailed.contains_key(&entry.identity) || !first_look && is_copy(&entry, &mut tailed).await? {
                continue;
            }
            let input = outlet.open(&entry.name).await?;
            let file = Tailed {
                input,
                entry,
                file: None,
                offset: 0,
                skips: first_look && outlet.reading.from_end,
                decoded: 0,
                marks: Marks::default(),
                copy: None,
                stale: true,
                gone_since: None,
            };
            tailed.insert(file.entry.identity, file);
        }
        first_look = false;
        read_changes(&mut tailed, &outlet).await?;

        // A large directory is listed less often, so that an idle job stays idle.
        let _ = tokio::time::timeout(POLL.max(200 * listing_time), changed.notified()).await;
        if listing_time > Duration::from_millis(1) {
            tokio::time::sleep(2 * listing_time).await;
        }
    }
}

/// Whether `entry` is, or may prove to be, a tailed file in compressed form. It goes on where that one was.
async fn is_copy(entry: &FileEntry, tailed: &mut HashMap<Identity, Tailed>) -> Result<bool> {
    let extension = Compression::of(&entry.name).extension();
    if extension.is_empty() {
        return Ok(false);
    }
    let stem = &entry.name[..entry.name.len() - extension.len()];
    let may_be_original = |file: &&mut Tailed| {
        file.decoded == 0 && file.offset > 0 && (file.gone_since.is_some() || *file.entry.name == *stem)
    };
    let (mut original, mut is_open_question) = (None, false);
    for file in tailed.values_mut().filter(may_be_original) {
        let (marks, copy) = (file.marks.clone(), entry.clone());
        match file.copy == Some(entry.identity) {
            true => {}
            false => match tokio::task::spawn_blocking(move || marks.fit_compressed(&copy)).await? {
                Some(true) => file.copy = Some(entry.identity),
                Some(false) => continue,
                None => {
                    is_open_question = true;
                    continue;
                }
            },
        }
        original = Some((file.entry.identity, file.gone_since.is_some()));
        break;
    }
    if let Some((identity, true)) = original
        && let Some(file) = tailed.remove(&identity)
    {
        let (entry, marks) = (entry.clone(), Marks::default());
        let read = Tailed { entry, marks, file: None, offset: 0, decoded: file.offset, ..file };
        tailed.insert(read.entry.identity, Tailed { stale: true, gone_since: None, copy: None, ..read });
    }
    Ok(original.is_some() || is_open_question)
}

/// Reads what is new, oldest input first, and ends the inputs that are over.
async fn read_changes(tailed: &mut HashMap<Identity, Tailed>, outlet: &Outlet) -> Result<()> {
    let mut open = tailed.values().filter(|file| file.file.is_some()).count();
    let mut due: Vec<_> = tailed.values_mut().filter(|file| file.stale || file.gone_since.is_some()).collect();
    due.sort_by_key(|file| file.input);
    let mut over = Vec::new();
    for file in due {
        if let (Some(_), Some(Ok(metadata))) = (file.gone_since, file.file.as_ref().map(|file| file.metadata())) {
            file.update(FileEntry::new(file.entry.path.clone(), &metadata));
        }
        if file.stale {
            let was_open = file.file.is_some();
            file.read(outlet).await?;
            file.gone_since = file.gone_since.map(|_| Instant::now());
            if !was_open {
                file.file.take_if(|_| open >= OPEN_FILES);
                open += usize::from(file.file.is_some());
            }
        }
        if file.gone_since.is_some_and(|since| since.elapsed() >= AFTER_RENAME) {
            outlet.send(Event::Ended(file.input, Ending::Complete)).await?;
            over.push(file.entry.identity);
        }
    }
    for identity in over {
        tailed.remove(&identity);
    }
    Ok(())
}

impl Tailed {
    fn update(&mut self, entry: FileEntry) {
        self.stale |= (entry.size, entry.modified) != (self.entry.size, self.entry.modified);
        self.entry = entry;
    }

    async fn read(&mut self, outlet: &Outlet) -> Result<()> {
        let Some(file) = self.handle().map_err(|error| self.entry.unreadable(error))? else { return Ok(()) };
        let size = self.entry.size;
        if size < self.offset || !self.marks.fit(&file) {
            tracing::info!("{} was rewritten; reading it from its start", self.entry.name);
            outlet.send(Event::Ended(self.input, Ending::Cut)).await?;
            (self.input, self.offset, self.decoded) = (outlet.open(&self.entry.name).await?, 0, 0);
        }
        self.marks = Marks::of(&file, size);
        let (is_plain, skips) = (self.entry.is_plain(&file, &outlet.reading), std::mem::take(&mut self.skips));
        if skips && is_plain {
            self.offset = self.skip(&file, outlet).await?;
        } else if skips {
            self.offset = size;
        }
        if is_plain {
            files::send_range(&file, &self.entry, self.offset..size, self.input, outlet).await?;
        } else if self.offset < size {
            self.decoded += files::send_decoded(&file, &self.entry, self.decoded, self.input, outlet).await?;
        }
        (self.offset, self.stale) = (size, false);
        outlet.send(Event::CaughtUp(self.input)).await
    }

    /// Shows the start of the file, where a header may be, and gives the end of its last whole line.
    async fn skip(&self, file: &Arc<File>, outlet: &Outlet) -> Result<u64> {
        let (size, window) = (self.entry.size, self.entry.size.min(SKIP_WINDOW));
        let last = Chunk::File(file.clone(), size - window..size).with_bytes(|bytes| memchr::memrchr(b'\n', bytes));
        let end = last
            .map_err(|error| self.entry.unreadable(error))?
            .map_or(size - window, |at| size - window + at as u64 + 1);
        outlet.send(Event::Skipped(self.input, Chunk::File(file.clone(), 0..end.min(SKIP_WINDOW)))).await?;
        tracing::info!("following {} from its end", self.entry.name);
        Ok(end)
    }

    /// The open file. `None` if its name has just gone to another; the next listing will tell.
    fn handle(&mut self) -> io::Result<Option<Arc<File>>> {
        if self.file.is_none() {
            let file = match File::open(&self.entry.path) {
                Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(None),
                file => file?,
            };
            let metadata = file.metadata()?;
            self.file = ((metadata.dev(), metadata.ino()) == self.entry.identity).then(|| Arc::new(file));
        }
        Ok(self.file.clone())
    }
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
