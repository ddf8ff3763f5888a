//! `ORDER BY` in memory. A sample cuts the keys into ranges, so that each core sorts its own and nothing is merged.

use std::fmt;
use std::sync::Arc;

use datafusion::arrow::array::RecordBatch;
use datafusion::arrow::compute::interleave_record_batch;
use datafusion::common::Result;
use datafusion::common::tree_node::TreeNodeRecursion;
use datafusion::execution::TaskContext;
use datafusion::execution::memory_pool::MemoryReservation;
use datafusion::physical_expr::{LexOrdering, PhysicalExprRef};
use datafusion::physical_plan::sorts::sort::SortExec;
use datafusion::physical_plan::sorts::sort_preserving_merge::SortPreservingMergeExec;
use datafusion::physical_plan::stream::RecordBatchStreamAdapter;
use datafusion::physical_plan::*;
use futures::future::try_join_all;
use futures::stream::BoxStream;
use futures::{Stream, StreamExt, TryStreamExt, stream};
use tokio_util::task::AbortOnDropHandle;

use super::collect::{Collected, context_for_disk, sort_on_disk};
use super::sort_keys::{KeyEncoder, LongKeys, SortEntry, entries};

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
        if !is_whole {
            return None;
        }
        Some(Arc::new(Self {
            input: sort.input().clone(),
            order: sort.expr().clone(),
            properties: plan.properties().clone(),
        }))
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
    reservations: Vec<MemoryReservation>,
}

impl Unsorted {
    fn entries(&self, batch: usize) -> impl Iterator<Item = SortEntry> {
        self.keys.0[batch].iter().flat_map(move |keys| entries(keys, batch))
    }

    /// Equal keys are ordered by where their rows are, so that they too are shared among ranges.
    fn compare(&self, a: &SortEntry, b: &SortEntry) -> std::cmp::Ordering {
        self.keys.compare(a, b).then_with(|| (a.batch, a.row).cmp(&(b.batch, b.row)))
    }

    /// The entries at which one range ends and the next begins, chosen from a sample.
    fn borders(&self) -> Vec<SortEntry> {
        let all = (0..self.batches.len()).flat_map(|batch| self.entries(batch));
        let mut sample: Vec<_> = all.step_by(RANGE_ROWS / SAMPLES_PER_RANGE).collect();
        sample.sort_unstable_by(|a, b| self.compare(a, b));
        sample.into_iter().step_by(SAMPLES_PER_RANGE).skip(1).collect()
    }

    /// Puts the entries of these `batches` into the ranges between `borders`.
    fn divide(
        &self,
        batches: impl Iterator<Item = usize>,
        borders: &[SortEntry],
        capacity: usize,
    ) -> Vec<Vec<SortEntry>> {
        let mut ranges: Vec<_> = (0..=borders.len()).map(|_| Vec::with_capacity(capacity)).collect();
        for entry in batches.flat_map(|batch| self.entries(batch)) {
            ranges[borders.partition_point(|border| self.compare(border, &entry).is_le())].push(entry);
        }
        ranges
    }

    fn sorted(&self, mut range: Vec<SortEntry>) -> Result<RecordBatch> {
        self.keys.sort(&mut range);
        let rows: Vec<_> = range.iter().map(|entry| (entry.batch as usize, entry.row as usize)).collect();
        Ok(interleave_record_batch(&self.batches.iter().collect::<Vec<_>>(), &rows)?)
    }
}

/// Sorts in memory if the rows fit, and else on disk.
async fn sort(
    input: Arc<dyn ExecutionPlan>,
    order: LexOrdering,
    context: Arc<TaskContext>,
) -> Result<BoxStream<'static, Result<RecordBatch>>> {
    let encoder = Arc::new(KeyEncoder::new(&order, &input.schema())?);
    let inputs = execute_stream_partitioned(input.clone(), context.clone())?;
    let read = |rows| on_a_core(Collected::read(rows, encoder.clone(), context.clone()));
    let partitions = try_join_all(inputs.into_iter().map(read)).await?;
    if partitions.iter().all(Collected::is_whole) {
        return Ok(sort_collected(partitions).await?.boxed());
    }
    let context = context_for_disk(&partitions, &context);
    let sorted = sort_on_disk(partitions, input.schema(), order.clone())?;
    Ok(SortPreservingMergeExec::new(order, sorted).execute(0, context)?.boxed())
}

async fn sort_collected(partitions: Vec<Collected>) -> Result<impl Stream<Item = Result<RecordBatch>>> {
    let cores = tokio::runtime::Handle::current().metrics().num_workers();
    let mut unsorted = Unsorted::default();
    for partition in partitions {
        unsorted.keys.0.extend(partition.keys.into_iter().map(Some));
        unsorted.batches.extend(partition.batches);
        unsorted.reservations.push(partition.reservation);
    }
    let borders = Arc::new(unsorted.borders());
    let unsorted = Arc::new(unsorted);

    // Each core divides its share of the batches. A range is then one part from each core.
    let divide = |core: usize| {
        let own = unsorted.clone();
        let borders = borders.clone();
        let batches = (core..own.batches.len()).step_by(cores);
        on_a_core(async move { Ok(own.divide(batches, &borders, RANGE_ROWS / cores)) })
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
        for by in self.order.iter() {
            visit(&by.expr)?;
        }
        Ok(TreeNodeRecursion::Continue)
    }

    fn with_new_children(self: Arc<Self>, mut inputs: Vec<Arc<dyn ExecutionPlan>>) -> Result<Arc<dyn ExecutionPlan>> {
        Ok(Arc::new(Self { input: inputs.remove(0), order: self.order.clone(), properties: self.properties.clone() }))
    }

    fn execute(&self, _: usize, context: Arc<TaskContext>) -> Result<SendableRecordBatchStream> {
        let sorted = stream::once(sort(self.input.clone(), self.order.clone(), context)).try_flatten();
        Ok(Box::pin(RecordBatchStreamAdapter::new(self.schema(), sorted)))
    }
}
