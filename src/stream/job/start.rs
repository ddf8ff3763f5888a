//! Starts a job: loads the tables that it joins, and opens its streams.

use std::sync::Arc;

use datafusion::arrow::array::RecordBatch;
use datafusion::arrow::compute::concat_batches;
use datafusion::execution::SessionState;
use futures::TryStreamExt;
use tokio::time::Instant;

use super::memory::MemoryCheck;
use super::schedule::Schedule;
use super::stall::Stall;
use super::streams::{self, Stream};
use super::{Job, RunningQuery, TICK_INTERVAL};
use crate::Result;
use crate::batch::{Bounded, explain_failure};
use crate::catalog::Table;
use crate::checkpoint::{Checkpoint, StreamRecord};
use crate::context::RuntimeContext;
use crate::planner::nullable;
use crate::stream::feed::{Feed, Start};
use crate::stream::{Branch, CheckpointCoordinator, JobListener, Pipeline, Query};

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
        for (plan, loaded) in tables {
            let schema = nullable(plan.schema().as_arrow());
            let rows = Bounded::plan(plan, state, context).await?.start()?;
            let batches: Vec<_> = rows.try_collect().await.map_err(explain_failure)?;
            let _ = loaded.set(concat_batches(&schema, &batches)?);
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

        let running = |(query, branches)| RunningQuery { query, branches, stall: Stall::default() };
        let mut job = Self {
            feeds,
            queries: queries.into_iter().zip(branch_ids).map(running).collect(),
            context: context.clone(),
            coordinator,
            listener,
            schedule: Schedule::new(context.options.trigger),
            memory: MemoryCheck::new(context.memory_limit),
            next_feed: 0,
            next_tick: Instant::now() + TICK_INTERVAL,
        };
        job.tell_listener(|listener, view| listener.on_start(view))?;
        Ok(job)
    }
}

/// Where a stream starts, given where it `was`, and what a cluster has made of its files before that.
#[cfg_attr(not(feature = "cluster"), expect(unused))]
async fn start_of<'a>(
    table: &Table,
    branches: &[Branch],
    mut was: Option<(StreamRecord, &'a mut Checkpoint)>,
    state: &SessionState,
    shared: &RuntimeContext,
) -> Result<(Start<'a>, Option<Vec<Vec<RecordBatch>>>)> {
    #[cfg(not(feature = "cluster"))]
    let outputs = None;
    #[cfg(feature = "cluster")]
    let outputs = if branches.iter().any(|branch| *branch.table != *table) {
        None
    } else {
        let (is_final, mut unsaved) =
            (was.is_none() && shared.options.mode == crate::Mode::Drain, StreamRecord::default());
        let stream = was.as_mut().map_or(&mut unsaved, |(stream, _)| stream);
        let outputs = crate::cluster::read_backlog(table, branches, stream, is_final, state, shared).await?;
        if outputs.is_some() && was.is_none() {
            return Ok((if is_final { Start::AtEnd } else { Start::After(unsaved, None) }, outputs));
        }
        outputs
    };
    Ok((was.map_or(Start::Afresh, |(stream, checkpoint)| Start::After(stream, Some(checkpoint))), outputs))
}
