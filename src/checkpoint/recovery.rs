//! Folds the records of a checkpoint file into what a job resumes from.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::sync::Arc;

use super::record::{Record, StatementRecord, StatementState, StreamRecord};
use super::runs::StoredRuns;
use crate::operators::state::Run;
use crate::{Error, Result};

/// The state of a job as of its last checkpoint.
#[derive(Default)]
pub struct Recovered {
    pub statements: Vec<(StatementRecord, RecoveredState)>,
    pub streams: Vec<StreamRecord>,
    /// The runs that the statements' state is in, by their ids.
    runs: BTreeMap<u64, Arc<Run>>,
}

pub enum RecoveredState {
    /// A snapshot of the statement's operators, and then the logs of their inputs since.
    Format1(Vec<Vec<u8>>),
    Format2(StatementState),
}

impl Recovered {
    pub fn run(&self, id: u64) -> Result<Arc<Run>> {
        self.runs.get(&id).cloned().ok_or_else(|| Error::internal("a checkpoint's run was not opened"))
    }

    /// A later record has only the inputs that changed.
    fn add_stream(&mut self, mut stream: StreamRecord) {
        if let Some(index) = self.streams.iter().position(|known| known.name == stream.name) {
            let mut inputs = self.streams.remove(index).inputs;
            inputs.extend(stream.inputs);
            stream.inputs = inputs;
        }
        self.streams.push(stream);
    }

    /// In format 1, every record has the statements of the snapshot, with one blob for each.
    fn add_format_1(&mut self, statements: Vec<StatementRecord>, blobs: Vec<Vec<u8>>) {
        for (index, (statement, blob)) in statements.into_iter().zip(blobs).enumerate() {
            match self.statements.get_mut(index) {
                Some((_, RecoveredState::Format1(parts))) => parts.push(blob),
                _ => self.statements.push((statement, RecoveredState::Format1(vec![blob]))),
            }
        }
    }
}

/// `records` are a snapshot and those after it. The runs that the last needs are opened in `runs`.
pub fn recover(records: Vec<Record>, runs: &mut StoredRuns) -> Result<Recovered> {
    let mut recovered = Recovered::default();
    let mut inline_runs = BTreeMap::new();
    for Record { manifest, blobs } in records {
        if manifest.states.is_empty() {
            recovered.add_format_1(manifest.statements, blobs);
        } else {
            inline_runs.extend(manifest.inline_runs.into_iter().zip(blobs));
            let states = manifest.states.into_iter().map(RecoveredState::Format2);
            recovered.statements = manifest.statements.into_iter().zip(states).collect();
        }
        for stream in manifest.streams {
            recovered.add_stream(stream);
        }
    }
    for (_, state) in &recovered.statements {
        let RecoveredState::Format2(state) = state else { continue };
        for id in state.run_ids() {
            if let Entry::Vacant(entry) = recovered.runs.entry(id) {
                entry.insert(runs.open(id, inline_runs.remove(&id))?);
            }
        }
    }
    Ok(recovered)
}
