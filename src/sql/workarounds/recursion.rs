//! Ends a recursive query that does not end by itself.

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use datafusion::arrow::array::RecordBatch;
use datafusion::common::Result;
use datafusion::common::config::ConfigOptions;
use datafusion::common::tree_node::{Transformed, TreeNode, TreeNodeRecursion};
use datafusion::execution::{SendableRecordBatchStream, TaskContext};
use datafusion::physical_expr::PhysicalExprRef;
use datafusion::physical_optimizer::PhysicalOptimizerRule;
use datafusion::physical_plan::recursive_query::RecursiveQueryExec;
use datafusion::physical_plan::stream::RecordBatchStreamAdapter;
use datafusion::physical_plan::{DisplayAs, DisplayFormatType, ExecutionPlan, PlanProperties};
use futures::StreamExt;

use crate::Error;

/// How often the recursive part of a query may run, and how many rows it may give in all.
const MAX_LEVELS: usize = 10_000;
const MAX_ROWS: usize = 10_000_000;

/// Wraps both parts of each recursive query in a step that counts levels and rows.
#[derive(Debug)]
pub struct LimitRecursion;

impl PhysicalOptimizerRule for LimitRecursion {
    fn optimize(&self, plan: Arc<dyn ExecutionPlan>, _: &ConfigOptions) -> Result<Arc<dyn ExecutionPlan>> {
        let limit = |node: Arc<dyn ExecutionPlan>| {
            if !node.is::<RecursiveQueryExec>() {
                return Ok(Transformed::no(node));
            }
            let progress = Arc::new(RecursionCounters::default());
            let mut is_first = true;
            node.map_children(|input| {
                let is_anchor = std::mem::replace(&mut is_first, false);
                Ok(Transformed::yes(Arc::new(CountedExec { input, is_anchor, progress: progress.clone() }) as _))
            })
        };
        Ok(plan.transform_up(limit)?.data)
    }

    fn name(&self) -> &str {
        "limit_recursion"
    }

    fn schema_check(&self) -> bool {
        true
    }
}

#[derive(Debug, Default)]
struct RecursionCounters {
    levels: AtomicUsize,
    rows: AtomicUsize,
}

impl RecursionCounters {
    fn add(&self, batch: RecordBatch) -> Result<RecordBatch> {
        let rows = self.rows.fetch_add(batch.num_rows(), Relaxed) + batch.num_rows();
        if batch.num_rows() > 0 && (rows > MAX_ROWS || self.levels.load(Relaxed) > MAX_LEVELS) {
            let error =
                Error::new(format!("a recursive query has not ended within {MAX_LEVELS} levels and {MAX_ROWS} rows"));
            return Err(error.with_help("give its second part a condition that ends it").at_word("recursive").into());
        }
        Ok(batch)
    }
}

/// One part of a recursive query. The anchor runs once and starts the count, and the other part once for each level.
#[derive(Debug)]
struct CountedExec {
    input: Arc<dyn ExecutionPlan>,
    is_anchor: bool,
    progress: Arc<RecursionCounters>,
}

impl DisplayAs for CountedExec {
    fn fmt_as(&self, _: DisplayFormatType, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(self.name())
    }
}

impl ExecutionPlan for CountedExec {
    fn name(&self) -> &str {
        if self.is_anchor { "RecursionAnchor" } else { "RecursionLevel" }
    }

    fn properties(&self) -> &Arc<PlanProperties> {
        self.input.properties()
    }

    fn children(&self) -> Vec<&Arc<dyn ExecutionPlan>> {
        vec![&self.input]
    }

    fn apply_expressions(
        &self,
        _: &mut dyn FnMut(&PhysicalExprRef) -> Result<TreeNodeRecursion>,
    ) -> Result<TreeNodeRecursion> {
        Ok(TreeNodeRecursion::Continue)
    }

    fn with_new_children(self: Arc<Self>, mut inputs: Vec<Arc<dyn ExecutionPlan>>) -> Result<Arc<dyn ExecutionPlan>> {
        Ok(Arc::new(Self { input: inputs.remove(0), is_anchor: self.is_anchor, progress: self.progress.clone() }))
    }

    fn execute(&self, partition: usize, context: Arc<TaskContext>) -> Result<SendableRecordBatchStream> {
        let batches = self.input.execute(partition, context)?;
        if self.is_anchor {
            self.progress.levels.store(0, Relaxed);
            self.progress.rows.store(0, Relaxed);
            return Ok(batches);
        }
        self.progress.levels.fetch_add(1, Relaxed);
        let progress = self.progress.clone();
        Ok(Box::pin(RecordBatchStreamAdapter::new(self.schema(), batches.map(move |batch| progress.add(batch?)))))
    }
}
