//! The files that a stream has when it starts, read and added up on the cluster.
//!
//! Each is one input with a watermark of its own, and unread files hold time back. So an executor that has one whole
//! file finds the same rows late as the job would have.

use std::future::poll_fn;
use std::sync::Arc;

use datafusion::arrow::array::RecordBatch;
use datafusion::arrow::datatypes::Schema;
use datafusion::execution::SessionState;
use serde::{Deserialize, Serialize};

use super::client::{Failure, Link, settle, shard_count, shards};
use super::shard::{Account, Reading, ShardExec, Work};
use super::wire::{Batches, SentBranch, SentTable};
use crate::batch::scan::text_size;
use crate::catalog::{ColumnKind, Table};
use crate::checkpoint::StreamRecord;
use crate::connectors::source::{Ending, FileEntry, InputId, is_replaceable_part};
use crate::context::RuntimeContext;
use crate::operators::{ClockState, Step};
use crate::stream::Branch;
use crate::stream::feed::{Feed, Start};
use crate::{Error, Result};

#[derive(Debug, Serialize, Deserialize)]
pub struct Backlog {
    branches: Vec<SentBranch>,
    clock: Option<ClockState>,
    /// Whether the files are read for good, and not to go on in them.
    is_final: bool,
}

/// Where the stream stands after one file, and what each branch made of it.
#[derive(Serialize, Deserialize)]
pub struct Outcome {
    stream: StreamRecord,
    partials: Vec<Batches>,
}

impl Backlog {
    pub async fn read(&self, reading: &Reading, entry: &FileEntry, account: &mut Account) -> Result<()> {
        let (context, table) = (reading.state.task_ctx(), &reading.table);
        let branches = self.branches.iter().map(|it| it.receive(table, &context)).collect::<Result<Vec<_>>>()?;
        let ending = if self.is_final { Some(Ending::Complete) } else { entry.object.as_ref().map(|_| Ending::ForNow) };
        let start = Start::Piece(
            StreamRecord { clock: self.clock.clone(), ..StreamRecord::default() },
            entry.clone(),
            reading.files.clone(),
            ending,
        );
        let mut feed =
            Feed::start(table.clone(), branches.clone(), reading.state.execution_props(), start, &reading.shared)?;
        feed.intake.is_quiet = true;
        let combine = |outputs: &mut Vec<RecordBatch>, branch: &Branch| match branch.steps.0.last() {
            Some(Step::PreAggregate(aggregation)) => aggregation.combine(outputs).map(|one| *outputs = vec![one]),
            _ => Ok(()),
        };
        while let Some(item) = poll_fn(|cx| feed.intake.poll_next(cx)).await {
            feed.absorb(item?, &reading.shared)?;
            // Once they come to as many rows as the first, so that adding them up stays linear.
            let is_due = |all: &Vec<RecordBatch>| {
                all.len() > 16 && all[1..].iter().map(RecordBatch::num_rows).sum::<usize>() > all[0].num_rows()
            };
            feed.outputs
                .iter_mut()
                .zip(&branches)
                .filter(|(all, _)| is_due(all))
                .try_for_each(|(all, it)| combine(all, it))?;
        }
        feed.outputs.iter_mut().zip(&branches).try_for_each(|(all, it)| combine(all, it))?;
        let partials = std::mem::take(&mut feed.outputs).into_iter().map(|one| Batches(one[0].schema(), one)).collect();
        account.backlog = Some(Outcome { stream: feed.record(true), partials });
        account.take_notices(&mut feed.intake);
        Ok(())
    }
}

/// Has the cluster read the files that are new to `stream`, and notes there where they end, unless the read `is_final`.
///
/// Gives what each of the `branches` made of them, or `None` if the job is to read them itself.
pub async fn read_backlog(
    table: &Table,
    branches: &[Branch],
    stream: &mut StreamRecord,
    is_final: bool,
    state: &SessionState,
    shared: &RuntimeContext,
) -> Result<Option<Vec<Vec<RecordBatch>>>> {
    let options = &table.options;
    // Among files that may have been rotated, only the job can tell which are new.
    let can_tell = stream.inputs.is_empty() || !options.location.is_local();
    let Some(scheduler) =
        shared.options.cluster.as_ref().filter(|_| options.location.has_files() && can_tell && !options.from_end)
    else {
        return Ok(None);
    };
    let known: std::collections::HashSet<_> = stream
        .inputs
        .values()
        .flatten()
        .filter_map(|it| Some(it.state.position.as_ref()?.entry.name.clone()))
        .collect();
    let mut files = shared.inputs.files(options, true).await?;
    files.retain(|file| !known.contains(&file.name) && (is_final || !is_replaceable_part(&file.path)));
    let prepare = || {
        if branches.iter().flat_map(|it| &it.columns).any(|&column| table.columns[column].kind == ColumnKind::Arrived) {
            return Err(Error::new("a query goes by when its rows arrive"));
        }
        Ok((SentTable::of(table, &files)?, branches.iter().map(SentBranch::of).collect::<Result<_>>()?))
    };
    let (sent, sent_branches) = match prepare() {
        _ if files.is_empty() => return Ok(None),
        Ok(prepared) => prepared,
        Err(error) => {
            tracing::info!("`{}` is read here, and not on the cluster: {}", table.name, error.message());
            return Ok(None);
        }
    };
    let link = Link::open(scheduler, state.config()).await?;
    let work = Work::Backlog(Backlog { branches: sent_branches, clock: stream.clock.clone(), is_final });
    let task = link.task((0, 0), sent, work, Batches(Arc::new(Schema::empty()), Vec::new()))?;
    let count = shard_count(text_size(table, &files)).max(shared.options.threads.get()).min(files.len());
    let done = link.run(0, &ShardExec::of(task, &shards(table, &files, count, false))?).await;
    let (_, accounts) = done.map_err(|(Failure::Input(error, ..) | Failure::Other(error))| error)?;
    settle(table, &files, accounts.iter(), shared)?;

    let mut outputs = vec![Vec::new(); branches.len()];
    for ((_, file, _), (_, account)) in accounts {
        let Some(Outcome { stream: own, partials }) = account.backlog else { continue };
        outputs.iter_mut().zip(partials).for_each(|(all, Batches(_, batches))| all.extend(batches));
        let before = stream.clock.take();
        stream.clock = own.clock.map(|clock| clock.after_backlog(before));
        for mut input in own.inputs.into_values().flatten() {
            // A file on a shared drive has another identity on each machine.
            input.state.position.iter_mut().for_each(|position| position.entry = files[file].clone());
            stream.inputs.insert(InputId(stream.next_input), Some(input));
            stream.next_input += 1;
        }
    }
    Ok(Some(outputs))
}
