//! Local files, directories and globs.

pub mod entry;
pub mod listing;
pub mod replayed;
pub mod sink;
pub mod source;
