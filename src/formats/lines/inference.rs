//! Schema inference: the columns of text that declares none, from a sample of its values.

use std::io::{self, Read};
use std::sync::Arc;

use datafusion::arrow::datatypes::{DataType, Field};
use weir_decode::Locale;

use super::blocks::in_blocks;
use super::column_stats::{ColumnStats, NamedStats};
use super::signatures::{self, Refusal};
use crate::formats::FormatOptions;
use crate::{Error, Result};

/// The bounds on how much text a sampler is handed at once.
const MIN_BLOCK_BYTES: usize = 64 << 10;
const MAX_BLOCK_BYTES: usize = 256 << 10;

/// The part of inference that depends on the format: it finds the columns, and counts what their values are.
pub trait Sampler {
    /// Takes in the whole records of a block, and returns how many bytes those were. The rest comes again with more.
    /// A block `is_first` until some bytes of its input have been used. After a refusal the sampler is dropped.
    fn read(&mut self, block: &[u8], is_first: bool, is_last: bool) -> Result<usize, Refusal>;

    /// Is told that no more of the input `name` will be sampled. The next block starts another input.
    fn end_input(&mut self, name: &str);

    fn finish(self: Box<Self>) -> Sample;
}

/// What a sampler has found.
pub struct Sample {
    pub columns: NamedStats,
    /// The table's options, with what the inputs have shown of their layout.
    pub format: FormatOptions,
    /// Whether the layout allows for a table in which all numbers have a decimal comma.
    pub may_have_decimal_commas: bool,
}

/// What is worth knowing of an inferred column, beside its type.
#[derive(Clone, Debug, PartialEq)]
pub enum Remark {
    /// The column is text only for the sake of a few values, such as this one.
    Mixed(String),
    /// The column is text that a person reads as amounts or dates, such as this value.
    Lookalike(String),
    /// The order of day and month, if any value shows it.
    DateOrder(Option<Locale>),
    /// The column is the text of a database's type of this name, whose values have another order.
    OwnOrder(String),
}

/// The result of inference.
pub struct InferredSchema {
    pub fields: Vec<Field>,
    pub format: FormatOptions,
    /// By the names of columns, in lower case.
    pub remarks: Vec<(String, Remark)>,
}

/// Learns a table's columns from its inputs.
pub struct Inference {
    sampler: Box<dyn Sampler>,
}

impl Inference {
    pub fn new(format: FormatOptions) -> Self {
        Self { sampler: format.lines().codec.sampler(format) }
    }

    /// Samples about `max_bytes` of the input `name`, and returns whether those were all of it.
    pub fn read(&mut self, name: &str, text: impl Read, max_bytes: usize) -> Result<bool> {
        let mut sampled_bytes = 0;
        let mut refusal = None;
        let take = |block: &[u8], is_last: bool| {
            let is_first = sampled_bytes == 0;
            let outcome = if is_first && let Some(not_text) = signatures::refusal(name, block) {
                Err(not_text)
            } else {
                self.sampler.read(block, is_first, is_last)
            };
            match outcome {
                Ok(used) => {
                    sampled_bytes += used;
                    (sampled_bytes < max_bytes).then_some(used)
                }
                Err(error) => {
                    refusal = Some(error);
                    None
                }
            }
        };
        let mut text = UntilError { reader: text, error: None };
        let is_whole = in_blocks(&mut text, max_bytes.clamp(MIN_BLOCK_BYTES, MAX_BLOCK_BYTES), take).unwrap_or(false);
        // A file that breaks off later is reported when the query reads it. The one byte is the added line end.
        if let Some(error) = text.error
            && sampled_bytes <= 1
            && error.kind() != io::ErrorKind::UnexpectedEof
        {
            return Err(Error::io(format_args!("read {name}"), error));
        }
        if let Some(Refusal { cause, help }) = refusal {
            return Err(Error::in_data(format!("cannot read {name}: {cause}")).with_help(help));
        }
        self.sampler.end_input(name);
        Ok(is_whole)
    }

    /// With `is_lenient`, a few words among numbers are left to be bad rows, and do not make their column text.
    pub fn finish(self, zone: &Arc<str>, is_lenient: bool) -> InferredSchema {
        let Sample { columns, mut format, may_have_decimal_commas } = self.sampler.finish();
        if !format.infers_types {
            let fields = columns.iter().map(|(name, _)| Field::new(name, DataType::Utf8View, true)).collect();
            return InferredSchema { fields, format, remarks: Vec::new() };
        }
        format.notation.is_guessed = true;
        // A value that does not fit must widen its column, and not be NULL.
        format.notation.is_lenient = false;
        format.blank_columns.clear();

        let mut fields = Vec::new();
        let mut remarks = Vec::new();
        let mut has_decimal_commas = false;
        let mut has_decimal_points = false;
        for (index, (name, stats)) in columns.iter().enumerate() {
            let data_type = stats.data_type(zone, is_lenient);
            if data_type.is_numeric() {
                has_decimal_commas |= stats.number_votes.european > 0;
                has_decimal_points |= stats.number_votes.american > 0;
            }
            if stats.is_blank() {
                format.blank_columns.push(index);
            }
            if let Some(remark) = remark(stats, &data_type) {
                remarks.push((name.to_lowercase(), remark));
            }
            fields.push(Field::new(name, data_type, true));
        }
        if may_have_decimal_commas && has_decimal_commas && !has_decimal_points {
            format.notation.decimal.get_or_insert(Locale::European);
        }
        InferredSchema { fields, format, remarks }
    }
}

fn remark(stats: &ColumnStats, data_type: &DataType) -> Option<Remark> {
    let order = stats.time_votes.winner();
    match data_type {
        DataType::Utf8View if stats.is_mixed() => stats.first_word.clone().map(Remark::Mixed),
        DataType::Utf8View => stats.lookalike().map(Remark::Lookalike),
        _ if data_type.is_temporal() && (order.is_some() || stats.has_ambiguous_time) => Some(Remark::DateOrder(order)),
        _ => None,
    }
}

/// A reader that ends where its own fails, and keeps the error.
struct UntilError<R> {
    reader: R,
    error: Option<io::Error>,
}

impl<R: Read> Read for UntilError<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.reader.read(buffer).or_else(|error| {
            self.error = Some(error);
            Ok(0)
        })
    }
}
