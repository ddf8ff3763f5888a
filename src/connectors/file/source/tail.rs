//! Files that are still being written, in a place that may gain more.

use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, Instant};

use notify::{RecursiveMode, Watcher};
use tokio::sync::Notify;

use super::heads::{DueFile, send_heads};
use super::rotation::original_name;
use super::tailed_file::TailedFile;
use super::tracker::{FileTracker, Newcomer};
use crate::connectors::file::listing::{fixed_part, is_replaceable_part, list_present};
use crate::connectors::source::{Ending, Event, FileEntry, FilePosition, InputFailure, InputId, SourceOutput};
use crate::{Error, Result};

/// How often to look when the system reports nothing, as on a network drive.
const POLL: Duration = Duration::from_millis(500);

/// How long a file that was renamed away is kept open, for a writer that has yet to reopen.
pub const AFTER_RENAME: Duration = Duration::from_secs(30);

/// How long the copy of a truncated file is looked for: a listing misses a file that is just being compressed.
const AFTER_REWRITE: Duration = Duration::from_secs(1);

/// The most files kept open. Others are opened when they grow.
const MAX_OPEN_FILES: usize = 128;

/// How often a run that only catches up looks again, when files are rotated under it.
const MAX_CATCH_UP_LOOKS: usize = 10;

/// Follows the files of `pattern`, from the `known` positions of an earlier run. With `once`, it only catches up.
pub async fn follow(
    pattern: String,
    known: Vec<(InputId, FilePosition)>,
    once: bool,
    output: SourceOutput,
) -> Result<()> {
    let restore =
        |(input, position): (InputId, FilePosition)| (position.entry.identity, TailedFile::restored(input, position));
    let mut tracker = FileTracker {
        files: known.into_iter().map(restore).collect(),
        read_options: output.read_options.clone(),
        archives: Default::default(),
    };
    let changed = Arc::new(Notify::new());
    let mut watcher = None;
    let mut first_look = true;
    let mut looks = 0;
    loop {
        if watcher.is_none() && !once {
            watcher = watch(&pattern, changed.clone());
        }
        let started = Instant::now();
        let mut listed = if first_look { list_present(&pattern)? } else { list_patiently(&pattern, once).await? };
        listed.retain(|entry| !is_replaceable_part(&entry.path));
        let is_empty = listed.is_empty();
        if first_look && is_empty {
            tracing::info!("{} at {pattern}", if once { "there is no file" } else { "waiting for a file" });
        }
        let newcomers = tracker.look(listed);
        let listing_time = started.elapsed();
        for Newcomer { entry, is_listed, is_spent } in newcomers {
            if !tracker.files.contains_key(&entry.identity) {
                let mut file = TailedFile::new(output.open(&entry.name).await?, entry);
                file.skips = is_spent || first_look && output.read_options.from_end;
                file.unlisted_since = (!is_listed).then_some(started);
                tracker.files.insert(file.entry.identity, file);
            }
        }
        report_the_missing(&mut tracker, first_look);
        read_changes(&mut tracker, &output).await?;
        end_the_unlisted(&mut tracker, once, is_empty, &output).await?;
        if std::mem::take(&mut first_look) {
            output.send(Event::CaughtUp(InputId::ALL)).await?;
        }
        if once {
            looks += 1;
            let was_interrupted = |file: &TailedFile| file.stale && !file.is_lost && !file.is_unavailable;
            if looks < MAX_CATCH_UP_LOOKS && tracker.files.values().any(was_interrupted) {
                continue;
            }
            return Ok(());
        }

        // A large directory is listed less often, so that an idle job stays idle.
        let _ = tokio::time::timeout(POLL.max(200 * listing_time), changed.notified()).await;
        if listing_time > Duration::from_millis(1) {
            tokio::time::sleep(2 * listing_time).await;
        }
    }
}

/// Lists a location that could be listed before. Unless this is to happen only `once`, it waits out a failure.
async fn list_patiently(pattern: &str, once: bool) -> Result<Vec<FileEntry>> {
    let mut has_warned = false;
    loop {
        match list_present(pattern) {
            Err(error) if !once => {
                if !std::mem::replace(&mut has_warned, true) {
                    tracing::warn!("{}; trying again", error.message());
                }
                tokio::time::sleep(POLL).await;
            }
            listed => return listed,
        }
    }
}

/// Tells of the files that went while they were not open, since they may have gained rows before that.
fn report_the_missing(tracker: &mut FileTracker, first_look: bool) {
    let mut removed = Vec::new();
    for file in tracker.files.values_mut().filter(|file| file.is_lost && file.file.is_none()) {
        let name = file.entry.name.clone();
        // A rotation that has aged out had stopped growing, and a file with no time of change is long gone.
        let is_news = original_name(&name) == &*name && file.entry.modified.is_some();
        if !is_news || file.is_rewritten || file.is_awaited || std::mem::replace(&mut file.was_missed, true) {
            continue;
        }
        if Path::new(&*name).exists() {
            tracing::warn!(
                "{name} is another file now, and is read from its start; the one before cannot be found, so what it \
                 gained after it was last read is lost"
            );
        } else if first_look {
            removed.push(name);
        }
    }
    if let Some(name) = removed.iter().min() {
        let others = if removed.len() > 1 { format!(" and {} more", removed.len() - 1) } else { String::new() };
        tracing::warn!("{name}{others} went since the last run; any rows that were added meanwhile are not read");
    }
}

/// Reads what is new, oldest input first.
async fn read_changes(tracker: &mut FileTracker, output: &SourceOutput) -> Result<()> {
    let mut open = tracker.files.values().filter(|file| file.file.is_some()).count();
    let mut due: Vec<_> = tracker.files.values_mut().filter(|file| file.stale || file.is_lost).collect();
    due.sort_by_key(|file| file.input);
    // All are announced first, so that an unread file holds event time back.
    for file in &mut due {
        if file.is_lost
            && let Some(Ok(metadata)) = file.file.as_ref().map(|file| file.metadata())
        {
            file.update(file.entry.refreshed(&metadata));
        }
        if (file.stale && !file.is_unavailable) || file.is_rewritten {
            output.send(Event::Behind(file.input, Box::new(file.entry.clone()))).await?;
        }
    }
    let to_be_read = due.iter().filter(|file| file.stale && !file.is_unavailable && !file.skips);
    let to_be_read =
        to_be_read.map(|file| DueFile { input: file.input, entry: &file.entry, sent: file.sent }).collect();
    send_heads(to_be_read, output).await?;
    for file in due.into_iter().filter(|file| file.stale) {
        let was_open = file.file.is_some();
        file.read(output).await?;
        if !file.stale {
            if file.unlisted_since.is_some() {
                file.unlisted_since = Some(Instant::now());
            }
            file.has_ended_for_now = false;
        }
        if !was_open {
            if open >= MAX_OPEN_FILES {
                file.file = None;
            }
            open += usize::from(file.file.is_some());
        }
    }
    Ok(())
}

/// Ends the inputs that are over. A rotated file is remembered for as long as it is there, so that it is never
/// taken for a new one; and so is every file while the location `is_empty`, as it is when a drive is away.
async fn end_the_unlisted(tracker: &mut FileTracker, once: bool, is_empty: bool, output: &SourceOutput) -> Result<()> {
    let mut over = Vec::new();
    for file in tracker.files.values_mut() {
        let grace = if file.is_rewritten { AFTER_REWRITE } else { AFTER_RENAME };
        let is_quiet = |since: Instant| since.elapsed() >= grace || once && (file.is_lost || file.entry.is_quiet());
        if file.is_awaited || !file.unlisted_since.is_some_and(is_quiet) {
            continue;
        }
        if file.is_rewritten {
            tracing::warn!(
                "{} was rewritten, and is read from its start; what it gained just before may be lost",
                file.entry.name
            );
        }
        let is_rotated = !file.is_lost && original_name(&file.entry.name) != &*file.entry.name;
        if file.is_rewritten || !is_rotated && !is_empty {
            if file.was_cut_short || (file.is_lost && file.has_unread_bytes()) {
                let cause = Error::in_data(format!("{} went before all of it was read", file.entry.name));
                output.send(Event::Failed(file.input, InputFailure::Lost, cause)).await?;
            }
            let ending = if file.is_rewritten || file.stale { Ending::CutOff } else { Ending::Complete };
            output.send(Event::Ended(file.input, ending)).await?;
            over.push(file.entry.identity);
        } else if !std::mem::replace(&mut file.has_ended_for_now, true) {
            file.file = None;
            if file.is_lost {
                file.entry.modified = None;
                output.send(Event::Behind(file.input, Box::new(file.entry.clone()))).await?;
            }
            output.send(Event::Ended(file.input, Ending::ForNow)).await?;
        }
    }
    for identity in over {
        tracker.files.remove(&identity);
    }
    Ok(())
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
    if fixed.is_dir() {
        let mode = if Path::new(pattern).is_dir() { RecursiveMode::Recursive } else { RecursiveMode::NonRecursive };
        watcher.watch(&fixed, mode).ok()?;
    } else if fixed.exists() {
        watcher.watch(fixed.parent()?, RecursiveMode::NonRecursive).ok()?;
    } else {
        return None;
    }
    Some(watcher)
}
