//! A streaming query, as it is handed to a job.

use std::sync::Arc;

use super::Pipeline;
use super::statement::StatementIdentity;
use super::tree::is_done;
use crate::checkpoint::SinkHandle;
use crate::results::ResultSender;

/// A streaming query, and where its rows go.
pub struct Query {
    pub pipeline: Pipeline,
    /// `None` if it writes a table, or nobody reads any more.
    pub result_sender: Option<ResultSender>,
    /// The sink of the table that it writes.
    pub sink: Option<SinkHandle>,
    pub identity: StatementIdentity,
    /// What rejects and messages call it.
    pub label: Arc<str>,
}

impl Query {
    /// Whether it has given all its rows, as when a `LIMIT` is reached.
    pub fn is_finished(&self) -> bool {
        is_done(&self.pipeline.root)
    }

    /// Whether a reader or a table still waits for its rows.
    pub fn is_wanted(&self) -> bool {
        self.result_sender.is_some() || (self.sink.is_some() && !self.is_finished())
    }
}
