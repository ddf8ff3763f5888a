//! How a source hears of checkpoints.

use super::position::Position;
use crate::Result;

/// How far a durable checkpoint has got in one stream.
#[derive(Debug)]
pub struct Commit {
    /// How many of the stream's events it covers, in this run and those before.
    pub events: u64,
    /// The name and the position of each partition that may have moved since the checkpoint before.
    pub positions: Vec<(String, Position)>,
}

/// Frees what a checkpoint has made needless.
pub trait CommitListener: Send + Sync {
    /// Called after each checkpoint is durable, in their order, on a thread that may block.
    fn on_commit(&self, commit: &Commit) -> Result<()>;
}
