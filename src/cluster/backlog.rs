//! The files that a stream has when it starts, read and pre-aggregated on the cluster.
//!
//! Each file is one input with a watermark of its own, and unread files hold the stream's watermark back. So an
//! executor that has one whole file finds the same rows late as the job would have.

use std::collections::HashSet;
use std::future::poll_fn;
use std::sync::Arc;

use async_trait::async_trait;
use datafusion::arrow::array::RecordBatch;
use datafusion::arrow::datatypes::Schema;
use datafusion::execution::SessionState;
use serde::{Deserialize, Serialize};

use super::Cluster;
use super::account::{Account, record_accounts};
use super::link::{Link, Round};
use super::shard_exec::ShardExec;
use super::sharding::{Division, shard_count, shards};
use super::task::{ShardReader, Task, Work};
use super::wire::{Batches, SentBranch, SentTable};
use crate::batch::scan::text_size;
use crate::catalog::ColumnKind;
use crate::checkpoint::StreamRecord;
use crate::connectors::file::listing::is_replaceable_part;
use crate::connectors::source::{Ending, FileEntry, InputId};
use crate::context::RuntimeContext;
use crate::operators::{Aggregation, Step, WatermarkState};
use crate::stream::Branch;
use crate::stream::backlog::{Backlog, BacklogReader};
use crate::stream::feed::{Feed, Start};
use crate::{Error, Result};

/// What an executor is to do with each file of a backlog.
#[derive(Debug, Serialize, Deserialize)]
pub struct BacklogWork {
    branches: Vec<SentBranch>,
    /// The stream's watermark before the backlog.
    clock: Option<WatermarkState>,
    /// See [`Backlog::is_final`].
    is_final: bool,
}

/// Where the stream stands after one file, and what each branch made of it.
#[derive(Serialize, Deserialize)]
pub struct FileOutcome {
    position: StreamRecord,
    partials: Vec<Batches>,
}

#[async_trait]
impl BacklogReader for Cluster {
    async fn read(
        &self,
        backlog: Backlog<'_>,
        state: &SessionState,
        context: &RuntimeContext,
    ) -> Result<Option<Vec<Vec<RecordBatch>>>> {
        let table = backlog.table;
        let files = new_files(&backlog, context).await?;
        if files.is_empty() {
            return Ok(None);
        }
        let (sent_table, work) = match prepare(&backlog, &files) {
            Ok(prepared) => prepared,
            Err(error) => {
                tracing::info!("`{}` is read here, and not on the cluster: {}", table.name, error.message());
                return Ok(None);
            }
        };
        let link = Link::open(&self.scheduler, state.config()).await?;
        let task = Task {
            table: sent_table,
            work: Work::Backlog(work),
            output: Batches::empty(Arc::new(Schema::empty())),
            report_to: link.report_address(Round(0), 0)?,
        };
        let count = shard_count(text_size(table, &files)).max(context.options.threads.get()).min(files.len());
        let plan = ShardExec::of(task, &shards(table, &files, count, Division::WholeFiles))?;
        let accounts = link.run(Round(0), &plan).await?.take_accounts(0);
        record_accounts(table, &files, &accounts, context)?;

        let mut outputs = vec![Vec::new(); backlog.branches.len()];
        for account in accounts {
            let Some(FileOutcome { position, partials }) = account.backlog else { continue };
            for (output, partials) in outputs.iter_mut().zip(partials) {
                output.extend(partials.batches);
            }
            move_past(backlog.position, position, &files[account.piece.file]);
        }
        Ok(Some(outputs))
    }
}

/// The files of `backlog` that the cluster may read.
async fn new_files(backlog: &Backlog<'_>, context: &RuntimeContext) -> Result<Vec<FileEntry>> {
    let options = &backlog.table.options;
    let inputs = &backlog.position.inputs;
    // Among files that may have been rotated, only the job can tell which are new.
    let may_be_rotated = !inputs.is_empty() && options.location.is_local();
    if !options.location.has_files() || may_be_rotated || options.from_end {
        return Ok(Vec::new());
    }
    let known: HashSet<_> =
        inputs.values().flatten().filter_map(|it| Some(it.state.position.as_ref()?.entry.name.clone())).collect();
    let mut files = context.inputs.files(options, true).await?;
    files.retain(|file| !known.contains(&file.name) && (backlog.is_final || !is_replaceable_part(&file.path)));
    Ok(files)
}

/// What is sent to the executors. Fails if they cannot do the work.
fn prepare(backlog: &Backlog, files: &[FileEntry]) -> Result<(SentTable, BacklogWork)> {
    let mut columns = backlog.branches.iter().flat_map(|branch| &branch.columns);
    if columns.any(|&column| backlog.table.columns[column].kind == ColumnKind::Arrived) {
        return Err(Error::new("a query goes by when its rows arrive"));
    }
    let table = SentTable::of(backlog.table, files)?;
    let branches = backlog.branches.iter().map(SentBranch::of).collect::<Result<_>>()?;
    Ok((table, BacklogWork { branches, clock: backlog.position.clock.clone(), is_final: backlog.is_final }))
}

/// Adds to the position of a `stream` that it has read `file`, after which an executor stood at `after_file`.
fn move_past(stream: &mut StreamRecord, after_file: StreamRecord, file: &FileEntry) {
    let before = stream.clock.take();
    stream.clock = after_file.clock.map(|clock| clock.after_backlog(before));
    for mut input in after_file.inputs.into_values().flatten() {
        // A file on a shared drive has another identity on each machine.
        if let Some(position) = &mut input.state.position {
            position.entry = file.clone();
        }
        stream.inputs.insert(InputId(stream.next_input), Some(input));
        stream.next_input += 1;
    }
}

impl BacklogWork {
    /// On an executor, reads the file of `account`, and puts the outcome there.
    pub async fn read(&self, reader: &ShardReader, account: &mut Account) -> Result<()> {
        let ShardReader { table, files, state, context } = reader;
        let entry = &files[account.piece.file];
        let task_context = state.task_ctx();
        let branches = self.branches.iter().map(|it| it.receive(table, &task_context)).collect::<Result<Vec<_>>>()?;
        let ending =
            if self.is_final { Some(Ending::Complete) } else { entry.object.is_some().then_some(Ending::ForNow) };
        let position = StreamRecord { clock: self.clock.clone(), ..StreamRecord::default() };
        let start = Start::Piece(position, entry.clone(), files.clone(), ending);
        let mut feed = Feed::start(table.clone(), branches.clone(), state.execution_props(), start, context)?;
        feed.intake.is_quiet = true;
        while let Some(item) = poll_fn(|cx| feed.intake.poll_next(cx)).await {
            feed.absorb(item?, context)?;
            for (partials, branch) in feed.outputs.iter_mut().zip(&branches) {
                if let Some(aggregation) = aggregation_of(branch) {
                    aggregation.merge_if_due(partials)?;
                }
            }
        }
        let mut merged = Vec::new();
        for (mut partials, branch) in std::mem::take(&mut feed.outputs).into_iter().zip(&branches) {
            if let Some(aggregation) = aggregation_of(branch) {
                partials = vec![aggregation.merge(&partials)?];
            }
            merged.push(Batches { schema: partials[0].schema(), batches: partials });
        }
        account.backlog = Some(FileOutcome { position: feed.record(true), partials: merged });
        account.take_notices(&mut feed.intake);
        Ok(())
    }
}

/// The aggregation whose partials `branch` gives, if it gives any.
fn aggregation_of(branch: &Branch) -> Option<&Arc<Aggregation>> {
    match branch.steps.0.last() {
        Some(Step::PreAggregate(aggregation)) => Some(aggregation),
        _ => None,
    }
}
