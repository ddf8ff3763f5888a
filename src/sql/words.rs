//! Takes words, names and options from a statement's tokens.

use datafusion::sql::sqlparser::ast::Ident;
use datafusion::sql::sqlparser::parser::Parser;
use datafusion::sql::sqlparser::tokenizer::Token;

use super::tokens::is_word;
use crate::Result;

/// The last part of a name such as Trino's `hive.sales`.
pub fn last_name(parser: &mut Parser) -> Result<Ident> {
    let mut name = parser.parse_identifier()?;
    while parser.consume_token(&Token::Period) {
        name = parser.parse_identifier()?;
    }
    Ok(name)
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

pub fn take_any<'a>(parser: &mut Parser, choices: &[&'a str]) -> Option<&'a str> {
    choices.iter().copied().find(|words| take_words(parser, words))
}

pub fn expect_any<'a>(parser: &mut Parser, choices: &[&'a str]) -> Result<&'a str> {
    take_any(parser, choices)
        .map_or_else(|| Ok(parser.expected_ref(&choices.join(" or ").to_uppercase(), parser.peek_token_ref())?), Ok)
}

/// Items in parentheses, separated by commas.
pub fn parenthesised<T>(parser: &mut Parser, mut item: impl FnMut(&mut Parser) -> Result<T>) -> Result<Vec<T>> {
    parser.expect_token(&Token::LParen)?;
    let mut items = vec![item(parser)?];
    while parser.consume_token(&Token::Comma) && parser.peek_token_ref().token != Token::RParen {
        items.push(item(parser)?);
    }
    if !parser.consume_token(&Token::RParen) {
        parser.expected_ref("a comma or `)`", parser.peek_token_ref())?
    }
    Ok(items)
}

/// `name = value`, with the name in lower case. The `=` may be left out, and a bare name is true.
pub fn option(parser: &mut Parser) -> Result<(String, String)> {
    let mut name = text(parser)?;
    while parser.consume_token(&Token::Period) {
        name = format!("{name}.{}", text(parser)?);
    }
    let is_bare =
        !parser.consume_token(&Token::Eq) && matches!(parser.peek_token_ref().token, Token::Comma | Token::RParen);
    let mut values = vec![if is_bare { "true".to_owned() } else { text(parser)? }];
    if values[0].eq_ignore_ascii_case("array") && parser.consume_token(&Token::LBracket) {
        values = vec![text(parser)?];
        while !parser.consume_token(&Token::RBracket) {
            parser.expect_token(&Token::Comma)?;
            values.push(text(parser)?);
        }
    }
    Ok((name.to_lowercase(), values.join(",")))
}

/// A string, a number or a bare word.
pub fn text(parser: &mut Parser) -> Result<String> {
    let token = parser.next_token();
    match token.token {
        Token::SingleQuotedString(text) | Token::DoubleQuotedString(text) | Token::Number(text, _) => Ok(text),
        Token::Word(word) => Ok(word.value),
        _ => Ok(parser.expected("a name or a string", token)?),
    }
}
