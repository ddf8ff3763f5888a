//! The rows of a query to PostgreSQL, as the CSV that `COPY` gives.

use std::pin::pin;

use bytes::BytesMut;
use futures::TryStreamExt;

use super::client::{Database, Failure};
use crate::Result;
use crate::connectors::remote::spawn;
use crate::connectors::source::chunk::CHUNK_BYTES;
use crate::connectors::source::{Chunk, Ending, Event, Outlet};

/// Runs the `copy` statement.
pub async fn read(database: Database, copy: String, outlet: Outlet) -> Result<()> {
    spawn(async move {
        let (client, input) = (database.connect("read").await?, outlet.open(&database.table).await?);
        let failed = |error| Failure::Server(error).into_error("read", &database);
        let (mut rows, mut block) = (pin!(client.copy_out(&copy).await.map_err(failed)?), BytesMut::new());
        while let Some(row) = rows.try_next().await.map_err(failed)? {
            if block.len() + row.len() > CHUNK_BYTES {
                outlet
                    .data(
                        input,
                        Chunk::Bytes(std::mem::replace(&mut block, BytesMut::with_capacity(CHUNK_BYTES)).freeze()),
                    )
                    .await?;
            }
            block.extend_from_slice(&row);
        }
        outlet.data(input, Chunk::Bytes(block.freeze())).await?;
        outlet.send(Event::Ended(input, Ending::Complete)).await
    })
    .await
}
