//! Java's date patterns, in the terms of `chrono`.

use crate::{Error, Result};

/// The `strftime` pattern for a pattern of Java's `DateTimeFormatter`, to print or to `parse` with.
pub fn java_to_strftime(pattern: &str, parse: bool) -> Result<String> {
    let (mut out, mut rest) = (String::new(), pattern);
    let unsupported = |part: &str| {
        Error::new(format!("`{part}` in the pattern '{pattern}' is not supported"))
            .with_help("patterns are Java's, such as 'yyyy-MM-dd HH:mm:ss'; put other letters in single quotes")
    };
    while let Some(letter) = rest.chars().next() {
        if letter == '\'' {
            let (text, after) = rest[1..].split_once('\'').ok_or_else(|| unsupported("'"))?;
            out += &if text.is_empty() { "'".to_owned() } else { text.replace('%', "%%") };
            out.extend((!text.is_empty() && after.starts_with('\'')).then_some('\''));
            rest = after;
            continue;
        }
        let after = rest.trim_start_matches(letter);
        let run = &rest[..rest.len() - after.len()];
        let field = match (letter, run.len()) {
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
            ('%', _) => &"%%".repeat(run.len()),
            _ if letter.is_ascii_alphabetic() || "[]{}#".contains(letter) => return Err(unsupported(run)),
            _ => run,
        };
        out += field;
        rest = after;
    }
    Ok(out)
}

/// How long every text is that matches `pattern`, if all its fields have a fixed width. `chrono` takes fewer digits than Java.
pub fn fixed_length(pattern: &str) -> Option<usize> {
    let fields: String = pattern.split('\'').step_by(2).collect::<Vec<_>>().join(" ");
    let is_fixed = |run: &[u8]| {
        !run[0].is_ascii_alphabetic() || matches!(run, b"yyyy" | b"yy" | b"MM" | b"MMM" | b"dd" | b"HH" | b"mm" | b"ss")
    };
    (fields.as_bytes().chunk_by(|a, b| a == b).all(is_fixed) && !pattern.contains("''"))
        .then(|| pattern.replace('\'', "").len())
}
