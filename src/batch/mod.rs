//! Runs bounded queries on DataFusion, with weir's scan and its in-memory sorts.

pub mod bounded;
mod collect;
pub mod physical;
pub mod pool;
pub mod rank;
mod remote;
pub mod rerun;
pub mod scan;
pub mod sort;
pub mod sort_keys;

pub use bounded::{Bounded, explain_failure};
pub use physical::BySize;
pub use pool::Pool;
pub use remote::{RemoteExecutor, RemoteQuery};
pub use rerun::{rerun_function, rerun_in_pieces};
pub use scan::check_sample;
