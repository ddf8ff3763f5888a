//! What every layer of weir shares.
//!
//! - [`Error`] is the one error type, and [`secret`] keeps passwords out of it.
//! - [`Changes`] are the rows that one micro-batch deletes from a result and inserts into it.
//! - [`types`] has the Arrow types behind SQL's. Every time is a number of microseconds since 1970.
//! - [`window`] cuts time into tumbling and hopping windows.
//! - [`batch`], [`row_codec`] and [`multiset`] work on Arrow batches and on their rows.
//! - [`short_bytes`] has the kernels that those share with state.
//! - [`memory`] is the budget that state and buffers share.
//! - [`print`](mod@print) writes values as text.
//! - [`state`] stores batches and numbers in a checkpoint, and [`disk`] writes files so that they survive a crash.

pub mod batch;
mod changes;
pub mod disk;
pub mod error;
mod foreign_errors;
pub mod memory;
pub mod multiset;
pub mod print;
pub mod random;
mod result_kind;
pub mod row_codec;
pub mod secret;
pub mod short_bytes;
#[cfg(feature = "pgwire")]
mod sqlstate;
pub mod state;
pub mod types;
pub mod window;

pub use changes::{ChangeKind, Changes};
pub use error::{Error, ErrorKind, Result};
pub use result_kind::ResultKind;
