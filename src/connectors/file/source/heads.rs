//! Looks ahead at the files of a large backlog, so that the watermark need not wait until all have been read.

use std::io::Read;
use std::time::SystemTime;

use crate::Result;
use crate::connectors::source::{Chunk, Event, FileEntry, FileHead, InputId, ReadOptions, SourceOutput};

/// The windows of a smaller backlog can stay open. This does not go by the memory limit, since no result may.
const MIN_BACKLOG_BYTES: u64 = 8 << 20;

/// Enough for a header and two rows, unless they are very long.
const HEAD_BYTES: usize = 32 << 10;

/// A file that is about to be read.
pub struct DueFile<'a> {
    pub input: InputId,
    pub entry: &'a FileEntry,
    /// How many bytes it has given before.
    pub sent: u64,
}

/// Sends the head of each local file, if the `files` are a large backlog and the reader wants that.
pub async fn send_heads(files: Vec<DueFile<'_>>, output: &SourceOutput) -> Result<()> {
    let unread_bytes: u64 = files.iter().map(|file| file.entry.size.saturating_sub(file.sent)).sum();
    if !output.read_options.wants_heads || files.len() < 2 || unread_bytes < MIN_BACKLOG_BYTES {
        return Ok(());
    }
    for DueFile { input, entry, sent } in files {
        if !entry.is_regular || entry.object.is_some() {
            continue;
        }
        let mut head = FileHead { start: None, is_whole: false, written_at: written_at(entry) };
        if sent == 0 {
            let entry = entry.clone();
            let read_options = output.read_options.clone();
            // What keeps a file from being read is reported in its turn.
            if let Some((start, is_whole)) =
                tokio::task::spawn_blocking(move || start_of(&entry, &read_options)).await?
            {
                head.start = Some(start);
                head.is_whole = is_whole;
            }
        }
        output.send(Event::Previewed(input, Box::new(head))).await?;
    }
    Ok(())
}

fn written_at(entry: &FileEntry) -> Option<i64> {
    let since_1970 = entry.modified.and_then(|time| time.duration_since(SystemTime::UNIX_EPOCH).ok());
    (!entry.is_quiet()).then(|| since_1970.map_or(i64::MAX, |time| time.as_micros() as i64))
}

/// The start of a file, and whether that is all of it.
fn start_of(entry: &FileEntry, read_options: &ReadOptions) -> Option<(Chunk, bool)> {
    let file = entry.open().ok()??;
    if let Some(pieces) = &read_options.pieces {
        let pieces = pieces(entry).ok()?;
        return Some((pieces.first()?.clone(), pieces.len() == 1));
    }
    let text = read_options.coding.open(file.take(entry.size), &entry.name).ok()?;
    let mut bytes = Vec::with_capacity(HEAD_BYTES);
    text.take(HEAD_BYTES as u64).read_to_end(&mut bytes).ok()?;
    let is_whole = bytes.len() < HEAD_BYTES;
    Some((Chunk::Bytes(bytes.into()), is_whole))
}
