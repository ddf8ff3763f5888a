//! Every integration test, in one binary, since each would take long to link.

mod equivalence;
mod slt;
mod support;
