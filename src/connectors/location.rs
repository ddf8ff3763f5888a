//! The engine's handle on an external table.

use std::any::Any;
use std::fmt;
use std::hash::{Hash, Hasher};
use std::ops::Deref;
use std::sync::Arc;

use super::file::FileSet;
use super::file::listing::is_glob;
use super::source::commit::{Commit, CommitListener};
use super::source::{FileEntry, ReadOptions, Source, StreamStart};
use super::{ExternalTable, SourceContext, TableSpec};
use crate::Result;

/// Where a table or stream is: an [`ExternalTable`] that can be cloned, compared and used as a key.
#[derive(Clone)]
pub struct Location {
    table: Arc<dyn ExternalTable>,
    identity: Arc<Identity>,
}

/// What makes two locations the same. It may hold secrets.
#[derive(PartialEq, Eq, Hash)]
struct Identity {
    name: String,
    /// The whole URL if it has a user or a query, which a name leaves out.
    url: Option<String>,
    options: Vec<(String, String)>,
}

impl Location {
    pub fn new(table: Arc<dyn ExternalTable>, spec: &TableSpec) -> Self {
        let identity = Identity {
            name: table.to_string(),
            url: spec.url.contains(['@', '?']).then(|| spec.url.to_owned()),
            options: spec.options.to_vec(),
        };
        Self { table, identity: Arc::new(identity) }
    }

    /// The table as its connector's own type.
    pub fn downcast<T: ExternalTable>(&self) -> Option<&T> {
        let table: &dyn Any = self.table.as_ref();
        table.downcast_ref()
    }

    /// Whether it stands for files that can be read again, which a named pipe cannot.
    pub fn has_files(&self) -> bool {
        self.file_set().is_some() && self.capabilities().can_replay
    }

    /// Whether it is a path on this machine.
    pub fn is_local(&self) -> bool {
        self.file_set().is_some_and(FileSet::is_local)
    }

    /// Whether it is a directory, or is to be one.
    pub fn is_directory(&self) -> bool {
        self.file_set().is_some_and(FileSet::is_directory)
    }

    /// Whether it may stand for more files than one.
    pub fn is_several(&self) -> bool {
        self.is_directory() || (self.has_files() && is_glob(&self.identity.name))
    }

    /// Whether it stands for one file, which can be read again.
    pub fn is_one_file(&self) -> bool {
        self.has_files() && !self.is_several()
    }

    /// Its files as they are now, by name. This may block.
    pub fn present_files(&self) -> Result<Vec<FileEntry>> {
        self.file_set().map_or(Ok(Vec::new()), FileSet::list)
    }

    /// Its present files, where a missing path, or a glob with no match, is an error.
    pub fn files(&self) -> Result<Vec<FileEntry>> {
        let files = self.present_files()?;
        if let Some(set) = self.file_set()
            && files.is_empty()
        {
            set.check_exists()?;
        }
        Ok(files)
    }

    /// Starts its source from the beginning, for a job that has no checkpoint or keeps a write-ahead log.
    pub fn open(&self, read_options: ReadOptions) -> Result<Source> {
        let is_followed = read_options.follow && self.capabilities().can_replay;
        if self.file_set().is_some() && !is_followed {
            return Ok(Source::files(self.files()?, read_options));
        }
        Ok(self.resume(StreamStart::default(), read_options))
    }

    /// Starts its source from the positions in `start`. Its inputs stay open, so that a later run can go on with them.
    pub fn resume(&self, start: StreamStart, read_options: ReadOptions) -> Source {
        let table = self.table.clone();
        Source::spawn(read_options, async move |output| table.stream(SourceContext::new(output, start)).await)
    }
}

impl Deref for Location {
    type Target = dyn ExternalTable;

    fn deref(&self) -> &Self::Target {
        self.table.as_ref()
    }
}

impl CommitListener for Location {
    fn on_commit(&self, commit: &Commit) -> Result<()> {
        if commit.positions.is_empty() {
            return Ok(());
        }
        self.table.committed(&commit.positions)
    }
}

impl PartialEq for Location {
    fn eq(&self, other: &Self) -> bool {
        self.identity == other.identity
    }
}

impl Eq for Location {}

impl Hash for Location {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.identity.hash(state);
    }
}

impl fmt::Display for Location {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{}", self.table)
    }
}

impl fmt::Debug for Location {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{self}")
    }
}
