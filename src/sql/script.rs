//! A script: its variables, its statements, and the mapping of errors to their location in its text.

use std::collections::{BTreeSet, HashMap};
use std::ops::Range;
use std::sync::Arc;

use datafusion::sql::sqlparser::tokenizer::{Location, Token, TokenWithSpan, Whitespace};

use super::tokens::{is_word, mend, raw_tokens, tokenize};
use super::{Statement, parse};
use crate::error::{Place, Pointer};
use crate::secret::hide_secrets;
use crate::{Error, Result};

/// SQL statements separated by `;`, and a name for errors to call them by.
#[derive(Clone, Debug)]
pub struct Script {
    name: Arc<str>,
    text: Arc<str>,
    has_variables: bool,
}

impl Script {
    /// A script with this `name`, which is usually the path of its file.
    pub fn new(name: &str, text: &str) -> Self {
        Self { name: name.into(), text: text.trim_start_matches('\u{feff}').into(), has_variables: true }
    }

    /// The script with `${…}` as plain text, for one whose author may not read the environment.
    pub(crate) fn without_variables(self) -> Self {
        Self { has_variables: false, ..self }
    }

    /// The name that errors give the script.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// The statements as they were written.
    pub fn text(&self) -> &str {
        &self.text
    }

    /// Whether the script ends with the `;` of a statement, so that a shell need not wait for more.
    pub fn is_complete(&self) -> bool {
        tokenize(&self.text).is_ok_and(|tokens| tokens.last().is_some_and(|last| last.token == Token::SemiColon))
    }

    /// Replaces the variables, and parses every statement.
    pub(crate) fn parse(&self, variables: &HashMap<String, String>) -> Result<Vec<(Statement, Origin)>> {
        let mut known = self.own_variables();
        known.extend(variables.clone());
        let (expanded, unset) = Expanded::new(self, &known);
        let expanded = Arc::new(expanded);
        let tokens = raw_tokens(&expanded.text).map_err(|error| {
            let at = expanded.offset(error.location);
            let error = Error::new(error.message).pointing(expanded.pointer(at..at + 1));
            expanded.stray_quote(0..usize::MAX).unwrap_or(error)
        })?;
        let comments: Vec<_> =
            tokens.iter().filter(|token| is_comment(token)).map(|token| expanded.range(token)).collect();
        if let Some((name, at)) =
            unset.iter().find(|(_, at)| !comments.iter().any(|comment| comment.contains(&at.start)))
        {
            let help = match name.strip_prefix("env:") {
                Some(name) => format!("set the environment variable {name}"),
                None => format!("pass --set {name}=…"),
            };
            let error = Error::new(format!("`${{{name}}}` has no value")).with_help(help);
            return Err(error.pointing(expanded.pointer(at.clone())));
        }
        let tokens = mend(tokens);
        let statement = |tokens: &[TokenWithSpan]| {
            let origin = Origin { expanded: expanded.clone(), tokens: tokens.into() };
            let statement = parse::parse(tokens.to_vec()).map_err(|error| origin.of_parsing(error))?;
            Ok((statement, origin))
        };
        tokens
            .split(|token| token.token == Token::SemiColon)
            .filter(|tokens| !tokens.is_empty())
            .map(statement)
            .collect()
    }
}

impl Script {
    /// The variables that the script gives values to itself, with Hive's `SET hivevar:name = value;`.
    fn own_variables(&self) -> HashMap<String, String> {
        let assignment = |line: &str| {
            let (name, value) = line
                .get(..4)
                .filter(|it| it.eq_ignore_ascii_case("set "))
                .and(line[4.min(line.len())..].split_once('='))?;
            Some((name.rsplit(':').next()?.trim().to_owned(), value.split(';').next()?.trim().to_owned()))
        };
        let (plain, _) = Expanded::new(&self.clone().without_variables(), &HashMap::new());
        let tokens = raw_tokens(&plain.text).unwrap_or_default();
        let comments: Vec<_> =
            tokens.iter().filter(|token| is_comment(token)).map(|token| plain.range(token)).collect();
        let is_live = |(_, start): &(&str, &usize)| !comments.iter().any(|comment| comment.contains(start));
        let lines = self.text.lines().zip(&plain.line_starts).filter(is_live).map(|(line, _)| line.trim_start());
        lines.filter(|line| line.is_char_boundary(4)).filter_map(assignment).collect()
    }
}

impl From<&str> for Script {
    fn from(text: &str) -> Self {
        Self::new("sql", text)
    }
}

impl From<String> for Script {
    fn from(text: String) -> Self {
        text.as_str().into()
    }
}

fn is_comment(token: &TokenWithSpan) -> bool {
    matches!(token.token, Token::Whitespace(Whitespace::SingleLineComment { .. } | Whitespace::MultiLineComment(_)))
}

/// A script with its variables replaced.
#[derive(Debug)]
struct Expanded {
    script: Script,
    text: String,
    /// For each variable, where its value is in `text` and where its name is in the script.
    replaced: Vec<(Range<usize>, Range<usize>)>,
    line_starts: Vec<usize>,
}

impl Expanded {
    /// Also gives the variables that have no value, and where they are in the expanded text.
    fn new(script: &Script, variables: &HashMap<String, String>) -> (Self, Vec<(String, Range<usize>)>) {
        let mut text = String::new();
        let mut replaced = Vec::new();
        let mut unset = Vec::new();
        let mut done = 0;
        let searched = if script.has_variables { &script.text[..] } else { "" };
        for (start, _) in searched.match_indices("${") {
            let rest = &script.text[start + 2..];
            let name = &rest[..rest.find(|c: char| !c.is_alphanumeric() && !"_:.-".contains(c)).unwrap_or(rest.len())];
            if name.is_empty() || !rest[name.len()..].starts_with('}') {
                continue;
            }
            let written = start..start + name.len() + 3;
            let value = match name.split_once(':') {
                Some(("env", name)) => std::env::var(name).ok(),
                Some(("hivevar" | "hiveconf", name)) => variables.get(name).cloned(),
                _ => variables.get(name).cloned(),
            };
            text.push_str(&script.text[done..start]);
            let at = text.len();
            text.push_str(value.as_deref().unwrap_or("_"));
            if value.is_none() {
                unset.push((name.to_owned(), at..text.len()));
            }
            done = written.end;
            replaced.push((at..text.len(), written));
        }
        text.push_str(&script.text[done..]);
        let line_starts = std::iter::once(0).chain(text.match_indices('\n').map(|(at, _)| at + 1)).collect();
        (Self { script: script.clone(), text, replaced, line_starts }, unset)
    }

    /// The error for a value from the environment that has a quote, in this `range`. Its parts must not be shown.
    fn stray_quote(&self, range: Range<usize>) -> Option<Error> {
        let (value, name) = self.replaced.iter().find(|(value, name)| {
            self.script.text[name.clone()].starts_with("${env:")
                && range.contains(&value.start)
                && self.text[value.clone()].contains('\'')
        })?;
        let error = Error::new(format!(
            "the value of `{}` has a quote, which ends its string",
            &self.script.text[name.clone()]
        ));
        Some(error.with_help("write the quote twice there").pointing(self.pointer(value.clone())))
    }

    fn offset(&self, location: Location) -> usize {
        let line = self.line_starts.get((location.line as usize).saturating_sub(1)).copied().unwrap_or(self.text.len());
        let column = self.text[line..].char_indices().nth((location.column as usize).saturating_sub(1));
        column.map_or(self.text.len(), |(at, _)| line + at)
    }

    fn range(&self, token: &TokenWithSpan) -> Range<usize> {
        self.offset(token.span.start)..self.offset(token.span.end)
    }

    /// Points at `range` in the script as it was written, so that a variable's value is never shown.
    fn pointer(&self, range: Range<usize>) -> Pointer {
        let written = |at: usize, is_end: bool| {
            let before = self.replaced.iter().rfind(|(value, _)| value.start < at + usize::from(!is_end));
            let at = match before {
                Some((value, name)) if at < value.end => {
                    if is_end {
                        name.end
                    } else {
                        name.start
                    }
                }
                Some((value, name)) => name.end + (at - value.end),
                None => at,
            };
            self.script.text.ceil_char_boundary(at)
        };
        let start = written(range.start, false);
        let range = start..written(range.end, true).max(start);
        Pointer::Placed(Place { script: self.script.name.clone(), text: hide_secrets(&self.script.text).into(), range })
    }
}

/// Where a statement came from.
#[derive(Clone, Debug)]
pub struct Origin {
    expanded: Arc<Expanded>,
    tokens: Arc<[TokenWithSpan]>,
}

/// The names that a statement mentions, in lower case, and `*` if it selects that.
pub type Mentions = BTreeSet<String>;

impl Origin {
    /// Resolves the word or token that `error` points at to a range of the script.
    pub fn locate(&self, error: Error) -> Error {
        let reads = |token: &&TokenWithSpan, text: &str| match &token.token {
            Token::Word(word) => word.value.eq_ignore_ascii_case(text),
            Token::SingleQuotedString(string) | Token::DoubleQuotedString(string) => string.eq_ignore_ascii_case(text),
            _ => false,
        };
        let token = match error.pointer() {
            Pointer::Data | Pointer::Placed(_) => return error,
            Pointer::Statement => None,
            Pointer::Word(text) => self.tokens.iter().find(|token| reads(token, text)),
            &Pointer::Token(line, column) => {
                self.tokens.iter().find(|token| token.span.end > Location::new(line, column)).or(self.tokens.last())
            }
        };
        match token.or(self.tokens.first()) {
            Some(token) => error.pointing(self.expanded.pointer(self.expanded.range(token))),
            None => error,
        }
    }

    /// Locates an `error` in parsing the statement, unless that could show a password.
    fn of_parsing(&self, error: Error) -> Error {
        let is_of_role =
            matches!(&self.tokens[..], [_, kind, ..] if is_word(&kind.token, "role") || is_word(&kind.token, "user"));
        match self.expanded.stray_quote(self.range()) {
            Some(error) => error,
            None if is_of_role => {
                Error::in_data(format!("{}: this is no statement about a role that weir knows", self.label()))
                    .with_help("write CREATE ROLE or ALTER ROLE name PASSWORD '${env:NAME}', or DROP ROLE name")
            }
            None => self.locate(error),
        }
    }

    fn range(&self) -> Range<usize> {
        let ends = self.tokens.first().zip(self.tokens.last());
        ends.map_or(0..0, |(first, last)| self.expanded.range(first).start..self.expanded.range(last).end)
    }

    /// The statement's text, with the values of all its variables.
    pub fn expanded(&self) -> &str {
        &self.expanded.text[self.range()]
    }

    /// A `CREATE` that lists its columns, up to the end of that list.
    pub fn through_columns(&self) -> &str {
        let mut depth = 0;
        let end_of_columns = self.tokens.iter().find(|it| {
            depth += i32::from(it.token == Token::LParen) - i32::from(it.token == Token::RParen);
            depth == 0 && it.token == Token::RParen
        });
        &self.expanded()[..end_of_columns.map_or(0, |it| self.expanded.range(it).end - self.range().start)]
    }

    /// A `CREATE` with stars for its secrets. If its columns `are_computed`, their expressions stay as they are.
    pub fn for_executors(&self, are_computed: bool) -> String {
        let kept = if are_computed { self.through_columns().len() } else { 0 };
        let (columns, options) = self.expanded().split_at(kept);
        format!("{columns}{}", hide_secrets(options))
    }

    /// The statement's text, with the values of its variables, but not of those from the environment.
    pub fn text(&self) -> String {
        let range = self.range();
        let mut text = self.expanded().to_owned();
        for (value, name) in self
            .expanded
            .replaced
            .iter()
            .rev()
            .filter(|(value, _)| range.start <= value.start && value.end <= range.end)
        {
            let name = &self.expanded.script.text[name.clone()];
            if name.starts_with("${env:") {
                text.replace_range(value.start - range.start..value.end - range.start, name);
            }
        }
        text
    }

    /// The script's name and the statement's line, such as `job.sql:4`.
    pub fn label(&self) -> String {
        format!("{}:{}", self.expanded.script.name, self.tokens.first().map_or(1, |token| token.span.start.line))
    }

    pub fn mentions(&self) -> Mentions {
        let mention = |pair: &[TokenWithSpan]| match (&pair[0].token, &pair[1].token) {
            (_, Token::Word(word)) => Some(word.value.to_ascii_lowercase()),
            (Token::Comma | Token::Period, Token::Mul) => Some("*".to_owned()),
            (Token::Word(word), Token::Mul) if ["select", "distinct"].contains(&&*word.value.to_ascii_lowercase()) => {
                Some("*".to_owned())
            }
            _ => None,
        };
        self.tokens.windows(2).filter_map(mention).collect()
    }
}
