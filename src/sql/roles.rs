//! Parses the statements about roles.

use datafusion::sql::sqlparser::parser::Parser;
use datafusion::sql::sqlparser::tokenizer::Token;

use super::statement::{RoleChange, Statement};
use super::words::{expect_any, take_any, take_words};
use crate::{Error, Result};

fn role_name(parser: &mut Parser) -> Result<String> {
    Ok(parser.parse_identifier()?.value.to_lowercase())
}

fn password(parser: &mut Parser) -> Result<String> {
    while take_any(parser, &["with", "login", "encrypted"]).is_some() {}
    match (take_words(parser, "password"), parser.next_token().token) {
        (true, Token::SingleQuotedString(text) | Token::DoubleQuotedString(text)) => Ok(text),
        _ => Err(Error::new("a role needs a password, in quotes")),
    }
}

/// Parses what follows the `first` word of a statement, if that is about roles.
pub fn statement(first: &str, parser: &mut Parser) -> Result<Option<Statement>> {
    let change = match first {
        "grant" | "revoke" => {
            if !take_words(parser, "select on") {
                return Err(Error::new("reading is all that a role can be allowed")
                    .with_help(format!("write {} SELECT ON a table", first.to_uppercase())));
            }
            take_any(parser, &["table", "view"]);
            let objects = parser.parse_comma_separated(|parser| parser.parse_object_name(false))?;
            expect_any(parser, &[if first == "grant" { "to" } else { "from" }])?;
            take_words(parser, "role");
            let mut roles = vec![role_name(parser)?];
            while parser.consume_token(&Token::Comma) {
                roles.push(role_name(parser)?);
            }
            RoleChange::Grant { objects, roles, is_granted: first == "grant" }
        }
        "create" | "alter" | "drop" if take_any(parser, &["role", "user"]).is_none() => return Ok(None),
        "create" => {
            let if_not_exists = take_words(parser, "if not exists");
            RoleChange::Create { name: role_name(parser)?, password: password(parser)?, if_not_exists }
        }
        "alter" => RoleChange::Password { name: role_name(parser)?, password: password(parser)? },
        "drop" => RoleChange::Drop { if_exists: take_words(parser, "if exists"), name: role_name(parser)? },
        _ => return Ok(None),
    };
    Ok(Some(Statement::Role(change)))
}
