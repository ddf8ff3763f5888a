//! What reading and writing as Hive or Spark takes, beyond the rules that the decoding kernel has for their cells.

use std::path::Path;
use std::sync::Arc;

use base64::Engine;
use base64::engine::general_purpose::{PAD, STANDARD};
use base64::engine::{DecodePaddingMode, GeneralPurpose};
use datafusion::arrow::array::{Array, ArrayRef, AsArray, BinaryArray, StringViewArray, make_array};
use datafusion::arrow::compute::cast;
use datafusion::arrow::datatypes::DataType;
use weir_decode::{Decoded, Dialect, Fault};

use crate::Result;
use crate::formats::{Decoder, FormatOptions, is_own_part};

/// A file that weir writes in another engine's dialect has one of these before its extension.
const HIVE_MARK: &str = "hive.";
const SPARK_MARK: &str = "spark.";

const LAX_BASE64: GeneralPurpose = GeneralPurpose::new(
    &base64::alphabet::STANDARD,
    PAD.with_decode_padding_mode(DecodePaddingMode::Indifferent).with_decode_allow_trailing_bits(true),
);

/// Whether `input` is a file that weir wrote in its own dialect, as its first release did into every table.
pub fn is_in_own_dialect(input: &str) -> bool {
    let path = Path::new(input);
    let name = path.file_name().unwrap_or_default().to_string_lossy();
    is_own_part(path) && !name.contains(HIVE_MARK) && !name.contains(SPARK_MARK)
}

impl FormatOptions {
    /// What the names of the files that are written have before their extension.
    pub(in crate::formats) fn dialect_mark(&self) -> &'static str {
        if self.own_dialect.is_none() {
            return "";
        }
        if self.notation.dialect == Dialect::Spark { SPARK_MARK } else { HIVE_MARK }
    }

    /// Whether BINARY is written as base64, as Hive's text and every engine's JSON have it.
    pub(super) fn has_base64(&self) -> bool {
        self.notation.dialect != Dialect::Weir && self.lines().engines_use_base64
    }
}

impl Decoder {
    /// Puts back the line ends in text, where they were swapped with the record delimiter.
    pub(in crate::formats) fn restore_line_ends(&self, decoded: &mut Decoded) {
        let Some(delimiter) = self.format.record_delimiter.map(char::from) else { return };
        let swap = |letter: char| match letter {
            '\n' => delimiter,
            _ if letter == delimiter => '\n',
            _ => letter,
        };
        for column in &mut decoded.columns {
            if let Some(texts) = column.as_string_view_opt() {
                let swapped = texts.iter().map(|text| Some(text?.chars().map(swap).collect::<String>()));
                *column = Arc::new(swapped.collect::<StringViewArray>());
            }
        }
    }

    /// Decodes base64 where the dialect has it, and warns, once, if the dialect has tolerated a fault of `input`.
    pub(in crate::formats) fn apply_dialect(&self, decoded: &mut Decoded, input: &str) -> Result<()> {
        if self.format.has_base64() {
            for column in decoded.columns.iter_mut().filter(|column| holds_binary(column.data_type())) {
                *column = from_base64(column)?;
            }
        }
        if let Some(fault) = &decoded.tolerated {
            self.warn_once(|| {
                let mut reason = String::new();
                self.explain(fault, &mut reason);
                let outcome = match fault {
                    Fault::Width { found, expected } if found > expected => "further cells are ignored",
                    Fault::Width { .. } => "missing cells are NULL",
                    _ => "such values are NULL",
                };
                format!(
                    "a row of {input} is not as declared: {reason}. As in Hive and Spark, {outcome}; \
                     set `on_bad_row` to make such rows bad"
                )
            });
        }
        Ok(())
    }
}

/// Whether `data_type` is BINARY, or has that at any depth.
pub fn holds_binary(data_type: &DataType) -> bool {
    match data_type {
        DataType::List(item) | DataType::Map(item, _) => holds_binary(item.data_type()),
        DataType::Struct(fields) => fields.iter().any(|field| holds_binary(field.data_type())),
        other => other.is_binary(),
    }
}

/// As in Hive, bytes that are not base64 stand for themselves.
fn from_base64(array: &ArrayRef) -> Result<ArrayRef> {
    if let Some(values) = array.as_binary_opt::<i32>() {
        let decode = |text: &[u8]| LAX_BASE64.decode(text).unwrap_or_else(|_| text.to_vec());
        return Ok(Arc::new(values.iter().map(|text| text.map(decode)).collect::<BinaryArray>()));
    }
    if !holds_binary(array.data_type()) {
        return Ok(array.clone());
    }
    let data = array.to_data();
    let mut children = Vec::new();
    for child in data.child_data() {
        children.push(from_base64(&make_array(child.clone()))?.to_data());
    }
    Ok(make_array(data.into_builder().child_data(children).build()?))
}

pub fn to_base64(array: &ArrayRef) -> Result<ArrayRef> {
    let values = cast(array, &DataType::Binary)?;
    let texts = values.as_binary::<i32>().iter().map(|bytes| Some(STANDARD.encode(bytes?)));
    Ok(Arc::new(texts.collect::<StringViewArray>()))
}
