//! A script's checkpoint: where it is, and what it spares the statements that run before its streams.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use tempfile::TempDir;

use super::feed_columns::FeedColumns;
use super::write::Write;
use crate::catalog::Table;
use crate::checkpoint::{Checkpoint, Recovered, START_OVER, StatementRecord};
use crate::connectors::sink;
use crate::connectors::sink::{Destination, Replace};
use crate::context::RuntimeContext;
use crate::sql::{ObjectKind, Origin, Statement, Target};
use crate::stream::CheckpointCoordinator;
use crate::stream::Query;
use crate::{Error, Mode, Result, Script};

pub struct Resume {
    /// `None` for a script that can have no checkpoint.
    directory: Option<PathBuf>,
    /// How many groups of streaming statements have run. Each has a checkpoint of its own.
    stage: usize,
    opened: Option<(Checkpoint, Recovered)>,
    is_put_off: bool,
    has_skipped: bool,
    /// The checkpoint of a job whose tables last only for the session.
    scratch: Option<TempDir>,
    /// Whether a stream goes on from an earlier run.
    pub has_resumed: bool,
    feed_columns: Arc<FeedColumns>,
    shared: Arc<RuntimeContext>,
}

impl Resume {
    pub fn new(
        scripts: &[Script],
        statements: &[(Statement, Origin)],
        feed_columns: Arc<FeedColumns>,
        shared: Arc<RuntimeContext>,
    ) -> Self {
        let target = |(statement, _): &(Statement, Origin)| match statement {
            Statement::Insert(insert) => Some(match &insert.target {
                Target::Table(name) => name.to_string().to_lowercase(),
                Target::Location(options) => options
                    .iter()
                    .filter(|(name, _)| name == "location")
                    .map(|(_, path)| crate::hide_secrets(path))
                    .collect::<String>(),
            }),
            Statement::Create(create) if create.kind == ObjectKind::Table && create.query.is_some() => {
                Some(create.name.to_string())
            }
            _ => None,
        };
        let file = scripts.iter().rev().map(|script| Path::new(script.name())).find(|path| path.is_file());
        let by_default = statements.iter().find_map(target).map(|target| match file {
            Some(file) => file.with_file_name(".weir").join(file.file_stem().unwrap_or_default()),
            None => Path::new(".weir").join(format!("{:.200}", crate::connectors::file::partition::escape(&target))),
        });
        let options = &shared.options;
        let directory = options
            .state
            .clone()
            .or(by_default)
            .filter(|_| (options.mode != Mode::Batch || options.stream_location.is_some()) && !options.check_only);
        Self {
            directory,
            stage: 0,
            opened: None,
            is_put_off: false,
            has_skipped: false,
            scratch: None,
            has_resumed: false,
            feed_columns,
            shared,
        }
    }

    pub fn is_asked_for(&self) -> bool {
        self.shared.options.state.is_some()
    }

    /// The statements of the checkpoint that the streams which come next go on from.
    pub fn stored_statements(&self) -> Vec<StatementRecord> {
        let stored = self.opened.iter().flat_map(|(_, recovered)| &recovered.statements);
        stored.map(|(record, _)| record.clone()).collect()
    }

    fn stage_directory(&self) -> Option<PathBuf> {
        let directory = self.directory.clone()?;
        Some(if self.stage == 0 { directory } else { directory.join(format!("stage-{}", self.stage + 1)) })
    }

    /// Opens the checkpoint of the streams that come next, if they have one already, and gives its sinks.
    pub fn open(&mut self) -> Result<Vec<Destination>> {
        (self.opened, self.is_put_off) = (None, self.shared.options.fresh);
        if self.is_put_off { Ok(Vec::new()) } else { self.open_now() }
    }

    /// With `--fresh`, takes back what the job wrote. That waits until rows are to be read or written, so that a mistake
    /// in the statements before costs nothing.
    pub fn start_over(&mut self) -> Result<()> {
        std::mem::take(&mut self.is_put_off).then(|| self.open_now()).transpose().map(drop)
    }

    fn open_now(&mut self) -> Result<Vec<Destination>> {
        let existing = self.stage_directory().filter(|directory| Checkpoint::exists(directory));
        self.opened = existing.map(|directory| Checkpoint::open(directory, &self.shared)).transpose()?;
        if let Some((checkpoint, recovered)) = self.opened.as_ref().filter(|(_, it)| !it.streams.is_empty()) {
            self.has_resumed = true;
            self.feed_columns.restore(checkpoint.directory(), recovered.streams.iter().map(|it| it.name.clone()))?;
        }
        Ok(self.opened.as_ref().map(|(checkpoint, _)| checkpoint.destinations()).unwrap_or_default())
    }

    /// Whether a statement that would empty or fill `table` is to be skipped, since the job goes on there.
    pub fn spares(&mut self, Write { table, replace, .. }: &Write) -> Result<bool> {
        self.start_over()?;
        let destination = &Destination::of(table)?;
        self.opened.as_mut().map(|(checkpoint, _)| checkpoint.reach(destination)).transpose()?;
        // Starting over takes back only streamed rows, so those that an `INSERT INTO` added before them are still there.
        if let Some((checkpoint, _)) = self.opened.as_mut().filter(|(it, _)| it.former.contains(destination)) {
            if *replace == Replace::Nothing && !table.options.location.present_files()?.is_empty() {
                tracing::info!("{destination} still has the rows that it was seeded with, so they are not added again");
                return Ok(true);
            }
            checkpoint.former.retain(|former| former != destination);
        }
        let is_spared =
            self.opened.as_ref().is_some_and(|(checkpoint, _)| checkpoint.destinations().contains(destination));
        if is_spared {
            tracing::info!("the job goes on from its checkpoint, so {destination} is left as it is");
        }
        self.has_skipped |= is_spared;
        Ok(is_spared)
    }

    /// Gives `queries` their state and their sinks. `None` if they only print, and no checkpoint was asked for.
    pub fn start(
        &mut self,
        queries: &mut [Query],
        writes: Vec<Option<Write>>,
        scratch: Option<&Path>,
    ) -> Result<Option<CheckpointCoordinator>> {
        self.start_over()?;
        let is_passing = |write: &&Write| {
            scratch.is_some_and(|it| Path::new(&write.table.options.location.to_string()).starts_with(it))
        };
        let (passing, lasting): (Vec<&Write>, Vec<&Write>) = writes.iter().flatten().partition(is_passing);
        let is_wanted = !lasting.is_empty() || self.is_asked_for();
        let directory = match (passing.first(), self.stage_directory()) {
            (Some(write), _) if is_wanted => {
                return Err(Error::new(format!(
                    "`{}` lasts only for this run, and the job's checkpoint outlasts it",
                    write.table.name
                ))
                .with_help("give it a location, or run with --warehouse"));
            }
            (Some(_), _) => {
                let scratch =
                    TempDir::with_prefix("weir-").map_err(|error| Error::io("make a temporary directory", error))?;
                self.scratch.insert(scratch).path().to_owned()
            }
            (None, Some(directory)) if is_wanted => directory,
            _ => return Ok(None),
        };
        let (mut checkpoint, recovered) = match self.opened.take().filter(|_| is_wanted) {
            Some(opened) => opened,
            None => Checkpoint::open(directory, &self.shared)?,
        };
        (self.stage, self.has_skipped) = (self.stage + usize::from(is_wanted), false);
        let mut overwritten = Vec::new();
        for (query, write) in queries.iter_mut().zip(writes) {
            let Some(Write { table, replace, .. }) = write else { continue };
            let ((sink, is_new), destination) = (checkpoint.claim(&table)?, Destination::of(&table)?);
            if asks_to_fail(&table) || query.pipeline.branches.iter().any(|branch| asks_to_fail(&branch.table)) {
                checkpoint.fail_on_refusal(sink);
            }
            query.sink = Some((sink, destination));
            if is_new && replace != Replace::Nothing {
                overwritten.push((table, replace));
            }
        }
        self.feed_columns.save(checkpoint.directory())?;
        self.shared.observer.hold_rejects(is_wanted.then(|| checkpoint.default_rejects()));
        let durable = CheckpointCoordinator::resume(checkpoint, recovered, queries)?;
        // Only now is it sure that the job is not refused.
        overwritten.into_iter().try_for_each(|(table, replace)| sink::empty(&table, replace))?;
        Ok(Some(durable))
    }

    /// Fails if statements were skipped for the sake of streams that never came.
    pub fn finish(&self) -> Result<()> {
        match self.stage_directory().filter(|_| self.has_skipped && self.shared.options.stream_location.is_none()) {
            Some(directory) => Err(Error::in_data(format!(
                "the checkpoint in {} is of a job that wrote from a stream, and this one does not",
                directory.display()
            ))
            .with_help(START_OVER)),
            None => Ok(()),
        }
    }
}

/// Whether `on_bad_row = 'fail'` is written out. As a table's default, it is only about reading.
fn asks_to_fail(table: &Table) -> bool {
    let written = table.options.written.iter().rfind(|(name, _)| name == "on_bad_row");
    written.is_some_and(|(_, value)| value.eq_ignore_ascii_case("fail"))
}
