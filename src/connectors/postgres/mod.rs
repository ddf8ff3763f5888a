//! Tables of PostgreSQL.

pub mod client;
pub mod pushdown;
pub mod sink;
pub mod source;
