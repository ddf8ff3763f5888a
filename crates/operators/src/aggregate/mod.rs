//! `GROUP BY`. The operators here take *partials*: batches of key columns, and then the state of each accumulator.

mod aggregation;
#[cfg(any())]
mod distinct_filter;
#[cfg(any())]
mod final_aggregate;
mod group_ids;
mod group_table;
#[cfg(any())]
mod hop_aggregate;
#[cfg(any())]
mod session_aggregate;
#[cfg(any())]
mod updating_aggregate;
#[cfg(any())]
mod window_keys;

pub use aggregation::{AggregateCall, Aggregation};
#[cfg(any())]
pub use distinct_filter::{DistinctColumn, DistinctFilter};
#[cfg(any())]
pub use final_aggregate::FinalAggregate;
#[cfg(any())]
pub use hop_aggregate::HopAggregate;
#[cfg(any())]
pub use session_aggregate::SessionAggregate;
#[cfg(any())]
pub use updating_aggregate::UpdatingAggregate;
