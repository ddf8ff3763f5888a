//! The protocol between a streaming job's checkpoint and its sinks.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use datafusion::arrow::array::RecordBatch;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::{ChangeBuffer, ResultView, SinkId, SinkTable};
use crate::{Error, Result};

/// The destination of a streaming job, which is written by two-phase commit.
///
/// A job numbers its writes to a sink from 1, and makes at most one for each checkpoint:
///
/// ```text
///               prepare              the checkpoint is stored            commit
/// committed N ──────────▶ prepared ───────────────────────────▶ decided ────────▶ committed N + 1
///      ▲                     │                                   │   ▲
///      └─────── crash ───────┘                                   └───┘
///      the next run prepares other rows               crash: the next run commits again
///
///               roll_back (--fresh)
/// committed N ─────────────────────▶ no rows of the job, and no marker
/// ```
///
/// Every row arrives exactly once if a sink keeps these invariants:
///
/// 1. Readers see nothing of a write that is only prepared, and a later `prepare` is not disturbed by it.
/// 2. Once `prepare` has returned, its [`Prepared`] is all that `commit` needs, even in another process.
/// 3. `commit` stores its [`CommitMarker`] together with the rows or after them, and never before. Until the marker
///    is stored, `commit` can be repeated without doubling a row. A sink that cannot promise that is at least once.
/// 4. No row makes `commit` fail for good, since the job could never get past it. Such a row is found by the
///    [`row_check`](Self::row_check), or is left out by `commit` and returned as refused.
///
/// Making a sink reaches no server and writes nothing. The methods that recovery needs take no [`SinkTable`], since
/// the job may no longer declare the table.
pub trait TwoPhaseSink: Send + Sync {
    /// The name by which the checkpoint knows the destination.
    fn id(&self) -> SinkId;

    /// How the sink takes the result of an updating query.
    fn update_mode(&self) -> UpdateMode {
        UpdateMode::Changelog
    }

    /// Fails if a stream cannot be written to `table`. It is called while planning, so it reaches no server.
    fn check_table(&self, _table: &SinkTable) -> Result<()> {
        Ok(())
    }

    /// A check that the engine runs on each result, so that rows which the sink cannot hold become rejects.
    fn row_check(&self, _table: &SinkTable) -> Result<Option<RowCheck>> {
        Ok(None)
    }

    /// The marker of the last write that any job committed here.
    ///
    /// `checkpoint` is the directory of the job that asks. A destination with no room for a marker keeps it there.
    fn last_committed(&self, checkpoint: &Path) -> Result<Option<CommitMarker>>;

    /// Whether the destination still holds the rows that `job` wrote, as far as can be told cheaply.
    ///
    /// It is called when a job resumes and has found the marker that it expected.
    fn is_intact(&self, _job: &str, _state: &SinkState) -> Result<bool> {
        Ok(true)
    }

    /// Fails if the destination, as it is now, cannot take the columns of `table`. It changes nothing.
    ///
    /// It is called once in each run, before the first `prepare`.
    fn check_destination(&self, _table: &SinkTable, _state: &SinkState) -> Result<()> {
        Ok(())
    }

    /// Phase one: stages the `write` that is to be committed with `marker`.
    fn prepare(
        &self,
        table: &SinkTable,
        write: SinkWrite,
        marker: &CommitMarker,
        state: &mut SinkState,
    ) -> Result<Prepared>;

    /// Some of the rows that `commit` would refuse, if there are any. It changes nothing.
    ///
    /// It is called before the checkpoint is stored, for a job that is to stop at a refused row.
    fn dry_run(&self, _prepared: &Prepared) -> Result<Vec<RefusedRow>> {
        Ok(Vec::new())
    }

    /// Phase two: makes the write visible and durable, stores `marker`, and returns the rows that were refused.
    fn commit(&self, prepared: &Prepared, marker: &CommitMarker) -> Result<Vec<RefusedRow>>;

    /// The rows that `commit` returned for the last write, which has this `marker`. It changes nothing.
    ///
    /// Recovery asks, so that a crash just after the commit cannot keep them from the rejects. A sink that refuses rows
    /// therefore stores which they are with its marker.
    fn last_refused(&self, _prepared: &Prepared, _marker: &CommitMarker) -> Result<Vec<RefusedRow>> {
        Ok(Vec::new())
    }

    /// Deletes the rows that `job` has written, and then its marker. It must not delete the rows of anyone else.
    ///
    /// `checkpoint` is as for [`Self::last_committed`].
    fn roll_back(&self, job: &str, checkpoint: &Path) -> Result<()>;
}

/// How a sink takes the result of an updating query.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum UpdateMode {
    /// The sink gets a [view](SinkWrite::results) of the whole result with each write, and no changes of it.
    WholeResult,
    /// The sink gets changes, and applies them by the table's primary key. The columns that a statement omits keep
    /// their values.
    Upsert,
    /// The sink gets changes, and passes each on as a record.
    Changelog,
}

/// Fails on a batch that has a row which the sink cannot hold. It must be deterministic.
pub type RowCheck = Box<dyn Fn(&RecordBatch) -> Result<()> + Send + Sync>;

/// What a destination stores with each write, to say whose it is and how far it has come.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct CommitMarker {
    /// The job's unique name, which lasts as long as its checkpoint.
    pub job: String,
    /// The directory of the job's checkpoint.
    #[serde(rename = "state")]
    pub checkpoint: PathBuf,
    /// How many writes the job has committed here, this one included.
    pub writes: u64,
}

impl CommitMarker {
    /// Whether both markers are of the same write of the same job.
    pub fn is_same_write(&self, other: &Self) -> bool {
        self.job == other.job && self.writes == other.writes
    }

    /// Whether `next` is of the same job's next write.
    pub fn is_followed_by(&self, next: &Self) -> bool {
        self.job == next.job && self.writes + 1 == next.writes
    }
}

/// What a job has for a sink since its last write.
#[derive(Default)]
#[non_exhaustive]
pub struct SinkWrite {
    /// The changes that are final.
    pub changes: ChangeBuffer,
    /// Changes that are not final, such as the windows that are open when `--drain` ends. They replace the open rows
    /// of the write before; `None` leaves those as they are. A sink that cannot replace rows may ignore them, since
    /// they come again once they are final.
    pub open: Option<ChangeBuffer>,
    /// For a sink of [`UpdateMode::WholeResult`], the result of each updating statement that writes to it, changed or
    /// not. They replace the results of the write before.
    pub results: Vec<Arc<dyn ResultView>>,
    /// Whether the job's input has ended, so that this run makes no more writes.
    pub ends_run: bool,
}

/// A write that has been prepared. The checkpoint stores it, and does not look inside.
#[derive(Clone, Debug)]
pub struct Prepared {
    /// A JSON object with one member, which is named for the kind of description.
    pub(crate) description: Value,
    /// Bytes to keep in the checkpoint: the rows themselves, for a destination that has nowhere to stage them.
    pub data: Vec<u8>,
}

impl Prepared {
    /// A write with a `description` for `commit` to go by. `kind` names the description's format.
    pub fn new(kind: &str, description: impl Serialize, data: Vec<u8>) -> Result<Self> {
        let description = serde_json::to_value(description).map_err(|error| Error::io("describe a write", error))?;
        Ok(Self { description: Value::from_iter([(kind, description)]), data })
    }

    /// The description that was given to [`Self::new`] with this `kind`.
    pub fn description<T: DeserializeOwned>(&self, kind: &str) -> Result<T> {
        let other_kind = || Error::in_data("the checkpoint has a write for another kind of sink");
        let description = self.description.get(kind).ok_or_else(other_kind)?;
        T::deserialize(description).map_err(|error| Error::io("read a write from the checkpoint", error))
    }
}

/// What a sink remembers from one write to the next. The checkpoint stores it, and does not look inside.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(transparent)]
pub struct SinkState(Value);

impl SinkState {
    /// What was last [set](Self::set), or else the default.
    pub fn get<T: DeserializeOwned + Default>(&self) -> Result<T> {
        let stored = Option::<T>::deserialize(&self.0);
        Ok(stored.map_err(|error| Error::io("read a sink's state from the checkpoint", error))?.unwrap_or_default())
    }

    /// Replaces the state. It is stored with the write that is being prepared.
    pub fn set(&mut self, state: impl Serialize) -> Result<()> {
        self.0 = serde_json::to_value(state).map_err(|error| Error::io("store a sink's state", error))?;
        Ok(())
    }
}

/// A row that a destination has refused, for the rejects file.
pub struct RefusedRow {
    /// The row as CSV.
    pub text: Vec<u8>,
    /// Why it was refused.
    pub reason: String,
    /// Whether it is one of the [open rows](SinkWrite::open), which the next run writes again.
    pub is_open: bool,
}
