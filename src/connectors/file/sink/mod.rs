//! Writes files and directories of partitions, in atomic commits.

pub mod columns;
pub mod commit;
pub mod files;
pub mod lake;
pub mod mark;
pub mod parts;
pub mod place;
pub mod row_check;
pub mod split;
pub mod swap;
