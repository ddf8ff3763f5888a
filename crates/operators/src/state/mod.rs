//! The containers that operators keep their state in.

mod keyed_state;
mod row_buffer;
mod small_sorted_map;

pub use keyed_state::KeyedState;
pub use row_buffer::RowBuffer;
pub use small_sorted_map::SmallSortedMap;
use weir_core::multiset::Multiset;

/// About how many bytes the allocator and a table add to each key or row.
pub const ENTRY_OVERHEAD_BYTES: usize = 48;

/// Removes from `stored` one copy of each of the `deleted` rows, in one pass.
pub fn remove_one_of_each<T>(stored: &mut Vec<T>, deleted: &[&[u8]], row_of: impl Fn(&T) -> &[u8]) {
    let mut deleted: Multiset<&[u8]> = deleted.iter().copied().collect();
    stored.retain(|item| !deleted.remove::<[u8]>(row_of(item)));
}
