//! Joins. Sides are numbered: 0 is the left one, and 1 the right one.

mod band;
mod items;
mod lookup_join;
mod migrate;
mod not_in;
mod output;
mod probe;
mod reloaded_table;
mod side;
mod spec;
mod stream_join;
mod table_index;

pub use band::{Band, BandBound};
pub use lookup_join::{LoadedTable, LookupJoin};
pub use not_in::{NotIn, NotInSide};
pub use reloaded_table::ReloadedTable;
pub use spec::{JoinCondition, JoinSide, JoinSpec, UnmatchedRows};
pub use stream_join::Join;

/// How many pairs of rows are built at once, to be tested against the condition.
const PAIRS_PER_BLOCK: usize = 8192;
