//! Ballista's execution engine, wrapped so that a task's error reaches the client as weir's own.

use std::fmt;
use std::sync::Arc;

use async_trait::async_trait;
use ballista_core::JobId;
use ballista_core::error::BallistaError;
use ballista_core::serde::protobuf::{RuntimeStatsReport, ShuffleWritePartition, TaskColumnStats, WindowStateReport};
use ballista_executor::execution_engine::{DefaultExecutionEngine, ExecutionEngine, QueryStageExecutor};
use datafusion::common::{DataFusionError, Result};
use datafusion::execution::TaskContext;
use datafusion::physical_plan::ExecutionPlan;
use datafusion::physical_plan::metrics::MetricsSet;
use datafusion::prelude::SessionConfig;

use super::shuffle_pool::ShufflePool;
use super::wire::encode_error;

pub struct ErrorEncodingEngine(DefaultExecutionEngine);

impl Default for ErrorEncodingEngine {
    fn default() -> Self {
        Self(DefaultExecutionEngine::with_client_pool(Arc::new(ShufflePool::default())))
    }
}

impl ExecutionEngine for ErrorEncodingEngine {
    fn create_query_stage_exec(
        &self,
        job_id: JobId,
        stage_id: usize,
        task_id: usize,
        partitions: Vec<usize>,
        plan: Arc<dyn ExecutionPlan>,
        work_dir: &str,
        config: &SessionConfig,
    ) -> Result<Arc<dyn QueryStageExecutor>> {
        let stage = self.0.create_query_stage_exec(job_id, stage_id, task_id, partitions, plan, work_dir, config)?;
        Ok(Arc::new(ErrorEncodingStage(stage)))
    }
}

#[derive(Debug)]
struct ErrorEncodingStage(Arc<dyn QueryStageExecutor>);

impl fmt::Display for ErrorEncodingStage {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{}", self.0)
    }
}

#[async_trait]
impl QueryStageExecutor for ErrorEncodingStage {
    async fn execute_query_stage(
        &self,
        task_id: usize,
        context: Arc<TaskContext>,
    ) -> Result<Vec<ShuffleWritePartition>> {
        match self.0.execute_query_stage(task_id, context).await {
            Err(error) if !may_be_retried(&error) => Err(encode_error(error.into())),
            result => result,
        }
    }

    fn collect_plan_metrics(&self) -> Vec<MetricsSet> {
        self.0.collect_plan_metrics()
    }

    fn collect_runtime_stats_reports(&self) -> Vec<RuntimeStatsReport> {
        self.0.collect_runtime_stats_reports()
    }

    fn collect_window_state_reports(&self) -> Result<Vec<WindowStateReport>> {
        self.0.collect_window_state_reports()
    }

    fn collect_column_stats(&self) -> Vec<TaskColumnStats> {
        self.0.collect_column_stats()
    }
}

/// Whether Ballista may recover from `error`, as from a lost shuffle file. It tells by the type, which must then stay.
fn may_be_retried(error: &DataFusionError) -> bool {
    let mut cause: Option<&(dyn std::error::Error + 'static)> = Some(error);
    while let Some(current) = cause {
        if current.is::<BallistaError>() {
            return true;
        }
        cause = current.source();
    }
    matches!(error.find_root(), DataFusionError::IoError(_))
}
