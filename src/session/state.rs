//! DataFusion, set up as weir uses it.

use datafusion::execution::{SessionState, SessionStateBuilder};
use datafusion::logical_expr::LogicalPlan;
use datafusion::optimizer::{Optimizer, OptimizerContext};
use datafusion::prelude::SessionConfig;

use crate::types::UTC;
use crate::{Options, Result};

pub fn build(options: &Options) -> Result<SessionState> {
    let mut config = SessionConfig::new().with_target_partitions(options.threads.get());
    let settings = config.options_mut();
    settings.execution.time_zone = Some(UTC.to_owned());
    settings.sql_parser.collect_spans = true;
    settings.sql_parser.default_null_ordering = "nulls_min".to_owned();
    let mut state = SessionStateBuilder::new().with_config(config).with_default_features().build();
    state.mark_start_execution();
    Ok(state)
}

/// Optimises a streaming plan, leaving out what would add state to it or freeze its clock.
pub fn optimize_streaming(plan: LogicalPlan, state: &SessionState) -> Result<LogicalPlan> {
    let plan = state.analyzer().execute_and_check(plan, state.config_options(), |_, _| {})?;
    let rules = state.optimizers().iter().filter(|rule| rule.name() != "single_distinct_aggregation_to_group_by");
    let context = OptimizerContext::new_with_config_options(state.config_options().clone());
    let context = context.without_query_execution_start_time();
    Ok(Optimizer::with_rules(rules.cloned().collect()).optimize(plan, &context, |_, _| {})?)
}
