//! Starts a job: loads the tables that it joins, and opens its streams.

use std::sync::Arc;

use datafusion::arrow::array::RecordBatch;
use datafusion::arrow::compute::concat_batches;
use datafusion::execution::SessionState;
use futures::TryStreamExt;
use tokio::time::Instant;
use weir_core::batch::own_bytes;

use super::schedule::Schedule;
use super::stall::Stall;
use super::streams::{self, Stream};
use super::{Job, RunningQuery, TICK_INTERVAL};
use crate::batch::{Bounded, explain_failure};
use crate::catalog::Table;
use crate::checkpoint::{Checkpoint, StreamRecord};
use crate::context::RuntimeContext;
use crate::planner::nullable;
use crate::stream::backlog::{Backlog, BacklogReader};
use crate::stream::feed::{Feed, Start};
use crate::stream::{Branch, CheckpointCoordinator, JobListener, Pipeline, Query};
use crate::{Mode, Result};

impl Job {
    /// Fails if these queries cannot run together.
    pub fn check(queries: &[&Pipeline], has_checkpoint: bool) -> Result<()> {
        streams::gather(queries, has_checkpoint).map(drop)
    }

    /// Reads the tables that the `queries` need, and opens each of their streams, once.
    pub async fn start(
        queries: Vec<Query>,
        mut coordinator: Option<CheckpointCoordinator>,
        listener: Option<Box<dyn JobListener>>,
        state: &SessionState,
        context: &Arc<RuntimeContext>,
    ) -> Result<Self> {
        let (streams, branch_ids) = {
            let pipelines: Vec<_> = queries.iter().map(|query| &query.pipeline).collect();
            streams::gather(&pipelines, coordinator.is_some())?
        };
        let tables: Vec<_> = queries.iter().flat_map(|query| query.pipeline.tables.clone()).collect();
        let mut table_memory = context.memory.reservation();
        for (plan, loaded) in tables {
            let schema = nullable(plan.schema().as_arrow());
            let rows = Bounded::plan(plan, state, context).await?.start()?;
            let batches: Vec<_> = rows.try_collect().await.map_err(explain_failure)?;
            let rows = concat_batches(&schema, &batches)?;
            table_memory.resize(table_memory.bytes() + own_bytes(&rows));
            let _ = loaded.set(rows);
        }

        let mut feeds = Vec::new();
        for Stream { table, branches } in streams {
            let stored = coordinator.as_mut().and_then(|coordinator| coordinator.stream(&table.name));
            let (start, backlog) = start_of(&table, &branches, stored, state, context).await?;
            let mut feed = Feed::start(table, branches, state.execution_props(), start, context)?;
            if let Some(backlog) = backlog {
                feed.adopt(backlog);
            }
            feeds.push(feed);
        }

        let resources = match &coordinator {
            Some(coordinator) => coordinator.resources(),
            None => context.resources(Arc::default()),
        };
        let running = |(query, branches)| RunningQuery { query, branches, stall: Stall::default() };
        let mut job = Self {
            feeds,
            queries: queries.into_iter().zip(branch_ids).map(running).collect(),
            context: context.clone(),
            coordinator,
            listener,
            schedule: Schedule::new(context.options.trigger, context.memory.clone()),
            resources,
            shortages: context.memory.add_job(),
            _table_memory: table_memory,
            has_deferred: false,
            is_writing_ahead: false,
            next_feed: 0,
            next_tick: Instant::now() + TICK_INTERVAL,
        };
        job.tell_listener(|listener, view| listener.on_start(view))?;
        Ok(job)
    }
}

/// Where a stream starts, given its `stored` position, and what each branch made of a backlog that was read elsewhere.
async fn start_of<'a>(
    table: &Table,
    branches: &[Branch],
    stored: Option<(StreamRecord, &'a mut Checkpoint)>,
    state: &SessionState,
    context: &RuntimeContext,
) -> Result<(Start<'a>, Option<Vec<Vec<RecordBatch>>>)> {
    let (position, checkpoint) = stored.unzip();
    let mut position = position.unwrap_or_default();
    let is_final = checkpoint.is_none() && context.options.mode == Mode::Drain;
    let mut outputs = None;
    // Statements in different time zones see the stream as different tables.
    if let Some(reader) = state.config().get_extension::<Box<dyn BacklogReader>>()
        && branches.iter().all(|branch| *branch.table == *table)
    {
        outputs = reader.read(Backlog { table, branches, position: &mut position, is_final }, state, context).await?;
    }
    let start = match (&outputs, checkpoint) {
        (None, None) => Start::Afresh,
        (Some(_), None) if is_final => Start::AtEnd,
        (_, checkpoint) => Start::After(position, checkpoint),
    };
    Ok((start, outputs))
}
