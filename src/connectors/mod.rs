//! Where tables are read from and written to: a folder for each connector, and beside them what several share.

pub mod file;
pub mod http;
#[cfg(feature = "kafka")]
pub mod kafka;
pub mod object_store;
pub mod postgres;
pub mod remote;
pub mod sink;
pub mod socket;
pub mod source;
pub mod sqlite;
pub mod stdin;
