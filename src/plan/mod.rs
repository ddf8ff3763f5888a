//! Logical plans to streaming pipelines, or to a refusal. Nothing here does I/O.

mod aggregate;
mod barrier;
mod columns;
mod compile;
mod expression;
mod join;
mod meaning;
mod ordering;
mod outline;
mod over;
mod prepare;
mod pushdown;
mod rerun;
mod scan;
mod top;
mod volatile;
mod windows;

use std::sync::Arc;

pub use barrier::{behind_barrier, settle_barriers};
pub use compile::{Settings, compile, reads_a_stream, streams};
use datafusion::arrow::compute::SortOptions;
use datafusion::logical_expr::LogicalPlan;
pub use expression::nullable;
pub use meaning::{conditions_on_groups, joins_below_aggregates, meaning, with_conditions_as_written};
pub use ordering::check_ordering;
pub use outline::{Outline, StepFigures};
pub use prepare::{keep_sorts_under_aggregates, mark_event_times, relations};
pub use pushdown::{copy_statement, postgres_type};
pub use rerun::Slot;
pub use scan::{ScanPlan, missing_time_cause};
pub use windows::{Running, expand_windows};

use crate::catalog::Table;
use crate::operator::{Lateness, Loaded, Meter, Operator, Steps};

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
    /// The number of its query in the job.
    pub query: usize,
    /// The names of the streams whose watermarks its query relies on.
    pub awaited_streams: String,
}

impl Branch {
    /// The column of the table's watermark, if the branch relies on that.
    pub fn watermark_column(&self) -> Option<usize> {
        if self.lateness.is_empty() { None } else { self.table.watermark.map(|watermark| watermark.column) }
    }
}

/// The part of a query that runs once a micro-batch.
pub enum Node {
    /// What a branch gave since the last micro-batch.
    Branch(usize),
    /// The rows of a bounded query, until the first micro-batch takes them.
    Table(Option<Loaded>),
    Union(Vec<Node>),
    Steps(Steps, Box<Node>),
    /// Drops the changes that a projection has made into none.
    Consolidate(Box<Node>),
    Operator {
        operator: Box<dyn Operator>,
        inputs: Vec<Node>,
        /// What messages call its state.
        name: String,
        meter: Meter,
    },
}

/// A streaming query, ready to run.
pub struct Pipeline {
    pub branches: Vec<Branch>,
    /// The bounded queries to run before the first row, and where their rows go.
    pub tables: Vec<(LogicalPlan, Loaded)>,
    pub root: Node,
    /// Whether it may delete rows that it gave.
    pub is_changing: bool,
    /// The columns that its `ORDER BY` sorts changing rows on.
    pub order: Vec<(usize, SortOptions)>,
    /// Whether the wall clock moves it on.
    pub follows_clock: bool,
    /// Whether the same rows always leave its operators with the same state.
    pub is_repeatable: bool,
    /// Whether rows wait in it until time has passed them, or the input ends.
    pub holds_rows_back: bool,
    /// Whether it has a `HOP` in panes that nothing closes, and so must be planned without panes.
    pub has_endless_panes: bool,
    /// One line for each setting that decides what an operator's state holds, beside those of [`meaning`].
    pub state_settings: Vec<String>,
    pub outline: Outline,
}
