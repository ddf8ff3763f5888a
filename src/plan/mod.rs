//! Logical plans to streaming pipelines, or to a refusal. Nothing here does I/O.

mod aggregate;
mod compile;
mod expression;
mod prepare;
mod scan;

use std::sync::Arc;

pub use compile::compile;
pub use prepare::{guard_conditions, mark_event_times, relations};
pub use scan::ScanPlan;

use crate::catalog::Table;
use crate::operator::{Lateness, Operator, Steps};

/// The part of a query that runs on each chunk of one stream, on any core.
#[derive(Clone, Debug)]
pub struct Branch {
    pub table: Arc<Table>,
    /// The columns of the table that the steps start from.
    pub columns: Vec<usize>,
    /// Columns of the table that must not be NULL.
    pub event_times: Vec<usize>,
    pub steps: Steps,
    /// A row is late once any of these says so.
    pub lateness: Vec<Lateness>,
}

/// The part of a query that runs once a micro-batch.
pub enum Node {
    /// What a branch gave since the last micro-batch.
    Branch(usize),
    Steps(Steps, Box<Node>),
    Operator(Box<dyn Operator>, Vec<Node>),
}

/// A streaming query, ready to run.
pub struct Pipeline {
    pub branches: Vec<Branch>,
    pub root: Node,
    /// Whether it may delete rows that it gave.
    pub is_changing: bool,
    /// Whether the wall clock moves it on.
    pub follows_clock: bool,
}
