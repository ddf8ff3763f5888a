//! How a checkpoint names the destination of a sink.

use std::collections::BTreeMap;
use std::fmt;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

/// The identity of a sink's destination. A job resumes a sink only if its id is the same as in the checkpoint.
///
/// An id is stored and shown in messages, so it holds no secret, and stays the same when credentials change.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(transparent)]
pub struct SinkId {
    /// One entry, whose key is the kind of destination.
    address: BTreeMap<String, Address>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(untagged)]
enum Address {
    /// Compared as a path, so that `out` and `out/` are the same.
    Path(PathBuf),
    Fields(BTreeMap<String, String>),
}

impl SinkId {
    /// The id of what is at `url`, which must be free of secrets.
    pub fn of_url(url: impl fmt::Display) -> Self {
        Self::of_fields("server", &[("name", url.to_string().trim_end_matches('/'))])
    }

    pub(crate) fn of_path(kind: &str, path: &Path) -> Self {
        Self { address: BTreeMap::from([(kind.to_owned(), Address::Path(path.to_owned()))]) }
    }

    pub(crate) fn of_fields(kind: &str, fields: &[(&str, &str)]) -> Self {
        let fields = fields.iter().map(|&(name, value)| (name.to_owned(), value.to_owned())).collect();
        Self { address: BTreeMap::from([(kind.to_owned(), Address::Fields(fields))]) }
    }

    /// The path of an id that [`Self::of_path`] made with this `kind`.
    pub(crate) fn path(&self, kind: &str) -> Option<&Path> {
        match self.address.get(kind)? {
            Address::Path(path) => Some(path),
            Address::Fields(_) => None,
        }
    }

    /// A field of an id that [`Self::of_fields`] made with this `kind`.
    pub(crate) fn field(&self, kind: &str, name: &str) -> Option<&str> {
        match self.address.get(kind)? {
            Address::Fields(fields) => fields.get(name).map(String::as_str),
            Address::Path(_) => None,
        }
    }
}

impl fmt::Display for SinkId {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        for address in self.address.values() {
            match address {
                Address::Path(path) => write!(f, "{}", path.display())?,
                Address::Fields(fields) => write!(f, "{}", Vec::from_iter(fields.values().cloned()).join(":"))?,
            }
        }
        Ok(())
    }
}
