//! Runs streaming queries: the micro-batch loop and its checkpoints.

pub mod backlog;
mod coordinator;
pub mod feed;
pub mod job;
mod listener;
mod migration;
mod pipeline;
mod query;
pub mod statement;
pub mod tree;

pub use coordinator::CheckpointCoordinator;
pub use job::Job;
pub use listener::{JobListener, JobView};
pub use pipeline::{Branch, Pipeline};
pub use query::Query;
