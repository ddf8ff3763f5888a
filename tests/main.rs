//! Every integration test, in one binary, since each would take long to link.

mod checkpoints;
mod commands;
mod equivalence;
mod event_time;
#[cfg(target_os = "linux")]
mod faults;
mod inputs;
mod replay;
mod slt;
mod sources;
mod storage;
mod support;
