//! Parses statements. Queries are left to `sqlparser`.

use datafusion::sql::sqlparser::ast::helpers::attached_token::AttachedToken;
use datafusion::sql::sqlparser::ast::{Query, With};
use datafusion::sql::sqlparser::parser::Parser;
use datafusion::sql::sqlparser::tokenizer::{Token, TokenWithSpan};

use super::statement::*;
use super::tokens::{is_word, tokenize};
use super::words::{expect_any, last_name, option, parenthesised, take_any, take_words, text};
use super::{ddl, dialect, hive, nesting, roles};
use crate::{Error, Result};

const FIRST_WORDS: [&str; 16] = [
    "select", "with", "values", "create", "drop", "insert", "copy", "use", "show", "describe", "explain", "set",
    "load", "truncate", "grant", "revoke",
];

pub fn parse(tokens: Vec<TokenWithSpan>) -> Result<Statement> {
    let stack = nesting::stack_to_parse(tokens.iter().map(|it| &it.token))?;
    stacker::maybe_grow(stack, stack, || {
        let mut statement = whole_statement(tokens)?;
        limit_depth(&mut statement)?;
        Ok(statement)
    })
}

/// Makes each syntax tree of `statement` shallow, or refuses it.
fn limit_depth(statement: &mut Statement) -> Result<()> {
    match statement {
        Statement::Query(query, _) | Statement::Explain { query, .. } | Statement::Describe(Subject::Query(query)) => {
            nesting::flatten(query)
        }
        Statement::Create(create) => {
            for column in &mut create.columns {
                if let ColumnDefinition::Computed(_, expr) = column {
                    nesting::flatten(expr)?;
                }
            }
            if let Some((_, delay)) = &mut create.watermark {
                nesting::flatten(delay)?;
            }
            nesting::flatten(&mut create.query)
        }
        Statement::Insert(insert) => {
            for (_, value) in &mut insert.partition {
                nesting::flatten(value)?;
            }
            match &mut insert.rows {
                InsertRows::Query(query, _) => nesting::flatten(query),
                InsertRows::Files(_) | InsertRows::None => Ok(()),
            }
        }
        _ => Ok(()),
    }
}

fn whole_statement(mut tokens: Vec<TokenWithSpan>) -> Result<Statement> {
    let emit = take_emit(&mut tokens)?;
    let parser = &mut dialect::parser(tokens);
    let statement = statement(parser, emit)?;
    if statement != Statement::Needless && parser.peek_token_ref().token != Token::EOF {
        parser.expected_ref("the end of the statement", parser.peek_token_ref())?
    }
    Ok(statement)
}

fn statement(parser: &mut Parser, emit: Option<Emit>) -> Result<Statement> {
    let first = match &parser.peek_token_ref().token {
        Token::Word(word) => word.value.to_lowercase(),
        _ => "select".to_owned(),
    };
    if ["select", "with", "values"].contains(&&*first) {
        let start = parser.index();
        if take_words(parser, "with")
            && let Ok(cte_tables) = parser.parse_comma_separated(Parser::parse_cte)
            && take_words(parser, "insert")
        {
            let mut insert = insert(parser, emit)?;
            if let InsertRows::Query(query, _) = &mut insert.rows {
                let with = query.with.get_or_insert(With {
                    with_token: AttachedToken::empty(),
                    recursive: false,
                    cte_tables: Vec::new(),
                });
                with.cte_tables.splice(..0, cte_tables);
            }
            return Ok(Statement::Insert(Box::new(insert)));
        }
        while parser.index() > start {
            parser.prev_token();
        }
        return Ok(Statement::Query(parser.parse_query()?, emit));
    }
    parser.advance_token();
    if let Some(statement) = roles::statement(&first, parser)? {
        return Ok(statement);
    }
    Ok(match first.as_str() {
        "create" => ddl::create(parser, emit)?,
        "drop" => drop(parser)?,
        "insert" => Statement::Insert(Box::new(insert(parser, emit)?)),
        "copy" => copy(parser, emit)?,
        "use" => {
            take_any(parser, &["schema", "database"]);
            Statement::Use(last_name(parser)?)
        }
        "show" => show(parser)?,
        "describe" | "desc" => {
            take_any(parser, &["table", "query"]);
            take_any(parser, &["extended", "formatted"]);
            Statement::Describe(if starts_query(parser) {
                Subject::Query(parser.parse_query()?)
            } else {
                Subject::Table(parser.parse_object_name(false)?)
            })
        }
        "explain" => {
            let analyze = take_any(parser, &["analyze", "extended", "formatted"]) == Some("analyze");
            Statement::Explain { query: parser.parse_query()?, emit, analyze }
        }
        "set" if take_words(parser, "time zone") => Statement::SetTimeZone(text(parser)?),
        "truncate" => {
            take_words(parser, "table");
            let target = Target::Table(parser.parse_object_name(false)?);
            let partition = hive::partition_values(parser)?;
            Statement::Insert(Box::new(Insert {
                target,
                overwrite: true,
                partition,
                columns: vec![],
                rows: InsertRows::None,
            }))
        }
        "set" | "load" | "alter" | "msck" | "analyze" | "refresh" | "cache" | "uncache" => {
            hive::statement(&first, parser)?
        }
        _ => return Err(Error::unknown("statement", &first, FIRST_WORDS)),
    })
}

fn starts_query(parser: &Parser) -> bool {
    let starts =
        |ahead| ["select", "with", "values"].iter().any(|word| is_word(&parser.peek_nth_token_ref(ahead).token, word));
    starts(0) || (parser.peek_token_ref().token == Token::LParen && starts(1))
}

fn drop(parser: &mut Parser) -> Result<Statement> {
    let kind = expect_any(parser, &["table", "stream", "view", "materialized view", "schema", "database", "role"])?;
    let if_exists = take_words(parser, "if exists");
    if kind == "schema" || kind == "database" {
        let name = last_name(parser)?;
        return Ok(Statement::DropSchema {
            name,
            if_exists,
            cascade: take_any(parser, &["cascade", "restrict"]) == Some("cascade"),
        });
    }
    let names = parser.parse_comma_separated(|parser| parser.parse_object_name(false))?;
    take_words(parser, "purge");
    Ok(Statement::Drop { names, if_exists, is_table: kind == "table" })
}

fn insert(parser: &mut Parser, emit: Option<Emit>) -> Result<Insert> {
    let overwrite = expect_any(parser, &["into", "overwrite"])? == "overwrite";
    let target = if overwrite && take_any(parser, &["local directory", "directory"]).is_some() {
        let mut options =
            vec![hive::directory(text(parser)?), ("format".into(), "hive".into()), ("dialect".into(), "hive".into())];
        while hive::storage_clause(parser, &mut options)? {}
        Target::Location(options)
    } else {
        take_words(parser, "table");
        Target::Table(parser.parse_object_name(false)?)
    };
    let partition = hive::partition_values(parser)?;
    let has_columns = parser.peek_token_ref().token == Token::LParen && !starts_query(parser);
    let columns = if has_columns { parenthesised(parser, |parser| Ok(parser.parse_identifier()?))? } else { vec![] };
    Ok(Insert { target, overwrite, partition, columns, rows: InsertRows::Query(parser.parse_query()?, emit) })
}

fn copy(parser: &mut Parser, emit: Option<Emit>) -> Result<Statement> {
    let query = if parser.consume_token(&Token::LParen) {
        let query = parser.parse_query()?;
        parser.expect_token(&Token::RParen)?;
        query
    } else {
        select_all(parser)?
    };
    expect_any(parser, &["to"])?;
    if take_words(parser, "stdout") {
        return Err(Error::new("COPY writes to a location")
            .with_help("run the query itself; psql has --csv")
            .at_word("stdout"));
    }
    let mut options = vec![("location".to_owned(), text(parser)?)];
    if take_any(parser, &["with", "options"]).is_some() || parser.peek_token_ref().token == Token::LParen {
        options.extend(parenthesised(parser, option)?);
    }
    let target = Target::Location(options);
    let rows = InsertRows::Query(query, emit);
    Ok(Statement::Insert(Box::new(Insert { target, overwrite: true, partition: vec![], columns: vec![], rows })))
}

/// `SELECT * FROM` the name that comes next.
fn select_all(parser: &mut Parser) -> Result<Box<Query>> {
    let start = parser.index();
    parser.parse_object_name(false)?;
    let mut tokens = tokenize("SELECT * FROM").unwrap_or_default();
    tokens.extend((start..parser.index()).map(|at| parser.token_at(at).clone()));
    Ok(dialect::parser(tokens).parse_query()?)
}

fn show(parser: &mut Parser) -> Result<Statement> {
    use ObjectKind::*;
    let what = expect_any(
        parser,
        &[
            "tables",
            "streams",
            "views",
            "schemas",
            "databases",
            "functions",
            "columns",
            "partitions",
            "create",
            "grants",
            "roles",
        ],
    )?;
    let pattern = |parser: &mut Parser| {
        take_words(parser, "like");
        (parser.peek_token_ref().token != Token::EOF).then(|| text(parser)).transpose()
    };
    Ok(Statement::Show(match what {
        "schemas" | "databases" => Show::Schemas,
        "grants" | "roles" => Show::Grants,
        "functions" => Show::Functions(pattern(parser)?),
        "columns" => {
            expect_any(parser, &["from", "in"])?;
            return Ok(Statement::Describe(Subject::Table(parser.parse_object_name(false)?)));
        }
        "partitions" => Show::Partitions(parser.parse_object_name(false)?),
        "create" => {
            expect_any(parser, &["table", "stream", "view", "materialized view"])?;
            Show::Create(parser.parse_object_name(false)?)
        }
        _ => {
            let schema = take_any(parser, &["from", "in"]).map(|_| last_name(parser)).transpose()?;
            let kinds = match what {
                "streams" => vec![Stream],
                "views" => vec![View],
                _ => vec![Table, Stream, View],
            };
            Show::Objects(kinds, schema, pattern(parser)?)
        }
    }))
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
