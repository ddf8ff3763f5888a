//! The two-phase commit on files, which is the same for a directory, one file and a prefix in an object store.

use std::io;
use std::path::Path;

use parking_lot::Mutex;

use super::layout::FileLayout;
use super::marker::StoredMarker;
use super::staged::StagedFiles;
use super::state::FileSinkState;
use crate::connectors::sink::{
    CommitMarker, Prepared, RefusedRow, RowCheck, SinkId, SinkState, SinkTable, SinkWrite, TwoPhaseSink, UpdateMode,
    write_failure,
};
use crate::{Error, Result};

/// The kind of a [`Prepared`] that is described by [`StagedFiles`].
const PREPARED_FILES: &str = "files";

/// A place that takes a streaming job's files. [`TwoPhaseSink`] says what each step must ensure.
pub trait FileDestination: Send + Sync {
    fn id(&self) -> SinkId;

    fn layout(&self, table: &SinkTable) -> Result<FileLayout>;

    /// Fails if files of this `table` cannot grow with a stream here.
    fn check_table(&self, _table: &SinkTable) -> Result<()> {
        Ok(())
    }

    fn find_marker(&self) -> io::Result<Option<StoredMarker>>;

    fn is_intact(&self, job: &str, state: &FileSinkState) -> io::Result<bool>;

    /// Makes the files of `write` durable, where no reader sees them.
    fn stage(
        &self,
        layout: &FileLayout,
        write: SinkWrite,
        job: &str,
        state: &mut FileSinkState,
    ) -> io::Result<StagedFiles>;

    /// Puts the `staged` files in their places, and then stores `marker`. It is safe to repeat.
    fn publish(&self, staged: &StagedFiles, marker: &CommitMarker) -> io::Result<()>;

    /// Removes the files of `job`, and then its marker.
    fn remove_files_of(&self, job: &str) -> io::Result<()>;
}

pub struct FileStreamSink<D> {
    destination: D,
    /// The state after the last write, with the parts that a checkpoint does not store.
    last_state: Mutex<Option<FileSinkState>>,
}

impl<D: FileDestination + 'static> FileStreamSink<D> {
    pub fn boxed(destination: D) -> Box<dyn TwoPhaseSink> {
        Box::new(Self { destination, last_state: Mutex::new(None) })
    }
}

impl<D: FileDestination> FileStreamSink<D> {
    fn failed(&self) -> impl Fn(io::Error) -> Error {
        move |error| write_failure(self.destination.id(), error)
    }
}

impl<D: FileDestination> TwoPhaseSink for FileStreamSink<D> {
    fn id(&self) -> SinkId {
        self.destination.id()
    }

    fn update_mode(&self) -> UpdateMode {
        UpdateMode::WholeResult
    }

    fn check_table(&self, table: &SinkTable) -> Result<()> {
        self.destination.check_table(table)
    }

    fn row_check(&self, table: &SinkTable) -> Result<Option<RowCheck>> {
        self.destination.layout(table)?.into_row_check()
    }

    fn last_committed(&self, _checkpoint: &Path) -> Result<Option<CommitMarker>> {
        let stored = self.destination.find_marker().map_err(self.failed())?;
        Ok(stored.map(|stored| stored.marker))
    }

    fn is_intact(&self, job: &str, state: &SinkState) -> Result<bool> {
        self.destination.is_intact(job, &state.get()?).map_err(self.failed())
    }

    fn check_destination(&self, table: &SinkTable, state: &SinkState) -> Result<()> {
        state.get::<FileSinkState>()?.check_edit(self.destination.id(), &self.destination.layout(table)?)
    }

    fn prepare(
        &self,
        table: &SinkTable,
        write: SinkWrite,
        marker: &CommitMarker,
        state: &mut SinkState,
    ) -> Result<Prepared> {
        let layout = self.destination.layout(table)?;
        let last_state = self.last_state.lock().take();
        let mut files = match last_state {
            Some(last) if last.is_just_before(marker) => last,
            _ => state.get()?,
        };
        let staged = self.destination.stage(&layout, write, &marker.job, &mut files).map_err(self.failed())?;
        state.set(&files)?;
        *self.last_state.lock() = Some(files);
        Prepared::new(PREPARED_FILES, staged, Vec::new())
    }

    fn commit(&self, prepared: &Prepared, marker: &CommitMarker) -> Result<Vec<RefusedRow>> {
        self.destination.publish(&prepared.description(PREPARED_FILES)?, marker).map_err(self.failed())?;
        Ok(Vec::new())
    }

    fn roll_back(&self, job: &str, _checkpoint: &Path) -> Result<()> {
        self.destination.remove_files_of(job).map_err(self.failed())
    }
}
