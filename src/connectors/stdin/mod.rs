//! Standard input.

pub mod source;
