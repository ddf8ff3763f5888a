//! Runs the statements of a script in order.

use datafusion::arrow::array::RecordBatch;
use datafusion::logical_expr::LogicalPlan;
use datafusion::sql::sqlparser::ast::Ident;
use futures::TryStreamExt;
use std::sync::Arc;
use tokio::sync::mpsc;

use super::show::text_table;
use super::write::Write;
use super::{Session, state};
use crate::catalog::Relation;
use crate::operator::Changes;
use crate::plan::{self, Outline, Pipeline, Running, Settings, expand_windows};
use crate::results::Outlet;
use crate::runtime::{self, Bounded, Job, Query, explain_failure};
use crate::source::{self, Location};
use crate::sql::{Emit, Origin, Statement};
use crate::{Error, Mode, Result, ResultKind, Rows, Script};

pub async fn run(session: Session, scripts: Vec<Script>, queries: mpsc::Sender<Result<Rows>>) {
    let runner = Runner { session: session.clone(), queries: queries.clone(), waiting: Vec::new(), announced: 0 };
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

enum Compiled {
    Streaming(Box<Waiting>),
    Bounded(Box<LogicalPlan>),
}

struct Runner {
    session: Session,
    queries: mpsc::Sender<Result<Rows>>,
    waiting: Vec<Waiting>,
    /// How many results have been handed to the caller.
    announced: usize,
}

impl Runner {
    async fn run(mut self, scripts: Vec<Script>) -> Result<()> {
        let (variables, before) = (&self.session.shared.options.variables, self.session.summary());
        let parsed = scripts.iter().map(|script| script.parse(variables)).collect::<Result<Vec<_>>>()?;
        for (statement, origin) in parsed.into_iter().flatten() {
            loop {
                let (outgrown, announced) = (self.session.shared.inputs.outgrown_count(), self.announced);
                match self.statement(statement.clone(), &origin).await {
                    // Inferred columns were too narrow, and nobody has seen a row yet.
                    Err(_) if self.session.shared.inputs.outgrown_count() > outgrown && self.announced == announced => {
                    }
                    done => break done.map_err(|error| origin.locate(error))?,
                }
            }
        }
        self.run_streams().await?;
        let after = self.session.summary();
        match after.rows_read - before.rows_read {
            read if read > 0 && after.rows_accepted == before.rows_accepted => {
                Err(Error::in_data(format!("all {read} rows were late or bad"))
                    .with_help("check the declared columns and the delimiter against the rejects file"))
            }
            _ => Ok(()),
        }
    }

    async fn statement(&mut self, statement: Statement, origin: &Origin) -> Result<()> {
        let (session, lower) = (self.session.clone(), |name: Ident| name.value.to_lowercase());
        match statement {
            Statement::Query(query, emit) => {
                let (plan, names) = session.planning(origin, |resolver| resolver.planner().query(query)).await?;
                match self.compile(plan, emit, origin)? {
                    compiled if session.shared.options.check_only => self.report(compiled, "print", origin).await,
                    Compiled::Streaming(mut query) => {
                        query.names = names;
                        self.waiting.push(*query);
                        Ok(())
                    }
                    Compiled::Bounded(plan) => self.print(*plan, &names, origin).await,
                }
            }
            Statement::Explain { query, emit, analyze } => {
                let (plan, _) = session.planning(origin, |resolver| resolver.planner().query(query)).await?;
                let text = match self.compile(plan, emit, origin)? {
                    Compiled::Streaming(_) if analyze => {
                        return Err(
                            Error::new("EXPLAIN ANALYZE needs a query that ends").with_help("run it with --batch")
                        );
                    }
                    Compiled::Streaming(query) => query.pipeline.outline.render(),
                    Compiled::Bounded(plan) => session.until_stopped(explain(*plan, analyze, &session)).await?,
                };
                self.answer(text_table(["plan"], text.lines().map(|line| [line.to_owned()]))?).await
            }
            Statement::Create(create) => {
                let own = origin.clone();
                let Some(mut pending) =
                    session.planning(origin, move |resolver| resolver.prepare(*create, &own)).await?
                else {
                    return Ok(());
                };
                if let Some(write) = pending.write.take() {
                    self.write(write, origin).await?;
                }
                session.planning(origin, |resolver| resolver.store(pending)).await
            }
            Statement::Insert(insert) => {
                self.write(session.planning(origin, |resolver| resolver.insert(*insert)).await?, origin).await
            }
            Statement::Drop { names, if_exists, is_view } => {
                session
                    .planning(origin, move |resolver| {
                        names.iter().try_for_each(|name| resolver.drop_object(name, if_exists, is_view))
                    })
                    .await
            }
            Statement::DropSchema { name, if_exists, cascade } => {
                session.planning(origin, move |resolver| resolver.drop_schema(&lower(name), if_exists, cascade)).await
            }
            Statement::CreateSchema { name, if_not_exists, location } => {
                session.catalog.lock().create_schema(&lower(name), location, if_not_exists)
            }
            Statement::Use(name) => session.catalog.lock().use_schema(&lower(name)),
            Statement::Show(show) => self.answer(session.planning(origin, |resolver| resolver.show(show)).await?).await,
            Statement::Describe(subject) => {
                self.answer(session.planning(origin, |resolver| resolver.describe(subject)).await?).await
            }
            Statement::SetTimeZone(zone) => {
                *session.state.lock() = Arc::new(state::in_time_zone(&session.state(), &zone)?);
                Ok(())
            }
            Statement::Needless => Ok(()),
        }
    }

    fn compile(&self, plan: LogicalPlan, emit: Option<Emit>, origin: &Origin) -> Result<Compiled> {
        let (options, state) = (&self.session.shared.options, self.session.state());
        let plan = plan::mark_event_times(plan)?;
        let relations = plan::relations(&plan)?;
        let streams: Vec<_> =
            relations.iter().filter(|it| it.table.options.is_stream && options.mode != Mode::Batch).collect();
        if streams.is_empty() {
            return Ok(Compiled::Bounded(Box::new(expand_windows(
                plan,
                Running { is_streaming: false, shares_panes: false },
            )?)));
        }
        let has_end = options.mode == Mode::Drain || streams.iter().all(|stream| ends_by_itself(stream));
        let emit = emit.or(options.prefer_changes.then_some(Emit::Changes));
        // Without a watermark or an end, no window would close.
        let closes = has_end
            || streams.iter().all(|stream| stream.event_times.iter().all(|&column| stream.table.is_clock(column)));
        let running = Running { is_streaming: true, shares_panes: closes && emit != Some(Emit::Changes) };
        let plan = state::optimize_streaming(expand_windows(plan, running)?, &state)?;
        let function = |plan, slots| runtime::function(plan, slots, &state);
        let pipeline = plan::compile(
            &plan,
            &Settings { emit, ends: has_end, props: state.execution_props(), function: &function },
        )?;
        Ok(Compiled::Streaming(Box::new(Waiting {
            pipeline,
            plan,
            names: Vec::new(),
            origin: origin.clone(),
            has_end,
        })))
    }

    async fn write(&mut self, mut write: Write, origin: &Origin) -> Result<()> {
        let Compiled::Bounded(plan) = self.compile(write.plan, None, origin)? else {
            return Err(Error::new("weir writes tables only from bounded queries, and this one reads a stream")
                .with_help("run with --batch, which reads the stream to its end as a table"));
        };
        if self.session.shared.options.check_only {
            return self
                .report(
                    Compiled::Bounded(plan),
                    &format!("write {} to {}", write.table.name, write.table.options.location),
                    origin,
                )
                .await;
        }
        self.wait_for_streams(&plan).await?;
        write.plan = *plan;
        self.session.run_write(write).await
    }

    /// Says what a statement would do, in place of doing it.
    async fn report(&mut self, compiled: Compiled, sink: &str, origin: &Origin) -> Result<()> {
        let text = match compiled {
            Compiled::Bounded(plan) => {
                self.check_reachable(&plan)?;
                let read = |it: &Relation| {
                    Outline::new(format!("table {} from {}", it.table.name, it.table.options.location), Vec::new())
                };
                Outline::new(
                    format!("{}: {sink}, once", origin.label()),
                    plan::relations(&plan)?.iter().map(read).collect(),
                )
                .render()
            }
            Compiled::Streaming(query) => {
                let rows = if query.pipeline.is_changing { "each change" } else { "each row once" };
                let outline =
                    Outline::new(format!("{}: {sink}, {rows}", origin.label()), vec![query.pipeline.outline.clone()]);
                let warn = |state: &String| format!("warning: {state}, and nothing frees it before the input ends\n");
                self.waiting.push(*query);
                outline.render() + &outline.unbounded().iter().map(warn).collect::<String>()
            }
        };
        self.answer(text_table(["plan"], text.lines().map(|line| [line.to_owned()]))?).await
    }

    async fn announce(&mut self, rows: Rows) {
        self.announced += 1;
        let _ = self.queries.send(Ok(rows)).await;
    }

    async fn answer(&mut self, batch: RecordBatch) -> Result<()> {
        let names: Vec<_> = batch.schema().fields().iter().map(|field| field.name().clone()).collect();
        let (outlet, rows) = Outlet::new(&batch.schema(), &names, ResultKind::Bounded);
        self.announce(rows).await;
        outlet.send(Changes::inserts(vec![batch]), None, 0).await.map(drop)
    }

    async fn print(&mut self, plan: LogicalPlan, names: &[String], origin: &Origin) -> Result<()> {
        self.wait_for_streams(&plan).await?;
        let session = self.session.clone();
        let (outlet, rows) = Outlet::new(plan.schema().as_arrow(), names, ResultKind::Bounded);
        let copy = async {
            let mut batches =
                Bounded::plan(plan, &session.state(), &session.shared).await?.start()?.map_err(explain_failure);
            // The result is announced with its first rows, so that until then the query can start again.
            let mut next = batches.try_next().await?;
            self.announce(rows).await;
            session.shared.observer.batch(None);
            while let Some(batch) = next {
                outlet.send(Changes::inserts(vec![batch]), None, session.shared.observer.rows_read()).await?;
                next = tokio::select! { next = batches.try_next() => next?, () = outlet.closed() => None };
            }
            Ok(())
        };
        let result = session.until_stopped(copy).await.map_err(|error| origin.locate(error));
        outlet.finish(result.clone()).await;
        result
    }

    /// Runs the streaming queries so far to their end, if `plan` reads data and so must come after them.
    async fn wait_for_streams(&mut self, plan: &LogicalPlan) -> Result<()> {
        if self.check_reachable(plan)? { self.run_streams().await } else { Ok(()) }
    }

    /// Whether `plan` reads data. It is an error if it does, after a query that never ends.
    fn check_reachable(&self, plan: &LogicalPlan) -> Result<bool> {
        if plan::relations(plan)?.is_empty() {
            return Ok(false);
        }
        if let Some(endless) = self.waiting.iter().find(|waiting| !waiting.has_end) {
            return Err(Error::new(format!(
                "this would never run: the query at {} never ends",
                endless.origin.label()
            ))
            .with_help("move it before that query, or run with --drain"));
        }
        Ok(true)
    }

    async fn run_streams(&mut self) -> Result<()> {
        let mut waiting = std::mem::take(&mut self.waiting);
        waiting.retain(|_| !self.session.shared.options.check_only);
        let Some(first) = waiting.first().map(|first| first.origin.clone()) else { return Ok(()) };
        let has_end = waiting.iter().all(|query| query.has_end);
        let (mut queries, mut results) = (Vec::new(), Vec::new());
        for Waiting { pipeline, plan, names, origin, .. } in waiting {
            let kind = if pipeline.is_changing { ResultKind::Changing } else { ResultKind::Growing };
            let (outlet, mut rows) = Outlet::new(plan.schema().as_arrow(), &names, kind);
            rows.order = pipeline.order.clone();
            queries.push(Query { pipeline, outlet, label: origin.label().into() });
            results.push(rows);
        }
        let job = self.session.until_stopped(Job::start(queries, &self.session.state(), &self.session.shared)).await;
        let job = job.map_err(|error| first.locate(error))?;
        for rows in results {
            self.announce(rows).await;
        }
        job.run(has_end, &self.session.stop).await
    }
}

fn ends_by_itself(stream: &Relation) -> bool {
    match &stream.table.options.location {
        Location::Stdin => true,
        Location::Files(path) => source::is_pipe(path),
        _ => false,
    }
}

async fn explain(plan: LogicalPlan, analyze: bool, session: &Session) -> Result<String> {
    let query = Bounded::plan(plan, &session.state(), &session.shared).await?;
    if analyze {
        query.start()?.try_for_each(|_| async { Ok(()) }).await.map_err(explain_failure)?;
    }
    Ok(query.describe(analyze))
}
