//! Bounded queries, on DataFusion's own planner and operators.

use std::sync::Arc;

use datafusion::common::DataFusionError;
use datafusion::common::tree_node::{Transformed, TreeNode, TreeNodeRecursion};
use datafusion::datasource::provider_as_source;
use datafusion::execution::{SendableRecordBatchStream, SessionState, SessionStateBuilder, TaskContext};
use datafusion::logical_expr::{Expr, LogicalPlan};
use datafusion::physical_plan::display::DisplayableExecutionPlan;
use datafusion::physical_plan::{ExecutionPlan, execute_stream};

use super::physical::{interruptible, sort_in_memory};
use super::scan::{Provider, text_size};
use super::{RemoteExecutor, RemoteQuery};
use crate::catalog::Relation;
use crate::context::RuntimeContext;
use crate::planner::{keep_sorts_under_aggregates, relations};
use crate::sql::workarounds::{
    Barrier, compute_partition_keys, hide_circular_equalities, lower_barriers, with_chains_folded,
};
use crate::sql::{limit_frames, safeguard_plan};
use crate::{Error, Result};

/// A bounded query that is ready to run. It reads every table and stream in it to its end.
pub struct Bounded {
    physical: Arc<dyn ExecutionPlan>,
    task_context: Arc<TaskContext>,
    /// The same plan for a cluster, if it is to run there.
    remote: Option<Arc<dyn RemoteQuery>>,
}

impl Bounded {
    pub async fn plan(plan: LogicalPlan, state: &SessionState, context: &Arc<RuntimeContext>) -> Result<Self> {
        let mut state = state.clone();
        state.mark_start_execution();
        let executor = state.config().get_extension::<Box<dyn RemoteExecutor>>();
        let settings = state.config_mut().options_mut();
        let pinned = keep_sorts_under_aggregates(plan)?;
        let is_sorted_for_aggregate = pinned.transformed;
        let plan = pinned.data;
        let sizes = table_sizes(&plan, context).await?;
        if let Some(executor) = &executor {
            executor.configure(settings, &plan, sizes.iter().sum());
        }
        if is_sorted_for_aggregate || keeps_input_order(&plan)? {
            // The scan still decodes on every core.
            settings.execution.target_partitions = 1;
        }
        // A hash join cannot spill, and a sort-merge join can.
        let build_sides = sizes.iter().sum::<u64>() - sizes.iter().max().unwrap_or(&0);
        settings.optimizer.prefer_hash_join = build_sides < context.memory_limit / 8;
        let plan = with_chains_folded(bind(plan, context)?, |plan| state.optimize(&plan))?;
        let plan = compute_partition_keys(safeguard_plan(lower_barriers(plan)?)?)?;
        let plan = hide_circular_equalities(plan)?;
        let plan = limit_frames(plan, state.config_options())?;
        if has_lambda(&plan)? {
            // When DataFusion merges two projections, it loses track of a lambda's parameter.
            let rules = state.physical_optimizers().iter().filter(|rule| rule.name() != "ProjectionPushdown");
            state = SessionStateBuilder::from(state.clone())
                .with_physical_optimizer_rules(rules.cloned().collect())
                .build();
        }
        let physical = state.query_planner().create_physical_plan(&plan, &state).await?;
        let remote = match executor {
            Some(executor) if !sizes.is_empty() => executor.prepare(&physical, state.config(), context).await?,
            _ => None,
        };
        Ok(Self { physical: sort_in_memory(physical, context.memory_limit)?, task_context: state.task_ctx(), remote })
    }

    pub fn start(&self) -> Result<SendableRecordBatchStream> {
        if let Some(remote) = self.remote.clone() {
            return Ok(remote.start());
        }
        Ok(execute_stream(interruptible(self.physical.clone())?, self.task_context.clone())?)
    }

    /// The plan as a tree, with what each step has done so far if `with_metrics`.
    pub fn describe(&self, with_metrics: bool) -> String {
        let show = if with_metrics { DisplayableExecutionPlan::with_metrics } else { DisplayableExecutionPlan::new };
        let plan = self.remote.as_ref().map_or(&self.physical, |remote| remote.plan());
        show(plan.as_ref()).indent(false).to_string()
    }
}

/// About how large each table of `plan` is as text, where a join or a cluster needs to know.
async fn table_sizes(plan: &LogicalPlan, context: &RuntimeContext) -> Result<Vec<u64>> {
    let relations = relations(plan)?;
    let mut sizes = Vec::new();
    for Relation { table, .. } in
        if relations.len() > 1 || context.options.cluster.is_some() { &relations[..] } else { &[] }
    {
        sizes.push(text_size(table, &context.inputs.files(&table.options, table.is_managed).await?));
    }
    Ok(sizes)
}

fn has_lambda(plan: &LogicalPlan) -> Result<bool> {
    let is_lambda = |expr: &Expr| expr.exists(|part| Ok(matches!(part, Expr::Lambda(_)))).unwrap_or(true);
    let mut is_found = false;
    plan.apply_with_subqueries(|node| {
        is_found |= node.expressions().iter().any(is_lambda);
        Ok(TreeNodeRecursion::Continue)
    })?;
    Ok(is_found)
}

/// Puts a lack of memory in the user's terms.
pub fn explain_failure(error: DataFusionError) -> Error {
    let DataFusionError::ResourcesExhausted(cause) = error.find_root() else { return error.into() };
    let steps =
        [("Join", "a join"), ("Aggregate", "an aggregate"), ("Window", "a window function"), ("Sort", "a sort")];
    let step = steps.iter().find(|(name, _)| cause.contains(name)).map_or("a step", |(_, step)| step);
    Error::new(format!("{step} of this query needs more memory at once than the limit"))
        .with_help("raise --memory-limit, or lower --threads")
}

/// Whether the rows come one by one from a table, so that people expect them in its order.
fn keeps_input_order(plan: &LogicalPlan) -> Result<bool> {
    use LogicalPlan::*;
    let row_by_row = |node: &LogicalPlan| {
        matches!(node, TableScan(_) | Filter(_) | Projection(_) | SubqueryAlias(_) | Limit(_) | Unnest(_) | Values(_))
            || Barrier::of(node).is_some()
    };
    Ok(!plan.exists(|node| Ok(!row_by_row(node)))?)
}

/// Gives each table in `plan` the means to be read.
fn bind(plan: LogicalPlan, context: &Arc<RuntimeContext>) -> Result<LogicalPlan> {
    let bind = |mut node: LogicalPlan| {
        if let LogicalPlan::TableScan(scan) = &mut node
            && let Some(relation) = Relation::of(scan).cloned()
        {
            scan.source = provider_as_source(Arc::new(Provider { relation, context: context.clone() }));
        }
        Ok(Transformed::yes(node))
    };
    Ok(plan.transform_up_with_subqueries(bind)?.data)
}
