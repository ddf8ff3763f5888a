//! What is sent between a client and its executors. No password or key goes with it: an executor has its own.

mod branch;
mod error;
mod table;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
pub use branch::SentBranch;
use datafusion::arrow::array::RecordBatch;
use datafusion::arrow::datatypes::SchemaRef;
use datafusion::arrow::error::ArrowError;
use datafusion::arrow::ipc::reader::StreamReader;
use datafusion::arrow::ipc::writer::StreamWriter;
pub use error::{SentError, decode_error, encode_error};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
pub use table::SentTable;

use crate::{Error, Result};

pub fn to_json(value: &impl Serialize) -> Result<Vec<u8>> {
    serde_json::to_vec(value).map_err(|error| Error::io("write to the cluster", error))
}

pub fn from_json<T: DeserializeOwned>(bytes: &[u8]) -> Result<T> {
    serde_json::from_slice(bytes).map_err(|error| Error::io("understand the cluster", error))
}

/// Bytes, which travel in JSON as base64.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(try_from = "String")]
pub struct Base64Bytes(pub Vec<u8>);

impl Serialize for Base64Bytes {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_str(&BASE64_STANDARD.encode(&self.0))
    }
}

impl TryFrom<String> for Base64Bytes {
    type Error = base64::DecodeError;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        BASE64_STANDARD.decode(text).map(Self)
    }
}

/// Batches of one schema, which travel as an Arrow IPC stream.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(try_from = "Base64Bytes", into = "Base64Bytes")]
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

impl From<Batches> for Base64Bytes {
    fn from(batches: Batches) -> Self {
        // This cannot return an error. No bytes are no stream, so the other side fails.
        Self(batches.encode().unwrap_or_default())
    }
}

impl TryFrom<Base64Bytes> for Batches {
    type Error = Error;

    fn try_from(Base64Bytes(bytes): Base64Bytes) -> Result<Self> {
        let reader = StreamReader::try_new(&bytes[..], None)?;
        Ok(Self { schema: reader.schema(), batches: reader.collect::<Result<_, _>>()? })
    }
}
