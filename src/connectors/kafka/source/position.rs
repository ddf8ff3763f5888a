//! The position of a partition, as checkpoints store it.

use serde::{Deserialize, Serialize};

#[derive(Serialize, Deserialize)]
pub struct PartitionPosition {
    /// The offset to go on from.
    pub offset: i64,
    /// Checkpoints of the first release have none.
    #[serde(default)]
    pub origin: Option<LogIdentity>,
}

/// What tells the log that an offset belongs to from any other.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct LogIdentity {
    pub topic: String,
    pub cluster: Option<String>,
    /// The last record before the offset.
    pub last_record: Option<Fingerprint>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Fingerprint {
    pub offset: i64,
    /// The checksum of the record's timestamp, key and value.
    pub checksum: u32,
}
