//! Why a record is bad, in words.

use datafusion::arrow::datatypes::DataType;
use weir_decode::Fault;

use super::Decoder;
use crate::types::sql_name;

/// The most characters of a value or line that a message shows.
const SHOWN: usize = 200;

/// The start of `bytes`, for a message.
pub fn excerpt(bytes: &[u8]) -> String {
    let text = String::from_utf8_lossy(&bytes[..bytes.len().min(4 * SHOWN + 4)]);
    match text.char_indices().nth(SHOWN) {
        Some((end, _)) => format!("{}…", &text[..end]),
        None => text.into_owned(),
    }
}

impl Decoder {
    /// The cause of a fault, and what would mend it.
    pub fn explain(&self, fault: &Fault) -> (String, &'static str) {
        match fault {
            Fault::Width { found, expected } => {
                let way_out = match found {
                    1 => "set `delimiter` if the cells are not separated by it",
                    _ if found < expected => "set `ragged = true` to read missing cells as NULL",
                    _ => "declare the other columns, or quote the cell that holds a delimiter",
                };
                (format!("it has {found} {}, not {expected}", if *found == 1 { "cell" } else { "cells" }), way_out)
            }
            Fault::OpenQuote => ("a quote opens a cell and nothing closes it".into(), "close or remove the quote"),
            Fault::AfterQuote => {
                ("a cell goes on after its closing quote".into(), "write a quote inside quotes as \"\"")
            }
            Fault::TooLong => ("it is longer than 16 MiB".into(), "check that the input has line ends"),
            Fault::Malformed(cause) => (cause.clone(), "mend the line"),
            Fault::Misfit { column, value } => {
                let field = &self.wanted[*column];
                let (name, shown) = (field.name(), excerpt(value));
                let way_out = match field.data_type() {
                    _ if str::from_utf8(value).is_err() => {
                        return (
                            format!("`{shown}` in column `{name}` is not UTF-8"),
                            "name its encoding, such as with `encoding = 'windows-1252'`",
                        );
                    }
                    DataType::Date32 => "set `date_format` to the pattern of the dates, such as 'dd/MM/yyyy'",
                    DataType::Timestamp(..) => "set `timestamp_format` to their pattern, such as 'dd/MM/yyyy HH:mm'",
                    _ => "mend the value, or declare the column with a type that holds it",
                };
                (format!("`{shown}` does not fit column `{name}` ({})", sql_name(field.data_type())), way_out)
            }
        }
    }
}
