//! DataFusion, set up as weir uses it.

use std::sync::Arc;

use datafusion::execution::runtime_env::RuntimeEnvBuilder;
use datafusion::execution::{SessionState, SessionStateBuilder};
use datafusion::prelude::SessionConfig;

use crate::Result;
use crate::batch::BySize;
use crate::batch::Pool;
use crate::context::RuntimeContext;
use crate::sql::{ResultBudget, SafeguardConstants};
use crate::types::{UTC, parse_zone};
use crate::workarounds;

pub fn build(shared: &RuntimeContext) -> Result<SessionState> {
    let threads = shared.options.threads.get();
    // The rest is for what DataFusion does not count: chunks in flight, and the batches between operators.
    let pool = (shared.memory_limit / 5 * 3) as usize;
    let mut config = SessionConfig::new().with_target_partitions(threads);
    #[cfg(feature = "cluster")]
    if let Some(scheduler) = &shared.options.cluster {
        crate::cluster::attach(&mut config, scheduler);
    }
    let settings = config.options_mut();
    settings.execution.time_zone = Some(UTC.to_owned());
    settings.execution.skip_physical_aggregate_schema_check = true;
    settings.execution.sort_spill_reservation_bytes = (pool / (16 * threads)).min(10 << 20);
    settings.sql_parser.default_null_ordering = "nulls_min".to_owned();
    settings.extensions.insert(ResultBudget::new(shared.memory_limit, threads));
    let mut logical_rules = workarounds::logical_rules();
    logical_rules.insert(0, Arc::new(SafeguardConstants));
    let runtime = RuntimeEnvBuilder::new().with_memory_pool(Arc::new(Pool::new(pool))).build_arc()?;
    let mut rules = workarounds::physical_rules();
    let by_size =
        Arc::new(BySize { memory_limit: shared.memory_limit, is_distributed: shared.options.cluster.is_some() });
    rules.iter_mut().filter(|rule| rule.name() == "join_selection").for_each(|rule| *rule = by_size.clone());
    let mut state = SessionStateBuilder::new()
        .with_optimizer_rules(logical_rules)
        .with_physical_optimizer_rules(rules)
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
