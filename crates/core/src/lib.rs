//! What every layer of weir shares: the error type, SQL's types, and helpers for batches, files and secrets.

#![allow(missing_docs)]

pub mod batch;
mod changes;
pub mod disk;
pub mod error;
pub mod print;
pub mod random;
mod result_kind;
pub mod row_codec;
pub mod secret;
#[cfg(feature = "pgwire")]
mod sqlstate;
pub mod state;
pub mod types;
pub mod window;

pub use changes::Changes;
pub use error::{Error, Result};
pub use result_kind::ResultKind;
