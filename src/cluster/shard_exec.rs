//! The node of a physical plan that reads shards.
//!
//! Ballista hands out only partitions of the sources that it knows. So each shard is a row of a table in memory,
//! and this node turns that into the rows of its files.

use std::fmt;
use std::sync::Arc;

use datafusion::arrow::array::{ArrayRef, AsArray, BinaryArray, RecordBatch};
use datafusion::common::tree_node::TreeNodeRecursion;
use datafusion::datasource::memory::MemorySourceConfig;
use datafusion::execution::TaskContext;
use datafusion::physical_expr::{EquivalenceProperties, PhysicalExprRef};
use datafusion::physical_plan::execution_plan::{Boundedness, EmissionType};
use datafusion::physical_plan::stream::RecordBatchReceiverStream;
use datafusion::physical_plan::{
    DisplayAs, DisplayFormatType, ExecutionPlan, ExecutionPlanProperties, Partitioning, PlanProperties,
    SendableRecordBatchStream,
};
use futures::TryStreamExt;

use super::sharding::FileSplit;
use super::task::Task;
use super::wire::{from_json, to_json};
use crate::Result;

/// How many batches may wait for the node above.
const BUFFERED_BATCHES: usize = 2;

#[derive(Debug)]
pub struct ShardExec {
    pub task: Arc<Task>,
    /// The table in memory. Each partition has one row, with the JSON of a shard's pieces.
    shards: Arc<dyn ExecutionPlan>,
    properties: Arc<PlanProperties>,
}

impl ShardExec {
    /// A node with a partition for each of the `shards`.
    pub fn of(task: Task, shards: &[Vec<FileSplit>]) -> Result<Arc<dyn ExecutionPlan>> {
        let mut partitions = Vec::new();
        for shard in shards {
            let json: ArrayRef = Arc::new(BinaryArray::from_vec(vec![&to_json(shard)?]));
            partitions.push(vec![RecordBatch::try_from_iter([("shard", json)])?]);
        }
        let table = MemorySourceConfig::try_new_exec(&partitions, partitions[0][0].schema(), None)?;
        Ok(Self::over(task.into(), table))
    }

    pub fn over(task: Arc<Task>, shards: Arc<dyn ExecutionPlan>) -> Arc<dyn ExecutionPlan> {
        let partitioning = Partitioning::UnknownPartitioning(shards.output_partitioning().partition_count());
        let columns = EquivalenceProperties::new(task.output.schema.clone());
        let properties =
            PlanProperties::new(columns, partitioning, EmissionType::Incremental, Boundedness::Bounded).into();
        Arc::new(Self { task, shards, properties })
    }
}

impl DisplayAs for ShardExec {
    fn fmt_as(&self, _: DisplayFormatType, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "Shards: {}", self.properties.partitioning.partition_count())
    }
}

impl ExecutionPlan for ShardExec {
    fn name(&self) -> &str {
        "Shards"
    }

    fn properties(&self) -> &Arc<PlanProperties> {
        &self.properties
    }

    fn children(&self) -> Vec<&Arc<dyn ExecutionPlan>> {
        vec![&self.shards]
    }

    fn benefits_from_input_partitioning(&self) -> Vec<bool> {
        vec![false]
    }

    fn apply_expressions(
        &self,
        _: &mut dyn FnMut(&PhysicalExprRef) -> datafusion::common::Result<TreeNodeRecursion>,
    ) -> datafusion::common::Result<TreeNodeRecursion> {
        Ok(TreeNodeRecursion::Continue)
    }

    fn with_new_children(
        self: Arc<Self>,
        mut children: Vec<Arc<dyn ExecutionPlan>>,
    ) -> datafusion::common::Result<Arc<dyn ExecutionPlan>> {
        Ok(Self::over(self.task.clone(), children.swap_remove(0)))
    }

    fn execute(
        &self,
        partition: usize,
        context: Arc<TaskContext>,
    ) -> datafusion::common::Result<SendableRecordBatchStream> {
        let mut shards = self.shards.execute(partition, context.clone())?;
        let task = self.task.clone();
        let mut stream = RecordBatchReceiverStream::builder(self.schema(), BUFFERED_BATCHES);
        let rows = stream.tx();
        stream.spawn(async move {
            while let Some(batch) = shards.try_next().await? {
                for shard in batch.column(0).as_binary::<i32>().iter().flatten() {
                    task.clone().run(from_json(shard)?, &context, &rows).await?;
                }
            }
            Ok(())
        });
        Ok(stream.build())
    }
}
