//! Bounded plans that a streaming query runs again and again.

use std::sync::Arc;

use datafusion::arrow::array::RecordBatch;
use datafusion::execution::SessionState;
use datafusion::logical_expr::LogicalPlan;
use datafusion::physical_plan::execution_plan::reset_plan_states;
use datafusion::physical_plan::{ExecutionPlan, collect};

use super::explain_failure;
use crate::operators::{Function, batch_of};
use crate::planner::{Slot, nullable};
use crate::{Error, Result};

/// `plan` as a function of the rows that are put into its `slots`. It is planned once.
pub fn function(plan: LogicalPlan, slots: Vec<Slot>, state: &SessionState) -> Function {
    let mut state = state.clone();
    let settings = state.config_mut().options_mut();
    settings.execution.target_partitions = 1;
    // A filter that one run learnt would drop rows of the next.
    let optimizer = &mut settings.optimizer;
    (optimizer.enable_dynamic_filter_pushdown, optimizer.enable_topk_dynamic_filter_pushdown) = (false, false);
    (optimizer.enable_join_dynamic_filter_pushdown, optimizer.enable_aggregate_dynamic_filter_pushdown) =
        (false, false);
    let (schema, mut planned) = (nullable(plan.schema().as_arrow()), None::<Arc<dyn ExecutionPlan>>);
    Box::new(move |inputs| {
        slots.iter().zip(inputs).for_each(|(slot, batches)| *slot.batches.lock() = batches);
        let run = async {
            let physical = match planned.take() {
                Some(physical) => reset_plan_states(physical)?,
                None => state.query_planner().create_physical_plan(&plan, &state).await?,
            };
            collect(planned.insert(physical).clone(), state.task_ctx()).await.map_err(explain_failure)
        };
        let batches: Vec<RecordBatch> = to_completion(run)?;
        batches.iter().map(|batch| batch_of(&schema, batch.columns().to_vec(), batch.num_rows())).collect()
    })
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
            .stack_size(8 << 20)
            .spawn_scoped(scope, run)
            .map_err(|error| Error::io("start a thread", error))?;
        thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
    })
}
