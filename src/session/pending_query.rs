//! A streaming statement that waits for those that start with it, and is planned once they are all known.

#[cfg(test)]
mod tests;

use std::sync::Arc;

use datafusion::execution::SessionState;
use datafusion::logical_expr::LogicalPlan;

use super::Session;
use super::write::Write;
use crate::catalog::Relation;
use crate::checkpoint::StatementRecord;
use crate::formats::html::Sheet;
use crate::observe::QueryStatus;
use crate::planner::format_1::Rules;
use crate::planner::{PlanOptions, plan_stream, streams};
use crate::results::ResultSender;
use crate::sql::{Emit, Origin};
use crate::stream::statement::StatementIdentity;
use crate::stream::{Pipeline, Query};
use crate::{Mode, Result, ResultKind, Rows};

pub struct PendingQuery {
    pub plan: LogicalPlan,
    emit: Option<Emit>,
    /// The session's settings when the statement was reached.
    state: Arc<SessionState>,
    /// Its text, and that of the definitions that it reads.
    definitions: String,
    pub names: Vec<String>,
    pub write: Option<Write>,
    pub origin: Origin,
    pub has_end: bool,
}

/// A query that is ready for its job.
pub struct PreparedQuery {
    pub query: Query,
    /// Its result, unless that goes to a table.
    pub rows: Option<Rows>,
    /// What the dashboard shows of it.
    pub status: QueryStatus,
}

fn ends_by_itself(stream: &Relation) -> bool {
    let capabilities = stream.table.options.location.capabilities();
    !capabilities.can_replay && !capabilities.is_unbounded
}

impl PendingQuery {
    pub fn new(plan: LogicalPlan, emit: Option<Emit>, origin: &Origin, session: &Session) -> Result<Self> {
        let options = &session.context.options;
        let has_end = options.mode == Mode::Drain || streams(&plan)?.iter().all(ends_by_itself);
        let emit = emit.or(options.prefer_changes.then_some(Emit::Changes));
        let mut definitions = vec![origin.expanded().to_owned()];
        definitions.extend(session.script.definitions.lock().iter().cloned());
        let definitions = definitions.join(";\n");
        Ok(Self {
            plan,
            emit,
            state: session.state(),
            definitions,
            names: Vec::new(),
            write: None,
            origin: origin.clone(),
            has_end,
        })
    }

    /// The pipeline that it would run. This fails for whatever would keep it from starting alone, and reads no input.
    pub fn pipeline(&self, has_checkpoint: bool) -> Result<Pipeline> {
        self.pipeline_by(Rules::Current, has_checkpoint)
    }

    /// The query to run after the `stored` statements of a checkpoint.
    pub fn prepare(&self, has_checkpoint: bool, stored: &[StatementRecord]) -> Result<PreparedQuery> {
        let current = self.prepare_by(Rules::Current, has_checkpoint, stored);
        if stored.is_empty() || current.as_ref().is_ok_and(|it| it.query.can_resume(stored)) {
            return current;
        }
        match self.prepare_by(Rules::Format1, has_checkpoint, stored) {
            Ok(former) if former.query.can_resume(stored) => {
                tracing::warn!(
                    "the statement at {} goes on as weir 0.1.0 planned it, which had a fault for such queries; see the changelog",
                    former.query.label
                );
                Ok(former)
            }
            _ => current,
        }
    }

    fn prepare_by(&self, rules: Rules, has_checkpoint: bool, stored: &[StatementRecord]) -> Result<PreparedQuery> {
        let pipeline = self.pipeline_by(rules, has_checkpoint)?;
        let plan = &pipeline.plan;
        let schema = plan.logical.schema().as_arrow();
        let kind = if plan.is_updating { ResultKind::Changing } else { ResultKind::Growing };

        let mut result_sender = None;
        let mut rows = None;
        if self.write.is_none() {
            let (sender, mut receiver) = ResultSender::new(schema, &self.names, kind);
            receiver.order = plan.order.clone();
            result_sender = Some(sender);
            rows = Some(receiver);
        }

        let mut identity = StatementIdentity::default();
        if has_checkpoint {
            identity = StatementIdentity::new(plan, &self.origin.text(), &self.definitions, &self.state, stored)?;
        }

        let unique_key = self.plan.schema().functional_dependencies().first();
        let keys = unique_key.map(|key| key.source_indices.clone()).unwrap_or_default();
        let sheet = Sheet { order: plan.order.clone(), keys, ..Sheet::new(schema, &self.names, kind) };
        let status = QueryStatus::new(&self.origin, self.write.as_ref().map(|write| &write.table), sheet);
        let query = Query { pipeline, result_sender, sink: None, identity, label: self.origin.label().into() };
        Ok(PreparedQuery { query, rows, status })
    }

    fn pipeline_by(&self, rules: Rules, has_checkpoint: bool) -> Result<Pipeline> {
        // With a checkpoint, a later run may always bring more rows.
        let options =
            PlanOptions { emit: self.emit, input_ends: self.has_end && !has_checkpoint, has_checkpoint, rules };
        let mut plan = plan_stream(&self.plan, &options, &self.state)?;
        let Some(write) = &self.write else { return Pipeline::build(plan.into(), &self.state) };

        let needs = write.plan_stream(plan.is_updating)?;
        if needs.whole_result {
            plan = plan.materialized();
        }
        let pipeline = Pipeline::build(plan.into(), &self.state)?;
        Ok(match needs.row_check {
            Some(check) => pipeline.followed_by(check),
            None => pipeline,
        })
    }
}
