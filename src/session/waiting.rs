//! A streaming statement that waits for those that start with it.

use std::sync::Arc;

use datafusion::execution::SessionState;
use datafusion::logical_expr::LogicalPlan;

use super::write::Write;
use super::{Session, state};
use crate::catalog::Relation;
use crate::checkpoint::StatementRecord;
use crate::observe::ShownQuery;
use crate::operator::Held;
use crate::page::Sheet;
use crate::plan::{self, Node, Pipeline, Running, Settings, expand_windows, nullable, streams};
use crate::results::Outlet;
use crate::runtime::{self, Query};
use crate::sink::{self, Destination, Replace};
use crate::source::{self, Location};
use crate::sql::{Emit, Origin};
use crate::{Error, Mode, Result, ResultKind, Rows};

pub struct Waiting {
    pub plan: LogicalPlan,
    emit: Option<Emit>,
    state: Arc<SessionState>,
    pub names: Vec<String>,
    pub write: Option<Write>,
    pub origin: Origin,
    pub has_end: bool,
}

fn ends_by_itself(stream: &Relation) -> bool {
    match &stream.table.options.location {
        Location::Stdin => true,
        Location::Files(path) => source::is_pipe(path),
        _ => false,
    }
}

impl Waiting {
    pub fn new(plan: LogicalPlan, emit: Option<Emit>, origin: &Origin, session: &Session) -> Result<Self> {
        let options = &session.shared.options;
        let has_end = options.mode == Mode::Drain || streams(&plan)?.iter().all(ends_by_itself);
        let emit = emit.or(options.prefer_changes.then_some(Emit::Changes));
        Ok(Self { plan, emit, state: session.state(), names: Vec::new(), write: None, origin: origin.clone(), has_end })
    }

    /// Its pipeline, and the plan that that was made of. With a checkpoint, a later run may always bring more rows.
    pub fn pipeline(&self, is_durable: bool) -> Result<(Pipeline, LogicalPlan)> {
        self.pipeline_as(is_durable, false)
    }

    fn pipeline_as(&self, is_durable: bool, as_first_release: bool) -> Result<(Pipeline, LogicalPlan)> {
        let state = &self.state;
        let function = |plan, slots| runtime::function(plan, slots, state);
        let settings = Settings {
            emit: self.emit,
            ends: self.has_end && !is_durable,
            is_durable,
            as_first_release,
            props: state.execution_props(),
            function: &function,
        };
        let compile = |shares_panes: bool| {
            let running = Running { is_streaming: true, shares_panes };
            let plan = state::optimize_streaming(expand_windows(self.plan.clone(), running)?, state)?;
            Ok::<_, Error>((plan::compile(&plan, &settings)?, plan))
        };
        // Panes give only final rows, and without a watermark or an end, no window would close.
        let has_clocks = |stream: &Relation| stream.event_times.iter().all(|&column| stream.table.is_clock(column));
        let may_close = settings.ends || streams(&self.plan)?.iter().all(has_clocks);
        let (mut pipeline, mut plan) = compile(may_close && self.emit != Some(Emit::Changes))?;
        if pipeline.has_endless_panes && !as_first_release {
            (pipeline, plan) = compile(false)?;
        }
        let Some(Write { table, replace, .. }) = &self.write else { return Ok((pipeline, plan)) };

        if *replace == Replace::Written {
            return Err(
                Error::new("a stream cannot overwrite the partitions that it comes to").with_help("write INSERT INTO")
            );
        }
        let destination = Destination::of(table)?;
        destination.check(table, pipeline.is_changing)?;
        if pipeline.is_changing && !destination.takes_changes() {
            pipeline.outline = plan::Outline::new("the whole result", vec![pipeline.outline])
                .keeping("its rows, to write them again", None);
            let held = Held::new(&nullable(plan.schema().as_arrow()))?;
            pipeline.root = pipeline.outline.operator(held, vec![pipeline.root]);
        }
        if let Some(check) = sink::row_check(table)? {
            pipeline.root = Node::Steps(check, Box::new(pipeline.root));
        }
        Ok((pipeline, plan))
    }

    /// The query to run after the `stored` statements of a checkpoint, and its rows unless they go to a table.
    pub fn query(&self, is_durable: bool, stored: &[StatementRecord]) -> Result<(Query, Option<Rows>)> {
        let mut current = self.query_as(is_durable, false, stored);
        if stored.is_empty() || current.as_mut().is_ok_and(|(query, _)| query.can_resume(stored)) {
            return current;
        }
        let Ok((mut query, rows)) = self.query_as(is_durable, true, stored) else { return current };
        if !query.can_resume(stored) {
            return current;
        }
        tracing::warn!(
            "the statement at {} goes on as weir 0.1.0 planned it, which had a fault for such queries; see the changelog",
            query.label
        );
        Ok((query, rows))
    }

    /// Spells the lines of `meaning` as the `stored` statements do, where only the order of their conditions differs.
    ///
    /// The optimiser puts conditions with calls last. Some that were operators in the first release are calls now.
    fn spell_as_stored(&self, meaning: &mut [String], is_changing: bool, stored: &[StatementRecord]) {
        let is_stored = |line: &String| stored.iter().any(|it| it.meaning.contains(&crc32fast::hash(line.as_bytes())));
        if stored.is_empty() || meaning.iter().all(is_stored) {
            return;
        }
        let former_meaning = |shares_panes: bool| {
            let plan = plan::with_conditions_as_written(self.plan.clone())?;
            let plan = expand_windows(plan, Running { is_streaming: true, shares_panes })?;
            plan::meaning(&state::optimize_streaming(plan, &self.state)?, is_changing)
        };
        let former_lines = [true, false].into_iter().flat_map(|panes| former_meaning(panes).unwrap_or_default());
        let former_lines: Vec<String> = former_lines.filter(is_stored).collect();
        let letters = |line: &str| {
            let mut letters = line.as_bytes().to_vec();
            letters.sort_unstable();
            letters
        };
        for line in meaning {
            if !is_stored(&*line)
                && let Some(former) = former_lines.iter().find(|former| letters(former) == letters(line))
            {
                line.clone_from(former);
            }
        }
    }

    fn query_as(
        &self,
        is_durable: bool,
        as_first_release: bool,
        stored: &[StatementRecord],
    ) -> Result<(Query, Option<Rows>)> {
        let (mut pipeline, plan) = self.pipeline_as(is_durable, as_first_release)?;
        if is_durable && pipeline.is_changing {
            pipeline.state_settings.extend(plan::conditions_on_groups(&self.plan)?);
        }
        if is_durable {
            pipeline.state_settings.extend(plan::joins_below_aggregates(&plan)?);
        }
        let kind = if pipeline.is_changing { ResultKind::Changing } else { ResultKind::Growing };
        let (outlet, mut rows) =
            self.write.is_none().then(|| Outlet::new(plan.schema().as_arrow(), &self.names, kind)).unzip();
        rows.iter_mut().for_each(|rows| rows.order = pipeline.order.clone());
        let zone = self.state.config_options().execution.time_zone.as_deref().unwrap_or(crate::types::UTC).to_owned();
        let mut meaning = if is_durable { plan::meaning(&plan, pipeline.is_changing)? } else { Vec::new() };
        self.spell_as_stored(&mut meaning, pipeline.is_changing, stored);
        let keys = self
            .plan
            .schema()
            .functional_dependencies()
            .first()
            .map(|it| it.source_indices.clone())
            .unwrap_or_default();
        let sheet =
            Sheet { order: pipeline.order.clone(), keys, ..Sheet::new(plan.schema().as_arrow(), &self.names, kind) };
        let shown = ShownQuery::new(&self.origin, self.write.as_ref().map(|write| &write.table), sheet);
        let wording = crc32fast::hash(self.origin.text().split_whitespace().collect::<Vec<_>>().join(" ").as_bytes());
        Ok((
            Query { pipeline, outlet, sink: None, meaning, wording, zone, label: self.origin.label().into(), shown },
            rows,
        ))
    }
}
