//! Files, read to where they end now.

use std::collections::VecDeque;
use std::fs::File;
use std::io::{self, Read, Seek};
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use super::heads::{DueFile, send_heads};
use crate::connectors::object_store::source as objects;
use crate::connectors::remote::Download;
use crate::connectors::source::chunk;
use crate::connectors::source::chunk::CHUNK_BYTES;
use crate::connectors::source::{
    Chunk, Ending, Event, FileEntry, FindRecordEnd, InputFailure, InputId, ReadOptions, SourceOutput,
};
use crate::formats::Compression;
use crate::{Error, Result};

/// How many bytes before a chunk's end are searched for the end of a record.
const CUT_WINDOW: usize = 4 << 10;

/// Long lines stretch a chunk to at most this many times its usual size.
const MAX_STRETCH: usize = 16;

pub async fn read_all(files: Vec<FileEntry>, output: SourceOutput) -> Result<()> {
    // All are announced first, so that an unread file holds event time back.
    let mut inputs = Vec::with_capacity(files.len());
    for entry in &files {
        inputs.push(output.open(&entry.name).await?);
    }
    let due = files.iter().zip(&inputs).map(|(entry, &input)| DueFile { input, entry, sent: 0 }).collect();
    send_heads(due, &output).await?;
    for ((entry, input), download) in files.iter().zip(inputs).zip(downloads(&files, &output.read_options)) {
        if !entry.is_regular {
            // A pipe has nothing until its writer sends it.
            output.send(Event::CaughtUp(input)).await?;
        }
        send_piece(entry, 0..entry.size, download, input, &output).await?;
        output.send(Event::Ended(input, Ending::Complete)).await?;
    }
    Ok(())
}

/// Sends `range` of a file, which is all of it unless the file is plain.
pub async fn send_piece(
    entry: &FileEntry,
    range: Range<u64>,
    download: Option<Download>,
    input: InputId,
    output: &SourceOutput,
) -> Result<()> {
    if entry.object.is_some() {
        return objects::read(entry, download, input, output).await;
    }
    let replaced =
        || entry.unreadable(io::Error::other("it was replaced after the query began")).with_help("run the query again");
    // Opening a pipe waits for its writer.
    let opened = if entry.is_regular {
        entry.open()
    } else {
        let pipe = entry.clone();
        tokio::task::spawn_blocking(move || pipe.open()).await?
    };
    let file = match opened {
        Ok(file) => Arc::new(file.ok_or_else(replaced)?),
        Err(error) => return fail(entry, entry.unreadable(error), input, output).await,
    };
    if !entry.is_plain(&file, &output.read_options) {
        return send_decoded(&file, entry, 0, input, output).await.map(drop);
    }
    if range.start > 0 {
        let start = Chunk::File(file.clone(), 0..range.start.min(CHUNK_BYTES as u64));
        output.send(Event::Skipped(input, start, Default::default())).await?;
    }
    send_range(&file, entry, range, input, output).await
}

/// Leaves it to the reader whether one file that cannot be read ends the work. A pipe is all of its input.
async fn fail(entry: &FileEntry, error: Error, input: InputId, output: &SourceOutput) -> Result<()> {
    if error.is_interrupted() || !entry.is_regular {
        return Err(error);
    }
    output.send(Event::Failed(input, InputFailure::Damaged, error)).await
}

/// For each of `files`, its download if it is an object. Downloads begin some files before their turn.
pub fn downloads<'a>(
    files: &'a [FileEntry],
    read_options: &'a ReadOptions,
) -> impl Iterator<Item = Option<Download>> + 'a {
    let mut later = files.iter();
    let mut begun = VecDeque::new();
    std::iter::from_fn(move || {
        for entry in later.by_ref().take(objects::AHEAD - begun.len()) {
            begun.push_back(objects::begin(entry, read_options));
        }
        begun.pop_front()
    })
}

/// The `pieces` of a file after those of its first `sent` bytes.
pub fn after(pieces: Vec<Chunk>, sent: u64) -> impl Iterator<Item = Chunk> {
    let mut passed = 0;
    pieces.into_iter().filter(move |piece| {
        passed += piece.len() as u64;
        passed > sent
    })
}

pub fn explain_cut(error: io::Error) -> io::Error {
    if error.kind() == io::ErrorKind::UnexpectedEof {
        io::Error::other("it is cut off; download or copy it again")
    } else {
        error
    }
}

/// Sends a file that is not plain, less the `sent` bytes that it gave before. Gives how many it adds.
///
/// While it is followed, a file that breaks off is still being written: the rest comes later.
pub async fn send_decoded(
    file: &File,
    entry: &FileEntry,
    sent: u64,
    input: InputId,
    output: &SourceOutput,
) -> Result<u64> {
    let mut file = file.try_clone().map_err(|error| entry.unreadable(error))?;
    let name = entry.name.clone();
    let read_options = output.read_options.clone();
    let is_regular = entry.is_regular;
    let may_grow = read_options.follow && is_regular;
    let own = entry.clone();
    let added = Arc::new(AtomicU64::new(0));
    let counter = added.clone();
    let work = move |pass_on: &dyn Fn(Chunk) -> io::Result<()>| {
        let send = &|chunk: Chunk| {
            counter.fetch_add(chunk.len() as u64, Relaxed);
            pass_on(chunk)
        };
        if let Some(pieces) = &read_options.pieces {
            return match pieces(&own) {
                Err(error) if may_grow => {
                    tracing::info!("waiting for the rest of {name}: {error}");
                    Ok(())
                }
                pieces => after(pieces?, sent).try_for_each(send),
            };
        }
        if is_regular {
            file.rewind()?;
        }
        let is_compressed = Compression::of(&name) != Compression::None;
        let rest = read_options.coding.open(file, &name).and_then(|mut text| {
            io::copy(&mut text.by_ref().take(sent), &mut io::sink())?;
            chunk::send_lines(text, read_options.find_record_end, send)
        });
        match rest {
            Err(error) if error.kind() == io::ErrorKind::UnexpectedEof && may_grow => {
                if read_options.is_once {
                    tracing::warn!("{name} is cut off; a later run reads the rest of it, if that has come");
                }
                Ok(())
            }
            // The last line of a plain file that is still being written may be half a row.
            Ok(Some(last_line)) if is_compressed || !may_grow || read_options.is_once => send(last_line),
            Ok(_) => Ok(()),
            Err(error) => Err(explain_cut(error)),
        }
    };
    if let Err(error) = chunk::send_from_thread(work, &entry.name, input, output).await {
        fail(entry, error, input, output).await?;
    }
    Ok(added.load(Relaxed))
}

/// Where, by the look of it, the last record before `end` ends.
pub fn record_end_before(file: &File, end: u64, find_record_end: &FindRecordEnd) -> io::Result<Option<u64>> {
    let mut window = [0; CUT_WINDOW];
    let from = end.saturating_sub(CUT_WINDOW as u64);
    let window = &mut window[..(end - from) as usize];
    file.read_exact_at(window, from).map(|()| find_record_end(window).map(|at| from + at as u64))
}

/// Sends `range` of a file as chunks that each, by the look of it, end with a record.
pub async fn send_range(
    file: &Arc<File>,
    entry: &FileEntry,
    mut range: Range<u64>,
    input: InputId,
    output: &SourceOutput,
) -> Result<()> {
    while !range.is_empty() {
        let mut end = range.start;
        for _ in 0..MAX_STRETCH {
            end = range.end.min(end + CHUNK_BYTES as u64);
            if end == range.end {
                break;
            }
            if let Some(find_record_end) = record_end_before(file, end, &output.read_options.find_record_end)
                .map_err(|error| entry.unreadable(error))?
            {
                end = find_record_end;
                break;
            }
        }
        output.data(input, Chunk::File(file.clone(), range.start..end)).await?;
        range.start = end;
    }
    Ok(())
}
