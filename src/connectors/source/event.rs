//! What a source tells the job.

use std::sync::Arc;
use std::time::Instant;

use serde::{Deserialize, Serialize};

use super::{Checksum, Chunk, FileEntry, FileFingerprint, Position};
use crate::Error;

/// One file, partition or connection of a source.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub struct InputId(pub u64);

impl InputId {
    /// Stands for all the files or partitions that a source had at its start. It has caught up once they are all known.
    pub const ALL: Self = Self(u64::MAX);
}

/// How an input came to its end.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Ending {
    /// All of it was read, so a last line with no line end is whole.
    Complete,
    /// It was cut off, so such a line may be half a row.
    CutOff,
    /// Its last line counts as whole, but its position is kept, and it may get more.
    ForNow,
}

/// What has kept one file from being read.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum InputFailure {
    /// It cannot be opened now, and is tried again.
    Unavailable,
    /// The rest of it cannot be read, unless it changes.
    Damaged,
    /// It went before the rest of it was read.
    Lost,
}

/// A look ahead at one file of a large backlog.
pub struct FileHead {
    /// Its first chunk, or the start of that, which is sent again in its turn. `None` if it has been read from before.
    pub start: Option<Chunk>,
    /// Whether that is all of it.
    pub is_whole: bool,
    /// When it was last written to, in microseconds since 1970. `None` if it has been quiet since.
    pub written_at: Option<i64>,
}

/// What happens at a source, in order.
///
/// An input is opened once in the life of a job, and not again after a restart if the checkpoint knows it. It holds the
/// watermark back until it has caught up.
pub enum Event {
    /// An input exists, under this name. Its bytes may come much later.
    Opened(InputId, Arc<str>),
    /// The input's next chunk, the position after it if the input is a partition, and when it was received.
    Data(InputId, Chunk, Option<Position>, Instant),
    /// The file's rows so far are skipped. It has their first bytes, where a header may be, and their fingerprint.
    Skipped(InputId, Chunk, FileFingerprint),
    /// The input is a file, which has changed to this and may have more to read.
    Behind(InputId, Box<FileEntry>),
    /// The input is a file that is behind, and is yet to be read.
    Previewed(InputId, Box<FileHead>),
    /// The input is not text, and its file is known by this checksum.
    Checksummed(InputId, Checksum),
    /// The input cannot be read on. Others can, so it is for the reader to say whether that ends the work.
    Failed(InputId, InputFailure, Error),
    /// The input is a partition, and may have more that has not been sent yet.
    Lagging(InputId),
    /// The input has nothing more for now.
    CaughtUp(InputId),
    Ended(InputId, Ending),
}

impl Event {
    pub fn input_mut(&mut self) -> &mut InputId {
        let (Self::Opened(input, _)
        | Self::Data(input, ..)
        | Self::Skipped(input, ..)
        | Self::Behind(input, _)
        | Self::Previewed(input, _)
        | Self::Checksummed(input, _)
        | Self::Failed(input, ..)
        | Self::Lagging(input)
        | Self::CaughtUp(input)
        | Self::Ended(input, _)) = self;
        input
    }
}
