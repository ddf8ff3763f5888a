//! Logical plans to streaming plans, or to a refusal. Nothing here does I/O.
//!
//! [`plan_stream`] lowers a query's windows, optimises it, and compiles it to a [`StreamingPlan`], which is plain data.
//! A [`Fingerprint`] of that plan says whether the state in a checkpoint fits it.

mod compile;
mod explain;
mod expression;
mod fingerprint;
pub mod format_1;
mod operator_spec;
mod plan;
mod prepare;
mod scan;
mod windows;

use datafusion::execution::SessionState;
use datafusion::logical_expr::LogicalPlan;
pub use explain::{ExplainNode, NodeMetrics, NodeUsage, size_text};
pub use expression::nullable;
pub use fingerprint::{Change, Fingerprint, Selections};
pub use operator_spec::{OperatorSpec, Rerun};
pub use plan::{NodeId, NodeKind, PlanNode, StreamingPlan, Transform};
pub use prepare::{
    keep_sorts_under_aggregates, mark_event_times, optimize_streaming, reads_a_stream, relations, streams,
};
pub use scan::{ScanPlan, missing_time_cause};
pub use windows::{Execution, lower_windows};

use crate::Result;
use crate::catalog::Relation;
use crate::sql::Emit;

/// What a streaming plan depends on, beside its query.
#[derive(Clone, Copy, Debug)]
pub struct PlanOptions {
    pub emit: Option<Emit>,
    /// Whether the input will end, which makes every row final.
    pub input_ends: bool,
    /// Whether a later run may go on from its state.
    pub has_checkpoint: bool,
    pub rules: format_1::Rules,
}

/// Plans a `query` that reads at least one stream.
pub fn plan_stream(query: &LogicalPlan, options: &PlanOptions, state: &SessionState) -> Result<StreamingPlan> {
    let plan_with = |shares_panes: bool| {
        let lowered = lower_windows(query.clone(), Execution::Streaming { shares_panes })?;
        let optimized = optimize_streaming(lowered.clone(), options.rules, state)?;
        compile::compile(lowered, optimized, options, state.execution_props())
    };
    // Hopping windows that share panes give only final rows. With no watermark and no end, they would give none.
    let has_watermarks = |stream: &Relation| stream.event_times.iter().all(|&column| stream.table.is_clock(column));
    let windows_may_close = options.input_ends || streams(query)?.iter().all(has_watermarks);
    let plan = plan_with(windows_may_close && options.emit != Some(Emit::Changes))?;

    // Only the compiled plan shows whether a watermark reaches a window that is put on a subquery.
    let never_closes = |spec: &&OperatorSpec| matches!(spec, OperatorSpec::HopAggregate { grouping, .. } if grouping.frontier.is_none());
    if !options.input_ends && options.rules.avoids_endless_panes() && plan.operators().iter().any(never_closes) {
        return plan_with(false);
    }
    Ok(plan)
}
