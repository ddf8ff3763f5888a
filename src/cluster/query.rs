//! Runs a bounded query on a cluster.

use std::fs::File;
use std::sync::Arc;

use async_trait::async_trait;
use datafusion::arrow::ipc::reader::StreamReader;
use datafusion::common::DataFusionError;
use datafusion::common::config::ConfigOptions;
use datafusion::common::tree_node::{Transformed, TreeNode, TreeNodeRecursion};
use datafusion::logical_expr::{Expr, LogicalPlan};
use datafusion::physical_plan::stream::RecordBatchStreamAdapter;
use datafusion::physical_plan::{ExecutionPlan, ExecutionPlanProperties, SendableRecordBatchStream};
use datafusion::prelude::SessionConfig;
use datafusion_proto::bytes::physical_plan_to_bytes_with_extension_codec;
use futures::TryStreamExt;

use super::Cluster;
use super::account::record_accounts;
use super::codec::Codec;
use super::link::{Link, Round, RoundError};
use super::obstacle::{cuts_input_short, obstacle};
use super::shard_exec::ShardExec;
use super::sharding::{Division, shard_count, shards};
use super::task::{Task, Work};
use super::wire::{Batches, SentTable};
use crate::batch::scan::ScanExec;
use crate::batch::{RemoteExecutor, RemoteQuery};
use crate::catalog::Table;
use crate::connectors::source::FileEntry;
use crate::context::RuntimeContext;
use crate::{Error, Result};

#[async_trait]
impl RemoteExecutor for Cluster {
    /// The plan must keep its meaning when its partitions run apart.
    fn configure(&self, settings: &mut ConfigOptions, query: &LogicalPlan, text_bytes: u64) {
        settings.execution.target_partitions = settings.execution.target_partitions.max(shard_count(text_bytes));
        settings.optimizer.enable_round_robin_repartition = false;
        // As a join, a subquery of several rows would multiply the result, where it must fail.
        settings.optimizer.enable_physical_uncorrelated_scalar_subquery = has_subquery_of_several_rows(query);
        let _ = settings.set("datafusion.optimizer.enable_dynamic_filter_pushdown", "false");
    }

    async fn prepare(
        &self,
        plan: &Arc<dyn ExecutionPlan>,
        config: &SessionConfig,
        context: &Arc<RuntimeContext>,
    ) -> Result<Option<Arc<dyn RemoteQuery>>> {
        let link = Link::open(&self.scheduler, config).await?;
        match ClusterQuery::new(plan, link, context) {
            Ok(query) => Ok(Some(Arc::new(query))),
            Err(error) => {
                tracing::info!("this statement runs here, and not on the cluster: {}", error.message());
                Ok(None)
            }
        }
    }
}

/// Whether a subquery that stands for one value may give more than one row.
fn has_subquery_of_several_rows(query: &LogicalPlan) -> bool {
    let may_be_several =
        |it: &Expr| Ok(matches!(it, Expr::ScalarSubquery(it) if it.subquery.max_rows().is_none_or(|rows| rows > 1)));
    let mut is_found = false;
    let _ = query.apply_with_subqueries(|node| {
        is_found |= node.expressions().iter().any(|expr| expr.exists(may_be_several).unwrap_or(true));
        Ok(TreeNodeRecursion::Continue)
    });
    is_found
}

struct ClusterQuery {
    link: Link,
    /// The plan that divides large files where it can.
    first_try: ShardedPlan,
    /// The plan that keeps each file whole, for when the first meets bad input: a file may have been cut inside quotes.
    second_try: ShardedPlan,
    context: Arc<RuntimeContext>,
}

/// A physical plan with shards in place of its scans.
struct ShardedPlan {
    round: Round,
    plan: Arc<dyn ExecutionPlan>,
    scans: Vec<ScannedFiles>,
}

struct ScannedFiles {
    table: Arc<Table>,
    files: Vec<FileEntry>,
}

impl ShardedPlan {
    /// Fails if `plan` cannot run on a cluster.
    fn new(plan: &Arc<dyn ExecutionPlan>, link: &Link, round: Round, division: Division) -> Result<Self> {
        let mut scans = Vec::new();
        let replace_scan = |node: Arc<dyn ExecutionPlan>| {
            if let Some(cause) = obstacle(&node) {
                return Err(Error::new(cause).into());
            }
            let Some(ScanExec { scan, .. }) = node.downcast_ref::<ScanExec>() else { return Ok(Transformed::no(node)) };
            let wanted = &scan.reader.plan;
            let task = Task {
                table: SentTable::of(&wanted.table, &scan.files)?,
                work: Work::Rows { columns: wanted.columns.clone(), event_times: wanted.event_times.clone() },
                output: Batches::empty(node.schema()),
                report_to: link.report_address(round, scans.len())?,
            };
            let shards = shards(&wanted.table, &scan.files, node.output_partitioning().partition_count(), division);
            scans.push(ScannedFiles { table: wanted.table.clone(), files: scan.files.clone() });
            Ok(Transformed::yes(ShardExec::of(task, &shards)?))
        };
        let plan = plan.clone().transform_up(replace_scan)?.data;
        physical_plan_to_bytes_with_extension_codec(plan.clone(), &Codec::default())
            .map_err(|_| Error::new("a step of it cannot be sent"))?;
        Ok(Self { round, plan, scans })
    }
}

impl ClusterQuery {
    fn new(plan: &Arc<dyn ExecutionPlan>, link: Link, context: &Arc<RuntimeContext>) -> Result<Self> {
        // A scan that is cut short cannot show that it was divided between records.
        let is_cut_short = plan.exists(|node| Ok(cuts_input_short(node)))?;
        let division = if is_cut_short { Division::WholeFiles } else { Division::WithinFiles };
        let first_try = ShardedPlan::new(plan, &link, Round(0), division)?;
        let second_try = ShardedPlan::new(plan, &link, Round(1), Division::WholeFiles)?;
        Ok(Self { link, first_try, second_try, context: context.clone() })
    }

    /// Runs it to its end, and gives a file of its rows.
    async fn run(&self) -> Result<File> {
        let mut done = self.link.run(self.first_try.round, &self.first_try.plan).await;
        if matches!(done, Err(RoundError::Input { .. })) {
            done = self.link.run(self.second_try.round, &self.second_try.plan).await;
        }
        // Both tries have the same scans.
        let scans = &self.first_try.scans;
        if let Err(RoundError::Input { scan, reported }) = &done
            && reported.outgrew_sample
        {
            self.context.inputs.outgrew_sample(&scans[*scan].table.options.location);
        }
        let mut finished = done?;
        for (index, ScannedFiles { table, files }) in scans.iter().enumerate() {
            record_accounts(table, files, &finished.take_accounts(index), &self.context)?;
            self.context.inputs.set_confirmed(table, true);
        }
        Ok(finished.rows)
    }
}

impl RemoteQuery for ClusterQuery {
    fn plan(&self) -> &Arc<dyn ExecutionPlan> {
        &self.first_try.plan
    }

    fn start(self: Arc<Self>) -> SendableRecordBatchStream {
        let schema = self.plan().schema();
        let rows = futures::stream::once(async move {
            let batches = StreamReader::try_new_buffered(self.run().await?, None)?;
            Ok::<_, DataFusionError>(futures::stream::iter(batches).err_into::<DataFusionError>())
        });
        Box::pin(RecordBatchStreamAdapter::new(schema, rows.try_flatten()))
    }
}
