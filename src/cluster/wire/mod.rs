//! What is sent between a client and its executors. No password or key goes with it: an executor has its own.

mod branch;
mod table;

pub use branch::SentBranch;
use datafusion::arrow::array::RecordBatch;
use datafusion::arrow::datatypes::SchemaRef;
use datafusion::arrow::error::ArrowError;
use datafusion::arrow::ipc::reader::StreamReader;
use datafusion::arrow::ipc::writer::StreamWriter;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
pub use table::SentTable;

use crate::disk::Blob;
use crate::{Error, Result};

pub fn to_json(value: &impl Serialize) -> Result<Vec<u8>> {
    serde_json::to_vec(value).map_err(|error| Error::io("write to the cluster", error))
}

pub fn from_json<T: DeserializeOwned>(bytes: &[u8]) -> Result<T> {
    serde_json::from_slice(bytes).map_err(|error| Error::io("understand the cluster", error))
}

/// Batches of one schema, which travel as an Arrow IPC stream.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(try_from = "Blob", into = "Blob")]
pub struct Batches {
    pub schema: SchemaRef,
    pub batches: Vec<RecordBatch>,
}

impl Batches {
    /// The way to send a schema alone.
    pub fn empty(schema: SchemaRef) -> Self {
        Self { schema, batches: Vec::new() }
    }

    fn encode(&self) -> Result<Vec<u8>, ArrowError> {
        let mut writer = StreamWriter::try_new(Vec::new(), &self.schema)?;
        for batch in &self.batches {
            writer.write(batch)?;
        }
        writer.into_inner()
    }
}

impl From<Batches> for Blob {
    fn from(batches: Batches) -> Self {
        // This cannot return an error. No bytes are no stream, so the other side fails.
        Self(batches.encode().unwrap_or_default())
    }
}

impl TryFrom<Blob> for Batches {
    type Error = Error;

    fn try_from(Blob(bytes): Blob) -> Result<Self> {
        let reader = StreamReader::try_new(&bytes[..], None)?;
        Ok(Self { schema: reader.schema(), batches: reader.collect::<Result<_, _>>()? })
    }
}
