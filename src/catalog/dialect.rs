//! The properties of Hive's and Spark's tables, as weir's options.
//!
//! The parser passes each on with a prefix that says where it was written. One that changes how bytes are read is
//! honoured or refused here, by list.

use crate::formats::{INFERS_TYPES, JSON_KEY};
use crate::sql::Written;
use crate::sql::{SERDE_PROPERTY, SPARK_OPTION, TABLE_PROPERTY};
use crate::{Error, Result};

/// What weir does with a property.
#[derive(Clone, Copy)]
enum Rule {
    /// The property is another name for this option of weir's, in any format.
    Is(&'static str),
    /// The same, but only in one format, since Hive's other SerDes ignore the property.
    IsIn(&'static str, &'static str),
    /// The property changes no answer.
    Ignored,
    /// The property is accepted only with this value, which is how weir reads anyway.
    Only(&'static str),
    Refused,
}

const PROPERTIES: &[(&str, Rule)] = &[
    ("field.delim", Rule::IsIn("delimiter", "hive")),
    ("collection.delim", Rule::IsIn("item_delimiter", "hive")),
    // Hive 2 spells it so.
    ("colelction.delim", Rule::IsIn("item_delimiter", "hive")),
    ("mapkey.delim", Rule::IsIn("key_delimiter", "hive")),
    ("serialization.null.format", Rule::IsIn("null", "hive")),
    ("serialization.encoding", Rule::Is("encoding")),
    ("separatorchar", Rule::IsIn("delimiter", "csv")),
    ("quotechar", Rule::IsIn("quote", "csv")),
    ("escapechar", Rule::IsIn("escape", "csv")),
    ("skip.header.line.count", Rule::Is("skip")),
    ("textinputformat.record.delimiter", Rule::Is("record_delimiter")),
    ("line.delim", Rule::Only("\n")),
    ("skip.footer.line.count", Rule::Only("0")),
    ("serialization.last.column.takes.rest", Rule::Only("false")),
    ("serialization.escape.crlf", Rule::Only("false")),
    ("hive.lazysimple.extended_boolean_literal", Rule::Only("false")),
    ("hive.serialization.decode.binary.as.base64", Rule::Only("true")),
    ("hive.serialization.extend.nesting.levels", Rule::Only("false")),
    ("hive.serialization.extend.additional.nesting.levels", Rule::Only("false")),
    ("case.insensitive", Rule::Only("true")),
    ("dots.in.keys", Rule::Only("false")),
    ("parquet.column.index.access", Rule::Only("false")),
    ("transactional", Rule::Only("false")),
    ("table_type", Rule::Only("hive")),
    ("escape.delim", Rule::Refused),
    ("timestamp.formats", Rule::Refused),
    ("input.regex", Rule::Refused),
    ("storage.location.template", Rule::Refused),
    ("storage_handler", Rule::Refused),
    // Glue's crawler lists the keys that it saw, and Spark repeats the location.
    ("paths", Rule::Ignored),
    ("path", Rule::Ignored),
    ("explicit.null", Rule::Ignored),
    ("use.null.for.invalid.data", Rule::Ignored),
    ("parquet.compression", Rule::Ignored),
    ("serialization.ddl", Rule::Ignored),
];

/// Any other property of a table is a note, unless its name starts like one of these.
const READING_PREFIXES: [&str; 6] =
    ["serialization.", "textinputformat.", "skip.", "hive.serialization.", "json.", "csv."];

const SPARK_OPTIONS: &[(&str, Rule)] = &[
    ("inferschema", Rule::Is(INFERS_TYPES)),
    ("linesep", Rule::Is("record_delimiter")),
    // A quoted cell may always have several lines, and the columns of all files are always merged.
    ("multiline", Rule::Ignored),
    ("mergeschema", Rule::Only("true")),
    ("enforceschema", Rule::Only("true")),
    ("ignoreleadingwhitespace", Rule::Only("false")),
    ("ignoretrailingwhitespace", Rule::Only("false")),
    ("quoteall", Rule::Only("false")),
    ("escapequotes", Rule::Only("true")),
    ("wholetext", Rule::Only("false")),
];

/// The properties that mean the same in weir's own dialect, where the others mean nothing.
const OWN_PROPERTIES: [&str; 7] = [
    "field.delim",
    "separatorchar",
    "collection.delim",
    "colelction.delim",
    "mapkey.delim",
    "serialization.null.format",
    "serialization.encoding",
];

fn pair(name: &str, value: &str) -> (String, String) {
    (name.to_owned(), value.to_owned())
}

fn rule_of(rules: &[(&str, Rule)], name: &str) -> Option<Rule> {
    rules.iter().find(|(known, _)| *known == name).map(|(_, rule)| *rule)
}

fn property_name(option: &str) -> Option<&str> {
    option.strip_prefix(SERDE_PROPERTY).or(option.strip_prefix(TABLE_PROPERTY))
}

/// The `given` options, with weir's own in place of the properties among them.
pub fn translate(given: &[(String, String)]) -> Result<Written> {
    let last = |wanted: &str| given.iter().rfind(|(name, _)| name == wanted).map(|(_, value)| value.to_lowercase());
    let is_foreign = last("dialect").is_some_and(|dialect| dialect != "weir");
    let format = last("format").unwrap_or_default();
    let mut options = Written::new();
    for (option, value) in given {
        let (name, rule) = if let Some(name) = option.strip_prefix(SPARK_OPTION) {
            (name, rule_of(SPARK_OPTIONS, name))
        } else if let Some(name) = property_name(option) {
            (name, rule_of(PROPERTIES, name))
        } else {
            options.push(pair(option, value));
            continue;
        };
        match (name, value.to_lowercase().as_str(), rule) {
            // In Hive's text format this property is the delimiter. It is put first, so that `field.delim` overrides it.
            ("serialization.format", ..) if format == "hive" => options.insert(0, pair("delimiter", value)),
            ("serialization.format", ..)
            | ("ignore.malformed.json", "false", _)
            | ("skip.header.line.count", "0", _) => {}
            ("ignore.malformed.json", "true", _) => options.insert(0, pair("on_bad_row", "reject")),
            ("mode", mode, _) if option.starts_with(SPARK_OPTION) => match mode {
                "permissive" => {}
                "dropmalformed" => options.push(pair("on_bad_row", "reject")),
                "failfast" => options.push(pair("on_bad_row", "fail")),
                _ => return Err(Error::unknown("`mode`", value, ["permissive", "dropmalformed", "failfast"])),
            },
            _ if let Some(column) = name.strip_prefix("mapping.") => {
                options.push(pair(&format!("{JSON_KEY}{column}"), value));
            }
            (.., Some(Rule::Is(own))) => options.push(pair(own, value)),
            (.., Some(Rule::IsIn(own, only))) if format == only || !is_foreign => options.push(pair(own, value)),
            (.., Some(Rule::IsIn(..) | Rule::Ignored)) => {}
            (_, value, Some(Rule::Only(usual))) if value == usual => {}
            (.., Some(Rule::Only(usual))) => return Err(refusal(name).with_help(format!("it can only be {usual:?}"))),
            (.., None)
                if option.starts_with(TABLE_PROPERTY) && !READING_PREFIXES.iter().any(|it| name.starts_with(it)) => {}
            (.., None | Some(Rule::Refused)) => return Err(refusal(name)),
        }
    }
    if is_foreign && format == "hive" {
        for (_, value) in
            options.iter_mut().filter(|(name, _)| name.ends_with("delimiter") && name != "record_delimiter")
        {
            // Hive takes a number for the code of a character.
            if let Ok(code @ 0..128) = value.parse::<u8>() {
                *value = char::from(code).to_string();
            }
        }
    }
    Ok(options)
}

fn refusal(name: &str) -> Error {
    Error::new(format!("weir cannot follow `{name}`, which may change how the table is read"))
        .with_help("leave it out if the files read the same without it")
        .at_word(name)
}

/// The `given` options as weir's first release took them: in its own dialect, whatever the DDL.
pub fn in_own_dialect(given: &[(String, String)]) -> Written {
    let mut options = Written::new();
    for (option, value) in given {
        match property_name(option) {
            Some("skip.header.line.count") if value == "1" => options.push(pair("header", "true")),
            Some(name) if OWN_PROPERTIES.contains(&name) => {
                if let Some(Rule::Is(own) | Rule::IsIn(own, _)) = rule_of(PROPERTIES, name) {
                    options.push(pair(own, value));
                }
            }
            Some(_) => {}
            None if option == "dialect" || option.starts_with(SPARK_OPTION) => {}
            None => options.push(pair(option, value)),
        }
    }
    options
}
