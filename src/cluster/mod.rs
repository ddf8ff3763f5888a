//! Scale-out on Apache Ballista. A client plans a query, and executors read its files with weir's own decoder.
//!
//! A scan is cut into *shards*, one for each Ballista task, and a shard into *pieces*, each a range of one file. Beside
//! its rows, an executor sends the client an *account* of each piece: its counts, its rejects and its notices.
//!
//! The rest of weir knows a cluster only as a [`RemoteExecutor`] and a [`BacklogReader`], which [`attach`] provides.

mod account;
mod backlog;
mod codec;
mod engine;
mod link;
mod obstacle;
mod process;
mod query;
mod shard_exec;
mod sharding;
mod shuffle_pool;
mod task;
mod wire;

use std::sync::Arc;

use datafusion::prelude::SessionConfig;
pub use process::{run_executor, run_scheduler};

use crate::batch::RemoteExecutor;
use crate::stream::backlog::BacklogReader;

/// The largest plan or batch that is passed on.
const MAX_MESSAGE_BYTES: u32 = 256 << 20;

#[derive(Clone)]
struct Cluster {
    /// The scheduler's host and port.
    scheduler: String,
}

/// Has the session with this `config` use the cluster of `scheduler`. Nothing connects until a query needs it.
pub fn attach(config: &mut SessionConfig, scheduler: &str) {
    let cluster = Cluster { scheduler: scheduler.to_owned() };
    config.set_extension::<Box<dyn RemoteExecutor>>(Arc::new(Box::new(cluster.clone())));
    config.set_extension::<Box<dyn BacklogReader>>(Arc::new(Box::new(cluster)));
}
