//! What a client has sent, in PostgreSQL's spelling: what kind of statement it is, and its text in weir's.

use datafusion::arrow::datatypes::DataType;
use datafusion::common::ScalarValue;
use datafusion::sql::sqlparser::dialect::PostgreSqlDialect;
use datafusion::sql::sqlparser::tokenizer::{Token, Tokenizer};
use datafusion_pg_catalog::pg_catalog::PG_CATALOG_TABLES;

use crate::format::cell_text;
use crate::types::{sql_name, sql_string};
use crate::{Error, Result};

/// What clients call the default schema.
pub const PUBLIC: &str = "public";

/// The longest statement, in bytes.
const LONGEST: usize = 4 << 20;

/// What only PostgreSQL has, and a query with no table may ask for.
const SERVER_FACTS: [&str; 6] =
    ["version", "current_schema", "current_schemas", "current_database", "current_user", "session_user"];

#[derive(Clone, Debug, PartialEq)]
pub enum Kind {
    Begin,
    End,
    /// What tunes a PostgreSQL session, and changes no answer here.
    Needless,
    /// `SHOW` of this setting of PostgreSQL's.
    Setting(&'static str, &'static str),
    /// A query of `pg_catalog` or `information_schema`.
    Catalog,
    Weir,
}

const SETTINGS: [(&str, &str); 8] = [
    ("server_version", super::login::VERSION),
    ("server_encoding", "UTF8"),
    ("client_encoding", "UTF8"),
    ("standard_conforming_strings", "on"),
    ("datestyle", "ISO, MDY"),
    ("max_identifier_length", "63"),
    ("transaction_isolation", "read committed"),
    ("transaction", "read committed"),
];

/// One statement.
#[derive(Clone, Debug)]
pub struct Request {
    tokens: Vec<Token>,
    /// The tokens that are words, in lower case.
    words: Vec<String>,
    pub kind: Kind,
}

impl Request {
    pub fn split(text: &str) -> Result<Vec<Self>> {
        if text.len() > LONGEST {
            return Err(Error::new("the statement is longer than 4 MiB").with_help("put its rows into a file"));
        }
        let tokens =
            Tokenizer::new(&PostgreSqlDialect {}, text).tokenize().map_err(|error| Error::new(error.to_string()))?;
        let has_content = |tokens: &&[Token]| tokens.iter().any(|token| !matches!(token, Token::Whitespace(_)));
        tokens.split(|token| *token == Token::SemiColon).filter(has_content).map(Self::new).collect()
    }

    fn new(tokens: &[Token]) -> Result<Self> {
        let word = |token: &Token| if let Token::Word(word) = token { Some(word.value.to_lowercase()) } else { None };
        let (owned, mut tokens): (Vec<_>, _) = (tokens.iter().filter_map(word).collect(), tokens.to_vec());
        let words: Vec<_> = owned.iter().map(String::as_str).collect();
        let solid: Vec<_> = tokens
            .iter()
            .filter(|it| !matches!(it, Token::Whitespace(_)))
            .map(|it| word(it).unwrap_or_else(|| it.to_string()))
            .collect();
        let is_of_catalog = solid.windows(2).any(|pair| {
            let (before, word) = (pair[0].as_str(), pair[1].as_str());
            let is_fact = !words.contains(&"from") && (SERVER_FACTS.contains(&word) || word.starts_with("pg_"));
            ["pg_catalog", "information_schema"].contains(&word)
                || (PG_CATALOG_TABLES.contains(&word) && ["from", "join"].contains(&before))
                || (is_fact && before != "as")
        });
        if let ["set", "session" | "local", "time", "zone", ..] = words[..] {
            tokens.retain(|token| word(token).is_none_or(|word| word != words[1]));
        }
        // The first value of a `SET`.
        let value =
            tokens.iter().skip_while(|it| **it != Token::Eq && word(it).is_none_or(|word| word != "to")).skip(1);
        let value = value.filter(|it| !matches!(it, Token::Whitespace(_))).take(1).cloned().collect::<Vec<_>>();
        let mut restate = |start: &str| {
            tokens = [Token::make_word(start, None)].into_iter().chain(value.clone()).collect();
            Kind::Weir
        };
        let kind = match words[..] {
            ["begin" | "start", ..] => Kind::Begin,
            ["savepoint" | "release" | "deallocate" | "discard" | "unlisten", ..] | ["rollback", "to", ..] => {
                Kind::Needless
            }
            ["commit" | "end" | "rollback" | "abort", ..] => Kind::End,
            ["set", "role", ..] | ["set", "session", "authorization", ..] => {
                return Err(Error::new("a connection keeps its role").with_help("log in again"));
            }
            ["set", "timezone", ..] | ["set", _, "timezone", ..] => restate("SET TIME ZONE "),
            ["set", "search_path", ..] | ["set", _, "search_path", ..] => restate("USE "),
            ["set", "time", "zone", ..] | ["set", _, "time", "zone", ..] => Kind::Weir,
            ["set", "schema", ..] => {
                return Err(Error::new("weir has no SET SCHEMA").with_help("write SET search_path TO name"));
            }
            ["set", ..]
                if words.contains(&"statement_timeout")
                    && !["0", "'0'"].contains(&&*value.iter().map(Token::to_string).collect::<String>()) =>
            {
                return Err(Error::new("weir has no statement_timeout").with_help("have the client cancel the query"));
            }
            ["set", ..] if !tokens.contains(&Token::Period) => Kind::Needless,
            ["show", "timezone"] | ["show", "time", "zone"] => {
                tokens = vec![Token::make_word("SELECT current_timezone() AS TimeZone", None)];
                Kind::Weir
            }
            ["show", name, ..] if let Some((name, value)) = SETTINGS.iter().find(|(known, _)| *known == name) => {
                Kind::Setting(name, value)
            }
            ["select" | "with", ..] if is_of_catalog => Kind::Catalog,
            _ => Kind::Weir,
        };
        Ok(Self { tokens, words: owned, kind })
    }

    /// What a client is told when it is done.
    pub fn tag(&self) -> String {
        let count =
            if matches!(self.words.first().map(String::as_str), Some("create" | "drop" | "alter")) { 2 } else { 1 };
        let words = self.words.iter().filter(|word| !["or", "replace"].contains(&word.as_str())).take(count);
        // Clients insist on a count after INSERT.
        words
            .cloned()
            .collect::<Vec<_>>()
            .join(" ")
            .to_uppercase()
            .replace("INSERT", "INSERT 0 0")
            .replace("MATERIALIZED", "MATERIALIZED VIEW")
    }

    pub fn parameter_count(&self) -> usize {
        self.tokens.iter().filter_map(parameter).max().unwrap_or(0)
    }

    /// weir's name for the type that a cast or a column has at `place`, where the same name would lose digits.
    fn type_at(&self, place: usize) -> Option<&'static str> {
        let is_solid = |token: &&Token| !matches!(token, Token::Whitespace(_));
        let name = self.tokens[place].to_string().to_lowercase();
        let own = [("numeric", "DECIMAL(38,18)"), ("decimal", "DECIMAL(38,18)"), ("float", "DOUBLE")]
            .into_iter()
            .find(|it| it.0 == name)?
            .1;
        let (before, after) =
            (self.tokens[..place].iter().rfind(is_solid)?, self.tokens[place + 1..].iter().find(is_solid));
        let ends_cast = before.to_string().eq_ignore_ascii_case("as") && after == Some(&Token::RParen);
        let is_declared = self.words.first().is_some_and(|word| word == "create")
            && self.tokens[..place].contains(&Token::LParen)
            && !self.words.contains(&"select".into())
            && matches!(before, Token::Word(_));
        (ends_cast || ((is_declared || *before == Token::DoubleColon) && after != Some(&Token::LParen))).then_some(own)
    }

    /// Its text, with the `values` in the places of its parameters. With `has_public`, a real schema has that name.
    pub fn text(&self, values: &[ScalarValue], has_public: bool) -> Result<String> {
        let is_own = self.kind == Kind::Weir;
        let string = |text: &str| if is_own { sql_string(text) } else { format!("'{}'", text.replace('\'', "''")) };
        let is_use = self.words.first().is_some_and(|word| word == "use") || self.words.contains(&"search_path".into());
        let spell = |(place, token): (usize, &Token)| {
            Ok(match token {
                _ if let Some(number) = parameter(token) => match values.get(number - 1) {
                    // A value is never a variable.
                    Some(ScalarValue::Int64(Some(number))) if is_own => format!("({number}L)"),
                    Some(value) if is_own => literal(value, &|text| sql_string(text).replace('$', "\\u0024"))?,
                    Some(value) => literal(value, &string)?,
                    None => return Err(Error::new(format!("there is no value for ${number}"))),
                },
                // Every string is raw here, and an `r` before one would make its escapes so too.
                Token::Word(word)
                    if is_own
                        && word.value.eq_ignore_ascii_case("r")
                        && matches!(self.tokens.get(place + 1), Some(Token::SingleQuotedString(_))) =>
                {
                    String::new()
                }
                Token::SingleQuotedString(text)
                | Token::EscapedStringLiteral(text)
                | Token::NationalStringLiteral(text) => string(text),
                Token::DollarQuotedString(text) => string(&text.value),
                Token::Word(word)
                    if is_own
                        && !has_public
                        && word.value.eq_ignore_ascii_case(PUBLIC)
                        && (is_use || self.tokens.get(place + 1) == Some(&Token::Period)) =>
                {
                    "default".to_owned()
                }
                Token::Word(_) if is_own && let Some(own) = self.type_at(place) => own.to_owned(),
                Token::Word(word) if is_own && word.quote_style.is_some() => {
                    format!("`{}`", word.value.replace('`', "``"))
                }
                other => other.to_string(),
            })
        };
        self.tokens.iter().enumerate().map(spell).collect()
    }
}

/// The number of a `$1`.
fn parameter(token: &Token) -> Option<usize> {
    let Token::Placeholder(text) = token else { return None };
    text.strip_prefix('$')?.parse::<u16>().ok().filter(|&number| number > 0).map(usize::from)
}

fn literal(value: &ScalarValue, string: &dyn Fn(&str) -> String) -> Result<String> {
    let Some(text) = cell_text(&value.to_array()?)?.pop().flatten() else { return Ok("NULL".to_owned()) };
    Ok(match value.data_type() {
        DataType::Utf8 | DataType::Utf8View | DataType::LargeUtf8 => string(&text),
        DataType::Interval(_) => format!("INTERVAL {}", string(&text)),
        DataType::Binary => format!("X'{text}'"),
        plain if plain.is_integer() || plain == DataType::Boolean => format!("({text})"),
        nested if nested.is_nested() => {
            return Err(Error::new("a parameter cannot be an array").with_help("write IN ($1, $2, …)"));
        }
        other => format!("CAST({} AS {})", string(&text), sql_name(&other)),
    })
}
