//! Reads what a checkpoint says of itself, without its lock and without a change to it. Its job may be running.

use std::path::Path;

use super::CheckpointLocation;
use super::file::CheckpointFile;
use super::record::{CheckpointCost, StatementRecord, StatementState};
use crate::Result;

pub struct LastCheckpoint {
    pub statements: Vec<StatementRecord>,
    /// One for each statement.
    pub states: Vec<StatementState>,
    pub cost: CheckpointCost,
    /// The size of the checkpoint file, and of all the runs that it needs.
    pub total_bytes: u64,
}

impl LastCheckpoint {
    /// `None` if `directory`, which may be a URL, has no checkpoint, or one of format 1.
    pub fn read(directory: &Path) -> Result<Option<Self>> {
        let (records, file_size) = CheckpointFile::peek(&CheckpointLocation::new(directory)?)?;
        let last = records.into_iter().map(|record| record.manifest).rfind(|manifest| manifest.cost.is_some());
        let Some(manifest) = last else { return Ok(None) };
        Ok(manifest.cost.map(|cost| Self {
            statements: manifest.statements,
            states: manifest.states,
            cost,
            total_bytes: file_size + cost.file_bytes,
        }))
    }
}
