//! Tables of a SQLite database.

pub mod sink;
pub mod source;
