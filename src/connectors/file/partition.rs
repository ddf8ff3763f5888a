//! Hive's partitions: directories named `column=value`.

use std::fmt::Write;

/// The value of a partition whose column is NULL.
const NULL: &str = "__HIVE_DEFAULT_PARTITION__";

/// `text` as part of a file name, with Hive's escapes.
pub fn escape(text: &str) -> String {
    let mut escaped = String::new();
    for (at, c) in text.char_indices() {
        // Listings leave out names that end in `.tmp` or `.part`, and `..` would leave the directory.
        let is_telling_point = c == '.' && (at == 0 || matches!(&text[at..], ".tmp" | ".part"));
        if c.is_ascii_control() || "\"#%'*/:=?\\{[]^".contains(c) || is_telling_point {
            let _ = write!(escaped, "%{:02X}", c as u8);
        } else {
            escaped.push(c);
        }
    }
    escaped
}

fn unescape(text: &str) -> String {
    let mut parts = text.split('%');
    let mut bytes = parts.next().unwrap_or_default().as_bytes().to_vec();
    for part in parts {
        match part.get(..2).and_then(|digits| u8::from_str_radix(digits, 16).ok()) {
            Some(byte) => bytes.extend([byte].iter().chain(&part.as_bytes()[2..])),
            None => bytes.extend(b"%".iter().chain(part.as_bytes())),
        }
    }
    String::from_utf8_lossy(&bytes).into_owned()
}

/// The directory for the rows that have `value` in `column`.
pub fn partition_directory(column: &str, value: Option<&str>) -> String {
    // pyarrow leaves out directories that start with `_`.
    let column = column.strip_prefix('_').map_or_else(|| escape(column), |rest| format!("%5F{}", escape(rest)));
    match value {
        None => format!("{column}={NULL}"),
        // Text that is spelled like NULL stays text.
        Some(NULL) => format!("{column}=%5F{}", &NULL[1..]),
        Some(value) => format!("{column}={}", escape(value)),
    }
}

/// The columns and values that the directories of `path` name.
pub fn partitions_in(path: &str) -> impl DoubleEndedIterator<Item = (String, Option<String>)> {
    let directories = path.rsplit_once('/').unwrap_or_default().0.split('/');
    directories
        .filter_map(|it| it.split_once('='))
        .map(|(column, value)| (unescape(column), (value != NULL).then(|| unescape(value))))
}

/// The value of `column` for the file at `path`. `None` if no directory names that column.
pub fn partition_value(path: &str, column: &str) -> Option<Option<String>> {
    partitions_in(path).rfind(|(name, _)| name.to_lowercase() == column).map(|(_, value)| value)
}
