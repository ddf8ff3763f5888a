//! Turns a source's chunks into Arrow rows, on every core, for streams and bounded scans alike.

pub mod block_reader;
pub mod chunk_decoder;
pub mod input_cache;
pub mod input_state;
pub mod intake;
mod messages;
pub mod output;
pub mod sample;
pub mod table_source;

pub use input_cache::InputCache;
pub use input_state::InputState;
pub use sample::Sample;
