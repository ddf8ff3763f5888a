//! Bounded plans that a streaming query runs again and again.

use std::fmt;
use std::panic::{AssertUnwindSafe, resume_unwind};
use std::sync::{Arc, LazyLock, mpsc};

use datafusion::arrow::array::RecordBatch;
use datafusion::arrow::datatypes::{Field, Schema, SchemaRef};
use datafusion::catalog::streaming::StreamingTable;
use datafusion::common::DFSchema;
use datafusion::common::tree_node::{Transformed, TreeNode};
use datafusion::datasource::provider_as_source;
use datafusion::execution::{SendableRecordBatchStream, SessionState, TaskContext};
use datafusion::logical_expr::{Expr, LogicalPlan, LogicalPlanBuilder, ident};
use datafusion::physical_plan::execution_plan::reset_plan_states;
use datafusion::physical_plan::stream::RecordBatchStreamAdapter;
use datafusion::physical_plan::streaming::PartitionStream;
use datafusion::physical_plan::{ExecutionPlan, collect, execute_stream};
use futures::stream::{self, BoxStream};
use futures::{FutureExt, StreamExt, TryStreamExt};
use parking_lot::Mutex;
use tokio::runtime::{Builder, Runtime};
use tokio::sync::Mutex as AsyncMutex;
use tokio::sync::mpsc::{Sender, channel};
use weir_core::batch::batch_of;

use super::explain_failure;
use crate::operators::{BatchQuery, QueryRun, StartQuery};
use crate::planner::nullable;
use crate::{Error, Result};

/// The stack of the threads on which plans run.
const STACK_BYTES: usize = 8 << 20;

/// The top node of `plan` as a function of the rows of its inputs.
///
/// Each call takes an idle [`Instance`] of the plan, so there are as many as there have been calls at one time.
pub fn rerun_function(plan: &LogicalPlan, state: &SessionState) -> Result<BatchQuery> {
    let plan = plan.clone();
    let state = Arc::new(rerun_state(state));
    let first = Instance::new(&plan)?;
    let schema = nullable(first.logical.schema().as_arrow());
    let idle = Mutex::new(vec![first]);
    Ok(Box::new(move |inputs| {
        let instance = idle.lock().pop();
        let mut instance = instance.map_or_else(|| Instance::new(&plan), Ok)?;
        let state = state.clone();
        let (instance, batches) = to_completion(async move {
            let batches = instance.run(inputs, &state).await?;
            Ok((instance, batches))
        })?;
        idle.lock().push(instance);
        batches.iter().map(|batch| batch_of(&schema, batch.columns().to_vec(), batch.num_rows())).collect()
    }))
}

/// The top node of `plan`, which has one input, for more rows than fit in memory.
pub fn rerun_in_pieces(plan: &LogicalPlan, state: &SessionState) -> StartQuery {
    let plan = plan.clone();
    let state = Arc::new(rerun_state(state));
    Box::new(move || {
        let Instance { inputs, logical, .. } = Instance::new(&plan)?;
        let schema = nullable(logical.schema().as_arrow());
        let (sender, mut receiver) = channel(1);
        *inputs[0].batches.lock() = Some(stream::poll_fn(move |cx| receiver.poll_recv(cx)).boxed());
        let state = state.clone();
        let results = to_completion(async move {
            let physical = state.query_planner().create_physical_plan(&logical, state.as_ref()).await?;
            Ok(execute_stream(physical, state.task_ctx())?)
        })?;
        let results = results.map(move |batch| {
            let batch = batch.map_err(explain_failure)?;
            batch_of(&schema, batch.columns().to_vec(), batch.num_rows())
        });
        Ok(Box::new(PiecewiseRun { input: Some(sender), results: Arc::new(AsyncMutex::new(results.fuse().boxed())) }))
    })
}

struct PiecewiseRun {
    /// `None` once the input has ended.
    input: Option<Sender<RecordBatch>>,
    results: Arc<AsyncMutex<BoxStream<'static, Result<RecordBatch>>>>,
}

impl QueryRun for PiecewiseRun {
    fn push(&mut self, rows: RecordBatch) -> Result<Vec<RecordBatch>> {
        let input = self.input.clone().ok_or_else(|| Error::internal("a query gets rows after their end"))?;
        let results = self.results.clone();
        // The plan takes its input only while it is asked for results. One that has ended takes none.
        to_completion(async move {
            let mut results = results.lock().await;
            results.by_ref().take_until(input.send(rows)).try_collect().await
        })
    }

    fn pull(&mut self) -> Result<Option<RecordBatch>> {
        self.input = None;
        let results = self.results.clone();
        to_completion(async move { results.lock().await.try_next().await })
    }
}

/// A copy of the plan with inputs of its own, which serves one call at a time.
struct Instance {
    inputs: Vec<RerunInput>,
    logical: LogicalPlan,
    /// Made at its first run.
    physical: Option<(Arc<dyn ExecutionPlan>, Arc<TaskContext>)>,
}

impl Instance {
    fn new(plan: &LogicalPlan) -> Result<Self> {
        let mut inputs = Vec::new();
        let read_from_input = |child: LogicalPlan| {
            let input = RerunInput::new(child.schema());
            let scan = input.scan(&format!("input{}", inputs.len()), child.schema())?;
            inputs.push(input);
            Ok(Transformed::yes(scan))
        };
        let logical = plan.clone().map_children(read_from_input)?.data.recompute_schema()?;
        Ok(Self { inputs, logical, physical: None })
    }

    async fn run(&mut self, rows: Vec<Vec<RecordBatch>>, state: &SessionState) -> Result<Vec<RecordBatch>> {
        for (input, batches) in self.inputs.iter().zip(rows) {
            *input.batches.lock() = Some(stream::iter(batches).boxed());
        }
        let (physical, context) = match self.physical.take() {
            Some((physical, context)) => (reset_plan_states(physical)?, context),
            None => (state.query_planner().create_physical_plan(&self.logical, state).await?, state.task_ctx()),
        };
        self.physical = Some((physical.clone(), context.clone()));
        collect(physical, context).await.map_err(explain_failure)
    }
}

fn rerun_state(state: &SessionState) -> SessionState {
    let mut state = state.clone();
    let settings = state.config_mut().options_mut();
    settings.execution.target_partitions = 1;
    // A filter that one run learnt would drop rows of the next.
    settings.optimizer.enable_dynamic_filter_pushdown = false;
    settings.optimizer.enable_topk_dynamic_filter_pushdown = false;
    settings.optimizer.enable_join_dynamic_filter_pushdown = false;
    settings.optimizer.enable_aggregate_dynamic_filter_pushdown = false;
    state
}

/// Where the plan finds the rows of one input. A run takes them out.
#[derive(Clone)]
struct RerunInput {
    /// Its columns are named by their indexes, since an input may have two of one name.
    schema: SchemaRef,
    batches: Arc<Mutex<Option<BoxStream<'static, RecordBatch>>>>,
}

impl fmt::Debug for RerunInput {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.debug_struct("RerunInput").finish_non_exhaustive()
    }
}

impl RerunInput {
    fn new(input: &DFSchema) -> Self {
        let fields = input.fields().iter().enumerate();
        let fields = fields.map(|(index, field)| Field::new(index.to_string(), field.data_type().clone(), true));
        Self { schema: Schema::new(fields.collect::<Vec<_>>()).into(), batches: Arc::default() }
    }

    /// A plan that reads it as the table `name`, and gives its columns the names that they have in `input`.
    fn scan(&self, name: &str, input: &DFSchema) -> datafusion::common::Result<LogicalPlan> {
        let table = StreamingTable::try_new(self.schema.clone(), vec![Arc::new(self.clone())])?;
        let mut columns: Vec<Expr> = Vec::new();
        for (index, (qualifier, field)) in input.iter().enumerate() {
            columns.push(ident(index.to_string()).alias_qualified(qualifier.cloned(), field.name()));
        }
        LogicalPlanBuilder::scan(name, provider_as_source(Arc::new(table)), None)?.project(columns)?.build()
    }
}

impl PartitionStream for RerunInput {
    fn schema(&self) -> &SchemaRef {
        &self.schema
    }

    fn execute(&self, _: Arc<TaskContext>) -> SendableRecordBatchStream {
        let schema = self.schema.clone();
        let batches = stream::iter(self.batches.lock().take()).flatten();
        let renamed = batches.map(move |batch| Ok(batch_of(&schema, batch.columns().to_vec(), batch.num_rows())?));
        Box::pin(RecordBatchStreamAdapter::new(self.schema.clone(), renamed))
    }
}

/// Waits for `work`, on any thread.
///
/// Operators are synchronous, and DataFusion's may spawn tasks. The caller may be blocking a thread of the job's own
/// runtime, so all reruns share another, which the first one starts.
fn to_completion<T: Send + 'static>(work: impl Future<Output = Result<T>> + Send + 'static) -> Result<T> {
    static RUNTIME: LazyLock<std::io::Result<Runtime>> =
        LazyLock::new(|| Builder::new_multi_thread().thread_name("rerun").thread_stack_size(STACK_BYTES).build());
    let runtime = RUNTIME.as_ref().map_err(|error| Error::io("start a runtime", error))?;
    let (sender, receiver) = mpsc::sync_channel(1);
    runtime.spawn(async move { sender.send(AssertUnwindSafe(work).catch_unwind().await).is_ok() });
    receiver.recv().map_err(Error::internal)?.unwrap_or_else(|panic| resume_unwind(panic))
}
