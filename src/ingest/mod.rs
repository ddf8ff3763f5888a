//! Turns a source's chunks into Arrow rows, on every core, for streams and bounded scans alike.

pub mod decoding;
pub mod input;
pub mod inputs;
pub mod intake;
pub mod opening;
pub mod reading;
pub mod rows;
pub mod sample;

pub use input::InputState;
pub use inputs::Inputs;
pub use sample::Sample;
