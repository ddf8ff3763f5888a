//! A script's checkpoint: where it is, and which of the statements before its streams are skipped when it resumes.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use tempfile::TempDir;

use super::feed_columns::FeedColumns;
use super::write::Write;
use crate::catalog::Table;
use crate::checkpoint::{
    Checkpoint, CheckpointLocation, DEFAULT_STATE, Recovered, START_OVER, SinkHandle, Sinks, StatementRecord,
};
use crate::connectors::file::partition::escape;
use crate::connectors::sink::{Replace, SinkId, UpdateMode};
use crate::context::RuntimeContext;
use crate::sql::{ObjectKind, Origin, Statement, Target};
use crate::stream::{CheckpointCoordinator, Query};
use crate::{Error, Mode, Result, Script};

/// A checkpoint's directory that is named for a table has at most this many characters of that name.
const MAX_NAME_CHARS: usize = 200;

pub struct Resume {
    /// A path or a URL. `None` for a script that can have no checkpoint.
    directory: Option<PathBuf>,
    /// How many stages have run: groups of streaming statements, each with a checkpoint of its own.
    pub stage: usize,
    /// The checkpoint of the next stage, if it has one already.
    opened: Option<(Checkpoint, Recovered)>,
    /// Whether `--fresh` has yet to roll the next stage back.
    is_roll_back_pending: bool,
    /// Whether a statement has been skipped for the sake of the next stage.
    has_skipped: bool,
    /// The checkpoint of a job whose tables last only for the session.
    scratch: Option<TempDir>,
    /// Whether a stream goes on from an earlier run.
    pub has_resumed: bool,
    feed_columns: Arc<FeedColumns>,
    context: Arc<RuntimeContext>,
}

/// The name of the table that `statement` writes, if it writes one.
fn written_table(statement: &Statement) -> Option<String> {
    match statement {
        Statement::Insert(insert) => Some(match &insert.target {
            Target::Table(name) => name.to_string().to_lowercase(),
            Target::Location(options) => {
                let locations = options.iter().filter(|(name, _)| name == "location");
                locations.map(|(_, location)| crate::hide_secrets(location)).collect::<String>()
            }
        }),
        Statement::Create(create) if create.kind == ObjectKind::Table && create.query.is_some() => {
            Some(create.name.to_string())
        }
        _ => None,
    }
}

/// Where a script that writes a table has its checkpoint: beside its file, or else under the name of that table.
fn default_directory(scripts: &[Script], statements: &[(Statement, Origin)]) -> Option<PathBuf> {
    let table = statements.iter().find_map(|(statement, _)| written_table(statement))?;
    let file = scripts.iter().rev().map(|script| Path::new(script.name())).find(|path| path.is_file());
    Some(match file {
        Some(file) => file.with_file_name(DEFAULT_STATE).join(file.file_stem().unwrap_or_default()),
        None => Path::new(DEFAULT_STATE).join(format!("{:.MAX_NAME_CHARS$}", escape(&table))),
    })
}

impl Resume {
    pub fn new(
        scripts: &[Script],
        statements: &[(Statement, Origin)],
        feed_columns: Arc<FeedColumns>,
        context: Arc<RuntimeContext>,
    ) -> Self {
        let options = &context.options;
        let may_stream = options.mode != Mode::Batch || options.stream_location.is_some();
        let mut directory = None;
        if may_stream {
            directory = options.state.clone().or_else(|| default_directory(scripts, statements));
        }
        Self {
            directory,
            stage: 0,
            opened: None,
            is_roll_back_pending: false,
            has_skipped: false,
            scratch: None,
            has_resumed: false,
            feed_columns,
            context,
        }
    }

    /// Whether `--state` asks for a checkpoint, which a job that only prints does not otherwise have.
    pub fn is_asked_for(&self) -> bool {
        self.context.options.state.is_some()
    }

    /// The statements of the checkpoint that the next stage resumes from.
    pub fn stored_statements(&self) -> Vec<StatementRecord> {
        let stored = self.opened.iter().flat_map(|(_, recovered)| &recovered.statements);
        stored.map(|(record, _)| record.clone()).collect()
    }

    /// Where the next stage keeps its checkpoint. `None` in a session that only plans, and so must not touch that.
    fn stage_directory(&self) -> Option<PathBuf> {
        self.checked_directory().filter(|_| !self.context.options.check_only)
    }

    /// Where the next stage would keep its checkpoint, for `weir check` to read.
    pub fn checked_directory(&self) -> Option<PathBuf> {
        let directory = self.directory.clone()?;
        Some(if self.stage == 0 { directory } else { directory.join(format!("stage-{}", self.stage + 1)) })
    }

    /// Opens the checkpoint of the next stage, if it has one already, and returns its sinks.
    pub fn open(&mut self) -> Result<Vec<SinkId>> {
        self.opened = None;
        self.is_roll_back_pending = self.context.options.fresh;
        if !self.is_roll_back_pending {
            self.open_checkpoint()?;
        }
        Ok(self.opened.iter().flat_map(|(checkpoint, _)| checkpoint.sinks.stored_ids()).collect())
    }

    /// With `--fresh`, rolls back what the job wrote. That waits until rows are to be read or written, so that a mistake
    /// in the statements before costs nothing.
    pub fn start_over(&mut self) -> Result<()> {
        if std::mem::take(&mut self.is_roll_back_pending) {
            self.open_checkpoint()?;
        }
        Ok(())
    }

    fn open_checkpoint(&mut self) -> Result<()> {
        let Some(directory) = self.stage_directory() else { return Ok(()) };
        let location = CheckpointLocation::new(&directory)?;
        if !location.has_checkpoint()? {
            return Ok(());
        }
        let (checkpoint, recovered) = self.opened.insert(Checkpoint::open(location, &self.context)?);
        if !recovered.streams.is_empty() {
            self.has_resumed = true;
            let streams = recovered.streams.iter().map(|stream| stream.name.clone());
            self.feed_columns.restore(checkpoint.directory(), streams)?;
        }
        Ok(())
    }

    /// Whether a bounded `write` is to be skipped, since it would empty or fill a table that the job goes on in.
    pub fn skips(&mut self, write: &Write) -> Result<bool> {
        self.start_over()?;
        let Some((checkpoint, _)) = &mut self.opened else { return Ok(false) };
        // No job goes on in a table that no stream can write.
        let Ok(sink) = write.stream_sink(&write.sink_table(false)) else { return Ok(false) };
        let id = sink.id();
        checkpoint.sinks.recover_declared(sink.as_ref())?;
        if checkpoint.sinks.is_rolled_back(&id) {
            // Only streamed rows are rolled back, so those that an `INSERT INTO` added before them are still there.
            if write.replace == Replace::Nothing && !write.table.options.location.present_files()?.is_empty() {
                tracing::info!("{id} still has the rows that it was seeded with, so they are not added again");
                return Ok(true);
            }
            checkpoint.sinks.note_filled(&id);
        }
        if !checkpoint.sinks.is_stored(&id) {
            return Ok(false);
        }
        tracing::info!("the job goes on from its checkpoint, so {id} is left as it is");
        self.has_skipped = true;
        Ok(true)
    }

    /// Gives `queries` their state and the sinks of their `writes`. Tables under `scratch` last only for the session.
    ///
    /// Returns `None` if they only print, and no checkpoint was asked for.
    pub fn start(
        &mut self,
        queries: &mut [Query],
        writes: Vec<Option<Write>>,
        scratch: Option<&Path>,
    ) -> Result<Option<CheckpointCoordinator>> {
        self.start_over()?;
        let is_temporary = |write: &&Write| {
            scratch.is_some_and(|scratch| Path::new(&write.table.options.location.to_string()).starts_with(scratch))
        };
        let (temporary, lasting): (Vec<&Write>, Vec<&Write>) = writes.iter().flatten().partition(is_temporary);
        let is_lasting = !lasting.is_empty() || self.is_asked_for();
        let (mut checkpoint, recovered) = if is_lasting {
            if let Some(write) = temporary.first() {
                let name = &write.table.name;
                return Err(Error::new(format!(
                    "`{name}` lasts only for this run, and the job's checkpoint outlasts it"
                ))
                .with_help("give it a location, or run with --warehouse"));
            }
            let Some(directory) = self.stage_directory() else { return Ok(None) };
            self.stage += 1;
            match self.opened.take() {
                Some(opened) => opened,
                None => Checkpoint::open(CheckpointLocation::new(&directory)?, &self.context)?,
            }
        } else if temporary.is_empty() {
            return Ok(None);
        } else {
            let scratch =
                TempDir::with_prefix("weir-").map_err(|error| Error::io("make a temporary directory", error))?;
            self.opened = None;
            Checkpoint::open(CheckpointLocation::new(self.scratch.insert(scratch).path())?, &self.context)?
        };
        self.has_skipped = false;
        let overwrites = claim_sinks(&mut checkpoint.sinks, queries, writes)?;
        self.feed_columns.save(checkpoint.directory())?;
        self.context.observer.hold_rejects(is_lasting.then(|| checkpoint.default_rejects()));
        let coordinator = CheckpointCoordinator::resume(checkpoint, recovered, queries, &self.context)?;
        // Tables are emptied only now that the job is sure not to be refused.
        for write in overwrites {
            write.batch_sink(self.context.memory_limit)?.commit_empty()?;
        }
        Ok(Some(coordinator))
    }

    /// Fails if statements were skipped for the sake of streams that never came.
    pub fn finish(&self) -> Result<()> {
        if self.has_skipped
            && self.context.options.stream_location.is_none()
            && let Some(directory) = self.stage_directory()
        {
            let here = directory.display();
            let message =
                format!("the checkpoint in {here} is of a job that wrote from a stream, and this one does not");
            return Err(Error::in_data(message).with_help(START_OVER));
        }
        Ok(())
    }
}

/// A sink, and the first statement that writes to it.
struct Claim {
    sink: SinkHandle,
    write: Write,
    is_updating: bool,
}

impl Claim {
    /// Fails unless another statement's `write` can go to the same sink.
    fn check_shared_with(&self, write: &Write, is_updating: bool) -> Result<()> {
        let SinkHandle { id, update_mode, .. } = &self.sink;
        if *update_mode == UpdateMode::Upsert && write.omitted != self.write.omitted {
            return Err(Error::new(format!("two statements give values to different columns of {id}"))
                .with_help("name the same columns in both, with NULL for those that one has no value for"));
        }
        // A changelog has one more column if its result is updating.
        let has_other_columns = *update_mode == UpdateMode::Changelog && is_updating != self.is_updating;
        if write.table != self.write.table || has_other_columns {
            return Err(Error::new(format!("two tables are written to {id}")).with_help("insert into one"));
        }
        Ok(())
    }
}

/// Gives each of the `queries` the sink of its write.
///
/// Returns the writes that overwrite a table which is new to the job.
fn claim_sinks(sinks: &mut Sinks, queries: &mut [Query], writes: Vec<Option<Write>>) -> Result<Vec<Write>> {
    let mut claims: Vec<Claim> = Vec::new();
    for (query, write) in queries.iter_mut().zip(writes) {
        let Some(write) = write else { continue };
        let is_updating = query.pipeline.plan.is_updating;
        let is_strict =
            asks_to_fail(&write.table) || query.pipeline.branches.iter().any(|branch| asks_to_fail(&branch.table));
        let table = write.sink_table(is_updating);
        let sink = write.stream_sink(&table)?;
        let id = sink.id();
        let handle = if let Some(earlier) = claims.iter().find(|claim| claim.sink.id == id) {
            earlier.check_shared_with(&write, is_updating)?;
            earlier.sink.clone()
        } else {
            let handle = sinks.claim(sink, table)?;
            claims.push(Claim { sink: handle.clone(), write, is_updating });
            handle
        };
        if is_strict {
            sinks.fail_on_refusal(&handle);
        }
        query.sink = Some(handle);
    }
    claims.retain(|claim| claim.write.replace != Replace::Nothing && !sinks.is_stored(&claim.sink.id));
    Ok(claims.into_iter().map(|claim| claim.write).collect())
}

/// Whether `on_bad_row = 'fail'` is written out. As a table's default, it is only about reading.
fn asks_to_fail(table: &Table) -> bool {
    let written = table.options.written.iter().rfind(|(name, _)| name == "on_bad_row");
    written.is_some_and(|(_, value)| value.eq_ignore_ascii_case("fail"))
}
