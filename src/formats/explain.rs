//! Why a record is bad, in words.

use std::borrow::Cow;

use datafusion::arrow::datatypes::{DataType, Field};
use weir_decode::{Fault, LocaleEvidence};

use super::Decoder;
use super::lines::signatures;
use crate::types::sql_name;

/// The most characters of a value or line that a message shows.
const MAX_SHOWN_CHARS: usize = 200;

/// The most bytes that a character takes in UTF-8.
const MAX_CHAR_BYTES: usize = 4;

/// The start of `bytes`, for a message.
pub fn excerpt(bytes: &[u8]) -> String {
    let text = String::from_utf8_lossy(&bytes[..bytes.len().min(MAX_CHAR_BYTES * (MAX_SHOWN_CHARS + 1))]);
    match text.char_indices().nth(MAX_SHOWN_CHARS) {
        Some((end, _)) => format!("{}…", &text[..end]),
        None => text.into_owned(),
    }
}

impl Decoder {
    /// Appends the cause of a fault to `reason`, and returns the help that goes with it.
    ///
    /// Every row of a feed may be bad, so the usual faults are explained with no allocation.
    pub fn explain(&self, fault: &Fault, reason: &mut String) -> &'static str {
        let (cause, help) = match fault {
            Fault::Width { found, expected } => {
                let mut found_text = itoa::Buffer::new();
                let mut expected_text = itoa::Buffer::new();
                let cells = if *found == 1 { " cell, not " } else { " cells, not " };
                reason.extend(["it has ", found_text.format(*found), cells, expected_text.format(*expected)]);
                return match found {
                    1 => "set `delimiter` or `format` if the input has another; `skip` or `comment` leaves notes out",
                    _ if found < expected => "set `ragged = true` to read missing cells as NULL",
                    _ => "declare the other columns, or quote the cell that holds a delimiter",
                };
            }
            Fault::Misfit { column, value } => return self.explain_misfit(&self.wanted[*column], value, reason),
            Fault::OpenQuote => ("a quote opens a cell and nothing closes it", "close or remove the quote"),
            Fault::AfterQuote => (
                "a cell goes on after its closing quote",
                "write a quote inside quotes as \"\"; if it is written \\\", set `escape = '\\\\'`",
            ),
            Fault::TooLong => ("it is longer than 16 MiB", "check that the input has line ends"),
            Fault::Totals => (
                "it is labelled as a total, and its numbers are the sums of the rows above",
                "set `totals = true` to leave it out, or `totals = false` to read it",
            ),
            Fault::Malformed(cause) if let Some(help) = signatures::help(cause) => (cause.as_str(), help),
            Fault::Malformed(cause) => (cause.as_str(), "mend the row"),
        };
        reason.push_str(cause);
        help
    }

    fn explain_misfit(&self, field: &Field, value: &[u8], reason: &mut String) -> &'static str {
        let data_type = field.data_type();
        let name = field.name().as_str();
        let Ok(text) = str::from_utf8(value) else {
            reason.extend(["`", &excerpt(value), "` in column `", name, "` is not UTF-8"]);
            return "name its encoding, such as with `encoding = 'windows-1252'`";
        };
        let cell_text = if text.len() <= MAX_SHOWN_CHARS { Cow::Borrowed(text) } else { excerpt(value).into() };
        if text.eq_ignore_ascii_case(name) {
            reason.push_str("it repeats the header");
            return "remove the line, or keep the files apart and name their directory";
        }
        let evidence = self.locale_evidence(value, data_type);
        let is_whole = || data_type.is_integer() && !text.contains(',');
        let ambiguity = match evidence {
            LocaleEvidence::Ambiguous if data_type.is_temporal() => Some("may have its day or its month first"),
            LocaleEvidence::Ambiguous if !is_whole() => Some("may have a fraction or thousands"),
            _ => None,
        };
        match ambiguity {
            Some(ambiguity) => {
                reason.extend(["`", &cell_text, "` in column `", name, "` ", ambiguity, ", and no other value tells"])
            }
            None => reason.extend(["`", &cell_text, "` does not fit column `", name, "` (", &sql_name(data_type), ")"]),
        }
        match data_type {
            DataType::Date32 => "set `date_format` to the pattern of the dates, such as 'dd/MM/yyyy'",
            DataType::Timestamp(..) => "set `timestamp_format` to their pattern, such as 'dd/MM/yyyy HH:mm'",
            _ if evidence == LocaleEvidence::Ambiguous || (evidence.proof().is_some() && !is_whole()) => {
                "set `decimal = ','` or `decimal = '.'` to the mark before a fraction"
            }
            _ => "mend the value, name it as `null`, or declare the column with a type that holds it",
        }
    }
}
