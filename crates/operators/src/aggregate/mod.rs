//! `GROUP BY`. The operators here take *partials*: batches of key columns, and then the state of each accumulator.

mod aggregation;
mod distinct_filter;
mod final_aggregate;
mod group_ids;
mod group_table;
mod hop_aggregate;
mod session_aggregate;
mod updating_aggregate;
mod window_keys;

pub use aggregation::{AggregateCall, Aggregation};
pub use distinct_filter::{DistinctColumn, DistinctFilter};
pub use final_aggregate::FinalAggregate;
pub use hop_aggregate::HopAggregate;
pub use session_aggregate::SessionAggregate;
pub use updating_aggregate::UpdatingAggregate;
