//! Writing cells in a syntax other than plain CSV: with another quote, with escapes, or with neither.

use datafusion::arrow::array::Array;
use weir_core::print::{Printer, plain};
use weir_decode::{Dialect, Syntax};

use crate::Result;
use crate::formats::FormatOptions;

/// Whether `byte` would end a cell that is not quoted.
fn ends_cell(byte: u8, syntax: Syntax) -> bool {
    byte == syntax.delimiter || byte == b'\n' || byte == b'\r' || (syntax.splits_at_whitespace && byte == b'\t')
}

/// Whether `text` reads back as it is, with no quotes or escapes, if it is not spelled like NULL.
pub fn stands_alone(text: &[u8], syntax: Syntax) -> bool {
    !text.iter().any(|&byte| ends_cell(byte, syntax)) && !syntax.is_comment(text)
}

/// Appends `text` as a cell of a table in which NULL is spelled `null`.
pub fn write_cell(text: &[u8], table: &FormatOptions, null: &str, out: &mut Vec<u8>) {
    let syntax = table.syntax;
    if !syntax.quoted {
        return write_escaped(text, syntax, out);
    }
    let is_bare = table.notation.dialect != Dialect::OpenCsv
        && stands_alone(text, syntax)
        && !text.contains(&syntax.quote)
        && !matches!(text, [] | b"\\N" | [b' ', ..] | [.., b' '])
        && text != null.as_bytes();
    if is_bare {
        return out.extend_from_slice(text);
    }
    out.push(syntax.quote);
    for &byte in text {
        if byte == syntax.quote || Some(byte) == syntax.escape {
            out.push(syntax.escape.unwrap_or(syntax.quote));
        }
        out.push(byte);
    }
    out.push(syntax.quote);
}

fn write_escaped(text: &[u8], syntax: Syntax, out: &mut Vec<u8>) {
    let Some(escape) = syntax.escape else { return out.extend_from_slice(text) };
    for &byte in text {
        match byte {
            b'\n' => out.extend_from_slice(&[escape, b'n']),
            b'\r' => out.extend_from_slice(&[escape, b'r']),
            _ if byte == escape || ends_cell(byte, syntax) || Some(byte) == syntax.comment => {
                out.extend_from_slice(&[escape, byte]);
            }
            _ => out.push(byte),
        }
    }
}

/// Prints the values of `array` as cells of `table`.
pub fn cells<'a>(array: &'a dyn Array, table: &'a FormatOptions, null: &'a str) -> Result<Printer<'a>> {
    let print = plain(array)?;
    if !table.syntax.quoted && table.syntax.escape.is_none() {
        return Ok(print);
    }
    let text = std::cell::RefCell::new(Vec::new());
    Ok(Box::new(move |row, out| {
        let mut text = text.borrow_mut();
        text.clear();
        print(row, &mut text);
        write_cell(&text, table, null, out);
    }))
}
