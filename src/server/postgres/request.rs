//! What a client has sent, in PostgreSQL's spelling: what kind of statement it is, and its text in weir's.

use datafusion::sql::sqlparser::dialect::PostgreSqlDialect;
use datafusion::sql::sqlparser::tokenizer::{Token, Tokenizer};
use datafusion_pg_catalog::pg_catalog::PG_CATALOG_TABLES;
use pgwire::error::PgWireResult;

use super::command::Command;
use super::limits::{MAX_EXPANDED_BYTES, MAX_STATEMENT_BYTES};
use super::parameters::Parameter;
use crate::types::sql_string;
use crate::{Error, Result};

/// What clients call the default schema.
pub const PUBLIC: &str = "public";

/// PostgreSQL's functions about the server itself, which a query with no table may call.
const SERVER_FACTS: [&str; 6] =
    ["version", "current_schema", "current_schemas", "current_database", "current_user", "session_user"];

#[derive(Clone, Debug, PartialEq)]
pub enum Kind {
    Command(Command),
    /// A query of `pg_catalog` or `information_schema`.
    Catalog,
    Weir,
}

/// One statement.
#[derive(Clone, Debug)]
pub struct Request {
    tokens: Vec<Token>,
    /// The tokens that are words, in lower case.
    words: Vec<String>,
    pub kind: Kind,
}

impl Request {
    pub fn split(text: &str) -> PgWireResult<Vec<Self>> {
        if text.len() > MAX_STATEMENT_BYTES {
            return Err(Error::new("the statement is longer than 4 MiB").with_help("put its rows into a file").into());
        }
        let tokens =
            Tokenizer::new(&PostgreSqlDialect {}, text).tokenize().map_err(|error| Error::new(error.to_string()))?;
        let has_content = |tokens: &&[Token]| tokens.iter().any(|token| !matches!(token, Token::Whitespace(_)));
        tokens.split(|token| *token == Token::SemiColon).filter(has_content).map(Self::new).collect()
    }

    fn new(tokens: &[Token]) -> PgWireResult<Self> {
        let words: Vec<_> = tokens.iter().filter_map(word).collect();
        let solid: Vec<_> = tokens.iter().filter(|token| !matches!(token, Token::Whitespace(_))).collect();
        let kind = match words.first().map(String::as_str) {
            Some("select" | "with") if is_of_catalog(&solid, &words) => Kind::Catalog,
            Some("select" | "with" | "insert") => Kind::Weir,
            _ => Command::parse(&solid)?.map_or(Kind::Weir, Kind::Command),
        };
        Ok(Self { tokens: tokens.to_vec(), words, kind })
    }

    /// The command tag, which tells the client that the statement is done.
    pub fn tag(&self) -> String {
        let words = self.words.iter().map(String::as_str);
        let words: Vec<_> =
            words.filter(|word| !["or", "replace", "temp", "temporary"].contains(word)).take(2).collect();
        let tag = match words[..] {
            [verb, "materialized"] if verb != "select" => format!("{verb} materialized view"),
            ["create" | "drop" | "alter" | "start" | "discard", _] | ["deallocate", "all"] => words.join(" "),
            [verb, ..] => verb.to_owned(),
            [] => String::new(),
        };
        tag.to_uppercase()
    }

    pub fn parameter_count(&self) -> usize {
        self.tokens.iter().filter_map(parameter).max().unwrap_or(0)
    }

    /// weir's name for the type that a cast or a column has at `index`, where the same name would lose digits.
    fn type_at(&self, index: usize) -> Option<&'static str> {
        let is_solid = |token: &&Token| !matches!(token, Token::Whitespace(_));
        let name = self.tokens[index].to_string().to_lowercase();
        let own = [("numeric", "DECIMAL(38,18)"), ("decimal", "DECIMAL(38,18)"), ("float", "DOUBLE")]
            .into_iter()
            .find(|it| it.0 == name)?
            .1;
        let before = self.tokens[..index].iter().rfind(is_solid)?;
        let after = self.tokens[index + 1..].iter().find(is_solid);
        let ends_cast = before.to_string().eq_ignore_ascii_case("as") && after == Some(&Token::RParen);
        let is_declared = self.words.first().is_some_and(|word| word == "create")
            && self.tokens[..index].contains(&Token::LParen)
            && !self.words.contains(&"select".into())
            && matches!(before, Token::Word(_));
        (ends_cast || ((is_declared || *before == Token::DoubleColon) && after != Some(&Token::LParen))).then_some(own)
    }

    /// The statement's text, with `values` substituted for its parameters. `has_public` says that a real schema is
    /// called `public`.
    pub fn text(&self, values: &[Parameter], has_public: bool) -> Result<String> {
        let is_own = self.kind == Kind::Weir;
        let string = |text: &str| if is_own { sql_string(text) } else { format!("'{}'", text.replace('\'', "''")) };
        let is_use = self.words.first().is_some_and(|word| word == "use");
        let spell = |(index, token): (usize, &Token)| {
            Ok(match token {
                _ if let Some(number) = parameter(token) => match values.get(number - 1) {
                    // A value is never a variable.
                    Some(value) if is_own => value.literal(|text| sql_string(text).replace('$', "\\u0024"), true),
                    Some(value) => value.literal(string, false),
                    None => return Err(Error::new(format!("there is no value for ${number}"))),
                },
                // Every string is raw here, and an `r` before one would make its escapes so too.
                Token::Word(word)
                    if is_own
                        && word.value.eq_ignore_ascii_case("r")
                        && matches!(self.tokens.get(index + 1), Some(Token::SingleQuotedString(_))) =>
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
                        && (is_use || self.tokens.get(index + 1) == Some(&Token::Period)) =>
                {
                    "default".to_owned()
                }
                Token::Word(_) if is_own && let Some(own) = self.type_at(index) => own.to_owned(),
                Token::Word(word) if is_own && word.quote_style.is_some() => {
                    format!("`{}`", word.value.replace('`', "``"))
                }
                other => other.to_string(),
            })
        };
        let mut text = String::new();
        for token in self.tokens.iter().enumerate() {
            text += &spell(token)?;
            if text.len() > MAX_EXPANDED_BYTES {
                return Err(Error::new("with its parameters, the statement is longer than 32 MiB")
                    .with_help("put its rows into a file"));
            }
        }
        Ok(text)
    }
}

/// The number of a `$1`.
fn parameter(token: &Token) -> Option<usize> {
    let Token::Placeholder(text) = token else { return None };
    text.strip_prefix('$')?.parse::<u16>().ok().filter(|&number| number > 0).map(usize::from)
}

/// A word, in lower case.
fn word(token: &Token) -> Option<String> {
    if let Token::Word(word) = token { Some(word.value.to_lowercase()) } else { None }
}

/// Whether a query of these tokens and `words` is about the server, and not about a table.
fn is_of_catalog(tokens: &[&Token], words: &[String]) -> bool {
    let has_table = words.iter().any(|word| word == "from");
    tokens.windows(2).any(|pair| {
        let Some(name) = word(pair[1]) else { return false };
        let before = word(pair[0]).unwrap_or_default();
        let is_fact = !has_table && (SERVER_FACTS.contains(&&*name) || name.starts_with("pg_"));
        ["pg_catalog", "information_schema"].contains(&&*name)
            || (PG_CATALOG_TABLES.contains(&&*name) && ["from", "join"].contains(&&*before))
            || (is_fact && before != "as")
    })
}
