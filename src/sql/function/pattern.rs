//! The syntax of Java's date patterns, and their meaning in the terms of `chrono`, which the file readers use.

use crate::{Error, Result};

pub enum PatternToken<'a> {
    Text(String),
    /// A run of one letter, or of a mark that Java reserves.
    Letters(&'a str),
}

pub fn unsupported(part: &str, pattern: &str) -> Error {
    Error::new(format!("`{part}` in the pattern '{pattern}' is not supported"))
        .with_help("patterns are Java's, such as 'yyyy-MM-dd HH:mm:ss'; put other letters in single quotes")
}

pub fn pieces(pattern: &str) -> Result<Vec<PatternToken<'_>>> {
    let mut pieces = Vec::new();
    let mut rest = pattern;
    while let Some(first) = rest.chars().next() {
        if first == '\'' {
            let (quoted, after) = rest[1..].split_once('\'').ok_or_else(|| unsupported("'", pattern))?;
            // Two quotes stand for one, also inside quoted text.
            let quote = if quoted.is_empty() || after.starts_with('\'') { "'" } else { "" };
            pieces.push(PatternToken::Text(format!("{quoted}{quote}")));
            rest = after;
            continue;
        }
        let (run, after) = rest.split_at(rest.len() - rest.trim_start_matches(first).len());
        let is_field = first.is_ascii_alphabetic() || "[]{}#".contains(first);
        pieces.push(if is_field { PatternToken::Letters(run) } else { PatternToken::Text(run.to_owned()) });
        rest = after;
    }
    Ok(pieces)
}

/// The `strftime` pattern for a pattern of Java's `DateTimeFormatter`, to print or to `parse` with.
pub fn java_to_strftime(pattern: &str, parse: bool) -> Result<String> {
    let mut out = String::new();
    for piece in pieces(pattern)? {
        let run = match piece {
            PatternToken::Letters(run) => run,
            PatternToken::Text(text) => {
                out += &text.replace('%', "%%");
                continue;
            }
        };
        let field = match (char::from(run.as_bytes()[0]), run.len()) {
            ('y' | 'u', 2) => "%y",
            ('y' | 'u', 1 | 3 | 4) => "%Y",
            ('M' | 'L', 1) => "%-m",
            ('M' | 'L', 2) => "%m",
            ('M' | 'L', 3) => "%b",
            ('M' | 'L', 4) => "%B",
            ('d', 1) => "%-d",
            ('d', 2) => "%d",
            ('D', 1) => "%-j",
            ('D', 3) => "%j",
            ('E', 1..=3) => "%a",
            ('E', 4) => "%A",
            ('Q' | 'q', 1) if !parse => "%q",
            ('a', 1) => "%p",
            ('H', 1) => "%-H",
            ('H', 2) => "%H",
            ('h', 1) => "%-I",
            ('h', 2) => "%I",
            ('m', 1) => "%-M",
            ('m', 2) => "%M",
            ('s', 1) => "%-S",
            ('s', 2) => "%S",
            // Java reads up to that many digits, where `%3f` would need exactly three.
            ('S', 1..=9) if parse && out.ends_with('.') => {
                out.pop();
                "%.f"
            }
            ('S', 3) => "%3f",
            ('S', 6) => "%6f",
            ('S', 9) => "%9f",
            ('X' | 'x' | 'Z', 1..=3) if parse => "%#z",
            ('Z', 1..=3) | ('x', 2) => "%z",
            ('x', 3) => "%:z",
            _ => return Err(unsupported(run, pattern)),
        };
        out += field;
    }
    Ok(out)
}
