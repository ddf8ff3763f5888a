//! A checkpoint in an object store.
//!
//! | Object | Holds |
//! |---|---|
//! | `checkpoint` | A line of JSON that says which run of the job owns it, and then the checkpoint file |
//! | `state/ID.run` | A run of state. It is uploaded before the first record that lists it, and never changes. |
//! | `rejects/NAME.jsonl` | The late and bad rows of one checkpoint |
//!
//! A store has no locks, so runs of a job are **fenced**. One that starts takes the checkpoint over, with a conditional
//! write. Every commit is a conditional write too, so the owner before it commits nothing more.
//!
//! Each owner numbers its runs of state from far above those of the owners before. No id is ever used twice, so any
//! machine may keep a copy of a run under its id, and an upload that a fenced owner has under way is harmless.

mod cache;
mod object;
mod runs;

pub use self::cache::Cache;
pub use self::object::CheckpointObject;
pub use self::runs::RemoteRuns;
