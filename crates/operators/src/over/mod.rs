//! Window functions: those that take `OVER`.
//!
//! A function's value for a row depends on the row's **frame**: a run of the rows of its **partition**, in their order.
//! Rows that tie in that order are **peers**. The common functions are evaluated here, as [folds](fold). Any other
//! aggregate runs on DataFusion's accumulator, a frame at a time.

mod call;
mod distance;
mod fold;
mod frames;
mod in_time_order;
mod updating;

pub use call::{OverCall, OverFunction};
pub use in_time_order::{OverAggregate, OverSpec};
pub use updating::{UpdatingOver, UpdatingOverSpec};
