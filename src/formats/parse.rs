//! The options that say how the bytes of a table or stream are laid out, from their text.

use weir_decode::{Dialect, Locale, Notation, Syntax, Width};

use super::{Compression, Family, FormatOptions, FormatRef, WrittenOptions, registry};
use crate::sql::java_to_strftime;
use crate::{Error, Result};

/// An option that only a property of Spark's stands for: whether undeclared columns get types.
pub const INFERS_TYPES: &str = "infer types";

/// The start of an option that only a property of Hive's stands for. The name of a column follows it.
pub const JSON_KEY: &str = "json key:";

/// The options that show that an input is delimited text, if nothing names its format.
pub const DELIMITED_OPTIONS: [&str; 8] =
    ["delimiter", "header", "decimal", "ragged", "optional_columns", "totals", "quote", "escape"];

/// The most lines that `skip` may leave out.
const MAX_SKIP: usize = 100_000;

/// The options that ask for guessing, which a table in another engine's dialect has none of.
const GUESSING_OPTIONS: [&str; 2] = ["totals", "optional_columns"];

/// What Hive has between the items of a collection, and between a map's key and its value.
const ITEM_DELIMITER: u8 = 2;
const KEY_DELIMITER: u8 = 3;

impl FormatOptions {
    /// The format `kind`, as the `written` options vary it. What depends on the table's location is left at its default.
    pub fn parse(kind: FormatRef, written: &WrittenOptions, is_stream: bool) -> Result<Self> {
        let is_delimited = kind.options().contains(&"delimiter");
        let has_quotes = kind.default_syntax().quoted;
        let dialect = dialect(written, kind)?;
        let is_exact = dialect != Dialect::Weir;
        check_all_apply(written, kind, dialect)?;

        let is_ragged = written.flag("ragged")? == Some(true);
        // Hive and Spark make a row of any line. To ask what becomes of bad rows is to ask that there be such a thing.
        let is_lenient = is_exact && is_delimited && !is_stream && !is_ragged && written.text("on_bad_row").is_none();
        let width = if is_lenient {
            Width::Any
        } else if is_ragged {
            Width::Ragged
        } else {
            Width::Exact
        };
        let skip = skip(written)?;
        let header = match written.flag("header")? {
            _ if !is_delimited => Some(false),
            None if is_exact && (has_quotes || skip > 0) => Some(false),
            header => header,
        };
        // The name `csv` stands for any delimiter, and `tsv` for just one.
        let names_delimiter = written.text("delimiter").is_some()
            || (written.text("format").is_some() && kind.name() != registry::CSV.name());
        let json_key = |(name, key): &(String, String)| Some((name.strip_prefix(JSON_KEY)?.to_owned(), key.clone()));
        let format = Self {
            kind,
            encoding: None,
            compression: Compression::None,
            syntax: syntax(written, kind.default_syntax(), dialect)?,
            detects_delimiter: has_quotes && !is_exact && !names_delimiter,
            has_optional_columns: written.flag("optional_columns")? == Some(true),
            totals: written.flag("totals")?,
            is_of_messages: false,
            blank_columns: Vec::new(),
            header,
            width,
            notation: Notation {
                null: written.text("null").map(str::to_owned),
                date_format: time_pattern(written, "date_format")?,
                timestamp_format: time_pattern(written, "timestamp_format")?,
                decimal: written.choice("decimal", &[(".", Locale::American), (",", Locale::European)])?,
                is_guessed: false,
                dialect,
                is_lenient,
            },
            separators: [
                character(written, "item_delimiter")?.unwrap_or(ITEM_DELIMITER),
                character(written, "key_delimiter")?.unwrap_or(KEY_DELIMITER),
            ],
            skip,
            record_delimiter: match written.text("record_delimiter") {
                Some("\n" | "\r\n" | "\r") => None,
                _ => character(written, "record_delimiter")?,
            },
            is_exact,
            is_stream,
            detects_json: false,
            infers_types: written.flag(INFERS_TYPES)?.unwrap_or(dialect != Dialect::Spark),
            json_keys: written.0.iter().filter_map(json_key).collect(),
            own_dialect: None,
        };
        check_distinct(&format)?;
        Ok(format)
    }
}

/// Fails if an option would do nothing in the format `kind` and this `dialect`.
fn check_all_apply(written: &WrittenOptions, kind: FormatRef, dialect: Dialect) -> Result<()> {
    let is_exact = dialect != Dialect::Weir;
    for (option, _) in written.0 {
        let is_of_other_formats = registry::is_format_option(option) && !kind.options().contains(&option.as_str());
        if is_of_other_formats || (is_exact && GUESSING_OPTIONS.contains(&option.as_str())) {
            let whose = if is_exact { ", as Hive or Spark reads it" } else { "" };
            let message = format!("`{option}` means nothing in the format `{}`{whose}", kind.name());
            return Err(Error::new(message).at_word(option));
        }
    }
    Ok(())
}

/// The option `name`, which is one of Java's date patterns, as a `strftime` pattern.
fn time_pattern(written: &WrittenOptions, name: &str) -> Result<Option<String>> {
    let Some(pattern) = written.text(name) else { return Ok(None) };
    java_to_strftime(pattern, true).map(Some).map_err(|error| error.at_word(name))
}

/// The rules by which the engine that the option `dialect` names reads the format `kind`.
fn dialect(written: &WrittenOptions, kind: FormatRef) -> Result<Dialect> {
    let (hive, spark) = match kind.family() {
        Family::Lines(lines) => (lines.hive_dialect, lines.spark_dialect),
        Family::Binary(_) | Family::Document { .. } => (Dialect::Weir, Dialect::Weir),
    };
    let choices = [("weir", Dialect::Weir), ("hive", hive), ("spark", spark)];
    Ok(written.choice("dialect", &choices)?.unwrap_or_default())
}

fn skip(written: &WrittenOptions) -> Result<usize> {
    let Some(text) = written.text("skip") else { return Ok(0) };
    match text.parse() {
        Ok(lines) if lines <= MAX_SKIP => Ok(lines),
        _ => Err(Error::new(format!("`skip` must be a number of lines, of at most {MAX_SKIP}")).at_word(text)),
    }
}

/// An option that is one character. `None` if it is not given, or is empty where it may be, which turns it off.
fn character(written: &WrittenOptions, name: &str) -> Result<Option<u8>> {
    let Some(text) = written.text(name) else { return Ok(None) };
    let is_marker = ["quote", "escape", "comment"].contains(&name);
    match text.as_bytes() {
        b"" | b"\0" if is_marker => Ok(None),
        b"\\t" => Ok(Some(b'\t')),
        &[byte] if is_marker && (byte.is_ascii_alphanumeric() || byte == b' ') && name != "comment" => {
            Err(Error::new(format!("`{name}` cannot be a letter, a digit or a space")).at_word(text))
        }
        &[byte] if byte != b'\r' && byte != b'\n' => Ok(Some(byte)),
        _ => Err(Error::new(format!("`{name}` must be one ASCII character, and no line end")).at_word(text)),
    }
}

fn syntax(written: &WrittenOptions, usual: Syntax, dialect: Dialect) -> Result<Syntax> {
    let splits_at_whitespace = written.text("delimiter").is_some_and(|it| it.eq_ignore_ascii_case("whitespace"));
    let delimiter = if splits_at_whitespace { Some(b' ') } else { character(written, "delimiter")? };
    let quote = if written.text("quote").is_some() { character(written, "quote")? } else { Some(b'"') };
    let escape = match (dialect, written.text("escape")) {
        // OpenCSVSerde takes a quote here for its default, which is a backslash.
        (Dialect::Spark | Dialect::OpenCsv, None) | (Dialect::OpenCsv, Some("\"")) => Some(b'\\'),
        _ => character(written, "escape")?,
    };
    Ok(Syntax {
        delimiter: delimiter.unwrap_or(usual.delimiter),
        splits_at_whitespace,
        quoted: usual.quoted && quote.is_some(),
        quote: quote.unwrap_or(b'"'),
        // Spark escapes nothing outside quotes.
        escape: if escape == quote || (quote.is_none() && dialect == Dialect::Spark) { None } else { escape },
        comment: character(written, "comment")?,
    })
}

/// Fails if one character has two meanings, or one key two columns.
fn check_distinct(format: &FormatOptions) -> Result<()> {
    let syntax = format.syntax;
    let roles = [
        ("delimiter", Some(syntax.delimiter)),
        ("quote", syntax.quoted.then_some(syntax.quote)),
        ("escape", syntax.escape),
        ("comment", syntax.comment),
        ("record_delimiter", format.record_delimiter),
    ];
    for (index, (name, byte)) in roles.iter().enumerate() {
        if let Some((other, _)) = roles[..index].iter().find(|(_, other)| byte.is_some() && other == byte) {
            return Err(Error::new(format!("`{other}` and `{name}` must be different characters")).at_word(other));
        }
    }
    for (index, (_, key)) in format.json_keys.iter().enumerate() {
        if format.json_keys[..index].iter().any(|(_, other)| other.eq_ignore_ascii_case(key)) {
            return Err(Error::new(format!("two columns are mapped to the key `{key}`")).at_word(key));
        }
    }
    Ok(())
}
