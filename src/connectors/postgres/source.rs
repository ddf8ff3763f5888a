//! The rows of a query to PostgreSQL, as the CSV that `COPY` gives.

use std::pin::pin;

use async_trait::async_trait;
use bytes::BytesMut;
use futures::TryStreamExt;

use super::client::{Database, PostgresError};
use crate::Result;
use crate::connectors::remote::spawn;
use crate::connectors::source::chunk::CHUNK_BYTES;
use crate::connectors::source::{Chunk, Ending, Event, SourceOutput};
use crate::connectors::{SourceContext, TableScan};

#[derive(Clone)]
pub struct CopyScan {
    pub database: Database,
    /// The `COPY … TO STDOUT`.
    pub statement: String,
}

#[async_trait]
impl TableScan for CopyScan {
    async fn run(&self, context: SourceContext) -> Result<()> {
        spawn(self.clone().copy(context.output)).await
    }

    fn description(&self) -> Option<String> {
        Some(self.statement.clone())
    }
}

impl CopyScan {
    async fn copy(self, output: SourceOutput) -> Result<()> {
        let client = self.database.connect("read").await?;
        let input = output.open(&self.database.table).await?;
        let failed = |error| PostgresError::Server(error).into_error("read", &self.database);
        let mut rows = pin!(client.copy_out(&self.statement).await.map_err(failed)?);
        let mut block = BytesMut::new();
        while let Some(row) = rows.try_next().await.map_err(failed)? {
            if block.len() + row.len() > CHUNK_BYTES {
                let full = std::mem::replace(&mut block, BytesMut::with_capacity(CHUNK_BYTES));
                output.data(input, Chunk::Bytes(full.freeze())).await?;
            }
            block.extend_from_slice(&row);
        }
        output.data(input, Chunk::Bytes(block.freeze())).await?;
        output.send(Event::Ended(input, Ending::Complete)).await
    }
}
