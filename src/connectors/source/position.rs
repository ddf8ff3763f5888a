//! Where a source goes on after a restart.

use std::collections::BTreeMap;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use super::{FileEntry, FileFingerprint, InputId};
use crate::{Error, Result};

/// The field that holds a position which was made by [`Position::new`].
const VALUE_FIELD: &str = "source_position";

/// A place in one partition, in its connector's own terms. weir stores it in checkpoints, and never looks inside.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(transparent)]
pub struct Position(Map<String, Value>);

impl Position {
    pub(crate) fn new(value: &impl Serialize) -> Result<Self> {
        let value = serde_json::to_value(value).map_err(unwritable)?;
        Ok(Self(Map::from_iter([(VALUE_FIELD.to_owned(), value)])))
    }

    /// The value that the source gave as its position.
    pub fn get<T: DeserializeOwned>(&self) -> Result<T> {
        // A position of another connector must not pass for a `None`.
        let value = self.0.get(VALUE_FIELD).ok_or_else(|| foreign("it is another connector's"))?;
        T::deserialize(value).map_err(foreign)
    }

    /// A position whose `fields` a checkpoint stores beside weir's own for the input, so their names must differ.
    #[doc(hidden)]
    pub fn from_fields(fields: &impl Serialize) -> Result<Self> {
        serde_json::to_value(fields).and_then(serde_json::from_value).map_err(unwritable)
    }

    /// The fields of a position that [`Self::from_fields`] made.
    #[doc(hidden)]
    pub fn to_fields<T: DeserializeOwned>(&self) -> Result<T> {
        T::deserialize(&self.0).map_err(foreign)
    }

    /// Whether the source has given no position yet.
    pub(crate) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }
}

fn unwritable(cause: serde_json::Error) -> Error {
    Error::io("store the position of a source", cause)
}

fn foreign(cause: impl std::fmt::Display) -> Error {
    Error::in_data(format!("the checkpoint has a position that the source cannot go on from: {cause}"))
        .with_help("check the stream's location; or run with --fresh to start over")
}

/// How far a file has been read. weir keeps this itself, since a file's bytes are read by the cores that decode them.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct FilePosition {
    /// The file as it was last seen.
    pub entry: FileEntry,
    /// Whether all of that was read.
    pub is_read: bool,
    /// The fingerprint of the text that has been read.
    #[serde(rename = "marks")]
    pub fingerprint: FileFingerprint,
}

/// An input as a checkpoint has it.
pub struct RestoredInput {
    pub name: String,
    /// It is empty if the input is a file, or has sent nothing.
    pub position: Position,
    pub file: Option<FilePosition>,
}

/// Where the inputs of a stream were at a checkpoint. By default there are none.
#[derive(Default)]
pub struct StreamStart {
    pub inputs: BTreeMap<InputId, RestoredInput>,
    /// The number for the next new input.
    pub next_input: u64,
}

impl StreamStart {
    pub fn into_files(self) -> Vec<(InputId, FilePosition)> {
        self.inputs.into_iter().filter_map(|(id, input)| Some((id, input.file?))).collect()
    }
}
