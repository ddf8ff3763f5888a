//! What a source must know of the table that it reads.

use std::sync::Arc;

use super::{Chunk, FileEntry, FindRecordEnd};
use crate::formats::Coding;

/// Cuts a whole file of a binary format into chunks of rows.
pub type SplitBinary = Arc<dyn Fn(&FileEntry) -> std::io::Result<Vec<Chunk>> + Send + Sync>;

/// How a source is read.
#[derive(Clone)]
pub struct ReadOptions {
    /// Whether to wait for more at the end of what is there now.
    pub follow: bool,
    /// Whether the files are looked at only once, even if they are then left open as followed ones are.
    pub is_once: bool,
    /// Whether to skip what the inputs hold at the start.
    pub from_end: bool,
    /// Whether the reader has a use for [the heads](super::FileHead) of a backlog's files.
    pub wants_heads: bool,
    pub find_record_end: FindRecordEnd,
    pub coding: Coding,
    /// `None` for a format of text.
    pub pieces: Option<SplitBinary>,
}
