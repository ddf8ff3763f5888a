//! The clauses and statements of Hive, Spark and Trino, in weir's own terms.

use datafusion::sql::sqlparser::ast::{Expr, Ident};
use datafusion::sql::sqlparser::parser::Parser;
use datafusion::sql::sqlparser::tokenizer::Token;

use super::statement::{Insert, InsertRows, Statement, Target, Written};
use super::words::{expect_any, option, parenthesised, take_any, take_words, text};
use crate::{Error, Result};

/// What starts the name of an option that was written as a property of a SerDe or of a table, or in Spark's OPTIONS.
pub const SERDE_PROPERTY: &str = "serde property:";
pub const TABLE_PROPERTY: &str = "table property:";
pub const SPARK_OPTION: &str = "spark option:";

fn pair(name: &str, value: impl Into<String>) -> (String, String) {
    (name.to_owned(), value.into())
}

/// The `location` option for a path that is a directory whether it exists or not.
pub fn directory(path: String) -> (String, String) {
    let has_directories =
        |scheme: &str| ["file", "s3", "gs", "az", "abfs", "wasb"].iter().any(|it| scheme.starts_with(it));
    let is_file = path.ends_with('/')
        || path.contains(['*', '?'])
        || path.split_once("://").is_some_and(|it| !has_directories(it.0));
    pair("location", if is_file { path } else { path + "/" })
}

/// Parses one clause on where and how rows are stored into `options`, if one comes next.
pub fn storage_clause(parser: &mut Parser, options: &mut Written) -> Result<bool> {
    let clauses = [
        "row format delimited",
        "row format serde",
        "stored as",
        "location",
        "tblproperties",
        "using",
        "options",
        "clustered by",
    ];
    let Some(clause) = take_any(parser, &clauses) else { return Ok(false) };
    // First, so that an option that names the dialect has the last word.
    if clause == "using" {
        options.insert(0, pair("dialect", "spark"));
    } else if clause.starts_with("row format") || clause == "stored as" {
        options.insert(0, pair("dialect", "hive"));
    }
    match clause {
        "row format delimited" => {
            options.push(pair("format", "hive"));
            delimited(parser, options)?;
        }
        "row format serde" => {
            options.push(pair("format", format_of_class(&text(parser)?)?));
            if take_words(parser, "with serdeproperties") {
                properties(parser, SERDE_PROPERTY, options)?;
            }
        }
        "stored as" if take_words(parser, "inputformat") => {
            stored_as(format_of_class(&text(parser)?)?, options);
            expect_any(parser, &["outputformat"])?;
            text(parser)?;
        }
        "stored as" => stored_as(&format_name(&text(parser)?), options),
        "location" => options.push(directory(text(parser)?)),
        "tblproperties" => properties(parser, TABLE_PROPERTY, options)?,
        "using" => options.push(pair("format", format_name(&text(parser)?))),
        "options" => {
            options.extend(parenthesised(parser, option)?.into_iter().map(|(name, value)| spark_option(name, value)))
        }
        // Buckets only lay files out, so they change no answer.
        _ => {
            while !take_words(parser, "buckets") {
                if parser.next_token().token == Token::EOF {
                    expect_any(parser, &["buckets"])?;
                }
            }
        }
    }
    Ok(true)
}

/// Of a text file, the ROW FORMAT has the last word.
fn stored_as(format: &str, options: &mut Written) {
    options.insert(if format == "hive" { 0 } else { options.len() }, pair("format", format));
}

fn delimited(parser: &mut Parser, options: &mut Written) -> Result<()> {
    let parts = [
        "fields terminated by",
        "collection items terminated by",
        "map keys terminated by",
        "null defined as",
        "lines terminated by",
        "escaped by",
    ];
    while let Some(part) = take_any(parser, &parts) {
        let value = text(parser)?;
        match parts
            .iter()
            .zip(["delimiter", "item_delimiter", "key_delimiter", "null"])
            .find(|(words, _)| **words == part)
        {
            Some((_, name)) => options.push(pair(name, value)),
            None if part.starts_with("lines") && value == "\n" => {}
            None => {
                return Err(Error::new(format!("weir cannot read text that is {} {value:?}", part.to_uppercase()))
                    .with_help("lines end in \\n, and there are no escapes; for quoted cells write USING csv")
                    .at_word(&value));
            }
        }
    }
    Ok(())
}

fn format_name(name: &str) -> String {
    match name.to_lowercase().as_str() {
        "textfile" => "hive".into(),
        "jsonfile" => "json".into(),
        other => other.into(),
    }
}

fn format_of_class(class: &str) -> Result<&'static str> {
    let known =
        [("json", "json"), ("csv", "csv"), ("parquet", "parquet"), ("lazysimple", "hive"), ("textinput", "hive")];
    let format = known.iter().find(|(part, _)| class.to_lowercase().contains(part)).map(|(_, format)| *format);
    format.ok_or_else(|| {
        Error::new(format!("weir has no `{class}`")).with_help("it reads text, CSV, JSON and Parquet").at_word(class)
    })
}

/// Takes properties as options whose names start with `prefix`. The catalog knows what each means.
fn properties(parser: &mut Parser, prefix: &str, options: &mut Written) -> Result<()> {
    options.extend(parenthesised(parser, option)?.into_iter().map(|(name, value)| (format!("{prefix}{name}"), value)));
    Ok(())
}

fn spark_option(name: String, value: String) -> (String, String) {
    match name.as_str() {
        "path" => pair("location", value),
        "sep" => pair("delimiter", value),
        "nullvalue" => pair("null", value),
        "dateformat" => pair("date_format", value),
        "timestampformat" => pair("timestamp_format", value),
        "charset" => pair("encoding", value),
        "inferschema"
        | "mode"
        | "linesep"
        | "multiline"
        | "mergeschema"
        | "enforceschema"
        | "quoteall"
        | "wholetext"
        | "ignoreleadingwhitespace"
        | "ignoretrailingwhitespace"
        | "escapequotes" => (format!("{SPARK_OPTION}{name}"), value),
        _ => (name, value),
    }
}

/// Adds the options of a `WITH` list. If it names a format and has one of Trino's own, the table is one of Hive's.
pub fn with_options(given: Written, options: &mut Written) {
    let has_format = given.iter().any(|(name, _)| name == "format");
    let mut is_of_trino = false;
    for (name, value) in given {
        let own = match name.as_str() {
            "external_location" => directory(value),
            "textfile_field_separator" | "csv_separator" | "field_delimiter" => pair("delimiter", value),
            "csv_quote" => pair("quote", value),
            "csv_escape" => pair("escape", value),
            "null_format" => pair("null", value),
            "skip_header_line_count" => (format!("{TABLE_PROPERTY}skip.header.line.count"), value),
            "skip_footer_line_count" => (format!("{TABLE_PROPERTY}skip.footer.line.count"), value),
            "format" => {
                is_of_trino |= value.eq_ignore_ascii_case("textfile");
                options.push(pair("format", format_name(&value)));
                continue;
            }
            _ => {
                options.push((name, value));
                continue;
            }
        };
        is_of_trino = true;
        options.push(own);
    }
    if is_of_trino && has_format {
        options.insert(0, pair("dialect", "hive"));
    }
}

/// An optional `PARTITION (year = 2025, month)`.
pub fn partition_values(parser: &mut Parser) -> Result<Vec<(Ident, Option<Expr>)>> {
    let value = |parser: &mut Parser| {
        Ok((parser.parse_identifier()?, parser.consume_token(&Token::Eq).then(|| parser.parse_expr()).transpose()?))
    };
    if take_words(parser, "partition") { parenthesised(parser, value) } else { Ok(Vec::new()) }
}

/// Parses the rest of a statement that starts with `first`.
pub fn statement(first: &str, parser: &mut Parser) -> Result<Statement> {
    match first {
        "set" => setting(parser),
        "load" => {
            expect_any(parser, &["data local inpath", "data inpath"])?;
            let rows = InsertRows::Files(text(parser)?);
            let overwrite = take_words(parser, "overwrite");
            expect_any(parser, &["into table"])?;
            let target = Target::Table(parser.parse_object_name(false)?);
            let partition = partition_values(parser)?;
            Ok(Statement::Insert(Box::new(Insert { target, overwrite, partition, columns: vec![], rows })))
        }
        "alter" => {
            expect_any(parser, &["table"])?;
            parser.parse_object_name(false)?;
            let only_finds = take_any(parser, &["recover partitions", "add if not exists", "add"]).is_some();
            while !partition_values(parser)?.is_empty() {}
            if only_finds && parser.peek_token_ref().token == Token::EOF {
                Ok(Statement::Needless)
            } else {
                Err(Error::new("weir cannot alter a table")
                    .with_help("write CREATE OR REPLACE TABLE; partitions are found by the names of their directories"))
            }
        }
        _ => Ok(Statement::Needless),
    }
}

/// Most settings tune a cluster. Those that would change an answer are followed, or refused.
fn setting(parser: &mut Parser) -> Result<Statement> {
    let tokens: Vec<_> = std::iter::from_fn(|| Some(parser.next_token()).filter(|it| it.token != Token::EOF)).collect();
    let mut value = tokens.iter().skip_while(|it| it.token != Token::Eq).skip(1).map(|it| it.span.start.line);
    if value.next().is_some_and(|first| value.any(|line| line > first)) {
        return Err(Error::new("the value of SET goes on over the next line").with_help("end the SET with `;`"));
    }
    let written: String = tokens.iter().map(|it| it.token.to_string()).collect();
    let (name, value) = written.split_once('=').ok_or_else(|| Error::new("SET needs a name, `=` and a value"))?;
    let name = name.to_lowercase();
    let value = value.trim_matches(['\'', '"']);
    let changes_answers = [
        "spark.sql.ansi.enabled=false",
        "spark.sql.casesensitive=true",
        "spark.sql.sources.partitionoverwritemode=static",
    ]
    .contains(&&*format!("{name}={}", value.to_lowercase()));
    match name.as_str() {
        "spark.sql.session.timezone" | "hive.local.time.zone" | "timezone" => Ok(Statement::SetTimeZone(value.into())),
        _ if changes_answers || name.starts_with("spark.sql.legacy.") => {
            Err(Error::new(format!("weir cannot follow the setting `{name}`"))
                .with_help("its meaning is fixed: the try_ functions give NULL in place of errors, and TRUNCATE TABLE empties every partition"))
        }
        _ => Ok(Statement::Needless),
    }
}
