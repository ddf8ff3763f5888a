//! Parses `CREATE`.

use datafusion::sql::sqlparser::ast::{BinaryOperator, Expr, Ident};
use datafusion::sql::sqlparser::parser::Parser;
use datafusion::sql::sqlparser::tokenizer::Token;

use super::hive;
use super::statement::{ColumnDefinition, Create, Emit, ObjectKind, Statement};
use super::words::{expect_any, last_name, option, parenthesised, take_any, take_words, text};
use crate::{Error, Result};

/// Parses what follows `CREATE`.
pub fn create(parser: &mut Parser, emit: Option<Emit>) -> Result<Statement> {
    let or_replace = take_words(parser, "or replace");
    let temporary = take_any(parser, &["temporary", "temp"]).is_some();
    take_words(parser, "external");
    let kind = expect_any(parser, &["table", "stream", "view", "materialized view", "schema", "database", "role"])?;
    let materialized = kind == "materialized view";
    let if_not_exists = take_words(parser, "if not exists");
    let kind = match kind {
        "table" | "materialized view" => ObjectKind::Table,
        "stream" => ObjectKind::Stream,
        "view" => ObjectKind::View,
        "role" => return Err(Error::new("a role is created with CREATE ROLE alone").with_help("or write ALTER ROLE")),
        _ => return schema(parser, if_not_exists),
    };
    let mut create = Create {
        name: parser.parse_object_name(false)?,
        kind,
        or_replace,
        if_not_exists,
        temporary,
        materialized,
        columns: vec![],
        watermark: None,
        primary_key: vec![],
        not_null: vec![],
        partitioned_by: vec![],
        options: vec![],
        query: None,
        emit,
    };
    if parser.peek_token_ref().token == Token::LParen {
        parenthesised(parser, |parser| element(parser, &mut create))?;
    }
    while clause(parser, &mut create)? {}
    if kind != ObjectKind::Stream && take_words(parser, "as") {
        create.query = Some(parser.parse_query()?);
    }
    // Spark's temporary view of a file is a table here.
    match (kind, &create.query, create.options.is_empty()) {
        (_, None, _) if materialized => parser.expected_ref("AS and a query", parser.peek_token_ref())?,
        _ if materialized && temporary => return Err(Error::new("a materialized view cannot be temporary")),
        (ObjectKind::View, None, true) => parser.expected_ref("AS and a query", parser.peek_token_ref())?,
        (ObjectKind::View, ..) | (_, None, _) if emit.is_some() => {
            return Err(Error::new("EMIT is for a query that runs").with_help("write it where this is selected from"));
        }
        (ObjectKind::View, None, false) => create.kind = ObjectKind::Table,
        _ => {}
    }
    Ok(Statement::Create(Box::new(create)))
}

fn schema(parser: &mut Parser, if_not_exists: bool) -> Result<Statement> {
    let name = last_name(parser)?;
    let mut location = None;
    while let Some(clause) = take_any(parser, &["comment", "location", "with dbproperties", "with"]) {
        match clause {
            "comment" => drop(text(parser)?),
            "location" => location = Some(text(parser)?),
            "with dbproperties" => drop(parenthesised(parser, option)?),
            _ => {
                for (name, value) in parenthesised(parser, option)? {
                    location = Some(if name == "location" {
                        value
                    } else {
                        Err(Error::unknown("option", &name, ["location"]))?
                    });
                }
            }
        }
    }
    Ok(Statement::CreateSchema { name, if_not_exists, location })
}

/// Parses one clause after the columns, if one comes next.
fn clause(parser: &mut Parser, create: &mut Create) -> Result<bool> {
    match take_any(parser, &["comment", "partitioned by", "with"]) {
        Some("comment") => drop(text(parser)?),
        Some("partitioned by") => {
            parenthesised(parser, |parser| {
                let name = parser.parse_identifier()?;
                create.partitioned_by.push(name.clone());
                if matches!(parser.peek_token_ref().token, Token::Word(_)) {
                    stored_column(parser, name, create)
                } else {
                    Ok(())
                }
            })?;
        }
        Some(_) => {
            let (partitions, others): (Vec<_>, Vec<_>) =
                parenthesised(parser, option)?.into_iter().partition(|(name, _)| name == "partitioned_by");
            for (_, names) in partitions {
                create.partitioned_by.extend(names.split(',').map(|name| Ident::new(name.trim())));
            }
            hive::with_options(others, &mut create.options);
        }
        None => return hive::storage_clause(parser, &mut create.options),
    }
    Ok(true)
}

fn element(parser: &mut Parser, create: &mut Create) -> Result<()> {
    if take_words(parser, "watermark for") {
        let column = parser.parse_identifier()?;
        let delay = watermark_delay(parser, &column)?;
        return match create.watermark.replace((column, delay)) {
            Some(_) => Err(Error::new("a stream has one WATERMARK at most").at_word("watermark")),
            None => Ok(()),
        };
    }
    if take_words(parser, "primary key") {
        set_key(create, parenthesised(parser, |parser| Ok(parser.parse_identifier()?))?)?;
        take_words(parser, "not enforced");
        return Ok(());
    }
    let name = parser.parse_identifier()?;
    if matches!(parser.peek_token_ref().token, Token::Comma | Token::RParen) && create.kind == ObjectKind::View {
        create.columns.push(ColumnDefinition::Named(name));
    } else if take_words(parser, "as") {
        create.columns.push(ColumnDefinition::Computed(name, Box::new(parser.parse_expr()?)));
    } else {
        stored_column(parser, name, create)?;
    }
    Ok(())
}

fn set_key(create: &mut Create, key: Vec<Ident>) -> Result<()> {
    if std::mem::replace(&mut create.primary_key, key).is_empty() {
        Ok(())
    } else {
        Err(Error::new("a table has one PRIMARY KEY at most")
            .with_help("for a key of several columns, write PRIMARY KEY (a, b)")
            .at_word("primary"))
    }
}

fn stored_column(parser: &mut Parser, name: Ident, create: &mut Create) -> Result<()> {
    create.columns.push(ColumnDefinition::Stored(name.clone(), parser.parse_data_type()?));
    while let Some(word) = take_any(parser, &["comment", "primary key", "not null"]) {
        match word {
            "comment" => drop(text(parser)?),
            "primary key" => set_key(create, vec![name.clone()])?,
            _ => create.not_null.push(name.clone()),
        }
    }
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
