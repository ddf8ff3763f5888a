//! Every integration test, in one binary, since each would take long to link.

mod slt;
mod support;
