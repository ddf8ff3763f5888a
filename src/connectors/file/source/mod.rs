//! Reads files to their ends, or follows them as they grow and rotate.

pub mod files;
pub mod followed;
pub mod neighbours;
pub mod rotation;
pub mod tail;
pub mod tailed;
