//! What the record of one checkpoint holds. Any change to these types but a field with a default is a new format.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::rejects::PreparedRejects;
use crate::connectors::sink::{SinkId, SinkState};
use crate::connectors::source::InputId;
use crate::connectors::source::commit::Commit;
use crate::ingest::InputState;
use crate::operators::{InputProgress, StateSize, StoredOperator, WatermarkState};
use crate::planner::Selections;

pub struct Record {
    pub manifest: Manifest,
    /// The inline runs, and then the data of each sink's prepared write. Format 1 has the state of each statement in
    /// place of runs.
    pub blobs: Vec<Vec<u8>>,
}

#[derive(Serialize, Deserialize)]
pub struct Manifest {
    /// The name that the job's files start with.
    pub job: String,
    /// None in a record that changes only the rejects.
    pub statements: Vec<StatementRecord>,
    /// One for each statement. Format 1 has none.
    #[serde(default)]
    pub states: Vec<StatementState>,
    /// The ids of the runs whose bytes are in this record. Later records may refer to them too.
    #[serde(default)]
    pub inline_runs: Vec<u64>,
    /// No run and no statement has had this id, or a higher one.
    #[serde(default)]
    pub next_id: u64,
    pub streams: Vec<StreamRecord>,
    pub sinks: Vec<SinkRecord>,
    pub rejects: Option<PreparedRejects>,
    /// For `weir check` to show. Format 1 has none.
    #[serde(default)]
    pub cost: Option<CheckpointCost>,
}

/// What one checkpoint had cost by the time that its record was written.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct CheckpointCost {
    /// In microseconds since 1970.
    pub at: i64,
    pub micros: u64,
    /// The size of those of its runs that have files.
    pub file_bytes: u64,
}

/// Where the state of one statement is.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct StatementState {
    /// Whether the tables that give their rows only once have done so.
    pub tables_were_given: bool,
    /// By their ids in the plan.
    pub operators: BTreeMap<usize, StoredOperator>,
    /// The sizes of those, for `weir check` to show.
    #[serde(default)]
    pub sizes: BTreeMap<usize, StateSize>,
}

impl StatementState {
    pub fn run_ids(&self) -> impl Iterator<Item = u64> {
        self.operators.values().flat_map(|operator| &operator.tables).flat_map(|table| table.runs.iter().copied())
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct StatementRecord {
    /// What its sink knows it by, for as long as it is in the job.
    #[serde(default)]
    pub id: u64,
    /// The sink that the statement writes to. `None` if it prints.
    pub destination: Option<SinkId>,
    /// The digests of the fingerprint of its state. weir 0.1.0 stored none.
    #[serde(default)]
    pub fingerprint: Option<Vec<u64>>,
    /// A digest of its SQL and of the outline of its plan. It stays when only weir's way to compute an expression changes.
    #[serde(default)]
    pub as_written: Option<u64>,
    /// Which rows its operators were given. weir 0.1.0 stored none.
    #[serde(default)]
    pub selections: Selections,
    /// What weir 0.1.0 stored instead of a fingerprint. It counts only against a record that has no `fingerprint`.
    #[serde(rename = "meaning")]
    pub format_1_fingerprint: Vec<u64>,
    /// The kind of each operator that has state.
    pub operators: Vec<String>,
    /// A checksum of its text, which tells apart statements that are otherwise alike.
    #[serde(default, rename = "wording")]
    pub sql_hash: Option<u32>,
    /// The time zone, if it has state.
    #[serde(default)]
    pub zone: Option<String>,
}

impl StatementRecord {
    /// Whether the two statements keep the same state, wherever their rows go.
    pub fn has_state_like(&self, other: &Self) -> bool {
        let has_same_fingerprint = match (&self.fingerprint, &other.fingerprint) {
            (Some(own), Some(other)) => own == other,
            _ => self.format_1_fingerprint == other.format_1_fingerprint,
        };
        let is_unedited = self.as_written.is_some() && self.as_written == other.as_written;
        let has_same_zone = self.zone.as_ref().zip(other.zone.as_ref()).is_none_or(|(own, other)| own == other);
        (has_same_fingerprint || is_unedited) && has_same_zone && self.operators == other.operators
    }

    /// Whether one statement can resume from the other: they keep the same state, and write to the same sink.
    pub fn is_like(&self, other: &Self) -> bool {
        self.destination == other.destination && self.has_state_like(other)
    }
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct StreamRecord {
    pub name: String,
    /// How many of the stream's events the checkpoint covers.
    pub events: u64,
    /// No later row has an earlier `_arrived`.
    pub arrived: i64,
    /// The number that the next new input gets.
    pub next_input: u64,
    /// Whether the files that it had at first have all been seen.
    pub has_caught_up: bool,
    pub clock: Option<WatermarkState>,
    /// A snapshot has all inputs. A later record has those that changed, with `None` for one that ended.
    pub inputs: BTreeMap<InputId, Option<InputRecord>>,
}

impl StreamRecord {
    /// What its source is told once it is durable.
    pub fn commit(&self) -> Commit {
        let positions = self.inputs.values().flatten().filter_map(|input| input.state.partition());
        Commit { events: self.events, positions: positions.collect() }
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct InputRecord {
    pub state: InputState,
    pub clock: Option<InputProgress>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct SinkRecord {
    #[serde(rename = "destination")]
    pub id: SinkId,
    /// How many writes it has had, once the one that is `prepared` is committed.
    pub writes: u64,
    #[serde(rename = "parts")]
    pub state: SinkState,
    /// The description of this checkpoint's write, if it has one.
    #[serde(rename = "staged")]
    pub prepared: Option<serde_json::Value>,
}

impl Record {
    /// The blob of each sink.
    pub fn sink_data(&self) -> &[Vec<u8>] {
        &self.blobs[self.blobs.len().saturating_sub(self.manifest.sinks.len())..]
    }
}
