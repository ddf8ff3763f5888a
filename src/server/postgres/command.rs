//! The statements that are about the connection itself: its settings, its transaction and what it has prepared.

use datafusion::sql::sqlparser::tokenizer::Token;
use pgwire::error::{PgWireError, PgWireResult};

use super::settings::{self, Setting};
use super::{failure, zone};

/// A setting, and its new value. `None` is the value that it had at the login.
pub type Assignment = (&'static str, Option<String>);

#[derive(Clone, Debug, PartialEq)]
pub enum Command {
    Begin(Vec<Assignment>),
    /// `COMMIT` or `ROLLBACK`. With `AND CHAIN`, the next transaction begins at once.
    End {
        commits: bool,
        chains: bool,
    },
    Savepoint(String),
    Release(String),
    RollbackTo(String),
    Set {
        assignments: Vec<Assignment>,
        is_local: bool,
    },
    ResetAll,
    Show(&'static str),
    DiscardAll,
    DiscardTemporary,
    /// `DEALLOCATE` of the named prepared statement, or of all.
    Deallocate(Option<String>),
    /// A command that undoes what cannot have been done in weir, as `UNLISTEN` does.
    Needless,
}

impl Command {
    /// `tokens` are those of one statement, with no spaces. `None` if it is no such command.
    pub fn parse(tokens: &[&Token]) -> PgWireResult<Option<Self>> {
        let texts: Vec<_> = tokens.iter().map(|token| text(token)).collect();
        let words: Vec<_> = texts.iter().map(String::as_str).collect();
        Ok(Some(match words[..] {
            ["begin", "work" | "transaction", ref modes @ ..]
            | ["start", "transaction", ref modes @ ..]
            | ["begin", ref modes @ ..] => Self::Begin(transaction_modes(modes, false)?),
            [verb @ ("commit" | "end" | "rollback" | "abort"), "work" | "transaction", ref rest @ ..]
            | [verb @ ("commit" | "end" | "rollback" | "abort"), ref rest @ ..] => {
                let commits = matches!(verb, "commit" | "end");
                match rest {
                    [] | ["and", "no", "chain"] => Self::End { commits, chains: false },
                    ["and", "chain"] => Self::End { commits, chains: true },
                    ["to", name] | ["to", "savepoint", name] if !commits => Self::RollbackTo((*name).to_owned()),
                    _ => return Err(malformed(&words)),
                }
            }
            ["savepoint", name] => Self::Savepoint(name.to_owned()),
            ["release", name] | ["release", "savepoint", name] => Self::Release(name.to_owned()),
            ["discard", "all"] => Self::DiscardAll,
            ["discard", "temp" | "temporary"] => Self::DiscardTemporary,
            ["deallocate", "all"] | ["deallocate", "prepare", "all"] => Self::Deallocate(None),
            ["deallocate", name] | ["deallocate", "prepare", name] => Self::Deallocate(Some(name.to_owned())),
            ["discard", "plans" | "sequences"]
            | ["unlisten", _]
            | ["close", "all"]
            | ["reset", "role"]
            | ["reset", "session", "authorization"]
            | ["set", "role", "none"]
            | ["set", "session", "authorization", "default"] => Self::Needless,
            ["set", "role", ..] | ["set", _, "role" | "authorization", ..] | ["set", _, _, "authorization", ..] => {
                return Err(failure("0A000", "a connection keeps its role").hint("log in again").into());
            }
            ["reset", "all"] => Self::ResetAll,
            ["reset", ref name @ ..] => {
                let setting = Setting::named(&setting_name(name))?;
                Self::Set { assignments: vec![(setting.name, None)], is_local: false }
            }
            ["show", ref name @ ..] => return Ok(Setting::find(&setting_name(name)).map(|it| Self::Show(it.name))),
            ["set", "session", "characteristics", "as", "transaction", ref modes @ ..] => {
                Self::Set { assignments: transaction_modes(modes, true)?, is_local: false }
            }
            ["set", "transaction", ref modes @ ..] | ["set", "session" | "local", "transaction", ref modes @ ..] => {
                Self::Set { assignments: transaction_modes(modes, false)?, is_local: true }
            }
            ["set", scope @ ("session" | "local"), ..] => return set(&words[2..], &tokens[2..], scope == "local"),
            ["set", ..] => return set(&words[1..], &tokens[1..], false),
            _ => return Ok(None),
        }))
    }
}

/// A word in lower case, or the content of a string or a quoted name.
fn text(token: &Token) -> String {
    match token {
        Token::Word(word) if word.quote_style.is_none() => word.value.to_lowercase(),
        Token::Word(word) => word.value.clone(),
        Token::SingleQuotedString(text) | Token::EscapedStringLiteral(text) => text.clone(),
        Token::DollarQuotedString(text) => text.value.clone(),
        other => other.to_string(),
    }
}

fn malformed(words: &[&str]) -> PgWireError {
    failure("42601", format!("weir cannot read \"{:.100}\"", words.join(" "))).into()
}

fn setting_name(words: &[&str]) -> String {
    match words {
        ["time", "zone"] => settings::TIME_ZONE.to_owned(),
        ["transaction", "isolation", "level"] => settings::ISOLATION.to_owned(),
        ["session", "authorization"] => settings::USER.to_owned(),
        _ => words.concat(),
    }
}

/// What follows `SET`. A name with a point in it is Spark's or Hive's, and is left to weir's own `SET`.
fn set(words: &[&str], tokens: &[&Token], is_local: bool) -> PgWireResult<Option<Command>> {
    let (name, start) = match words {
        [_, ".", ..] if !is_local => return Ok(None),
        ["time", "zone", ..] => (settings::TIME_ZONE, 2),
        [name, "to" | "=", ..] => (*name, 2),
        ["schema", _] => (settings::SEARCH_PATH, 1),
        ["names", _] => ("client_encoding", 1),
        _ => return Err(malformed(words)),
    };
    let setting = Setting::named(name)?;
    let is_keyword = matches!(tokens[start..], [Token::Word(word)] if word.quote_style.is_none());
    let value = match (setting.name, &words[start..]) {
        (_, []) => return Err(malformed(words)),
        (_, ["default"]) | (settings::TIME_ZONE, ["local"]) if is_keyword => None,
        (
            settings::TIME_ZONE,
            ["interval", offset] | ["interval", offset, "hour"] | ["interval", offset, "hour", "to", "minute"],
        ) => Some(zone::of_interval(offset).ok_or_else(|| malformed(words))?),
        (_, ["$user", rest @ ..]) => Some(setting.parse(&format!("\"$user\"{}", rest.concat().replace(',', ", ")))?),
        (_, [value]) => Some(setting.parse(value)?),
        (_, values) => Some(setting.parse(&values.concat().replace(',', ", "))?),
    };
    Ok(Some(Command::Set { assignments: vec![(setting.name, value)], is_local }))
}

/// `READ ONLY`, `ISOLATION LEVEL …` and the like, for one transaction or `as_default`.
fn transaction_modes(mut words: &[&str], as_default: bool) -> PgWireResult<Vec<Assignment>> {
    let read_only = if as_default { settings::DEFAULT_READ_ONLY } else { settings::READ_ONLY };
    let isolation = Setting::named(if as_default { settings::DEFAULT_ISOLATION } else { settings::ISOLATION })?;
    let mut assignments = Vec::new();
    loop {
        words = match words {
            [] => return Ok(assignments),
            [",", rest @ ..] | ["deferrable", rest @ ..] | ["not", "deferrable", rest @ ..] => rest,
            ["read", access @ ("only" | "write"), rest @ ..] => {
                assignments.push((read_only, Some(if *access == "only" { "on" } else { "off" }.to_owned())));
                rest
            }
            ["isolation", "level", level @ ..] if !level.is_empty() => {
                let (level, rest) = level.split_at(if level[0] == "serializable" { 1 } else { level.len().min(2) });
                assignments.push((isolation.name, Some(isolation.parse(&level.join(" "))?)));
                rest
            }
            _ => return Err(malformed(words)),
        };
    }
}
