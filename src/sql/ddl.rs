//! Parses `CREATE TABLE` and `CREATE STREAM`.

use datafusion::sql::sqlparser::ast::{BinaryOperator, Expr, Ident};
use datafusion::sql::sqlparser::parser::Parser;
use datafusion::sql::sqlparser::tokenizer::Token;

use super::statement::{ColumnDefinition, CreateTable, Statement, take_words};
use crate::{Error, Result};

/// Parses what follows `CREATE`.
pub fn parse_create(parser: &mut Parser) -> Result<Statement> {
    let or_replace = take_words(parser, "or replace");
    let is_stream = take_words(parser, "stream");
    if !is_stream && !take_words(parser, "table") {
        parser.expected_ref("TABLE or STREAM", parser.peek_token_ref())?
    }
    let if_not_exists = take_words(parser, "if not exists");
    let name = parser.parse_object_name(false)?;
    let mut table =
        CreateTable { name, is_stream, or_replace, if_not_exists, columns: vec![], watermark: None, options: vec![] };
    if parser.peek_token_ref().token == Token::LParen {
        parenthesised(parser, |parser| element(parser, &mut table))?;
    }
    if take_words(parser, "with") {
        table.options = parenthesised(parser, option)?;
    }
    Ok(Statement::CreateTable(Box::new(table)))
}

/// Items in parentheses, separated by commas.
fn parenthesised<T>(parser: &mut Parser, mut item: impl FnMut(&mut Parser) -> Result<T>) -> Result<Vec<T>> {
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

fn element(parser: &mut Parser, table: &mut CreateTable) -> Result<()> {
    if take_words(parser, "watermark for") {
        let column = parser.parse_identifier()?;
        let delay = watermark_delay(parser, &column)?;
        return match table.watermark.replace((column, delay)) {
            Some(_) => Err(Error::new("a stream has one WATERMARK at most").at_word("watermark")),
            None => Ok(()),
        };
    }
    let name = parser.parse_identifier()?;
    table.columns.push(match take_words(parser, "as") {
        true => ColumnDefinition::Computed(name, Box::new(parser.parse_expr()?)),
        false => ColumnDefinition::Stored(name, parser.parse_data_type()?),
    });
    Ok(())
}

fn watermark_delay(parser: &mut Parser, column: &Ident) -> Result<Option<Expr>> {
    let is_column =
        |expr: &Expr| matches!(expr, Expr::Identifier(name) if name.value.eq_ignore_ascii_case(&column.value));
    match take_words(parser, "as").then(|| parser.parse_expr()).transpose()? {
        Some(expr) if is_column(&expr) => Ok(None),
        Some(Expr::BinaryOp { left, op: BinaryOperator::Minus, right }) if is_column(&left) => Ok(Some(*right)),
        _ => Err(Error::new("a watermark is its column, less an optional interval")
            .with_help(format!("write WATERMARK FOR {column} AS {column} - INTERVAL '5' SECOND"))
            .at_word("watermark")),
    }
}

fn option(parser: &mut Parser) -> Result<(String, String)> {
    let mut name = text(parser)?;
    while parser.consume_token(&Token::Period) {
        name = format!("{name}.{}", text(parser)?);
    }
    parser.expect_token(&Token::Eq)?;
    Ok((name.to_lowercase(), text(parser)?))
}

/// A string, a number or a bare word.
fn text(parser: &mut Parser) -> Result<String> {
    let token = parser.next_token();
    match token.token {
        Token::SingleQuotedString(text) | Token::DoubleQuotedString(text) | Token::Number(text, _) => Ok(text),
        Token::Word(word) => Ok(word.value),
        _ => Ok(parser.expected("a name or a string", token)?),
    }
}
