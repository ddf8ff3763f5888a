//! Local files, directories and globs; and what all connectors of files share.

pub mod entry;
pub mod listing;
pub mod partition;
pub mod replayed;
pub mod sink;
pub mod source;

use std::fmt;
use std::path::Path;
use std::sync::Arc;

use async_trait::async_trait;

use self::entry::{FileEntry, pin_replaceable};
use crate::connectors::sink::{BatchSink, Replace, SinkId, SinkTable, TwoPhaseSink};
use crate::connectors::{Capabilities, Connector, ExternalTable, SourceContext, TableSpec};
use crate::{Error, ErrorKind, Result};

/// The files that a location stands for, on a disk or a server. Its methods may block.
pub trait FileSet: fmt::Display {
    /// Whether the files are on this machine.
    fn is_local(&self) -> bool;

    /// Whether it is a directory, or is to be one.
    fn is_directory(&self) -> bool;

    /// The files that hold its rows now, sorted by name.
    fn list(&self) -> Result<Vec<FileEntry>>;

    /// The files for one query, which must see each of weir's commits whole or not at all.
    fn snapshot(&self) -> Result<Vec<FileEntry>> {
        self.list()
    }

    /// Whether a listing may download the files, so that a session keeps it.
    fn lists_by_downloading(&self) -> bool {
        false
    }

    /// For a location that has no files: fails, unless it is there and merely empty.
    fn check_exists(&self) -> Result<()> {
        Err(no_match(&self.to_string()))
    }

    /// The options, free of secrets, by which another machine finds the same files. `None` if it cannot.
    fn executor_options(&self) -> Option<Vec<(String, String)>>;
}

fn no_match(name: &str) -> Error {
    Error::new(format!("no file matches `{name}`")).with_kind(ErrorKind::NoMatchingFile).at_word(name)
}

pub struct FileConnector;

impl Connector for FileConnector {
    fn schemes(&self) -> &[&str] {
        &["file"]
    }

    fn table(&self, spec: &TableSpec) -> Result<Arc<dyn ExternalTable>> {
        Ok(Arc::new(FileTable { path: spec.path() }))
    }

    fn reopen_sink(&self, id: &SinkId) -> Option<Box<dyn TwoPhaseSink>> {
        sink::reopen(id)
    }
}

/// A file, a named pipe, a directory or a glob.
pub struct FileTable {
    pub path: String,
}

impl fmt::Display for FileTable {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(&self.path)
    }
}

#[async_trait]
impl ExternalTable for FileTable {
    fn capabilities(&self) -> Capabilities {
        let is_pipe = is_pipe(&self.path);
        Capabilities { can_replay: !is_pipe, is_exclusive: is_pipe, takes_start: true, ..Capabilities::default() }
    }

    async fn stream(&self, context: SourceContext) -> Result<()> {
        let SourceContext { mut output, start } = context;
        let is_once = output.read_options.is_once;
        output.read_options.follow = true;
        source::tail::follow(self.path.clone(), start.into_files(), is_once, output).await
    }

    fn file_set(&self) -> Option<&dyn FileSet> {
        Some(self)
    }

    fn batch_sink(&self, table: &SinkTable, replace: Replace) -> Result<Box<dyn BatchSink>> {
        sink::batch_sink(&self.path, table, replace)
    }

    fn stream_sink(&self, table: &SinkTable) -> Result<Box<dyn TwoPhaseSink>> {
        sink::stream_sink(&self.path, table)
    }
}

impl FileSet for FileTable {
    fn is_local(&self) -> bool {
        true
    }

    fn is_directory(&self) -> bool {
        self.path.ends_with('/') || Path::new(&self.path).is_dir()
    }

    fn list(&self) -> Result<Vec<FileEntry>> {
        listing::list_present(&self.path)
    }

    fn snapshot(&self) -> Result<Vec<FileEntry>> {
        let _lock = sink::journal::recover_and_lock(self.path.as_ref())?;
        let mut files = self.list()?;
        pin_replaceable(&mut files);
        Ok(files)
    }

    fn check_exists(&self) -> Result<()> {
        let path = Path::new(&self.path);
        if path.is_dir() {
            return Ok(());
        }
        let error = no_match(&self.path);
        if path.is_absolute() {
            return Err(error);
        }
        let here = std::env::current_dir().unwrap_or_default();
        Err(error.with_help(format!("relative paths start at {}", here.display())))
    }

    fn executor_options(&self) -> Option<Vec<(String, String)>> {
        (!is_pipe(&self.path)).then(Vec::new)
    }
}

/// Whether `path` is a named pipe or a device, which can be read only once.
pub fn is_pipe(path: impl AsRef<Path>) -> bool {
    path.as_ref().metadata().is_ok_and(|metadata| !metadata.is_file() && !metadata.is_dir())
}
