//! Joins. Sides are numbered: 0 is the left one, and 1 the right one.

mod lookup_join;
#[cfg(any())]
mod reloaded_table;
mod spec;
#[cfg(any())]
mod stream_join;

pub use lookup_join::{LoadedTable, LookupJoin};
#[cfg(any())]
pub use reloaded_table::ReloadedTable;
pub use spec::{JoinSide, JoinSpec, UnmatchedRows};
#[cfg(any())]
pub use stream_join::Join;

/// How many pairs of rows are built at once, to be tested against the condition.
const PAIRS_PER_BLOCK: usize = 8192;
