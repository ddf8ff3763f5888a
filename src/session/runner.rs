//! Runs the statements of a script in order.

use std::sync::Arc;

use datafusion::arrow::array::RecordBatch;
use datafusion::logical_expr::LogicalPlan;
use datafusion::sql::sqlparser::ast::Ident;
use futures::TryStreamExt;
use tokio::sync::mpsc;
use weir_core::Changes;

use super::pending_query::{PendingQuery, PreparedQuery};
use super::resume::Resume;
use super::show::text_table;
use super::status::StatusReporter;
use super::write::Write;
use super::{Access, Session, state};
use crate::batch::Bounded;
use crate::batch::explain_failure;
use crate::catalog::Relation;
use crate::formats::html::Sheet;
use crate::observe::QueryStatus;
use crate::observe::Recent;
use crate::planner::{self, Execution, ExplainNode, lower_windows};
use crate::results::ResultSender;
use crate::secret::hide_secrets;
use crate::sql::{Emit, Origin, Statement};
use crate::stream::{Job, JobListener};
use crate::{Error, ErrorKind, Mode, Result, ResultKind, Rows, Script};

/// A job that goes on from its checkpoint has had good rows before, so a few bad ones alone say nothing against it.
const MIN_BAD_ROWS_AFTER_RESUME: u64 = 10;

pub async fn run(session: Session, scripts: Vec<Script>, queries: mpsc::Sender<Result<Rows>>) {
    // As its own task, so that a panic ends the script with an error and not in silence.
    let task =
        tokio_util::task::AbortOnDropHandle::new(tokio::spawn(Runner::run(session.clone(), scripts, queries.clone())));
    let result = task.await.map_err(Error::from).flatten();
    session.context.observer.warn_of_the_rest();
    match result {
        Ok(()) => session.started.cancel(),
        Err(error) => {
            let _ = queries.send(Err(session.redact_for_role(error))).await;
        }
    }
}

enum Compiled {
    Streaming(Box<PendingQuery>),
    Bounded(Box<LogicalPlan>),
}

struct Runner {
    session: Session,
    queries: mpsc::Sender<Result<Rows>>,
    pending_queries: Vec<PendingQuery>,
    resume: Resume,
    /// How many results have been handed to the caller.
    announced: usize,
}

impl Runner {
    async fn run(session: Session, scripts: Vec<Script>, queries: mpsc::Sender<Result<Rows>>) -> Result<()> {
        let parsed = scripts.iter().map(|script| script.parse(&session.context.options.variables));
        let statements = parsed.collect::<Result<Vec<_>>>()?.concat();
        session.script.feed_columns.set_script(statements.iter().map(|(_, origin)| origin.text() + ";").collect());
        let resume = Resume::new(&scripts, &statements, session.script.feed_columns.clone(), session.context.clone());
        Self { session, queries, pending_queries: Vec::new(), resume, announced: 0 }.run_all(statements).await
    }

    async fn run_all(mut self, statements: Vec<(Statement, Origin)>) -> Result<()> {
        let before = self.session.summary();
        let provisional_before = self.session.context.observer.provisional_rows();
        self.open_checkpoint()?;
        self.session.context.inputs.forget_downloads();
        for (statement, origin) in statements {
            self.run_with_retries(&statement, &origin).await?;
            self.session.note_changed_tables(&statement);
        }
        self.run_streams().await?;
        self.resume.start_over()?;
        self.resume.finish()?;

        let after = self.session.summary();
        let provisional = self.session.context.observer.provisional_rows() - provisional_before;
        let read = after.rows_read - before.rows_read;
        let min_rows = if self.resume.has_resumed { MIN_BAD_ROWS_AFTER_RESUME } else { 1 };
        if after.rows_accepted == before.rows_accepted && read >= provisional + min_rows {
            return Err(Error::in_data(format!("all {read} rows were late or bad"))
                .with_help("check the declared columns and the delimiter against the rejects file"));
        }
        Ok(())
    }

    /// Runs a statement, and runs it again after the two kinds of failure that a second try can mend.
    async fn run_with_retries(&mut self, statement: &Statement, origin: &Origin) -> Result<()> {
        loop {
            let outgrown_before = self.session.context.inputs.outgrown_count();
            let announced_before = self.announced;
            self.session.script.sampled.lock().clear();
            self.session.script.definitions.lock().clear();
            let Err(error) = self.statement(statement.clone(), origin).await else { return Ok(()) };
            if error.kind() == ErrorKind::UnknownColumn {
                self.session.look_for_columns().await;
            }

            // Inferred columns were too narrow, and nobody has seen a row yet.
            let has_outgrown_sample = self.session.context.inputs.outgrown_count() > outgrown_before;
            if has_outgrown_sample && self.announced == announced_before {
                continue;
            }
            // The file may be one that a streaming statement before this one is yet to write.
            if error.kind() == ErrorKind::NoMatchingFile && self.has_writes_that_end() {
                self.run_streams().await?;
                continue;
            }
            return Err(origin.locate(error));
        }
    }

    fn has_writes_that_end(&self) -> bool {
        self.pending_queries.iter().any(|it| it.write.is_some()) && self.pending_queries.iter().all(|it| it.has_end)
    }

    async fn statement(&mut self, statement: Statement, origin: &Origin) -> Result<()> {
        let session = self.session.clone();
        let lower = |name: Ident| name.value.to_lowercase();
        session.check_allowed(&statement)?;
        match statement {
            Statement::Role(change) => session.planning(origin, |resolver| resolver.change_role(change)).await,
            Statement::Query(query, emit) => {
                let (plan, names) = session.planning(origin, |resolver| resolver.planner().query(query)).await?;
                self.query(plan, names, emit, origin).await
            }
            Statement::Explain { query, emit, analyze } => {
                let (plan, _) = session.planning(origin, |resolver| resolver.planner().query(query)).await?;
                let text = match self.compile(plan, emit, origin)? {
                    Compiled::Streaming(_) if analyze => {
                        return Err(
                            Error::new("EXPLAIN ANALYZE needs a query that ends").with_help("run it with --batch")
                        );
                    }
                    Compiled::Streaming(query) => {
                        query.pipeline(self.resume.is_asked_for())?.plan.root.explain().render()
                    }
                    Compiled::Bounded(plan) => session.until_stopped(explain(*plan, analyze, &session)).await?,
                };
                self.answer_with_plan(&text).await
            }
            Statement::Create(create) => {
                let own = origin.clone();
                if create.or_replace {
                    session.context.inputs.forget_downloads();
                }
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
            Statement::Drop { names, if_exists, is_table } => {
                session
                    .planning(origin, move |resolver| {
                        names.iter().try_for_each(|name| resolver.drop_object(name, if_exists, is_table))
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
        super::text_ordering::check_ordering(&plan)?;
        super::constants::check(&plan, &self.session.state())?;
        let plan = planner::mark_event_times(plan)?;
        let reads_a_stream = planner::reads_a_stream(&plan)?;
        if self.session.access != Access::Owner && reads_a_stream {
            return Err(Error::new("a query of a stream never ends")
                .with_help("write CREATE MATERIALIZED VIEW v AS that query, and select from v"));
        }
        if !reads_a_stream || self.session.context.options.mode == Mode::Batch {
            return Ok(Compiled::Bounded(Box::new(lower_windows(plan, Execution::Batch)?)));
        }
        Ok(Compiled::Streaming(Box::new(PendingQuery::new(plan, emit, origin, &self.session)?)))
    }

    async fn query(
        &mut self,
        plan: LogicalPlan,
        names: Vec<String>,
        emit: Option<Emit>,
        origin: &Origin,
    ) -> Result<()> {
        match self.compile(plan, emit, origin)? {
            compiled if self.session.context.options.check_only => self.report(compiled, "print", origin).await,
            Compiled::Streaming(mut query) => {
                if !self.resume.is_asked_for() {
                    self.session.check_samples(&query.plan).await?;
                }
                query.names = names;
                self.pending_queries.push(*query);
                Ok(())
            }
            Compiled::Bounded(plan) => self.print(*plan, &names, origin).await,
        }
    }

    async fn write(&mut self, mut write: Write, origin: &Origin) -> Result<()> {
        // Rows from a stand-in for the stream must not reach the real table.
        if self.session.context.options.stream_location.is_some() && planner::reads_a_stream(&write.plan)? {
            let names = write.plan.schema().fields().iter().map(|field| field.name().clone()).collect();
            return self.query(write.plan, names, write.emit, origin).await;
        }
        let sink = format!("write {} to {}", write.table.name, write.table.options.location);
        match self.compile(write.plan.clone(), write.emit, origin)? {
            Compiled::Streaming(mut query) => {
                let spelling = |column: usize| write.table.columns[column].spelling.clone();
                query.names = write.table.written_columns().into_iter().map(spelling).collect();
                query.write = Some(write);
                if self.session.context.options.check_only {
                    return self.report(Compiled::Streaming(query), &sink, origin).await;
                }
                self.pending_queries.push(*query);
                Ok(())
            }
            compiled if self.session.context.options.check_only => self.report(compiled, &sink, origin).await,
            Compiled::Bounded(plan) => {
                self.wait_for_streams(&plan).await?;
                write.plan = *plan;
                if self.resume.skips(&write)? { Ok(()) } else { self.session.run_write(write).await }
            }
        }
    }

    /// Says what a statement would do, in place of doing it.
    async fn report(&mut self, compiled: Compiled, sink: &str, origin: &Origin) -> Result<()> {
        let text = match compiled {
            Compiled::Bounded(plan) => {
                self.wait_for_streams(&plan).await?;
                let read = |it: &Relation| {
                    ExplainNode::new(format!("table {} from {}", it.table.name, it.table.options.location), Vec::new())
                };
                ExplainNode::new(
                    format!("{}: {sink}, once", origin.label()),
                    planner::relations(&plan)?.iter().map(read).collect(),
                )
                .render()
            }
            Compiled::Streaming(query) => {
                let text = super::check::describe(&query, sink, self.resume.checked_directory().as_deref())?;
                self.pending_queries.push(*query);
                text
            }
        };
        self.answer_with_plan(&text).await
    }

    async fn announce(&mut self, rows: Rows) {
        self.announced += 1;
        let _ = self.queries.send(Ok(rows)).await;
    }

    async fn answer_with_plan(&mut self, plan: &str) -> Result<()> {
        self.answer(text_table(["plan"], plan.lines().map(|line| [hide_secrets(line).into()]))?).await
    }

    async fn answer(&mut self, batch: RecordBatch) -> Result<()> {
        let names: Vec<_> = batch.schema().fields().iter().map(|field| field.name().clone()).collect();
        let (result_sender, rows) = ResultSender::new(&batch.schema(), &names, ResultKind::Bounded);
        self.announce(rows).await;
        result_sender.send(Changes::inserts(vec![batch]), None, 0).await.map(drop)
    }

    async fn print(&mut self, plan: LogicalPlan, names: &[String], origin: &Origin) -> Result<()> {
        self.wait_for_streams(&plan).await?;
        let session = self.session.clone();
        let (result_sender, rows) = ResultSender::new(plan.schema().as_arrow(), names, ResultKind::Bounded);
        let copy = async {
            let mut batches = Bounded::plan(plan.clone(), &session.state(), &session.context)
                .await?
                .start()?
                .map_err(explain_failure);
            // The result is announced with its first rows, so that until then the query can start again.
            let mut next = batches.try_next().await?;
            session.check_samples(&plan).await?;
            self.announce(rows).await;
            session.context.observer.batch(None);
            let board = session.context.options.board.as_ref();
            let mut recent = Recent::default();
            while let Some(batch) = next {
                if board.is_some() {
                    recent.append(std::slice::from_ref(&batch))?;
                }
                result_sender.send(Changes::inserts(vec![batch]), None, session.context.observer.rows_read()).await?;
                next = tokio::select! { next = batches.try_next() => next?, () = result_sender.closed() => None };
            }
            if let Some(board) = board {
                let mut status =
                    QueryStatus::new(origin, None, Sheet::new(plan.schema().as_arrow(), names, ResultKind::Bounded));
                status.set_rows(recent.rows()?, Vec::new(), recent.is_partial);
                board.add_query(QueryStatus { is_running: false, ..status });
            }
            Ok(())
        };
        let result = session.until_stopped(copy).await.map_err(|error| origin.locate(error));
        result_sender.finish(result.clone()).await;
        result
    }

    /// Runs the streaming queries so far to their end, if `plan` reads data and so must come after them.
    async fn wait_for_streams(&mut self, plan: &LogicalPlan) -> Result<()> {
        if self.check_reachable(plan)? {
            self.run_streams().await?;
            self.resume.start_over()?;
        }
        Ok(())
    }

    /// Whether `plan` reads data. It is an error if it does, after a query that never ends.
    fn check_reachable(&self, plan: &LogicalPlan) -> Result<bool> {
        if planner::relations(plan)?.is_empty() {
            return Ok(false);
        }
        if let Some(endless) = self.pending_queries.iter().find(|query| !query.has_end) {
            return Err(Error::new(format!(
                "this would never run: the query at {} never ends",
                endless.origin.label()
            ))
            .with_help("move it before that query, or run with --drain"));
        }
        Ok(true)
    }

    async fn run_streams(&mut self) -> Result<()> {
        let pending_queries = std::mem::take(&mut self.pending_queries);
        let Some(first) = pending_queries.first().map(|first| first.origin.clone()) else { return Ok(()) };
        let has_end = pending_queries.iter().all(|query| query.has_end);
        let has_checkpoint = self.resume.is_asked_for() || pending_queries.iter().any(|query| query.write.is_some());
        if self.session.context.options.check_only {
            self.resume.stage += usize::from(has_checkpoint);
            return check_together(&pending_queries, has_checkpoint).map_err(|error| first.locate(error));
        }
        let mut queries = Vec::new();
        let mut results = Vec::new();
        let mut statuses = Vec::new();
        let mut writes = Vec::new();
        let stored = self.resume.stored_statements();
        for pending in pending_queries {
            let PreparedQuery { query, rows, status } =
                pending.prepare(has_checkpoint, &stored).map_err(|error| pending.origin.locate(error))?;
            writes.push(pending.write);
            statuses.push(status);
            queries.push(query);
            results.extend(rows);
        }
        let written: Vec<_> = writes.iter().flatten().map(|write| write.table.name.clone()).collect();
        let session = self.session.clone();
        let scratch = self.session.catalog.lock().scratch();
        let coordinator =
            self.resume.start(&mut queries, writes, scratch.as_deref()).map_err(|error| first.locate(error))?;
        let mut listener: Option<Box<dyn JobListener>> = None;
        if let Some(board) = session.context.options.board.clone() {
            listener = Some(Box::new(StatusReporter::new(board, statuses, session.context.clone())));
        }
        let job =
            session.until_stopped(Job::start(queries, coordinator, listener, &session.state(), &session.context)).await;
        let job = job.map_err(|error| first.locate(error))?;
        for rows in results {
            self.announce(rows).await;
        }
        session.started.cancel();
        job.run(has_end, &session.script.stop).await?;
        for table in &written {
            session.context.inputs.forget(table);
        }
        self.open_checkpoint()
    }

    fn open_checkpoint(&mut self) -> Result<()> {
        *self.session.script.resumed_sinks.lock() = self.resume.open()?;
        Ok(())
    }
}

/// Fails if streaming statements that can each run alone cannot run as one job.
fn check_together(pending_queries: &[PendingQuery], has_checkpoint: bool) -> Result<()> {
    let plan = |it: &PendingQuery| it.pipeline(has_checkpoint).map_err(|error| it.origin.locate(error));
    let planned = pending_queries.iter().map(plan).collect::<Result<Vec<_>>>()?;
    Job::check(&planned.iter().collect::<Vec<_>>(), has_checkpoint)
}

async fn explain(plan: LogicalPlan, analyze: bool, session: &Session) -> Result<String> {
    let query = Bounded::plan(plan, &session.state(), &session.context).await?;
    if analyze {
        query.start()?.try_for_each(|_| async { Ok(()) }).await.map_err(explain_failure)?;
    }
    Ok(query.describe(analyze))
}
