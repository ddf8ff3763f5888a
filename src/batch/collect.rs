//! Collects an input in memory for as long as the pool allows, and else hands it to DataFusion's sort, which spills.

use std::fmt;
use std::sync::Arc;

use datafusion::arrow::array::RecordBatch;
use datafusion::arrow::datatypes::SchemaRef;
use datafusion::arrow::row::Rows;
use datafusion::common::{Result, internal_datafusion_err};
use datafusion::execution::memory_pool::{MemoryConsumer, MemoryReservation};
use datafusion::execution::{SendableRecordBatchStream, TaskContext};
use datafusion::physical_expr::LexOrdering;
use datafusion::physical_plan::ExecutionPlan;
use datafusion::physical_plan::sorts::sort::SortExec;
use datafusion::physical_plan::stream::RecordBatchStreamAdapter;
use datafusion::physical_plan::streaming::{PartitionStream, StreamingTableExec};
use futures::{StreamExt, TryStreamExt, stream};
use parking_lot::Mutex;
use weir_core::batch::{compact_sparse_text, own_bytes, take_rows};

use super::pool::OPTIONAL_CONSUMER;
use super::sort_keys::{KeyEncoder, SortEntry};

/// What sorting takes for each row, beside the row and its key: its entry, and room for lists of those to grow.
const BYTES_PER_ROW: usize = 2 * size_of::<SortEntry>();

/// DataFusion sorts and merges whole batches, so larger ones are cut to about this size for it.
const MAX_SPILLED_BATCH_BYTES: usize = 1 << 20;

/// The first rows of one partition, or all of them.
pub struct Collected {
    pub batches: Vec<RecordBatch>,
    /// The sort keys of each batch.
    pub keys: Vec<Rows>,
    /// It must be kept for as long as the rows are.
    pub reservation: MemoryReservation,
    schema: SchemaRef,
    /// The other rows, if the memory ran out.
    rest: Option<SendableRecordBatchStream>,
}

impl Collected {
    pub async fn read(
        mut input: SendableRecordBatchStream,
        encoder: Arc<KeyEncoder>,
        context: Arc<TaskContext>,
    ) -> Result<Self> {
        let reservation = MemoryConsumer::new(OPTIONAL_CONSUMER).register(context.memory_pool());
        let schema = input.schema();
        let mut collected = Self { batches: Vec::new(), keys: Vec::new(), reservation, schema, rest: None };
        while let Some(batch) = input.try_next().await? {
            let mut fits = collected.reservation.try_grow(own_bytes(&batch) + BYTES_PER_ROW * batch.num_rows()).is_ok();
            if fits {
                let keys = encoder.keys(&batch)?;
                fits = collected.reservation.try_grow(keys.size()).is_ok();
                collected.keys.push(keys);
            }
            collected.batches.push(batch);
            if !fits {
                collected.rest = Some(input);
                break;
            }
        }
        Ok(collected)
    }

    /// Whether it has all the rows of its partition.
    pub fn is_whole(&self) -> bool {
        self.rest.is_none()
    }

    /// All the rows of its partition. It no longer counts those that it holds, since the sort takes them first.
    fn into_partition(self) -> Arc<dyn PartitionStream> {
        let batches = stream::iter(self.batches).map(Ok).chain(stream::iter(self.rest).flatten());
        let pieces = batches.map_ok(|batch| stream::iter(pieces(batch))).try_flatten();
        let rows = Box::pin(RecordBatchStreamAdapter::new(self.schema.clone(), pieces));
        Arc::new(ReadOnce { schema: self.schema, rows: Mutex::new(Some(rows)) })
    }
}

/// Cuts `batch` into pieces that keep nothing of each other alive.
fn pieces(batch: RecordBatch) -> impl Iterator<Item = Result<RecordBatch>> {
    let row_count = batch.num_rows();
    let rows_per_piece = (row_count / (own_bytes(&batch) / MAX_SPILLED_BATCH_BYTES + 1)).max(1);
    (0..row_count).step_by(rows_per_piece).map(move |start| {
        let rows = Vec::from_iter(start as u32..row_count.min(start + rows_per_piece) as u32);
        Ok(compact_sparse_text(&take_rows(&batch, rows)?)?)
    })
}

/// The `context` for a sort of these `partitions` on disk. It merges in batches, which must be short if rows are wide.
pub fn context_for_disk(partitions: &[Collected], context: &TaskContext) -> Arc<TaskContext> {
    let batches = || partitions.iter().flat_map(|partition| &partition.batches);
    let row_count: usize = batches().map(RecordBatch::num_rows).sum();
    let row_bytes = batches().map(own_bytes).sum::<usize>() / row_count.max(1);
    let config = context.session_config().clone();
    let batch_size = (MAX_SPILLED_BATCH_BYTES / row_bytes.max(1)).clamp(1, config.batch_size());
    let config = config.with_batch_size(batch_size);
    Arc::new(TaskContext::default().with_session_config(config).with_runtime(context.runtime_env()))
}

/// A plan that sorts each of the `partitions` by `order`, within the memory limit.
pub fn sort_on_disk(
    partitions: Vec<Collected>,
    schema: SchemaRef,
    order: LexOrdering,
) -> Result<Arc<dyn ExecutionPlan>> {
    let partitions = partitions.into_iter().map(Collected::into_partition).collect();
    let input = StreamingTableExec::try_new(schema, partitions, None, None::<LexOrdering>, false, None)?;
    Ok(Arc::new(SortExec::new(order, Arc::new(input)).with_preserve_partitioning(true)))
}

/// A partition whose rows are already on their way.
struct ReadOnce {
    schema: SchemaRef,
    rows: Mutex<Option<SendableRecordBatchStream>>,
}

impl fmt::Debug for ReadOnce {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.debug_struct("ReadOnce").finish_non_exhaustive()
    }
}

impl PartitionStream for ReadOnce {
    fn schema(&self) -> &SchemaRef {
        &self.schema
    }

    fn execute(&self, _: Arc<TaskContext>) -> SendableRecordBatchStream {
        self.rows.lock().take().unwrap_or_else(|| {
            let failure = stream::iter([Err(internal_datafusion_err!("the input of a sort is read twice"))]);
            Box::pin(RecordBatchStreamAdapter::new(self.schema.clone(), failure))
        })
    }
}
