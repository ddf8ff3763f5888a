//! Runs streaming queries: the micro-batch loop and its checkpoints.

pub mod backlog;
pub mod durable;
pub mod feed;
pub mod job;
mod listener;
mod pipeline;
mod query;
pub mod statement;
pub mod tree;

pub use durable::CheckpointCoordinator;
pub use job::Job;
pub use listener::{JobListener, JobView};
pub use pipeline::{Branch, Pipeline};
pub use query::Query;
