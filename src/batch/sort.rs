//! `ORDER BY` in memory. A sample cuts the keys into ranges, so that each core sorts its own and nothing is merged.

use std::fmt;
use std::sync::Arc;

use datafusion::arrow::array::RecordBatch;
use datafusion::arrow::compute::interleave_record_batch;
use datafusion::common::Result;
use datafusion::common::tree_node::TreeNodeRecursion;
use datafusion::execution::TaskContext;
use datafusion::physical_expr::{LexOrdering, PhysicalExprRef};
use datafusion::physical_plan::sorts::sort::SortExec;
use datafusion::physical_plan::sorts::sort_preserving_merge::SortPreservingMergeExec;
use datafusion::physical_plan::stream::RecordBatchStreamAdapter;
use datafusion::physical_plan::*;
use futures::future::try_join_all;
use futures::{Stream, StreamExt, TryStreamExt, stream};
use tokio_util::task::AbortOnDropHandle;

use super::sort_keys::{KeyMaker, LongKeys, Place, places};

/// About how many rows a range has: few enough that their keys are sorted within a core's cache.
const RANGE_ROWS: usize = 32 << 10;
const SAMPLES_PER_RANGE: usize = 16;

#[derive(Debug)]
pub struct MemorySortExec {
    input: Arc<dyn ExecutionPlan>,
    order: LexOrdering,
    properties: Arc<PlanProperties>,
}

impl MemorySortExec {
    /// The stand-in for `plan`, if that sorts all of its rows into one partition.
    pub fn replacing(plan: &Arc<dyn ExecutionPlan>) -> Option<Arc<dyn ExecutionPlan>> {
        let merge = plan.downcast_ref::<SortPreservingMergeExec>();
        let sort = merge.map_or(plan, |merge| merge.input()).downcast_ref::<SortExec>()?;
        let is_whole = plan.fetch().or(sort.fetch()).is_none()
            && plan.output_partitioning().partition_count() == 1
            && merge.is_none_or(|merge| merge.expr() == sort.expr());
        let (input, order, properties) = (sort.input().clone(), sort.expr().clone(), plan.properties().clone());
        is_whole.then(|| Arc::new(Self { input, order, properties }) as _)
    }
}

fn on_a_core<T: Send + 'static>(
    work: impl Future<Output = Result<T>> + Send + 'static,
) -> impl Future<Output = Result<T>> {
    let task = AbortOnDropHandle::new(tokio::spawn(work));
    async { task.await.map_err(crate::Error::from)? }
}

/// The rows of an input, with their keys.
#[derive(Default)]
struct Unsorted {
    batches: Vec<RecordBatch>,
    keys: LongKeys,
}

impl Unsorted {
    fn places(&self, batch: usize) -> impl Iterator<Item = Place> {
        self.keys.0[batch].iter().flat_map(move |keys| places(keys, batch))
    }

    /// Whether `a` comes first. Equal keys go by where their rows are, so that they too are shared among ranges.
    fn precedes(&self, a: &Place, b: &Place) -> std::cmp::Ordering {
        self.keys.compare(a, b).then_with(|| (a.batch, a.row).cmp(&(b.batch, b.row)))
    }

    /// The first place of each range but the first.
    fn borders(&self) -> Vec<Place> {
        let all = (0..self.batches.len()).flat_map(|batch| self.places(batch));
        let mut sample: Vec<_> = all.step_by(RANGE_ROWS / SAMPLES_PER_RANGE).collect();
        sample.sort_unstable_by(|a, b| self.precedes(a, b));
        sample.into_iter().step_by(SAMPLES_PER_RANGE).skip(1).collect()
    }

    fn divide(&self, batches: impl Iterator<Item = usize>, borders: &[Place], room: usize) -> Vec<Vec<Place>> {
        let mut ranges: Vec<_> = (0..=borders.len()).map(|_| Vec::with_capacity(room)).collect();
        for place in batches.flat_map(|batch| self.places(batch)) {
            ranges[borders.partition_point(|border| self.precedes(border, &place).is_le())].push(place);
        }
        ranges
    }

    fn sorted(&self, mut range: Vec<Place>) -> Result<RecordBatch> {
        self.keys.sort(&mut range);
        let rows: Vec<_> = range.iter().map(|place| (place.batch as usize, place.row as usize)).collect();
        Ok(interleave_record_batch(&self.batches.iter().collect::<Vec<_>>(), &rows)?)
    }
}

async fn sort(
    inputs: Vec<SendableRecordBatchStream>,
    maker: Arc<KeyMaker>,
) -> Result<impl Stream<Item = Result<RecordBatch>>> {
    let read = |input: SendableRecordBatchStream| {
        let maker = maker.clone();
        on_a_core(input.map(move |batch| batch.and_then(|it| Ok((maker.keys(&it)?, it)))).try_collect::<Vec<_>>())
    };
    let (cores, mut unsorted) = (tokio::runtime::Handle::current().metrics().num_workers(), Unsorted::default());
    for (keys, batch) in try_join_all(inputs.into_iter().map(read)).await?.into_iter().flatten() {
        unsorted.keys.0.push(Some(keys));
        unsorted.batches.push(batch);
    }
    let (borders, unsorted) = (Arc::new(unsorted.borders()), Arc::new(unsorted));
    let divide = |core: usize| {
        let (own, borders, room) = (unsorted.clone(), borders.clone(), RANGE_ROWS / cores);
        on_a_core(async move { Ok(own.divide((core..own.batches.len()).step_by(cores), &borders, room)) })
    };
    let mut shares: Vec<_> = try_join_all((0..cores).map(divide)).await?.into_iter().map(Vec::into_iter).collect();
    let ranges = std::iter::from_fn(move || shares.iter_mut().map(Iterator::next).collect::<Option<Vec<_>>>());
    let sorted = ranges.filter(|parts| parts.iter().any(|part| !part.is_empty())).map(move |parts| {
        let own = unsorted.clone();
        on_a_core(async move { own.sorted(parts.concat()) })
    });
    Ok(stream::iter(sorted).buffered(2 * cores))
}

impl DisplayAs for MemorySortExec {
    fn fmt_as(&self, _: DisplayFormatType, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "Sort: {}", self.order)
    }
}

impl ExecutionPlan for MemorySortExec {
    fn name(&self) -> &str {
        "Sort"
    }

    fn properties(&self) -> &Arc<PlanProperties> {
        &self.properties
    }

    fn children(&self) -> Vec<&Arc<dyn ExecutionPlan>> {
        vec![&self.input]
    }

    fn apply_expressions(
        &self,
        visit: &mut dyn FnMut(&PhysicalExprRef) -> Result<TreeNodeRecursion>,
    ) -> Result<TreeNodeRecursion> {
        self.order.iter().try_for_each(|by| visit(&by.expr).map(drop)).map(|()| TreeNodeRecursion::Continue)
    }

    fn with_new_children(self: Arc<Self>, mut inputs: Vec<Arc<dyn ExecutionPlan>>) -> Result<Arc<dyn ExecutionPlan>> {
        Ok(Arc::new(Self { input: inputs.remove(0), order: self.order.clone(), properties: self.properties.clone() }))
    }

    fn execute(&self, _: usize, context: Arc<TaskContext>) -> Result<SendableRecordBatchStream> {
        let maker = Arc::new(KeyMaker::new(&self.order, &self.schema())?);
        let sorted = stream::once(sort(execute_stream_partitioned(self.input.clone(), context)?, maker)).try_flatten();
        Ok(Box::pin(RecordBatchStreamAdapter::new(self.schema(), sorted)))
    }
}
