//! `row_number`, `rank` and `dense_rank` in memory. Only the keys are sorted; the rows stay where they are.

use std::fmt;
use std::sync::Arc;

use datafusion::arrow::array::{RecordBatch, UInt64Array};
use datafusion::arrow::datatypes::{Field, Schema};
use datafusion::arrow::row::Rows;
use datafusion::common::Result;
use datafusion::common::tree_node::TreeNodeRecursion;
use datafusion::execution::TaskContext;
use datafusion::physical_expr::{EquivalenceProperties, LexOrdering, PhysicalExprRef, PhysicalSortExpr};
use datafusion::physical_plan::aggregates::group_values::new_group_values;
use datafusion::physical_plan::aggregates::order::GroupOrdering;
use datafusion::physical_plan::execution_plan::{Boundedness, EmissionType};
use datafusion::physical_plan::stream::RecordBatchStreamAdapter;
use datafusion::physical_plan::windows::BoundedWindowAggExec;
use datafusion::physical_plan::*;
use futures::{StreamExt, TryStreamExt, stream};
use weir_core::batch::own_bytes;

use super::collect::{Collected, context_for_disk, sort_on_disk};
use super::sort_keys::{KeyEncoder, LongKeys, SortEntry, entries};
use crate::operators::Ranking;

#[derive(Debug)]
pub struct RankExec {
    input: Arc<dyn ExecutionPlan>,
    call: Arc<dyn WindowExpr>,
    ranking: Ranking,
    properties: Arc<PlanProperties>,
}

impl RankExec {
    /// The stand-in for `plan`, if that only ranks rows within partitions.
    pub fn replacing(plan: &Arc<dyn ExecutionPlan>) -> Option<Arc<dyn ExecutionPlan>> {
        let window = plan.downcast_ref::<BoundedWindowAggExec>()?;
        let [call] = window.window_expr() else { return None };
        let ranking = Ranking::named(call.name().split('(').next()?)?;
        let fits = !call.partition_by().is_empty() && !call.order_by().is_empty();
        fits.then(|| Self::over(window.input().clone(), call.clone(), ranking, plan.schema()))
    }

    fn over(
        input: Arc<dyn ExecutionPlan>,
        call: Arc<dyn WindowExpr>,
        ranking: Ranking,
        schema: Arc<Schema>,
    ) -> Arc<dyn ExecutionPlan> {
        let partitioning = input.output_partitioning().clone();
        let properties = PlanProperties::new(
            EquivalenceProperties::new(schema),
            partitioning,
            EmissionType::Final,
            Boundedness::Bounded,
        );
        Arc::new(Self { input, call, ranking, properties: Arc::new(properties) })
    }
}

/// The rank of each row of each batch, given the sort `keys` of each.
fn ranks(call: &dyn WindowExpr, ranking: Ranking, batches: &[RecordBatch], keys: Vec<Rows>) -> Result<Vec<Vec<u64>>> {
    let Some(schema) = batches.first().map(RecordBatch::schema) else { return Ok(Vec::new()) };
    let key_field = |key: &PhysicalExprRef| Ok(Field::new("", key.data_type(&schema)?, true));
    let key_schema = Schema::new(call.partition_by().iter().map(key_field).collect::<Result<Vec<_>>>()?);
    let mut partition_keys = new_group_values(key_schema.into(), &GroupOrdering::None)?;

    // The partitions are counted first, since growing them would take fresh memory twice over.
    let mut sizes = Vec::new();
    let mut partition_of_rows = Vec::new();
    let mut groups = Vec::new();
    for batch in batches {
        let evaluate = |expr: &PhysicalExprRef| expr.evaluate(batch)?.into_array(batch.num_rows());
        let keys = call.partition_by().iter().map(evaluate).collect::<Result<Vec<_>>>()?;
        partition_keys.intern(&keys, &mut groups)?;
        sizes.resize(partition_keys.len(), 0);
        for &group in &groups {
            sizes[group] += 1;
        }
        partition_of_rows.push(groups.iter().map(|&group| group as u32).collect::<Vec<_>>());
    }
    let mut partitions: Vec<Vec<SortEntry>> = sizes.into_iter().map(Vec::with_capacity).collect();
    let mut long_keys = LongKeys::default();
    for (number, (keys, groups)) in keys.into_iter().zip(partition_of_rows).enumerate() {
        for (entry, group) in entries(&keys, number).zip(groups) {
            partitions[group as usize].push(entry);
        }
        long_keys.push(keys);
    }

    let mut ranks: Vec<_> = batches.iter().map(|batch| vec![0; batch.num_rows()]).collect();
    for mut entries in partitions {
        long_keys.sort(&mut entries);
        let mut rank = 0;
        for (number, entry) in entries.iter().enumerate() {
            let is_tie = number > 0 && long_keys.compare(&entries[number - 1], entry).is_eq();
            rank = ranking.next(rank, number as u64 + 1, is_tie);
            ranks[entry.batch as usize][entry.row as usize] = rank;
        }
    }
    Ok(ranks)
}

/// DataFusion's own way, for rows that do not fit in memory.
fn rank_on_disk(
    call: Arc<dyn WindowExpr>,
    collected: Collected,
    schema: Arc<Schema>,
    context: &TaskContext,
) -> Result<SendableRecordBatchStream> {
    let partition_keys = call.partition_by().iter().cloned().map(PhysicalSortExpr::new_default);
    let order = LexOrdering::new(partition_keys.chain(call.order_by().iter().cloned()));
    let order = order.ok_or_else(|| crate::Error::internal("a rank has no order"))?;
    let partitions = vec![collected];
    let context = context_for_disk(&partitions, context);
    let sorted = sort_on_disk(partitions, schema, order)?;
    BoundedWindowAggExec::try_new(vec![call], sorted, InputOrderMode::Sorted, false)?.execute(0, context)
}

impl DisplayAs for RankExec {
    fn fmt_as(&self, _: DisplayFormatType, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "Rank: {}", self.call.name())
    }
}

impl ExecutionPlan for RankExec {
    fn name(&self) -> &str {
        "Rank"
    }

    fn properties(&self) -> &Arc<PlanProperties> {
        &self.properties
    }

    fn children(&self) -> Vec<&Arc<dyn ExecutionPlan>> {
        vec![&self.input]
    }

    fn input_distribution_requirements(&self) -> InputDistributionRequirements {
        InputDistributionRequirements::new(vec![Distribution::KeyPartitioned(self.call.partition_by().to_vec())])
    }

    fn apply_expressions(
        &self,
        visit: &mut dyn FnMut(&PhysicalExprRef) -> Result<TreeNodeRecursion>,
    ) -> Result<TreeNodeRecursion> {
        let order = self.call.order_by().iter().map(|by| &by.expr);
        for expr in self.call.partition_by().iter().chain(order) {
            visit(expr)?;
        }
        Ok(TreeNodeRecursion::Continue)
    }

    fn with_new_children(self: Arc<Self>, mut inputs: Vec<Arc<dyn ExecutionPlan>>) -> Result<Arc<dyn ExecutionPlan>> {
        Ok(Self::over(inputs.remove(0), self.call.clone(), self.ranking, self.schema()))
    }

    fn execute(&self, partition: usize, context: Arc<TaskContext>) -> Result<SendableRecordBatchStream> {
        let input = self.input.execute(partition, context.clone())?;
        let input_schema = self.input.schema();
        let encoder = Arc::new(KeyEncoder::new(self.call.order_by(), &input_schema)?);
        let call = self.call.clone();
        let ranking = self.ranking;
        let schema = self.schema();
        let with_ranks = move |(batch, ranks): (RecordBatch, Vec<u64>)| {
            let mut columns = batch.columns().to_vec();
            columns.push(Arc::new(UInt64Array::from(ranks)));
            Ok(RecordBatch::try_new(schema.clone(), columns)?)
        };
        let ranked = async move {
            let collected = Collected::read(input, encoder, context.clone()).await?;
            if !collected.is_whole() {
                return Ok(rank_on_disk(call, collected, input_schema, &context)?.boxed());
            }
            let Collected { batches, keys, reservation, .. } = collected;
            let work = tokio::task::spawn_blocking(move || {
                ranks(call.as_ref(), ranking, &batches, keys).map(|ranks| batches.into_iter().zip(ranks))
            });
            let ranked = work.await.map_err(crate::Error::from)??;
            let release = move |batch: &(RecordBatch, Vec<u64>)| {
                reservation.shrink(own_bytes(&batch.0).min(reservation.size()));
            };
            Result::<_>::Ok(stream::iter(ranked.inspect(release)).map(with_ranks).boxed())
        };
        Ok(Box::pin(RecordBatchStreamAdapter::new(self.schema(), stream::once(ranked).try_flatten())))
    }
}
