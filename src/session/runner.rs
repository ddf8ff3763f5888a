//! Runs the statements of a script in order.

use datafusion::logical_expr::LogicalPlan;
use futures::StreamExt;
use tokio::sync::mpsc;

use super::{Session, state};
use crate::catalog::Relation;
use crate::operator::Changes;
use crate::plan::{self, Pipeline};
use crate::results::Outlet;
use crate::runtime::{self, Job, Query};
use crate::source::{self, Location};
use crate::sql::{Emit, Origin, Planner, Statement};
use crate::{Error, Mode, Result, ResultKind, Rows, Script};

pub async fn run(session: Session, scripts: Vec<Script>, queries: mpsc::Sender<Result<Rows>>) {
    let runner = Runner { session: session.clone(), queries: queries.clone(), waiting: Vec::new() };
    // As its own task, so that a panic ends the script with an error and not in silence.
    let task = tokio_util::task::AbortOnDropHandle::new(tokio::spawn(runner.run(scripts)));
    let result = task.await.map_err(Error::from).flatten();
    session.shared.observer.warn_of_the_rest();
    if let Err(error) = result {
        let _ = queries.send(Err(error)).await;
    }
}

/// A streaming query that has been planned, and has not started.
struct Waiting {
    pipeline: Pipeline,
    plan: LogicalPlan,
    names: Vec<String>,
    origin: Origin,
    has_end: bool,
}

struct Runner {
    session: Session,
    queries: mpsc::Sender<Result<Rows>>,
    waiting: Vec<Waiting>,
}

impl Runner {
    async fn run(mut self, scripts: Vec<Script>) -> Result<()> {
        let variables = &self.session.shared.options.variables;
        let parsed = scripts.iter().map(|script| script.parse(variables)).collect::<Result<Vec<_>>>()?;
        for (statement, origin) in parsed.into_iter().flatten() {
            self.statement(statement, &origin).await.map_err(|error| origin.locate(error))?;
        }
        self.run_streams().await?;
        match self.session.summary() {
            summary if summary.rows_read > 0 && summary.rows_accepted == 0 => {
                Err(Error::in_data(format!("all {} rows were late or bad", summary.rows_read))
                    .with_help("check the declared columns and the delimiter against the rejects file"))
            }
            _ => Ok(()),
        }
    }

    async fn statement(&mut self, statement: Statement, origin: &Origin) -> Result<()> {
        match statement {
            Statement::CreateTable(definition) => {
                let checked = definition.clone();
                self.session.planning(origin, move |resolver| resolver.table(&checked)).await?;
                self.session.catalog.lock().create(*definition)
            }
            Statement::Query(query, emit) => {
                let (plan, names) = self
                    .session
                    .planning(origin, |resolver| Planner::new(resolver.state, resolver).query(query))
                    .await?;
                self.query(plan::mark_event_times(plan)?, names, emit, origin).await
            }
        }
    }

    async fn query(
        &mut self,
        plan: LogicalPlan,
        names: Vec<String>,
        emit: Option<Emit>,
        origin: &Origin,
    ) -> Result<()> {
        let (options, state) = (&self.session.shared.options, self.session.state());
        let relations = plan::relations(&plan)?;
        let streams: Vec<_> = relations.iter().filter(|it| it.table.is_stream && options.mode != Mode::Batch).collect();
        if !streams.is_empty() {
            let has_end = options.mode == Mode::Drain || streams.iter().all(|stream| ends_by_itself(stream));
            let emit = emit.or(options.prefer_changes.then_some(Emit::Changes));
            let plan = state::optimize_streaming(plan, &state)?;
            let pipeline = plan::compile(&plan, emit, has_end, state.execution_props())?;
            self.waiting.push(Waiting { pipeline, plan, names, origin: origin.clone(), has_end });
            return Ok(());
        }
        if !relations.is_empty() {
            self.wait_for_streams().await?;
        }
        let (outlet, rows) = Outlet::new(plan.schema().as_arrow(), &names, ResultKind::Bounded);
        let shared = &self.session.shared;
        let copy = async {
            let mut batches = runtime::execute(plan, &state, shared).await?;
            let _ = self.queries.send(Ok(rows)).await;
            while let Some(batch) = tokio::select! { batch = batches.next() => batch, () = outlet.closed() => None } {
                outlet.send(Changes::inserts(vec![batch?]), None, shared.observer.rows_read()).await?;
            }
            Ok(())
        };
        let result = self.session.until_stopped(copy).await.map_err(|error| origin.locate(error));
        outlet.finish(result.clone()).await;
        result
    }

    /// Runs the streaming queries so far to their end, for a statement that must come after them.
    async fn wait_for_streams(&mut self) -> Result<()> {
        if let Some(endless) = self.waiting.iter().find(|waiting| !waiting.has_end) {
            return Err(Error::new(format!(
                "this would never run: the query at {} never ends",
                endless.origin.label()
            ))
            .with_help("move it before that query, or run with --drain"));
        }
        self.run_streams().await
    }

    async fn run_streams(&mut self) -> Result<()> {
        let waiting = std::mem::take(&mut self.waiting);
        let Some(first) = waiting.first().map(|first| first.origin.clone()) else { return Ok(()) };
        let has_end = waiting.iter().all(|query| query.has_end);
        let (mut queries, mut results) = (Vec::new(), Vec::new());
        for Waiting { pipeline, plan, names, origin, .. } in waiting {
            let kind = if pipeline.is_changing { ResultKind::Changing } else { ResultKind::Growing };
            let (outlet, rows) = Outlet::new(plan.schema().as_arrow(), &names, kind);
            queries.push(Query { pipeline, outlet, label: origin.label().into() });
            results.push(rows);
        }
        let job = Job::start(queries, self.session.state().execution_props(), &self.session.shared);
        let job = job.map_err(|error| first.locate(error))?;
        for rows in results {
            let _ = self.queries.send(Ok(rows)).await;
        }
        job.run(has_end).await
    }
}

fn ends_by_itself(stream: &Relation) -> bool {
    match &stream.table.options.location {
        Location::Stdin => true,
        Location::Files(path) => source::is_pipe(path),
        Location::Connect(_) | Location::Listen(_) => false,
    }
}
