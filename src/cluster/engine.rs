//! Ballista's execution engine, wrapped so that a task's error reaches the client as weir's own.

use std::fmt;
use std::sync::Arc;

use async_trait::async_trait;
use ballista_core::JobId;
use ballista_core::error::BallistaError;
use ballista_core::serde::protobuf::{RuntimeStatsReport, ShuffleWritePartition, TaskColumnStats, WindowStateReport};
use ballista_executor::execution_engine::{DefaultExecutionEngine, ExecutionEngine, QueryStageExecutor};
use datafusion::arrow::error::ArrowError;
use datafusion::common::{DataFusionError, Result};
use datafusion::execution::TaskContext;
use datafusion::physical_plan::ExecutionPlan;
use datafusion::physical_plan::metrics::MetricsSet;
use datafusion::prelude::SessionConfig;

use super::shuffle_pool::ShufflePool;
use super::wire::encode_error;
use crate::Error;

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
        let result = self.0.execute_query_stage(task_id, context).await;
        result.map_err(|error| query_error(&error).map_or(error, encode_error))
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

/// The error of the query itself, under the layers that Ballista and DataFusion have put around it.
///
/// `None` for a failure of the cluster, such as a lost shuffle file. Ballista retries those by their type, so they must
/// reach it unchanged.
fn query_error(error: &DataFusionError) -> Option<Error> {
    let from_ballista = match error.find_root() {
        DataFusionError::IoError(_) => return None,
        DataFusionError::External(cause) => cause.downcast_ref::<BallistaError>(),
        DataFusionError::ArrowError(cause, _) => match cause.as_ref() {
            ArrowError::ExternalError(cause) => cause.downcast_ref::<BallistaError>(),
            _ => None,
        },
        _ => None,
    };
    match from_ballista {
        None => Some(Error::from(error)),
        Some(BallistaError::DataFusionError(cause)) => query_error(cause),
        Some(BallistaError::ArrowError(cause)) => Some(Error::from(cause.as_ref())),
        Some(_) => None,
    }
}
