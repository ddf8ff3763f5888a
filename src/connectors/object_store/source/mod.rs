//! Files in an object store or on a web server: listed and read here, and followed in `watch.rs`.

mod resume;
mod watch;

use std::collections::BTreeMap;
use std::io;

pub use resume::Seen;
pub use watch::{Remote, watch};

use crate::connectors::file::listing::is_left_out;
use crate::connectors::file::sink::journal::Journal;
use crate::connectors::file::sink::lake;
use crate::connectors::file::sink::lake::{SPARK_LOG, TableFormat};
use crate::connectors::object_store::sink::COMMITS;
use crate::connectors::remote::{Address, Download, Object, Store, folders_of};
use crate::connectors::source::chunk::{send_from_thread, send_lines};
use crate::connectors::source::{Chunk, FileEntry, InputId, ReadOptions, SourceOutput};
use crate::{Error, Result};

/// How many objects are asked for before their turn.
pub const AHEAD: usize = 8;

/// How often a prefix is listed before one listing is taken, if each falls into the end of a commit.
const MAX_LISTINGS: usize = 4;

const WILDCARDS: [char; 3] = ['*', '?', '['];

/// Why a location is listed.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Listing {
    Table,
    FirstPoll,
    LaterPoll,
}

/// The files at `address`, by name.
pub fn list(address: &Address, purpose: Listing) -> Result<Vec<FileEntry>> {
    let failed = |error| Error::io(format_args!("list {address}"), error);
    let url = address.to_string();
    let mut store = address.store()?;
    let mut pattern = None;
    if let Some(wildcard) = store.key.find(WILDCARDS) {
        store.key.truncate(store.key[..wildcard].rfind('/').unwrap_or(0));
        let parsed = glob::Pattern::new(url.trim_end_matches('/'));
        pattern = Some(parsed.map_err(|error| Error::new(format!("`{url}`: {error}")))?);
    } else if !url.ends_with('/')
        && let Some(object) = store.find("").map_err(failed)?
    {
        return Ok(vec![FileEntry::of_object(object)]);
    }
    if purpose != Listing::LaterPoll
        && let Some(table) = lake::above(&store).map_err(failed)?
    {
        return Err(table.refusal("read"));
    }

    let listed = list_committed(&store).map_err(failed)?;
    let options = glob::MatchOptions { require_literal_separator: true, ..Default::default() };
    let matches = |name: &str| {
        pattern
            .as_ref()
            .is_none_or(|pattern| folders_of(name).chain([name]).any(|it| pattern.matches_with(it, options)))
    };
    let wanted = listed.iter().filter(|object| !is_left_out(store.key_of(object)) && matches(&object.name));
    let mut files: Vec<_> = wanted.cloned().map(FileEntry::of_object).collect();
    for table in lake::in_listing(&store, &listed) {
        if table.format == TableFormat::SparkStream {
            let log = format!("{}/{SPARK_LOG}/", table.directory);
            let names = listed.iter().filter_map(|object| object.name.strip_prefix(&log));
            let log_key = &log[store.to_string().len() + 1..];
            let read =
                |name: &str| Ok(store.get(&format!("{log_key}{name}"))?.ok_or(io::ErrorKind::NotFound)?.0.into());
            lake::keep_committed(&mut files, &table.directory, &lake::committed_by_spark(names, read).map_err(failed)?);
        } else if pattern.is_none() || files.iter().any(|file| file.path.starts_with(&table.directory)) {
            return Err(table.refusal("read"));
        }
    }
    // An empty object has no rows, and may stand for a folder. Only a table that has nothing else is known by it.
    if files.iter().any(|file| file.size > 0) {
        files.retain(|file| file.size > 0);
    }
    files.sort_by(|a, b| a.name.cmp(&b.name));
    Ok(files)
}

/// The objects of `store` as they will be once the stored journals are carried out, which a reader may not be allowed
/// to do. So a commit shows whole.
fn list_committed(store: &Store) -> io::Result<Vec<Object>> {
    let mut listings = 0;
    loop {
        listings += 1;
        let listed = store.list("")?;
        let journals: Vec<String> = listed
            .iter()
            .map(|it| store.key_of(it))
            .filter(|it| table_of_journal(it).is_some())
            .map(str::to_owned)
            .collect();
        if journals.is_empty() {
            return Ok(listed);
        }
        let mut objects = listed.into_iter().map(|object| (store.key_of(&object).to_owned(), object)).collect();
        let mut is_consistent = true;
        for journal in &journals {
            is_consistent &= foresee(store, journal, &mut objects)?;
        }
        if is_consistent || listings == MAX_LISTINGS {
            return Ok(objects.into_values().collect());
        }
    }
}

/// The start of the keys of the table that `key` is a journal of, if it is one.
fn table_of_journal(key: &str) -> Option<&str> {
    let table = key.strip_suffix(".json")?.rsplit_once('/')?.0.strip_suffix(COMMITS)?;
    (table.is_empty() || table.ends_with('/')).then_some(table)
}

/// Changes `objects`, by key, as the journal at `key` will. Says whether the listing had all that it needs.
fn foresee(store: &Store, key: &str, objects: &mut BTreeMap<String, Object>) -> io::Result<bool> {
    let Some((bytes, _)) = store.get(key)? else { return Ok(false) };
    let journal: Journal = serde_json::from_slice(&bytes)?;
    journal.check()?;
    let full_key = |path: &std::path::Path| format!("{}{}", table_of_journal(key).unwrap_or_default(), path.display());
    let mut has_all = true;
    for (from, to) in &journal.renames {
        let target = full_key(to);
        let copied_bytes = objects.get(&target).map(|copy| copy.size);
        match objects.remove(&full_key(from)) {
            Some(mut staged) if copied_bytes != Some(staged.size) => {
                staged.name = format!("{store}/{target}");
                objects.insert(target, staged);
            }
            _ => has_all &= copied_bytes.is_some(),
        }
    }
    for path in &journal.removals {
        objects.remove(&full_key(path));
    }
    Ok(has_all)
}

/// The start of an object's download, unless only parts of it will be needed.
pub fn begin(entry: &FileEntry, read_options: &ReadOptions) -> Option<Download> {
    if read_options.pieces.is_some() {
        return None;
    }
    entry.object.clone().map(Download::start)
}

/// Gives `send` the chunks of an object, less the `sent` bytes that it gave before. Text among those goes to `passed`.
fn chunks(
    entry: &FileEntry,
    download: Option<Download>,
    sent: u64,
    passed: &mut dyn io::Write,
    read_options: &ReadOptions,
    send: &dyn Fn(Chunk) -> io::Result<()>,
) -> io::Result<()> {
    match (download, &read_options.pieces) {
        (Some(download), _) => {
            let mut text = read_options.coding.open(download, &entry.name)?;
            io::copy(&mut io::Read::take(&mut text, sent), passed)?;
            send_lines(text, read_options.find_record_end.clone(), send)
                .map_err(crate::connectors::file::source::read::explain_cut)?
                .map_or(Ok(()), send)
        }
        (None, Some(pieces)) => crate::connectors::file::source::read::after(pieces(entry)?, sent).try_for_each(send),
        (None, None) => Ok(()),
    }
}

pub async fn read(entry: &FileEntry, download: Option<Download>, input: InputId, output: &SourceOutput) -> Result<()> {
    let own = entry.clone();
    let read_options = output.read_options.clone();
    let work =
        move |send: &dyn Fn(Chunk) -> io::Result<()>| chunks(&own, download, 0, &mut io::sink(), &read_options, send);
    send_from_thread(work, &entry.name, input, output).await.map(drop)
}
