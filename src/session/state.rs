//! DataFusion, set up as weir uses it.

use std::sync::Arc;

use datafusion::execution::runtime_env::RuntimeEnvBuilder;
use datafusion::execution::{SessionState, SessionStateBuilder};
use datafusion::prelude::SessionConfig;

use crate::Result;
use crate::batch::BySize;
use crate::batch::Pool;
use crate::context::RuntimeContext;
use crate::sql::workarounds;
use crate::sql::{ResultBudget, SafeguardConstants};
use crate::types::{UTC, parse_zone};

/// Each sort sets memory aside for merging its spills. All of them together set aside at most one part in so many.
const SORT_RESERVATION_SHARE: usize = 16;
const MAX_SORT_RESERVATION_BYTES: usize = 10 << 20;

pub fn build(context: &RuntimeContext) -> Result<SessionState> {
    let threads = context.options.threads.get();
    let pool_bytes = context.memory.reservable();
    let runtime = RuntimeEnvBuilder::new().with_memory_pool(Arc::new(Pool::new(&context.memory))).build_arc()?;

    let mut config = SessionConfig::new().with_target_partitions(threads);
    #[cfg(feature = "cluster")]
    if let Some(scheduler) = &context.options.cluster {
        crate::cluster::attach(&mut config, scheduler);
    }
    let settings = config.options_mut();
    settings.execution.time_zone = Some(UTC.to_owned());
    settings.execution.skip_physical_aggregate_schema_check = true;
    settings.execution.sort_spill_reservation_bytes =
        (pool_bytes / (SORT_RESERVATION_SHARE * threads)).min(MAX_SORT_RESERVATION_BYTES);
    settings.sql_parser.default_null_ordering = "nulls_min".to_owned();
    settings.extensions.insert(ResultBudget::new(context.memory_limit, threads));

    let mut logical_rules = workarounds::logical_rules();
    logical_rules.insert(0, Arc::new(SafeguardConstants));
    let mut physical_rules = workarounds::physical_rules();
    for rule in &mut physical_rules {
        if rule.name() == "join_selection" {
            let is_distributed = context.options.cluster.is_some();
            *rule = Arc::new(BySize { memory_limit: context.memory_limit, is_distributed });
        }
    }

    let mut state = SessionStateBuilder::new()
        .with_optimizer_rules(logical_rules)
        .with_physical_optimizer_rules(physical_rules)
        .with_config(config)
        .with_runtime_env(runtime)
        .with_default_features()
        .build();
    state.mark_start_execution();
    Ok(state)
}

pub fn in_time_zone(state: &SessionState, zone: &str) -> Result<SessionState> {
    let mut state = state.clone();
    state.config_mut().options_mut().execution.time_zone = Some(parse_zone(zone)?.to_string());
    state.mark_start_execution();
    Ok(state)
}
