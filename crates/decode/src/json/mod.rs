//! JSON Lines, and JSON inside a cell.

mod key_cache;
mod lines;
mod nested;
mod syntax;

pub use lines::{JsonCells, scan_json};
pub use nested::{NestedColumn, convert_json};
