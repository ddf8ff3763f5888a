//! Bytes to Arrow and back. Formats know nothing of where the bytes come from, so any connector can carry them.
//!
//! A [`Format`] is CSV, Parquet or the like. Each has a module here, and a line in [`registry`]. [`FormatOptions`] is
//! a format together with the options that one table gives it. A [`Decoder`] turns that table's input into the columns
//! that a job reads, and a [`FileWriter`] turns batches into one of its files.
//!
//! [`lines`] has what the formats with a record to a line share, and [`binary`] what those with a schema in each file do.

mod adapt;
pub mod binary;
mod compression;
mod csv;
mod decoder;
mod explain;
mod file_name;
mod format;
pub mod html;
mod json;
mod lines;
mod options;
mod parquet;
mod parse;
mod piece_writer;
pub mod registry;
#[cfg(test)]
mod tests;
mod text;
mod written;
mod xlsx;

pub use adapt::from_text;
pub use compression::Compression;
pub use csv::first_row_shape;
pub use decoder::{Block, Decoder, InputTexts, Part, warn_of_missing_column};
pub use file_name::{extension_of, is_own_part};
pub use format::{Family, FileWriter, Format, FormatRef, WriteSpec};
pub use lines::coding::{Coding, START_BYTES};
pub use lines::inference::{Inference, InferredSchema, Remark};
pub use lines::writer::{TextFormat, TextWriter, row_text};
pub use options::FormatOptions;
pub use parse::{DELIMITED_OPTIONS, INFERS_TYPES, JSON_KEY};
pub use weir_core::print::{cell_text, check_times, write_json_text};
pub use written::WrittenOptions;
