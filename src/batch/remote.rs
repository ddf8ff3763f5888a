//! The seam at which a bounded query can be handed to other machines.

use std::sync::Arc;

use async_trait::async_trait;
use datafusion::common::config::ConfigOptions;
use datafusion::execution::SendableRecordBatchStream;
use datafusion::logical_expr::LogicalPlan;
use datafusion::physical_plan::ExecutionPlan;
use datafusion::prelude::SessionConfig;

use crate::Result;
use crate::context::RuntimeContext;

/// Runs bounded queries elsewhere. A session has one if its configuration has a `Box` of one as an extension.
#[async_trait]
pub trait RemoteExecutor: Send + Sync {
    /// Sets what the optimiser must know before it plans `query`, which reads about this many bytes of text.
    fn configure(&self, settings: &mut ConfigOptions, query: &LogicalPlan, text_bytes: u64);

    /// `None` if `plan` must run in this process.
    async fn prepare(
        &self,
        plan: &Arc<dyn ExecutionPlan>,
        config: &SessionConfig,
        context: &Arc<RuntimeContext>,
    ) -> Result<Option<Arc<dyn RemoteQuery>>>;
}

/// A query that gives the rows, the counts and the rejects that it would have given in this process.
pub trait RemoteQuery: Send + Sync {
    /// The plan that is sent.
    fn plan(&self) -> &Arc<dyn ExecutionPlan>;

    fn start(self: Arc<Self>) -> SendableRecordBatchStream;
}
