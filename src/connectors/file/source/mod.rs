//! Reads files to their ends, or follows them as they grow and rotate.

pub mod fingerprint;
mod heads;
pub mod neighbours;
pub mod read;
pub mod rotation;
pub mod tail;
pub mod tailed_file;
pub mod tracker;
