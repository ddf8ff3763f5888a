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

/// A join's build side of at most this many bytes of input is built once, and shared by every core.
const MAX_SHARED_BUILD_BYTES: u64 = 128 << 20;

/// Rows are first tried in memory if their input is smaller than the memory limit divided by this.
const MEMORY_HEADROOM: u64 = 8;

/// Guesses for [`estimated_bytes`]: the size of a row, and by what an aggregate and a filter divide their input.
const BYTES_PER_ROW: u64 = 100;
const AGGREGATE_REDUCTION: u64 = 5;
const FILTER_REDUCTION: u64 = 2;

/// Builds each join on its smaller side, and ranks rows that fit in memory without sorting them.
#[derive(Debug)]
pub struct BySize {
    pub memory_limit: u64,
    /// Whether partitions may run on different machines, and so share nothing.
    pub is_distributed: bool,
}

/// A guess at how many bytes of input the rows of `plan` come to.
fn estimated_bytes(plan: &Arc<dyn ExecutionPlan>) -> u64 {
    if let Some(scan) = plan.downcast_ref::<ScanExec>() {
        return scan.size();
    }
    let inputs = plan.children().into_iter().map(estimated_bytes).sum::<u64>();
    if let Some(fetch) = plan.fetch() {
        inputs.min((fetch as u64).saturating_mul(BYTES_PER_ROW))
    } else if plan.is::<AggregateExec>() {
        inputs / AGGREGATE_REDUCTION
    } else if plan.is::<FilterExec>() {
        inputs / FILTER_REDUCTION
    } else {
        inputs.max(1)
    }
}

/// An upper bound on the bytes of input that the rows of `plan` come to. `None` if a step may multiply rows.
fn max_bytes(plan: &Arc<dyn ExecutionPlan>) -> Option<u64> {
    if let Some(scan) = plan.downcast_ref::<ScanExec>() {
        return scan.has_known_size().then(|| scan.size());
    }
    match plan.children()[..] {
        [input] if plan.name() != "UnnestExec" => max_bytes(input),
        _ => None,
    }
}

fn fits_in_memory(plan: &Arc<dyn ExecutionPlan>, memory_limit: u64) -> bool {
    max_bytes(plan).is_some_and(|bytes| bytes < memory_limit / MEMORY_HEADROOM)
}

impl BySize {
    /// What should stand in place of `node`, if anything.
    fn replacement(
        &self,
        node: &Arc<dyn ExecutionPlan>,
        config: &ConfigOptions,
    ) -> Result<Option<Arc<dyn ExecutionPlan>>> {
        let sizes: Vec<u64> = node.children().into_iter().map(estimated_bytes).collect();
        // DataFusion builds a join on its left side.
        let should_swap = sizes.len() == 2 && sizes[0] > sizes[1];

        if let Some(join) = node.downcast_ref::<HashJoinExec>() {
            // Ballista would divide a shared side after all, under steps that expect one partition.
            let is_small = sizes.iter().any(|&size| size <= MAX_SHARED_BUILD_BYTES) && !self.is_distributed;
            let is_shared = is_small || join.null_aware || config.execution.target_partitions == 1;
            let mode = if is_shared { PartitionMode::CollectLeft } else { PartitionMode::Partitioned };
            if should_swap && !join.null_aware && join.join_type().supports_swap() {
                return join.swap_inputs(mode).map(Some);
            }
            return join.builder().with_partition_mode(mode).build_exec().map(Some);
        }
        if should_swap && let Some(join) = node.downcast_ref::<CrossJoinExec>() {
            return join.swap_inputs().map(Some);
        }
        if should_swap
            && let Some(join) = node.downcast_ref::<NestedLoopJoinExec>()
            && join.join_type().supports_swap()
        {
            return join.swap_inputs().map(Some);
        }
        if !self.is_distributed && fits_in_memory(node, self.memory_limit) {
            return Ok(RankExec::replacing(node));
        }
        Ok(None)
    }
}

impl PhysicalOptimizerRule for BySize {
    fn optimize(&self, plan: Arc<dyn ExecutionPlan>, config: &ConfigOptions) -> Result<Arc<dyn ExecutionPlan>> {
        let replace = |node: Arc<dyn ExecutionPlan>| {
            Ok(self.replacement(&node, config)?.map_or(Transformed::no(node), Transformed::yes))
        };
        Ok(plan.transform_up(replace)?.data)
    }

    fn name(&self) -> &str {
        "by_size"
    }

    fn schema_check(&self) -> bool {
        true
    }
}

/// Replaces each sort of a finished plan that is likely to fit in memory with a [`MemorySortExec`].
pub fn sort_in_memory(plan: Arc<dyn ExecutionPlan>, memory_limit: u64) -> Result<Arc<dyn ExecutionPlan>> {
    let replace = |node: Arc<dyn ExecutionPlan>| {
        if let Some(sort) = MemorySortExec::replacing(&node)
            && fits_in_memory(&node, memory_limit)
        {
            return Ok(Transformed::yes(sort));
        }
        Ok(Transformed::no(node))
    };
    Ok(plan.transform_down(replace)?.data)
}

/// Makes the steps that can give rows without end yield now and then, so that a query can always be stopped.
pub fn interruptible(plan: Arc<dyn ExecutionPlan>) -> Result<Arc<dyn ExecutionPlan>> {
    let wrap = |node: Arc<dyn ExecutionPlan>| {
        if node.name().contains("Join") || node.name() == "UnnestExec" {
            return Ok(Transformed::yes(Arc::new(CooperativeExec::new(node)) as _));
        }
        Ok(Transformed::no(node))
    };
    Ok(plan.transform_up(wrap)?.data)
}
