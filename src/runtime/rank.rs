//! `row_number`, `rank` and `dense_rank` in memory. Only the keys are sorted; the rows stay where they are.

use std::fmt;
use std::sync::Arc;

use datafusion::arrow::array::{RecordBatch, UInt64Array};
use datafusion::arrow::datatypes::{Field, Schema};
use datafusion::arrow::row::{RowConverter, Rows, SortField};
use datafusion::common::Result;
use datafusion::common::tree_node::TreeNodeRecursion;
use datafusion::execution::TaskContext;
use datafusion::physical_expr::{EquivalenceProperties, PhysicalExprRef};
use datafusion::physical_plan::aggregates::group_values::new_group_values;
use datafusion::physical_plan::aggregates::order::GroupOrdering;
use datafusion::physical_plan::execution_plan::{Boundedness, EmissionType};
use datafusion::physical_plan::stream::RecordBatchStreamAdapter;
use datafusion::physical_plan::windows::BoundedWindowAggExec;
use datafusion::physical_plan::*;
use futures::{StreamExt, TryStreamExt, stream};

use crate::operator::Ranking;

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

/// A row's place in the order: the first bytes of its sort key, which mostly decide, and its number.
#[derive(Clone, Copy, Default)]
#[repr(C, packed(4))]
struct Place {
    prefix: u128,
    row: u32,
}

fn ranks(call: &dyn WindowExpr, ranking: Ranking, batches: &[RecordBatch]) -> Result<Vec<u64>> {
    let Some(schema) = batches.first().map(RecordBatch::schema) else { return Ok(Vec::new()) };
    let key_field = |key: &PhysicalExprRef| Ok(Field::new("", key.data_type(&schema)?, true));
    let key_schema = Schema::new(call.partition_by().iter().map(key_field).collect::<Result<Vec<_>>>()?);
    let sort_fields =
        call.order_by().iter().map(|by| Ok(SortField::new_with_options(by.expr.data_type(&schema)?, by.options)));
    let (mut table, converter) = (
        new_group_values(key_schema.into(), &GroupOrdering::None)?,
        RowConverter::new(sort_fields.collect::<Result<_>>()?)?,
    );

    // Only keys that are longer than a prefix are kept whole, by the number of their batch's first row.
    let (mut partitions, mut long_keys, mut groups, mut count) =
        (Vec::<Vec<Place>>::new(), Vec::<(u32, Rows)>::new(), Vec::new(), 0);
    for batch in batches {
        let evaluate = |expr: &PhysicalExprRef| expr.evaluate(batch)?.into_array(batch.num_rows());
        table.intern(&call.partition_by().iter().map(evaluate).collect::<Result<Vec<_>>>()?, &mut groups)?;
        partitions.resize_with(table.len(), Vec::new);
        let keys = converter
            .convert_columns(&call.order_by().iter().map(|by| evaluate(&by.expr)).collect::<Result<Vec<_>>>()?)?;
        let (first, mut longest) = (count, 0);
        for (key, &group) in keys.iter().zip(&groups) {
            let (key, mut prefix) = (key.data(), [0; 16]);
            prefix[..key.len().min(16)].copy_from_slice(&key[..key.len().min(16)]);
            partitions[group].push(Place { prefix: u128::from_be_bytes(prefix), row: count });
            (count, longest) = (count + 1, longest.max(key.len()));
        }
        long_keys.extend((longest > 16).then_some((first, keys)));
    }
    let rest = |place: &Place| {
        let (first, keys) =
            long_keys.get(long_keys.partition_point(|(first, _)| *first <= place.row).checked_sub(1)?)?;
        let row = Some((place.row - first) as usize).filter(|&row| row < keys.num_rows())?;
        keys.row(row).data().get(16..).filter(|rest| !rest.is_empty())
    };
    let compare = |a: &Place, b: &Place| { a.prefix }.cmp(&{ b.prefix }).then_with(|| rest(a).cmp(&rest(b)));

    let mut ranks = vec![0; count as usize];
    for mut places in partitions {
        match long_keys.is_empty() {
            true => places.sort_unstable_by_key(|place| place.prefix),
            false => places.sort_unstable_by(compare),
        }
        let mut rank = 0;
        for (number, place) in places.iter().enumerate() {
            rank = ranking.next(rank, number as u64 + 1, number > 0 && compare(&places[number - 1], place).is_eq());
            ranks[place.row as usize] = rank;
        }
    }
    Ok(ranks)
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
        self.call
            .partition_by()
            .iter()
            .chain(self.call.order_by().iter().map(|by| &by.expr))
            .try_for_each(|expr| visit(expr).map(drop))?;
        Ok(TreeNodeRecursion::Continue)
    }

    fn with_new_children(self: Arc<Self>, mut inputs: Vec<Arc<dyn ExecutionPlan>>) -> Result<Arc<dyn ExecutionPlan>> {
        Ok(Self::over(inputs.remove(0), self.call.clone(), self.ranking, self.schema()))
    }

    fn execute(&self, partition: usize, context: Arc<TaskContext>) -> Result<SendableRecordBatchStream> {
        let (input, call, ranking, schema) =
            (self.input.execute(partition, context)?, self.call.clone(), self.ranking, self.schema());
        let ranked = async move {
            let batches: Vec<RecordBatch> = input.try_collect().await?;
            let work = tokio::task::spawn_blocking(move || {
                ranks(call.as_ref(), ranking, &batches).map(|ranks| (UInt64Array::from(ranks), batches))
            });
            let ((ranks, batches), mut start) = (work.await.map_err(crate::Error::from)??, 0);
            Result::<_>::Ok(stream::iter(batches).map(move |batch| {
                let own = ranks.slice(start, batch.num_rows());
                start += batch.num_rows();
                Ok(RecordBatch::try_new(
                    schema.clone(),
                    batch.columns().iter().cloned().chain([Arc::new(own) as _]).collect(),
                )?)
            }))
        };
        Ok(Box::pin(RecordBatchStreamAdapter::new(self.schema(), stream::once(ranked).try_flatten())))
    }
}
