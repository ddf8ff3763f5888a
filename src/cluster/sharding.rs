//! Cuts the files of a scan into shards.

use std::ops::Range;

use serde::{Deserialize, Serialize};

use crate::catalog::Table;
use crate::connectors::file::source::read::record_end_before;
use crate::connectors::source::FileEntry;
use crate::ingest::table_source::read_options;

/// About how much text one task reads.
const SHARD_BYTES: u64 = 64 << 20;
const MAX_SHARDS: u64 = 256;

/// A file is not divided this early, so that its first piece has its header.
const MIN_FIRST_PIECE_BYTES: u64 = 64 << 10;

/// A piece goes to the next shard if less than one part in this many of its size is left in the current one.
const ROOM_DIVISOR: u64 = 16;

/// Some bytes of one file.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct FileSplit {
    /// The file's index among those of its scan.
    pub file: usize,
    pub range: Range<u64>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Division {
    /// A large file of plain text is shared among several shards, at what seem to be the ends of records.
    WithinFiles,
    WholeFiles,
}

/// How many shards this much text calls for.
pub fn shard_count(text_bytes: u64) -> usize {
    (text_bytes / SHARD_BYTES).min(MAX_SHARDS) as usize
}

/// Cuts `files` into `count` shards of about one size, keeping their order.
pub fn shards(table: &Table, files: &[FileEntry], count: usize, division: Division) -> Vec<Vec<FileSplit>> {
    let reading = read_options(&table.options, Vec::new(), false);
    let shard_bytes = files.iter().map(|file| file.size).sum::<u64>() / count as u64 + 1;
    let mut shards = vec![Vec::new(); count];
    // The size of all the files before the current one.
    let mut offset = 0;
    for (index, entry) in files.iter().enumerate() {
        let mut divisible = None;
        if division == Division::WithinFiles && entry.size > shard_bytes / 2 {
            divisible = entry.open().ok().flatten().filter(|file| entry.is_plain(file, &reading));
        }
        let mut start = 0;
        loop {
            let needed_room = entry.size.min(shard_bytes) / ROOM_DIVISOR;
            let shard = ((offset + start + needed_room) / shard_bytes).min(count as u64 - 1);
            let shard_end = ((shard + 1) * shard_bytes).saturating_sub(offset);
            let mut end = entry.size;
            if let Some(file) = &divisible
                && shard_end < entry.size
                && let Ok(Some(record_end)) = record_end_before(file, shard_end, &reading.find_record_end)
                && record_end > start.max(MIN_FIRST_PIECE_BYTES)
            {
                end = record_end;
            }
            shards[shard as usize].push(FileSplit { file: index, range: start..end });
            if end == entry.size {
                break;
            }
            start = end;
        }
        offset += entry.size;
    }
    shards
}
