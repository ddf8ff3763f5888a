//! What a Kafka source says about its records, beside their text. Checkpoints hold some of it in every build.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

/// Goes with the lines of some records of one partition.
#[derive(Default)]
pub struct Records {
    /// The offset to go on from.
    pub next_offset: i64,
    pub origin: Origin,
    /// The name of the input, if it starts again as a partition of another topic.
    pub restarted_as: Option<Arc<str>>,
    /// Whether the lines are one record that has a line break or an open quote. It must give no more than one row.
    pub is_one_record: bool,
    pub empty: Vec<EmptyRecord>,
}

/// A tombstone or a blank record, which has no line.
pub struct EmptyRecord {
    /// How many lines come before it.
    pub line: u64,
    pub reason: String,
}

/// What tells the log that an offset belongs to from any other.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Origin {
    pub topic: String,
    pub cluster: Option<String>,
    /// The last record before the offset.
    pub last_record: Option<Fingerprint>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Fingerprint {
    pub offset: i64,
    /// Of the record's timestamp, key and value.
    pub checksum: u32,
}

/// A partition as a checkpoint has it.
#[cfg_attr(not(feature = "kafka"), expect(dead_code))]
pub struct KnownPartition {
    /// `kafka://BROKERS/TOPIC/NUMBER`
    pub name: String,
    pub offset: Option<i64>,
    /// Checkpoints of the first release have none.
    pub origin: Option<Origin>,
}
