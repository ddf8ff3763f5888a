//! The dialect: scripts to statements, and queries to logical plans. Nothing here does I/O.

mod ddl;
mod dialect;
mod planner;
mod rewrite;
mod script;
mod statement;
mod typed;
mod types;
mod window;

pub use planner::{Planner, Resolved, TableName, Tables};
pub use script::{Mentions, Origin, Script};
pub use statement::{ColumnDefinition, CreateTable, Emit, Statement};
pub use types::arrow_type;
pub use window::{Edge, WindowEdge};
