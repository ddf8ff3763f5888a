//! Keyed state: the one place where operators keep what outlasts a micro-batch.
//!
//! A [`StateTable`] maps keys to values, both of which are bytes. An entry may have an event-time timer. Every key is
//! in one of [`KEY_GROUPS`] **key groups**, which are the unit of parallelism and of spilling.
//!
//! ```text
//!                      flush the dirty entries                  merge, in the background
//! Segment, in memory ──────────────────────────▶ Run, Run, Run ──────────────────────────▶ Run
//!         ▲                                            │
//!         └────── look a batch's misses up together ───┘
//! ```
//!
//! A **segment** is the part of one table and one key group that is in memory. A **run** is an immutable file of
//! entries, sorted by key group and hash. A checkpoint writes the dirty entries as a run, and then lists the table's
//! runs. A spill writes the same kind of run, and then empties segments. So to resume from a checkpoint is to start
//! with all state spilled.
//!
//! Of the entries with one key, the one in memory counts, and else that of the newest run. A deleted entry leaves a
//! **tombstone**, which hides older ones. An entry whose timer has fired needs none: the table stores how far its
//! timers have fired, and a stored entry with an earlier timer counts as deleted.

mod arena;
mod change_log;
mod fetch;
mod index;
mod key;
mod record;
mod run;
mod segment;
mod snapshot;
mod sorted_map;
mod store;
mod table;
mod timers;

pub use change_log::{EntryChange, EntryChanges};
pub use key::{DistinctKeys, KEY_GROUPS, Key, KeyGroup, RowsByKey};
pub use run::{Run, RunDirectory, RunReader};
pub(crate) use snapshot::FrozenTable;
pub use snapshot::{KEY_SLICES, SliceSet, TableSnapshot};
pub use sorted_map::SortedMap;
pub(crate) use store::TableStore;
pub use table::{DueEntry, EntryId, StateTable, TableSpec};
