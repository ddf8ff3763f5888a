//! TCP feeds.

pub mod source;
