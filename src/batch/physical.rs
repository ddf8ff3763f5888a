//! Choices in a bounded plan that DataFusion makes badly for text, of which it knows only the size.

use std::sync::Arc;

use datafusion::common::Result;
use datafusion::common::config::ConfigOptions;
use datafusion::common::tree_node::{Transformed, TreeNode};
use datafusion::physical_optimizer::PhysicalOptimizerRule;
use datafusion::physical_plan::ExecutionPlan;
use datafusion::physical_plan::aggregates::AggregateExec;
use datafusion::physical_plan::coop::CooperativeExec;
use datafusion::physical_plan::filter::FilterExec;
use datafusion::physical_plan::joins::{CrossJoinExec, HashJoinExec, NestedLoopJoinExec, PartitionMode};

use super::rank::RankExec;
use super::scan::ScanExec;
use super::sort::MemorySortExec;

/// A build side of at most this many bytes of input is built once, and shared by every core.
const SHARED_BUILD_BYTES: u64 = 128 << 20;

/// Builds each join on its smaller side, and ranks rows that fit in memory without sorting them.
#[derive(Debug)]
pub struct BySize {
    pub memory_limit: u64,
    /// Whether partitions may run on different machines, and so share nothing.
    pub is_distributed: bool,
}

/// A guess at how many bytes of input the rows of `plan` come to.
fn weight(plan: &Arc<dyn ExecutionPlan>) -> u64 {
    let inputs = plan.children().into_iter().map(weight).sum::<u64>();
    match () {
        () if let Some(scan) = plan.downcast_ref::<ScanExec>() => scan.size(),
        () if let Some(fetch) = plan.fetch() => inputs.min((fetch as u64).saturating_mul(100)),
        () if plan.is::<AggregateExec>() => inputs / 5,
        () if plan.is::<FilterExec>() => inputs / 2,
        () => inputs.max(1),
    }
}

/// At most how many that can be. `None` where a step may make rows out of few or none.
fn most_weight(plan: &Arc<dyn ExecutionPlan>) -> Option<u64> {
    match (plan.downcast_ref::<ScanExec>(), &plan.children()[..]) {
        (Some(scan), _) => scan.has_known_size().then(|| scan.size()),
        (_, [input]) if plan.name() != "UnnestExec" => most_weight(input),
        _ => None,
    }
}

fn fits_in_memory(plan: &Arc<dyn ExecutionPlan>, memory_limit: u64) -> bool {
    most_weight(plan).is_some_and(|bytes| bytes < memory_limit / 8)
}

impl PhysicalOptimizerRule for BySize {
    fn optimize(&self, plan: Arc<dyn ExecutionPlan>, config: &ConfigOptions) -> Result<Arc<dyn ExecutionPlan>> {
        let choose = |node: Arc<dyn ExecutionPlan>| {
            let weights: Vec<u64> = node.children().into_iter().map(weight).collect();
            let is_left_larger = weights.len() == 2 && weights[0] > weights[1];
            // Ballista would divide a shared side after all, under steps that expect one partition.
            let is_small = weights.iter().any(|&weight| weight <= SHARED_BUILD_BYTES) && !self.is_distributed;
            let is_shared = is_small || config.execution.target_partitions == 1;
            let mode = if is_shared { PartitionMode::CollectLeft } else { PartitionMode::Partitioned };
            Ok(Transformed::yes(match () {
                () if let Some(join) = node.downcast_ref::<HashJoinExec>() => {
                    match is_left_larger && join.join_type().supports_swap() {
                        _ if join.null_aware => {
                            join.builder().with_partition_mode(PartitionMode::CollectLeft).build_exec()?
                        }
                        true => join.swap_inputs(mode)?,
                        false => join.builder().with_partition_mode(mode).build_exec()?,
                    }
                }
                () if is_left_larger && let Some(join) = node.downcast_ref::<CrossJoinExec>() => join.swap_inputs()?,
                () if is_left_larger
                    && let Some(join) = node.downcast_ref::<NestedLoopJoinExec>()
                    && join.join_type().supports_swap() =>
                {
                    join.swap_inputs()?
                }
                () if !self.is_distributed
                    && fits_in_memory(&node, self.memory_limit)
                    && let Some(ranks) = RankExec::replacing(&node) =>
                {
                    ranks
                }
                () => return Ok(Transformed::no(node)),
            }))
        };
        Ok(plan.transform_up(choose)?.data)
    }

    fn name(&self) -> &str {
        "by_size"
    }

    fn schema_check(&self) -> bool {
        true
    }
}

/// Has the sorts of a finished plan that are sure to fit in memory done there.
pub fn sort_in_memory(plan: Arc<dyn ExecutionPlan>, memory_limit: u64) -> Result<Arc<dyn ExecutionPlan>> {
    let replace = |node: Arc<dyn ExecutionPlan>| {
        let sort = MemorySortExec::replacing(&node).filter(|_| fits_in_memory(&node, memory_limit));
        Ok(sort.map_or(Transformed::no(node), Transformed::yes))
    };
    Ok(plan.transform_down(replace)?.data)
}

/// Has the steps that can make rows without end yield now and then, so that a query can always be stopped.
pub fn interruptible(plan: Arc<dyn ExecutionPlan>) -> Result<Arc<dyn ExecutionPlan>> {
    let wrap = |node: Arc<dyn ExecutionPlan>| {
        Ok(match node.name().contains("Join") || node.name() == "UnnestExec" {
            true => Transformed::yes(Arc::new(CooperativeExec::new(node)) as _),
            false => Transformed::no(node),
        })
    };
    Ok(plan.transform_up(wrap)?.data)
}
