//! Bounded plans that a streaming query runs again and again.

use std::sync::Arc;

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
use datafusion::physical_plan::{ExecutionPlan, collect};
use parking_lot::Mutex;
use weir_core::batch::batch_of;

use super::explain_failure;
use crate::operators::BatchQuery;
use crate::planner::nullable;
use crate::{Error, Result};

/// The stack of the thread on which a plan runs.
const STACK_BYTES: usize = 8 << 20;

/// The top node of `plan` as a function of the rows of its inputs. Its physical plan is made once, at the first call.
pub fn rerun_function(plan: &LogicalPlan, state: &SessionState) -> Result<BatchQuery> {
    let mut slots = Vec::new();
    let read_from_slot = |input: LogicalPlan| {
        let slot = RerunInput::new(input.schema());
        let scan = slot.scan(&format!("input{}", slots.len()), input.schema())?;
        slots.push(slot);
        Ok(Transformed::yes(scan))
    };
    let plan = plan.clone().map_children(read_from_slot)?.data.recompute_schema()?;
    let state = rerun_state(state);
    let schema = nullable(plan.schema().as_arrow());
    let mut planned: Option<Arc<dyn ExecutionPlan>> = None;
    Ok(Box::new(move |inputs| {
        for (slot, batches) in slots.iter().zip(inputs) {
            *slot.batches.lock() = batches;
        }
        let run = async {
            let physical = match planned.take() {
                Some(physical) => reset_plan_states(physical)?,
                None => state.query_planner().create_physical_plan(&plan, &state).await?,
            };
            collect(planned.insert(physical).clone(), state.task_ctx()).await.map_err(explain_failure)
        };
        let batches: Vec<RecordBatch> = to_completion(run)?;
        batches.iter().map(|batch| batch_of(&schema, batch.columns().to_vec(), batch.num_rows())).collect()
    }))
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
#[derive(Clone, Debug)]
struct RerunInput {
    /// Its columns are named by their indexes, since an input may have two of one name.
    schema: SchemaRef,
    batches: Arc<Mutex<Vec<RecordBatch>>>,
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
        let batches = std::mem::take(&mut *self.batches.lock());
        let renamed =
            batches.into_iter().map(move |batch| Ok(batch_of(&schema, batch.columns().to_vec(), batch.num_rows())?));
        Box::pin(RecordBatchStreamAdapter::new(self.schema.clone(), futures::stream::iter(renamed)))
    }
}

/// Operators are synchronous, and DataFusion's may spawn tasks. So `work` gets a thread and a runtime of its own.
fn to_completion<T: Send>(work: impl Future<Output = Result<T>> + Send) -> Result<T> {
    std::thread::scope(|scope| {
        let run = || {
            tokio::runtime::Builder::new_current_thread()
                .build()
                .map_err(|error| Error::io("start a runtime", error))?
                .block_on(work)
        };
        let thread = std::thread::Builder::new()
            .stack_size(STACK_BYTES)
            .spawn_scoped(scope, run)
            .map_err(|error| Error::io("start a thread", error))?;
        thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
    })
}
