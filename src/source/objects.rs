//! Files in an object store or on a web server: listed, read, and watched for more.

use std::collections::BTreeMap;
use std::io::{self, Read};
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::chunk::{pump, send_lines};
use super::listing::{is_left_out, is_replaceable_part};
use super::{Chunk, Ending, Event, FileEntry, InputId, Marks, Outlet, Position, Reading};
use crate::remote::{Address, Download, is_gone};
use crate::{Error, Result};

/// How often a prefix is listed, at most.
const POLL: Duration = Duration::from_secs(1);

/// How many objects are asked for before their turn.
pub const AHEAD: usize = 8;

/// The files at `address`, by name.
pub fn list(address: &Address) -> Result<Vec<FileEntry>> {
    let (url, mut objects) = (address.to_string(), address.objects()?);
    if address.family() != "http" {
        let wildcard = url.find(['*', '?', '[']);
        let root = wildcard.map_or(url.len(), |at| url[..at].rfind('/').unwrap_or(0));
        let pattern =
            glob::Pattern::new(url.trim_end_matches('/')).map_err(|error| Error::new(format!("`{url}`: {error}")))?;
        let options = glob::MatchOptions { require_literal_separator: true, ..Default::default() };
        let matches = |name: &str| {
            name.match_indices('/').map(|(at, _)| &name[..at]).chain([name]).any(|it| pattern.matches_with(it, options))
        };
        objects.retain(|it| {
            !it.name.get(root..).unwrap_or_default().split('/').any(is_left_out)
                && (wildcard.is_none() || matches(&it.name))
        });
    }
    objects.sort_by(|a, b| a.name.cmp(&b.name));
    Ok(objects.into_iter().map(FileEntry::of_object).collect())
}

/// The start of an object's download, unless only parts of it will be needed.
pub fn begin(entry: &FileEntry, reading: &Reading) -> Option<Download> {
    entry.object.clone().filter(|_| reading.pieces.is_none()).map(Download::start)
}

/// Gives `send` the chunks of an object, less the `sent` bytes that it gave before.
fn chunks(
    entry: &FileEntry,
    download: Option<Download>,
    sent: u64,
    reading: &Reading,
    send: &dyn Fn(Chunk) -> io::Result<()>,
) -> io::Result<()> {
    match (download, &reading.pieces) {
        (Some(download), _) => {
            let mut text = reading.coding.open(download, &entry.name)?;
            io::copy(&mut text.by_ref().take(sent), &mut io::sink())?;
            send_lines(text, reading.cut.clone(), send).map_err(super::files::explain_cut)?.map_or(Ok(()), send)
        }
        (None, Some(pieces)) => super::files::after(pieces(entry)?, sent).try_for_each(send),
        (None, None) => Ok(()),
    }
}

pub async fn read(entry: &FileEntry, download: Option<Download>, input: InputId, outlet: &Outlet) -> Result<()> {
    let (own, reading) = (entry.clone(), outlet.reading.clone());
    pump(move |send| chunks(&own, download, 0, &reading, send), &entry.name, input, outlet).await.map(drop)
}

/// Follows the objects at `address`, from the `known` positions of an earlier run. With `once`, it only catches up.
pub async fn watch(address: Address, known: Vec<(InputId, Position)>, once: bool, outlet: Outlet) -> Result<()> {
    let mut known: BTreeMap<_, _> = known.into_iter().map(|it| (it.1.entry.name.clone(), it)).collect();
    let (mut first_look, mut is_failing) = (true, false);
    loop {
        let (started, own) = (Instant::now(), address.clone());
        let listed = tokio::task::spawn_blocking(move || list(&own)).await?;
        let listing_time = started.elapsed();
        let caught_up = match listed {
            Ok(listed) => look(listed, &mut known, first_look && outlet.reading.from_end, &outlet).await,
            Err(error) if first_look => return Err(error),
            Err(error) => Err(error),
        };
        match caught_up {
            Ok(false) => continue,
            Ok(true) => is_failing = false,
            Err(error) if once || first_look || error.is_interrupted() => return Err(error),
            Err(_) if is_failing => {}
            Err(error) => {
                tracing::warn!("{}; trying again", error.message());
                is_failing = true;
            }
        }
        if std::mem::take(&mut first_look) {
            outlet.send(Event::CaughtUp(InputId::ALL)).await?;
        }
        if once {
            return Ok(());
        }
        tokio::time::sleep(POLL.max(10 * listing_time)).await;
    }
}

/// Reads what is new among the `listed` objects. Says whether that was all, and none was replaced meanwhile.
async fn look(
    mut listed: Vec<FileEntry>,
    known: &mut BTreeMap<Arc<str>, (InputId, Position)>,
    skips: bool,
    outlet: &Outlet,
) -> Result<bool> {
    let is_listed = |name: &Arc<str>| listed.is_empty() || listed.binary_search_by(|it| it.name.cmp(name)).is_ok();
    for (_, (input, _)) in known.extract_if(.., |name, _| !is_listed(name)).collect::<Vec<_>>() {
        outlet.send(Event::Ended(input, Ending::Complete)).await?;
    }
    let is_read = |it: &FileEntry| {
        known
            .get(&it.name)
            .is_some_and(|(_, at)| at.is_read && (at.entry.identity, at.entry.size) == (it.identity, it.size))
    };
    listed.retain(|entry| !is_replaceable_part(&entry.path) && !is_read(entry));
    // All are announced first, so that an unread object holds event time back.
    for entry in &listed {
        if let Some((input, position)) = known.get(&entry.name).filter(|(_, it)| it.entry.identity != entry.identity) {
            let (marks, own, reading) = (position.marks.clone(), entry.clone(), outlet.reading.clone());
            let goes_on = move || {
                Ok(marks.length == 0 || (reading.pieces.is_none() && marks.are_start_of(&own, reading.coding)?))
            };
            match tokio::task::spawn_blocking(goes_on).await? {
                Ok(true) => {}
                Ok(false) => {
                    tracing::warn!("{} was replaced, and is read from its start", entry.name);
                    outlet.send(Event::Ended(*input, Ending::Complete)).await?;
                    known.remove(&entry.name);
                }
                Err(error) => return if is_gone(&error) { Ok(false) } else { Err(entry.unreadable(error)) },
            }
        }
        let (input, marks) = match known.remove(&entry.name) {
            Some((input, position)) => (input, position.marks),
            None => (outlet.open(&entry.name).await?, Marks::default()),
        };
        known.insert(entry.name.clone(), (input, Position { entry: entry.clone(), is_read: false, marks }));
        outlet.send(Event::Behind(input, Box::new(entry.clone()))).await?;
    }
    let (mut is_all, mut downloads) = (true, super::files::downloads(&listed, &outlet.reading, !skips));
    for entry in &listed {
        let (Some((input, position)), download) = (known.get_mut(&entry.name), downloads.next().flatten()) else {
            continue;
        };
        let progress = Arc::new(Mutex::new((position.marks.clone(), false)));
        let (shared, own, reading, sent) =
            (progress.clone(), entry.clone(), outlet.reading.clone(), position.marks.length);
        let work = move |send: &dyn Fn(Chunk) -> io::Result<()>| {
            let note =
                |chunk: Chunk| chunk.marks().map(|marks| shared.lock().0.extend(marks)).and_then(|()| send(chunk));
            chunks(&own, download, sent, &reading, &note).inspect_err(|error| shared.lock().1 = is_gone(error))
        };
        let done = if skips { Ok(0) } else { pump(work, &entry.name, *input, outlet).await };
        let was_replaced;
        (position.marks, was_replaced) = progress.lock().clone();
        if was_replaced {
            is_all = false;
            continue;
        }
        done?;
        position.is_read = true;
        outlet.send(Event::Ended(*input, Ending::ForNow)).await?;
    }
    Ok(is_all)
}
