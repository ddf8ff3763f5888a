//! Runs streaming queries: the micro-batch loop and its checkpoints.

pub mod durable;
pub mod feed;
pub mod job;
pub mod statement;
pub mod tree;
pub mod watch;

pub use durable::CheckpointCoordinator;
pub use job::{Job, Query};
