//! The seam at which the files that a stream starts with can be read on other machines.

use async_trait::async_trait;
use datafusion::arrow::array::RecordBatch;
use datafusion::execution::SessionState;

use super::Branch;
use crate::Result;
use crate::catalog::Table;
use crate::checkpoint::StreamRecord;
use crate::context::RuntimeContext;

/// The files of a stream that are there when its job starts, and have not been read.
pub struct Backlog<'a> {
    pub table: &'a Table,
    pub branches: &'a [Branch],
    /// Where the stream stands.
    pub position: &'a mut StreamRecord,
    /// Whether the stream ends with these files, so that nothing will go on in them.
    pub is_final: bool,
}

/// Reads backlogs elsewhere. A session has one if its configuration has a `Box` of one as an extension.
#[async_trait]
pub trait BacklogReader: Send + Sync {
    /// Gives what each branch made of the files, and moves the position past them.
    ///
    /// It must count and reject the rows as the job would have. `None` leaves them for the job, and the position as is.
    async fn read(
        &self,
        backlog: Backlog<'_>,
        state: &SessionState,
        context: &RuntimeContext,
    ) -> Result<Option<Vec<Vec<RecordBatch>>>>;
}
