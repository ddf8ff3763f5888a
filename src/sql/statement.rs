//! The statements that weir knows, and which one some tokens are.

use datafusion::sql::sqlparser::ast::{self, DataType, Expr, Ident, ObjectName};
use datafusion::sql::sqlparser::keywords::Keyword;
use datafusion::sql::sqlparser::parser::{Parser, ParserError};
use datafusion::sql::sqlparser::tokenizer::{Token, TokenWithSpan};

use super::{ddl, dialect};
use crate::error::Pointer;
use crate::{Error, Result};

#[derive(Clone, Debug)]
pub enum Statement {
    Query(Box<ast::Query>, Option<Emit>),
    CreateTable(Box<CreateTable>),
}

/// When a streaming query gives its rows.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Emit {
    /// Once each, when they can no longer change.
    Final,
    /// Whenever they change.
    Changes,
}

/// `CREATE TABLE` or `CREATE STREAM`.
#[derive(Clone, Debug, PartialEq)]
pub struct CreateTable {
    pub name: ObjectName,
    pub is_stream: bool,
    pub or_replace: bool,
    pub if_not_exists: bool,
    pub columns: Vec<ColumnDefinition>,
    /// The event-time column, and the interval by which the watermark trails it.
    pub watermark: Option<(Ident, Option<Expr>)>,
    /// The `WITH` options, with their names in lower case.
    pub options: Vec<(String, String)>,
}

#[derive(Clone, Debug, PartialEq)]
pub enum ColumnDefinition {
    Stored(Ident, DataType),
    Computed(Ident, Box<Expr>),
}

pub fn parse(mut tokens: Vec<TokenWithSpan>) -> Result<Statement> {
    let emit = take_emit(&mut tokens)?;
    let mut parser = dialect::parser(tokens);
    let statement = match parser.parse_keyword(Keyword::CREATE) {
        true => ddl::parse_create(&mut parser)?,
        false => Statement::Query(parser.parse_query()?, emit),
    };
    if parser.peek_token_ref().token != Token::EOF {
        parser.expected_ref("the end of the statement", parser.peek_token_ref())?
    }
    Ok(statement)
}

fn take_emit(tokens: &mut Vec<TokenWithSpan>) -> Result<Option<Emit>> {
    let [.., emit, kind] = &tokens[..] else { return Ok(None) };
    let emit = match &kind.token {
        _ if !is_word(&emit.token, "emit") => return Ok(None),
        kind if is_word(kind, "final") => Emit::Final,
        kind if is_word(kind, "changes") => Emit::Changes,
        Token::Word(word) => {
            return Err(Error::unknown("kind of EMIT", &word.value.to_uppercase(), ["FINAL", "CHANGES"]));
        }
        _ => return Ok(None),
    };
    tokens.truncate(tokens.len() - 2);
    Ok(Some(emit))
}

fn is_word(token: &Token, text: &str) -> bool {
    matches!(token, Token::Word(word) if word.value.eq_ignore_ascii_case(text))
}

/// Takes the next tokens if they are these `words`, keywords or not.
pub fn take_words(parser: &mut Parser, words: &str) -> bool {
    let found =
        words.split(' ').enumerate().all(|(ahead, word)| is_word(&parser.peek_nth_token_ref(ahead).token, word));
    if found {
        words.split(' ').for_each(|_| parser.advance_token());
    }
    found
}

impl From<ParserError> for Error {
    fn from(error: ParserError) -> Self {
        let (ParserError::ParserError(message) | ParserError::TokenizerError(message)) = error else {
            return Self::new("the statement is nested too deeply").with_help("split it up with views");
        };
        // The parser gives the place only inside its message. It gives none at the end of the text.
        let (message, place) = message.split_once(" at Line: ").unwrap_or((&message, ""));
        let number = |text: &str| text.parse().unwrap_or(u64::MAX);
        let (line, column) = place.split_once(", Column: ").unwrap_or_default();
        let message = message.replace("Expected:", "expected").replace("found: EOF", "found the end of the statement");
        Self::new(message.replace("found:", "found")).pointing(Pointer::Token(number(line), number(column)))
    }
}
