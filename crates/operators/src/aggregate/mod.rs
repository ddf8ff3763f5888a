//! `GROUP BY`. The operators here take *partials*: batches of key columns, and then the state of each accumulator. A key
//! may stand in several rows of one.
//!
//! [`aggregation`] works on Arrow columns, and makes partials. [`merger`] has the stored form of a group's state, which
//! all those operators share. Only [`retracting`] takes the rows themselves, since they may be deleted again.

mod aggregation;
mod byte_list;
mod counted;
mod distinct_filter;
mod distinct_values;
mod emitted;
mod final_aggregate;
mod format_1;
mod group_ids;
mod grouping;
mod hop;
mod in_place;
mod merger;
mod overflow;
mod pieces;
mod quantile_aggregate;
mod retracting;
mod session;
mod updating_aggregate;

pub use aggregation::{AggregateCall, Aggregation};
pub use counted::{Statistic, Statistics};
pub use distinct_filter::{DistinctColumn, DistinctFilter};
pub use final_aggregate::FinalAggregate;
pub use hop::HopAggregate;
pub use quantile_aggregate::QuantileAggregate;
pub use retracting::{RetractingAggregate, RetractingSpec};
pub use session::{SessionAggregate, SessionSpec};
pub use updating_aggregate::UpdatingAggregate;
