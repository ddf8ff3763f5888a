//! Every integration test, in one binary, since each would take long to link.

mod checkpoints;
#[cfg(feature = "cluster")]
mod cluster;
mod commands;
mod conformance;
mod dashboard;
mod equivalence;
mod event_time;
#[cfg(target_os = "linux")]
mod faults;
mod feeds;
mod inputs;
#[cfg(feature = "kafka")]
mod kafka;
mod layers;
mod memory;
mod neighbours;
mod objects;
mod parquet;
mod planning;
mod plugins;
mod port;
mod postgres;
mod replay;
mod resuming;
mod secrets;
mod serve;
mod slt;
mod sources;
mod sqlite;
mod storage;
mod support;
mod tailing;
