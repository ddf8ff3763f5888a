//! A streaming statement that waits for those that start with it.

use std::sync::Arc;

use datafusion::execution::SessionState;
use datafusion::logical_expr::LogicalPlan;

use super::write::Write;
use super::{Session, state};
use crate::catalog::Relation;
use crate::observe::ShownQuery;
use crate::operator::Held;
use crate::page::Sheet;
use crate::plan::{self, Pipeline, Running, Settings, expand_windows, nullable, streams};
use crate::results::Outlet;
use crate::runtime::{self, Query};
use crate::sink::{Destination, Replace};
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
        let (ends, emit, state) = (self.has_end && !is_durable, self.emit, &self.state);
        let has_clocks = |stream: &Relation| stream.event_times.iter().all(|&column| stream.table.is_clock(column));
        // Without a watermark or an end, no window would close.
        let closes = ends || streams(&self.plan)?.iter().all(has_clocks);
        let running = Running { is_streaming: true, shares_panes: closes && emit != Some(Emit::Changes) };
        let plan = state::optimize_streaming(expand_windows(self.plan.clone(), running)?, state)?;
        let function = |plan, slots| runtime::function(plan, slots, state);
        let mut pipeline = plan::compile(
            &plan,
            &Settings { emit, ends, is_durable, props: state.execution_props(), function: &function },
        )?;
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
        Ok((pipeline, plan))
    }

    /// The query to run, and its rows unless they go to a table.
    pub fn query(&self, is_durable: bool) -> Result<(Query, Option<Rows>)> {
        let (pipeline, plan) = self.pipeline(is_durable)?;
        let kind = if pipeline.is_changing { ResultKind::Changing } else { ResultKind::Growing };
        let (outlet, mut rows) =
            self.write.is_none().then(|| Outlet::new(plan.schema().as_arrow(), &self.names, kind)).unzip();
        rows.iter_mut().for_each(|rows| rows.order = pipeline.order.clone());
        let zone = self.state.config_options().execution.time_zone.as_deref().unwrap_or(crate::types::UTC).to_owned();
        let meaning = if is_durable { plan::meaning(&plan, pipeline.is_changing)? } else { Vec::new() };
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
